// SPDX-License-Identifier: GPL-2.0

//! An adapter's port, with the tables that its listeners and connections share.

use super::{
    client::Owned,
    ids::IdTable,
    l2t,
    listener::Listener,
    Connection, //
};
use crate::{
    abstractions::{
        ip_device::Transmit,
        output::{
            Sent,
            TxSegment, //
        },
        owner::Owner,
        socket::Socket, //
    },
    driver::{
        demux::{
            claims::scope_of,
            pool::SharedDemux,
            reservations::{
                Reservation,
                Reservations, //
            }, //
        },
        engine::interface::Interface, //
    },
    protocol::{
        headers::{
            self,
            is_link_local, //
        },
        limits::{
            MAX_CONNECTIONS,
            MAX_LISTENERS, //
        },
        loopback, //
    }, //
};
use core::net::{
    IpAddr,
    SocketAddr, //
};
use rdma_support::{
    net::{
        NetDevice,
        NetRef,
        Packet, //
    },
    prelude::*, //
};

/// What a port is reserved for.
#[derive(Clone, Copy)]
pub(crate) enum Purpose<'a> {
    Listen,
    /// A connection, with its owner if that has no other.
    Connect(Option<&'a Owner>),
}

/// Dropping it sleeps.
#[pin_data]
pub(crate) struct Port {
    pub(crate) interface: Arc<Interface>,
    #[pin]
    pub(crate) stids: IdTable<Listener>,
    #[pin]
    pub(crate) tids: IdTable<Connection>,
    #[pin]
    pub(crate) l2t: l2t::Table,
    pub(crate) control_queue: Queue,
    pub(crate) data_queue: Queue,
    pub(crate) demux: SharedDemux<Connection>,
}

impl Port {
    pub(crate) fn new(
        interface: Arc<Interface>,
        demux: SharedDemux<Connection>,
        control_queue: &Queue,
        data_queue: &Queue,
    ) -> Result<Arc<Self>> {
        let port = try_pin_init!(Self {
            stids <- IdTable::new(MAX_LISTENERS, interface.clone()),
            tids <- IdTable::new(MAX_CONNECTIONS, interface.clone()),
            l2t <- l2t::Table::new(),
            control_queue: Queue::clone(control_queue),
            data_queue: Queue::clone(data_queue),
            interface,
            demux,
        });
        Arc::pin_init(port, GFP_KERNEL)
    }

    pub(crate) fn reservations(&self) -> &Arc<Reservations> {
        &self.demux.claims.reservations
    }

    /// Returns the host's namespace, unless that is dying.
    pub(crate) fn host(&self) -> Result<NetRef> {
        self.demux.kernel_owner(false)?.net().ok_or(ENODEV)
    }

