// SPDX-License-Identifier: GPL-2.0

//! The way in: takes the engine's packets after local input, where TCP would have got them.
//!
//! By then the host has checked, reassembled, decrypted, translated, routed and filtered them.
//! [`EarlyDemux`] serves nearly all segments. [`FirstInput`] and [`LastInput`] serve the rest:
//! handshakes, TIME-WAIT, ICMP, fragments, and the first segment that comes by a new route.

use super::claims::{
    scope_of,
    scoped_key,
    Claimant,
    Claims,
    ListenClaim, //
};
use crate::{
    abstractions::{
        input::{
            self,
            Resume, //
        },
        tcp, //
    },
    driver::engine::interface::Interface,
    protocol::{
        claim::{
            is_for_listener,
            is_for_time_wait,
            Holds, //
        },
        headers::{
            self,
            is_link_local,
            Arrival,
            Complaint,
            Icmp,
            Segment,
            Tuple,
            ICMP_HEADER,
            IPV6_HEADER,
            MAX_ICMP, //
        },
        loopback::{
            is_translated,
            translate_header,
            translate_tuple, //
        }, //
    }, //
};
use core::{
    marker::PhantomData,
    net::IpAddr, //
};
use rdma_support::{
    net::{
        netfilter::{
            find_at_local_input,
            Continuation,
            Hook,
            Intercepted, //
        },
        NetDevice,
        Packet,
        SkBuff,
        Sock, //
    },
    prelude::*, //
};

impl headers::Packet for Packet<'_> {
    #[inline]
    fn size(&self) -> usize {
        SkBuff::size(self)
    }

    #[inline(always)]
    fn read<const N: usize>(&self, offset: usize) -> Option<[u8; N]> {
        SkBuff::read(self, offset)
    }
}

/// Returns what a TCP has for a segment that arrives on `device`.
pub(crate) fn holds(device: &NetDevice, tuple: &Tuple, rcu: &rcu::Guard) -> Holds {
    holder(tcp::state_of(device, tuple.local, tuple.peer, rcu))
}

fn holder(socket: Option<tcp::State>) -> Holds {
    match socket {
        None | Some(tcp::State::Listen) => Holds::Nothing,
        Some(tcp::State::TimeWait) => Holds::TimeWait,
        Some(_) => Holds::Connection,
    }
}

/// Gives the IPv6 headers at `offsets` the addresses that the engine knows.
#[cold]
fn translate_headers(skb: &mut Packet<'_>, offsets: &[usize]) -> Result {
    offsets.iter().try_for_each(|&offset| {
        translate_header(&mut skb.headers_mut(offset + IPV6_HEADER)?[offset..]);
        Ok(())
    })
}

/// Has the engine's IP layer process a packet now.
fn receive<'a>(skb: Packet<'a>, interface: &Interface, rcu: &'a rcu::Guard) {
    if let Some(device) = interface.device(rcu) {
        input::receive(skb, device);
    }
}

/// What a segment is for.
enum Target<'a, C> {
    Connection(&'a Arc<C>),
    Listener(&'a Interface, &'a ListenClaim),
    TimeWait(&'a Interface),
}

/// Why a packet is the engine's.
enum Match<'a, C> {
    Segment(Segment, Target<'a, C>),
    Icmp(Icmp, &'a Arc<C>),
}

/// Returns the device that a packet came by, or for link-local addresses that of their link.
#[inline(always)]
fn link<'a>(skb: &Packet<'a>, is_link_local: bool, rcu: &'a rcu::Guard) -> Option<&'a NetDevice> {
    match is_link_local {
        true => skb.device().net(rcu).device(skb.ipv6_link(), rcu),
        false => Some(skb.device()),
    }
}

/// Returns the device that has an address for which a packet came by `link`.
fn device_with<'a>(
    link: &'a NetDevice,
    address: IpAddr,
    rcu: &'a rcu::Guard,
) -> Option<&'a NetDevice> {
    let net = link.net(rcu);
    let has_it = |device: &&NetDevice| device.has_address(address, rcu);
    match link.vrf_index(rcu) {
        _ if has_it(&link) => Some(link),
        _ if is_link_local(address) => None,
        0 => net.device_with(address, rcu),
        vrf => net.device(vrf, rcu)?.lowers(rcu).find(has_it),
    }
}

fn arrival(skb: &Packet<'_>) -> Option<Arrival> {
    match headers::plain_v4_segment(skb).filter(|_| skb.is_ip_for_host()) {
        Some(segment) => Some(Arrival::Segment(segment)),
        None => skb.is_ip_for_host().then(|| headers::arrival(skb))?,
    }
}

