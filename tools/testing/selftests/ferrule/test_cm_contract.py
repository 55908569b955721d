#!/usr/bin/env python3
# SPDX-License-Identifier: GPL-2.0
"""What ib_cm and iw_cm both promise a kernel consumer. Every case runs on both."""

from lib.cm_shell import Shell
from lib.kernel import is_ours
from lib.ktap import LONG, case, defer, equal, main, shared
from lib.rdma import free_port, veth_pair

QPS_INIT, QPS_SQE = 1, 5
QP_STATE, QP_ACCESS_FLAGS = 1, 8

contract = case(each=["rxe", "siw", "ferrule"], debug=True)


@shared
def node(kind):
    return veth_pair(kind, None)[0]


def shell_on(kind):
    """Both ends are on one device. The thread stays in its namespace, as siw needs."""
    inside = node(kind).host.entered()
    inside.__enter__()
    defer(inside.__exit__, None, None, None)
    assert is_ours("ib_cm" if kind == "rxe" else "iw_cm")
    return Shell(node(kind).ip4)


def assert_waits(shell, thread, number):
    """Checks that the destroy in thread waits for a blocked handler. A slow one passes too."""
    thread.join(0.2)
    shell.read()
    assert thread.is_alive() and "destroyed" not in shell.history(number), "destroy did not wait"


@contract
def connects_with_private_data_and_disconnects(kind):
    shell = shell_on(kind)
    _, port = shell.listen()
    client = shell.connect(port, "hello")
    request = shell.request()
    equal(request.data, "hello")
    shell.run(f"accept {request.id} welcome")
    equal(shell.wait(client, "established").data, "welcome")
    shell.wait(request.id, "established")

    shell.run(f"disconnect {client}")
    shell.wait(client, "closed")
    shell.wait(request.id, "closed")
    shell.read()
    equal(shell.events(client), ["established", "closed"])
    equal(shell.events(request.id), ["request", "established", "closed"])


@contract
def every_way_of_refusing_reaches_the_client(kind):
    shell = shell_on(kind)
    _, port = shell.listen()
    client = shell.connect(port)
    shell.run(f"reject {shell.request().id} busy")
    equal(shell.wait(client, "rejected").data, "busy")

    client = shell.connect(port)
    shell.run(f"destroy {shell.request().id}")
    shell.wait(client, "rejected")

    for action in "fail", "destroy":
        _, port = shell.listen(request=action)
        for _ in range(2):
            shell.wait(shell.connect(port), "rejected")


@contract
def connect_without_a_listener_fails_once(kind):
    shell = shell_on(kind)
    client = shell.create()
    # siw waits for TCP's answer, and so returns it.
    if error := shell.error(f"connect {client} {free_port()} 0"):
        equal(error, "ECONNREFUSED")
    else:
        shell.wait(client, "rejected")
    shell.read()
    equal(shell.events(client), [] if error else ["rejected"])


@contract
def calls_in_the_wrong_state_change_nothing(kind):
    shell = shell_on(kind)
    listener, port = shell.listen()
    idle = shell.create()
    client, server = shell.establish(port)
    for command in (
        f"accept {idle}",
        f"reject {idle}",
        f"accept {listener}",
        f"disconnect {listener}",
        f"qp_attr {listener} {QPS_INIT}",
        f"accept {server}",
        f"listen {server} {free_port()} 0",
        f"connect {client} {port} 0",
    ):
        equal(shell.error(command), "EINVAL", command)
    shell.run(f"disconnect {server}")
    shell.wait(client, "closed")
    shell.establish(port)


@contract
def gives_qp_attributes(kind):
    shell = shell_on(kind)
    shell.connect(shell.listen()[1])
    server = shell.request().id
    shell.run(f"qp_attr {server} {QPS_INIT}")
    attributes = shell.wait(server, "qp_attr")
    remote_write_and_read = 2 | 4
    equal(int(attributes.mask) & (QP_STATE | QP_ACCESS_FLAGS), QP_STATE | QP_ACCESS_FLAGS)
    equal(int(attributes.access) & remote_write_and_read, remote_write_and_read)
    equal(shell.error(f"qp_attr {server} {QPS_SQE}"), "EINVAL")


