// SPDX-License-Identifier: GPL-2.0

//! Time-outs. The protocol gives each as an exponent: the time is 4.096 µs × 2^exponent.

const LARGEST: u8 = 31;

/// What our MRA asks for, about 66 s. It is also the most that a peer can make us wait at a time.
pub(crate) const SERVICE_TIMEOUT: u8 = 24;

/// Converts an exponent to milliseconds, taking 4.096 µs × 2^8 for one.
pub(crate) fn millis(exponent: u8) -> u32 {
    1 << exponent.min(LARGEST).saturating_sub(8)
}

/// Converts an exponent that the peer chose. Left alone, one could ask for over two hours.
pub(crate) fn peer_millis(exponent: u8) -> u32 {
    millis(exponent.min(SERVICE_TIMEOUT))
}

/// The time for a packet's way out and back, from the lifetime of one packet.
pub(crate) fn round_trip(packet_lifetime: u8) -> u8 {
    packet_lifetime.saturating_add(1).min(LARGEST)
}

/// Adds two times. The longer is doubled if the other is at least half of it.
pub(crate) fn sum(a: u8, b: u8) -> u8 {
    let carry = u8::from(a.abs_diff(b) <= 1);
    a.max(b).saturating_add(carry).min(LARGEST)
}
