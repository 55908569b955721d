// SPDX-License-Identifier: GPL-2.0

//! The provider's side of the verbs, for an RDMA device that is software above a network device.
//!
//! A driver implements [`Provider`] and the traits of its objects, and makes a [`LinkType`]. The
//! driver chooses the layout of its queues, its user ABI and its wire protocol. Methods may sleep
//! unless they say otherwise, and so may the drop of an object.
//!
//! C header: [`include/rdma/ib_verbs.h`](srctree/include/rdma/ib_verbs.h)

mod caller;
mod cq;
pub(super) mod device;
pub(super) mod gids;
mod handle;
mod link;
mod mr;
mod mw;
pub(super) mod object;
mod pages;
mod post;
pub(super) mod qp;
mod qp_settings;
mod srq;
mod words;

pub use self::{
    caller::Caller,
    cq::*,
    device::{
        DeviceAttr,
        Transport, //
    },
    handle::*,
    link::*,
    mr::*,
    mw::*,
    pages::PageList,
    post::*,
    qp::*,
    qp_settings::*,
    srq::*,
    words::*, //
};

use super::DriverId;
use crate::net::NetDevice;
use core::num::NonZero;
use kernel::prelude::*;

/// A device with one port. It is dropped when all its objects have been.
pub trait Provider: Send + Sync + Sized + 'static {
    /// A protection domain.
    type Pd: Send + Sync;
    /// A memory region.
    type Mr: MemoryRegion<Self>;
    /// A memory window.
    type Mw: MemoryWindow<Self>;
    /// A completion queue.
    type Cq: CompletionQueue<Self>;
    /// A shared receive queue.
    type Srq: SharedReceiveQueue<Self>;
    /// A reliable connected queue pair.
    type Qp: QueuePair<Self>;

    /// The word after `type` in `rdma link add`.
    const LINK_TYPE: &'static CStr;
    /// The driver's own id.
    const DRIVER_ID: DriverId;
    /// The driver whose user ABI it has, by which rdma-core chooses a provider library.
    const USER_ABI: DriverId;
    /// The version of the user ABI.
    const ABI_VERSION: u32;
    /// The node description, of up to 64 bytes.
    const DESCRIPTION: &'static str;
    /// The files of the standard directory `counters`, which monitoring programs read. Each has the
    /// name of one of [`Self::counters`], and what to divide that by.
    const STANDARD_COUNTERS: &'static [(&'static CStr, &'static CStr, NonZero<u64>)];
    /// The device's transport, such as iWARP.
    const TRANSPORT: Transport<Self>;

    /// Makes a device, for `rdma link add`.
    fn new(name: &CStr, netdev: &NetDevice, link: Link) -> Result<Self>;
    /// Called first by `rdma link add`. Returns whether a device of this name, which had lost its
    /// port, now has `netdev`. No device is made then.
    fn take_back(name: &CStr, netdev: &NetDevice) -> bool;
    /// Tells the driver the device's name, whenever that may have changed.
    fn renamed(&self, name: &CStr);
    /// Returns the limits. Its GUID, page size and capabilities are filled in afterwards.
    fn attributes(&self) -> DeviceAttr;
    /// Yields the names of the counters in `rdma statistic`.
    fn counter_names() -> impl Iterator<Item = &'static CStr>;
    /// Yields the counts, in the order of [`Self::counter_names`].
    fn counters(&self) -> impl Iterator<Item = u64>;

    /// Makes a protection domain.
    fn alloc_pd(&self, device: &super::Device, caller: &Caller) -> Result<Self::Pd>;
}
