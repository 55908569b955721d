// SPDX-License-Identifier: GPL-2.0

//! The adapter, in safe Rust.
//!
//! Lock order, outermost first:
//!
//! 1. the L2 table, the time-wait queue, a listener's sockets
//! 2. RTNL, then the port's attachment, then the list of attachments
//! 3. a tracked path, then an L2T entry's users
//! 4. the id tables; the port table's writers
//! 5. a socket's lock, then the client's own locks
//! 6. the spinlocks of the port table and of an L2T entry
//!
//! An L2T entry's spinlock is held around the calls of its subscription that do not sleep, and so
//! around the host's neighbour and transmit locks. Nothing nests in a connection's `machinery`.
//! No lock is held while a control message is delivered.

#![forbid(unsafe_code)]

pub(crate) mod adapter;
pub(crate) mod client;
pub(crate) mod connection;
mod control;
pub(crate) mod data;
mod demux;
mod engine;
mod ids;
mod l2t;
pub(crate) mod listener;
mod net_maker;
mod open;
mod port;
mod ports;
pub(crate) mod registry;
pub(crate) mod stats;
mod tables;
mod time_wait;
