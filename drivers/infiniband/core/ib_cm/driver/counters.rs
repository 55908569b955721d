// SPDX-License-Identifier: GPL-2.0

//! What is counted.

use rdma_support::{
    counters,
    Counter, //
};

use crate::protocol::message::Kind;

counters! {
    /// The file `counters` in debugfs.
    pub(super) struct Counters {
        /// REQs on RoCE v2 that named another sender than their packet did.
        false_source,
        /// Requests for a service that nobody listens for.
        no_listener,
        /// REQs for a transport other than RC, UC and XRC.
        unsupported_transport,
        /// REQs and LAPs with a path that the port cannot use.
        invalid_path,
        /// REQs and REPs that named the QP of another connection.
        stale,
        /// Requests refused because their listener had too many half-open or queued.
        listener_full,
        /// Messages dropped because their inbox, or their id's queue of events, was full.
        inbox_full,
        /// Requests dropped, and refusals and repeats not sent, because the send queue was full.
        send_queue_full,
        /// Messages whose sender we found no way back to.
        unroutable,
        /// Messages dropped because they had waited too long behind those.
        overdue,
        /// Datagrams that were no connection management message.
        malformed,
        /// Messages for no id, or for an id in another state.
        unexpected,
        /// Messages dropped for lack of memory.
        no_memory,
        /// Messages that could not be posted.
        send_failed,
        /// Messages that the peer never answered.
        timed_out,
        /// Messages that waited for room in their destination's window.
        paced,
        /// Address handles made.
        handles_created,
        /// Ids made.
        ids_created,
        /// Ids whose memory has been freed.
        ids_freed,
    }
}

pub(super) static COUNTERS: Counters = Counters::new();

/// The directories of a port in sysfs, numbered as in `settings.c`.
#[derive(Clone, Copy)]
pub(super) enum Group {
    Sent,
    Retried,
    Received,
    Duplicate,
}

/// One counter for each group and kind of message.
#[derive(Default)]
pub(super) struct Traffic([[Counter; Kind::ALL.len()]; 4]);

impl Traffic {
    pub(super) fn get(&self, group: u8, kind: u8) -> Option<&Counter> {
        self.0.get(usize::from(group))?.get(usize::from(kind))
    }

    pub(super) fn count(&self, group: Group, kind: Kind) {
        if let Some(counter) = self.get(group as u8, kind as u8) {
            counter.inc();
        }
    }
}
