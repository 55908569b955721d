// SPDX-License-Identifier: GPL-2.0

//! Joins the protocol to the kernel.
//!
//! Lock order: an id, then either a port's pacer or its agent. No two ids are locked at once, and
//! an inbox is locked alone. The tables that ports share lock one bucket, inside any of these.

#![forbid(unsafe_code)]

mod claim;
pub(crate) mod commands;
mod counters;
mod debugfs;
pub(crate) mod id;
mod inbox;
mod limits;
pub(crate) mod listen;
pub(crate) mod module;
mod pacer;
pub(crate) mod port;
mod receive;
mod request;
mod route;
mod steps;
