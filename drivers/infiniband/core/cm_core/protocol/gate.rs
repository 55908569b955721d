// SPDX-License-Identifier: GPL-2.0

//! Decides who may call the handler of an id, and who tears the id down.
//!
//! Each method is one critical section of the id's lock.

/// Why an event was not queued.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Refusal {
    /// The id is being destroyed.
    Closed,
    /// As many events wait as the id's limit allows.
    Full,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
enum Phase {
    /// Made for a connection request that the consumer has not seen yet. Events are held back.
    Unannounced,
    Open,
    Closed,
}

/// What the caller of [`Gate::destroy`] has to do, in the order of the fields.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
#[must_use]
pub(crate) struct Duties {
    /// Wait until [`Gate::end_turn`] has returned [`AfterTurn::WakeDestroyers`].
    pub(crate) wait: bool,
    /// Tear the id down. Exactly one caller is told to.
    pub(crate) tear_down: bool,
}

/// What the caller of [`Gate::end_turn`] has to do.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[must_use]
pub(crate) enum AfterTurn {
    Nothing,
    /// Deliver the events that wait: those who posted them have left that to us.
    DeliverMore,
    /// The id was closed during the turn, and there will be no other turn.
    WakeDestroyers,
}

/// Guards the handler of one id. `Task` identifies a thread.
///
/// A *turn* is the right to call the handler once.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub(crate) struct Gate<Task> {
    phase: Phase,
    turn: Option<Task>,
    owners: u32,
    queued: u32,
    limit: u32,
}

impl<Task: PartialEq> Gate<Task> {
    /// The gate of an id that the consumer created.
    pub(crate) fn open(limit: u32) -> Self {
        Self {
            phase: Phase::Open,
            ..Self::unannounced(limit)
        }
    }

    /// The gate of an id made for a connection request.
    pub(crate) fn unannounced(limit: u32) -> Self {
        Self {
            phase: Phase::Unannounced,
            turn: None,
            owners: 1,
            queued: 0,
            limit,
        }
    }

    pub(crate) fn is_closed(&self) -> bool {
        self.phase == Phase::Closed
    }

    pub(crate) fn set_limit(&mut self, limit: u32) {
        self.limit = limit;
    }

    /// Adds an owner, who has to call [`Self::destroy`] too. Fails once the id is closed.
    pub(crate) fn share(&mut self) -> bool {
        match self.owners.checked_add(1) {
            Some(owners) if !self.is_closed() => {
                self.owners = owners;
                true
            }
            _ => false,
        }
    }

    /// Tells whether [`Self::admit`] would succeed.
    pub(crate) fn has_room(&self) -> Result<(), Refusal> {
        if self.is_closed() {
            Err(Refusal::Closed)
        } else if self.queued >= self.limit {
            Err(Refusal::Full)
        } else {
            Ok(())
        }
    }

    /// Accounts for one more queued event.
    pub(crate) fn admit(&mut self) -> Result<(), Refusal> {
        self.has_room()?;
        self.queued += 1;
        Ok(())
    }

    /// Gives `task` the turn for the oldest queued event, if there is one and nobody has the turn.
    pub(crate) fn begin_turn(&mut self, task: Task) -> bool {
        let granted = self.phase == Phase::Open && self.turn.is_none() && self.queued > 0;
        if granted {
            self.queued -= 1;
            self.turn = Some(task);
        }
        granted
    }

    /// Gives `task` the first turn of an unannounced id, for the request that it was made for.
    pub(crate) fn begin_announcement(&mut self, task: Task) -> bool {
        let granted = self.phase == Phase::Unannounced;
        if granted {
            self.phase = Phase::Open;
            self.turn = Some(task);
        }
        granted
    }

    pub(crate) fn end_turn(&mut self) -> AfterTurn {
        self.turn = None;
        if self.is_closed() {
            AfterTurn::WakeDestroyers
        } else if self.queued > 0 {
            AfterTurn::DeliverMore
        } else {
            AfterTurn::Nothing
        }
    }

    /// Removes an owner, and closes the id if that was the last.
    pub(crate) fn destroy(&mut self, task: Task) -> Duties {
        self.owners = self.owners.saturating_sub(1);
        if self.owners > 0 {
            return Duties::default();
        }
        let tear_down = !self.is_closed();
        self.phase = Phase::Closed;
        Duties {
            // A handler that destroys its own id would wait for itself.
            wait: self.turn.as_ref().is_some_and(|holder| *holder != task),
            tear_down,
        }
    }
}
