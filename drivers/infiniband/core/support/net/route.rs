// SPDX-License-Identifier: GPL-2.0

//! Routes.
//!
//! C headers: [`include/net/dst.h`](srctree/include/net/dst.h),
//! [`include/net/route.h`](srctree/include/net/route.h),
//! [`include/net/ip6_route.h`](srctree/include/net/ip6_route.h)

use super::{
    address::{
        from_in6_addr,
        in6_addr,
        in_addr, //
    },
    has_ipv6,
    Neighbour,
    Net,
    NetDevice,
    NetRef,
    Sock, //
};
use crate::{
    bindings,
    prelude::*, //
};
use core::{
    net::{
        IpAddr,
        SocketAddr, //
    },
    num::NonZero,
    ops::Deref,
    ptr::{
        self,
        NonNull, //
    }, //
};
use kernel::{
    error::{
        from_err_ptr,
        to_result, //
    },
    types::Opaque, //
};

/// The bits of the type of service that are not ECN's.
const DSCP_MASK: u8 = 0xfc;

/// What a route lookup asks for: all that a rule, an IPsec policy or a multipath hash looks at.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub struct Flow {
    /// The local address and port.
    pub source: SocketAddr,
    /// The peer's, of the same family.
    pub destination: SocketAddr,
    /// Whether it is TCP, to which IPsec applies. Otherwise it has no protocol.
    pub is_tcp: bool,
    /// The device or the VRF to leave through, or zero for any.
    pub ifindex: i32,
    /// The type of service. Its ECN bits do not count.
    pub tos: u8,
    /// The firewall mark.
    pub mark: u32,
    /// The user, as the kernel numbers users.
    pub uid: u32,
    /// The sender's hash, by which IPv6 chooses among equal routes, or zero.
    pub hash: u32,
}

impl Flow {
    /// Describes packets of which only the addresses and the device are known.
    pub fn between(source: IpAddr, destination: IpAddr, ifindex: i32) -> Self {
        Self {
            source: (source, 0).into(),
            destination: (destination, 0).into(),
            is_tcp: false,
            ifindex,
            tos: 0,
            mark: 0,
            uid: 0,
            hash: 0,
        }
    }

    /// Has the flow be TCP's.
    pub fn of_tcp(mut self) -> Self {
        self.is_tcp = true;
        self
    }

    fn to_raw(self) -> Result<bindings::flowi> {
        let mut common = bindings::flowi_common {
            flowic_oif: self.ifindex,
            flowic_iif: bindings::LOOPBACK_IFINDEX as c_int,
            flowic_mark: self.mark,
            flowic_uid: bindings::kuid_t { val: self.uid },
            ..Default::default()
        };
        if self.is_tcp {
            common.flowic_proto = bindings::IPPROTO_TCP as u8;
        }
        let mut uli = bindings::flowi_uli::default();
        uli.ports.sport = self.source.port().to_be();
        uli.ports.dport = self.destination.port().to_be();
        let (dscp, mut flow) = (self.tos & DSCP_MASK, bindings::flowi::default());
        match (self.source.ip(), self.destination.ip()) {
            (IpAddr::V4(source), IpAddr::V4(destination)) => {
                common.flowic_dscp = dscp;
                flow.u.ip4 = bindings::flowi4 {
                    __fl_common: common,
                    saddr: in_addr(source),
                    daddr: in_addr(destination),
                    uli,
                };
            }
            // The traffic class is left out, as it is from the lookups of IPv6's TCP.
            (IpAddr::V6(source), IpAddr::V6(destination)) => {
                flow.u.ip6 = bindings::flowi6 {
                    __fl_common: common,
                    saddr: in6_addr(source),
                    daddr: in6_addr(destination),
                    uli,
                    ..Default::default()
                };
            }
            _ => return Err(EINVAL),
        }
        Ok(flow)
    }

