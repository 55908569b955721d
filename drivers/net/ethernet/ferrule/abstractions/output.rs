// SPDX-License-Identifier: GPL-2.0

//! Sending one namespace's TCP segments through the IP layer of another.

use super::{
    bindings,
    owner::Owner, //
};
use core::{
    mem,
    net::IpAddr,
    ptr, //
};
use kernel::{
    cpu::CpuId,
    error::to_result,
    module::this_module, //
};
use rdma_support::{
    module::ModuleRef,
    net::{
        in6_addr,
        in_addr,
        Packet,
        Route,
        SkBuff,
        Sock, //
    },
    prelude::*,
    read_once, //
};

/// A TCP header and its first word of options.
const HEADER_AND_MSS_OPTION: usize = 24;

/// What the device's queue did with a packet. TCP slows down unless it was `Queued`.
#[derive(Clone, Copy, PartialEq, Eq)]
#[repr(u32)]
pub(crate) enum Sent {
    /// It took the packet.
    Queued = bindings::NET_XMIT_SUCCESS,
    /// It dropped the packet.
    Dropped = bindings::NET_XMIT_DROP,
    /// It is dropping packets, though perhaps not this one.
    Congested = bindings::NET_XMIT_CN,
}

/// A TCP segment that has no IP header yet.
///
/// # Invariants
///
/// The buffer is unshared and has no route. Its data starts at the TCP header, and its headers are
/// ours to write, with room for an IPv4 one before them. With a `sender`, the buffer is charged to
/// that socket, which is locked for `'a`. Without one it has no socket.
pub(crate) struct TxSegment<'a> {
    skb: SkBuff,
    sender: Option<&'a Arc<Sender>>,
    /// The type of service, with the ECN bits.
    pub(crate) tos: u8,
    /// The firewall mark.
    pub(crate) mark: u32,
    may_fragment: bool,
}

impl<'a> TxSegment<'a> {
    /// Takes the IP header off a segment that has no IP options.
    pub(crate) fn from_packet(mut packet: Packet<'a>, tos: u8) -> Result<Self> {
        const DONT_FRAGMENT: u8 = 0x40;
        let length = match packet.is_ipv6() {
            true => size_of::<bindings::ipv6hdr>(),
            false => size_of::<bindings::iphdr>(),
        };
        let with_options = packet.size().min(length + HEADER_AND_MSS_OPTION);
        let headers =
            packet.headers_mut(with_options.max(length + size_of::<bindings::tcphdr>()))?;
        let may_fragment = headers[0] >> 4 == 4 && headers[6] & DONT_FRAGMENT == 0;
        // SAFETY: `headers_mut` has found the buffer unshared, and made these bytes ours.
        unsafe { bindings::skb_undo_ip_output(packet.as_raw(), length as u32) };
        // INVARIANT: That call has dropped the route and the socket, and the old header is room.
        Ok(Self {
            // SAFETY: We hold the buffer.
            mark: unsafe { bindings::skb_mark(packet.as_raw()) },
            skb: packet.into_skb(),
            sender: None,
            tos,
            may_fragment,
        })
    }

    /// Returns the flow's hash. TCP draws a new one after each retransmission time-out.
    #[inline]
    pub(crate) fn hash(&self) -> u32 {
        // SAFETY: We hold the buffer.
        unsafe { bindings::skb_hash(self.skb.as_raw()) }
    }

    /// Returns whether its socket has timed out, or has a window probe unanswered.
    #[inline]
    pub(crate) fn follows_timeout(&self) -> bool {
        self.sender.is_some_and(|sender| {
            let icsk = icsk(&sender.sock);
            // SAFETY: By the type invariant, this TCP socket is locked.
            unsafe { (*icsk).icsk_retransmits | (*icsk).icsk_probes_out != 0 }
        })
    }

    /// Returns whether earlier payload of its socket is still in the host's queues.
    #[inline]
    pub(crate) fn follows_queued(&self) -> bool {
        self.sender
            .is_some_and(|it| it.in_flight.load(Relaxed) != 0)
    }

    /// Returns whether it repeats a packet that is still in the host's queues.
    ///
    /// TCP would not send such a segment, but it knows its own packets there only by their socket.
    #[inline]
    pub(crate) fn repeats_queued(&self) -> bool {
        let skb = self.skb.as_raw();
        // SAFETY: We hold the buffer, which by the type invariant is unshared.
        let (payload, kind) = unsafe { ((*skb).data_len, (*skb).fclone()) };
        // Each buffer in TCP's queue has room for one clone, which is taken until that is freed.
        u32::from(kind) != bindings::SKB_FCLONE_CLONE && payload != 0 && self.follows_queued()
    }

