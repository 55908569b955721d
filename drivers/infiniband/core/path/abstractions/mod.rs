// SPDX-License-Identifier: GPL-2.0

//! Safe wrappers over the events of routes and neighbours, and the entry points of `rdma_cm`.

pub(crate) mod cm;
pub(crate) mod events;

use crate::protocol::PathState;
use core::net::IpAddr;
use rdma_support::net::Flow;

rdma_support::crate_bindings!();

/// Returns the `tracking` parameter.
pub(crate) fn tracking() -> bool {
    // SAFETY: It has no requirements.
    unsafe { bindings::rdma_path_tracking() }
}

/// Returns the `max_paths` parameter.
pub(crate) fn max_paths() -> u32 {
    // SAFETY: It has no requirements.
    unsafe { bindings::rdma_path_max_paths() }
}

/// Fires the `rdma_path_change` tracepoint.
pub(crate) fn trace_change(ifindex: i32, flow: &Flow, state: &PathState) {
    let as_gid = |address| match address {
        IpAddr::V4(address) => address.to_ipv6_mapped().octets(),
        IpAddr::V6(address) => address.octets(),
    };
    let (source, destination) = (flow.source.ip(), flow.destination.ip());
    let (mac, mtu) = state.mac_and_mtu();
    let name = state.name();
    // SAFETY: The addresses have 16, 16 and 6 bytes, and `name` comes with its length.
    unsafe {
        bindings::rdma_path_trace_change(
            ifindex,
            as_gid(source).as_ptr(),
            as_gid(destination).as_ptr(),
            name.as_ptr(),
            name.len(),
            mac.as_ptr(),
            mtu,
        )
    };
}
