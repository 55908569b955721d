#!/usr/bin/env python3
# SPDX-License-Identifier: GPL-2.0
"""What the owner of a RoCE connection is told, and when it is told nothing."""

import errno
import os
import re
import time
import traceback

from lib import gateways, ucma
from lib.allocations import each_allocation_fails, starve_workers
from lib.gateways import FAR, Site, Tap, load_hardware_like_rxe, new_mac
from lib.host import MAIN
from lib.iwarp import counted
from lib.kernel import KernelLog, Trace, set_value, unload
from lib.ktap import (
    DEBUG_KERNEL,
    case,
    defer,
    equal,
    main,
    note,
    refusal,
    scope,
    shared,
    wait_until,
)
from lib.owners import PATH_MOVED, ask_for_path_events, connect, listening, qp_numbers, resolved
from lib.paths import (
    PARAMETERS,
    Pinger,
    check_wire,
    counter,
    idle_connections,
    path,
    paths,
    settle,
    wait_for_path,
)
from lib.rdma import free_port, wait_for_listener
from lib.storage import NvmeDisk, main_pair, write_and_compare
from lib.ucma import Event

NOBODY = 65534


@shared
def the_site():
    load_hardware_like_rxe()
    return Site("rxe")


def start_server(program, peer, family):
    port = free_port()
    server = peer.host.spawn(f"{program} -s {peer.address(family)} {port}")
    wait_for_listener(peer.host, port, server)
    return server, port


def keeps_receiving(server):
    server.wait_for("received", count=server.output.count("received") + 5)


def follows_each_move(site, family, server, moves_told):
    """Each change gives one event, after which the frames have the right addresses."""
    keeps_receiving(server)
    moves = [gateways.move_gateway, gateways.change_gateway_mac, gateways.change_own_mac]
    for count, move in enumerate(moves, 1):
        move(site, family)
        wait_until(lambda count=count: moves_told() >= count, f"an event for {move.__name__}")
        keeps_receiving(server)
        check_wire(site, site.client, site.remote.address(family), site.gateway(family))
    settle()
    equal(moves_told(), len(moves), "events")


@case()
def sample_outlasts_the_loss_of_its_carrier():
    """It runs before the_site() loads an rxe that does not hear of dropped packets."""
    MAIN.run("modprobe rdma_path")
    site = Site("rxe", ["neighbour"])
    server, port = start_server("path_ud_owner", site.neighbour, 4)
    client = site.client.host.spawn(f"path_ud_owner -c {site.neighbour.ip4} {port}")
    keeps_receiving(server)
    (tap,), peer = site.client.taps, site.neighbour
    # Otherwise the packets would soon wait for ARP, and not reach the port.
    site.client.host.ip(f"neighbour replace {peer.ip4} dev eth0 lladdr {peer.mac} nud permanent")
    defer(site.client.host.ip, f"neighbour delete {peer.ip4} dev eth0")
    defer(site.switch.ip, f"link set {tap} up")
    with counted(site.client, "send_err"):
        site.switch.ip(f"link set {tap} down")
        client.wait_for("unreachable: Network is down")
    site.switch.ip(f"link set {tap} up")
    client.wait_for("moved")
    keeps_receiving(server)


@case(each=[("path_ud_owner", 4)])
@case(each=[("path_rc_owner", 6)], long=True)
def sample_follows_its_peer(program, family):
    site = the_site()
    server, port = start_server(program, site.remote, family)
    client = site.client.host.spawn(f"{program} -c {site.remote.address(family)} {port}")
    follows_each_move(site, family, server, lambda: client.output.count("moved"))
    equal(client.output, "moved\n" * 3)
    assert "moved" not in server.output
    if program == "path_rc_owner":
        numbers = [int(number) for number in re.findall(r"received (\d+)\n", server.output)]
        equal(numbers, list(range(len(numbers))), "messages")


