#!/usr/bin/env python3
# SPDX-License-Identifier: GPL-2.0
"""The distribution's rping over ferrule, over siw, and between them, on our iw_cm."""

from lib.iwarp import configure, link
from lib.kernel import is_ours
from lib.ktap import case, main
from lib.rdma import rping

PAIRS = [("ferrule", "ferrule"), ("ferrule", "siw"), ("siw", "ferrule"), ("siw", "siw")]


@case(each=[(*PAIRS[0], 6), *((*pair, 4) for pair in PAIRS)])
@case(long=True, each=[(*pair, 6) for pair in PAIRS[1:]])
def across_a_link(client_kind, server_kind, family):
    rping(*link(client_kind, server_kind), family)
    assert is_ours("iw_cm")


@case(each=[4])
@case(long=True, each=[6])
def on_one_host(family):
    node, _ = link("ferrule", "ferrule")
    rping(node, node, family)


@case(long=True, each=PAIRS[:3])
def largest_pings_with_crc(client_kind, server_kind):
    client, server = link(client_kind, server_kind)
    rping(client, server, count=3, options="-S 65535")


@case(long=True, each=[(server_kind, rtr) for server_kind in ("ferrule", "siw") for rtr in (1, 2)])
def peer_to_peer(server_kind, rtr):
    client, server = link("ferrule", server_kind)
    configure(rtr=rtr)
    rping(client, server)


main()
