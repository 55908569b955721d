// SPDX-License-Identifier: GPL-2.0

//! Wire layouts, paths and time-outs.

use proptest::{
    collection::vec,
    prelude::*,
    test_runner::{
        RngAlgorithm,
        TestRng,
        TestRunner, //
    }, //
};

use crate::{
    fuzz::{
        self,
        emitted, //
    },
    protocol::{
        field::Bytes,
        message::*,
        path::*,
        time, //
    }, //
};

fn check<S: Strategy>(cases: u32, strategy: S, test: impl Fn(S::Value)) {
    let config = ProptestConfig {
        cases,
        failure_persistence: None,
        ..ProptestConfig::default()
    };
    TestRunner::new_with_rng(config, TestRng::deterministic_rng(RngAlgorithm::ChaCha))
        .run(&strategy, |value| {
            test(value);
            Ok(())
        })
        .unwrap();
}

#[test]
fn any_datagram_survives_a_round_trip() {
    check(3000, vec(any::<u8>(), 200..300), |input| {
        fuzz::cm_message(&input)
    });
}

#[test]
fn any_conversation_keeps_its_timer() {
    check(300, vec(any::<u8>(), 0..96 * 80), |input| {
        fuzz::cm_conversation(&input)
    });
}

#[test]
fn packed_fields_of_a_req_are_where_the_specification_has_them() {
    let req = Req {
        qpn: 0xff12_3456,
        responder_resources: 0x78,
        remote_response_timeout: 0b10100,
        transport: 0b01,
        flow_control: true,
        mtu: 5,
        rnr_retry_count: 6,
        max_retries: 15,
        extended_transport: 1,
        primary: WirePath {
            flow_label: 0xabcde,
            rate: 0x23,
            service_level: 9,
            subnet_local: true,
            ack_timeout: 19,
            ..WirePath::default()
        },
        private_data: Bytes([0xee; 92]),
        ..Req::default()
    };
    let mad = emitted(&Message::new(0x0102, Body::Req(req)));
    assert_eq!(mad[..4], [1, 7, 2, 3]);
    assert_eq!(mad[14..18], [1, 2, 0, 0x10]);
    let body = &mad[24..];
    assert_eq!(body[32..36], [0x12, 0x34, 0x56, 0x78]);
    assert_eq!(body[43], 0b1010_0011);
    assert_eq!(body[50..52], [0x56, 0xf1]);
    assert_eq!(body[88..96], [0xab, 0xcd, 0xe0, 0x23, 0, 0, 0x98, 19 << 3]);
    assert_eq!((body[139], body[140], body[231]), (0, 0xee, 0xee));
}

#[test]
fn other_classes_versions_methods_and_attributes_are_refused() {
    let good = emitted(&Message::new(0, Body::Apr(Apr::default())));
    assert!(Message::parse(&good).is_some());
    for (byte, value) in [(1, 3), (2, 1), (3, 0x81), (16, 1), (17, 0x0f), (17, 0x1b)] {
        let mut bad = good;
        bad[byte] = value;
        assert_eq!(Message::parse(&bad), None, "byte {byte}");
    }
}

#[test]
fn lengths_are_held_to_their_fields() {
    assert!(Rej::new(1, &[0; 72], &[0; 148]).is_some());
    assert!(Rej::new(1, &[0; 73], &[]).is_none());
    assert!(Rej::new(1, &[], &[0; 149]).is_none());
    assert_eq!(Rej::default().info.clamp_length(127), 72);
}

#[test]
fn the_receiver_sees_the_senders_path_reversed() {
    let lids = (1..0xc000u32, 1..0x100_0000u32);
    check(500, (lids, any::<[u8; 8]>()), |((near, far), prefix)| {
        let gid = |last| {
            let mut gid = Bytes::padded(&prefix).unwrap();
            gid.0[15] = last;
            gid
        };
        let path = Path {
            fabric: Fabric::Opa,
            source_gid: gid(1),
            destination_gid: gid(2),
            source_lid: near,
            destination_lid: far,
            ..Path::default()
        };
        let req = Req {
            primary: path.to_wire(0, None),
            ..Req::default()
        };
        let arrival = Arrival {
            fabric: Fabric::Opa,
            source_lid: near,
            ..Arrival::default()
        };
        let back = req.paths(&arrival);
        assert_eq!(
            (back.primary.source_lid, back.primary.destination_lid),
            (far, near)
        );
        assert_eq!(back.primary.fabric == Fabric::Opa, far >= 0xc000);
        assert_eq!(back.alternate, None);
    });
}

#[test]
fn only_roce_v2_holds_a_req_to_its_packets_source() {
    let mut req = Req::default();
    req.primary.local_gid = Bytes([1; 16]);
    let from = |fabric, source| Arrival {
        fabric,
        source_gid: Bytes([source; 16]),
        ..Arrival::default()
    };
    assert!(req.has_false_source(&from(Fabric::RoceV2, 2)));
    assert!(!req.has_false_source(&from(Fabric::RoceV2, 1)));
    assert!(!req.has_false_source(&from(Fabric::RoceV1, 2)));
    assert!(!req.has_false_source(&from(Fabric::InfiniBand, 2)));
}

#[test]
fn a_sum_of_times_is_the_nearest_power_of_two() {
    for (a, b) in (0..31).flat_map(|a| (0..31).map(move |b| (a, b))) {
        let exact = (1u64 << a) + (1u64 << b);
        let rounded = 1u64 << time::sum(a, b);
        assert!(
            3 * rounded > 2 * exact && 3 * rounded <= 4 * exact,
            "{a} {b}"
        );
    }
    assert_eq!(time::sum(255, 255), 31);
    assert_eq!([0, 8, 20, 255].map(time::millis), [1, 1, 4096, 1 << 23]);
}
