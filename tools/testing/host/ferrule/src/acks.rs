// SPDX-License-Identifier: GPL-2.0

use crate::protocol::acks::{
    Ack::{
        self,
        AsUsual,
        Delayed,
        Withheld, //
    },
    Unacknowledged, //
};

/// Reads messages of these sizes, with no acknowledgement between them.
fn verdicts<const N: usize>(count: &mut Unacknowledged, sizes: [usize; N], mss: usize) -> [Ack; N] {
    let mut bytes = 0;
    sizes.map(|size| {
        bytes += size;
        count.add(size, bytes, mss)
    })
}

#[test]
fn every_fifth_segment_is_acknowledged_and_the_count_starts_again() {
    let count = &mut Unacknowledged::default();
    for _ in 0..2 {
        let expected = [Delayed, Withheld, Withheld, Withheld, AsUsual];
        assert_eq!(verdicts(count, [88; 5], 1448), expected);
    }
    assert_eq!(verdicts(count, [4120; 2], 1448), [Withheld, AsUsual]);
}

#[test]
fn large_segments_are_limited_by_their_bytes() {
    let count = &mut Unacknowledged::default();
    assert_eq!(
        verdicts(count, [8000; 3], 8948),
        [Delayed, Withheld, AsUsual]
    );
}

#[test]
fn bytes_that_ended_no_message_count_too() {
    assert_eq!(Unacknowledged::default().add(100, 6000, 1448), AsUsual);
}

#[test]
fn nothing_is_withheld_once_an_answer_has_carried_the_acknowledgement() {
    assert_eq!(Unacknowledged::default().add(4120, 0, 1448), AsUsual);
}
