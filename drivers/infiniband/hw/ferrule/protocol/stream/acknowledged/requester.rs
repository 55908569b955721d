// SPDX-License-Identifier: GPL-2.0

//! Our own requests on an acknowledged stream.

use crate::protocol::{
    atomic::ATOMIC_LEN,
    ddp::Signal,
    limits::{
        MIN_RNR_MS,
        RNR_RETRY_FOR_EVER, //
    },
    stream::{
        send::Sender,
        Fault,
        Ledger,
        Overflow,
        Progress,
        Queues,
        Storage, //
    },
    terminate::Cause,
    work::{
        Buffers,
        BuffersFor,
        Completion,
        Operation,
        Receive,
        SendRequest,
        Status, //
    }, //
};
use core::mem;

#[derive(Clone, Copy, Default, PartialEq, Eq)]
enum State {
    #[default]
    Sending,
    /// The peer has no receive. The time counts from the first [`Requester::watch`].
    Paused {
        limit_ms: Option<u32>,
        since_ms: Option<u64>,
    },
    RestartDue,
}

/// Requests are numbered in order, except for local ones. Those from `retired` on are still on the
/// send queue, and `retired <= acked <= sent <= taken`, in numbers that wrap.
#[derive(Default)]
pub(super) struct Requester {
    retired: u32,
    /// The peer has carried out those before it, or has accepted them if they are answered.
    acked: u32,
    /// Those before it have been sent in full.
    sent: u32,
    /// Those before it have been given to the sender.
    taken: u32,
    state: State,
    /// The [`outcome`] of the oldest request, if that need not be read again.
    oldest: Option<(Completion, bool)>,
    /// The next request is a local one, and waits until all before it are complete.
    is_fenced: bool,
    /// The next request is wrong, and fails when all before it are complete.
    failure: Option<(Status, Fault)>,
    /// `retired` at the last [`Self::watch`].
    watched: u32,
    pub(super) is_used: bool,
    /// The number after that of the last request that has asked for a completion.
    signalled: u32,
    /// A request has asked for a completion when no earlier one was still due.
    pub(super) starts_run: bool,
}

/// Returns the number of the oldest Read or atomic that awaits its response.
pub(super) fn oldest_unanswered<S: Storage>(ledger: &Ledger<S>) -> Option<u32> {
    // CAST: `Window` has made the number the request's id.
    ledger.issued.front().map(|it| it.completion.id as u32)
}

/// Returns how a request completes if it succeeds, and whether it has asked for that.
#[inline]
fn outcome(request: &SendRequest, buffers: &Buffers) -> (Completion, bool) {
    let mut completion = request.completion(buffers, Status::Success);
    if let Operation::Atomic { .. } = request.operation {
        completion.len = ATOMIC_LEN as u32;
    }
    (completion, request.signalled)
}

/// Returns the time for which InfiniBand's code for an RNR timer stands.
fn rnr_timer_us(code: u8) -> u32 {
    let code = if code == 0 { 32 } else { code.max(2) };
    (10 * (2 + u32::from(code & 1))) << (code / 2 - 1)
}

impl Requester {
    pub(super) fn is_restart_due(&self) -> bool {
        self.state == State::RestartDue
    }

    pub(super) fn is_paused(&self) -> bool {
        matches!(self.state, State::Paused { .. })
    }

    pub(super) fn awaits_peer(&self) -> bool {
        self.taken != self.retired || self.state != State::Sending
    }

    pub(super) fn has_work(&self) -> bool {
        self.taken == self.retired && (self.is_fenced || self.failure.is_some())
    }

    pub(super) fn sent_signal(&mut self, signal: Signal) {
        if signal == Signal::Restart {
            self.state = State::Sending;
        }
    }

    /// Takes the oldest request off the send queue, unless its completion queue is full.
    #[inline(always)]
    fn retire(&mut self, queues: &mut impl Queues, status: Status) -> Result<bool, Overflow> {
        let taken = match self.oldest.take() {
            Some(known) => queues.skip_send().then_some(known),
            None => {
                let buffers = &mut <BuffersFor>::default();
                queues.next_send(buffers).map(|it| outcome(&it, buffers))
            }
        };
        let Some((completion, is_signalled)) = taken else {
            return Ok(false);
        };
        self.retired = self.retired.wrapping_add(1);
        if is_signalled || status != Status::Success {
            queues.complete(&Completion {
                status,
                ..completion
            })?;
        }
        Ok(true)
    }

