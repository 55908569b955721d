// SPDX-License-Identifier: GPL-2.0

//! The data path of a queue pair: its stream, run from the doorbell and from softirq.

use super::{
    parameters::receive_wait_ms,
    qp::Qp,
    regions::Regions,
    wire::Heap, //
};
use crate::protocol::{
    deframer::Pause,
    negotiate::Agreement,
    rings::{
        self,
        Owner, //
    },
    stream::{
        Fault,
        Overflow,
        Progress,
        Queues,
        Stream, //
    },
    terminate::{
        Cause,
        Class,
        Terminate, //
    },
    work::{
        Buffers,
        BuffersFor,
        Completion,
        Opcode,
        RawSge,
        Receive,
        SendRequest,
        Status, //
    }, //
};
use core::mem;
use ferrule::{
    RxData,
    Tid,
    TxData, //
};
use rdma_support::{
    crc32::crc32c,
    prelude::*,
    rdma::{
        provider::QpEvent,
        QpState, //
    }, //
};

/// The most requests flushed from one queue with softirqs off. The job does the rest.
const FLUSH_BUDGET: u32 = 4096;

struct Session {
    /// A pair may be connected again while its old TID is still closing.
    tid: u32,
    terms: Agreement,
    stream: Stream<Heap>,
    /// The last message that has found no receive, and when it first did.
    hold: Option<(u32, u64)>,
}

pub(super) struct Executor {
    pub(super) state: QpState,
    session: Option<Session>,
    /// The position of the next request in the send ring.
    next_send: u32,
    /// The pair is being reset or destroyed, which yields no completions and no events.
    silent: bool,
    error_due: Option<QpEvent>,
    last_receive_due: bool,
}

impl Executor {
    pub(super) fn new() -> Self {
        Self {
            // An RNIC's pair starts idle, which verbs call INIT.
            state: QpState::Init,
            session: None,
            next_send: 0,
            silent: false,
            error_due: None,
            last_receive_due: false,
        }
    }

    pub(super) fn connection(&self) -> Option<(u32, Agreement)> {
        self.session.as_ref().map(|it| (it.tid, it.terms))
    }

    pub(super) fn silence(&mut self) {
        self.silent = true;
    }

    /// Moves between the states that come before a connection.
    pub(super) fn prepare(&mut self, state: QpState) -> Result {
        match self.state {
            QpState::Error => return Err(EINVAL),
            QpState::ReadyToSend => {}
            _ => self.state = state,
        }
        Ok(())
    }
}

/// A queue pair's rings and memory, for its stream.
struct Host<'a> {
    qp: &'a Qp,
    next_send: &'a mut u32,
    silent: bool,
}

impl Queues for Host<'_> {
    #[inline]
    fn next_send(&mut self, buffers: &mut Buffers) -> Option<SendRequest> {
        let ring = &self.qp.sends;
        let mut request = ring.slots.take(self.next_send, |slot| {
            rings::decode_send(slot, ring.owner(), buffers)
        })?;
        request.signalled |= self.qp.signals_all;
        Some(request)
    }

    #[inline]
    fn next_receive(&mut self, buffers: &mut Buffers) -> Option<Receive> {
        self.qp.receives.take(buffers)
    }

    fn complete(&mut self, completion: &Completion) -> Result<(), Overflow> {
        let qp = self.qp;
        if self.silent {
            return Ok(());
        }
        let cq = if completion.opcode.is_receive() {
            &qp.receive_cq
        } else {
            &qp.send_cq
        };
        cq.push(completion, qp.number.load(Relaxed), &qp.handle)
    }
}

/// A stream has ended by itself. The pair is flushed, and its endpoint has to close.
pub(super) struct Ended(pub(super) Option<Terminate>);

/// What is left to do after [`Qp::receive`].
#[derive(Default)]
pub(super) struct Received {
    pub(super) wants_to_send: bool,
    /// Why bytes were left with the adapter.
    pub(super) pause: Option<Pause>,
    /// For how long they have been waiting for a receive.
    pub(super) held_ms: u64,
}

impl Qp {
    /// Gives the pair a stream on `tid`.
    pub(super) fn start(&self, tid: u32, terms: &Agreement) -> Result {
        let sends = rings::send_room(self.sends.slots.slot_words()) / size_of::<RawSge>();
        let session = Session {
            tid,
            terms: *terms,
            stream: Stream::new(terms, sends, self.receives.elements(), crc32c).ok_or(ENOMEM)?,
            hold: None,
        };
        let mut executor = self.executor.lock();
        if executor.state == QpState::Error {
            return Err(EINVAL);
        }
        executor.state = QpState::ReadyToSend;
        executor.session = Some(session);
        Ok(())
    }

