// SPDX-License-Identifier: GPL-2.0

//! Socket buffers.
//!
//! C header: [`include/linux/skbuff.h`](srctree/include/linux/skbuff.h)

use super::{
    Dst,
    MacAddr,
    NetDevice, //
};
use crate::{
    bindings,
    prelude::*, //
};
use core::{
    marker::PhantomData,
    mem::ManuallyDrop,
    ops::Deref,
    ptr::NonNull,
    slice, //
};
use kernel::{
    alloc::Flags,
    error::to_result, //
};

pub(super) const IPV4_HEADER: usize = size_of::<bindings::iphdr>();
pub(super) const IPV6_HEADER: usize = size_of::<bindings::ipv6hdr>();

/// Calls one of the helpers that only read the buffer.
macro_rules! get {
    ($skb:expr, $getter:ident) => {{
        let skb = $skb.as_raw();
        // SAFETY: The `SkBuff` holds a reference to the buffer, and the helper only reads it.
        unsafe { bindings::$getter(skb) }
    }};
}

/// A `struct sk_buff`.
///
/// # Invariants
///
/// It owns a reference to the buffer. The stack's rule is that nobody changes a shared one.
pub struct SkBuff(NonNull<bindings::sk_buff>);

impl SkBuff {
    /// Makes a linear buffer with a copy of `bytes`. It may sleep.
    pub fn new(bytes: &[u8]) -> Result<Self> {
        Self::with_flags(bytes, bindings::GFP_KERNEL)
    }

    /// As [`Self::new`], in any context that `flags` suit. The data starts at the network header.
    pub(super) fn with_flags(bytes: &[u8], flags: bindings::gfp_t) -> Result<Self> {
        let len: u32 = bytes.len().try_into()?;
        // SAFETY: The call only allocates.
        // INVARIANT: A new buffer comes with a reference.
        let skb = Self(NonNull::new(unsafe { bindings::alloc_skb(len, flags) }).ok_or(ENOMEM)?);
        // SAFETY: Nobody else knows the buffer, which was allocated with room for `len` bytes.
        let data = unsafe { bindings::skb_put(skb.as_raw(), len) }.cast::<u8>();
        // SAFETY: `skb_put()` has returned that room.
        unsafe { data.copy_from_nonoverlapping(bytes.as_ptr(), bytes.len()) };
        // SAFETY: Nobody else knows the buffer.
        unsafe { bindings::skb_reset_network_header(skb.as_raw()) };
        Ok(skb)
    }

    /// Returns the C object with its reference.
    #[inline]
    pub fn into_raw(self) -> *mut bindings::sk_buff {
        ManuallyDrop::new(self).as_raw()
    }

    /// Takes over a reference to the C object.
    ///
    /// # Safety
    ///
    /// The caller gives up a reference to `raw`.
    #[inline]
    pub unsafe fn from_raw(raw: *mut bindings::sk_buff) -> Self {
        // SAFETY: The caller passes a buffer, which is not at address zero.
        // INVARIANT: The reference is ours now.
        Self(unsafe { NonNull::new_unchecked(raw) })
    }

    /// Returns the C object.
    #[inline]
    pub fn as_raw(&self) -> *mut bindings::sk_buff {
        self.0.as_ptr()
    }

    /// Returns the number of bytes.
    #[inline]
    pub fn size(&self) -> usize {
        // SAFETY: We hold a reference to the buffer, so nobody else changes it.
        unsafe { (*self.as_raw()).len as usize }
    }

    /// Copies out `N` bytes, if all of them exist.
    #[inline(always)]
    pub fn read<const N: usize>(&self, offset: usize) -> Option<[u8; N]> {
        // SAFETY: We hold a reference to the buffer, so nobody else changes it.
        let (data, paged) = unsafe { ((*self.as_raw()).data, (*self.as_raw()).data_len as usize) };
        let mut copy;
        // With one read from either place, the compiler takes words and not single bytes.
        let from = if offset.checked_add(N)? <= self.size().checked_sub(paged)? {
            data.wrapping_add(offset).cast_const()
        } else {
            copy = [0; N];
            self.copy_out(offset, &mut copy).ok()?;
            copy.as_ptr()
        };
        // SAFETY: The test above has found these bytes in the linear part, or they are `copy`.
        Some(unsafe { from.cast::<[u8; N]>().read() })
    }

    fn copy_out(&self, offset: usize, out: &mut [u8]) -> Result {
        let (offset, length) = (offset.try_into()?, out.len().try_into()?);
        // SAFETY: We hold the buffer, `out` has `length` bytes, and the call checks the range.
        to_result(unsafe {
            bindings::skb_copy_bits(self.as_raw(), offset, out.as_mut_ptr().cast(), length)
        })
    }

    /// Copies the first bytes, at most `limit`.
    pub fn head(&self, limit: usize, flags: Flags) -> Result<KVec<u8>> {
        let mut bytes = KVec::from_elem(0, self.size().min(limit), flags)?;
        self.copy_out(0, &mut bytes)?;
        Ok(bytes)
    }

