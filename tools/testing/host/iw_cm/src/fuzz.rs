// SPDX-License-Identifier: GPL-2.0

//! Entry points for property tests and fuzzing.

use crate::protocol::{
    daemon::{
        Daemon,
        Translation, //
    },
    netlink::{
        Answer,
        Message,
        Request,
        VERSION_MAX,
        VERSION_MIN, //
    }, //
};

/// Takes a netlink message from the port mapper through all that the kernel does with it.
pub fn port_mapper_message(input: &[u8]) {
    let Ok((message, sequence)) = Message::parse(input) else {
        return;
    };
    let len = u32::from_ne_bytes(input[..4].try_into().unwrap()) as usize;
    assert_eq!(Message::parse(&input[..len]), Ok((message, sequence)));

    let mut daemon = Daemon::new();
    daemon.heard(1, sequence, &message);
    let stamp = daemon.stamp();
    assert!((VERSION_MIN..=VERSION_MAX).contains(&stamp.version));

    let Message::Answer { answer, .. } = message else {
        return;
    };
    let (local, remote) = match answer {
        Answer::Added(local) => (local.address, None),
        Answer::Queried { local, remote } => (local.address, Some(remote.address)),
        _ => return,
    };
    let wire = Translation::from_answer(local, remote, Some(answer)).unwrap();
    assert_eq!(wire.local.mapped.is_ipv4(), local.is_ipv4());
    assert_eq!(
        wire.remote.map(|at| at.is_ipv4()),
        remote.map(|at| at.is_ipv4())
    );
    let replay = Request::MapInfo {
        local: wire.local,
        keep_port: false,
    };
    assert!(!replay.encode(stamp).as_bytes().is_empty());
}
