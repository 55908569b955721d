// SPDX-License-Identifier: GPL-2.0

//! Netfilter hooks at a device's ingress, and at a namespace's prerouting and local input.
//!
//! Netfilter wants a hook removed before its device or its namespace goes. This module sees to that
//! for every [`Registration`], so one may be dropped at any time.
//!
//! C header: [`include/linux/netfilter.h`](srctree/include/linux/netfilter.h)

use super::{
    notifier::{
        self,
        Event, //
    },
    pernet::{
        self,
        PerNet, //
    },
    Net,
    NetDevice,
    NetRef,
    Packet, //
};
use crate::{
    bindings,
    global::{
        Global,
        Installed, //
    },
    prelude::*, //
};
use core::{
    any::TypeId,
    cell::Cell,
    mem::ManuallyDrop,
    ops::Deref,
    ptr,
    slice, //
};
use kernel::{
    error::to_result,
    types::Opaque, //
};

/// The priority before all others.
pub const FIRST: i32 = i32::MIN;
/// The highest priority. Hooks that had it earlier still come later, and so does the one with
/// which connection tracking confirms a connection.
pub const LAST: i32 = i32::MAX;

/// The function to which a packet goes once the hooks have accepted it: netfilter's `okfn`.
pub type Continuation = Option<
    unsafe extern "C" fn(*mut bindings::net, *mut bindings::sock, *mut bindings::sk_buff) -> c_int,
>;

/// Looks at packets, in softirq.
pub trait Hook: Send + Sync + 'static {
    /// The hook is left out for packets with this continuation. A driver that runs the hooks by
    /// itself names its own here.
    const UNLESS_RUN_FOR: Continuation = None;

    /// The packet goes on its way unless it is stolen.
    fn inspect<'a>(&'a self, packet: Intercepted<'a>, rcu: &'a rcu::Guard);
}

/// A packet at a hook.
///
/// # Invariants
///
/// `state` is that of the running hook, whose private data is `hook`. The skb is netfilter's until
/// `stolen` is set.
pub struct Intercepted<'a> {
    skb: ManuallyDrop<Packet<'a>>,
    state: &'a bindings::nf_hook_state,
    hook: *mut c_void,
    stolen: &'a Cell<bool>,
}

impl<'a> Deref for Intercepted<'a> {
    type Target = Packet<'a>;

    #[inline]
    fn deref(&self) -> &Packet<'a> {
        &self.skb
    }
}

impl<'a> Intercepted<'a> {
    /// Returns where the packet is.
    #[inline]
    pub fn state(&self) -> &'a bindings::nf_hook_state {
        self.state
    }

    /// Takes the packet from the stack.
    #[inline]
    pub fn steal(self) -> Packet<'a> {
        self.stolen.set(true);
        ManuallyDrop::into_inner(self.skb)
    }

    /// Returns this hook's list, the index of the next hook there, and whether there is one.
    ///
    /// The result is `None` at a device's ingress, and while this hook is being removed.
    #[inline(always)]
    pub fn next_hook(
        &self,
        rcu: &rcu::Guard,
    ) -> Option<(*const bindings::nf_hook_entries, usize, bool)> {
        // SAFETY: Netfilter keeps the state's namespace valid during the hook.
        let net = unsafe { Net::from_raw(self.state.net) };
        let list = hook_list(net, self.state.pf.into(), self.state.hook.into(), rcu);
        // SAFETY: The list was read in this RCU read section.
        let hooks = unsafe { entries(list, rcu) };
        let next = hooks.iter().rposition(|entry| entry.priv_ == self.hook)? + 1;
        Some((list, next, next < hooks.len()))
    }
}

/// Returns the hooks of one of the IP layer's families and points, or null. RCU keeps them.
#[inline]
pub fn hook_list(
    net: &Net,
    family: u32,
    point: u32,
    _rcu: &rcu::Guard,
) -> *const bindings::nf_hook_entries {
    if point >= bindings::nf_inet_hooks_NF_INET_NUMHOOKS {
        return ptr::null();
    }
    // SAFETY: The borrow keeps the namespace valid, the index is checked above, and netfilter
    // publishes its lists by RCU.
    unsafe {
        match family {
            bindings::NFPROTO_IPV4 => read_once!((*net.as_raw()).nf.hooks_ipv4[point as usize]),
            bindings::NFPROTO_IPV6 => read_once!((*net.as_raw()).nf.hooks_ipv6[point as usize]),
            _ => ptr::null(),
        }
    }
}

