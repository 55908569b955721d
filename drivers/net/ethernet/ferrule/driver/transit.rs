// SPDX-License-Identifier: GPL-2.0

//! How one connection's segments cross the host: their owner, their route, and the way they take.
//!
//! The route is looked up and kept as a TCP socket's would be. The L2 table only adds the Ethernet
//! header that lets a segment take the direct way.

use super::l2t;
use crate::protocol::{
    headers::{
        Segment,
        Tuple,
        IPV4_HEADER,
        IPV6_HEADER,
        TCP_HEADER, //
    },
    way::Way, //
};
use core::net::IpAddr;
use rdma_path::{
    NextHop,
    PathState, //
};
use rdma_support::{
    net::{
        netfilter::Intercepted,
        Dst,
        Flow,
        MacAddr,
        NetDevice,
        Owner,
        Packet,
        Route, //
    },
    prelude::*, //
};

/// What a route lookup asks for, apart from the tuple.
#[derive(Clone, Copy)]
pub(super) struct Steering {
    ifindex: i32,
    tos: u8,
    pub(super) mark: u32,
    uid: u32,
    hash: u32,
}

impl Steering {
    /// Returns that of a socket of `owner`, for a tuple with a scope.
    pub(super) fn new(scope: i32, owner: &Owner, tos: u8) -> Self {
        Self {
            ifindex: if scope != 0 {
                scope
            } else {
                owner.bound_device()
            },
            tos,
            mark: owner.mark(),
            uid: owner.uid(),
            hash: 0,
        }
    }

    /// Takes what the engine's TCP has put on a segment, and returns whether that is new. A mark
    /// there is the one that the caller's SYN had, under `tcp_fwmark_accept`.
    #[inline(always)]
    pub(super) fn update(&mut self, skb: &Packet<'_>, segment: &Segment) -> bool {
        const ECN_BITS: u8 = 3;
        let mark = Some(skb.mark()).filter(|mark| *mark != 0);
        let old = (self.tos, self.mark, self.hash);
        let new = (
            segment.tos & !ECN_BITS,
            mark.unwrap_or(self.mark),
            skb.hash(),
        );
        (self.tos, self.mark, self.hash) = new;
        old != new
    }

    pub(super) fn flow(&self, tuple: &Tuple) -> Flow {
        Flow {
            source: tuple.local,
            destination: tuple.peer,
            is_tcp: true,
            ifindex: self.ifindex,
            tos: self.tos,
            mark: self.mark,
            uid: self.uid,
            hash: self.hash,
        }
    }
}

/// Gives a segment of the engine's what TCP would have taken from the host's route: its hop limit,
/// whether it may be fragmented, and the MSS in a SYN. It also sets the mark and the priority.
#[inline(always)]
pub(super) fn fit<'a>(
    mut skb: Packet<'a>,
    segment: &Segment,
    route: &Dst,
    mark: u32,
) -> Result<Packet<'a>> {
    const MSS_OPTION: [u8; 2] = [2, 4];
    const DONT_FRAGMENT: u8 = 0x40;
    let ip_length = if segment.tuple.local.is_ipv6() {
        IPV6_HEADER
    } else {
        IPV4_HEADER
    };
    if segment.has_options {
        return Err(EINVAL);
    }
    // TCP puts that option first. Until the checksum is filled in, it may change.
    let has_mss = segment.synchronises
        && skb.is_checksum_pending()
        && skb.read(ip_length + TCP_HEADER) == Some(MSS_OPTION);
    if has_mss {
        let mss = route.tcp_metrics().advertised_mss.to_be_bytes();
        let start = ip_length + TCP_HEADER + MSS_OPTION.len();
        skb.headers_mut(start + mss.len())?[start..].copy_from_slice(&mss);
    }
    skb.set_mark(mark, (ip_length == IPV4_HEADER).then_some(segment.tos))?;
    let ip = skb.headers_mut(ip_length)?;
    if ip_length == IPV6_HEADER {
        ip[7] = route.hop_limit();
        return Ok(skb);
    }
    let cleared = if route.mtu_is_locked() {
        DONT_FRAGMENT
    } else {
        0
    };
    let wanted = (ip[6] & !cleared, route.hop_limit());
    if (ip[6], ip[8]) != wanted {
        (ip[6], ip[8]) = wanted;
        skb.update_ipv4_checksum()?;
    }

    Ok(skb)
}

/// Looks a route up, and refuses those that TCP refuses.
pub(super) fn find_route(
    flow: &Flow,
    netdev: &NetDevice,
    owner: &Owner,
    rcu: &rcu::Guard,
) -> Result<Route> {
    let route = flow.route(netdev.net(rcu), Some(owner))?;
    (route.is_unicast() || route.is_local())
        .then_some(route)
        .ok_or(ENETUNREACH)
}

