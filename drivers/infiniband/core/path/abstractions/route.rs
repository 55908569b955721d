// SPDX-License-Identifier: GPL-2.0

//! Output routes.
//!
//! C headers: [`include/net/route.h`](srctree/include/net/route.h),
//! [`include/net/ip6_route.h`](srctree/include/net/ip6_route.h)

use super::{
    bindings,
    in6_addr,
    neighbour::Neighbour, //
};
use crate::protocol::{
    Ends,
    Transport, //
};
use core::ptr::{
    self,
    NonNull, //
};
use kernel::{
    error::{
        from_err_ptr,
        to_result, //
    },
    prelude::*, //
};
use rdma_support::net::{
    has_ipv6,
    Net,
    NetDevice, //
};

/// What a route lookup asks for.
pub(crate) struct Flow<'a> {
    /// The namespace whose tables are asked.
    pub(crate) net: &'a Net,
    /// The device to leave through, or zero for any.
    pub(crate) ifindex: i32,
    /// The source and the destination.
    pub(crate) ends: Ends,
    /// What the flow carries.
    pub(crate) transport: Transport,
}

impl Flow<'_> {
    fn to_raw(&self) -> bindings::flowi {
        let mut common = bindings::flowi_common {
            flowic_oif: self.ifindex,
            flowic_iif: bindings::LOOPBACK_IFINDEX as c_int,
            ..Default::default()
        };
        if self.transport == Transport::Tcp {
            common.flowic_proto = bindings::IPPROTO_TCP as u8;
        }
        let mut flow = bindings::flowi::default();
        match self.ends {
            Ends::V4(source, destination) => {
                flow.u.ip4 = bindings::flowi4 {
                    __fl_common: common,
                    saddr: u32::from_ne_bytes(source),
                    daddr: u32::from_ne_bytes(destination),
                    ..Default::default()
                };
            }
            Ends::V6(source, destination) => {
                flow.u.ip6 = bindings::flowi6 {
                    __fl_common: common,
                    saddr: in6_addr(source),
                    daddr: in6_addr(destination),
                    ..Default::default()
                };
            }
        }
        flow
    }

    /// Looks the route up. Never sleeps.
    pub(crate) fn route(&self) -> Result<Route> {
        let (net, mut flow) = (self.net.as_raw(), self.to_raw());
        let flow = &raw mut flow;
        let dst = match self.ends {
            Ends::V4(..) => {
                // SAFETY: The namespace is valid, and `flow` holds a `flowi4`.
                from_err_ptr(unsafe { bindings::__ip_route_output_key(net, flow.cast()) })?.cast()
            }
            Ends::V6(..) if !has_ipv6() => return Err(ENETUNREACH),
            // SAFETY: The namespace is valid and has IPv6's tables, and `flow` holds a `flowi6`.
            Ends::V6(..) => unsafe {
                bindings::ip6_route_output_flags(net, ptr::null(), flow.cast(), 0)
            },
        };
        // INVARIANT: The lookup for the family of `ends` gave us a reference.
        let mut route = Route {
            dst: NonNull::new(dst).ok_or(ENOMEM)?,
            cookie: 0,
            ends: self.ends,
        };
        // SAFETY: The route is valid, and its `error` never changes.
        to_result(unsafe { (*dst).error }.into())?;
        match self.ends {
            // With a device given, IPv4 makes up an on-link route if it has none.
            // SAFETY: The route is a valid `rtable`.
            Ends::V4(..) if unsafe { (*dst.cast::<bindings::rtable>()).rt_gw_family } == 0 => {
                self.check_fib()?
            }
            Ends::V4(..) => {}
            // SAFETY: The route is a valid `rt6_info`.
            Ends::V6(..) => route.cookie = unsafe { bindings::rt6_get_cookie(dst.cast()) },
        }
        Ok(route)
    }

    fn check_fib(&self) -> Result {
        let (mut flow, mut result) = (self.to_raw(), bindings::fib_result::default());
        // SAFETY: The namespace is valid, and `flow` is as large as a `flowi4`. The result holds no
        // reference and is not read.
        to_result(unsafe {
            bindings::fib_lookup(self.net.as_raw(), (&raw mut flow).cast(), &mut result)
        })
    }

    /// Returns whether an IPsec policy would transform or block the flow on `route`.
    pub(crate) fn has_xfrm(&self, route: &Route) -> bool {
        let (flow, plain) = (self.to_raw(), route.clone().into_raw());
        // SAFETY: All are valid. The call takes our new reference, and returns one or an error.
        let found = unsafe { bindings::xfrm_lookup(self.net.as_raw(), plain, &flow) };
        if let Ok(found) = from_err_ptr(found) {
            // SAFETY: We own that reference.
            unsafe { bindings::dst_release(found) };
        }
        found != plain
    }

    /// Returns whether the destination is an address of any device in `device`'s routing domain.
    pub(crate) fn is_to_own_address(&self, device: &NetDevice) -> bool {
        let (net, device) = (self.net.as_raw(), device.as_raw());
        match self.ends {
            Ends::V4(_, destination) => {
                let destination = u32::from_ne_bytes(destination);
                // SAFETY: The namespace and the device are valid.
                let kind = unsafe { bindings::inet_addr_type_dev_table(net, device, destination) };
                kind == bindings::RTN_LOCAL
            }
            Ends::V6(..) if !has_ipv6() => false,
            Ends::V6(_, destination) => {
                // SAFETY: The namespace and the device are valid, and IPv6's tables exist.
                unsafe { bindings::ipv6_chk_addr(net, &in6_addr(destination), device, 0) != 0 }
            }
        }
    }
}

