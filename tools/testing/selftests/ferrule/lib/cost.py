# SPDX-License-Identifier: GPL-2.0
"""Instructions for each operation, in a guest that `scripts/vm --count` has started."""

import os
from dataclasses import dataclass

from .adapter import add_rules
from .host import MAIN
from .kernel import set_value, use_cms
from .ktap import scope
from .rdma import free_port, veth_pair

COUNTING = bool(os.environ.get("FERRULE_COUNTING"))
LARGE = 65536
# A round lasts for several timer ticks. With a shorter warm-up plain TCP would cost 3% more.
REPEATS = {64: 800, LARGE: 300, 1: 50}
FIREWALL = (
    "filter hook input priority 0; policy drop; ct state established,related accept;"
    " ct state invalid drop; iif lo accept; tcp dport 10000-29999 accept; udp dport 4791 accept"
)


@dataclass(frozen=True)
class Setup:
    """What the two ends of a veth pair are."""

    name: str
    kind: str | None
    cms: str = "rust"
    standard_fpdus: bool = False


TCP = Setup("TCP", None)
FERRULE = Setup("Ferrule", "ferrule")
STANDARD = Setup("Ferrule", "ferrule", standard_fpdus=True)
SIW = Setup("siw", "siw", "stock")
RUST_CM = Setup("Rust ib_cm", "rxe")
C_CM = Setup("C ib_cm", "rxe", "stock")


@dataclass(frozen=True)
class Row:
    name: str
    operation: str
    size: int
    ours: Setup
    peer: Setup
    target: float

    def runs(self):
        """Returns our run and the peer's, each as a Setup, an operation and a size."""
        operation = "tcp" if self.peer == TCP else self.operation
        return (self.ours, self.operation, self.size), (self.peer, operation, self.size)


ROWS = [
    Row("Write, 64 KiB", "write", LARGE, FERRULE, TCP, 3),
    Row("Read, 64 KiB", "read", LARGE, FERRULE, TCP, 3.5),
    Row("Send, 64 KiB", "send", LARGE, FERRULE, TCP, 3.5),
    Row("Write, standard FPDUs", "write", LARGE, STANDARD, TCP, 4.5),
    Row("Read, standard FPDUs", "read", LARGE, STANDARD, TCP, 4.5),
    Row("Send, standard FPDUs", "send", LARGE, STANDARD, TCP, 4.5),
    Row("Send, 64 B", "send", 64, FERRULE, SIW, 1.15),
    Row("Send and answer, 64 B", "echo", 64, FERRULE, SIW, 1.15),
    Row("Read, 64 B", "read", 64, FERRULE, SIW, 1),
    Row("Connect, iWARP", "connect", 1, FERRULE, SIW, 1),
    Row("Connect, rxe", "connect", 1, RUST_CM, C_CM, 1),
]


def prepare(setup, firewall):
    """Returns a client and a server, which last until the scope ends."""
    if setup.standard_fpdus:
        MAIN.run("modprobe iw_ferrule")
        set_value("/sys/module/iw_ferrule/parameters/extensions", 0)
    if setup == C_CM:
        # It comes with the Rust ib_cm, and the row is to compare the managers alone.
        MAIN.run("modprobe rdma_path")
    nodes = veth_pair(setup.kind, setup.kind)
    for node in nodes if firewall else []:
        add_rules(node.host, FIREWALL)
    return nodes


def count(nodes, operation, size, wrapper="", times=1):
    """Returns the instructions for one operation."""
    client, server = nodes
    where = f"/run/netns/{server.host.name} {server.ip4} {free_port()}"
    command = f"{wrapper} cost {operation} {size} {REPEATS[size] * times} {where}"
    return int(client.host.run(command, timeout=300))


def count_rows(rows, firewalls=(False, True)):
    """Maps each row, and whether a firewall is up, to our count and the peer's."""
    runs = list(dict.fromkeys(run for row in rows for run in row.runs()))
    counts = {}
    for cms in "rust", "stock":
        setups = list(dict.fromkeys(run[0] for run in runs if run[0].cms == cms))
        with scope():
            if setups and cms == "stock":
                use_cms(cms)
            for setup in setups:
                for firewall in firewalls:
                    with scope():
                        nodes = prepare(setup, firewall)
                        for run in (run for run in runs if run[0] == setup):
                            counts[run, firewall] = count(nodes, *run[1:])
    return {
        (row, firewall): tuple(counts[run, firewall] for run in row.runs())
        for row in rows
        for firewall in firewalls
    }
