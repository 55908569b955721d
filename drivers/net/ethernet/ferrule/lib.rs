// SPDX-License-Identifier: GPL-2.0

//! The low-level driver: turns an Ethernet port into a TCP offload adapter.
//!
//! A client makes an [`Adapter`] and talks to its engine in CPL messages. Messages to the engine
//! are methods of [`Adapter`] and [`Tid`]; those from it arrive at a [`Server`] or an [`Endpoint`].
//! See `Documentation/infiniband/ferrule/cpl.rst`.

use kernel::prelude::*;
use rdma_support::global::Installed;

mod abstractions;
mod driver;
mod protocol;

pub use abstractions::{
    receive::RxData,
    staging::{
        Full,
        Record, //
    },
};
pub use driver::{
    adapter::Adapter,
    client::{
        ActOpenReq,
        Client,
        Control,
        Deferred,
        Endpoint,
        PassOpenReq,
        Server, //
    },
    connection::Tid,
    data::TxData,
    listener::Stid,
    stats::COUNTER_NAMES, //
};

module! {
    type: Ferrule,
    name: "ferrule",
    description: "TCP offload adapter on any Ethernet port",
    license: "GPL",
}

struct Ferrule {
    _registry: Installed<driver::registry::Registry>,
    _pages: abstractions::cpu::Pages,
}

impl kernel::Module for Ferrule {
    fn init(_module: &'static ThisModule) -> Result<Self> {
        Ok(Self {
            _registry: driver::registry::install()?,
            // SAFETY: They are dropped at module exit, when no client, and so no socket, is left.
            _pages: unsafe { abstractions::cpu::Pages::new() },
        })
    }
}
