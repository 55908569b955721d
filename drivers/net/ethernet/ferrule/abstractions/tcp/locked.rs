// SPDX-License-Identifier: GPL-2.0

//! The state of a locked TCP socket.
//!
//! C header: [`include/net/tcp.h`](srctree/include/net/tcp.h)

use super::{
    cpu::Cpu, //
    Congestion,
};
use crate::abstractions::bindings;
use core::ptr::NonNull;
use kernel::{
    prelude::*,
    time::msecs_to_jiffies, //
};
use rdma_support::{
    net::TcpMetrics,
    read_once,
    sync::BhDisabled, //
};

/// Reads a field of the `sock` or the `tcp_sock` of a [`Tcp`], or calls a helper that only reads.
macro_rules! get {
    ($tcp:ident.$view:ident().$($field:ident).+) => {{
        let socket = $tcp.$view();
        // SAFETY: A `Tcp` exists only while its TCP socket is valid and locked.
        unsafe { read_once!((*socket).$($field).+) }
    }};
    ($getter:ident($tcp:ident)) => {{
        let sk = $tcp.sk();
        // SAFETY: A `Tcp` exists only while its TCP socket is valid and locked.
        unsafe { bindings::$getter(sk) }
    }};
}

/// A TCP socket whose spinlock is held.
///
/// # Invariants
///
/// `sk` is a valid TCP socket that allocates atomically, and this CPU holds its spinlock. Only one
/// that no task owns is lent to the driver.
pub(crate) struct Tcp {
    sk: NonNull<bindings::sock>,
    pub(super) cpu: Cpu,
}

/// The states of RFC 9293, section 3.3.2.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum State {
    Closed,
    Listen,
    SynSent,
    SynReceived,
    Established,
    FinWait1,
    FinWait2,
    CloseWait,
    Closing,
    LastAck,
    TimeWait,
}

impl State {
    /// # Safety
    ///
    /// `sk` must be a valid TCP socket. One of a handshake or of TIME-WAIT will do.
    #[inline]
    pub(in crate::abstractions) unsafe fn of(sk: *const bindings::sock) -> Self {
        // SAFETY: The caller keeps the socket valid, and every kind has the common part.
        match unsafe { read_once!((*sk).__sk_common.skc_state) }.into() {
            bindings::TCP_LISTEN => Self::Listen,
            bindings::TCP_SYN_SENT => Self::SynSent,
            bindings::TCP_SYN_RECV | bindings::TCP_NEW_SYN_RECV => Self::SynReceived,
            bindings::TCP_ESTABLISHED => Self::Established,
            bindings::TCP_FIN_WAIT1 => Self::FinWait1,
            bindings::TCP_FIN_WAIT2 => Self::FinWait2,
            bindings::TCP_CLOSE_WAIT => Self::CloseWait,
            bindings::TCP_CLOSING => Self::Closing,
            bindings::TCP_LAST_ACK => Self::LastAck,
            bindings::TCP_TIME_WAIT => Self::TimeWait,
            _ => Self::Closed,
        }
    }

    /// Returns its name in tables.
    pub(crate) fn name(self) -> &'static str {
        match self {
            Self::Closed => "CLOSED",
            Self::Listen => "LISTEN",
            Self::SynSent => "SYN-SENT",
            Self::SynReceived => "SYN-RECV",
            Self::Established => "ESTABLISHED",
            Self::FinWait1 => "FIN-WAIT-1",
            Self::FinWait2 => "FIN-WAIT-2",
            Self::CloseWait => "CLOSE-WAIT",
            Self::Closing => "CLOSING",
            Self::LastAck => "LAST-ACK",
            Self::TimeWait => "TIME-WAIT",
        }
    }
}

/// What an operator wants to know of a connection.
pub struct Info {
    /// Its state.
    pub(crate) state: State,
    /// The smoothed round-trip time.
    pub rtt_us: u32,
    /// The payload of a full segment.
    pub(crate) mss: usize,
    /// The congestion window, in segments.
    pub(crate) cwnd: u32,
    /// The congestion control algorithm.
    pub(crate) congestion: Congestion,
    /// Segments sent again.
    pub retransmits: u32,
    /// Bytes that TCP has taken and the peer has not acknowledged.
    pub unacked: u32,
    /// Bytes that have arrived and are not read.
    pub unread: u32,
    /// Bytes that the peer has acknowledged.
    pub bytes_acked: u64,
    /// Bytes that have arrived in order.
    pub bytes_received: u64,
}

