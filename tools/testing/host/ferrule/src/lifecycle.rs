// SPDX-License-Identifier: GPL-2.0

//! Every order in which TCP, the client and the control job can act on one connection.

use crate::protocol::lifecycle::{Ending, Facts, Lifecycle, Step, Transport};
use std::collections::HashSet;

#[derive(Clone, PartialEq, Eq, Hash, Debug)]
struct World {
    lifecycle: Lifecycle,
    facts: Facts<()>,
    /// The peer's FIN is here, though the client may not have read up to it.
    fin_here: bool,
    steps: Vec<Step<()>>,
}

impl World {
    fn new(lifecycle: Lifecycle, transport: Transport<()>) -> Self {
        let facts = Facts {
            transport,
            peer_done: false,
            client_done: false,
            client_abort: false,
        };
        Self {
            lifecycle,
            facts,
            fin_here: false,
            steps: Vec::new(),
        }
    }

    fn did(&self, step: Step<()>) -> bool {
        self.steps.contains(&step)
    }

    fn stepped(&self) -> Option<Self> {
        let mut next = self.clone();
        next.steps.push(next.lifecycle.step(&self.facts)?);
        Some(next)
    }

    fn successors(&self) -> Vec<Self> {
        let transport = self.facts.transport;
        type Event<T> = (bool, fn(&mut T));
        let events: [Event<Self>; 8] = [
            (
                transport == Transport::Open && !self.fin_here && self.did(Step::SendFin),
                |w| w.facts.transport = Transport::Unanswered,
            ),
            (transport == Transport::Connecting, |w| {
                w.facts.transport = Transport::Open
            }),
            (transport == Transport::Open, |w| w.fin_here = true),
            (self.fin_here && self.did(Step::Establish), |w| {
                w.facts.peer_done = true
            }),
            (
                transport == Transport::Open && self.fin_here && self.did(Step::SendFin),
                |w| w.facts.transport = Transport::Closed,
            ),
            (true, |w| w.facts.transport = Transport::Failed(())),
            (true, |w| w.facts.client_done = true),
            (true, |w| w.facts.client_abort = true),
        ];
        let happen = |(_, event): (bool, fn(&mut Self))| {
            let mut next = self.clone();
            event(&mut next);
            next
        };
        let possible = events.into_iter().filter(|(possible, _)| *possible);
        possible.map(happen).chain(self.stepped()).collect()
    }

    fn check(&self) {
        let facts = &self.facts;
        if let Some((last, earlier)) = self.steps.split_last() {
            let ended_before = earlier.iter().any(|step| matches!(step, Step::End(_)));
            assert!(!earlier.contains(last) && !ended_before, "{self:?}");
            let established = earlier.contains(&Step::Establish);
            let is_in_order = match last {
                Step::Establish => earlier.is_empty(),
                Step::PeerClose => established && facts.peer_done,
                Step::SendFin => established && facts.client_done,
                Step::End(Ending::NeverOpened(())) => !established,
                Step::End(Ending::Broken(())) => established,
                Step::End(Ending::Closed) => self.did(Step::PeerClose) && self.did(Step::SendFin),
                Step::End(Ending::Unanswered) => self.did(Step::SendFin) && !self.fin_here,
                Step::End(Ending::Aborted) => facts.client_abort,
            };
            assert!(is_in_order, "{self:?}");
        }
        let is_over = matches!(self.steps.last(), Some(Step::End(_)));
        if self.stepped().is_none() && !is_over {
            let is_owed_something = facts.client_abort
                || facts.peer_done != self.did(Step::PeerClose)
                || match facts.transport {
                    Transport::Connecting => false,
                    Transport::Open => {
                        !self.did(Step::Establish) || facts.client_done != self.did(Step::SendFin)
                    }
                    Transport::Closed => facts.peer_done,
                    Transport::Unanswered | Transport::Failed(()) => true,
                };
            assert!(!is_owed_something, "stuck: {self:?}");
        }
    }
}

#[test]
fn messages_come_once_in_order_and_none_is_owed_for_ever() {
    let mut waiting = vec![
        World::new(Lifecycle::Connecting, Transport::Connecting),
        World::new(Lifecycle::Accepted, Transport::Open),
    ];
    let mut seen = HashSet::new();
    while let Some(world) = waiting.pop() {
        if seen.insert(world.clone()) {
            world.check();
            waiting.extend(world.successors());
        }
    }
    let steps: HashSet<_> = seen.iter().flat_map(|world| &world.steps).collect();
    assert_eq!(steps.len(), 8, "each kind of step is reached");
    println!("{} states", seen.len());
}