@case(debug=True)
def kernel_sample_follows_its_peer():
    site, log = the_site(), KernelLog()
    server, port = start_server("path_ud_owner", site.remote, 6)
    site.client.host.run(f"modprobe path_kernel_owner address={site.remote.ip6} port={port}")
    defer(unload, "path_kernel_owner")
    follows_each_move(site, 6, server, lambda: log.text.count("moved to"))
    equal(re.findall(r"moved to (\S+)", log.text)[-1], site.gateway(6).mac)


@case(each=["path_ud_owner", "path_rc_owner"])
def passive_side_is_told_too(program):
    site = the_site()
    server, port = start_server(program, site.neighbour, 4)
    site.client.host.spawn(f"{program} -c {site.neighbour.ip4} {port}")
    keeps_receiving(server)
    gateways.change_own_mac(site)
    server.wait_for("moved")
    keeps_receiving(server)
    equal(server.output.count("moved"), 1)


@case(long=True)
def rc_connection_dies_without_tracking():
    site = the_site()
    server, port = start_server("path_rc_owner", site.neighbour, 4)
    client = site.client.host.spawn(f"path_rc_owner -c {site.neighbour.ip4} {port}")
    keeps_receiving(server)
    set_value(PARAMETERS / "tracking", 0)
    gateways.change_peer_mac(site)
    assert "retry counter exceeded" in client.wait(check=False), client.output


@case()
def outage_and_return_are_reported():
    site = the_site()
    caller, _ = connect(site.client, site.remote, events=True)
    site.client.host.ip(f"route delete {FAR[4]}")
    with scope():
        defer(site.client.host.ip, site.route("add", 4))
        equal(caller.expect(Event.ADDR_CHANGE).status, -errno.ENETUNREACH)
    equal(caller.expect(Event.ADDR_CHANGE).status, PATH_MOVED)
    sqd = 4
    equal(caller.qp_attr(sqd).mask, ucma.Mask.STATE | ucma.Mask.AV)


@case(long=True)
def table_names_why_a_peer_is_unreachable():
    site = the_site()
    client, peer = site.client, site.add_host("fickle", "near", 30)
    connect(client, peer)
    row = wait_for_path(client, peer, state="ready", mac=peer.mac)
    equal((row.device, row.via, row.mtu, row.users), ("eth0", peer.ip4, "1500", "1"))

    site.switch.ip(f"link set {peer.taps[0]} down")
    wait_for_path(peer, client, state="device-down")
    client.host.flush_neighbours(f"{peer.ip4}")
    wait_for_path(client, peer, state="no-answer")
    site.switch.ip(f"link set {peer.taps[0]} up")
    wait_for_path(client, peer, state="ready", mac=peer.mac)


@case(debug=True)
def qp_that_cannot_be_retargeted_ends_with_its_next_hop():
    site, log = the_site(), KernelLog()
    caller, callee = connect(site.client, site.neighbour)
    gateways.change_peer_mac(site)
    equal(caller.expect(Event.DISCONNECTED).status, 0)
    callee.expect(Event.DISCONNECTED)
    caller.expect(Event.TIMEWAIT_EXIT)
    assert f"to {site.neighbour.ip4}, which answers by {site.neighbour.mac}" in log.text, log.text


@case()
def disconnect_follows_the_move():
    site = the_site()
    caller, callee = connect(site.client, site.remote, events=True)
    gateways.move_gateway(site)
    caller.expect(Event.ADDR_CHANGE)
    tap = Tap(site, site.client, site.remote.ip4)
    caller.disconnect()
    equal(tap.next().destination, site.gateway().mac)
    callee.expect(Event.DISCONNECTED)


