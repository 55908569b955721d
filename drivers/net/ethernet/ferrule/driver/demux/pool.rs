// SPDX-License-Identifier: GPL-2.0

//! Finds the demux and the engine of a port's namespace, or has a worker make it.
//!
//! The caller must be able to stop waiting. A new namespace queues behind any network module that
//! is loading, and that behind the clean-up of dead namespaces. If the clean-up takes the port, it
//! waits for the caller's reference to it.

use super::{
    claims::Claimant,
    Demux, //
};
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
    prelude::*, //
};

/// The demuxes, each with the number of its adapters.
#[pin_data]
pub(crate) struct Pool<C: Claimant> {
    #[pin]
    demuxes: Mutex<KVec<(Arc<Demux<C>>, usize)>>,
    /// A request is done, or a device is being removed.
    #[pin]
    changed: CondVar,
    /// It is ordered, so no namespace gets two engines.
    requests: Queue,
}

impl<C: Claimant> Pool<C> {
    pub(crate) fn new(requests: Queue) -> Result<Arc<Self>> {
        let pool = pin_init!(Self {
            demuxes <- new_mutex!(KVec::new()),
            changed <- new_condvar!(),
            requests,
        });
        Arc::pin_init(pool, GFP_KERNEL)
    }

    fn share(self: &Arc<Self>, host: &NetRef) -> Option<SharedDemux<C>> {
        let mut demuxes = self.demuxes.lock();
        let (demux, shares) = demuxes
            .iter_mut()
            .find(|(demux, _)| demux.host_cookie == host.cookie())?;
        *shares += 1;
        Some(SharedDemux(demux.clone(), self.clone()))
    }

    fn make(self: &Arc<Self>, host: &NetRef) -> Result<SharedDemux<C>> {
        let demux = Arc::new(Demux::new(host)?, GFP_KERNEL)?;
        self.demuxes.lock().push((demux.clone(), 1), GFP_KERNEL)?;
        Ok(SharedDemux(demux, self.clone()))
    }

    /// Has those who wait for an engine look whether it is made, and their port still there.
    pub(crate) fn wake_waiters(&self) {
        // A waiter holds the lock from its look until it sleeps.
        let _demuxes = self.demuxes.lock();
        self.changed.notify_all();
    }

    /// Sleeps until there is an engine, the port is being removed, or the caller has a signal.
    pub(crate) fn share_for(self: &Arc<Self>, netdev: &NetDevice) -> Result<SharedDemux<C>> {
        let host = netdev.net(&rcu::read_lock()).try_hold().ok_or(ENODEV)?;
        if let Some(share) = self.share(&host) {
            return Ok(share);
        }
        let request = pin_init!(Request {
            host,
            pool: self.clone(),
            job <- new_job!(&self.requests),
            result <- new_mutex!(None),
        });
        let request = Arc::pin_init(request, GFP_KERNEL)?;
        request.job.schedule(&request);
        let mut demuxes = self.demuxes.lock();
        let result = loop {
            let result = request.result.lock().take();
            if let Some(result) = result {
                break result;
            } else if !netdev.is_registered() {
                break Err(ENODEV);
            } else if self.changed.wait_interruptible(&mut demuxes) {
                break Err(EINTR);
            }
        };
        drop(demuxes);
        request.job.cancel();
        result
    }
}

/// One adapter's share of a demux, which ends with the last share. Dropping it sleeps.
pub(crate) struct SharedDemux<C: Claimant>(Arc<Demux<C>>, Arc<Pool<C>>);

impl<C: Claimant> Deref for SharedDemux<C> {
    type Target = Demux<C>;

    #[inline]
    fn deref(&self) -> &Demux<C> {
        &self.0
    }
}

impl<C: Claimant> Drop for SharedDemux<C> {
    fn drop(&mut self) {
        // Our own reference outlasts the lock, so the demux is taken apart without it.
        self.1.demuxes.lock().retain(|(demux, shares)| {
            *shares -= usize::from(Arc::ptr_eq(demux, &self.0));
            *shares != 0
        });
    }
}

#[pin_data]
struct Request<C: Claimant> {
    host: NetRef,
    pool: Arc<Pool<C>>,
    #[pin]
    job: Job<Self>,
    #[pin]
    result: Mutex<Option<Result<SharedDemux<C>>>>,
}

impl<C: Claimant> Worker for Request<C> {
    type Timing = Prompt;

    fn job(&self) -> &Job<Self> {
        &self.job
    }

    fn run(this: Arc<Self>) {
        let (pool, host) = (&this.pool, &this.host);
        let result = pool.share(host).map_or_else(|| pool.make(host), Ok);
        *this.result.lock() = Some(result);
        pool.wake_waiters();
    }
}
