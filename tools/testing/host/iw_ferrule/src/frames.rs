// SPDX-License-Identifier: GPL-2.0

//! MPA frames, negotiation, the ring layout and the access check.

use crate::{
    check,
    fuzz::{self, frame_bytes, read_frame},
    protocol::{
        ddp::{Place, SendKind},
        grant::{Access, Denied, Domain, Extent, Grant, Invalidator, Rights},
        mpa::{Frame, Header, Kind, Malformed, RtrSet},
        negotiate::{self, Depths, Policy, Role},
        rings::{self, Arming, Owner, SEND_WORDS},
        terminate::Cause,
        work::{Completion, Opcode, Operation, Payload, SgList, Sge, Status},
    },
};
use proptest::{collection::vec, prelude::*};

const WISH: Depths = Depths { ird: 3, ord: 5 };
const BOTH: RtrSet = RtrSet {
    send: false,
    write: true,
    read: true,
};

fn header(kind: Kind, bytes: &[u8]) -> Header {
    read_frame(kind, bytes, 1).frame().unwrap().unwrap().header
}

#[test]
fn request_has_the_layout_of_rfc_6581() {
    let request = negotiate::request(
        &Policy {
            enhanced: true,
            crc: true,
            rtr: BOTH,
        },
        WISH,
    );
    let bytes = b"MPA ID Req Frame\x50\x02\x00\x06\x80\x03\xc0\x05hi";
    assert_eq!(
        frame_bytes(&Frame {
            header: request,
            private: b"hi"
        }),
        bytes
    );
    assert_eq!(header(Kind::Request, bytes), request);
}

#[test]
fn what_is_not_mpa_is_known_early() {
    for (bytes, why) in [
        (&b"G"[..], Malformed::Key),
        (b"MPA ID Rep", Malformed::Key),
        (b"MPA ID Req Frame\0\0\0\0", Malformed::Revision),
        (b"MPA ID Req Frame\0\x01\x02\x01", Malformed::Length),
        (b"MPA ID Req Frame\x10\x02\0\x03abc", Malformed::Length),
    ] {
        assert_eq!(read_frame(Kind::Request, bytes, 1).frame(), Some(Err(why)));
    }
}

#[test]
fn both_ends_reach_terms_that_fit() {
    let depths = || (0..=128u16, 0..=128u16).prop_map(|(ird, ord)| Depths { ird, ord });
    check(
        1000,
        (depths(), depths(), any::<[bool; 4]>()),
        |(near, far, [crc, far_crc, write, read])| {
            let rtr = RtrSet {
                send: false,
                write,
                read,
            };
            let request = negotiate::request(
                &Policy {
                    enhanced: true,
                    crc,
                    rtr,
                },
                near,
            );
            let (reply, far) = negotiate::accept(&request, far_crc, far);
            let near = negotiate::conclude(&request, near, &reply).unwrap();
            assert!(near.depths.ord <= far.depths.ird && far.depths.ord <= near.depths.ird);
            assert_eq!(
                (near.framing.crc, far.framing.crc),
                (crc || far_crc, crc || far_crc)
            );
            let (Role::Initiator(sent), Role::Responder(awaited)) = (near.role, far.role) else {
                panic!("{near:?} {far:?}");
            };
            assert_eq!((sent, sent.is_some()), (awaited, write || read));
        },
    );
}

#[test]
fn replies_that_cannot_be_met_are_terminated() {
    let request = negotiate::request(
        &Policy {
            enhanced: true,
            crc: false,
            rtr: BOTH,
        },
        WISH,
    );
    let conclude = |rest: &[u8]| {
        let reply = header(Kind::Reply, &[b"MPA ID Rep Frame", rest].concat());
        negotiate::conclude(&request, WISH, &reply).map(|terms| (terms.depths, terms.role))
    };
    assert_eq!(
        conclude(b"\x10\x02\0\x04\x80\x01\x80\x81"),
        Err(Cause::MPA_INSUFFICIENT_IRD)
    );
    assert_eq!(
        conclude(b"\x10\x02\0\x04\xc0\x01\x00\x01"),
        Err(Cause::MPA_NO_MATCHING_RTR)
    );
    let ordinary = conclude(b"\x10\x02\0\x04\x00\x01\x00\x01");
    assert_eq!(ordinary.unwrap().1, Role::Initiator(None));
    assert_eq!(conclude(b"\x00\x01\0\0"), Ok((WISH, Role::Initiator(None))));
    assert_eq!(conclude(b"\x10\x02\0\x04\xbf\xff\xbf\xff").unwrap().0, WISH);
}

#[test]
fn any_bytes_make_a_frame_or_an_error() {
    let fields = (
        any::<[u8; 2]>(),
        0..4u8,
        0..3u8,
        any::<u8>(),
        vec(any::<u8>(), 0..600),
    );
    check(
        2000,
        fields,
        |([mode, flags], revision, high, low, body)| {
            fuzz::mpa(&[&[mode, flags, revision, high, low], &body[..]].concat());
        },
    );
}

