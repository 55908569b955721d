// SPDX-License-Identifier: GPL-2.0

//! Payload, written straight into the pages that go on the wire.
//!
//! Records are packed back to back in a page, and TCP gets the pages by reference. So
//! many records cost one copy each and one trip through the stack together.

use super::Tcp;
use crate::abstractions::bindings;
use core::{
    ptr,
    slice, //
};
use kernel::prelude::*;
use rdma_support::SharedBytes;

/// The most payload that TCP puts in one GSO packet.
pub(crate) const GSO_PAYLOAD: usize = bindings::GSO_PAYLOAD;

/// Enough for a record of 64 KiB even when only single pages can be had.
const MAX_PIECES: usize = 17;

/// The longest send queue behind which records still go into the CPU's page.
const SHORT_QUEUE: usize = 4096;

/// The least that is worth using at the end of a page.
const MIN_PIECE: u32 = 32;

/// There is no room, or no memory, for a record now.
#[derive(Debug)]
pub struct Full;

/// Bytes that the client has written and TCP has not taken yet.
///
/// # Invariants
///
/// Each of the first `count` pieces holds a reference to its page and lies within it. Their
/// lengths add up to `bytes`. `end` is the address that follows the last piece, unless it is zero.
#[derive(Default)]
pub(crate) struct Staging {
    pieces: [bindings::bio_vec; MAX_PIECES],
    // These two are narrow because each connection has them.
    count: u32,
    bytes: u32,
    end: usize,
}

// SAFETY: A page's reference count is atomic, and it is freed from any context.
unsafe impl Send for Staging {}

impl Staging {
    /// Returns the number of bytes.
    #[inline]
    pub(crate) fn bytes(&self) -> usize {
        self.bytes as usize
    }

    /// Returns whether a few more records are sure to find room.
    #[inline]
    pub(crate) fn is_roomy(&self) -> bool {
        (self.count as usize) < MAX_PIECES - 4
    }

