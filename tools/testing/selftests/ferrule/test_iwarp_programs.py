#!/usr/bin/env python3
# SPDX-License-Identifier: GPL-2.0
"""What runs on siw runs on ferrule, and between the two."""

from lib import programs
from lib.iwarp import link
from lib.ktap import case, main, note, scope
from lib.rdma import add_device, veth_pair

PAIRS = [("ferrule", "ferrule"), ("ferrule", "siw"), ("siw", "ferrule")]
MATRIX = [(program, *pair) for pair in PAIRS for program in programs.CONNECTED]
QUICK = [
    (programs.ucmatose, "ferrule", "ferrule"),
    (programs.rcopy, "ferrule", "ferrule"),
    (programs.qperf, "ferrule", "ferrule"),
]
PYVERBS = ["test_rdmacm", "test_cq", "test_mr", "test_pd", "test_qp", "test_srq", "test_device"]


@case(each=QUICK)
@case(long=True, each=[entry for entry in MATRIX if entry not in QUICK])
def across_a_link(program, client_kind, server_kind):
    program(*link(client_kind, server_kind))


@case(long=True, each=[programs.ucmatose, programs.rcopy])
def on_one_host(program):
    node, _ = link("ferrule", "ferrule")
    program(node, node)


@case(long=True)
def rcopy_listens_on_two_adapters():
    client, server = veth_pair("ferrule", "ferrule")
    server.host.ip("link add eth1 type veth peer eth2", "link set eth1 up", "link set eth2 up")
    add_device(server.host, "ferrule", "eth1")
    programs.rcopy(client, server)


@case(long=True, timeout=1200)
def pyverbs_passes_what_siw_does():
    passed = {}
    for kind in "siw", "ferrule":
        with scope():
            passed[kind] = programs.pyverbs(veth_pair(None, kind)[1], *PYVERBS)
        note(f"{kind} passes {len(passed[kind])}")
    assert len(passed["siw"]) > 25, f"too many were skipped or failed: {passed['siw']}"
    assert passed["siw"] <= passed["ferrule"], sorted(passed["siw"] - passed["ferrule"])


main()
