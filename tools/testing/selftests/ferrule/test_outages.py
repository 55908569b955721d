#!/usr/bin/env python3
# SPDX-License-Identifier: GPL-2.0
"""A Ferrule device whose port is deleted and made again, and owners that ask about outages."""

import errno
import socket
from pathlib import Path

from lib.adapter import host_socket, refused
from lib.host import MAIN
from lib.iwarp import check_sends, connect_apps, start_app
from lib.iwarp_peer import Peer
from lib.iwarp_wire import REQUEST_KEY, Frame
from lib.kernel import KernelLog, set_value
from lib.ktap import case, defer, equal, main, scope, wait_until
from lib.owners import PATH_MOVED
from lib.paths import settle
from lib.rdma import free_port, remake_link, veth_pair
from lib.storage import NvmeDisk, link_main_pair, main_pair, write_and_compare
from lib.verbs import Cm

PORT_WAIT = Path("/sys/module/ferrule/parameters/port_wait_s")


def folder(node):
    return Path("/sys/class/infiniband", node.device)


def state(node):
    return (folder(node) / "ports/1/state").read_text().split()[1]


def in_use(kind="ferrule"):
    """Returns two Nodes, and an application on each."""
    nodes = veth_pair(kind, kind)
    return nodes, [start_app(node) for node in nodes]


@case(debug=True)
def connections_and_listeners_outlive_their_port():
    (client, server), apps = in_use()
    ports = [free_port() for _ in range(3)]
    apps[1].listen(server.ip4, ports[0])
    apps[1].listen("0.0.0.0", ports[1])
    near, far = connect_apps(*apps, server.ip4, port=ports[0])

    client.host.ip("link delete eth0")
    equal([state(client), state(server)], ["DOWN"] * 2)
    assert "Gb/sec" in (folder(server) / "ports/1/rate").read_text()
    apps[1].listen("0.0.0.0", ports[2])
    remake_link(client, server)

    check_sends(near, far)
    for port in ports:
        check_sends(*connect_apps(*apps, server.ip4, port=port))
    equal([state(client), state(server)], ["ACTIVE"] * 2)
    gid = (folder(server) / "ports/1/gids/1").read_text()
    equal(gid, "0000:0000:0000:0000:0000:ffff:0a00:0002\n")
    for port in ports[1:]:
        intruder = host_socket(server.host, socket.AF_INET)
        intruder.setsockopt(socket.SOL_SOCKET, socket.SO_BINDTODEVICE, b"eth0")
        with refused():
            intruder.bind(("0.0.0.0", port))

    # The unit adds the device again whenever the port comes back.
    command = f"rdma link add {server.device} type ferrule netdev eth0"
    server.host.run(command)
    assert "it has an adapter already" in server.host.fails(command)


@case()
def a_waiting_device_can_be_given_another_port():
    (client, server), apps = in_use()
    apps[1].listen("0.0.0.0", port := free_port())
    server.host.ip("link delete eth0", "link add other up type dummy")
    server.host.ip(f"address add {server.ip4}/24 dev other")
    server.host.run(f"rdma link add {server.device} type ferrule netdev other")
    assert "netdev other" in server.host.run(f"rdma link show {server.device}/1")
    check_sends(*connect_apps(start_app(server), apps[1], server.ip4, port=port))
    # Nothing was listening or connected there.
    wait_until(lambda: not folder(client).exists(), "the client's device to go", 10)


@case()
def a_port_that_is_renamed_to_the_old_name_is_taken():
    (_, server), apps = in_use()
    apps[1].listen("0.0.0.0", free_port())
    # Looking at the link brings its pending events forward, so the rename is the last event.
    server.host.ip("link delete eth0", "link add other up type dummy", "link show dev other")
    equal(state(server), "DOWN")
    server.host.ip("link set other name eth0")
    equal(state(server), "ACTIVE")


@case()
def a_connection_between_link_local_addresses_ends_with_its_port():
    (client, server), apps = in_use()
    for number, node in enumerate((client, server), 1):
        node.host.ip(f"address add fe80::{number}/64 dev eth0 nodad")
    apps[1].listen("::", port := free_port())
    with client.host.entered():
        caller = host_socket(client.host, socket.AF_INET6)
        caller.connect(("fe80::2", port, 0, socket.if_nametoindex("eth0")))
    Peer(caller).put(Frame().pack(REQUEST_KEY))
    qp = apps[1].qp(apps[1].expect(Cm.CONNECT_REQUEST).id)
    qp.accept()
    qp.expect(Cm.ESTABLISHED)
    server.host.ip("link delete eth0")
    qp.expect(Cm.DISCONNECTED)
    equal(state(server), "DOWN")


