#!/usr/bin/env python3
# SPDX-License-Identifier: GPL-2.0
"""A kernel booted with ipv6.disable=1. `scripts/selftest --no-ipv6` runs this."""

import errno

from lib.cm_peer import RocePeer
from lib.host import IPV6
from lib.ib_cm_wire import Kind, ip_header
from lib.ktap import case, equal, main, refusal
from lib.rdma import free_port, rping, veth_pair
from lib.ucma import PS_TCP, Channel, ip_address, service_id

if not IPV6:

    @case(each=["ferrule", "rxe"])
    def ipv6_is_refused_and_ipv4_works(kind):
        client, server = veth_pair(kind, kind)
        listener = Channel(server.host).id(PS_TCP)
        equal(refusal(listener.listen, ip_address(server.ip6, free_port())), errno.EADDRNOTAVAIL)
        rping(client, server)

    @case()
    def request_with_an_ipv6_header_is_rejected():
        client, server = veth_pair(None, "rxe")
        peer, port = RocePeer(client, server, 4), free_port()
        listener = Channel(server.host).id(PS_TCP).listen(ip_address("::", port))
        # Mapped addresses agree with the packet's, so the caller's claim is true.
        header = ip_header(f"::ffff:{client.ip4}", f"::ffff:{server.ip4}")
        peer.send(peer.request(service_id(port, PS_TCP), header))
        peer.expect(Kind.REJ)
        equal(listener.pending(), [])


main()
