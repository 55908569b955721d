// SPDX-License-Identifier: GPL-2.0

//! Network devices.
//!
//! C header: [`include/linux/netdevice.h`](srctree/include/linux/netdevice.h)

use super::{
    address::{
        from_in6_addr,
        in6_addr,
        in_addr, //
    },
    has_ipv6,
    MacAddr,
    Net, //
};
use crate::{
    bindings,
    prelude::*, //
};
use core::{
    iter,
    net::{
        IpAddr,
        Ipv4Addr,
        Ipv6Addr, //
    },
    ptr::NonNull, //
};
use kernel::{
    fmt,
    sync::aref::AlwaysRefCounted,
    types::Opaque, //
};

/// Reads a field that C's data path also reads without a lock.
macro_rules! get {
    ($device:expr, $field:ident) => {{
        let device = $device.as_raw();
        // SAFETY: Whoever lent the `NetDevice` keeps it valid, and the read is a `READ_ONCE()`.
        unsafe { read_once!((*device).$field) }
    }};
}

/// A network device. It prints as its name.
///
/// An `ARef<NetDevice>` blocks the device's removal, so drop it on
/// [`Event::Unregister`](super::notifier::Event::Unregister). The getters take no lock, as in C's
/// data path: each gives a snapshot, and a notifier event follows any change.
///
/// # Invariants
///
/// A reference, RCU or RTNL keeps the device valid while it is borrowed.
///
/// # Examples
///
/// ```
/// use kernel::sync::{aref::ARef, rcu};
/// use rdma_support::net::{Net, NetDevice};
///
/// fn hold_if_active(net: &Net, ifindex: i32) -> Option<ARef<NetDevice>> {
///     let rcu = rcu::read_lock();
///     net.device(ifindex, &rcu).filter(|it| it.is_active()).map(ARef::from)
/// }
/// ```
#[repr(transparent)]
pub struct NetDevice(Opaque<bindings::net_device>);

