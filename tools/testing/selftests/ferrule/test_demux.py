#!/usr/bin/env python3
# SPDX-License-Identifier: GPL-2.0
"""The corners of the demux: what the engine must get, and what it must leave to the host."""

import re
import socket
import struct
import time
from dataclasses import replace

from lib.adapter import (
    ACK,
    RST,
    SYN,
    Wire,
    accept,
    add_rules,
    check_flows,
    host_segments,
    host_socket,
    refused,
    reset,
    table,
    tcp_flow,
    tcp_listener,
    unseen_by_host,
)
from lib.host import Namespace
from lib.iwarp import QUIET_MS, Rig, connect_apps, counted, counter, start_app
from lib.iwarp_peer import Peer
from lib.iwarp_wire import REPLY_KEY, REQUEST_KEY, Frame, Op
from lib.ktap import case, defer, equal, main, note, scope, wait_until
from lib.rdma import free_port, second_link, veth_pair
from lib.verbs import Cm, Wr


def own_rig():
    return Rig(nodes=veth_pair(None, "ferrule"))


@case(each=[(family, order) for family in (4, 6) for order in ("forward", "reversed")], debug=True)
def fragments_reach_the_engine(family, order):
    rig, port = Rig(), free_port()
    rig.app.listen(rig.node.address(family), port)
    wire = Wire(rig.plain, rig.node, family)
    syn = wire.syn(port)
    with unseen_by_host(rig.node), counted(rig.node, "demux_backstop"):
        with counted(rig.node, "demux_fragment_copies" if family == 6 else "tx_by_host_route"):
            wire.send(*wire.fragments(syn)[:: 1 if order == "forward" else -1])
            equal(wire.answer_to(syn), SYN | ACK, "flags")


@case(each=[4, 6])
def fragments_of_the_hosts_segments_reach_the_host(family):
    rig = Rig()
    listener = tcp_listener(rig.node.host, rig.node.address(family))
    wire = Wire(rig.plain, rig.node, family)
    syn = wire.syn(listener.getsockname()[1])
    wire.send(*wire.fragments(syn))
    equal(wire.answer_to(syn), SYN | ACK, "flags")


@case(debug=True)
def fragments_meet_the_ipsec_policy_of_their_port():
    rig, guarded, open_port = own_rig(), free_port(), free_port()
    for port in guarded, open_port:
        rig.app.listen(rig.node.ip6, port)
    selector = f"src ::/0 dst ::/0 proto tcp dport {guarded}"
    rig.node.host.ip(f"xfrm policy add dir in {selector} tmpl proto esp mode transport")
    wire = Wire(rig.plain, rig.node, 6)
    with counted(rig.node, "demux_policy_drops"):
        wire.send(*wire.fragments(wire.syn(guarded)))
    equal(counter(rig.node, "tcp_in_segs"), 0, "segments that reached the engine")
    syn = wire.syn(open_port)
    wire.send(*wire.fragments(syn))
    equal(wire.answer_to(syn), SYN | ACK, "flags")


@case()
def ipv6_extension_header_hides_nothing():
    rig, port = Rig(), free_port()
    rig.app.listen(rig.node.ip6, port)
    wire = Wire(rig.plain, rig.node, 6)
    syn, padding = wire.syn(port), bytes([socket.IPPROTO_TCP, 0, 1, 4, 0, 0, 0, 0])
    with unseen_by_host(rig.node):
        wire.send(wire.ip(socket.IPPROTO_DSTOPTS, padding + syn))
        equal(wire.answer_to(syn), SYN | ACK, "flags")


@case()
def segments_may_arrive_on_another_interface():
    rig = own_rig()
    second_link(rig.plain, rig.node)
    rig.plain.host.ip(f"route add {rig.node.ip4} via 10.1.0.2 src {rig.plain.ip4}")
    with unseen_by_host(rig.node), counted(rig.node, "demux_backstop"):
        for role in "initiator", "responder":
            rig.establish(role).check_traffic()


