// SPDX-License-Identifier: GPL-2.0

//! The receiving direction: segments are checked, placed and completed.

use super::{
    Asked,
    Issued,
    Opening,
    Pages, //
};
use crate::protocol::{
    atomic::ATOMIC_LEN,
    ddp::{
        self,
        Extra,
        Immediate,
        Place,
        Quote,
        Segment,
        SendKind, //
    },
    deframer::Consumer,
    grant::{
        Access,
        Invalidator, //
    },
    stream::{
        Fault,
        Ledger,
        Memory,
        Msn,
        Queues,
        Storage,
        Traffic, //
    },
    terminate::{
        quotes_read_request,
        Cause,
        Class, //
    },
    work::{
        Buffers,
        Completion,
        Opcode,
        Receive,
        Status, //
    }, //
};

/// The segment that is arriving.
pub(super) struct Arriving {
    /// Moved on past the payload that has been placed.
    pub(super) segment: Segment,
    /// Its payload that is still to come.
    left: usize,
    pub(super) last: bool,
}

impl Arriving {
    pub(super) const NOTHING: Self = Self {
        segment: Segment::Write(Place { stag: 0, offset: 0 }),
        left: 0,
        last: false,
    };

    pub(super) fn ends_message(&self) -> bool {
        self.last && self.left == 0
    }
}

pub(super) struct Receiver<S: Storage> {
    pub(super) arriving: Arriving,
    /// The buffer of the Send that is arriving, and the bytes that its segments have announced.
    buffer: Option<Receive>,
    send_len: usize,
    buffers: S::Buffers,
    /// A message that finds no receive waits for one.
    pub(super) may_wait: bool,
    /// The bytes of the Write that is arriving, and of the last one, for Immediate Data to report.
    write_len: u32,
    last_write_len: u32,
    /// What a Terminate has quoted so far.
    pub(super) quoted: Quote,
    quoted_len: usize,
    /// The bytes that the segments of the response to our oldest Read have announced.
    pub(super) response_len: usize,
    is_response_scattered: bool,
    /// The first Send is the RTR message, and takes no buffer.
    empty_send_due: bool,
    pub(super) has_extensions: bool,
    send_msn: Msn,
    pub(super) read_msn: Msn,
    response_msn: Msn,
    pub(super) traffic: Traffic,
}

impl<S: Storage> Receiver<S> {
    pub(super) fn new(empty_send_due: bool, has_extensions: bool, buffers: S::Buffers) -> Self {
        Self {
            arriving: Arriving::NOTHING,
            buffer: None,
            send_len: 0,
            buffers,
            may_wait: true,
            write_len: 0,
            last_write_len: 0,
            quoted: Quote::default(),
            quoted_len: 0,
            response_len: 0,
            is_response_scattered: false,
            empty_send_due,
            has_extensions,
            send_msn: Msn::FIRST,
            read_msn: Msn::FIRST,
            response_msn: Msn::FIRST,
            traffic: Traffic::default(),
        }
    }

    /// Expects the peer's next requests to start with the first MSNs.
    pub(super) fn rewind(&mut self) {
        (self.send_msn, self.read_msn) = (Msn::FIRST, Msn::FIRST);
    }

    pub(super) fn buffer_id(&self) -> Option<u64> {
        self.buffer.as_ref().map(|buffer| buffer.id)
    }

    /// Returns the receive for the message that is arriving, and calls `take` if it has none yet.
    #[inline]
    pub(super) fn receive(
        &mut self,
        take: impl FnOnce(&mut Buffers) -> Option<Receive>,
    ) -> Option<Receive> {
        if self.buffer.is_none() {
            self.buffer = take(&mut self.buffers);
        }
        self.buffer
    }

    #[inline]
    pub(super) fn placer<'a, Q: Queues, M: Memory>(
        &'a mut self,
        ledger: &'a mut Ledger<S>,
        queues: &'a mut Q,
        memory: &'a M,
    ) -> Placer<'a, S, Q, M> {
        Placer {
            rx: self,
            ledger,
            queues,
            memory,
        }
    }
}