    /// Returns its TCP header and the first word of options, if that may still change: the
    /// checksum has yet to be filled in.
    #[inline]
    pub(crate) fn header_before_checksum(&mut self) -> Option<&mut [u8; HEADER_AND_MSS_OPTION]> {
        let skb = self.skb.as_raw();
        // SAFETY: We hold the buffer. Its linear part is headers, which by the type invariant are
        // ours to write, and the length of that part is checked.
        unsafe {
            (bindings::skb_checksum_is_pending(skb)
                && (*skb).len - (*skb).data_len >= HEADER_AND_MSS_OPTION as u32)
                .then(|| &mut *(*skb).data.cast())
        }
    }

    /// Gives it a route, and the owner that the firewall of the route's namespace is to see.
    #[inline(always)]
    pub(crate) fn route(
        self,
        route: &Route,
        owner: &Owner,
        rcu: &'a rcu::Guard,
    ) -> Result<Routed<'a>> {
        let (skb, is_ipv6) = (self.skb.as_raw(), route.is_ipv6());
        let sk = owner.sk_for(is_ipv6)?;
        // SAFETY: The owner keeps its socket valid.
        if unsafe { bindings::sk_net(sk) } != route.net().as_raw() {
            return Err(EXDEV);
        }
        // SAFETY: By the type invariant the buffer is unshared, has no route, and is charged to its
        // sender if it has one. The owner keeps its full socket valid. RCU keeps the route valid,
        // and whoever queues the buffer takes a reference to it.
        unsafe {
            self.sender.inspect(|sender| sender.keep_queue(skb));
            // TCP keeps all payload in fragments.
            match self.sender.filter(|_| (*skb).data_len != 0) {
                Some(sender) => Sender::charge_both(sender, skb, sk),
                None => bindings::skb_set_owner_w(skb, sk),
            }
            bindings::skb_dst_set_noref(skb, route.peek(rcu).as_raw());
        }
        // INVARIANT: Established above.
        Ok(Routed {
            segment: self,
            is_ipv6,
            _owner: owner.sock().into(),
        })
    }
}

/// A segment that is ready for its IP header.
///
/// # Invariants
///
/// As for the segment, but the buffer has a route that RCU keeps for `'a`. Its socket is `_owner`,
/// which suits the route's family and namespace.
pub(crate) struct Routed<'a> {
    segment: TxSegment<'a>,
    is_ipv6: bool,
    /// IP may use the socket after it has freed the buffer.
    _owner: ARef<Sock>,
}

impl Routed<'_> {
    /// Sends it through the IP layer of its route's namespace, with the firewall and IPsec.
    #[inline(always)]
    pub(crate) fn send(self, source: IpAddr, destination: IpAddr) -> Result<Sent> {
        let (segment, is_ipv6) = (self.segment, self.is_ipv6);
        let (mark, tos) = (segment.mark, segment.tos);
        let status = match (source, destination, is_ipv6) {
            (IpAddr::V4(source), IpAddr::V4(destination), false) => {
                let sender = segment
                    .sender
                    .map_or(ptr::null_mut(), |it| it.sock.as_raw());
                let (from, to, may_fragment) =
                    (in_addr(source), in_addr(destination), segment.may_fragment);
                let skb = segment.skb.into_raw();
                // SAFETY: The call takes the buffer, which by the type invariant has an IPv4
                // route, a socket and room for the header. The sender is null or locked.
                unsafe { bindings::ip_xmit(skb, sender, from, to, mark, tos, may_fragment) }
            }
            (IpAddr::V6(source), IpAddr::V6(destination), true) => {
                let mut flow = bindings::flowi6 {
                    saddr: in6_addr(source),
                    daddr: in6_addr(destination),
                    ..Default::default()
                };
                flow.__fl_common.flowic_proto = bindings::IPPROTO_TCP as u8;
                let (skb, options) = (segment.skb.into_raw(), ptr::null_mut());
                // SAFETY: The call takes the buffer, which by the type invariant has an IPv6
                // route, and an IPv6 socket of that route's namespace.
                unsafe {
                    bindings::ip6_xmit((*skb).sk, skb, &mut flow, mark, options, tos.into(), 0)
                }
            }
            _ => return Err(EAFNOSUPPORT),
        };
        to_result(status)?;
        Ok(match status as u32 {
            bindings::NET_XMIT_SUCCESS => Sent::Queued,
            bindings::NET_XMIT_CN => Sent::Congested,
            _ => Sent::Dropped,
        })
    }
}

