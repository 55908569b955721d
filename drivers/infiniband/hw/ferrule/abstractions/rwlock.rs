// SPDX-License-Identifier: GPL-2.0

//! A spinning reader-writer lock that tasks share with softirqs.
//!
//! C header: [`include/linux/rwlock.h`](srctree/include/linux/rwlock.h)

use super::bindings;
use core::cell::UnsafeCell;
use kernel::{
    prelude::*,
    types::Opaque, //
};

/// All of these share one lock class, so none may be taken inside another.
#[pin_data]
pub(crate) struct RwLock<T> {
    #[pin]
    lock: Opaque<bindings::rwlock_t>,
    data: UnsafeCell<T>,
}

// SAFETY: The lock is not tied to a thread.
unsafe impl<T: Send> Send for RwLock<T> {}
// SAFETY: Any thread may get `&mut T`, and several may get `&T` at once.
unsafe impl<T: Send + Sync> Sync for RwLock<T> {}

impl<T> RwLock<T> {
    pub(crate) fn new(data: T) -> impl PinInit<Self> {
        pin_init!(Self {
            // SAFETY: `lock` is writable and pinned.
            lock <- Opaque::ffi_init(|lock| unsafe { bindings::rwlock_init(lock) }),
            data: UnsafeCell::new(data),
        })
    }

    /// The caller has softirqs off already: one that wrote would wait for us for ever.
    #[inline]
    pub(crate) fn read<R>(&self, then: impl FnOnce(&T) -> R) -> R {
        // SAFETY: The lock is initialised.
        unsafe { bindings::read_lock(self.lock.get()) };
        // SAFETY: The lock keeps writers out.
        let result = then(unsafe { &*self.data.get() });
        // SAFETY: Locked above.
        unsafe { bindings::read_unlock(self.lock.get()) };
        result
    }

    pub(crate) fn write<R>(&self, then: impl FnOnce(&mut T) -> R) -> R {
        // SAFETY: The lock is initialised.
        unsafe { bindings::write_lock_bh(self.lock.get()) };
        // SAFETY: The lock keeps everybody else out.
        let result = then(unsafe { &mut *self.data.get() });
        // SAFETY: Locked above.
        unsafe { bindings::write_unlock_bh(self.lock.get()) };
        result
    }
}