@case(each=[False, True])
def closed_id_gets_no_event(events):
    site = the_site()
    caller, callee = connect(site.client, site.neighbour, events)
    caller.disconnect()
    callee.expect(Event.DISCONNECTED)
    callee.disconnect()
    caller.expect(Event.DISCONNECTED)
    equal(path(site.client, site.neighbour), None, "the closed connection's path")

    witness, _ = connect(site.client, site.neighbour, events=True)
    gateways.change_peer_mac(site)
    witness.expect(Event.ADDR_CHANGE)
    equal([event for event in caller.pending() if event != Event.TIMEWAIT_EXIT], [])


@case(long=True)
def other_namespace_is_not_disturbed():
    """Both clients have the same addresses and interface index."""
    site, twin = the_site(), Site("rxe", ["neighbour"])
    bystanders = [connect(twin.client, twin.neighbour, events)[0] for events in (False, True)]
    witness, _ = connect(site.client, site.neighbour, events=True)
    gateways.change_peer_mac(site)
    witness.expect(Event.ADDR_CHANGE)
    settle()
    equal([bystander.pending() for bystander in bystanders], [[], []])


def neighbour_changes(peer, count):
    """A command for many changes of a neighbour, of which the last is right."""
    macs = [new_mac() for _ in range(count - 1)] + [peer.mac]
    lines = "\n".join(f"neigh replace {peer.ip4} lladdr {mac} nud stale dev eth0" for mac in macs)
    return f"ip -batch - <<'END'\n{lines}\nEND"


@case()
def unread_events_coalesce():
    site = the_site()
    caller, _ = connect(site.client, site.neighbour, events=True)
    for mac in new_mac(), new_mac(), site.neighbour.mac:
        site.client.host.ip(f"neigh replace {site.neighbour.ip4} lladdr {mac} nud stale dev eth0")
        wait_for_path(site.client, site.neighbour, mac=mac)
    settle()
    equal(caller.pending(), [Event.ADDR_CHANGE])


@case(debug=True)
def storm_of_changes_ends_at_the_last_and_modules_unload():
    site = the_site()
    client, peer = site.client, site.neighbour
    with scope():
        victim, _ = idle_connections(client, peer, 50)
        rping = Pinger(client, peer)
        wait_for_path(client, peer, users=51)
        changes, started = counter("changes"), time.monotonic()
        storm = client.host.spawn(neighbour_changes(peer, 1000))
        wait_until(changes, "the storm to begin")
        victim.kill()
        storm.wait()
        wait_for_path(client, peer, mac=peer.mac, users=1)
        reported, millis = changes(), (time.monotonic() - started) * 1000
        note(f"1000 changes in {millis:.0f} ms were reported as {reported}")
        # Sweeps are 10 ms apart, by a clock that counts whole milliseconds.
        assert reported <= millis / 9 + 1
        rping.goes_on()
        check_wire(site, client, peer.ip4, peer)
    defer(MAIN.run, "modprobe rdma_path")
    unload("rdma_path")


@case(long=True)
def without_the_module_the_kernel_is_stock():
    site = the_site()
    unload("rdma_path")
    defer(MAIN.run, "modprobe rdma_path")
    with scope():
        equal(refusal(ask_for_path_events, ucma.Channel().id()), errno.EOPNOTSUPP)
        rping = Pinger(site.client, site.neighbour)
        gateways.change_peer_mac(site)
        rping.client.wait_for("RDMA_CM_EVENT_UNREACHABLE")


@case()
def option_must_be_an_int():
    the_site()
    equal(refusal(ask_for_path_events, ucma.Channel().id(), b"\1"), errno.EINVAL)


@case()
def paths_are_capped():
    site, log = the_site(), KernelLog()
    connect(site.client, site.neighbour)
    set_value(PARAMETERS / "max_paths", len(paths()))
    refused = counter("refused")

    connect(site.client, site.neighbour, events=True)
    equal(refused(), 0, "refusals of a path that exists")
    caller = resolved(site.client, site.remote, free_port(), events=True)
    equal(refusal(caller.connect, next(qp_numbers)), errno.ENOSPC)
    equal(refused(), 1)
    # An owner that asked for nothing connects as on a stock kernel.
    connect(site.client, site.remote)
    equal((refused(), path(site.client, site.remote)), (3, None))
    assert "max_paths" in log.text


