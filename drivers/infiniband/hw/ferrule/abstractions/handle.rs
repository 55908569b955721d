// SPDX-License-Identifier: GPL-2.0

//! Handles by which the driver raises events on objects that `ib_core` may free at any time.

use super::bindings;
use core::ops::Deref;
use kernel::{
    prelude::*,
    sync::{
        atomic::{
            Acquire,
            Atomic,
            AtomicFlag,
            Full,
            Relaxed, //
        },
        Arc,
        Completion, //
    }, //
};

/// A C object that may be gone, in which case nothing happens.
///
/// # Invariants
///
/// `raw` is valid while `users` is not zero. Once zero, that stays zero.
#[pin_data]
pub(crate) struct Handle<C> {
    raw: *mut C,
    users: Atomic<usize>,
    #[pin]
    unused: Completion,
}

// SAFETY: The objects of `ib_core` may be used from any thread.
unsafe impl<C> Send for Handle<C> {}
// SAFETY: As above, and the count is atomic.
unsafe impl<C> Sync for Handle<C> {}

pub(crate) type CqHandle = Handle<bindings::ib_cq>;
pub(crate) type SrqHandle = Handle<bindings::ib_srq>;
pub(crate) type QpHandle = Handle<bindings::ib_qp>;

impl<C> Handle<C> {
    /// Keeps the object from being freed until [`Self::release`].
    pub(super) fn acquire(&self) -> Option<*mut C> {
        let mut users = self.users.load(Relaxed);
        while users != 0 {
            match self.users.cmpxchg(users, users + 1, Acquire) {
                Ok(_) => return Some(self.raw),
                Err(seen) => users = seen,
            }
        }
        None
    }

    /// # Safety
    ///
    /// The caller must own a use of the object, which it gives up.
    pub(super) unsafe fn release(&self) {
        if self.users.fetch_sub(1, Full) == 1 {
            self.unused.complete_all();
        }
    }

    fn with(&self, then: impl FnOnce(*mut C)) {
        if let Some(raw) = self.acquire() {
            then(raw);
            // SAFETY: Acquired above.
            unsafe { self.release() };
        }
    }
}

/// The object's own use of its handle. Dropping it revokes the handle.
pub(super) struct Anchor<C> {
    handle: Arc<Handle<C>>,
    revoked: AtomicFlag,
}

impl<C> Anchor<C> {
    /// # Safety
    ///
    /// `raw` must be valid until the anchor has been dropped.
    pub(super) unsafe fn new(raw: *mut C) -> Result<Self> {
        // INVARIANT: The anchor is the first user, and outlasts the others.
        let handle = pin_init!(Handle::<C> {
            raw,
            users: Atomic::new(1),
            unused <- Completion::new(),
        });
        Ok(Self {
            handle: Arc::pin_init(handle, GFP_KERNEL)?,
            revoked: AtomicFlag::new(false),
        })
    }

    /// Sleeps until nobody uses the object through the handle, nor ever will.
    pub(super) fn revoke(&self) {
        if !self.revoked.xchg(true, Relaxed) {
            // SAFETY: This is the use that `new` counted, and it is given up once.
            unsafe { self.handle.release() };
        }
        self.handle.unused.wait_for_completion();
    }
}

impl<C> Deref for Anchor<C> {
    type Target = Arc<Handle<C>>;

    fn deref(&self) -> &Self::Target {
        &self.handle
    }
}

impl<C> Drop for Anchor<C> {
    fn drop(&mut self) {
        self.revoke();
    }
}

/// Calls the event handler of the C object behind a handle.
macro_rules! raise {
    ($handle:expr, $element:ident, $context:ident, $event:expr) => {
        $handle.with(|raw| {
            let (device, handler, context) =
                // SAFETY: `with` keeps the object valid, and these fields are set at its creation.
                unsafe { ((*raw).device, (*raw).event_handler, (*raw).$context) };
            let mut event = bindings::ib_event {
                device,
                element: bindings::ib_event__bindgen_ty_1 { $element: raw },
                event: $event,
            };
            if let Some(handler) = handler {
                // SAFETY: The consumer gave the handler and its context for this object's events.
                unsafe { handler(&mut event, context) };
            }
        })
    };
}

impl CqHandle {
    /// Calls the completion handler. The caller makes sure that no two calls overlap.
    pub(crate) fn completed(&self) {
        self.with(|cq| {
            // SAFETY: `with` keeps the queue valid, and these are set before it is first armed.
            let (handler, context) = unsafe { ((*cq).comp_handler, (*cq).cq_context) };
            if let Some(handler) = handler {
                // SAFETY: The consumer gave the handler and its context for this queue.
                unsafe { handler(cq, context) };
            }
        });
    }

    pub(crate) fn overflowed(&self) {
        raise!(
            self,
            cq,
            cq_context,
            bindings::ib_event_type_IB_EVENT_CQ_ERR
        );
    }
}

impl SrqHandle {
    pub(crate) fn limit_reached(&self) {
        raise!(
            self,
            srq,
            srq_context,
            bindings::ib_event_type_IB_EVENT_SRQ_LIMIT_REACHED
        );
    }
}

/// An asynchronous event of a queue pair.
#[derive(Clone, Copy)]
pub(crate) enum QpEvent {
    Fatal,
    RequestError,
    AccessError,
    /// It takes no more buffers from its shared receive queue.
    LastReceive,
}

impl QpHandle {
    pub(crate) fn raise(&self, event: QpEvent) {
        let event = match event {
            QpEvent::Fatal => bindings::ib_event_type_IB_EVENT_QP_FATAL,
            QpEvent::RequestError => bindings::ib_event_type_IB_EVENT_QP_REQ_ERR,
            QpEvent::AccessError => bindings::ib_event_type_IB_EVENT_QP_ACCESS_ERR,
            QpEvent::LastReceive => bindings::ib_event_type_IB_EVENT_QP_LAST_WQE_REACHED,
        };
        raise!(self, qp, qp_context, event);
    }

    /// What names the queue pair in a kernel consumer's completions. Never zero.
    pub(crate) fn cookie(&self) -> u64 {
        self.raw as usize as u64
    }
}

#[kunit_tests(iw_ferrule_handle)]
mod tests {
    use super::*;

    #[test]
    fn is_dead_once_its_anchor_is_gone() -> Result {
        let mut object = 0u32;
        // SAFETY: `object` outlives the anchor.
        let anchor = unsafe { Anchor::new(&raw mut object) }?;
        let handle = Arc::clone(&anchor);
        let mut calls = 0;
        handle.with(|_| calls += 1);
        drop(anchor);
        handle.with(|_| calls += 1);
        assert_eq!(calls, 1);
        Ok(())
    }
}
