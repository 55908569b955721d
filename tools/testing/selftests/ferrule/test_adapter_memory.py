#!/usr/bin/env python3
# SPDX-License-Identifier: GPL-2.0
"""The adapter and its iWARP driver, with each allocation failing in turn."""

import contextlib
import socket
import struct
from pathlib import Path

from lib import gateways
from lib.adapter import host_socket, table
from lib.allocations import THIS_THREAD, count_only_near, each_allocation_fails
from lib.iwarp import Rig
from lib.iwarp_wire import REQUEST_KEY, Frame
from lib.kernel import DEBUGFS, workers
from lib.ktap import DEBUG_KERNEL, case, main, note, scope, wait_until
from lib.paths import Pinger, check_wire, wait_for_path
from lib.rdma import free_port, rping, veth_pair
from lib.verbs import Cm


# The allocator's own frames are among them. Deeper down, the kernel makes thousands of
# allocations for the namespace and for sysfs, and a failure reaches us as the first one's does.
FRAMES = 9


def check_each(attempt, tasks, least=3):
    count = len(each_allocation_fails(attempt, tasks, most=1000))
    note(f"{count} allocations")
    assert count >= least


def check_nothing_is_left(rig):
    rig.app.clear()
    names = "listeners", "connections", "l2t", "ports"
    wait_until(lambda: not any(table(rig.node, name) for name in names), "empty tables")


def link_add(rig):
    def attribute(kind, text):
        value = text.encode() + b"\0"
        return struct.pack("HH", 4 + len(value), kind) + value + bytes(-len(value) % 4)

    netlink_rdma, newlink, name, link_type, netdev = 20, 5 << 10 | 3, 2, 65, 51
    body = attribute(name, "starved") + attribute(link_type, "ferrule") + attribute(netdev, "eth0")
    request = struct.pack("IHHII", 16 + len(body), newlink, 1, 0, 0) + body

    def attempt(failing):
        channel = host_socket(rig.plain.host, socket.AF_NETLINK, socket.SOCK_RAW, netlink_rdma)
        with failing(), contextlib.suppress(OSError):
            channel.send(request)
        if Path("/sys/class/infiniband/starved").exists():
            rig.plain.host.run("rdma link delete starved")
        wait_until(lambda: not (DEBUGFS / "ferrule/starved").exists(), "the adapter's end")

    def caller():
        return THIS_THREAD

    for module, tasks in ("iw_ferrule", caller), ("ferrule", caller), ("ferrule", workers):
        with scope():
            count_only_near(module, FRAMES)
            check_each(attempt, tasks)
    rping(rig.plain.attach("ferrule"), rig.node)


def listen(rig):
    def attempt(failing):
        id = rig.app.new_id()
        with failing(), contextlib.suppress(OSError):
            rig.app.call("listen", id, "::", free_port(), 8)
        check_nothing_is_left(rig)

    check_each(attempt, lambda: [f"/proc/{rig.app.process.pid}"])


def connect(rig):
    def attempt(failing):
        qp = rig.app.qp(rig.app.resolve(rig.plain.ip4, free_port()))
        with failing(), contextlib.suppress(OSError):
            qp.connect()
        check_nothing_is_left(rig)

    check_each(attempt, lambda: [f"/proc/{rig.app.process.pid}"])


def request(rig):
    def attempt(failing):
        port = rig.listen()
        with failing(), contextlib.suppress(OSError):
            peer = rig.dial(port)
            # The reset itself may be what cannot be allocated. A probe draws another.
            peer.socket.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
            peer.socket.setsockopt(socket.IPPROTO_TCP, socket.TCP_KEEPIDLE, 2)
            peer.put(Frame().pack(REQUEST_KEY))
            wait_until(
                lambda: not peer.is_silent(0.01) or rig.app.cm_event(10), "a reset or a request"
            )
        rig.app.clear()
        peer.reset()
        check_nothing_is_left(rig)

    check_each(attempt, workers)


def accept(rig):
    def attempt(failing):
        peer = rig.dial(rig.listen())
        peer.put(Frame().pack(REQUEST_KEY))
        qp = rig.app.qp(rig.app.expect(Cm.CONNECT_REQUEST).id)
        with failing(), contextlib.suppress(OSError):
            qp.accept()
        peer.reset()
        check_nothing_is_left(rig)

    check_each(attempt, lambda: [f"/proc/{rig.app.process.pid}"])


if DEBUG_KERNEL:

    @case(each=[link_add, listen, connect, request, accept], long=True, timeout=3600)
    def allocations_fail_in(operation):
        rig = Rig(nodes=veth_pair(None, "ferrule"))
        operation(rig)
        rig.establish("responder").check_traffic()

    @case(long=True, timeout=3600)
    def allocations_fail_in_a_path_update():
        site = gateways.Site("ferrule", peers=("remote",))
        pinger = Pinger(site.client, site.remote)
        pinger.pause()

        def attempt(failing):
            with failing():
                gateways.move_gateway(site)
                wait_for_path(site.client, site.remote, mac=site.gateway().mac)
            with pinger.running():
                check_wire(site, site.client, site.remote.ip4, site.gateway())

        check_each(attempt, workers, least=1)


main()
