// SPDX-License-Identifier: GPL-2.0

//! Safe wrappers over C, and the entry points that C calls.

mod entry;
pub(crate) mod event;
pub(crate) mod id;
pub(crate) mod netlink;
pub(crate) mod provider;
pub(crate) mod signal;
pub(crate) mod sysctl;

rdma_support::crate_bindings!();
