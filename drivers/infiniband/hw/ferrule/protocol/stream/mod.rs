// SPDX-License-Identifier: GPL-2.0

//! An RDMAP stream: the data path of one connected queue pair.
//!
//! A stream holds no reference to memory. Each piece of each segment is checked against its STag
//! when it is copied, so invalidation and deregistration take effect at once. Only the
//! [`Spool`] allocates after [`Stream::new`], and the stream survives if it cannot.

mod cursor;
mod receive;
mod send;

use super::{
    atomic::Atomic,
    ddp::Full,
    deframer::{
        Ahead,
        Deframer,
        Pause,
        Spool, //
    },
    window::Binding,
    work::Buffers, //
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
        Terminate, //
    },
    work::{
        Completion,
        Opcode,
        Receive,
        SendRequest,
        Status, //
    }, //
};
use core::ops::DerefMut;

pub(crate) use cursor::Fpdu;
pub(crate) use send::Progress;

/// Requests that may run ahead of unanswered Reads. Their completions have to wait in line.
const RUN_AHEAD: usize = 16;

/// Registered memory. An access stays within the part that has been granted.
pub(crate) trait Pages {
    fn write(&self, offset: usize, from: &[u8]);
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
    fn next_receive(&mut self, buffers: &mut Buffers) -> Option<Receive>;
    fn complete(&mut self, completion: &Completion) -> Result<(), Overflow>;
}

/// Provides a stream's two queues, its buffers and its spool.
pub(crate) trait Storage {
    type Slots<T>: DerefMut<Target = [T]>;
    type Buffers: DerefMut<Target = Buffers>;
    type Spool: Spool;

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
    /// A completion was lost.
    Overflow,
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
    /// Where the response goes, and whether to invalidate that afterwards.
    sink: Option<Place>,
    invalidate: bool,
    /// Of an atomic: its request identifier.
    atomic: Option<u32>,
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

/// The state that the two directions share.
struct Ledger<S: Storage> {
    /// Oldest first. The front always awaits an answer.
    issued: Fifo<S::Slots<Issued>>,
    /// How many of `issued` await an answer.
    reads: u16,
    asked: Fifo<S::Slots<Asked>>,
    /// A responder sends nothing until the initiator has.
    held: bool,
    /// How the requests in progress end, if the stream ends now.
    read_status: Status,
    send_status: Status,
    receive_status: Status,
}

/// One connection's data path.
pub(crate) struct Stream<S: Storage> {
    ledger: Ledger<S>,
    sender: send::Sender<S>,
    deframer: Deframer<S::Spool>,
    receiver: receive::Receiver<S>,
    /// Whether the deframer's last header is what ended the stream.
    refused_segment: bool,
}

impl<S: Storage> Stream<S> {
    /// Returns `None` if there is no memory. The elements are those that fit a slot of each ring.
    pub(crate) fn new(
        terms: &Agreement,
        send_elements: usize,
        receive_elements: usize,
        crc32c: Crc32c,
    ) -> Option<Self> {
        let (sends, receives) = (S::buffers(send_elements)?, S::buffers(receive_elements)?);
        let (ird, ord) = (terms.depths.ird, terms.depths.ord);
        let issued = match usize::from(ord) {
            0 => 0,
            reads => reads + RUN_AHEAD,
        };
        let (held, rtr_to_send, empty_send_due) = match terms.role {
            Role::Initiator(rtr) => (false, rtr, false),
            Role::Responder(rtr) => (true, None, rtr == Some(Rtr::Send)),
        };
        Some(Self {
            ledger: Ledger {
                issued: Fifo::new(S::slots(issued)?),
                reads: 0,
                asked: Fifo::new(S::slots(usize::from(ird))?),
                held,
                read_status: Status::Flushed,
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
            refused_segment: false,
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
        self.sender.transmit(&mut self.ledger, queues, memory, wire)
    }

    /// Takes the peer's next bytes off the front of `input`. After a pause the rest has to be offered
    /// again. An error is as final as one of [`Self::transmit`].
    #[inline]
    pub(crate) fn receive(
        &mut self,
        queues: &mut impl Queues,
        memory: &impl Memory,
        input: &mut &[u8],
        ahead: &impl Ahead,
    ) -> Result<Option<Pause>, Fault> {
        let mut placer = self.receiver.placer(&mut self.ledger, queues, memory);
        let result = self.deframer.feed(input, ahead, &mut placer);
        self.refused_segment = result.is_err();
        result
    }

    /// After [`Pause::NotReady`], tells the message that has found no receive from later ones.
    pub(crate) fn waiting_message(&self) -> u32 {
        self.receiver.send_msn.0
    }

    /// Has that message refused, unless there is a receive when it is offered again.
    pub(crate) fn stop_waiting(&mut self) {
        self.receiver.is_patient = false;
    }

    /// Whether we have sent something that only a peer with RFC 7306 understands.
    pub(crate) fn needs_rfc_7306(&self) -> bool {
        self.sender.has_used_rfc_7306
    }

    /// Whether what has been received calls for a [`Self::transmit`], doorbell or not.
    #[inline]
    pub(crate) fn wants_to_send(&self) -> bool {
        !self.ledger.held && self.sender.has_work(&self.ledger)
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
        self.ledger.held
    }

    /// Lets a responder send although the initiator has not.
    pub(crate) fn release(&mut self) {
        self.ledger.held = false;
    }

    /// The Terminate that tells the peer of `fault`, unless the peer told us.
    pub(crate) fn terminate(&self, fault: Fault) -> Option<Terminate> {
        let (cause, quote) = match fault {
            Fault::Terminated(_) => return None,
            Fault::BadRequest | Fault::NotAgreed | Fault::Overflow => (Cause::LOCAL, false),
            // A header that MPA does not vouch for is not worth quoting.
            Fault::Refused(cause @ (Cause::MPA_CRC | Cause::MPA_LENGTH)) => (cause, false),
            Fault::Refused(cause) => (cause, self.refused_segment),
        };
        Some(Terminate {
            framer: self.sender.framer(),
            cause,
            culprit: quote.then(|| self.deframer.culprit()),
        })
    }

    /// Ends the stream: the requests that it has taken off the queues complete in error, in order.
    pub(crate) fn flush(&mut self, queues: &mut impl Queues) {
        let ledger = &mut self.ledger;
        // A full completion queue has its own event, and there is nothing left to stop.
        let mut report = |completion: Completion| {
            let _ = queues.complete(&completion);
        };
        while let Some(issued) = ledger.issued.pop() {
            let status = core::mem::replace(&mut ledger.read_status, Status::Flushed);
            if !issued.internal {
                report(Completion {
                    status,
                    ..issued.completion
                });
            }
        }
        self.sender
            .unfinished(ledger.send_status)
            .into_iter()
            .for_each(&mut report);
        if let Some(id) = self.receiver.buffer_id() {
            report(Completion::new(id, Opcode::Receive, ledger.receive_status));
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
