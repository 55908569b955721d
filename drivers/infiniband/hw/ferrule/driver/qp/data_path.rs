// SPDX-License-Identifier: GPL-2.0

//! The data path of a queue pair: its stream, run from the doorbell and from softirq.

use super::{
    held::Close,
    wire::KernelStorage,
    Qp, //
};
use crate::{
    driver::{
        memory::access::MemoryAccess,
        queue::{
            backoff,
            byte_queue::ByteQueue,
            ring::Slot,
            waiters::Entry, //
        }, //
    },
    protocol::{
        deframer::Pause,
        negotiate::Agreement,
        rings::{
            self,
            RingOwner, //
        },
        stream::{
            Backlog,
            Elements,
            Fault,
            Overflow,
            Progress,
            Queues,
            Settings,
            Stream, //
        },
        terminate::Terminate,
        work::{
            Buffers,
            Completion,
            RawSge,
            Receive,
            SendRequest, //
        }, //
    }, //
};
use core::mem;
use ferrule::{
    Notes,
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

/// How long a peer may take to answer the ready-to-receive message before it is prompted.
const FIRST_PROMPT_MS: u64 = 100;

/// The state of a queue pair that lasts for one connection.
pub(super) struct Connection {
    /// Calls for any other TID are ignored. A queue pair may be connected again while its old TID
    /// is still closing.
    pub(super) tid: u32,
    /// The same, unless the queue pair is connected to itself. It then receives on this one.
    pub(super) rx_tid: u32,
    terms: Agreement,
    pub(super) stream: Stream<KernelStorage>,
    /// Its place among the receive queue's waiters. This and the rest are for [`super::held`].
    pub(super) waiter: Entry,
    pub(super) backlog: Option<KBox<Backlog<ByteQueue>>>,
    /// The TID, while the adapter keeps bytes for which there is neither a receive nor room.
    pub(super) stalled: Option<Tid>,
    /// The last allocation for the backlog has failed, so only the timer tries again.
    pub(super) is_out_of_memory: bool,
    pub(super) close: Close,
    /// A Read or an atomic has been answered since the last post.
    has_response: bool,
}

/// The next request in the send ring.
#[derive(Default)]
pub(super) struct NextSend {
    pub(super) position: u32,
    /// The request waits because its completion queue is full.
    pub(super) is_waiting: bool,
}

/// The state of a queue pair that the data path uses, under one lock.
pub(super) struct DataPath {
    pub(super) state: QpState,
    pub(super) connection: Option<Connection>,
    pub(super) next_send: NextSend,
    /// The queue pair is being reset or destroyed. It receives nothing more, and raises no events.
    pub(super) is_quiesced: bool,
    pub(super) error_due: Option<QpEvent>,
    pub(super) last_receive_due: bool,
    /// The backlog of a stream that has ended. It can be too large to free with softirqs off.
    pub(super) discarded: Option<KBox<Backlog<ByteQueue>>>,
}

impl DataPath {
    pub(super) fn new() -> Self {
        Self {
            // An iWARP queue pair starts in the state Idle, which verbs call INIT.
            state: QpState::Init,
            connection: None,
            next_send: NextSend::default(),
            is_quiesced: false,
            error_due: None,
            last_receive_due: false,
            discarded: None,
        }
    }

    /// Returns the connection, and the queues on which its stream works.
    #[inline]
    pub(super) fn split<'a>(
        &'a mut self,
        qp: &'a Arc<Qp>,
    ) -> (Option<&'a mut Connection>, QpQueues<'a>) {
        let connection = self.connection.as_mut();
        let queues = QpQueues {
            qp,
            next_send: &mut self.next_send,
            is_quiesced: self.is_quiesced,
            awaits_turn: false,
            found_cq_empty: false,
        };
        (connection, queues)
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

/// The send, receive and completion queues, as a stream uses them.
pub(super) struct QpQueues<'a> {
    qp: &'a Arc<Qp>,
    next_send: &'a mut NextSend,
    pub(super) is_quiesced: bool,
    /// The queue pair is one of its receive queue's waiters, so it may take no receive out of turn.
    awaits_turn: bool,
    /// A completion has found that the process had taken all the earlier ones.
    found_cq_empty: bool,
}

impl QpQueues<'_> {
    /// Takes the next send off the ring, unless its completion would find no room.
    #[inline]
    pub(super) fn take_send(&mut self, buffers: &mut Buffers, flush: bool) -> Option<SendRequest> {
        let qp = self.qp;
        self.take_slot(flush, |slot| qp.decode_send(slot, buffers))
    }

    #[inline(always)]
    fn take_slot<T>(&mut self, flush: bool, read: impl FnOnce(&Slot<'_>) -> T) -> Option<T> {
        if self.qp.send_cq.may_be_full() && self.must_wait(flush) {
            return None;
        }
        self.qp
            .sends
            .slots
            .take(&mut self.next_send.position, |slot| {
                let entry = read(slot);
                rings::mark_unused(slot);
                self.next_send.is_waiting = false;
                entry
            })
    }

    /// Returns whether the next send has to wait for room in the completion queue. It then keeps
    /// its slot, so a program that does not poll gets `ENOMEM` in the end.
    #[cold]
    fn must_wait(&mut self, flush: bool) -> bool {
        let (qp, position) = (self.qp, self.next_send.position);
        let slots = &qp.sends.slots;
        let must_wait = !self.is_quiesced
            && slots.waiting(position) != 0
            && (flush || qp.signals_all || rings::is_signalled(&slots.slot(position)))
            && qp.send_cq.is_full();
        match mem::replace(&mut self.next_send.is_waiting, must_wait) {
            _ if !must_wait => {}
            false => qp.poll_soon(),
            true => qp.poll_again(backoff::WAITING_MS),
        }
        must_wait
    }
}

impl Queues for QpQueues<'_> {
    #[inline]
    fn next_send(&mut self, buffers: &mut Buffers) -> Option<SendRequest> {
        self.take_send(buffers, false)
    }

    #[inline]
    fn peek_send(&mut self, ahead: u32, buffers: &mut Buffers) -> Option<SendRequest> {
        let (slots, position) = (&self.qp.sends.slots, self.next_send.position);
        let slot =
            (ahead < slots.waiting(position)).then(|| slots.slot(position.wrapping_add(ahead)))?;
        Some(self.qp.decode_send(&slot, buffers))
    }

    #[inline]
    fn skip_send(&mut self) -> bool {
        self.take_slot(false, |_| ()).is_some()
    }

    #[inline]
    fn next_receive(&mut self, buffers: &mut Buffers) -> Option<Receive> {
        if self.awaits_turn {
            return None;
        }
        self.qp.receives.take(buffers)
    }

    fn complete(&mut self, completion: &Completion) -> Result<(), Overflow> {
        let qp = self.qp;
        // A shared queue outlives the queue pair, and only a completion gives a process its buffer
        // back.
        let returns_buffer = || {
            completion.opcode.is_receive()
                && qp.receives.is_shared()
                && qp.sends.owner() == RingOwner::Process
        };
        if self.is_quiesced && !returns_buffer() {
            return Ok(());
        }
        let cq = if completion.opcode.is_receive() {
            &qp.receive_cq
        } else {
            &qp.send_cq
        };
        self.found_cq_empty |= cq.push(completion, qp.number.load(Relaxed), &qp.handle)?;
        Ok(())
    }
}

