// SPDX-License-Identifier: GPL-2.0

//! Joins each adapter to its port, for just as long as the port is fit for it.
//!
//! An adapter that is in use outlives the deletion of its port, and takes the next one of that name.
//!
//! One notifier serves all ports. Registering or removing one waits for any namespace that is being
//! deleted, and that in turn waits for its devices: whoever holds a port must do neither.

use super::{
    connection::{
        client::Client,
        port::Port,
        Connection, //
    },
    demux::input::ParentInput, //
};
use core::{
    marker::PhantomData,
    mem,
    ptr, //
};
use rdma_support::{
    net::{
        lock_rtnl,
        netfilter::{
            self,
            Registration, //
        },
        notifier::Event,
        NetDevice,
        NetRef, //
    },
    prelude::*,
    Name, //
};

rdma_support::parameters! {
    port_wait_s: u32 {
        default: 60, description: "How long an adapter in use waits for a deleted port (default 60)"
    }
}

/// Why an adapter was not made.
pub struct Refusal {
    /// The error number.
    pub error: Error,
    /// What stands in the way, in words for the administrator, if the number does not say it.
    pub cause: Option<&'static str>,
}

impl<E: Into<Error>> From<E> for Refusal {
    fn from(error: E) -> Self {
        let error = error.into();
        Self { error, cause: None }
    }
}

/// Refuses a device that cannot be a port, and logs why.
pub(super) fn check_port(name: &CStr, netdev: &NetDevice) -> Result<(), Refusal> {
    let (error, cause) = if netdev.is_loopback() {
        (EINVAL, "it is a loopback device")
    } else if netdev.is_infiniband() {
        (EINVAL, "it is an InfiniBand device")
    } else if netdev.is_bond_slave() {
        (EBUSY, "it is a bond slave; use the bond")
    } else if netdev.is_bridge_port() {
        (EBUSY, "it is a bridge port; use the bridge")
    } else {
        return Ok(());
    };
    Err(refuse(name, netdev, error, cause))
}

pub(super) fn refuse(
    name: &CStr,
    netdev: &NetDevice,
    error: Error,
    cause: &'static str,
) -> Refusal {
    pr_warn_ratelimited!("{}: cannot use {}: {}\n", name, netdev, cause);
    let cause = Some(cause);
    Refusal { error, cause }
}

/// Returns the namespace of the port's parent, if the port's packets pass the input hooks of that
/// in place of its own, as those of an ipvlan in mode l3s do.
fn parent_net(port: &Port) -> Option<NetRef> {
    let rcu = rcu::read_lock();
    let parent = port
        .netdev(&rcu)?
        .lowers(&rcu)
        .find(|it| it.has_l3_rx_handler())?;
    (parent.net(&rcu).try_hold()).filter(|net| net.cookie() != port.demux.host_cookie)
}

enum Link {
    Present(ARef<NetDevice>),
    /// The name of the deleted port, and the time of its deletion.
    Awaited([u8; 16], u64),
}

struct Attached {
    port: Arc<Port>,
    client: Arc<dyn Client>,
    link: Link,
    /// The port has come back, and `rdma link add` may still be run for it once.
    is_back: bool,
}

impl Attached {
    fn name(&self) -> &Name {
        &self.port.interface.name
    }

    fn can_use(&self, netdev: &NetDevice) -> bool {
        self.name().with(|name| check_port(name, netdev)).is_ok()
    }

    fn has(&self, netdev: &NetDevice) -> bool {
        matches!(&self.link, Link::Present(it) if ptr::eq(&**it, netdev))
    }

    fn awaits(&self, netdev: &NetDevice) -> bool {
        matches!(self.link, Link::Awaited(name, _) if name == netdev.name())
    }

    fn is_awaiting(&self) -> bool {
        matches!(self.link, Link::Awaited(..))
    }

    fn has_waited_enough(&self) -> bool {
        let limit_ms = u64::from(port_wait_s.get()) * 1000;
        matches!(self.link, Link::Awaited(_, since) if now_ms() - since >= limit_ms)
            && (limit_ms == 0 || !self.port.stids.any(|it| it.is_irreplaceable()))
    }

