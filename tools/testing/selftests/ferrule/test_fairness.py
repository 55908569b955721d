#!/usr/bin/env python3
# SPDX-License-Identifier: GPL-2.0
"""What one peer, one user or one adapter may take of the machine."""

import contextlib
import errno
import itertools
import mmap
import resource
import statistics
from pathlib import Path

from lib import by_hand
from lib.adapter import add_rules, host_socket, refused, table
from lib.host import Namespace, unprivileged
from lib.iwarp import check_sends, configure, connect_apps, counted, counter, link, start_app
from lib.kernel import free_memory, meminfo, objects_in
from lib.ktap import case, defer, equal, main, note, wait_until
from lib.rdma import add_device, free_port, veth_pair
from lib.verbs import Wr

MAX_CONNECTIONS = 65536
MAX_LISTENERS = 4096
MAX_DOMAINS = 102_400
COMPLETION_SIZE = 64


def first_users_share(limit):
    return (limit - limit // 8) // 2


def start_as(node, uid):
    return start_app(node, *unprivileged(uid).split())


@case()
def silent_peer_pins_only_its_own_bytes():
    client, server = veth_pair("ferrule", "ferrule")
    with client.host.entered():
        Path("/proc/sys/net/ipv4/tcp_wmem").write_text("4096 4194304 4194304")
    # On one CPU, whose page both connections would fill in turn.
    app, peer, size, rounds = start_app(client, "taskset", "1"), start_app(server), 4096, 128
    silent, _ = connect_apps(app, peer, server.ip4)
    port = table(server, "listeners")[0]["local"].rpartition(":")[2]
    live, _ = connect_apps(app, peer, server.ip4)
    source, target = app.region(7 * size), peer.region(7 * size)
    remote = {"rkey": target.rkey, "address": target.address}
    add_rules(server.host, f"filter hook prerouting priority 0; tcp dport {port} drop")

    before = free_memory()
    for _ in range(rounds):
        silent.post(Wr.WRITE, source.sge(0, size), flags=0, **remote)
        live.post(Wr.WRITE, source.sge(), **remote)
        live.send_cq.next()
    wait_until(lambda: table(client, "connections")[1]["unacked"] == "0", "the live one to drain")
    queued = int(table(client, "connections")[0]["unacked"]) // 1024
    used = before - free_memory()
    note(f"{queued} KiB queued take {used} KiB")
    assert queued >= rounds * size // 1024
    assert used < 4 * queued


def take_queues(app, entries):
    """Makes completion queues until one is refused. Returns how many there are."""
    count = 0
    with refused(errno.EDQUOT):
        while True:
            app.cq(entries)
            count += 1
    return count


@case()
def user_leaves_memory_for_the_queues_of_others():
    client, server = link("ferrule", "ferrule")
    hog, other, entries = start_as(client, 1000), start_as(client, 1001), (1 << 15) - 1
    # One slot is never used, and the ring's header takes one more page.
    pages = (entries + 1) * COMPLETION_SIZE // mmap.PAGESIZE + 1
    limit = meminfo("MemTotal") * 1024 // mmap.PAGESIZE // 4
    with counted(client, "limit_refusals"):
        count = take_queues(hog, entries)
    equal(count, first_users_share(limit) // pages, "queues")
    for app in other, start_app(client):
        app.cq(entries)
        check_sends(*connect_apps(app, start_app(server), server.ip4))
        app.clear()
    hog.clear()
    hog.cq(entries)


@case(debug=True)
def destroyed_queues_count_while_they_are_mapped():
    client, _ = link("ferrule", "ferrule")
    hog, entries = start_as(client, 1000), (1 << 15) - 1
    queues = [hog.cq(entries).handle for _ in range(2)]
    take_queues(hog, entries)
    # The child inherits the mappings, and holds nothing else of the queues.
    (child,) = hog.call("fork")
    for handle in queues:
        hog.destroy("destroy_cq", handle)
    with refused(errno.EDQUOT):
        hog.cq(entries)
    hog.call("end_child", child)
    equal(take_queues(hog, entries), len(queues), "queues that fit once the mappings have gone")


@case()
def users_have_shares_of_their_own():
    """A table of 251 accounts would take these two for one."""
    client, _ = link("ferrule", "ferrule")
    entries = (1 << 17) - 1
    take_queues(start_as(client, 1000), entries)
    start_as(client, 1000 + 251).cq(entries)


@case(long=True, timeout=900)
def user_leaves_objects_for_others():
    client, _ = link("ferrule", "ferrule")
    hog = start_as(client, 1000)
    # An application starts with one.
    hog.repeat(first_users_share(MAX_DOMAINS) - 2, "alloc_pd")
    last = hog.new_pd()
    with counted(client, "limit_refusals"), refused(errno.EDQUOT):
        hog.new_pd()
    hog.destroy("dealloc_pd", last)
    hog.new_pd()
    start_as(client, 1001).new_pd()
    start_app(client).new_pd()


@case(long=True, timeout=900)
def user_leaves_listeners_for_others():
    client, server = link("ferrule", "ferrule")
    hog = start_as(server, 1000)
    for _ in range(first_users_share(MAX_LISTENERS)):
        last = hog.listen(server.ip4, free_port())
    with counted(server, "id_refusals"), refused(errno.EDQUOT):
        hog.listen(server.ip4, free_port())
    for app in start_as(server, 1001), start_app(server):
        check_sends(*connect_apps(start_app(client), app, server.ip4))
        app.clear()
    hog.destroy_id(last)
    hog.listen(server.ip4, free_port())


@case(long=True, timeout=900)
def connections_from_the_kernels_listener_count_against_their_user():
    client, server = nodes = veth_pair("ferrule", "ferrule")
    hog, share, answered, batch = start_as(server, 1000), first_users_share(MAX_CONNECTIONS), 4, 512
    peer = start_app(client)
    # The end with the higher address accepts, on a listener that belongs to the kernel.
    for _ in range(answered):
        check_sends(*by_hand.join(nodes, (peer.qp(), hog.qp())))
    accepted = [f"{server.ip4}:{by_hand.PORT}"] * answered
    wait_until(
        lambda: [row["local"] for row in table(server, "connections")] == accepted,
        "the refused calls to end",
    )

    # Callers that say nothing are the cheapest way to use up the rest of the share.
    configure(mpa_timeout_ms=900_000)
    defer(resource.setrlimit, resource.RLIMIT_NOFILE, resource.getrlimit(resource.RLIMIT_NOFILE))
    resource.setrlimit(resource.RLIMIT_NOFILE, (MAX_CONNECTIONS, MAX_CONNECTIONS))

    def callers():
        return counter(server, "cpl_pass_accept_req") + counter(server, "id_refusals")

    for _ in range(share // batch):
        hog.listen(server.ip4, port := free_port())
        expected = callers() + batch
        for _ in range(batch):
            # A refusal's reset can come before connect() has returned.
            with contextlib.suppress(ConnectionResetError):
                host_socket(client.host).connect((server.ip4, port))
        wait_until(lambda: callers() == expected, "the callers")
    equal(counter(server, "id_refusals"), answered, "callers beyond the share")


def costs_of_adapters(count, cache):
    """Returns how many objects of a slab cache each further adapter of a namespace takes."""
    host, readings = Namespace(), []
    host.ip(*(f"link add port{number} up type dummy" for number in range(count + 1)))
    for number in range(count + 1):
        add_device(host, "ferrule", f"port{number}")
        readings.append(objects_in(cache))
    costs = [after - before for before, after in itertools.pairwise(readings)]
    note(f"{cache}: {costs}")
    return costs


@case()
def further_adapters_make_no_namespace():
    """Every RDMA device has entries in sysfs for every namespace, so the cost would be squared."""
    assert statistics.median(costs_of_adapters(3, "net_namespace")) <= 0


@case(long=True)
def cost_of_an_adapter_does_not_grow():
    costs = costs_of_adapters(32, "kernfs_node_cache")
    assert 0 < statistics.median(costs[-8:]) < 1.2 * statistics.median(costs[:8])


main()
