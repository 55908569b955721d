// SPDX-License-Identifier: GPL-2.0

//! The sending direction: work requests and responses become messages.

use super::{
    cursor::{
        Cursor,
        Source, //
    },
    Asked,
    Culprit,
    Fault,
    Issued,
    Ledger,
    Memory,
    Msn,
    Opening,
    Pages,
    Queues,
    Storage,
    Traffic,
    Unsent,
    Wire, //
};
use crate::protocol::{
    atomic::ATOMIC_LEN,
    ddp::{
        Extra,
        Read,
        Segment,
        SendKind, //
    },
    fpdu::Framer,
    grant::{
        Access,
        Invalidator, //
    },
    negotiate::{
        Agreement,
        Rtr, //
    },
    terminate::Cause,
    work::{
        Completion,
        Opcode,
        Operation,
        SendRequest,
        Sge,
        Status, //
    }, //
};

/// Messages in one call. A process can refill its ring as fast as we empty it, and we must not
/// keep the CPU for ever.
const BUDGET: usize = 256;

/// Why [`super::Stream::transmit`] returned.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Progress {
    /// Nothing can be sent until a request is posted or the peer answers.
    Idle,
    /// The transport is full.
    Full,
    /// There may be more to do: call again soon.
    Yielded,
}

/// The two kinds of message take turns, whole, so that neither starves the other.
#[derive(Clone, Copy, PartialEq, Eq)]
enum MessageKind {
    Request,
    Response,
}

/// Why a message was left unfinished.
enum Stop {
    Full,
    Fault(Fault),
}

impl From<Fault> for Stop {
    fn from(fault: Fault) -> Self {
        Self::Fault(fault)
    }
}

/// Why a request was not carried out.
enum Failure {
    Full,
    Wrong(Status),
    /// It is wrong for a reason that the administrator can do something about.
    Explained(Fault),
}

impl From<Unsent> for Failure {
    fn from(why: Unsent) -> Self {
        match why {
            Unsent::Full => Self::Full,
            Unsent::Denied(_) => Self::Wrong(Status::LocalProtection),
        }
    }
}

/// Carries out a request that [`Operation::is_local`].
pub(crate) fn carry_out_locally(operation: Operation, memory: &impl Memory) -> Result<(), Status> {
    let (result, status) = match operation {
        Operation::Register(extent) => (memory.register(extent), Status::LocalProtection),
        Operation::Bind(binding) => (memory.bind(&binding), Status::BindFailed),
        Operation::Invalidate(stag) => (
            memory.invalidate(stag, Invalidator::Owner),
            Status::LocalProtection,
        ),
        _ => return Err(Status::LocalOperation),
    };
    result.or(Err(status))
}

pub(super) struct Sender<S: Storage> {
    pub(super) cursor: Cursor,
    turn: MessageKind,
    ord: u16,
    has_extensions: bool,
    pub(super) rtr: Option<Rtr>,
    /// Taken off the send queue, but not yet sent in full.
    pub(super) request: Option<SendRequest>,
    buffers: S::Buffers,
    /// Of the request's Write and its Immediate Data, the first has gone.
    is_half_sent: bool,
    pub(super) is_immediate_first: bool,
    /// The send queue was empty at the last look, so a doorbell announces the next request.
    drained: bool,
    pub(super) has_used_rfc_7306: bool,
    send_msn: Msn,
    read_msn: Msn,
    response_msn: Msn,
}

impl<S: Storage> Sender<S> {
    pub(super) fn new(
        framer: Framer,
        terms: &Agreement,
        rtr: Option<Rtr>,
        buffers: S::Buffers,
    ) -> Self {
        Self {
            cursor: Cursor::new(framer, terms.extensions),
            turn: MessageKind::Request,
            ord: terms.depths.ord,
            has_extensions: terms.extensions,
            rtr,
            request: None,
            buffers,
            is_half_sent: false,
            is_immediate_first: false,
            drained: false,
            has_used_rfc_7306: false,
            send_msn: Msn::FIRST,
            read_msn: Msn::FIRST,
            response_msn: Msn::FIRST,
        }
    }

