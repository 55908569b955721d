// SPDX-License-Identifier: GPL-2.0

//! Taking TCP segments from the input path of one namespace's IP layer.

use super::{
    bindings,
    owner::Owner,
    tcp::State, //
};
use core::ptr;
use rdma_support::{
    net::{
        netfilter::{
            has_only,
            hook_list,
            Continuation,
            Hook,
            Intercepted, //
        },
        Net,
        NetDevice,
        Packet,
        Route,
        Sock, //
    },
    prelude::*,
    read_once, //
};

const LOCAL_INPUT: u8 = bindings::nf_inet_hooks_NF_INET_LOCAL_IN as u8;

/// Takes the packets that the hooks of local input have queued for userspace, once that has
/// accepted them. The queue does not keep the connection, so that is looked up again.
pub(crate) trait Resume {
    /// The packet has passed every hook.
    fn resume<'a>(packet: Packet<'a>, rcu: &'a rcu::Guard);
}

/// # Safety
///
/// Only netfilter may call this, for a packet that [`run_hooks`] has left in a queue.
unsafe extern "C" fn resume<R: Resume>(
    _net: *mut bindings::net,
    _sk: *mut bindings::sock,
    skb: *mut bindings::sk_buff,
) -> c_int {
    let rcu = rcu::read_lock();
    // SAFETY: The queue gives up the skb as it took it, with its device held and softirqs off.
    R::resume(unsafe { Packet::from_raw(skb, &rcu) }, &rcu);
    0
}

/// Runs the hooks of local input from the index `first` on, and returns a packet that they accept.
///
/// # Safety
///
/// `state` must be that of a hook of the IP layer that is running for `packet`, which must have a
/// route. `list` must be null, or the hooks of local input for that state, read under `rcu`.
#[inline]
unsafe fn run_hooks<'a, R: Resume>(
    packet: Packet<'a>,
    mut state: bindings::nf_hook_state,
    (list, first): (*const bindings::nf_hook_entries, usize),
    rcu: &'a rcu::Guard,
) -> Option<Packet<'a>> {
    if list.is_null() {
        return Some(packet);
    }
    state.hook = LOCAL_INPUT;
    state.okfn = continuation::<R>();
    let skb = packet.into_raw();
    // SAFETY: This is netfilter's own walk of the list, under RCU, and it checks the index. A
    // queued packet does not outlive `resume`: the driver takes none once its last connection has
    // gone, and removes its hooks a grace period after that, which flushes the namespace's queues.
    let accepted = unsafe { bindings::nf_hook_slow(skb, &mut state, list, first as u32) } == 1;
    // SAFETY: An accepted skb is ours again, and hooks leave its data at the network header.
    accepted.then(|| unsafe { Packet::from_raw(skb, rcu) })
}

/// Steals a packet at local input, and returns it if all the later hooks accept it.
pub(crate) fn finish_hooks<'a, R: Resume>(
    packet: Intercepted<'a>,
    rcu: &'a rcu::Guard,
) -> Option<Packet<'a>> {
    let (state, next) = (*packet.state(), packet.next_hook(rcu));
    let packet = packet.steal();
    let (list, next, _) = next.filter(|_| state.hook == LOCAL_INPUT)?;
    // SAFETY: Those are the state and the list of the running hook, and a packet at local input
    // has been routed.
    unsafe { run_hooks::<R>(packet, state, (list, next), rcu) }
}

/// Returns what the hooks of local input see when the adapter, and not IP, is running them.
pub(crate) const fn continuation<R: Resume>() -> Continuation {
    Some(resume::<R>)
}