impl Qp {
    #[inline(always)]
    fn decode_send(&self, slot: &Slot<'_>, buffers: &mut Buffers) -> SendRequest {
        let mut request = rings::decode_send(slot, self.sends.owner(), buffers);
        request.signalled |= self.signals_all;
        request
    }

    /// Returns the TID and the terms of the connection, if there is one.
    pub(crate) fn terms(&self) -> Option<(u32, Agreement)> {
        let data_path = self.data_path.lock();
        data_path.connection.as_ref().map(|it| (it.tid, it.terms))
    }

    /// Makes the state for a connection. With `by_hand`, its stream is an acknowledged one.
    pub(super) fn new_connection(
        &self,
        tid: u32,
        terms: &Agreement,
        by_hand: Option<Settings>,
    ) -> Result<Connection> {
        let elements = Elements {
            send: rings::send_room(self.sends.slots.slot_words()) / size_of::<RawSge>(),
            receive: self.receives.elements(),
            read: self.send_elements.into(),
        };
        let mut stream = Stream::new(terms, elements, crc32c).ok_or(ENOMEM)?;
        if let Some(settings) = by_hand {
            stream.make_acknowledged(settings).ok_or(ENOMEM)?;
        }
        Ok(Connection {
            tid,
            rx_tid: tid,
            terms: *terms,
            stream,
            waiter: Entry::new()?,
            backlog: None,
            stalled: None,
            is_out_of_memory: false,
            close: Close::NotBegun,
            has_response: false,
        })
    }