impl Tcp {
    /// # Safety
    ///
    /// The caller must uphold the invariants for as long as the result is used.
    #[inline]
    pub(super) unsafe fn new(sk: NonNull<bindings::sock>, cpu: Cpu) -> Self {
        Self { sk, cpu }
    }

    /// Lends it together with the proof that softirqs are off.
    #[inline]
    pub(crate) fn with_context(&mut self) -> (&mut Self, &BhDisabled) {
        // SAFETY: Its `Cpu` keeps them off, and cannot be dropped during the borrow.
        (self, unsafe { BhDisabled::assume() })
    }

    #[inline]
    pub(super) fn sk(&self) -> *mut bindings::sock {
        self.sk.as_ptr()
    }

    #[inline]
    fn tp(&self) -> *mut bindings::tcp_sock {
        self.sk().cast()
    }

    #[inline]
    pub(super) fn is_owned(&self) -> bool {
        get!(sk_owned(self))
    }

    /// Returns the connection's state.
    #[inline]
    pub(crate) fn state(&self) -> State {
        // SAFETY: A `Tcp` exists only while its socket is valid.
        unsafe { State::of(self.sk()) }
    }

    /// Returns whether the socket has been released. Its queues are gone then.
    #[inline]
    pub(super) fn is_released(&self) -> bool {
        get!(self.sk().sk_socket).is_null()
    }

    /// Returns why TCP has ended the connection, unless somebody has taken the error.
    pub(crate) fn error(&self) -> Option<Error> {
        let errno = get!(self.sk().sk_err);
        (errno != 0).then(|| Error::from_errno(-errno))
    }

    /// Returns whether data may be sent.
    #[inline]
    pub(crate) fn can_send(&self) -> bool {
        matches!(self.state(), State::Established | State::CloseWait) && !self.is_released()
    }

    /// Returns whether the send buffer is below its limit.
    pub(crate) fn has_room(&self) -> bool {
        get!(sk_stream_memory_free(self))
    }

    /// Returns the memory that TCP has charged for its send queue.
    #[inline]
    pub(crate) fn queued(&self) -> usize {
        get!(self.sk().sk_wmem_queued) as usize
    }

    /// Has an acknowledgement lead to [`Events::write_space`](super::Events::write_space).
    pub(crate) fn await_room(&mut self) {
        if !self.is_released() {
            // SAFETY: The socket is locked and not released.
            unsafe { bindings::sk_set_nospace(self.sk()) };
        }
    }

    /// Returns whether TCP has taken bytes that it has yet to send for the first time.
    #[inline]
    pub(super) fn has_unsent(&self) -> bool {
        get!(self.tp().write_seq) != get!(self.tp().snd_nxt)
    }

    /// Returns the socket's own page to fill. If there is one, the socket holds a reference to it.
    #[inline]
    pub(super) fn frag(&mut self) -> &mut bindings::page_frag {
        // SAFETY: The field is part of the socket. TCP uses it only under the socket's lock, which
        // a `Tcp` holds, and `self` is borrowed, so we cannot call TCP meanwhile.
        unsafe { &mut (*self.sk()).sk_frag }
    }

    /// Returns whether the peer's FIN has arrived.
    pub(crate) fn got_fin(&self) -> bool {
        get!(sk_got_fin(self))
    }

    /// Returns how much has arrived and is not read. A FIN counts as a byte.
    #[inline]
    pub(crate) fn unread(&self) -> u32 {
        get!(self.tp().rcv_nxt).wrapping_sub(get!(self.tp().copied_seq))
    }

    /// Returns how much has arrived and is not acknowledged.
    #[inline]
    pub(crate) fn unacknowledged(&self) -> u32 {
        get!(self.tp().rcv_nxt).wrapping_sub(get!(self.tp().rcv_wup))
    }

    /// Keeps TCP from acknowledging a small segment just because it has been read. It does that in
    /// case the sender is holding more back.
    #[inline]
    pub(crate) fn delay_ack(&mut self) {
        // SAFETY: We hold the socket's lock, and TCP clears these flags at any acknowledgement.
        unsafe { bindings::tcp_delay_ack(self.sk()) };
    }

    /// Has TCP forget that it owes an acknowledgement, unless that is urgent, and returns whether it
    /// has. The caller must then see to [`Self::send_ack`].
    #[inline]
    pub(crate) fn withhold_ack(&mut self) -> bool {
        // SAFETY: We hold the socket's lock, and TCP clears these flags at any acknowledgement.
        unsafe { bindings::tcp_withhold_ack(self.sk()) }
    }

