// SPDX-License-Identifier: GPL-2.0

//! Making an adapter of a port, and taking it apart.

use super::{
    attachment::{
        check_port,
        Attachment,
        Refusal, //
    },
    connection::{
        client::{
            ActOpenReq,
            Client,
            Options,
            PassOpenReq,
            Server, //
        },
        listener::Stid,
        open::Dialler,
        port::Port,
        proxy::Proxy,
        Tid, //
    },
    engine::interface::{
        Counters,
        Interface, //
    },
    registry::REGISTRY,
    tables::Tables, //
};
use crate::abstractions::ip_device::IpDevice;
use core::net::IpAddr;
use rdma_support::{
    net::{
        NetDevice,
        NetRef, //
    },
    prelude::*,
    work::{
        Kind,
        WorkQueue, //
    },
    Name, //
};

/// A port that offloads TCP connections.
///
/// Dropping it aborts its connections and waits until their endpoints have been told. That sleeps
/// and takes RTNL, and must not be done from one of its callbacks.
pub struct Adapter {
    // The order of teardown. The queues drain while the resets can still leave by the port.
    tables: Tables,
    _control_queue: WorkQueue,
    _data_queue: WorkQueue,
    _attachment: Attachment,
    /// In the engine. The adapter's sockets are bound to it.
    _device: IpDevice<Port>,
    port: Arc<Port>,
}

impl Adapter {
    /// Makes an adapter of a port. The caller needs `CAP_NET_ADMIN`, and must not hold RTNL.
    ///
    /// If the port is not fit for one, the result and the log say why.
    pub fn new(netdev: &NetDevice, name: &CStr, client: Arc<dyn Client>) -> Result<Self, Refusal> {
        check_port(name, netdev)?;
        let registry = REGISTRY.get().ok_or(ENODEV)?;
        let demux = registry.demuxes.share_for(netdev)?;
        let mut device = IpDevice::new(demux.engine.net.clone(), c"engine%d")?;
        demux.engine.route(&device)?;
        let interface = Interface {
            name: Arc::new(Name::new(name), GFP_KERNEL)?,
            engine: demux.engine.clone(),
            host_ifindex: Atomic::new(netdev.ifindex()),
            engine_ifindex: device.ifindex(),
            counters: Counters::new(),
            messages: Default::default(),
        };
        let interface = Arc::new(interface, GFP_KERNEL)?;
        // A storage client may have to reconnect before it can write.
        let control_queue = WorkQueue::for_reclaim(c"ferrule_cpl", Kind::Unbound)?;
        let data_queue = WorkQueue::new(c"ferrule_data", Kind::SoftIrq)?;
        let port = Port::new(interface, demux, &control_queue, &data_queue)?;
        device.set_driver(port.clone());
        let tables = Tables::new(&registry.debugfs, &port)?;
        let attachment = registry.attachments.attach(&port, netdev, client)?;
        Ok(Self {
            tables,
            _attachment: attachment,
            _device: device,
            _control_queue: control_queue,
            _data_queue: data_queue,
            port,
        })
    }

    /// Gives `netdev` to the adapter of this name, if that has lost its port. It takes RTNL.
    ///
    /// Returns whether the adapter has it now, which it may have taken by its name already.
    pub fn take_back(name: &CStr, netdev: &NetDevice) -> bool {
        (REGISTRY.get()).is_some_and(|it| it.attachments.take_back(name, netdev))
    }

    /// Returns its name, which follows [`Self::rename`].
    pub fn name(&self) -> &Arc<Name> {
        &self.port.interface.name
    }

    /// Changes its name in the log, in traces and in debugfs. It sleeps.
    pub fn rename(&self, name: &CStr) {
        if self.name().with(|old| old == name) {
            return;
        }
        self.name().set(name);
        if let Err(error) = self.tables.rename(&self.port) {
            pr_warn!("{name}: its tables in debugfs keep their old name: {error:?}\n");
        }
    }

    /// PASS_OPEN_REQ, with the current task's right to privileged ports. It sleeps.
    ///
    /// The result is PASS_OPEN_RPL.
    pub fn pass_open(&self, req: &PassOpenReq, server: Arc<dyn Server>) -> Result<Stid> {
        Stid::open(&self.port, req, server)
    }

    /// Returns the means to send ACT_OPEN_REQ.
    pub fn dialler(&self, req: ActOpenReq) -> Dialler {
        Dialler::new(self.port.clone(), req, None)
    }

    /// Returns what lets a worker connect and accept at `local` for the current task. It sleeps.
    pub fn proxy(&self, local: IpAddr, options: Options) -> Result<Proxy> {
        Proxy::new(self.port.clone(), local, options)
    }

    /// SET_TCB_FIELD: what the accepting side knows of a connection only when it accepts. It sleeps.
    ///
    /// An owner that is the caller pays for the connection's queues.
    pub fn set_tcb_field(&self, tid: &Tid, options: &Options) -> Result {
        tid.set_options(&self.port, options, None)
    }

    /// Returns the namespace of the adapter's TCP, which no process can enter.
    pub fn private_net(&self) -> &NetRef {
        &self.port.demux.engine.net
    }

    /// Yields the counters, in the order of [`counter_names`](crate::counter_names).
    pub fn counters(&self) -> impl Iterator<Item = u64> + '_ {
        self.port.interface.counts()
    }
}

impl Drop for Adapter {
    fn drop(&mut self) {
        self.port.abort_all();
    }
}
