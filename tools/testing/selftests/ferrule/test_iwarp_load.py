#!/usr/bin/env python3
# SPDX-License-Identifier: GPL-2.0
"""ferrule among clients that never speak, processes that are killed, and idle connections."""

import errno
import json
import random
import select
import socket
import time

from lib.host import MAIN
from lib.iwarp import Rig, configure, counter, link
from lib.kernel import KernelLog, meminfo, use_cms
from lib.ktap import DEBUG_KERNEL, REPEATS, case, equal, main, note, scope, wait_until
from lib.paths import memory_per_connection
from lib.rdma import free_port, rping, veth_pair, wait_for_listener

# Connections of one listener that have not yet been accepted.
CAP = 1024
BATCH = 64


@case(small=True, long=True, timeout=900)
def ten_times_the_cap_in_silent_clients():
    rig = Rig(nodes=veth_pair(None, "ferrule"))
    port = rig.listen()
    established = rig.establish("responder", port=port)
    # So that it is the cap which turns clients away, and not the time-out.
    configure(mpa_timeout_ms=900_000)
    log, held, available = KernelLog(), {}, []

    def wait_for_resets(count):
        deadline = time.monotonic() + 60
        while len(held) > count:
            assert time.monotonic() < deadline, f"{len(held)} clients are held"
            for descriptor, _ in poller.poll(1):
                held.pop(descriptor).close()

    with select.epoll() as poller, rig.plain.host.entered():
        try:
            for _ in range(10):
                for _ in range(CAP // BATCH):
                    for _ in range(BATCH):
                        client = socket.socket(type=socket.SOCK_STREAM | socket.SOCK_NONBLOCK)
                        held[client.fileno()] = client
                        equal(client.connect_ex((rig.node.ip4, port)), errno.EINPROGRESS)
                        poller.register(client, select.EPOLLIN)
                    wait_for_resets(CAP)
                established.check_traffic(100)
                available.append(meminfo("MemAvailable"))
            equal(len(held), CAP, "clients held")
        finally:
            for client in held.values():
                client.close()

    note(f"KiB available at each multiple of the cap: {available}")
    assert available[0] - min(available) < 16 << 10, "memory grows past the cap"
    assert counter(rig.node, "backlog_drops") >= 9 * CAP
    assert len(log.text.splitlines()) < 300, "the log is flooded"

    def served():
        try:
            return rig.establish("responder", port=port)
        except (ConnectionError, EOFError):
            return None

    wait_until(served, "a good client to be served").check_traffic()


def resources(node):
    (summary,) = json.loads(MAIN.run(f"rdma -j res show {node.device}"))
    return summary


# A server and a client that go on long enough to be killed at work.
WORKLOADS = {
    "connects": ("ucmatose -c 400 -C 0 -b", "ucmatose -c 400 -C 0 -s"),
    "traffic": ("rping -s -V -S 65535 -a", "rping -c -V -S 65535 -a"),
}


@case(long=True, timeout=1800, each=[(w, v) for w in WORKLOADS for v in ("client", "server")])
def killed_during(workload, victim):
    client, server = link("ferrule", "ferrule")
    serve, call = WORKLOADS[workload]
    before = [resources(client), resources(server)]
    delays = random.Random(0)
    for _ in range(max(REPEATS // 2, 2)):
        with scope():
            port, established = free_port(), counter(client, "established")
            processes = {"server": server.host.spawn(f"exec {serve} {server.ip4} -p {port}")}
            wait_for_listener(server.host, port, processes["server"])
            processes["client"] = client.host.spawn(f"exec {call} {server.ip4} -p {port}")
            wait_until(lambda: counter(client, "established") > established, "a connection", 60)
            time.sleep(delays.random() / 20)
            processes.pop(victim).kill()
            if workload == "traffic":
                processes.popitem()[1].wait_for("DISCONNECT EVENT")
    wait_until(lambda: [resources(client), resources(server)] == before, "the objects to go")
    rping(client, server)


# The debug kernel's structures have other sizes.
if not DEBUG_KERNEL:

    @case(long=True, timeout=600)
    def idle_connection_takes_at_most_a_tenth_more_memory_than_siws():
        kibibytes = {}
        for kind in "ferrule", "siw":
            with scope():
                if kind == "siw":
                    use_cms("stock")
                kibibytes[kind] = memory_per_connection(*veth_pair(kind, kind), 2000)
        note(kibibytes)
        assert kibibytes["ferrule"] <= 1.1 * kibibytes["siw"]


main()