    /// Acknowledges what has arrived, if the connection is open.
    pub(crate) fn send_ack(&mut self) {
        let is_opening = matches!(
            self.state(),
            State::Listen | State::SynSent | State::SynReceived
        );
        if !is_opening && !self.is_released() {
            let next = get!(self.tp().rcv_nxt);
            // SAFETY: The socket is locked, and is synchronised unless it is closed, which the call
            // checks.
            unsafe { bindings::__tcp_send_ack(self.sk(), next, 0) };
        }
    }

    /// Returns the payload of a full segment.
    #[inline]
    pub(crate) fn mss(&self) -> usize {
        get!(self.tp().mss_cache) as usize
    }

    /// Returns the length of the last unsent packet, if TCP would add the next bytes to it.
    #[inline]
    pub(crate) fn open_tail_len(&self) -> usize {
        let tail = get!(sk_write_queue_tail(self));
        // SAFETY: We hold the lock of the send queue, which keeps its packets.
        match !tail.is_null() && unsafe { bindings::tcp_skb_can_collapse_to(tail) } {
            // SAFETY: The packet is in that queue.
            true => unsafe { (*tail).len as usize },
            false => 0,
        }
    }

    /// Has the next bytes start a packet, and keeps TCP from merging that with the one before.
    pub(crate) fn seal_tail(&mut self) {
        if let Some(tail) = NonNull::new(get!(sk_write_queue_tail(self))) {
            // SAFETY: We hold the lock of the send queue, which keeps its packets.
            unsafe { bindings::tcp_skb_set_eor(tail.as_ptr()) };
        }
    }

    /// The cork has TCP cut packets only between segments. The push, which lasts until the next
    /// packet is queued, still lets a short last segment go.
    #[inline]
    fn set_whole_segments(&mut self, on: bool) {
        let whole = bindings::TCP_NAGLE_CORK | bindings::TCP_NAGLE_PUSH;
        let flags = bindings::TCP_NAGLE_OFF | if on { whole } else { 0 };
        // SAFETY: We hold the socket's lock, under which `setsockopt()` can set the same flags.
        unsafe { bindings::tcp_set_nonagle(self.sk(), flags) };
    }

    /// Runs `send`, which queues up to `len` bytes, and keeps the edge of the peer's window from
    /// cutting a segment short. That would shift every later segment of its packet.
    #[inline]
    pub(crate) fn in_whole_segments(&mut self, len: usize, send: impl FnOnce(&mut Self)) {
        let (tp, window, oldest) = (self.tp(), get!(self.tp().snd_wnd), self.acknowledged());
        let queued = get!(self.tp().write_seq).wrapping_sub(oldest);
        let overflows = queued as usize + len > window as usize;
        self.set_whole_segments(overflows);
        if !overflows {
            return send(self);
        }
        // Some of the pushes within a send ignore the cork, so they see a window of whole segments.
        let usable = window.saturating_sub(get!(self.tp().snd_nxt).wrapping_sub(oldest));
        let mss = get!(self.tp().mss_cache).max(1);
        let excess = if usable > mss { usable % mss } else { 0 };
        // SAFETY: The socket is valid and locked, and the window still covers what is in flight.
        unsafe { write_once!((*tp).snd_wnd, window - excess) };
        send(self);
        // SAFETY: We have held the lock throughout, so no acknowledgement has changed the window.
        unsafe { write_once!((*tp).snd_wnd, window) };
        // Queueing a packet has cleared the push.
        self.set_whole_segments(true);
    }

    /// Returns the first sequence number that the peer has not acknowledged.
    pub(crate) fn acknowledged(&self) -> u32 {
        get!(self.tp().snd_una)
    }

    /// Returns the namespace's `tcp_orphan_retries`.
    pub(crate) fn orphan_retries(&self) -> u32 {
        get!(sk_orphan_retries(self))
    }

    /// Returns when the last acknowledgement came, if the peer has let a retransmission time-out
    /// pass since, or has not answered a window probe.
    pub(crate) fn unanswered_since(&self) -> Option<u32> {
        let is_probing = get!(self.tp().inet_conn.icsk_probes_out) != 0 && self.has_unsent();
        (is_probing || get!(self.tp().inet_conn.icsk_retransmits) != 0)
            .then(|| get!(self.tp().rcv_tstamp))
    }

