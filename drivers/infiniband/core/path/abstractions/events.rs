// SPDX-License-Identifier: GPL-2.0

//! Notice of neighbour, route, rule and nexthop changes, and of ICMP redirects, in every namespace.

use super::bindings;
use crate::protocol::icmp;
use core::{
    marker::PhantomData,
    ptr, //
};
use kernel::{
    error::to_result,
    prelude::*,
    sync::atomic::{
        AtomicFlag,
        Full, //
    },
    types::Opaque, //
};
use rdma_support::net::{
    Neighbour,
    NetDevice,
    NetRef, //
};

/// A receiver of the events. No method may sleep.
pub(crate) trait Listener: 'static {
    /// An entry of ARP or of neighbour discovery has changed, or is being removed.
    fn neighbour_changed(neighbour: &Neighbour);

    /// Some route, rule or nexthop is about to change.
    fn route_changing();

    /// What looks like a redirect has come in, and goes on to the host. It starts at its IP header.
    fn redirected(device: &NetDevice, packet: &[u8]);
}

/// What we keep in each namespace. The namespace core zeroes it.
struct PerNet {
    fib: bindings::notifier_block,
    nexthop: bindings::notifier_block,
    hooks: [bindings::nf_hook_ops; 2],
    hooked: AtomicFlag,
}

struct PerNetId(Opaque<c_uint>);

// SAFETY: The namespace core writes it once, before any reader can run.
unsafe impl Sync for PerNetId {}

static PER_NET_ID: PerNetId = PerNetId(Opaque::new(0));
static REGISTERED: AtomicFlag = AtomicFlag::new(false);

/// # Safety
///
/// `net` must be valid, and a [`Registration`] must exist or be under way.
unsafe fn per_net(net: *const bindings::net) -> *mut PerNet {
    // SAFETY: Registration has set the id.
    let id = unsafe { *PER_NET_ID.0.get() };
    // SAFETY: The namespace is valid and has storage under that id.
    unsafe { bindings::net_generic(net, id) }.cast()
}

/// The one registered [`Listener`]. Creating and dropping it takes RTNL.
///
/// # Invariants
///
/// `pernet` and `netevent` are registered.
pub(crate) struct Registration<T: Listener> {
    pernet: Pin<KBox<Opaque<bindings::pernet_operations>>>,
    netevent: Pin<KBox<Opaque<bindings::notifier_block>>>,
    _listener: PhantomData<fn(T)>,
}

// SAFETY: Any thread may unregister.
unsafe impl<T: Listener> Send for Registration<T> {}
// SAFETY: `watch_redirects` synchronises itself.
unsafe impl<T: Listener> Sync for Registration<T> {}

impl<T: Listener> Registration<T> {
    /// Registers `T`. It works once in the module's life.
    pub(crate) fn new() -> Result<Self> {
        if REGISTERED.xchg(true, Full) {
            return Err(EBUSY);
        }
        let pernet = bindings::pernet_operations {
            init: Some(Self::net_init),
            pre_exit: Some(Self::net_pre_exit),
            id: PER_NET_ID.0.get(),
            size: size_of::<PerNet>(),
            ..Default::default()
        };
        let netevent = bindings::notifier_block {
            notifier_call: Some(Self::on_netevent),
            ..Default::default()
        };
        let pernet = KBox::pin(Opaque::new(pernet), GFP_KERNEL)?;
        let netevent = KBox::pin(Opaque::new(netevent), GFP_KERNEL)?;
        // SAFETY: The operations are pinned, and dropping unregisters them.
        to_result(unsafe { bindings::register_pernet_subsys(pernet.get()) })?;
        // SAFETY: Likewise for the block. It fails only for one that is already registered.
        unsafe { bindings::register_netevent_notifier(netevent.get()) };
        Ok(Self {
            pernet,
            netevent,
            _listener: PhantomData,
        })
    }

    /// Has redirects in `net` reported from now on. Until then its packets pay nothing. May sleep.
    pub(crate) fn watch_redirects(&self, net: &NetRef) -> Result {
        // SAFETY: The reference keeps the namespace alive, and we are the registration.
        let ours = unsafe { per_net(net.as_raw()) };
        // SAFETY: The storage lasts as long as both.
        let (hooked, hooks) = unsafe { (&(*ours).hooked, &raw const (*ours).hooks) };
        if hooked.xchg(true, Full) {
            return Ok(());
        }
        // SAFETY: `net_init` filled in two hooks, and `net_pre_exit` unregisters them.
        to_result(unsafe { bindings::nf_register_net_hooks(net.as_raw(), hooks.cast(), 2) })
            .inspect_err(|_| _ = hooked.xchg(false, Full))
    }

