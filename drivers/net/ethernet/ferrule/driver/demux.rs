// SPDX-License-Identifier: GPL-2.0

//! Decides which packets are the engine's.
//!
//! The port's ingress takes the plain cases. Whatever it is unsure of goes on to the host's IP
//! layer, which checks, reassembles and routes it, and the backstop at local input looks again.

use super::engine::Engine;
use crate::{
    abstractions::{
        hook::{
            Demux,
            Verdict, //
        },
        host,
        skb::Skb, //
    },
    protocol::headers::{
        self,
        is_link_local,
        Arrival,
        Complaint,
        Icmp,
        Tuple,
        MAX_ICMP, //
    },
};
use core::ptr;
use kernel::{
    prelude::*,
    sync::rcu, //
};
use rdma_support::net::NetDevice;

impl Demux for Engine {
    #[inline]
    fn ingress(&self, skb: &Skb, rcu: &rcu::Guard) -> Verdict<'_> {
        let tuple = skb
            .is_ip_for_host()
            .then(|| headers::segment(skb))
            .flatten();
        let Some(tuple) = tuple.filter(|tuple| self.ports.may_hold(tuple.local.port())) else {
            return Verdict::Host;
        };
        let port = self.port();
        let is_ours = match port.flows.get(&tuple.key(), rcu) {
            Some(connection) => connection.l2t.link.vlan_id == skb.vlan_id(),
            None => {
                skb.vlan_id() == 0
                    && self.ports.holds(tuple.local)
                    && host::has_address(&port.device, tuple.local.ip(), rcu)
            }
        };
        if !is_ours {
            self.counters().demux_left_to_host.inc();
            return Verdict::Host;
        }
        self.counters().demux_ingress.inc();
        Verdict::Engine(self.device())
    }

    #[inline]
    fn local_input(&self, skb: &Skb, device: &NetDevice, rcu: &rcu::Guard) -> Verdict<'_> {
        match headers::arrival(skb) {
            Some(Arrival::Segment(tuple)) if self.owns(&tuple, device, rcu) => {
                self.counters().demux_backstop.inc();
                Verdict::Engine(self.device())
            }
            // Both stacks get it, and the one that gets the first fragment completes the segment.
            Some(Arrival::LaterFragment(to)) if self.port().owner_of(to, rcu).is_some() => {
                if let Some(copy) = skb.duplicate() {
                    self.counters().demux_fragment_copies.inc();
                    copy.receive_soon(self.device());
                }
                Verdict::Host
            }
            Some(Arrival::Icmp(icmp)) => self.icmp(skb, &icmp, device, rcu),
            _ => Verdict::Host,
        }
    }
}

impl Engine {
    /// Returns whether a segment that reached the host by `arrival` is the engine's.
    fn owns(&self, tuple: &Tuple, arrival: &NetDevice, rcu: &rcu::Guard) -> bool {
        if !self.ports.may_hold(tuple.local.port()) {
            return false;
        }
        let (port, vrf) = (self.port(), host::vrf_index(arrival, rcu));
        let on_link = ptr::eq(arrival, &*port.device) || host::is_loopback(arrival);
        if is_link_local(tuple.local.ip()) && !on_link && vrf == 0 {
            return false;
        }
        if let Some(connection) = port.flows.get(&tuple.key(), rcu) {
            return connection.l2t.link.vrf == vrf;
        }
        // A wildcard is reserved on the port alone, so the host may use its number elsewhere.
        self.ports.holds(tuple.local)
            && port
                .owner_of(tuple.local.ip(), rcu)
                .is_some_and(|owner| host::vrf_index(owner, rcu) == vrf)
            && !host::has_socket(arrival, tuple, rcu)
    }

    /// The host would ignore these for want of a socket, and the engine has no routes to mend.
    fn icmp(&self, skb: &Skb, icmp: &Icmp, arrival: &NetDevice, rcu: &rcu::Guard) -> Verdict<'_> {
        let connection = self.port().flows.get(&icmp.tuple.key(), rcu);
        let Some(connection) = connection
            .filter(|connection| connection.l2t.link.vrf == host::vrf_index(arrival, rcu))
        else {
            return Verdict::Host;
        };
        if !connection.is_in_flight(icmp.sequence) {
            self.counters().demux_icmp_ignored.inc();
            return Verdict::Drop;
        }
        self.counters().demux_icmp.inc();
        match icmp.complaint {
            Complaint::Undeliverable => return Verdict::Engine(self.device()),
            Complaint::TooBig(mtu) => connection.l2t.with_path(|path| path.report_mtu(mtu)),
            Complaint::Redirect => {
                if let Ok(packet) = skb.head(MAX_ICMP, GFP_ATOMIC) {
                    connection
                        .l2t
                        .with_path(|path| path.report_redirect(&packet));
                }
            }
        }
        Verdict::Drop
    }
}
