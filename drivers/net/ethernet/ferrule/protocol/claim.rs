// SPDX-License-Identifier: GPL-2.0

//! Who gets a segment that no live offloaded connection has claimed.
//!
//! The host's TCP and the engine's share one port space. These rules choose between them as one
//! TCP would choose between its own sockets.

/// What one TCP has for a segment's tuple.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Holds {
    Nothing,
    TimeWait,
    /// A connection in any other state.
    Connection,
}

/// Returns whether a segment that no connection of the host has goes to one that has ended in the
/// engine. That is in TIME-WAIT, or still waits for the peer's FIN.
///
/// That gives way to a new connection, whoever listens for it.
pub(crate) fn is_for_time_wait(opens: bool, engine: impl FnOnce() -> Holds) -> bool {
    !opens && engine() != Holds::Nothing
}

/// Returns whether a segment that no connection of the host has goes to the engine that listens on
/// its address and port.
pub(crate) fn is_for_listener(opens: bool, host: Holds, engine: impl FnOnce() -> Holds) -> bool {
    host == Holds::Nothing || opens || engine() == Holds::Connection
}
