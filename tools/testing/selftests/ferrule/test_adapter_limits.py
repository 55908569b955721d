#!/usr/bin/env python3
# SPDX-License-Identifier: GPL-2.0
"""The adapter under floods, and taken away under load."""

import contextlib
import itertools
import os
import time
from pathlib import Path

from lib.adapter import Wire, table, unseen_by_host
from lib.host import MAIN, Namespace
from lib.iwarp import Rig, counted, counter
from lib.kernel import DEBUGFS, KernelLog, meminfo, set_value, time_wait_sockets, unload, workers
from lib.ktap import REPEATS, case, defer, equal, main, note, scope, wait_until
from lib.rdma import free_port, rping, rping_server, veth_pair

MAX_BACKLOG = 1024
MAX_TIME_WAIT = 4096


@case(small=True, long=True)
def ten_times_the_cap_in_syns():
    rig = Rig(nodes=veth_pair(None, "ferrule"))
    port = rig.listen(backlog=100_000)
    equal(table(rig.node, "listeners")[0]["backlog"], str(MAX_BACKLOG), "backlog")
    session, wire, log = (
        rig.establish("responder", port=port),
        Wire(rig.plain, rig.node),
        KernelLog(),
    )
    # The SYN-ACKs go to a host that ignores them, so the handshakes stay half open.
    rig.node.host.ip(f"route add 10.9.0.0/16 via {rig.plain.ip4}")
    slab, started = meminfo("SUnreclaim"), time.monotonic()
    with unseen_by_host(rig.node):
        for number in range(10 * MAX_BACKLOG):
            wire.source = bytes([10, 9, number // 250, number % 250 + 1])
            wire.send(wire.ip(6, wire.syn(port)))
            if number % MAX_BACKLOG == 0:
                session.check_traffic()
        grown = meminfo("SUnreclaim") - slab
        note(f"slab grew by {grown} KiB")
        assert grown < 2048
        # A full listener gives up a handshake after seven seconds, and another takes its place.
        seconds, cookies = time.monotonic() - started, counter(rig.node, "tcp_syn_cookies")
        note(f"{cookies} cookies in {seconds:.0f} s")
        assert cookies >= max(8 - seconds // 7, 1) * MAX_BACKLOG
        equal([len(table(rig.node, name)) for name in ("connections", "l2t")], [1, 1])
        with counted(rig.node, "tcp_syn_cookies"):
            rig.establish("responder", port=port).check_traffic()
    assert len(log.text.splitlines()) < 5, log.text


@case(small=True, long=True, timeout=900)
def time_wait_is_capped():
    client, server = veth_pair("ferrule", "ferrule")
    others = time_wait_sockets()
    for closed in range(1024, 2 * MAX_TIME_WAIT + 1, 1024):
        with scope():
            port = free_port()
            ends = [server.host.spawn(f"connect_rate -s {server.ip4} {port} 1024")]
            wait_until(lambda: table(server, "listeners"), "the listener")
            ends.append(client.host.spawn(f"connect_rate -c {server.ip4} {port} 1024"))
            for end in ends:
                end.wait_for("established", 300)
            for end in reversed(ends):
                end.send("\n")
                end.wait()
                wait_until(lambda: not table(client, "connections"), "the close")
        held, overflows = time_wait_sockets() - others, counter(client, "tcp_time_wait_overflows")
        note(f"{closed} closed, {held} in TIME-WAIT, {overflows} skipped it")
        # TCP takes no lock for the limit, so all CPUs can take the last place at once.
        assert 0 < held < MAX_TIME_WAIT + os.cpu_count()
        assert closed > MAX_TIME_WAIT or not overflows
    assert overflows > 0
    rping(client, server)
    wait_until(lambda: not time_wait_sockets(), "the end of TIME-WAIT", 90)


def delete_link(node, _programs):
    node.host.run(f"rdma link delete {node.device}")


def delete_port(node, _programs):
    set_value(Path("/sys/module/ferrule/parameters/port_wait_s"), 0)
    node.host.ip("link delete eth0")


def kill_program(node, programs):
    programs[0].kill()
    wait_until(lambda: not table(node, "connections") + table(node, "l2t"), "empty tables", 90)
    delete_link(node, programs)


def delete_namespace(node, programs):
    programs[0].kill()
    node.host.delete()


def unload_modules(_node, programs):
    for program in programs:
        program.kill()
    unload("ferrule")


def traffic(client, server):
    listener, port = rping_server(server, options="-S 60000")
    pinger = client.host.spawn(f"rping -c -a {server.ip4} -p {port} -V -S 60000")
    wait_until(lambda: counter(server, "cpl_rx_data") > 20, "traffic")
    return listener, pinger


def connects(client, server):
    port = free_port()
    listener = server.host.spawn(f"connect_rate -s {server.ip4} {port} 5000")
    wait_until(lambda: table(server, "listeners"), "the listener")
    caller = client.host.spawn(f"connect_rate -c {server.ip4} {port} 5000")
    wait_until(lambda: counter(server, "cpl_pass_accept_req") > 20, "connects")
    return listener, caller


TEARDOWNS = [kill_program, delete_link, delete_port, delete_namespace, unload_modules]


def tear_down(load, teardown):
    client, server = veth_pair("ferrule", "ferrule")
    teardown(server, load(client, server))
    wait_until(lambda: not (DEBUGFS / "ferrule" / server.device).exists(), "the adapter's end")
    if teardown is delete_link:
        wait_until(lambda: not table(client, "connections"), "the peer to hear of it")
    if teardown is delete_namespace:
        wait_until(lambda: "eth0" not in client.host.run("ip link"), "the namespace's end")
        # The device's clean-up runs there.
        MAIN.run(f"ip netns add {server.host.name}")


USUAL = [(traffic, delete_port), (connects, delete_link), (traffic, unload_modules)]
OTHERS = [each for each in itertools.product([traffic, connects], TEARDOWNS) if each not in USUAL]


@case(each=USUAL[:1], timeout=3600)
@case(each=USUAL[1:], debug=True, timeout=3600)
@case(each=OTHERS, long=True, timeout=3600)
def taken_away_under(load, teardown):
    for _ in range(REPEATS):
        with scope():
            tear_down(load, teardown)


def is_asleep_in(pid, function):
    return function in Path(f"/proc/{pid}/stack").read_text()


def a_worker_is_in(function):
    with contextlib.suppress(OSError):
        return any(is_asleep_in(worker.name, function) for worker in workers())


@case(debug=True)
def link_add_gives_way_to_its_ports_removal():
    """The clean-up waits for link add's port, a module for the clean-up, link add for that."""
    gate = Path("/sys/module/netns_gate/parameters")
    doomed, node = veth_pair(None, None)
    MAIN.run("modprobe -a iw_ferrule netns_gate")
    (gate / "closed").write_text("1")
    try:
        doomed.host.delete()
        wait_until(lambda: (gate / "reached").read_text() == "Y\n", "the clean-up")
        module = MAIN.spawn("exec rmmod netns_gate")
        wait_until(lambda: is_asleep_in(module.pid, "unregister_pernet_subsys"), "rmmod to wait")
        link_add = node.host.spawn("exec rdma link add late type ferrule netdev eth0")
        wait_until(lambda: is_asleep_in(link_add.pid, "nldev_newlink"), "link add to wait")
    finally:
        (gate / "closed").write_text("0")
    link_add.wait_for("No such device", 10)
    module.wait()


@case(debug=True)
def namespace_outlasts_a_links_removal_from_it():
    """Link delete sends a uevent in each namespace, through a socket that the clean-up frees."""
    gate = Path("/sys/module/compat_gate/parameters")
    node, _ = veth_pair("ferrule", None)
    doomed = Namespace("doomed")
    MAIN.run("modprobe compat_gate")
    defer(MAIN.run, "rmmod compat_gate")
    (gate / "netns").write_text(str(Path("/run/netns", doomed.name).stat().st_ino))
    try:
        deletion = MAIN.spawn(f"exec rdma link delete {node.device}")
        wait_until(lambda: (gate / "reached").read_text() == "Y\n", "link delete")
        doomed.delete()
        wait_until(lambda: a_worker_is_in("rdma_dev_exit_net"), "the clean-up to wait", 10)
    finally:
        (gate / "netns").write_text("0")
    deletion.wait()


main()
