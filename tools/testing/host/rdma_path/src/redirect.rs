// SPDX-License-Identifier: GPL-2.0

use crate::{
    fuzz::{
        self,
        mend_checksum, //
    },
    protocol::{
        icmp::{
            Redirect, //
        },
        Ends, //
    }, //
};
use proptest::{
    collection::vec,
    prelude::*,
    test_runner::{
        Config,
        RngAlgorithm,
        TestRng,
        TestRunner, //
    }, //
};

const V4: Ends = Ends::V4([10, 0, 1, 1], [10, 0, 2, 2]);
const V6: Ends = Ends::V6([1; 16], [2; 16]);
const ROCE_UDP: [u8; 8] = [0xc0, 0, 0x12, 0xb7, 0, 8, 0, 0];

fn edited(mut packet: Vec<u8>, offset: usize, value: u8) -> Vec<u8> {
    packet[offset] = value;
    mend_checksum(&mut packet).unwrap();
    packet
}

/// An IP header with only its version and addresses.
fn quote(ends: &Ends) -> [u8; 40] {
    let mut header = [0; 40];
    match ends {
        Ends::V4(source, destination) => {
            header[0] = 0x45;
            header[12..16].copy_from_slice(source);
            header[16..20].copy_from_slice(destination);
        }
        Ends::V6(source, destination) => {
            header[0] = 0x60;
            header[8..24].copy_from_slice(source);
            header[24..].copy_from_slice(destination);
        }
    }
    header
}

fn redirect_v4() -> Vec<u8> {
    let outer = [
        0x45, 0, 0, 56, 0, 0, 0, 0, 64, 1, 0, 0, 10, 0, 1, 101, 10, 0, 1, 1,
    ];
    let icmp = [5, 1, 0, 0, 10, 0, 1, 102];
    edited(
        [&outer[..], &icmp, &quote(&V4)[..20], &ROCE_UDP].concat(),
        28 + 9,
        17,
    )
}

fn redirect_v6() -> Vec<u8> {
    let outer = [
        &[0x60, 0, 0, 0, 0, 104, 58, 255, 0xfe, 0x80][..],
        &[7; 14],
        &[1; 16],
    ]
    .concat();
    let icmp = [&[137, 0, 0, 0, 0, 0, 0, 0][..], &[3; 16], &[2; 16]].concat();
    let options = [2, 1, 2, 0, 0, 0, 0, 9, 4, 7, 0, 0, 0, 0, 0, 0];
    edited(
        [&outer[..], &icmp, &options, &quote(&V6), &ROCE_UDP].concat(),
        96 + 6,
        17,
    )
}

#[test]
fn finds_the_quoted_flow() {
    for (packet, ends, offset) in [(redirect_v4(), V4, 28), (redirect_v6(), V6, 96)] {
        let padded = [&packet[..], &[0xee; 5]].concat();
        let found = Redirect::parse(&padded).unwrap();
        assert_eq!((found.ends(), found.quote_offset()), (ends, offset));
        assert_eq!(found.packet(), packet);
        assert!(found.quotes_roce());

        let other_port = edited(packet.clone(), packet.len() - 5, 0);
        assert!(!Redirect::parse(&other_port).unwrap().quotes_roce());
    }
}

#[test]
fn refuses_a_short_or_damaged_packet() {
    for mut packet in [redirect_v4(), redirect_v6()] {
        assert!((0..packet.len()).all(|len| Redirect::parse(&packet[..len]).is_none()));
        *packet.last_mut().unwrap() ^= 1;
        assert_eq!(Redirect::parse(&packet), None);
    }
}

#[test]
fn refuses_what_the_host_would() {
    for (what, packet) in [
        ("another type", edited(redirect_v4(), 20, 3)),
        ("a short quoted header", edited(redirect_v4(), 28, 0x44)),
        ("forwarded", edited(redirect_v6(), 7, 254)),
        ("a global sender", edited(redirect_v6(), 8, 0x20)),
        ("a code", edited(redirect_v6(), 41, 1)),
        ("another destination", edited(redirect_v6(), 64, 9)),
        ("an empty option", edited(redirect_v6(), 81, 0)),
        ("an overlong option", edited(redirect_v6(), 89, 8)),
    ] {
        assert_eq!(Redirect::parse(&packet), None, "{what}");
    }
}

pub(crate) fn runner() -> TestRunner {
    let config = Config {
        cases: 5000,
        failure_persistence: None,
        ..Config::default()
    };
    TestRunner::new_with_rng(config, TestRng::deterministic_rng(RngAlgorithm::ChaCha))
}

#[test]
fn offsets_stay_inside_any_edited_packet() {
    let edits = vec((any::<usize>(), any::<u8>()), 0..4);
    let outcome = runner().run(&(any::<bool>(), edits), |(v6, edits)| {
        let mut packet = if v6 { redirect_v6() } else { redirect_v4() };
        let len = packet.len();
        edits
            .into_iter()
            .for_each(|(offset, value)| packet[offset % len] = value);
        fuzz::redirect(&packet);
        Ok(())
    });
    outcome.unwrap();
}