    /// Appends what `build` writes, or nothing if it fails. Also says whether it met [`Full`].
    #[inline]
    pub(crate) fn append<E>(
        &mut self,
        tcp: &mut Tcp,
        build: impl FnOnce(&mut Record<'_>) -> Result<(), E>,
    ) -> (Result<(), E>, bool) {
        let (before, frag) = (self.bytes(), Self::page_for(tcp, self.count == 0));
        let continues = |last: &&mut bindings::bio_vec| {
            ptr::eq(last.bv_page, frag.page) && last.bv_offset + last.bv_len == frag.offset
        };
        let is_open = self.end != 0 && self.last().filter(continues).is_some();
        // INVARIANT: If there is room, the last piece ends at `end`, where the page's free part starts.
        let mut record = Record {
            run: self.end as *mut u8,
            used: 0,
            room: if is_open {
                (frag.size - frag.offset) as usize
            } else {
                0
            },
            before,
            staging: self,
            frag,
            full: false,
        };
        let (result, full) = (build(&mut record), record.full);
        record.settle();
        (result.inspect_err(|_| self.truncate(before)), full)
    }

    /// Chooses the page to fill.
    ///
    /// A piece pins its whole page, yet TCP charges only its bytes. If a peer that does not
    /// acknowledge had its pieces between those of other sockets, it would pin their bytes too.
    #[inline]
    fn page_for(tcp: &mut Tcp, is_empty: bool) -> &mut bindings::page_frag {
        // TCP adds to a segment that it has not sent, so even a short queue could pin dozens.
        match tcp.queued() > SHORT_QUEUE || tcp.has_unsent() {
            true => tcp.frag(),
            false => tcp.cpu.frag(is_empty),
        }
    }

    #[inline]
    fn last(&mut self) -> Option<&mut bindings::bio_vec> {
        self.pieces.get_mut(self.count.checked_sub(1)? as usize)
    }

    /// Keeps only the first `bytes` bytes.
    pub(crate) fn truncate(&mut self, bytes: usize) {
        self.end = 0;
        while let excess @ 1.. = self.bytes().saturating_sub(bytes) {
            let Some(last) = self.last() else { break };
            let cut = excess.min(last.bv_len as usize);
            last.bv_len -= cut as u32;
            if last.bv_len == 0 {
                // SAFETY: `start_piece` gave the piece this reference, and the piece goes next.
                unsafe { bindings::frag_page_put(last.bv_page) };
                self.count -= 1;
            }
            self.bytes -= cut as u32;
        }
    }

    /// Gives TCP as much as it will take, and lets it send.
    pub(crate) fn flush(&mut self, tcp: &mut Tcp) {
        if self.bytes == 0 || !tcp.can_send() {
            return;
        }
        let mut message = bindings::msghdr {
            msg_flags: bindings::SEND_OWN_PAGES,
            ..Default::default()
        };
        let (pieces, count) = (self.pieces.as_ptr(), self.count as usize);
        let (iter, source) = (&mut message.msg_iter, bindings::ITER_SOURCE);
        // SAFETY: The first `count` pieces hold their pages, and add up to `bytes`.
        unsafe { bindings::iov_iter_bvec(iter, source, pieces, count, self.bytes()) };
        // SAFETY: The socket is locked, connected and not released. The call does not sleep: it
        // waits for nothing, the socket allocates atomically, and without an owner there is no
        // backlog. It takes its own references to the pages.
        let sent = unsafe { bindings::tcp_sendmsg_locked(tcp.sk(), &mut message, self.bytes()) };
        self.advance(sent.try_into().unwrap_or(0));
    }

    /// Forgets the first `bytes` bytes.
    fn advance(&mut self, mut bytes: usize) {
        let mut done = 0;
        for piece in self.pieces.iter_mut().take(self.count as usize) {
            let cut = bytes.min(piece.bv_len as usize);
            piece.bv_offset += cut as u32;
            piece.bv_len -= cut as u32;
            bytes -= cut;
            self.bytes -= cut as u32;
            if piece.bv_len != 0 {
                break;
            }
            // SAFETY: `start_piece` gave the piece this reference, and the piece goes below.
            unsafe { bindings::frag_page_put(piece.bv_page) };
            done += 1;
        }
        if self.bytes != 0 {
            self.pieces.copy_within(done..self.count as usize, 0);
        }
        self.count -= done as u32;
    }
}

impl Drop for Staging {
    fn drop(&mut self) {
        self.truncate(0);
    }
}

/// A record that is being written. It never shows a byte that was not written to it.
///
/// # Invariants
///
/// Unless `room` is zero, the `room` bytes at `run` are the free part of `frag`, and follow the last
/// piece. The first `used` of them are written, and so are all the pieces.
pub struct Record<'a> {
    staging: &'a mut Staging,
    /// The CPU's or the socket's. It holds a reference to its page, if it has one.
    frag: &'a mut bindings::page_frag,
    run: *mut u8,
    used: usize,
    room: usize,
    /// The staged bytes that are not this record's.
    before: usize,
    full: bool,
}

