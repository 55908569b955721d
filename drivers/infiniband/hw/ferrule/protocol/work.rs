// SPDX-License-Identifier: GPL-2.0

//! Work requests and their completions, as checked values.

use crate::protocol::{
    ddp::{
        Place,
        Read,
        SendKind, //
    },
    grant::Extent,
    limits::{
        MAX_INLINE,
        MAX_SGE, //
    }, //
};

/// A scatter/gather element.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(crate) struct Sge {
    pub(crate) place: Place,
    pub(crate) len: u32,
}

impl Sge {
    /// Stands in where an empty message names no buffer. Some peers refuse STag 0 even there.
    pub(crate) const NOWHERE: Self = Self {
        place: Place { stag: 1, offset: 0 },
        len: 0,
    };
}

/// The buffers of one message, together shorter than 4 GiB.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(crate) struct SgList {
    elements: [Sge; MAX_SGE],
    count: usize,
    len: u32,
}

impl SgList {
    /// Returns `None` if the elements are too many or too long.
    #[inline]
    pub(crate) fn new(elements: impl IntoIterator<Item = Sge>) -> Option<Self> {
        let mut list = Self::default();
        for sge in elements {
            *list.elements.get_mut(list.count)? = sge;
            list.count += 1;
            list.len = list.len.checked_add(sge.len)?;
        }
        Some(list)
    }

    pub(crate) fn elements(&self) -> &[Sge] {
        self.elements.get(..self.count).unwrap_or_default()
    }

    pub(crate) fn len(&self) -> usize {
        self.len as usize
    }
}

/// The places and lengths, none of them empty, that hold `len` bytes of `elements` from `skip` on.
#[inline]
pub(crate) fn pieces(
    elements: &[Sge],
    mut skip: usize,
    mut len: usize,
) -> impl Iterator<Item = (Place, usize)> + '_ {
    elements.iter().filter_map(move |sge| {
        let skipped = skip.min(sge.len as usize);
        let taken = len.min(sge.len as usize - skipped);
        skip -= skipped;
        len -= taken;
        (taken > 0).then(|| (sge.place.skip(skipped), taken))
    })
}

/// The bytes of a Send or a Write.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Payload {
    Inline { bytes: [u8; MAX_INLINE], len: u32 },
    Gather(SgList),
}

/// What a request on the send queue asks for.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Operation {
    Send(Payload, SendKind),
    Write(Payload, Place),
    Read {
        read: Read,
        /// Invalidate the sink once it is filled.
        invalidate: bool,
    },
    Register(Extent),
    Invalidate(u32),
    /// Fails when its turn comes.
    Malformed,
}

/// A request on the send queue.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct SendRequest {
    pub(crate) id: u64,
    pub(crate) signalled: bool,
    /// It starts only when all earlier Reads are complete.
    pub(crate) fenced: bool,
    pub(crate) operation: Operation,
}

impl SendRequest {
    pub(crate) fn completion(&self, status: Status) -> Completion {
        let len = |payload: &Payload| match payload {
            Payload::Inline { len, .. } => *len,
            Payload::Gather(list) => list.len,
        };
        let (opcode, len) = match &self.operation {
            Operation::Send(payload, _) => (Opcode::Send, len(payload)),
            Operation::Write(payload, _) => (Opcode::Write, len(payload)),
            Operation::Read { read, .. } => (Opcode::Read, read.len),
            Operation::Register(_) => (Opcode::Register, 0),
            Operation::Invalidate(_) => (Opcode::Invalidate, 0),
            Operation::Malformed => (Opcode::Send, 0),
        };
        Completion {
            len,
            ..Completion::new(self.id, opcode, status)
        }
    }
}

/// A request on a receive queue.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Receive {
    pub(crate) id: u64,
    /// `None` if the request was malformed.
    pub(crate) buffers: Option<SgList>,
}

/// What has completed.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(crate) enum Opcode {
    #[default]
    Send,
    Write,
    Read,
    Register,
    Invalidate,
    Receive,
}

/// How a request ended.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(crate) enum Status {
    #[default]
    Success,
    LocalLength,
    LocalProtection,
    LocalOperation,
    RemoteAccess,
    Flushed,
}

/// A work completion.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(crate) struct Completion {
    pub(crate) id: u64,
    pub(crate) opcode: Opcode,
    pub(crate) status: Status,
    pub(crate) len: u32,
    /// The STag that a received Send has invalidated.
    pub(crate) invalidated: Option<u32>,
    pub(crate) solicited: bool,
}

impl Completion {
    pub(crate) fn new(id: u64, opcode: Opcode, status: Status) -> Self {
        Self {
            id,
            opcode,
            status,
            ..Self::default()
        }
    }
}
