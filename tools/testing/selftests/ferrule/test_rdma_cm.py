#!/usr/bin/env python3
# SPDX-License-Identifier: GPL-2.0
"""What the patch series changes in how rdma_cm listens and resolves."""

import socket
import time

from lib.kernel import KernelLog
from lib.ktap import case, defer, main, shared
from lib.rdma import free_port, rping, veth_pair
from lib.ucma import RESOLVE_MS, Channel, ip_address


def tcp_listener(host, port):
    with host.entered():
        defer(socket.create_server(("", port)).close)


@shared
def link():
    return veth_pair("siw", "siw")


@case()
def wildcard_listen_stays_in_its_namespace():
    port = free_port()
    for node in link():
        with node.host.entered():
            Channel(node.host).id().listen(ip_address("0.0.0.0", port))


@case()
def unknown_neighbour_resolves_before_the_timeout():
    client, server = link()
    started = time.monotonic()
    Channel(client.host).id().resolve_address(ip_address(server.ip4))
    assert time.monotonic() - started < RESOLVE_MS / 1000 * 0.9


@case()
def new_device_works_although_a_wildcard_listen_fails_on_it():
    client, server = veth_pair("siw", None)
    port, log = free_port(), KernelLog()
    Channel(server.host).id().listen(ip_address("0.0.0.0", port))
    tcp_listener(server.host, port)
    server.attach("siw")
    assert "cma_listen_on_dev, error -98" in log.text, log.text
    rping(client, server)


main()
