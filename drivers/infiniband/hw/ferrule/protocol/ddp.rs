// SPDX-License-Identifier: GPL-2.0

//! The DDP and RDMAP headers of a segment (RFC 5041 4, RFC 5040 4).
//!
//! A header here runs from MPA's length field to the last fixed field, so it includes the body of
//! a Read Request and the control word of a Terminate.

use crate::protocol::terminate::Cause;

/// MPA's length field, which does not count itself.
pub(crate) const LENGTH_LEN: usize = 2;
/// The length field and the two control bytes: enough to know how long the header is.
pub(crate) const PREFIX_LEN: usize = 4;
const TAGGED_LEN: usize = 16;
const UNTAGGED_LEN: usize = 20;
const TERMINATE_LEN: usize = 24;
const READ_REQUEST_LEN: usize = 48;

const TAGGED: u8 = 0x80;
const LAST: u8 = 0x40;
const DDP_VERSION_MASK: u8 = 0x03;
const DDP_VERSION: u8 = 0x01;
const RDMAP_VERSION_MASK: u8 = 0xc0;
const RDMAP_VERSION: u8 = 0x40;
const OPCODE_MASK: u8 = 0x0f;

const WRITE: u8 = 0;
const READ_REQUEST: u8 = 1;
const READ_RESPONSE: u8 = 2;
const SEND: u8 = 3;
const SEND_INVALIDATE: u8 = 4;
const SEND_SOLICITED: u8 = 5;
const SEND_SOLICITED_INVALIDATE: u8 = 6;
const TERMINATE: u8 = 7;

const SEND_QUEUE: u32 = 0;
const READ_QUEUE: u32 = 1;
const TERMINATE_QUEUE: u32 = 2;

/// The sequence number of the first message on each untagged queue.
pub(crate) const FIRST_MSN: u32 = 1;

/// A place in a registered region.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(crate) struct Place {
    pub(crate) stag: u32,
    pub(crate) offset: u64,
}

impl Place {
    /// `bytes` further on. Whoever grants access to a place notices a wrap.
    pub(crate) fn skip(self, bytes: usize) -> Self {
        Self {
            offset: self.offset.wrapping_add(bytes as u64),
            ..self
        }
    }
}

/// What an RDMA Read asks for.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(crate) struct Read {
    pub(crate) sink: Place,
    pub(crate) source: Place,
    pub(crate) len: u32,
}

/// The variants of Send.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(crate) struct SendKind {
    pub(crate) solicited: bool,
    pub(crate) invalidate: Option<u32>,
}

/// What a segment is.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Segment {
    Write(Place),
    ReadResponse(Place),
    ReadRequest {
        msn: u32,
        read: Read,
    },
    Send {
        msn: u32,
        offset: u32,
        kind: SendKind,
    },
    Terminate {
        cause: Cause,
        flags: u8,
    },
}

/// The lengths of the header and of the payload of the FPDU that starts with `prefix`.
pub(crate) fn lengths([high, low, ddp, rdmap]: [u8; PREFIX_LEN]) -> Result<(usize, usize), Cause> {
    let header = match rdmap & OPCODE_MASK {
        _ if ddp & TAGGED != 0 => TAGGED_LEN,
        READ_REQUEST => READ_REQUEST_LEN,
        TERMINATE => TERMINATE_LEN,
        _ => UNTAGGED_LEN,
    };
    let total = LENGTH_LEN + usize::from(u16::from_be_bytes([high, low]));
    Ok((header, total.checked_sub(header).ok_or(Cause::MPA_LENGTH)?))
}

/// Reads big-endian fields off the front of a header.
struct Fields<'a>(&'a [u8]);

impl Fields<'_> {
    fn bytes<const N: usize>(&mut self) -> Result<[u8; N], Cause> {
        let (field, rest) = self.0.split_first_chunk().ok_or(Cause::MPA_LENGTH)?;
        self.0 = rest;
        Ok(*field)
    }

    fn word(&mut self) -> Result<u32, Cause> {
        self.bytes().map(u32::from_be_bytes)
    }

    fn place(&mut self) -> Result<Place, Cause> {
        Ok(Place {
            stag: self.word()?,
            offset: self.bytes().map(u64::from_be_bytes)?,
        })
    }
}

impl Segment {
    /// Parses a header into the segment and whether it is the last of its message.
    #[inline]
    pub(crate) fn parse(header: &[u8]) -> Result<(Self, bool), Cause> {
        let mut fields = Fields(header);
        let [_, _, ddp, rdmap] = fields.bytes()?;
        let (tagged, last) = (ddp & TAGGED != 0, ddp & LAST != 0);
        if ddp & DDP_VERSION_MASK != DDP_VERSION {
            return Err(match tagged {
                true => Cause::TAGGED_VERSION,
                false => Cause::UNTAGGED_VERSION,
            });
        }
        if rdmap & RDMAP_VERSION_MASK != RDMAP_VERSION {
            return Err(Cause::RDMAP_VERSION);
        }
        let segment = match (tagged, rdmap & OPCODE_MASK) {
            (true, WRITE) => Self::Write(fields.place()?),
            (true, READ_RESPONSE) => Self::ReadResponse(fields.place()?),
            (true, _) => return Err(Cause::RDMAP_OPCODE),
            (false, opcode) => Self::parse_untagged(opcode, fields)?,
        };
        Ok((segment, last))
    }