/// Returns the length of the IP header of a TCP segment that is whole and has no IP options.
#[inline]
fn plain_header(packet: &Packet<'_>, ipv6: bool) -> Option<u32> {
    const TCP: u8 = bindings::IPPROTO_TCP as u8;
    let length = match (ipv6, packet.read::<10>(0)?) {
        (false, [0x45, .., 0 | 0x40, 0, _, TCP]) => size_of::<bindings::iphdr>() as u32,
        (true, [.., TCP, _, _, _]) => size_of::<bindings::ipv6hdr>() as u32,
        _ => return None,
    };
    // SAFETY: The packet holds its buffer.
    let linear = unsafe { (*packet.as_raw()).len - (*packet.as_raw()).data_len };
    (linear >= length).then_some(length)
}

/// The route by which a connection's segments reach local input, kept as TCP's early demux does.
///
/// # Invariants
///
/// `route` is a local route, with no class id and no lightweight tunnel.
pub(crate) struct InputRoute {
    route: Route,
    ifindex: i32,
}

impl InputRoute {
    /// Has `known` hold the route of a packet at local input, if later segments may do without a
    /// lookup.
    pub(crate) fn learn(known: &mut Option<Self>, packet: &Intercepted<'_>, rcu: &rcu::Guard) {
        let route = packet
            .route()
            .filter(|_| packet.state().hook == LOCAL_INPUT);
        // SAFETY: The packet holds its buffer, and the helper is called only if that has a route.
        let is_plain = || !unsafe { bindings::skb_needs_ip_rcv_finish(packet.as_raw()) };
        let route = route.filter(|it| it.is_local() && is_plain());
        // SAFETY: The packet holds its buffer.
        let ifindex = unsafe { bindings::skb_iif(packet.as_raw()) };
        let is_known = |it: &Self| {
            it.ifindex == ifindex
                && it.route.is_current()
                && route.is_some_and(|new| ptr::eq(new, &*it.route))
        };
        if known.as_ref().is_some_and(is_known) {
            return;
        }
        let route = route.and_then(|it| it.try_hold(rcu));
        // INVARIANT: Checked above.
        *known = route.map(|route| Self { route, ifindex });
    }

    /// Steals a segment at the end of prerouting, and gives it this route and an owner, if TCP's
    /// early demux would give it a socket's route. Otherwise it goes on its way.
    #[inline(always)]
    pub(crate) fn demux<'a>(
        &self,
        packet: Intercepted<'a>,
        owner: &Owner,
        rcu: &'a rcu::Guard,
    ) -> Option<Demuxed<'a>> {
        let (skb, state, ipv6) = (packet.as_raw(), packet.state(), packet.is_ipv6());
        let dst = self.route.peek(rcu).as_raw();
        // SAFETY: The packet holds its buffer.
        let has_dst = unsafe { bindings::skb_has_dst(skb) };
        // SAFETY: The packet holds its buffer, and netfilter the namespace.
        let applies = unsafe {
            let ipv4 = &raw const (*state.net).ipv4;
            bindings::skb_iif(skb) == self.ifindex
                && (*skb).sk.is_null()
                // A packet that this host has sent to itself has its route already.
                && (!has_dst || bindings::skb_valid_dst(skb) == dst)
                && !bindings::skb_has_own_input_path(skb)
                && read_once!((*ipv4).sysctl_ip_early_demux) != 0
                && read_once!((*ipv4).sysctl_tcp_early_demux) != 0
        };
        let sk = owner.sk_for(ipv6).ok().filter(|_| {
            applies
                && u32::from(state.hook) == bindings::nf_inet_hooks_NF_INET_PRE_ROUTING
                && state.net == self.route.net().as_raw()
                && ipv6 == self.route.is_ipv6()
                && plain_header(&packet, ipv6).is_some()
                && matches!(packet.next_hook(rcu), Some((.., false)))
                && self.route.is_current()
        })?;
        // SAFETY: IP has unshared the buffer, which has no socket, and no route or else this one.
        // The owner keeps its socket valid, and RCU the route.
        unsafe {
            bindings::skb_set_receiver(skb, sk);
            if !has_dst {
                bindings::skb_dst_set_noref(skb, dst);
            }
        }
        // INVARIANT: Established above.
        Some(Demuxed(packet.steal(), state))
    }
}

