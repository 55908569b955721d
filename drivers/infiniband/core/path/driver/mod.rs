// SPDX-License-Identifier: GPL-2.0

//! Joins the host's tables and events to the subscribers.
//!
//! Lock order: RTNL, a path's `audience` mutex, a subscriber's own locks, the table's spinlock,
//! a path's `held` spinlock, the host's locks of neighbours, the spinlock of the hops. For RoCE the
//! id's `handler_mutex` comes before `audience` and the list of LANs, and a LAN's spinlock before a
//! waker's.

#![forbid(unsafe_code)]

mod debugfs;
mod hops;
mod lan;
mod path;
mod roce;
mod subscription;
mod table;

pub use subscription::{
    report_mtu,
    Subscriber,
    Subscription, //
};

use crate::{
    abstractions::{
        cm,
        events, //
    },
    protocol::Unreachable, //
};
use kernel::{
    prelude::*,
    sync::{
        rcu,
        Arc, //
    }, //
};
use lan::Lans;
use rdma_support::{
    counters,
    global::{
        Global,
        Installed, //
    },
    net::{
        notifier,
        Neighbour,
        NetDevice,
        Rtnl, //
    },
    work::{
        Kind,
        WorkQueue, //
    }, //
};
use table::Table;

counters! {
    /// What has happened since the module was loaded.
    struct Counters {
        /// Looks at all paths.
        sweeps,
        /// Times that a path had no current route and asked for one.
        route_lookups,
        /// New values of paths, first ones included.
        changes,
        /// Subscriptions refused because of `max_paths`.
        refused,
        /// Looks and ICMP reports that failed for lack of memory, or of room for a neighbour.
        no_memory,
        /// Solicitations sent because a subscriber's packets went unanswered.
        solicitations,
        /// Entries made in the host's table of neighbours.
        resolutions,
        /// Probes of next hops that a RoCE QP still uses, although the path has left them.
        probes,
        /// RoCE connections ended because their QP could not leave a silent next hop.
        ended,
        /// Smaller path MTUs passed to the host.
        mtu_reports,
        /// Redirects passed to the host.
        redirects,
        /// Redirects that were malformed.
        bad_redirects,
    }
}

static COUNTERS: Counters = Counters::new();
static TABLE: Global<Table> = Global::new();
static LANS: Global<Lans> = Global::new();
static EVENTS: Global<events::Registration<HostEvents>> = Global::new();

impl Unreachable {
    /// Returns the error that a connect fails with.
    pub fn error(self) -> Error {
        match self {
            Self::NoRoute | Self::OtherDevice => ENETUNREACH,
            Self::DeviceDown => ENETDOWN,
            Self::NoAnswer => EHOSTUNREACH,
        }
    }
}

fn with_table(action: impl FnOnce(&Arc<Table>)) {
    let rcu = rcu::read_lock();
    if let Some(table) = TABLE.borrow(&rcu).filter(|table| table.is_in_use()) {
        action(&table.into());
    }
}

struct HostEvents;

impl events::Listener for HostEvents {
    fn neighbour_changed(neighbour: &Neighbour) {
        with_table(|table| {
            if table.hops.is_news(neighbour) {
                table.sweep_soon();
            }
        });
    }

    fn route_changing() {
        with_table(Table::sweep_until_settled);
    }

    fn redirected(device: &NetDevice, packet: &[u8]) {
        with_table(|table| roce::redirected(table, device, packet));
    }
}

impl notifier::Listener for HostEvents {
    fn event(&self, device: &NetDevice, event: notifier::Event, _rtnl: &Rtnl) {
        if let (notifier::Event::Unregister, Some(lans)) = (event, LANS.get()) {
            lans.release(device);
        }
        let Some(table) = TABLE.get().filter(|table| table.is_in_use()) else {
            return;
        };
        if event == notifier::Event::Unregister {
            table.paths().for_each(|path| path.release(device));
        }
        table.sweep_until_settled();
    }
}

/// Stops the sweeps when dropped.
struct Sweeping(Installed<Table>);

impl Drop for Sweeping {
    fn drop(&mut self) {
        self.0.stop();
    }
}

/// All that the module sets up. The fields are dropped in order: sources of work go first.
pub(crate) struct Service {
    _cm: cm::Registration,
    _files: debugfs::Files,
    _devices: Pin<KBox<notifier::Registration<HostEvents>>>,
    _lans: Installed<Lans>,
    _events: Installed<events::Registration<HostEvents>>,
    _table: Sweeping,
    _queue: WorkQueue,
}

impl Service {
    pub(crate) fn start(module: &'static ThisModule) -> Result<Self> {
        // Storage over RDMA may need a path update in order to free memory.
        let queue = WorkQueue::for_reclaim(c"rdma_path", Kind::Ordered)?;
        let table = Sweeping(TABLE.install(Table::new(&queue)?)?);
        let events = EVENTS.install(Arc::new(events::Registration::new()?, GFP_KERNEL)?)?;
        let lans = LANS.install(Lans::new(&queue)?)?;
        let devices = KBox::pin_init(notifier::Registration::new(HostEvents), GFP_KERNEL)?;
        let files = debugfs::Files::new(table.0.clone())?;
        Ok(Self {
            _cm: cm::Registration::new::<roce::Watch>(module)?,
            _files: files,
            _devices: devices,
            _lans: lans,
            _events: events,
            _table: table,
            _queue: queue,
        })
    }
}
