// SPDX-License-Identifier: GPL-2.0

//! An engine's private network namespace, and the one device in it.

use super::{
    attachment::Rtnl,
    bindings,
    skb::Skb,
    socket::Socket, //
};
use crate::protocol::{
    limits::MAX_TIME_WAIT,
    rtnetlink::{
        Family,
        Request, //
    },
};
use core::{
    ops::Deref,
    ptr::NonNull, //
};
use kernel::{
    error::{
        from_err_ptr,
        to_result, //
    },
    prelude::*,
    sync::{
        rcu,
        Arc, //
    },
};
use rdma_support::net::{
    Net,
    NetDevice,
    NetRef, //
};

const DEVICE_NAME: &CStr = c"engine";

/// The device of an engine. What it receives goes to the engine's TCP.
#[repr(transparent)]
pub(crate) struct EngineDevice(NetDevice);

impl EngineDevice {
    /// # Safety
    ///
    /// `raw` must be an engine's device, valid for `'a`.
    unsafe fn from_raw<'a>(raw: *mut bindings::net_device) -> &'a Self {
        // SAFETY: The caller keeps it valid, and both wrappers are transparent.
        unsafe { &*raw.cast() }
    }
}

impl Deref for EngineDevice {
    type Target = NetDevice;

    fn deref(&self) -> &NetDevice {
        &self.0
    }
}

/// The far side of an [`EngineDevice`].
pub(crate) trait Transmit: Send + Sync + 'static {
    /// Takes an IP packet that the engine sends. Softirqs are off, and a socket may be locked.
    fn transmit(&self, skb: Skb, device: &EngineDevice, rcu: &rcu::Guard);
}

/// A new namespace, tuned for an engine, with nothing in it yet.
pub(crate) struct EngineNet(NetRef);

impl EngineNet {
    /// It sleeps while any module adds or removes per-namespace state.
    pub(crate) fn new() -> Result<Self> {
        // SAFETY: Both namespaces are static.
        let raw = from_err_ptr(unsafe {
            bindings::copy_net_ns(
                bindings::CLONE_NEWNET.into(),
                &raw mut bindings::init_user_ns,
                Net::initial().as_raw(),
            )
        })?;
        // SAFETY: The namespace is alive. It has no socket, and no process can reach its sysctls.
        unsafe { bindings::ferrule_engine_tune(raw, MAX_TIME_WAIT as c_int) };
        let raw = NonNull::new(raw).ok_or(ENOMEM)?;
        // SAFETY: We own the reference that the namespace was made with.
        Ok(Self(unsafe { NetRef::from_raw(raw) }))
    }
}

/// A namespace in which Linux's TCP runs for one adapter. Making and dropping it take RTNL.
///
/// # Invariants
///
/// `device` is ours and is registered in `net`. Its private data is a pointer to `wire`'s value.
pub(crate) struct Namespace<T: Transmit> {
    device: NonNull<bindings::net_device>,
    net: NetRef,
    wire: Arc<T>,
}

// SAFETY: Any thread may use or unregister the device, and `T` is `Send` and `Sync`.
unsafe impl<T: Transmit> Send for Namespace<T> {}
// SAFETY: As above.
unsafe impl<T: Transmit> Sync for Namespace<T> {}

