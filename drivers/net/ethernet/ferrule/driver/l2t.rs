// SPDX-License-Identifier: GPL-2.0

//! The L2 table: the Ethernet header for each peer, kept current by the path tracker.

use super::{
    connection::Connection,
    stats::Stats, //
};
use crate::{
    abstractions::{
        host,
        skb::Skb, //
    },
    protocol::{
        cpl::Opcode,
        headers::Tuple, //
    },
};
use core::{
    fmt,
    mem,
    net::IpAddr,
    ptr, //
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
            Acquire,
            Atomic,
            Relaxed,
            Release, //
        },
        rcu,
        Arc,
        Mutex, //
    },
};
use rdma_path::{
    PathState,
    Subscriber,
    Subscription, //
};
use rdma_support::{
    net::{
        MacAddr,
        NetDevice, //
    },
    new_spinlock_bh,
    sync::SpinLockBh,
    time::now_ms, //
};

/// Where a peer's frames leave and arrive. It does not hold the device, so a VLAN can be deleted.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(super) struct Link {
    pub(super) ifindex: i32,
    /// The tag that they have on the port, or zero.
    pub(super) vlan_id: u16,
    pub(super) vrf: i32,
    pub(super) source: IpAddr,
    pub(super) destination: IpAddr,
}

impl Link {
    /// Describes a connection on `device`, which is `port` or a VLAN on it.
    pub(super) fn new(port: &NetDevice, device: &NetDevice, tuple: &Tuple) -> Self {
        Self {
            ifindex: device.ifindex(),
            vlan_id: host::vlan_id(device)
                .filter(|_| !ptr::eq(port, device))
                .unwrap_or(0),
            vrf: host::vrf_index(device, &rcu::read_lock()),
            source: tuple.local.ip(),
            destination: tuple.peer.ip(),
        }
    }
}

/// How to send to a peer.
#[derive(Clone, Copy)]
pub(super) enum Egress {
    Resolving,
    Unreachable,
    Local,
    Ethernet { to: MacAddr, from: MacAddr },
}

impl Egress {
    /// Packs it into two words: the destination with the kind, and the source.
    fn pack(state: PathState) -> [u64; 2] {
        let word =
            |kind, [a, b, c, d, e, f]: [u8; 6]| u64::from_ne_bytes([a, b, c, d, e, f, kind, 0]);
        match state {
            PathState::Resolving { .. } => [0, 0],
            PathState::Unreachable(_) => [word(1, [0; 6]), 0],
            PathState::Local { .. } => [word(2, [0; 6]), 0],
            PathState::Ready(hop) => [word(3, hop.dst_mac), word(0, hop.src_mac)],
        }
    }

    #[inline]
    fn unpack(first: u64, second: u64) -> Self {
        let ([to @ .., kind, _], [from @ .., _, _]) = (first.to_ne_bytes(), second.to_ne_bytes());
        match kind {
            0 => Self::Resolving,
            1 => Self::Unreachable,
            2 => Self::Local,
            _ => Self::Ethernet {
                to: MacAddr(to),
                from: MacAddr(from),
            },
        }
    }
}

/// A path's state, as the trace and the table print it.
pub(super) struct Described(pub(super) PathState);

impl fmt::Display for Described {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.0 {
            PathState::Resolving { mtu } => write!(out, "resolving mtu {mtu}"),
            PathState::Local { mtu } => write!(out, "local mtu {mtu}"),
            PathState::Ready(hop) => write!(out, "{:?} mtu {}", MacAddr(hop.dst_mac), hop.mtu),
            PathState::Unreachable(why) => write!(out, "unreachable {}", why.name()),
        }
    }
}

struct Tracking {
    state: PathState,
    /// Taken out, to be dropped where that may sleep, when the last user leaves.
    subscription: Option<Subscription>,
}

#[pin_data]
pub(super) struct Entry {
    pub(super) index: u32,
    pub(super) link: Link,
    /// The packed [`Egress`]. A frame that is sent during a rewrite may mix old and new.
    header: [Atomic<u64>; 2],
    checked_at: Atomic<u64>,
    confirmed_at: Atomic<u64>,
    #[pin]
    tracking: SpinLockBh<Tracking>,
    #[pin]
    users: Mutex<RBTree<u32, Arc<Connection>>>,
    stats: Arc<Stats>,
}

impl Entry {
    #[inline]
    pub(super) fn egress(&self) -> Egress {
        let [first, second] = &self.header;
        Egress::unpack(first.load(Acquire), second.load(Relaxed))
    }

    pub(super) fn state(&self) -> PathState {
        self.tracking.lock().state
    }

    /// Tells the tracker something. `tell` must not sleep.
    pub(super) fn with_path(&self, tell: impl FnOnce(&Subscription)) {
        self.tracking.lock().subscription.as_ref().map(tell);
    }

