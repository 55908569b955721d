# SPDX-License-Identifier: GPL-2.0
"""What rdma_path shows, and an rping that keeps running while its path moves."""

import contextlib
import signal
import types
from pathlib import Path

from .gateways import Frame, Tap
from .kernel import DEBUGFS, kernel_memory
from .ktap import equal, scope, wait_until
from .rdma import free_port, rping_server, wait_for_listener

PARAMETERS = Path("/sys/module/rdma_path/parameters")


def counter(name):
    """Returns a function that gives how far the counter has moved from now."""

    def read():
        rows = (DEBUGFS / "rdma_path/counters").read_text().splitlines()
        return int(dict(row.split() for row in rows)[name])

    start = read()
    return lambda: read() - start


def paths():
    names, *rows = (line.split() for line in (DEBUGFS / "rdma_path/paths").read_text().splitlines())
    return [types.SimpleNamespace(**dict(zip(names, row, strict=True))) for row in rows]


def path(sender, receiver, family=4):
    """Returns the table's row for two Nodes, or None."""
    transport = "tcp" if sender.kind == "ferrule" else "roce"
    key = (transport, sender.address(family), receiver.address(family))
    return next((p for p in paths() if (p.transport, p.source, p.destination) == key), None)


def wait_for_path(sender, receiver, family=4, **columns):
    """Waits until the row has those values, and returns it."""
    wanted = {name: str(value) for name, value in columns.items()}

    def matching():
        row = path(sender, receiver, family)
        return row if row and wanted.items() <= vars(row).items() else None

    try:
        return wait_until(matching, f"a path with {wanted}")
    except AssertionError as error:
        raise AssertionError(f"{error} in {paths()}") from None


def settle():
    """Waits for two more sweeps, by when rdma_path has reported all that has happened."""
    sweeps = counter("sweeps")
    wait_until(lambda: sweeps() >= 2, "two sweeps")


def check_wire(site, sender, address, next_hop, frames=5, qp=None):
    """Checks the MAC addresses of the next frames from sender to address."""
    with scope():
        tap = Tap(site, sender, address, qp)
        for _ in range(frames):
            equal(tap.next(), Frame(next_hop.mac, sender.mac), f"a frame to {address}")


def idle_connections(client, server, count, family=4):
    """Returns the client and server processes of that many connections."""
    port = free_port()
    arguments = f"{server.address(family)} {port} {count}"
    listener = server.host.spawn(f"connect_rate -s {arguments}")
    wait_for_listener(server.host, port, listener)
    caller = client.host.spawn(f"connect_rate -c {arguments}")
    for process in caller, listener:
        process.wait_for("established", 120)
    return caller, listener


def memory_per_connection(client, server, count):
    """Returns the KiB of kernel memory for both ends of an idle connection."""
    # The first ones also pay for worker threads and tables.
    idle_connections(client, server, count)
    before = kernel_memory()
    idle_connections(client, server, count)
    return (kernel_memory() - before) / count


class Pinger:
    """An unmodified rping that verifies its data, and exits if any is wrong."""

    def __init__(self, client, server, family=4, size=32):
        self.server, port = rping_server(server, family, f"-S {size}")
        self.client = client.host.spawn(
            f"exec stdbuf -oL rping -c -a {server.address(family)} -p {port} -S {size} -vV"
            " > >(stdbuf -oL cut -c -80)"
        )
        self.goes_on()

    def pings(self):
        for process in self.client, self.server:
            assert process.status is None, f"`{process.command}` ended\n{process.output[-500:]}"
        return self.client.output.count("ping data")

    def goes_on(self):
        """Waits for more pings than can have been under way."""
        start = self.pings()
        wait_until(lambda: self.pings() > start + 5, "pings")

    def pause(self):
        self.client.signal(signal.SIGSTOP)

    @contextlib.contextmanager
    def running(self):
        self.client.signal(signal.SIGCONT)
        try:
            self.goes_on()
            yield self
        finally:
            self.pause()
