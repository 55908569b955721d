// SPDX-License-Identifier: GPL-2.0

//! Carries out the steps of the state machine, and runs its timer.

use cm_core::{
    Envelope,
    Locked,
    Reserved, //
};
use kernel::{
    prelude::*,
    sync::Arc,
    time::Delta, //
};
use rdma_support::{
    time::now_ms,
    work::{
        Job,
        Worker, //
    }, //
};

use super::{
    counters::{
        Group,
        COUNTERS, //
    },
    id::{
        Id,
        Inner,
        Queued, //
    },
    pacer::Place, //
};
use crate::{
    abstractions::trace,
    protocol::{
        connection::{
            Notice,
            Outcome,
            State,
            Step,
            Timer,
            Transmit, //
        },
        field::Bytes,
        message::{
            Body,
            Message, //
        }, //
    }, //
};

/// How much later a timer runs out when there is no memory for its event.
const NO_MEMORY_DELAY_MS: u32 = 100;

/// A message that is repeated until the peer answers.
pub(super) struct Unanswered {
    message: Message,
    place: Option<Place>,
    /// While the message waits for its place: the time-out that starts once it is sent.
    unsent: Option<u32>,
}

impl Unanswered {
    fn is_in_line(&self) -> bool {
        self.place.as_ref().is_some_and(Place::is_in_line)
    }
}

impl Id {
    /// Sends what `step` says, and brings the timer and the id's holdings in line with its state.
    ///
    /// The rest is done even if sending fails, which is then as good as a loss on the wire.
    pub(super) fn carry_out(self: &Arc<Self>, inner: &mut Inner, step: &Step) -> Result {
        let sent = self.transmit(inner, step);
        self.settle(inner, step.timer);
        sent
    }

    pub(super) fn transmit(self: &Arc<Self>, inner: &mut Inner, step: &Step) -> Result {
        match &step.transmit {
            None => Ok(()),
            Some(Transmit::Once(message)) => self.send(inner, message),
            Some(Transmit::Reliably(message)) => self.ask(inner, message, step.timer),
            Some(Transmit::Again) => self.ask_again(inner),
            Some(Transmit::Confirm(message)) => self.confirm(inner, message),
            Some(Transmit::Repeat(message)) => self.repeat(inner, message),
        }
    }

    pub(super) fn settle(self: &Arc<Self>, inner: &mut Inner, timer: Timer) {
        let state = inner.connection.state();
        inner.remote_id.take_if(|_| !state.holds_remote_id());
        inner.remote_qp.take_if(|_| !state.holds_remote_qp());
        inner.half_open.take_if(|_| !state.is_half_open());
        inner.unanswered.take_if(|_| !state.awaits_answer());
        if let (Some(unanswered), false) = (&mut inner.unanswered, state.is_unacknowledged()) {
            unanswered.place = None;
            unanswered.unsent = None;
        }

        let before = self.public.publish(&inner.connection);
        if before != state as u32 {
            let connection = &inner.connection;
            trace::state_change(connection.local_id(), connection.remote_id(), before, state);
        }

        match timer {
            Timer::Keep => {}
            Timer::Start(delay_ms) => self.start_timer(inner, delay_ms),
            Timer::Stop => {
                if core::mem::take(&mut inner.deadline_ms) != 0 && !inner.delivery_due {
                    self.job.cancel();
                }
            }
        }
    }

    fn start_timer(self: &Arc<Self>, inner: &mut Inner, delay_ms: u32) {
        inner.deadline_ms = now_ms().saturating_add(delay_ms.into());
        if !inner.delivery_due {
            self.job
                .reschedule(self, Delta::from_millis(delay_ms.into()));
        }
        // The pacer does not take our lock, so its wake-up may be what we have just put off.
        let is_due = |kept: &Unanswered| kept.unsent.is_some() && !kept.is_in_line();
        if inner.unanswered.as_deref().is_some_and(is_due) {
            self.wake();
        }
    }

    /// Runs the job now. It sets itself up again for the timer.
    pub(super) fn wake(self: &Arc<Self>) {
        self.job.reschedule(self, Delta::ZERO);
    }

    fn send(&self, inner: &Inner, message: &Message) -> Result {
        let id = &self.public;
        match &message.body {
            Body::Req(_) => trace::send_req(id),
            Body::Rep(_) => trace::send_rep(id),
            Body::Rtu(_) => trace::send_rtu(id),
            Body::Rej(rej) => trace::send_rej(id, rej.reason),
            Body::Dreq(_) => trace::send_dreq(id),
            Body::Drep(_) => trace::send_drep(id),
            Body::SidrReq(_) => trace::send_sidr_req(id),
            Body::SidrRep(_) => trace::send_sidr_rep(id),
            Body::Mra(_) | Body::Lap(_) | Body::Apr(_) => {}
        }
        inner
            .route
            .as_ref()
            .ok_or(ENODEV)?
            .send(message, id.remote_cm_qpn())
    }

    fn ask(self: &Arc<Self>, inner: &mut Inner, message: &Message, timer: Timer) -> Result {
        match (self.keep(inner, message, timer), &message.body) {
            (Ok(true), _) => Ok(()),
            // A disconnect is never undone, so a DREQ that cannot be kept still goes out once.
            (Ok(false), _) | (Err(_), Body::Dreq(_)) => self.send(inner, message),
            (Err(error), _) => Err(error),
        }
    }

