// SPDX-License-Identifier: GPL-2.0

//! Host tests of the demux's header checks, and of a connection's life cycle and timing.

// The kernel's driver layer is the user of most of it.
#[allow(dead_code)]
#[path = "../../../../../drivers/net/ethernet/ferrule/protocol/mod.rs"]
mod protocol;

#[cfg(test)]
mod acks;
#[cfg(test)]
mod cork;
pub mod fuzz;
#[cfg(test)]
mod headers;
#[cfg(test)]
mod lifecycle;
#[cfg(test)]
mod linger;
#[cfg(test)]
mod silence;
