// SPDX-License-Identifier: GPL-2.0

//! The netfilter hooks that take an adapter's packets from the host.
//!
//! C header: [`include/linux/netfilter.h`](srctree/include/linux/netfilter.h)

use super::{
    bindings,
    namespace::EngineDevice,
    skb::Skb, //
};
use kernel::{
    error::to_result,
    prelude::*,
    sync::{
        rcu,
        Arc, //
    },
    types::Opaque, //
};
use rdma_support::net::NetDevice;

/// Who gets a packet.
pub(crate) enum Verdict<'a> {
    /// It goes on its way, untouched.
    Host,
    /// This engine does.
    Engine(&'a EngineDevice),
    /// Nobody does.
    Drop,
}

/// A judge of packets. Both methods run in softirq.
pub(crate) trait Demux: Send + Sync + 'static {
    /// Judges a frame that the port has received, before IP has checked it.
    fn ingress(&self, skb: &Skb, rcu: &rcu::Guard) -> Verdict<'_>;

    /// Judges a packet that the host is about to deliver to itself.
    fn local_input(&self, skb: &Skb, device: &NetDevice, rcu: &rcu::Guard) -> Verdict<'_>;
}

/// Hooks on a port's ingress and on its namespace's local input. Dropping them sleeps.
///
/// # Invariants
///
/// `operations` are registered in `net`, with `demux` as their private data. The port is in `net`.
pub(super) struct Hooks<T: Demux> {
    operations: KBox<Opaque<[bindings::nf_hook_ops; HOOKS]>>,
    net: *mut bindings::net,
    _demux: Arc<T>,
}

const HOOKS: usize = 3;

// SAFETY: Any thread may unregister the hooks, and `T` is `Send` and `Sync`.
unsafe impl<T: Demux> Send for Hooks<T> {}

impl<T: Demux> Hooks<T> {
    /// # Safety
    ///
    /// The caller must hold RTNL, with `port` registered, and must drop the hooks no later than
    /// during the port's next `NETDEV_UNREGISTER`.
    pub(super) unsafe fn register(port: &NetDevice, demux: Arc<T>) -> Result<Self> {
        let net = port.net(&rcu::read_lock()).as_raw();
        let private = Arc::as_ptr(&demux).cast_mut().cast();
        let local_input = |family: u32| bindings::nf_hook_ops {
            hook: Some(Self::local_input),
            priv_: private,
            pf: family as u8,
            hooknum: bindings::nf_inet_hooks_NF_INET_LOCAL_IN,
            priority: c_int::MIN,
            ..Default::default()
        };
        let ingress = bindings::nf_hook_ops {
            hook: Some(Self::ingress),
            dev: port.as_raw(),
            priv_: private,
            pf: bindings::NFPROTO_NETDEV as u8,
            hooknum: bindings::nf_dev_hooks_NF_NETDEV_INGRESS,
            // Last, so that the administrator's ingress rules apply.
            priority: c_int::MAX,
            ..Default::default()
        };
        let operations = [
            local_input(bindings::NFPROTO_IPV4),
            local_input(bindings::NFPROTO_IPV6),
            ingress,
        ];
        let operations = KBox::new(Opaque::new(operations), GFP_KERNEL)?;
        // SAFETY: RTNL keeps the port in `net`. The operations and the demux last until a grace
        // period after they are unregistered, here or in `drop`.
        to_result(unsafe {
            bindings::nf_register_net_hooks(net, operations.get().cast(), HOOKS as u32)
        })
        .inspect_err(|_| rcu::synchronize_rcu())?;
        // INVARIANT: Just registered; the caller answers for the port.
        Ok(Self {
            operations,
            net,
            _demux: demux,
        })
    }

    /// # Safety
    ///
    /// Only netfilter may call this, for the ingress hook of a `Hooks<T>`.
    unsafe extern "C" fn ingress(
        demux: *mut c_void,
        skb: *mut bindings::sk_buff,
        _state: *const bindings::nf_hook_state,
    ) -> c_uint {
        // SAFETY: By the invariant this is the demux, which outlasts the call.
        let demux = unsafe { &*demux.cast::<T>() };
        // SAFETY: A hook may take its skb, and at ingress its data starts at the network header.
        let skb = unsafe { Skb::from_raw(skb) };
        let verdict = demux.ingress(&skb, &rcu::read_lock());
        // SAFETY: Ingress hooks run where `netif_receive_skb()` does.
        verdict.carry_out(skb, |skb, engine| unsafe { skb.receive_now(engine) })
    }

    /// # Safety
    ///
    /// Only netfilter may call this, for a local input hook of a `Hooks<T>`.
    unsafe extern "C" fn local_input(
        demux: *mut c_void,
        skb: *mut bindings::sk_buff,
        state: *const bindings::nf_hook_state,
    ) -> c_uint {
        // SAFETY: By the invariant this is the demux, which outlasts the call.
        let demux = unsafe { &*demux.cast::<T>() };
        // SAFETY: A hook may take its skb, and at local input its data starts at the IP header.
        let skb = unsafe { Skb::from_raw(skb) };
        // SAFETY: At local input the state names a device, which RCU keeps valid.
        let device = unsafe { NetDevice::from_raw((*state).in_) };
        let verdict = demux.local_input(&skb, device, &rcu::read_lock());
        verdict.carry_out(skb, Skb::receive_soon)
    }
}

impl Verdict<'_> {
    #[inline]
    fn carry_out(self, skb: Skb, receive: impl FnOnce(Skb, &EngineDevice)) -> c_uint {
        match self {
            Self::Host => {
                skb.into_raw();
                return bindings::NF_ACCEPT;
            }
            Self::Engine(engine) => receive(skb, engine),
            Self::Drop => drop(skb),
        }
        bindings::NF_STOLEN
    }
}

impl<T: Demux> Drop for Hooks<T> {
    fn drop(&mut self) {
        // SAFETY: By the invariant they are registered in `net`, which the port keeps alive.
        unsafe {
            bindings::nf_unregister_net_hooks(self.net, self.operations.get().cast(), HOOKS as u32)
        };
        // SAFETY: It has no requirements.
        unsafe { bindings::synchronize_net() };
    }
}
