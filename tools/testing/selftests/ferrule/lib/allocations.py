# SPDX-License-Identifier: GPL-2.0
"""Makes the debug kernel's allocations fail."""

import contextlib
import types
from pathlib import Path

from .kernel import DEBUGFS, set_value
from .ktap import defer, equal, note, scope

FAILSLAB = DEBUGFS / "failslab"
THIS_THREAD = ("/proc/thread-self",)
WORKER_ENDED = FileNotFoundError, ProcessLookupError
# The kernel's filter looks no further up the stack.
MAX_FRAMES = 32


@contextlib.contextmanager
def failing_allocation(nth, tasks=THIS_THREAD):
    """Fails each task's nth allocation. Afterwards `reached` says whether any got that far."""
    result = types.SimpleNamespace(reached=False)
    for name in "verbose", "ignore-gfp-wait":
        set_value(FAILSLAB / name, 0)
    with contextlib.ExitStack() as stack:
        files = []
        for task in tasks:
            with contextlib.suppress(*WORKER_ENDED):
                file = stack.enter_context(open(f"{task}/fail-nth", "r+b", 0))
                file.write(b"%d" % nth)
                files.append(file)
        assert files, "no task can be made to fail"
        try:
            yield result
        finally:
            for file in files:
                with contextlib.suppress(*WORKER_ENDED):
                    result.reached |= not int(file.read(20))
                    file.write(b"0")


def each_allocation_fails(attempt, tasks=lambda: THIS_THREAD, most=100):
    """Calls attempt(failing) until no allocation has failed inside its `with failing():`.

    The first fails in the first call, the second in the second, and so on. Returns what
    those calls returned: an error, or None as the last call must.
    """
    errors, failures = [], []

    @contextlib.contextmanager
    def failing():
        with failing_allocation(len(errors) + 1, tasks()) as failure:
            failures.append(failure)
            yield

    while len(errors) < most:
        with scope():
            error = attempt(failing)
        if not failures.pop().reached:
            equal(error, None, "the error without a failed allocation")
            return errors
        errors.append(error)
        if len(errors) % 100 == 0:
            note(f"{len(errors)} allocations so far")
    raise AssertionError(f"{most} allocations or more")


def _filter_stacks(rule, module):
    rows = (line.split() for line in Path("/proc/kallsyms").read_text().splitlines())
    code = [int(row[0], 16) for row in rows if row[1] in "tT" and row[3:] == [f"[{module}]"]]
    # No other module shares the last function's page.
    set_value(FAILSLAB / f"{rule}-end", hex(max(code) | 0xFFF))
    set_value(FAILSLAB / f"{rule}-start", hex(min(code)))
    set_value(FAILSLAB / "stacktrace-depth", MAX_FRAMES)


def spare(module):
    """Until the scope ends, no allocation fails that is made on the module's behalf."""
    _filter_stacks("reject", module)


def spare_all_but(module):
    _filter_stacks("require", module)


def _mark_workers(fail):
    """kthreadd comes first, as new workers inherit its mark."""
    for process in sorted(Path("/proc").glob("[0-9]*"), key=lambda process: int(process.name)):
        with contextlib.suppress(OSError):
            name = (process / "comm").read_text()
            if not fail or name.startswith(("kthreadd", "kworker/u", "kworker/R-rdma_path")):
                (process / "make-it-fail").write_text(str(fail))


def starve_workers():
    """Fails the atomic allocations of unbound queues' workers until the scope ends."""
    settings = {"verbose": 0, "task-filter": 1, "times": -1}
    for name, value in settings.items():
        set_value(FAILSLAB / name, value)
    defer(_mark_workers, 0)
    _mark_workers(1)
    set_value(FAILSLAB / "probability", 100)
