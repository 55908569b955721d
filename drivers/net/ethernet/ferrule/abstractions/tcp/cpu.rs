// SPDX-License-Identifier: GPL-2.0

//! What each CPU keeps for the data path: its current socket, two pages to fill and a budget.
//!
//! Sockets with short send queues share the CPU's pages, so that such a connection holds none.

use crate::abstractions::bindings;
use core::ptr::{
    self,
    NonNull, //
};

/// This CPU's state, for the time that it works on one socket.
///
/// # Invariants
///
/// Softirqs are off for this value, and `state` is this CPU's. Its `locked` is not null, so no
/// other `Cpu` exists on this CPU.
pub(super) struct Cpu {
    state: NonNull<bindings::stream_cpu>,
}

impl Cpu {
    /// Starts work on `sk`, unless interrupts are off or this CPU is working on a socket already.
    #[inline]
    pub(super) fn enter(sk: NonNull<bindings::sock>) -> Option<Self> {
        // SAFETY: It has no requirements.
        if unsafe { bindings::irqs_off() } {
            return None;
        }
        // SAFETY: Interrupts are on.
        unsafe { bindings::local_bh_disable() };
        // SAFETY: With softirqs off we stay on this CPU. Per-CPU pointers are not null.
        let state = unsafe { NonNull::new_unchecked(bindings::stream_this_cpu()) };
        // SAFETY: Only this CPU uses the field, with softirqs off and never in an interrupt.
        let locked = unsafe { &mut (*state.as_ptr()).locked };
        if !locked.is_null() {
            // SAFETY: This pairs with the call above.
            unsafe { bindings::local_bh_enable() };
            return None;
        }
        *locked = sk.as_ptr();
        // INVARIANT: Established above.
        Some(Self { state })
    }

    /// Returns whether the caller was called by work on `sk`.
    #[inline]
    pub(super) fn is_inside(sk: NonNull<bindings::sock>) -> bool {
        // SAFETY: It has no requirements.
        if unsafe { bindings::irqs_off() } {
            return false;
        }
        let _pinned = rdma_support::sync::disable_bh();
        // SAFETY: Only this CPU uses the field, with softirqs off and never in an interrupt.
        unsafe { (*bindings::stream_this_cpu()).locked == sk.as_ptr() }
    }

    /// Returns the page to fill. If there is one, the CPU holds a reference to it.
    ///
    /// A page is used again once all that was sent from it is acknowledged. With steady traffic one
    /// page would never get there, and each new one has to be zeroed. So if `may_change`, a page that
    /// is half full makes way for the other.
    #[inline]
    pub(super) fn frag(&mut self, may_change: bool) -> &mut bindings::page_frag {
        // SAFETY: Only a `Cpu` uses the pages, and `enter` allows one at a time on each CPU.
        let [current, other] = unsafe { &mut (*self.state.as_ptr()).frags };
        if may_change && current.offset > current.size / 2 {
            core::mem::swap(current, other);
        }
        current
    }

    /// Returns what the CPU may still copy. The caller must not call out while it has the result.
    #[inline]
    pub(super) fn budget(&mut self) -> &mut bindings::stream_budget {
        // SAFETY: Only this CPU uses the field, with softirqs off and never in an interrupt.
        unsafe { &mut (*self.state.as_ptr()).budget }
    }
}

impl Drop for Cpu {
    #[inline]
    fn drop(&mut self) {
        // SAFETY: Softirqs have been off since `enter`, so the state is still this CPU's.
        unsafe { (*self.state.as_ptr()).locked = ptr::null_mut() };
        // SAFETY: This pairs with the call in `enter`.
        unsafe { bindings::local_bh_enable() };
    }
}

/// Frees each CPU's pages when it is dropped.
pub(crate) struct Pages(());

impl Pages {
    /// Takes charge of the pages.
    ///
    /// # Safety
    ///
    /// No socket may be worked on once the value's drop has begun.
    pub(crate) unsafe fn new() -> Self {
        Self(())
    }
}

impl Drop for Pages {
    fn drop(&mut self) {
        // SAFETY: As `new` demands, the CPUs have done with their state.
        unsafe { bindings::stream_put_pages() };
    }
}
