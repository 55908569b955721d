// SPDX-License-Identifier: GPL-2.0

//! Abstractions that the `kernel` crate lacks and that several of our modules need.
//!
//! Nothing here knows of RDMA, so the Ethernet driver can use it too.

use kernel::prelude::*;

mod abstractions;
mod counters;
mod name;
mod ratelimit;
mod share;
#[cfg(CONFIG_KUNIT = "y")]
mod share_tests;

use abstractions::bindings;
pub use abstractions::*;
pub use counters::Counter;
pub use name::Name;
pub use ratelimit::RateLimit;
pub use share::{
    Portion,
    Share,
    User, //
};

module! {
    type: Support,
    name: "rdma_support",
    description: "Rust abstractions for RDMA connection management",
    license: "GPL",
}

struct Support {
    _hooks: net::netfilter::Reaper,
    _pages: net::tcp::cpu::Pages,
}

impl kernel::Module for Support {
    fn init(_module: &'static ThisModule) -> Result<Self> {
        Ok(Self {
            _hooks: net::netfilter::Reaper::new()?,
            // SAFETY: They are dropped at module exit, when no user, and so no socket, is left.
            _pages: unsafe { net::tcp::cpu::Pages::new() },
        })
    }
}
