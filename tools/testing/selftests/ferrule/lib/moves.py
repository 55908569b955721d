# SPDX-License-Identifier: GPL-2.0
"""The moves that each kind of device is put through."""

from . import gateways
from .gateways import FAR
from .paths import PARAMETERS, wait_for_path


def lose_route(site, family):
    """The route goes, and comes back through the other gateway."""
    site.client.host.ip(f"route delete {FAR[family]}")
    if (PARAMETERS / "tracking").read_text() == "Y\n":
        wait_for_path(site.client, site.remote, family, state="no-route")
    gateways.move_gateway(site, family)


# Each move, and the peer whose path it moves.
MOVES = {
    gateways.change_peer_mac: "neighbour",
    gateways.change_peer_mac_silently: "neighbour",
    gateways.change_own_mac: "neighbour",
    gateways.flush_neighbour: "neighbour",
    gateways.change_gateway_mac: "remote",
    gateways.move_gateway: "remote",
    gateways.replace_nexthop: "remote",
    gateways.add_rule: "remote",
    gateways.redirect: "remote",
    lose_route: "remote",
    gateways.fail_bond_over: "bonded",
}
# Those that leave the old next hop with its addresses.
ROUTE_MOVES = [
    gateways.move_gateway,
    gateways.replace_nexthop,
    gateways.add_rule,
    gateways.redirect,
    lose_route,
]