    /// Has the client let go of the port, unless the namespace is dying. The client's users may take
    /// a minute to leave, and the port's deletion would wait for them.
    fn move_client_to_loopback(&self) -> Option<()> {
        let host = self.port.host().ok()?;
        let loopback: ARef<NetDevice> = host.loopback(&rcu::read_lock())?.into();
        self.client.port_changed(&loopback);
        Some(())
    }

    /// Lets go of the port, and returns whether the adapter ends with that.
    fn lose_port(&mut self, netdev: &NetDevice) -> bool {
        self.port.detach();
        self.link = Link::Awaited(netdev.name(), now_ms());
        let is_in_use = self.port.stids.any(|_| true) || self.port.tids.any(|_| true);
        // A device that is still registered is moving away, or joining a bond or a bridge.
        let is_deleted = !netdev.is_registered();
        let waits = self.move_client_to_loopback().is_some()
            && is_deleted
            && is_in_use
            && port_wait_s.get() != 0;
        if waits {
            pr_info_ratelimited!(
                "{}: {netdev} is deleted; waiting for its return\n",
                self.name()
            );
        }
        !waits
    }

    /// Follows any device's removal from its namespace, and returns whether the adapter ends.
    fn see_leave(&mut self, device: &NetDevice) -> bool {
        if self.has(device) {
            return self.lose_port(device);
        }
        if self.awaits(device) {
            // The event is repeated while the port is held, as it is if memory was short.
            self.move_client_to_loopback();
        }
        // The namespace is dying, and waits for the client to let go of this device.
        device.is_loopback() && self.port.shares_namespace(device)
    }
}

#[derive(Default)]
struct Lists {
    ports: KVec<Attached>,
    /// By the cookie of a [`parent_net`].
    parent_hooks: KVec<(u64, Registration)>,
}

impl Lists {
    /// Gives each [`parent_net`] a hook, and takes it from the namespaces that no longer are one.
    fn hook_parents(&mut self) -> Result {
        let parents = || self.ports.iter().filter_map(|it| parent_net(&it.port));
        (self.parent_hooks).retain(|(cookie, _)| parents().any(|net| net.cookie() == *cookie));
        for net in parents() {
            if self.parent_hooks.iter().all(|it| it.0 != net.cookie()) {
                let hook = Arc::new(ParentInput::<Connection>(PhantomData), GFP_KERNEL)?;
                let hook = Registration::at_local_input(&net, netfilter::LAST, hook)?;
                self.parent_hooks.push((net.cookie(), hook), GFP_KERNEL)?;
            }
        }
        Ok(())
    }

    /// Ends each adapter that `is_over` accepts, and tells its client if `tell` is set.
    fn remove(&mut self, tell: bool, mut is_over: impl FnMut(&mut Attached) -> bool) {
        self.ports.retain(|it| {
            if !is_over(it) {
                return true;
            }
            if !it.is_awaiting() {
                it.port.detach();
            }
            it.port.close();
            if tell {
                it.client.port_removed();
            }
            false
        });
        self.review_hooks();
    }

    fn review_hooks(&mut self) {
        if let Err(error) = self.hook_parents() {
            pr_warn_ratelimited!("cannot hook the parent of an ipvlan: {error:?}\n");
        }
    }

    /// Gives `netdev` to a waiting adapter that `wants` it, unless it has an adapter.
    fn offer(&mut self, netdev: &NetDevice, wants: impl Fn(&Attached) -> bool) {
        let is_free = !self.ports.iter().any(|it| it.has(netdev));
        let taker = (self.ports.iter_mut())
            .find(|it| it.is_awaiting() && it.port.shares_namespace(netdev) && wants(it))
            .filter(|it| is_free && it.can_use(netdev) && it.port.attach(netdev).is_ok());
        if let Some(it) = taker {
            pr_info_ratelimited!("{}: has its port again: {netdev}\n", it.name());
            (it.link, it.is_back) = (Link::Present(netdev.into()), true);
            it.client.port_changed(netdev);
            self.review_hooks();
        }
    }
}

/// The adapters that have their ports, or wait for them. It changes only under RTNL.
#[pin_data]
pub(super) struct Attachments {
    #[pin]
    lists: Mutex<Lists>,
    /// Runs once a second while an adapter waits.
    #[pin]
    expiry: Job<Self>,
}

