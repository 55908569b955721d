// SPDX-License-Identifier: GPL-2.0

//! An RDMAP stream: the data path of one connected queue pair.
//!
//! A stream holds no reference to memory. Each piece of each segment is checked against its STag
//! when it is copied, so invalidation and deregistration take effect at once. Only the
//! [`Spool`] allocates after [`Stream::new`], and the stream survives if it cannot.

mod acknowledged;
mod backlog;
mod cursor;
mod receive;
mod send;

use super::{
    atomic::Atomic,
    ddp::{
        Full,
        RawHeader,
        Segment, //
    },
    deframer::{
        Ahead,
        Consumer,
        Deframer,
        Pause,
        Spool, //
    },
    window::Binding,
    work::{
        Buffers,
        BuffersFor, //
    }, //
};
use crate::protocol::{
    ddp::{
        Place,
        Read,
        FIRST_MSN, //
    },
    fifo::Fifo,
    fpdu::{
        Crc32c,
        Framer, //
    },
    grant::{
        Access,
        Denied,
        Extent,
        Invalidator, //
    },
    negotiate::{
        Agreement,
        Role,
        Rtr, //
    },
    terminate::{
        Cause,
        Class,
        Terminate, //
    },
    work::{
        Completion,
        Opcode,
        Receive,
        SendRequest,
        Sge,
        Status, //
    }, //
};
use core::{
    mem::swap,
    ops::DerefMut, //
};

pub(crate) use acknowledged::Settings;
pub(crate) use backlog::{
    Backlog,
    Bytes, //
};
pub(crate) use cursor::Fpdu;
pub(crate) use send::{
    carry_out_locally,
    Progress, //
};

/// The most requests that may run ahead of unanswered Reads. Their completions have to wait in
/// line.
const RUN_AHEAD: usize = 16;
/// Reads in flight that can each have as many elements as their queue pair allows.
const SCATTERED_READS: usize = 8;
/// Bytes of a backlog that are placed in one call.
const REPLAY_BUDGET: usize = 64 << 10;

/// Registered memory. An access stays within the part that has been granted.
pub(crate) trait Pages {
    fn write(&self, offset: usize, from: &[u8]);
    /// Whether the 64-bit word at `offset` is aligned in memory.
    fn is_aligned(&self, offset: usize) -> bool;
    /// Changes the native 64-bit word at `offset` in one step, for CPUs too, and returns its old
    /// value. It fails if the word is not aligned in memory.
    fn update(&self, offset: usize, change: impl Fn(u64) -> u64) -> Option<u64>;
}

/// The registered memory of the queue pair's protection domain.
pub(crate) trait Memory {
    type Pages: Pages;

    /// Checks an access to `len` bytes at `place`, and keeps it valid while `then` runs, which gets
    /// the memory and the offset of `place` in it.
    fn access<T>(
        &self,
        place: Place,
        len: usize,
        access: Access,
        then: impl FnOnce(&Self::Pages, usize) -> T,
    ) -> Result<T, Denied>;
    fn bind(&self, binding: &Binding) -> Result<(), Denied>;
    fn register(&self, extent: Extent) -> Result<(), Denied>;
    fn invalidate(&self, stag: u32, by: Invalidator) -> Result<(), Denied>;
}

/// A completion queue was full.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Overflow;

/// The queues of the queue pair around a stream.
pub(crate) trait Queues {
    fn next_send(&mut self, buffers: &mut Buffers) -> Option<SendRequest>;
    /// Reads the request that is `ahead` places behind the next, and leaves it on the queue.
    fn peek_send(&mut self, ahead: u32, buffers: &mut Buffers) -> Option<SendRequest>;
    /// Takes the next request off the queue without reading it, unless it has to wait.
    fn skip_send(&mut self) -> bool {
        self.next_send(&mut <BuffersFor>::default()).is_some()
    }
    fn next_receive(&mut self, buffers: &mut Buffers) -> Option<Receive>;
    fn complete(&mut self, completion: &Completion) -> Result<(), Overflow>;
}

/// Provides a stream's two queues, its buffers and its spool.
pub(crate) trait Storage {
    type Slots<T>: DerefMut<Target = [T]>;
    type Buffers: DerefMut<Target = Buffers>;
    type Spool: Spool;
    type Boxed<T>: DerefMut<Target = T>;

