// SPDX-License-Identifier: GPL-2.0

//! Safe wrappers over `ib_core`, and the functions that C calls.

pub(crate) mod address;
pub(crate) mod cm_id;
pub(crate) mod device;
mod entry;
pub(crate) mod event;
pub(crate) mod headers;
pub(crate) mod mad;
mod parameters;
pub(crate) mod qp;
pub(crate) mod settings;
pub(crate) mod trace;

rdma_support::crate_bindings!();