    /// Passes on what a segment shows of the path, at most once in each tick of the clock.
    #[inline]
    pub(super) fn note_use(&self, skb: &Skb) {
        let now = now_ms();
        let is_due =
            |last: &Atomic<u64>| last.load(Relaxed) != now && last.xchg(now, Relaxed) != now;
        if is_due(&self.checked_at) {
            self.with_path(Subscription::check);
            if skb.follows_timeout() {
                self.with_path(Subscription::suspect);
            }
        }
        if skb.confirms_next_hop() && is_due(&self.confirmed_at) {
            self.with_path(Subscription::confirm);
        }
    }
}

impl Subscriber for Entry {
    /// L2T_WRITE_REQ.
    fn path_changed(&self, state: PathState) {
        let (peer, described) = (self.link.destination, Described(state));
        self.stats.cpl_with(
            Opcode::L2tWriteReq,
            self.index,
            format_args!(" {peer} {described}"),
        );
        let old = mem::replace(&mut self.tracking.lock().state, state);
        let [first, second] = Egress::pack(state);
        if second != 0 {
            self.header[1].store(second, Relaxed);
        }
        self.header[0].store(first, Release);

        // While the first answer was awaited, the host's neighbour kept the frames.
        let frames_lost = !matches!(old, PathState::Resolving { .. });
        if frames_lost {
            self.stats.counters.path_updates.inc();
        }
        for connection in self.users.lock().values() {
            connection.path_changed(frames_lost);
        }
        self.stats.cpl(Opcode::L2tWriteRpl, self.index);
    }
}

#[derive(Default)]
struct Entries {
    /// Each entry, with the number of its [`Lease`]s.
    by_link: RBTree<Link, (Arc<Entry>, usize)>,
    last_index: u32,
}

#[pin_data]
pub(super) struct Table {
    #[pin]
    entries: Mutex<Entries>,
    stats: Arc<Stats>,
}

impl Table {
    pub(super) fn new(stats: Arc<Stats>) -> Result<Arc<Self>> {
        let table = pin_init!(Self {
            entries <- new_mutex!(Entries::default()),
            stats,
        });
        Arc::pin_init(table, GFP_KERNEL)
    }

    /// Finds or makes the entry for a link on `device`.
    pub(super) fn lease(self: &Arc<Self>, device: &NetDevice, link: Link) -> Result<Lease> {
        let lease = |entry| Lease {
            table: self.clone(),
            entry,
            user: None,
        };
        let mut entries = self.entries.lock();
        if let Some((entry, leases)) = entries.by_link.get_mut(&link) {
            *leases += 1;
            return Ok(lease(entry.clone()));
        }
        let index = entries.last_index.wrapping_add(1);
        entries.last_index = index;
        let entry = pin_init!(Entry {
            index,
            link,
            header: [Atomic::new(0), Atomic::new(0)],
            checked_at: Atomic::new(0),
            confirmed_at: Atomic::new(0),
            tracking <- new_spinlock_bh!(Tracking {
                state: PathState::Resolving { mtu: device.mtu() },
                subscription: None,
            }),
            users <- new_mutex!(RBTree::new()),
            stats: self.stats.clone(),
        });
        let entry = Arc::pin_init(entry, GFP_KERNEL)?;
        let node = RBTreeNode::new(link, (entry.clone(), 1), GFP_KERNEL)?;
        let subscription = Subscription::new(device, link.source, link.destination, entry.clone())?;
        entry.tracking.lock().subscription = Some(subscription);
        entries.by_link.insert(node);
        Ok(lease(entry))
    }

    /// Visits each entry, with the number of its users.
    pub(super) fn for_each(&self, mut visit: impl FnMut(&Entry, usize)) {
        for (entry, leases) in self.entries.lock().by_link.values() {
            visit(entry, *leases);
        }
    }
}

/// One connection's use of an entry. Dropping it sleeps.
pub(super) struct Lease {
    table: Arc<Table>,
    pub(super) entry: Arc<Entry>,
    user: Option<u32>,
}

impl Lease {
    /// Has `connection` told of each rewrite.
    pub(super) fn report_to(&mut self, connection: &Arc<Connection>) -> Result {
        let node = RBTreeNode::new(connection.id, connection.clone(), GFP_KERNEL)?;
        self.entry.users.lock().insert(node);
        self.user = Some(connection.id);
        Ok(())
    }
}

impl Drop for Lease {
    fn drop(&mut self) {
        if let Some(id) = self.user {
            self.entry.users.lock().remove(&id);
        }
        let mut entries = self.table.entries.lock();
        let Some((_, leases)) = entries.by_link.get_mut(&self.entry.link) else {
            return;
        };
        *leases -= 1;
        if *leases == 0 {
            entries.by_link.remove(&self.entry.link);
            drop(entries);
            let subscription = self.entry.tracking.lock().subscription.take();
            drop(subscription);
        }
    }
}
