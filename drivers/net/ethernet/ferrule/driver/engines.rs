// SPDX-License-Identifier: GPL-2.0

//! Finds the engine of a port's namespace, or has a worker make it.
//!
//! The caller must be able to stop waiting. A new namespace queues behind any network module that
//! is loading, and that behind the clean-up of dead namespaces. If the clean-up takes the port, it
//! waits for the caller's reference to it.

use super::engine::Engine;
use core::ops::Deref;
use kernel::{
    new_condvar,
    sync::CondVar, //
};
use rdma_support::{
    net::{
        NetDevice,
        NetRef, //
    },
    prelude::*,
    work::{
        Kind,
        WorkQueue, //
    }, //
};

/// The engines, each with the number of its adapters.
#[pin_data]
struct List {
    #[pin]
    engines: Mutex<KVec<(Arc<Engine>, usize)>>,
    /// An order is done, or a device is being removed.
    #[pin]
    changed: CondVar,
    /// Runs the engines' timers.
    timers: Queue,
}

impl List {
    fn share(self: &Arc<Self>, host: &NetRef) -> Option<EngineShare> {
        let mut engines = self.engines.lock();
        let (engine, shares) = engines
            .iter_mut()
            .find(|(engine, _)| engine.host_cookie == host.cookie())?;
        *shares += 1;
        Some(EngineShare {
            engine: engine.clone(),
            list: self.clone(),
        })
    }

    /// Only the ordered queue of orders calls this, so no namespace gets two engines.
    fn share_or_make(self: &Arc<Self>, host: &NetRef) -> Result<EngineShare> {
        if let Some(share) = self.share(host) {
            return Ok(share);
        }
        let engine = Arc::new(Engine::new(host, &self.timers)?, GFP_KERNEL)?;
        self.engines.lock().push((engine.clone(), 1), GFP_KERNEL)?;
        Ok(EngineShare {
            engine,
            list: self.clone(),
        })
    }

    fn wake_waiters(&self) {
        // A waiter holds the lock from its look until it sleeps.
        let _engines = self.engines.lock();
        self.changed.notify_all();
    }
}

/// One adapter's share of an engine, which ends with the last share. Dropping it sleeps.
pub(super) struct EngineShare {
    engine: Arc<Engine>,
    list: Arc<List>,
}

impl Deref for EngineShare {
    type Target = Engine;

    #[inline]
    fn deref(&self) -> &Engine {
        &self.engine
    }
}

impl Drop for EngineShare {
    fn drop(&mut self) {
        // Our own reference outlasts the lock, so the engine is taken apart without it.
        self.list.engines.lock().retain(|(engine, shares)| {
            *shares -= usize::from(Arc::ptr_eq(engine, &self.engine));
            *shares != 0
        });
    }
}

#[pin_data]
struct Order {
    host: NetRef,
    list: Arc<List>,
    #[pin]
    job: Job<Self>,
    #[pin]
    result: Mutex<Option<Result<EngineShare>>>,
}

impl Worker for Order {
    type Timing = Prompt;

    fn job(&self) -> &Job<Self> {
        &self.job
    }

    fn run(this: Arc<Self>) {
        let result = this.list.share_or_make(&this.host);
        *this.result.lock() = Some(result);
        this.list.wake_waiters();
    }
}

pub(super) struct Engines {
    orders: WorkQueue,
    list: Arc<List>,
    _timers: WorkQueue,
}

impl Engines {
    pub(super) fn new() -> Result<Self> {
        let timers = WorkQueue::new(c"ferrule_timers", Kind::Unbound)?;
        let handle = Queue::clone(&timers);
        let list = pin_init!(List {
            engines <- new_mutex!(KVec::new()),
            changed <- new_condvar!(),
            timers: handle,
        });
        Ok(Self {
            orders: WorkQueue::new(c"ferrule_net", Kind::Ordered)?,
            list: Arc::pin_init(list, GFP_KERNEL)?,
            _timers: timers,
        })
    }

    /// Has those who wait for an engine look whether their port is still there.
    pub(super) fn device_is_leaving(&self) {
        self.list.wake_waiters();
    }

    /// Sleeps until there is an engine, the port is being removed, or the caller has a signal.
    pub(super) fn share_for(&self, netdev: &NetDevice) -> Result<EngineShare> {
        let host = netdev.net(&rcu::read_lock()).try_hold().ok_or(ENODEV)?;
        if let Some(share) = self.list.share(&host) {
            return Ok(share);
        }
        let order = pin_init!(Order {
            host,
            list: self.list.clone(),
            job <- new_job!(&self.orders),
            result <- new_mutex!(None),
        });
        let order = Arc::pin_init(order, GFP_KERNEL)?;
        order.job.schedule(&order);
        let mut engines = self.list.engines.lock();
        let result = loop {
            let result = order.result.lock().take();
            if let Some(result) = result {
                break result;
            } else if !netdev.is_registered() {
                break Err(ENODEV);
            } else if self.list.changed.wait_interruptible(&mut engines) {
                break Err(EINTR);
            }
        };
        drop(engines);
        order.job.cancel();
        result
    }
}
