// SPDX-License-Identifier: GPL-2.0

//! The parts of an adapter that its listeners, connections and hooks work with.

use super::{
    connection::Connection,
    ids::IdTable,
    l2t,
    listener::Listener,
    port::Port,
    ports::{
        Ports,
        Reservation, //
    },
    stats::{
        Counters,
        Stats, //
    },
    time_wait::TimeWait, //
};
use crate::{
    abstractions::{
        host,
        namespace::{
            EngineDevice,
            EngineNet,
            Namespace, //
        },
        socket::Socket, //
    },
    protocol::{
        headers::is_link_local,
        limits::{
            MAX_CONNECTIONS,
            MAX_LISTENERS, //
        },
    },
};
use core::net::{
    IpAddr,
    SocketAddr, //
};
use kernel::{
    prelude::*,
    sync::{
        aref::ARef,
        atomic::Relaxed,
        rcu,
        Arc, //
    },
};
use rdma_support::{
    net::NetDevice,
    work::Queue, //
};

/// Dropping it sleeps and takes RTNL. Whoever has a socket in it holds a reference.
#[pin_data]
pub(super) struct Engine {
    #[pin]
    pub(super) stids: IdTable<Listener>,
    #[pin]
    pub(super) tids: IdTable<Connection>,
    pub(super) l2t: Arc<l2t::Table>,
    pub(super) ports: Arc<Ports>,
    pub(super) time_wait: Arc<TimeWait>,
    pub(super) control_queue: Queue,
    pub(super) data_queue: Queue,
    pub(super) namespace: Namespace<Port>,
}

impl Engine {
    pub(super) fn new(
        port: &NetDevice,
        net: EngineNet,
        stats: Arc<Stats>,
        control_queue: &Queue,
        data_queue: &Queue,
    ) -> Result<Arc<Self>> {
        let engine = try_pin_init!(Self {
            stids <- IdTable::new(MAX_LISTENERS),
            tids <- IdTable::new(MAX_CONNECTIONS),
            l2t: l2t::Table::new(stats.clone())?,
            ports: Ports::new()?,
            time_wait: TimeWait::new(control_queue, stats.clone())?,
            control_queue: Queue::clone(control_queue),
            data_queue: Queue::clone(data_queue),
            namespace: Namespace::new(net, Port::new(port, stats)?)?,
        });
        Arc::pin_init(engine, GFP_KERNEL)
    }

    #[inline]
    pub(super) fn port(&self) -> &Port {
        self.namespace.wire()
    }

    #[inline]
    pub(super) fn device(&self) -> &EngineDevice {
        self.namespace.device()
    }

    #[inline]
    pub(super) fn stats(&self) -> &Arc<Stats> {
        &self.port().stats
    }

    #[inline]
    pub(super) fn counters(&self) -> &Counters {
        &self.stats().counters
    }

    /// Returns the port, or the VLAN on it, that has a local address.
    pub(super) fn owner_of(&self, address: IpAddr) -> Result<ARef<NetDevice>> {
        let rcu = rcu::read_lock();
        let owner = self.port().owner_of(address, &rcu);
        owner.map(ARef::from).ok_or(EADDRNOTAVAIL)
    }

    /// Reserves a port in the host's TCP, with the current task's rights.
    pub(super) fn reserve(&self, local: SocketAddr) -> Result<Reservation> {
        let device = match local.ip().is_unspecified() {
            true => self.port().device.clone(),
            false => self.owner_of(local.ip())?,
        };
        let rcu = rcu::read_lock();
        // The port's, which outlasts the reservations. A VLAN may be on its way to another.
        let net = self.port().device.net(&rcu).try_hold();
        let vrf = host::vrf_index(&device, &rcu);
        drop(rcu);
        let net = net.ok_or(ENODEV)?;
        // Sharing a reservation binds nothing, so the host would not check.
        if !host::may_bind(&net, local.port()) {
            return Err(EACCES);
        }
        // A wildcard on one device leaves the number to the RDMA devices of other ports.
        let on_device = local.ip().is_unspecified() || is_link_local(local.ip()) || vrf != 0;
        let ifindex = if on_device { device.ifindex() } else { 0 };
        self.ports
            .reserve(&net, local, ifindex, vrf)
            .inspect_err(|error| {
                if *error == EADDRINUSE {
                    self.counters().port_conflicts.inc();
                }
            })
    }

    /// Makes one of the engine's sockets, on a reserved port.
    pub(super) fn socket(&self, reservation: &Reservation, tos: u8) -> Result<Socket> {
        let local = scoped(reservation.local(), self.device().ifindex());
        Socket::transparent(self.namespace.net(), local, tos)
    }

    /// Refuses new listeners and connections, and starts to abort those that exist.
    pub(super) fn abort_all(&self) {
        self.stids.close();
        self.tids.close();
        self.tids.for_each(|connection| connection.fail(ENODEV));
    }

    /// Lets go of everything in the port's namespace.
    pub(super) fn detach(&self) {
        self.port().attached.store(false, Relaxed);
        self.abort_all();
        self.ports.close();
    }
}

/// Gives a link-local address the scope of a device.
pub(super) fn scoped(mut address: SocketAddr, ifindex: i32) -> SocketAddr {
    if let (true, SocketAddr::V6(v6)) = (is_link_local(address.ip()), &mut address) {
        v6.set_scope_id(ifindex as u32);
    }
    address
}

/// Returns an address as it is on the wire: without a scope, and IPv4 as IPv4.
pub(super) fn canonical(address: SocketAddr) -> SocketAddr {
    SocketAddr::new(address.ip().to_canonical(), address.port())
}
