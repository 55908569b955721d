// SPDX-License-Identifier: GPL-2.0

//! The state of a locked TCP socket.
//!
//! C header: [`include/net/tcp.h`](srctree/include/net/tcp.h)

use super::{
    bindings,
    cpu::Cpu, //
};
use crate::protocol::lifecycle::Transport;
use core::ptr::NonNull;
use kernel::prelude::*;

/// Calls one of the helpers that only read the socket of a [`Tcp`].
macro_rules! get {
    ($tcp:expr, $getter:ident) => {{
        let sk = $tcp.sk();
        // SAFETY: By the invariant, the socket is valid and locked.
        unsafe { bindings::$getter(sk) }
    }};
}

/// A TCP socket whose spinlock is held.
///
/// # Invariants
///
/// `sk` is a valid TCP socket that allocates atomically, and this CPU holds its spinlock. Only one
/// that no task owns is lent outside `abstractions`.
pub(crate) struct Tcp {
    sk: NonNull<bindings::sock>,
    pub(super) cpu: Cpu,
}

/// What an operator wants to know of a connection.
pub(crate) struct Info {
    pub(crate) state: &'static str,
    pub(crate) rtt_us: u32,
    pub(crate) mss: usize,
    pub(crate) cwnd: u32,
    pub(crate) retransmits: u32,
    pub(crate) unacked: u32,
    pub(crate) unread: u32,
}

impl Tcp {
    /// # Safety
    ///
    /// The caller must uphold the invariants for as long as the result is used.
    #[inline]
    pub(super) unsafe fn new(sk: NonNull<bindings::sock>, cpu: Cpu) -> Self {
        Self { sk, cpu }
    }

    #[inline]
    pub(super) fn sk(&self) -> *mut bindings::sock {
        self.sk.as_ptr()
    }

    #[inline]
    pub(super) fn is_owned(&self) -> bool {
        get!(self, sk_owned)
    }

    #[inline]
    fn state(&self) -> u32 {
        get!(self, sk_state)
    }

    /// Returns whether the socket has been released. Its queues are gone then.
    #[inline]
    pub(super) fn is_released(&self) -> bool {
        !get!(self, sk_has_socket)
    }

    /// Returns how far the connection has come.
    pub(crate) fn transport(&self) -> Transport<Error> {
        match (self.state(), get!(self, sk_error)) {
            (bindings::TCP_SYN_SENT | bindings::TCP_SYN_RECV, _) => Transport::Connecting,
            (bindings::TCP_CLOSE, 0) if self.got_fin() => Transport::Closed,
            // A reset after the peer's FIN is `EPIPE`. A connect that fails at once takes the error.
            (bindings::TCP_CLOSE, errno) if errno == 0 || errno == bindings::EPIPE as c_int => {
                Transport::Failed(ECONNRESET)
            }
            (bindings::TCP_CLOSE, errno) => Transport::Failed(Error::from_errno(-errno)),
            _ => Transport::Open,
        }
    }

    /// Returns whether data may be sent.
    #[inline]
    pub(crate) fn can_send(&self) -> bool {
        matches!(
            self.state(),
            bindings::TCP_ESTABLISHED | bindings::TCP_CLOSE_WAIT
        ) && !self.is_released()
    }

    /// Returns whether the send buffer is below its limit.
    pub(crate) fn has_room(&self) -> bool {
        get!(self, sk_stream_memory_free)
    }

    /// Returns whether the peer's FIN has arrived.
    pub(crate) fn got_fin(&self) -> bool {
        get!(self, sk_got_fin)
    }

    /// Returns how much has arrived and is not read. A FIN counts as a byte.
    #[inline]
    pub(crate) fn unread(&self) -> u32 {
        get!(self, sk_rcv_nxt).wrapping_sub(get!(self, sk_copied_seq))
    }

    /// Returns the payload of a full segment.
    #[inline]
    pub(crate) fn mss(&self) -> usize {
        get!(self, sk_mss) as usize
    }

    /// Returns whether a segment with this sequence number can be on its way.
    pub(crate) fn is_in_flight(&self, sequence: u32) -> bool {
        let oldest = get!(self, sk_snd_una);
        sequence.wrapping_sub(oldest) <= get!(self, sk_snd_nxt).wrapping_sub(oldest)
    }

    /// Returns the limit on segments, which starts as the peer's MSS option.
    pub(crate) fn mss_limit(&self) -> u16 {
        get!(self, sk_mss_clamp)
    }

    /// Sets the limit on segments, those already queued included.
    ///
    /// Unlike a PMTU exception in the engine's routes, it neither expires nor stays too long.
    pub(crate) fn set_mss_limit(&mut self, limit: u16) {
        // SAFETY: The socket is valid and locked. TCP keeps its own floor under the limit.
        unsafe { bindings::sk_set_mss_clamp(self.sk(), limit) };
    }

    /// Sends again what a dead path has swallowed, without waiting out the back-off.
    pub(crate) fn resume(&mut self) {
        if self.state() == bindings::TCP_CLOSE || self.is_released() {
            return;
        }
        if get!(self, sk_packets_out) != 0 {
            // SAFETY: The socket is locked and open, with a segment for its timer to resend.
            unsafe {
                bindings::tcp_forget_backoff(self.sk());
                bindings::tcp_expire_rto(self.sk());
            }
        }
        // The peer may be backing off for want of our acknowledgement.
        if self.transport() == Transport::Open {
            let next = get!(self, sk_rcv_nxt);
            // SAFETY: The socket is locked and synchronised.
            unsafe { bindings::__tcp_send_ack(self.sk(), next, 0) };
        }
    }

    /// Returns figures for the table of connections.
    pub(crate) fn info(&self) -> Info {
        Info {
            state: match self.state() {
                bindings::TCP_ESTABLISHED => "ESTABLISHED",
                bindings::TCP_SYN_SENT => "SYN-SENT",
                bindings::TCP_SYN_RECV => "SYN-RECV",
                bindings::TCP_FIN_WAIT1 => "FIN-WAIT-1",
                bindings::TCP_FIN_WAIT2 => "FIN-WAIT-2",
                bindings::TCP_CLOSE_WAIT => "CLOSE-WAIT",
                bindings::TCP_LAST_ACK => "LAST-ACK",
                bindings::TCP_CLOSING => "CLOSING",
                _ => "CLOSED",
            },
            rtt_us: get!(self, sk_srtt) >> 3,
            mss: self.mss(),
            cwnd: get!(self, sk_cwnd),
            retransmits: get!(self, sk_total_retrans),
            unacked: get!(self, sk_write_seq).wrapping_sub(get!(self, sk_snd_una)),
            unread: self.unread(),
        }
    }
}
