// SPDX-License-Identifier: GPL-2.0

//! The tracepoint. The wrappers over the networking stack are in `rdma_support`.

pub(crate) mod trace;

rdma_support::crate_bindings!();
