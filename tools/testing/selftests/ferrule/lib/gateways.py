# SPDX-License-Identifier: GPL-2.0
"""Two LANs joined by two gateways, and the ways to move a path between them.

    client ----+      +- A -+
    neighbour -+ near +     + far -- remote
    bonded ----+      +- B -+

The client reaches remote through one gateway at a time; remote always answers
through A. After each move the old next hop is useless, as a real one would be.
"""

import itertools
import socket
from dataclasses import dataclass
from pathlib import Path

from .host import MAIN, Namespace
from .kernel import unload
from .ktap import SLOWDOWN, defer, wait_until
from .rdma import Node

_macs = (f"02:00:00:00:{n >> 8:02x}:{n & 255:02x}" for n in itertools.count(1))
FAR = {4: "10.0.2.0/24", 6: "fd02::/64"}
ETH_P_ALL = 3


def new_mac():
    return next(_macs)


def sysctl(host, **settings):
    """Sets sysctls under net/, with "__" for "/". Returns their old values."""
    old = {}
    with host.entered():
        for name, value in settings.items():
            path = Path("/proc/sys/net", name.replace("__", "/"))
            old[name] = path.read_text()
            path.write_text(str(value))
    return old


def tune_neighbours(node, family, **settings):
    """Changes the neighbour settings of the node's device until the scope ends."""
    prefix = f"ipv{family}__neigh__{node.netdev}__"
    old = sysctl(node.host, **{prefix + name: value for name, value in settings.items()})
    defer(sysctl, node.host, **old)


def age_neighbours_quickly(node, family):
    """A dead address is then given up in about two seconds, not fifty."""
    tune_neighbours(
        node, family, base_reachable_time_ms=400, delay_first_probe_time=1, retrans_time_ms=100
    )
    node.host.flush_neighbours(f"dev {node.netdev}")


def load_hardware_like_rxe(retarget=True, tracker=True):
    """Loads rdma_path, and an rxe that sends to the MAC in the address handle."""
    unload("rdma_rxe")
    if tracker:
        MAIN.run("modprobe rdma_path")
    MAIN.run(f"modprobe rdma_rxe use_ah_dmac=1 retarget={retarget:d}")
    defer(unload, "rdma_rxe")


@dataclass
class Station(Node):
    """A Node on a LAN. `taps` are its switch ports, the active one first."""

    mac: str = ""
    taps: tuple = ()

    def change_mac(self):
        self.mac = new_mac()
        self.host.ip(f"link set {self.netdev} address {self.mac}")


@dataclass
class Frame:
    destination: str
    source: str


class Tap:
    """The TCP and UDP frames that a station sends to an address, from now on.

    With `qp`, only the RoCE frames for that queue pair.
    """

    def __init__(self, site, sender, address, qp=None):
        self._qp = qp and qp.to_bytes(3)
        self._family = socket.AF_INET6 if ":" in address else socket.AF_INET
        self._address = socket.inet_pton(self._family, address)
        with site.switch.entered():
            self._socket = socket.socket(socket.AF_PACKET, socket.SOCK_RAW, 0)
        defer(self._socket.close)
        self._socket.bind((sender.taps[0], ETH_P_ALL))
        self._socket.settimeout(30 * SLOWDOWN)

    def next(self):
        while True:
            frame = self._socket.recv(80)
            if self._family == socket.AF_INET:
                ethertype, protocol, address = b"\x08\x00", frame[23], frame[30:34]
            else:
                ethertype, protocol, address = b"\x86\xdd", frame[20], frame[38:54]
            transport = protocol in (socket.IPPROTO_TCP, socket.IPPROTO_UDP)
            # The number follows the UDP header and five bytes of the base transport header.
            qp = frame[(34 if self._family == socket.AF_INET else 54) + 13 :][:3]
            is_wanted = transport and address == self._address and self._qp in (None, qp)
            if frame[12:14] == ethertype and is_wanted:
                return Frame(frame[:6].hex(":"), frame[6:12].hex(":"))

    def wait_for(self, destination):
        while self.next().destination != destination:
            pass