    /// Calls `then` with the stream, unless that has ended.
    pub(super) fn with_stream<T>(&self, then: impl FnOnce(&mut Stream<Heap>) -> T) -> Option<T> {
        let mut executor = self.executor.lock();
        executor.session.as_mut().map(|it| then(&mut it.stream))
    }

    /// Takes a step of the stream on `tid`, if it is still there. `ended` runs before the flush, so
    /// the endpoint knows of a Terminate by the time that the consumer can react.
    #[inline]
    fn step<T>(
        self: &Arc<Self>,
        tid: u32,
        ended: impl FnOnce(Ended),
        step: impl FnOnce(&mut Session, &mut Host<'_>, &Regions<'_>) -> Result<T, Fault>,
    ) -> Option<T> {
        let mut guard = self.executor.lock();
        let executor = &mut *guard;
        let session = executor.session.as_mut().filter(|it| it.tid == tid)?;
        let mut host = Host {
            qp: self,
            next_send: &mut executor.next_send,
            silent: executor.silent,
        };
        let result = {
            let (tables, rcu) = (&self.device.tables, rcu::read_lock());
            let regions = Regions::new(tables, &rcu, self.accessor, self.receives.domain);
            step(session, &mut host, &regions)
        };
        let stream = &mut session.stream;
        self.device.traffic.add(stream.take_traffic());
        let fault = match result {
            Ok(result) => return Some(result),
            Err(fault) => fault,
        };
        ended(Ended(stream.terminate(fault)));
        let event = self.account(session, fault);
        self.fail_locked(executor, Some(event));
        None
    }

    /// Sends what there is to send.
    pub(super) fn transmit(
        self: &Arc<Self>,
        tid: u32,
        tx: &mut TxData<'_>,
        ended: impl FnOnce(Ended),
    ) {
        let progress = self.step(tid, ended, |session, host, regions| {
            session.stream.transmit(host, regions, tx)
        });
        if progress == Some(Progress::Yielded) {
            self.job.schedule(self);
        }
    }

    /// Places what has arrived.
    pub(super) fn receive(
        self: &Arc<Self>,
        tid: &Tid,
        rx: &mut RxData<'_>,
        ended: impl FnOnce(Ended),
    ) -> Received {
        let received = self.step(tid.id(), ended, |session, host, regions| {
            let mut received = Received::default();
            if session.stream.has_extensions() {
                // The peer is one of us.
                rx.spare_ack();
            }
            while received.pause.is_none() && rx.remaining() > 0 {
                let (mut bytes, behind) = rx.look();
                let offered = bytes.len();
                received.pause = session.stream.receive(host, regions, &mut bytes, &behind)?;
                let taken = offered - bytes.len();
                rx.take(taken);
                match received.pause {
                    Some(Pause::NotReady) => match self.hold(session, tid) {
                        Some(held_ms) => received.held_ms = held_ms,
                        None => received.pause = None,
                    },
                    // The payload is in memory that a CPU cannot read.
                    _ if offered == 0 => break,
                    _ => {}
                }
            }
            received.wants_to_send = session.stream.wants_to_send();
            Ok(received)
        });
        received.unwrap_or_default()
    }

    /// Deals with a message that has found no receive. Returns how long it has waited, if it may
    /// wait on.
    #[cold]
    fn hold(&self, session: &mut Session, tid: &Tid) -> Option<u64> {
        let (message, now) = (session.stream.waiting_message(), now_ms());
        let (limit, counters) = (receive_wait_ms.get().into(), &self.device.counters);
        session.hold.take_if(|hold| hold.0 != message);
        if session.hold.is_none() && limit > 0 {
            counters.sends_held.inc();
        }
        let held_ms = now - session.hold.get_or_insert((message, now)).1;
        if held_ms >= limit {
            counters.sends_held_too_long.add((limit > 0).into());
            session.stream.stop_waiting();
            return None;
        }
        self.receives.waiter.set(tid);
        self.receive_cq.waiter.set(tid);
        Some(held_ms)
    }

