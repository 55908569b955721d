// SPDX-License-Identifier: GPL-2.0

//! The ports that we serve.

use kernel::{
    new_spinlock_irq,
    prelude::*,
    sync::{
        atomic::{
            Atomic,
            Relaxed, //
        },
        rcu,
        Arc,
        ArcBorrow,
        SpinLockIrq, //
    },
    time::Delta, //
};
use rdma_support::{
    new_job,
    time::now_ms,
    work::{
        Job,
        Worker, //
    }, //
};

use super::{
    counters::{
        Group,
        Traffic,
        COUNTERS, //
    },
    inbox::{
        Inbox,
        Packet, //
    },
    limits,
    module::{
        on_device,
        tables, //
    },
    pacer::Pacer,
    route::{
        self,
        Route, //
    }, //
};
use crate::{
    abstractions::{
        device::{
            Client,
            Device,
            DeviceKey, //
        },
        headers::Headers,
        mad::{
            Agent,
            Receiver, //
        },
        settings::CounterFiles, //
    },
    protocol::{
        field::Mad,
        message::Message,
        path::Fabric,
        routing::Addressee, //
    }, //
};

/// What ties a port to its device. Dropping it sleeps.
struct Attachment {
    agent: Agent<Port>,
    _files: CounterFiles,
}

/// A port. It can outlive its device, and then sends nothing.
#[pin_data]
pub(crate) struct Port {
    pub(super) number: u32,
    pub(super) ca_guid: u64,
    pub(super) ack_delay: u8,
    fabric: Fabric,
    #[pin]
    attachment: SpinLockIrq<Option<Attachment>>,
    /// Messages in the send queue.
    sending: Atomic<u32>,
    #[pin]
    pub(super) pacer: SpinLockIrq<Pacer>,
    strangers: KVec<Arc<Inbox>>,
    peers: KVec<Arc<Inbox>>,
    pub(super) traffic: Traffic,
    /// Empties the agent's cache of address handles.
    #[pin]
    expiry: Job<Self>,
}

pub(crate) fn find(device: DeviceKey, number: u32) -> Option<Arc<Port>> {
    let key = on_device(device, number.into());
    tables().ok()?.ports.get_cloned(&key)
}

impl Port {
    fn open(device: &Device, number: u32, fabric: Fabric) -> Result {
        let tables = tables()?;
        let queue = &tables.queue;
        let inboxes = |limit| {
            let mut inboxes = KVec::with_capacity(limits::INBOXES, GFP_KERNEL)?;
            for _ in 0..limits::INBOXES {
                inboxes.push(Inbox::new(queue, limit)?, GFP_KERNEL)?;
            }
            Ok::<_, Error>(inboxes)
        };
        let port = try_pin_init!(Self {
            number,
            ca_guid: device.node_guid(),
            ack_delay: device.ack_delay(),
            fabric,
            attachment <- new_spinlock_irq!(None),
            sending: Atomic::new(0),
            pacer <- new_spinlock_irq!(Pacer::new()),
            strangers: inboxes(limits::STRANGER_BACKLOG)?,
            peers: inboxes(limits::PEER_BACKLOG)?,
            traffic: Traffic::default(),
            expiry <- new_job!(queue),
        });
        let port = Arc::pin_init(port, GFP_KERNEL)?;
        let key = on_device(device.key(), number.into());
        tables.ports.insert(key, port.clone(), GFP_KERNEL)?;

        let attachment = Attachment {
            _files: CounterFiles::new(device, number)?,
            agent: Agent::register(device, number, port.clone())?,
        };
        *port.attachment.lock() = Some(attachment);
        Ok(())
    }

    /// Also undoes an `open` that failed.
    fn close(device: &Device, number: u32) {
        let (Ok(tables), Some(port)) = (tables(), find(device.key(), number)) else {
            return;
        };
        tables.ports.remove(&on_device(device.key(), number.into()));
        let attachment = port.attachment.lock().take();
        drop(attachment);
        port.expiry.stop();
        for inbox in [&port.strangers, &port.peers].into_iter().flatten() {
            inbox.close();
        }

        // An id that its consumer still has must not keep the device's GID entries. A walk can
        // miss ids while others are being destroyed, so we walk until we find none.
        let mut found = true;
        while core::mem::take(&mut found) {
            tables
                .ids
                .for_each(|_, id| found |= id.lock().forget_port(&port));
        }
    }

