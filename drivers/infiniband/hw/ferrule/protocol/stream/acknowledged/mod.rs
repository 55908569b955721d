// SPDX-License-Identifier: GPL-2.0

//! RoCE's meaning of a completion, for queue pairs that are connected by hand.
//!
//! In iWARP a Send or a Write is complete once TCP has it. Here each request stays on the send
//! queue until the peer has carried it out. The peer counts the requests that it has carried out,
//! and sends that count in a [`Signal`] after each batch of them.
//!
//! A message that finds no receive is not held, because acknowledgements and responses would then
//! wait behind it. It is dropped with all the requests that follow, and they are sent again:
//!
//! ```text
//!  requester                       responder
//!  Send 7, Write 8, Send 9   -->   no receive: drops them
//!                            <--   NotReady, 7 done
//!                            <--   Ready, when it has a receive
//!  Restart, Send 7, ...      -->
//! ```
//!
//! A Write with immediate data sends its Immediate Data first, so that the responder knows that
//! the two are one request. A Terminate quotes a last signal, which shows the request that failed.

mod requester;
mod responder;

use self::{
    requester::{
        Requester,
        Window, //
    },
    responder::Responder, //
};
use super::{
    receive::{
        Placer,
        Receiver, //
    },
    send::Sender,
    Fault,
    Ledger,
    Memory,
    Overflow,
    Progress,
    Queues,
    Storage,
    Stream,
    Wire, //
};
use crate::protocol::{
    ddp::{
        RawHeader,
        Segment,
        Signal,
        PREFIX_LEN, //
    },
    deframer::{
        Ahead,
        Consumer,
        Deframer,
        Pause, //
    },
    grant::Rights,
    terminate::{
        Cause,
        Class,
        Terminate, //
    },
    work::Status, //
};
use core::mem;

/// What the consumer has set with `ibv_modify_qp()`.
#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct Settings {
    /// What the peer may do.
    pub(crate) rights: Rights,
    pub(crate) rnr_timer: u8,
    pub(crate) rnr_retry: u8,
}

/// What the segment that is arriving is part of.
#[derive(Clone, Copy, Default, PartialEq, Eq)]
enum Route {
    /// It needs nothing more.
    #[default]
    Nothing,
    Request,
    Response,
    Terminate,
}

#[derive(Default)]
pub(super) struct Acks {
    settings: Settings,
    requester: Requester,
    responder: Responder,
    route: Route,
}

impl Acks {
    #[inline(always)]
    fn due_signal<S: Storage>(&self, ledger: &Ledger<S>, rx: &Receiver<S>) -> Option<Signal> {
        match self.requester.is_restart_due() {
            true => Some(Signal::Restart),
            false => (self.responder).due_signal(self.settings.rnr_timer, ledger, rx),
        }
    }

    pub(super) fn has_work<S: Storage>(&self, ledger: &Ledger<S>, rx: &Receiver<S>) -> bool {
        self.due_signal(ledger, rx).is_some() || self.requester.has_work()
    }

    /// Returns false if the transport is full.
    #[inline(always)]
    fn send_signals<S: Storage, M: Memory>(
        &mut self,
        (ledger, rx, sender): (&Ledger<S>, &Receiver<S>, &mut Sender<S>),
        memory: &M,
        wire: &mut impl Wire<M>,
    ) -> bool {
        while let Some(signal) = self.due_signal(ledger, rx) {
            let done = self.responder.done;
            let segment = Segment::Signal { signal, done };
            if sender.cursor.interject(segment, memory, wire).is_err() {
                return false;
            }
            self.requester.sent_signal(signal);
            self.responder.sent_signal(signal);
        }
        true
    }

    #[inline(never)]
    pub(super) fn feed<S: Storage>(
        &mut self,
        deframer: &mut Deframer<S::Spool>,
        input: &mut &[u8],
        ahead: &impl Ahead,
        placer: &mut Placer<'_, S, impl Queues, impl Memory>,
        sender: &mut Sender<S>,
    ) -> Result<Option<Pause>, Fault> {
        let router = &mut Router {
            acks: self,
            placer,
            sender,
        };
        deframer.feed(input, ahead, router)
    }
}

/// Gives each segment to the requester, to the responder or to nobody.
struct Router<'a, 'b, S: Storage, Q, M> {
    acks: &'a mut Acks,
    placer: &'a mut Placer<'b, S, Q, M>,
    sender: &'a mut Sender<S>,
}

