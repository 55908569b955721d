// SPDX-License-Identifier: GPL-2.0

//! How long a connection outlives its client's close.
//!
//! The client counts what TCP has taken as sent, so it has to arrive whenever a closed socket's
//! data would. The socket is not an orphan, though, so TCP would probe a closed window and wait
//! for the peer's FIN for ever.

use super::limits::{
    LINGER_POLL_MS,
    MAX_RTO_MS,
    MIN_LINGER_MS, //
};

/// How far the peer has followed a close.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Progress {
    /// It has acknowledged up to this sequence number, which is short of our FIN.
    Acknowledged(u32),
    /// It has everything, and only its own FIN is missing.
    Delivered,
}

/// What to do about a closing connection.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Verdict {
    /// Look again after this many milliseconds.
    Wait(u64),
    /// The peer takes no more data: reset the connection.
    Abort,
    /// The peer does not close: let go without a reset, which could cost it unread data.
    Release,
}

/// The peer's latest progress, and when that was first seen.
#[derive(Default)]
pub(crate) struct Linger(Option<(Progress, u64)>);

impl Linger {
    /// `fin_wait_ms` is the client's patience once all is delivered.
    pub(crate) fn judge(
        &mut self,
        now_ms: u64,
        progress: Progress,
        orphan_retries: u32,
        fin_wait_ms: u64,
    ) -> Verdict {
        self.0.take_if(|(seen, _)| *seen != progress);
        let (_, since) = *self.0.get_or_insert((progress, now_ms));
        let (limit, overdue) = match progress {
            Progress::Acknowledged(_) => (
                MIN_LINGER_MS.max(u64::from(orphan_retries) * MAX_RTO_MS),
                Verdict::Abort,
            ),
            Progress::Delivered => (fin_wait_ms, Verdict::Release),
        };
        match limit.saturating_sub(now_ms.saturating_sub(since)) {
            0 => overdue,
            left => Verdict::Wait(left.min(LINGER_POLL_MS)),
        }
    }
}