impl Record<'_> {
    /// Appends bytes.
    #[inline(always)]
    pub fn copy(&mut self, bytes: &[u8]) -> Result<(), Full> {
        // SAFETY: The slice is readable.
        unsafe { self.copy_with(bytes.as_ptr(), bytes.len(), ptr::copy_nonoverlapping) }
    }

    /// Appends bytes that somebody else may be writing.
    #[inline]
    pub fn copy_shared(&mut self, bytes: SharedBytes<'_>) -> Result<(), Full> {
        let (from, len) = bytes.as_raw();
        // SAFETY: By its invariant, a `SharedBytes` is readable.
        unsafe { self.copy_with(from, len, copy_shared) }
    }

    /// # Safety
    ///
    /// `len` bytes at `from` must be readable by `copy`, which must act as `memcpy()` does.
    #[inline(always)]
    unsafe fn copy_with(
        &mut self,
        from: *const u8,
        len: usize,
        copy: unsafe fn(*const u8, *mut u8, usize),
    ) -> Result<(), Full> {
        if len > self.room - self.used {
            // SAFETY: The caller guarantees the bytes.
            return unsafe { self.copy_across_pages(from, len) };
        }
        // SAFETY: The caller guarantees the source, and the type invariant that this part of the
        // page is free. Nothing is touched if `len` is zero.
        unsafe { copy(from, self.run.wrapping_add(self.used), len) };
        self.used += len;
        Ok(())
    }

    /// # Safety
    ///
    /// `len` bytes at `from` must be readable.
    #[inline(never)]
    unsafe fn copy_across_pages(
        &mut self,
        mut from: *const u8,
        mut len: usize,
    ) -> Result<(), Full> {
        while len > 0 {
            if self.used == self.room {
                self.start_piece().inspect_err(|_| self.full = true)?;
            }
            let count = len.min(self.room - self.used);
            // SAFETY: The caller guarantees the source, and the type invariant the room.
            unsafe { copy_shared(from, self.run.wrapping_add(self.used), count) };
            (from, len, self.used) = (from.wrapping_add(count), len - count, self.used + count);
        }
        Ok(())
    }

    /// Folds the record's bytes so far, in order.
    #[inline]
    pub fn fold<T>(&self, mut value: T, add: impl Fn(T, &[u8]) -> T) -> T {
        if self.staging.bytes() != self.before {
            let mut skip = self.before;
            for piece in self.staging.pieces.iter().take(self.staging.count as usize) {
                let skipped = skip.min(piece.bv_len as usize);
                skip -= skipped;
                if let len @ 1.. = piece.bv_len as usize - skipped {
                    // SAFETY: The piece holds its page, which is not in high memory.
                    let page = unsafe { bindings::page_virtual_address(piece.bv_page) };
                    let start = page.wrapping_add(piece.bv_offset as usize + skipped);
                    // SAFETY: By the invariants these bytes are written, and nobody changes them.
                    value = add(value, unsafe { slice::from_raw_parts(start, len) });
                }
            }
        }
        match self.used {
            0 => value,
            // SAFETY: By the type invariant these bytes are written, and only `self` reaches them.
            used => add(value, unsafe { slice::from_raw_parts(self.run, used) }),
        }
    }

    /// Moves the bytes that are written from the page's free part to the last piece.
    #[inline]
    fn settle(&mut self) {
        if let (used @ 1.., Some(last)) = (core::mem::take(&mut self.used), self.staging.last()) {
            last.bv_len += used as u32;
            self.frag.offset += used as u32;
            (self.run, self.room) = (self.run.wrapping_add(used), self.room - used);
            (self.staging.bytes, self.staging.end) =
                (self.staging.bytes + used as u32, self.run as usize);
        }
    }

    /// Adds a piece at the free part of a page that has room. The caller writes a byte to it.
    fn start_piece(&mut self) -> Result<(), Full> {
        self.settle();
        let (staging, frag) = (&mut *self.staging, &mut *self.frag);
        let piece = staging.pieces.get_mut(staging.count as usize).ok_or(Full)?;
        let flags = bindings::GFP_ATOMIC | bindings::__GFP_NOWARN;
        // SAFETY: `frag` is only ever filled by this call.
        if !unsafe { bindings::skb_page_frag_refill(MIN_PIECE, frag, flags) } {
            return Err(Full);
        }
        // SAFETY: `frag` holds a reference to its page.
        unsafe { bindings::frag_page_get(frag.page) };
        // INVARIANT: The piece gets the new reference.
        *piece = bindings::bio_vec {
            bv_page: frag.page,
            bv_len: 0,
            bv_offset: frag.offset,
        };
        staging.count += 1;
        // SAFETY: The page is valid. It is not in high memory, so it has an address.
        let page = unsafe { bindings::page_virtual_address(frag.page) };
        // INVARIANT: That is the free part, and the new piece ends where it starts.
        self.run = page.wrapping_add(frag.offset as usize);
        self.room = (frag.size - frag.offset) as usize;
        Ok(())
    }
}

/// # Safety
///
/// As for `memcpy()`, but the source may be changing.
#[inline]
unsafe fn copy_shared(from: *const u8, to: *mut u8, len: usize) {
    // SAFETY: The caller guarantees both ranges.
    unsafe { bindings::memcpy(to.cast(), from.cast(), len) };
}