impl<S: Storage, Q: Queues, M: Memory> Router<'_, '_, S, Q, M> {
    fn take_signal(&mut self, signal: Signal, done: u32) -> Result<(), Fault> {
        let Placer {
            rx, ledger, queues, ..
        } = self.placer;
        let requester = &mut self.acks.requester;
        requester.acknowledge(done, ledger, *queues)?;
        match signal {
            Signal::Ack => Ok(()),
            Signal::NotReady(timer) => {
                rx.response_len = 0;
                requester.pause(timer, self.acks.settings.rnr_retry, ledger, self.sender)
            }
            Signal::Ready => Ok(requester.resume()?),
            Signal::Restart => Ok(self.acks.responder.restart(rx)?),
        }
    }

    #[cold]
    fn take_terminate(&mut self, cause: Cause) -> Result<(), Fault> {
        let Ok((Segment::Signal { done, .. }, _)) = Segment::parse(&self.placer.rx.quoted) else {
            // The peer has had no stream, so it has refused no request. Its close follows.
            return Ok(());
        };
        self.take_signal(Signal::Ack, done)?;
        self.placer.ledger.send_status = match (cause, cause.class()) {
            // The peer leaves for a reason of its own, of which RoCE would tell us nothing.
            (Cause::LOCAL, _) => return Ok(()),
            (Cause::UNTAGGED_NO_BUFFER, _) => Status::RnrRetryExceeded,
            (_, Class::Access) => Status::RemoteAccess,
            (_, Class::Request) => Status::RemoteRequest,
            (_, Class::Fatal) => Status::RemoteOperation,
        };
        Err(Fault::Terminated(cause))
    }
}

impl<S: Storage, Q: Queues, M: Memory> Consumer for Router<'_, '_, S, Q, M> {
    type Error = Fault;

    fn is_ready(&mut self, _: [u8; PREFIX_LEN]) -> bool {
        true
    }

    #[inline(always)]
    fn begin(&mut self, header: &[u8], payload_len: usize) -> Result<(), Fault> {
        let acks = &mut *self.acks;
        acks.route = Route::Nothing;
        self.placer.read_header(header)?;
        acks.route = match self.placer.rx.arriving.segment {
            Segment::Signal { signal, done } => return self.take_signal(signal, done),
            Segment::Terminate { .. } => Route::Terminate,
            Segment::ReadResponse(_) | Segment::AtomicResponse { .. } => Route::Response,
            _ => match (acks.responder).admit(acks.settings.rights, self.placer)? {
                true => Route::Request,
                false => return Ok(()),
            },
        };
        self.placer.begin_payload(payload_len)
    }

    #[inline]
    fn place(&mut self, piece: &[u8]) -> Result<(), Fault> {
        match self.acks.route {
            Route::Nothing => Ok(()),
            _ => self.placer.place(piece),
        }
    }

    #[inline(always)]
    fn end(&mut self) -> Result<(), Fault> {
        let (acks, placer) = (&mut *self.acks, &mut *self.placer);
        match (acks.route, placer.rx.arriving.segment) {
            (Route::Request, _) => {
                placer.end()?;
                acks.responder.end_segment(placer)
            }
            (Route::Response, _) => {
                let asked = requester::oldest_unanswered(placer.ledger);
                placer.end()?;
                match asked.filter(|_| placer.rx.arriving.last) {
                    Some(asked) => acks.requester.answered(asked, placer.ledger, placer.queues),
                    None => Ok(()),
                }
            }
            (Route::Terminate, Segment::Terminate { cause, .. }) => self.take_terminate(cause),
            _ => Ok(()),
        }
    }
}

impl<S: Storage> Stream<S> {
    /// Makes a new stream an acknowledged one. Returns `None` if there is no memory.
    pub(crate) fn make_acknowledged(&mut self, settings: Settings) -> Option<()> {
        self.acks = Some(S::boxed(Acks::default())?);
        self.sender.is_immediate_first = true;
        self.release();
        self.configure(settings);
        Some(())
    }

    #[inline]
    pub(crate) fn is_acknowledged(&self) -> bool {
        self.acks.is_some()
    }

    pub(crate) fn configure(&mut self, settings: Settings) {
        if let Some(acks) = &mut self.acks {
            acks.settings = settings;
        }
    }

