// SPDX-License-Identifier: GPL-2.0

//! Network namespaces.
//!
//! C header: [`include/net/net_namespace.h`](srctree/include/net/net_namespace.h)

use crate::abstractions::bindings;
use core::ptr::NonNull;
use kernel::types::Opaque;

/// Returns whether namespaces have IPv6's tables. With `ipv6.disable=1` they are null.
pub fn has_ipv6() -> bool {
    // SAFETY: It has no requirements.
    unsafe { bindings::ipv6_mod_enabled() }
}

/// A network namespace. A borrowed one may already be dying.
#[repr(transparent)]
pub struct Net(Opaque<bindings::net>);

// SAFETY: A namespace may be used from any thread.
unsafe impl Send for Net {}
// SAFETY: The methods below use only what C synchronises or never changes.
unsafe impl Sync for Net {}

impl Net {
    /// Borrows a namespace.
    ///
    /// # Safety
    ///
    /// `raw` must stay valid for `'a`.
    #[inline]
    pub unsafe fn from_raw<'a>(raw: *const bindings::net) -> &'a Self {
        // SAFETY: The caller keeps it valid, and `Self` is transparent.
        unsafe { &*raw.cast() }
    }

    /// Returns the initial namespace.
    pub fn initial() -> &'static Self {
        // SAFETY: It is never freed.
        unsafe { Self::from_raw(&raw const bindings::init_net) }
    }

    /// Returns the C object.
    #[inline]
    pub fn as_raw(&self) -> *mut bindings::net {
        self.0.get()
    }

    /// Returns a number that no other namespace has had or will have.
    #[inline]
    pub fn cookie(&self) -> u64 {
        // SAFETY: The namespace is valid, and its cookie never changes.
        unsafe { (*self.as_raw()).net_cookie }
    }

    /// Keeps the namespace from dying, unless it has begun to.
    pub fn try_hold(&self) -> Option<NetRef> {
        // SAFETY: The namespace is valid.
        // INVARIANT: A pointer comes back only with a reference.
        NonNull::new(unsafe { bindings::maybe_get_net(self.as_raw()) }).map(NetRef)
    }
}

/// A reference that keeps a namespace alive.
///
/// # Invariants
///
/// It owns one reference to the namespace.
pub struct NetRef(NonNull<bindings::net>);

// SAFETY: `Net` is `Sync`, and any thread may drop the reference.
unsafe impl Send for NetRef {}
// SAFETY: `Net` is `Sync`.
unsafe impl Sync for NetRef {}

impl NetRef {
    /// Takes over a reference.
    ///
    /// # Safety
    ///
    /// The caller must own a reference to `raw`, which it gives up.
    pub unsafe fn from_raw(raw: NonNull<bindings::net>) -> Self {
        Self(raw)
    }
}

impl core::ops::Deref for NetRef {
    type Target = Net;

    #[inline]
    fn deref(&self) -> &Net {
        // SAFETY: Our reference keeps it valid.
        unsafe { Net::from_raw(self.0.as_ptr()) }
    }
}

impl Drop for NetRef {
    fn drop(&mut self) {
        // SAFETY: By the invariant, we own a reference.
        unsafe { bindings::put_net(self.0.as_ptr()) };
    }
}
