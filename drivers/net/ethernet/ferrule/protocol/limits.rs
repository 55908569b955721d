// SPDX-License-Identifier: GPL-2.0

//! The bounds on one adapter, or on the engine that a namespace's adapters share.

/// Connections, pending ones included.
pub(crate) const MAX_CONNECTIONS: usize = 65536;

/// Listeners.
pub(crate) const MAX_LISTENERS: usize = 4096;

/// The most half-open connections of a listener, and the most that wait for PASS_ACCEPT_REQ.
/// Further SYNs get cookies, which cost no memory.
pub(crate) const MAX_BACKLOG: u32 = 1024;

/// Tuples in TIME-WAIT, in an engine.
pub(crate) const MAX_TIME_WAIT: u16 = 4096;

/// The longest that a tuple is in TIME-WAIT: TCP's 60 s, and its timer's slack.
pub(crate) const TIME_WAIT_MS: u64 = 64_000;

/// How long TCP answers the FIN of a peer that was late with it. That is as long as TIME-WAIT.
pub(crate) const QUIET_CLOSE_S: u32 = 60;

/// The least time for which a closing connection waits for a peer that acknowledges nothing new.
/// A closed TCP socket with the default `tcp_orphan_retries` has given up by then.
pub(crate) const MIN_LINGER_MS: u64 = 8 * 60_000;

/// The longest that TCP waits between two retransmissions.
pub(crate) const MAX_RTO_MS: u64 = 120_000;

/// How often a closing connection looks whether the peer has acknowledged more.
pub(crate) const LINGER_POLL_MS: u64 = 30_000;

/// The pause before another try at something that found no memory.
pub(crate) const MEMORY_RETRY_MS: i64 = 10;

/// How many of the host's free ports a connect tries.
pub(crate) const AUTO_PORT_TRIES: usize = 8;

/// How long a change to the host's sysctls may take to reach a busy engine.
pub(crate) const SYSCTL_AGE_MS: u64 = 100;
