#!/usr/bin/env python3
# SPDX-License-Identifier: GPL-2.0
"""Each message of a connect and of a disconnect, lost or repeated between two rxe devices."""

import collections
import select
import socket
import threading
from concurrent.futures import ThreadPoolExecutor

from lib.cm_peer import expect_no_ids
from lib.host import Namespace
from lib.ib_cm_wire import Kind, Message
from lib.ktap import DEBUG_KERNEL, LONG, case, defer, equal, main, shared, wait_until
from lib.rdma import Node, free_port
from lib.ucma import Channel, Event, ip_address, service_id

CONNECT, DISCONNECT = ("REQ", "REP", "RTU"), ("DREQ", "DREP")
# "replay" repeats the message once the exchange that it is part of is over.
FAULTS = "drop", "duplicate", "replay"
MATRIX = [
    (fault, message, closer)
    # The quick suite on the debug kernel takes only the fault that makes timers run.
    for fault in (FAULTS[:1] if DEBUG_KERNEL and not LONG else FAULTS)
    for message in CONNECT + DISCONNECT
    for closer in (["client"] if message in CONNECT else ["client", "server"])
]
# Ethernet, IPv4, UDP, BTH and DETH.
MAD_OFFSET = 14 + 20 + 8 + 12 + 8


class Plan:
    """What happens to the first message of one kind on one connection."""

    def __init__(self, fault, message):
        self.fault, self.kind = fault, Kind[message]
        self.seen = collections.Counter()
        self.held = None

    def copies(self, kind, send):
        self.seen[kind] += 1
        if kind != self.kind or self.seen[kind] > 1:
            return 1
        self.held = send
        return {"drop": 0, "duplicate": 2, "replay": 1}[self.fault]


class Wire:
    """A client and a server, and a thread that carries the frames between them."""

    def __init__(self):
        middle, self.nodes, self.taps = Namespace("wire"), [], []
        for number in 1, 2:
            node = Node(Namespace(), "eth0", f"10.0.0.{number}", "")
            middle.ip(f"link add tap{number} up type veth peer eth0 netns {node.host.name}")
            node.host.ip(f"address add {node.ip4}/24 dev eth0", "link set eth0 up")
            self.nodes.append(node.attach("rxe"))
            with middle.entered():
                tap = socket.socket(socket.AF_PACKET, socket.SOCK_RAW)
            defer(tap.close)
            tap.bind((f"tap{number}", socket.ETH_P_ALL))
            self.taps.append(tap)
        # By service id, and by each end's communication id.
        self.plans = {}
        self.stopping = threading.Event()
        thread = threading.Thread(target=self._carry)
        thread.start()
        defer(thread.join)
        defer(self.stopping.set)

    def _carry(self):
        while not self.stopping.is_set():
            for tap in select.select(self.taps, [], [], 0.2)[0]:
                frame, (_, _, direction, *_) = tap.recvfrom(2048)
                if direction != socket.PACKET_OUTGOING:
                    self._forward(frame, self.taps[tap is self.taps[0]])

    def _forward(self, frame, tap):
        copies = 1
        if frame[12:14] == b"\x08\0" and frame[23] == socket.IPPROTO_UDP:
            message = Message.decode(frame[MAD_OFFSET:])
            plan = self.plans[message.service_id if message.kind == Kind.REQ else message.remote_id]
            self.plans[message.local_id] = plan
            copies = plan.copies(message.kind, lambda: tap.send(frame))
        for _ in range(copies):
            tap.send(frame)


def connect_and_disconnect(wire, port, fault, message, closer, slow_client=False):
    plan = wire.plans[service_id(port)] = Plan(fault, message)
    client_channel, server_channel = (Channel(node.host) for node in wire.nodes)
    address = ip_address(wire.nodes[1].ip4, port)
    listener = server_channel.id().listen(address)

    client = client_channel.id().resolve_address(address).resolve_route().connect(qpn=port)
    server = listener.next_request()
    server.accept(qpn=port)
    client.expect(Event.CONNECT_RESPONSE)
    if slow_client:
        wait_until(lambda: plan.seen[Kind.MRA], "an MRA for a repeat of the REP")
    client.establish()
    server.expect(Event.ESTABLISHED)
    if fault == "replay" and message in CONNECT:
        plan.held()
        if message == "REP":
            wait_until(lambda: plan.seen[Kind.RTU] > 1, "a second RTU")

    first, second = (client, server) if closer == "client" else (server, client)
    first.disconnect()
    equal(second.expect(Event.DISCONNECTED).status, 0)
    second.disconnect()
    equal(first.expect(Event.DISCONNECTED).status, 0)
    if fault == "replay" and message in DISCONNECT:
        plan.held()
        if message == "DREQ":
            wait_until(lambda: plan.seen[Kind.DREP] > 1, "a second DREP")

    for cm_id in client, server:
        cm_id.expect(Event.TIMEWAIT_EXIT)
    equal([cm_id.pending() for cm_id in (client, server, listener)], [[], [], []], "other events")
    assert plan.seen[plan.kind] >= (2 if fault == "drop" else 1), plan.seen
    equal(plan.seen[Kind.REJ], 0, "REJs")
    client_channel.close()
    server_channel.close()


@shared
def outcomes():
    """Runs the whole matrix at once, as each connection ends with a time-wait."""
    wire = Wire()
    with ThreadPoolExecutor(len(MATRIX)) as pool:
        return {row: pool.submit(connect_and_disconnect, wire, free_port(), *row) for row in MATRIX}


@case(each=MATRIX, debug=True)
def survives(*row):
    outcomes()[row].result()


@case()
def a_slow_client_does_not_make_a_lost_rtu_cost_a_minute():
    connect_and_disconnect(Wire(), free_port(), "drop", "RTU", "client", slow_client=True)


@case(debug=True)
def nothing_is_left():
    outcomes()
    expect_no_ids()


main()