@case(debug=True)
def the_wait_has_an_end():
    ((_, server), apps), log = in_use(), KernelLog()
    set_value(PORT_WAIT, 1)
    apps[1].listen(server.ip4, free_port())
    server.host.ip("link delete eth0")
    apps[1].expect(Cm.DEVICE_REMOVAL)
    assert f"{server.device}: removed, as its port has not come back" in log.text, log.text


@case()
def the_end_of_the_namespace_ends_the_wait():
    (_, server), apps = in_use()
    apps[1].listen(server.ip4, free_port())
    server.host.ip("link delete eth0")
    apps[1].close()
    server.host.delete()
    # The device's clean-up runs there.
    defer(MAIN.run, f"ip netns add {server.host.name}")
    wait_until(lambda: not folder(server).exists(), "the device to go", 20)


@case()
def an_nvme_disk_recovers_with_no_command():
    client, server = main_pair("ferrule", "ferrule")
    disk = NvmeDisk(client, server, 1)
    MAIN.run("ip link delete client0", timeout=10)
    link_main_pair(client, server)
    write_and_compare(client, server, disk.path, 1)
    disk.reset()


@case()
def the_wait_may_end_while_a_disk_is_being_disconnected():
    client, server = main_pair("ferrule", "ferrule")
    MAIN.run("modprobe nvme-core")
    set_value("/sys/module/nvme_core/parameters/admin_timeout", 4)
    disk = NvmeDisk(client, server, 1)
    set_value(PORT_WAIT, 1)
    MAIN.run("ip link delete client0", timeout=10)
    defer(link_main_pair, client, server)
    # Its last command gets no answer, so it frees its queues while the device is being removed.
    MAIN.run(f"nvme disconnect -d {disk.path.name.removesuffix('n1')}", timeout=30)
    wait_until(lambda: not folder(client).exists(), "the client's device to go", 10)


@case()
def a_target_waits_without_limit():
    client, server = main_pair("ferrule", "ferrule")
    NvmeDisk(client, server, 1, "--ctrl-loss-tmo 0 --keep-alive-tmo 1")
    set_value(PORT_WAIT, 1)
    MAIN.run("ip link delete client0", timeout=10)
    with scope():
        defer(link_main_pair, client, server)
        wait_until(lambda: not folder(client).exists(), "the client's device to go", 90)
        equal(state(server), "DOWN")
    equal(state(server), "ACTIVE")
    assert f"{server.ip4}:" in MAIN.run("rdma resource show cm_id state LISTEN")


def opted_in(apps, server):
    listener = apps[1].listen(server.ip4, port := free_port())
    apps[1].call("set_path_events", listener)
    apps[0].call("set_path_events", caller := apps[0].resolve(server.ip4, port))
    near = apps[0].qp(caller)
    near.connect()
    far = apps[1].qp(apps[1].expect(Cm.CONNECT_REQUEST).id)
    far.accept()
    for qp in far, near:
        qp.expect(Cm.ESTABLISHED)
    return near, far


def status_after_outage(qp):
    """Reads events until the outage is over. Its cause may change on the way."""
    while (status := qp.expect(Cm.ADDR_CHANGE).status) < 0:
        pass
    return status


@case(each=["ferrule"], debug=True)
@case(each=["siw"], long=True)
def an_owner_that_asks_is_told_of_an_outage(kind):
    MAIN.run("modprobe rdma_path")
    (client, server), apps = in_use(kind)
    near, far = opted_in(apps, server)
    connect_apps(*apps, server.ip4)

    client.host.ip(f"route add unreachable {server.ip4}")
    equal(near.expect(Cm.ADDR_CHANGE).status, -errno.ENETUNREACH)
    client.host.ip(f"route delete unreachable {server.ip4}")
    equal(near.expect(Cm.ADDR_CHANGE).status, PATH_MOVED)

    client.host.ip("link set eth0 down")
    equal(far.expect(Cm.ADDR_CHANGE).status, -errno.ENETDOWN)
    assert near.expect(Cm.ADDR_CHANGE).status < 0
    client.host.ip("link set eth0 up")
    equal([status_after_outage(qp) for qp in (near, far)], [PATH_MOVED] * 2)

    check_sends(near, far)
    settle()
    equal([app.cm_event(0) for app in apps], [None] * 2, "events for the other connection")


main()
