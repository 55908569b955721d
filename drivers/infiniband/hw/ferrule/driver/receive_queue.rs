// SPDX-License-Identifier: GPL-2.0

//! Receive queues: a queue pair's own, and shared ones.

use super::device::{
    Charge,
    Device,
    Resource, //
};
use crate::{
    abstractions::{
        handle::SrqHandle,
        provider::{
            PostReceive,
            SharedQueue, //
        },
        ring::ReceiveRing,
        srq::SrqSetup, //
    },
    protocol::{
        grant::Domain,
        rings::{
            self,
            Owner, //
        },
        work::{
            Receive,
            SgList, //
        }, //
    }, //
};
use kernel::{
    new_spinlock_irq,
    prelude::*,
    sync::{
        Arc,
        SpinLockIrq, //
    }, //
};
use rdma_support::{
    new_job,
    work::{
        Job,
        Worker, //
    }, //
};

#[derive(Default)]
struct State {
    /// A process keeps its own.
    put: u32,
    get: u32,
    limit: u32,
}

#[pin_data]
pub(super) struct ReceiveQueue {
    ring: ReceiveRing,
    /// The domain of the buffers.
    pub(super) domain: Domain,
    /// Only a shared queue has one.
    handle: Option<Arc<SrqHandle>>,
    #[pin]
    state: SpinLockIrq<State>,
    /// Raises the limit event.
    #[pin]
    job: Job<Self>,
}

impl ReceiveQueue {
    pub(super) fn new(
        device: &Device,
        domain: Domain,
        ring: ReceiveRing,
        handle: Option<Arc<SrqHandle>>,
    ) -> Result<Arc<Self>> {
        let queue = pin_init!(Self {
            ring,
            domain,
            handle,
            state <- new_spinlock_irq!(State::default()),
            job <- new_job!(&device.tables.queue),
        });
        Arc::pin_init(queue, GFP_KERNEL)
    }

    pub(super) fn is_shared(&self) -> bool {
        self.handle.is_some()
    }

    pub(super) fn depth(&self) -> u32 {
        self.ring.depth()
    }

    pub(super) fn take(self: &Arc<Self>) -> Option<Receive> {
        let mut state = self.state.lock();
        let entry = self.ring.take(&mut state.get)?;
        if state.limit > 0 && !self.ring.is_valid(state.get.wrapping_add(state.limit - 1)) {
            state.limit = 0;
            self.job.schedule(self);
        }
        drop(state);
        Some(rings::decode_receive(&entry))
    }

    pub(super) fn post(&self, mut requests: impl Iterator<Item = Result<(u64, SgList)>>) -> Result {
        if self.ring.owner() == Owner::Process {
            return Err(EINVAL);
        }
        let mut state = self.state.lock();
        requests.try_for_each(|request| {
            let (id, buffers) = request?;
            self.ring
                .put(&mut state.put, &rings::encode_receive(id, &buffers))
        })
    }
}

impl Worker for ReceiveQueue {
    fn job(&self) -> &Job<Self> {
        &self.job
    }

    fn run(this: Arc<Self>) {
        if let Some(handle) = &this.handle {
            handle.limit_reached();
        }
    }
}

/// The consumer's hold on a shared receive queue.
pub(crate) struct SrqOwner {
    pub(super) queue: Arc<ReceiveQueue>,
    _charge: Charge,
}

impl SrqOwner {
    pub(super) fn new(device: &Arc<Device>, domain: Domain, setup: SrqSetup) -> Result<Self> {
        Ok(Self {
            _charge: Charge::new(device, Resource::SharedQueue, setup.ring.owner())?,
            queue: ReceiveQueue::new(device, domain, setup.ring, Some(setup.handle))?,
        })
    }
}

impl PostReceive for SrqOwner {
    fn post_receive(&self, requests: impl Iterator<Item = Result<(u64, SgList)>>) -> Result {
        self.queue.post(requests)
    }
}

impl SharedQueue for SrqOwner {
    fn limit(&self) -> u32 {
        self.queue.state.lock().limit
    }

    fn set_limit(&self, limit: u32) -> Result {
        if limit > self.queue.depth() {
            return Err(EINVAL);
        }
        self.queue.state.lock().limit = limit;
        Ok(())
    }
}
