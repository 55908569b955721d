#!/usr/bin/env python3
# SPDX-License-Identifier: GPL-2.0
"""Runs the KUnit suites of the abstractions."""

import re

from lib.host import MAIN
from lib.kernel import DEBUGFS
from lib.ktap import case, main, note

MODULES = ["rdma_support", "iw_cm", "iw_ferrule"]


@case(each=MODULES, debug=True)
def suites_pass(module):
    MAIN.run(f"modprobe {module}")
    suites = sorted(DEBUGFS.glob(f"kunit/{module}_*"))
    assert suites, f"{module} has no KUnit suite"
    for suite in suites:
        (suite / "run").write_text("1")
        results = (suite / "results").read_text()
        passed = re.findall(r"^ +ok \d+ \w+$", results, re.MULTILINE)
        assert passed and "not ok" not in results and "SKIP" not in results, results
        note(f"{suite.name}: {len(passed)} tests")


main()
