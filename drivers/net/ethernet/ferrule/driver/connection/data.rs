// SPDX-License-Identifier: GPL-2.0

//! The data path. All of it runs under the socket's lock, inline where it can.
//!
//! It stops, in either direction, when the CPU's budget is spent, and goes on in a later softirq.

use super::{
    cgroup,
    client::{
        Deferred,
        Endpoint, //
    },
    per_cpu,
    timer::now_ns,
    Connection,
    Tid,
    DATA, //
};
use crate::{
    abstractions::tcp::{
        Events,
        Full,
        Record,
        RxData,
        Staging,
        State,
        Stream,
        Taken,
        Tcp,
        GSO_PAYLOAD, //
    },
    protocol::{
        acks::{
            Ack,
            Unacknowledged, //
        },
        cork::Cork,
        cpl::Opcode,
        limits::MEMORY_RETRY_MS, //
    }, //
};
use core::{
    cell::Cell,
    mem, //
};
use rdma_support::prelude::*;

/// What a turn from the backlog counts for in the budget, apart from the bytes that it copies.
const TURN_BYTES: usize = 2048;

/// A post of this size gains nothing from sharing a packet.
const LARGE_POST: usize = 16 << 10;

/// What the socket's lock guards.
#[derive(Default)]
pub(crate) struct DataPath {
    /// Who gets the data calls, from establishment to the end.
    pub(crate) client: Option<(Tid, Arc<dyn Endpoint>)>,
    pub(crate) outbox: Outbox,
    /// Whether records are taken.
    pub(crate) is_open: bool,
    /// The client has left bytes, and not yet asked for them again.
    stalled: bool,
    /// Bytes have arrived that the budget has not let the client see.
    pub(crate) is_behind: bool,
    /// The directions take turns to start, or one could spend every budget.
    sends_first: bool,
    unacknowledged: Unacknowledged,
}

/// What lasts from one batch to the next.
#[derive(Default)]
pub(crate) struct Outbox {
    pub(crate) staging: Staging,
    cork: Cork,
    /// The client has an answer to send, or the budget has ended its last batch.
    is_owed_room: bool,
}

impl Outbox {
    /// Gives TCP what is staged, in a way that keeps records and segments aligned.
    #[inline]
    fn flush(&mut self, tcp: &mut Tcp) {
        if self.staging.bytes() != 0 {
            tcp.in_whole_segments(self.staging.bytes(), |tcp| self.staging.flush(tcp));
        }
    }
}

/// Why a batch takes no more records, although TCP might.
#[derive(Clone, Copy)]
enum Pause {
    Budget,
    Cgroup,
}

/// TX_DATA: a batch of records, which TCP gets together.
pub struct TxData<'a> {
    connection: &'a Arc<Connection>,
    tcp: &'a mut Tcp,
    context: &'a BhDisabled,
    outbox: &'a mut Outbox,
    mss: usize,
    /// The length of TCP's unsent packet that the staged bytes will join.
    tail: usize,
    written: usize,
    /// How much may be written before the next look at the memory cgroup.
    admitted: usize,
    /// A record has been refused.
    full: bool,
    pause: Option<Pause>,
    is_post: bool,
    /// It is a post that may wait for the next.
    may_wait: bool,
}