/// # Safety
///
/// `list` must be null, or a list of hooks that was read in the read section of `_rcu`.
#[inline]
unsafe fn entries(
    list: *const bindings::nf_hook_entries,
    _rcu: &rcu::Guard,
) -> &[bindings::nf_hook_entry] {
    if list.is_null() {
        return &[];
    }
    // SAFETY: RCU keeps the list, which has that many entries.
    unsafe {
        let first = (&raw const (*list).hooks).cast();
        slice::from_raw_parts(first, (*list).num_hook_entries.into())
    }
}

/// Returns whether an `A` and a `B` are the only hooks in `list`.
///
/// # Safety
///
/// `list` must be null, or a list of hooks that was read in the read section of `rcu`.
#[inline]
pub unsafe fn has_only<A: Hook, B: Hook>(
    list: *const bindings::nf_hook_entries,
    rcu: &rcu::Guard,
) -> bool {
    // SAFETY: The caller guarantees the list.
    matches!(unsafe { entries(list, rcu) }, [a, b] if is_of::<A>(a) && is_of::<B>(b))
}

/// Returns whether an entry has the code that calls a hook of type `T`.
#[inline]
fn is_of<T: Hook>(entry: &bindings::nf_hook_entry) -> bool {
    let ours = inspect::<T> as unsafe extern "C" fn(_, _, _) -> _;
    entry.hook.is_some_and(|hook| ptr::fn_addr_eq(hook, ours))
}

/// Finds the hook of type `T` at a namespace's local input.
pub fn find_at_local_input<'a, T: Hook>(net: &Net, rcu: &'a rcu::Guard) -> Option<&'a T> {
    let point = bindings::nf_inet_hooks_NF_INET_LOCAL_IN;
    // SAFETY: The list is read in this RCU read section.
    let hooked = unsafe { entries(hook_list(net, bindings::NFPROTO_IPV4, point, rcu), rcu) }
        .iter()
        .filter(|entry| is_of::<T>(entry))
        // SAFETY: Entries with such a function have a `Hooked`, which outlasts this read section.
        .map(|entry| unsafe { &*entry.priv_.cast::<Hooked>() })
        .find(|hooked| hooked.kind == TypeId::of::<T>())?;
    // SAFETY: `Registration::new` took `kind` from the type of this hook.
    Some(unsafe { &*Arc::as_ptr(&hooked.hook).cast::<T>() })
}

/// The hooks of one [`Registration`], and their private data.
struct Hooked {
    hook: Arc<dyn Send + Sync>,
    kind: TypeId,
    operations: Opaque<[bindings::nf_hook_ops; 2]>,
    count: u32,
    net: *mut bindings::net,
    /// Null in the IP layer.
    device: *mut bindings::net_device,
}

// SAFETY: Any thread may unregister hooks, and `Hook` is `Send` and `Sync`.
unsafe impl Send for Hooked {}
// SAFETY: The operations are written before they are shared, and then only by netfilter.
unsafe impl Sync for Hooked {}

/// The hooks that are registered.
///
/// # Invariants
///
/// The operations of each entry are registered in its namespace, whose exit has not begun. Its
/// device, if it has one, is registered there.
#[pin_data]
struct Registered {
    #[pin]
    list: Mutex<KVec<Arc<Hooked>>>,
}

static REGISTERED: Global<Registered> = Global::new();

fn unregister_if(matches: impl Fn(&Hooked) -> bool) {
    let Some(registered) = REGISTERED.get() else {
        return;
    };
    // No reference that is dropped here is the last: a registration outlives its entry.
    registered.list.lock().retain(|hooked| {
        let is_due = matches(hooked);
        if is_due {
            let operations = hooked.operations.get().cast();
            // SAFETY: An entry is listed only while it is registered in a namespace that has not
            // begun to exit, and we hold the list's lock.
            unsafe { bindings::nf_unregister_net_hooks(hooked.net, operations, hooked.count) };
        }
        !is_due
    });
}

