# SPDX-License-Identifier: GPL-2.0
"""Fixtures of the adapter's tests: its tables, and packets made by hand."""

import contextlib
import errno
import ipaddress
import itertools
import socket
import struct

from .iwarp_peer import TIMEOUT
from .kernel import DEBUGFS
from .ktap import defer, equal

FIN, SYN, RST, ACK = 0x01, 0x02, 0x04, 0x10
ETH_P_ALL = 3
ETHERTYPES = {4: 0x0800, 6: 0x86DD}
_tables = itertools.count()
_source_ports = itertools.count(1024)


def table(node, name):
    """Returns a debugfs table as a dict for each row. The last column takes what is left."""
    head, *rows = (DEBUGFS / "ferrule" / node.device / name).read_text().splitlines()
    columns = head.split()
    return [dict(zip(columns, row.split(None, len(columns) - 1), strict=True)) for row in rows]


def add_rules(host, *chains, family="inet"):
    """Adds an nftables table until the scope ends, and returns its name.

    A chain is its type, hook and priority, then its rules.
    """
    name = f"test{next(_tables)}"
    body = [f"chain c{number} {{ type {chain}; }}" for number, chain in enumerate(chains)]
    host.tool("nft -f /dev/stdin", [f"table {family} {name} {{", *body, "}"])
    defer(host.tool, f"nft destroy table {family} {name}")
    return name


def host_segments(node):
    """Returns how many segments the host's own TCP has received and sent."""
    with node.host.entered(), open("/proc/thread-self/net/snmp") as snmp:
        tcp = dict(zip(*(line.split() for line in snmp if line.startswith("Tcp:")), strict=True))
    return int(tcp["InSegs"]), int(tcp["OutSegs"])


@contextlib.contextmanager
def unseen_by_host(*nodes):
    before = [host_segments(node) for node in nodes]
    yield
    equal([host_segments(node) for node in nodes], before, "segments of the hosts' TCP")


@contextlib.contextmanager
def refused(number=errno.EADDRINUSE):
    try:
        yield
    except OSError as error:
        equal(errno.errorcode[error.errno], errno.errorcode[number], "error")
    else:
        raise AssertionError(f"no {errno.errorcode[number]}")


def sniffer(host, netdev, ethertype=ETH_P_ALL):
    """Returns a packet socket that sees a device's packets from their IP header on."""
    made = host_socket(host, socket.AF_PACKET, socket.SOCK_DGRAM, 0)
    made.bind((netdev, ethertype))
    return made


def sniffed(made):
    """Yields the packets that a sniffer has, each with whether it was outgoing."""
    made.setblocking(False)
    with contextlib.suppress(BlockingIOError):
        while True:
            packet, (_, ethertype, kind, *_) = made.recvfrom(1 << 16)
            if ethertype in ETHERTYPES.values():
                yield packet, kind == socket.PACKET_OUTGOING


def host_socket(host, *kind):
    with host.entered():
        made = socket.socket(*kind)
    defer(made.close)
    made.settimeout(TIMEOUT)
    return made


def tcp_listener(host, address, port=0, option=None):
    made = host_socket(host, socket.AF_INET6 if ":" in address else socket.AF_INET)
    if option:
        made.setsockopt(socket.SOL_SOCKET, option, 1)
    made.bind((address, port))
    made.listen()
    return made


def tcp_flow(client, listener, address):
    """Connects from a host to a TCP listener, and returns both sockets."""
    near = host_socket(client)
    near.connect((address, listener.getsockname()[1]))
    return near, accept(listener)


def accept(listener):
    made = listener.accept()[0]
    defer(made.close)
    made.settimeout(TIMEOUT)
    return made


def reset(end):
    """Ends a TCP connection, so that no delayed acknowledgement falls into a later case."""
    end.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))
    end.close()


def check_flows(near, far):
    for sender, receiver in (near, far), (far, near):
        sender.sendall(b"plain TCP")
        equal(receiver.recv(100), b"plain TCP", "data")


def checksum(data):
    words = int.from_bytes(data + bytes(len(data) % 2)) % 0xFFFF
    return struct.pack("!H", -words % 0xFFFF)