@contract
def events_wait_in_order_behind_the_request_handler(kind):
    shell = shell_on(kind)
    _, port = shell.listen(request="accept block")
    client = shell.connect(port)
    server = shell.request().id
    shell.wait(client, "established")
    shell.run(f"disconnect {client}")
    shell.read()
    equal(shell.events(server), ["request"])
    shell.run(f"release {server}")
    shell.wait(server, "closed")
    equal(shell.events(server), ["request", "established", "closed"])


@contract
def destroy_waits_for_the_handler(kind):
    shell = shell_on(kind)
    _, port = shell.listen()
    client, server = shell.establish(port, closed="block")
    shell.run(f"disconnect {server}")
    shell.wait(client, "closed")
    destroying = shell.start(f"destroy_for_reclaim {client}")
    assert_waits(shell, destroying, client)
    shell.run(f"release {client}")
    shell.wait(client, "destroyed")


@contract
def destroying_a_listener_waits_for_its_request_handler(kind):
    shell = shell_on(kind)
    listener, port = shell.listen(request="block")
    client = shell.connect(port)
    server = shell.request().id
    destroying = shell.start(f"destroy {listener}")
    assert_waits(shell, destroying, listener)
    shell.run(f"release {server}")
    shell.wait(listener, "destroyed")
    # The request belongs to the consumer by now, and outlives the listener.
    shell.run(f"accept {server}")
    shell.wait(client, "established")


@contract
def a_request_handler_can_destroy_its_listener(kind):
    shell = shell_on(kind)
    listener, port = shell.listen(request="accept destroy_listener")
    client = shell.connect(port)
    shell.wait(listener, "destroyed")
    shell.wait(client, "established")


@contract
def a_handler_can_destroy_its_own_id(kind):
    shell = shell_on(kind)
    _, port = shell.listen()
    for action in "destroy", "fail":
        client = shell.connect(port, established=action)
        server = shell.request().id
        shell.run(f"accept {server}")
        shell.wait(server, "closed")
        shell.read()
        equal(shell.events(client), ["established"])


@contract
def destroying_a_pending_connect_does_not_wait_for_the_peer(kind):
    shell = shell_on(kind)
    _, port = shell.listen()
    client = shell.connect(port)
    server = shell.request().id
    shell.run(f"destroy {client}", f"destroy {server}")
    shell.establish(port)
    equal(shell.history(client), ["destroyed"])


@contract
def destroy_races_with_the_peers_close(kind):
    shell = shell_on(kind)
    _, port = shell.listen()
    for round in range(500 if LONG else 20):
        client, server = shell.establish(port)
        delay = round % 20 * 100
        shell.run(f"disconnect {client}", f"delay {delay}", f"destroy_for_reclaim {server}")
        shell.wait(client, "closed")
        shell.wait(server, "destroyed")
        equal(shell.history(server)[-1], "destroyed")


@contract
def many_at_once_get_each_event_once_and_in_order(kind):
    shell = shell_on(kind)
    _, port = shell.listen(request="accept")
    clients = [shell.create() for _ in range(200 if LONG else 32)]
    shell.run(*(f"connect {client} {port} 0" for client in clients))
    servers = [shell.request().id for _ in clients]
    for number in clients + servers:
        shell.wait(number, "established")
    shell.run(*(f"disconnect {client}" for client in clients))
    for number in clients + servers:
        shell.wait(number, "closed")
    shell.no_more_requests()
    for client, server in zip(clients, servers, strict=True):
        equal(shell.events(client), ["established", "closed"])
        equal(shell.events(server), ["request", "established", "closed"])


main()
