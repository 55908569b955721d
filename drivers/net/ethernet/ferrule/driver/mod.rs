// SPDX-License-Identifier: GPL-2.0

//! The adapter, in safe Rust.
//!
//! The files here make an adapter of a port. They import from the folders, and each folder only
//! from those below it in this list:
//!
//! - [`connection`]: listeners and connections, from their opening to their end.
//! - [`demux`]: which tuples and ports of the host are ours, and the way in.
//! - [`engine`]: the namespace of our TCP, its settings, and the way out.
//!
//! Lock order, outermost first:
//!
//! 1. the L2 table, a listener's sockets
//! 2. RTNL, then the list of attachments
//! 3. the pool of demuxes; the reservations
//! 4. a tracked path, then an L2T entry's users
//! 5. the id tables
//! 6. a socket's lock, then the client's own locks
//! 7. a connection's `path`; its `l2t`, then the spinlock of that entry
//!
//! An L2T entry's spinlock is held around the calls of its subscription that do not sleep, and so
//! around the host's neighbour and transmit locks. Nothing nests in a connection's `control` or
//! `successor`, or in a CPU's queues. No lock is held while a control message is delivered.

#![forbid(unsafe_code)]

pub(crate) mod adapter;
pub(crate) mod attachment;
pub(crate) mod connection;
mod demux;
pub(crate) mod engine;
pub(crate) mod registry;
mod tables;
