// SPDX-License-Identifier: GPL-2.0

//! Network devices.
//!
//! C header: [`include/linux/netdevice.h`](srctree/include/linux/netdevice.h)

use super::{
    MacAddr,
    Net, //
};
use crate::abstractions::bindings;
use core::ptr::NonNull;
use kernel::{
    fmt,
    prelude::*,
    sync::{
        aref::AlwaysRefCounted,
        rcu, //
    },
    types::Opaque, //
};

/// A network device. It prints as its name.
///
/// An `ARef<NetDevice>` blocks the device's removal, so drop it on
/// [`Event::Unregister`](super::notifier::Event::Unregister). The getters take no lock, as in C's
/// data path: each gives a snapshot, and a notifier event follows any change.
#[repr(transparent)]
pub struct NetDevice(Opaque<bindings::net_device>);

// SAFETY: A device may be used from any thread.
unsafe impl Send for NetDevice {}
// SAFETY: The methods below only read, as lockless C code does.
unsafe impl Sync for NetDevice {}

// SAFETY: A device is not freed while it is held.
unsafe impl AlwaysRefCounted for NetDevice {
    #[inline]
    fn inc_ref(&self) {
        // SAFETY: The borrow keeps the device valid.
        unsafe { bindings::dev_hold(self.as_raw()) };
    }

    #[inline]
    unsafe fn dec_ref(device: NonNull<Self>) {
        // SAFETY: The caller gives up a reference.
        unsafe { bindings::dev_put(device.as_ptr().cast()) };
    }
}

impl NetDevice {
    /// Borrows a device.
    ///
    /// # Safety
    ///
    /// A reference, RCU or RTNL must keep `raw` valid for `'a`.
    #[inline]
    pub unsafe fn from_raw<'a>(raw: *const bindings::net_device) -> &'a Self {
        // SAFETY: The caller keeps it valid, and `Self` is transparent.
        unsafe { &*raw.cast() }
    }

    /// Returns the C object.
    #[inline]
    pub fn as_raw(&self) -> *mut bindings::net_device {
        self.0.get()
    }

    /// Returns the device's present namespace.
    #[inline]
    pub fn net<'a>(&'a self, _rcu: &'a rcu::Guard) -> &'a Net {
        // SAFETY: The device is valid and RCU is held.
        let net = unsafe { bindings::dev_net_rcu(self.as_raw()) };
        // SAFETY: A namespace is freed a grace period after its last device has left.
        unsafe { Net::from_raw(net) }
    }

    /// Returns the interface index.
    #[inline]
    pub fn ifindex(&self) -> i32 {
        // SAFETY: The device is valid. This is `READ_ONCE`.
        unsafe { (&raw const (*self.as_raw()).ifindex).read_volatile() }
    }

    /// Returns the MTU.
    #[inline]
    pub fn mtu(&self) -> u32 {
        // SAFETY: The device is valid. This is `READ_ONCE`.
        unsafe { (&raw const (*self.as_raw()).mtu).read_volatile() }
    }

    /// Returns the link type, one of `ARPHRD_*`.
    pub fn link_type(&self) -> u32 {
        // SAFETY: The device is valid. This is `READ_ONCE`.
        unsafe { (&raw const (*self.as_raw()).type_).read_volatile() }.into()
    }

    /// Returns the address of an Ethernet device.
    pub fn mac(&self) -> Option<MacAddr> {
        if self.link_type() != bindings::ARPHRD_ETHER {
            return None;
        }
        // SAFETY: The device is valid, and `dev_addr` points to `MAX_ADDR_LEN` bytes of its own.
        Some(unsafe { (*self.as_raw()).dev_addr.cast::<MacAddr>().read_volatile() })
    }

    /// Returns whether the device's removal has yet to begin. Only RTNL keeps that true.
    pub fn is_registered(&self) -> bool {
        // SAFETY: The device is valid.
        unsafe { bindings::netif_is_registered(self.as_raw()) }
    }

    /// Returns whether the device is up and has a carrier.
    pub fn is_active(&self) -> bool {
        // SAFETY: The device is valid.
        let running = unsafe { bindings::netif_running(self.as_raw()) };
        // SAFETY: The device is valid.
        running && unsafe { bindings::netif_carrier_ok(self.as_raw()) }
    }
}

impl fmt::Display for NetDevice {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        // SAFETY: The device is valid. A rename can only garble the copy.
        let name = unsafe { (&raw const (*self.as_raw()).name).read_volatile() };
        fmt::Display::fmt(CStr::from_bytes_until_nul(&name).unwrap_or_default(), out)
    }
}