impl<C: Claimant> Claims<C> {
    /// Finds what a segment that came by `link` is for.
    fn target<'a>(
        &'a self,
        link: &'a NetDevice,
        segment: &Segment,
        rcu: &'a rcu::Guard,
    ) -> Option<Target<'a, C>> {
        let (tuple, opens) = (&segment.tuple, segment.opens);
        let (address, scope) = (tuple.local.ip(), scope_of(tuple, link, rcu));
        let connection = self.tuples.get(&scoped_key(tuple, scope), rcu);
        if let Some(connection) = connection.filter(|it| !(opens && it.is_closing())) {
            return Some(Target::Connection(connection));
        }
        let socket = tcp::state_of(link, tuple.local, tuple.peer, rcu);
        let host = Some(holder(socket)).filter(|it| *it != Holds::Connection)?;
        let device =
            device_with(link, address, rcu).filter(|it| scope_of(tuple, it, rcu) == scope)?;
        let engine = |interface: &Interface| {
            let (device, tuple) = (interface.device(rcu), translate_tuple(tuple));
            device.map_or(Holds::Nothing, |device| holds(device, &tuple, rcu))
        };
        // A wildcard is reserved on the port alone, so the host may listen elsewhere.
        let listener = (self.listener(device, tuple.local, rcu)).filter(|(it, _)| {
            socket != Some(tcp::State::Listen) && is_for_listener(opens, host, || engine(it))
        });
        match listener {
            Some((interface, claim)) => Some(Target::Listener(interface, claim)),
            None => self.ask_serving(device, address, rcu, |it| {
                is_for_time_wait(opens, || engine(it)).then_some(Target::TimeWait(it))
            }),
        }
    }

    /// `link` returns the device that the packet came by, and is told if it is link-local.
    fn find<'a>(
        &'a self,
        arrival: Arrival,
        link: impl Fn(bool) -> Option<&'a NetDevice>,
        rcu: &'a rcu::Guard,
    ) -> Option<Match<'a, C>> {
        match arrival {
            Arrival::Segment(segment) if self.reservations.may_use(segment.tuple.local.port()) => {
                let target = self.target(link(segment.tuple.is_link_local())?, &segment, rcu)?;
                Some(Match::Segment(segment, target))
            }
            Arrival::Icmp(icmp) => {
                let scope = scope_of(&icmp.tuple, link(icmp.tuple.is_link_local())?, rcu);
                let connection = self.tuples.get(&scoped_key(&icmp.tuple, scope), rcu)?;
                Some(Match::Icmp(icmp, connection))
            }
            Arrival::Segment(_) | Arrival::LaterFragment(_) => None,
        }
    }

    /// Takes a packet at local input, if it is the engine's and the later hooks accept it.
    fn intercept<'a>(
        &'a self,
        mut packet: Intercepted<'a>,
        arrival: Option<Arrival>,
        link: impl Fn(&Packet<'a>, bool) -> Option<&'a NetDevice>,
        rcu: &'a rcu::Guard,
    ) {
        if let Some(Arrival::LaterFragment(to)) = arrival {
            self.copy_fragment(&packet, to, link(&packet, is_link_local(to)), rcu);
        }
        match arrival.and_then(|it| self.find(it, |is_local| link(&packet, is_local), rcu)) {
            // NAT may have changed the tuple since `FirstInput` saw it.
            None => input::forget_owner(&mut packet),
            Some(found) => {
                if let Some(skb) = input::finish_hooks::<LastInput<C>>(packet, rcu) {
                    take(skb, found, rcu);
                }
            }
        }
    }

    /// Both stacks get a later fragment, and the one that gets the first completes the segment.
    fn copy_fragment<'a>(
        &'a self,
        skb: &Packet<'a>,
        to: IpAddr,
        link: Option<&'a NetDevice>,
        rcu: &'a rcu::Guard,
    ) -> Option<()> {
        // The loopback device fragments nothing.
        let device = device_with(link?, to, rcu).filter(|_| !to.is_loopback())?;
        let interface = self.ask_serving(device, to, rcu, Some)?;
        interface.counters.demux_fragment_copies.inc();
        receive(skb.duplicate()?, interface, rcu);
        Some(())
    }
}

/// Takes a packet that every hook has accepted.
fn take<'a, C: Claimant>(mut skb: Packet<'a>, found: Match<'a, C>, rcu: &'a rcu::Guard) {
    let (segment, target) = match found {
        Match::Segment(segment, target) => (segment, target),
        Match::Icmp(icmp, connection) => return take_icmp(skb, &icmp, connection, rcu),
    };
    let admits = |skb: &mut Packet<'_>| match target {
        Target::Connection(it) => it.path().admits(skb),
        Target::Listener(_, claim) => input::is_admitted(skb, Some(&claim.sender)),
        Target::TimeWait(_) => input::is_admitted(skb, None),
    };
    let is_admitted = match segment.is_fragment {
        true => as_if_whole(&skb, &segment.tuple).is_some_and(|mut it| admits(&mut it)),
        false => admits(&mut skb),
    };
    let (interface, sock) = match target {
        Target::Connection(it) => (&*it.path().interface, Some(it.sock())),
        Target::Listener(it, _) | Target::TimeWait(it) => (it, None),
    };
    // A connection that takes the early way does this as it sends.
    interface.engine.refresh_sysctls(|| skb.device().net(rcu));
    deliver(skb, &segment.tuple, is_admitted, interface, sock, rcu);
}