    pub(super) fn framer(&self) -> Framer {
        self.cursor.framer
    }

    #[inline]
    pub(super) fn traffic(&mut self) -> &mut Traffic {
        &mut self.cursor.traffic
    }

    /// Gives up the request in progress, if there is one, and returns its completion.
    pub(super) fn abandon(&mut self, status: Status) -> Option<Completion> {
        let request = self.request.take()?;
        Some(request.completion(&self.buffers, status))
    }

    /// Drops the request in progress, and has the next one start with the first MSNs.
    pub(super) fn rewind(&mut self) {
        if self.turn == MessageKind::Request {
            self.cursor.abandon();
        }
        (self.request, self.is_half_sent) = (None, false);
        (self.send_msn, self.read_msn) = (Msn::FIRST, Msn::FIRST);
    }

    pub(super) fn has_work(&self, ledger: &Ledger<S>) -> bool {
        !ledger.asked.is_empty()
            || match &self.request {
                Some(request) => self.may_start(request, ledger),
                None => !self.drained,
            }
    }

    fn may_start(&self, request: &SendRequest, ledger: &Ledger<S>) -> bool {
        let lacks_room =
            || ledger.reads >= self.ord || self.buffers.elements() > ledger.sinks.room().max(1);
        ledger.issued.is_empty()
            || !(request.fenced
                || ledger.issued.is_full()
                || (request.operation.is_answered() && lacks_room()))
    }

    pub(super) fn transmit<M: Memory>(
        &mut self,
        ledger: &mut Ledger<S>,
        queues: &mut impl Queues,
        memory: &M,
        wire: &mut impl Wire<M>,
    ) -> Result<Progress, Fault> {
        // A request that is posted after this call has found none comes with its own doorbell.
        self.drained = false;
        for _ in 0..BUDGET {
            match self.next_message(ledger, queues, memory, wire) {
                Ok(true) => {}
                Ok(false) => return Ok(Progress::Idle),
                Err(Stop::Full) => return Ok(Progress::Full),
                Err(Stop::Fault(fault)) => return Err(fault),
            }
        }
        Ok(Progress::Yielded)
    }

    /// Sends one message, if any is ready.
    #[inline]
    fn next_message<M: Memory>(
        &mut self,
        ledger: &mut Ledger<S>,
        queues: &mut impl Queues,
        memory: &M,
        wire: &mut impl Wire<M>,
    ) -> Result<bool, Stop> {
        if let Some(rtr) = self.rtr {
            self.send_rtr(rtr, ledger, memory, wire)?;
            self.rtr = None;
            return Ok(true);
        }
        if ledger.opening != Opening::Open {
            return Ok(false);
        }
        if let Some(fault) = ledger.pending_fault {
            if ledger.asked.is_empty() {
                return Err(fault.into());
            }
        } else if self.request.is_none() && !self.drained {
            self.request = queues.next_send(&mut self.buffers);
            self.drained = self.request.is_none();
        }
        let ready = self
            .request
            .as_ref()
            .is_some_and(|it| self.may_start(it, ledger));
        match ledger.asked.front_mut() {
            Some(asked) if !ready || self.turn == MessageKind::Response => {
                self.turn = MessageKind::Response;
                let answered = self.respond(asked, memory, wire);
                if let Err(Stop::Fault(_)) = answered {
                    ledger.culprit = Culprit::Request;
                }
                answered?;
                ledger.asked.pop();
                self.turn = MessageKind::Request;
            }
            _ if ready => {
                self.turn = MessageKind::Request;
                self.execute(ledger, queues, memory, wire)?;
                self.turn = MessageKind::Response;
            }
            _ => return Ok(false),
        }
        Ok(true)
    }

