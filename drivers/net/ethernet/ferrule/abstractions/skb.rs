// SPDX-License-Identifier: GPL-2.0

//! Packets.
//!
//! C header: [`include/linux/skbuff.h`](srctree/include/linux/skbuff.h)

use super::{
    bindings,
    host::Route,
    namespace::EngineDevice, //
};
use crate::protocol::headers::Packet;
use core::{
    mem::ManuallyDrop,
    ptr::NonNull, //
};
use kernel::{
    alloc::Flags,
    error::to_result,
    prelude::*, //
};
use rdma_support::net::{
    MacAddr,
    NetDevice, //
};

/// A packet on its way through the stack.
///
/// # Invariants
///
/// It owns a reference to an skb whose data starts at the network header. It lives only inside a
/// call from the stack, so under RCU.
pub(crate) struct Skb(NonNull<bindings::sk_buff>);

impl Skb {
    /// # Safety
    ///
    /// The caller gives up a reference to `raw`, and must uphold the invariants.
    #[inline]
    pub(super) unsafe fn from_raw(raw: *mut bindings::sk_buff) -> Self {
        // SAFETY: An skb is not at address zero.
        Self(unsafe { NonNull::new_unchecked(raw) })
    }

    #[inline]
    pub(super) fn into_raw(self) -> *mut bindings::sk_buff {
        ManuallyDrop::new(self).raw()
    }

    #[inline]
    fn raw(&self) -> *mut bindings::sk_buff {
        self.0.as_ptr()
    }

    /// Returns whether this is an IP packet that was sent to the device's own link address.
    #[inline]
    pub(crate) fn is_ip_for_host(&self) -> bool {
        // SAFETY: The skb is valid.
        let ethertype = u32::from(unsafe { bindings::skb_ethertype(self.raw()) });
        matches!(ethertype, bindings::ETH_P_IP | bindings::ETH_P_IPV6)
            // SAFETY: The skb is valid.
            && unsafe { bindings::skb_is_for_host(self.raw()) }
    }

    /// Returns the VLAN id, or zero.
    #[inline]
    pub(crate) fn vlan_id(&self) -> u16 {
        // SAFETY: The skb is valid.
        unsafe { bindings::skb_vlan_id(self.raw()) }
    }

    /// Returns whether the sending socket has seen its peer make progress.
    #[inline]
    pub(crate) fn confirms_next_hop(&self) -> bool {
        // SAFETY: The skb is valid.
        unsafe { bindings::skb_get_dst_pending_confirm(self.raw()) }
    }

    /// Returns whether the sending socket is retransmitting after a time-out.
    pub(crate) fn follows_timeout(&self) -> bool {
        // SAFETY: The skb is valid, and keeps its socket valid.
        unsafe { bindings::skb_sender_timed_out(self.raw()) }
    }

    fn copy_out(&self, offset: usize, out: &mut [u8]) -> Result {
        let (offset, length) = (offset.try_into()?, out.len().try_into()?);
        // SAFETY: The skb is valid, `out` has `length` bytes, and the call checks the range.
        to_result(unsafe {
            bindings::skb_copy_bits(self.raw(), offset, out.as_mut_ptr().cast(), length)
        })
    }

    /// Copies the packet's first bytes, at most `limit`.
    pub(crate) fn head(&self, limit: usize, flags: Flags) -> Result<KVec<u8>> {
        let mut bytes = KVec::from_elem(0, self.size().min(limit), flags)?;
        self.copy_out(0, &mut bytes)?;
        Ok(bytes)
    }

    /// Returns a copy that shares no header with this packet.
    pub(crate) fn duplicate(&self) -> Option<Self> {
        // SAFETY: The skb is valid.
        // INVARIANT: The copy is ours, with the same headers.
        NonNull::new(unsafe { bindings::skb_copy(self.raw(), bindings::GFP_ATOMIC) }).map(Self)
    }

