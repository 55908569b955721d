// SPDX-License-Identifier: GPL-2.0

//! Exclusion of softirqs, and waiting with a time limit.
//!
//! C header: [`include/linux/spinlock.h`](srctree/include/linux/spinlock.h)

use crate::bindings as helpers;
use core::{
    ops::Deref,
    ptr, //
};
use kernel::{
    bindings,
    prelude::*,
    sync::lock::{
        Backend,
        Guard,
        Lock, //
    },
    time::{
        msecs_to_jiffies,
        Msecs, //
    },
    types::{
        NotThreadSafe,
        Opaque, //
    }, //
};

/// Creates a [`SpinLockBh`] initialiser with a lock class of its own.
#[macro_export]
macro_rules! new_spinlock_bh {
    ($inner:expr $(, $name:literal)? $(,)?) => {
        $crate::sync::SpinLockBh::new(
            $inner,
            ::kernel::optional_name!($($name)?),
            ::kernel::static_lock_class!(),
        )
    };
}

/// A spinlock that tasks share with softirqs. Not for use with interrupts off.
pub type SpinLockBh<T> = Lock<T, SpinLockBhBackend>;

/// The backend of a [`SpinLockBh`]. With `IS_NESTED` it leaves softirqs as they are.
pub struct SpinLockBhBackend<const IS_NESTED: bool = false>;

// SAFETY: `spinlock_t` gives mutual exclusion, and the default `relock` calls `lock`.
unsafe impl<const IS_NESTED: bool> Backend for SpinLockBhBackend<IS_NESTED> {
    type State = bindings::spinlock_t;
    type GuardState = ();

    #[inline]
    unsafe fn init(ptr: *mut Self::State, name: *const c_char, key: *mut bindings::lock_class_key) {
        // SAFETY: The caller promises that `ptr` is writable and that `name` and `key` last.
        unsafe { bindings::__spin_lock_init(ptr, name, key) }
    }

    #[inline]
    unsafe fn lock(ptr: *mut Self::State) {
        // SAFETY: The caller promises that the lock is initialised.
        unsafe {
            match IS_NESTED {
                true => bindings::spin_lock(ptr),
                false => helpers::spin_lock_bh(ptr.cast()),
            }
        }
    }

    #[inline]
    unsafe fn try_lock(ptr: *mut Self::State) -> Option<()> {
        // SAFETY: The caller promises that the lock is initialised.
        let taken = unsafe {
            match IS_NESTED {
                true => bindings::spin_trylock(ptr),
                false => helpers::spin_trylock_bh(ptr.cast()),
            }
        };
        (taken != 0).then_some(())
    }

    #[inline]
    unsafe fn unlock(ptr: *mut Self::State, _guard_state: &()) {
        // SAFETY: The caller promises that it holds the lock.
        unsafe {
            match IS_NESTED {
                true => bindings::spin_unlock(ptr),
                false => helpers::spin_unlock_bh(ptr.cast()),
            }
        }
    }

    #[inline]
    unsafe fn assert_is_held(ptr: *mut Self::State) {
        // Without lockdep this would be a call of an empty function for each guard.
        if cfg!(CONFIG_LOCKDEP) {
            // SAFETY: The caller promises that the lock is initialised.
            unsafe { bindings::spin_assert_is_held(ptr) }
        }
    }
}

/// A reference to this proves that softirqs are off on this CPU, which also makes it a reader of
/// RCU.
pub struct BhDisabled(NotThreadSafe);

impl BhDisabled {
    /// # Safety
    ///
    /// Softirqs must be off on this CPU for `'a`.
    #[inline]
    pub unsafe fn assume<'a>() -> &'a Self {
        const { &Self(NotThreadSafe) }
    }

    /// Takes a lock without the cost of disabling softirqs once more.
    #[inline]
    pub fn lock<'a, T>(&'a self, lock: &'a SpinLockBh<T>) -> Guard<'a, T, SpinLockBhBackend<true>> {
        // SAFETY: `Lock` is `repr(C)` and both backends have a `spinlock_t`, so the layouts are the
        // same. They differ only in disabling softirqs, which are off for as long as the guard.
        unsafe { &*ptr::from_ref(lock).cast::<Lock<T, SpinLockBhBackend<true>>>() }.lock()
    }
}

/// Keeps softirqs off this CPU. Those raised meanwhile run when it is dropped.
///
/// # Invariants
///
/// This task has called `local_bh_disable()` once for this guard.
pub struct BhGuard(NotThreadSafe);

/// Disables softirqs on this CPU. Not for use with interrupts off.
#[inline]
pub fn disable_bh() -> BhGuard {
    // SAFETY: It has no requirements.
    unsafe { helpers::local_bh_disable() };
    // INVARIANT: Just called.
    BhGuard(NotThreadSafe::default())
}

/// As [`disable_bh`], but costs less where softirqs are usually off already.
#[inline]
pub(crate) fn ensure_bh_disabled() -> Option<BhGuard> {
    // SAFETY: It has no requirements.
    (!unsafe { helpers::in_softirq() }).then(disable_bh)
}

impl Deref for BhGuard {
    type Target = BhDisabled;

    #[inline]
    fn deref(&self) -> &BhDisabled {
        // SAFETY: By the invariant they are off until the guard is dropped.
        unsafe { BhDisabled::assume() }
    }
}

impl Drop for BhGuard {
    #[inline]
    fn drop(&mut self) {
        // SAFETY: By the invariant, this pairs with a `local_bh_disable()`.
        unsafe { helpers::local_bh_enable() };
    }
}

/// A completion whose waiter sets a time limit, which the `kernel` crate's cannot.
///
/// # Invariants
///
/// `raw` is initialised.
#[pin_data]
pub struct TimedCompletion {
    #[pin]
    raw: Opaque<bindings::completion>,
}

// SAFETY: A completion holds nothing that belongs to a task, except while that task waits on it.
unsafe impl Send for TimedCompletion {}
// SAFETY: Each C function that the methods call takes the completion's own lock.
unsafe impl Sync for TimedCompletion {}

impl TimedCompletion {
    /// Creates one that has not been completed.
    pub fn new() -> impl PinInit<Self> {
        pin_init!(Self {
            // SAFETY: `ffi_init` passes a slot that is writable and pinned.
            raw <- Opaque::ffi_init(|slot| unsafe { bindings::init_completion(slot) }),
        })
    }

    /// Wakes one waiter, whether it waits already or not.
    pub fn complete(&self) {
        // SAFETY: By the type's invariant, the completion is initialised.
        unsafe { bindings::complete(self.raw.get()) };
    }

    /// Sleeps until [`Self::complete`] or for `limit`. Fails only if the task is killed.
    pub fn wait(&self, limit: Msecs) -> Result {
        let (raw, limit) = (self.raw.get(), msecs_to_jiffies(limit));
        // SAFETY: By the type's invariant, the completion is initialised.
        match unsafe { bindings::wait_for_completion_killable_timeout(raw, limit) } {
            ..0 => Err(EINTR),
            _ => Ok(()),
        }
    }
}

#[kunit_tests(rdma_support_sync)]
mod tests {
    use super::*;
    use kernel::time::{
        Instant,
        Monotonic, //
    };

    #[test]
    fn a_wait_ends_with_the_completion_or_the_limit() -> Result {
        let completion = KBox::pin_init(TimedCompletion::new(), GFP_KERNEL)?;
        let start = Instant::<Monotonic>::now();
        completion.complete();
        completion.wait(60_000)?;
        completion.wait(50)?;
        assert!((30..60_000).contains(&start.elapsed().as_millis()));
        Ok(())
    }
}