    /// Looks the route up, under the label of `owner` if it has a source. It never sleeps.
    ///
    /// It fails with the error that a socket's connect would get.
    pub fn route(&self, net: &Net, owner: Option<&Sock>) -> Result<Route> {
        let (net, mut flow) = (net.try_hold().ok_or(ENETDOWN)?, self.to_raw()?);
        let (raw_net, flow) = (net.as_raw(), &raw mut flow);
        // To choose a source address, IPv6 would read options that an IPv4 socket does not have.
        let owner = owner.filter(|_| !self.source.ip().is_unspecified());
        let sk = owner.map_or(ptr::null_mut(), Sock::as_raw);
        if !sk.is_null() {
            // SAFETY: The owner keeps its socket valid, and each flow starts with the common part.
            unsafe { bindings::sk_classify_flow(sk, flow.cast()) };
        }
        let dst = from_err_ptr(if self.source.is_ipv4() {
            // SAFETY: `net` holds the namespace, `flow` holds a `flowi4`, and `sk` may be null.
            unsafe { bindings::ip_route_output_flow(raw_net, flow.cast(), sk) }.cast()
        } else if !has_ipv6() {
            return Err(ENETUNREACH);
        } else if self.is_tcp {
            // SAFETY: `net` holds the namespace, and `flow` holds a `flowi6`.
            unsafe { bindings::ip6_ecmp_set_mp_hash(raw_net, flow.cast(), self.hash) };
            // SAFETY: `net` holds a namespace that has IPv6's tables, and `sk` may be null.
            unsafe { bindings::ip6_dst_lookup_flow(raw_net, sk, flow.cast(), ptr::null()) }
        } else {
            // SAFETY: `net` holds a namespace that has IPv6's tables, and `flow` holds a `flowi6`.
            unsafe { bindings::ip6_route_output_flags(raw_net, sk, flow.cast(), 0) }
        })?;
        // SAFETY: The lookup in `net` gave us a reference.
        let route = unsafe { Route::from_raw(NonNull::new(dst).ok_or(ENOMEM)?, net) };
        // SAFETY: `route` keeps the entry valid, and its `error` never changes.
        to_result(unsafe { (*dst).error }.into()).map(|()| route)
    }

    /// Returns whether a table really has the route. Given a device, IPv4 makes one up otherwise.
    pub fn is_in_a_table(&self, net: &Net) -> bool {
        let mut result = bindings::fib_result::default();
        match (self.to_raw(), net.try_hold()) {
            (Ok(_), Some(_)) if self.source.is_ipv6() => true,
            // SAFETY: `net` holds the namespace, and `flow` holds a `flowi4`. The result holds no
            // reference and is not read.
            (Ok(mut flow), Some(net)) => unsafe {
                bindings::fib_lookup(net.as_raw(), (&raw mut flow).cast(), &mut result) == 0
            },
            _ => false,
        }
    }
}

/// What a route asks of the TCP connections that take it.
#[derive(Clone, Copy)]
pub struct TcpMetrics {
    /// The largest segment to ask the peer for.
    pub advertised_mss: u16,
    /// The largest receive window.
    pub window: Option<NonZero<u32>>,
    /// The shortest retransmission time-out.
    pub rto_min_ms: Option<NonZero<u32>>,
    /// The key of a congestion control algorithm.
    pub congestion: Option<NonZero<u32>>,
}

/// An IPv4 or IPv6 route: a `struct dst_entry`.
#[repr(transparent)]
pub struct Dst(Opaque<bindings::dst_entry>);

// SAFETY: The stack shares routes between CPUs without a lock, and the methods do no more.
unsafe impl Sync for Dst {}

impl Dst {
    /// Returns the C object.
    #[inline]
    pub fn as_raw(&self) -> *mut bindings::dst_entry {
        self.0.get()
    }

    /// Takes a reference, unless the route or its namespace is being freed.
    pub fn try_hold(&self, rcu: &rcu::Guard) -> Option<Route> {
        let (device, dst) = (self.device(rcu), NonNull::from(self).cast());
        let net = device.net(rcu).try_hold()?;
        // SAFETY: The borrow keeps the entry valid.
        let route = unsafe { bindings::dst_hold_safe(self.as_raw()) }
            // SAFETY: That call took a reference. A route that is still current, as is checked
            // below, has a device of its own namespace.
            .then(|| unsafe { Route::from_raw(dst, net) });
        route.filter(Route::is_current)
    }

    /// Returns whether it is a route for IPv6 packets.
    #[inline]
    pub fn is_ipv6(&self) -> bool {
        // SAFETY: The borrow keeps the entry valid, and with it the operations of its family.
        u32::from(unsafe { (*(*self.as_raw()).ops).family }) == bindings::AF_INET6
    }

    /// Returns one of `RTN_*`.
    fn kind(&self) -> u32 {
        if !self.is_ipv6() {
            // SAFETY: An IPv4 entry is an `rtable`, whose type never changes.
            return unsafe { (*self.as_raw().cast::<bindings::rtable>()).rt_type }.into();
        }
        // SAFETY: An IPv6 entry is an `rt6_info`.
        match unsafe { (*self.as_raw().cast::<bindings::rt6_info>()).rt6i_flags }
            & bindings::RTF_LOCAL
            != 0
        {
            true => bindings::RTN_LOCAL,
            false => bindings::RTN_UNICAST,
        }
    }

    /// Returns whether it leads to this host.
    pub fn is_local(&self) -> bool {
        self.kind() == bindings::RTN_LOCAL
    }

    /// Returns whether it leads to one other host.
    pub fn is_unicast(&self) -> bool {
        self.kind() == bindings::RTN_UNICAST
    }

