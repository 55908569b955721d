// SPDX-License-Identifier: GPL-2.0

//! Questions to the host's stack about its devices, addresses, routes and sockets.

use super::bindings;
use crate::protocol::headers::Tuple;
use core::{
    iter,
    mem::ManuallyDrop,
    net::{
        IpAddr,
        Ipv4Addr,
        Ipv6Addr, //
    },
};
use kernel::{
    error::from_err_ptr,
    prelude::*,
    sync::rcu, //
};
use rdma_support::net::{
    has_ipv6,
    Net,
    NetDevice, //
};

fn in_addr(address: Ipv4Addr) -> u32 {
    address.to_bits().to_be()
}

fn in6_addr(address: Ipv6Addr) -> bindings::in6_addr {
    let mut raw = bindings::in6_addr::default();
    raw.in6_u.u6_addr8 = address.octets();
    raw
}

/// Returns whether a device is an Ethernet one.
pub(crate) fn is_ethernet(device: &NetDevice) -> bool {
    device.link_type() == bindings::ARPHRD_ETHER
}

/// Returns whether a device is its namespace's loopback.
pub(crate) fn is_loopback(device: &NetDevice) -> bool {
    device.link_type() == bindings::ARPHRD_LOOPBACK
}

/// Returns whether a device is in a bond or a team.
///
/// It asks the master, because a bond flags its slave only after it has announced the link.
pub(crate) fn is_bond_slave(device: &NetDevice) -> bool {
    let rcu = rcu::read_lock();
    // SAFETY: The upper device is valid.
    let is_bond = |upper: &NetDevice| unsafe { bindings::netif_is_lag_master(upper.as_raw()) };
    let mut uppers = uppers(device, &rcu);
    uppers.any(is_bond)
}

/// Returns whether a device is in a bridge or an Open vSwitch.
pub(crate) fn is_bridge_port(device: &NetDevice) -> bool {
    // SAFETY: The device is valid.
    unsafe { bindings::netif_is_any_bridge_port(device.as_raw()) }
}

/// Returns the id of a VLAN device.
pub(crate) fn vlan_id(device: &NetDevice) -> Option<u16> {
    // SAFETY: The device is valid.
    let is_vlan = unsafe { bindings::is_vlan_dev(device.as_raw()) };
    // SAFETY: It is a VLAN device.
    is_vlan.then(|| unsafe { bindings::vlan_dev_vlan_id(device.as_raw()) })
}

/// Returns the index of a device's VRF, or zero.
pub(crate) fn vrf_index(device: &NetDevice, _rcu: &rcu::Guard) -> i32 {
    // SAFETY: The device is valid and RCU is held.
    unsafe { bindings::l3mdev_master_ifindex_rcu(device.as_raw()) }
}

/// Yields the devices that are stacked directly on a device.
pub(crate) fn uppers<'a>(
    device: &'a NetDevice,
    _rcu: &'a rcu::Guard,
) -> impl Iterator<Item = &'a NetDevice> {
    // SAFETY: The device is valid.
    let mut position = unsafe { &raw mut (*device.as_raw()).adj_list.upper };
    iter::from_fn(move || {
        // SAFETY: `position` is in the device's list, and RCU has been held since the start.
        let upper =
            unsafe { bindings::netdev_upper_get_next_dev_rcu(device.as_raw(), &mut position) };
        // SAFETY: RCU keeps it valid.
        (!upper.is_null()).then(|| unsafe { NetDevice::from_raw(upper) })
    })
}

/// Finds a device by its index.
#[inline]
pub(crate) fn device<'a>(net: &Net, ifindex: i32, _rcu: &'a rcu::Guard) -> Option<&'a NetDevice> {
    // SAFETY: The namespace is valid and RCU is held.
    let device = unsafe { bindings::dev_get_by_index_rcu(net.as_raw(), ifindex) };
    // SAFETY: RCU keeps it valid.
    (!device.is_null()).then(|| unsafe { NetDevice::from_raw(device) })
}

/// Returns whether an address is assigned to a device and ready for use.
pub(crate) fn has_address(device: &NetDevice, address: IpAddr, rcu: &rcu::Guard) -> bool {
    match address {
        IpAddr::V4(address) => {
            // SAFETY: The device is valid and RCU is held.
            let mut entry = unsafe { bindings::in_dev_first_ifa_rcu(device.as_raw()) };
            // SAFETY: RCU keeps the entry valid, and its address never changes.
            while !entry.is_null() && unsafe { (*entry).ifa_local } != in_addr(address) {
                // SAFETY: As above.
                entry = unsafe { bindings::in_dev_next_ifa_rcu(entry) };
            }
            !entry.is_null()
        }
        IpAddr::V6(_) if !has_ipv6() => false,
        IpAddr::V6(address) => {
            let net = device.net(rcu).as_raw();
            // SAFETY: All three pointers are valid during the call. IPv6 was not turned off at
            // boot, so the namespace has a table of addresses.
            unsafe { bindings::ipv6_chk_addr(net, &in6_addr(address), device.as_raw(), 1) != 0 }
        }
    }
}

