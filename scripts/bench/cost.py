#!/usr/bin/env python3
# SPDX-License-Identifier: GPL-2.0
"""Counts the instructions for each operation, or profiles rows. Runs in a counting guest."""

import argparse
import re

from lib import cost
from lib.host import MAIN
from lib.kernel import use_cms
from lib.ktap import scope

# A prime number of instructions between samples, so that they fall on no loop's beat.
RECORD = "perf record -q -a -B -N -e cpu-clock -c 50021 -o /tmp/perf.data"
REPORT = "perf report -i /tmp/perf.data -q --stdio -g none 2>/dev/null"


def print_table(rows: list[cost.Row]) -> None:
    counts = cost.count_rows(rows)
    print("Thousands of instructions for one operation, both ends together")
    print(f"{'':42}{'no firewall':^23}{'stateful firewall':^23}")
    print(f"{'':23}{'peer':11}{'target':8}" + f"{'ours':>7}{'peer':>7}{'ratio':>7}  " * 2)
    for row in rows:
        line = f"{row.name:23}{row.peer.name:11}{row.target:<8g}"
        for firewall in False, True:
            ours, peer = counts[row, firewall]
            mark = "!" if ours / peer > row.target else ""
            line += f"{ours / 1000:7.1f}{peer / 1000:7.1f}{ours / peer:7.2f}{mark:2}"
        print(line.rstrip())
    print('A "!" marks a missed target.')


def print_profile(row: cost.Row, options: argparse.Namespace) -> None:
    setup, operation, size = row.runs()[options.peer]
    with scope():
        if setup.cms == "stock":
            use_cms("stock")
        nodes = cost.prepare(setup, options.firewall)
        total = cost.count(nodes, operation, size)
        cost.count(nodes, operation, size, RECORD + " -g" * options.callees, times=10)
        print(f"{row.name}, {setup.name}: {total} instructions")
        for keys, limit in ("dso", 8), ("dso,symbol", options.lines):
            report = MAIN.run(
                f"{REPORT} --sort {keys} | grep % | head -n {limit} | c++filt -i", 600
            )
            for share, where in re.findall(
                r"^ *([\d.]+)% +(?:[\d.]+% +)?(.*?)[ -]*$", report, re.M
            ):
                print(f"{float(share) * total / 100:9.0f}  {' '.join(where.split())}")
            print()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("words", nargs="*", help="take only rows whose names contain one")
    parser.add_argument("--profile", action="store_true", help="list instructions by function")
    parser.add_argument("--callees", action="store_true", help="add what each function calls")
    parser.add_argument("--peer", action="store_true", help="profile the peer")
    parser.add_argument("--firewall", action="store_true", help="profile under the firewall")
    parser.add_argument("--lines", type=int, default=40, help="how many functions to list")
    options = parser.parse_args()
    if not cost.COUNTING:
        parser.error("this guest does not count instructions: use `make cost`")
    rows = [row for row in cost.ROWS if any(word in row.name for word in options.words or [""])]
    if not rows:
        parser.error("the rows are: " + "; ".join(row.name for row in cost.ROWS))

    with scope():
        for row in rows if options.profile else []:
            print_profile(row, options)
        if not options.profile:
            print_table(rows)


if __name__ == "__main__":
    main()