/// Returns the device and the gateway of a route.
pub(super) fn exit_of(route: &Dst, rcu: &rcu::Guard) -> (i32, Option<IpAddr>) {
    (route.device(rcu).ifindex(), route.gateway())
}

struct KnownRoute {
    route: Route,
    exit: (i32, Option<IpAddr>),
    /// It leaves the Ethernet port, which has the local address, and adds nothing to a packet.
    is_plain: bool,
}

struct State {
    /// Gone at the connection's end, after which nothing here holds the namespace.
    owner: Option<Owner>,
    steering: Steering,
    route: Option<KnownRoute>,
    /// The MTU that the connection's TCP has been given.
    mtu: u32,
    l2t: Option<Arc<l2t::Entry>>,
    /// The L2T entry's value.
    hop: Option<NextHop>,
    ways: Ways,
}

/// The ways that a connection's last segments took.
#[derive(Clone, Copy)]
pub(super) struct Ways {
    pub(super) inbound: Way,
    pub(super) outbound: Way,
}

impl State {
    /// Has `route` hold the current route. Returns whether that took a lookup.
    #[inline]
    fn refresh(&mut self, tuple: &Tuple, netdev: &NetDevice, rcu: &rcu::Guard) -> Result<bool> {
        if self
            .route
            .as_ref()
            .is_some_and(|known| known.route.is_current())
        {
            return Ok(false);
        }
        self.look_up(tuple, netdev, rcu).map(|()| true)
    }

    #[cold]
    fn look_up(&mut self, tuple: &Tuple, netdev: &NetDevice, rcu: &rcu::Guard) -> Result {
        self.route = None;
        let owner = self.owner.as_ref().ok_or(ENOTCONN)?;
        let route = find_route(&self.steering.flow(tuple), netdev, owner, rcu)?;
        let exit = exit_of(&route, rcu);
        let is_plain = exit.0 == netdev.ifindex()
            && netdev.is_ethernet()
            && route.is_unicast()
            && !route.encapsulates()
            && netdev.has_address(tuple.local.ip(), rcu);
        self.route = Some(KnownRoute {
            route,
            exit,
            is_plain,
        });
        Ok(())
    }
}

/// How a segment is to leave.
pub(super) enum Departure<'a> {
    Direct {
        skb: Packet<'a>,
        to: MacAddr,
        from: MacAddr,
    },
    Host {
        skb: Packet<'a>,
        route: &'a Dst,
    },
}

/// What the control job has to bring TCP and the L2 table into line with.
pub(super) struct Review {
    pub(super) flow: Flow,
    pub(super) route: Route,
    /// The MTU has become smaller, so segments in flight may have been too large.
    pub(super) shrank: bool,
    pub(super) mtu: u32,
}

#[pin_data]
pub(super) struct Transit {
    pub(super) tuple: Tuple,
    #[pin]
    state: SpinLockBh<State>,
}

impl Transit {
    pub(super) fn new(tuple: Tuple, steering: Steering, owner: Owner) -> impl PinInit<Self> {
        pin_init!(Self {
            tuple,
            state <- new_spinlock_bh!(State {
                owner: Some(owner),
                steering,
                route: None,
                mtu: 0,
                l2t: None,
                hop: None,
                ways: Ways { inbound: Way::Host, outbound: Way::Host },
            }),
        })
    }

