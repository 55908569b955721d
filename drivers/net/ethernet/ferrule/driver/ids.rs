// SPDX-License-Identifier: GPL-2.0

//! The tables of STIDs and TIDs. A connection's ATID becomes its TID.

use super::stats::Stats;
use kernel::{
    new_mutex,
    prelude::*,
    rbtree::{
        RBTree,
        RBTreeNode, //
    },
    sync::{
        Arc,
        Mutex, //
    },
};
use rdma_support::{
    Portion,
    Share,
    User, //
};

struct Inner<T> {
    entries: RBTree<u32, (Arc<T>, Portion)>,
    last_id: u32,
    closed: bool,
}

/// A bounded table of objects by number. The data path never looks here.
#[pin_data]
pub(super) struct IdTable<T> {
    #[pin]
    inner: Mutex<Inner<T>>,
    room: Arc<Share>,
    stats: Arc<Stats>,
}

impl<T> IdTable<T> {
    pub(super) fn new(room: Arc<Share>, stats: Arc<Stats>) -> impl PinInit<Self> {
        pin_init!(Self {
            inner <- new_mutex!(Inner {
                entries: RBTree::new(),
                last_id: 0,
                closed: false,
            }),
            room,
            stats,
        })
    }

    /// Returns a number that is not in use. Numbers come round again as late as possible.
    pub(super) fn next_id(&self) -> u32 {
        let mut inner = self.inner.lock();
        loop {
            let id = inner.last_id.wrapping_add(1);
            inner.last_id = id;
            if inner.entries.get(&id).is_none() {
                return id;
            }
        }
    }

    /// Adds an object under a number from [`Self::next_id`], if the user's share has room for it.
    pub(super) fn insert(&self, id: u32, object: Arc<T>, user: User) -> Result {
        let portion = Share::take(&self.room, user, 1)
            .inspect_err(|_| self.stats.counters.id_refusals.inc())?;
        let node = RBTreeNode::new(id, (object, portion), GFP_KERNEL)?;
        let mut inner = self.inner.lock();
        if inner.closed {
            return Err(ENODEV);
        }
        inner.entries.insert(node);
        Ok(())
    }

    pub(super) fn remove(&self, id: u32) {
        let mut inner = self.inner.lock();
        let node = inner.entries.remove_node(&id);
        drop(inner);
        drop(node);
    }

    /// Refuses all further entries.
    pub(super) fn close(&self) {
        self.inner.lock().closed = true;
    }

    /// Visits each entry in order, under the table's lock.
    pub(super) fn for_each(&self, mut visit: impl FnMut(&Arc<T>)) {
        for (object, _) in self.inner.lock().entries.values() {
            visit(object);
        }
    }
}
