// SPDX-License-Identifier: GPL-2.0

//! The TCP ports that an adapter has reserved in the host.
//!
//! A bound socket with `SO_REUSEADDR` stands for each one, and for a listener's it also keeps all
//! others off. A listener shares its reservation with its connections, and the last of them ends it.

use super::claims::{
    Claims,
    NumberUse, //
};
use core::net::SocketAddr;
use kernel::rbtree::RBTree;
use rdma_support::{
    net::{
        NetRef,
        Owner,
        OwnersPort,
        Socket,
        SocketOptions, //
    },
    prelude::*, //
};

/// What is bound to a port.
enum Holder {
    Sockets {
        socket: Socket,
        /// To `bind()`, a socket on a VRF and one on a device in that VRF do not conflict.
        on_vrf: Option<Socket>,
    },
    /// A process's connection has a socket in the host anyway, so it needs no second one.
    Owner { _port: OwnersPort },
}

struct Held {
    local: SocketAddr,
    holder: Holder,
    users: usize,
    _number: NumberUse,
}

#[derive(Default)]
struct Table {
    held: RBTree<u64, Held>,
    last_id: u64,
    closed: bool,
}

#[pin_data]
pub(super) struct Reservations {
    #[pin]
    table: Mutex<Table>,
    claims: Arc<Claims>,
}

impl Reservations {
    pub(super) fn new(claims: Arc<Claims>) -> Result<Arc<Self>> {
        let this = pin_init!(Self {
            table <- new_mutex!(Table::default()),
            claims,
        });
        Arc::pin_init(this, GFP_KERNEL)
    }

    /// Reserves a port, or any free one for port zero, on the device `ifindex` unless that is zero.
    ///
    /// `vrf` is the index of that device's VRF, or zero. The result has the address with its port.
    pub(super) fn reserve(
        self: &Arc<Self>,
        net: &NetRef,
        local: SocketAddr,
        ifindex: i32,
        vrf: i32,
    ) -> Result<(Reservation, SocketAddr)> {
        // Its address goes unchecked, as a VRF would refuse the link-local ones of its devices.
        let bind = |local, ifindex, shares_port| {
            let options = SocketOptions {
                ifindex,
                shares_port,
                ..Default::default()
            };
            Socket::bind(net, local, options)
        };
        // Each adapter in a VRF has such a socket for a wildcard, so they must share the port.
        let on_vrf = (vrf != 0).then(|| bind(local, vrf, true));
        let on_vrf = on_vrf.transpose()?;
        let wanted = on_vrf.as_ref().map_or(Ok(local), Socket::local)?;
        let socket = bind(wanted, ifindex, false)?;
        let local = SocketAddr::new(local.ip(), socket.local()?.port());
        self.enter(local, Holder::Sockets { socket, on_vrf })
    }

    /// Reserves a port on all devices, by binding an owner that serves one connection.
    pub(super) fn reserve_as(
        self: &Arc<Self>,
        owner: &Owner,
        local: SocketAddr,
    ) -> Result<(Reservation, SocketAddr)> {
        let port = owner.bind(local)?;
        let local = SocketAddr::new(local.ip(), port.number());
        self.enter(local, Holder::Owner { _port: port })
    }

    fn enter(
        self: &Arc<Self>,
        local: SocketAddr,
        holder: Holder,
    ) -> Result<(Reservation, SocketAddr)> {
        let held = Held {
            local,
            holder,
            users: 1,
            _number: self.claims.use_number(local.port())?,
        };
        let mut table = self.table.lock();
        if table.closed {
            return Err(ENODEV);
        }
        table.last_id += 1;
        let id = table.last_id;
        table.held.try_create_and_insert(id, held, GFP_KERNEL)?;
        let all = self.clone();
        Ok((Reservation { all, id }, local))
    }

    /// Gives every port back, whoever still uses it.
    pub(super) fn close(&self) {
        let mut table = self.table.lock();
        (table.closed, table.held) = (true, RBTree::new());
    }

    /// Visits each reservation with its number of users.
    pub(super) fn for_each(&self, mut visit: impl FnMut(SocketAddr, usize)) {
        for held in self.table.lock().held.values() {
            visit(held.local, held.users);
        }
    }
}

/// One user's share of a reserved port. Cloning and dropping it sleep.
pub(super) struct Reservation {
    all: Arc<Reservations>,
    id: u64,
}

impl Reservation {
    /// Keeps the host's sockets off the port as a listener does, or stops doing so.
    pub(super) fn set_exclusive(&self, exclusive: bool) -> Result {
        let table = self.all.table.lock();
        let held = table.held.get(&self.id).ok_or(ENODEV)?;
        let Holder::Sockets { socket, on_vrf } = &held.holder else {
            return Err(EINVAL);
        };
        let mut sockets = Iterator::chain(on_vrf.iter(), [socket]);
        sockets.try_for_each(|socket| socket.set_exclusive(exclusive))
    }
}

impl Clone for Reservation {
    fn clone(&self) -> Self {
        if let Some(held) = self.all.table.lock().held.get_mut(&self.id) {
            held.users += 1;
        }
        Self {
            all: self.all.clone(),
            ..*self
        }
    }
}

impl Drop for Reservation {
    fn drop(&mut self) {
        let mut table = self.all.table.lock();
        match table.held.get_mut(&self.id) {
            Some(held) if held.users > 1 => held.users -= 1,
            _ => drop(table.held.remove(&self.id)),
        }
    }
}