    /// Makes the packet ours alone, and `device`'s, with no trace of its namespace.
    #[inline]
    fn move_to(self, device: &NetDevice) -> Result<Self> {
        // SAFETY: The call takes our reference, and returns one to an unshared skb or null.
        let skb = NonNull::new(unsafe { bindings::skb_share_check(self.into_raw()) });
        let skb = Self(skb.ok_or(ENOMEM)?);
        // SAFETY: The skb is unshared. The device outlasts our RCU read section, and flushes
        // its queued packets when it goes.
        unsafe { bindings::skb_move_to(skb.raw(), device.as_raw()) };
        Ok(skb)
    }

    /// As `move_to`, and forgets any socket of the host's that tc has assigned it to.
    #[inline]
    fn move_to_engine(self, engine: &EngineDevice) -> Result<Self> {
        let skb = self.move_to(engine)?;
        // SAFETY: The skb is unshared.
        unsafe { bindings::skb_orphan(skb.raw()) };
        Ok(skb)
    }

    /// Lets the engine process the packet now.
    ///
    /// # Safety
    ///
    /// The caller must be in the receive softirq, and hold no socket's lock.
    #[inline]
    pub(super) unsafe fn receive_now(self, engine: &EngineDevice) {
        if let Ok(skb) = self.move_to_engine(engine) {
            // SAFETY: The call takes the skb, and the caller vouches for the context.
            unsafe { bindings::netif_receive_skb(skb.into_raw()) };
        }
    }

    /// Queues the packet for the engine.
    #[inline]
    pub(crate) fn receive_soon(self, engine: &EngineDevice) {
        if let Ok(skb) = self.move_to_engine(engine) {
            // SAFETY: The call takes the skb, in any context.
            unsafe { bindings::netif_rx(skb.into_raw()) };
        }
    }

    /// Sends the packet from an Ethernet device.
    #[inline]
    pub(crate) fn transmit(self, device: &NetDevice, to: MacAddr, from: MacAddr) -> Result {
        if device.link_type() != bindings::ARPHRD_ETHER {
            return Err(EINVAL);
        }
        let (skb, device) = (self.move_to(device)?, device.as_raw());
        // SAFETY: The skb is unshared and the device valid.
        to_result(unsafe { bindings::skb_cow_link_header(skb.raw(), device) })?;
        // SAFETY: There is room for the header, and the device's addresses have six bytes.
        to_result(unsafe {
            bindings::dev_hard_header(skb.raw(), device, to.0.as_ptr(), from.0.as_ptr())
        })?;
        // SAFETY: The call takes the skb, which is a whole frame for its device.
        match unsafe { bindings::dev_queue_xmit(skb.into_raw()) } {
            0 => Ok(()),
            _ => Err(ENOBUFS),
        }
    }

    /// Sends the packet by one of the host's routes, which finds the link address itself.
    pub(crate) fn output(self, route: Route<'_>) -> Result {
        let (skb, net) = (self.move_to(route.device())?, route.net().as_raw());
        // SAFETY: The call takes the unshared IP packet and the route's reference.
        to_result(unsafe { bindings::skb_output_by(skb.into_raw(), net, route.into_raw()) })
    }
}

impl Packet for Skb {
    #[inline]
    fn size(&self) -> usize {
        // SAFETY: The skb is valid, and nobody changes a shared one.
        unsafe { (*self.raw()).len as usize }
    }

    #[inline]
    fn read<const N: usize>(&self, offset: usize) -> Option<[u8; N]> {
        // SAFETY: The skb is valid, and nobody changes a shared one.
        let (data, paged) = unsafe { ((*self.raw()).data, (*self.raw()).data_len as usize) };
        if offset.checked_add(N)? <= self.size().checked_sub(paged)? {
            // SAFETY: These bytes are in the linear part.
            return Some(unsafe { data.add(offset).cast::<[u8; N]>().read() });
        }
        let mut bytes = [0; N];
        self.copy_out(offset, &mut bytes).ok().map(|()| bytes)
    }
}

impl Drop for Skb {
    fn drop(&mut self) {
        // SAFETY: By the invariant, we own a reference.
        unsafe { bindings::kfree_skb(self.raw()) };
    }
}
