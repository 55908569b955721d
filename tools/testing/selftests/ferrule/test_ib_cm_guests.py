#!/usr/bin/env python3
# SPDX-License-Identifier: GPL-2.0
"""Our ib_cm against the C one in a second guest, and against tshark.

The second guest runs this file too, as "test_ib_cm_guests.py ROLE ADDRESS PORT DEVICE".
"""

import sys

from lib.cm_peer import cm_counter, has_fields
from lib.host import MAIN, PEER
from lib.ib_cm_wire import Kind, Reason, SidrStatus
from lib.kernel import is_ours
from lib.ktap import case, equal, main, shared, wait_until
from lib.rdma import free_port, guest_pair, rping
from lib.ucma import PS_UDP, Channel, Event, ip_address

CLOSERS = b"client closes", b"server closes"


def close(cm_id, first):
    if first:
        cm_id.disconnect()
    has_fields(cm_id.expect(Event.DISCONNECTED), status=0)
    cm_id.disconnect()
    cm_id.expect(Event.TIMEWAIT_EXIT)


def serve(address, device, ready):
    channel = Channel()
    listener, resolver = channel.id().listen(address), channel.id(PS_UDP).listen(address)
    ready()

    # Slowly enough that the REQ is retried, and gets an MRA.
    acknowledged = cm_counter(device, "cm_tx_msgs/mra")
    server = listener.next_request()
    wait_until(lambda: cm_counter(device, "cm_tx_msgs/mra") > acknowledged, "an MRA")
    server.reject(b"not today")

    for qpn, closer in enumerate(CLOSERS, 0x200):
        server = listener.next_request()
        has_fields(server.request, private=closer, qpn=qpn - 0x100)
        server.accept(qpn, b"welcome")
        server.expect(Event.ESTABLISHED)
        close(server, closer == b"server closes")

    server = resolver.next_request()
    has_fields(server.request, private=b"where?")
    server.accept(0x300, b"here")
    resolver.next_request().reject()


def call(address):
    channel = Channel()

    def connect(*arguments, **kind):
        return channel.id(**kind).resolve_address(address).resolve_route().connect(*arguments)

    has_fields(connect(0xFF).expect(Event.REJECTED), status=Reason.CONSUMER, private=b"not today")
    for qpn, closer in enumerate(CLOSERS, 0x100):
        client = connect(qpn, closer)
        has_fields(client.expect(Event.CONNECT_RESPONSE), private=b"welcome", qpn=qpn + 0x100)
        client.establish()
        close(client, closer == b"client closes")

    answer = connect(0, b"where?", port_space=PS_UDP).expect(Event.ESTABLISHED)
    has_fields(answer, qpn=0x300, private=b"here")
    has_fields(connect(port_space=PS_UDP).expect(Event.UNREACHABLE), status=SidrStatus.REJECT)


@shared
def guests():
    ours, theirs = guest_pair("rxe", "rxe")
    assert is_ours("ib_cm")
    equal(PEER.run("cat /sys/module/ib_cm/taint").strip(), "", "the other guest's ib_cm's taint")
    return ours, theirs


def in_peer(*arguments):
    script = "/src/tools/testing/selftests/ferrule/test_ib_cm_guests.py"
    return PEER.spawn(f"{script} {' '.join(map(str, arguments))}")


@shared
def capture():
    guests()
    process = MAIN.spawn(
        "tcpdump -i eth0 -Q out -U --immediate-mode -Z root -w /tmp/ib_cm.pcap udp port 4791"
    )
    process.wait_for("listening on")
    return process


@shared
def ours_calls():
    (_, theirs), port, _ = guests(), free_port(), capture()
    server = in_peer("serve", theirs.ip4, port, theirs.device)
    server.wait_for("ready")
    call(ip_address(theirs.ip4, port))
    server.wait()


@shared
def ours_serves():
    (ours, _), port, _ = guests(), free_port(), capture()
    clients = []
    serve(
        ip_address(ours.ip6, port),
        ours.device,
        lambda: clients.append(in_peer("call", ours.ip6, port, "-")),
    )
    clients[0].wait()


@case(each=["ours_calls", "ours_serves"], peer=True)
def connect_reject_disconnect_and_sidr(role):
    globals()[role]()


@case(peer=True)
def tshark_decodes_our_messages():
    ours_calls(), ours_serves()
    capture().signal(2)
    capture().wait()
    fields = "-e infiniband.mad.attributeid -e _ws.malformed -e _ws.expert.message"
    output = MAIN.run(f"tshark -n -r /tmp/ib_cm.pcap -T fields {fields} 2>/dev/null", timeout=150)
    # RoCE v2 leaves the UDP checksum zero, which tshark objects to over IPv6.
    rows = [line.split() for line in output.replace("Illegal checksum value (0)", "").splitlines()]
    assert all(len(row) == 1 for row in rows), output
    equal({Kind(int(row[0], 0)) for row in rows}, set(Kind) - {Kind.LAP, Kind.APR})


@case(peer=True)
def rping_in_both_roles():
    ours, theirs = guests()
    rping(ours, theirs, 6)
    rping(theirs, ours, 4)


match sys.argv[1:]:
    case ["serve", host, port, device]:
        serve(ip_address(host, int(port)), device, lambda: print("ready", flush=True))
    case ["call", host, port, _]:
        call(ip_address(host, int(port)))
    case _:
        main()
