// SPDX-License-Identifier: GPL-2.0

//! The low-level driver: turns a network port into a TCP offload adapter.
//!
//! A client makes an [`Adapter`] and talks to its engine in CPL messages. Messages to the engine
//! are methods of [`Adapter`] and [`Tid`]; those from it arrive at a [`Server`] or an [`Endpoint`].
//! See `Documentation/infiniband/ferrule/cpl.rst`.

use entry::Ferrule;
use kernel::prelude::*;

mod abstractions;
mod driver;
mod entry;
mod protocol;

pub use abstractions::tcp::{
    Behind,
    Full,
    Info,
    Notes,
    Record,
    RxData, //
};
pub use driver::{
    adapter::Adapter,
    attachment::Refusal,
    connection::{
        client::{
            ActOpenReq,
            Client,
            Control,
            Deferred,
            Endpoint,
            Options,
            Owned,
            PassOpenReq,
            Server, //
        },
        data::TxData,
        listener::Stid,
        open::Dialler,
        per_cpu::push_posts,
        proxy::Proxy,
        Tid, //
    },
    engine::interface::counter_names, //
};

module! {
    type: Ferrule,
    name: "ferrule",
    description: "TCP offload adapter on any network port",
    license: "GPL",
}
