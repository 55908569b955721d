// SPDX-License-Identifier: GPL-2.0

//! Receive queues: a queue pair's own, and shared ones.

use super::{
    device::{
        Charge,
        Pd,
        Resource,
        Rnic,
        RnicState, //
    },
    ring::{
        MapInfo,
        Resizable,
        Ring, //
    },
    verbs,
    waiter::Waiter, //
};
use crate::protocol::{
    grant::Domain,
    limits::*,
    rings::{
        self,
        Owner, //
    },
    work::{
        Buffers,
        Receive, //
    }, //
};
use kernel::uaccess::UserSlice;
use rdma_support::{
    prelude::*,
    rdma::provider::{
        Caller,
        PostReceive,
        Sge,
        SharedReceiveQueue,
        SrqAttr,
        SrqHandle, //
    }, //
};

#[pin_data]
pub(super) struct ReceiveQueue {
    owner: Owner,
    /// The domain of the buffers.
    pub(super) domain: Domain,
    /// Only a shared queue has one.
    limit_event: Option<Arc<LimitEvent>>,
    /// With the limit of a shared queue.
    #[pin]
    state: SpinLockIrq<Resizable<u32>>,
    #[pin]
    pub(super) waiter: Waiter,
}

/// Tells a shared queue's consumer that it has fallen below its limit.
#[pin_data]
struct LimitEvent {
    handle: Arc<SrqHandle>,
    #[pin]
    job: Job<Self>,
}

impl ReceiveQueue {
    pub(super) fn new(
        device: &RnicState,
        domain: Domain,
        ring: Ring,
        handle: Option<Arc<SrqHandle>>,
    ) -> Result<Arc<Self>> {
        let event =
            |handle| pin_init!(LimitEvent { handle, job <- new_job!(&device.tables.queue) });
        let limit_event = handle
            .map(|handle| Arc::pin_init(event(handle), GFP_KERNEL))
            .transpose()?;
        let queue = pin_init!(Self {
            owner: ring.owner(),
            domain,
            limit_event,
            state <- new_spinlock_irq!(Resizable::new(ring)),
            waiter <- Waiter::new(),
        });
        Arc::pin_init(queue, GFP_KERNEL)
    }

    pub(super) fn is_shared(&self) -> bool {
        self.limit_event.is_some()
    }

    pub(super) fn depth(&self) -> u32 {
        self.state.lock().ring.slots.depth()
    }

    /// The elements that fit a slot. A resize does not change that.
    pub(super) fn elements(&self) -> usize {
        rings::receive_elements(self.state.lock().ring.slots.slot_words())
    }

    #[inline]
    pub(super) fn take(&self, buffers: &mut Buffers) -> Option<Receive> {
        let Resizable {
            ring,
            get,
            more: limit,
            ..
        } = &mut *self.state.lock();
        let receive = ring
            .slots
            .take(get, |slot| rings::decode_receive(slot, buffers))?;
        if *limit > 0 && ring.slots.waiting(*get) < *limit {
            *limit = 0;
            self.limit_event.as_ref().inspect(|it| it.job.schedule(it));
        }
        Some(receive)
    }

    pub(super) fn post<'a>(&self, mut requests: impl Iterator<Item = (u64, &'a [Sge])>) -> Result {
        if self.owner == Owner::Process {
            return Err(EINVAL);
        }
        let posted = {
            let Resizable { ring, put, .. } = &mut *self.state.lock();
            requests.try_for_each(|(id, sges)| {
                let elements = verbs::elements(sges)?;
                ring.slots.put(put, |slot| {
                    rings::encode_receive(slot, id, elements).ok_or(EINVAL)
                })
            })
        };
        self.waiter.wake();
        posted
    }
}

impl Worker for LimitEvent {
    type Timing = Prompt;

    fn job(&self) -> &Job<Self> {
        &self.job
    }

    fn run(this: Arc<Self>) {
        this.handle.limit_reached();
    }
}

/// The consumer's hold on a shared receive queue.
pub(crate) struct SrqOwner {
    pub(super) queue: Arc<ReceiveQueue>,
    max_sge: u32,
    charge: Charge,
}

impl PostReceive for SrqOwner {
    fn post_receive<'a>(&self, requests: impl Iterator<Item = (u64, &'a [Sge])>) -> Result {
        self.queue.post(requests)
    }
}

fn new_ring(
    device: &RnicState,
    entries: u32,
    max_sge: u32,
    caller: &mut Caller,
) -> Result<(Ring, MapInfo)> {
    let depth =
        ring_depth(entries, MAX_SRQ_DEPTH).filter(|_| entries > 0 && max_sge as usize <= MAX_SGE);
    Ring::new(
        device,
        depth.ok_or(EINVAL)?,
        rings::receive_words(max_sge as usize),
        caller,
    )
}

impl SharedReceiveQueue<Rnic> for SrqOwner {
    fn new(
        Rnic { device, .. }: &Rnic,
        pd: &Pd,
        asked: &SrqAttr,
        handle: Arc<SrqHandle>,
        caller: &mut Caller,
    ) -> Result<Self> {
        let charge = Charge::new(device, Resource::SharedQueue, caller)?;
        let (ring, info) = new_ring(device, asked.max_wr, asked.max_sge, caller)?;
        caller.respond(info.as_bytes())?;
        let srq = Self {
            queue: ReceiveQueue::new(device, pd.domain, ring, Some(handle))?,
            max_sge: asked.max_sge,
            charge,
        };
        srq.set_limit(asked.srq_limit).map(|()| srq)
    }

    fn query(&self) -> SrqAttr {
        SrqAttr {
            max_wr: self.queue.depth(),
            max_sge: self.max_sge,
            srq_limit: self.queue.state.lock().more,
        }
    }

    fn resize(&self, entries: u32, caller: &mut Caller) -> Result {
        let (ring, info) = new_ring(&self.charge.device, entries, self.max_sge, caller)?;
        // This command has no response, so librxe says where to put the answer.
        if let Some(mut command) = caller.request() {
            let address = UserPtr::from_addr(command.read::<u64>()?.try_into()?);
            UserSlice::new(address, size_of_val(&info))
                .writer()
                .write_slice(info.as_bytes())?;
        }
        Resizable::resize(&self.queue.state, ring)
    }

    fn set_limit(&self, limit: u32) -> Result {
        if limit > self.queue.depth() {
            return Err(EINVAL);
        }
        self.queue.state.lock().more = limit;
        Ok(())
    }
}