/// What a diverted socket shares with its segments that are still in the host's queues.
///
/// Firewall rules look at a packet's socket, so that has to be the owner. But TCP keeps a queue
/// short only if it stays charged for each segment until the device has sent it. So the segment
/// gets a destructor that gives the charge back to both sockets.
///
/// # Invariants
///
/// `in_flight` has the number of such segments in its upper half, and what `sock` is charged for
/// them in its lower half. The charge is at least the number.
#[repr(C)]
struct Sender {
    /// First, so that the socket's pointer to them is a pointer to the `Sender`.
    operations: bindings::inet_connection_sock_af_ops,
    original: &'static bindings::inet_connection_sock_af_ops,
    /// The `Arc` of the [`Output`], which is valid while the socket has these operations.
    output: *const c_void,
    sock: ARef<Sock>,
    in_flight: Atomic<u64>,
    /// The CPU whose transmit queue the segments take.
    cpu: Atomic<u32>,
    /// A segment can stay in a queue for longer than its adapter lives.
    _module: ModuleRef,
}

// SAFETY: `output` is followed only by `queue_xmit`, to a value that is `Send` and `Sync`. The
// original operations are a constant of the kernel's.
unsafe impl Send for Sender {}
// SAFETY: Only the atomic fields change.
unsafe impl Sync for Sender {}

impl Sender {
    const SEGMENT: u64 = 1 << 32;

    /// Has a segment take the same queue of the device as those that have yet to leave, so that it
    /// cannot overtake them. A device does that by itself only for a socket that has a route.
    ///
    /// # Safety
    ///
    /// `skb` must be unshared, and as TCP has made it.
    #[inline]
    unsafe fn keep_queue(&self, skb: *mut bindings::sk_buff) {
        // SAFETY: The caller lets us change the buffer, and the number is that of a CPU.
        unsafe {
            if bindings::skb_ooo_okay(skb) {
                self.cpu.store(CpuId::current().as_u32(), Relaxed);
            }
            bindings::skb_set_sender_cpu(skb, self.cpu.load(Relaxed));
        }
    }

    /// # Safety
    ///
    /// `skb` must be unshared, and charged to this sender's socket by TCP. `owner` must be a full
    /// socket to which the caller has a reference.
    #[inline]
    unsafe fn charge_both(
        this: &Arc<Self>,
        skb: *mut bindings::sk_buff,
        owner: *mut bindings::sock,
    ) {
        // SAFETY: The caller gives us the buffer, whose checksum is still pending. `destructor_arg`
        // is in the `skb_shared_info` that this clone shares with TCP's queued original. TCP reads
        // it only for zero-copy, and retransmits a cloned skb from a `pskb_copy()`, so nothing
        // overwrites it.
        unsafe {
            // INVARIANT: A buffer's size is never zero.
            this.in_flight
                .add(Self::SEGMENT + u64::from((*skb).truesize), Relaxed);
            // GRO on a veth would merge a segment without PSH, and never call its destructor.
            bindings::skb_set_psh(skb);
            bindings::skb_set_destructor(skb, None);
            (*skb).sk = ptr::null_mut();
            bindings::skb_set_owner_w(skb, owner);
            *bindings::skb_destructor_arg(skb) = Arc::into_raw(this.clone()).cast_mut().cast();
            bindings::skb_set_destructor(skb, Some(Self::destructor));
        }
    }

    /// Takes one segment out of `in_flight`, and returns its share of the charge.
    ///
    /// The share is an average, because ESP changes a buffer's `truesize` on its way.
    #[inline]
    fn take_share(&self) -> u32 {
        let mut all = self.in_flight.load(Relaxed);
        loop {
            // INVARIANT: The last segment takes all that is left, and each takes at least one byte.
            let share = (all as u32).checked_div((all >> 32) as u32).unwrap_or(0);
            let rest = all - Self::SEGMENT - u64::from(share);
            match self.in_flight.cmpxchg(all, rest, Relaxed) {
                Ok(_) => return share,
                Err(changed) => all = changed,
            }
        }
    }

    /// # Safety
    ///
    /// Only the networking core may call this, once for a buffer of [`Self::charge_both`].
    unsafe extern "C" fn destructor(skb: *mut bindings::sk_buff) {
        // SAFETY: `charge_both` has left this reference there, and has charged the buffer's socket
        // as `sock_wfree()` expects. The sender's socket is still charged with the share. The core
        // forgets the buffer's socket after this call.
        unsafe {
            let this = Arc::<Self>::from_raw((*bindings::skb_destructor_arg(skb)).cast());
            bindings::sock_wfree(skb);
            let size = mem::replace(&mut (*skb).truesize, this.take_share());
            (*skb).sk = this.sock.as_raw();
            bindings::tcp_wfree(skb);
            (*skb).truesize = size;
        }
    }
}