/// Keeps a [`Hook`] in place until it is dropped, or its device or its namespace goes.
///
/// Making and dropping it sleep. Once it is dropped, no call of the hook is running.
///
/// # Examples
///
/// ```
/// use kernel::{prelude::*, sync::{rcu, Arc}};
/// use rdma_support::net::{netfilter::*, NetDevice};
///
/// struct DropTagged;
///
/// impl Hook for DropTagged {
///     fn inspect<'a>(&'a self, packet: Intercepted<'a>, _rcu: &'a rcu::Guard) {
///         if packet.vlan_id() != 0 {
///             drop(packet.steal());
///         }
///     }
/// }
///
/// fn attach(device: &NetDevice) -> Result<Registration> {
///     Registration::at_ingress(device, FIRST, Arc::new(DropTagged, GFP_KERNEL)?)
/// }
/// ```
pub struct Registration(Arc<Hooked>);

impl Registration {
    const IP: [u32; 2] = [bindings::NFPROTO_IPV4, bindings::NFPROTO_IPV6];

    /// Hooks the local input of IPv4 and IPv6.
    pub fn at_local_input<T: Hook>(net: &NetRef, priority: i32, hook: Arc<T>) -> Result<Self> {
        let point = bindings::nf_inet_hooks_NF_INET_LOCAL_IN;
        Self::new(net, None, &Self::IP, point, priority, hook)
    }

    /// Hooks the prerouting of IPv4 and IPv6.
    pub fn at_prerouting<T: Hook>(net: &NetRef, priority: i32, hook: Arc<T>) -> Result<Self> {
        let point = bindings::nf_inet_hooks_NF_INET_PRE_ROUTING;
        Self::new(net, None, &Self::IP, point, priority, hook)
    }

    /// Hooks a device's ingress, which comes after tc and before VLANs and IP.
    pub fn at_ingress<T: Hook>(device: &NetDevice, priority: i32, hook: Arc<T>) -> Result<Self> {
        let net = device.net(&rcu::read_lock()).try_hold().ok_or(ENODEV)?;
        let family = bindings::NFPROTO_NETDEV;
        let point = bindings::nf_dev_hooks_NF_NETDEV_INGRESS;
        Self::new(&net, Some(device), &[family], point, priority, hook)
    }

    fn new<T: Hook>(
        net: &NetRef,
        on: Option<&NetDevice>,
        families: &[u32],
        hooknum: u32,
        priority: i32,
        hook: Arc<T>,
    ) -> Result<Self> {
        let device = on.map_or(ptr::null_mut(), NetDevice::as_raw);
        let hooked = Hooked {
            hook,
            kind: TypeId::of::<T>(),
            operations: Opaque::zeroed(),
            count: families.len() as u32,
            net: net.as_raw(),
            device,
        };
        // From here on an error waits for a grace period, as one family's hook may have run.
        let this = Self(Arc::new(hooked, GFP_KERNEL)?);
        // SAFETY: The operations are zeroed, which is valid, and nobody else knows them yet.
        let operations = unsafe { &mut *this.0.operations.get() };
        for (operation, family) in operations.iter_mut().zip(families) {
            *operation = bindings::nf_hook_ops {
                hook: Some(inspect::<T>),
                dev: device,
                priv_: Arc::as_ptr(&this.0).cast_mut().cast(),
                pf: *family as u8,
                hooknum,
                priority,
                ..Default::default()
            };
        }
        let registered = REGISTERED.get().ok_or(ENODEV)?;
        let outcome = registered.add(&this.0, on);
        outcome.map(|()| this)
    }
}