    /// Returns the port's device, unless that is away.
    pub(crate) fn netdev<'a>(&self, rcu: &'a rcu::Guard) -> Option<&'a NetDevice> {
        (self.host().ok()?).device(self.interface.host_ifindex.load(Relaxed), rcu)
    }

    /// Returns the owner that the host's firewall is to see.
    pub(crate) fn owner(&self, owned: Owned, local: IpAddr) -> Result<Owner> {
        match owned {
            Owned::ByCaller => Owner::current(&self.host()?, local.is_ipv6()),
            Owned::ByKernel => self.demux.kernel_owner(local.is_ipv6()).cloned(),
        }
    }

    /// Finds which has an address: the port, a VLAN on it in the same namespace, or the loopback
    /// device.
    ///
    /// The port and its VLANs have the same link-local address, which is taken to be the port's.
    pub(crate) fn device_with(&self, address: IpAddr) -> Result<ARef<NetDevice>> {
        let rcu = &rcu::read_lock();
        let has_it = |device: &&NetDevice| device.has_address(address, rcu);
        let device = match self.netdev(rcu) {
            _ if address.is_loopback() => self.host()?.device_with(address, rcu),
            port if is_link_local(address) => port.filter(has_it),
            port => port.and_then(|it| it.with_vlans(rcu).find(has_it)),
        };
        device.map(ARef::from).ok_or(EADDRNOTAVAIL)
    }

    /// Reserves a port in the host's TCP, with the current task's rights.
    pub(crate) fn reserve(
        &self,
        local: SocketAddr,
        purpose: Purpose<'_>,
    ) -> Result<(Reservation, SocketAddr)> {
        let device = match local.ip().is_unspecified() {
            true => self.netdev(&rcu::read_lock()).map(ARef::from),
            false => Some(self.device_with(local.ip())?),
        };
        let (host, own_ifindex) = (self.host()?, self.interface.host_ifindex.load(Relaxed));
        let vrf = (device.as_ref()).map_or(0, |it| it.vrf_index(&rcu::read_lock()));
        if !host.may_bind(local.port()) {
            return Err(EACCES);
        }
        self.demux.engine.copy_sysctls(&host);
        // A wildcard on one device leaves the number to the RDMA devices of other ports.
        let on_device = local.ip().is_unspecified() || is_link_local(local.ip()) || vrf != 0;
        let ifindex = match purpose {
            // `rdma_cm` repeats a listen on a loopback address on each device, as it does a wildcard.
            Purpose::Listen if local.ip().is_loopback() => own_ifindex,
            _ if on_device => device.map_or(own_ifindex, |it| it.ifindex()),
            _ => 0,
        };
        let spare = match purpose {
            Purpose::Listen => None,
            // A process's connection has a socket in the host anyway. But an owner's device steers
            // its packets, so that cannot be chosen to suit the reservation.
            Purpose::Connect(owner) => owner.filter(|it| it.bound_device() == 0),
        };
        let spare = spare.filter(|it| it.has_user() && !on_device);
        let mut reserved =
            (self.reservations()).reserve((&self.interface, &host), local, (ifindex, vrf), spare);
        if matches!(purpose, Purpose::Listen) {
            reserved = reserved.and_then(|it| it.0.set_exclusive(true).map(|()| it));
        }
        reserved.inspect_err(|error| {
            if *error == EADDRINUSE {
                self.interface.counters.port_conflicts.inc();
            }
        })
    }

    /// Returns an address as the engine knows it.
    pub(crate) fn in_engine(&self, address: SocketAddr) -> SocketAddr {
        scoped(loopback::translate(address), self.interface.engine_ifindex)
    }

    /// Makes one of the engine's sockets, on a reserved port.
    pub(crate) fn socket(&self, local: SocketAddr, tos: u8) -> Result<Socket> {
        let (engine, ifindex) = (&self.demux.engine.net, self.interface.engine_ifindex);
        Socket::bind(engine, self.in_engine(local), ifindex, tos)
    }

    /// Refuses new listeners and connections, and starts to abort those that exist.
    pub(crate) fn abort_all(&self) {
        self.stids.close();
        self.tids.close();
        self.tids.for_each(|connection| connection.fail(ENODEV));
    }

    /// Has the engine's demux find the adapter on `netdev`. The caller holds RTNL.
    pub(crate) fn attach(&self, netdev: &NetDevice) -> Result {
        if !netdev.is_registered() || !self.shares_namespace(netdev) {
            return Err(ENODEV);
        }
        let old = self.interface.host_ifindex.xchg(netdev.ifindex(), Relaxed);
        (self.reservations()).change_device(&self.interface, old, netdev.ifindex());
        self.demux.claims.add_interface(&self.interface)
    }

    pub(crate) fn shares_namespace(&self, netdev: &NetDevice) -> bool {
        netdev.net(&rcu::read_lock()).cookie() == self.demux.host_cookie
    }

    /// Undoes [`Self::attach`]. Listeners and connections stay, as TCP's do.
    pub(crate) fn detach(&self) {
        self.demux.claims.remove_interface(&self.interface);
        self.tids.for_each(|connection| {
            // Its tuple names the old device.
            if connection.path.tuple.is_link_local() {
                connection.fail(ENODEV);
            }
        });
    }

    /// Lets go of everything in the port's namespace.
    pub(crate) fn close(&self) {
        self.abort_all();
        self.reservations().close(&self.interface);
    }

    /// Sends what the engine's IP layer has made: a segment of a listener's handshake or of
    /// TIME-WAIT, or the answer to a segment that TCP refuses.
    fn send_without_connection<'a>(&self, packet: Packet<'a>, rcu: &'a rcu::Guard) -> Result<Sent> {
        let segment = headers::segment(&packet)
            .filter(|it| !it.has_options)
            .ok_or(EPROTO)?;
        let tuple = loopback::translate_tuple(&segment.tuple.reversed());
        let host = self.host()?;
        self.demux.engine.refresh_sysctls(|| &host);
        // TCP sends a reset that no socket asked for by any adapter's device.
        let own = self.device_with(tuple.local.ip());
        let device = (own.as_deref().ok())
            .or_else(|| host.device_with(tuple.local.ip(), rcu))
            .ok_or(EADDRNOTAVAIL)?;
        let listener = self.demux.claims.listener(device, tuple.local, rcu);
        let kernel = self.demux.kernel_owner(tuple.local.is_ipv6())?;
        let owner = listener
            .filter(|_| !segment.resets)
            .map_or(kernel, |(_, claim)| &claim.sender);
        let segment = TxSegment::from_packet(packet, segment.tos)?;
        let scope = scope_of(&tuple, device, rcu);
        self.interface
            .send_once(segment, (&tuple, scope), owner, rcu)
    }
}

/// The driver of the adapter's device in the engine.
impl Transmit for Port {
    fn transmit<'a>(&'a self, packet: Packet<'a>, rcu: &'a rcu::Guard) -> Result<Sent> {
        self.interface
            .count_drop(self.send_without_connection(packet, rcu))
    }
}

/// Gives a link-local address the scope of a device.
pub(crate) fn scoped(mut address: SocketAddr, ifindex: i32) -> SocketAddr {
    if let (true, SocketAddr::V6(v6)) = (is_link_local(address.ip()), &mut address) {
        v6.set_scope_id(ifindex as u32);
    }
    address
}

/// Returns an address as it is on the wire: without a scope, and IPv4 as IPv4.
pub(crate) fn canonical(address: SocketAddr) -> SocketAddr {
    SocketAddr::new(address.ip().to_canonical(), address.port())
}