    /// Returns whether a segment with this sequence number can be on its way.
    pub(crate) fn is_in_flight(&self, sequence: u32) -> bool {
        let oldest = get!(self.tp().snd_una);
        sequence.wrapping_sub(oldest) <= get!(self.tp().snd_nxt).wrapping_sub(oldest)
    }

    /// Returns the limit on segments, which starts as the peer's MSS option.
    pub(crate) fn mss_limit(&self) -> u16 {
        get!(self.tp().rx_opt.mss_clamp)
    }

    /// Sets the limit on segments, those already queued included.
    ///
    /// Unlike a PMTU exception in the engine's routes, it neither expires nor stays too long.
    pub(crate) fn set_mss_limit(&mut self, limit: u16) {
        // SAFETY: We hold the socket's lock, and TCP keeps its own floor under the limit.
        unsafe { write_once!((*self.tp()).rx_opt.mss_clamp, limit) };
        // Records are cut to the cached MSS before TCP would work it out again.
        if let Some(sync_mss) = get!(self.tp().inet_conn.icsk_sync_mss) {
            let mtu = get!(self.tp().inet_conn.icsk_pmtu_cookie);
            // SAFETY: It is the socket's own operation, which TCP calls under this lock.
            unsafe { sync_mss(self.sk(), mtu) };
        }
    }

    /// Takes on those metrics of a route, not the socket's own, that no socket option can set.
    pub(crate) fn adopt(&mut self, metrics: &TcpMetrics) {
        let (tp, has_timestamps) = (self.tp(), get!(self.tp().rx_opt).tstamp_ok() != 0);
        let options = u16::from(has_timestamps) * bindings::TCPOLEN_TSTAMP_ALIGNED as u16;
        let mss = metrics.advertised_mss.max(bindings::TCP_MIN_MSS as u16) - options;
        // SAFETY: We hold the socket's lock, and a route could give TCP each of these values.
        unsafe {
            (*tp).advmss = mss;
            if let Some(rto_min) = metrics.rto_min_ms {
                write_once!(
                    (*tp).inet_conn.icsk_rto_min,
                    msecs_to_jiffies(rto_min.get()) as u32
                );
            }
        }
    }

    /// Returns the congestion control algorithm, unless the socket has been released.
    pub(crate) fn congestion(&self) -> Option<Congestion> {
        let algorithm = get!(self.tp().inet_conn.icsk_ca_ops);
        // SAFETY: Until it is released, a socket holds its algorithm's module.
        (!self.is_released()).then(|| unsafe { Congestion::of(algorithm) })
    }

    /// Sends again what a dead path has swallowed or refused, without waiting out the back-off.
    pub(crate) fn resume(&mut self) {
        if matches!(self.state(), State::Closed | State::Listen) || self.is_released() {
            return;
        }
        if get!(self.tp().packets_out) != 0 {
            self.expire(bindings::ICSK_TIME_RETRANS);
        } else if self.has_unsent() {
            // TCP keeps what IP has refused, and tries again as it probes a closed window.
            self.expire(bindings::ICSK_TIME_PROBE0);
        }
        // The peer may be backing off for want of our acknowledgement.
        self.send_ack();
    }

    /// Forgets the back-off, and has a timer run now that has a segment to send.
    fn expire(&mut self, timer: u32) {
        let rto = match get!(self.tp().srtt_us) {
            0 => bindings::TCP_FIRST_RTO,
            _ => get!(sk_rto_by_rtt(self)),
        };
        let icsk = self.sk().cast::<bindings::inet_connection_sock>();
        // SAFETY: We hold the socket's lock, under which an acknowledgement sets the same values.
        unsafe { ((*icsk).icsk_backoff, (*icsk).icsk_rto) = (0, rto) };
        // SAFETY: We hold the socket's lock, and `resume` has found the socket open.
        unsafe { bindings::tcp_expire_timer(self.sk(), timer) };
    }

    /// Returns figures for a table of connections, unless the socket has been released.
    pub(crate) fn info(&self) -> Option<Info> {
        Some(Info {
            state: self.state(),
            congestion: self.congestion()?,
            rtt_us: get!(self.tp().srtt_us) >> 3,
            mss: self.mss(),
            cwnd: get!(self.tp().snd_cwnd),
            retransmits: get!(self.tp().total_retrans),
            unacked: get!(self.tp().write_seq).wrapping_sub(get!(self.tp().snd_una)),
            unread: self.unread(),
            bytes_acked: get!(self.tp().bytes_acked),
            bytes_received: get!(self.tp().bytes_received),
        })
    }
}
