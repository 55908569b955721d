#!/usr/bin/env python3
# SPDX-License-Identifier: GPL-2.0
"""Churns connections and paths under verified traffic, and ends where it began."""

import os
import time
from collections import Counter
from pathlib import Path

from lib import gateways, paths
from lib.host import MAIN
from lib.kernel import DEBUGFS, kernel_memory, meminfo, time_wait_sockets, workers
from lib.ktap import case, main, note, scope, wait_until

SECONDS = int(os.environ.get("FERRULE_SOAK_SECONDS", 30))
MOVES = gateways.move_gateway, gateways.change_gateway_mac, gateways.change_own_mac
CONNECTIONS = 50
# What the kernel's own caches wander by.
TOLERANCE_KIB = 1024


def objects():
    """Counts the rows of the tables of listeners, connections, L2T entries, ports and paths."""
    tables = [*DEBUGFS.glob("ferrule/*/*"), DEBUGFS / "rdma_path/paths"]
    counts = {str(table): len(table.read_text().splitlines()) for table in tables}
    counts["cm ids"] = len(MAIN.run("rdma res show cm_id").splitlines())
    return counts


def holders():
    """Returns the KiB in each slab cache's live objects and in vmalloc, and counts workers."""
    rows = (line.split() for line in Path("/proc/slabinfo").read_text().splitlines()[2:])
    caches = {name: int(live) * int(size) >> 10 for name, live, _, size, *_ in rows}
    return Counter({**caches, "vmalloc": meminfo("VmallocUsed"), "workers": len(workers())})


def churn(sites, seconds):
    """Makes each kind of move at least once. Returns the number of rounds."""
    rounds = 0
    with scope():
        pingers = [paths.Pinger(site.client, site.remote, size=4096) for site in sites]
        end = time.monotonic() + seconds
        while time.monotonic() < end or rounds < len(MOVES):
            for site, pinger in zip(sites, pingers, strict=True):
                with scope():
                    paths.idle_connections(site.client, site.remote, CONNECTIONS)
                    MOVES[rounds % len(MOVES)](site)
                    pinger.goes_on()
            rounds += 1
    return rounds


@case(long=True, timeout=2 * SECONDS + 900)
def soak():
    gateways.load_hardware_like_rxe()
    sites = [gateways.Site(kind, peers=("remote",)) for kind in ("ferrule", "rxe")]
    idle = objects()

    def rest():
        wait_until(lambda: objects() == idle, "the tables to empty", 150)
        wait_until(lambda: not time_wait_sockets(), "the end of TIME-WAIT", 90)
        return kernel_memory()

    # Fills the pools of workers, stacks and slabs, which would otherwise count as growth.
    churn(sites, SECONDS / 10)
    before, held = rest(), holders()
    rounds = churn(sites, SECONDS)
    growth = rest() - before
    note(f"{rounds * len(sites)} moves, {rounds * len(sites) * CONNECTIONS} connections")
    note(f"kernel memory changed by {growth} KiB")
    now = holders()
    note(f"live objects and vmalloc changed by {now.total() - held.total()} KiB")
    note(f"most grown: {(now - held).most_common(15)}")
    assert growth < TOLERANCE_KIB


main()