#[test]
#[cfg(target_endian = "little")]
fn entries_have_the_layout_of_the_user_abi() {
    // id; flags, count, opcode, rkey; remote address; address; length, lkey
    let mut entry = [0; SEND_WORDS];
    entry[..5].copy_from_slice(&[9, 0x0000_abcd_0501_001d, 0, 0x1000, 0x0000_0077_0000_0040]);
    let request = rings::decode_send(&entry, Owner::Process);
    let sge = Sge {
        place: Place {
            stag: 0x77,
            offset: 0x1000,
        },
        len: 64,
    };
    let kind = SendKind {
        solicited: true,
        invalidate: Some(0xabcd),
    };
    assert_eq!(
        request.operation,
        Operation::Send(Payload::Gather(SgList::new([sge]).unwrap()), kind)
    );
    assert_eq!(
        (request.id, request.signalled, request.fenced),
        (9, true, true)
    );
    assert_eq!(rings::encode_send(&request), entry);

    // id; flags, opcode, status, length; immediate data; QP number
    let completion = Completion {
        len: 5,
        ..Completion::new(9, Opcode::Receive, Status::Flushed)
    };
    assert_eq!(
        rings::encode_completion(&completion, 3),
        [9, 0x0000_0005_0004_0801, 0, 3]
    );
}

#[test]
fn solicited_arming_ignores_plain_successes() {
    let plain = Completion::default();
    let completions = [
        plain,
        Completion {
            solicited: true,
            ..plain
        },
        Completion {
            status: Status::Flushed,
            ..plain
        },
    ];
    let wakes = |arming: Arming| completions.map(|it| arming.wakes_for(&it));
    assert_eq!(wakes(Arming::NONE), [false; 3]);
    assert_eq!(wakes(Arming::SOLICITED), [false, true, true]);
    assert_eq!(wakes(Arming::ANY), [true; 3]);
}

#[test]
fn any_ring_entries_are_harmless() {
    // Mostly values that get past the first checks.
    let sge = (0xf0..0x310u64, 0..300u64, 0..5u64)
        .prop_map(|(address, len, index)| [address, len | (index << 40)]);
    let control = (0..128u64, 0..8u64, 0..13u64)
        .prop_map(|(flags, count, opcode)| flags | (count << 16) | (opcode << 24));
    let entry = (control, vec(sge, 6)).prop_map(|(control, sges)| ([0, control], sges.concat()));
    check(2000, vec(entry, 2..6), |entries| {
        let words = entries
            .iter()
            .enumerate()
            .flat_map(|(index, (head, sges))| {
                let remote_address: &[u64] = if index == 0 { &[] } else { &[0x100] };
                [head, remote_address, sges].concat()
            });
        fuzz::work_requests(&words.flat_map(u64::to_ne_bytes).collect::<Vec<_>>());
    });
    check(500, vec(any::<u8>(), 0..600), |bytes| {
        fuzz::work_requests(&bytes)
    });
}

fn grant(offset: u64, len: u64) -> Grant {
    let extent = Extent {
        start: Place {
            stag: 0x102,
            offset,
        },
        len,
        rights: Rights(Rights::REMOTE_READ),
    };
    Grant {
        domain: Domain(1),
        extent,
        valid: true,
        permanent: false,
    }
}

#[test]
fn access_is_granted_exactly_within_the_extent() {
    let edge = || prop_oneof![0..20u64, u64::MAX - 20..=u64::MAX];
    check(
        5000,
        (edge(), edge(), edge(), 0..20usize),
        |(start, size, offset, len)| {
            let granted = grant(start, size).check(
                Domain(1),
                Place {
                    stag: 0x102,
                    offset,
                },
                len,
                Access::RemoteRead,
            );
            let end = u128::from(offset) + len as u128;
            let inside = offset >= start
                && end <= (u128::from(start) + u128::from(size)).min(u64::MAX.into());
            assert_eq!(granted.ok(), inside.then(|| offset - start));
        },
    );
}

#[test]
fn only_those_entitled_change_a_grant() {
    let mut region = grant(0, 8);
    let extent = region.extent;
    assert_eq!(region.register(Domain(1), extent), Err(Denied::Stag));
    assert_eq!(
        region.invalidate(Domain(2), 0x102, Invalidator::Owner),
        Err(Denied::Domain)
    );
    assert_eq!(
        region.invalidate(Domain(1), 0x103, Invalidator::Peer),
        Err(Denied::Stag)
    );
    let mut local = Grant {
        extent: Extent {
            rights: Rights(Rights::LOCAL_WRITE),
            ..extent
        },
        ..region
    };
    assert_eq!(
        local.invalidate(Domain(1), 0x102, Invalidator::Peer),
        Err(Denied::Rights)
    );
    let mut shared = Grant {
        permanent: true,
        ..region
    };
    assert_eq!(
        shared.invalidate(Domain(1), 0x102, Invalidator::Owner),
        Err(Denied::Rights)
    );

    region
        .invalidate(Domain(1), 0x102, Invalidator::Peer)
        .unwrap();
    assert_eq!(
        region.check(Domain(1), extent.start, 1, Access::LocalRead),
        Err(Denied::Stag)
    );
    assert_eq!(region.register(Domain(2), extent), Err(Denied::Domain));
    region.register(Domain(1), extent).unwrap();
    assert_eq!(
        region.check(Domain(1), extent.start, 1, Access::LocalRead),
        Ok(0)
    );
}