/// A segment that has skipped the route lookup.
///
/// # Invariants
///
/// The packet has a local route, and the state is that of the running hook, at prerouting.
pub(crate) struct Demuxed<'a>(Packet<'a>, &'a bindings::nf_hook_state);

impl<'a> Demuxed<'a> {
    /// Runs the hooks of local input, and returns the segment if they accept it. `F` and `R` are
    /// the adapter's own hooks there, which ignore such a segment.
    #[inline]
    pub(crate) fn run_hooks<F: Hook, R: Hook + Resume>(
        self,
        rcu: &'a rcu::Guard,
    ) -> Option<Packet<'a>> {
        const { assert!(F::UNLESS_RUN_FOR.is_some() && R::UNLESS_RUN_FOR.is_some()) };
        let Self(packet, state) = self;
        // SAFETY: Netfilter keeps the state's namespace valid during the hook.
        let net = unsafe { Net::from_raw(state.net) };
        let list = hook_list(net, state.pf.into(), LOCAL_INPUT.into(), rcu);
        // SAFETY: The list was just read.
        if unsafe { has_only::<F, R>(list, rcu) } {
            return Some(packet);
        }
        // SAFETY: The type invariant covers the state and the route, and the list was just read.
        unsafe { run_hooks::<R>(packet, *state, (list, 0), rcu) }
    }
}

/// Lets the later hooks of local input see a TCP segment as one for a socket of `owner`.
///
/// TCP would drop such a packet. So a later hook must steal it, or call [`forget_owner`].
pub(crate) fn set_owner(packet: &mut Intercepted<'_>, owner: &Owner) {
    let (skb, none) = (packet.as_raw(), ptr::null_mut());
    let protocol = match packet.is_ipv6() {
        // SAFETY: The data starts at the IPv6 header, and the call checks what it reads.
        true => unsafe { bindings::ipv6_find_hdr(skb, &mut 0, -1, none, ptr::null_mut()) },
        false => packet.read(9).map_or(0, |[protocol]| protocol.into()),
    };
    // Another protocol would take the socket for one of its own.
    let is_for_tcp =
        packet.state().hook == LOCAL_INPUT && protocol == bindings::IPPROTO_TCP as c_int;
    if let (true, Ok(sk)) = (is_for_tcp, owner.sk_for(packet.is_ipv6())) {
        // SAFETY: IP has unshared the skb, and the owner keeps its socket valid.
        unsafe {
            bindings::skb_orphan(skb);
            bindings::skb_set_receiver(skb, sk);
        }
    }
}

/// Returns the socket of a packet that has an owner: a TCP socket that is closed.
#[inline]
fn owner_of(packet: &Packet<'_>) -> Option<*mut bindings::sock> {
    // SAFETY: The packet holds its buffer, which keeps its socket valid. Only a full socket is ever
    // closed, and so has a protocol.
    unsafe {
        let sk = (*packet.as_raw()).sk;
        (!sk.is_null()
            && u32::from(read_once!((*sk).__sk_common.skc_state)) == bindings::TCP_CLOSE
            && u32::from((*sk).sk_protocol) == bindings::IPPROTO_TCP)
            .then_some(sk)
    }
}

/// Returns whether a packet still has its owner. Any NAT chain at local input takes that away.
#[inline]
pub(crate) fn has_owner(packet: &Packet<'_>) -> bool {
    owner_of(packet).is_some()
}

/// Undoes [`set_owner`].
#[inline]
pub(crate) fn forget_owner(packet: &mut Intercepted<'_>) {
    if packet.state().hook == LOCAL_INPUT && has_owner(packet) {
        // SAFETY: IP has unshared the skb.
        unsafe { bindings::skb_orphan(packet.as_raw()) };
    }
}