    /// Completes the requests that are done, as far as their completion queue has room.
    #[inline]
    pub(super) fn complete<S: Storage>(
        &mut self,
        ledger: &Ledger<S>,
        queues: &mut impl Queues,
    ) -> Result<(), Overflow> {
        let unanswered = oldest_unanswered(ledger);
        while self.retired != self.acked
            && Some(self.retired) != unanswered
            && self.retire(queues, Status::Success)?
        {}
        Ok(())
    }

    /// Takes the peer's word that it has carried out the requests before `done`.
    pub(super) fn acknowledge<S: Storage>(
        &mut self,
        done: u32,
        ledger: &Ledger<S>,
        queues: &mut impl Queues,
    ) -> Result<(), Fault> {
        if done.wrapping_sub(self.acked) > self.sent.wrapping_sub(self.acked) {
            return Err(Cause::UNTAGGED_MSN.into());
        }
        self.is_used |= mem::replace(&mut self.acked, done) != done;
        Ok(self.complete(ledger, queues)?)
    }

    /// A response also shows that the requests before its own have been carried out.
    pub(super) fn answered<S: Storage>(
        &mut self,
        number: u32,
        ledger: &Ledger<S>,
        queues: &mut impl Queues,
    ) -> Result<(), Fault> {
        let done = match self.is_acked(number) {
            true => self.acked,
            false => number.wrapping_add(1),
        };
        self.acknowledge(done, ledger, queues)
    }

    fn is_acked(&self, number: u32) -> bool {
        number.wrapping_sub(self.retired) < self.acked.wrapping_sub(self.retired)
    }

    /// The peer has dropped all that it has not acknowledged.
    pub(super) fn pause<S: Storage>(
        &mut self,
        timer: u8,
        rnr_retry: u8,
        ledger: &mut Ledger<S>,
        sender: &mut Sender<S>,
    ) -> Result<(), Fault> {
        let owes_response = oldest_unanswered(ledger).is_some_and(|it| self.is_acked(it));
        // A request that we have found wrong may have been sent in part.
        if owes_response || (self.taken == self.acked && self.failure.is_none()) {
            return Err(Cause::RDMAP_BROKEN_STREAM.into());
        }
        if rnr_retry == 0 {
            ledger.send_status = Status::RnrRetryExceeded;
            return Err(Fault::NotReady);
        }
        sender.rewind();
        ledger.issued.clear();
        ledger.sinks.clear();
        ledger.reads = 0;
        (self.taken, self.sent) = (self.acked, self.acked);
        (self.is_fenced, self.failure) = (false, None);
        let asked_ms = u32::from(rnr_retry) * rnr_timer_us(timer) / 1000;
        self.state = State::Paused {
            limit_ms: (rnr_retry < RNR_RETRY_FOR_EVER).then_some(asked_ms.max(MIN_RNR_MS)),
            since_ms: None,
        };
        Ok(())
    }

    pub(super) fn resume(&mut self) -> Result<(), Cause> {
        match mem::replace(&mut self.state, State::RestartDue) {
            State::Paused { .. } => Ok(()),
            _ => Err(Cause::RDMAP_BROKEN_STREAM),
        }
    }

    /// Completes what has waited for room in its completion queue, and then fails a wrong request.
    pub(super) fn catch_up<S: Storage>(
        &mut self,
        ledger: &mut Ledger<S>,
        queues: &mut impl Queues,
    ) -> Result<(), Fault> {
        self.complete(ledger, queues)?;
        match self.failure.filter(|_| self.taken == self.retired) {
            Some((status, fault)) => {
                ledger.send_status = status;
                Err(fault)
            }
            None => Ok(()),
        }
    }

