#!/usr/bin/env python3
# SPDX-License-Identifier: GPL-2.0
"""Ten times ib_cm's limit in REQs that never get their RTU, in a small guest."""

from pathlib import Path

from lib.cm_peer import RocePeer, expect_no_ids, ib_cm_counter, live_ids
from lib.ib_cm_wire import Kind, Message, Reason, ip_header
from lib.kernel import KernelLog, meminfo, set_value
from lib.ktap import SLOWDOWN, case, equal, main, note, wait_until
from lib.rdma import free_port, rping, veth_pair
from lib.ucma import Channel, Event, ip_address, service_id

LIMIT = Path("/sys/module/ib_cm/parameters/max_half_open")
# Few enough at once that no socket or receive queue overflows.
BATCH = 32
KIB_PER_REQUEST = 12


class Flood:
    def __init__(self, peer, listener, request):
        self.peer, self.listener, self.request = peer, listener, request.encode()
        self.number = 1 << 20

    def _send(self):
        """Patches in a new id and QP, as encoding a whole message is slow."""
        self.number += 1
        mad, number = self.request, self.number.to_bytes(4)
        self.peer.send_mad(mad[:24] + number + mad[28:56] + number[1:] + mad[59:])

    def _answer(self, kind):
        """Skips retries of earlier REPs."""
        while True:
            mad = self.peer.receive_mad(30 * SLOWDOWN)
            assert mad, f"no {kind.name}"
            if mad[17] == kind:
                return mad

    def admitted(self, count):
        """Sends requests, which the server accepts. Returns their ids."""
        ids = []
        for _ in range(count // BATCH):
            for _ in range(BATCH):
                self._send()
            for _ in range(BATCH):
                ids.append(self.listener.next_request())
                ids[-1].accept(self.number)
            while self.peer.receive_mad(0):
                pass
        return ids

    def refused(self, count):
        """Sends requests, and waits until each has been counted as refused."""
        total = ib_cm_counter("listener_full")
        for _ in range(count // BATCH):
            for _ in range(BATCH):
                self._send()
            total += BATCH
            wait_until(lambda: ib_cm_counter("listener_full") == total, "the refusals")
            while self.peer.receive_mad(0):
                pass

    def one_refusal(self):
        self._send()
        return Message.decode(self._answer(Kind.REJ))


def connect(peer, listener, make_request):
    request = peer.send(make_request())
    server = listener.next_request()
    server.accept(request.qpn)
    reply = peer.expect(Kind.REP, remote_id=request.local_id)
    peer.send(peer.answer(reply, Kind.RTU))
    server.expect(Event.ESTABLISHED)
    return reply, server


@case(small=True, long=True, each=[256, "default"], timeout=3000)
def flood_of_reqs(limit):
    client, node = veth_pair(None, "rxe")
    if limit != "default":
        set_value(LIMIT, limit)
    limit, port = int(LIMIT.read_text()), free_port()
    peer, channel = RocePeer(client, node), Channel(node.host)
    listener = channel.id().listen(ip_address(node.ip4, port))

    def request():
        return peer.request(service_id(port), ip_header(peer.address, peer.target))

    reply, established = connect(peer, listener, request)
    flood, log, at_rest = Flood(peer, listener, request()), KernelLog(), meminfo("SUnreclaim")
    half_open = flood.admitted(limit)
    when_full, ids = meminfo("SUnreclaim"), live_ids()
    equal(flood.one_refusal().reason, Reason.NO_RESOURCES)
    flood.refused(9 * limit)
    at_end = meminfo("SUnreclaim")

    note(f"{limit} requests took {when_full - at_rest} KiB, {9 * limit} more {at_end - when_full}")
    assert at_end - at_rest < 2048 + KIB_PER_REQUEST * limit
    assert at_end - when_full < 2048
    equal((live_ids(), listener.pending(), established.pending()), (ids, [], []))
    assert len(log.text.splitlines()) < 20, log.text

    # Connections and other listeners are served while this one is full.
    peer.send(peer.answer(reply, Kind.DREQ, remote_qpn=reply.qpn))
    established.expect(Event.DISCONNECTED)
    rping(node, node)

    for cm_id in half_open:
        cm_id.destroy()
    while peer.receive_mad(1):
        pass
    connect(peer, listener, request)
    channel.close()
    expect_no_ids()


main()
