#!/usr/bin/env python3
# SPDX-License-Identifier: GPL-2.0
"""Measures Ferrule and its peers alternately, in one boot. Runs in a guest."""

import argparse
import os
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import probes
import report
from lib.host import MAIN, Host
from lib.kernel import use_cms
from lib.ktap import defer, scope
from lib.paths import memory_per_connection
from lib.rdma import Node, guest_pair, veth_pair
from probes import Probe

Round = Callable[[], float]
CRC = "/sys/module/iw_ferrule/parameters/crc"


@dataclass
class Measure:
    name: str
    unit: str
    series: dict[str, Round]
    target: float | None
    mtu: int = 1500
    lower_is_better: bool = False
    # Rounds of a measure that does not depend on the clock would all be alike.
    is_timed: bool = True


def turn_crc_off(host: Host) -> None:
    """Turns Ferrule's CRC off in the host's guest, until the scope ends."""
    host.run("modprobe iw_ferrule")
    defer(host.run, f"echo {host.run(f'cat {CRC}').strip()} >{CRC}")
    host.run(f"echo 0 >{CRC}")


def without_crc(probe: Probe) -> Probe:
    """Returns the probe with Ferrule's CRC off. It is used if either end asks for it."""

    def run(client: Node, server: Node) -> float:
        for node in client, server:
            turn_crc_off(node.host)
        return probe(client, server)

    return run


def on(kind: str | None, probe: Probe, mtu: int = 1500, cms: str = "rust") -> Round:
    """Returns a round of the probe over veth, between new devices of that kind."""

    def run() -> float:
        if cms != "rust":
            use_cms(cms)
        return probe(*veth_pair(kind, kind, mtu))

    return run


def between_guests(kind: str | None, probe: Probe) -> Round:
    return lambda: probe(*guest_pair(kind, kind))


def against_siw(probe: Probe, mtu: int = 1500) -> dict[str, Round]:
    return {"ferrule": on("ferrule", probe, mtu), "siw": on("siw", probe, mtu, "stock")}


def against_c(probe: Probe) -> dict[str, Round]:
    return {"Rust": on("rxe", probe), "C": on("rxe", probe, cms="stock")}


def bandwidths(
    name: str, probe: Probe, tcp: Probe, no_crc_target: float, mtu: int = 1500
) -> Iterator[Measure]:
    """Ferrule has its CRC on by default, and siw has its off. Emulation makes the CRC slow."""
    series = against_siw(probe, mtu)
    yield Measure(name, "MiB/s", {**series, "TCP": on(None, tcp, mtu)}, 1, mtu)
    series["ferrule"] = on("ferrule", without_crc(probe), mtu)
    yield Measure(f"{name}, no CRC", "MiB/s", series, no_crc_target, mtu)


def data_path() -> Iterator[Measure]:
    tcp = probes.tcp_bandwidth
    for program in "ib_write_bw", "ib_read_bw", "ib_send_bw":
        probe = partial(probes.bandwidth, program=program)
        for mtu, target in (1500, 5), (9000, 1.5):
            yield from bandwidths(f"{program}, MTU {mtu}", probe, tcp, target, mtu)
        siw = between_guests("siw", probe)
        for label, ours, target in ("", probe, 1), (", no CRC", without_crc(probe), 1.5):
            series = {"ferrule": between_guests("ferrule", ours), "siw": siw}
            yield Measure(f"{program}, two guests{label}", "MiB/s", series, target)
    eight = partial(tcp, connections=8)
    yield from bandwidths("ib_write_bw, 8 connections", probes.bandwidth_of_eight, eight, 5)
    for program in "ib_send_lat", "ib_read_lat":
        series = against_siw(partial(probes.latency, program=program))
        yield Measure(f"{program}, 64 B", "us", series, 1.15, lower_is_better=True)
    yield Measure("ib_write_bw, 64 B", "1000/s", against_siw(probes.message_rate), 1)


def nvme_reads_without_crc(kibibytes: int) -> float:
    turn_crc_off(MAIN)
    return probes.nvme_reads("ferrule", kibibytes)


def storage() -> Iterator[Measure]:
    kinds = {"ferrule": "ferrule", "siw": "siw", "TCP": None}
    for size in 4, 128:
        series: dict[str, Round] = {
            name: partial(probes.nvme_reads, kind, size) for name, kind in kinds.items()
        }
        yield Measure(f"NVMe reads, {size} KiB", "MiB/s", series, 1)
        series = {**series, "ferrule": partial(nvme_reads_without_crc, size)}
        yield Measure(f"NVMe reads, {size} KiB, no CRC", "MiB/s", series, 1)


def microseconds_each(count: int) -> Probe:
    return lambda client, server: probes.set_up_time(client, server, count) / count * 1e6


def tcp_beside_idle_connections(client: Node, server: Node) -> float:
    probes.connect(client, server, 1000)
    return probes.tcp_bandwidth(client, server)


def connections() -> Iterator[Measure]:
    for with_qps, label in (True, "with"), (False, "without"):
        series = against_c(partial(probes.cmtime, count=1000, with_qps=with_qps))
        yield Measure(f"cmtime on rxe, {label} QPs", "ms", series, 1, lower_is_better=True)
    # The same packets are lost in each round, and time-outs make up most of it.
    series = against_c(probes.lossy_connect)
    yield Measure("connect at 1% loss", "ms", series, 1 / 30, lower_is_better=True, is_timed=False)
    series = against_siw(lambda client, server: 1000 / probes.set_up_time(client, server, 1000))
    yield Measure("iWARP set-up", "connections/s", series, 1)
    memory = partial(memory_per_connection, count=1000)
    for kind, peers in ("ferrule", against_siw(memory)), ("rxe", against_c(memory)):
        yield Measure(
            f"memory per connection, {kind}",
            "KiB",
            peers,
            1.1,
            lower_is_better=True,
            is_timed=False,
        )
        series = {str(count): on(kind, microseconds_each(count)) for count in (10000, 1000)}
        yield Measure(f"scaling, {kind}", "us/connection", series, 1.25, lower_is_better=True)
    series = {
        "adapter": on("ferrule", tcp_beside_idle_connections),
        "bare": on(None, probes.tcp_bandwidth),
    }
    yield Measure("host iperf3 beside 1,000 connections", "MiB/s", series, 0.95)


def take(measure: Measure, rounds: int) -> report.Result:
    series: dict[str, list[float]] = {name: [] for name in measure.series}
    for _ in range(rounds if measure.is_timed else 1):
        for name, run in measure.series.items():
            with scope():
                series[name].append(run())
    conditions = f"MTU {measure.mtu}, {os.environ['FERRULE_ACCELERATOR']}"
    return report.Result(
        measure.name, measure.unit, conditions, series, measure.lower_is_better, measure.target
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("words", nargs="*", help="take only measures whose names contain one")
    arguments = parser.parse_args()

    results = []
    for measure in [*data_path(), *storage(), *connections()]:
        if any(word in measure.name for word in arguments.words or [""]):
            results.append(take(measure, arguments.rounds))
            print(report.table(results[-1]), flush=True)
            Path("results.json").write_text(report.as_json(results))
            Path("results.svg").write_text(report.chart(results))


if __name__ == "__main__":
    main()
