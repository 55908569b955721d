# SPDX-License-Identifier: GPL-2.0
"""rdma_cm through its character device.

This needs no verbs provider and no QP, so it works on the mock port too, and a
test can hold an id in any state for as long as it likes.
"""

import collections
import contextlib
import ctypes
import enum
import os
import select
import socket
import struct
import time
import types

from .host import MAIN
from .ktap import SLOWDOWN, defer

DEVICE = "/dev/infiniband/rdma_cm"
AF_IB = 27
RESOLVE_MS = 20000

PS_TCP, PS_UDP, PS_IB = 0x106, 0x111, 0x13F
QP_RC, QP_UC, QP_UD, QP_XRC_INI, QP_XRC_TGT = 2, 3, 4, 9, 10
INIT, RTR, RTS = 1, 2, 3
COMM_EST, PATH_MIG = 4, 6

Event = enum.IntEnum(
    "Event",
    "ADDR_RESOLVED ADDR_ERROR ROUTE_RESOLVED ROUTE_ERROR CONNECT_REQUEST CONNECT_RESPONSE "
    "CONNECT_ERROR UNREACHABLE REJECTED ESTABLISHED DISCONNECTED DEVICE_REMOVAL MULTICAST_JOIN "
    "MULTICAST_ERROR ADDR_CHANGE TIMEWAIT_EXIT",
    start=0,
)
Mask = enum.IntFlag(
    "Mask",
    "STATE CUR_STATE SQD_NOTIFY ACCESS_FLAGS PKEY_INDEX PORT QKEY AV PATH_MTU TIMEOUT RETRY_CNT "
    "RNR_RETRY RQ_PSN MAX_RD_ATOMIC ALT_PATH MIN_RNR_TIMER SQ_PSN MAX_DEST_RD_ATOMIC "
    "PATH_MIG_STATE CAP DEST_QPN",
)
_Command = enum.IntEnum(
    "_Command",
    "CREATE_ID DESTROY_ID BIND_IP RESOLVE_IP RESOLVE_ROUTE QUERY_ROUTE CONNECT LISTEN ACCEPT "
    "REJECT DISCONNECT INIT_QP_ATTR GET_EVENT GET_OPTION SET_OPTION NOTIFY JOIN_IP_MCAST "
    "LEAVE_MCAST MIGRATE_ID QUERY BIND RESOLVE_ADDR",
    start=0,
)


class _Record:
    """A C struct, from "name:format" words."""

    def __init__(self, layout):
        fields = [field.split(":") for field in layout.split()]
        self.names = [name for name, _ in fields if name]
        self.struct = struct.Struct("=" + "".join(code for _, code in fields))

    def unpack(self, data):
        return types.SimpleNamespace(**dict(zip(self.names, self.struct.unpack_from(data))))


_AH = _Record(
    "dgid:16s flow_label:I sgid_index:B hop_limit:B traffic_class:B :x dlid:H sl:B path_bits:B "
    "rate:B is_global:B port:B :x"
)
_QP_ATTR = _Record(
    "mask:I :8x path_mtu:I path_mig_state:I qkey:I rq_psn:I sq_psn:I dest_qpn:I access:I ah:32s "
    "alt_ah:32s :20x pkey_index:H alt_pkey_index:H :2x max_rd_atomic:B max_dest_rd_atomic:B "
    "min_rnr_timer:B port:B timeout:B retry_count:B rnr_retry:B alt_port:B alt_timeout:B :5x"
)
_CONN = _Record(
    "qpn:I qkey:I private:256s length:B srq:B responder_resources:B initiator_depth:B "
    "flow_control:B retry_count:B rnr_retry_count:B valid:B"
)
_UD = _Record("qpn:I qkey:I ah:32s private:256s length:B :7x")
_EVENT = _Record(":8x id:I kind:I status:i param:304s :12x")


def service_id(port, port_space=PS_TCP):
    return port_space << 16 | port


def ip_address(host, port=0, scope=0):
    if ":" in host:
        packed = socket.inet_pton(socket.AF_INET6, host)
        return struct.pack("=H2sI16sI", socket.AF_INET6, port.to_bytes(2), 0, packed, scope)
    return struct.pack("=H2s4s8x", socket.AF_INET, port.to_bytes(2), socket.inet_aton(host))


def ib_address(gid, service=0, pkey=0xFFFF):
    mask = (1 << 64) - 1 if service else 0
    return struct.pack("=H", AF_IB) + struct.pack(">HI16sQQQ", pkey, 0, gid, service, mask, 0)


def _parse_address(raw):
    (family,) = struct.unpack_from("=H", raw)
    if family == AF_IB:
        return raw[8:24], int.from_bytes(raw[24:32])
    packed = raw[4:8] if family == socket.AF_INET else raw[8:24]
    return socket.inet_ntop(family, packed), int.from_bytes(raw[2:4])


def _conn_param(qpn, private, qkey=0, responder_resources=2, initiator_depth=1):
    limits = (responder_resources, initiator_depth, 1, 6, 5)
    return _CONN.struct.pack(qpn, qkey, private, len(private), 0, *limits, 1)


