// SPDX-License-Identifier: GPL-2.0

//! The TCP ports that the adapters of a namespace have reserved in the host.
//!
//! A bound socket with `SO_REUSEADDR` stands for each one, and for a listener's it also keeps all
//! others off. A listener shares its reservation with its connections, and the last of them ends it.

use crate::{
    abstractions::owner::{
        BoundPort,
        Owner, //
    },
    driver::engine::interface::Interface,
    protocol::limits::TIME_WAIT_MS, //
};
use core::net::SocketAddr;
use kernel::{
    rbtree::RBTree,
    sync::atomic::{
        Acquire,
        Release, //
    }, //
};
use rdma_support::{
    net::NetRef,
    prelude::*, //
};

/// What the hooks know of 32 port numbers. It is written under the lock of the table.
struct Group {
    /// Two bits for each number: [`RESERVED`] and [`RELEASED`].
    bits: Atomic<u64>,
    /// When a number was last released.
    released_at: Atomic<u64>,
}

const GROUP_SIZE: u16 = 32;
const RESERVED: u64 = 1;
/// A connection on this number may still be in TIME-WAIT, unless the last release is too long ago.
const RELEASED: u64 = 2;

impl Group {
    #[inline]
    fn is_recent(&self) -> bool {
        now_ms() < self.released_at.load(Relaxed) + TIME_WAIT_MS
    }
}

struct Held {
    local: SocketAddr,
    /// The index of its adapter's device in the engine.
    adapter: i32,
    /// To `bind()`, a socket on a VRF and one on a device in that VRF do not conflict. So a port
    /// can take two.
    sockets: [Option<BoundPort>; 2],
    users: usize,
}

/// A port number, and a serial number.
type Key = (u16, u64);

#[pin_data]
pub(crate) struct Reservations {
    #[pin]
    table: Mutex<RBTree<Key, Held>>,
    serial: Atomic<u64>,
    groups: KVVec<Group>,
}

impl Reservations {
    pub(super) fn new() -> Result<Arc<Self>> {
        let mut groups = KVVec::with_capacity((1 << u16::BITS) / GROUP_SIZE as usize, GFP_KERNEL)?;
        for _ in 0..groups.capacity() {
            let (bits, released_at) = (Atomic::new(0), Atomic::new(0));
            groups.push(Group { bits, released_at }, GFP_KERNEL)?;
        }
        let this = pin_init!(Self {
            table <- new_mutex!(RBTree::new()),
            serial: Atomic::new(0),
            groups,
        });
        Arc::pin_init(this, GFP_KERNEL)
    }

    /// Returns the group of a port number, and the position of its bits there.
    #[inline]
    fn group(&self, port: u16) -> Option<(&Group, u16)> {
        let group = self.groups.get(usize::from(port / GROUP_SIZE))?;
        Some((group, port % GROUP_SIZE * 2))
    }

    /// Returns whether the engine can have a socket on this port. It takes no lock, so that the
    /// host's own packets cost no lookup.
    #[inline]
    pub(super) fn may_use(&self, port: u16) -> bool {
        self.group(port).is_some_and(|(group, shift)| {
            let bits = group.bits.load(Acquire) >> shift;
            bits & RESERVED != 0 || (bits & RELEASED != 0 && group.is_recent())
        })
    }

    /// Sets the bits of a port number. The caller holds the table's lock.
    fn mark(&self, port: u16, state: u64) {
        const ALL_RESERVED: u64 = 0x5555_5555_5555_5555;
        let Some((group, shift)) = self.group(port) else {
            return;
        };
        let kept = if group.is_recent() { !0 } else { ALL_RESERVED };
        let others = group.bits.load(Relaxed) & kept & !((RESERVED | RELEASED) << shift);
        if state == RELEASED {
            group.released_at.store(now_ms(), Relaxed);
        }
        group.bits.store(others | (state << shift), Release);
    }

    /// Reserves a port, or any free one for port zero, on the device `ifindex` unless that is zero.
    ///
    /// `vrf` is the index of that device's VRF, or zero. The socket that is bound is `spare`, or else
    /// a new one. The result has the address with its port.
    pub(crate) fn reserve(
        self: &Arc<Self>,
        (interface, net): (&Interface, &NetRef),
        mut local: SocketAddr,
        (ifindex, vrf): (i32, i32),
        spare: Option<&Owner>,
    ) -> Result<(Reservation, SocketAddr)> {
        // Each adapter in a VRF has such a socket for a wildcard, so they must share the port.
        let on_vrf = (vrf != 0)
            .then(|| BoundPort::new(net, local, vrf, true))
            .transpose()?;
        local.set_port(on_vrf.as_ref().map_or(local.port(), BoundPort::number));
        let port = match spare {
            Some(owner) => owner.bind(local)?,
            None => BoundPort::new(net, local, ifindex, false)?,
        };
        local.set_port(port.number());
        let held = Held {
            local,
            adapter: interface.engine_ifindex,
            sockets: [on_vrf, Some(port)],
            users: 1,
        };
        let key = (local.port(), self.serial.fetch_add(1, Relaxed));
        let mut table = self.table.lock();
        table.try_create_and_insert(key, held, GFP_KERNEL)?;
        self.mark(local.port(), RESERVED);
        Ok((Reservation(self.clone(), key), local))
    }

    fn for_each_of(&self, interface: &Interface, visit: impl FnMut(&mut Held)) {
        let is_its = |it: &&mut Held| it.adapter == interface.engine_ifindex;
        (self.table.lock().values_mut().filter(is_its)).for_each(visit);
    }

    /// Moves an adapter's ports that are on the device `old` to the one that has taken its place.
    pub(crate) fn change_device(&self, interface: &Interface, old: i32, new: i32) {
        self.for_each_of(interface, |held| {
            (held.sockets.last().into_iter().flatten()).for_each(|it| it.change_device(old, new));
        });
    }

    /// Gives an adapter's ports back to the host, whoever still uses them.
    pub(crate) fn close(&self, interface: &Interface) {
        self.for_each_of(interface, |held| held.sockets = [None, None]);
    }

    /// Visits each of an adapter's reservations, with its number of users.
    pub(crate) fn for_each(&self, interface: &Interface, mut visit: impl FnMut(SocketAddr, usize)) {
        self.for_each_of(interface, |held| visit(held.local, held.users));
    }
}

/// One user's share of a reserved port. Cloning and dropping it sleep.
pub(crate) struct Reservation(Arc<Reservations>, Key);

impl Reservation {
    /// Keeps the host's sockets off the port as a listener does, or stops doing so.
    pub(crate) fn set_exclusive(&self, exclusive: bool) -> Result {
        let table = self.0.table.lock();
        let mut sockets = table.get(&self.1).ok_or(ENODEV)?.sockets.iter().flatten();
        sockets.try_for_each(|it| it.set_exclusive(exclusive))
    }
}

impl Clone for Reservation {
    fn clone(&self) -> Self {
        if let Some(held) = self.0.table.lock().get_mut(&self.1) {
            held.users += 1;
        }
        Self(self.0.clone(), self.1)
    }
}

impl Drop for Reservation {
    fn drop(&mut self) {
        let (mut table, (port, _)) = (self.0.table.lock(), self.1);
        match table.get_mut(&self.1) {
            Some(held) if held.users > 1 => held.users -= 1,
            _ => drop(table.remove(&self.1)),
        }
        let next = table.cursor_lower_bound(&(port, 0));
        if next.is_none_or(|it| it.current().0 .0 != port) {
            self.0.mark(port, RELEASED);
        }
    }
}
