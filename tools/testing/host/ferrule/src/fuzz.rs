// SPDX-License-Identifier: GPL-2.0

//! Entry points for fuzzers and property tests.

use crate::protocol::headers::{arrival, plain_v4_segment, segment, Arrival, Segment};

/// Reads a packet as the ingress hook and the backstop do.
pub fn demux(input: &[u8]) {
    let (at_ingress, at_input) = (segment(input), arrival(input));
    let is_plain = |it: &Segment| it.tuple.local.is_ipv4() && !it.has_options && input.len() >= 40;
    assert_eq!(plain_v4_segment(input), at_ingress.filter(is_plain));
    if let Some(found) = at_ingress {
        assert_eq!(
            at_input,
            Some(Arrival::Segment(found)),
            "the hooks disagree"
        );
        let padded = [input, &[0xff; 16]].concat();
        let tuple = segment(&padded[..]).map(|it| it.tuple);
        assert_eq!(tuple, Some(found.tuple), "padding matters");
    }
    let tuple = match at_input {
        Some(Arrival::Segment(found)) => found.tuple,
        Some(Arrival::Icmp(icmp)) => icmp.tuple,
        Some(Arrival::LaterFragment(to)) => return assert!(to.is_ipv6()),
        None => return,
    };
    // Whatever is steered was addressed to the tuple's local end.
    let destination = match input[0] >> 4 {
        4 => <[u8; 4]>::try_from(&input[16..20]).unwrap().into(),
        _ => std::net::IpAddr::from(<[u8; 16]>::try_from(&input[24..40]).unwrap()),
    };
    assert_eq!(tuple.local.ip(), destination);
    assert_eq!(tuple.peer.is_ipv4(), destination.is_ipv4());
    assert_eq!(
        tuple.key() == tuple.reversed().key(),
        tuple.local == tuple.peer
    );
}