impl<'a> TxData<'a> {
    /// Returns the proof that softirqs are off.
    #[inline]
    pub fn context(&self) -> &'a BhDisabled {
        self.context
    }

    /// Returns the payload of a full segment. It follows the path's MTU.
    #[inline]
    pub fn mss(&self) -> usize {
        self.mss
    }

    /// Returns how many more bytes fit the segment in which the next record will start.
    #[inline]
    pub fn room(&mut self) -> Result<usize, Full> {
        let pending = self.tail + self.outbox.staging.bytes();
        let room = self.mss - pending.checked_rem(self.mss).unwrap_or(0);
        // Each full packet is sealed. Otherwise, if TCP ever cut one within a segment, as a
        // probe may, it would shift the segments of all that are queued behind it.
        if pending + room > GSO_PAYLOAD || self.full {
            self.start_segment()?;
            return Ok(self.mss);
        }
        Ok(room)
    }

    /// Has the next record start a segment. That also ends a GSO packet, so it is not free.
    pub fn start_segment(&mut self) -> Result<(), Full> {
        self.outbox.flush(self.tcp);
        self.full = self.outbox.staging.bytes() != 0;
        if self.full {
            return Err(Full);
        }
        self.tcp.seal_tail();
        self.tail = 0;
        Ok(())
    }

    /// Appends a record of up to 64 KiB. If `build` fails, what it wrote is taken back.
    ///
    /// After [`Full`], stop and wait for [`Endpoint::tx_ready`].
    #[inline]
    pub fn record<E: From<Full>>(
        &mut self,
        build: impl FnOnce(&mut Record<'_>) -> Result<(), E>,
    ) -> Result<(), E> {
        if self.pause.is_some() || !self.tcp.has_budget() {
            self.pause.get_or_insert(Pause::Budget);
            return Err(Full.into());
        }
        if self.outbox.staging.bytes() >= GSO_PAYLOAD || self.full {
            self.start_segment()?;
        }
        let before = self.outbox.staging.bytes();
        let (result, full) = self.outbox.staging.append(self.tcp, build);
        let len = self.outbox.staging.bytes() - before;
        self.full = full;
        self.tcp.spend(len);
        if self.written + len > self.admitted {
            self.ask_cgroup(before)?;
        }
        self.written += len;
        result
    }

    /// Marks the batch as one post of a program. It may be one of a run, and then waits up to 50 µs
    /// for the next, unless `is_urgent`.
    ///
    /// `starts_run` says that the program has waited for the last post. See also [`push_posts`].
    ///
    /// [`push_posts`]: crate::push_posts
    #[inline]
    pub fn mark_as_post(&mut self, starts_run: bool, is_urgent: bool) {
        if starts_run {
            self.outbox.cork.end_run();
        }
        (self.is_post, self.may_wait) = (true, !is_urgent);
    }

    /// Takes back the record that follows `before` staged bytes, unless its cgroup can pay for it.
    fn ask_cgroup(&mut self, before: usize) -> Result<(), Full> {
        if self.connection.cgroup_admits(self.tcp, before) {
            self.admitted = self.written + (self.outbox.staging.bytes() - before) + cgroup::STEP;
            return Ok(());
        }
        self.outbox.staging.truncate(before);
        self.pause = Some(Pause::Cgroup);
        Err(Full)
    }
}

impl Connection {
    #[inline]
    fn can_send(&self, tcp: &Tcp, is_open: bool) -> bool {
        is_open && !self.requests.abort.is_raised() && tcp.can_send()
    }

