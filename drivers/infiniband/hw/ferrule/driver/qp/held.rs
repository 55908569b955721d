// SPDX-License-Identifier: GPL-2.0

//! Messages that have found no receive.
//!
//! Such a message makes its queue pair one of the receive queue's waiters. Its job then
//! allocates a [`Backlog`], to which the message and the requests behind it are moved from TCP, so
//! that a response or a Terminate further on is still seen. When the backlog has reached its limit,
//! the rest stays with TCP, whose window closes.

use super::{
    data_path::{
        Connection, //
        QpQueues,
    },
    Qp, //
};
use crate::{
    driver::{
        device::parameters::receive_wait_limit_ms,
        memory::access::MemoryAccess,
        queue::{
            backoff,
            byte_queue::{
                ByteQueue,
                NewChunk, //
            },
            waiters::Waiter, //
        }, //
    },
    protocol::{
        limits::{
            BACKLOG,
            BACKLOG_BEFORE_RESPONSE,
            CLOSE_BEHIND_BACKLOG_MS, //
        },
        stream::{
            Backlog,
            Bytes,
            Fault, //
        }, //
    }, //
};
use ferrule::Tid;
use kernel::page::PAGE_SIZE;
use rdma_support::{
    memcg::AllocMode,
    prelude::*,
    sync::disable_bh, //
};

/// The least and the most bytes by which a backlog grows at a time.
const MIN_GROWTH: usize = 16 << 10;
const MAX_GROWTH: usize = 256 << 10;

/// How far the peer's orderly close has come, if messages were waiting when it began.
///
/// The peer has seen those messages complete, so its close must not drop them.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Close {
    NotBegun,
    /// PEER_CLOSE came at this time. The consumer is told when it has received the messages, or
    /// when it has stopped posting receives.
    Deferred(u64),
    /// The connection is over. The messages can still be received, and nothing can be sent.
    Reported,
}

impl Connection {
    /// Returns the number of bytes in the backlog.
    pub(super) fn backlog_len(&self) -> usize {
        self.backlog.as_ref().map_or(0, |it| it.bytes.len())
    }

    fn add_room(&mut self, chunk: NewChunk) -> Result {
        let new = || {
            KBox::new(
                Backlog::new(ByteQueue::default()),
                GFP_NOWAIT | __GFP_NOWARN,
            )
        };
        let backlog = self.backlog.take().map_or_else(new, Ok)?;
        self.backlog.insert(backlog).bytes.add(chunk);
        Ok(())
    }

    /// Has the adapter offer the bytes that it has kept.
    pub(super) fn unstall(&mut self) {
        self.is_out_of_memory = false;
        self.stalled.take().inspect(Tid::rx_data_ack);
    }

    /// Whether the backlog should take more of the bytes that TCP has.
    #[inline]
    fn wants_room(&self) -> bool {
        let limit = match &self.stalled {
            None => return false,
            // After a FIN, TCP gets no more bytes, so moving the rest takes no more memory in all.
            // The adapter reports the close only once they have been taken.
            Some(tid) if tid.has_fin() => return true,
            Some(_) if self.stream.awaits_response() => BACKLOG_BEFORE_RESPONSE,
            Some(_) => BACKLOG,
        };
        self.backlog_len() < limit
    }

    /// Whether the queue pair's job has to grow the backlog now.
    #[inline]
    pub(super) fn needs_room(&self) -> bool {
        self.wants_room() && !self.is_out_of_memory
    }
}

/// What [`Qp::resume`] has to do after it has released the lock.
#[derive(Default)]
struct Actions {
    /// The bytes of room to add to the backlog.
    growth: usize,
    reports_close: bool,
    wants_to_send: bool,
}

impl Waiter for Qp {
    /// Gives the waiting message a receive, or has it refused if there is none and it `is_overdue`.
    fn take_turn(self: Arc<Self>, is_overdue: bool) {
        let mut data_path = self.data_path.lock();
        let connection = data_path.connection.as_mut();
        let Some(connection) = connection.filter(|it| it.waiter.is_waiting()) else {
            return;
        };
        let stream = &mut connection.stream;
        if !stream.give_receive(|buffers| self.receives.take_in_turn(buffers)) {
            if !is_overdue {
                return;
            }
            let counters = &self.device.counters;
            counters.sends_held_too_long.add(may_wait().into());
            stream.stop_waiting();
        }
        self.receives.remove_waiter(&mut connection.waiter);
        if connection.backlog_len() == 0 {
            connection.unstall();
        }
        drop(data_path);
        self.resume();
    }
}

/// With `receive_wait_ms=0` a message is refused at its first turn, and does not count as held.
fn may_wait() -> bool {
    receive_wait_limit_ms() != Some(0)
}

impl Qp {
    pub(super) fn wait_for_receive(self: &Arc<Self>, connection: &mut Connection) {
        self.device.counters.sends_held.add(may_wait().into());
        self.receives
            .add_waiter(&mut connection.waiter, self.clone());
        self.receive_cq.wake_on_arming(&self.receives);
    }

