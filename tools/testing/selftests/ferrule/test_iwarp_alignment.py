#!/usr/bin/env python3
# SPDX-License-Identifier: GPL-2.0
"""TCP segments start with an FPDU, even behind a queue (RFC 5044 5.1)."""

import itertools
import socket
import struct

from lib.iwarp import Rig, configure, impaired
from lib.iwarp_wire import Frame, Op
from lib.ktap import case, defer, equal, main, note
from lib.rdma import veth_pair
from lib.verbs import Wr

ETH_P_ALL, SO_RCVBUFFORCE = 3, 33
# The sizes of the messages, and how many are sent.
LOADS = {
    "mixed": ([65536, 100, 4096, 1, 20_001, 1400], 96),
    "large": ([65536], 128),
    "pages": ([4096], 500),
    "small": ([64], 2000),
}


def tap(node):
    with node.host.entered():
        made = socket.socket(socket.AF_PACKET, socket.SOCK_DGRAM, 0)
    defer(made.close)
    made.setsockopt(socket.SOL_SOCKET, SO_RCVBUFFORCE, 64 << 20)
    made.bind((node.netdev, ETH_P_ALL))
    made.setblocking(False)
    return made


def data_packets(capture, source):
    """Yields the sequence number and the payload's length of each TCP packet, before GSO."""
    while True:
        try:
            packet = capture.recv(80)
        except BlockingIOError:
            return
        if packet[0] == 0x45 and packet[9] == 6 and packet[12:16] == socket.inet_aton(source):
            length, sequence, offset = struct.unpack_from("!2xH20xI4xB", packet)
            if payload := length - 20 - (offset >> 4) * 4:
                yield sequence, payload


@case(each=[("mixed", 1500, "plain")])
@case(long=True, each=[(load, 1500, "plain") for load in LOADS if load != "mixed"])
@case(long=True, each=[("mixed", 1499, "plain"), ("mixed", 9000, "plain")])
@case(long=True, each=[("mixed", 1500, "markers")])
def with_20_ms_of_delay(load, mtu, framing):
    rig = Rig(nodes=veth_pair(None, "ferrule", mtu))
    # The test peer's CRC is slow, and takes the same room whether it is used or not.
    configure(crc=0)
    session = rig.establish("initiator", Frame(markers=framing == "markers"))
    qp, peer, capture = session.qp, session.peer, tap(rig.plain)
    sizes, count = LOADS[load]
    source = rig.app.region(max(sizes))
    sizes = itertools.cycle(sizes)
    starts = [0]

    with impaired(rig.node, "delay 20ms limit 100000"):
        for done in range(0, count, 48):
            burst = range(min(48, count - done))
            for _ in burst:
                qp.post(Wr.WRITE, source.sge(0, next(sizes)), rkey=1, flags=0)
            for _ in burst:
                while True:
                    segment = peer.receive_segment()
                    equal(segment.opcode, Op.WRITE)
                    starts.append(peer.incoming.position)
                    if segment.last:
                        break

    packets = list(data_packets(capture, rig.node.ip4))
    assert sum(length for _, length in packets) >= starts[-1], "the capture has lost packets"
    # After the IP and TCP headers and the timestamps.
    mss, first, fpdus = (mtu - 52) & ~3, packets[0][0], set(starts)
    segments = [
        (sequence + offset - first) % 2**32
        for sequence, length in packets
        for offset in range(0, length, mss)
    ]
    share = sum(start in fpdus for start in segments) / len(segments)
    note(f"{share:.1%} of {len(segments)} segments in {len(packets)} packets start with an FPDU")
    assert share >= 0.9
    assert load == "small" or len(segments) > 2 * len(packets), "GSO is not used"


main()