/// A [`Receiver`] with everything that it works on.
pub(super) struct Placer<'a, S: Storage, Q, M> {
    pub(super) rx: &'a mut Receiver<S>,
    pub(super) ledger: &'a mut Ledger<S>,
    pub(super) queues: &'a mut Q,
    memory: &'a M,
}

impl<S: Storage, Q: Queues, M: Memory> Placer<'_, S, Q, M> {
    #[inline]
    pub(super) fn receive(&mut self) -> Option<Receive> {
        self.rx.receive(|buffers| self.queues.next_receive(buffers))
    }

    #[inline]
    fn check_send_order(&self, msn: u32, offset: u32) -> Result<(), Cause> {
        if msn != self.rx.send_msn.0 {
            return Err(Cause::UNTAGGED_MSN);
        }
        (offset as usize == self.rx.send_len)
            .then_some(())
            .ok_or(Cause::UNTAGGED_OFFSET)
    }

    #[inline]
    fn begin_send(&mut self, msn: u32, offset: u32, kind: SendKind) -> Result<(), Fault> {
        if matches!(kind.extra, Extra::Immediate(_)) && !self.rx.has_extensions {
            return Err(Cause::RDMAP_OPCODE.into());
        }
        self.check_send_order(msn, offset)?;
        if core::mem::take(&mut self.rx.empty_send_due)
            && self.rx.arriving.left == 0
            && self.rx.arriving.last
        {
            return Ok(());
        }
        if self
            .receive()
            .ok_or(Cause::UNTAGGED_NO_BUFFER)?
            .is_malformed
        {
            self.ledger.receive_status = Status::LocalOperation;
            return Err(Fault::BadRequest);
        }
        let rx = &mut *self.rx;
        if rx.arriving.left > rx.buffers.len() - rx.send_len {
            self.ledger.receive_status = Status::LocalLength;
            return Err(Cause::UNTAGGED_TOO_LONG.into());
        }
        rx.send_len += rx.arriving.left;
        Ok(())
    }

    #[inline]
    fn place_send(&mut self, offset: u32, mut bytes: &[u8]) -> Result<(), Fault> {
        for (place, len) in self.rx.buffers.pieces(offset as usize, bytes.len()) {
            let (piece, rest) = bytes.split_at_checked(len).ok_or(Fault::BadRequest)?;
            bytes = rest;
            let placed = self
                .memory
                .access(place, len, Access::Receive, |to, at| to.write(at, piece));
            if placed.is_err() {
                self.ledger.receive_status = Status::LocalProtection;
                return Err(Fault::BadRequest);
            }
        }
        Ok(())
    }

    /// Ends a message on the queue of Sends.
    #[inline]
    fn complete_receive(
        &mut self,
        opcode: Opcode,
        len: u32,
        SendKind { solicited, extra }: SendKind,
    ) -> Result<(), Fault> {
        let rx = &mut *self.rx;
        rx.send_msn.advance();
        (rx.send_len, rx.last_write_len, rx.may_wait) = (0, 0, true);
        if let Some(Receive { id, .. }) = rx.buffer.take() {
            let status = Status::Success;
            self.queues.complete(&Completion {
                id,
                opcode,
                status,
                len,
                extra,
                solicited,
            })?;
        }
        Ok(())
    }

    #[inline]
    fn end_send(&mut self, kind: SendKind) -> Result<(), Fault> {
        if let Extra::Invalidate(stag) = kind.extra {
            let result = self.memory.invalidate(stag, Invalidator::Peer);
            result.map_err(|_| Cause::RDMAP_CANNOT_INVALIDATE)?;
        }
        // CAST: it fitted a list of buffers.
        self.complete_receive(Opcode::Receive, self.rx.send_len as u32, kind)
    }

    /// Immediate Data takes a receive, and leaves its buffers alone (RFC 7306 6.2).
    pub(super) fn take_immediate(
        &mut self,
        msn: u32,
        solicited: bool,
        data: Immediate,
    ) -> Result<(), Fault> {
        self.check_send_order(msn, 0)?;
        self.rx.empty_send_due = false;
        self.receive().ok_or(Cause::UNTAGGED_NO_BUFFER)?;
        let extra = Extra::Immediate(data);
        self.complete_receive(
            Opcode::Written,
            self.rx.last_write_len,
            SendKind { solicited, extra },
        )
    }

    /// A response may only fill, in order, exactly what our oldest Read asked for.
    fn begin_response(&mut self, place: Place) -> Result<(), Fault> {
        let rx = &mut *self.rx;
        let read = self.ledger.issued.front().filter(|it| !it.is_atomic);
        let read = read.ok_or(Cause::RDMAP_OPCODE)?;
        let due = read.sink.unwrap_or_default().skip(rx.response_len);
        let missing = read.completion.len as usize - rx.response_len;
        // The STag and offset of an empty segment mean nothing.
        if rx.arriving.left > 0 && place.stag != due.stag {
            return Err(Cause::TAGGED_STAG.into());
        }
        if (rx.arriving.left > 0 && place != due)
            || rx.arriving.left > missing
            || (rx.arriving.last && rx.arriving.left < missing)
        {
            return Err(Cause::TAGGED_BOUNDS.into());
        }
        rx.response_len += rx.arriving.left;
        rx.is_response_scattered = read.is_scattered;
        Ok(())
    }

    /// Places the next bytes of a response that has several elements.
    #[inline(never)]
    fn scatter(&mut self, mut bytes: &[u8]) -> Result<(), Fault> {
        while !bytes.is_empty() {
            let sink = self.ledger.sinks.front_mut().ok_or(Cause::TAGGED_BOUNDS)?;
            let (piece, rest) = bytes
                .split_at_checked(sink.len as usize)
                .unwrap_or((bytes, &[]));
            let place = sink.place;
            // CAST: it is no longer than the element.
            (sink.place, sink.len) = (place.skip(piece.len()), sink.len - piece.len() as u32);
            if sink.len == 0 {
                self.ledger.sinks.pop();
            }
            self.fill(place, piece.len(), piece)?;
            bytes = rest;
        }
        Ok(())
    }

    /// Writes `piece` to our own sink at `place`, if that has room for `len` bytes.
    #[inline(always)]
    fn fill(&mut self, place: Place, len: usize, piece: &[u8]) -> Result<(), Fault> {
        let write = |to: &M::Pages, at| to.write(at, piece);
        let placed = self.memory.access(place, len, Access::LocalWrite, write);
        placed.map_err(|_| self.sink_is_gone())
    }

    fn sink_is_gone(&mut self) -> Fault {
        if let Some(read) = self.ledger.issued.front_mut() {
            read.completion.status = Status::LocalProtection;
        }
        Fault::BadRequest
    }

    fn take_atomic_response(&mut self, msn: u32, id: u32, original: u64) -> Result<(), Fault> {
        if msn != self.rx.response_msn.0 {
            return Err(Cause::UNTAGGED_MSN.into());
        }
        let oldest = self.ledger.issued.front();
        let oldest = oldest.filter(|it| it.is_atomic && it.msn == id);
        match oldest.ok_or(Cause::RDMAP_BROKEN_STREAM)? {
            it if it.is_scattered => self.scatter(&original.to_ne_bytes())?,
            it => self.fill(
                it.sink.unwrap_or_default(),
                ATOMIC_LEN,
                &original.to_ne_bytes(),
            )?,
        }
        self.rx.response_msn.advance();
        self.end_response()
    }

    /// Completes our oldest Read or atomic, and the requests that waited for it.
    fn end_response(&mut self) -> Result<(), Fault> {
        let read = self.ledger.issued.front().ok_or(Cause::RDMAP_OPCODE)?;
        if let (true, Some(sink)) = (read.invalidate, read.sink) {
            let result = self.memory.invalidate(sink.stag, Invalidator::Owner);
            result.map_err(|_| self.sink_is_gone())?;
        }
        self.rx.response_len = 0;
        self.ledger.reads -= 1;
        while let Some(done) = self.ledger.issued.pop() {
            if done.signalled {
                self.queues.complete(&done.completion)?;
            }
            let next = self.ledger.issued.front();
            if next.is_some_and(|it| it.sink.is_some()) {
                break;
            }
        }
        Ok(())
    }

    /// Queues a request that names `len` bytes at `place`.
    fn take_request(
        &mut self,
        msn: u32,
        asked: Asked,
        place: Place,
        len: usize,
        access: Access,
    ) -> Result<(), Fault> {
        if msn != self.rx.read_msn.0 {
            return Err(Cause::UNTAGGED_MSN.into());
        }
        if len > 0 {
            let is_aligned =
                |to: &M::Pages, at| access != Access::RemoteAtomic || to.is_aligned(at);
            let checked = self.memory.access(place, len, access, is_aligned);
            // RFC 7306 8.2 asks for this code.
            if !checked.map_err(Cause::read_denied)? {
                return Err(Cause::RDMAP_BROKEN_STREAM.into());
            }
        }
        self.rx.read_msn.advance();
        let queued = self.ledger.asked.push(asked);
        Ok(queued.ok_or(Cause::UNTAGGED_NO_BUFFER)?)
    }

    /// Blames the Read or atomic that a Terminate is about, if it is about one.
    #[cold]
    fn terminated(&mut self, cause: Cause, flags: u8) -> Fault {
        let has_sink = quotes_read_request(flags);
        let (cause, issued) = (cause.in_stream(has_sink), &mut self.ledger.issued);
        let quoted = ddp::quoted_request(&self.rx.quoted);
        // siw quotes a Read's length in place of its MSN, so the sink has to agree as well.
        let is_quoted = |it: &Issued| {
            let names = |(msn, sink)| msn == it.msn && (!has_sink || it.sink == Some(sink));
            it.sink.is_some() && quoted.is_some_and(names)
        };
        let blamed = match issued.find_mut(is_quoted) {
            Some(request) => Some(request),
            // A peer that does not know the opcode of an atomic need not quote it.
            None if cause == Cause::RDMAP_OPCODE => issued.front_mut().filter(|it| it.is_atomic),
            None => issued.front_mut().filter(|_| quoted.is_some() || has_sink),
        };
        if let Some(request) = blamed {
            request.completion.status = match cause.class() {
                Class::Access => Status::RemoteAccess,
                Class::Request => Status::RemoteRequest,
                Class::Fatal => Status::Flushed,
            };
        }
        Fault::Terminated(cause)
    }

    #[inline(always)]
    pub(super) fn read_header(&mut self, header: &[u8]) -> Result<(), Cause> {
        (self.rx.arriving.segment, self.rx.arriving.last) = Segment::parse(header)?;
        Ok(())
    }

    #[inline(always)]
    pub(super) fn begin_payload(&mut self, payload_len: usize) -> Result<(), Fault> {
        self.rx.arriving.left = payload_len;
        match self.rx.arriving.segment {
            Segment::Write(_) => {
                // CAST: an FPDU is shorter than 64 KiB.
                self.rx.write_len = self.rx.write_len.wrapping_add(payload_len as u32);
                Ok(())
            }
            Segment::Send { msn, offset, kind } => self.begin_send(msn, offset, kind),
            Segment::ReadResponse(place) => self.begin_response(place),
            Segment::Terminate { .. } => Ok(()),
            _ if payload_len > 0 => Err(Cause::UNTAGGED_TOO_LONG.into()),
            _ => Ok(()),
        }
    }

    /// Ends a message that has nothing but a header, or a Terminate.
    #[inline(never)]
    fn end_fixed(&mut self) -> Result<(), Fault> {
        match self.rx.arriving.segment {
            Segment::Terminate { cause, flags } => Err(self.terminated(cause, flags)),
            _ if !self.rx.arriving.last => Err(Cause::RDMAP_BROKEN_STREAM.into()),
            Segment::ReadRequest { msn, read } => self.take_request(
                msn,
                Asked::Read(read),
                read.source,
                read.len as usize,
                Access::RemoteRead,
            ),
            Segment::AtomicRequest {
                msn,
                id,
                target,
                atomic,
            } => {
                let asked = Asked::Atomic { id, target, atomic };
                self.take_request(msn, asked, target, ATOMIC_LEN, Access::RemoteAtomic)
            }
            Segment::AtomicResponse { msn, id, original } => {
                self.take_atomic_response(msn, id, original)
            }
            Segment::Immediate {
                msn,
                solicited,
                data,
            } => self.take_immediate(msn, solicited, data),
            Segment::Signal { .. } => Err(Cause::RDMAP_OPCODE.into()),
            Segment::Write(_) | Segment::ReadResponse(_) | Segment::Send { .. } => Ok(()),
        }
    }
}

