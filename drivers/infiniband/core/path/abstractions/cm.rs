// SPDX-License-Identifier: GPL-2.0

//! The path tracker that `rdma_cm` finds in `ib_core`.
//!
//! C header: [`include/rdma/ib_path.h`](srctree/include/rdma/ib_path.h)

use super::bindings;
use crate::protocol::{
    policy::{
        Action,
        Facts, //
    },
    Mac, //
};
use core::net::IpAddr;
use kernel::{
    error::to_result,
    prelude::*,
    sync::Arc, //
};
use rdma_support::{
    net::NetDevice,
    new_spinlock_bh,
    sync::SpinLockBh, //
};

/// # Invariants
///
/// `wake` may be called with `context` for as long as this is in a [`Waker`].
struct Callback {
    wake: unsafe extern "C" fn(*mut c_void),
    context: *mut c_void,
}

// SAFETY: Any thread may wake an id.
unsafe impl Send for Callback {}

/// Has `rdma_cm` call [`Tracker::next`] for one id, for as long as that watches.
#[pin_data]
pub(crate) struct Waker {
    #[pin]
    callback: SpinLockBh<Option<Callback>>,
}

impl Waker {
    /// It does not sleep.
    pub(crate) fn wake(&self) {
        if let Some(callback) = &*self.callback.lock() {
            // SAFETY: By the invariant. The callback does not sleep.
            unsafe { (callback.wake)(callback.context) };
        }
    }
}

/// Withdraws a waker's callback when dropped.
struct Waking(Arc<Waker>);

impl Drop for Waking {
    fn drop(&mut self) {
        *self.0.callback.lock() = None;
    }
}

/// Follows the path of one id, and decides for it. Making and dropping it may sleep.
pub(crate) trait Tracker: Sized + Send + 'static {
    /// `ends` are the source and the destination, and `mac` is the next hop that the id has.
    fn new(
        device: &NetDevice,
        ends: (IpAddr, IpAddr),
        mac: Option<Mac>,
        waker: Arc<Waker>,
    ) -> Result<Self>;

    /// Returns what `rdma_cm` is to do now.
    fn next(&mut self, facts: &Facts) -> Action;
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
        // CFI checks a callback by its C types. bindgen's differ from those for a function pointer,
        // which it wraps in an `Option`, and for an enum, which it makes an integer.
        let watch: unsafe extern "C" fn(_, _, _, _, _, _) -> _ = watch::<T>;
        let next: unsafe extern "C" fn(_, _, _) -> _ = next::<T>;
        #[allow(clippy::missing_transmute_annotations)]
        let operations = bindings::rdma_path_tracker {
            owner: module.as_ptr(),
            // SAFETY: The types differ only in that `Option`, and `rdma_cm` never passes null.
            watch: Some(unsafe { core::mem::transmute(watch) }),
            // SAFETY: The types differ only in a struct of one `u32` for a `u32`, which C's calling
            // conventions return alike.
            next: Some(unsafe { core::mem::transmute(next) }),
            covers: Some(covers),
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
type Watch<T> = (T, Waking);

/// # Safety
///
/// The pointers must be valid, and `wake` callable with `context` until `unwatch` returns.
unsafe extern "C" fn watch<T: Tracker>(
    device: *mut bindings::net_device,
    sgid: *const bindings::ib_gid,
    dgid: *const bindings::ib_gid,
    dmac: *const u8,
    wake: unsafe extern "C" fn(*mut c_void),
    context: *mut c_void,
) -> *mut bindings::rdma_path_watch {
    // SAFETY: The caller holds the device.
    let device = unsafe { NetDevice::from_raw(device) };
    // SAFETY: Both GIDs are valid, and any bytes are.
    let (source, destination) = unsafe { ((*sgid).raw, (*dgid).raw) };
    // SAFETY: The address has six bytes.
    let mac = Some(unsafe { dmac.cast::<Mac>().read() }).filter(|mac| *mac != [0; 6]);
    let start = || -> Result<KBox<Watch<T>>> {
        // INVARIANT: `Waking` withdraws it on failure, and in `unwatch`.
        let callback = Some(Callback { wake, context });
        let waker = pin_init!(Waker { callback <- new_spinlock_bh!(callback) });
        let waking = Waking(Arc::pin_init(waker, GFP_KERNEL)?);
        let ends = (source.into(), destination.into());
        let watch = T::new(device, ends, mac, waking.0.clone())?;
        Ok(KBox::new((watch, waking), GFP_KERNEL)?)
    };
    start().map_or_else(Error::to_ptr, |watch| KBox::into_raw(watch).cast())
}

/// The C enum, under the name by which CFI knows it.
#[repr(C)]
#[allow(non_camel_case_types)]
struct rdma_path_action(bindings::rdma_path_action);

impl From<&bindings::rdma_path_facts> for Facts {
    fn from(raw: &bindings::rdma_path_facts) -> Self {
        Self {
            opted_in: raw.opted_in,
            datagram: raw.datagram,
            from_user: raw.from_user,
            can_retarget: raw.can_retarget,
            address_taken: raw.address_taken,
            established: raw.established,
            closing: raw.closing,
            source_gone: raw.source_gone,
            source_moved: raw.source_moved,
        }
    }
}

/// # Safety
///
/// `facts` must be valid.
unsafe extern "C" fn covers(facts: *const bindings::rdma_path_facts) -> bool {
    // SAFETY: The caller vouches for the facts.
    Facts::from(unsafe { &*facts }).are_covered()
}

/// # Safety
///
/// `watch` must come from [`watch`] for the same `T`, and be in no other use. `facts` must be valid
/// for reads, and `hop` for writes.
unsafe extern "C" fn next<T: Tracker>(
    watch: *mut bindings::rdma_path_watch,
    facts: *const bindings::rdma_path_facts,
    hop: *mut bindings::rdma_path_hop,
) -> rdma_path_action {
    // SAFETY: The caller lends both.
    let ((tracker, _), facts) = unsafe { (&mut *watch.cast::<Watch<T>>(), &*facts) };
    let mut value = bindings::rdma_path_hop::default();
    let action = match tracker.next(&facts.into()) {
        Action::Wait | Action::Try(_) => bindings::rdma_path_action_RDMA_PATH_WAIT,
        Action::Readdress(next) => {
            (value.dmac, value.hop_limit) = (next.dst_mac, next.hop_limit);
            bindings::rdma_path_action_RDMA_PATH_READDRESS
        }
        Action::Retarget => bindings::rdma_path_action_RDMA_PATH_RETARGET,
        Action::Tell(news) => {
            value.status = news.map_or_else(|why| why.error().to_errno(), |()| 0);
            bindings::rdma_path_action_RDMA_PATH_TELL
        }
        Action::End => bindings::rdma_path_action_RDMA_PATH_END,
    };
    // SAFETY: The caller vouches for the place.
    unsafe { hop.write(value) };
    rdma_path_action(action)
}

/// # Safety
///
/// `watch` must come from [`watch`] for the same `T`, and not be used again.
unsafe extern "C" fn unwatch<T: Tracker>(watch: *mut bindings::rdma_path_watch) {
    // SAFETY: The caller hands the box back.
    drop(unsafe { KBox::<Watch<T>>::from_raw(watch.cast()) });
}
