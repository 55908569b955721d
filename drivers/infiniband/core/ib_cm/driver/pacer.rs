// SPDX-License-Identifier: GPL-2.0

//! Keeps a burst of requests from overrunning the receive queues at either end.
//!
//! A request holds a place in its destination's window until it is answered or first times out.
//! Retries need none: they are as far apart as the first transmissions were. A request stays
//! in line only while answers keep the line moving, so a dead peer delays the requests that share
//! its window by one time-out.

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

#[derive(Clone, Copy, Default)]
struct Window {
    taken: u32,
    /// Counts the places that were given up other than by a time-out.
    progress: u32,
}

pub(super) struct Pacer {
    windows: [Window; limits::WINDOWS],
    waiting: RBTree<Ticket, Arc<Id>>,
    issued: u64,
}

impl Pacer {
    pub(super) fn new() -> Self {
        Self {
            windows: Default::default(),
            waiting: RBTree::new(),
            issued: 0,
        }
    }

    fn enter(&mut self, window: usize, id: &Arc<Id>) -> Result<Ticket> {
        self.issued = self.issued.wrapping_add(1);
        let ticket = (window, self.issued);
        let taken = &mut self.windows.get_mut(window).ok_or(EINVAL)?.taken;
        if *taken < limits::WINDOW {
            *taken += 1;
        } else {
            self.waiting
                .try_create_and_insert(ticket, id.clone(), GFP_ATOMIC)?;
            COUNTERS.paced.inc();
        }
        Ok(ticket)
    }

    fn progress(&self, (window, _): Ticket) -> u32 {
        self.windows.get(window).map_or(0, |window| window.progress)
    }

    fn leave(&mut self, ticket: Ticket, timed_out: bool) {
        if self.waiting.remove(&ticket).is_some() {
            return;
        }
        let (window, _) = ticket;
        let Some(Window { taken, progress }) = self.windows.get_mut(window) else {
            return;
        };
        *progress = progress.wrapping_add(u32::from(!timed_out));
        let next = self.waiting.cursor_lower_bound(&(window, 0));
        let next = next.map(|cursor| *cursor.current().0);
        if let Some(id) = next
            .filter(|next| next.0 == window)
            .and_then(|next| self.waiting.remove(&next))
        {
            id.wake();
        } else {
            *taken = taken.saturating_sub(1);
        }
    }
}

/// A place in a window, or in the line for one. The id is woken when its wait is over.
pub(super) struct Place {
    port: Arc<Port>,
    ticket: Ticket,
    progress_seen: u32,
    timed_out: bool,
}

impl Place {
    pub(super) fn take(route: &Route, id: &Arc<Id>) -> Result<Self> {
        let window = route.destination_hash() % limits::WINDOWS;
        let mut pacer = route.port.pacer.lock();
        let ticket = pacer.enter(window, id)?;
        Ok(Self {
            port: route.port.clone(),
            ticket,
            progress_seen: pacer.progress(ticket),
            timed_out: false,
        })
    }

    pub(super) fn is_in_line(&self) -> bool {
        self.port.pacer.lock().waiting.get(&self.ticket).is_some()
    }

    /// Tells whether a request in the window has been answered since the last call.
    pub(super) fn line_moves(&mut self) -> bool {
        let progress = self.port.pacer.lock().progress(self.ticket);
        core::mem::replace(&mut self.progress_seen, progress) != progress
    }

    /// Gives the place up because no answer has come.
    pub(super) fn time_out(mut self) {
        self.timed_out = true;
    }
}

impl Drop for Place {
    fn drop(&mut self) {
        self.port.pacer.lock().leave(self.ticket, self.timed_out);
    }
}