impl<S: Storage, Q: Queues, M: Memory> Consumer for Placer<'_, S, Q, M> {
    type Error = Fault;

    #[inline]
    fn is_ready(&mut self, prefix: [u8; ddp::PREFIX_LEN]) -> bool {
        !ddp::takes_receive(prefix)
            || self.rx.empty_send_due
            || self.receive().is_some()
            || !self.rx.may_wait
    }

    #[inline(always)]
    fn begin(&mut self, header: &[u8], payload_len: usize) -> Result<(), Fault> {
        self.read_header(header)?;
        self.begin_payload(payload_len)
    }

    #[inline(always)]
    fn place(&mut self, piece: &[u8]) -> Result<(), Fault> {
        // A tagged piece is checked together with the rest of its segment, so that a segment
        // that does not fit writes nothing.
        let left = self.rx.arriving.left;
        match self.rx.arriving.segment {
            Segment::Write(place) => {
                let write = |to: &M::Pages, at| to.write(at, piece);
                let placed = self.memory.access(place, left, Access::RemoteWrite, write);
                placed.map_err(Cause::write_denied)?
            }
            Segment::ReadResponse(_) if self.rx.is_response_scattered => self.scatter(piece)?,
            Segment::ReadResponse(place) => self.fill(place, left, piece)?,
            Segment::Send { offset, .. } => self.place_send(offset, piece)?,
            _ => {
                let room = self.rx.quoted.iter_mut().skip(self.rx.quoted_len);
                room.zip(piece).for_each(|(to, from)| *to = *from);
                self.rx.quoted_len += piece.len();
                return Ok(());
            }
        }
        self.rx.traffic.bytes += piece.len() as u64;
        self.rx.arriving.segment.advance(piece.len());
        self.rx.arriving.left = left.saturating_sub(piece.len());
        Ok(())
    }

    #[inline(always)]
    fn end(&mut self) -> Result<(), Fault> {
        self.ledger.opening = Opening::Open;
        match self.rx.arriving.segment {
            Segment::Write(_) | Segment::Send { .. } | Segment::ReadResponse(_)
                if !self.rx.arriving.last =>
            {
                return Ok(())
            }
            Segment::Write(_) => self.rx.last_write_len = core::mem::take(&mut self.rx.write_len),
            Segment::Send { kind, .. } => self.end_send(kind)?,
            Segment::ReadResponse(_) => self.end_response()?,
            _ => self.end_fixed()?,
        }
        self.rx.traffic.messages += 1;
        Ok(())
    }
}
