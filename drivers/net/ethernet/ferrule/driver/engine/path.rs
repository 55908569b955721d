// SPDX-License-Identifier: GPL-2.0

//! A connection's way through the host's IP layer: its owner, and its route in each direction.
//!
//! Both routes are looked up and kept as a TCP socket's would be.

use super::interface::Interface;
use crate::{
    abstractions::{
        input::{
            self,
            Demuxed,
            InputRoute, //
        },
        output::{
            Routed,
            Sent,
            TxSegment, //
        },
        owner::Owner, //
    },
    protocol::headers::{
        mss_option,
        Tuple, //
    }, //
};
use core::{
    mem,
    net::IpAddr, //
};
use rdma_support::{
    net::{
        netfilter::Intercepted,
        Dst,
        Flow,
        Packet,
        Route, //
    },
    prelude::*, //
};

const ECN_BITS: u8 = 3;

/// What a route lookup asks for, apart from the tuple and the owner.
#[derive(Clone, Copy, PartialEq, Eq)]
struct RouteKeys {
    tos: u8,
    /// Under `tcp_fwmark_accept`, the mark that the caller's SYN had. Otherwise zero.
    mark: u32,
    hash: u32,
}

impl RouteKeys {
    #[inline]
    fn of(segment: &TxSegment<'_>) -> Self {
        Self {
            tos: segment.tos & !ECN_BITS,
            mark: segment.mark,
            hash: segment.hash(),
        }
    }

    #[inline]
    fn mark(&self, owner: &Owner) -> u32 {
        Some(self.mark)
            .filter(|it| *it != 0)
            .unwrap_or_else(|| owner.mark())
    }

    /// Returns the flow of a socket of `owner`, for a tuple with a scope.
    fn flow(&self, tuple: &Tuple, scope: i32, owner: &Owner) -> Flow {
        Flow {
            source: tuple.local,
            destination: tuple.peer,
            is_tcp: true,
            ifindex: if scope != 0 {
                scope
            } else {
                owner.bound_device()
            },
            tos: self.tos,
            mark: self.mark(owner),
            uid: owner.uid(),
            hash: self.hash,
        }
    }

    /// Gives a segment what TCP would have taken from the host's socket and route.
    #[inline(always)]
    fn apply<'a>(
        &self,
        mut segment: TxSegment<'a>,
        route: &Route,
        owner: &Owner,
        rcu: &'a rcu::Guard,
    ) -> Result<Routed<'a>> {
        if let Some(mss) = segment.header_before_checksum().and_then(mss_option) {
            mss.copy_from_slice(&route.tcp_metrics().advertised_mss.to_be_bytes());
        }
        segment.mark = self.mark(owner);
        segment.route(route, owner, rcu)
    }
}

/// Looks a route up, and refuses those that TCP refuses.
fn find_route(flow: &Flow, owner: &Owner) -> Result<Route> {
    let route = flow.route(&*owner.net().ok_or(ENETDOWN)?, Some(owner.sock()))?;
    (route.is_unicast() || route.is_local())
        .then_some(route)
        .ok_or(ENETUNREACH)
}

/// The device and the gateway of a route.
pub(crate) type Exit = (i32, Option<IpAddr>);

pub(crate) fn exit_of(route: &Dst, rcu: &rcu::Guard) -> Exit {
    (route.device(rcu).ifindex(), route.gateway())
}

impl Interface {
    /// Sends a segment that belongs to no connection. Nothing is kept for its peer.
    pub(crate) fn send_once<'a>(
        &self,
        segment: TxSegment<'a>,
        (tuple, scope): (&Tuple, i32),
        owner: &Owner,
        rcu: &'a rcu::Guard,
    ) -> Result<Sent> {
        let keys = RouteKeys::of(&segment);
        let route = find_route(&keys.flow(tuple, scope, owner), owner)?;
        let routed = keys.apply(segment, &route, owner, rcu)?;
        self.send(routed, tuple, route.is_local())
    }

    #[inline(always)]
    fn send(&self, segment: Routed<'_>, tuple: &Tuple, is_local: bool) -> Result<Sent> {
        self.counters.tx_by_host_route.inc();
        if is_local {
            self.counters.tx_reflected.inc();
        }
        segment.send(tuple.local.ip(), tuple.peer.ip())
    }

    /// Counts a segment that has not reached the device's queue.
    #[inline(always)]
    pub(crate) fn count_drop(&self, sent: Result<Sent>) -> Result<Sent> {
        if !matches!(sent, Ok(Sent::Queued | Sent::Congested)) {
            self.counters.tx_drops.inc();
        }
        sent
    }
}

