// SPDX-License-Identifier: GPL-2.0

//! Log lines that a remote peer can cause, and so must not be able to flood.

#![forbid(unsafe_code)]

use kernel::sync::atomic::{
    Atomic,
    Relaxed, //
};

const INTERVAL_MS: u64 = 5000;
const BURST: u64 = 10;

/// Allows ten events in five seconds, as `printk_ratelimited()` does.
///
/// Unlike `struct ratelimit_state` it holds no lock, so it can be a Rust `static`.
pub struct RateLimit {
    interval: Atomic<u64>,
    events: Atomic<u64>,
}

impl RateLimit {
    /// Creates a limit with its whole burst available.
    pub const fn new() -> Self {
        Self {
            interval: Atomic::new(0),
            events: Atomic::new(0),
        }
    }

    /// Counts an event, and returns whether it is within the limit.
    pub fn allows(&self) -> bool {
        let interval = crate::time::now_ms() / INTERVAL_MS;
        if self.interval.xchg(interval, Relaxed) != interval {
            self.events.store(0, Relaxed);
        }
        self.events.fetch_add(1, Relaxed) < BURST
    }
}

impl Default for RateLimit {
    fn default() -> Self {
        Self::new()
    }
}

/// Evaluates an expression at a limited rate, counted for each call site.
#[macro_export]
macro_rules! ratelimited {
    ($log:expr) => {{
        static LIMIT: $crate::RateLimit = $crate::RateLimit::new();
        if LIMIT.allows() {
            $log;
        }
    }};
}

/// `pr_warn!` at a limited rate.
#[macro_export]
macro_rules! pr_warn_ratelimited {
    ($($arg:tt)+) => { $crate::ratelimited!(::kernel::pr_warn!($($arg)+)) };
}

/// `pr_info!` at a limited rate.
#[macro_export]
macro_rules! pr_info_ratelimited {
    ($($arg:tt)+) => { $crate::ratelimited!(::kernel::pr_info!($($arg)+)) };
}
