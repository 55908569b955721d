// SPDX-License-Identifier: GPL-2.0

//! A completion with a time limit, which the `kernel` crate's lacks.

use kernel::{
    prelude::*,
    time::{
        msecs_to_jiffies,
        Msecs, //
    },
    types::Opaque, //
};

use super::bindings;

/// Wakes one waiter, whether it waits already or not.
#[pin_data]
pub(crate) struct Signal {
    #[pin]
    raw: Opaque<bindings::completion>,
}

// SAFETY: A completion may be used from any thread.
unsafe impl Send for Signal {}
// SAFETY: A completion locks itself.
unsafe impl Sync for Signal {}

impl Signal {
    pub(crate) fn new() -> impl PinInit<Self> {
        pin_init!(Self {
            // SAFETY: `slot` is writable and pinned.
            raw <- Opaque::ffi_init(|slot| unsafe { bindings::init_completion(slot) }),
        })
    }

    pub(crate) fn raise(&self) {
        // SAFETY: The completion is initialised.
        unsafe { bindings::complete(self.raw.get()) };
    }

    /// Sleeps until the signal is raised, `limit` has passed or the task is killed.
    ///
    /// Fails only in the last case.
    pub(crate) fn wait(&self, limit: Msecs) -> Result {
        let limit = msecs_to_jiffies(limit);
        // SAFETY: The completion is initialised.
        match unsafe { bindings::wait_for_completion_killable_timeout(self.raw.get(), limit) } {
            ..0 => Err(EINTR),
            _ => Ok(()),
        }
    }
}

#[kunit_tests(iw_cm_signal)]
mod tests {
    use kernel::time::{
        Instant,
        Monotonic, //
    };

    use super::*;

    #[test]
    fn a_wait_ends_with_the_signal_or_the_limit() -> Result {
        let signal = KBox::pin_init(Signal::new(), GFP_KERNEL)?;
        let start = Instant::<Monotonic>::now();
        signal.raise();
        signal.wait(60_000)?;
        signal.wait(50)?;
        assert!((30..60_000).contains(&start.elapsed().as_millis()));
        Ok(())
    }
}
