// SPDX-License-Identifier: GPL-2.0

//! RDMA devices, and the client that hears of them.
//!
//! C header: [`include/rdma/ib_verbs.h`](srctree/include/rdma/ib_verbs.h)

use core::ptr::{
    self,
    NonNull, //
};

use kernel::{
    error::{
        from_err_ptr,
        from_result,
        to_result, //
    },
    prelude::*,
    types::Opaque, //
};

use super::{
    address::{
        gid_from_raw,
        gid_to_raw, //
    },
    bindings, //
};
use crate::protocol::{
    message::Gid,
    path::Fabric, //
};

/// Tells devices apart. It keeps none alive.
pub(crate) type DeviceKey = usize;

/// A registered device. Its unregistration waits until this is dropped.
///
/// # Invariants
///
/// The pointer holds a reference from `ib_device_try_get()`.
pub(crate) struct Device(NonNull<bindings::ib_device>);

// SAFETY: A device may be used and released from any thread.
unsafe impl Send for Device {}
// SAFETY: The methods read what is constant after registration, or call functions that lock.
unsafe impl Sync for Device {}

impl Device {
    /// Fails if the device has been unregistered.
    ///
    /// # Safety
    ///
    /// `raw` must be null or point to a device that has not been freed.
    pub(super) unsafe fn get(raw: *mut bindings::ib_device) -> Result<Self> {
        let raw = NonNull::new(raw).ok_or(EINVAL)?;
        // SAFETY: The caller vouches for the pointer.
        let registered = unsafe { bindings::ib_device_try_get(raw.as_ptr()) };
        // INVARIANT: The call took a reference if it succeeded.
        registered.then(|| Self(raw)).ok_or(ENODEV)
    }

    pub(super) fn as_raw(&self) -> *mut bindings::ib_device {
        self.0.as_ptr()
    }

    pub(crate) fn key(&self) -> DeviceKey {
        self.as_raw().addr()
    }

    pub(crate) fn node_guid(&self) -> u64 {
        // SAFETY: The device is valid, and the field does not change.
        u64::from_be(unsafe { (*self.as_raw()).node_guid })
    }

    /// The longest that the adapter takes to acknowledge a packet, as an exponent.
    pub(crate) fn ack_delay(&self) -> u8 {
        // SAFETY: The device is valid, and the field does not change.
        unsafe { (*self.as_raw()).attrs.local_ca_ack_delay }
    }

    pub(super) fn capabilities(&self) -> u64 {
        // SAFETY: The device is valid, and the field does not change.
        unsafe { (*self.as_raw()).attrs.device_cap_flags }
    }

    fn ports(&self) -> core::ops::RangeInclusive<u32> {
        // SAFETY: The device is valid.
        let first = unsafe { bindings::rdma_start_port(self.as_raw()) };
        // SAFETY: The device is valid.
        first..=unsafe { bindings::rdma_end_port(self.as_raw()) }
    }

    /// C indexes arrays with port numbers unchecked.
    pub(super) fn check_port(&self, port: u32) -> Result {
        self.ports().contains(&port).then_some(()).ok_or(EINVAL)
    }

