// SPDX-License-Identifier: GPL-2.0

//! What an engine claims of its host's traffic: tuples, and the ports that it listens on.

use super::reservations::Reservations;
use crate::{
    abstractions::owner::Owner,
    driver::engine::{
        interface::Interface,
        path::HostPath, //
    },
    protocol::headers::{
        self,
        is_link_local,
        Tuple,
        TupleKey, //
    }, //
};
use core::net::{
    IpAddr,
    Ipv4Addr,
    Ipv6Addr,
    SocketAddr, //
};
use rdma_support::{
    net::{
        NetDevice,
        Sock, //
    },
    prelude::*,
    rcu_map::RcuMap, //
};

/// What the demux needs of a live connection. It may be dropped in any context.
pub(crate) trait Claimant: Send + Sync + 'static {
    fn path(&self) -> &HostPath;

    /// Returns its socket in the engine.
    fn sock(&self) -> &Sock;

    /// Returns whether either side has begun to end it.
    fn is_closing(&self) -> bool;

    /// Returns whether an ICMP message can be quoting a segment with this sequence number.
    fn is_in_flight(&self, sequence: u32) -> bool;

    /// Its route, or that route's MTU, may have changed.
    fn route_changed(this: &Arc<Self>);

    /// Takes an ICMP redirect that came in on `device`.
    fn redirected(&self, device: &NetDevice, packet: &[u8]);
}

/// Returns a tuple's [`HostPath::scope`]. `device` is the one that has the local address.
#[inline(always)]
pub(crate) fn scope_of(tuple: &Tuple, device: &NetDevice, rcu: &rcu::Guard) -> i32 {
    device.scope(tuple.is_link_local(), rcu)
}

/// A tuple with its scope.
pub(crate) type ScopedKey = [u32; 10];

#[inline(always)]
pub(crate) fn scoped_key(tuple: &Tuple, scope: i32) -> ScopedKey {
    let [ports, a, b, c, d, e, f, g, h]: TupleKey = tuple.key();
    [ports, a, b, c, d, e, f, g, h, scope as u32]
}

/// An address, a port and the index of an adapter's device in the engine.
pub(crate) type ListenKey = [u32; 6];

pub(crate) fn listen_key(local: SocketAddr, interface: &Interface) -> ListenKey {
    let [a, b, c, d] = headers::words(local.ip());
    let ifindex = interface.engine_ifindex as u32;
    [a, b, c, d, local.port().into(), ifindex]
}

/// The holder of a listening port.
pub(crate) struct ListenClaim {
    /// Who sends the SYN-ACKs.
    pub(crate) sender: Owner,
    /// Who gets the SYNs. It has no user, as input rules on a user never match a TCP listener.
    pub(crate) receiver: Owner,
}

/// The tables that the hooks read. Dropping them sleeps.
#[pin_data]
pub(crate) struct Claims<C: Claimant> {
    #[pin]
    pub(crate) tuples: RcuMap<ScopedKey, Arc<C>>,
    #[pin]
    pub(crate) listeners: RcuMap<ListenKey, ListenClaim>,
    /// The adapters, by the index of their port.
    #[pin]
    interfaces: RcuMap<i32, Arc<Interface>>,
    /// The keys of `interfaces`, oldest first.
    #[pin]
    ports: SpinLockBh<KVec<i32>>,
    pub(crate) reservations: Arc<Reservations>,
}

impl<C: Claimant> Claims<C> {
    pub(crate) fn new() -> Result<Arc<Self>> {
        let claims = try_pin_init!(Self {
            tuples <- RcuMap::new(),
            listeners <- RcuMap::new(),
            interfaces <- RcuMap::new(),
            ports <- new_spinlock_bh!(KVec::new()),
            reservations: Reservations::new()?,
        });
        Arc::pin_init(claims, GFP_KERNEL)
    }

    pub(crate) fn add_interface(&self, interface: &Arc<Interface>) -> Result {
        let ifindex = interface.host_ifindex.load(Relaxed);
        self.interfaces
            .insert(ifindex, interface.clone(), GFP_KERNEL)?;
        let listed = self.ports.lock().push(ifindex, GFP_ATOMIC);
        Ok(listed.inspect_err(|_| self.remove_interface(interface))?)
    }

    /// The adapter must have been added.
    pub(crate) fn remove_interface(&self, interface: &Interface) {
        let ifindex = interface.host_ifindex.load(Relaxed);
        self.ports.lock().retain(|port| *port != ifindex);
        self.interfaces.remove(&ifindex);
    }

    /// Asks each adapter that serves an address of `device`, until one has an answer.
    ///
    /// Those are the device's own adapter and that of a VLAN's parent. Every adapter in the default
    /// VRF serves the loopback addresses.
    pub(super) fn ask_serving<'a, T>(
        &'a self,
        device: &'a NetDevice,
        address: IpAddr,
        rcu: &'a rcu::Guard,
        ask: impl Fn(&'a Interface) -> Option<T>,
    ) -> Option<T> {
        let ask = |port: &NetDevice| ask(self.interfaces.get(&port.ifindex(), rcu)?);
        let net = device.net(rcu);
        if address.is_loopback() && device.is_loopback() {
            return (self.ports.lock().iter())
                .filter_map(|index| net.device(*index, rcu))
                .filter(|port| port.vrf_index(rcu) == 0)
                .find_map(ask);
        }
        // A port and its VLANs have the same link-local address, which is taken to be the port's.
        let parent = (device.vlan_parent())
            .filter(|parent| parent.net(rcu).as_raw() == net.as_raw() && !is_link_local(address));
        ask(device).or_else(|| ask(parent?))
    }

    /// Finds the listener on an address of `device`, or else on its family's wildcard.
    pub(crate) fn listener<'a>(
        &'a self,
        device: &'a NetDevice,
        local: SocketAddr,
        rcu: &'a rcu::Guard,
    ) -> Option<(&'a Interface, &'a ListenClaim)> {
        let wildcard: IpAddr = match local {
            SocketAddr::V4(_) => Ipv4Addr::UNSPECIFIED.into(),
            SocketAddr::V6(_) => Ipv6Addr::UNSPECIFIED.into(),
        };
        let on = |address| {
            self.ask_serving(device, local.ip(), rcu, |interface| {
                let key = listen_key(SocketAddr::new(address, local.port()), interface);
                Some((interface, self.listeners.get(&key, rcu)?))
            })
        };
        on(local.ip()).or_else(|| on(wildcard))
    }
}
