// SPDX-License-Identifier: GPL-2.0

//! What the adapters share.

use super::{
    adapter::PortWatcher,
    net_maker::NetMaker, //
};
use crate::abstractions::attachment::Monitor;
use kernel::{
    prelude::*,
    sync::Arc, //
};
use rdma_support::{
    debugfs::Dir,
    global::{
        Global,
        Installed, //
    },
};

pub(super) static REGISTRY: Global<Registry> = Global::new();

pub(crate) struct Registry {
    pub(super) ports: Arc<Monitor<PortWatcher>>,
    pub(super) net_maker: NetMaker,
    pub(super) debugfs: Dir,
}

/// Sets the registry up, for as long as the result lives.
pub(crate) fn install() -> Result<Installed<Registry>> {
    let registry = Registry {
        ports: Monitor::new()?,
        net_maker: NetMaker::new()?,
        debugfs: Dir::new(c"ferrule")?,
    };
    REGISTRY.install(Arc::new(registry, GFP_KERNEL)?)
}