@case(each=["macvlan", "vlan"])
@case(each=["forwarded"], long=True)
def wildcard_listener_leaves_alone_what_is(kind):
    rig, inner, port = Rig(), Namespace("inner"), free_port()
    outer, address = rig.node.host, "10.2.0.2"
    if kind == "forwarded":
        outer.ip(
            f"link add inward up type veth peer eth0 netns {inner.name}",
            "address add 10.2.0.1/24 dev inward",
        )
        outer.run("echo 1 > /proc/sys/net/ipv4/ip_forward")
        rig.plain.host.ip(f"route add {address} via {rig.node.ip4}")
        defer(rig.plain.host.ip, f"route delete {address}")
    elif kind == "macvlan":
        address = "10.0.0.3"
        outer.ip("link add child link eth0 type macvlan", f"link set child netns {inner.name}")
    else:
        # The same address as the port's, in another namespace.
        address, caller = rig.node.ip4, Namespace("caller")
        for host, other in (outer, inner), (rig.plain.host, caller):
            host.ip("link add child link eth0 type vlan id 9", f"link set child netns {other.name}")
        caller.ip(f"address add {rig.plain.ip4}/24 dev child", "link set child up")
    netdev = "eth0" if kind == "forwarded" else "child"
    inner.ip(f"address add {address}/24 dev {netdev}", f"link set {netdev} up")
    if kind == "forwarded":
        inner.ip("route add default via 10.2.0.1")

    rig.app.listen("0.0.0.0", port)
    accepted = counter(rig.node, "cpl_pass_accept_req")
    listener = tcp_listener(inner, "0.0.0.0", port)
    with counted(rig.node, "demux_backstop"):
        check_flows(*tcp_flow(caller if kind == "vlan" else rig.plain.host, listener, address))
        rig.establish("responder", port=port).check_traffic()
    equal(counter(rig.node, "cpl_pass_accept_req"), accepted + 1, "offloaded connections")


@case(long=True)
def two_adapters_share_a_wildcard_listen():
    rig, port = own_rig(), free_port()
    plain, node = second_link(rig.plain, rig.node)
    other = Rig(nodes=(plain, node.attach("ferrule")))
    rig.app.listen("0.0.0.0", port)
    with unseen_by_host(node):
        for end in rig, other:
            with counted(end.node, "cpl_pass_establish"):
                end.dial(port).put(Frame().pack(REQUEST_KEY))
                rig.app.expect(Cm.CONNECT_REQUEST)


@case(debug=True)
def one_host_connects_to_itself():
    rig = Rig()
    with unseen_by_host(rig.node), counted(rig.node, "tx_reflected"):
        near, far = connect_apps(rig.app, start_app(rig.node), rig.node.ip4)
        source, target = near.app.region(b"reflected" * 9999), far.app.region(9 * 9999)
        far.post_recv(target.sge())
        near.post(Wr.SEND, source.sge())
        far.recv_cq.next()
    equal(target.read(), source.read(), "data")


@case()
def local_tcp_client_reaches_an_offloaded_listener():
    rig = own_rig()
    rig.plain = replace(rig.node)
    rig.establish("responder").check_traffic()


@case()
def link_local_addresses_work():
    rig, port = Rig(), free_port()
    address = re.search(r"fe80::\S+(?=/)", rig.node.host.run("ip address show eth0"))[0]
    rig.app.listen("::", port)
    caller = host_socket(rig.plain.host, socket.AF_INET6)
    with unseen_by_host(rig.node), rig.plain.host.entered():
        caller.connect((address, port, 0, socket.if_nametoindex("eth0")))
        peer = Peer(caller)
        peer.put(Frame().pack(REQUEST_KEY))
        rig.app.qp(rig.app.expect(Cm.CONNECT_REQUEST).id).accept()
        assert not peer.read_reply().reject


