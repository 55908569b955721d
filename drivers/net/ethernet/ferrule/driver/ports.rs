// SPDX-License-Identifier: GPL-2.0

//! The TCP ports that an adapter has reserved in the host.
//!
//! A bound socket keeps the host off each one. Listeners, their connections and tuples in
//! TIME-WAIT share a reservation, which ends with its last user.

use crate::abstractions::socket::Socket;
use core::net::{
    IpAddr,
    Ipv4Addr,
    Ipv6Addr,
    SocketAddr, //
};
use kernel::{
    new_mutex,
    prelude::*,
    rbtree::{
        RBTree,
        RBTreeNode, //
    },
    sync::{
        atomic::{
            Atomic,
            Relaxed, //
        },
        Arc,
        Mutex, //
    },
};
use rdma_support::{
    net::Net,
    new_spinlock_bh,
    sync::SpinLockBh, //
};

const WORD_BITS: usize = u32::BITS as usize;

/// The port comes first, so that its entries are next to each other.
type Key = (u16, IpAddr);

struct Held {
    _socket: Socket,
    /// To `bind()`, a socket on a VRF and one on a device in that VRF do not conflict.
    _on_vrf: Option<Socket>,
    users: usize,
}

#[pin_data]
pub(super) struct Ports {
    /// Whether ports may be reserved. Held around every making and release of a socket, so that
    /// none is left once [`Ports::close`] returns: the host's namespace may die then.
    #[pin]
    open: Mutex<bool>,
    #[pin]
    held: SpinLockBh<RBTree<Key, Held>>,
    /// A bit for each port in `held`, so that the host's own packets take no lock.
    bits: KVec<Atomic<u32>>,
}

impl Ports {
    pub(super) fn new() -> Result<Arc<Self>> {
        let mut bits = KVec::with_capacity((1 << u16::BITS) / WORD_BITS, GFP_KERNEL)?;
        for _ in 0..bits.capacity() {
            bits.push(Atomic::new(0), GFP_KERNEL)?;
        }
        let ports = pin_init!(Self {
            open <- new_mutex!(true),
            held <- new_spinlock_bh!(RBTree::new()),
            bits,
        });
        Arc::pin_init(ports, GFP_KERNEL)
    }

    #[inline]
    fn bit(&self, port: u16) -> Option<(&Atomic<u32>, u32)> {
        let port = usize::from(port);
        Some((self.bits.get(port / WORD_BITS)?, 1 << (port % WORD_BITS)))
    }

    /// Brings a port's bit up to date. Only the holder of `open` calls this.
    fn mark(&self, port: u16) {
        let first = (port, Ipv4Addr::UNSPECIFIED.into());
        let held = self.held.lock();
        let next = held.cursor_lower_bound(&first);
        let in_use = next.is_some_and(|next| next.current().0 .0 == port);
        if let Some((word, bit)) = self.bit(port) {
            let others = word.load(Relaxed) & !bit;
            word.store(if in_use { others | bit } else { others }, Relaxed);
        }
    }

    /// Returns whether a port is reserved on any address.
    #[inline]
    pub(super) fn may_hold(&self, port: u16) -> bool {
        self.bit(port)
            .is_some_and(|(word, bit)| word.load(Relaxed) & bit != 0)
    }

    /// Returns whether a port is reserved on this address, or on its family's wildcard.
    pub(super) fn holds(&self, local: SocketAddr) -> bool {
        let wildcard = match local {
            SocketAddr::V4(_) => Ipv4Addr::UNSPECIFIED.into(),
            SocketAddr::V6(_) => Ipv6Addr::UNSPECIFIED.into(),
        };
        let held = self.held.lock();
        [local.ip(), wildcard]
            .iter()
            .any(|address| held.get(&(local.port(), *address)).is_some())
    }

    fn add_user(&self, key: &Key) -> bool {
        let mut held = self.held.lock();
        held.get_mut(key).map(|held| held.users += 1).is_some()
    }

    /// Reserves a port, or any free one for port zero, on the device `ifindex` unless that is zero.
    ///
    /// `vrf` is the index of that device's VRF, or zero.
    pub(super) fn reserve(
        self: &Arc<Self>,
        net: &Net,
        local: SocketAddr,
        ifindex: i32,
        vrf: i32,
    ) -> Result<Reservation> {
        let open = self.open.lock();
        if !*open {
            return Err(ENODEV);
        }
        let mut key = (local.port(), local.ip());
        if !self.add_user(&key) {
            let on_vrf = (vrf != 0).then(|| Socket::placeholder(net, local, vrf));
            let on_vrf = on_vrf.transpose()?;
            let local = on_vrf.as_ref().map_or(Ok(local), Socket::local)?;
            let socket = Socket::placeholder(net, local, ifindex)?;
            key.0 = socket.local()?.port();
            let held = Held {
                _socket: socket,
                _on_vrf: on_vrf,
                users: 1,
            };
            let node = RBTreeNode::new(key, held, GFP_KERNEL)?;
            // A port that the host has just chosen has no socket yet, so nothing is displaced.
            let displaced = self.held.lock().insert(node);
            drop(displaced);
            self.mark(key.0);
        }
        Ok(Reservation {
            ports: self.clone(),
            key,
        })
    }

    fn release(&self, key: &Key) {
        let _open = self.open.lock();
        let mut held = self.held.lock();
        let Some(entry) = held.get_mut(key) else {
            return;
        };
        entry.users -= 1;
        if entry.users == 0 {
            let node = held.remove_node(key);
            drop(held);
            self.mark(key.0);
            drop(node);
        }
    }

    /// Gives every port back, whoever still uses it.
    pub(super) fn close(&self) {
        let mut open = self.open.lock();
        *open = false;
        let all = core::mem::take(&mut *self.held.lock());
        drop(all);
    }

    /// Visits each reservation with its number of users. `visit` must not sleep.
    pub(super) fn for_each(&self, mut visit: impl FnMut(SocketAddr, usize)) {
        for ((port, address), held) in self.held.lock().iter() {
            visit(SocketAddr::new(*address, *port), held.users);
        }
    }
}

/// One user's share of a reserved port. Dropping it sleeps.
pub(super) struct Reservation {
    ports: Arc<Ports>,
    key: Key,
}

impl Reservation {
    pub(super) fn local(&self) -> SocketAddr {
        SocketAddr::new(self.key.1, self.key.0)
    }
}

impl Clone for Reservation {
    fn clone(&self) -> Self {
        self.ports.add_user(&self.key);
        Self {
            ports: self.ports.clone(),
            key: self.key,
        }
    }
}

impl Drop for Reservation {
    fn drop(&mut self) {
        self.ports.release(&self.key);
    }
}
