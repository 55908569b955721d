#!/usr/bin/env python3
# SPDX-License-Identifier: GPL-2.0
"""Instruction counts, and waits for the CPU. `scripts/selftest --count` runs this."""

import re
import signal
import statistics
import time
from pathlib import Path

from lib import cost
from lib.host import MAIN
from lib.iwarp import connect_apps, counter, pattern, start_app
from lib.kernel import Trace
from lib.ktap import case, equal, main, note, shared, wait_until
from lib.verbs import Wr

# The most that a row may cost behind a firewall, as a ratio to its first peer.
BOUNDS = {
    "Write, 64 KiB": 2.6,
    "Read, 64 KiB": 2.95,
    "Send, standard FPDUs": 3.95,
    "Send, 64 B": 1.16,
    "Round trip": 1.35,
    "Read, 64 B": 1.13,
    "32 Sends, one by one": 0.5,
    "32 Reads, one by one": 0.4,
    "By hand: Send, 64 B": 0.985,
    "By hand: Read, 4 KiB": 0.56,
    "By hand: Write, 64 KiB": 0.2,
    "By hand: 32 Sends, one by one": 0.55,
    "Connect, iWARP": 1.42,
    "Connect, ib_cm": 1.15,
}
ROWS = {row.name: row for row in cost.ROWS if row.name in BOUNDS}
MAX_LATENESS_US = 300
MIB = 1 << 20


@shared
def counts():
    runs = [row.run(setup) for row in ROWS.values() for setup in (row.ours, row.peers[0])]
    return cost.count_runs(runs, firewall=True)


if cost.COUNTING:

    @case(each=list(BOUNDS), timeout=600)
    def ratio_is_within_its_bound(name):
        row = ROWS[name]
        ours, peer = (counts()[row.run(setup)].busy for setup in (row.ours, row.peers[0]))
        note(f"{ours} / {peer} = {ours / peer:.2f}")
        assert ours / peer < BOUNDS[name]

    def held_posts(operation):
        nodes = cost.prepare(cost.FERRULE, False)
        cost.count(nodes, operation)
        return counter(nodes[0], "tx_held_posts")

    @case(each=["send", "write", "read", "request depth=3"])
    def no_post_waits(operation):
        equal(held_posts(f"{operation} count=50"), 0, "posts that waited")

    @case()
    def no_post_waits_while_a_cq_is_armed():
        # The last post of each eight is signalled, and its completion uses up the arming.
        assert held_posts("write depth=8 last events count=50") <= 51

    @case(each=[("request depth=8", 35, 50), ("send depth=8 events", 0, 15)])
    def last_post_of_a_run_leaves_in_time(operation, least_us, most_us):
        nodes = cost.prepare(cost.FERRULE, False)
        trace = Trace("ferrule/ferrule_cpl", "net/net_dev_queue", with_times=True)
        # Only a connection's first run has an unknown length. An interrupt may break one or two up.
        cost.count(nodes, f"{operation} pairs=9 count=1")
        events = [(float(re.search(r" ([\d.]+): ", line)[1]), line) for line in trace.lines()]
        posts = [
            time
            for time, line in events
            if f"{nodes[0].device} -> TX_DATA" in line and "88 bytes" in line
        ]
        packets = [time for time, line in events if "net_dev_queue" in line]
        waits = [
            round((min(it for it in packets if it > last) - last) * 1e6) for last in posts[7:72:8]
        ]
        note(f"each eighth post waited for {waits} us")
        assert counter(nodes[0], "tx_held_posts") >= 30
        assert least_us <= statistics.median(waits) <= most_us

    @case()
    def a_withheld_ack_leaves_before_the_sender_repeats_itself():
        nodes = cost.prepare(cost.FERRULE, False)
        apps = [start_app(node) for node in nodes]
        qp, _ = connect_apps(*apps, nodes[1].ip4)
        local, remote = (app.region(4096) for app in apps)
        for _ in range(20):
            qp.post(Wr.READ, local.sge(), rkey=remote.rkey, address=remote.address)
            qp.send_cq.next()
            # Longer than TCP's tail loss probe takes, and shorter than its delayed ACK.
            time.sleep(0.02)
        assert counter(nodes[0], "tx_late_acks") >= 10
        equal(counter(nodes[1], "tcp_retransmits"), 0, "segments sent again")

    @case(each=[("WRITE", "large", 1, 64 * MIB), ("READ", "standard", 4, 0)])
    @case(each=[("READ", "large", 1, 64 * MIB), ("WRITE", "standard", 16, 64 * MIB)], long=True)
    def bulk_data_lets_a_real_time_task_run(verb, fpdus, flows, send_buffer):
        nodes = cost.prepare(cost.STANDARD if fpdus == "standard" else cost.FERRULE, False)
        for node in nodes if send_buffer else []:
            with node.host.entered():
                Path("/proc/sys/net/ipv4/tcp_wmem").write_text(f"4096 {send_buffer} {send_buffer}")
        apps, size, rounds = [start_app(node) for node in nodes], 16 * MIB // flows, 16
        qps = [connect_apps(*apps, nodes[1].ip4)[0] for _ in range(flows)]
        data, receiver = pattern(size), nodes[verb == "WRITE"]
        local = apps[0].region(data if verb == "WRITE" else size)
        remote = apps[1].region(size if verb == "WRITE" else data)

        task = MAIN.spawn("exec lateness")
        task.wait_for("ready")
        for qp in qps * rounds:
            qp.post(Wr[verb], local.sge(), rkey=remote.rkey, address=remote.address)
        total = size * flows * rounds
        wait_until(lambda: counter(receiver, "rx_bytes") == total, "the data")
        task.signal(signal.SIGTERM)
        samples, median, high, worst = map(int, task.wait().split()[1:])
        note(f"{samples} times late by {median} us (median), {high} (99%), {worst} (worst)")
        equal(local.read() == remote.read(), True, "whether the data is right")
        assert samples > 800, "too few samples for a 99th percentile"
        assert high <= MAX_LATENESS_US

    @case()
    def queue_pairs_get_no_dearer_as_others_go():
        app = start_app(cost.prepare(cost.FERRULE, False)[0])
        cq = app.cq()
        small = [app.qp(send_wr=1, recv_wr=1, sges=1, inline=0, cq=cq) for _ in range(600)]

        def nanoseconds_for_one():
            """Each of its rings is too large for the gap that a small pair leaves."""
            start, count = time.monotonic_ns(), 50
            app.repeat(count, f"create_qp 0 {app.pd} {cq.handle} {cq.handle} 0 255 255 1 0 0")
            return (time.monotonic_ns() - start) // count

        before = nanoseconds_for_one()
        for qp in small[::2]:
            qp.destroy()
        after = nanoseconds_for_one()
        note(f"{before} instructions before, and {after} after")
        assert after < before * 1.2


main()
