// SPDX-License-Identifier: GPL-2.0

//! A spinning reader-writer lock that tasks share with softirqs.
//!
//! C header: [`include/linux/rwlock.h`](srctree/include/linux/rwlock.h)

use super::bindings;
use core::{
    cell::UnsafeCell,
    ops::Deref, //
};
use kernel::{
    prelude::*,
    processor::cpu_relax,
    sync::atomic::{
        Atomic,
        Relaxed, //
    },
    types::{
        NotThreadSafe,
        Opaque, //
    }, //
};
use rdma_support::sync::disable_bh;

/// All of these share one lock class, so none may be taken inside another.
#[pin_data]
pub(crate) struct RwLock<T> {
    #[pin]
    lock: Opaque<bindings::rwlock_t>,
    /// `rwlock_t` lets readers in softirq overtake a waiting writer, for as long as they overlap.
    writers: Atomic<u32>,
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
            writers: Atomic::new(0),
            data: UnsafeCell::new(data),
        })
    }

    /// The caller has softirqs off already: one that wrote would wait for us for ever.
    #[inline]
    pub(crate) fn read(&self) -> ReadGuard<'_, T> {
        while self.writers.load(Relaxed) != 0 {
            cpu_relax();
        }
        // SAFETY: The lock is initialised.
        unsafe { bindings::read_lock(self.lock.get()) };
        // INVARIANT: Just locked.
        ReadGuard(self, NotThreadSafe::default())
    }

    pub(crate) fn write<R>(&self, then: impl FnOnce(&mut T) -> R) -> R {
        let _bh = disable_bh();
        self.writers.add(1, Relaxed);
        // SAFETY: The lock is initialised.
        unsafe { bindings::write_lock(self.lock.get()) };
        self.writers.fetch_sub(1, Relaxed);
        // SAFETY: The lock keeps everybody else out.
        let result = then(unsafe { &mut *self.data.get() });
        // SAFETY: Locked above.
        unsafe { bindings::write_unlock(self.lock.get()) };
        result
    }
}

/// # Invariants
///
/// This task holds the lock for reading, once for this guard.
pub(crate) struct ReadGuard<'a, T>(&'a RwLock<T>, NotThreadSafe);

impl<T> Deref for ReadGuard<'_, T> {
    type Target = T;

    #[inline]
    fn deref(&self) -> &T {
        // SAFETY: By the invariant, the lock keeps writers out.
        unsafe { &*self.0.data.get() }
    }
}

impl<T> Drop for ReadGuard<'_, T> {
    #[inline]
    fn drop(&mut self) {
        // SAFETY: By the invariant, we hold the lock.
        unsafe { bindings::read_unlock(self.0.lock.get()) };
    }
}
