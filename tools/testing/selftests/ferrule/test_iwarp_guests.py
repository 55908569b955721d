#!/usr/bin/env python3
# SPDX-License-Identifier: GPL-2.0
"""ferrule in this guest against siw on the C CMs in another, over virtio-net."""

import re

from lib import programs
from lib.iwarp import ROLES
from lib.ktap import case, defer, main, shared
from lib.rdma import guest_pair, rping, veth_pair

OFFLOADS = {
    "tx": "tx-checksumming",
    "sg": "scatter-gather",
    "tso": "tcp-segmentation-offload",
    "gso": "generic-segmentation-offload",
    "gro": "generic-receive-offload",
}

nodes = shared(lambda: guest_pair("ferrule", "siw"))


def run_programs(pair, role):
    client, server = pair if role == "initiator" else reversed(pair)
    rping(client, server, count=100, options="-S 20000")
    for perftest in programs.PERFTESTS[:3]:
        perftest(client, server)


def switch_offloads(pair, state, names):
    for node in pair:
        defer(node.host.run, f"ethtool -K eth0 {' on '.join(names)} on")
        node.host.run(f"ethtool -K eth0 {f' {state} '.join(names)} {state}")
        features = node.host.run("ethtool -k eth0")
        assert all(f"{OFFLOADS[name]}: {state}" in features for name in names), features


@case(peer=True, each=[("initiator", "on")])
@case(peer=True, long=True, each=[("initiator", "off"), ("responder", "on"), ("responder", "off")])
def with_receive_offload(role, state):
    """Over a Unix socket, QEMU's virtio-net offers no transmit offload."""
    switch_offloads(nodes(), state, ["gro"])
    run_programs(nodes(), role)


@case(long=True, each=[(role, state) for role in ROLES for state in ("on", "off")])
def over_veth_with_all_offloads(role, state):
    pair = veth_pair("ferrule", "siw")
    switch_offloads(pair, state, OFFLOADS)
    run_programs(pair, role)


@case(peer=True, long=True, each=ROLES, timeout=600)
def with_loss_and_reordering(role):
    for node in nodes():
        node.host.run("tc qdisc add dev eth0 root netem loss 1% delay 1ms reorder 10%")
        defer(node.host.run, "tc qdisc delete dev eth0 root")
    run_programs(nodes(), role)
    for node in nodes():
        statistics = node.host.run("tc -s qdisc show dev eth0")
        assert re.search(r"dropped [1-9]", statistics), statistics


main()