/// Returns whether the host has a socket for a segment that arrives on `device`.
pub(crate) fn has_socket(device: &NetDevice, tuple: &Tuple, rcu: &rcu::Guard) -> bool {
    let (net, ifindex) = (device.net(rcu).as_raw(), device.ifindex());
    let (from, to) = (tuple.peer.port().to_be(), tuple.local.port().to_be());
    let sk = match (tuple.peer.ip(), tuple.local.ip()) {
        // SAFETY: The namespace is valid and RCU is held.
        (IpAddr::V4(peer), IpAddr::V4(local)) => unsafe {
            bindings::tcp_lookup4(net, ifindex, in_addr(peer), from, in_addr(local), to)
        },
        // SAFETY: As above, and the addresses outlast the call.
        (IpAddr::V6(peer), IpAddr::V6(local)) => unsafe {
            bindings::tcp_lookup6(net, ifindex, &in6_addr(peer), from, &in6_addr(local), to)
        },
        _ => return false,
    };
    if !sk.is_null() {
        // SAFETY: The lookup gave us a reference.
        unsafe { bindings::sock_gen_put(sk) };
    }
    !sk.is_null()
}

/// Returns whether the current task may bind a port.
pub(crate) fn may_bind(net: &Net, port: u16) -> bool {
    // SAFETY: The namespace is valid.
    let privileged = unsafe { bindings::inet_port_requires_bind_service(net.as_raw(), port) };
    // SAFETY: The namespace is valid, and holds its owner.
    port == 0 || !privileged || unsafe { bindings::net_bind_capable(net.as_raw()) }
}

/// Returns whether the current task has a fatal signal.
pub(crate) fn caller_is_killed() -> bool {
    // SAFETY: It has no requirements.
    unsafe { bindings::current_is_killed() }
}

/// One of the host's output routes, without IPsec.
///
/// # Invariants
///
/// It owns a reference to `dst`, a route of `net`. RCU is held for `'a`.
pub(crate) struct Route<'a> {
    dst: *mut bindings::dst_entry,
    net: &'a Net,
}

impl<'a> Route<'a> {
    /// Finds the route of a connection's segments, out of the device `oif` unless that is zero.
    pub(crate) fn find(
        net: &'a Net,
        oif: i32,
        tuple: &Tuple,
        _rcu: &'a rcu::Guard,
    ) -> Result<Self> {
        let (from, to) = (tuple.local.port().to_be(), tuple.peer.port().to_be());
        let raw = net.as_raw();
        let dst = from_err_ptr(match (tuple.local.ip(), tuple.peer.ip()) {
            // SAFETY: The namespace is valid.
            (IpAddr::V4(local), IpAddr::V4(peer)) => unsafe {
                bindings::tcp_route4(raw, oif, in_addr(local), from, in_addr(peer), to)
            },
            // SAFETY: The namespace is valid, and the addresses outlast the call.
            (IpAddr::V6(local), IpAddr::V6(peer)) => unsafe {
                bindings::tcp_route6(raw, oif, &in6_addr(local), from, &in6_addr(peer), to)
            },
            _ => return Err(EINVAL),
        })?;
        // INVARIANT: The lookup gave us a reference.
        let route = Self { dst, net };
        // SAFETY: The route is valid.
        match unsafe { bindings::dst_has_xfrm(dst) } {
            true => Err(EOPNOTSUPP),
            false => Ok(route),
        }
    }

    /// Returns the device that the route leaves by.
    pub(crate) fn device(&self) -> &'a NetDevice {
        // SAFETY: The route is valid and RCU is held.
        let device = unsafe { bindings::dst_dev_rcu(self.dst) };
        // SAFETY: A route always has a device, which RCU keeps valid.
        unsafe { NetDevice::from_raw(device) }
    }

    pub(super) fn net(&self) -> &'a Net {
        self.net
    }

    pub(super) fn into_raw(self) -> *mut bindings::dst_entry {
        ManuallyDrop::new(self).dst
    }
}

impl Drop for Route<'_> {
    fn drop(&mut self) {
        // SAFETY: By the invariant, we own a reference.
        unsafe { bindings::dst_release(self.dst) };
    }
}