impl Attachments {
    pub(super) fn new(queue: &Queue) -> Result<Arc<Self>> {
        let this = pin_init!(Self {
            lists <- new_mutex!(Lists::default()),
            expiry <- new_job!(queue),
        });
        Arc::pin_init(this, GFP_KERNEL)
    }

    /// Ends the timer for good.
    pub(super) fn stop(&self) {
        self.expiry.stop();
    }

    /// Has the demux serve an adapter's port. It takes RTNL.
    pub(super) fn attach(
        self: &Arc<Self>,
        port: &Arc<Port>,
        netdev: &NetDevice,
        client: Arc<dyn Client>,
    ) -> Result<Attachment, Refusal> {
        let name = &*port.interface.name;
        let _rtnl = lock_rtnl();
        let mut lists = self.lists.lock();
        if lists.ports.iter().any(|it| it.has(netdev)) {
            return Err(name.with(|name| refuse(name, netdev, EEXIST, "it has an adapter already")));
        }
        name.with(|name| check_port(name, netdev))?;
        lists.ports.reserve(1, GFP_KERNEL)?;
        port.attach(netdev)?;
        let attached = Attached {
            port: port.clone(),
            client,
            link: Link::Present(netdev.into()),
            is_back: false,
        };
        lists.ports.push(attached, GFP_KERNEL)?;
        if let Err(error) = lists.hook_parents() {
            lists.remove(false, |it| Arc::ptr_eq(&it.port, port));
            return Err(error.into());
        }
        Ok(Attachment {
            port: port.clone(),
            all: self.clone(),
        })
    }

    /// See [`Adapter::take_back`](crate::Adapter::take_back).
    pub(super) fn take_back(&self, name: &CStr, netdev: &NetDevice) -> bool {
        let is_named = |it: &Attached| it.name().with(|it| it == name);
        let _rtnl = lock_rtnl();
        let mut lists = self.lists.lock();
        lists.offer(netdev, is_named);
        let attached = (lists.ports.iter_mut()).find(|it| it.has(netdev) && is_named(it));
        attached.is_some_and(|it| mem::take(&mut it.is_back))
    }

    /// Follows a port that is leaving, has joined a bond or a bridge, or has come back.
    pub(super) fn review(self: &Arc<Self>, device: &NetDevice, event: Event) {
        let mut lists = self.lists.lock();
        let is_unfit = |it: &Attached| it.has(device) && !it.can_use(device);
        match event {
            Event::Change => lists.offer(device, |it| it.awaits(device)),
            Event::ChangeUpper => lists.remove(true, |it| is_unfit(it) && it.lose_port(device)),
            Event::Unregister => lists.remove(true, |it| it.see_leave(device)),
        }
        if lists.ports.iter().any(Attached::is_awaiting) {
            self.expiry.schedule_after(self, Delta::from_secs(1));
        }
    }
}

impl Worker for Attachments {
    type Timing = Delayed;

    fn job(&self) -> &Job<Self> {
        &self.expiry
    }

    fn run(this: Arc<Self>) {
        let any = |test: fn(&Attached) -> bool| this.lists.lock().ports.iter().any(test);
        if any(Attached::has_waited_enough) {
            let _rtnl = lock_rtnl();
            this.lists.lock().remove(true, |it| {
                let is_over = it.has_waited_enough();
                if is_over {
                    pr_info_ratelimited!("{}: removed, as its port has not come back\n", it.name());
                }
                is_over
            });
        }
        if any(Attached::is_awaiting) {
            this.expiry.schedule_after(&this, Delta::from_secs(1));
        }
    }
}

/// Keeps a port attached until it is dropped, which takes RTNL, or the port has gone for good.
pub(super) struct Attachment {
    port: Arc<Port>,
    all: Arc<Attachments>,
}

impl Drop for Attachment {
    fn drop(&mut self) {
        // Under RTNL, so that the notifier is never left with the last reference to the adapter.
        let _rtnl = lock_rtnl();
        (self.all.lists.lock()).remove(false, |it| Arc::ptr_eq(&it.port, &self.port));
    }
}