    #[cold]
    fn send_rtr<M: Memory>(
        &mut self,
        rtr: Rtr,
        ledger: &mut Ledger<S>,
        memory: &M,
        wire: &mut impl Wire<M>,
    ) -> Result<(), Stop> {
        let nowhere = Sge::NOWHERE.place;
        let first = match rtr {
            Rtr::Read => Segment::ReadRequest {
                msn: self.read_msn.0,
                read: Read {
                    sink: nowhere,
                    source: nowhere,
                    len: 0,
                },
            },
            // We never offer a Send.
            Rtr::Write | Rtr::Send => Segment::Write(nowhere),
        };
        let sent = self.cursor.send(first, Source::Nowhere, memory, wire);
        sent.map_err(|_| Stop::Full)?;
        if rtr == Rtr::Read {
            ledger.reads += 1;
            let issued = Issued {
                msn: self.read_msn.0,
                completion: Completion::new(0, Opcode::Read, Status::Success),
                internal: true,
                sink: Some(nowhere),
                ..Issued::default()
            };
            ledger.issued.push(issued).ok_or(Fault::BadRequest)?;
            self.read_msn.advance();
        }
        Ok(())
    }

    fn respond<M: Memory>(
        &mut self,
        asked: &mut Asked,
        memory: &M,
        wire: &mut impl Wire<M>,
    ) -> Result<(), Stop> {
        // The memory was there when the request came.
        let gone = |why| Fault::Refused(Cause::read_denied(why));
        let (id, original) = match *asked {
            Asked::Read(Read { sink, source, len }) => {
                let (first, source) = (
                    Segment::ReadResponse(sink),
                    Source::Asked(source, len as usize),
                );
                return self
                    .cursor
                    .send(first, source, memory, wire)
                    .map_err(|why| match why {
                        Unsent::Full => Stop::Full,
                        Unsent::Denied(why) => gone(why).into(),
                    });
            }
            // Only now, so that it does not change what an earlier Read returns (RFC 7306 7).
            Asked::Atomic { id, target, atomic } => {
                let execute = |to: &M::Pages, at| to.update(at, |old| atomic.apply(old));
                let original = memory.access(target, ATOMIC_LEN, Access::RemoteAtomic, execute);
                let original = original.map_err(gone)?;
                (
                    id,
                    original.ok_or(Fault::Refused(Cause::RDMAP_BROKEN_STREAM))?,
                )
            }
            Asked::Executed { id, original } => (id, original),
        };
        *asked = Asked::Executed { id, original };
        let response = Segment::AtomicResponse {
            msn: self.response_msn.0,
            id,
            original,
        };
        let sent = self.cursor.send(response, Source::Nowhere, memory, wire);
        sent.map(|()| self.response_msn.advance())
            .map_err(|_| Stop::Full)
    }

    /// Sends a Read Request or an Atomic Request, and notes in `issued` where its answer goes.
    fn ask<M: Memory>(
        &mut self,
        operation: Operation,
        issued: &mut Issued,
        ledger: &mut Ledger<S>,
        memory: &M,
        wire: &mut impl Wire<M>,
    ) -> Result<(), Failure> {
        let (buffers, msn) = (&*self.buffers, self.read_msn.0);
        if self.ord == 0 || buffers.elements() > ledger.sinks.room().max(1) {
            return Err(Failure::Wrong(Status::LocalOperation));
        }
        let sink = buffers.start();
        let request = match operation {
            Operation::Read { source, invalidate } => {
                let len = issued.completion.len;
                issued.invalidate = invalidate;
                Segment::ReadRequest {
                    msn,
                    read: Read { sink, source, len },
                }
            }
            Operation::Atomic { target, atomic, .. } if buffers.len() >= ATOMIC_LEN => {
                (issued.is_atomic, issued.completion.len) = (true, ATOMIC_LEN as u32);
                self.has_used_rfc_7306 = true;
                Segment::AtomicRequest {
                    msn,
                    id: msn,
                    target,
                    atomic,
                }
            }
            _ => return Err(Failure::Wrong(Status::LocalLength)),
        };
        let pieces = || buffers.pieces(0, issued.completion.len as usize);
        for (place, len) in pieces() {
            let checked = memory.access(place, len, Access::LocalWrite, |_, _| ());
            checked.map_err(Unsent::Denied)?;
        }
        self.cursor.send(request, Source::Nowhere, memory, wire)?;
        self.read_msn.advance();
        if buffers.elements() > 1 {
            for (place, len) in pieces() {
                // CAST: it is part of an element.
                let len = len as u32;
                let pushed = ledger.sinks.push(Sge { place, len });
                pushed.ok_or(Failure::Wrong(Status::LocalOperation))?;
            }
        }
        (issued.sink, issued.msn) = (Some(sink), msn);
        issued.is_scattered = buffers.elements() > 1;
        Ok(())
    }

