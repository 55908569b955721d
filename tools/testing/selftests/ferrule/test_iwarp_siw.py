#!/usr/bin/env python3
# SPDX-License-Identifier: GPL-2.0
"""ferrule, with its default settings, against siw without our patches."""

from lib import programs
from lib.iwarp import check_sends, connect_apps, start_app
from lib.kernel import use_unpatched_siw
from lib.ktap import case, defer, main, shared
from lib.rdma import rping, veth_pair

PAIRS = [("ferrule", "siw"), ("siw", "ferrule")]


@shared
def links():
    use_unpatched_siw()
    ferrule, siw = veth_pair("ferrule", "siw")
    return {PAIRS[0]: (ferrule, siw), PAIRS[1]: (siw, ferrule)}


def slow_link(kinds):
    """This siw overlooks an FPDU that arrives before its accept has returned, so none may."""
    client, server = links()[kinds]
    if server.kind == "siw":
        client.host.run(f"tc qdisc add dev {client.netdev} root netem delay 150ms")
        defer(client.host.run, f"tc qdisc delete dev {client.netdev} root")
    return client, server


@case(each=PAIRS)
def pings(*kinds):
    rping(*slow_link(kinds), options="-S 20000")


@case(each=PAIRS)
def server_speaks_first(*kinds):
    client, server = slow_link(kinds)
    near, far = connect_apps(start_app(client), start_app(server), server.ip4)
    check_sends(far, near)


@case(long=True, each=[(program, *pair) for pair in PAIRS for program in programs.CONNECTED])
def runs(program, *kinds):
    program(*links()[kinds])


main()
