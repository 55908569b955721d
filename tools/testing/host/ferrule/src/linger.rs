// SPDX-License-Identifier: GPL-2.0

//! A closing connection in virtual time.

use crate::protocol::linger::{Linger, Progress, Verdict};

const MINUTE: u64 = 60_000;

/// Looks whenever the verdict asks for it. Returns the last verdict and its time.
fn run(orphan_retries: u32, peer: impl Fn(u64) -> Progress) -> (Verdict, u64) {
    let (mut linger, mut now) = (Linger::default(), 0);
    loop {
        match linger.judge(now, peer(now), orphan_retries, 10_000) {
            Verdict::Wait(ms) => now += ms,
            verdict => return (verdict, now),
        }
    }
}

#[test]
fn a_peer_that_takes_nothing_gets_as_long_as_from_an_orphan() {
    for (retries, minutes) in [(0, 8), (3, 8), (15, 30)] {
        let end = run(retries, |_| Progress::Acknowledged(1));
        assert_eq!(end, (Verdict::Abort, minutes * MINUTE));
    }
}

#[test]
fn a_slow_peer_gets_everything_and_then_a_short_time_to_close() {
    let end = run(0, |now| match now / MINUTE {
        minutes @ ..100 => Progress::Acknowledged(minutes as u32 / 7),
        _ => Progress::Delivered,
    });
    assert_eq!(end, (Verdict::Release, 100 * MINUTE + 10_000));
}
