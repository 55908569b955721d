#!/usr/bin/env python3
# SPDX-License-Identifier: GPL-2.0
"""The distribution's programs, and NVMe-oF, on rxe."""

from functools import partial

from lib import programs, storage
from lib.kernel import set_value
from lib.ktap import case, equal, main, shared
from lib.rdma import veth_pair

QUICK = [programs.rping_ipv4, programs.rping_own_qp, programs.udaddy, programs.cmtime]
OTHERS = [program for program in programs.CONNECTED if program not in QUICK]

link = shared(partial(veth_pair, "rxe", "rxe"))


def atomic_bw(client, server):
    programs.perftest(client, server, "ib_atomic_bw", 8)


@case(each=QUICK)
@case(long=True, each=[*OTHERS, programs.qperf, atomic_bw])
def across_a_link(program):
    program(*link())


@case(long=True, each=[programs.rping_ipv4, programs.ucmatose, programs.rcopy])
def on_one_host(program):
    node, _ = link()
    program(node, node)


@case(long=True)
def a_server_that_closes_before_its_ack():
    """The server preempts rxe's worker at each completion, so its QP is in error by the ACK."""
    client, server = link()
    set_value("/sys/devices/virtual/workqueue/cpumask", 1)
    programs.rcopy(client, server, "taskset 1 chrt --fifo 1")


@case(long=True, timeout=600)
def nvme():
    storage.nvme(*storage.main_pair("rxe", "rxe"))


@case(long=True, timeout=900)
def pyverbs_test_rdmacm():
    passed = programs.pyverbs(link()[1], "test_rdmacm")
    equal(len(passed), 10, f"passes ({sorted(passed)})")


main()
