// SPDX-License-Identifier: GPL-2.0

//! Paths of iWARP connections whose owners have asked for events.

use super::{
    latest::LatestState,
    Subscription,
    Wake, //
};
use crate::protocol::{
    policy::{
        Action,
        Facts,
        Outages, //
    },
    Ends, //
};
use core::net::IpAddr;
use rdma_support::{
    net::{
        Flow,
        NetDevice, //
    },
    prelude::*, //
};

/// The tracking of one id. Making and dropping it may sleep.
pub(crate) struct Watch {
    outages: Outages,
    latest: Arc<LatestState>,
    _subscription: Subscription,
}

impl Watch {
    /// `device` has the local address. As for TCP, the route may leave by any other.
    pub(crate) fn new(device: &NetDevice, ends: Ends, waker: Arc<dyn Wake>) -> Result<Self> {
        let (source, destination) = ends.addresses();
        let is_link_local = matches!(destination, IpAddr::V6(it) if it.is_unicast_link_local());
        let scope = device.scope(is_link_local, &rcu::read_lock());
        let flow = Flow::between(source, destination, scope).of_tcp();
        let latest = LatestState::new(waker)?;
        Ok(Self {
            outages: Outages::default(),
            _subscription: Subscription::new(device, flow, latest.clone())?,
            latest,
        })
    }

    /// Returns what `rdma_cm` is to do now.
    pub(crate) fn next(&mut self, facts: &Facts) -> Action {
        self.outages.next(self.latest.get(), facts)
    }
}
