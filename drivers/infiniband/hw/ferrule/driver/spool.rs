// SPDX-License-Identifier: GPL-2.0

//! Where the payload of a split FPDU waits for its CRC.

use crate::protocol::fpdu::{
    Spool,
    MAX_SPOOLED, //
};
use kernel::{
    alloc::flags::__GFP_NOWARN,
    prelude::*, //
};

/// Small enough to be had in softirq, however fragmented memory is.
const CHUNK_LEN: usize = 4096;

/// Grows as the bytes arrive, so a peer pins no more than it has sent, rounded up to a chunk.
#[derive(Default)]
pub(super) struct Chunks {
    chunks: [KVec<u8>; MAX_SPOOLED.div_ceil(CHUNK_LEN)],
    len: usize,
}

impl Chunks {
    /// Adds the front of `bytes` to the first chunk that is not full, and returns its length.
    fn fill_chunk(&mut self, bytes: &[u8]) -> Option<usize> {
        let flags = GFP_ATOMIC | __GFP_NOWARN;
        let chunk = self.chunks.get_mut(self.len / CHUNK_LEN)?;
        let room = CHUNK_LEN - chunk.len();
        let piece = bytes.get(..room).unwrap_or(bytes);
        chunk.reserve(room, flags).ok()?;
        chunk.extend_from_slice(piece, flags).ok()?;
        self.len += piece.len();
        Some(piece.len())
    }
}

impl Spool for Chunks {
    fn append(&mut self, bytes: &[u8]) -> usize {
        let mut kept = 0;
        while let Some(rest @ [_, ..]) = bytes.get(kept..) {
            let Some(len) = self.fill_chunk(rest) else {
                break;
            };
            kept += len;
        }
        kept
    }

    fn pieces(&self) -> impl Iterator<Item = &[u8]> {
        let used = self.len.div_ceil(CHUNK_LEN);
        self.chunks.iter().take(used).map(|chunk| chunk.as_slice())
    }

    fn clear(&mut self) {
        let used = core::mem::take(&mut self.len).div_ceil(CHUNK_LEN);
        for chunk in self.chunks.iter_mut().take(used) {
            *chunk = KVec::new();
        }
    }
}
