# SPDX-License-Identifier: GPL-2.0
"""One round of each kind of measurement, between two nodes."""

import json
import re
import time
from pathlib import Path

from lib.host import Process
from lib.kernel import meminfo
from lib.ktap import wait_until
from lib.rdma import Node, free_port, wait_for_listener

SECONDS = 2


def perftest(client: Node, server: Node, program: str, size: int, options: str) -> list[float]:
    """Runs a perftest program, and returns the columns of its result line."""
    port = free_port()
    command = f"{program} -R -F -p {port} -s {size} {options}"
    listener = server.host.spawn(f"{command} -d {server.device} --bind_source_ip {server.ip4}")
    wait_for_listener(server.host, port, listener)
    output = client.host.run(f"{command} -d {client.device} {server.ip4}", timeout=120)
    listener.wait()
    line = re.search(rf"^ *{size} .*", output, re.MULTILINE)
    assert line, output
    return [float(column) for column in line[0].split()]


def _per_second(client: Node, server: Node, program: str, size: int) -> float:
    # perftest counts the messages in the middle of the run. Its own rates rest on a
    # calibration of the cycle counter, which emulation upsets.
    options = f"-D {SECONDS + 2} -f 1"
    return perftest(client, server, program, size, options)[1] / SECONDS


def bandwidth(client: Node, server: Node, program: str) -> float:
    """MiB/s in messages of 64 KiB."""
    return _per_second(client, server, program, 65536) / 16


def message_rate(client: Node, server: Node) -> float:
    """Thousands of 64-byte RDMA Writes a second."""
    return _per_second(client, server, "ib_write_bw", 64) / 1000


def latency(client: Node, server: Node, program: str) -> float:
    """Mean microseconds for 64 bytes: one way for a Send, there and back for a Read."""
    trips = 2 if program == "ib_send_lat" else 1
    return 1e6 / _per_second(client, server, program, 64) / trips


def tcp_bandwidth(client: Node, server: Node) -> float:
    """MiB/s of the host's TCP."""
    port = free_port()
    server.host.spawn(f"iperf3 -s -1 --forceflush -p {port}").wait_for("listening")
    report = json.loads(client.host.run(f"iperf3 -J -t {SECONDS} -p {port} -c {server.ip4}"))
    return float(report["end"]["sum_received"]["bits_per_second"]) / 8 / 2**20


def connect(client: Node, server: Node, count: int) -> float:
    """Makes connections that idle until the scope ends. Returns the seconds that it took."""
    port = free_port()
    listener = server.host.spawn(f"connect_rate -s {server.ip4} {port} {count}")
    wait_for_listener(server.host, port, listener)
    caller: Process = client.host.spawn(f"connect_rate -c {server.ip4} {port} {count}")
    for process in caller, listener:
        process.wait_for("established", timeout=900)
    return float(caller.output.split()[-1])


def _kernel_memory() -> int:
    """Returns the KiB of slab and vmalloc memory, once that settles."""
    readings: list[int] = []

    def settled() -> bool:
        time.sleep(0.5)
        Path("/proc/sys/vm/drop_caches").write_text("3")
        for cache in Path("/sys/kernel/slab").glob("*/shrink"):
            cache.write_text("1")
        readings.append(
            sum(meminfo(field) for field in ("SUnreclaim", "SReclaimable", "VmallocUsed"))
        )
        return len(readings) > 1 and abs(readings[-1] - readings[-2]) < 100

    wait_until(settled, "memory use to settle", 120)
    return readings[-1]


def memory_per_connection(client: Node, server: Node, count: int) -> float:
    """KiB of slab and vmalloc memory for both ends of an idle connection."""
    before = _kernel_memory()
    connect(client, server, count)
    return (_kernel_memory() - before) / count


def cmtime(client: Node, server: Node, count: int, with_qps: bool) -> float:
    """Milliseconds that cmtime takes to set its connections up."""
    port = free_port()
    listener = server.host.spawn(f"cmtime -b {server.ip4} -p {port} -c {count}")
    wait_for_listener(server.host, port, listener)
    output = client.host.run(f"cmtime -s {server.ip4} -p {port} -c {count}", timeout=600)
    totals = re.findall(r"^full connect\D*([\d.]+)", output, re.MULTILINE)
    assert len(totals) == 2, output
    return float(totals[0 if with_qps else 1]) / 1000