    fn boxed<T>(value: T) -> Option<Self::Boxed<T>>;
    fn slots<T: Clone + Default>(count: usize) -> Option<Self::Slots<T>>;
    /// Returns buffers for at least `elements`, or for the most that a request can have.
    fn buffers(elements: usize) -> Option<Self::Buffers>;
}

/// Why an FPDU was not sent.
#[derive(Clone, Copy, Debug)]
pub(crate) enum Unsent {
    Full,
    Denied(Denied),
}

impl From<Full> for Unsent {
    fn from(_: Full) -> Self {
        Self::Full
    }
}

/// The transport's send side.
pub(crate) trait Wire<M: Memory> {
    /// The payload bytes in a TCP segment.
    fn mss(&self) -> usize;
    /// The bytes that are left of the segment in which the next FPDU will start.
    fn room(&mut self) -> Result<usize, Full>;
    /// Leaves that segment short, so that the next FPDU starts another.
    fn start_segment(&mut self) -> Result<(), Full>;
    /// Calls [`Fpdu::emit`] on a new record, and keeps that only if it succeeds.
    fn send(&mut self, fpdu: &Fpdu<'_>, memory: &M) -> Result<Framer, Unsent>;
}

/// What ends a stream.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Fault {
    /// We refuse what the peer sent.
    Refused(Cause),
    /// A work request of our own consumer's is wrong.
    BadRequest,
    /// Our consumer has posted a Send with immediate data, to which the peer has not agreed.
    NotAgreed,
    /// Our consumer's library has posted inline bytes without their length.
    WithoutLength,
    /// A completion was lost.
    Overflow,
    /// The peer has posted no receive within the time that `rnr_retry` allows.
    NotReady,
    /// The peer sent a Terminate.
    Terminated(Cause),
}

impl From<Cause> for Fault {
    fn from(cause: Cause) -> Self {
        Self::Refused(cause)
    }
}

impl From<Overflow> for Fault {
    fn from(_: Overflow) -> Self {
        Self::Overflow
    }
}

/// RDMAP messages other than Terminates, and the bytes of their payloads.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(crate) struct Traffic {
    pub(crate) messages: u64,
    pub(crate) bytes: u64,
}

/// A request that has been sent, and awaits an answer or has to complete after one that does.
#[derive(Clone, Copy, Default)]
struct Issued {
    completion: Completion,
    signalled: bool,
    /// It is the RTR message, of which the consumer knows nothing.
    internal: bool,
    /// The place to which the peer sends its response, and whether to invalidate that afterwards.
    sink: Option<Place>,
    invalidate: bool,
    /// The response belongs in the elements at the front of [`Ledger::sinks`] instead.
    is_scattered: bool,
    is_atomic: bool,
    /// Of a request that awaits an answer. An atomic has it as its request identifier too.
    msn: u32,
}

/// A request of the peer's that we have yet to answer.
#[derive(Clone, Copy)]
enum Asked {
    Read(Read),
    Atomic {
        id: u32,
        target: Place,
        atomic: Atomic,
    },
    /// An atomic that has been executed, and whose response has found no room yet.
    Executed {
        id: u32,
        original: u64,
    },
}

impl Default for Asked {
    fn default() -> Self {
        Self::Read(Read::default())
    }
}

/// Whether a stream may send yet.
#[derive(Clone, Copy, PartialEq, Eq)]
enum Opening {
    Open,
    /// A responder sends nothing until the initiator has.
    AwaitsInitiator,
    /// The responder has yet to answer our ready-to-receive Read. See [`Stream::prompt`].
    AwaitsResponder,
}

/// What a Terminate of ours is about.
#[derive(Clone, Copy)]
enum Culprit {
    Nothing,
    /// The deframer's last header.
    Segment,
    /// The oldest request of the peer's that we have yet to answer.
    Request,
}

/// The state that the two directions share.
struct Ledger<S: Storage> {
    /// Oldest first. The front always awaits an answer.
    issued: Fifo<S::Slots<Issued>>,
    /// How many of `issued` await an answer.
    reads: u16,
    /// What is still to be filled of the elements of the scattered ones. A Read Request names one
    /// sink, but responses come in order, so they can be scattered without the peer's help.
    sinks: Fifo<S::Slots<Sge>>,
    asked: Fifo<S::Slots<Asked>>,
    opening: Opening,
    /// What ends the stream once `asked` has been answered. Nothing more is received until then.
    pending_fault: Option<Fault>,
    culprit: Culprit,
    /// How the requests in progress end, if the stream ends now.
    send_status: Status,
    receive_status: Status,
}

