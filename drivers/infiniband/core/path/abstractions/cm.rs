// SPDX-License-Identifier: GPL-2.0

//! The path tracker that `rdma_cm` finds in `ib_core`.
//!
//! C header: [`include/rdma/ib_path.h`](srctree/include/rdma/ib_path.h)

use super::bindings;
use core::net::IpAddr;
use kernel::{
    error::to_result,
    new_spinlock,
    prelude::*,
    sync::{
        Arc,
        SpinLock, //
    }, //
};
use rdma_support::net::NetDevice;

/// # Invariants
///
/// `changed` may be called with `context` for as long as this is in a [`Reporter`].
struct Callback {
    changed: unsafe extern "C" fn(*mut c_void, *const bindings::rdma_path_hop),
    context: *mut c_void,
}

// SAFETY: `rdma_cm` takes reports from any thread.
unsafe impl Send for Callback {}

/// Passes reports to one connection, for as long as it watches. For process context.
#[pin_data]
pub(crate) struct Reporter {
    #[pin]
    callback: SpinLock<Option<Callback>>,
}

impl Reporter {
    /// Reports the next hop.
    pub(crate) fn reachable(&self, dmac: [u8; 6], hop_limit: u8) {
        self.report(bindings::rdma_path_hop {
            status: 0,
            dmac,
            hop_limit,
        });
    }

    /// Reports that there is none.
    pub(crate) fn unreachable(&self, why: Error) {
        self.report(bindings::rdma_path_hop {
            status: why.to_errno(),
            dmac: [0; 6],
            hop_limit: 0,
        });
    }

    fn report(&self, hop: bindings::rdma_path_hop) {
        if let Some(callback) = &*self.callback.lock() {
            // SAFETY: By the invariant. The callback does not sleep.
            unsafe { (callback.changed)(callback.context, &hop) };
        }
    }
}

/// Withdraws a reporter's callback when dropped.
struct Reporting(Arc<Reporter>);

impl Drop for Reporting {
    fn drop(&mut self) {
        *self.0.callback.lock() = None;
    }
}

/// Follows paths for `rdma_cm`.
pub(crate) trait Tracker: 'static {
    /// Keeps a path followed. Dropping it may sleep.
    type Watch: Send;

    /// Starts to follow a path. May sleep.
    fn watch(
        device: &NetDevice,
        source: IpAddr,
        destination: IpAddr,
        reporter: Arc<Reporter>,
    ) -> Result<Self::Watch>;
}

/// The registered [`Tracker`]. Each watch pins the module, so none is left at its exit.
///
/// # Invariants
///
/// The operations are registered.
pub(crate) struct Registration(#[expect(dead_code)] KBox<bindings::rdma_path_tracker>);

// SAFETY: Any thread may unregister.
unsafe impl Send for Registration {}
// SAFETY: A shared registration offers nothing.
unsafe impl Sync for Registration {}

impl Registration {
    /// Registers `T`. Keep the result until the exit of `module`.
    pub(crate) fn new<T: Tracker>(module: &'static ThisModule) -> Result<Self> {
        let operations = bindings::rdma_path_tracker {
            owner: module.as_ptr(),
            watch: Some(watch::<T>),
            unwatch: Some(unwatch::<T>),
        };
        let operations = KBox::new(operations, GFP_KERNEL)?;
        // SAFETY: The operations stay in their box until dropping has unregistered them.
        to_result(unsafe { bindings::rdma_register_path_tracker(&*operations) })?;
        Ok(Self(operations))
    }
}

impl Drop for Registration {
    fn drop(&mut self) {
        // SAFETY: By the invariant, the registered tracker is ours.
        unsafe { bindings::rdma_unregister_path_tracker() };
    }
}

/// What a `struct rdma_path_watch *` points to.
type Watch<T> = (<T as Tracker>::Watch, Reporting);

/// # Safety
///
/// The pointers must be valid, and `changed` callable with `context` until `unwatch` returns.
unsafe extern "C" fn watch<T: Tracker>(
    device: *mut bindings::net_device,
    sgid: *const bindings::ib_gid,
    dgid: *const bindings::ib_gid,
    changed: bindings::rdma_path_fn,
    context: *mut c_void,
) -> *mut bindings::rdma_path_watch {
    // SAFETY: The caller holds the device.
    let device = unsafe { NetDevice::from_raw(device) };
    // SAFETY: Both GIDs are valid, and any bytes are.
    let (source, destination) = unsafe { ((*sgid).raw, (*dgid).raw) };
    let start = || -> Result<KBox<Watch<T>>> {
        // INVARIANT: `Reporting` withdraws it on failure, and in `unwatch`.
        let callback = changed.map(|changed| Callback { changed, context });
        let reporter = pin_init!(Reporter { callback <- new_spinlock!(callback) });
        let reporting = Reporting(Arc::pin_init(reporter, GFP_KERNEL)?);
        let watch = T::watch(
            device,
            source.into(),
            destination.into(),
            reporting.0.clone(),
        )?;
        Ok(KBox::new((watch, reporting), GFP_KERNEL)?)
    };
    start().map_or_else(Error::to_ptr, |watch| KBox::into_raw(watch).cast())
}

/// # Safety
///
/// `watch` must come from [`watch`] for the same `T`, and not be used again.
unsafe extern "C" fn unwatch<T: Tracker>(watch: *mut bindings::rdma_path_watch) {
    // SAFETY: The caller hands the box back.
    drop(unsafe { KBox::<Watch<T>>::from_raw(watch.cast()) });
}
