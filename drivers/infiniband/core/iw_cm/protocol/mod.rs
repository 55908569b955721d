// SPDX-License-Identifier: GPL-2.0

//! The state machine of an id and the port mapper's protocol, free of kernel types.

#![forbid(unsafe_code)]

pub(crate) mod daemon;
pub(crate) mod machine;
pub(crate) mod netlink;
