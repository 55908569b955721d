// SPDX-License-Identifier: GPL-2.0

//! Network namespaces, devices and addresses.
//!
//! IP addresses are those of [`core::net`]. Print them with `{:?}`.

mod address;
mod device;
mod namespace;
pub mod notifier;

pub use address::{
    read_sockaddr,
    to_sockaddr,
    MacAddr, //
};
pub use device::NetDevice;
pub use namespace::{
    has_ipv6,
    Net,
    NetRef, //
};