    /// Returns whether IPsec or a lightweight tunnel handles its packets.
    pub fn encapsulates(&self) -> bool {
        // SAFETY: The borrow keeps the entry valid.
        unsafe { bindings::dst_encapsulates(self.as_raw()) }
    }

    /// Returns the device that it leaves by. Once that has gone, it is one that drops everything.
    #[inline]
    pub fn device<'a>(&self, _rcu: &'a rcu::Guard) -> &'a NetDevice {
        // SAFETY: The borrow keeps the entry valid, and RCU is held.
        let device = unsafe { bindings::dst_dev_rcu(self.as_raw()) };
        // SAFETY: A route always has a device, which is freed a grace period after it left it.
        unsafe { NetDevice::from_raw(device) }
    }

    /// Returns the gateway; under IPsec, that of the outer packets.
    pub fn gateway(&self) -> Option<IpAddr> {
        // SAFETY: The borrow keeps the entry valid, and it holds the one beneath it.
        let outer = unsafe { &*bindings::xfrm_dst_path(self.as_raw()).cast::<Self>() };
        if outer.is_ipv6() {
            let route = outer.as_raw().cast::<bindings::rt6_info>();
            // SAFETY: An IPv6 entry is an `rt6_info`, which is set up before it is shared.
            let (flags, gateway) = unsafe { ((*route).rt6i_flags, (*route).rt6i_gateway) };
            return (flags & bindings::RTF_GATEWAY != 0).then(|| from_in6_addr(gateway).into());
        }
        // SAFETY: An IPv4 entry is an `rtable`, whose gateway is a union with room for IPv6's.
        let (family, bytes) = unsafe {
            let gateway = bindings::rt_gateway(outer.as_raw()).cast::<[u8; 16]>();
            (
                read_once!((*outer.as_raw().cast::<bindings::rtable>()).rt_gw_family),
                read_once!(*gateway),
            )
        };
        match (family.into(), bytes) {
            (bindings::AF_INET, [a, b, c, d, ..]) => Some([a, b, c, d].into()),
            (bindings::AF_INET6, _) => Some(bytes.into()),
            _ => None,
        }
    }

    /// Returns the path MTU, less what IPsec or a tunnel adds.
    #[inline]
    pub fn mtu(&self) -> u32 {
        // SAFETY: The borrow keeps the entry valid.
        unsafe { bindings::dst_mtu(self.as_raw()) }
    }

    fn is_locked(&self, metric: u32) -> bool {
        self.metric(bindings::RTAX_LOCK) & (1 << metric) != 0
    }

    fn metric(&self, metric: u32) -> u32 {
        // SAFETY: The borrow keeps the entry valid, and our callers name one of `RTAX_*`.
        unsafe { bindings::dst_metric_raw(self.as_raw(), metric as c_int) }
    }

    /// Returns the hop limit, or TTL.
    pub fn hop_limit(&self) -> u8 {
        let limit = match self.is_ipv6() {
            // SAFETY: The borrow keeps this IPv6 entry valid.
            true => unsafe { bindings::ip6_dst_hoplimit(self.as_raw()) },
            // SAFETY: The borrow keeps this IPv4 entry valid.
            false => unsafe { bindings::ip4_dst_hoplimit(self.as_raw()) },
        };
        limit.try_into().unwrap_or(u8::MAX)
    }

    /// Returns the metrics that concern TCP.
    pub fn tcp_metrics(&self) -> TcpMetrics {
        // SAFETY: The borrow keeps the entry valid.
        let mss = unsafe { bindings::tcp_dst_advmss(self.as_raw()) };
        TcpMetrics {
            advertised_mss: mss.try_into().unwrap_or(u16::MAX),
            window: NonZero::new(self.metric(bindings::RTAX_WINDOW)),
            rto_min_ms: NonZero::new(self.metric(bindings::RTAX_RTO_MIN))
                .filter(|_| self.is_locked(bindings::RTAX_RTO_MIN)),
            congestion: NonZero::new(self.metric(bindings::RTAX_CC_ALGO)),
        }
    }

    /// Finds or creates the neighbour entry of the gateway, or else of `destination`.
    pub fn neighbour(&self, destination: IpAddr) -> Option<Neighbour> {
        // Room for either family, aligned as both need.
        let mut key = bindings::in6_addr::default();
        match (destination, self.is_ipv6()) {
            (IpAddr::V4(v4), false) => key.in6_u.u6_addr32 = [in_addr(v4), 0, 0, 0],
            (IpAddr::V6(v6), true) => key = in6_addr(v6),
            _ => return None,
        }
        // SAFETY: The borrow keeps the entry valid, and the address is of its family.
        let found = unsafe { bindings::dst_neigh_lookup(self.as_raw(), (&raw const key).cast()) };
        // SAFETY: The lookup gives a neighbour with a reference.
        NonNull::new(found).map(|found| unsafe { Neighbour::from_raw(found) })
    }
}

