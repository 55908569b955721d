#!/usr/bin/env python3
# SPDX-License-Identifier: GPL-2.0
"""ferrule, with its default settings, against siw without our patches."""

from lib import programs
from lib.iwarp import check_sends, connect_apps, start_app
from lib.kernel import use_unpatched_siw
from lib.ktap import case, main, shared
from lib.rdma import rping, veth_pair

PAIRS = [("ferrule", "siw"), ("siw", "ferrule")]


@shared
def links():
    use_unpatched_siw()
    ferrule, siw = veth_pair("ferrule", "siw")
    return {PAIRS[0]: (ferrule, siw), PAIRS[1]: (siw, ferrule)}


@case(each=PAIRS)
def pings(*kinds):
    rping(*links()[kinds], options="-S 20000")


@case(each=PAIRS)
def server_speaks_first(*kinds):
    client, server = links()[kinds]
    near, far = connect_apps(start_app(client), start_app(server), server.ip4)
    check_sends(far, near)


@case(long=True, each=[(program, *pair) for pair in PAIRS for program in programs.CONNECTED])
def runs(program, *kinds):
    program(*links()[kinds])


main()