    fn parse_untagged(opcode: u8, mut fields: Fields<'_>) -> Result<Self, Cause> {
        let (stag, queue) = (fields.word()?, fields.word()?);
        let (msn, offset) = (fields.word()?, fields.word()?);
        match (opcode, queue) {
            (SEND..=SEND_SOLICITED_INVALIDATE, SEND_QUEUE) => {
                let invalidates = matches!(opcode, SEND_INVALIDATE | SEND_SOLICITED_INVALIDATE);
                let kind = SendKind {
                    solicited: opcode >= SEND_SOLICITED,
                    invalidate: invalidates.then_some(stag),
                };
                Ok(Self::Send { msn, offset, kind })
            }
            (READ_REQUEST, READ_QUEUE) if offset != 0 => Err(Cause::UNTAGGED_OFFSET),
            (READ_REQUEST, READ_QUEUE) => {
                let (sink, len, source) = (fields.place()?, fields.word()?, fields.place()?);
                let read = Read { sink, source, len };
                Ok(Self::ReadRequest { msn, read })
            }
            // A Terminate is never answered with one, whatever else is wrong with it.
            (TERMINATE, _) => {
                let [kind, code, flags, _] = fields.bytes()?;
                let cause = Cause([kind, code]);
                Ok(Self::Terminate { cause, flags })
            }
            (READ_REQUEST | SEND..=SEND_SOLICITED_INVALIDATE, _) => Err(Cause::UNTAGGED_QUEUE),
            _ => Err(Cause::RDMAP_OPCODE),
        }
    }

    /// The length of this segment's header, without MPA's length field.
    pub(crate) fn overhead(&self) -> usize {
        let len = match self {
            Self::Write(_) | Self::ReadResponse(_) => TAGGED_LEN,
            Self::Send { .. } => UNTAGGED_LEN,
            Self::Terminate { .. } => TERMINATE_LEN,
            Self::ReadRequest { .. } => READ_REQUEST_LEN,
        };
        len - LENGTH_LEN
    }

    /// The segment of the same message that starts `bytes` later.
    pub(crate) fn skip(self, bytes: usize) -> Self {
        match self {
            Self::Write(place) => Self::Write(place.skip(bytes)),
            Self::ReadResponse(place) => Self::ReadResponse(place.skip(bytes)),
            Self::Send { msn, offset, kind } => {
                // CAST: a message is shorter than 4 GiB.
                let offset = offset.wrapping_add(bytes as u32);
                Self::Send { msn, offset, kind }
            }
            whole => whole,
        }
    }

    /// The header for `payload_len` bytes of payload, which must fit the 16-bit length field.
    #[inline]
    pub(crate) fn emit(&self, payload_len: usize, last: bool) -> RawHeader {
        let mut raw = RawHeader::EMPTY;
        raw.push(&((self.overhead() + payload_len) as u16).to_be_bytes());
        let ddp = DDP_VERSION | (u8::from(last) * LAST);
        let mut untagged = |opcode: u8, words: [u32; 4]| {
            raw.push(&[ddp, RDMAP_VERSION | opcode]);
            for word in words {
                raw.push(&word.to_be_bytes());
            }
        };
        match *self {
            Self::Write(place) => {
                raw.push(&[ddp | TAGGED, RDMAP_VERSION | WRITE]);
                raw.push_place(place);
            }
            Self::ReadResponse(place) => {
                raw.push(&[ddp | TAGGED, RDMAP_VERSION | READ_RESPONSE]);
                raw.push_place(place);
            }
            Self::Send { msn, offset, kind } => {
                let opcode = match (kind.solicited, kind.invalidate) {
                    (false, None) => SEND,
                    (false, Some(_)) => SEND_INVALIDATE,
                    (true, None) => SEND_SOLICITED,
                    (true, Some(_)) => SEND_SOLICITED_INVALIDATE,
                };
                let stag = kind.invalidate.unwrap_or(0);
                untagged(opcode, [stag, SEND_QUEUE, msn, offset]);
            }
            Self::ReadRequest { msn, read } => {
                untagged(READ_REQUEST, [0, READ_QUEUE, msn, 0]);
                raw.push_place(read.sink);
                raw.push(&read.len.to_be_bytes());
                raw.push_place(read.source);
            }
            Self::Terminate { cause, flags } => {
                untagged(TERMINATE, [0, TERMINATE_QUEUE, FIRST_MSN, 0]);
                raw.push(&[cause.0[0], cause.0[1], flags, 0]);
            }
        }
        raw
    }
}

/// A header, or the start of one, as it is on the wire.
#[derive(Clone, Copy)]
pub(crate) struct RawHeader {
    bytes: [u8; READ_REQUEST_LEN],
    len: u8,
}

impl RawHeader {
    pub(crate) const EMPTY: Self = Self {
        bytes: [0; READ_REQUEST_LEN],
        len: 0,
    };

    /// Appends `bytes`, unless no header is that long.
    #[inline(always)]
    pub(crate) fn push(&mut self, bytes: &[u8]) {
        let len = usize::from(self.len);
        if let Some(room) = self.bytes.get_mut(len..len + bytes.len()) {
            room.copy_from_slice(bytes);
            // CAST: It fitted the array.
            self.len += bytes.len() as u8;
        }
    }

    #[inline(always)]
    fn push_place(&mut self, place: Place) {
        self.push(&place.stag.to_be_bytes());
        self.push(&place.offset.to_be_bytes());
    }

    pub(crate) fn clear(&mut self) {
        self.len = 0;
    }

    pub(crate) fn bytes(&self) -> &[u8] {
        self.bytes.get(..self.len.into()).unwrap_or_default()
    }

    pub(crate) fn is_read_request(&self) -> bool {
        usize::from(self.len) == READ_REQUEST_LEN
    }
}