class Wire:
    """Sends packets from one node's device to another's, and reads the answers."""

    def __init__(self, sender, receiver, family=4):
        self.family = family
        self.source, self.target = (
            ipaddress.ip_address(node.address(family)).packed for node in (sender, receiver)
        )
        self._socket, theirs = (
            host_socket(node.host, socket.AF_PACKET, socket.SOCK_DGRAM, 0)
            for node in (sender, receiver)
        )
        self._socket.bind((sender.netdev, ETHERTYPES[family]))
        theirs.bind((receiver.netdev, 0))
        self._to = (sender.netdev, ETHERTYPES[family], 0, 0, theirs.getsockname()[4])

    def send(self, *packets):
        for packet in packets:
            self._socket.sendto(packet, self._to)

    def ip(self, protocol, payload, fragment=0, ends=None):
        ends = ends or self.source + self.target
        if self.family == 6:
            return struct.pack("!IHBB", 6 << 28, len(payload), protocol, 64) + ends + payload
        head = struct.pack("!BBHHHBB", 0x45, 0, 20 + len(payload), 1, fragment, 64, protocol)
        return head + checksum(head + ends) + ends + payload

    def _pseudo_header(self, protocol, length):
        return self.source + self.target + struct.pack("!HH", protocol, length)

    def syn(self, port):
        """Returns a SYN from a port of its own, without an IP header."""
        head = struct.pack("!HHIIBBH", next(_source_ports), port, 1, 0, 10 << 4, SYN, 1000)
        tail = bytes(2) + b"\x01" * 20
        return head + checksum(self._pseudo_header(socket.IPPROTO_TCP, 40) + head + tail) + tail

    def ack(self, syn, syn_ack):
        """Returns the segment that completes a handshake."""
        following = (int.from_bytes(syn_ack[4:8]) + 1) % 2**32
        head = syn[:4] + struct.pack("!IIBBH", 2, following, 5 << 4, ACK, 1000)
        return head + checksum(self._pseudo_header(socket.IPPROTO_TCP, 20) + head) + bytes(2)

    def fin(self, source_port, port):
        """Returns a FIN with arbitrary sequence numbers, without an IP header."""
        head = struct.pack("!HHIIBBH", source_port, port, 1, 1, 5 << 4, FIN | ACK, 1000)
        return head + checksum(self._pseudo_header(socket.IPPROTO_TCP, 20) + head) + bytes(2)

    def fragments(self, segment, split=24):
        """Returns a segment as two IP fragments."""
        parts = (0, 1, segment[:split]), (split, 0, segment[split:])
        if self.family == 4:
            return [self.ip(6, part, more << 13 | start // 8) for start, more, part in parts]
        return [
            self.ip(44, struct.pack("!BBH", 6, 0, start | more) + segment[:4] + part)
            for start, more, part in parts
        ]

    def too_big(self, quote, mtu):
        """Returns an ICMP "fragmentation needed" that quotes an IPv4 packet."""
        head, tail = bytes([3, 4]), struct.pack("!I", mtu) + quote[:28]
        return self.ip(socket.IPPROTO_ICMP, head + checksum(head + tail) + tail)

    def redirect(self, quote):
        """Returns an IPv6 redirect that quotes a packet. Its hop limit says it was forwarded."""
        option = bytes([4, 7]) + bytes(6) + quote[:48]
        head, tail = bytes([137, 0]), bytes(4) + 2 * quote[24:40] + option
        pseudo_header = self._pseudo_header(socket.IPPROTO_ICMPV6, 4 + len(tail))
        return self.ip(socket.IPPROTO_ICMPV6, head + checksum(pseudo_header + head + tail) + tail)

    def next_segment(self):
        """Returns the next TCP packet that arrives, and its TCP header."""
        while True:
            packet = self._socket.recv(2000)
            protocol, start = (packet[9], 20) if self.family == 4 else (packet[6], 40)
            if protocol == socket.IPPROTO_TCP:
                return packet, packet[start : start + 20]

    def answer_to(self, segment):
        """Returns the flags of the answer to a segment."""
        while (header := self.next_segment()[1])[2:4] != segment[:2]:
            pass
        return header[13]