    #[inline(always)]
    fn carry_out<M: Memory>(
        &mut self,
        request: &SendRequest,
        issued: &mut Issued,
        ledger: &mut Ledger<S>,
        memory: &M,
        wire: &mut impl Wire<M>,
    ) -> Result<(), Failure> {
        let (msn, solicited) = (self.send_msn.0, request.solicited);
        let (cursor, payload) = (&mut self.cursor, Source::Local(&self.buffers));
        match request.operation {
            Operation::Send(Extra::Immediate(_)) if !self.has_extensions => {
                return Err(Failure::Explained(Fault::NotAgreed))
            }
            Operation::Send(extra) => {
                let (offset, kind) = (0, SendKind { solicited, extra });
                cursor.send(Segment::Send { msn, offset, kind }, payload, memory, wire)?;
                self.send_msn.advance();
            }
            Operation::Write(sink, None) => {
                cursor.send(Segment::Write(sink), payload, memory, wire)?
            }
            Operation::Write(sink, Some(data)) => {
                let immediate = Segment::Immediate {
                    msn,
                    solicited,
                    data,
                };
                let mut parts = [
                    (Segment::Write(sink), payload),
                    (immediate, Source::Nowhere),
                ];
                if self.is_immediate_first {
                    parts.reverse();
                }
                self.has_used_rfc_7306 = true;
                for (first, source) in parts.into_iter().skip(self.is_half_sent.into()) {
                    cursor.send(first, source, memory, wire)?;
                    self.is_half_sent = !self.is_half_sent;
                }
                self.send_msn.advance();
            }
            Operation::Read { .. } | Operation::Atomic { .. } => {
                self.ask(request.operation, issued, ledger, memory, wire)?
            }
            Operation::WithoutLength => return Err(Failure::Explained(Fault::WithoutLength)),
            local => carry_out_locally(local, memory).map_err(Failure::Wrong)?,
        }
        Ok(())
    }

    /// Carries out `self.request`, and completes it unless it has to wait for an answer.
    #[inline]
    fn execute<M: Memory>(
        &mut self,
        ledger: &mut Ledger<S>,
        queues: &mut impl Queues,
        memory: &M,
        wire: &mut impl Wire<M>,
    ) -> Result<(), Stop> {
        let Some(request) = self.request else {
            return Ok(());
        };
        let mut issued = Issued {
            completion: request.completion(&self.buffers, Status::Success),
            signalled: request.signalled,
            ..Issued::default()
        };
        if let Err(failure) = self.carry_out(&request, &mut issued, ledger, memory, wire) {
            let (status, fault) = match failure {
                Failure::Full => return Err(Stop::Full),
                Failure::Wrong(status) => (status, Fault::BadRequest),
                Failure::Explained(fault) => (Status::LocalOperation, fault),
            };
            // The requests before it have done nothing wrong. It is tried again when they are
            // complete.
            if !ledger.issued.is_empty() && !self.cursor.is_in_message() {
                let fenced = true;
                self.request = Some(SendRequest { fenced, ..request });
                return Ok(());
            }
            ledger.send_status = status;
            return Err(fault.into());
        }
        self.request = None;

        let is_answered = issued.sink.is_some();
        if is_answered || (issued.signalled && !ledger.issued.is_empty()) {
            ledger.reads += u16::from(is_answered);
            // `may_start` saw room for it.
            ledger.issued.push(issued).ok_or(Fault::Overflow)?;
        } else if issued.signalled {
            queues.complete(&issued.completion).map_err(Fault::from)?;
        }
        Ok(())
    }
}
