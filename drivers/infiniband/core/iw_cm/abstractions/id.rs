// SPDX-License-Identifier: GPL-2.0

//! `struct iw_cm_id`, and the function pointers in it that providers call.

use core::ops::Deref;

use kernel::{
    alloc::Flags,
    error::from_result,
    new_mutex,
    prelude::*,
    sync::{
        Arc,
        ArcBorrow,
        Mutex, //
    },
    types::Opaque, //
};

use super::{
    bindings,
    event::ProviderEvent,
    provider::{
        Held,
        Provider, //
    }, //
};
use crate::protocol::machine::State;

/// Receives the events that providers raise.
pub(crate) trait Upcalls: Sized + Send + Sync + 'static {
    /// Called in any context. An error makes the provider drop a connection request.
    fn upcall(id: &Arc<CmId<Self>>, event: ProviderEvent<'_>) -> Result;
}

/// Where a new id comes from.
///
/// # Invariants
///
/// `device` is an iWARP device that stays valid until [`Provider::detach`]. Either `handler` may
/// be called with `context` until the id is destroyed, or `request` is the provider's handle on a
/// connection request for which no other id exists.
pub(crate) struct Origin {
    pub(super) device: *mut bindings::ib_device,
    pub(super) handler: bindings::iw_cm_handler,
    pub(super) context: *mut c_void,
    pub(super) request: Option<*mut c_void>,
}

/// A `struct iw_cm_id` with data of ours behind it.
///
/// # Invariants
///
/// It lives in an [`Arc`]. `raw.device` never changes. We access the handler and the context only
/// during a [`cm_core::Turn`], and the addresses and flags only through [`Provider`].
#[repr(C)]
#[pin_data]
pub(crate) struct CmId<T> {
    // First, so that a pointer to it is a pointer to the whole.
    #[pin]
    raw: Opaque<bindings::iw_cm_id>,
    #[pin]
    held: Mutex<Held>,
    #[pin]
    data: T,
    _module: ModuleRef,
}

// SAFETY: `raw` is not tied to a thread.
unsafe impl<T: Send> Send for CmId<T> {}
// SAFETY: By the invariant, our accesses to `raw` are serialised.
unsafe impl<T: Sync> Sync for CmId<T> {}

impl<T: Upcalls> CmId<T> {
    pub(crate) fn new(origin: Origin, data: impl PinInit<T>, flags: Flags) -> Result<Arc<Self>> {
        let raw = bindings::iw_cm_id {
            cm_handler: origin.handler,
            context: origin.context,
            device: origin.device,
            provider_data: origin.request.unwrap_or(core::ptr::null_mut()),
            event_handler: Some(Self::event_handler),
            add_ref: Some(Self::add_ref),
            rem_ref: Some(Self::rem_ref),
            ..Default::default()
        };
        // INVARIANT: This is the only constructor.
        let id = pin_init!(Self {
            raw: Opaque::new(raw),
            held <- new_mutex!(Held::new(&origin), "iw_cm_id"),
            data <- data,
            _module: ModuleRef::new(),
        });
        Arc::pin_init(id, flags)
    }

    /// # Safety
    ///
    /// `raw` must come from [`Self::as_raw`], and the id must stay referenced during this call.
    pub(super) unsafe fn from_raw(raw: *mut bindings::iw_cm_id) -> Arc<Self> {
        // SAFETY: By the invariant, `raw` points to the start of the data of a live `Arc`.
        unsafe { ArcBorrow::from_raw(raw.cast::<Self>()) }.into()
    }

    /// # Safety
    ///
    /// The caller must hold a reference to `raw`, or be inside a call that got `raw` from us.
    unsafe extern "C" fn add_ref(raw: *mut bindings::iw_cm_id) {
        // SAFETY: The caller keeps the id alive.
        Arc::into_raw(unsafe { Self::from_raw(raw) });
    }

    /// # Safety
    ///
    /// The caller gives up a reference that it took with [`Self::add_ref`].
    unsafe extern "C" fn rem_ref(raw: *mut bindings::iw_cm_id) {
        // SAFETY: `add_ref` leaked this reference.
        drop(unsafe { Arc::from_raw(raw.cast::<Self>()) });
    }

    /// # Safety
    ///
    /// As for [`Self::add_ref`], and `event` must satisfy [`ProviderEvent::new`].
    unsafe extern "C" fn event_handler(
        raw: *mut bindings::iw_cm_id,
        event: *mut bindings::iw_cm_event,
    ) -> c_int {
        // SAFETY: The caller keeps the id alive.
        let id = unsafe { Self::from_raw(raw) };
        // SAFETY: Both pointers are valid.
        unsafe { bindings::trace_iw_cm_upcall(raw, event) };
        // SAFETY: The provider of this id raises the event, and the device field never changes.
        let event = unsafe { ProviderEvent::new(&*event, (*raw).device) };
        from_result(|| T::upcall(&id, event).map(|()| 0))
    }
}

impl<T> CmId<T> {
    pub(super) fn as_raw(&self) -> *mut bindings::iw_cm_id {
        self.raw.get()
    }

    /// Waits until no call to the provider is under way, and allows such calls.
    pub(crate) fn provider(&self) -> Provider<'_> {
        // SAFETY: `held` was made for `raw`, and both outlive the guard.
        unsafe { Provider::new(self.as_raw(), self.held.lock()) }
    }

    pub(crate) fn trace_state(&self, from: State, to: State) {
        // SAFETY: The id is valid. The addresses are only copied, so a torn one does no harm.
        unsafe { bindings::trace_iw_cm_state(self.as_raw(), from as c_uint, to as c_uint) };
    }
}

impl<T> Deref for CmId<T> {
    type Target = T;

    fn deref(&self) -> &T {
        &self.data
    }
}

/// Pins this module. Providers do not link against it, yet call into it through ids that they
/// keep after the consumer has gone.
struct ModuleRef(());

impl ModuleRef {
    fn new() -> Self {
        // SAFETY: Our caller is a module that depends on this one, or a listener that pins it.
        unsafe { bindings::iw_cm_module_get() };
        Self(())
    }
}

impl Drop for ModuleRef {
    fn drop(&mut self) {
        // SAFETY: `new` took the reference. `LastCallers` covers the code that runs after this.
        unsafe { bindings::iw_cm_module_put() };
    }
}

/// On drop, waits for providers that have released the last id but not yet left our code.
///
/// A preemptible kernel needs `CONFIG_TASKS_RCU`, or one that was preempted there is missed.
pub(crate) struct LastCallers;

impl Drop for LastCallers {
    fn drop(&mut self) {
        // SAFETY: It only sleeps, until every task has scheduled of its own accord.
        unsafe { bindings::iw_cm_synchronize_rcu_tasks() };
    }
}