impl Registered {
    /// The caller holds the namespace.
    fn add(&self, hooked: &Arc<Hooked>, device: Option<&NetDevice>) -> Result {
        let mut list = self.list.lock();
        // A hook that is added after `DeviceReaper` has run would outlive its device. The core marks
        // the device before it calls the reaper, which takes this lock. So either we see the mark,
        // or the reaper sees our entry. Netfilter itself refuses a device that has finished moving.
        if device.is_some_and(|device| !device.is_registered() || device.is_moving()) {
            return Err(ENODEV);
        }
        list.reserve(1, GFP_KERNEL)?;
        let operations = hooked.operations.get().cast();
        // SAFETY: The namespace is alive. The operations and their private data last until a grace
        // period after they are unregistered, as the registration's drop waits for that.
        to_result(unsafe {
            bindings::nf_register_net_hooks(hooked.net, operations, hooked.count)
        })?;
        // INVARIANT: `Reaper` removes the entry before its device or its namespace goes.
        Ok(list.push(hooked.clone(), GFP_KERNEL)?)
    }
}

impl Drop for Registration {
    fn drop(&mut self) {
        unregister_if(|hooked| ptr::eq(hooked, &*self.0));
        // SAFETY: The call has no requirements.
        unsafe { bindings::synchronize_net() };
    }
}

/// # Safety
///
/// Only netfilter may call this, for a [`Registration`] of a `T`.
#[inline(never)]
unsafe extern "C" fn inspect<T: Hook>(
    hook: *mut c_void,
    skb: *mut bindings::sk_buff,
    state: *const bindings::nf_hook_state,
) -> c_uint {
    // SAFETY: Netfilter keeps the state during the call.
    let state = unsafe { &*state };
    if Option::zip(T::UNLESS_RUN_FOR, state.okfn).is_some_and(|(a, b)| ptr::fn_addr_eq(a, b)) {
        return bindings::NF_ACCEPT;
    }
    // After NFQUEUE, some kernels run the remaining hooks in the task that has given the verdict.
    let _bh = crate::sync::ensure_bh_disabled();
    let (rcu, stolen) = (rcu::read_lock(), Cell::new(false));
    // SAFETY: The registration keeps its private data, which has a `T`, for a grace period after
    // the hook's removal.
    let ours = unsafe { &*Arc::as_ptr(&(*hook.cast::<Hooked>()).hook).cast::<T>() };
    // INVARIANT: These are the call's own arguments.
    let packet = Intercepted {
        // SAFETY: A hook may take its skb. Softirqs are off, and at all of our points the skb has a
        // device, and its data starts at the network header.
        skb: ManuallyDrop::new(unsafe { Packet::from_raw(skb, &rcu) }),
        state,
        hook,
        stolen: &stolen,
    };
    ours.inspect(packet, &rcu);
    match stolen.get() {
        true => bindings::NF_STOLEN,
        false => bindings::NF_ACCEPT,
    }
}

struct DeviceReaper;

impl notifier::Listener for DeviceReaper {
    fn device_changed(&self, device: &NetDevice, event: Event) {
        if event == Event::Unregister {
            unregister_if(|hooked| hooked.device == device.as_raw());
        }
    }
}

/// Removes a namespace's hooks when it is dropped. It has the namespace's address.
struct NetReaper(usize);

impl PerNet for NetReaper {
    fn id() -> &'static pernet::Id {
        static ID: pernet::Id = pernet::Id::new();
        &ID
    }

    unsafe fn new(net: &Net) -> impl PinInit<Self, Error> {
        Ok(Self(net.as_raw().addr()))
    }
}

impl Drop for NetReaper {
    fn drop(&mut self) {
        unregister_if(|hooked| hooked.net.addr() == self.0);
    }
}

/// Removes the hooks of devices and namespaces that are going.
pub(crate) struct Reaper {
    _namespaces: pernet::Registration,
    _devices: Pin<KBox<notifier::Registration<DeviceReaper>>>,
    _registered: Installed<Registered>,
}

impl Reaper {
    /// Keep the result until the module's exit, when no registration is left.
    pub(crate) fn new() -> Result<Self> {
        let registered = pin_init!(Registered { list <- new_mutex!(KVec::new()) });
        Ok(Self {
            _registered: REGISTERED.install(Arc::pin_init(registered, GFP_KERNEL)?)?,
            _devices: KBox::pin_init(notifier::Registration::devices(DeviceReaper), GFP_KERNEL)?,
            _namespaces: pernet::Registration::new::<NetReaper>()?,
        })
    }
}
