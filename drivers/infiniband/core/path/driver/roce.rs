// SPDX-License-Identifier: GPL-2.0

//! Paths of RoCE connections, which `rdma_cm` subscribes to.

use super::{
    lan::Lan,
    path::Key,
    subscription::follow_redirect,
    table::Table,
    Subscriber,
    Subscription,
    COUNTERS,
    EVENTS,
    LANS, //
};
use crate::{
    abstractions::cm::{
        self,
        Waker, //
    },
    protocol::{
        icmp::Redirect,
        policy::{
            Action,
            Facts,
            Policy, //
        },
        trial::Succession,
        Ends,
        Mac,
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
use rdma_support::{
    net::{
        Flow,
        MacAddr,
        NetDevice, //
    },
    new_spinlock_bh,
    pr_warn_ratelimited,
    sync::SpinLockBh, //
};

/// The lookup that `ib_core` makes when it resolves an address handle.
fn flow(device: &NetDevice, ends: Ends) -> Flow {
    let (source, destination) = ends.addresses();
    Flow::between(source, destination, device.ifindex())
}

/// Keeps a path's last value until `rdma_cm` comes for it.
#[pin_data]
struct Mailbox {
    #[pin]
    state: SpinLockBh<PathState>,
    waker: Arc<Waker>,
}

impl Subscriber for Mailbox {
    fn path_changed(&self, state: PathState) {
        *self.state.lock() = state;
        self.waker.wake();
    }
}

/// The tracking of one id.
pub(super) struct Watch {
    policy: Policy,
    mailbox: Arc<Mailbox>,
    lan: Arc<Lan>,
    /// The trial that it waits for.
    case: Option<Succession>,
    _subscription: Subscription,
}

impl Watch {
    fn wait_for(&mut self, case: Option<Succession>) {
        if case == self.case {
            return;
        }
        let waker = &self.mailbox.waker;
        if let Some(last) = self.case.take() {
            self.lan.leave(&last, waker);
        }
        if let Some(case) = case {
            match self.lan.join(case, waker) {
                Ok(()) => self.case = Some(case),
                // The connection is left to its QP's retry count, as on a stock kernel.
                Err(_) => COUNTERS.no_memory.inc(),
            }
        }
    }
}

impl Drop for Watch {
    fn drop(&mut self) {
        self.wait_for(None);
    }
}

impl cm::Tracker for Watch {
    fn new(
        device: &NetDevice,
        (source, destination): (IpAddr, IpAddr),
        mac: Option<Mac>,
        waker: Arc<Waker>,
    ) -> Result<Self> {
        let ends = Ends::new(source, destination).ok_or(EINVAL)?;
        // Six bytes of a longer address would hide changes to the rest.
        device.mac().ok_or(EOPNOTSUPP)?;
        let net = device.net(&rcu::read_lock()).try_hold().ok_or(ENODEV)?;
        EVENTS.get().ok_or(ENODEV)?.watch_redirects(&net)?;
        let mailbox = pin_init!(Mailbox {
            state <- new_spinlock_bh!(PathState::Resolving { mtu: 0 }),
            waker,
        });
        let mailbox = Arc::pin_init(mailbox, GFP_KERNEL)?;
        Ok(Self {
            policy: Policy::new(ends.addresses().1, mac),
            lan: LANS.get().ok_or(ENODEV)?.of(device)?,
            case: None,
            _subscription: Subscription::new(device, flow(device, ends), mailbox.clone())?,
            mailbox,
        })
    }

    fn next(&mut self, facts: &Facts) -> Action {
        let state = *self.mailbox.state.lock();
        let proven = self.case.filter(|case| self.lan.is_proven(case));
        let action = self.policy.next(state, facts, proven);
        match (action, proven) {
            (Action::Try(case), _) => self.wait_for(Some(case)),
            (Action::End, Some(Succession { old, new })) => {
                COUNTERS.ended.inc();
                pr_warn_ratelimited!(
                    "ending a connection that cannot move from {:?} at {} to {:?} at {}\n",
                    old.ip,
                    MacAddr(old.mac),
                    new.ip,
                    MacAddr(new.mac)
                );
                self.wait_for(None);
            }
            _ => self.wait_for(None),
        }
        action
    }
}

/// The host ignores a redirect for a RoCE packet, as none of its sockets sent it.
///
/// In a VRF, `device` is the VRF and not the path's own device.
pub(super) fn redirected(table: &Arc<Table>, device: &NetDevice, packet: &[u8]) {
    if let Some(redirect) = Redirect::parse(packet).filter(Redirect::quotes_roce) {
        let rcu = rcu::read_lock();
        let members = device
            .lowers(&rcu)
            .filter(|lower| lower.vrf_index(&rcu) == device.ifindex());
        for device in Iterator::chain(members, [device]) {
            if table.contains(&Key::new(device, flow(device, redirect.ends()))) {
                follow_redirect(table, device, &redirect);
            }
        }
    }
}
