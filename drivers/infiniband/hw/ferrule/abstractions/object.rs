// SPDX-License-Identifier: GPL-2.0

//! Rust data behind a C struct that `ib_core` allocates and frees.

use core::mem::MaybeUninit;
use kernel::types::Opaque;

/// The allocation that `ib_core` makes when it is told `Object::<C, T>::SIZE`.
#[repr(C)]
pub(super) struct Object<C, T> {
    c: Opaque<C>,
    data: MaybeUninit<T>,
}

impl<C, T> Object<C, T> {
    pub(super) const SIZE: usize = {
        // All that `kzalloc()` promises.
        assert!(align_of::<Self>() <= 8);
        size_of::<Self>()
    };

    /// # Safety
    ///
    /// `c` must start an allocation of `Self::SIZE` bytes.
    unsafe fn slot(c: *mut C) -> *mut T {
        // SAFETY: The field is inside the allocation.
        unsafe { &raw mut (*c.cast::<Self>()).data }.cast()
    }

    /// # Safety
    ///
    /// `c` must start an allocation of `Self::SIZE` bytes, whose data nobody uses yet.
    pub(super) unsafe fn init(c: *mut C, data: T) {
        // SAFETY: The caller promises the room, and exclusive access to it.
        unsafe { Self::slot(c).write(data) }
    }

    /// # Safety
    ///
    /// [`Self::init`] must have been called for `c`, and [`Self::take`] must not be during `'a`.
    pub(super) unsafe fn data<'a>(c: *mut C) -> &'a T {
        // SAFETY: The caller promises that the data is there and stays there.
        unsafe { &*Self::slot(c) }
    }

    /// # Safety
    ///
    /// [`Self::init`] must have been called for `c`, and nobody may use the data any more.
    pub(super) unsafe fn take(c: *mut C) -> T {
        // SAFETY: The caller promises that the data is there, and gives it up.
        unsafe { Self::slot(c).read() }
    }
}
