// SPDX-License-Identifier: GPL-2.0

//! Decides when doorbells are worth coalescing.
//!
//! A trip through TCP costs far more than a small message, so a process that streams them gains
//! from a short delay: it posts on without doorbells, and all its messages share one trip. A
//! process that waits for each message only loses. We find out which by trying now and then.

/// Lone small messages, with nothing received in between, before a try.
const STREAK: u32 = 256;
/// Messages in one trip that make the delay worth while.
const BATCH: usize = 8;

#[derive(Default)]
pub(crate) struct Pacer {
    streak: u32,
}

impl Pacer {
    pub(crate) fn coalesces(&self) -> bool {
        self.streak >= STREAK
    }

    /// One trip has carried `messages` messages in `fpdus` FPDUs.
    pub(crate) fn sent(&mut self, messages: usize, fpdus: usize) {
        self.streak = match (messages, self.coalesces()) {
            _ if fpdus > messages => 0,
            (0, _) | (BATCH.., true) => self.streak,
            (..BATCH, false) => self.streak + 1,
            // The delay gathered too little, or the process batches by itself.
            _ => 0,
        };
    }

    /// The peer has spoken, so the process may be waiting for answers.
    pub(crate) fn received(&mut self) {
        self.streak = 0;
    }
}