/// The most elements that a queue pair's requests can have.
#[derive(Clone, Copy)]
pub(crate) struct Elements {
    /// Those that fit a slot of each ring.
    pub(crate) send: usize,
    pub(crate) receive: usize,
    /// Those that the consumer has asked for on its send queue.
    pub(crate) read: usize,
}

/// One connection's data path.
pub(crate) struct Stream<S: Storage> {
    ledger: Ledger<S>,
    sender: send::Sender<S>,
    deframer: Deframer<S::Spool>,
    receiver: receive::Receiver<S>,
    /// Only a queue pair that is connected by hand has it.
    acks: Option<S::Boxed<acknowledged::Acks>>,
}

impl<S: Storage> Stream<S> {
    /// Returns `None` if there is no memory.
    pub(crate) fn new(terms: &Agreement, elements: Elements, crc32c: Crc32c) -> Option<Self> {
        let (sends, receives) = (S::buffers(elements.send)?, S::buffers(elements.receive)?);
        let (ird, ord) = (terms.depths.ird, usize::from(terms.depths.ord));
        // Many connections never read, and have an ORD of 1 only for the ready-to-receive message.
        let issued = ord + RUN_AHEAD.min(3 * ord);
        let sinks = match elements.read {
            0 | 1 => 0,
            each => each * ord.min(SCATTERED_READS),
        };
        let (opening, rtr_to_send) = match terms.role {
            Role::Initiator(rtr @ Some(Rtr::Read)) => (Opening::AwaitsResponder, rtr),
            Role::Initiator(rtr) => (Opening::Open, rtr),
            Role::Responder(_) => (Opening::AwaitsInitiator, None),
        };
        let empty_send_due = terms.role == Role::Responder(Some(Rtr::Send));
        Some(Self {
            ledger: Ledger {
                issued: Fifo::new(S::slots(issued)?),
                reads: 0,
                sinks: Fifo::new(S::slots(sinks)?),
                asked: Fifo::new(S::slots(usize::from(ird))?),
                opening,
                pending_fault: None,
                culprit: Culprit::Nothing,
                send_status: Status::Flushed,
                receive_status: Status::Flushed,
            },
            sender: send::Sender::new(
                Framer::new(terms.framing, crc32c),
                terms,
                rtr_to_send,
                sends,
            ),
            deframer: Deframer::new(terms.framing, crc32c),
            receiver: receive::Receiver::new(empty_send_due, terms.extensions, receives),
            acks: None,
        })
    }

    /// Sends what is ready. After an error only [`Self::terminate`] and [`Self::flush`] are left.
    #[inline]
    pub(crate) fn transmit<M: Memory>(
        &mut self,
        queues: &mut impl Queues,
        memory: &M,
        wire: &mut impl Wire<M>,
    ) -> Result<Progress, Fault> {
        match self.acks {
            None => self.sender.transmit(&mut self.ledger, queues, memory, wire),
            Some(_) => self.transmit_acknowledged(queues, memory, wire),
        }
    }

    /// Takes the peer's next bytes off the front of `input`. After a pause the rest has to be
    /// offered again. An error is as final as one of [`Self::transmit`].
    ///
    /// With a `backlog`, which must then be given each time until it is finished, a message that
    /// finds no receive goes there, and so do later requests. [`Pause::NotReady`] then asks for
    /// room.
    #[inline]
    pub(crate) fn receive<B: Bytes>(
        &mut self,
        queues: &mut impl Queues,
        memory: &impl Memory,
        input: &mut &[u8],
        ahead: &impl Ahead,
        backlog: Option<&mut Backlog<B>>,
    ) -> Result<Option<Pause>, Fault> {
        if self.ledger.pending_fault.is_some() {
            *input = &[];
        }
        let placer = &mut self.receiver.placer(&mut self.ledger, queues, memory);
        let (deframer, sender) = (&mut self.deframer, &mut self.sender);
        let result = match (backlog, &mut self.acks) {
            (None, None) => deframer.feed(input, ahead, placer),
            (Some(backlog), None) => Self::sort(deframer, input, ahead, placer, backlog),
            (_, Some(acks)) => acks.feed(deframer, input, ahead, placer, sender),
        };
        result.or_else(|fault| self.refuse(fault, input))
    }