impl<T: Transmit> Namespace<T> {
    const OPERATIONS: &'static bindings::net_device_ops = &bindings::net_device_ops {
        ndo_start_xmit: Some(Self::start_xmit),
        ..pin_init::zeroed()
    };

    /// Sends all of a namespace's packets to `wire`. The caller needs `CAP_NET_ADMIN`.
    pub(crate) fn new(EngineNet(net): EngineNet, wire: Arc<T>) -> Result<Self> {
        // SAFETY: The name is a C string, and the setup function fits.
        let device = NonNull::new(unsafe {
            bindings::alloc_netdev_mqs(
                size_of::<*const T>() as c_int,
                DEVICE_NAME.as_char_ptr(),
                bindings::NET_NAME_PREDICTABLE as u8,
                Some(bindings::ferrule_engine_setup),
                1,
                1,
            )
        })
        .ok_or(ENOMEM)?;
        let raw = device.as_ptr();
        // SAFETY: Nobody else knows the device yet, and its private data has room for a pointer.
        unsafe {
            (*raw).netdev_ops = Self::OPERATIONS;
            bindings::netdev_priv(raw)
                .cast::<*const T>()
                .write(Arc::as_ptr(&wire));
            bindings::dev_net_set(raw, net.as_raw());
        }
        // SAFETY: The device is set up, and `drop` unregisters it before `wire` and `net` go.
        to_result(unsafe { bindings::register_netdev(raw) })
            // SAFETY: The device is ours and not registered.
            .inspect_err(|_| unsafe { bindings::free_netdev(raw) })?;
        // INVARIANT: Established above.
        let namespace = Self { device, net, wire };
        namespace.route()?;
        Ok(namespace)
    }

    fn route(&self) -> Result {
        let (rtnetlink, ifindex) = (Socket::rtnetlink(&self.net)?, self.device().ifindex());
        let route = |family| {
            Request::routing(family, ifindex, DEVICE_NAME.to_bytes_with_nul())
                .iter()
                .try_for_each(|request| rtnetlink.ask(request))
        };
        rtnetlink.ask(&Request::link_up(ifindex))?;
        route(Family::V4)?;
        // The host may have been booted with IPv6 off.
        route(Family::V6).or_else(|error| match error {
            EOPNOTSUPP | EACCES => Ok(()),
            _ => Err(error),
        })
    }

    /// Returns the namespace.
    pub(crate) fn net(&self) -> &Net {
        &self.net
    }

    /// Returns what the packets go to.
    #[inline]
    pub(crate) fn wire(&self) -> &T {
        &self.wire
    }

    /// Returns the device.
    #[inline]
    pub(crate) fn device(&self) -> &EngineDevice {
        // SAFETY: By the invariant, it lasts as long as we do.
        unsafe { EngineDevice::from_raw(self.device.as_ptr()) }
    }

    /// Sets the device's MTU, as far as IPv6 allows.
    pub(crate) fn set_mtu(&self, mtu: u32, _rtnl: &Rtnl) -> Result {
        let mtu = mtu.clamp(bindings::IPV6_MIN_MTU, bindings::ETH_MAX_MTU) as c_int;
        // SAFETY: The device is registered, and RTNL is held.
        to_result(unsafe { bindings::dev_set_mtu(self.device.as_ptr(), mtu) })
    }

    /// Returns the counters named in [`TCP_COUNTERS`].
    pub(crate) fn tcp_counters(&self) -> [u64; TCP_COUNTERS.len()] {
        // SAFETY: The namespace is alive, and each field below is one of this table's.
        let tcp = |field| unsafe { bindings::tcp_mib_sum(self.net.as_raw(), field) };
        // SAFETY: As above.
        let extended = |field| unsafe { bindings::net_mib_sum(self.net.as_raw(), field) };
        [
            tcp(bindings::MIB_IN_SEGS),
            tcp(bindings::MIB_OUT_SEGS),
            tcp(bindings::MIB_RETRANS_SEGS),
            extended(bindings::MIB_SYN_COOKIES),
            extended(bindings::MIB_LISTEN_DROPS),
            extended(bindings::MIB_TIME_WAIT_OVERFLOW),
        ]
    }

    /// # Safety
    ///
    /// Only the stack may call this, for the device of a `Namespace<T>`.
    unsafe extern "C" fn start_xmit(
        skb: *mut bindings::sk_buff,
        device: *mut bindings::net_device,
    ) -> bindings::netdev_tx_t {
        // SAFETY: By the invariant the private data points to the wire, which outlasts the device.
        let wire = unsafe { &*bindings::netdev_priv(device).cast::<*const T>().read() };
        // SAFETY: The skb is ours now. The device has no link header, so IP's comes first.
        let skb = unsafe { Skb::from_raw(skb) };
        // SAFETY: The device is an engine's, and valid during the call.
        let device = unsafe { EngineDevice::from_raw(device) };
        wire.transmit(skb, device, &rcu::read_lock());
        bindings::netdev_tx_NETDEV_TX_OK
    }
}

impl<T: Transmit> Drop for Namespace<T> {
    fn drop(&mut self) {
        // SAFETY: By the invariant, the device is ours and registered.
        unsafe { bindings::unregister_netdev(self.device.as_ptr()) };
        // SAFETY: Unregistering waited for its last user.
        unsafe { bindings::free_netdev(self.device.as_ptr()) };
    }
}

/// The names of the counters that the engine's TCP keeps itself.
pub(crate) const TCP_COUNTERS: [&CStr; 6] = [
    c"tcp_in_segs",
    c"tcp_out_segs",
    c"tcp_retransmits",
    c"tcp_syn_cookies",
    c"tcp_listen_drops",
    c"tcp_time_wait_overflows",
];
