// SPDX-License-Identifier: GPL-2.0

//! What the adapters share.

use super::{
    attachment::Attachments,
    connection::{
        per_cpu::Cpus,
        Connection, //
    },
    demux::pool::Pool, //
};
use rdma_support::{
    debugfs::Dir,
    global::{
        Global,
        Installed, //
    },
    net::{
        notifier::{
            self,
            Event, //
        },
        NetDevice, //
    },
    prelude::*,
    work::{
        Kind,
        WorkQueue, //
    }, //
};

pub(super) static REGISTRY: Global<Registry> = Global::new();

pub(super) struct Registry {
    pub(super) attachments: Arc<Attachments>,
    pub(super) demuxes: Arc<Pool<Connection>>,
    pub(super) debugfs: Dir,
}

struct DeviceEvents(Arc<Registry>);

impl notifier::Listener for DeviceEvents {
    fn device_changed(&self, device: &NetDevice, event: Event) {
        self.0.attachments.review(device, event);
        if event == Event::Unregister {
            self.0.demuxes.wake_waiters();
        }
    }
}

/// All that the module sets up.
pub(crate) struct Service {
    _devices: Pin<KBox<notifier::Registration<DeviceEvents>>>,
    registry: Installed<Registry>,
    _queues: [WorkQueue; 2],
    _cpus: Cpus,
}

impl Service {
    pub(crate) fn start() -> Result<Self> {
        let cpus = Cpus::new()?;
        let queue = WorkQueue::new(c"ferrule_ports", Kind::Unbound)?;
        let requests = WorkQueue::new(c"ferrule_net", Kind::Ordered)?;
        let registry = Registry {
            attachments: Attachments::new(&queue)?,
            demuxes: Pool::new(Queue::clone(&requests))?,
            debugfs: Dir::new(c"ferrule")?,
        };
        let registry = Arc::new(registry, GFP_KERNEL)?;
        let devices = notifier::Registration::devices(DeviceEvents(registry.clone()));
        Ok(Self {
            _devices: KBox::pin_init(devices, GFP_KERNEL)?,
            registry: REGISTRY.install(registry)?,
            _queues: [requests, queue],
            _cpus: cpus,
        })
    }
}

impl Drop for Service {
    fn drop(&mut self) {
        self.registry.attachments.stop();
    }
}
