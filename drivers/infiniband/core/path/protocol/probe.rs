// SPDX-License-Identifier: GPL-2.0

//! ARP (RFC 826) and neighbour discovery (RFC 4861 sections 4.3 and 4.4), as far as the host's own
//! code cannot do it for us: asking a MAC address that its table has forgotten, and hearing of an
//! IP address that has no entry there.

use super::{
    icmp::{
        word_sum,
        ICMPV6, //
    },
    Mac,
    Station, //
};
use core::net::IpAddr;

pub(crate) const ETHERTYPE_ARP: u16 = 0x0806;
pub(crate) const ETHERTYPE_IPV6: u16 = 0x86dd;

pub(crate) const ARP_LEN: usize = 28;
/// An IPv6 header, and a solicitation or advertisement without its options.
pub(crate) const DISCOVERY_LEN: usize = 64;
pub(crate) const OPTION_LEN: usize = 8;

/// Ethernet and IPv4, the lengths of their addresses, and the high byte of the operation.
const ARP_HEADER: [u8; 7] = [0, 1, 8, 0, 6, 4, 0];
const ARP_REQUEST: u8 = 1;
const ARP_REPLY: u8 = 2;
const SOLICITATION: u8 = 135;
const ADVERTISEMENT: u8 = 136;
const SOLICITED: u8 = 0x40;
const OPTION_SOURCE_MAC: u8 = 1;
const OPTION_TARGET_MAC: u8 = 2;

/// The payload of a frame that asks a station for its address.
pub(crate) enum Probe {
    Arp([u8; ARP_LEN]),
    Solicitation([u8; DISCOVERY_LEN + OPTION_LEN]),
}

fn joined<const N: usize>(parts: &[&[u8]]) -> [u8; N] {
    let mut bytes = parts.iter().flat_map(|part| part.iter());
    core::array::from_fn(|_| bytes.next().copied().unwrap_or_default())
}

impl Probe {
    /// Returns `None` unless the addresses are of one family.
    pub(crate) fn new(from: Station, target: IpAddr) -> Option<Self> {
        match (from.ip, target) {
            (IpAddr::V4(source), IpAddr::V4(target)) => Some(Self::Arp(joined(&[
                &ARP_HEADER,
                &[ARP_REQUEST],
                &from.mac,
                &source.octets(),
                &[0; 6],
                &target.octets(),
            ]))),
            (IpAddr::V6(source), IpAddr::V6(target)) => {
                const LENGTH: u8 = 32;
                let (source, target) = (source.octets(), target.octets());
                let packet = |[high, low]: [u8; 2]| -> [u8; DISCOVERY_LEN + OPTION_LEN] {
                    joined(&[
                        &[0x60, 0, 0, 0, 0, LENGTH, ICMPV6, 255],
                        &source,
                        &target,
                        &[SOLICITATION, 0, high, low, 0, 0, 0, 0],
                        &target,
                        &[OPTION_SOURCE_MAC, 1],
                        &from.mac,
                    ])
                };
                // The pseudo-header is the two addresses, the length and the protocol.
                let sum = word_sum(&[&[0, LENGTH, 0, ICMPV6], packet([0, 0]).get(8..)?]);
                let checksum = u16::try_from(0xffff - sum % 0xffff).ok()?;
                Some(Self::Solicitation(packet(checksum.to_be_bytes())))
            }
            _ => None,
        }
    }

    pub(crate) fn ethertype_and_payload(&self) -> (u16, &[u8]) {
        match self {
            Self::Arp(payload) => (ETHERTYPE_ARP, payload),
            Self::Solicitation(payload) => (ETHERTYPE_IPV6, payload),
        }
    }
}

/// A packet that says which MAC address an IP address has. It is a hint, and never believed.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Claim {
    pub(crate) station: Station,
    /// It answers a question.
    pub(crate) is_reply: bool,
}

impl Claim {
    pub(crate) fn from_arp(packet: &[u8]) -> Option<Self> {
        let (operation, rest) = packet.strip_prefix(&ARP_HEADER)?.split_first()?;
        let (mac, rest) = rest.split_first_chunk()?;
        let ip = IpAddr::from(*rest.first_chunk::<4>()?);
        Some(Self {
            station: Station { ip, mac: *mac },
            is_reply: *operation == ARP_REPLY,
        })
    }

    /// `option` is the first option, if there is one. `sender` is the frame's source.
    pub(crate) fn from_ipv6(
        packet: &[u8],
        option: Option<[u8; OPTION_LEN]>,
        sender: Mac,
    ) -> Option<Self> {
        // A hop limit of 255 proves that no router has forwarded it.
        if packet.get(6..8)? != [ICMPV6, 255] || packet.get(40..42)? != [ADVERTISEMENT, 0] {
            return None;
        }
        let ip = IpAddr::from(*packet.get(48..)?.first_chunk::<16>()?);
        let mac = match option {
            Some([OPTION_TARGET_MAC, 1, mac @ ..]) => mac,
            _ => sender,
        };
        Some(Self {
            station: Station { ip, mac },
            is_reply: packet.get(44)? & SOLICITED != 0,
        })
    }
}
