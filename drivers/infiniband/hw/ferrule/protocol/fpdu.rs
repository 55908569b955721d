// SPDX-License-Identifier: GPL-2.0

//! MPA framing: length, padding, markers and CRC (RFC 5044 4).

use crate::protocol::{
    ddp::{
        self,
        RawHeader, //
    },
    negotiate::Framing,
    terminate::Cause, //
};

const CRC_LEN: usize = 4;
const MARKER_LEN: usize = 4;
const MARKER_PERIOD: usize = 512;
/// RFC 5044 4.5 keeps the ULPDU length within these, whatever the segment size.
pub(crate) const MIN_ULPDU_LEN: usize = 128;
const MAX_ULPDU_LEN: usize = 64768;
/// What an FPDU has around its ULPDU, apart from padding and markers.
pub(crate) const FRAMING_LEN: usize = ddp::LENGTH_LEN + CRC_LEN;
/// No FPDU's length field can announce more payload.
pub(crate) const MAX_SPOOLED: usize = u16::MAX as usize;

/// Adds bytes to a CRC-32C, with no inversion before or after.
pub(crate) type Crc32c = fn(u32, &[u8]) -> u32;

/// The CRC of the FPDU so far, on a connection that may not use one.
#[derive(Clone, Copy)]
struct Digest {
    update: Option<Crc32c>,
    value: u32,
}

impl Digest {
    fn new(update: Option<Crc32c>) -> Self {
        Self { update, value: !0 }
    }

    #[inline]
    fn add(&mut self, bytes: &[u8]) {
        if let Some(update) = self.update {
            self.value = update(self.value, bytes);
        }
    }

    /// The CRC field: zero if none is used.
    fn field(&self) -> [u8; CRC_LEN] {
        self.update.map_or(0, |_| !self.value).to_le_bytes()
    }

    /// Adds the rest of an FPDU, which ends with its CRC field, and checks that.
    #[inline]
    fn verify(mut self, rest: &[u8]) -> Result<(), Cause> {
        if self.update.is_none() {
            return Ok(());
        }
        let (covered, field) = rest.split_last_chunk().ok_or(Cause::MPA_LENGTH)?;
        self.add(covered);
        (self.field() == *field).then_some(()).ok_or(Cause::MPA_CRC)
    }
}

fn pad_len(unpadded: usize) -> usize {
    unpadded.wrapping_neg() % 4
}

/// The transport has no room for now.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Full;

/// One FPDU's worth of the transport's send buffer.
pub(crate) trait Record {
    /// The next bytes, at least one and at most `max`. The caller fills them all.
    fn space(&mut self, max: usize) -> Result<&mut [u8], Full>;
}

/// The sending half of the framing.
#[derive(Clone, Copy)]
pub(crate) struct Framer {
    crc: Option<Crc32c>,
    /// Bytes until the next marker, if the peer wants markers.
    until_marker: Option<usize>,
}

impl Framer {
    pub(crate) fn new(framing: Framing, crc32c: Crc32c) -> Self {
        Self {
            crc: framing.crc.then_some(crc32c),
            until_marker: framing.markers.then_some(0),
        }
    }

    /// The longest ULPDU whose FPDU, if it is the next one, fits `room` bytes.
    #[inline]
    pub(crate) fn ulpdu_within(&self, room: usize) -> usize {
        let room = room - room % 4;
        let markers = self.until_marker.map_or(0, |first| {
            room.saturating_sub(first).div_ceil(MARKER_PERIOD)
        });
        room.saturating_sub(FRAMING_LEN + markers * MARKER_LEN)
            .min(MAX_ULPDU_LEN)
    }