    /// Yields the ports that use this connection manager, each with its kind of addressing.
    ///
    /// A RoCE port is given as [`Fabric::RoceV1`]: each packet has a version of its own.
    pub(crate) fn managed_ports(&self) -> impl Iterator<Item = (u32, Fabric)> + '_ {
        self.ports().filter_map(|port| {
            // SAFETY: The device is valid and has this port.
            let (managed, roce, opa) = unsafe {
                (
                    bindings::rdma_cap_ib_cm(self.as_raw(), port),
                    bindings::rdma_protocol_roce(self.as_raw(), port),
                    bindings::rdma_cap_opa_ah(self.as_raw(), port),
                )
            };
            let fabric = match (roce, opa) {
                (true, _) => Fabric::RoceV1,
                (_, true) => Fabric::Opa,
                _ => Fabric::InfiniBand,
            };
            managed.then_some((port, fabric))
        })
    }

    /// Returns the index of `pkey` in the port's table, whatever its membership bit.
    pub(crate) fn find_pkey(&self, port: u32, pkey: u16) -> Result<u16> {
        let mut index = 0;
        // SAFETY: The device is valid, and the call checks the port.
        to_result(unsafe { bindings::ib_find_cached_pkey(self.as_raw(), port, pkey, &mut index) })?;
        Ok(index)
    }

    pub(crate) fn pkey(&self, port: u32, index: u16) -> Result<u16> {
        let mut pkey = 0;
        // SAFETY: The device is valid, and the call checks the port and the index.
        to_result(unsafe {
            bindings::ib_get_cached_pkey(self.as_raw(), port, index.into(), &mut pkey)
        })?;
        Ok(pkey)
    }

    /// Returns the first GID of the port's table.
    pub(crate) fn default_gid(&self, port: u32) -> Result<Gid> {
        let mut gid = bindings::ib_gid::default();
        // SAFETY: The device is valid, and the call checks the port.
        to_result(unsafe { bindings::rdma_query_gid(self.as_raw(), port, 0, &mut gid) })?;
        Ok(gid_from_raw(&gid))
    }

    /// Returns the port that owns `gid`.
    pub(crate) fn find_gid(&self, gid: Gid, fabric: Fabric) -> Result<u32> {
        let kind = match fabric {
            Fabric::InfiniBand | Fabric::Opa => bindings::ib_gid_type_IB_GID_TYPE_IB,
            Fabric::RoceV1 => bindings::ib_gid_type_IB_GID_TYPE_ROCE,
            Fabric::RoceV2 => bindings::ib_gid_type_IB_GID_TYPE_ROCE_UDP_ENCAP,
        };
        let gid = gid_to_raw(gid);
        // SAFETY: The device is valid, and a null netdev matches any.
        let entry = unsafe { bindings::rdma_find_gid(self.as_raw(), &gid, kind, ptr::null_mut()) };
        let entry = from_err_ptr(entry.cast_mut())?;
        // SAFETY: The call returned a reference to the entry.
        let port = unsafe { (*entry).port_num };
        // SAFETY: We own that reference.
        unsafe { bindings::rdma_put_gid_attr(entry) };
        Ok(port)
    }
}

impl Clone for Device {
    fn clone(&self) -> Self {
        // SAFETY: The device is valid.
        unsafe { bindings::ib_device_try_get(self.as_raw()) };
        // INVARIANT: The call cannot fail while `self` holds a reference.
        Self(self.0)
    }
}

impl Drop for Device {
    fn drop(&mut self) {
        // SAFETY: By the invariant, we own a reference.
        unsafe { bindings::ib_device_put(self.as_raw()) };
    }
}

/// Hears of devices. Both calls may sleep.
pub(crate) trait Client {
    fn add(device: &Device) -> Result;

    /// Called if `add` succeeded. Has to drop every [`Device`] that was kept for this device.
    fn remove(device: &Device);
}

/// Keeps a [`Client`] registered. Dropping it removes every device from the client.
///
/// # Invariants
///
/// The client is registered.
pub(crate) struct Registration(Pin<KBox<Opaque<bindings::ib_client>>>);

// SAFETY: A client may be unregistered from any thread.
unsafe impl Send for Registration {}
// SAFETY: It has no methods.
unsafe impl Sync for Registration {}

impl Registration {
    pub(crate) fn new<T: Client>(name: &'static CStr) -> Result<Self> {
        let client = bindings::ib_client {
            name: name.as_char_ptr(),
            add: Some(add::<T>),
            remove: Some(remove::<T>),
            ..Default::default()
        };
        let client = KBox::pin(Opaque::new(client), GFP_KERNEL)?;
        // SAFETY: The client is pinned until `drop` has unregistered it.
        to_result(unsafe { bindings::ib_register_client(client.get()) })?;
        // INVARIANT: Just registered.
        Ok(Self(client))
    }
}

impl Drop for Registration {
    fn drop(&mut self) {
        // SAFETY: By the invariant.
        unsafe { bindings::ib_unregister_client(self.0.get()) };
    }
}

/// # Safety
///
/// Only `ib_core` may call this.
unsafe extern "C" fn add<T: Client>(device: *mut bindings::ib_device) -> c_int {
    from_result(|| {
        // SAFETY: `ib_core` holds a reference during the call.
        T::add(&unsafe { Device::get(device) }?)?;
        Ok(0)
    })
}

/// # Safety
///
/// Only `ib_core` may call this.
unsafe extern "C" fn remove<T: Client>(device: *mut bindings::ib_device, _data: *mut c_void) {
    // SAFETY: `ib_core` holds a reference during the call, so this also cannot fail.
    if let Ok(device) = unsafe { Device::get(device) } {
        T::remove(&device);
    }
}
