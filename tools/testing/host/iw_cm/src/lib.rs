// SPDX-License-Identifier: GPL-2.0

//! Host tests of iw_cm's state machine and port mapper protocol.

// The kernel's driver layer is the user of most of it.
#[allow(dead_code)]
#[path = "../../../../../drivers/infiniband/core/iw_cm/protocol/mod.rs"]
mod protocol;

pub mod fuzz;
#[cfg(test)]
mod model;
#[cfg(test)]
mod port_mapper;
