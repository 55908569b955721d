// SPDX-License-Identifier: GPL-2.0

//! Paths of RoCE connections, which `rdma_cm` subscribes to.

use super::{
    path::Key,
    subscription::follow_redirect,
    table::Table,
    Subscriber,
    Subscription,
    EVENTS, //
};
use crate::{
    abstractions::cm,
    protocol::{
        icmp::Redirect,
        Ends,
        PathState, //
    }, //
};
use core::net::IpAddr;
use kernel::{
    prelude::*,
    sync::{
        rcu,
        Arc, //
    }, //
};
use rdma_support::net::{
    Flow,
    NetDevice, //
};

/// The lookup that `ib_core` makes when it resolves an address handle.
fn flow(device: &NetDevice, ends: Ends) -> Flow {
    let (source, destination) = ends.addresses();
    Flow::between(source, destination, device.ifindex())
}

pub(super) struct Roce;

impl cm::Tracker for Roce {
    type Watch = Subscription;

    fn watch(
        device: &NetDevice,
        source: IpAddr,
        destination: IpAddr,
        reporter: Arc<cm::Reporter>,
    ) -> Result<Subscription> {
        let ends = Ends::new(source, destination).ok_or(EINVAL)?;
        // Six bytes of a longer address would hide changes to the rest.
        device.mac().ok_or(EOPNOTSUPP)?;
        let net = device.net(&rcu::read_lock()).try_hold().ok_or(ENODEV)?;
        EVENTS.get().ok_or(ENODEV)?.watch_redirects(&net)?;
        Subscription::new(device, flow(device, ends), reporter)
    }
}

impl Subscriber for cm::Reporter {
    fn path_changed(&self, state: PathState) {
        match state {
            PathState::Ready(hop) => self.reachable(hop.dst_mac, hop.hop_limit),
            PathState::Unreachable(why) => self.unreachable(why.error()),
            // The connection's address stands. A local RoCE path is `Ready`.
            PathState::Resolving { .. } | PathState::Local { .. } => {}
        }
    }
}

/// The host ignores a redirect for a RoCE packet, as none of its sockets sent it.
pub(super) fn redirected(table: &Arc<Table>, device: &NetDevice, packet: &[u8]) {
    if let Some(redirect) = Redirect::parse(packet).filter(Redirect::quotes_roce) {
        if table.contains(&Key::new(device, flow(device, redirect.ends()))) {
            follow_redirect(table, device, &redirect);
        }
    }
}
