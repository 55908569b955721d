// SPDX-License-Identifier: GPL-2.0

//! Keeps the port of a tuple in TIME-WAIT, so that late segments still reach the engine.

use super::{
    ports::Reservation,
    stats::Stats, //
};
use crate::protocol::limits::{
    MAX_TIME_WAIT,
    TIME_WAIT_MS, //
};
use kernel::{
    new_mutex,
    prelude::*,
    rbtree::RBTree,
    sync::{
        Arc,
        Mutex, //
    },
    time::Delta, //
};
use rdma_support::{
    new_job,
    time::now_ms,
    work::{
        Job,
        Queue,
        Worker, //
    },
};

/// Reservations, numbered from `first` up to `end`, each with the time at which it expires.
#[derive(Default)]
struct Waiting {
    entries: RBTree<u64, (u64, Reservation)>,
    first: u64,
    end: u64,
}

impl Waiting {
    fn release_oldest(&mut self) {
        self.entries.remove(&self.first);
        self.first += 1;
    }
}

#[pin_data]
pub(super) struct TimeWait {
    #[pin]
    waiting: Mutex<Waiting>,
    #[pin]
    expiry: Job<Self>,
    stats: Arc<Stats>,
}

impl TimeWait {
    pub(super) fn new(queue: &Queue, stats: Arc<Stats>) -> Result<Arc<Self>> {
        let this = pin_init!(Self {
            waiting <- new_mutex!(Waiting::default()),
            expiry <- new_job!(queue),
            stats,
        });
        Arc::pin_init(this, GFP_KERNEL)
    }

    /// Keeps a reservation for the length of TIME-WAIT, or until newer ones crowd it out.
    pub(super) fn keep(self: &Arc<Self>, reservation: Reservation) {
        let mut waiting = self.waiting.lock();
        let (number, entry) = (waiting.end, (now_ms() + TIME_WAIT_MS, reservation));
        // Without memory the port is given back at once, as TCP itself would skip TIME-WAIT.
        if waiting
            .entries
            .try_create_and_insert(number, entry, GFP_KERNEL)
            .is_err()
        {
            return self.stats.counters.time_wait_evictions.inc();
        }
        waiting.end += 1;
        if waiting.end - waiting.first > MAX_TIME_WAIT as u64 {
            waiting.release_oldest();
            self.stats.counters.time_wait_evictions.inc();
        }
        self.expiry
            .schedule_after(self, Delta::from_millis(TIME_WAIT_MS as i64));
    }

    /// Ends the timer for good. The reservations go with the queue.
    pub(super) fn stop(&self) {
        self.expiry.stop();
    }
}

impl Worker for TimeWait {
    fn job(&self) -> &Job<Self> {
        &self.expiry
    }

    fn run(this: Arc<Self>) {
        let mut waiting = this.waiting.lock();
        while let Some((expires, _)) = waiting.entries.get(&waiting.first) {
            match expires.saturating_sub(now_ms()) {
                0 => waiting.release_oldest(),
                left => {
                    return this
                        .expiry
                        .reschedule(&this, Delta::from_millis(left as i64))
                }
            }
        }
    }
}
