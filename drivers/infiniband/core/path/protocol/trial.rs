// SPDX-License-Identifier: GPL-2.0

//! Finds out whether a next hop has gone, and another has taken its place.
//!
//! Both are asked in each round. Only a round in which the new one answers and the old one does not
//! counts against the old one, so an outage of our own link proves nothing.

use super::Station;

/// The time between two ticks, which is also how long an answer may take.
pub(crate) const TICK_MS: u32 = 250;
/// So many rounds in a row prove it.
const ROUNDS: u8 = 4;
/// The ticks without a probe after a round that did not count.
const REST_TICKS: u8 = 2;

/// The claim that `new` has taken the place of `old`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub(crate) struct Succession {
    pub(crate) old: Station,
    pub(crate) new: Station,
}

/// What to do at a tick.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Tick {
    Rest,
    /// Probe both stations.
    Probe,
    Proven,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
pub(crate) struct Trial {
    /// During a round: whether the old and the new station have yet to answer.
    awaited: Option<[bool; 2]>,
    rounds: u8,
    rest: u8,
}

impl Trial {
    pub(crate) fn is_proven(&self) -> bool {
        self.rounds >= ROUNDS
    }

    pub(crate) fn tick(&mut self) -> Tick {
        match self.awaited.take() {
            Some([true, false]) => self.rounds += 1,
            Some(_) => (self.rounds, self.rest) = (0, REST_TICKS),
            None => {}
        }
        if self.is_proven() {
            Tick::Proven
        } else if self.rest > 0 {
            self.rest -= 1;
            Tick::Rest
        } else {
            self.awaited = Some([true; 2]);
            Tick::Probe
        }
    }

    /// Counts a reply for the first awaited station that `matches`, and returns whether one did.
    pub(crate) fn answer(&mut self, case: &Succession, matches: impl Fn(&Station) -> bool) -> bool {
        let mut awaited = self.awaited.iter_mut().flatten().zip([case.old, case.new]);
        let found = awaited.find(|(is_awaited, station)| **is_awaited && matches(station));
        found.map(|(is_awaited, _)| *is_awaited = false).is_some()
    }
}