    /// Keeps `message` for its retries, and tells whether it has to wait for its place.
    fn keep(self: &Arc<Self>, inner: &mut Inner, message: &Message, timer: Timer) -> Result<bool> {
        let route = inner.route.as_ref().ok_or(ENODEV)?;
        let paced = inner.connection.state().is_unacknowledged();
        let place = paced.then(|| Place::take(route, self)).transpose()?;
        let unsent = match timer {
            Timer::Start(ms) if place.as_ref().is_some_and(Place::is_in_line) => Some(ms),
            _ => None,
        };
        let unanswered = Unanswered {
            message: *message,
            place,
            unsent,
        };
        inner.unanswered = Some(KBox::new(unanswered, GFP_ATOMIC)?);
        Ok(unsent.is_some())
    }

    fn ask_again(&self, inner: &Inner) -> Result {
        let Some(unanswered) = inner
            .unanswered
            .as_ref()
            .filter(|kept| kept.unsent.is_none())
        else {
            return Ok(());
        };
        let route = inner.route.as_ref().ok_or(ENODEV)?;
        route.send(&unanswered.message, self.public.remote_cm_qpn())?;
        route
            .port
            .traffic
            .count(Group::Retried, unanswered.message.body.kind());
        Ok(())
    }

    fn confirm(&self, inner: &mut Inner, message: &Message) -> Result {
        inner.confirmation = match &message.body {
            Body::Rtu(body) | Body::Drep(body) if body.private_data != Bytes::ZERO => {
                Some(KBox::new(*message, GFP_ATOMIC)?)
            }
            _ => None,
        };
        self.send(inner, message)
    }

    /// Repeats go over the id's own route, so a forged duplicate tells its sender nothing.
    fn repeat(&self, inner: &Inner, message: &Message) -> Result {
        let kind = message.body.kind();
        let kept = inner.confirmation.as_deref();
        let message = kept
            .filter(|kept| kept.body.kind() == kind)
            .unwrap_or(message);
        if let Body::Mra(_) = message.body {
            trace::send_mra(&self.public);
        }
        let route = inner.route.as_ref().ok_or(ENODEV)?;
        route.reply(message, self.public.remote_cm_qpn())?;
        route.port.traffic.count(Group::Retried, kind);
        Ok(())
    }

    /// Sends a DREQ that still waits for its place, since the id is about to go.
    pub(super) fn flush_disconnect(&self, inner: &mut Inner) {
        let disconnecting = inner.connection.state() == State::DreqSent;
        if let Some(kept) = inner
            .unanswered
            .take()
            .filter(|kept| disconnecting && kept.unsent.is_some())
        {
            // If it cannot be sent, the peer's QP will fail by itself.
            let _ = self.send(inner, &kept.message);
        }
    }

    /// Sends the message that waits in line, if it has its place or the line has stopped.
    fn send_when_due(&self, inner: &mut Inner, now: u64) {
        let Some(kept) = &mut inner.unanswered else {
            return;
        };
        let Some(timeout_ms) = kept.unsent else {
            return;
        };
        if kept.is_in_line() {
            if now < inner.deadline_ms {
                return;
            }
            kept.place.take_if(|place| !place.line_moves());
        }
        inner.deadline_ms = now.saturating_add(timeout_ms.into());
        if !kept.is_in_line() {
            kept.unsent = None;
            let message = kept.message;
            // A failure is repaired by the retry.
            let _ = self.send(inner, &message);
        }
    }

    fn expire(self: &Arc<Self>, locked: &mut Locked<'_, Self>) {
        let mut connection = locked.connection;
        let step = connection.expire();
        if let Outcome::Notify(notice) = step.outcome {
            let Ok(memory) = Reserved::new(GFP_ATOMIC) else {
                return self.start_timer(locked, NO_MEMORY_DELAY_MS);
            };
            if notice != Notice::TimeWaitOver {
                COUNTERS.timed_out.inc();
                trace::timed_out(&self.public);
            }
            post(locked, memory.fill(Queued::Notice(notice)));
        }
        locked.connection = connection;
        locked.deadline_ms = 0;
        if let Some(place) = locked
            .unanswered
            .as_mut()
            .and_then(|kept| kept.place.take())
        {
            place.time_out();
        }
        // A failure is repaired by the next retry.
        let _ = self.carry_out(locked, &step);
    }
}

/// Queues an event of a connection. It is lost if the id is being destroyed.
pub(super) fn post(locked: &mut Locked<'_, Id>, event: Envelope<Queued>) {
    if let Err((cm_core::Refusal::Full, _)) = locked.post(event) {
        COUNTERS.inbox_full.inc();
    }
}

impl Worker for Id {
    fn job(&self) -> &Job<Self> {
        &self.job
    }

    fn run(this: Arc<Self>) {
        let mut locked = this.lock();
        locked.delivery_due = false;
        let now = now_ms();
        this.send_when_due(&mut locked, now);
        if locked.deadline_ms != 0 {
            match locked.deadline_ms.saturating_sub(now) {
                0 => this.expire(&mut locked),
                left => this.start_timer(&mut locked, left.try_into().unwrap_or(u32::MAX)),
            }
        }
        drop(locked);
        cm_core::deliver_pending(&this);
    }
}