    /// Makes the buffer ours alone, and `device`'s. Of its past it keeps the mark and the socket.
    #[inline]
    pub fn move_to(self, device: &NetDevice) -> Result<Self> {
        // SAFETY: The call takes our reference, and returns one to an unshared buffer or null.
        let skb = NonNull::new(unsafe { bindings::skb_share_check(self.into_raw()) });
        let skb = skb.map(Self).ok_or(ENOMEM)?;
        // SAFETY: The buffer is unshared. A `SkBuff` never follows the pointer to its device.
        unsafe { bindings::skb_move_to(skb.as_raw(), device.as_raw()) };
        Ok(skb)
    }
}

impl Drop for SkBuff {
    fn drop(&mut self) {
        // SAFETY: This is the reference that the `SkBuff` owns.
        unsafe { bindings::kfree_skb(self.as_raw()) };
    }
}

/// A buffer on its way through the stack, as a hook or a device gets it.
///
/// # Invariants
///
/// The buffer has a device, and its data starts at the network header. For `'a`, softirqs are off
/// and RCU is held, which keeps the device and the route valid.
pub struct Packet<'a>(SkBuff, PhantomData<&'a rcu::Guard>);

impl Deref for Packet<'_> {
    type Target = SkBuff;

    #[inline]
    fn deref(&self) -> &SkBuff {
        &self.0
    }
}

impl<'a> Packet<'a> {
    /// Takes over a reference to the C object.
    ///
    /// # Safety
    ///
    /// The caller gives up a reference to `raw`, and must uphold the invariants.
    #[inline]
    pub unsafe fn from_raw(raw: *mut bindings::sk_buff, _rcu: &'a rcu::Guard) -> Self {
        // SAFETY: The caller gives up its reference.
        Self(unsafe { SkBuff::from_raw(raw) }, PhantomData)
    }

    /// Returns the proof that softirqs are off.
    #[inline]
    pub fn context(&self) -> &'a BhDisabled {
        // SAFETY: By the type invariant they are off for `'a`.
        unsafe { BhDisabled::assume() }
    }

    /// Returns the buffer alone.
    #[inline]
    pub fn into_skb(self) -> SkBuff {
        self.0
    }

    /// Returns the C object with its reference.
    #[inline]
    pub fn into_raw(self) -> *mut bindings::sk_buff {
        self.0.into_raw()
    }

    /// Returns the route of an IP packet, once it has one.
    #[inline]
    pub fn route(&self) -> Option<&Dst> {
        let dst = NonNull::new(get!(self, skb_valid_dst)).filter(|_| self.is_ip_for_host())?;
        // SAFETY: The buffer or RCU keeps the route valid, and `Dst` is transparent.
        Some(unsafe { dst.cast().as_ref() })
    }

    /// Returns the device that it came in on, or is being sent through.
    #[inline]
    pub fn device(&self) -> &'a NetDevice {
        let device = get!(self, skb_dev);
        // SAFETY: A `Packet` has a device, which RCU keeps valid for `'a`.
        unsafe { NetDevice::from_raw(device) }
    }

    /// Returns the index of the link that a received IPv6 packet belongs to.
    ///
    /// That is not its device's if it has passed the loopback device or a VRF.
    pub fn ipv6_link(&self) -> i32 {
        get!(self, skb_inet6_iif)
    }

    /// Returns the type of its network header.
    #[inline]
    pub fn ethertype(&self) -> u16 {
        get!(self, skb_ethertype)
    }

    /// Returns whether it is an IPv6 packet.
    #[inline]
    pub fn is_ipv6(&self) -> bool {
        u32::from(self.ethertype()) == bindings::ETH_P_IPV6
    }

    /// Returns whether it is an IP packet that was sent to the device's own link address.
    #[inline]
    pub fn is_ip_for_host(&self) -> bool {
        let ethertype = u32::from(self.ethertype());
        matches!(ethertype, bindings::ETH_P_IP | bindings::ETH_P_IPV6)
            && get!(self, skb_pkt_type) == bindings::PACKET_HOST
    }

    /// Returns the source of the Ethernet frame that it came in.
    pub fn link_source(&self) -> Option<MacAddr> {
        let has_header = get!(self, skb_link_header_len) >= bindings::ETH_HLEN;
        let source = has_header.then(|| get!(self, skb_ether_source))?;
        // SAFETY: The link header is in the linear part, and as long as Ethernet's.
        Some(unsafe { source.cast::<MacAddr>().read() })
    }

    /// Returns the VLAN id, or zero.
    #[inline]
    pub fn vlan_id(&self) -> u16 {
        get!(self, skb_vlan_id)
    }

    /// Returns a copy that shares no header with this packet.
    pub fn duplicate(&self) -> Option<Self> {
        // SAFETY: We hold a reference to the buffer, which the call only reads.
        let copy = unsafe { bindings::skb_copy(self.as_raw(), bindings::GFP_ATOMIC) };
        // INVARIANT: The copy is ours, with the same device and headers.
        Some(Self(SkBuff(NonNull::new(copy)?), PhantomData))
    }

    /// Returns the first `length` bytes to be edited, unless the buffer is shared.
    #[inline]
    pub fn headers_mut(&mut self, length: usize) -> Result<&mut [u8]> {
        if get!(self, skb_shared) {
            return Err(EBUSY);
        }
        // SAFETY: The buffer is unshared, and the call checks the length.
        to_result(unsafe { bindings::skb_ensure_writable(self.as_raw(), length.try_into()?) })?;
        // SAFETY: That call has made these bytes linear and ours alone.
        Ok(unsafe { slice::from_raw_parts_mut((*self.as_raw()).data, length) })
    }
}