    /// Lets `fill` write a batch, and sends it unless it is to wait for the next.
    #[inline]
    fn send<R>(
        self: &Arc<Self>,
        tcp: &mut Tcp,
        outbox: &mut Outbox,
        fill: impl FnOnce(&mut TxData<'_>) -> R,
    ) -> R {
        let (before, (tcp, context)) = (outbox.staging.bytes(), tcp.with_context());
        let mut batch = TxData {
            connection: self,
            mss: tcp.mss().max(1),
            tail: tcp.open_tail_len(),
            written: 0,
            admitted: cgroup::ALWAYS_ADMITTED.saturating_sub(tcp.queued() + before),
            full: false,
            pause: None,
            is_post: false,
            may_wait: false,
            tcp,
            context,
            outbox,
        };
        let result = fill(&mut batch);
        self.finish_batch(batch, before);
        result
    }

    /// `before` is what was staged before the batch.
    fn finish_batch(self: &Arc<Self>, batch: TxData<'_>, before: usize) {
        let (written, full, pause) = (batch.written, batch.full, batch.pause);
        let (tcp, outbox, interface) = (batch.tcp, batch.outbox, self.interface());
        if written != 0 {
            interface.cpl_with(Opcode::TxData, self.id, format_args!(" {written} bytes"));
        }
        let has_room =
            !full && pause.is_none() && written < LARGE_POST && outbox.staging.is_roomy();
        let may_wait =
            batch.may_wait && has_room && outbox.staging.bytes() + LARGE_POST <= GSO_PAYLOAD;
        let sent_ns = self.posted_at.load(Relaxed);
        if batch.is_post && written != 0 && outbox.cork.post(may_wait, sent_ns, now_ns) {
            interface.counters.tx_held_posts.inc();
            per_cpu::await_posts(self);
        } else {
            self.push(tcp, outbox);
        }
        // While TCP refuses what is staged, there is no use in writing more.
        if outbox.staging.bytes() == 0 {
            if full {
                // A record that found no room although nothing was staged has found no memory.
                let is_starved = written + before == 0;
                self.offer_room_after(if is_starved { MEMORY_RETRY_MS } else { 0 });
            }
            match pause {
                None => (),
                Some(Pause::Budget) => {
                    outbox.is_owed_room = true;
                    per_cpu::await_budget(self);
                }
                // An acknowledgement gives memory back to the cgroup.
                Some(Pause::Cgroup) if tcp.queued() != 0 => tcp.await_room(),
                Some(Pause::Cgroup) => self.offer_room_after(MEMORY_RETRY_MS),
            }
        }
        // A doorbell may have been rung from inside the batch.
        if self.requests.send.is_raised() {
            self.data_job.schedule(self);
        }
    }

    /// Gives TCP what is staged.
    fn push(self: &Arc<Self>, tcp: &mut Tcp, outbox: &mut Outbox) {
        outbox.cork.sent();
        outbox.flush(tcp);
        let left = outbox.staging.bytes() != 0;
        // TCP reports room only after it has refused data for want of it.
        if left && tcp.has_room() {
            self.offer_room_after(MEMORY_RETRY_MS);
        }
        if !left && self.requests.close.is_raised() {
            self.wake_control();
        }
    }

    /// Sends the posts that wait, if their deadline is before `by_ns`. Otherwise it returns that.
    pub(crate) fn push_posts_due(self: &Arc<Self>, by_ns: u64) -> Option<u64> {
        let push = |tcp: &mut Tcp, data: &mut DataPath| {
            let deadline = data.outbox.cork.deadline_ns()?;
            if deadline > by_ns {
                return Some(deadline);
            }
            data.outbox.cork.paused();
            self.push(tcp, &mut data.outbox);
            None
        };
        self.stream.try_with(push).unwrap_or_else(|| {
            self.data_job.schedule(self);
            None
        })
    }

    fn offer_room_after(self: &Arc<Self>, delay_ms: i64) {
        self.requests.send.raise();
        self.data_job
            .schedule_after(self, Delta::from_millis(delay_ms));
    }

    #[inline]
    fn receive(self: &Arc<Self>, tcp: &mut Tcp, data: &mut DataPath) {
        if self.requests.unstall.take() {
            data.stalled = false;
        }
        let Some((tid, endpoint)) = data.client.as_ref().filter(|_| !data.stalled) else {
            return;
        };
        let unread = tcp.unread();
        let (is_open, outbox) = (data.is_open, &mut data.outbox);
        let (mut ends_run, spares_ack, has_answer) = (false, Cell::new(false), Cell::new(false));
        let take = |rx: &mut RxData<'_>| {
            if !self.requests.abort.is_raised() {
                let length = rx.remaining();
                self.interface()
                    .cpl_with(Opcode::RxData, self.id, format_args!(" {length} bytes"));
                endpoint.rx_data(tid, rx);
                let notes = *rx.notes();
                ends_run |= !notes.keeps_run;
                spares_ack.set(notes.spares_ack);
                has_answer.set(has_answer.get() | notes.has_answer);
            }
        };
        let answer = |tcp: &mut Tcp| {
            outbox.is_owed_room |= has_answer.take();
            if outbox.is_owed_room || self.requests.send.is_raised() {
                self.offer_room_to((tid, &**endpoint), is_open, tcp, outbox);
            }
            if spares_ack.get() {
                self.spare_ack(tcp, &mut data.unacknowledged, unread);
            }
        };
        let taken = tcp.receive(take, answer);
        data.outbox.is_owed_room |= has_answer.get();
        if ends_run {
            data.outbox.cork.end_run();
        }
        data.stalled = matches!(taken, Taken::Stalled | Taken::Unreadable);
        let was_behind = mem::replace(&mut data.is_behind, taken == Taken::OverBudget);
        // The control job has put off the news of a reset.
        if was_behind && !data.is_behind && tcp.state() == State::Closed {
            self.wake_control();
        }
        match taken {
            // TCP stops for good at urgent data, which no protocol of ours has.
            Taken::All if tcp.unread() != 0 => self.fail(EPROTO),
            Taken::All if unread != 0 && tcp.got_fin() => self.wake_control(),
            Taken::All | Taken::Awaiting | Taken::Stalled => {}
            Taken::OverBudget => per_cpu::await_budget(self),
            Taken::Unreadable => self.fail_unreadable(),
        }
    }

    /// Has the acknowledgement of `read` bytes wait for a packet to carry it, if it may.
    #[inline]
    fn spare_ack(self: &Arc<Self>, tcp: &mut Tcp, count: &mut Unacknowledged, read: u32) {
        match count.add(
            read as usize,
            tcp.unacknowledged() as usize,
            tcp.mss().max(1),
        ) {
            Ack::AsUsual => (),
            Ack::Delayed => tcp.delay_ack(),
            Ack::Withheld if tcp.withhold_ack() => per_cpu::await_ack(self),
            Ack::Withheld => (),
        }
    }

    #[cold]
    fn fail_unreadable(self: &Arc<Self>) {
        if self.failure().is_none() {
            let (interface, id) = (self.interface(), self.id);
            interface.counters.rx_unreadable.inc();
            pr_info_ratelimited!(
                "{}: TID {id} ends: its data is in a device's memory; steer it to another queue\n",
                &*interface.name
            );
            self.fail(EFAULT);
        }
    }

