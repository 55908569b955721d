// SPDX-License-Identifier: GPL-2.0

//! The module and its tables.

use kernel::{
    prelude::*,
    sync::{
        atomic::Atomic,
        Arc, //
    }, //
};
use rdma_support::{
    debugfs::Table,
    global::{
        Global,
        Installed, //
    },
    rcu_map::RcuMap,
    work::{
        Kind,
        Queue,
        WorkQueue, //
    }, //
};

use super::{
    claim::Key,
    debugfs,
    id::Id,
    port::{
        Devices,
        Port, //
    }, //
};
use crate::{
    abstractions::device::{
        DeviceKey,
        Registration, //
    },
    protocol::message::CommId, //
};

/// A device, and a port number or a service id on it.
pub(super) type OnDevice = [u64; 2];

pub(super) fn on_device(device: DeviceKey, number: u64) -> OnDevice {
    [device as u64, number]
}

#[pin_data]
pub(super) struct Tables {
    #[pin]
    pub(super) ports: RcuMap<OnDevice, Arc<Port>>,
    #[pin]
    pub(super) listeners: RcuMap<OnDevice, Arc<Id>>,
    /// Every id that has not been destroyed.
    #[pin]
    pub(super) ids: RcuMap<CommId, Arc<Id>>,
    /// Which id is connected to which of the peers' ids and QPs.
    #[pin]
    pub(super) claims: RcuMap<Key, CommId>,
    pub(super) assigned_services: Atomic<u64>,
    pub(super) queue: Queue,
}

static TABLES: Global<Tables> = Global::new();

/// Fails only while the module is not loaded. The reference must not be kept.
pub(super) fn tables() -> Result<Arc<Tables>> {
    TABLES.get().ok_or(ENODEV)
}

/// The fields are dropped in this order. Consumers pin the module, so no id is left by then.
pub(crate) struct IbCm {
    _debugfs: [Table; 2],
    _client: Registration,
    _queue: WorkQueue,
    _tables: Installed<Tables>,
}

impl kernel::Module for IbCm {
    fn init(_module: &'static ThisModule) -> Result<Self> {
        let queue = WorkQueue::new(c"ib_cm", Kind::PerCpu)?;
        let handle = Queue::clone(&queue);
        let tables = try_pin_init!(Tables {
            ports <- RcuMap::new(),
            listeners <- RcuMap::new(),
            ids <- RcuMap::new(),
            claims <- RcuMap::new(),
            assigned_services: Atomic::new(0),
            queue: handle,
        });
        let tables = TABLES.install(Arc::pin_init(tables, GFP_KERNEL)?)?;
        Ok(Self {
            _debugfs: debugfs::create()?,
            _client: Registration::new::<Devices>(c"cm")?,
            _queue: queue,
            _tables: tables,
        })
    }
}
