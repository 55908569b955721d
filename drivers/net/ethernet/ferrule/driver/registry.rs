// SPDX-License-Identifier: GPL-2.0

//! What the adapters share: the list of their ports, and a folder in debugfs.

use core::ptr;
use kernel::{
    new_mutex,
    prelude::*,
    sync::{
        Arc,
        Mutex, //
    },
};
use rdma_support::{
    debugfs::Dir,
    global::{
        Global,
        Installed, //
    },
    net::NetDevice, //
};

static REGISTRY: Global<Registry> = Global::new();

#[pin_data]
pub(crate) struct Registry {
    /// The addresses of the devices that have an adapter.
    #[pin]
    ports: Mutex<KVec<usize>>,
    debugfs: Dir,
}

/// Sets the registry up, for as long as the result lives.
pub(crate) fn install() -> Result<Installed<Registry>> {
    let registry = try_pin_init!(Registry {
        ports <- new_mutex!(KVec::new()),
        debugfs: Dir::new(c"ferrule")?,
    });
    REGISTRY.install(Arc::pin_init(registry, GFP_KERNEL)?)
}

/// The right to be a port's one adapter. Its owner must hold the device for longer.
pub(super) struct Claim {
    registry: Arc<Registry>,
    port: usize,
}

impl Claim {
    /// Claims a port, or fails with `EEXIST`.
    pub(super) fn new(port: &NetDevice) -> Result<Self> {
        let (registry, port) = (REGISTRY.get().ok_or(ENODEV)?, ptr::from_ref(port).addr());
        let mut ports = registry.ports.lock();
        if ports.contains(&port) {
            return Err(EEXIST);
        }
        ports.push(port, GFP_KERNEL)?;
        drop(ports);
        Ok(Self { registry, port })
    }

    /// Returns the module's folder in debugfs.
    pub(super) fn debugfs(&self) -> &Dir {
        &self.registry.debugfs
    }
}

impl Drop for Claim {
    fn drop(&mut self) {
        self.registry.ports.lock().retain(|port| *port != self.port);
    }
}