/// Takes the place of the IP layer for one socket.
pub(crate) trait Output: Send + Sync + 'static {
    /// Takes a segment. The socket is locked, and its TCP gets the result.
    fn transmit<'a>(this: &Arc<Self>, segment: TxSegment<'a>, rcu: &'a rcu::Guard) -> Result<Sent>;
}

/// Gives a socket's segments to an [`Output`], even once the socket is released, until it is
/// dropped. Making and dropping it sleep.
///
/// # Invariants
///
/// The socket uses the operations of the sender only until this is dropped.
pub(super) struct Diversion(Arc<Sender>);

impl Diversion {
    /// # Safety
    ///
    /// `sock` must never have been diverted, and must never listen: its children would inherit the
    /// operations. It must be for one family only, or a connect could replace them. It must be
    /// released before the diversion is dropped, as `setsockopt()` uses them without its lock.
    /// `output` must outlive the diversion.
    pub(super) unsafe fn new<T: Output>(sock: &Sock, output: &Arc<T>) -> Result<Self> {
        let icsk = icsk(sock);
        // SAFETY: The caller's socket is not diverted, so it has static operations of TCP's.
        let original = unsafe { &*read_once!((*icsk).icsk_af_ops) };
        let sender = Sender {
            operations: bindings::inet_connection_sock_af_ops {
                queue_xmit: Some(Self::queue_xmit::<T>),
                ..*original
            },
            original,
            output: Arc::as_ptr(output).cast(),
            sock: sock.into(),
            in_flight: Atomic::new(0),
            cpu: Atomic::new(0),
            _module: ModuleRef::new(this_module::<crate::LocalModule>())?,
        };
        // INVARIANT: The drop restores the operations.
        let this = Self(Arc::new(sender, GFP_KERNEL)?);
        this.install(Arc::as_ptr(&this.0).cast());
        Ok(this)
    }

    fn install(&self, operations: *const bindings::inet_connection_sock_af_ops) {
        let sock = &self.0.sock;
        // SAFETY: Our reference keeps the socket valid, and TCP's own paths use the operations
        // under its lock. The caller of `new` keeps `setsockopt()` away.
        // Both sets are of the socket's family, and last while it has them.
        unsafe {
            bindings::lock_sock(sock.as_raw());
            write_once!((*icsk(sock)).icsk_af_ops, operations);
            bindings::release_sock(sock.as_raw());
        }
    }

    /// # Safety
    ///
    /// Only TCP may call this, for the locked socket of a diversion to a `T`.
    unsafe extern "C" fn queue_xmit<T: Output>(
        sk: *mut bindings::sock,
        skb: *mut bindings::sk_buff,
        _flow: *mut bindings::flowi,
    ) -> c_int {
        let rcu = rcu::read_lock();
        // SAFETY: The socket has our operations, which are the start of a `Sender` in an `Arc`.
        // That and the output outlast the diversion, whose drop waits for our caller's lock.
        let (sender, output) = unsafe {
            let operations = (*sk.cast::<bindings::inet_connection_sock>()).icsk_af_ops;
            let sender = mem::ManuallyDrop::new(Arc::<Sender>::from_raw(operations.cast()));
            let output = mem::ManuallyDrop::new(Arc::<T>::from_raw(sender.output.cast()));
            (sender, output)
        };
        // SAFETY: TCP gives up the buffer, and has locked the socket. The IP layer that we stand in
        // for would clear the request to confirm the next hop, which the buffer now carries.
        // INVARIANT: This is how TCP hands a segment to IP.
        let segment = unsafe {
            write_once!((*sk).sk_dst_pending_confirm, 0);
            TxSegment {
                skb: SkBuff::from_raw(skb),
                sender: Some(&sender),
                tos: bindings::sk_tos(sk),
                mark: read_once!((*sk).sk_mark),
                may_fragment: bindings::sk_may_fragment(sk),
            }
        };
        T::transmit(&output, segment, &rcu).map_or_else(Error::to_errno, |sent| sent as c_int)
    }
}

fn icsk(sock: &Sock) -> *mut bindings::inet_connection_sock {
    sock.as_raw().cast()
}

impl Drop for Diversion {
    fn drop(&mut self) {
        self.install(self.0.original);
    }
}