class Site:
    """The client and the named peers, each with a `kind` of RDMA device."""

    def __init__(self, kind, peers=("neighbour", "remote")):
        self.kind = kind
        self.switch = Namespace("switch")
        self.switch.ip(
            *(f"link add {lan} up type bridge mcast_snooping 0" for lan in ("near", "far"))
        )
        self._taps = (f"tap{n}" for n in itertools.count())
        self.client = self.add_host("client", "near", 1)
        self._used = {4: 0, 6: 0}
        if "neighbour" in peers:
            self.neighbour = self.add_host("neighbour", "near", 2)
        if "bonded" in peers:
            self.bonded = self._add_bonded()
        if "remote" in peers:
            self.remote = self._add_remote()

    def _plug(self, host, netdev, lan):
        tap, mac = next(self._taps), new_mac()
        self.switch.ip(
            f"link add {tap} up master {lan} type veth peer {netdev} address {mac} netns {host.name}"
        )
        return tap, mac

    @staticmethod
    def _namespace(label):
        host = Namespace(label)
        # A change of MAC is announced.
        sysctl(host, ipv4__conf__default__arp_notify=1, ipv6__conf__default__ndisc_notify=1)
        return host

    @staticmethod
    def _station(host, netdev, lan, number, mac, taps):
        subnet = 1 if lan == "near" else 2
        station = Station(host, netdev, f"10.0.{subnet}.{number}", f"fd0{subnet}::{number}")
        station.mac, station.taps = mac, taps
        host.ip(
            f"link set {netdev} addrgenmode none",
            f"address add {station.ip4}/24 dev {netdev}",
            f"address add {station.ip6}/64 dev {netdev} nodad",
            f"address add fe80::{number}/64 dev {netdev} nodad",
            f"link set {netdev} up",
        )
        return station

    def add_host(self, label, lan, number, rdma=True):
        return self.add_port(self._namespace(label), "eth0", lan, number, rdma)

    def add_port(self, host, netdev, lan, number, rdma=True):
        tap, mac = self._plug(host, netdev, lan)
        station = self._station(host, netdev, lan, number, mac, (tap,))
        return station.attach(self.kind if rdma else None)

    def _add_bonded(self):
        """Its bond takes the MAC of whichever slave is active."""
        host = self._namespace("bonded")
        taps, macs = zip(*(self._plug(host, f"eth{n}", "near") for n in (0, 1)), strict=True)
        host.ip(
            "link add bond0 type bond mode active-backup miimon 100 fail_over_mac active",
            "link set eth0 master bond0",
            "link set eth1 master bond0",
        )
        station = self._station(host, "bond0", "near", 3, macs[0], taps)
        station.slaves = list(zip(("eth0", "eth1"), macs, strict=True))
        return station.attach(self.kind)

    def _add_gateway(self, label, number):
        host = self._namespace(label)
        sysctl(host, ipv4__ip_forward=1, ipv6__conf__all__forwarding=1)
        for lan in "far", "near":
            tap, mac = self._plug(host, lan, lan)
            station = self._station(host, lan, lan, number, mac, (tap,))
        # Redirects need routes through link-local addresses.
        station.ip6 = f"fe80::{number}"
        return station

    def _add_remote(self):
        self.gateways = [self._add_gateway("gateway-a", 101), self._add_gateway("gateway-b", 102)]
        station = self.add_host("remote", "far", 2)
        station.host.ip(
            "route add default via 10.0.2.101", "route add default via fe80::101 dev eth0"
        )
        self.client.host.ip(*(self.route("add", family) for family in FAR))
        return station

    def gateway(self, family=4):
        """The one that the client is meant to use."""
        return self.gateways[self._used[family]]

    def next_hop(self, peer, family=4):
        """The station to which the client must send frames for peer."""
        return self.gateway(family) if peer is getattr(self, "remote", None) else peer

    def via(self, family):
        return f"via {self.gateway(family).address(family)} dev eth0"

    def route(self, verb, family):
        return f"route {verb} {FAR[family]} {self.via(family)}"

    def swap_gateways(self, family):
        """Makes the other gateway the right one, without telling the client. Returns the old one."""
        old = self.gateway(family)
        self._used[family] ^= 1
        self.gateway(family).host.run(f"ip -{family} rule delete pref 1 || true")
        return old

    @staticmethod
    def retire(gateway, family):
        """It drops what the near LAN gives it to forward."""
        gateway.host.run(f"ip -{family} rule add pref 1 iif near blackhole")