// SAFETY: A device belongs to no thread, and any CPU may drop a reference to it.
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
        get!(self, ifindex)
    }

    /// Returns the name, padded with zeros. Without RTNL, a rename can garble it.
    pub fn name(&self) -> [u8; bindings::IFNAMSIZ as usize] {
        let mut name = get!(self, name);
        // A rename leaves the end of a longer name in place.
        let tail = name.iter_mut().skip_while(|it| **it != 0);
        tail.for_each(|it| *it = 0);
        name
    }

    /// Returns the MTU.
    #[inline]
    pub fn mtu(&self) -> u32 {
        get!(self, mtu)
    }

    /// Returns whether it is an Ethernet device.
    #[inline]
    pub fn is_ethernet(&self) -> bool {
        u32::from(get!(self, type_)) == bindings::ARPHRD_ETHER
    }

    /// Returns whether it is its namespace's loopback device.
    pub fn is_loopback(&self) -> bool {
        u32::from(get!(self, type_)) == bindings::ARPHRD_LOOPBACK
    }

    /// Returns whether it is an IPoIB device.
    pub fn is_infiniband(&self) -> bool {
        u32::from(get!(self, type_)) == bindings::ARPHRD_INFINIBAND
    }

    /// Returns whether it is in a bond or a team.
    ///
    /// It asks the master, because a bond flags its slave only after it has announced the link.
    pub fn is_bond_slave(&self) -> bool {
        let rcu = rcu::read_lock();
        let mut uppers = self.uppers(&rcu);
        // SAFETY: RCU keeps the upper device valid.
        uppers.any(|upper| unsafe { bindings::netif_is_lag_master(upper.as_raw()) })
    }

    /// Returns whether it is in a bridge or an Open vSwitch.
    pub fn is_bridge_port(&self) -> bool {
        // SAFETY: The borrow keeps the device valid.
        unsafe { bindings::netif_is_any_bridge_port(self.as_raw()) }
    }

    /// Returns whether an upper device, such as an ipvlan in mode l3s, routes its packets.
    pub fn has_l3_rx_handler(&self) -> bool {
        // SAFETY: The borrow keeps the device valid.
        unsafe { bindings::netif_has_l3_rx_handler(self.as_raw()) }
    }

    /// Returns the id of a VLAN device.
    pub fn vlan_id(&self) -> Option<u16> {
        // SAFETY: The borrow keeps the device valid.
        let is_vlan = unsafe { bindings::is_vlan_dev(self.as_raw()) };
        // SAFETY: It is a VLAN device.
        is_vlan.then(|| unsafe { bindings::vlan_dev_vlan_id(self.as_raw()) })
    }

    /// Returns the index of its VRF, which may be itself, or zero.
    #[inline]
    pub fn vrf_index(&self, _rcu: &rcu::Guard) -> i32 {
        // SAFETY: The borrow keeps the device valid, and RCU is held.
        unsafe { bindings::l3mdev_master_ifindex_rcu(self.as_raw()) }
    }

    /// Returns the device to which a TCP connection from one of its addresses is bound: itself if
    /// the connection `is_link_local`, or else its VRF or zero.
    #[inline]
    pub fn scope(&self, is_link_local: bool, rcu: &rcu::Guard) -> i32 {
        match is_link_local {
            true => self.ifindex(),
            false => self.vrf_index(rcu),
        }
    }

    /// Yields the devices that are stacked directly on it.
    pub fn uppers<'a>(&'a self, _rcu: &'a rcu::Guard) -> impl Iterator<Item = &'a Self> {
        // SAFETY: The borrow keeps the device valid.
        let mut position = unsafe { &raw mut (*self.as_raw()).adj_list.upper };
        iter::from_fn(move || {
            // SAFETY: `position` is in the device's list, and RCU has been held since the start.
            let upper =
                unsafe { bindings::netdev_upper_get_next_dev_rcu(self.as_raw(), &mut position) };
            // SAFETY: RCU keeps a listed device valid.
            (!upper.is_null()).then(|| unsafe { Self::from_raw(upper) })
        })
    }

    /// Yields the devices that it is stacked directly on: a VLAN's parent, or a VRF's members.
    pub fn lowers<'a>(&'a self, _rcu: &'a rcu::Guard) -> impl Iterator<Item = &'a Self> {
        // SAFETY: The borrow keeps the device valid.
        let mut position = unsafe { &raw mut (*self.as_raw()).adj_list.lower };
        iter::from_fn(move || {
            // SAFETY: `position` is in the device's list, and RCU has been held since the start.
            let lower =
                unsafe { bindings::netdev_next_lower_dev_rcu(self.as_raw(), &mut position) };
            // SAFETY: RCU keeps a listed device valid.
            (!lower.is_null()).then(|| unsafe { Self::from_raw(lower) })
        })
    }

    /// Yields itself, and then the VLANs on it that are in the same namespace.
    pub fn with_vlans<'a>(&'a self, rcu: &'a rcu::Guard) -> impl Iterator<Item = &'a Self> {
        let is_own_vlan =
            |it: &&Self| it.vlan_id().is_some() && it.net(rcu).as_raw() == self.net(rcu).as_raw();
        Iterator::chain(iter::once(self), self.uppers(rcu).filter(is_own_vlan))
    }

    /// Returns the device that a VLAN is on, even while the VLAN is being deleted.
    pub fn vlan_parent(&self) -> Option<&Self> {
        // SAFETY: The borrow keeps the device valid.
        let parent = unsafe { bindings::vlan_dev_parent(self.as_raw()) };
        // SAFETY: A VLAN holds its parent until it is freed.
        (!parent.is_null()).then(|| unsafe { Self::from_raw(parent) })
    }

    /// Yields its IPv4 addresses, the primary ones first.
    pub fn ipv4_addresses<'a>(&self, _rcu: &'a rcu::Guard) -> impl Iterator<Item = Ipv4Addr> + 'a {
        let first = NonNull::new(get!(self, ip_ptr)).and_then(|state| {
            // SAFETY: RCU keeps the device's IPv4 state.
            NonNull::new(unsafe { read_once!((*state.as_ptr()).ifa_list) })
        });
        let entries = iter::successors(first, |it| {
            // SAFETY: RCU keeps each entry of the list.
            NonNull::new(unsafe { read_once!((*it.as_ptr()).ifa_next) })
        });
        // SAFETY: As above, and an entry's address never changes.
        entries.map(|it| Ipv4Addr::from_bits(u32::from_be(unsafe { (*it.as_ptr()).ifa_local })))
    }

    /// Yields its IPv6 addresses, whether or not they are ready for use.
    pub fn ipv6_addresses<'a>(&self, _rcu: &'a rcu::Guard) -> impl Iterator<Item = Ipv6Addr> + 'a {
        let head = NonNull::new(get!(self, ip6_ptr)).map(|state| {
            // SAFETY: RCU keeps the device's IPv6 state.
            unsafe { &raw mut (*state.as_ptr()).addr_list }
        });
        let links = iter::successors(head, move |it| {
            // SAFETY: RCU keeps the head and each entry, and a removed entry keeps its link.
            Some(unsafe { read_once!((**it).next) }).filter(|it| Some(*it) != head)
        });
        links.skip(1).filter_map(|link| {
            // SAFETY: Each link but the head is that of an address, which RCU keeps.
            let (state, address) = unsafe {
                let entry = kernel::container_of!(link, bindings::inet6_ifaddr, if_list);
                (read_once!((*entry).state), (*entry).addr)
            };
            // The removal of an address can be announced before it has left the list.
            (state != bindings::INET6_IFADDR_STATE_DEAD as c_int).then(|| from_in6_addr(address))
        })
    }

    /// Returns whether an address is assigned to it and ready for use.
    pub fn has_address(&self, address: IpAddr, rcu: &rcu::Guard) -> bool {
        match address {
            IpAddr::V4(address) => self.ipv4_addresses(rcu).any(|it| it == address),
            IpAddr::V6(address) => {
                let Some(net) = self.net(rcu).try_hold().filter(|_| has_ipv6()) else {
                    return false;
                };
                // SAFETY: All three pointers are valid during the call. The namespace is alive and
                // IPv6 was not turned off at boot, so it has a table of addresses.
                unsafe {
                    bindings::ipv6_chk_addr(net.as_raw(), &in6_addr(address), self.as_raw(), 1) != 0
                }
            }
        }
    }

    /// Returns the address of an Ethernet device.
    pub fn mac(&self) -> Option<MacAddr> {
        if !self.is_ethernet() {
            return None;
        }
        // SAFETY: The device is valid, and `dev_addr` points to `MAX_ADDR_LEN` bytes of its own.
        Some(unsafe { (*self.as_raw()).dev_addr.cast::<MacAddr>().read_volatile() })
    }

    /// Returns whether the device's removal has yet to begin. Only RTNL keeps that true.
    pub fn is_registered(&self) -> bool {
        u32::from(get!(self, reg_state)) == bindings::netdev_reg_state_NETREG_REGISTERED
    }

    /// Returns whether the device is on its way to another namespace.
    pub(super) fn is_moving(&self) -> bool {
        get!(self, moving_ns)
    }

    /// Returns the address of ours that a neighbour on this device would best answer.
    pub fn source_for(&self, neighbour: IpAddr) -> Option<IpAddr> {
        let net = self.net(&rcu::read_lock()).try_hold()?;
        match neighbour {
            IpAddr::V4(v4) => {
                let scope = bindings::rt_scope_t_RT_SCOPE_LINK as c_int;
                // SAFETY: The device is valid, and its namespace is alive.
                let found =
                    unsafe { bindings::inet_select_addr(self.as_raw(), in_addr(v4), scope) };
                (found != 0).then(|| found.to_ne_bytes().into())
            }
            IpAddr::V6(v6) if has_ipv6() => {
                let (net, mut found) = (net.as_raw(), bindings::in6_addr::default());
                // SAFETY: All four pointers are valid, and IPv6 was not turned off at boot.
                let status = unsafe {
                    bindings::ipv6_dev_get_saddr(net, self.as_raw(), &in6_addr(v6), 0, &mut found)
                };
                (status == 0).then(|| from_in6_addr(found).into())
            }
            IpAddr::V6(_) => None,
        }
    }

    /// Returns whether the device is up and has a carrier.
    pub fn is_active(&self) -> bool {
        // SAFETY: The borrow keeps the device valid.
        let running = unsafe { bindings::netif_running(self.as_raw()) };
        // SAFETY: The borrow keeps the device valid.
        running && unsafe { bindings::netif_carrier_ok(self.as_raw()) }
    }
}

impl fmt::Display for NetDevice {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        let name = self.name();
        fmt::Display::fmt(CStr::from_bytes_until_nul(&name).unwrap_or_default(), out)
    }
}
