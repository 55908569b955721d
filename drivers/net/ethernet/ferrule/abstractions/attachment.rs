// SPDX-License-Identifier: GPL-2.0

//! Keeps each port's hooks in place for just as long as the port is.
//!
//! One notifier serves all ports. Registering or removing one waits for any namespace that is being
//! deleted, and that in turn waits for its devices: whoever holds a port must do neither.

use super::{
    bindings,
    hook::{Demux, Hooks}, //
};
use core::ptr;
use kernel::{
    new_mutex,
    prelude::*,
    sync::{Arc, Mutex},
    types::{NotThreadSafe, ScopeGuard}, //
};
use rdma_support::net::{
    notifier::{self, Event},
    NetDevice, //
};

/// Proof that this task holds RTNL.
pub(crate) struct Rtnl(NotThreadSafe);

/// The owner of an [`Attachment`]. Its methods run under RTNL.
pub(crate) trait Watcher: Send + Sync + 'static {
    /// The owner of the hooks.
    type Demux: Demux;

    /// Returns the port, always the same.
    fn port(&self) -> &NetDevice;

    /// Returns the demux to hook up, or refuses the port.
    fn attach(&self, rtnl: &Rtnl) -> Result<Arc<Self::Demux>>;

    /// Takes note of a change, and returns whether the hooks may stay.
    fn changed(&self, event: Event, rtnl: &Rtnl) -> bool;

    /// Called once the hooks are gone, while the port is still in its namespace.
    fn detached(&self);
}

#[pin_data]
struct Link<T: Watcher> {
    watcher: Arc<T>,
    #[pin]
    hooks: Mutex<Option<Hooks<T::Demux>>>,
}

/// A link is listed for as long as it has hooks.
struct Links<T: Watcher>(Arc<Mutex<KVec<Arc<Link<T>>>>>);

impl<T: Watcher> Links<T> {
    fn find(&self, port: &NetDevice) -> Option<Arc<Link<T>>> {
        let links = self.0.lock();
        links
            .iter()
            .find(|link| ptr::eq(link.watcher.port(), port))
            .cloned()
    }

    /// Unhooks a link unless `may_stay` says otherwise.
    fn review(&self, link: &Arc<Link<T>>, may_stay: impl FnOnce() -> bool) {
        let mut hooks = link.hooks.lock();
        if hooks.is_some() && !may_stay() {
            *hooks = None;
            link.watcher.detached();
            self.0.lock().retain(|other| !Arc::ptr_eq(other, link));
        }
    }
}

impl<T: Watcher> notifier::Listener for Links<T> {
    fn event(&self, device: &NetDevice, event: Event) {
        if let Some(link) = self.find(device) {
            // Only the notifier chain calls this, and it holds RTNL.
            let rtnl = Rtnl(NotThreadSafe);
            self.review(&link, || {
                event != Event::Unregister && link.watcher.changed(event, &rtnl)
            });
        }
    }
}

/// Holds RTNL until the result is dropped.
fn lock_rtnl() -> impl Sized {
    // SAFETY: It has no requirements.
    unsafe { bindings::rtnl_lock() };
    // SAFETY: Locked above. The guard never leaves this task.
    ScopeGuard::new(|| unsafe { bindings::rtnl_unlock() })
}

/// Follows the attached ports.
pub(crate) struct Monitor<T: Watcher> {
    _registration: Pin<KBox<notifier::Registration<Links<T>>>>,
    links: Links<T>,
}

impl<T: Watcher> Monitor<T> {
    pub(crate) fn new() -> Result<Arc<Self>> {
        let links = Arc::pin_init(new_mutex!(KVec::new()), GFP_KERNEL)?;
        let registration = notifier::Registration::new(Links(links.clone()));
        let monitor = Self {
            _registration: KBox::pin_init(registration, GFP_KERNEL)?,
            links: Links(links),
        };
        Ok(Arc::new(monitor, GFP_KERNEL)?)
    }

    /// Hooks the watcher's port, or fails with `EEXIST` if it is hooked already. It takes RTNL.
    pub(crate) fn attach(self: &Arc<Self>, watcher: Arc<T>) -> Result<Attachment<T>> {
        let link = pin_init!(Link {
            watcher,
            hooks <- new_mutex!(None),
        });
        let link = Arc::pin_init(link, GFP_KERNEL)?;
        let port = link.watcher.port();

        let rtnl = lock_rtnl();
        if !port.is_registered() {
            return Err(ENODEV);
        }
        if self.links.find(port).is_some() {
            return Err(EEXIST);
        }
        let demux = link.watcher.attach(&Rtnl(NotThreadSafe))?;
        // SAFETY: We hold RTNL and the port is registered. Before RTNL is released the hooks are
        // dropped or listed. The notifier then drops them at `Unregister`, and the attachment
        // keeps it registered for that.
        let hooks = unsafe { Hooks::register(port, demux) }?;
        self.links.0.lock().push(link.clone(), GFP_KERNEL)?;
        *link.hooks.lock() = Some(hooks);
        drop(rtnl);
        Ok(Attachment {
            link,
            monitor: self.clone(),
        })
    }
}

/// Keeps a port hooked until it is dropped, which takes RTNL, or the port leaves.
pub(crate) struct Attachment<T: Watcher> {
    link: Arc<Link<T>>,
    monitor: Arc<Monitor<T>>,
}

impl<T: Watcher> Drop for Attachment<T> {
    fn drop(&mut self) {
        // Or the notifier, under RTNL, could be left with the last reference to the watcher.
        let _rtnl = lock_rtnl();
        self.monitor.links.review(&self.link, || false);
    }
}
