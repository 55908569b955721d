#!/usr/bin/env python3
# SPDX-License-Identifier: GPL-2.0
"""InfiniBand under OpenSM, on a subnet in software."""

import errno
import re
import time
from pathlib import Path

from lib.callers import (
    call,
    counted_once,
    expect_delivery,
    expect_refusal,
    listen,
    lladdr,
    refused,
)
from lib.cm_peer import cm_counter, ib_cm_counter
from lib.gateways import age_neighbours_quickly
from lib.host import MAIN, Namespace
from lib.ib_cm_wire import Reason, gid
from lib.kernel import KernelLog, is_ours, set_value, unload, use_cms
from lib.ktap import SLOWDOWN, case, defer, equal, main, note, scope, shared, wait_until
from lib.owners import connect, listening, qp_numbers, resolved
from lib.paths import counter
from lib.rdma import free_port
from lib.subnet import BLUE_PKEY, RED_PKEY, Subnet
from lib.ucma import Channel, Event, ip_address

# The test plays the CM of FORGER. TWIN and its SIBLING are two ports of one host.
CLIENT, SERVER, SPARE, FORGER, TWIN, SIBLING = range(1, 7)
TRACKING = "/sys/module/rdma_path/parameters/tracking"


@shared
def the_subnet():
    MAIN.run("modprobe rdma_path")
    subnet = Subnet(CLIENT, SERVER, SPARE, FORGER, TWIN, SIBLING, scripted_cm=[FORGER])
    subnet.bring_up(CLIENT, SERVER, SPARE, FORGER, TWIN)
    subnet.bring_up(SIBLING, host=subnet[TWIN].host)
    return subnet


# The kernel's users of InfiniBand.


def ping(source, target, size, family=4):
    output = source.host.tool(f"ping -A -c 3 -w 30 -M do -s {size} {target.address(family)}")
    assert " 3 received" in output and "wrong data" not in output, output


def ipoib_pings_in_datagram_mode(subnet):
    for family in 4, 6:
        ping(subnet[CLIENT], subnet[SERVER], 1900, family)


def ipoib_pings_in_connected_mode(subnet):
    client, server = subnet[CLIENT], subnet[SERVER]
    replies = cm_counter(client.device, "cm_rx_msgs/rep")

    def set_mode(mode, mtu):
        for port in client, server:
            link = f"link set dev {port.netdev}"
            port.host.ip(f"{link} down")
            # By netlink, this fails whenever somebody else wants the RTNL.
            port.host.run(f"echo {mode} >/sys/class/net/{port.netdev}/mode")
            port.host.ip(f"{link} mtu {mtu} up")
            # Taking a link down removes its IPv6 addresses.
            port.host.ip(f"address replace {port.ip6}/64 dev {port.netdev} nodad")
        for port in client, server:
            port.wait_for_carrier()

    defer(set_mode, "datagram", 2044)
    set_mode("connected", 65520)
    # No datagram holds this much.
    ping(client, server, 60000)
    # IPoIB connects again whenever it flushes its paths, as a link that comes up may make it do.
    assert cm_counter(client.device, "cm_rx_msgs/rep") > replies


def rdma_cm_connects_rejects_and_disconnects(subnet):
    client, server = subnet[CLIENT], subnet[SERVER]
    caller, callee = connect(client, server)
    equal((callee.peer, caller.peer), (caller.local, callee.local))
    caller.disconnect()
    callee.expect(Event.DISCONNECTED)
    callee.disconnect()
    caller.expect(Event.DISCONNECTED)

    listener, port = listening(server)
    caller = resolved(client, server, port).connect(next(qp_numbers))
    listener.next_request().reject(b"not today")
    rejection = caller.expect(Event.REJECTED)
    equal((rejection.status, rejection.private.rstrip(b"\0")), (Reason.CONSUMER, b"not today"))


