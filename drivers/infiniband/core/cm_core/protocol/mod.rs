// SPDX-License-Identifier: GPL-2.0

//! The decisions of the lifetime core, free of kernel types.

#![forbid(unsafe_code)]

pub(crate) mod gate;