    #[inline(never)]
    pub(super) fn transmit_acknowledged<M: Memory>(
        &mut self,
        queues: &mut impl Queues,
        memory: &M,
        wire: &mut impl Wire<M>,
    ) -> Result<Progress, Fault> {
        let (ledger, sender, rx) = (&mut self.ledger, &mut self.sender, &self.receiver);
        let Some(acks) = self.acks.as_deref_mut() else {
            return Ok(Progress::Idle);
        };
        acks.requester.catch_up(ledger, queues)?;
        if !acks.send_signals((ledger, rx, sender), memory, wire) {
            return Ok(Progress::Full);
        }
        let window = &mut Window {
            requester: &mut acks.requester,
            queues,
        };
        let result = sender.transmit(ledger, window, memory, wire);
        let progress = acks.requester.transmitted(result, ledger, sender)?;
        // A `NotReady` waits for the responses that have just been sent.
        let has_room =
            progress != Progress::Full && acks.send_signals((ledger, rx, sender), memory, wire);
        Ok(if has_room { progress } else { Progress::Full })
    }

    /// Whether the peer's next request waits for [`Self::give_receive`].
    #[inline]
    pub(crate) fn lacks_receive(&self) -> bool {
        (self.acks.as_ref()).is_some_and(|it| it.responder.lacks_receive(&self.receiver))
    }

    /// Whether, since the last call, a request has asked for a completion while none was due.
    #[inline]
    pub(crate) fn take_run_start(&mut self) -> bool {
        (self.acks.as_mut()).is_some_and(|it| mem::take(&mut it.requester.starts_run))
    }

    /// Whether our next request waits for the peer to post a receive.
    pub(crate) fn is_paused(&self) -> bool {
        self.acks
            .as_ref()
            .is_some_and(|it| it.requester.is_paused())
    }

    /// Whether neither end is known to have carried out a request.
    pub(crate) fn is_unused(&self) -> bool {
        let is_unused = |it: &S::Boxed<Acks>| !it.requester.is_used && !it.responder.is_used;
        self.acks.as_ref().is_some_and(is_unused) && self.receiver.buffer_id().is_none()
    }

    /// To be called now and then while there are requests. Returns whether none has completed
    /// since the last call. A signal is then due, so that TCP finds out whether the peer is there.
    pub(crate) fn watch(&mut self, now_ms: u64) -> Result<bool, Fault> {
        let Some(acks) = self.acks.as_deref_mut() else {
            return Ok(false);
        };
        let is_stuck = acks.requester.watch(now_ms, &mut self.ledger)?;
        acks.responder.is_ack_due |= is_stuck && acks.requester.awaits_peer();
        Ok(is_stuck)
    }

    /// Completes the requests that are done, but have waited for room in their completion queue.
    pub(crate) fn catch_up(&mut self, queues: &mut impl Queues) -> Result<(), Overflow> {
        match self.acks.as_deref_mut() {
            Some(acks) => acks.requester.complete(&self.ledger, queues),
            None => Ok(()),
        }
    }

    /// Has [`Self::flush`] complete the oldest request that is left with `status`.
    pub(crate) fn give_up(&mut self, status: Status) {
        self.ledger.send_status = status;
    }

    /// Returns the FPDU with which to leave, if the peer has yet to hear of what we have done.
    pub(crate) fn last_ack(&self) -> Option<Terminate> {
        let is_due = self.acks.as_ref()?.responder.is_ack_due;
        self.quote_ack(Cause::LOCAL).filter(|_| is_due)
    }

    pub(super) fn terminate_acknowledged(&self, fault: Fault) -> Option<Terminate> {
        match fault {
            Fault::Refused(cause) => self.quote_ack(cause),
            _ if self.ledger.receive_status != Status::Flushed => self.quote_ack(Cause::DDP_LOCAL),
            _ => self.last_ack(),
        }
    }

    fn quote_ack(&self, cause: Cause) -> Option<Terminate> {
        let (signal, done) = (Signal::Ack, self.acks.as_ref()?.responder.done);
        let (ack, mut header) = (Segment::Signal { signal, done }, RawHeader::EMPTY);
        ack.emit(0, true, &mut header).ok()?;
        Some(Terminate {
            framer: self.sender.framer(),
            cause,
            culprit: Some(header),
        })
    }

    /// Completes what has succeeded and what has failed. The rest stays on the send queue.
    pub(super) fn settle(&mut self, queues: &mut impl Queues) {
        if let Some(acks) = self.acks.as_deref_mut() {
            (acks.requester).settle(&mut self.ledger, &mut self.sender, queues);
        }
    }
}
