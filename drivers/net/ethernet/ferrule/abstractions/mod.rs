// SPDX-License-Identifier: GPL-2.0

//! Safe wrappers over the networking stack, and the functions that it calls.

pub(crate) mod attachment;
pub(crate) mod cpu;
pub(crate) mod hook;
pub(crate) mod host;
pub(crate) mod namespace;
pub(crate) mod receive;
pub(crate) mod skb;
pub(crate) mod socket;
pub(crate) mod staging;
pub(crate) mod stream;
pub(crate) mod tcp;
#[cfg(CONFIG_KUNIT = "y")]
mod tests;
pub(crate) mod trace;

rdma_support::crate_bindings!();