/// Returns a copy of a segment's first fragment that shows the ports to an IPsec policy.
///
/// The host checks such a segment after reassembly, but by how its first fragment has arrived.
#[cold]
fn as_if_whole<'a>(fragment: &Packet<'a>, tuple: &Tuple) -> Option<Packet<'a>> {
    let mut copy = fragment.duplicate()?;
    let start = copy.headers_mut(headers::IPV6_AND_PORTS).ok()?;
    headers::put_ports_first(start.try_into().ok()?, tuple);
    Some(copy)
}

#[inline(always)]
fn deliver<'a>(
    mut skb: Packet<'a>,
    tuple: &Tuple,
    is_admitted: bool,
    interface: &Interface,
    sock: Option<&Sock>,
    rcu: &'a rcu::Guard,
) {
    if !is_admitted {
        return interface.counters.demux_policy_drops.inc();
    }
    interface.counters.demux_backstop.inc();
    if is_translated(tuple) && translate_headers(&mut skb, &[0]).is_err() {
        return;
    }
    match (interface.device(rcu), sock) {
        (Some(device), Some(sock)) => input::deliver(skb, device, sock, rcu),
        (Some(device), None) => input::receive(skb, device),
        (None, _) => (),
    }
}

/// The host has no socket for such an error, and yet the route to update is the host's.
fn take_icmp<'a, C: Claimant>(
    mut skb: Packet<'a>,
    icmp: &Icmp,
    connection: &Arc<C>,
    rcu: &'a rcu::Guard,
) {
    let interface = &connection.path().interface;
    if !input::is_admitted(&mut skb, None) {
        return interface.counters.demux_policy_drops.inc();
    }
    if !connection.is_in_flight(icmp.sequence) {
        return interface.counters.demux_icmp_ignored.inc();
    }
    interface.counters.demux_icmp.inc();
    match icmp.complaint {
        Complaint::Undeliverable => {
            // The host's own errors have no extension header before the one that they quote.
            let headers = [0, IPV6_HEADER + ICMP_HEADER];
            if !is_translated(&icmp.tuple) || translate_headers(&mut skb, &headers).is_ok() {
                receive(skb, interface, rcu);
            }
        }
        Complaint::TooBig(mtu) => {
            connection.path().report_mtu(mtu, rcu);
            C::route_changed(connection);
        }
        Complaint::Redirect => {
            if let Ok(packet) = skb.head(MAX_ICMP, GFP_ATOMIC) {
                connection.redirected(skb.device(), &packet);
            }
        }
    }
}

/// The last hook of prerouting. It finds a segment's connection once, and takes the segment through
/// local input by the route that the connection has kept.
pub(crate) struct EarlyDemux<C: Claimant>(pub(crate) Arc<Claims<C>>);

impl<C: Claimant> EarlyDemux<C> {
    #[inline(always)]
    fn take<'a>(
        &'a self,
        packet: Intercepted<'a>,
        segment: Segment,
        rcu: &'a rcu::Guard,
    ) -> Option<()> {
        let (Self(claims), tuple) = (self, &segment.tuple);
        if !claims.reservations.may_use(tuple.local.port())
            || segment.opens
            || !packet.is_ip_for_host()
        {
            return None;
        }
        // The segments of a VRF are never taken here.
        let scope = if tuple.is_link_local() {
            packet.ipv6_link()
        } else {
            0
        };
        let connection = claims.tuples.get(&scoped_key(tuple, scope), rcu)?;
        let path = connection.path();
        let mut skb = path
            .demux(packet, rcu)?
            .run_hooks::<FirstInput<C>, LastInput<C>>(rcu)?;
        let is_admitted = if input::has_owner(&skb) {
            input::is_admitted(&mut skb, None)
        } else if matches!(arrival(&skb), Some(Arrival::Segment(it)) if it.tuple == *tuple) {
            path.admits(&mut skb)
        } else {
            // NAT has changed the source.
            LastInput::<C>::resume(skb, rcu);
            return None;
        };
        let (interface, sock) = (&path.interface, Some(connection.sock()));
        interface.counters.demux_early.inc();
        deliver(skb, tuple, is_admitted, interface, sock, rcu);
        Some(())
    }

    #[inline(never)]
    fn take_any<'a>(&'a self, packet: Intercepted<'a>, rcu: &'a rcu::Guard) -> Option<()> {
        let segment = headers::segment(&*packet)?;
        self.take(packet, segment, rcu)
    }
}

