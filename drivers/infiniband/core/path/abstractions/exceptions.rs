// SPDX-License-Identifier: GPL-2.0

//! Teaches the host's routing what ICMP has said about a flow that has no socket there.

use super::{
    bindings,
    route::Flow, //
};
use crate::protocol::{
    icmp::{
        self,
        Redirect, //
    },
    Ends, //
};
use core::ptr::NonNull;
use kernel::{
    prelude::*,
    sync::rcu, //
};
use rdma_support::net::NetDevice;

/// An ICMP error as the routing code expects it: linear, with `data` at the quoted header.
///
/// # Invariants
///
/// It owns the buffer.
struct ErrorPacket(NonNull<bindings::sk_buff>);

impl ErrorPacket {
    /// Copies `packet`, in which the offsets must lie.
    fn new(packet: &[u8], icmp_offset: usize, quote_offset: usize) -> Result<Self> {
        let len = packet.len().try_into()?;
        let (icmp_offset, quote_offset) = (icmp_offset.try_into()?, quote_offset.try_into()?);
        // SAFETY: It has no requirements.
        let skb = Self(NonNull::new(unsafe { bindings::alloc_skb_atomic(len) }).ok_or(ENOMEM)?);
        let raw = skb.0.as_ptr();
        // SAFETY: The buffer has room for `len` bytes, and `packet` has as many.
        unsafe { bindings::skb_put_data(raw, packet.as_ptr().cast(), len) };
        // SAFETY: The buffer is ours.
        unsafe { bindings::skb_reset_network_header(raw) };
        // SAFETY: The buffer is ours.
        unsafe { bindings::skb_set_transport_header(raw, icmp_offset) };
        // SAFETY: The buffer is ours and linear.
        unsafe { bindings::skb_pull(raw, quote_offset) };
        Ok(skb)
    }
}

impl Drop for ErrorPacket {
    fn drop(&mut self) {
        // SAFETY: By the invariant, we own the buffer.
        unsafe { bindings::consume_skb(self.0.as_ptr()) };
    }
}

/// Lowers the flow's path MTU, within the host's limits. Never sleeps.
pub(crate) fn update_mtu(flow: &Flow<'_>, mtu: u32) -> Result {
    let packet = ErrorPacket::new(&icmp::quote(&flow.ends), 0, 0)?;
    let (skb, net) = (packet.0.as_ptr(), flow.net.as_raw());
    match flow.ends {
        // SAFETY: The namespace is valid, and the buffer's data is an IPv4 header.
        Ends::V4(..) => unsafe {
            bindings::ipv4_update_pmtu(skb, net, mtu, flow.ifindex, bindings::IPPROTO_TCP as u8)
        },
        // SAFETY: The namespace is valid, and the buffer's data is an IPv6 header.
        Ends::V6(..) => unsafe {
            bindings::ip6_update_pmtu(skb, net, mtu.to_be(), flow.ifindex, 0, Default::default())
        },
    }
    Ok(())
}

/// Applies a redirect that came in on `device`, if it is from the present gateway and the host
/// accepts redirects. Never sleeps.
pub(crate) fn redirect(device: &NetDevice, redirect: &Redirect<'_>) -> Result {
    let packet = ErrorPacket::new(
        redirect.packet(),
        redirect.icmp_offset(),
        redirect.quote_offset(),
    )?;
    let rcu = rcu::read_lock();
    let (skb, net) = (packet.0.as_ptr(), device.net(&rcu).as_raw());
    // SAFETY: The buffer is ours, and the device outlives it.
    unsafe { bindings::skb_set_dev(skb, device.as_raw()) };
    match redirect.ends() {
        // SAFETY: RCU is held. `Redirect` vouches for whole IPv4 and ICMP headers at the offsets.
        Ends::V4(..) => unsafe { bindings::ipv4_redirect(skb, net, device.ifindex(), 0) },
        // SAFETY: RCU is held. `Redirect` vouches for whole IPv6 and ICMPv6 headers at the offsets.
        Ends::V6(..) => unsafe {
            bindings::ip6_redirect(skb, net, device.ifindex(), 0, Default::default())
        },
    }
    Ok(())
}
