// SPDX-License-Identifier: GPL-2.0

//! The Ethernet port, and the engine's way out through it.

use super::{
    connection::Connection,
    l2t::Egress,
    stats::Stats, //
};
use crate::{
    abstractions::{
        host::{
            self,
            Route, //
        },
        namespace::{
            EngineDevice,
            Transmit, //
        },
        skb::Skb, //
    },
    protocol::headers::{
        self,
        is_link_local,
        Tuple,
        TupleKey, //
    },
};
use core::{
    iter,
    net::IpAddr, //
};
use kernel::{
    prelude::*,
    sync::{
        aref::ARef,
        atomic::{
            AtomicFlag,
            Relaxed, //
        },
        rcu,
        Arc, //
    },
};
use rdma_support::{
    net::NetDevice,
    rcu_map::RcuMap, //
};

#[pin_data]
pub(super) struct Port {
    pub(super) device: ARef<NetDevice>,
    /// Whether the port is still the adapter's.
    pub(super) attached: AtomicFlag,
    #[pin]
    pub(super) flows: RcuMap<TupleKey, Arc<Connection>>,
    pub(super) stats: Arc<Stats>,
}

impl Port {
    pub(super) fn new(device: &NetDevice, stats: Arc<Stats>) -> Result<Arc<Self>> {
        let port = try_pin_init!(Self {
            device: device.into(),
            attached: AtomicFlag::new(true),
            flows <- RcuMap::new(),
            stats,
        });
        Arc::pin_init(port, GFP_KERNEL)
    }

    /// Finds which has an address: the port, or a VLAN on it in the same namespace.
    ///
    /// The port and its VLANs have the same link-local address, which is taken to be the port's.
    pub(super) fn owner_of<'a>(
        &'a self,
        address: IpAddr,
        rcu: &'a rcu::Guard,
    ) -> Option<&'a NetDevice> {
        let net = self.device.net(rcu).as_raw();
        let vlans = host::uppers(&self.device, rcu)
            .filter(|upper| host::vlan_id(upper).is_some() && upper.net(rcu).as_raw() == net)
            .filter(|_| !is_link_local(address));
        Iterator::chain(iter::once(&*self.device), vlans)
            .find(|device| host::has_address(device, address, rcu))
    }

    /// Returns the port, or the VLAN on it that has this index.
    #[inline]
    fn egress_device<'a>(&'a self, ifindex: i32, rcu: &'a rcu::Guard) -> Result<&'a NetDevice> {
        if ifindex == self.device.ifindex() {
            return Ok(&self.device);
        }
        host::device(self.device.net(rcu), ifindex, rcu).ok_or(ENODEV)
    }

    #[inline]
    fn send(&self, skb: Skb, engine: &EngineDevice, rcu: &rcu::Guard) -> Result {
        let peers_view = headers::segment(&skb).ok_or(EPROTO)?;
        let tuple = peers_view.reversed();
        let Some(connection) = self.flows.get(&tuple.key(), rcu) else {
            return self.send_by_host_route(skb, &tuple, rcu);
        };
        let l2t = &connection.l2t;
        l2t.note_use(&skb);
        match l2t.egress() {
            Egress::Ethernet { to, from } => {
                skb.transmit(self.egress_device(l2t.link.ifindex, rcu)?, to, from)
            }
            Egress::Local if self.flows.get(&peers_view.key(), rcu).is_some() => {
                self.stats.counters.tx_reflected.inc();
                // Never inline: the sender holds its socket's lock.
                skb.receive_soon(engine);
                Ok(())
            }
            Egress::Local | Egress::Resolving => self.send_by_host_route(skb, &tuple, rcu),
            Egress::Unreachable => Err(EHOSTUNREACH),
        }
    }

    /// Sends what has no Ethernet header in the L2 table: a SYN-ACK, a reset, a segment that waits
    /// for ARP, or one for another adapter or socket of this host. Nothing is kept for the peer.
    fn send_by_host_route(&self, skb: Skb, tuple: &Tuple, rcu: &rcu::Guard) -> Result {
        let device = self.owner_of(tuple.local.ip(), rcu).ok_or(EADDRNOTAVAIL)?;
        let (net, vrf) = (device.net(rcu), host::vrf_index(device, rcu));
        let find = |oif| {
            let route = Route::find(net, oif, tuple, rcu).ok()?;
            let by = route.device();
            (host::is_loopback(by) || [device.ifindex(), vrf].contains(&by.ifindex()))
                .then_some(route)
        };
        // A lookup that names the device would miss the host's other addresses.
        let route = (!is_link_local(tuple.peer.ip()))
            .then(|| find(vrf))
            .flatten()
            .or_else(|| find(device.ifindex()))
            .ok_or(ENETUNREACH)?;
        self.stats.counters.tx_by_host_route.inc();
        skb.output(route)
    }
}

impl Transmit for Port {
    #[inline]
    fn transmit(&self, skb: Skb, engine: &EngineDevice, rcu: &rcu::Guard) {
        if !self.attached.load(Relaxed) || self.send(skb, engine, rcu).is_err() {
            self.stats.counters.tx_drops.inc();
        }
    }
}
