// SPDX-License-Identifier: GPL-2.0

//! The L2 table: the next hop for each peer, kept current by the path tracker.
//!
//! The host's neighbour entry gives a segment its link header. The table is there so that a
//! connection hears when its next hop changes, and sends again at once.

use super::Connection;
use crate::{
    driver::engine::{
        interface::Interface,
        path::{
            exit_of,
            Review, //
        }, //
    },
    protocol::cpl::Opcode, //
};
use core::{
    fmt,
    mem, //
};
use kernel::rbtree::{
    RBTree,
    RBTreeNode, //
};
use rdma_path::{
    PathState,
    Subscriber,
    Subscription, //
};
use rdma_support::{
    net::{
        Flow,
        MacAddr,
        NetDevice, //
    },
    prelude::*, //
};

/// A path's state, as the trace and the table print it.
pub(crate) struct Described(pub(crate) PathState);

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
pub(crate) struct Entry {
    pub(crate) index: u32,
    pub(crate) flow: Flow,
    #[pin]
    tracking: SpinLockBh<Tracking>,
    #[pin]
    users: Mutex<RBTree<u32, Arc<Connection>>>,
    interface: Arc<Interface>,
}

impl Entry {
    pub(crate) fn state(&self) -> PathState {
        self.tracking.lock().state
    }

    /// Lends the subscription, while it has users. `tell` must not sleep.
    pub(crate) fn with_path(&self, tell: impl FnOnce(&Subscription)) {
        self.tracking.lock().subscription.as_ref().map(tell);
    }
}

impl Subscriber for Entry {
    /// L2T_WRITE_REQ.
    fn path_changed(&self, state: PathState) {
        let (peer, described) = (self.flow.destination.ip(), Described(state));
        let (interface, id) = (&self.interface, self.index);
        interface.cpl_with(Opcode::L2tWriteReq, id, format_args!(" {peer} {described}"));
        let old = mem::replace(&mut self.tracking.lock().state, state);

        // While the first answer was awaited, the host's neighbour kept the frames.
        let frames_lost = !matches!(old, PathState::Resolving { .. });
        if frames_lost {
            interface.counters.path_updates.inc();
        }
        for connection in self.users.lock().values() {
            connection.path_changed(frames_lost);
        }
        interface.cpl(Opcode::L2tWriteRpl, id);
    }
}

#[derive(Default)]
struct Entries {
    /// Each has users, who come and go only under the table's lock.
    by_flow: RBTree<Flow, Arc<Entry>>,
    last_index: u32,
}

impl Entries {
    fn add(&mut self, netdev: &NetDevice, flow: Flow, of: &Arc<Interface>) -> Result<Arc<Entry>> {
        self.last_index = self.last_index.wrapping_add(1).max(1);
        let index = self.last_index;
        let entry = pin_init!(Entry {
            index,
            flow,
            tracking <- new_spinlock_bh!(Tracking {
                state: PathState::Resolving { mtu: netdev.mtu() },
                subscription: None,
            }),
            users <- new_mutex!(RBTree::new()),
            interface: of.clone(),
        });
        let entry = Arc::pin_init(entry, GFP_KERNEL)?;
        let node = RBTreeNode::new(flow, entry.clone(), GFP_KERNEL)?;
        let subscription = Subscription::new(netdev, flow, entry.clone())?;
        entry.tracking.lock().subscription = Some(subscription);
        self.by_flow.insert(node);
        Ok(entry)
    }
}

#[pin_data]
pub(crate) struct Table {
    #[pin]
    entries: Mutex<Entries>,
}

impl Table {
    pub(crate) fn new() -> impl PinInit<Self> {
        pin_init!(Self { entries <- new_mutex!(Entries::default()) })
    }

    /// Moves a connection to the entry that follows its route, unless it has that one.
    ///
    /// Connections between two addresses share an entry as long as their routes agree with the one
    /// that the addresses alone would give. A rule or a multipath hash can set one apart.
    pub(crate) fn renew(
        &self,
        connection: &Arc<Connection>,
        netdev: &NetDevice,
        Review { flow, route, .. }: &Review,
    ) {
        let (present, rcu) = (connection.l2t.lock().clone(), rcu::read_lock());
        let exit = exit_of(route, &rcu);
        let has_exit =
            |state| matches!(state, PathState::Ready(hop) if (hop.ifindex, hop.gateway) == exit);
        if present.as_ref().is_some_and(|it| has_exit(it.state())) {
            return;
        }
        let shared = Flow::between(flow.source.ip(), flow.destination.ip(), flow.ifindex).of_tcp();
        let agrees = shared
            .route(netdev.net(&rcu), None)
            .is_ok_and(|it| exit_of(&it, &rcu) == exit);
        drop(rcu);
        let flow = if agrees { shared } else { *flow };
        if present.is_none_or(|it| it.flow != flow) {
            self.leave(connection);
            // Without an entry it waits out TCP's back-off after a move, as the host's own would.
            let _ = self.join(netdev, flow, connection);
        }
    }

    /// Makes a connection a user of the entry for a flow, which may be a new one.
    fn join(&self, netdev: &NetDevice, flow: Flow, user: &Arc<Connection>) -> Result {
        let node = RBTreeNode::new(user.id, user.clone(), GFP_KERNEL)?;
        let mut entries = self.entries.lock();
        let entry = match entries.by_flow.get(&flow) {
            Some(entry) => entry.clone(),
            None => entries.add(netdev, flow, &user.path.interface)?,
        };
        entry.users.lock().insert(node);
        *user.l2t.lock() = Some(entry);
        Ok(())
    }

    /// Takes a connection from its entry, which ends with its last user. It sleeps.
    pub(crate) fn leave(&self, user: &Connection) {
        let Some(entry) = user.l2t.lock().take() else {
            return;
        };
        let (mut entries, mut users) = (self.entries.lock(), entry.users.lock());
        users.remove(&user.id);
        if users.is_empty() {
            entries.by_flow.remove(&entry.flow);
            drop((users, entries));
            let subscription = entry.tracking.lock().subscription.take();
            drop(subscription);
        }
    }

    /// Visits each entry, with the number of its users.
    pub(crate) fn for_each(&self, mut visit: impl FnMut(&Entry, usize)) {
        for entry in self.entries.lock().by_flow.values() {
            visit(entry, entry.users.lock().keys().count());
        }
    }
}