    /// Notes how far the sender has come, and puts off the failure of a request that is not the
    /// oldest.
    pub(super) fn transmitted<S: Storage>(
        &mut self,
        result: Result<Progress, Fault>,
        ledger: &mut Ledger<S>,
        sender: &mut Sender<S>,
    ) -> Result<Progress, Fault> {
        let is_unfinished = sender.request.is_some_and(|it| !it.operation.is_local());
        self.sent = self.taken.wrapping_sub(is_unfinished.into());
        match result {
            Err(fault) if ledger.send_status != Status::Flushed && self.sent != self.retired => {
                let status = mem::replace(&mut ledger.send_status, Status::Flushed);
                (self.failure, self.taken) = (Some((status, fault)), self.sent);
                sender.rewind();
                Ok(Progress::Yielded)
            }
            result => result,
        }
    }

    pub(super) fn watch<S: Storage>(
        &mut self,
        now_ms: u64,
        ledger: &mut Ledger<S>,
    ) -> Result<bool, Fault> {
        if let State::Paused { limit_ms, since_ms } = &mut self.state {
            let waited_ms = now_ms.saturating_sub(*since_ms.get_or_insert(now_ms));
            if limit_ms.is_some_and(|limit| waited_ms >= limit.into()) {
                ledger.send_status = Status::RnrRetryExceeded;
                return Err(Fault::NotReady);
            }
        }
        Ok(mem::replace(&mut self.watched, self.retired) == self.retired)
    }

    /// Leaves the stream nothing to flush, except for a local request that it has begun.
    pub(super) fn settle<S: Storage>(
        &mut self,
        ledger: &mut Ledger<S>,
        sender: &mut Sender<S>,
        queues: &mut impl Queues,
    ) {
        // A full completion queue has its own event, and there is nothing left to stop.
        let _ = self.complete(ledger, queues);
        let of_response = ledger.issued.front().map(|it| it.completion.status);
        let status = of_response.filter(|it| *it != Status::Success);
        let status = status.unwrap_or(ledger.send_status);
        ledger.issued.clear();
        sender.request.take_if(|it| !it.operation.is_local());
        if status != Status::Flushed && sender.request.is_none() {
            let _ = self.retire(queues, status);
        }
    }
}

/// The send queue as the sender sees it: its requests stay where they are, and do not complete.
pub(super) struct Window<'a, Q> {
    pub(super) requester: &'a mut Requester,
    pub(super) queues: &'a mut Q,
}

impl<Q: Queues> Queues for Window<'_, Q> {
    fn next_send(&mut self, buffers: &mut Buffers) -> Option<SendRequest> {
        let requester = &mut *self.requester;
        if requester.state != State::Sending || requester.failure.is_some() {
            return None;
        }
        let ahead = requester.taken.wrapping_sub(requester.retired);
        requester.is_fenced = false;
        let request = self.queues.peek_send(ahead, buffers)?;
        if !request.operation.is_local() {
            let id = requester.taken.into();
            requester.taken = requester.taken.wrapping_add(1);
            if ahead == 0 {
                requester.oldest = Some(outcome(&request, buffers));
            }
            if request.signalled {
                let last = mem::replace(&mut requester.signalled, requester.taken);
                requester.starts_run |=
                    !(1..=ahead).contains(&last.wrapping_sub(requester.retired));
            }
            let signalled = false;
            return Some(SendRequest {
                id,
                signalled,
                ..request
            });
        }
        // A local request must not be done twice, so none may be before it that is sent again.
        requester.is_fenced = ahead != 0;
        if requester.is_fenced {
            return None;
        }
        requester.oldest = None;
        let mut request = self.queues.next_send(buffers)?;
        // A process can have changed it since.
        if !request.operation.is_local() {
            request.operation = Operation::Malformed;
        }
        Some(request)
    }

    fn peek_send(&mut self, ahead: u32, buffers: &mut Buffers) -> Option<SendRequest> {
        self.queues.peek_send(ahead, buffers)
    }

    fn next_receive(&mut self, buffers: &mut Buffers) -> Option<Receive> {
        self.queues.next_receive(buffers)
    }

    fn complete(&mut self, completion: &Completion) -> Result<(), Overflow> {
        self.queues.complete(completion)
    }
}
