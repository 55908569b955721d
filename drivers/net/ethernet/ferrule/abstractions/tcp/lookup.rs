// SPDX-License-Identifier: GPL-2.0

//! Questions to a namespace's TCP: which sockets it has, and what it has counted.

use super::State;
use crate::abstractions::bindings;
use core::{
    net::{
        IpAddr,
        SocketAddr, //
    },
    ptr, //
};
use rdma_support::{
    net::{
        in6_addr,
        in_addr,
        NetDevice,
        NetRef, //
    },
    prelude::*, //
};

/// Returns the state of the socket that would get a segment that arrives on `device`, if any would.
pub(crate) fn state_of(
    device: &NetDevice,
    local: SocketAddr,
    peer: SocketAddr,
    rcu: &rcu::Guard,
) -> Option<State> {
    let (net, dif) = (device.net(rcu).as_raw(), device.ifindex());
    let (from, to) = (peer.port().to_be(), local.port().to_be());
    // SAFETY: RCU keeps the device's namespace valid, and the addresses outlast the calls.
    let sk = unsafe {
        match (peer.ip(), local.ip()) {
            (IpAddr::V4(peer), IpAddr::V4(local)) => {
                bindings::inet_lookup(net, in_addr(peer), from, in_addr(local), to, dif)
            }
            (IpAddr::V6(peer), IpAddr::V6(local)) => {
                let (peer, local) = (&in6_addr(peer), &in6_addr(local));
                bindings::inet6_lookup(net, ptr::null_mut(), 0, peer, from, local, to, dif)
            }
            _ => return None,
        }
    };
    // SAFETY: The lookup gave us a reference to a TCP socket.
    let state = (!sk.is_null()).then(|| unsafe { State::of(sk) })?;
    // SAFETY: This is that reference.
    unsafe { bindings::sock_gen_put(sk) };
    Some(state)
}

/// One of a namespace's SNMP counters.
///
/// # Invariants
///
/// `field` is one of `LINUX_MIB_*` if it `is_extended`, and otherwise one of `TCP_MIB_*`.
pub(crate) struct Snmp {
    pub(crate) name: &'static CStr,
    is_extended: bool,
    field: u32,
}

// INVARIANT: Each line agrees with the name of its field.
pub(crate) const COUNTERS: [Snmp; 6] = [
    snmp(c"tcp_in_segs", false, bindings::TCP_MIB_INSEGS),
    snmp(c"tcp_out_segs", false, bindings::TCP_MIB_OUTSEGS),
    snmp(c"tcp_retransmits", false, bindings::TCP_MIB_RETRANSSEGS),
    snmp(c"tcp_syn_cookies", true, bindings::LINUX_MIB_SYNCOOKIESSENT),
    snmp(c"tcp_listen_drops", true, bindings::LINUX_MIB_LISTENDROPS),
    snmp(
        c"tcp_time_wait_overflows",
        true,
        bindings::LINUX_MIB_TCPTIMEWAITOVERFLOW,
    ),
];

const fn snmp(name: &'static CStr, is_extended: bool, field: u32) -> Snmp {
    Snmp {
        name,
        is_extended,
        field,
    }
}

impl Snmp {
    /// Returns the count.
    pub(crate) fn read(&self, net: &NetRef) -> u64 {
        // SAFETY: The reference keeps the namespace alive, which never replaces its per-CPU tables.
        // By the type invariant, the field is one of the table's.
        unsafe {
            let table = match self.is_extended {
                true => (*net.as_raw()).mib.net_statistics.cast(),
                false => (*net.as_raw()).mib.tcp_statistics.cast(),
            };
            bindings::snmp_sum(table, self.field as c_int)
        }
    }
}