    /// Writes one FPDU, and returns the framer for the next.
    ///
    /// `payload` fills each piece of the `payload_len` bytes, given the count of those before it.
    /// The CRC is taken from that copy, so it is right even if the source changes meanwhile.
    #[inline]
    pub(crate) fn frame<E: From<Full>>(
        mut self,
        record: &mut impl Record,
        header: &RawHeader,
        payload_len: usize,
        mut payload: impl FnMut(usize, &mut [u8]) -> Result<(), E>,
    ) -> Result<Self, E> {
        let header = header.bytes();
        let pad_start = header.len() + payload_len;
        let crc_start = pad_start + pad_len(payload_len);
        let mut digest = Digest::new(self.crc);
        // Bytes written, not counting markers, and the markers after the length field.
        let (mut at, mut markers) = (0, 0);

        // Nearly always the record has the whole FPDU in one piece.
        while let left @ 1.. = crc_start + CRC_LEN - at {
            if self.until_marker == Some(0) {
                put_marker(record, &mut digest, at + markers * MARKER_LEN)?;
                markers += usize::from(at > 0);
                self.until_marker = Some(MARKER_PERIOD - MARKER_LEN);
            }
            let piece = record.space(left.min(self.until_marker.unwrap_or(left)))?;
            let (covered, field) = split_mut(piece, crc_start.saturating_sub(at));
            let (data, pad) = split_mut(covered, pad_start.saturating_sub(at));
            let (head, body) = split_mut(data, header.len().saturating_sub(at));
            copy_from(head, header, at);
            if !body.is_empty() {
                payload(at + head.len() - header.len(), body)?;
            }
            copy_from(pad, &[0; 3], 0);
            digest.add(covered);
            copy_from(field, &digest.field(), at.saturating_sub(crc_start));
            at += piece.len();
            self.until_marker = self.until_marker.map(|it| it.saturating_sub(piece.len()));
        }
        Ok(self)
    }
}

#[inline]
fn split_mut(bytes: &mut [u8], max: usize) -> (&mut [u8], &mut [u8]) {
    bytes.split_at_mut(max.min(bytes.len()))
}

/// Fills `to` with the bytes of `from` that follow the first `skip`.
#[inline]
pub(crate) fn copy_from(to: &mut [u8], from: &[u8], skip: usize) {
    if let Some(from @ [_, ..]) = from.get(skip..skip + to.len()) {
        to.copy_from_slice(from);
    }
}

/// `pointer` is the marker's distance from the FPDU's length field: zero if it comes first.
#[cold]
fn put_marker(record: &mut impl Record, digest: &mut Digest, pointer: usize) -> Result<(), Full> {
    // CAST: `MAX_ULPDU_LEN` leaves room for the markers in 16 bits.
    let marker = (pointer as u32).to_be_bytes();
    digest.add(&marker);
    let mut done = 0;
    while done < MARKER_LEN {
        let piece = record.space(MARKER_LEN - done)?;
        copy_from(piece, &marker, done);
        done += piece.len();
    }
    Ok(())
}

/// Takes the segments that a [`Deframer`] finds.
pub(crate) trait Consumer {
    type Error: From<Cause>;

    /// A segment starts. On a connection with a CRC, that has been found right.
    fn begin(&mut self, header: &[u8], payload_len: usize) -> Result<(), Self::Error>;
    /// The next piece of its payload, never empty.
    fn place(&mut self, piece: &[u8]) -> Result<(), Self::Error>;
    /// The segment is whole.
    fn end(&mut self) -> Result<(), Self::Error>;
}

/// Holds the payload of one FPDU, at most [`MAX_SPOOLED`] bytes, until its CRC has arrived.
pub(crate) trait Spool: Default {
    /// Keeps as many of `bytes` as there is memory for, and returns their count.
    fn append(&mut self, bytes: &[u8]) -> usize;
    /// What has been kept, in order, in pieces that are not empty.
    fn pieces(&self) -> impl Iterator<Item = &[u8]>;
    fn clear(&mut self);
}

#[derive(Clone, Copy)]
enum Stage {
    Header,
    Payload { left: usize, pad: usize },
    Trailer { len: usize },
}

/// The receiving half of the framing.
///
/// With a CRC, the consumer sees nothing of an FPDU until that is checked (RFC 5044 6), as a
/// damaged header could send the payload anywhere. An FPDU that arrives in one piece is checked
/// in place, and the payload of any other is spooled. Without a CRC, payload is never buffered.
pub(crate) struct Deframer<S> {
    spool: S,
    crc: Option<Crc32c>,
    digest: Digest,
    stage: Stage,
    header: RawHeader,
    trailer: RawHeader,
}

/// Moves bytes from the front of `input` to `buffer` until that holds `len`, and says if it does.
fn collect(buffer: &mut RawHeader, len: usize, input: &mut &[u8]) -> bool {
    buffer.push(split_off(input, len.saturating_sub(buffer.bytes().len())));
    buffer.bytes().len() >= len
}

fn split_off<'a>(input: &mut &'a [u8], max: usize) -> &'a [u8] {
    let (front, rest) = input.split_at_checked(max).unwrap_or((input, &[]));
    *input = rest;
    front
}

