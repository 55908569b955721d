// SPDX-License-Identifier: GPL-2.0

//! The bytes of an skb of any shape, in contiguous runs.
//!
//! An skb has bytes of its own, in its head and its page fragments. They are followed by those of
//! the skbs in its `frag_list`, which may have lists themselves: reassembly makes such a tree of a
//! packet that was fragmented both inside and outside a tunnel. `skb_seq_read()` skips the inner
//! lists, so it is of no use here.

use crate::abstractions::bindings;
use core::{
    mem,
    ptr, //
};

/// An skb in a tree, and the offset of its first byte in the root.
#[derive(Clone, Copy)]
struct Member {
    skb: *mut bindings::sk_buff,
    start: u32,
}

/// How far a tree has been read.
///
/// # Invariants
///
/// Both members are in the tree of `root`. `parent` is the root, or has `current` in its list.
#[derive(Clone, Copy)]
pub(super) struct Position {
    root: *mut bindings::sk_buff,
    current: Member,
    parent: Member,
}

impl Position {
    /// Returns the start of `root`.
    #[inline]
    pub(super) fn start_of(root: *mut bindings::sk_buff) -> Self {
        let current = Member {
            skb: root,
            start: 0,
        };
        // INVARIANT: Both are the root.
        Self {
            root,
            current,
            parent: current,
        }
    }

    /// Returns the root of the tree.
    #[inline]
    pub(super) fn root(&self) -> *mut bindings::sk_buff {
        self.root
    }

    /// Moves on to the skb that has `offset` among its own bytes, and returns the offset in those.
    ///
    /// # Safety
    ///
    /// The tree must be valid, and must not have changed since `start_of`.
    #[inline]
    unsafe fn seek(&mut self, offset: u32) -> Option<u32> {
        let mut has_descended = false;
        loop {
            let Member { skb, start } = self.current;
            let within = offset.checked_sub(start)?;
            // SAFETY: By the type invariant `skb` is in the tree, which the caller guarantees.
            let (len, list) = unsafe { ((*skb).len, bindings::skb_frag_list(skb)) };
            if within < len {
                let own = match list.is_null() {
                    true => len,
                    // SAFETY: `skb` is in the tree, which the caller guarantees.
                    false => unsafe { bindings::skb_pagelen(skb) },
                };
                if within < own {
                    return Some(within);
                }
                // INVARIANT: The first of its list follows an skb's own bytes.
                (self.parent, self.current.skb) = (self.current, list);
                (self.current.start, has_descended) = (start + own, true);
                continue;
            }
            // The root's neighbour is the next skb of its queue.
            if skb == self.root {
                return None;
            }
            // SAFETY: `skb` is in the tree, which the caller guarantees.
            let next = unsafe { bindings::skb_next_in_list(skb) };
            self.current = match next.is_null() {
                false => Member {
                    skb: next,
                    start: start + len,
                },
                // The list is shorter than the length of its parent says.
                true if has_descended => return None,
                // INVARIANT: The parent's own parent is not known, so the root stands in for it.
                true => mem::replace(&mut self.parent, Self::start_of(self.root).current),
            };
        }
    }

    /// Returns the contiguous bytes that start at `offset` in the root.
    ///
    /// The result is empty past the end, before the skb of the last call, and in a device's memory,
    /// which no CPU can read.
    ///
    /// # Safety
    ///
    /// The tree must be valid, and must not have changed since `start_of`.
    #[inline]
    pub(super) unsafe fn run_at(&mut self, offset: u32) -> *const [u8] {
        let mut start = ptr::null();
        // SAFETY: The caller guarantees the tree, and `seek` leaves `current` at an skb of it.
        let len = unsafe {
            self.seek(offset).map_or(0, |at| {
                bindings::skb_run_at(self.current.skb, at, &mut start)
            })
        };
        ptr::slice_from_raw_parts(start, len as usize)
    }
}
