# SPDX-License-Identifier: GPL-2.0
"""A kernel consumer of ib_cm or iw_cm, through modules/cm_shell."""

import errno
import itertools
import os
import threading
import time
from types import SimpleNamespace

from .host import MAIN
from .kernel import DEBUGFS, is_loaded, unload
from .ktap import SLOWDOWN, defer, equal, shared, wait_until
from .rdma import free_port

EVENTS = ("request", "established", "rejected", "failed", "closed")
# enum iw_cm_event_type
REQUEST, REPLY, ESTABLISHED, DISCONNECT, CLOSE = range(1, 6)


@shared
def _unload_at_the_end():
    defer(unload, "cm_shell")


def iw_cm_counters():
    rows = [line.split() for line in (DEBUGFS / "iw_cm/counters").read_text().splitlines()]
    return {name: int(count) for name, count in rows}


def iw_cm_ids():
    """Returns how many ids iw_cm has in memory."""
    counters = iw_cm_counters()
    return counters["ids_created"] - counters["ids_freed"]


class Shell:
    """A session on the device that has the address, or on a mock iWARP device.

    Ids are numbers. When the scope ends they are destroyed, and the test fails
    if a handler has noticed a broken promise or iw_cm has kept an id.
    """

    _open = []

    def __init__(self, address, mock=""):
        _unload_at_the_end()
        if not is_loaded("cm_shell"):
            MAIN.run("modprobe cm_shell")
        self.address = address
        self._numbers = itertools.count(1)
        self._partial = b""
        self._lines = {}
        self._requests = []
        if not Shell._open:
            ids = iw_cm_ids()
            defer(wait_until, lambda: iw_cm_ids() <= ids, "iw_cm to free its ids")
        Shell._open.append(self)
        defer(Shell._open.remove, self)
        self._file = os.open(DEBUGFS / "cm_shell", os.O_RDWR)
        defer(os.close, self._file)
        defer(self.read)
        self.run(f"attach {address} {mock}")

    def run(self, *commands):
        """Runs commands back to back. Raises OSError for the first that fails."""
        os.write(self._file, "\n".join(commands).encode())

    def error(self, *commands):
        """Runs commands, and returns the name of the error, or None."""
        try:
            self.run(*commands)
        except OSError as error:
            return errno.errorcode[error.errno]
        return None

    def start(self, command):
        """Runs a command in a thread, and returns that."""
        thread = threading.Thread(target=self.run, args=(command,), daemon=True)
        thread.start()
        return thread

    def read(self):
        """Takes in the log. If that is empty, waits a moment for more."""
        *lines, self._partial = (self._partial + os.read(self._file, 1 << 20)).split(b"\n")
        for text in map(bytes.decode, lines):
            number, what, *pairs = text.split()
            assert what != "violation", text
            fields = dict(pair.split("=", 1) for pair in pairs)
            line = SimpleNamespace(id=int(number), what=what, **fields)
            self._lines.setdefault(line.id, []).append(line)
            if what == "request":
                self._requests.append(line)

    def _await(self, condition, what):
        deadline = time.monotonic() + 30 * SLOWDOWN
        while not (result := condition()):
            assert time.monotonic() < deadline, f"timed out waiting for {what()}"
            self.read()
        return result

    def history(self, number):
        """Returns the names of an id's log lines, as far as they have been read."""
        return [line.what for line in self._lines.get(number, [])]

    def events(self, number):
        """Returns the events that an id's handler has seen, as far as they have been read."""
        return [what for what in self.history(number) if what in EVENTS]

    def wait(self, number, *names, count=1):
        """Returns the id's count-th log line with one of the names."""

        def found():
            lines = [line for line in self._lines.get(number, []) if line.what in names]
            return lines[count - 1 :]

        return self._await(found, lambda: f"{names} on {number}: {self.history(number)}")[0]

    def request(self):
        """Returns the next request. Its `id` is the new id."""
        return self._await(lambda: self._requests, lambda: "a request").pop(0)

    def no_more_requests(self):
        self.read()
        equal(self._requests, [], "further requests")

    def number(self):
        return next(self._numbers)

    def create(self, **actions):
        """Makes an id. For example, closed="block fail" says what its handler does then.

        The ids of a listener's requests take over its actions.
        """
        number = self.number()
        rules = [f"on {number} {on} {do}" for on, all in actions.items() for do in all.split()]
        self.run(f"create {number}", *rules)
        return number

    def listen(self, backlog=0, **actions):
        """Returns a listener and its port."""
        number, port = self.create(**actions), free_port()
        self.run(f"listen {number} {port} {backlog}")
        return number, port

    def connect(self, port, data="", source_port=0, **actions):
        number = self.create(**actions)
        self.run(f"connect {number} {port} {source_port} {data}")
        return number

    def establish(self, port, **actions):
        """Connects and accepts. Returns the client's id and the server's."""
        client = self.connect(port, **actions)
        server = self.request().id
        self.run(f"accept {server}")
        self.wait(client, "established")
        self.wait(server, "established")
        return client, server

    def upcall(self, number, event, status=0, data="", ports=(1, 2), host=None):
        """Returns the command that makes the mock provider raise an event."""
        local, remote = ports
        host = host or self.address
        return f"mock_raise {number} {event} {status} {host} {local} {remote} {data}"
