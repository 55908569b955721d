#!/usr/bin/env python3
# SPDX-License-Identifier: GPL-2.0
"""Measures what a change of path costs, beside plain TCP. Runs in a guest.

An rping over ferrule and a TCP ping-pong cross the same switch port. The port
drops everything for a while, the server gets a new MAC address as it comes
back, and each connection's pause from then on is timed.
"""

import argparse
import json
import socket
import statistics
import threading
import time
from collections.abc import Callable
from pathlib import Path

from lib import gateways
from lib.adapter import table
from lib.ktap import defer, equal, scope
from lib.paths import Pinger, counter, idle_connections, settle, wait_for_path
from lib.rdma import free_port

CONNECTIONS = 1000
TARGET_RATIO = 0.5


def tcp_pinger(site: gateways.Site) -> Callable[[], int]:
    """Starts a ping-pong, and returns a function that counts its round trips."""
    address = (site.neighbour.ip4, free_port())
    with site.neighbour.host.entered():
        listener = socket.create_server(address)
    with site.client.host.entered():
        client = socket.create_connection(address)
    with listener:
        server, _ = listener.accept()
    trips = 0

    def bounce() -> None:
        nonlocal trips
        with client, server:
            while not done.wait(0.002):
                for sender, receiver in (client, server), (server, client):
                    sender.send(b"x")
                    receiver.recv(1)
                trips += 1

    done = threading.Event()
    threading.Thread(target=bounce, daemon=True).start()
    defer(done.set)
    return lambda: trips


def pauses(site: gateways.Site, outage: float) -> dict[str, float]:
    """Returns each transport's pause after one outage, in milliseconds."""
    server = site.neighbour
    # Started ahead, so that a command takes effect at once.
    switch, host = site.switch.spawn("ip -batch -"), server.host.spawn("ip -batch -")
    progress = {"ferrule": Pinger(site.client, server).pings, "TCP": tcp_pinger(site)}
    time.sleep(1)

    switch.send(f"link set {server.taps[0]} nomaster\n")
    time.sleep(outage)
    stalled = {name: count() for name, count in progress.items()}
    server.mac = gateways.new_mac()
    ended = time.monotonic()
    switch.send(f"link set {server.taps[0]} master near\n")
    host.send(f"link set eth0 address {server.mac}\n")

    result: dict[str, float] = {}
    while len(result) < len(progress):
        time.sleep(0.002)
        pause = time.monotonic() - ended
        assert pause < 60, f"only {list(result)} went on"
        for name in progress.keys() - result.keys():
            if progress[name]() > stalled[name]:
                result[name] = pause * 1000
    return result


def route_lookups(site: gateways.Site) -> int:
    """Returns what a move to the other gateway costs under many connections."""
    idle_connections(site.client, site.remote, CONNECTIONS)
    # The connections share one L2T entry, which is the path's one user.
    wait_for_path(site.client, site.remote, users=1)
    equal(len(table(site.client, "connections")), CONNECTIONS, "connections")
    settle()
    lookups: Callable[[], int] = counter("route_lookups")
    gateways.move_gateway(site)
    wait_for_path(site.client, site.remote, mac=site.gateway().mac)
    settle()
    return lookups()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--outage", type=float, default=3, metavar="SECONDS")
    parser.add_argument("--json", type=Path, metavar="FILE", help="write the figures there too")
    options = parser.parse_args()

    rounds = []
    with scope():
        site = gateways.Site("ferrule")
        for _ in range(options.rounds):
            with scope():
                rounds.append(pauses(site, options.outage))
        lookups = route_lookups(site)

    series = {name: sorted(each[name] for each in rounds) for name in ("ferrule", "TCP")}
    medians = {name: statistics.median(values) for name, values in series.items()}
    ratio = medians["ferrule"] / medians["TCP"]
    print(f"Pause after a {options.outage:g} s outage that ends with a MAC change:")
    for name, values in series.items():
        print(f"  {name:8} {medians[name]:6.0f} ms ({values[0]:.0f} to {values[-1]:.0f})")
    print(f"  ratio    {ratio:6.2f}    (target: at most {TARGET_RATIO})")
    print(f"Route lookups for one change under {CONNECTIONS} connections: {lookups}")
    if options.json:
        figures = {"pause_ms": series, "ratio": ratio, "route_lookups": lookups}
        options.json.write_text(json.dumps({"outage_s": options.outage, **figures}, indent=1))


if __name__ == "__main__":
    main()
