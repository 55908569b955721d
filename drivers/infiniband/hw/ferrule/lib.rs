// SPDX-License-Identifier: GPL-2.0

//! The iWARP device of the Ferrule offload adapter.
//!
//! It offers verbs to processes (in siw's ABI) and to kernel consumers, is a provider to `iw_cm`,
//! and is a client of the `ferrule` driver, to which it speaks CPL only.
//!
//! - [`protocol`]: MPA, DDP, RDMAP and the endpoint state machine, free of kernel types.
//! - [`abstractions`]: `ib_core` and `iw_cm` in safe Rust.
//! - [`driver`]: joins the two to the adapter.

use kernel::prelude::*;

mod abstractions;
mod driver;
mod protocol;

module! {
    type: IwFerrule,
    name: "iw_ferrule",
    description: "iWARP device for the Ferrule offload adapter",
    license: "GPL",
    alias: ["rdma-link-ferrule"],
}

struct IwFerrule {
    // Fields drop in order: the devices go before what they share.
    _link_type: abstractions::link::LinkType,
    _shared: driver::tables::Registration,
}

impl kernel::Module for IwFerrule {
    fn init(_module: &'static ThisModule) -> Result<Self> {
        let shared = driver::tables::Registration::new()?;
        Ok(Self {
            _link_type: abstractions::link::LinkType::register::<driver::device::Rnic>()?,
            _shared: shared,
        })
    }
}
