// SPDX-License-Identifier: GPL-2.0

//! Holds received messages until a worker gets to them.
//!
//! Answering a stranger takes a neighbour lookup that can last a second, so messages that name an
//! id of ours have inboxes of their own: a flood of requests holds up no connection.

use kernel::{
    new_mutex,
    prelude::*,
    sync::{
        Arc,
        Mutex, //
    }, //
};
use rdma_support::{
    new_job,
    time::now_ms,
    work::{
        Job,
        Queue,
        Worker, //
    }, //
};

use super::{
    counters::COUNTERS,
    limits,
    port::Port,
    receive,
    route::Route, //
};
use crate::{
    abstractions::{
        address::AddressVector,
        headers::Headers, //
    },
    protocol::message::Message, //
};

pub(crate) struct Packet {
    pub(super) port: Arc<Port>,
    pub(super) headers: Headers,
    pub(super) message: Message,
    pub(super) arrived_ms: u64,
}

/// Finds the way back to the senders of one batch of packets.
///
/// A lookup is made after the whole batch has arrived, so its result is as fresh for the other
/// packets of the same sender as a lookup of their own would be.
#[derive(Default)]
pub(super) struct WaysBack {
    last: Option<(Headers, Option<AddressVector>)>,
    /// A lookup has failed, which is what takes long.
    has_failed: bool,
}

impl WaysBack {
    /// May sleep.
    pub(super) fn find(&mut self, packet: &Packet) -> Option<Route> {
        let Packet { port, headers, .. } = packet;
        self.last.take_if(|(last, _)| !last.same_way_back(headers));
        let is_old = now_ms().saturating_sub(packet.arrived_ms) > limits::LOOKUP_PATIENCE_MS;
        if self.last.is_none() && self.has_failed && is_old {
            COUNTERS.overdue.inc();
            return None;
        }
        let (_, address) = self.last.get_or_insert_with(|| {
            let found = port
                .device()
                .and_then(|device| AddressVector::to_sender(&device, port.number, headers));
            (*headers, found.ok())
        });
        if address.is_none() {
            self.has_failed = true;
            COUNTERS.unroutable.inc();
        }
        Some(Route {
            address: address.clone()?,
            port: port.clone(),
            pkey_index: headers.pkey_index,
            data_lid: None,
        })
    }
}

/// Packets that are handled in the order of their arrival.
#[pin_data]
pub(super) struct Inbox {
    #[pin]
    packets: Mutex<KVec<KBox<Packet>>>,
    limit: usize,
    #[pin]
    job: Job<Self>,
}

impl Inbox {
    pub(super) fn new(queue: &Queue, limit: usize) -> Result<Arc<Self>> {
        let inbox = pin_init!(Self {
            packets <- new_mutex!(KVec::new()),
            limit,
            job <- new_job!(queue),
        });
        Arc::pin_init(inbox, GFP_KERNEL)
    }

    pub(super) fn add(self: &Arc<Self>, packet: KBox<Packet>) {
        let mut packets = self.packets.lock();
        if packets.len() >= self.limit {
            return COUNTERS.inbox_full.inc();
        }
        if packets.push(packet, GFP_KERNEL).is_err() {
            return COUNTERS.no_memory.inc();
        }
        // Whoever added the first packet has seen to the others.
        let is_first = packets.len() == 1;
        drop(packets);
        if is_first {
            self.job.schedule(self);
        }
    }

    /// Drops the waiting packets, and sleeps until none is being handled. None may be added.
    pub(super) fn close(&self) {
        self.job.stop();
        self.packets.lock().clear();
    }
}

impl Worker for Inbox {
    fn job(&self) -> &Job<Self> {
        &self.job
    }

    fn run(this: Arc<Self>) {
        let batch = core::mem::take(&mut *this.packets.lock());
        let mut ways_back = WaysBack::default();
        for packet in batch {
            receive::dispatch(packet, &mut ways_back);
            kernel::task::might_sleep();
        }
    }
}