struct State {
    /// Gone at the connection's end, after which nothing here holds the namespace.
    owner: Option<Owner>,
    keys: RouteKeys,
    /// The type of service that replaces the socket's own.
    tos: Option<u8>,
    output: Option<Route>,
    input: Option<InputRoute>,
    is_local: bool,
    /// The exit and the MTU that the control job has last seen.
    exit: Exit,
    mtu: u32,
}

impl State {
    #[inline(always)]
    fn way_out(&self) -> Result<(&Route, &Owner)> {
        Option::zip(self.output.as_ref(), self.owner.as_ref()).ok_or(ENOTCONN)
    }
}

/// What the control job has to bring TCP and the L2 table into line with.
pub(crate) struct Review {
    pub(crate) flow: Flow,
    pub(crate) route: Route,
    /// The MTU has become smaller, so segments in flight may have been too large.
    pub(crate) shrank: bool,
    pub(crate) mtu: u32,
}

#[pin_data]
pub(crate) struct HostPath {
    pub(crate) interface: Arc<Interface>,
    pub(crate) tuple: Tuple,
    /// What tells equal tuples apart: the link of a link-local one, or else the VRF or zero.
    pub(crate) scope: i32,
    #[pin]
    state: SpinLockBh<State>,
}

impl HostPath {
    pub(crate) fn new(
        interface: Arc<Interface>,
        (tuple, scope): (Tuple, i32),
        owner: Owner,
        tos: u8,
    ) -> impl PinInit<Self> {
        pin_init!(Self {
            interface,
            tuple,
            scope,
            state <- new_spinlock_bh!(State {
                owner: Some(owner),
                keys: RouteKeys { tos: tos & !ECN_BITS, mark: 0, hash: 0 },
                tos: None,
                output: None,
                input: None,
                is_local: false,
                exit: (0, None),
                mtu: 0,
            }),
        })
    }

    /// Has `output` hold the current route. If that is a new one, returns whether its exit is new too.
    #[inline(always)]
    fn refresh(&self, state: &mut State, rcu: &rcu::Guard) -> Result<Option<bool>> {
        match state.output.as_ref().is_some_and(Route::is_current) {
            true => Ok(None),
            false => self.look_up(state, rcu).map(Some),
        }
    }

    #[cold]
    fn look_up(&self, state: &mut State, rcu: &rcu::Guard) -> Result<bool> {
        state.output = None;
        let owner = state.owner.as_ref().ok_or(ENOTCONN)?;
        let route = find_route(&state.keys.flow(&self.tuple, self.scope, owner), owner)?;
        let route = state.output.insert(route);
        state.is_local = route.is_local();
        let exit = exit_of(route, rcu);
        Ok(mem::replace(&mut state.exit, exit) != exit)
    }