    /// Places some of the backlog, unless the first message there still waits for a receive.
    #[cold]
    pub(super) fn replay(
        self: &Arc<Self>,
        connection: &mut Connection,
        queues: &mut QpQueues<'_>,
        memory: &MemoryAccess<'_>,
    ) -> Result<(), Fault> {
        let is_waiting = connection.waiter.is_waiting();
        let Some(backlog) = connection.backlog.as_mut().filter(|_| !is_waiting) else {
            return Ok(());
        };
        if connection.stream.replay(queues, memory, backlog)? {
            self.wait_for_receive(connection);
        } else if backlog.is_finished() {
            connection.backlog = None;
            connection.unstall();
        } else if backlog.bytes.len() > 0 {
            self.background.job.schedule(self);
        }
        Ok(())
    }

    /// Called after an RX_DATA that has added to the backlog, or has left bytes with the adapter.
    /// In the second case `stalled` is the TID. Schedules the work that lets the messages go on.
    #[cold]
    pub(super) fn hold(self: &Arc<Self>, connection: &mut Connection, stalled: Option<&Tid>) {
        connection.stalled = stalled.cloned();
        if connection.waiter.is_waiting() {
            self.receives.wake();
        } else if connection.backlog_len() > 0 {
            self.background.job.schedule(self);
        } else if stalled.is_some() {
            self.wait_for_receive(connection);
        }
        if connection.needs_room() {
            self.background.job.schedule(self);
        }
    }

    /// Places held messages, grows the backlog, and reports a close that has waited. It sleeps.
    pub(super) fn resume(self: &Arc<Self>) {
        let tid = self.data_path.lock().connection.as_ref().and_then(|it| {
            // An acknowledged stream holds nothing, but may have to tell its peer of a receive.
            let is_holding =
                it.backlog.is_some() || it.stalled.is_some() || it.stream.is_acknowledged();
            (is_holding || it.close != Close::NotBegun).then_some(it.tid)
        });
        let Some(tid) = tid else {
            return;
        };
        // There is none once the peer's close has been reported.
        let llp = self
            .llp()
            .filter(|it| it.tid().is_some_and(|it| it.id() == tid));
        let failed = |terminate| llp.clone().map_or((), |it| it.stream_failed(terminate));
        let actions = self.step(tid, &disable_bh(), failed, |connection, queues, memory| {
            self.replay(connection, queues, memory)?;
            Ok(self.next_actions(connection))
        });
        let actions = actions.unwrap_or_default();
        if actions.growth > 0 {
            self.grow_backlog(tid, actions.growth);
        }
        let Some(llp) = llp else {
            return;
        };
        if actions.wants_to_send {
            llp.clone().doorbell();
        }
        if actions.reports_close {
            llp.deferred_close();
        }
    }

    fn next_actions(self: &Arc<Self>, connection: &Connection) -> Actions {
        let (len, mut actions) = (connection.backlog_len(), Actions::default());
        actions.wants_to_send = connection.stream.wants_to_send();
        if connection.wants_room() {
            actions.growth = len.clamp(MIN_GROWTH, MAX_GROWTH);
        }
        match connection.close {
            Close::NotBegun => {}
            Close::Deferred(since_ms) => {
                let idle_ms = (now_ms() - since_ms).min(self.receives.idle_ms());
                let has_stopped =
                    connection.waiter.is_waiting() && idle_ms >= CLOSE_BEHIND_BACKLOG_MS;
                actions.reports_close = len == 0 || has_stopped;
                self.poll_again(backoff::WAITING_MS);
            }
            // The job puts the queue pair into the error state.
            Close::Reported if len == 0 => self.background.job.schedule(self),
            Close::Reported => {}
        }
        actions
    }

    /// Adds room for up to `len` bytes to the backlog, which it makes if there is none.
    fn grow_backlog(self: &Arc<Self>, tid: u32, len: usize) {
        let wanted = len.div_ceil(PAGE_SIZE);
        for count in 1..=wanted {
            let chunk = self
                .background
                .account
                .chunk(&self.device, AllocMode::Reclaim);
            let mut data_path = self.data_path.lock();
            let connection = data_path.connection.as_mut();
            let Some(connection) = connection.filter(|it| it.tid == tid && it.stalled.is_some())
            else {
                return;
            };
            connection.is_out_of_memory =
                chunk.and_then(|chunk| connection.add_room(chunk)).is_err();
            if connection.is_out_of_memory && count == 1 {
                return self.poll_again(backoff::WAITING_MS);
            }
            if connection.is_out_of_memory || count == wanted {
                return connection.unstall();
            }
        }
    }

    /// Delays PEER_CLOSE until the held messages have been received. Returns false if there are
    /// none.
    pub(crate) fn defer_close(self: &Arc<Self>, tid: u32) -> bool {
        let mut data_path = self.data_path.lock();
        let connection = data_path.connection.as_mut();
        let Some(connection) = connection.filter(|it| it.tid == tid && it.backlog_len() > 0) else {
            return false;
        };
        connection.close = Close::Deferred(now_ms());
        self.poll_soon();
        true
    }
}
