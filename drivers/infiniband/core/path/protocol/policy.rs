// SPDX-License-Identifier: GPL-2.0

//! What becomes of a connection when its path changes: who is told what, and when.
//!
//! On RoCE, `ib_cm` always gets the new address. An owner that has opted in is told, and does the rest.
//! Otherwise the QP is retargeted if its device can do that. If it cannot, the QP goes on sending
//! to its old next hop, which may well work. So the connection is left alone unless a
//! [`Trial`](super::trial::Trial) shows that the peer answers by the new hop, and not by the old.

use super::{
    Mac,
    NextHop,
    PathState,
    Unreachable, //
};
use core::mem;

/// What `rdma_cm` knows of an id. `struct rdma_path_facts` describes the fields.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
pub(crate) struct Facts {
    pub(crate) opted_in: bool,
    pub(crate) datagram: bool,
    pub(crate) from_user: bool,
    pub(crate) can_retarget: bool,
    pub(crate) address_taken: bool,
    pub(crate) established: bool,
    pub(crate) closing: bool,
    pub(crate) source_gone: bool,
    pub(crate) source_moved: bool,
}

impl Facts {
    /// Returns whether the id is spared the UNREACHABLE that a stock kernel sends when an on-link
    /// peer's MAC changes. An id that nothing here could help keeps it.
    pub(crate) fn are_covered(&self) -> bool {
        self.opted_in || !self.datagram && (self.can_retarget || self.established)
    }
}

/// The next thing to do for a connection.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Action {
    Wait,
    /// Give `ib_cm` this hop, and the current entry of the source GID.
    Readdress(NextHop),
    /// Give the QP the address that `ib_cm` has.
    Retarget,
    /// Give the owner that address, or the reason why there is none.
    Tell(Result<(), Unreachable>),
    /// Wait, and meanwhile ask the peer by the QP's next hop and by the path's.
    Try([Mac; 2]),
    /// End the connection as if its peer had closed it.
    End,
}

/// The decisions for one id.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) struct Policy {
    /// What `ib_cm` sends to, if that is known.
    cm: Option<Mac>,
    /// What the QP sends to, once it may have an address.
    qp: Option<Option<Mac>>,
    /// The path has had a next hop.
    has_been_ready: bool,
    /// The QP, or its owner, has yet to get what `ib_cm` has.
    is_stale: bool,
    is_retargeting: bool,
    outages: Outages,
}

impl Policy {
    /// `mac` is the next hop that `rdma_cm` resolved, if it did.
    pub(crate) fn new(mac: Option<Mac>) -> Self {
        Self {
            cm: mac,
            qp: None,
            has_been_ready: false,
            is_stale: false,
            is_retargeting: false,
            outages: Outages::default(),
        }
    }

    /// Returns the next action, which counts as done. `proven` is the result of the last `Try`.
    pub(crate) fn next(
        &mut self,
        path: PathState,
        facts: &Facts,
        proven: Option<[Mac; 2]>,
    ) -> Action {
        let was_retargeted = mem::take(&mut self.is_retargeting) && facts.can_retarget;
        if was_retargeted || facts.address_taken && self.qp.is_none() {
            self.qp = Some(self.cm);
        }
        let hop = match path {
            PathState::Ready(_) if facts.source_gone => return Action::Wait,
            PathState::Ready(hop) if self.note_hop(&hop, facts) => return Action::Readdress(hop),
            PathState::Ready(hop) => Ok(hop),
            PathState::Unreachable(why) => Err(why),
            PathState::Resolving { .. } | PathState::Local { .. } => return Action::Wait,
        };
        if !facts.established || facts.closing {
            return Action::Wait;
        }
        match hop {
            _ if facts.opted_in => self.tell(hop.map(drop)),
            // An outage is for the QP's retry count to judge.
            Err(_) => Action::Wait,
            Ok(_) if facts.datagram => Action::Wait,
            Ok(_) if facts.can_retarget => self.retarget(),
            Ok(hop) => self.try_or_end(hop.dst_mac, proven),
        }
    }

    /// Notes the path's next hop, and returns whether `ib_cm` must be given it.
    fn note_hop(&mut self, hop: &NextHop, facts: &Facts) -> bool {
        let mac = Some(hop.dst_mac);
        let last = mem::replace(&mut self.cm, mac);
        // `ib_core` has just resolved a process's QP by the lookup that gave this first value.
        let is_first = !mem::replace(&mut self.has_been_ready, true);
        if let Some(qp) = self.qp.as_mut().filter(|_| is_first && facts.from_user) {
            *qp = mac;
        }
        let has_moved = facts.source_moved || last.is_some() && last != mac;
        self.is_stale |= has_moved && facts.address_taken;
        has_moved || last.is_none()
    }

    fn tell(&mut self, reachability: Result<(), Unreachable>) -> Action {
        let has_moved = reachability.is_ok() && mem::take(&mut self.is_stale);
        if !self.outages.note(reachability) && !has_moved {
            return Action::Wait;
        }
        if reachability.is_ok() {
            self.qp = Some(self.cm);
        }
        Action::Tell(reachability)
    }

    fn retarget(&mut self) -> Action {
        self.is_retargeting = mem::take(&mut self.is_stale);
        match self.is_retargeting {
            true => Action::Retarget,
            false => Action::Wait,
        }
    }

    fn try_or_end(&self, new: Mac, proven: Option<[Mac; 2]>) -> Action {
        match self.qp.flatten().filter(|old| *old != new) {
            Some(old) if proven == Some([old, new]) => Action::End,
            Some(old) => Action::Try([old, new]),
            None => Action::Wait,
        }
    }
}

/// What an owner has been told of outages. On iWARP there is no other news, because TCP finds a
/// new next hop by itself.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
pub(crate) struct Outages {
    /// The outage that the owner has last been told of, unless it is over.
    told: Option<Unreachable>,
}

impl Outages {
    /// Returns whether `reachability` is news to the owner, who then counts as told.
    fn note(&mut self, reachability: Result<(), Unreachable>) -> bool {
        mem::replace(&mut self.told, reachability.err()) != reachability.err()
    }

    /// Returns the next action for an iWARP connection, which counts as done.
    pub(crate) fn next(&mut self, path: PathState, facts: &Facts) -> Action {
        let reachability = match path {
            _ if !facts.established || !facts.opted_in => return Action::Wait,
            PathState::Resolving { .. } => return Action::Wait,
            PathState::Ready(_) | PathState::Local { .. } => Ok(()),
            PathState::Unreachable(why) => Err(why),
        };
        match self.note(reachability) {
            true => Action::Tell(reachability),
            false => Action::Wait,
        }
    }
}