/// A reference to a `dst_entry`. It blocks the removal of no device.
///
/// Nor does it hold its namespace, in which an IPv6 route's operations live. Drop it before the end
/// of the grace period that follows its device's `NETDEV_UNREGISTER`.
///
/// # Invariants
///
/// It owns a reference to `dst`, an `rtable` or an `rt6_info` according to `ends`.
pub(crate) struct Route {
    dst: NonNull<bindings::dst_entry>,
    cookie: u32,
    ends: Ends,
}

// SAFETY: Any thread may use and release a route.
unsafe impl Send for Route {}
// SAFETY: C shares routes between CPUs without a lock.
unsafe impl Sync for Route {}

impl Route {
    fn into_raw(self) -> *mut bindings::dst_entry {
        core::mem::ManuallyDrop::new(self).dst.as_ptr()
    }

    /// Returns whether a new lookup would give the same route.
    pub(crate) fn is_current(&self) -> bool {
        // SAFETY: The route is valid.
        !unsafe { bindings::dst_check(self.dst.as_ptr(), self.cookie) }.is_null()
    }

    /// Returns whether the route leads to this host.
    pub(crate) fn is_local(&self) -> bool {
        match self.ends {
            Ends::V4(..) => {
                // SAFETY: By the invariant, it is a valid `rtable`. Its type never changes.
                let kind = unsafe { (*self.dst.as_ptr().cast::<bindings::rtable>()).rt_type };
                u32::from(kind) == bindings::RTN_LOCAL
            }
            // SAFETY: By the invariant, it is a valid `rt6_info`.
            Ends::V6(..) => unsafe { bindings::rt6_is_local(self.dst.as_ptr()) },
        }
    }

    /// Returns whether the route leaves through `device`.
    pub(crate) fn uses(&self, device: &NetDevice) -> bool {
        // SAFETY: The route is valid. The pointer is only compared.
        unsafe { bindings::dst_dev(self.dst.as_ptr()) == device.as_raw() }
    }

    /// Returns the path MTU.
    pub(crate) fn mtu(&self) -> u32 {
        // SAFETY: The route is valid.
        unsafe { bindings::dst_mtu(self.dst.as_ptr()) }
    }