    /// Starts a stream on `tid`, and moves the queue pair to RTS.
    pub(crate) fn start(self: &Arc<Self>, tid: u32, terms: &Agreement) -> Result {
        let connection = self.new_connection(tid, terms, None)?;
        let mut data_path = self.data_path.lock();
        if data_path.state == QpState::Error {
            return Err(EINVAL);
        }
        data_path.state = QpState::ReadyToSend;
        if data_path
            .connection
            .insert(connection)
            .stream
            .awaits_responder()
        {
            self.background.backoff.reset();
            self.background
                .timer
                .reschedule(self, Delta::from_millis(FIRST_PROMPT_MS as i64));
        }
        Ok(())
    }

    /// Sends an empty Write to a peer that has not answered the ready-to-receive message, and
    /// restarts the timer. See [`Stream::prompt`].
    pub(super) fn prompt_peer(self: &Arc<Self>) {
        self.with_stream(|stream| {
            if stream.awaits_responder() {
                stream.prompt();
                let delay = self
                    .background
                    .backoff
                    .idle_ms()
                    .clamp(FIRST_PROMPT_MS, backoff::IDLE_MS);
                self.background
                    .timer
                    .schedule_after(self, Delta::from_millis(delay as i64));
            }
        });
    }

    /// Stops receiving, and suppresses events and completions, ahead of a reset or a destruction.
    pub(super) fn quiesce(&self) {
        let mut data_path = self.data_path.lock();
        data_path.is_quiesced = true;
        let backlog = data_path.connection.as_mut().and_then(|connection| {
            self.receives.remove_waiter(&mut connection.waiter);
            connection.backlog.take()
        });
        drop(data_path);
        drop(backlog);
    }

    /// Returns whether a responder's stream still waits for the initiator's first FPDU.
    pub(crate) fn awaits_initiator(&self) -> bool {
        self.with_stream(|it| it.is_held()).unwrap_or(false)
    }

    /// Lets a responder's stream send although the initiator has not.
    pub(crate) fn stop_awaiting_initiator(&self) {
        self.with_stream(Stream::release);
    }

    /// Calls `then` with the stream, unless that has ended.
    fn with_stream<T>(&self, then: impl FnOnce(&mut Stream<KernelStorage>) -> T) -> Option<T> {
        let mut data_path = self.data_path.lock();
        data_path.connection.as_mut().map(|it| then(&mut it.stream))
    }

    /// Runs `step` under the lock, if the connection on `tid` is still there.
    ///
    /// If `step` fails, `failed` gets the Terminate for the peer, and then the queue pair is
    /// flushed. In that order the Terminate is queued before the consumer can react by
    /// disconnecting.
    #[inline]
    pub(super) fn step<T>(
        self: &Arc<Self>,
        tid: u32,
        context: &BhDisabled,
        failed: impl FnOnce(Option<Terminate>),
        step: impl FnOnce(&mut Connection, &mut QpQueues<'_>, &MemoryAccess<'_>) -> Result<T, Fault>,
    ) -> Option<T> {
        let data_path = &mut *context.lock(&self.data_path);
        let (connection, mut queues) = data_path.split(self);
        let connection = connection.filter(|it| it.tid == tid || it.rx_tid == tid)?;
        queues.awaits_turn = connection.waiter.is_waiting();
        let result = {
            let table = &self.device.shared.regions;
            let memory = MemoryAccess::new(table, context, self.accessor, self.receives.domain);
            step(connection, &mut queues, &memory)
        };
        let stream = &mut connection.stream;
        self.device.traffic.add(stream.take_traffic());
        let fault = match result {
            Ok(result) => return Some(result),
            Err(fault) => fault,
        };
        failed(stream.terminate(fault));
        let event = self.report_fault(connection, fault);
        self.fail_locked(data_path, event);
        None
    }