    /// Makes a segment ready to leave, directly only if `may_be_direct`.
    ///
    /// It calls `needs_review` if the route has changed in a way that the control job must see to.
    #[inline(always)]
    pub(super) fn depart<'a>(
        &self,
        skb: Packet<'a>,
        segment: &Segment,
        netdev: &NetDevice,
        may_be_direct: bool,
        needs_review: impl FnOnce(),
        rcu: &'a rcu::Guard,
    ) -> Result<Departure<'a>> {
        let state = &mut *self.state.lock();
        if state.steering.update(&skb, segment) {
            state.route = None;
        }
        if let Some(l2t) = &state.l2t {
            l2t.note_use(&skb);
        }
        let last_exit = state.route.as_ref().map(|known| known.exit);
        let is_new = state.refresh(&self.tuple, netdev, rcu)?;
        let (known, owner) = state
            .route
            .as_ref()
            .zip(state.owner.as_ref())
            .ok_or(ENOTCONN)?;
        let route = known.route.peek(rcu);
        let hop = state
            .hop
            .as_ref()
            .filter(|hop| (hop.ifindex, hop.gateway) == known.exit);
        let has_moved = is_new && last_exit != Some(known.exit) && hop.is_none();
        if has_moved || route.mtu() != state.mtu {
            needs_review();
        }

        let skb = fit(skb, segment, route, state.steering.mark)?;
        let departure = match hop.filter(|_| may_be_direct && known.is_plain) {
            Some(hop) => Departure::Direct {
                skb,
                to: MacAddr(hop.dst_mac),
                from: MacAddr(hop.src_mac),
            },
            None => Departure::Host {
                skb: skb.sent_by(owner)?,
                route,
            },
        };
        state.ways.outbound = match departure {
            Departure::Direct { .. } => Way::Direct,
            Departure::Host { .. } => Way::Host,
        };
        Ok(departure)
    }

    /// Returns whether a segment that has come in on the port may skip the host's routing.
    ///
    /// It may if the way back is a plain route out of that port: the address is then still the
    /// host's, and no reverse-path filter can object.
    #[inline]
    pub(super) fn admits_directly(&self) -> bool {
        let mut state = self.state.lock();
        let route = state.route.as_ref();
        let is_plain = route.is_some_and(|known| known.is_plain && known.route.is_current());
        if is_plain {
            state.ways.inbound = Way::Direct;
        }
        is_plain
    }

    /// Shows the host's input hooks the connection's owner.
    #[inline]
    pub(super) fn introduce(&self, packet: &mut Intercepted<'_>) {
        if let Some(owner) = &self.state.lock().owner {
            packet.set_owner(owner);
        }
    }

    /// Makes the checks that TCP makes of a segment that has come by the host's way.
    #[inline]
    pub(super) fn admits(&self, skb: &mut Packet<'_>) -> bool {
        let mut state = self.state.lock();
        state.ways.inbound = Way::Host;
        skb.may_reach(state.owner.as_ref())
    }

    /// Returns the current route, whose MTU the caller gives to TCP.
    pub(super) fn review(&self, netdev: &NetDevice) -> Result<Review> {
        let (rcu, mut state) = (rcu::read_lock(), self.state.lock());
        state.refresh(&self.tuple, netdev, &rcu)?;
        let route = state.route.as_ref().ok_or(ENOTCONN)?.route.clone();
        let mtu = route.mtu();
        Ok(Review {
            flow: state.steering.flow(&self.tuple),
            shrank: mtu < core::mem::replace(&mut state.mtu, mtu),
            route,
            mtu,
        })
    }

    /// Takes the MTU from an ICMP error.
    pub(super) fn report_mtu(&self, mtu: u32, rcu: &rcu::Guard) {
        let state = self.state.lock();
        if let Some((known, owner)) = state.route.as_ref().zip(state.owner.as_ref()) {
            rdma_path::report_mtu(
                &known.route,
                &state.steering.flow(&self.tuple),
                owner,
                mtu,
                rcu,
            );
        }
    }

    /// Takes an ICMP redirect that came in on `device`.
    pub(super) fn report_redirect(&self, device: &NetDevice, packet: &[u8]) {
        if let Some(l2t) = self.l2t() {
            l2t.with_path(|path| path.report_redirect(device, packet));
        }
    }

    /// Gives the connection to the process that accepts it, if it has no user yet.
    pub(super) fn adopt(&self, owner: impl FnOnce() -> Result<Owner>) -> Result {
        let is_orphan = |state: &State| state.owner.as_ref().is_some_and(|it| !it.has_user());
        if !is_orphan(&self.state.lock()) {
            return Ok(());
        }
        let (owner, mut state) = (owner()?, self.state.lock());
        if is_orphan(&state) {
            (state.steering.uid, state.route, state.owner) = (owner.uid(), None, Some(owner));
        }
        Ok(())
    }

    pub(super) fn l2t(&self) -> Option<Arc<l2t::Entry>> {
        self.state.lock().l2t.clone()
    }

    /// Starts to use an L2T entry, or stops.
    pub(super) fn set_l2t(&self, entry: Option<Arc<l2t::Entry>>) {
        let mut state = self.state.lock();
        (state.l2t, state.hop) = (entry, None);
    }

    /// Takes the L2T entry's value.
    pub(super) fn set_next_hop(&self, path: PathState) {
        self.state.lock().hop = match path {
            PathState::Ready(hop) => Some(hop),
            _ => None,
        };
    }

    pub(super) fn ways(&self) -> Ways {
        self.state.lock().ways
    }

    /// Lets go of everything that holds the host's namespace.
    pub(super) fn close(&self) {
        let mut state = self.state.lock();
        (state.owner, state.route) = (None, None);
    }
}
