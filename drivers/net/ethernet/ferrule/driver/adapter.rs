// SPDX-License-Identifier: GPL-2.0

//! Making an adapter of a port, following the port, and taking the adapter apart.

use super::{
    client::{
        ActOpenReq,
        Client,
        Endpoint,
        PassOpenReq,
        Server, //
    },
    connection::Tid,
    engine::Engine,
    listener::Stid,
    open,
    registry::REGISTRY,
    stats::{
        Counters,
        Stats, //
    },
    tables::Tables, //
};
use crate::abstractions::{
    attachment::{
        Attachment,
        Rtnl,
        Watcher, //
    },
    host, //
};
use kernel::{
    prelude::*,
    str::CString,
    sync::{
        atomic::{
            AtomicFlag,
            Relaxed, //
        },
        Arc, //
    },
};
use rdma_support::{
    net::{
        notifier::Event,
        NetDevice, //
    },
    pr_warn_ratelimited,
    work::{
        Kind,
        WorkQueue, //
    },
};

/// Refuses a device that cannot be a port, and logs why.
fn check_port(name: &CStr, port: &NetDevice) -> Result {
    let (error, cause) = if !host::is_ethernet(port) {
        (EINVAL, "it is not an Ethernet device")
    } else if host::is_bond_slave(port) {
        (EBUSY, "it is a bond slave; use the bond")
    } else if host::is_bridge_port(port) {
        (EBUSY, "it is a bridge port; use the bridge")
    } else {
        return Ok(());
    };
    Err(refuse(name, port, error, cause))
}

fn refuse(name: &CStr, port: &NetDevice, error: Error, cause: &str) -> Error {
    pr_warn_ratelimited!("{}: cannot use {}: {}\n", name, port, cause);
    error
}

pub(super) struct PortWatcher {
    engine: Arc<Engine>,
    client: Arc<dyn Client>,
    /// The client is dropping the adapter, and needs no word of that.
    closing: AtomicFlag,
}

impl Watcher for PortWatcher {
    type Demux = Engine;

    fn port(&self) -> &NetDevice {
        &self.engine.port().device
    }

    fn attach(&self, rtnl: &Rtnl) -> Result<Arc<Engine>> {
        check_port(&self.engine.stats().name, self.port())?;
        self.engine.namespace.set_mtu(self.port().mtu(), rtnl)?;
        Ok(self.engine.clone())
    }

    fn changed(&self, event: Event, rtnl: &Rtnl) -> bool {
        let (name, port) = (&*self.engine.stats().name, self.port());
        match event {
            Event::ChangeUpper => return check_port(name, port).is_ok(),
            // This sets the MSS that new connections announce. The L2T limits what they send.
            Event::ChangeMtu => self
                .engine
                .namespace
                .set_mtu(port.mtu(), rtnl)
                .unwrap_or_else(|error| {
                    pr_warn_ratelimited!("{}: cannot follow the MTU: {:?}\n", name, error)
                }),
            _ => (),
        }
        true
    }

    fn detached(&self) {
        self.engine.detach();
        if !self.closing.load(Relaxed) {
            self.client.port_removed();
        }
    }
}

/// An Ethernet port that offloads TCP connections.
///
/// Dropping it aborts its connections and waits until their endpoints have been told. That sleeps
/// and takes RTNL, and must not be done from one of its callbacks.
pub struct Adapter {
    // The order of teardown. The queues drain while the resets can still leave by the port.
    _tables: Tables,
    _control_queue: WorkQueue,
    _data_queue: WorkQueue,
    _attachment: Attachment<PortWatcher>,
    watcher: Arc<PortWatcher>,
}

impl Adapter {
    /// Makes an adapter of a port. The caller needs `CAP_NET_ADMIN`, and must not hold RTNL.
    ///
    /// If the port is not fit for one, the log says why.
    pub fn new(port: &NetDevice, name: &CStr, client: Arc<dyn Client>) -> Result<Self> {
        check_port(name, port)?;
        let registry = REGISTRY.get().ok_or(ENODEV)?;
        let net = registry.net_maker.make(port)?;
        let stats = Stats {
            name: CString::try_from(name)?,
            counters: Counters::new(),
        };
        let stats = Arc::new(stats, GFP_KERNEL)?;
        // A storage client may have to reconnect before it can write.
        let control_queue = WorkQueue::for_reclaim(c"ferrule_cpl", Kind::Unbound)?;
        let data_queue = WorkQueue::new(c"ferrule_data", Kind::SoftIrq)?;
        let watcher = PortWatcher {
            engine: Engine::new(port, net, stats, &control_queue, &data_queue)?,
            client,
            closing: AtomicFlag::new(false),
        };
        let watcher = Arc::new(watcher, GFP_KERNEL)?;
        let tables = Tables::new(&registry.debugfs, &watcher.engine)?;
        let attachment = registry
            .ports
            .attach(watcher.clone())
            .map_err(|error| match error {
                EEXIST => refuse(name, port, error, "it has an adapter already"),
                _ => error,
            })?;
        Ok(Self {
            _tables: tables,
            _attachment: attachment,
            _control_queue: control_queue,
            _data_queue: data_queue,
            watcher,
        })
    }

    /// PASS_OPEN_REQ, with the current task's right to privileged ports. It sleeps.
    ///
    /// The result is PASS_OPEN_RPL.
    pub fn pass_open(&self, req: &PassOpenReq, server: Arc<dyn Server>) -> Result<Stid> {
        Stid::open(&self.watcher.engine, req, server)
    }

    /// ACT_OPEN_REQ. It sleeps, but never waits for the peer.
    ///
    /// After an error the endpoint hears nothing. Otherwise it may hear before this returns.
    pub fn act_open(&self, req: &ActOpenReq, endpoint: Arc<dyn Endpoint>) -> Result<Tid> {
        open::active(&self.watcher.engine, req, endpoint)
    }

    /// Yields the counters, in the order of [`COUNTER_NAMES`](crate::COUNTER_NAMES).
    pub fn counters(&self) -> impl Iterator<Item = u64> + '_ {
        let engine = &self.watcher.engine;
        let own = engine.counters().iter().map(|(_, count)| count);
        Iterator::chain(own, engine.namespace.tcp_counters())
    }
}

impl Drop for Adapter {
    fn drop(&mut self) {
        self.watcher.closing.store(true, Relaxed);
        self.watcher.engine.abort_all();
        self.watcher.engine.time_wait.stop();
    }
}