/// Returns whether TCP would take this packet, by the namespace's IPsec policy and its security
/// module. The security module checks the socket of `owner`, or else that of the packet's owner.
#[inline(always)]
pub(crate) fn is_admitted(packet: &mut Packet<'_>, owner: Option<&Owner>) -> bool {
    let (skb, ipv6) = (packet.as_raw(), packet.is_ipv6());
    let Ok(sk) = owner.map(|it| it.sk_for(ipv6)).transpose() else {
        return false;
    };
    // SAFETY: A `Packet` has a device and is under RCU, and the first call checks the headers that
    // it reads. The owner or the buffer keeps the full socket valid.
    unsafe {
        bindings::xfrm_policy_check_in(skb, ipv6)
            && (sk.or_else(|| owner_of(packet)))
                .is_none_or(|sk| bindings::sk_security_check(sk, skb) == 0)
    }
}

/// Has the IP layer of `device` receive a packet now. This deadlocks if the packet's socket is
/// locked on this CPU.
pub(crate) fn receive(packet: Packet<'_>, device: &NetDevice) {
    if let Ok(skb) = packet.into_skb().move_to(device) {
        // SAFETY: The buffer is unshared, and the second call takes it. Softirqs are off while a
        // `Packet` exists, and a device that goes flushes its packets from the backlogs.
        unsafe {
            bindings::skb_orphan(skb.as_raw());
            bindings::netif_receive_skb(skb.into_raw());
        }
    }
}

/// Gives a segment to `sock`, as if `device` had received it. This deadlocks if the socket is
/// locked on this CPU.
///
/// The segment goes to [`receive`] if it needs the IP layer, or if the socket has closed or has yet
/// to learn its input route.
#[inline(always)]
pub(crate) fn deliver(packet: Packet<'_>, device: &NetDevice, sock: &Sock, _rcu: &rcu::Guard) {
    let (sk, ipv6) = (sock.as_raw(), packet.is_ipv6());
    // SAFETY: The borrow keeps the socket valid, and its family never changes.
    let (state, family) = unsafe { (State::of(sk), (*sk).__sk_common.skc_family) };
    let is_open = !matches!(state, State::Closed | State::Listen);
    // SAFETY: The borrow keeps the socket valid, and TCP publishes this route by RCU.
    let route = unsafe { read_once!((*sk).sk_rx_dst) };
    let suits = is_open && !route.is_null() && ipv6 == (u32::from(family) == bindings::AF_INET6);
    let Some(length) = plain_header(&packet, ipv6).filter(|_| suits) else {
        return receive(packet, device);
    };
    if let Ok(skb) = packet.into_skb().move_to(device) {
        // SAFETY: The buffer is unshared, and has that header. It gets a socket of its family and
        // that socket's route, which RCU keeps, as from early demux. TCP allows for a socket that
        // has closed meanwhile.
        unsafe {
            bindings::skb_orphan(skb.as_raw());
            bindings::skb_set_receiver(skb.as_raw(), sk);
            bindings::skb_dst_set_noref(skb.as_raw(), route);
            bindings::skb_deliver_to_tcp(skb.into_raw(), length, ipv6);
        }
    }
}

/// Gives a segment that has passed local input to the TCP of its own namespace after all. Any other
/// packet is dropped.
pub(crate) fn give_back(packet: Packet<'_>) {
    let (ipv6, is_routed) = (packet.is_ipv6(), packet.route().is_some());
    // SAFETY: The packet holds its buffer.
    let is_ours = !unsafe { bindings::skb_shared(packet.as_raw()) };
    if let (Some(length), true) = (plain_header(&packet, ipv6), is_routed && is_ours) {
        // SAFETY: The buffer is unshared, and has that header, a device and a route.
        unsafe {
            bindings::skb_orphan(packet.as_raw());
            bindings::skb_deliver_to_tcp(packet.into_raw(), length, ipv6);
        }
    }
}