impl<S: Spool> Deframer<S> {
    pub(crate) fn new(framing: Framing, crc32c: Crc32c) -> Self {
        let crc = framing.crc.then_some(crc32c);
        Self {
            spool: S::default(),
            crc,
            digest: Digest::new(crc),
            stage: Stage::Header,
            header: RawHeader::EMPTY,
            trailer: RawHeader::EMPTY,
        }
    }

    /// After an error of the consumer's, the header of the segment that it refused.
    pub(crate) fn culprit(&self) -> RawHeader {
        self.header
    }

    /// Takes the next bytes of the stream, and returns how many: all, unless the spool has no
    /// memory. An error ends the stream.
    pub(crate) fn feed<C: Consumer>(
        &mut self,
        bytes: &[u8],
        to: &mut C,
    ) -> Result<usize, C::Error> {
        let mut input = bytes;
        while !input.is_empty() {
            match self.stage {
                Stage::Header => {
                    if !self.whole_fpdu(&mut input, to)? {
                        self.split_header(&mut input, to)?;
                    }
                }
                Stage::Payload { left: 0, pad } => {
                    self.stage = Stage::Trailer { len: pad + CRC_LEN }
                }
                Stage::Payload { left, pad } => {
                    let offered = input.get(..left).unwrap_or(input);
                    let taken = match self.crc {
                        Some(_) => self.spool.append(offered),
                        None => to.place(offered).map(|()| offered.len())?,
                    };
                    if taken == 0 {
                        break;
                    }
                    let piece = split_off(&mut input, taken);
                    self.digest.add(piece);
                    let left = left - piece.len();
                    self.stage = Stage::Payload { left, pad };
                }
                Stage::Trailer { len } => {
                    if collect(&mut self.trailer, len, &mut input) {
                        self.digest.verify(self.trailer.bytes())?;
                        if self.crc.is_some() {
                            self.unspool(to)?;
                        }
                        to.end()?;
                        self.header.clear();
                        self.trailer.clear();
                        self.stage = Stage::Header;
                    }
                }
            }
        }
        Ok(bytes.len() - input.len())
    }

    fn unspool<C: Consumer>(&mut self, to: &mut C) -> Result<(), C::Error> {
        let payload_len = self.spool.pieces().map(<[u8]>::len).sum();
        to.begin(self.header.bytes(), payload_len)?;
        self.spool.pieces().try_for_each(|piece| to.place(piece))?;
        self.spool.clear();
        Ok(())
    }

    /// Handles the FPDU at the front of `input` in place, if all of it is there.
    fn whole_fpdu<C: Consumer>(&mut self, input: &mut &[u8], to: &mut C) -> Result<bool, C::Error> {
        let (Some(prefix), []) = (input.first_chunk(), self.header.bytes()) else {
            return Ok(false);
        };
        let (header_len, payload_len) = ddp::lengths(*prefix)?;
        let len = header_len + payload_len + pad_len(payload_len) + CRC_LEN;
        if input.len() < len {
            return Ok(false);
        }
        let mut fpdu = split_off(input, len);
        Digest::new(self.crc).verify(fpdu)?;
        let header = split_off(&mut fpdu, header_len);
        let payload = split_off(&mut fpdu, payload_len);
        to.begin(header, payload_len)
            .and_then(|()| match payload {
                [] => Ok(()),
                _ => to.place(payload),
            })
            .and_then(|()| to.end())
            .inspect_err(|_| self.header.push(header))?;
        Ok(true)
    }

    fn split_header<C: Consumer>(&mut self, input: &mut &[u8], to: &mut C) -> Result<(), C::Error> {
        collect(&mut self.header, ddp::PREFIX_LEN, input);
        let Some(prefix) = self.header.bytes().first_chunk() else {
            return Ok(());
        };
        let (header_len, left) = ddp::lengths(*prefix)?;
        if collect(&mut self.header, header_len, input) {
            self.digest = Digest::new(self.crc);
            self.digest.add(self.header.bytes());
            if self.crc.is_none() {
                to.begin(self.header.bytes(), left)?;
            }
            // Every header is a whole number of words, so the payload alone sets the padding.
            let pad = pad_len(left);
            self.stage = Stage::Payload { left, pad };
        }
        Ok(())
    }
}