@case()
def change_is_traced_and_costs_one_lookup():
    site = the_site()
    idle_connections(site.client, site.remote, 20)
    wait_for_path(site.client, site.remote, users=20, via=site.gateway().ip4)
    settle()
    trace, lookups, changes = Trace("rdma_path"), counter("route_lookups"), counter("changes")
    gateways.move_gateway(site)
    wait_for_path(site.client, site.remote, mac=site.gateway().mac, via=site.gateway().ip4)
    settle()
    equal((lookups(), changes()), (1, 1), "lookups and changes")
    (line,) = trace.lines()
    ends = f"src=::ffff:{site.client.ip4} dst=::ffff:{site.remote.ip4}"
    assert line.endswith(f"{ends} state=ready mac={site.gateway().mac} mtu=1500"), line


@case(long=True)
def noarp_device_gets_the_mac_that_ip_uses():
    site = the_site()
    client = site.add_host("noarp", "near", 31)
    connect(client, site.neighbour, events=True)
    client.host.ip("link set eth0 arp off")
    tap = Tap(site, client, site.neighbour.ip4)
    client.host.run(f"echo >/dev/udp/{site.neighbour.ip4}/9")
    used = tap.next().destination
    assert used not in (site.neighbour.mac, "00:00:00:00:00:00")
    wait_for_path(client, site.neighbour, state="ready", mac=used)


def name_the_qp(site, port, qp_number):
    """Runs as nobody: connects with a QP that is not its own, and expects no help with it."""
    with site.client.host.entered():
        try:
            os.setuid(NOBODY)
            caller = ucma.Channel().id()
            caller.resolve_address(ucma.ip_address(site.neighbour.ip4, port)).resolve_route()
            caller.connect(qp_number).expect(Event.CONNECT_RESPONSE)
            caller.establish()
            # It lasts until the path has moved.
            caller.expect(Event.DISCONNECTED)
            os._exit(0)
        except BaseException:
            note(traceback.format_exc())
            os._exit(1)


def ipv4_gid_index(node):
    table = MAIN.run(f"ibv_devinfo -v -d {node.device}")
    return re.search(rf"GID\[ *(\d+)\]:\s+::ffff:{node.ip4},", table)[1]


@case()
def another_process_qp_is_not_retargeted():
    """The QP even points at the same peer and peer QP, so only its owner differs."""
    site = the_site()
    client, peer, port = site.client, site.neighbour, free_port()
    pingpong = f"exec stdbuf -oL ibv_rc_pingpong -e -s 8 -n 100000000 -p {port}"
    peer.host.spawn(f"{pingpong} -d {peer.device} -g {ipv4_gid_index(peer)}")
    wait_until(lambda: peer.host.run(f"ss -Hltn sport = {port}"), "the server")
    owner = client.host.spawn(
        f"{pingpong} -d {client.device} -g {ipv4_gid_index(client)} {peer.ip4}"
    )
    owner.wait_for("remote address")
    local_qp, remote_qp = (int(number, 16) for number in re.findall(r"QPN (\w+)", owner.output))

    listener, port = listening(peer)
    stranger = os.fork() or name_the_qp(site, port, local_qp)
    callee = listener.next_request()
    callee.accept(remote_qp)
    callee.expect(Event.ESTABLISHED)
    probes = counter("probes")
    client.host.ip(f"neigh replace {peer.ip4} lladdr {new_mac()} nud permanent dev eth0")
    defer(client.host.ip, f"neigh delete {peer.ip4} dev eth0")
    wait_until(probes, "the QP to be found to stay behind")
    callee.disconnect()
    equal(os.waitpid(stranger, 0)[1], 0, "the stranger's status")
    # Probes and the stranger's CM messages do go to the new address, and some can be late.
    check_wire(site, client, peer.ip4, peer, frames=50, qp=remote_qp)