    /// # Safety
    ///
    /// Only the namespace core may call this.
    unsafe extern "C" fn net_init(net: *mut bindings::net) -> c_int {
        let block = || bindings::notifier_block {
            notifier_call: Some(Self::on_route_event),
            ..Default::default()
        };
        let hook = |family: u32| bindings::nf_hook_ops {
            hook: Some(Self::on_local_packet),
            pf: family as u8,
            hooknum: bindings::nf_inet_hooks_NF_INET_LOCAL_IN,
            // After the firewall, which may drop a redirect.
            priority: c_int::MAX - 1,
            ..Default::default()
        };
        let initial = PerNet {
            fib: block(),
            nexthop: block(),
            hooks: [hook(bindings::NFPROTO_IPV4), hook(bindings::NFPROTO_IPV6)],
            hooked: AtomicFlag::new(false),
        };
        // SAFETY: The namespace is valid, and the core has allocated our storage.
        let ours = unsafe { per_net(net) };
        // SAFETY: Nothing else uses the storage yet.
        unsafe { ours.write(initial) };
        // SAFETY: The storage is valid.
        let (fib, nexthop) = unsafe { (&raw mut (*ours).fib, &raw mut (*ours).nexthop) };

        // These fail while routes keep changing, or for lack of memory. Polling then has to do.
        // SAFETY: The block stays in place until `net_pre_exit` has unregistered it.
        unsafe { bindings::register_fib_notifier(net, fib, None, ptr::null_mut()) };
        // SAFETY: As above. RTNL is not held here.
        unsafe { bindings::register_nexthop_notifier(net, nexthop, ptr::null_mut()) };
        0
    }

    /// # Safety
    ///
    /// Only the namespace core may call this, after `net_init`. An RCU grace period
    /// passes before the storage is freed.
    unsafe extern "C" fn net_pre_exit(net: *mut bindings::net) {
        // SAFETY: The namespace is valid, and our storage still exists.
        let ours = unsafe { per_net(net) };
        // SAFETY: The storage is valid.
        if unsafe { &(*ours).hooked }.xchg(false, Full) {
            // SAFETY: The flag says that both hooks are registered.
            unsafe { bindings::nf_unregister_net_hooks(net, (&raw const (*ours).hooks).cast(), 2) };
        }
        // SAFETY: The block is valid, and ignored if it is not registered. RTNL is not held here.
        unsafe { bindings::unregister_nexthop_notifier(net, &raw mut (*ours).nexthop) };
        // SAFETY: The block is valid, and ignored if it is not registered.
        unsafe { bindings::unregister_fib_notifier(net, &raw mut (*ours).fib) };
    }

    /// # Safety
    ///
    /// Only the chain of netevents may call this.
    unsafe extern "C" fn on_netevent(
        _: *mut bindings::notifier_block,
        event: c_ulong,
        subject: *mut c_void,
    ) -> c_int {
        match event.try_into() {
            Ok(bindings::netevent_notif_type_NETEVENT_NEIGH_UPDATE) => {
                // SAFETY: The subject of this event is a neighbour, to which its sender refers.
                unsafe { Neighbour::lend(subject.cast(), T::neighbour_changed) }
            }
            Ok(bindings::netevent_notif_type_NETEVENT_REDIRECT) => T::route_changing(),
            _ => {}
        }
        bindings::NOTIFY_DONE as c_int
    }

    extern "C" fn on_route_event(
        _: *mut bindings::notifier_block,
        _: c_ulong,
        _: *mut c_void,
    ) -> c_int {
        T::route_changing();
        // Anything else could veto the change.
        bindings::NOTIFY_DONE as c_int
    }

    /// # Safety
    ///
    /// Only netfilter may call this, at local input.
    unsafe extern "C" fn on_local_packet(
        _: *mut c_void,
        skb: *mut bindings::sk_buff,
        state: *const bindings::nf_hook_state,
    ) -> c_uint {
        // SAFETY: The buffer is valid, and its data starts with a checked IP header.
        if let Some(packet) = unsafe { copy_redirect(skb) } {
            // SAFETY: At local input there is an input device, and RCU is held.
            T::redirected(unsafe { NetDevice::from_raw((*state).in_) }, &packet);
        }
        bindings::NF_ACCEPT
    }
}

/// Copies a packet whose protocol and ICMP type are those of a redirect.
///
/// # Safety
///
/// `skb` must be valid, and its linear data must start with a whole IP header.
unsafe fn copy_redirect(skb: *const bindings::sk_buff) -> Option<KVec<u8>> {
    // SAFETY: Either IP header is longer than this.
    let (start, len) = unsafe { ((*skb).data.cast::<[u8; 10]>().read(), (*skb).len) };
    let (icmp_offset, redirect) = match (start[0] >> 4, start[6], start[9]) {
        (4, _, icmp::ICMP) => (c_int::from(start[0] & 0xf) * 4, icmp::REDIRECT),
        (6, icmp::ICMPV6, _) => (size_of::<bindings::ipv6hdr>() as c_int, icmp::REDIRECT_V6),
        _ => return None,
    };
    let copy = |offset, to: &mut [u8]| {
        let len = to.len().try_into().ok()?;
        // SAFETY: The buffer is valid, `to` has `len` bytes, and the call checks the range.
        to_result(unsafe { bindings::skb_copy_bits(skb, offset, to.as_mut_ptr().cast(), len) }).ok()
    };
    let mut kind = [0];
    copy(icmp_offset, &mut kind).filter(|()| kind == [redirect])?;
    let len = icmp::MAX_REDIRECT_LEN.min(len.try_into().ok()?);
    let mut packet = KVec::from_elem(0, len, GFP_ATOMIC).ok()?;
    copy(0, &mut packet)?;
    Some(packet)
}

impl<T: Listener> Drop for Registration<T> {
    fn drop(&mut self) {
        // SAFETY: By the invariant, the block is registered.
        unsafe { bindings::unregister_netevent_notifier(self.netevent.get()) };
        // SAFETY: By the invariant, the operations are registered.
        unsafe { bindings::unregister_pernet_subsys(self.pernet.get()) };
    }
}