def srp_logs_in_and_finds_a_disk(subnet):
    initiator, target = subnet[CLIENT], subnet[SERVER]
    MAIN.run("modprobe -a ib_srp ib_srpt")
    defer(unload, "ib_srp", "ib_srpt")
    disk = "/sys/kernel/config/target/core/rd_mcp_0/disk"
    portal = f"/sys/kernel/config/target/srpt/0x{target.gid.hex()}/portal"
    lun, access = f"{portal}/lun/lun_0", f"{portal}/acls/0x{initiator.guid:0>32}/lun_0"
    MAIN.run(f"""set -e
        mkdir -p {disk} {lun} {access}
        echo rd_pages=16 >{disk}/control; echo 1 >{disk}/enable
        ln -s {disk} {lun}/disk; ln -s {lun} {access}/lun; echo 1 >{portal}/enable""")
    defer(
        MAIN.run,
        f"""set -e
        rm {access}/lun; rmdir {access} $(dirname {access}); rm {lun}/disk
        rmdir {lun} {portal} $(dirname {portal}) {disk} $(dirname {disk}) /sys/kernel/config/target/srpt""",
    )

    guid = Path("/sys/module/ib_srpt/parameters/srpt_service_guid").read_text().strip()[2:]
    Path(f"/sys/class/infiniband_srp/srp-{initiator.device}-1/add_target").write_text(
        f"id_ext={guid},ioc_guid={guid},dgid={target.gid.hex()},pkey=ffff,service_id={guid},"
        "ch_count=1,queue_size=16"
    )
    # The answer to INQUIRY has come by RDMA Write.
    disks = Path("/sys/class/scsi_device")
    equal([file.read_text().strip() for file in disks.glob("*/device/vendor")], ["LIO-ORG"])
    next(Path("/sys/class/srp_remote_ports").glob("*/delete")).write_text("1")
    wait_until(lambda: not list(disks.iterdir()), "the logout")


USES = [
    ipoib_pings_in_datagram_mode,
    ipoib_pings_in_connected_mode,
    rdma_cm_connects_rejects_and_disconnects,
    srp_logs_in_and_finds_a_disk,
]


@case(long=True)
def all_uses_over_the_c_ib_cm():
    """This comes first, while the CMs are free to be swapped."""
    use_cms("stock")
    subnet = Subnet(CLIENT, SERVER)
    subnet.bring_up(CLIENT, SERVER)
    assert not is_ours("ib_cm")
    for use in USES:
        with scope():
            use(subnet)


@case()
def ibstat_and_saquery_show_the_subnet():
    subnet = the_subnet()
    port = subnet[CLIENT]
    status = MAIN.tool(f"ibstat {port.device} 1")
    lids = f"Base lid: {port.wanted_lid}\n", f"SM lid: {subnet.manager_port.wanted_lid}\n"
    assert all(line in status for line in ("State: Active", *lids)), status
    records = MAIN.tool(f"saquery -C {port.device} NodeRecord")
    names = [port.device for port in (subnet.manager_port, *subnet.ports.values())]
    equal(sorted(re.findall(r"NodeDescription\.+(.*)", records)), sorted([*names, "mock switch"]))
    assert "ERR " not in subnet.manager.output, subnet.manager.output


@case(each=USES[:-2] + USES[-1:])
@case(each=USES[-2:-1], debug=True)
def over_the_rust_ib_cm(use):
    subnet = the_subnet()
    assert is_ours("ib_cm")
    use(subnet)


# Who is calling.


def forger_and(number, message="req"):
    """Returns the scripted port, aimed at another, that other, and a listener there."""
    target = the_subnet()[number]
    return the_subnet()[FORGER].aim_at(target), target, listen(target.host, message)


def set_entry(host, port, has_entry, family=4):
    """Has host's table know where a port's address truly is, or not."""
    host.host.flush_neighbours(f"dev {host.netdev}")
    if has_entry:
        address = f"{port.address(family)} lladdr {lladdr(port.gid)}"
        host.host.ip(f"neigh replace {address} dev {host.netdev} nud reachable")
        defer(host.host.flush_neighbours, f"dev {host.netdev}")