@case(long=True)
def namespace_goes_after_its_last_connection():
    site = the_site()
    client = site.add_host("idle", "near", 32, rdma=False)
    with scope():
        connect(client.attach("rxe"), site.neighbour)
    client.host.delete()
    port = f"ip link show {client.taps[0]} 2>/dev/null || true"
    wait_until(lambda: not site.switch.run(port), "the namespace to go", 8)


@case(debug=True)
def device_can_go_under_a_connection():
    site = the_site()
    client = site.add_host("unplugged", "near", 33)
    caller, _ = connect(client, site.neighbour)
    client.host.run("ip link delete eth0", timeout=15)
    caller.expect(Event.DEVICE_REMOVAL)
    equal(path(client, site.neighbour), None)


@case(long=True, timeout=400)
def nvme_target_survives_bond_failover():
    the_site()
    client, server = main_pair("rxe", None)
    MAIN.ip(
        "address flush dev server0",
        "link add lan0 up type bridge",
        "link set server0 master lan0",
        "link add bond0 type bond mode active-backup miimon 100 fail_over_mac active",
        *(f"link add tap{n} up master lan0 type veth peer slave{n}" for n in (0, 1)),
        *(f"link set slave{n} master bond0" for n in (0, 1)),
        f"address add {server.ip4}/32 dev bond0",
        "link set bond0 up",
        f"route replace {client.ip4} dev bond0 src {server.ip4} table 11",
        "rule add pref 5 oif bond0 lookup 11",
    )
    defer(MAIN.ip, "rule delete pref 5")
    defer(MAIN.ip, *(f"link delete {name}" for name in ("bond0", "tap0", "tap1", "lan0")))
    set_value("/proc/sys/net/ipv4/conf/bond0/accept_local", 1)
    # The bridge is in this namespace too, and would answer for the bond.
    set_value("/proc/sys/net/ipv4/conf/lan0/arp_ignore", 8)
    server.netdev = "bond0"
    MAIN.run(f"ping -c 1 -w 30 {server.ip4}")
    disk = NvmeDisk(client, server.attach("rxe"), 2)
    write_and_compare(client, server, disk.path, 2)
    checksum = f"dd if={disk.path} bs=1M iflag=direct status=none | md5sum"
    before = MAIN.run(checksum)

    MAIN.ip("link set bond0 type bond active_slave slave1")
    # The target drops its queues, which the host may notice only by this read's time-out.
    equal(MAIN.run(checksum, 150), before)
    # A reset needs the listener.
    disk.reset()
    write_and_compare(client, server, disk.path, 2)


if DEBUG_KERNEL:

    @case(debug=True)
    def update_waits_for_memory():
        site = the_site()
        caller, _ = connect(site.client, site.remote, events=True)
        old, no_memory = site.gateway().mac, counter("no_memory")
        with scope():
            starve_workers()
            gateways.move_gateway(site)
            wait_until(lambda: no_memory() >= 2, "failed looks")
            equal((path(site.client, site.remote).mac, caller.pending()), (old, []))
        equal(caller.expect(Event.ADDR_CHANGE).status, PATH_MOVED)
        wait_for_path(site.client, site.remote, mac=site.gateway().mac)

    @case(debug=True)
    def each_allocation_of_a_new_path_may_fail():
        site = the_site()

        def attempt(failing):
            with scope():
                caller = resolved(site.client, site.neighbour, free_port(), events=True)
                with failing():
                    error = refusal(caller.connect, next(qp_numbers))
            equal(path(site.client, site.neighbour), None, "the path of a destroyed id")
            return error

        errors = each_allocation_fails(attempt)
        # The waker, the path, its two tree nodes and the watch.
        assert errors.count(errno.ENOMEM) >= 5, errors


main()