    /// Returns the hop limit.
    pub(crate) fn hop_limit(&self) -> u8 {
        let limit = match self.ends {
            // SAFETY: By the invariant, it is a valid IPv4 route.
            Ends::V4(..) => unsafe { bindings::ip4_dst_hoplimit(self.dst.as_ptr()) },
            // SAFETY: By the invariant, it is a valid IPv6 route.
            Ends::V6(..) => unsafe { bindings::ip6_dst_hoplimit(self.dst.as_ptr()) },
        };
        limit.try_into().unwrap_or(u8::MAX)
    }

    /// Finds or creates the neighbour entry of the gateway, or else of the destination.
    pub(crate) fn neighbour(&self) -> Option<Neighbour> {
        let found = match self.ends {
            Ends::V4(_, destination) => {
                let destination = u32::from_ne_bytes(destination);
                // SAFETY: The route is valid, and the address is of its family.
                unsafe {
                    bindings::dst_neigh_lookup(self.dst.as_ptr(), (&raw const destination).cast())
                }
            }
            Ends::V6(_, destination) => {
                let destination = in6_addr(destination);
                // SAFETY: The route is valid, and the address is of its family.
                unsafe {
                    bindings::dst_neigh_lookup(self.dst.as_ptr(), (&raw const destination).cast())
                }
            }
        };
        // SAFETY: A neighbour comes with a reference.
        NonNull::new(found).map(|found| unsafe { Neighbour::from_raw(found) })
    }
}

impl Clone for Route {
    fn clone(&self) -> Self {
        // SAFETY: The route is valid, and its count is not zero.
        unsafe { bindings::dst_hold(self.dst.as_ptr()) };
        // INVARIANT: That reference goes to the clone.
        Self { ..*self }
    }
}

impl Drop for Route {
    fn drop(&mut self) {
        // SAFETY: By the invariant, we own a reference.
        unsafe { bindings::dst_release(self.dst.as_ptr()) };
    }
}

#[kunit_tests(rdma_path_route)]
mod tests {
    use super::*;
    use crate::{
        PathState,
        Subscriber,
        Subscription, //
    };
    use core::net::Ipv6Addr;
    use kernel::sync::Arc;

    const HERE: [u8; 4] = [127, 0, 0, 1];

    fn loopback() -> &'static NetDevice {
        // SAFETY: The initial namespace and its loopback device last for ever.
        unsafe { NetDevice::from_raw((*Net::initial().as_raw()).loopback_dev) }
    }

    fn flow(ends: Ends) -> Flow<'static> {
        Flow {
            net: Net::initial(),
            ifindex: loopback().ifindex(),
            ends,
            transport: Transport::Tcp,
        }
    }

    #[test]
    fn own_address_has_a_local_route() -> Result {
        let here = Ipv6Addr::LOCALHOST.octets();
        for flow in [Ends::V4(HERE, HERE), Ends::V6(here, here)].map(flow) {
            let route = flow.route()?;
            assert!(flow.is_to_own_address(loopback()) && !flow.has_xfrm(&route));
            assert!(route.is_local() && route.is_current() && route.uses(loopback()));
        }
        Ok(())
    }

    #[test]
    fn no_route_is_made_up() {
        assert!(flow(Ends::V4(HERE, [203, 0, 113, 1])).route().is_err());
    }

    struct Deaf;

    impl Subscriber for Deaf {
        fn path_changed(&self, _state: PathState) {}
    }

    #[test]
    fn only_ethernet_is_tracked() -> Result {
        let subscriber = Arc::new(Deaf, GFP_KERNEL)?;
        let refusal = Subscription::new(loopback(), HERE.into(), HERE.into(), subscriber).err();
        assert_eq!(refusal, Some(EOPNOTSUPP));
        Ok(())
    }
}
