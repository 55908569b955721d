// SPDX-License-Identifier: GPL-2.0

//! A queue pair that is connected by hand. Its state follows `ibv_modify_qp()` and the fate of its
//! requests, and not the life of its connection.

use super::{
    data_path::{
        Connection,
        DataPath, //
    },
    Qp, //
};
use crate::driver::memory::access::MemoryAccess;
use crate::protocol::{
    negotiate::Agreement,
    stream::{
        carry_out_locally,
        Queues,
        Settings, //
    },
    terminate::Terminate,
    work::{
        BuffersFor,
        Status, //
    }, //
};
use rdma_support::{
    prelude::*,
    rdma::QpState,
    sync::disable_bh, //
};

/// What is left of a connection that has ended.
#[derive(Default)]
pub(crate) struct Remains {
    /// See [`Stream::is_unused`](crate::protocol::stream::Stream::is_unused).
    pub(crate) is_unused: bool,
    pub(crate) last_ack: Option<Terminate>,
}

/// No connection has this TID.
const NO_TID: u32 = 0;
/// The most local requests that are carried out with softirqs off. The job does the rest.
const ALONE_BUDGET: usize = 256;

impl Qp {
    /// Moves to RTR or RTS, unless the queue pair has failed meanwhile.
    pub(crate) fn advance(&self, state: QpState, settings: Settings) {
        let data_path = &mut *self.data_path.lock();
        if data_path.state != QpState::Error {
            data_path.state = state;
        }
        if let Some(connection) = &mut data_path.connection {
            connection.stream.configure(settings);
        }
    }

    /// Starts an acknowledged stream on `tid`.
    pub(crate) fn attach(&self, tid: u32, terms: &Agreement, settings: Settings) -> Result {
        let connection = self.new_connection(tid, terms, Some(settings))?;
        let mut data_path = self.data_path.lock();
        if data_path.state == QpState::Error || data_path.connection.is_some() {
            return Err(EINVAL);
        }
        data_path.connection = Some(connection);
        Ok(())
    }

    /// Has the stream receive on `tid`, which is the other end of its own connection.
    pub(crate) fn close_loop(&self, tid: u32) -> Result {
        let mut data_path = self.data_path.lock();
        data_path.connection.as_mut().ok_or(EINVAL)?.rx_tid = tid;
        Ok(())
    }

    /// Parts from the connection. The requests that are not complete stay on the send queue.
    pub(crate) fn detach(&self) -> Remains {
        let mut data_path = self.data_path.lock();
        let Some(connection) = &mut data_path.connection else {
            return Remains::default();
        };
        self.receives.remove_waiter(&mut connection.waiter);
        // A stream that has been used may have a receive, and is kept until that is flushed.
        (connection.tid, connection.rx_tid) = (NO_TID, NO_TID);
        let remains = Remains {
            is_unused: connection.stream.is_unused(),
            last_ack: connection.stream.last_ack(),
        };
        data_path.connection.take_if(|_| remains.is_unused);
        remains
    }

    /// Whether the queue pair has not failed, and has a request that does not wait for its CQ.
    pub(crate) fn has_request(&self) -> bool {
        let data_path = self.data_path.lock();
        let waiting = self.sends.slots.waiting(data_path.next_send.position);
        data_path.state != QpState::Error && waiting != 0 && !data_path.next_send.is_waiting
    }

    /// Completes the requests that need no peer, while there is no connection.
    pub(crate) fn work_alone(self: &Arc<Self>) {
        let data_path = &mut *self.data_path.lock();
        if data_path.state != QpState::Error && self.try_alone(data_path).is_none() {
            self.fail_locked(data_path, None);
        }
    }

    fn try_alone(self: &Arc<Self>, data_path: &mut DataPath) -> Option<()> {
        let (connection, mut queues) = data_path.split(self);
        match connection {
            Some(connection) if connection.tid != NO_TID => return Some(()),
            Some(connection) => connection.stream.catch_up(&mut queues).ok()?,
            None => {}
        }
        let (table, context) = (&self.device.shared.regions, disable_bh());
        let memory = MemoryAccess::new(table, &context, self.accessor, self.receives.domain);
        let buffers = &mut <BuffersFor>::default();
        for _ in 0..ALONE_BUDGET {
            let next = queues
                .peek_send(0, buffers)
                .filter(|it| it.operation.is_local());
            let Some(request) = next.and_then(|_| queues.next_send(buffers)) else {
                return Some(());
            };
            let failure = carry_out_locally(request.operation, &memory).err();
            if request.signalled || failure.is_some() {
                let status = failure.unwrap_or(Status::Success);
                queues.complete(&request.completion(buffers, status)).ok()?;
            }
            if let Some(status) = failure {
                self.device.counters.bad_work_requests.inc();
                self.log_bad_request(status);
                return None;
            }
        }
        self.background.job.schedule(self);
        Some(())
    }

    /// Calls [`Stream::watch`](crate::protocol::stream::Stream::watch).
    pub(crate) fn watch(
        self: &Arc<Self>,
        tid: u32,
        failed: impl FnOnce(Option<Terminate>),
    ) -> bool {
        let is_stuck = self.step(tid, &disable_bh(), failed, |it, _, _| {
            it.stream.watch(now_ms())
        });
        is_stuck.unwrap_or(false)
    }

    /// Fails the oldest request for want of a peer, and the queue pair with it.
    pub(crate) fn give_up(self: &Arc<Self>) {
        let data_path = &mut *self.data_path.lock();
        match data_path.split(self) {
            (Some(connection), _) => connection.stream.give_up(Status::RetryExceeded),
            (None, mut queues) => {
                let mut buffers = <BuffersFor>::default();
                if let Some(request) = queues.take_send(&mut buffers, true) {
                    // A full completion queue has its own event.
                    let _ = queues.complete(&request.completion(&buffers, Status::RetryExceeded));
                }
            }
        }
        self.fail_locked(data_path, None);
    }

    /// Called after each RX_DATA.
    pub(super) fn received_by_hand(self: &Arc<Self>, connection: &mut Connection) {
        if connection.stream.lacks_receive() && !connection.waiter.is_waiting() {
            self.wait_for_receive(connection);
        }
        // The endpoint that has received is not the one that sends.
        if connection.rx_tid != connection.tid && connection.stream.wants_to_send() {
            self.background.job.schedule(self);
        }
    }
}