@case(long=True)
def bond_is_a_port_and_its_new_slave_is_none():
    rig = own_rig()
    session, slave = rig.establish("responder"), rig.node.device
    rig.node.host.ip(
        "link add bond0 type bond mode active-backup",
        "address flush dev eth0",
        "link set eth0 down",
        "link set eth0 master bond0",
        f"address add {rig.node.ip4}/24 dev bond0",
        "link set bond0 up",
    )
    rig.app.process.kill()
    session.peer.close()
    wait_until(lambda: f"{slave}/" not in rig.node.host.run("rdma link"), "the adapter's end")
    bonded = Rig(nodes=(rig.plain, replace(rig.node, netdev="bond0").attach("ferrule")))
    with unseen_by_host(rig.node):
        bonded.establish("responder").check_traffic()


@case(debug=True)
def port_that_changes_namespace_loses_its_adapter():
    rig, home = own_rig(), Namespace("home")
    port = rig.listen()
    rig.establish("responder", port=port)
    rig.node.host.ip(f"link set eth0 netns {home.name}")
    tcp_listener(rig.node.host, "0.0.0.0", port)
    home.ip(f"address add {rig.node.ip4}/24 dev eth0", "link set eth0 up")
    check_flows(*tcp_flow(rig.plain.host, tcp_listener(home, "0.0.0.0", port), rig.node.ip4))
    rig.app.process.kill()
    wait_until(lambda: f"{rig.node.device}/" not in home.run("rdma link"), "the adapter's end")
    moved = Rig(nodes=(rig.plain, replace(rig.node, host=home).attach("ferrule")))
    moved.establish("initiator").check_traffic()


def stray_fins(rig, caller, port):
    """Returns a function that sends a FIN on a closed tuple, and gives the flags of the answer."""
    # The caller's host would answer an ACK with a reset, which ends TIME-WAIT.
    add_rules(rig.plain.host, "filter hook input priority 0; meta l4proto tcp drop")
    wire = Wire(rig.plain, rig.node)
    fin = wire.fin(caller[1], port)

    def send():
        wire.send(wire.ip(socket.IPPROTO_TCP, fin))
        return wire.answer_to(fin)

    return send


def leave_in_time_wait(rig, port):
    """Closes a listener and its one connection, first. Returns the peer's address."""
    rig.app.listen(rig.node.ip4, port)
    session = rig.establish("responder", port=port)
    caller = session.peer.socket.getsockname()
    with counted(rig.node, "cpl_close_con_rpl"):
        session.qp.disconnect()
        session.peer.wait_closed()
        session.peer.close()
    rig.app.clear()
    wait_until(
        lambda: all(row["local"] != f"{rig.node.ip4}:{port}" for row in table(rig.node, "ports")),
        "the port's release",
    )
    with scope(), unseen_by_host(rig.node):
        equal(stray_fins(rig, caller, port)(), ACK, "flags of the answer from TIME-WAIT")
    return caller


@case(long=True)
def a_released_port_is_the_hosts_after_time_wait():
    """Each FIN starts the engine's TIME-WAIT again, so only the demux can end the answers."""
    rig, port, started = own_rig(), free_port(), time.monotonic()
    answer = stray_fins(rig, leave_in_time_wait(rig, port), port)
    received, sent = host_segments(rig.node)
    wait_until(lambda: answer() == RST, "a reset", 90)
    seconds = time.monotonic() - started
    note(f"reset after {seconds:.0f} s")
    assert seconds >= 60
    equal(host_segments(rig.node), (received + 1, sent + 1), "segments of the host's TCP")


