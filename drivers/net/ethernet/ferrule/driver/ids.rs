// SPDX-License-Identifier: GPL-2.0

//! The tables of STIDs and TIDs. A connection's ATID becomes its TID.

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

struct Inner<T> {
    entries: RBTree<u32, Arc<T>>,
    /// How many more entries may come.
    room: usize,
    last_id: u32,
    closed: bool,
}

/// A bounded table of objects by number. The data path never looks here.
#[pin_data]
pub(super) struct IdTable<T> {
    #[pin]
    inner: Mutex<Inner<T>>,
}

impl<T> IdTable<T> {
    pub(super) fn new(capacity: usize) -> impl PinInit<Self> {
        pin_init!(Self {
            inner <- new_mutex!(Inner {
                entries: RBTree::new(),
                room: capacity,
                last_id: 0,
                closed: false,
            }),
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

    /// Adds an object under a number from [`Self::next_id`].
    pub(super) fn insert(&self, id: u32, object: Arc<T>) -> Result {
        let node = RBTreeNode::new(id, object, GFP_KERNEL)?;
        let mut inner = self.inner.lock();
        if inner.closed {
            return Err(ENODEV);
        }
        inner.room = inner.room.checked_sub(1).ok_or(ENOSPC)?;
        inner.entries.insert(node);
        Ok(())
    }

    pub(super) fn remove(&self, id: u32) {
        let mut inner = self.inner.lock();
        let node = inner.entries.remove_node(&id);
        inner.room += usize::from(node.is_some());
        drop(inner);
    }

    /// Refuses all further entries.
    pub(super) fn close(&self) {
        self.inner.lock().closed = true;
    }

    /// Visits each entry in order, under the table's lock.
    pub(super) fn for_each(&self, visit: impl FnMut(&Arc<T>)) {
        self.inner.lock().entries.values().for_each(visit);
    }
}