/// A reference to a [`Dst`]. It may be dropped in any context, and blocks no device's removal.
///
/// It keeps its namespace alive, as a socket with a route does: IPv6's routes have their
/// operations there.
///
/// # Invariants
///
/// It owns a reference to `dst`, a route of `net`.
///
/// # Examples
///
/// ```
/// use kernel::prelude::*;
/// use rdma_support::net::{Flow, Net, Route};
///
/// fn path_mtu(cache: &mut Option<Route>, flow: &Flow, net: &Net) -> Result<u32> {
///     let route = cache.take().filter(Route::is_current);
///     Ok(cache.insert(route.map_or_else(|| flow.route(net, None), Ok)?).mtu())
/// }
/// ```
pub struct Route {
    dst: NonNull<bindings::dst_entry>,
    cookie: u32,
    net: NetRef,
}

// SAFETY: The stack lets any thread release a route.
unsafe impl Send for Route {}
// SAFETY: A shared one lends only a `Dst`, which is `Sync`.
unsafe impl Sync for Route {}

impl Route {
    /// # Safety
    ///
    /// The caller gives up a reference to `dst`, which must be an IP route of `net`.
    unsafe fn from_raw(dst: NonNull<bindings::dst_entry>, net: NetRef) -> Self {
        // INVARIANT: The caller guarantees both.
        let mut route = Self {
            dst,
            cookie: 0,
            net,
        };
        if route.is_ipv6() {
            // SAFETY: An IPv6 entry is an `rt6_info`.
            route.cookie = unsafe { bindings::rt6_get_cookie(dst.as_ptr().cast()) };
        }
        route
    }

    /// Returns the namespace whose route it is.
    #[inline]
    pub fn net(&self) -> &NetRef {
        &self.net
    }

    /// Returns whether a new lookup would give the same route.
    #[inline]
    pub fn is_current(&self) -> bool {
        // SAFETY: Our references keep the entry, and the namespace that has its operations.
        !unsafe { bindings::dst_check(self.dst.as_ptr(), self.cookie) }.is_null()
    }

    /// Lends the route for the rest of an RCU read section, even if this reference is dropped.
    #[inline]
    pub fn peek<'a>(&self, _rcu: &'a rcu::Guard) -> &'a Dst {
        // SAFETY: The entry, and its namespace's tables, are freed a grace period after their last
        // reference is dropped, and ours was held inside this read section.
        unsafe { &*self.dst.as_ptr().cast() }
    }
}

impl Deref for Route {
    type Target = Dst;

    #[inline]
    fn deref(&self) -> &Dst {
        // SAFETY: Our reference keeps the entry valid, and `Dst` is transparent.
        unsafe { &*self.dst.as_ptr().cast() }
    }
}

impl Clone for Route {
    fn clone(&self) -> Self {
        // SAFETY: Our own reference keeps the count above zero.
        unsafe { bindings::dst_hold(self.dst.as_ptr()) };
        // INVARIANT: That reference goes to the clone.
        Self {
            net: self.net.clone(),
            ..*self
        }
    }
}

impl Drop for Route {
    fn drop(&mut self) {
        // SAFETY: This is the reference that the `Route` owns, and `net` is dropped after this.
        unsafe { bindings::dst_release(self.dst.as_ptr()) };
    }
}

#[kunit_tests(rdma_support_route)]
mod tests {
    use super::*;
    use core::net::{
        Ipv4Addr,
        Ipv6Addr, //
    };

    const LOOPBACK: i32 = bindings::LOOPBACK_IFINDEX as i32;

    #[test]
    fn own_address_has_a_local_route() -> Result {
        for here in [Ipv4Addr::LOCALHOST.into(), Ipv6Addr::LOCALHOST.into()] {
            let route = Flow::between(here, here, 0).route(Net::initial(), None)?;
            assert!(route.is_local() && route.is_current() && !route.encapsulates());
            assert_eq!(route.device(&rcu::read_lock()).ifindex(), LOOPBACK);
        }
        Ok(())
    }

    #[test]
    fn made_up_route_is_in_no_table() {
        let here = Ipv4Addr::LOCALHOST.into();
        let flow = Flow::between(here, [203, 0, 113, 1].into(), LOOPBACK);
        assert!(flow.route(Net::initial(), None).is_ok());
        assert!(!flow.is_in_a_table(Net::initial()));
        assert!(Flow::between(here, here, LOOPBACK).is_in_a_table(Net::initial()));
    }
}