@case(each=[("initiator", 1), ("responder", 1)])
@case(each=[("responder", 7)], long=True)
def a_repeated_fin_is_answered_in_time_wait(role, repeats):
    """The seventh repeat comes after 25 s, and the one that is let through after 51 s."""
    rig = own_rig()
    session = rig.establish(role)
    with unseen_by_host(rig.node):
        with scope(), counted(rig.node, "cpl_close_con_rpl"):
            session.qp.disconnect()
            session.peer.wait_closed()
            add_rules(rig.plain.host, "filter hook input priority 0; meta l4proto tcp drop")
            session.peer.close()
            rig.app.clear()
            wait_until(lambda: not table(rig.node, "ports"), "the port's release")
            answers = counter(rig.node, "tcp_out_segs") + repeats
            wait_until(lambda: counter(rig.node, "tcp_out_segs") >= answers, "the answers", 90)
        wait_until(lambda: "LAST-ACK" not in rig.plain.host.tool("ss -tan"), "the close", 60)


@case(each=["10.0.0.2", "0.0.0.0"])
def server_restarts_during_time_wait(address):
    rig, port = Rig(), free_port()
    with unseen_by_host(rig.node):
        caller = leave_in_time_wait(rig, port)
        rig.app.listen(address, port)
        # The very tuple that is in TIME-WAIT.
        again = rig.socket()
        again.bind(caller)
        again.connect((rig.node.ip4, port))
        Peer(again).put(Frame().pack(REQUEST_KEY))
        rig.app.expect(Cm.CONNECT_REQUEST)


@case()
def tcp_server_takes_over_during_time_wait():
    rig, port = Rig(), free_port()
    caller = leave_in_time_wait(rig, port)
    listener = tcp_listener(rig.node.host, rig.node.ip4, port, socket.SO_REUSEADDR)
    again = rig.socket()
    again.bind(caller)
    again.connect((rig.node.ip4, port))
    check_flows(again, accept(listener))
    reset(again)


@case()
def rdma_server_takes_over_during_the_hosts_time_wait():
    rig, port = Rig(), free_port()
    listener = tcp_listener(rig.node.host, rig.node.ip4, port, socket.SO_REUSEADDR)
    near, far = tcp_flow(rig.plain.host, listener, rig.node.ip4)
    caller = near.getsockname()
    for end in listener, far:
        end.close()
    equal(near.recv(1), b"")
    near.close()
    wait_until(lambda: f":{port}" in rig.node.host.tool("ss -tn state time-wait"), "TIME-WAIT")
    rig.app.listen(rig.node.ip4, port)
    again = rig.socket()
    again.bind(caller)
    with unseen_by_host(rig.node):
        again.connect((rig.node.ip4, port))
        Peer(again).put(Frame().pack(REQUEST_KEY))
        rig.app.expect(Cm.CONNECT_REQUEST)


@case()
def connections_of_an_ended_server_stay_with_their_stack():
    """Each transport's listener ends, and the other's takes the port, under a live connection."""
    rig, port = Rig(), free_port()
    listener = tcp_listener(rig.node.host, rig.node.ip4, port, socket.SO_REUSEADDR)
    older = tcp_flow(rig.plain.host, listener, rig.node.ip4)
    listener.close()
    id = rig.app.listen(rig.node.ip4, port)
    session = rig.establish("responder", port=port)
    check_flows(*older)
    rig.app.destroy_id(id)
    listener = tcp_listener(rig.node.host, rig.node.ip4, port, socket.SO_REUSEADDR)
    newer = tcp_flow(rig.plain.host, listener, rig.node.ip4)
    session.check_traffic()
    for flow in older, newer:
        check_flows(*flow)
        reset(flow[0])


@case()
def tuple_of_the_hosts_connection_is_refused_even_with_reuse():
    rig = Rig()
    listener = tcp_listener(rig.plain.host, rig.plain.ip4)
    near = host_socket(rig.node.host)
    near.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
    near.bind((rig.node.ip4, free_port()))
    near.connect(listener.getsockname())
    qp = rig.app.qp(rig.app.resolve(*listener.getsockname(), near.getsockname()))
    with refused():
        qp.connect()
    check_flows(near, accept(listener))
    reset(near)


