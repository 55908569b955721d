// SPDX-License-Identifier: GPL-2.0

//! What an iWARP driver implements.
//!
//! Methods may sleep unless they say "any context". `ib_core` keeps an object alive while others
//! use it, and drops it in a context that may sleep.

use super::{
    cm::{
        Addressing,
        CmId,
        Terms, //
    },
    cq::CqSetup,
    handle::QpHandle,
    link::DeviceHandle,
    memory::{
        Backing,
        PageList, //
    },
    qp::{
        QpSetup,
        QpState, //
    },
    srq::SrqSetup, //
};
use crate::protocol::{
    grant::Rights,
    negotiate::Agreement,
    rings::{
        Arming,
        Owner, //
    },
    work::{
        Completion,
        SendRequest,
        SgList, //
    }, //
};
use kernel::{
    prelude::*,
    sync::Arc, //
};
use rdma_support::{
    net::NetDevice,
    Portion, //
};

/// A device.
pub(crate) trait Provider: Send + Sync + Sized + 'static {
    type Pd: Send + Sync;
    type Mr: MemoryRegion;
    type Cq: CompletionQueue;
    type Srq: SharedQueue;
    type Qp: QueuePair;
    /// Dropping it ends the listen.
    type Listener: Send;

    /// `rdma link add`.
    fn new(name: &CStr, port: &NetDevice, handle: DeviceHandle) -> Result<Self>;
    /// The device has this name now, which may be the one that it had.
    fn renamed(&self, name: &CStr);
    fn counter_names() -> impl Iterator<Item = &'static CStr>;
    /// In the order of [`Self::counter_names`].
    fn counters(&self) -> impl Iterator<Item = u64>;

    /// Counts the pages of a ring against the current process, as no resource limit does.
    fn charge_ring(&self, pages: usize) -> Result<Portion>;
    fn create_pd(&self, owner: Owner) -> Result<Self::Pd>;
    /// `start` is the address by which the first byte is known.
    fn create_mr(
        &self,
        pd: &Self::Pd,
        memory: Backing,
        start: u64,
        rights: Rights,
    ) -> Result<Self::Mr>;
    fn create_cq(&self, setup: CqSetup) -> Result<Self::Cq>;
    fn create_srq(&self, pd: &Self::Pd, setup: SrqSetup) -> Result<Self::Srq>;
    fn create_qp(&self, setup: QpSetup<'_, Self>) -> Result<Self::Qp>;
    /// Any context.
    fn find_qp(&self, number: u32) -> Option<Arc<QpHandle>>;

    fn listen(&self, id: CmId, addressing: &Addressing, backlog: u32) -> Result<Self::Listener>;
    /// After `Ok`, the id must get exactly one reply event.
    fn connect(&self, id: CmId, addressing: &Addressing, terms: &Terms<'_>) -> Result;
    /// `request` is the token of a [`CmId::request`]. Whatever the result, it is used up.
    fn accept(
        &self,
        request: usize,
        id: CmId,
        addressing: &Addressing,
        terms: &Terms<'_>,
    ) -> Result;
    fn reject(&self, request: usize, private: &[u8]) -> Result;
}

pub(crate) trait MemoryRegion: Send + Sync {
    fn stag(&self) -> u32;
    /// Lends the list for the next fast registration, if the region has one. Any context.
    fn stage<T>(&self, fill: impl FnOnce(&mut PageList) -> T) -> Option<T>;
}

/// For kernel consumers, in any context. A process does all this in its mapping.
pub(crate) trait CompletionQueue: Send + Sync {
    /// The next completion, with its [`QpHandle::cookie`].
    fn poll(&self) -> Option<(Completion, u64)>;
    /// Returns whether there are completions to poll.
    fn arm(&self, arming: Arming) -> bool;
}

/// Posts are for kernel consumers, in any context. They stop at the first error.
pub(crate) trait PostReceive: Send + Sync {
    fn post_receive(&self, requests: impl Iterator<Item = Result<(u64, SgList)>>) -> Result;
}

pub(crate) trait SharedQueue: PostReceive {
    /// The level below which an event is raised, once. Zero for none.
    fn limit(&self) -> u32;
    fn set_limit(&self, limit: u32) -> Result;
}

pub(crate) trait QueuePair: PostReceive {
    fn number(&self) -> u32;
    /// Its creation is complete: [`Provider::find_qp`] may return it from now on.
    fn publish(&self);
    fn state(&self) -> QpState;
    /// The TID and terms of its connection.
    fn connection(&self) -> Option<(u32, Agreement)>;
    fn modify(&self, state: QpState) -> Result;
    /// Queues the requests, then rings the doorbell. A process brings none. Any context.
    fn post_send(&self, requests: impl Iterator<Item = Result<SendRequest>>) -> Result;
    /// It is being destroyed, and must make the connection manager let go of it.
    fn retire(&self);
}