    #[cold]
    #[inline(never)]
    fn sort(
        deframer: &mut Deframer<S::Spool>,
        input: &mut &[u8],
        ahead: &impl Ahead,
        placer: &mut impl Consumer<Error = Fault>,
        backlog: &mut Backlog<impl Bytes>,
    ) -> Result<Option<Pause>, Fault> {
        deframer.feed(input, ahead, &mut backlog::Sorter { placer, backlog })
    }

    /// Handles some of what is in `backlog`, and returns whether a message there waits for a
    /// receive.
    #[cold]
    #[inline(never)]
    pub(crate) fn replay<B: Bytes>(
        &mut self,
        queues: &mut impl Queues,
        memory: &impl Memory,
        backlog: &mut Backlog<B>,
    ) -> Result<bool, Fault> {
        let (mut done, mut pause) = (0, None);
        while pause.is_none() && done < REPLAY_BUDGET && backlog.bytes.len() > 0 {
            let mut input = backlog.bytes.front();
            let offered = input.len();
            if self.ledger.pending_fault.is_some() {
                input = &[];
            }
            // A response may be half placed.
            swap(&mut self.receiver.arriving, &mut backlog.arriving);
            let placer = &mut self.receiver.placer(&mut self.ledger, queues, memory);
            let result = backlog
                .deframer
                .feed(&mut input, &backlog::Unchecked, placer);
            swap(&mut self.receiver.arriving, &mut backlog.arriving);
            pause = result.or_else(|fault| {
                self.deframer.set_culprit(backlog.deframer.culprit());
                self.refuse(fault, &mut input)
            })?;
            let taken = offered - input.len();
            backlog.bytes.pop(taken);
            done += taken;
        }
        Ok(pause.is_some())
    }

    /// Ends the stream for what has been received: now, or once the good requests that came before
    /// it have been answered, so that the peer sees the error on the request that has caused it.
    #[cold]
    fn refuse(&mut self, fault: Fault, input: &mut &[u8]) -> Result<Option<Pause>, Fault> {
        self.ledger.culprit = Culprit::Segment;
        let can_wait = match fault {
            // A peer that exceeds the IRD may not be reading its responses.
            Fault::Refused(Cause::UNTAGGED_NO_BUFFER) => false,
            Fault::Refused(cause) => cause.class() != Class::Fatal,
            _ => fault == Fault::BadRequest,
        };
        if !can_wait || self.ledger.asked.is_empty() {
            return Err(fault);
        }
        (self.ledger.pending_fault, *input) = (Some(fault), &[]);
        Ok(None)
    }

    /// Gives the message that waits for a receive the one that `take` finds, and says if it found
    /// one.
    pub(crate) fn give_receive(
        &mut self,
        take: impl FnOnce(&mut Buffers) -> Option<Receive>,
    ) -> bool {
        self.receiver.receive(take).is_some()
    }

    /// Has the message that waits refused, unless there is a receive when it is offered again.
    pub(crate) fn stop_waiting(&mut self) {
        self.receiver.may_wait = false;
    }

    /// Returns the status of the work request that has caused a [`Fault::BadRequest`].
    pub(crate) fn local_error(&self) -> Status {
        let ledger = &self.ledger;
        let statuses = [ledger.send_status, ledger.receive_status];
        let found = statuses.into_iter().find(|it| *it != Status::Flushed);
        // Otherwise it is a Read whose buffer has gone.
        found.unwrap_or(Status::LocalProtection)
    }

    /// Whether we have sent something that only a peer with RFC 7306 understands.
    pub(crate) fn needs_rfc_7306(&self) -> bool {
        self.sender.has_used_rfc_7306
    }

    /// Whether what has been received calls for a [`Self::transmit`], doorbell or not.
    #[inline]
    pub(crate) fn wants_to_send(&self) -> bool {
        (self.ledger.opening == Opening::Open && self.sender.has_work(&self.ledger))
            || (self.acks.as_ref()).is_some_and(|it| it.has_work(&self.ledger, &self.receiver))
    }

    /// Whether a Read or an atomic of ours is unanswered.
    #[inline]
    pub(crate) fn awaits_response(&self) -> bool {
        self.unanswered() > 0
    }

    /// How many Reads and atomics of ours are unanswered.
    #[inline]
    pub(crate) fn unanswered(&self) -> u16 {
        self.ledger.reads
    }

    /// How many messages other than signals have come since [`Self::take_traffic`].
    #[inline]
    pub(crate) fn received_messages(&self) -> u64 {
        self.receiver.traffic.messages
    }