    /// Sends the requests and the responses that are ready. `is_post` if the consumer is the caller.
    pub(crate) fn transmit(
        self: &Arc<Self>,
        tid: u32,
        tx: &mut TxData<'_>,
        is_post: bool,
        failed: impl FnOnce(Option<Terminate>),
    ) {
        let progress = self.step(tid, tx.context(), failed, |connection, queues, memory| {
            if connection.close == Close::Reported || connection.tid != tid {
                return Ok(Progress::Idle);
            }
            let progress = connection.stream.transmit(queues, memory, tx)?;
            if is_post {
                // A process that takes each completion before it posts again is waiting for them.
                // One that has armed a CQ can sleep without another call to this driver.
                let may_sleep = self.send_cq.is_awaited() || self.receive_cq.is_awaited();
                let is_done =
                    connection.stream.take_run_start() | mem::take(&mut connection.has_response);
                let has_waited = is_done && self.send_cq.is_polled();
                tx.mark_as_post(queues.found_cq_empty || has_waited, may_sleep);
            }
            // If a Read has just been sent, its response will arrive behind the held messages that
            // TCP still has. The job then has to move those to the backlog.
            Ok(match connection.needs_room() {
                true => Progress::Yielded,
                false => progress,
            })
        });
        if progress == Some(Progress::Yielded) {
            self.background.job.schedule(self);
        }
    }

    /// Places the bytes that have arrived on `tid`. Returns why it has left any with the adapter.
    pub(crate) fn receive(
        self: &Arc<Self>,
        tid: &Tid,
        rx: &mut RxData<'_>,
        failed: impl FnOnce(Option<Terminate>),
    ) -> Option<Pause> {
        let context = rx.context();
        let pause = self.step(tid.id(), context, failed, |connection, queues, memory| {
            let mut pause = None;
            if queues.is_quiesced {
                return Ok(None);
            }
            let unanswered = connection.stream.unanswered();
            if connection.backlog.is_some() {
                self.replay(connection, queues, memory)?;
            }
            while pause.is_none() && rx.remaining() > 0 {
                let (mut bytes, behind) = rx.look();
                let (offered, backlog) = (bytes.len(), connection.backlog.as_deref_mut());
                let stream = &mut connection.stream;
                pause = stream.receive(queues, memory, &mut bytes, &behind, backlog)?;
                let taken = offered - bytes.len();
                rx.take(taken);
                // The payload is in memory that a CPU cannot read.
                if offered == 0 {
                    break;
                }
            }
            let is_stalled = pause == Some(Pause::NotReady);
            if is_stalled || connection.backlog.is_some() {
                self.hold(connection, is_stalled.then_some(tid));
            }
            if connection.stream.is_acknowledged() {
                self.received_by_hand(connection);
            }
            let stream = &connection.stream;
            // Whether a process has waited for a response shows at its next post.
            let responses = match self.sends.owner() {
                RingOwner::Process => unanswered.saturating_sub(stream.unanswered()),
                RingOwner::Kernel => 0,
            };
            let keeps_run = stream.received_messages() == responses.into();
            connection.has_response |= keeps_run && responses != 0;
            *rx.notes() = Notes {
                // Only a Ferrule has the extensions.
                spares_ack: stream.has_extensions()
                    && pause.is_none()
                    && stream.is_between_messages(),
                keeps_run,
                has_answer: stream.wants_to_send(),
            };
            Ok(pause)
        });
        pause.flatten()
    }
}