@case(each=[("req", 4), ("sidr", 6)], debug=True)
@case(each=[("req", 6), ("sidr", 4)], long=True)
def honest_caller_with_no_neighbour_entry_is_admitted(message, family):
    forger, server, listener = forger_and(SERVER, message)
    set_entry(server, forger, False)
    call(forger, listener, forger.address(family), server.address(family))
    expect_delivery(forger, listener, forger.address(family))


@case(each=[("req", 4, True), ("sidr", 6, False)], debug=True)
@case(each=[("req", 6, False), ("req", 4, False), ("sidr", 4, True)], long=True)
def false_address_is_refused(message, family, has_entry):
    forger, server, listener = forger_and(SERVER, message)
    victim, log = the_subnet()[CLIENT], KernelLog()
    set_entry(server, victim, has_entry, family)
    with counted_once(refused, "neighbour"):
        call(forger, listener, victim.address(family), server.address(family))
    expect_refusal(forger, listener)
    assert f"from LID {forger.lid}, whose port does not answer for" in log.text, log.text


@case(each=[("gid", True), ("gid", False), ("lid", True), ("lid", False)], debug=True)
def request_is_refused_for_a_false(what, has_entry):
    forger, server, listener = forger_and(SERVER)
    victim, log = the_subnet()[CLIENT], KernelLog()
    claimed = victim if what == "gid" else forger
    set_entry(server, claimed, has_entry)
    with counted_once(ib_cm_counter, f"false_{what}"):
        call(forger, listener, claimed.ip4, server.ip4, local_gid=claimed.gid, local_lid=victim.lid)
    expect_refusal(forger, listener, Reason[f"INVALID_{what.upper()}"])
    assert f"from LID {forger.lid} that names another port's {what.upper()}" in log.text, log.text


@case()
def caller_may_want_data_at_its_second_lid():
    forger, server, listener = forger_and(SERVER)
    call(forger, listener, forger.ip4, server.ip4, local_lid=forger.lid + 1)
    expect_delivery(forger, listener, forger.ip4)


def connect_from(source, server):
    """Returns a listener, and an id of that very port that is ready to connect to it."""
    listener, port = listening(server)
    caller = Channel(source.host).id()
    caller.resolve_address(ip_address(server.ip4, port), ip_address(source.ip4)).resolve_route()
    return listener, caller


@case()
def host_with_two_ports_is_admitted_whichever_the_table_has():
    server, twin, sibling = (the_subnet()[number] for number in (SERVER, TWIN, SIBLING))
    listener, caller = connect_from(sibling, server)
    entry = f"{sibling.ip4} dev {server.netdev}"
    server.host.ip(f"neigh replace {entry} lladdr {lladdr(twin.gid)} nud reachable")
    defer(server.host.ip, f"neigh delete {entry}")
    caller.connect(next(qp_numbers))
    equal(listener.next_request().peer, caller.local)


@case()
def host_may_call_itself():
    server = the_subnet()[SERVER]
    caller, callee = connect(server, server)
    equal(callee.peer, caller.local)


@case()
def request_reaches_the_child_of_the_pkey_that_it_arrived_on():
    subnet, number, listeners = the_subnet(), free_port(), {}
    server, forger = subnet[SERVER], subnet[FORGER].aim_at(subnet[SERVER])
    for pkey in RED_PKEY, BLUE_PKEY:
        host, name = Namespace("partition"), f"child{pkey:x}"
        server.host.ip(
            f"link add name {name} link {server.netdev} type ipoib pkey {pkey:#x}",
            f"link set {name} netns {host.name}",
        )
        defer(host.ip, f"link delete {name}")
        host.ip(
            f"link set {name} up",
            f"address add {server.ip4}/24 dev {name}",
            f"neigh add {forger.ip4} dev {name} lladdr {lladdr(forger.gid)}",
        )
        listeners[pkey] = listen(host, port=number)
    for true, named in (RED_PKEY, BLUE_PKEY), (BLUE_PKEY, RED_PKEY):
        call(forger, listeners[true], forger.ip4, server.ip4, dict(pkey=true), pkey=named)
        expect_delivery(forger, listeners[true], forger.ip4)
        equal(listeners[named].pending(), [])