    /// Whether the payload that has come last was the end of its message.
    #[inline]
    pub(crate) fn is_between_messages(&self) -> bool {
        self.receiver.arriving.ends_message()
    }

    /// What has been sent, and what has been received, since the last call.
    #[inline]
    pub(crate) fn take_traffic(&mut self) -> [Traffic; 2] {
        [self.sender.traffic(), &mut self.receiver.traffic].map(core::mem::take)
    }

    /// Whether both ends have agreed to what goes beyond the RFCs.
    #[inline]
    pub(crate) fn has_extensions(&self) -> bool {
        self.receiver.has_extensions
    }

    /// Whether a responder still waits for the initiator's first FPDU.
    pub(crate) fn is_held(&self) -> bool {
        self.ledger.opening == Opening::AwaitsInitiator
    }

    /// Lets a responder send although the initiator has not.
    pub(crate) fn release(&mut self) {
        self.ledger.opening = Opening::Open;
    }

    /// Whether an initiator still waits for the response to its ready-to-receive message.
    pub(crate) fn awaits_responder(&self) -> bool {
        self.ledger.opening == Opening::AwaitsResponder
    }

    /// Has an empty Write follow a ready-to-receive message that is unanswered.
    ///
    /// If that message reaches siw before its accept has returned, siw reads it only when more
    /// bytes arrive. Requests wait meanwhile, or they could close the window, and then no more
    /// would.
    pub(crate) fn prompt(&mut self) {
        if self.awaits_responder() {
            self.sender.rtr.get_or_insert(Rtr::Write);
        }
    }

    /// The Terminate that tells the peer of `fault`, unless the peer told us.
    pub(crate) fn terminate(&self, fault: Fault) -> Option<Terminate> {
        let (cause, culprit) = match fault {
            Fault::Terminated(_) => return None,
            _ if self.acks.is_some() => return self.terminate_acknowledged(fault),
            // A header that MPA does not vouch for is not worth quoting.
            Fault::Refused(cause @ (Cause::MPA_CRC | Cause::MPA_LENGTH)) => (cause, None),
            Fault::Refused(cause) => (cause, self.culprit()),
            _ => (Cause::LOCAL, None),
        };
        Some(Terminate {
            framer: self.sender.framer(),
            cause,
            culprit,
        })
    }

    fn culprit(&self) -> Option<RawHeader> {
        let asked = match self.ledger.culprit {
            Culprit::Nothing => return None,
            Culprit::Segment => return Some(self.deframer.culprit()),
            Culprit::Request => &self.ledger.asked,
        };
        // CAST: it is at most the IRD.
        let msn = self.receiver.read_msn.0.wrapping_sub(asked.len() as u32);
        let request = match asked.front()? {
            Asked::Read(read) => Segment::ReadRequest { msn, read },
            Asked::Atomic { id, target, atomic } => Segment::AtomicRequest {
                msn,
                id,
                target,
                atomic,
            },
            Asked::Executed { .. } => return None,
        };
        let mut header = RawHeader::EMPTY;
        request.emit(0, true, &mut header).ok().map(|()| header)
    }

    /// Ends the stream: the requests that it has taken off the queues complete in error, in order.
    pub(crate) fn flush(&mut self, queues: &mut impl Queues) {
        self.flush_sends(queues);
        if let Some(id) = self.receiver.buffer_id() {
            let status = self.ledger.receive_status;
            // A full completion queue has its own event, and there is nothing left to stop.
            let _ = queues.complete(&Completion::new(id, Opcode::Receive, status));
        }
    }

    /// Does that for the send queue alone. Only [`Self::replay`] and [`Self::flush`] may follow.
    pub(crate) fn flush_sends(&mut self, queues: &mut impl Queues) {
        self.settle(queues);
        let ledger = &mut self.ledger;
        let mut report = |completion: Completion| {
            // As in `flush`.
            let _ = queues.complete(&completion);
        };
        while let Some(mut issued) = ledger.issued.pop() {
            if issued.completion.status == Status::Success {
                issued.completion.status = Status::Flushed;
            }
            if !issued.internal {
                report(issued.completion);
            }
        }
        if let Some(completion) = self.sender.abandon(ledger.send_status) {
            report(completion);
        }
    }
}

/// Counts the messages of one untagged queue.
#[derive(Clone, Copy)]
struct Msn(u32);

impl Msn {
    const FIRST: Self = Self(FIRST_MSN);

    fn advance(&mut self) {
        self.0 = self.0.wrapping_add(1);
    }
}
