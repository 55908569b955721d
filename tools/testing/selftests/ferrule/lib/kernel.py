# SPDX-License-Identifier: GPL-2.0
"""This guest's kernel: modules, settings, log and tracing."""

import contextlib
import os
import time
from pathlib import Path

from .host import MAIN
from .ktap import defer, wait_until

DEBUGFS = Path("/sys/kernel/debug")


def set_value(path, value):
    """Writes a sysctl, sysfs or debugfs file, and restores it when the scope ends."""
    path = Path(path)
    defer(path.write_text, path.read_text())
    path.write_text(str(value))


def _modules():
    """Maps each loaded module to those that use it."""
    rows = [line.split() for line in Path("/proc/modules").read_text().splitlines()]
    return {row[0]: [user for user in row[3].split(",") if user not in ("", "-")] for row in rows}


def is_loaded(module):
    return module in _modules()


def is_ours(module):
    """Whether the loaded module of that name is from updates/, not the kernel's own."""
    return "O" in Path("/sys/module", module, "taint").read_text()


def unload(*modules):
    """Removes the modules that are loaded, after those that use them."""
    for module in modules:
        if is_loaded(module):
            unload(*_modules()[module])
            references = Path("/sys/module", module, "refcnt")
            wait_until(lambda: references.read_text() == "0\n", f"{module} to be unused")
            MAIN.run(f"rmmod {module}")


def use_cms(which):
    """Swaps in the "rust" or "stock" CMs until the scope ends. Add devices afterwards."""

    def switch(which):
        unload("ib_cm", "iw_cm")
        link = Path("/lib/modules")
        link.unlink()
        link.symlink_to(Path(os.environ["FERRULE_MODULE_TREES"], which, "lib/modules"))
        MAIN.run("modprobe rdma_ucm")

    defer(switch, Path("/lib/modules").readlink().parts[-3])
    switch(which)


def use_unpatched_siw():
    """Swaps in siw as Linux ships it until the scope ends. Add devices afterwards."""
    # Loading the patched one brings in the modules that both need.
    MAIN.run("modprobe siw")
    unload("siw")
    MAIN.run(f"insmod {os.environ['FERRULE_MODULE_TREES']}/unpatched/siw.ko")
    defer(unload, "siw")
    assert is_ours("siw"), "the kernel's own siw is loaded"


class KernelLog:
    """What the kernel logs from now on."""

    def __init__(self):
        self._log = os.open("/dev/kmsg", os.O_RDONLY | os.O_NONBLOCK)
        defer(os.close, self._log)
        os.lseek(self._log, 0, os.SEEK_END)
        self._text = ""

    @property
    def text(self):
        with contextlib.suppress(BlockingIOError):
            while True:
                self._text += os.read(self._log, 8192).decode(errors="replace").partition(";")[2]
        return self._text


class Trace:
    """Records tracepoints, named "system" or "system/event", until the scope ends."""

    def __init__(self, *events, with_times=False):
        self._instance = Path("/sys/kernel/tracing/instances", f"{os.getpid()}-{id(self)}")
        self._instance.mkdir()
        defer(self._instance.rmdir)
        (self._instance / "options/context-info").write_text(str(int(with_times)))
        for event in events:
            (self._instance / "events" / event / "enable").write_text("1")

    def lines(self):
        """Returns "event: text" for each event so far."""
        lines = (self._instance / "trace").read_text().splitlines()
        return [line for line in lines if not line.startswith("#")]


def workers(name="kworker/"):
    """Returns the /proc folders of the workers whose names start so."""
    found = []
    for process in Path("/proc").glob("[0-9]*"):
        with contextlib.suppress(OSError):
            if (process / "comm").read_text().startswith(name):
                found.append(process)
    return found


def meminfo(field):
    """Returns a field of /proc/meminfo, in KiB."""
    rows = [line.split() for line in Path("/proc/meminfo").read_text().splitlines()]
    return next(int(row[1]) for row in rows if row[0] == f"{field}:")


def objects_in(cache):
    """Returns how many objects of a slab cache are in use."""
    folder = Path("/sys/kernel/slab", cache)
    # Free objects that a CPU holds would count as in use.
    (folder / "shrink").write_text("1")
    return int((folder / "objects").read_text().split()[0])


def time_wait_sockets():
    """Counts the IPv4 sockets in TIME-WAIT of all namespaces. No process can enter an engine's."""
    return objects_in("tw_sock_TCP")


def free_memory():
    """Returns the KiB of free pages, with those on the CPUs' lists, which MemFree leaves out."""
    rows = [line.split() for line in Path("/proc/zoneinfo").read_text().splitlines()]
    listed = sum(int(row[1]) for row in rows if row[:1] == ["count:"])
    return meminfo("MemFree") + listed * os.sysconf("SC_PAGE_SIZE") // 1024


def kernel_memory():
    """Returns the KiB that are neither free nor a process's or a file's, once that has settled."""
    readings = []

    def settled():
        time.sleep(0.5)
        Path("/proc/sys/vm/drop_caches").write_text("2")
        for cache in Path("/sys/kernel/slab").glob("*/shrink"):
            cache.write_text("1")
        Path("/proc/sys/vm/stat_refresh").write_text("1")
        pageable = sum(map(meminfo, ("Active", "Inactive", "Unevictable")))
        readings.append(meminfo("MemTotal") - free_memory() - pageable)
        return len(readings) > 1 and abs(readings[-1] - readings[-2]) < 100

    wait_until(settled, "memory use to settle", 120)
    return readings[-1]
