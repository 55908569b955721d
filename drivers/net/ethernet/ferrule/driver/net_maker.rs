// SPDX-License-Identifier: GPL-2.0

//! Makes engines' namespaces in a worker, so that the caller can stop waiting for one.
//!
//! A new namespace queues behind any network module that is loading, and that behind the clean-up
//! of dead namespaces. If the clean-up takes the port, it waits for the caller's reference to it.

use crate::abstractions::{
    host,
    namespace::EngineNet, //
};
use kernel::{
    new_mutex,
    prelude::*,
    sync::{
        Arc,
        Mutex, //
    },
    time::{
        delay::fsleep,
        Delta, //
    },
};
use rdma_support::{
    net::NetDevice,
    new_job,
    work::{
        Job,
        Kind,
        WorkQueue,
        Worker, //
    },
};

const POLL_INTERVAL: Delta = Delta::from_millis(2);

#[pin_data]
struct Order {
    #[pin]
    job: Job<Self>,
    #[pin]
    result: Mutex<Option<Result<EngineNet>>>,
}

impl Worker for Order {
    fn job(&self) -> &Job<Self> {
        &self.job
    }

    fn run(this: Arc<Self>) {
        let result = EngineNet::new();
        *this.result.lock() = Some(result);
    }
}

pub(super) struct NetMaker(WorkQueue);

impl NetMaker {
    pub(super) fn new() -> Result<Self> {
        WorkQueue::new(c"ferrule_net", Kind::Ordered).map(Self)
    }

    /// Sleeps until there is a namespace, the port is being removed, or the caller is killed.
    pub(super) fn make(&self, port: &NetDevice) -> Result<EngineNet> {
        let order = pin_init!(Order {
            job <- new_job!(&self.0),
            result <- new_mutex!(None),
        });
        let order = Arc::pin_init(order, GFP_KERNEL)?;
        order.job.schedule(&order);
        let error = loop {
            fsleep(POLL_INTERVAL);
            if let Some(result) = order.result.lock().take() {
                return result;
            } else if !port.is_registered() {
                break ENODEV;
            } else if host::caller_is_killed() {
                break EINTR;
            }
        };
        order.job.cancel();
        Err(error)
    }
}
