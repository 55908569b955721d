// SPDX-License-Identifier: GPL-2.0

//! Host tests of rdma_path's change detection and redirect parser.

// The kernel's driver layer is the user of most of it.
#[allow(dead_code, unused_imports)]
#[path = "../../../../../drivers/infiniband/core/path/protocol/mod.rs"]
mod protocol;

#[cfg(test)]
mod follower;
pub mod fuzz;
#[cfg(test)]
mod redirect;
