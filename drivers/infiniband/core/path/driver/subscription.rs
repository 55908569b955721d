// SPDX-License-Identifier: GPL-2.0

//! The interface for other modules.

use super::{
    path::{
        Key,
        Path, //
    },
    table::Table,
    COUNTERS,
    TABLE, //
};
use crate::{
    abstractions::exceptions,
    protocol::{
        icmp::Redirect,
        pace,
        Ends,
        PathState,
        Transport, //
    }, //
};
use core::net::IpAddr;
use kernel::{
    prelude::*,
    sync::{
        atomic::{
            Atomic,
            Relaxed, //
        },
        Arc, //
    }, //
};
use rdma_support::{
    net::NetDevice,
    time::now_ms, //
};

/// Hears of a path's value.
pub trait Subscriber: Send + Sync {
    /// Called once before [`Subscription::new`] returns, and then for each change. A burst of
    /// changes may give one call, with the last value.
    ///
    /// It runs in process context under the path's mutex. It may sleep, but must not take RTNL,
    /// wait for memory reclaim, nor make, drop or wait for a [`Subscription`].
    fn path_changed(&self, state: PathState);
}

/// Keeps a path tracked, and a [`Subscriber`] told of it.
///
/// Dropping it sleeps until no call to the subscriber is running. The methods that take `&self`
/// never sleep, never call the subscriber, and may be called in softirq.
pub struct Subscription {
    table: Arc<Table>,
    path: Arc<Path>,
    id: u64,
}

/// Returns whether `interval_ms` have passed since it last said so.
fn is_due(last_ms: &Atomic<u64>, interval_ms: u64) -> bool {
    let (now, last) = (now_ms(), last_ms.load(Relaxed));
    now.wrapping_sub(last) >= interval_ms && last_ms.cmpxchg(last, now, Relaxed).is_ok()
}

impl Subscription {
    /// Follows the path that TCP would take from `source` to `destination` out of `device`.
    ///
    /// It may sleep, but does not wait for the neighbour. The path holds no reference on the
    /// namespace, and lets go of the device when that is removed.
    ///
    /// Fails with `ENOSPC` past `max_paths`, `EINVAL` for addresses of two families, and
    /// `EOPNOTSUPP` unless the device is Ethernet.
    pub fn new(
        device: &NetDevice,
        source: IpAddr,
        destination: IpAddr,
        subscriber: Arc<dyn Subscriber>,
    ) -> Result<Self> {
        let ends = Ends::new(source, destination).ok_or(EINVAL)?;
        Self::open(device, ends, Transport::Tcp, subscriber)
    }

    pub(super) fn open(
        device: &NetDevice,
        ends: Ends,
        transport: Transport,
        subscriber: Arc<dyn Subscriber>,
    ) -> Result<Self> {
        // Six bytes of a longer address would hide changes to the rest.
        device.mac().ok_or(EOPNOTSUPP)?;
        let table = TABLE.get().ok_or(ENODEV)?;
        let path = table.join(Key::new(device, ends, transport))?;
        let id = path
            .subscribe(device, subscriber)
            .inspect_err(|_| table.leave(path.key()))?;
        Ok(Self { table, path, id })
    }

    /// Call this when sending. It catches the route changes that come with no event, and nearly
    /// always costs only a look at the clock.
    pub fn check(&self) {
        if !is_due(&self.path.last_check_ms, pace::REST_MS) {
            return;
        }
        self.path.with_held(|held, _| {
            if let Some(route) = &held.route {
                if !route.is_current() || route.mtu() != held.mtu {
                    self.table.sweep_soon();
                }
            }
        });
    }

    /// Call this when the peer has acknowledged new data. The next hop then needs no probing.
    pub fn confirm(&self) {
        if is_due(&self.path.last_confirm_ms, pace::REST_MS) {
            self.path.with_held(|held, _| {
                if let Some(neighbour) = &held.neighbour {
                    neighbour.confirm();
                }
            });
        }
    }

    /// Call this when packets go unanswered. It asks the link for the next hop's address, at most
    /// once a second, and so finds a silent change long before the neighbour ages.
    pub fn suspect(&self) {
        if is_due(&self.path.last_solicit_ms, pace::POLL_MS) {
            self.path.with_held(|held, _| {
                if let Some(neighbour) = &held.neighbour {
                    COUNTERS.solicitations.inc();
                    neighbour.solicit(&self.path.key().ends);
                }
            });
        }
    }

    /// Reports the MTU from an ICMP error that the caller has matched to a connection.
    pub fn report_mtu(&self, mtu: u32) {
        self.path.with_held(|held, rcu| {
            match exceptions::update_mtu(&self.path.key().flow(held.device.net(rcu)), mtu) {
                Ok(()) => COUNTERS.mtu_reports.inc(),
                Err(_) => COUNTERS.no_memory.inc(),
            }
            self.table.sweep_soon();
        });
    }

    /// Reports a redirect that the caller has matched to a connection, from its IP header on.
    pub fn report_redirect(&self, packet: &[u8]) {
        let redirect = Redirect::parse(packet).filter(|found| found.ends() == self.path.key().ends);
        let Some(redirect) = redirect else {
            return COUNTERS.bad_redirects.inc();
        };
        self.path
            .with_held(|held, _| follow_redirect(&self.table, &held.device, &redirect));
    }
}

pub(super) fn follow_redirect(table: &Arc<Table>, device: &NetDevice, redirect: &Redirect<'_>) {
    match exceptions::redirect(device, redirect) {
        Ok(()) => COUNTERS.redirects.inc(),
        Err(_) => COUNTERS.no_memory.inc(),
    }
    table.sweep_soon();
}

impl Drop for Subscription {
    fn drop(&mut self) {
        self.path.unsubscribe(self.id);
        self.table.leave(self.path.key());
    }
}
