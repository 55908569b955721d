// SPDX-License-Identifier: GPL-2.0

//! The requests that set up routing in an engine's namespace.
//!
//! There, every packet that arrives is local and every packet that is sent leaves by its
//! socket's device. The kernel exports no function for this, so it is asked as `ip` would ask.

use core::net::Ipv6Addr;

const RTM_NEWLINK: u16 = 16;
const RTM_NEWROUTE: u16 = 24;
const RTM_NEWNEIGH: u16 = 28;
const RTM_NEWRULE: u16 = 32;
const RTM_DELRULE: u16 = 33;
const REQUEST_AND_ACK: u16 = 0x5;
const REPLACE: u16 = 0x100;
const CREATE: u16 = 0x400;

const IFF_UP: u32 = 1;
const RTA_OIF: u16 = 4;
const RTA_GATEWAY: u16 = 5;
const RTA_PRIORITY: u16 = 6;
const RTA_METRICS: u16 = 8;
const RTAX_ADVMSS: u16 = 8;
const NDA_DST: u16 = 1;
const NUD_PERMANENT: u16 = 0x80;
const RULE_INVERT: u32 = 2;
const FRA_IIFNAME: u16 = 3;
const FRA_PRIORITY: u16 = 6;
const TO_TABLE: u8 = 1;
const TABLE_MAIN: u8 = 254;
const TABLE_LOCAL: u8 = 255;
const PROTOCOL_STATIC: u8 = 4;
const SCOPE_UNIVERSE: u8 = 0;
const SCOPE_HOST: u8 = 254;
const TYPE_UNICAST: u8 = 1;
const TYPE_LOCAL: u8 = 2;

const CAPACITY: usize = 96;

/// IPv6's next hop. Without one, each peer would take a slot in the host's neighbour table.
const GATEWAY: Ipv6Addr = Ipv6Addr::new(0xfe80, 0, 0, 0, 0, 0, 0, 1);

/// The MSS by which TCP sizes a new connection's buffers. The SYN gets that of the host's route.
const NOMINAL_MSS: u32 = 1460;

/// An address family.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[repr(u8)]
pub(crate) enum Family {
    V4 = 2,
    V6 = 10,
}

/// One request.
pub(crate) struct Request {
    bytes: [u8; CAPACITY],
    length: usize,
}

impl Request {
    fn new(kind: u16, flags: u16) -> Self {
        let empty = Self {
            bytes: [0; CAPACITY],
            length: 4,
        };
        let ([a, b], [c, d]) = (kind.to_ne_bytes(), (flags | REQUEST_AND_ACK).to_ne_bytes());
        empty.put(&[a, b, c, d]).put(&[0; 8])
    }

    /// Appends bytes and padding. What does not fit is cut off, and the kernel refuses the rest.
    fn put(mut self, bytes: &[u8]) -> Self {
        for (slot, byte) in self.bytes.iter_mut().skip(self.length).zip(bytes) {
            *slot = *byte;
        }
        self.length = (self.length + bytes.len().next_multiple_of(4)).min(CAPACITY);
        self.bytes[..4].copy_from_slice(&(self.length as u32).to_ne_bytes());
        self
    }

    fn attribute(self, kind: u16, value: &[u8]) -> Self {
        let ([a, b], [c, d]) = ((value.len() as u16 + 4).to_ne_bytes(), kind.to_ne_bytes());
        self.put(&[a, b, c, d]).put(value)
    }

    fn default_route(family: Family, table: u8, scope: u8, kind: u8, ifindex: i32) -> Self {
        Self::new(RTM_NEWROUTE, CREATE)
            .put(&[family as u8, 0, 0, 0, table, PROTOCOL_STATIC, scope, kind])
            .put(&[0; 4])
            .attribute(RTA_OIF, &ifindex.to_ne_bytes())
            // Routes with one priority would replace each other, or share the traffic.
            .attribute(RTA_PRIORITY, &ifindex.to_ne_bytes())
    }

    fn local_rule(kind: u16, flags: u16, family: Family, priority: u32, rule_flags: u32) -> Self {
        Self::new(kind, flags)
            .put(&[family as u8, 0, 0, 0, TABLE_LOCAL, 0, 0, TO_TABLE])
            .put(&rule_flags.to_ne_bytes())
            .attribute(FRA_PRIORITY, &priority.to_ne_bytes())
    }

    /// Brings a device up.
    pub(crate) fn link_up(ifindex: i32) -> Self {
        Self::new(RTM_NEWLINK, 0)
            .put(&[0; 4])
            .put(&ifindex.to_ne_bytes())
            .put(&IFF_UP.to_ne_bytes())
            .put(&IFF_UP.to_ne_bytes())
    }

    /// Keeps a family's local table for the packets that arrive.
    pub(crate) fn rules(family: Family) -> [Self; 2] {
        [
            Self::local_rule(RTM_DELRULE, 0, family, 0, 0),
            Self::local_rule(RTM_NEWRULE, CREATE, family, 1, RULE_INVERT)
                .attribute(FRA_IIFNAME, b"lo\0"),
        ]
    }

    /// Routes one family through a device.
    ///
    /// The local default goes in the local table itself, since IPv4 sends a reset only from an
    /// address that it finds there. The one neighbour is permanent: the table is the whole
    /// machine's, and an entry that it evicted while full could not come back.
    pub(crate) fn routes(family: Family, ifindex: i32) -> [Self; 3] {
        let ([a, b], [c, d]) = (8u16.to_ne_bytes(), RTAX_ADVMSS.to_ne_bytes());
        let metrics = [[a, b, c, d], NOMINAL_MSS.to_ne_bytes()];
        let out = Self::default_route(family, TABLE_MAIN, SCOPE_UNIVERSE, TYPE_UNICAST, ifindex)
            .attribute(RTA_METRICS, metrics.as_flattened());
        let neighbour = Self::new(RTM_NEWNEIGH, CREATE | REPLACE)
            .put(&[family as u8])
            .put(&ifindex.to_ne_bytes())
            .put(&NUD_PERMANENT.to_ne_bytes());
        let local = Self::default_route(family, TABLE_LOCAL, SCOPE_HOST, TYPE_LOCAL, ifindex);
        match family {
            Family::V4 => [out, neighbour.attribute(NDA_DST, &[0; 4]), local],
            Family::V6 => [
                out.attribute(RTA_GATEWAY, &GATEWAY.octets()),
                neighbour.attribute(NDA_DST, &GATEWAY.octets()),
                local,
            ],
        }
    }

    /// Returns the message.
    pub(crate) fn as_bytes(&self) -> &[u8] {
        self.bytes.get(..self.length).unwrap_or_default()
    }
}
