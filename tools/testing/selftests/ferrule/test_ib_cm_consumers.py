#!/usr/bin/env python3
# SPDX-License-Identifier: GPL-2.0
"""The kernel's direct users of ib_cm, on the mock port, and unloading."""

import struct
from pathlib import Path

from lib.cm_peer import expect_no_ids, has_fields, live_ids
from lib.host import MAIN
from lib.ib_cm_wire import MAD_HEADER, Kind, Reason
from lib.kernel import KernelLog, is_loaded, is_ours, unload
from lib.ktap import case, defer, main, wait_until
from lib.mock_ib import GID, LID, MockPort, path_record
from lib.ucma import Channel

CONSUMERS = "ib_ipoib", "ib_srp", "ib_srpt", "rdma_cm"


def load(*modules):
    MAIN.run(f"modprobe -a {' '.join(modules)}")
    defer(unload, *modules)


@case(long=True)
def ipoib_accepts_a_connected_mode_peer():
    load("ib_ipoib")
    port = MockPort()
    MAIN.ip("link set ib0 type ipoib mode connected", "link set ib0 up")
    ids = live_ids()
    datagram_qpn = int(Path("/sys/class/net/ib0/address").read_text()[3:11].replace(":", ""), 16)
    request = port.send(port.request(1 << 60 | datagram_qpn, struct.pack(">II", 0x48, 65524)))
    reply = port.expect(Kind.REP, remote_id=request.local_id)
    has_fields(reply, private=struct.pack(">II", datagram_qpn, 65524))
    port.send(port.answer(reply, Kind.RTU))
    port.send(port.answer(reply, Kind.DREQ, remote_qpn=reply.qpn))
    port.expect(Kind.DREP, local_id=reply.local_id)
    wait_until(lambda: live_ids() <= ids, "IPoIB to reap the connection")


def answer_path_query(port):
    """Plays the subnet administrator: the path leads back to the port itself."""
    sa_class, get_response, path_attribute, data_offset = 3, 0x81, 0x35, 56

    def query():
        mad = port.receive_mad(1)
        return (
            mad and mad[1] == sa_class and MAD_HEADER.unpack_from(mad)[7] == path_attribute and mad
        )

    response = bytearray(wait_until(query, "a path query"))
    response[3] = get_response
    response[data_offset : data_offset + 64] = path_record(dlid=LID, dgid=GID)
    port.send_mad(bytes(response), lid=1)


@case()
def srp_login_reaches_srpt_and_its_refusal_comes_back():
    load("ib_srp", "ib_srpt")
    port, log = MockPort(), KernelLog()
    guid = Path("/sys/module/ib_srpt/parameters/srpt_service_guid").read_text().strip()[2:]
    target = (
        f"id_ext={guid},ioc_guid={guid},dgid={GID.hex()},pkey=ffff,service_id={guid},ch_count=1"
    )
    login = MAIN.spawn(f"echo -n {target} >/sys/class/infiniband_srp/srp-mock0-1/add_target")
    answer_path_query(port)
    port.send(port.expect(Kind.REQ, service_id=int(guid, 16)), lid=LID)
    port.send(port.expect(Kind.REJ, reason=Reason.CONSUMER), lid=LID)
    login.wait(check=False)
    # SRPT's reason, "insufficient resources", as its port is not enabled.
    assert "SRP LOGIN from" in log.text and "REJECTED, reason 0x00010001" in log.text, log.text


@case(debug=True)
def unloads_after_its_consumers_with_connections_in_timewait():
    defer(MAIN.run, "modprobe rdma_ucm")
    port = MockPort()
    MAIN.run(f"modprobe -a {' '.join(CONSUMERS)}")
    assert is_ours("ib_cm")
    holders = {path.name for path in Path("/sys/module/ib_cm/holders").iterdir()}
    assert holders >= set(CONSUMERS), holders
    port.established(ack_timeout=26)
    port.channel.close()
    unload(*CONSUMERS)
    expect_no_ids()
    unload("ib_cm")
    assert not is_loaded("ib_cm")
    assert not Path("/sys/class/infiniband/mock0/ports/1/cm_rx_msgs").exists()

    # Loaded again, it finds the port that is already there.
    port.channel = Channel()
    while port.receive():
        pass
    port.established()


main()