@case()
def thousand_requests_cost_the_sa_one_query():
    forger, target, listener = forger_and(CLIENT)
    queries = ib_cm_counter("sa_queries")
    for sent in range(100, 1001, 100):
        for _ in range(100):
            call(forger, listener, forger.ip4, target.ip4)
        wait_until(lambda sent=sent: len(listener.pending()) == sent, "the requests")
    equal(ib_cm_counter("sa_queries") - queries, 1, "queries")


def restart_manager(subnet, port=None):
    subnet.start_manager(port)
    for other in subnet.ports.values():
        other.wait_for_carrier()


@case(debug=True)
def without_the_sa_known_callers_are_admitted_and_others_wait():
    subnet = the_subnet()
    known, unknown, target = subnet[CLIENT], subnet[SERVER], subnet[SPARE]
    established = connect(known, target)
    # That makes the confirmation old.
    restart_manager(subnet)
    (listener, caller), (strangers, stranger) = (
        connect_from(it, target) for it in (known, unknown)
    )
    ping(known, target, 100)
    silences = ib_cm_counter("sa_silences")
    with scope():
        subnet.pause_manager()
        stranger.connect(next(qp_numbers))
        caller.connect(next(qp_numbers))
        equal(listener.next_request().peer, caller.local)
        assert ib_cm_counter("sa_silences") > silences
        acknowledgements = cm_counter(unknown.device, "cm_rx_msgs/mra")
        wait_until(
            lambda: cm_counter(unknown.device, "cm_rx_msgs/mra") > acknowledgements, "an MRA"
        )
        equal([cm_id.pending() for cm_id in (strangers, stranger, *established)], [[]] * 4)
        ping(known, target, 100)
    equal(strangers.next_request().peer, stranger.local)


@case()
def flood_waits_within_its_bound_and_holds_up_nobody_else():
    subnet, limit, excess = the_subnet(), 1024, 100
    forger, server, listener = forger_and(SERVER)
    connect(subnet[CLIENT], server)
    honest, caller = connect_from(subnet[CLIENT], server)
    names = "callers_waited", "callers_dropped", "false_gid", "sa_queries"
    before = {name: ib_cm_counter(name) for name in names}

    def risen(name):
        return ib_cm_counter(name) - before[name]

    with scope():
        subnet.pause_manager()
        for sent in range(1, limit + excess + 1):
            call(forger, listener, forger.ip4, server.ip4, local_gid=gid("fe80::bad"))
            if sent % 100 == 0:
                wait_until(lambda sent=sent: sum(map(risen, names[:2])) == sent, "the requests")
        wait_until(lambda: risen("callers_dropped") == excess, "the excess to be dropped")
        equal(risen("callers_waited"), limit)
        caller.connect(next(qp_numbers))
        equal(honest.next_request().peer, caller.local)
    wait_until(lambda: risen("false_gid") == limit, "the refusals")
    equal(listener.pending(), [])
    assert risen("sa_queries") < 20 * SLOWDOWN, risen("sa_queries")


# Paths.


def new_lid(subnet, peer):
    """The peer's port gets another LID. The client's own port sees no event."""
    defer(restart_manager, subnet)
    age_neighbours_quickly(subnet[CLIENT], 4)
    ping(subnet[CLIENT], peer, 100)
    peer.wanted_lid ^= 0x80
    subnet.start_manager(quietly=True)
    return peer


def new_manager(subnet, peer):
    peer.wanted_lid ^= 0x80
    restart_manager(subnet, subnet[TWIN])
    defer(restart_manager, subnet)
    return peer