    /// Gives the client its turn to send, if it is owed one.
    #[inline]
    fn offer_room(self: &Arc<Self>, tcp: &mut Tcp, data: &mut DataPath) {
        if let Some((tid, endpoint)) = &data.client {
            self.offer_room_to((tid, &**endpoint), data.is_open, tcp, &mut data.outbox);
        }
    }

    #[inline(always)]
    fn offer_room_to(
        self: &Arc<Self>,
        (tid, endpoint): (&Tid, &dyn Endpoint),
        is_open: bool,
        tcp: &mut Tcp,
        outbox: &mut Outbox,
    ) {
        let is_owed = self.requests.send.take() | mem::take(&mut outbox.is_owed_room);
        if is_owed && self.can_send(tcp, is_open) {
            self.interface().cpl(Opcode::TxDmaAck, self.id);
            self.send(tcp, outbox, |tx| endpoint.tx_ready(tid, tx));
        }
    }

    /// Moves whatever data can be moved.
    pub(crate) fn pump(self: &Arc<Self>, tcp: &mut Tcp, data: &mut DataPath) {
        self.receive(tcp, data);
        self.offer_room(tcp, data);
        if data.outbox.cork.deadline_ns().is_some() {
            self.push(tcp, &mut data.outbox);
        }
    }

    /// Goes on where the budget has ended. If the socket is owned, the control job will.
    pub(crate) fn take_turn(self: &Arc<Self>) {
        self.stream.try_with(|tcp, data| {
            data.sends_first = !data.sends_first;
            if data.sends_first {
                self.offer_room(tcp, data);
            }
            self.pump(tcp, data);
            tcp.spend(TURN_BYTES);
        });
    }
}

impl Events for Connection {
    type Data = DataPath;

    #[inline]
    fn stream(&self) -> &Stream<DataPath> {
        &self.stream
    }

    #[inline]
    fn data_ready(this: &Arc<Self>, tcp: &mut Tcp, data: &mut DataPath) {
        this.pump(tcp, data);
    }

    fn data_deferred(this: &Arc<Self>) {
        this.data_job.schedule(this);
    }

    /// TCP may be in the middle of a send of its own, so this cannot be answered inline.
    fn write_space(this: &Arc<Self>) {
        this.requests.send.raise();
        this.data_job.schedule(this);
    }

    fn state_change(this: &Arc<Self>) {
        this.wake_control();
    }
}

impl Worker<DATA> for Connection {
    type Timing = Delayed;

    fn job(&self) -> &Job<Self, DATA> {
        &self.data_job
    }

    /// If the socket is owned, the control job has it, and pumps when it lets go.
    fn run(this: Arc<Self>) {
        this.stream.try_with(|tcp, data| this.pump(tcp, data));
    }
}

impl Tid {
    /// TX_DATA: runs `fill` now, with softirqs off and the socket locked, and sends what it wrote.
    ///
    /// It spins for the socket, so the caller must hold no lock that the endpoint's data calls
    /// take. With interrupts off, or from inside a data call, it is [`Deferred`].
    #[inline]
    pub fn tx_data<R>(&self, fill: impl FnOnce(&mut TxData<'_>) -> R) -> Result<R, Deferred> {
        let (connection, mut is_waiting) = (&self.0, false);
        let sent = connection.stream.try_with(|tcp, data| {
            if !connection.can_send(tcp, data.is_open) {
                connection.requests.send.raise();
                return Err(Deferred);
            }
            let result = connection.send(tcp, &mut data.outbox, fill);
            is_waiting = data.outbox.cork.deadline_ns().is_some();
            Ok(result)
        });
        // This is after the unlock, so that softirqs do not count as a gap between two posts.
        if !is_waiting {
            connection.posted_at.store(now_ns(), Relaxed);
        }
        sent.unwrap_or_else(|| {
            connection.requests.send.raise();
            // Work on this very socket looks at the request before it ends.
            if !connection.stream.is_entered() {
                connection.data_job.schedule(connection);
            }
            Err(Deferred)
        })
    }

    /// RX_DATA_ACK after a pause, for a client that has left bytes for want of memory.
    pub fn rx_data_retry(&self) {
        self.unstall(Delta::from_millis(MEMORY_RETRY_MS));
    }

    /// RX_DATA_ACK: has the bytes that [`Endpoint::rx_data`] left offered again, though not inline.
    pub fn rx_data_ack(&self) {
        self.unstall(Delta::ZERO);
    }

    fn unstall(&self, pause: Delta) {
        if self.0.requests.unstall.raise() {
            self.0.interface().cpl(Opcode::RxDataAck, self.0.id);
        }
        self.0.data_job.schedule_after(&self.0, pause);
    }
}
