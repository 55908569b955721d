// SPDX-License-Identifier: GPL-2.0

//! Keeps the claim on a tuple in TIME-WAIT, so that late segments still reach the engine.

use super::claims::{
    scoped_key,
    Claims,
    Inlet,
    NumberUse,
    ScopedKey,
    TupleClaim, //
};
use crate::protocol::{
    headers::Tuple,
    limits::{
        MAX_TIME_WAIT,
        TIME_WAIT_MS, //
    }, //
};
use kernel::rbtree::{
    RBTree,
    RBTreeNode, //
};
use rdma_support::prelude::*;

struct Entry {
    expires: u64,
    tuple: Tuple,
    key: ScopedKey,
    inlet: Arc<Inlet>,
    _number: NumberUse,
}

/// The entries are numbered from `first` up to `end`.
#[derive(Default)]
struct Waiting {
    entries: RBTree<u64, Entry>,
    first: u64,
    end: u64,
}

impl Waiting {
    fn release_oldest(&mut self, claims: &Claims) -> Option<Entry> {
        let number = self.first;
        self.first += 1;
        let entry = self.entries.remove(&number)?;
        // A new connection may have taken the tuple.
        let is_ours =
            |claim: &TupleClaim| matches!(claim, TupleClaim::TimeWait(_, it) if *it == number);
        claims.tuples.remove_if(&entry.key, is_ours);
        Some(entry)
    }
}

#[pin_data]
pub(super) struct TimeWait {
    #[pin]
    waiting: Mutex<Waiting>,
    #[pin]
    expiry: Job<Self>,
    claims: Arc<Claims>,
}

impl TimeWait {
    pub(super) fn new(queue: &Queue, claims: Arc<Claims>) -> Result<Arc<Self>> {
        let this = pin_init!(Self {
            waiting <- new_mutex!(Waiting::default()),
            expiry <- new_job!(queue),
            claims,
        });
        Arc::pin_init(this, GFP_KERNEL)
    }

    /// Puts a claim for the length of TIME-WAIT in place of the one that `is_ending` accepts.
    ///
    /// Newer ones may crowd it out. Without memory there is none, as TCP too would skip TIME-WAIT.
    pub(super) fn keep(
        self: &Arc<Self>,
        tuple: Tuple,
        scope: i32,
        inlet: &Arc<Inlet>,
        is_ending: impl FnOnce(&TupleClaim) -> bool,
    ) {
        let mut waiting = self.waiting.lock();
        let (number, key) = (waiting.end, scoped_key(&tuple, scope));
        let add = || {
            let entry = Entry {
                expires: now_ms() + TIME_WAIT_MS,
                tuple,
                key,
                inlet: inlet.clone(),
                _number: self.claims.use_number(tuple.local.port())?,
            };
            let node = RBTreeNode::new(number, entry, GFP_KERNEL)?;
            let claim = TupleClaim::TimeWait(inlet.clone(), number);
            self.claims
                .tuples
                .replace_if(key, claim, is_ending, GFP_KERNEL)?;
            Ok::<_, Error>(node)
        };
        match add() {
            Ok(node) => drop(waiting.entries.insert(node)),
            Err(EEXIST) => return,
            Err(_) => return inlet.stats.counters.time_wait_evictions.inc(),
        }
        waiting.end += 1;
        if waiting.end - waiting.first > MAX_TIME_WAIT.into() {
            if let Some(evicted) = waiting.release_oldest(&self.claims) {
                evicted.inlet.stats.counters.time_wait_evictions.inc();
            }
        }
        self.expiry
            .schedule_after(self, Delta::from_millis(TIME_WAIT_MS as i64));
    }

    /// Visits an adapter's tuples, each with the milliseconds that it has left.
    pub(super) fn for_each(&self, inlet: &Arc<Inlet>, mut visit: impl FnMut(&Tuple, u64)) {
        for entry in self.waiting.lock().entries.values() {
            if Arc::ptr_eq(&entry.inlet, inlet) {
                visit(&entry.tuple, entry.expires.saturating_sub(now_ms()));
            }
        }
    }

    /// Gives up the tuples of an adapter that is going.
    pub(super) fn forget(&self, inlet: &Arc<Inlet>) {
        let is_its = |claim: &TupleClaim| matches!(claim, TupleClaim::TimeWait(it, _) if Arc::ptr_eq(it, inlet));
        for entry in self.waiting.lock().entries.values() {
            self.claims.tuples.remove_if(&entry.key, is_its);
        }
    }

    /// Ends the timer for good.
    pub(super) fn stop(&self) {
        self.expiry.stop();
    }
}

impl Worker for TimeWait {
    type Timing = Delayed;

    fn job(&self) -> &Job<Self> {
        &self.expiry
    }

    fn run(this: Arc<Self>) {
        let mut waiting = this.waiting.lock();
        while let Some(oldest) = waiting.entries.get(&waiting.first) {
            match oldest.expires.saturating_sub(now_ms()) {
                0 => drop(waiting.release_oldest(&this.claims)),
                left => {
                    return this
                        .expiry
                        .reschedule(&this, Delta::from_millis(left as i64))
                }
            }
        }
    }
}