def address_moves(subnet, peer):
    heir, address = subnet[SPARE], f"{peer.ip4}/24"
    peer.host.ip(f"address delete {address} dev {peer.netdev}")
    defer(peer.host.ip, f"address add {address} dev {peer.netdev}")
    heir.host.ip(f"address add {address} dev {heir.netdev}")
    defer(heir.host.ip, f"address delete {address} dev {heir.netdev}")
    defer(subnet[CLIENT].host.flush_neighbours, f"dev {subnet[CLIENT].netdev}")

    def is_heard():
        heir.host.tool(f"arping -q -U -c 1 -w 0 -I {heir.netdev} {peer.ip4}")
        return heir.gid.hex(":") in subnet[CLIENT].host.ip(f"neigh show {peer.ip4}")

    # An announcement is lost while a port joins its groups again, after the last case's manager.
    wait_until(is_heard, "the announcement")
    return heir


def datagram_arrives(port, timeout):
    while port.receive_mad(0):
        pass
    return bool(port.receive_mad(timeout))


@case(each=[(address_moves, 1)], debug=True)
@case(each=[(new_lid, 1), (new_manager, 1), (new_manager, 0)])
@case(each=[(new_lid, 0), (address_moves, 0)], long=True)
def ud_owners_datagrams_follow(move, tracking):
    subnet, number = the_subnet(), free_port()
    client, server = subnet[CLIENT], subnet[SERVER]
    set_value(TRACKING, tracking)
    listeners = {port: listen(port.host, "sidr", port=number) for port in (server, subnet[SPARE])}
    ping(client, server, 100)
    client.host.run(f"modprobe path_kernel_owner address={server.ip4} port={number}")
    defer(unload, "path_kernel_owner")
    listeners[server].next_request().accept(server.script_qpn)
    assert datagram_arrives(server, 10)

    queries, peer = counter("sa_queries"), move(subnet, server)
    if not tracking:
        time.sleep(3)
        assert not datagram_arrives(peer, 1) and not listeners[peer].pending()
        return
    if peer is not server:
        # The owner is told that this is another port, and asks for its QP.
        listeners[peer].next_request().accept(peer.script_qpn)
    assert datagram_arrives(peer, 20 * SLOWDOWN)
    note(f"{queries()} queries")


@case()
def rc_connection_ends_when_its_peer_has_a_new_lid():
    subnet = the_subnet()
    ids = connect(subnet[CLIENT], subnet[SERVER])
    new_manager(subnet, subnet[SERVER])
    for cm_id in ids:
        cm_id.expect(Event.DISCONNECTED)


@case()
def rc_connection_ends_when_its_peer_has_gone():
    subnet = the_subnet()
    client, peer = subnet[CLIENT], subnet[SPARE]
    age_neighbours_quickly(client, 4)
    caller, _ = connect(client, peer, events=True)
    peer.unplug()
    defer(restart_manager, subnet)
    defer(peer.plug)
    start = time.monotonic()
    equal(caller.expect(Event.ADDR_CHANGE).status, -errno.EHOSTUNREACH)
    caller.expect(Event.DISCONNECTED)
    note(f"it ended after {time.monotonic() - start:.1f} s")


@case()
def arp_flux_and_a_new_manager_end_nothing():
    subnet = the_subnet()
    client, twin, sibling = subnet[CLIENT], subnet[TWIN], subnet[SIBLING]
    entry = f"{twin.ip4} dev {client.netdev}"
    client.host.ip(f"neigh replace {entry} lladdr {lladdr(twin.gid)} nud reachable")
    defer(client.host.flush_neighbours, f"dev {client.netdev}")
    ids, probes = connect(client, twin, events=True), counter("solicitations")
    client.host.ip(f"neigh replace {entry} lladdr {lladdr(sibling.gid)} nud reachable")
    wait_until(probes, "the link to be asked")
    queries = counter("sa_queries")
    restart_manager(subnet)
    wait_until(lambda: queries() >= 2, "both ends to ask the new SA")
    time.sleep(1.5)
    equal([cm_id.pending() for cm_id in ids], [[], []])


main()
