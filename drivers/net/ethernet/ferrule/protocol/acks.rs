// SPDX-License-Identifier: GPL-2.0

//! When TCP's acknowledgement of a short message waits for a packet that will carry it.
//!
//! TCP acknowledges every second segment at once, and that packet costs a third as much as a small
//! message. Yet the next request or the next message is usually microseconds away.

/// The longest wait. A sender with several segments in flight repeats the last one after 2 ms.
pub(crate) const DELAY_NS: u64 = 1_000_000;

/// This is less than half of TCP's initial window, so the sender can go on meanwhile.
const MAX_SEGMENTS: usize = 4;

/// The same for a path with large segments, where it keeps the sender's buffer from filling.
const MAX_BYTES: usize = 16 << 10;

/// Who is to acknowledge what has been read.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Ack {
    /// TCP, by its own rules.
    AsUsual,
    /// TCP's timer for delayed acknowledgements. A sender allows for that with one segment.
    Delayed,
    /// The adapter, within [`DELAY_NS`].
    Withheld,
}

/// The segments that have been read, and not acknowledged.
#[derive(Default)]
pub(crate) struct Unacknowledged(u8);

impl Unacknowledged {
    /// Counts `read` bytes that end a message. With them, `bytes` are not acknowledged.
    #[inline]
    pub(crate) fn add(&mut self, read: usize, bytes: usize, mss: usize) -> Ack {
        // Of earlier bytes that have not been counted, at least this many segments are known.
        let earlier = match bytes.saturating_sub(read) {
            0 => 0,
            earlier => earlier.div_ceil(mss).max(self.0.into()),
        };
        let segments = earlier + read.min(bytes).div_ceil(mss);
        self.0 = segments.try_into().unwrap_or(u8::MAX);
        match segments {
            1 => Ack::Delayed,
            2..=MAX_SEGMENTS if bytes <= MAX_BYTES => Ack::Withheld,
            _ => Ack::AsUsual,
        }
    }
}
