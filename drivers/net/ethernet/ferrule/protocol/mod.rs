// SPDX-License-Identifier: GPL-2.0

//! Formats and decisions that need no kernel. These files also build on the host.

#![forbid(unsafe_code)]

pub(crate) mod acks;
pub(crate) mod claim;
pub(crate) mod cork;
pub(crate) mod cpl;
pub(crate) mod headers;
pub(crate) mod lifecycle;
pub(crate) mod limits;
pub(crate) mod linger;
pub(crate) mod loopback;
pub(crate) mod rtnetlink;
pub(crate) mod silence;
pub(crate) mod sysctls;
