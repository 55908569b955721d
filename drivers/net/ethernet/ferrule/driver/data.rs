// SPDX-License-Identifier: GPL-2.0

//! The data path. All of it runs under the socket's lock, inline where it can.

use super::{
    client::{
        Deferred,
        Endpoint, //
    },
    connection::{
        Connection,
        Tid,
        DATA, //
    }, //
};
use crate::protocol::{
    cpl::Opcode,
    limits::MEMORY_RETRY_MS, //
};
use rdma_support::{
    net::tcp::{
        Events,
        Full,
        Record,
        Staging,
        Stream,
        Taken,
        Tcp,
        GSO_PAYLOAD, //
    },
    prelude::*, //
};

/// What the socket's lock guards.
#[derive(Default)]
pub(super) struct DataPath {
    /// Who gets the data calls, from establishment to the end.
    pub(super) client: Option<(Tid, Arc<dyn Endpoint>)>,
    pub(super) sender: Sender,
    /// The client has left bytes, and not yet asked for them again.
    stalled: bool,
}

#[derive(Default)]
pub(super) struct Sender {
    /// Whether records are taken.
    pub(super) open: bool,
    pub(super) staging: Staging,
}

/// Gives TCP what is staged, in a way that keeps records and segments aligned.
#[inline]
fn flush(tcp: &mut Tcp, staging: &mut Staging) {
    if staging.bytes() != 0 {
        tcp.in_whole_segments(staging.bytes(), |tcp| staging.flush(tcp));
    }
}

/// TX_DATA: a batch of records, which TCP gets together.
pub struct TxData<'a> {
    tcp: &'a mut Tcp,
    staging: &'a mut Staging,
    mss: usize,
    /// The length of TCP's unsent packet that the staged bytes will join.
    tail: usize,
    written: usize,
    /// A record has been refused.
    full: bool,
}

impl TxData<'_> {
    /// Returns the payload of a full segment. It follows the path's MTU.
    #[inline]
    pub fn mss(&self) -> usize {
        self.mss
    }

    /// Returns how many more bytes fit the segment in which the next record will start.
    #[inline]
    pub fn room(&mut self) -> Result<usize, Full> {
        let pending = self.tail + self.staging.bytes();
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
        flush(self.tcp, self.staging);
        self.full = self.staging.bytes() != 0;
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
        if self.staging.bytes() >= GSO_PAYLOAD || self.full {
            self.start_segment()?;
        }
        let before = self.staging.bytes();
        let (result, full) = self.staging.append(self.tcp, build);
        self.full = full;
        self.written += self.staging.bytes() - before;
        result
    }
}

impl Connection {
    #[inline]
    fn can_send(&self, tcp: &Tcp, sender: &Sender) -> bool {
        sender.open && !self.requests.abort.is_raised() && tcp.can_send()
    }

    /// Lets `fill` write a batch, and sends it.
    #[inline]
    fn send<R>(
        self: &Arc<Self>,
        tcp: &mut Tcp,
        staging: &mut Staging,
        fill: impl FnOnce(&mut TxData<'_>) -> R,
    ) -> R {
        let mut batch = TxData {
            mss: tcp.mss().max(1),
            tail: tcp.open_tail_len(),
            written: 0,
            full: false,
            tcp,
            staging,
        };
        let result = fill(&mut batch);
        let (written, full) = (batch.written, batch.full);
        self.finish_batch(tcp, staging, written, full);
        result
    }

    fn finish_batch(
        self: &Arc<Self>,
        tcp: &mut Tcp,
        staging: &mut Staging,
        written: usize,
        full: bool,
    ) {
        if written != 0 {
            self.stats()
                .cpl_with(Opcode::TxData, self.id, format_args!(" {written} bytes"));
        }
        flush(tcp, staging);
        let left = staging.bytes() != 0;
        // TCP reports room only after it has refused data for want of it.
        if (full || left) && (!left || tcp.has_room()) {
            self.requests.send.raise();
            let starved = left || written == 0;
            let pause = Delta::from_millis(if starved { MEMORY_RETRY_MS } else { 0 });
            self.data_job.schedule_after(self, pause);
        }
        if !left && self.requests.close.is_raised() {
            self.wake_control();
        }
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
        let taken = tcp.receive(|rx| {
            if !self.requests.abort.is_raised() {
                let length = rx.remaining();
                self.stats()
                    .cpl_with(Opcode::RxData, self.id, format_args!(" {length} bytes"));
                endpoint.rx_data(tid, rx);
            }
        });
        data.stalled = taken == Taken::Stalled;
        if taken != Taken::All {
            return;
        }
        if tcp.unread() != 0 {
            // TCP stops for good at urgent data, which no protocol of ours has.
            self.fail(EPROTO);
        } else if unread != 0 && tcp.got_fin() {
            self.wake_control();
        }
    }

    /// Gives the client its turn to send, if it is owed one.
    #[inline]
    fn offer_room(self: &Arc<Self>, tcp: &mut Tcp, data: &mut DataPath) {
        let Some((tid, endpoint)) = &data.client else {
            return;
        };
        if self.requests.send.take() && self.can_send(tcp, &data.sender) {
            self.stats().cpl(Opcode::TxDmaAck, self.id);
            self.send(tcp, &mut data.sender.staging, |tx| {
                endpoint.tx_ready(tid, tx)
            });
            self.follow_up();
        }
    }

    /// Sees to a doorbell that was rung from inside a batch.
    #[inline]
    fn follow_up(self: &Arc<Self>) {
        if self.requests.send.is_raised() {
            self.data_job.schedule(self);
        }
    }

    /// Moves whatever data can be moved.
    pub(super) fn pump(self: &Arc<Self>, tcp: &mut Tcp, data: &mut DataPath) {
        self.receive(tcp, data);
        self.offer_room(tcp, data);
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
        let connection = &self.0;
        let sent = connection.stream.try_with(|tcp, data| {
            if !connection.can_send(tcp, &data.sender) {
                connection.requests.send.raise();
                return Err(Deferred);
            }
            let result = connection.send(tcp, &mut data.sender.staging, fill);
            connection.follow_up();
            Ok(result)
        });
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
            self.0.stats().cpl(Opcode::RxDataAck, self.0.id);
        }
        self.0.data_job.schedule_after(&self.0, pause);
    }
}
