// SPDX-License-Identifier: GPL-2.0

//! Completion queues.

use super::{
    device::{
        Charge,
        Resource,
        Rnic,
        RnicState, //
    },
    ring::{
        Resizable,
        Ring, //
    },
    verbs,
    waiter::Waiter, //
};
use crate::protocol::{
    limits::{
        ring_depth,
        MAX_CQ_DEPTH, //
    },
    rings::{
        self,
        Owner,
        Slot, //
    },
    stream::Overflow,
    work::{
        Arming,
        Completion, //
    }, //
};
use core::mem;
use rdma_support::{
    prelude::*,
    rdma::provider::{
        Caller,
        CompletionQueue,
        CqHandle,
        CqInit,
        QpHandle,
        WorkCompletion, //
    }, //
};

/// Stands for the queue pair in a completion that outlived it.
const DESTROYED: u64 = 0;

#[derive(Default)]
struct State {
    arming: Arming,
    has_overflowed: bool,
    // What the job has to tell the consumer.
    completion_due: bool,
    overflow_due: bool,
}

#[pin_data]
pub(super) struct Cq {
    owner: Owner,
    handle: Arc<CqHandle>,
    handler_only_wakes: bool,
    device: Arc<RnicState>,
    #[pin]
    state: SpinLockIrq<Resizable<State>>,
    #[pin]
    pub(super) waiter: Waiter,
    #[pin]
    job: Job<Self>,
}

impl Cq {
    /// Adds a completion of the queue pair that has `number`, and that `handle` reaches.
    #[inline]
    pub(super) fn push(
        self: &Arc<Self>,
        completion: &Completion,
        number: u32,
        handle: &QpHandle,
    ) -> Result<(), Overflow> {
        let cookie = if self.owner == Owner::Kernel {
            handle.cookie()
        } else {
            0
        };
        let Resizable {
            ring,
            put,
            more: state,
            ..
        } = &mut *self.state.lock();
        let written = ring.slots.put(put, |slot| {
            rings::encode_completion(slot, completion, number, cookie);
            Ok(())
        });
        if written.is_err() {
            self.device.counters.cq_overflows.inc();
            if !mem::replace(&mut state.has_overflowed, true) {
                state.overflow_due = true;
                self.job.schedule(self);
            }
            return Err(Overflow);
        }
        if state.arming.wakes_for(completion) {
            state.arming = Arming::None;
            if self.handler_only_wakes {
                self.handle.completed();
            } else {
                state.completion_due = true;
                self.job.schedule(self);
            }
        }
        Ok(())
    }

    /// Hides a destroyed queue pair's completions from a kernel consumer, which would follow
    /// their pointer to it.
    pub(super) fn forget(&self, cookie: u64) {
        if self.owner == Owner::Process {
            return;
        }
        let Resizable { ring, get, .. } = &*self.state.lock();
        for waiting in 0..ring.slots.waiting(*get) {
            let mut slot = ring.slots.slot(get + waiting);
            if slot.load(rings::COOKIE_WORD) == cookie {
                slot.store(rings::COOKIE_WORD, DESTROYED);
            }
        }
    }

    pub(super) fn owner(&self) -> Owner {
        self.owner
    }
}

impl Worker for Cq {
    type Timing = Prompt;

    fn job(&self) -> &Job<Self> {
        &self.job
    }

    fn run(this: Arc<Self>) {
        let mut state = this.state.lock();
        let completed = mem::take(&mut state.more.completion_due);
        let overflowed = mem::take(&mut state.more.overflow_due);
        drop(state);
        if completed {
            this.handle.completed();
        }
        if overflowed {
            this.handle.overflowed();
        }
    }
}

/// The consumer's hold on a completion queue.
pub(crate) struct CqOwner {
    pub(super) cq: Arc<Cq>,
    _charge: Charge,
}

/// Makes a ring, and tells a process of it.
fn new_ring(device: &RnicState, entries: u32, caller: &mut Caller) -> Result<Ring> {
    let depth = ring_depth(entries, MAX_CQ_DEPTH).filter(|_| entries > 0);
    let (ring, info) = Ring::new(
        device,
        depth.ok_or(EINVAL)?,
        rings::COMPLETION_WORDS,
        caller,
    )?;
    caller.respond(info.as_bytes()).map(|()| ring)
}

impl CompletionQueue<Rnic> for CqOwner {
    fn new(Rnic { device, .. }: &Rnic, init: CqInit<'_>, caller: &mut Caller) -> Result<Self> {
        let charge = Charge::new(device, Resource::CompletionQueue, caller)?;
        let ring = new_ring(device, *init.entries, caller)?;
        *init.entries = ring.slots.depth();
        let queue = &device.tables.queue;
        let cq = pin_init!(Cq {
            owner: ring.owner(),
            handle: init.handle,
            handler_only_wakes: init.handler_only_wakes,
            device: device.clone(),
            state <- new_spinlock_irq!(Resizable::new(ring)),
            waiter <- Waiter::new(),
            job <- new_job!(queue),
        });
        Ok(Self {
            cq: Arc::pin_init(cq, GFP_KERNEL)?,
            _charge: charge,
        })
    }

    fn resize(&self, entries: u32, caller: &mut Caller) -> Result<u32> {
        let ring = new_ring(&self.cq.device, entries, caller)?;
        let depth = ring.slots.depth();
        Resizable::resize(&self.cq.state, ring).map(|()| depth)
    }

    fn poll(&self) -> Option<WorkCompletion> {
        if self.cq.owner == Owner::Process {
            return None;
        }
        let Resizable { ring, get, .. } = &mut *self.cq.state.lock();
        core::iter::from_fn(|| ring.slots.take(get, |slot| rings::decode_completion(slot)))
            .flatten()
            .find(|(_, cookie)| *cookie != DESTROYED)
            .map(|(completion, cookie)| verbs::work_completion(&completion, cookie))
    }

    fn arm(&self, solicited_only: bool) -> bool {
        let arming = if solicited_only {
            Arming::Solicited
        } else {
            Arming::Any
        };
        self.cq.waiter.wake();
        let Resizable {
            ring,
            get,
            more: state,
            ..
        } = &mut *self.cq.state.lock();
        state.arming = state.arming.max(arming);
        ring.slots.waiting(*get) != 0
    }
}
