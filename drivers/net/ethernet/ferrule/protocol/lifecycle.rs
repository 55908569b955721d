// SPDX-License-Identifier: GPL-2.0

//! Which control message a connection owes its client next.
//!
//! The driver looks at the socket and at the client's requests, and does what [`Lifecycle::step`]
//! says until it says nothing. No event is queued, so none can be lost or lack memory.

/// How far TCP has come. `E` is an error number.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) enum Transport<E> {
    /// The handshake is going on.
    Connecting,
    /// At least one direction is open.
    Open,
    /// Both FINs are acknowledged.
    Closed,
    /// Our FIN is acknowledged, and the peer's is overdue.
    Unanswered,
    /// TCP, or the adapter, has given up.
    Failed(E),
}

/// The facts that a step depends on.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) struct Facts<E> {
    pub(crate) transport: Transport<E>,
    /// The peer's FIN is here, and the client has taken every byte before it.
    pub(crate) peer_done: bool,
    /// The client sent CLOSE_CON_REQ, and TCP has every byte before it.
    pub(crate) client_done: bool,
    /// The client sent ABORT_REQ.
    pub(crate) client_abort: bool,
}

/// How a connection ended.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) enum Ending<E> {
    /// The connect failed.
    NeverOpened(E),
    /// Both sides closed in good order.
    Closed,
    /// The peer has all our data, but has not closed its side.
    Unanswered,
    /// It was reset, or timed out.
    Broken(E),
    /// The client aborted it.
    Aborted,
}

/// Something for the driver to do.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) enum Step<E> {
    /// Tell the client that the connection is up, then let data flow.
    Establish,
    /// Tell the client of the peer's FIN.
    PeerClose,
    /// Send our FIN.
    SendFin,
    /// Release everything and tell the client why.
    End(Ending<E>),
}

/// What the client has been told, and TCP has been asked.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) enum Lifecycle {
    /// An ACT_OPEN_REQ is unanswered.
    Connecting,
    /// The client accepted a PASS_ACCEPT_REQ.
    Accepted,
    /// The connection is established.
    Open { peer_closed: bool, fin_sent: bool },
    /// Nothing is left to do.
    Ended,
}

impl Lifecycle {
    /// Returns the next step and counts it as done.
    pub(crate) fn step<E: Copy>(&mut self, facts: &Facts<E>) -> Option<Step<E>> {
        let step = self.choose(facts)?;
        match (step, &mut *self) {
            (Step::PeerClose, Self::Open { peer_closed, .. }) => *peer_closed = true,
            (Step::SendFin, Self::Open { fin_sent, .. }) => *fin_sent = true,
            (Step::Establish, _) => {
                *self = Self::Open {
                    peer_closed: false,
                    fin_sent: false,
                }
            }
            _ => *self = Self::Ended,
        }
        Some(step)
    }

    fn choose<E: Copy>(self, facts: &Facts<E>) -> Option<Step<E>> {
        Some(match (self, facts.transport) {
            (Self::Ended, _) => return None,
            _ if facts.client_abort => Step::End(Ending::Aborted),
            (Self::Connecting, Transport::Connecting) => return None,
            (Self::Connecting, Transport::Failed(error)) => Step::End(Ending::NeverOpened(error)),
            // An accepted connection is announced even if it has failed since: the peer may have
            // sent data first.
            (Self::Connecting | Self::Accepted, _) => Step::Establish,
            (Self::Open { peer_closed, .. }, _) if facts.peer_done && !peer_closed => {
                Step::PeerClose
            }
            (Self::Open { .. }, Transport::Failed(error)) => Step::End(Ending::Broken(error)),
            (Self::Open { peer_closed, .. }, Transport::Closed) if peer_closed => {
                Step::End(Ending::Closed)
            }
            (Self::Open { .. }, Transport::Unanswered) => Step::End(Ending::Unanswered),
            (Self::Open { fin_sent, .. }, Transport::Open) if facts.client_done && !fin_sent => {
                Step::SendFin
            }
            (Self::Open { .. }, _) => return None,
        })
    }
}