def move_gateway(site, family=4):
    """The route moves to the other gateway."""
    old = site.swap_gateways(family)
    site.client.host.ip(site.route("replace", family))
    site.retire(old, family)


def change_gateway_mac(site, family=4):
    site.gateway(family).change_mac()


def change_own_mac(site, _family=4):
    site.client.change_mac()


def change_peer_mac(site, _family=4):
    site.neighbour.change_mac()


def change_peer_mac_unheard(site, family):
    """The peer neither announces it, nor asks for the client's address, which would show it."""
    peer, client = site.neighbour, site.client
    entry = f"ip neigh show {peer.address(family)}"
    wait_until(lambda: peer.mac in client.host.run(entry), "the old address")
    quiet = {"ipv4__conf__eth0__arp_notify": 0, "ipv6__conf__eth0__ndisc_notify": 0}
    defer(sysctl, peer.host, **sysctl(peer.host, **quiet))
    tune_neighbours(peer, family, mcast_solicit=0)
    peer.mac = new_mac()
    peer.host.ip(
        f"link set eth0 address {peer.mac}",
        f"neigh replace {client.address(family)} lladdr {client.mac} nud permanent dev eth0",
    )
    defer(peer.host.ip, f"neigh delete {client.address(family)} dev eth0")


def change_peer_mac_silently(site, family=4):
    age_neighbours_quickly(site.client, family)
    change_peer_mac_unheard(site, family)


def flush_neighbour(site, family=4):
    """The flush is all that tells the client of the peer's new address."""
    tune_neighbours(site.client, family, base_reachable_time_ms=3600_000)
    site.client.host.flush_neighbours("dev eth0")
    change_peer_mac_unheard(site, family)
    site.client.host.flush_neighbours("dev eth0")


def replace_nexthop(site, family=4):
    client = site.client.host
    client.ip(f"nexthop add id 1 {site.via(family)}", f"route replace {FAR[family]} nhid 1")
    defer(lambda: client.ip(site.route("replace", family), "nexthop delete id 1"))
    old = site.swap_gateways(family)
    client.ip(f"nexthop replace id 1 {site.via(family)}")
    site.retire(old, family)


def add_rule(site, family=4):
    """A policy rule picks a table whose route has the other gateway."""
    client = site.client.host
    old = site.swap_gateways(family)
    client.ip(f"{site.route('replace', family)} table 7")
    client.run(f"ip -{family} rule add pref 7 lookup 7")
    defer(client.run, f"ip {site.route('replace', family)} && ip -{family} rule delete pref 7")
    site.retire(old, family)


def redirect(site, family=4):
    """The gateway sends the client to the other one. There must be traffic."""
    client, peer = site.client.host, site.remote.address(family)
    old = site.swap_gateways(family)
    new = site.gateway(family).address(family)
    old.host.ip(f"route add {peer} via {new} dev near")
    defer(client.ip, site.route("replace", family), "route flush cache")
    lookup = f"ip route get {peer} from {site.client.address(family)} oif eth0"
    wait_until(lambda: f"via {new} " in client.run(lookup), "the redirect to be taken")
    old.host.ip(f"route delete {peer}")
    site.retire(old, family)


def fail_bond_over(site, _family=4):
    bonded = site.bonded
    bonded.slaves.reverse()
    bonded.taps = bonded.taps[::-1]
    slave, bonded.mac = bonded.slaves[0]
    bonded.host.ip(f"link set bond0 type bond active_slave {slave}")