@case(debug=True)
def reconnect_from_a_fixed_port_waits_for_the_close():
    rig = Rig()
    listener, source = tcp_listener(rig.plain.host, rig.plain.ip4), (rig.node.ip4, free_port())

    def connect():
        qp = rig.app.qp(rig.app.resolve(*listener.getsockname(), source))
        qp.connect()
        return qp

    qp, peer = connect(), Peer(accept(listener))
    peer.read_request()
    peer.put(Frame().pack(REPLY_KEY))
    qp.expect(Cm.ESTABLISHED)
    qp.disconnect()
    qp.expect(Cm.DISCONNECTED)
    rig.app.clear()
    connect()
    equal(rig.app.cm_event(QUIET_MS), None, "an event while the peer has not closed")
    peer.wait_closed()
    peer.close()
    Peer(accept(listener)).read_request()


@case(long=True)
def automatic_ports_avoid_the_hosts():
    rig = own_rig()
    rig.node.host.run("echo 40000 40127 > /proc/sys/net/ipv4/ip_local_port_range")
    taken = [tcp_listener(rig.node.host, "0.0.0.0", port) for port in range(40000, 40124)]
    with counted(rig.node, "port_conflicts"):
        sessions = [rig.establish("initiator") for _ in range(4)]
    for session in sessions:
        assert session.peer.socket.getpeername()[1] >= 40124
        session.check_traffic()
    check_flows(*tcp_flow(rig.plain.host, taken[0], rig.node.ip4))


@case()
def icmp_lowers_the_mss_only_if_it_quotes_a_segment_in_flight():
    rig = own_rig()
    session, wire = rig.establish("responder"), Wire(rig.plain, rig.node)
    session.check_traffic()
    packet, _ = wire.next_segment()

    def mss():
        return table(rig.node, "connections")[0]["mss"]

    with counted(rig.node, "demux_icmp_ignored"):
        wire.send(wire.too_big(packet, 1000))
    equal(mss(), "1448", "MSS after a stale message")

    wire = Wire(rig.plain, rig.node)
    session.qp.post(Wr.SEND, rig.app.region(b"x").sge())
    while len((packet := wire.next_segment()[0])) <= 52:
        pass
    following = (int.from_bytes(packet[24:28]) + len(packet) - 52) % 2**32
    session.peer.receive(Op.SEND)
    session.qp.send_cq.next()
    # With nothing to send again, TCP would not look at its MSS of its own accord.
    wait_until(lambda: table(rig.node, "connections")[0]["unacked"] == "0", "the ACK")
    with counted(rig.node, "demux_icmp"), counted(rig.node, "path_updates"):
        wire.send(wire.too_big(packet[:24] + struct.pack("!I", following), 1000))
    wait_until(lambda: mss() == "948", "the smaller MSS")
    session.peer.largest_ulpdu = 0
    session.check_traffic(20000)
    assert session.peer.largest_ulpdu < 948


@case(long=True)
def rewritten_l2t_entry_retransmits_at_once():
    rig = own_rig()
    session = rig.establish("responder")
    session.check_traffic()
    mac = re.search(r"ether (\S+)", rig.plain.host.run("ip link show eth0"))[1]

    def point_at(address):
        rig.node.host.ip(f"neighbour replace {rig.plain.ip4} dev eth0 lladdr {address}")
        wait_until(lambda: address in table(rig.node, "l2t")[0]["next_hop"], "the rewrite")

    def retransmits():
        return int(table(rig.node, "connections")[0]["retransmits"])

    point_at("02:00:00:00:00:01")
    session.qp.post(Wr.SEND, rig.app.region(b"late").sge())
    # Each time-out doubles the pause, so after these the next one is over six seconds away.
    before = retransmits()
    wait_until(lambda: retransmits() >= before + 6, "TCP to back off", 60)
    point_at(mac)
    assert not session.peer.is_silent(3), "the retransmission waited for TCP's timer"
    equal(session.peer.receive(Op.SEND).payload, b"late")


main()
