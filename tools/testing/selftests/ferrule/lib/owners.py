# SPDX-License-Identifier: GPL-2.0
"""RoCE connections without QPs, whose events a test reads."""

import ctypes
import struct

from . import ucma
from .rdma import free_port
from .ucma import Event

PATH_MOVED = 1
# No QP has a number this high, so the kernel cannot retarget it, as on most hardware.
qp_numbers = iter(range(0xF00000, 0xFFFFFF))


def ask_for_path_events(cm_id, value=b"\1\0\0\0"):
    set_option, level_id, path_events = 14, 0, 4
    option = ctypes.create_string_buffer(value, len(value))
    request = (ctypes.addressof(option), cm_id.handle, level_id, path_events, len(value))
    cm_id.channel.call(set_option, struct.pack("=QIIII", *request))
    return cm_id


def resolved(client, server, port, events=False):
    caller = ucma.Channel(client.host).id()
    if events:
        ask_for_path_events(caller)
    return caller.resolve_address(ucma.ip_address(server.ip4, port)).resolve_route()


def listening(server):
    port = free_port()
    return ucma.Channel(server.host).id().listen(ucma.ip_address(server.ip4, port)), port


def connect(client, server, events=False):
    """Returns the two ids of a connection that has no QPs."""
    listener, port = listening(server)
    caller = resolved(client, server, port, events).connect(next(qp_numbers))
    callee = listener.next_request()
    callee.accept(next(qp_numbers))
    caller.expect(Event.CONNECT_RESPONSE)
    caller.establish()
    callee.expect(Event.ESTABLISHED)
    return caller, callee
