#!/usr/bin/env python3
# SPDX-License-Identifier: GPL-2.0
"""ferrule in this guest against siw on the C CMs in another, over virtio-net."""

import re

from lib import programs
from lib.iwarp import ROLES
from lib.ktap import case, defer, main, shared
from lib.rdma import guest_pair, rping

OFFLOADS = ["sg", "tx", "tso", "gso", "gro"]

nodes = shared(lambda: guest_pair("ferrule", "siw"))


def run_programs(role, perftests):
    client, server = nodes() if role == "initiator" else reversed(nodes())
    rping(client, server, count=100, options="-S 20000")
    for perftest in perftests:
        perftest(client, server)


def offloads(state):
    for node in nodes():
        defer(node.host.run, f"ethtool -K eth0 {' on '.join(OFFLOADS)} on", check=False)
        node.host.run(f"ethtool -K eth0 {f' {state} '.join(OFFLOADS)} {state}", check=False)
        features = node.host.run("ethtool -k eth0")
        for name in "generic-segmentation-offload", "generic-receive-offload", "tx-checksumming":
            assert f"{name}: {state}" in features, features


@case(peer=True, long=True, each=[(role, state) for role in ROLES for state in ("on", "off")])
def with_offloads(role, state):
    offloads(state)
    run_programs(role, programs.PERFTESTS[:3])


@case(peer=True, long=True, each=ROLES, timeout=600)
def with_loss_and_reordering(role):
    for node in nodes():
        node.host.run("tc qdisc add dev eth0 root netem loss 1% delay 1ms reorder 10%")
        defer(node.host.run, "tc qdisc delete dev eth0 root")
    run_programs(role, programs.PERFTESTS[:3])
    for node in nodes():
        statistics = node.host.run("tc -s qdisc show dev eth0")
        assert re.search(r"dropped [1-9]", statistics), statistics


main()
