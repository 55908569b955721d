# SPDX-License-Identifier: GPL-2.0
"""Runs in the second guest, and runs the first guest's commands.

Each connection brings one command, ended by a zero byte, and gets its output,
STATUS_MARK and its status. Closing the connection kills the command.
"""

import os
import select
import signal
import socketserver
import subprocess

# On eth1, which joins the two guests and nothing else.
ADDRESS = ("192.0.2.2", 700)
STATUS_MARK = b"\0status "


class Command(socketserver.BaseRequestHandler):
    def handle(self):
        command = b""
        while not command.endswith(b"\0"):
            data = self.request.recv(1 << 16)
            if not data:
                return
            command += data
        child = subprocess.Popen(
            ["bash", "-c", command[:-1]],
            stdin=subprocess.PIPE,
            stdout=self.request,
            stderr=subprocess.STDOUT,
            start_new_session=True,
        )
        with open(os.pidfd_open(child.pid), "rb", buffering=0) as ended:
            if ended not in select.select([ended, self.request], [], [])[0]:
                os.killpg(child.pid, signal.SIGKILL)
        self.request.sendall(STATUS_MARK + b"%d\n" % child.wait())


if __name__ == "__main__":
    socketserver.ThreadingTCPServer(ADDRESS, Command).serve_forever()
