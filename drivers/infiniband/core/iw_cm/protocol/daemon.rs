// SPDX-License-Identifier: GPL-2.0

//! What the kernel knows of the port mapper daemon, and what its answers mean.

use core::net::SocketAddr;

use super::netlink::{
    Answer,
    Mapped,
    Message,
    Stamp,
    VERSION_MIN, //
};

/// Whether a daemon can be asked for mappings.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Presence {
    /// There may be one. It serves nobody before a registration.
    Unregistered,
    Registered,
    /// A registration went unanswered. Nothing is asked until a daemon announces itself.
    Silent,
}

/// The conversation with the daemon.
#[derive(Clone, Debug)]
pub(crate) struct Daemon {
    presence: Presence,
    /// The netlink port of the latest daemon that made itself known.
    port: Option<u32>,
    stamp: Stamp,
}

impl Daemon {
    pub(crate) fn new() -> Self {
        Self {
            presence: Presence::Unregistered,
            port: None,
            stamp: Stamp {
                version: VERSION_MIN,
                sequence: 0,
                echo: 0,
            },
        }
    }

    pub(crate) fn presence(&self) -> Presence {
        self.presence
    }

    pub(crate) fn port(&self) -> Option<u32> {
        self.port
    }

    /// Version 3 has no way to advertise a port without binding it.
    pub(crate) fn can_keep_port(&self) -> bool {
        self.stamp.version > VERSION_MIN
    }

    /// Numbers the next request.
    pub(crate) fn stamp(&mut self) -> Stamp {
        self.stamp.sequence = self.stamp.sequence.wrapping_add(1);
        self.stamp
    }

    /// Takes note of a message from netlink port `port`.
    pub(crate) fn heard(&mut self, port: u32, sequence: u32, message: &Message) {
        self.stamp.echo = sequence;
        (self.presence, self.stamp.version) = match *message {
            Message::Hello { version } | Message::WantsMappings { version } => {
                (Presence::Unregistered, version)
            }
            Message::Answer {
                answer: Answer::Registered { version },
                ..
            } => (Presence::Registered, version),
            _ => return,
        };
        self.port = Some(port);
    }

    pub(crate) fn registration_failed(&mut self) {
        if self.presence == Presence::Unregistered {
            self.presence = Presence::Silent;
        }
    }

    /// Nobody has netlink port `port` any more.
    pub(crate) fn gone(&mut self, port: u32) {
        if self.port == Some(port) {
            self.port = None;
            self.presence = Presence::Unregistered;
        }
    }
}

/// Compares what the daemon compares: neither the IPv6 scope nor the flow label.
pub(crate) fn same_endpoint(a: SocketAddr, b: SocketAddr) -> bool {
    a.ip() == b.ip() && a.port() == b.port()
}

/// Returns `address` with the port of `other` and, unless that is a wildcard, its IP address.
pub(crate) fn moved_to(mut address: SocketAddr, other: SocketAddr) -> SocketAddr {
    if !other.ip().is_unspecified() {
        address.set_ip(other.ip());
    }
    address.set_port(other.port());
    address
}

/// The addresses to use on the wire.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Translation {
    pub(crate) local: Mapped,
    pub(crate) remote: Option<SocketAddr>,
}

impl Translation {
    /// Interprets the answer, if any came, to a request to map `local` and to query `remote`.
    ///
    /// Returns `None` if the daemon holds no mapping that has to be removed later. After an
    /// answer that is missing or about other addresses it may hold one, but that is not used.
    pub(crate) fn from_answer(
        local: SocketAddr,
        remote: Option<SocketAddr>,
        answer: Option<Answer>,
    ) -> Option<Self> {
        let (mapped, remote) = match (answer, remote) {
            (Some(Answer::Refused(_)), _) => return None,
            (Some(Answer::Added(added)), None) if same_endpoint(added.address, local) => {
                (moved_to(local, added.mapped), None)
            }
            (
                Some(Answer::Queried {
                    local: ours,
                    remote: theirs,
                }),
                Some(remote),
            ) if same_endpoint(ours.address, local) && same_endpoint(theirs.address, remote) => (
                moved_to(local, ours.mapped),
                Some(moved_to(remote, theirs.mapped)),
            ),
            _ => (local, remote),
        };
        let local = Mapped {
            address: local,
            mapped,
        };
        Some(Self { local, remote })
    }
}
