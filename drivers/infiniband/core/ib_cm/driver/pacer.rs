// SPDX-License-Identifier: GPL-2.0

//! Keeps a burst of requests from overrunning the receive queues at either end.
//!
//! A request holds a place in its destination's window until it is answered or first times out.
//! Retries need none: they are as far apart as the first transmissions were. So a dead peer
//! delays only the requests that share its window, and each only for one time-out.

use kernel::{
    prelude::*,
    rbtree::RBTree,
    sync::Arc, //
};

use super::{
    counters::COUNTERS,
    id::Id,
    limits,
    port::Port,
    route::Route, //
};

/// Names a window and a place in its line.
type Ticket = (usize, u64);

pub(super) struct Pacer {
    taken: [u32; limits::WINDOWS],
    waiting: RBTree<Ticket, Arc<Id>>,
    issued: u64,
}

impl Pacer {
    pub(super) fn new() -> Self {
        Self {
            taken: [0; limits::WINDOWS],
            waiting: RBTree::new(),
            issued: 0,
        }
    }

    fn enter(&mut self, window: usize, id: &Arc<Id>) -> Result<Ticket> {
        self.issued = self.issued.wrapping_add(1);
        let ticket = (window, self.issued);
        let taken = self.taken.get_mut(window).ok_or(EINVAL)?;
        if *taken < limits::WINDOW {
            *taken += 1;
        } else {
            self.waiting.try_create_and_insert(ticket, id.clone(), GFP_ATOMIC)?;
            COUNTERS.paced.inc();
        }
        Ok(ticket)
    }

    fn leave(&mut self, ticket: Ticket) {
        if self.waiting.remove(&ticket).is_some() {
            return;
        }
        let (window, _) = ticket;
        let next = self.waiting.cursor_lower_bound(&(window, 0));
        let next = next.map(|cursor| *cursor.current().0);
        if let Some(id) = next.filter(|next| next.0 == window).and_then(|next| self.waiting.remove(&next)) {
            id.wake();
        } else if let Some(taken) = self.taken.get_mut(window) {
            *taken = taken.saturating_sub(1);
        }
    }
}

/// A place in a window, or in the line for one. The id is woken when its wait is over.
pub(super) struct Place {
    port: Arc<Port>,
    ticket: Ticket,
}

impl Place {
    pub(super) fn take(route: &Route, id: &Arc<Id>) -> Result<Self> {
        let window = route.destination_hash() % limits::WINDOWS;
        Ok(Self {
            ticket: route.port.pacer.lock().enter(window, id)?,
            port: route.port.clone(),
        })
    }

    pub(super) fn is_in_line(&self) -> bool {
        self.port.pacer.lock().waiting.get(&self.ticket).is_some()
    }
}

impl Drop for Place {
    fn drop(&mut self) {
        self.port.pacer.lock().leave(self.ticket);
    }
}