    /// Sends a segment. It calls `needs_review` if the route has changed in a way that the control
    /// job must see to. The MTU of a route that is still current is looked at only if `is_check_due`.
    #[inline(always)]
    pub(crate) fn send<'a>(
        &self,
        mut segment: TxSegment<'a>,
        is_check_due: bool,
        needs_review: impl FnOnce(),
        rcu: &'a rcu::Guard,
    ) -> Result<Sent> {
        let mut guard = self.state.lock();
        let state = &mut *guard;
        if let Some(tos) = state.tos {
            segment.tos = tos | (segment.tos & ECN_BITS);
        }
        let keys = RouteKeys::of(&segment);
        let mut old = mem::replace(&mut state.keys, keys);
        // The first route was looked up before the socket had a hash, which only IPv6 uses.
        if old.hash == 0 && self.tuple.local.is_ipv4() {
            old.hash = keys.hash;
        }
        if old != keys {
            state.output = None;
        }
        let new = self.refresh(state, rcu)?;
        let (route, owner) = state.way_out()?;
        if new == Some(true) || ((new.is_some() || is_check_due) && route.mtu() != state.mtu) {
            needs_review();
        }
        let (routed, is_local) = (keys.apply(segment, route, owner, rcu)?, state.is_local);
        drop(guard);
        self.interface.send(routed, &self.tuple, is_local)
    }

    /// Takes a segment at the end of prerouting, if it comes the way that the last one did.
    #[inline(always)]
    pub(crate) fn demux<'a>(
        &self,
        packet: Intercepted<'a>,
        rcu: &'a rcu::Guard,
    ) -> Option<Demuxed<'a>> {
        let state = packet.context().lock(&self.state);
        state
            .input
            .as_ref()?
            .demux(packet, state.owner.as_ref()?, rcu)
    }

    /// Shows the host's input hooks the connection's owner, and keeps the route that led there.
    pub(crate) fn enter_input(&self, packet: &mut Intercepted<'_>, rcu: &rcu::Guard) {
        let state = &mut *self.state.lock();
        if let Some(owner) = &state.owner {
            input::set_owner(packet, owner);
            InputRoute::learn(&mut state.input, packet, rcu);
        }
    }

    /// Makes the checks that TCP makes of a segment that has passed local input.
    pub(crate) fn admits(&self, packet: &mut Packet<'_>) -> bool {
        input::is_admitted(packet, self.state.lock().owner.as_ref())
    }

    /// Returns the current route, whose MTU the caller gives to TCP.
    pub(crate) fn review(&self) -> Result<Review> {
        let (rcu, state) = (rcu::read_lock(), &mut *self.state.lock());
        self.refresh(state, &rcu)?;
        let (route, owner) = state.way_out()?;
        let mtu = route.mtu();
        Ok(Review {
            flow: state.keys.flow(&self.tuple, self.scope, owner),
            route: route.clone(),
            shrank: mtu < mem::replace(&mut state.mtu, mtu),
            mtu,
        })
    }

    /// Has the engine follow the settings of the host, although nothing may be arriving from there.
    pub(crate) fn refresh_sysctls(&self) {
        if let Some(route) = &self.state.lock().output {
            self.interface.engine.refresh_sysctls(|| route.net());
        }
    }

    /// Takes the MTU from an ICMP error.
    pub(crate) fn report_mtu(&self, mtu: u32, rcu: &rcu::Guard) {
        let state = self.state.lock();
        if let Ok((route, owner)) = state.way_out() {
            let flow = state.keys.flow(&self.tuple, self.scope, owner);
            rdma_path::report_mtu(route, &flow, owner.sock(), mtu, rcu);
        }
    }

    /// Sets the type of service, or the traffic class. TCP keeps the ECN bits.
    pub(crate) fn set_tos(&self, tos: u8) {
        self.state.lock().tos = Some(tos & !ECN_BITS);
    }

    /// Gives the connection to the process that accepts it, if it has no user yet.
    pub(crate) fn adopt(&self, owner: impl FnOnce() -> Result<Owner>) -> Result {
        let has_no_user = |state: &State| state.owner.as_ref().is_some_and(|it| !it.has_user());
        if !has_no_user(&self.state.lock()) {
            return Ok(());
        }
        let (owner, mut state) = (owner()?, self.state.lock());
        if has_no_user(&state) {
            (state.output, state.owner) = (None, Some(owner));
        }
        Ok(())
    }

    /// Lets go of everything that holds the host's namespace.
    pub(crate) fn close(&self) {
        let mut state = self.state.lock();
        (state.owner, state.output, state.input) = (None, None, None);
    }
}