    pub(super) fn device(&self) -> Result<Device> {
        let attachment = self.attachment.lock();
        Ok(attachment.as_ref().ok_or(ENODEV)?.agent.device().clone())
    }

    pub(super) fn is_roce(&self) -> bool {
        self.fabric.is_roce()
    }

    /// Fails while the send queue is too long for what a peer can provoke as often as it likes.
    pub(super) fn check_backlog(&self) -> Result {
        if self.sending.load(Relaxed) >= limits::SEND_BACKLOG {
            COUNTERS.send_queue_full.inc();
            return Err(EAGAIN);
        }
        Ok(())
    }

    pub(crate) fn read_counter(&self, group: u8, kind: u8) -> u64 {
        self.traffic
            .get(group, kind)
            .map_or(0, |counter| counter.get())
    }

    /// Messages of one connection, and requests of one sender, keep their order.
    fn inbox_for(&self, message: &Message, headers: &Headers) -> Option<&Arc<Inbox>> {
        if let Addressee::Local(id) = message.addressee() {
            if tables().ok()?.ids.get(&id, &rcu::read_lock()).is_some() {
                return self.peers.get(id as usize % limits::INBOXES);
            }
        }
        let arrival = &headers.arrival;
        let sender = route::hash(&arrival.source_gid.0) ^ arrival.source_lid as usize;
        self.strangers.get(sender % limits::INBOXES)
    }
}

impl Route {
    /// Never sleeps.
    pub(super) fn send(&self, message: &Message, remote_qpn: u32) -> Result {
        let port = &self.port;
        let expire_later = || {
            COUNTERS.handles_created.inc();
            let lifetime = Delta::from_millis(limits::HANDLE_LIFETIME_MS);
            port.expiry.schedule_after(port, lifetime);
        };
        port.sending.add(1, Relaxed);
        let result = port
            .attachment
            .lock()
            .as_mut()
            .get_mut()
            .as_mut()
            .ok_or(ENODEV)
            .and_then(|attachment| {
                attachment.agent.send(
                    message,
                    &self.address,
                    self.pkey_index,
                    remote_qpn,
                    expire_later,
                )
            });
        if result.is_ok() {
            port.traffic.count(Group::Sent, message.body.kind());
        } else {
            port.sent();
            COUNTERS.send_failed.inc();
        }
        result
    }

    /// Sends what a peer can provoke as often as it likes, so only while the port keeps up.
    pub(super) fn reply(&self, message: &Message, remote_qpn: u32) -> Result {
        self.port.check_backlog()?;
        self.send(message, remote_qpn)
    }
}

impl Receiver for Port {
    fn fabric(&self) -> Fabric {
        self.fabric
    }

    fn received(this: ArcBorrow<'_, Self>, mad: &Mad, headers: Headers) {
        let Some(message) = Message::parse(mad) else {
            return COUNTERS.malformed.inc();
        };
        this.traffic.count(Group::Received, message.body.kind());
        let Some(inbox) = this.inbox_for(&message, &headers) else {
            return;
        };
        let packet = Packet {
            port: this.into(),
            headers,
            message,
            arrived_ms: now_ms(),
        };
        match KBox::new(packet, GFP_KERNEL) {
            Ok(packet) => inbox.add(packet),
            Err(_) => COUNTERS.no_memory.inc(),
        }
    }

    fn sent(&self) {
        self.sending.fetch_sub(1, Relaxed);
    }
}

impl Worker for Port {
    fn job(&self) -> &Job<Self> {
        &self.expiry
    }

    fn run(this: Arc<Self>) {
        if let Some(attachment) = &mut *this.attachment.lock() {
            attachment.agent.forget_handles();
        }
    }
}

/// Opens the ports of each device that `ib_core` tells us of.
pub(super) struct Devices;

impl Client for Devices {
    fn add(device: &Device) -> Result {
        device.managed_ports().next().ok_or(EOPNOTSUPP)?;
        device
            .managed_ports()
            .try_for_each(|(number, fabric)| Port::open(device, number, fabric))
            .inspect_err(|_| Self::remove(device))
    }

    fn remove(device: &Device) {
        for (number, _) in device.managed_ports() {
            Port::close(device, number);
        }
    }
}