    /// Counts and logs a fault, and returns its event.
    #[cold]
    fn account(&self, Session { tid, stream, .. }: &Session, fault: Fault) -> QpEvent {
        let counters = &self.device.counters;
        let (name, number) = (&*self.device.name, self.number.load(Relaxed));
        let hint = match fault {
            Fault::Terminated(Cause::RDMAP_OPCODE) if stream.needs_rfc_7306() => {
                ": the peer lacks immediate data and atomics (RFC 7306)"
            }
            Fault::NotAgreed => ": the peer has not agreed to Send with immediate data",
            Fault::Refused(Cause::UNTAGGED_NO_BUFFER) => {
                ": no receive was posted, or the IRD is exceeded"
            }
            _ => "",
        };
        pr_info_ratelimited!("{name}: QP {number} on TID {tid} ends: {fault:?}{hint}\n");
        match fault {
            Fault::Terminated(_) => counters.terminates_received.inc(),
            Fault::Refused(Cause::MPA_CRC) => counters.crc_errors.inc(),
            Fault::BadRequest | Fault::NotAgreed => counters.bad_work_requests.inc(),
            Fault::Refused(_) | Fault::Overflow => {}
        }
        let class = match fault {
            Fault::Refused(cause) | Fault::Terminated(cause) => cause.class(),
            Fault::BadRequest | Fault::NotAgreed | Fault::Overflow => Class::Fatal,
        };
        match class {
            Class::Access => QpEvent::AccessError,
            Class::Request => QpEvent::RequestError,
            Class::Fatal => QpEvent::Fatal,
        }
    }

    /// Enters the error state, with `event` unless it is there already, and flushes.
    pub(super) fn fail(self: &Arc<Self>, event: Option<QpEvent>) {
        self.fail_locked(&mut self.executor.lock(), event);
    }

    #[cold]
    fn fail_locked(self: &Arc<Self>, executor: &mut Executor, event: Option<QpEvent>) {
        self.doorbell.lock().failed = true;
        if mem::replace(&mut executor.state, QpState::Error) != QpState::Error && !executor.silent {
            executor.error_due = event;
            executor.last_receive_due = self.receives.is_shared();
            if event.is_some() || executor.last_receive_due {
                self.job.schedule(self);
            }
        }
        let mut host = Host {
            qp: self,
            next_send: &mut executor.next_send,
            silent: executor.silent,
        };
        if let Some(session) = &mut executor.session {
            session.stream.flush(&mut host);
        }
        executor.session = None;
        if self.flush_rings(&mut host) {
            self.job.schedule(self);
        }
    }

    /// Returns whether requests may be left: a process can post as fast as we flush.
    fn flush_rings(&self, host: &mut Host<'_>) -> bool {
        // A kernel consumer relies on finding room for the marker of a drain.
        let budget = match self.sends.owner() {
            Owner::Kernel => self.sends.slots.depth().max(self.receives.depth()),
            Owner::Process => FLUSH_BUDGET,
        };
        let mut buffers = <BuffersFor>::default();
        for _ in 0..=budget {
            let send = host
                .next_send(&mut buffers)
                .map(|it| it.completion(&buffers, Status::Flushed));
            let receive = (!self.receives.is_shared())
                .then(|| host.next_receive(&mut buffers))
                .flatten();
            let receive =
                receive.map(|it| Completion::new(it.id, Opcode::Receive, Status::Flushed));
            if send.is_none() && receive.is_none() {
                return false;
            }
            for completion in [send, receive].iter().flatten() {
                // A full completion queue has its own event.
                let _ = host.complete(completion);
            }
        }
        true
    }

    /// Flushes what has been posted since the pair failed, and returns whether it has.
    pub(super) fn flush_if_failed(self: &Arc<Self>) -> bool {
        let mut executor = self.executor.lock();
        let failed = executor.state == QpState::Error;
        if failed {
            self.fail_locked(&mut executor, None);
        }
        failed
    }

    /// Makes a failed pair as good as new. The rings keep their positions, as librxe expects.
    pub(super) fn reset(self: &Arc<Self>) {
        for _ in 0..self.sends.slots.depth().max(self.receives.depth()) / FLUSH_BUDGET {
            self.flush_if_failed();
        }
        let mut executor = self.executor.lock();
        (executor.state, executor.silent) = (QpState::Reset, false);
        self.doorbell.lock().failed = false;
    }

    /// Runs the consumer's event handler, so no lock may be held.
    pub(super) fn raise_events(&self) {
        let mut executor = self.executor.lock();
        let error = executor.error_due.take();
        let last_receive =
            mem::take(&mut executor.last_receive_due).then_some(QpEvent::LastWqeReached);
        drop(executor);
        for event in [error, last_receive].into_iter().flatten() {
            self.handle.raise(event);
        }
    }
}