class Channel:
    """An event channel. Its ids are destroyed when it is closed or the scope ends."""

    def __init__(self, host=MAIN):
        if not os.path.exists(DEVICE):
            MAIN.run("modprobe rdma_ucm")
        self.host = host
        self.fd = os.open(DEVICE, os.O_RDWR | os.O_NONBLOCK)
        defer(self.close)
        self.queues = collections.defaultdict(collections.deque)
        self.uids = 0

    def close(self):
        if self.fd >= 0:
            os.close(self.fd)
            self.fd = -1

    def call(self, command, request, reply_size=0):
        """@request is bytes, or a function of the reply buffer's address."""
        reply = ctypes.create_string_buffer(reply_size)
        if reply_size:
            request = request(ctypes.addressof(reply))
        os.write(self.fd, struct.pack("=IHH", command, len(request), reply_size) + request)
        return reply.raw

    def id(self, port_space=PS_TCP, qp_type=0):
        """A new id, in the network namespace of the channel's host."""
        self.uids += 1
        with contextlib.nullcontext() if self.host is MAIN else self.host.entered():
            reply = self.call(
                _Command.CREATE_ID,
                lambda to: struct.pack("=QQHB5x", self.uids, to, port_space, qp_type),
                4,
            )
        return Id(self, *struct.unpack("=I", reply), self.uids, port_space == PS_UDP)

    def collect(self, timeout=0):
        """Moves events to their ids' queues, waiting @timeout for the first."""
        select.select([self.fd], [], [], timeout)
        while True:
            try:
                raw = self.call(_Command.GET_EVENT, struct.Struct("=Q").pack, _EVENT.struct.size)
            except BlockingIOError:
                return
            self.queues[struct.unpack_from("=Q", raw)[0]].append(_EVENT.unpack(raw))


class Id:
    def __init__(self, channel, handle, uid, datagram):
        self.channel, self.handle, self.uid, self.datagram = channel, handle, uid, datagram
        self.request = None

    def _ask(self, command, argument, reply_size):
        return self.channel.call(
            command, lambda to: struct.pack("=QII", to, self.handle, argument), reply_size
        )

    def _tell(self, command, layout="", *values):
        self.channel.call(command, struct.pack("=I" + layout, self.handle, *values))

    def pending(self):
        """The kinds of the events that have come and were not yet expected."""
        self.channel.collect()
        return [Event(event.kind) for event in self.channel.queues[self.uid]]

    def expect(self, kind, timeout=40):
        """Returns the id's next event, which must be of @kind."""
        queue, deadline = self.channel.queues[self.uid], time.monotonic() + timeout * SLOWDOWN
        while not queue:
            left = deadline - time.monotonic()
            assert left > 0, f"no {kind.name} event"
            self.channel.collect(left)
        event = queue.popleft()
        got = Event(event.kind)
        assert got == kind, f"{got.name} (status {event.status}) in place of {kind.name}"
        param = (_UD if self.datagram else _CONN).unpack(event.param)
        param.private = param.private[: param.length]
        param.status, param.id = event.status, event.id
        if self.datagram:
            param.ah = _AH.unpack(param.ah)
        return param

    def listen(self, address, backlog=1024):
        self._tell(_Command.BIND, "H2x128s", len(address), address)
        self._tell(_Command.LISTEN, "I", backlog)
        return self

    def next_request(self):
        """The id of the next connection request, with the event as .request."""
        event = self.expect(Event.CONNECT_REQUEST)
        self.channel.uids += 1
        child = Id(self.channel, event.id, self.channel.uids, self.datagram)
        child.request = event
        return child

    def resolve_address(self, destination, source=b""):
        arguments = (RESOLVE_MS, len(source), len(destination), source, destination)
        self._tell(_Command.RESOLVE_ADDR, "IHH4x128s128s", *arguments)
        self.expect(Event.ADDR_RESOLVED)
        return self

    def resolve_route(self):
        self._tell(_Command.RESOLVE_ROUTE, "I", RESOLVE_MS)
        self.expect(Event.ROUTE_RESOLVED)
        return self

    def set_path(self, record):
        """Sets the route by hand, from an SA path record."""
        primary_both_ways = 0x2B
        value = ctypes.create_string_buffer(struct.pack("=I4x64s", primary_both_ways, record), 72)
        request = struct.pack("=QIIII", ctypes.addressof(value), self.handle, 1, 1, len(value))
        self.channel.call(_Command.SET_OPTION, request)
        self.expect(Event.ROUTE_RESOLVED)
        return self

    def connect(self, qpn=0, private=b"", **limits):
        request = _conn_param(qpn, private, **limits) + struct.pack("=I4x", self.handle)
        self.channel.call(_Command.CONNECT, request)
        return self

    def _accept(self, param):
        request = struct.pack("=Q272sI4x", self.uid, param, self.handle)
        self.channel.call(_Command.ACCEPT, request)

    def accept(self, qpn, private=b"", **limits):
        self._accept(_conn_param(qpn, private, **limits))

    def establish(self):
        """Answers CONNECT_RESPONSE with an RTU."""
        self._accept(b"")

    def reject(self, private=b""):
        self._tell(_Command.REJECT, "B3x256s", len(private), private)

    def disconnect(self):
        self._tell(_Command.DISCONNECT)

    def notify(self, event):
        self._tell(_Command.NOTIFY, "I", event)

    def destroy(self):
        self._ask(_Command.DESTROY_ID, 0, 4)

    def _addresses(self):
        reply = self._ask(_Command.QUERY, 0, 280)
        return _parse_address(reply[16:144]), _parse_address(reply[144:272])

    @property
    def local(self):
        """(address, port), or (GID, service id) for AF_IB."""
        return self._addresses()[0]

    @property
    def peer(self):
        return self._addresses()[1]

    def qp_attr(self, state):
        attr = _QP_ATTR.unpack(self._ask(_Command.INIT_QP_ATTR, state, _QP_ATTR.struct.size))
        attr.mask = Mask(attr.mask)
        attr.ah, attr.alt_ah = _AH.unpack(attr.ah), _AH.unpack(attr.alt_ah)
        return attr