impl<C: Claimant> Hook for EarlyDemux<C> {
    fn inspect<'a>(&'a self, packet: Intercepted<'a>, rcu: &'a rcu::Guard) {
        match headers::plain_v4_segment(&*packet) {
            Some(segment) => self.take(packet, segment, rcu),
            None => self.take_any(packet, rcu),
        };
    }
}

/// The first hook of local input. It shows the firewall whom a segment is for, because the rules
/// on a socket's user or cgroup would find no socket in the host.
pub(crate) struct FirstInput<C: Claimant>(pub(crate) Arc<Claims<C>>);

impl<C: Claimant> FirstInput<C> {
    #[inline(never)]
    fn set_owner<'a>(&'a self, mut packet: Intercepted<'a>, rcu: &'a rcu::Guard) -> Option<()> {
        let segment = headers::plain_v4_segment(&*packet).or_else(|| headers::segment(&*packet))?;
        match self
            .0
            .find(Arrival::Segment(segment), |it| link(&packet, it, rcu), rcu)?
        {
            Match::Segment(_, Target::Connection(it)) => it.path().enter_input(&mut packet, rcu),
            Match::Segment(_, Target::Listener(interface, claim)) => {
                let Tuple { local, peer } = translate_tuple(&segment.tuple);
                let state = tcp::state_of(interface.device(rcu)?, local, peer, rcu);
                // In the middle of a handshake the host's TCP has no socket to show either.
                if state != Some(tcp::State::SynReceived) {
                    input::set_owner(&mut packet, &claim.receiver);
                }
            }
            Match::Segment(_, Target::TimeWait(_)) | Match::Icmp(..) => (),
        }
        Some(())
    }
}

impl<C: Claimant> Hook for FirstInput<C> {
    const UNLESS_RUN_FOR: Continuation = input::continuation::<LastInput<C>>();

    fn inspect<'a>(&'a self, packet: Intercepted<'a>, rcu: &'a rcu::Guard) {
        self.set_owner(packet, rcu);
    }
}

/// The last hook of local input.
pub(crate) struct LastInput<C: Claimant>(pub(crate) Arc<Claims<C>>);

impl<C: Claimant> Hook for LastInput<C> {
    const UNLESS_RUN_FOR: Continuation = input::continuation::<Self>();

    #[inline(never)]
    fn inspect<'a>(&'a self, packet: Intercepted<'a>, rcu: &'a rcu::Guard) {
        let arrival = arrival(&packet);
        (self.0).intercept(packet, arrival, |skb, it| link(skb, it, rcu), rcu);
    }
}

impl<C: Claimant> Resume for LastInput<C> {
    fn resume<'a>(skb: Packet<'a>, rcu: &'a rcu::Guard) {
        let hook = find_at_local_input::<Self>(skb.device().net(rcu), rcu).zip(arrival(&skb));
        match hook.and_then(|(hook, arrival)| hook.0.find(arrival, |it| link(&skb, it, rcu), rcu)) {
            Some(found) => take(skb, found, rcu),
            None => input::give_back(skb),
        }
    }
}

/// The last hook of local input in the namespace of an ipvlan's parent. In mode l3s, a packet for
/// the ipvlan passes the hooks there, and none of its own namespace. Only its route shows that.
pub(crate) struct ParentInput<C>(pub(crate) PhantomData<C>);

impl<C: Claimant> ParentInput<C> {
    fn take<'a>(packet: Intercepted<'a>, rcu: &'a rcu::Guard) -> Option<()> {
        let (net, here) = (packet.route()?.device(rcu).net(rcu), packet.state().net);
        if net.as_raw() == here {
            return None;
        }
        let hook = find_at_local_input::<LastInput<C>>(net, rcu)?;
        let arrival = arrival(&packet)?;
        let ipvlan = match arrival {
            Arrival::Segment(Segment { tuple, .. }) | Arrival::Icmp(Icmp { tuple, .. }) => {
                tuple.local.ip()
            }
            Arrival::LaterFragment(to) => to,
        };
        // A route that has been deleted seems to be the initial namespace's, whoever had it.
        let is_parent = |it: &NetDevice| it.has_l3_rx_handler() && it.net(rcu).as_raw() == here;
        let ipvlan = (net.device_with(ipvlan, rcu)).filter(|it| it.lowers(rcu).any(is_parent))?;
        (hook.0).intercept(packet, Some(arrival), |_, _| Some(ipvlan), rcu);
        Some(())
    }
}

impl<C: Claimant> Hook for ParentInput<C> {
    fn inspect<'a>(&'a self, packet: Intercepted<'a>, rcu: &'a rcu::Guard) {
        Self::take(packet, rcu);
    }
}
