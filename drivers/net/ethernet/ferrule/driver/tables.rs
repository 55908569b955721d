// SPDX-License-Identifier: GPL-2.0

//! An adapter's tables in debugfs, in place of `ss`, which cannot see the engine.

use super::{
    engine::Engine,
    l2t::Described, //
};
use kernel::{
    prelude::*,
    seq_file::SeqFile,
    sync::Arc, //
};
use rdma_support::debugfs::{
    Dir,
    Table, //
};

macro_rules! row {
    ($out:expr, $($format:tt)+) => {
        $out.call_printf(format_args!("{}\n", format_args!($($format)+)))
    };
}

/// The files. Dropping them waits for their readers.
pub(super) struct Tables {
    _files: [Table; 4],
}

impl Tables {
    pub(super) fn new(parent: &Dir, engine: &Arc<Engine>) -> Result<Self> {
        let folder = parent.subdir(&engine.stats().name)?;
        let table = |name, show: fn(&Engine, &SeqFile)| {
            let engine = engine.clone();
            folder.table(name, move |out| show(&engine, out))
        };
        Ok(Self {
            _files: [
                table(c"listeners", listeners)?,
                table(c"connections", connections)?,
                table(c"l2t", l2t)?,
                table(c"ports", ports)?,
            ],
        })
    }
}

fn listeners(engine: &Engine, out: &SeqFile) {
    row!(out, "stid local backlog");
    engine.stids.for_each(|listener| {
        row!(
            out,
            "{} {} {}",
            listener.id,
            listener.local,
            listener.backlog
        );
    });
}

fn connections(engine: &Engine, out: &SeqFile) {
    row!(
        out,
        "tid local peer l2t state rtt_us mss cwnd retransmits unacked unread"
    );
    engine.tids.for_each(|connection| {
        let (id, tuple, l2t) = (connection.id, connection.tuple, connection.l2t.index);
        match connection.stream.try_with(|tcp, _| tcp.info()) {
            None => row!(
                out,
                "{id} {} {} {l2t} BUSY - - - - - -",
                tuple.local,
                tuple.peer
            ),
            Some(tcp) => row!(
                out,
                "{id} {} {} {l2t} {} {} {} {} {} {} {}",
                tuple.local,
                tuple.peer,
                tcp.state,
                tcp.rtt_us,
                tcp.mss,
                tcp.cwnd,
                tcp.retransmits,
                tcp.unacked,
                tcp.unread
            ),
        }
    });
}

fn l2t(engine: &Engine, out: &SeqFile) {
    row!(out, "l2t source destination ifindex vlan users next_hop");
    engine.l2t.for_each(|entry, users| {
        let (link, state) = (entry.link, Described(entry.state()));
        row!(
            out,
            "{} {} {} {} {} {users} {state}",
            entry.index,
            link.source,
            link.destination,
            link.ifindex,
            link.vlan_id
        );
    });
}

fn ports(engine: &Engine, out: &SeqFile) {
    row!(out, "local users");
    engine
        .ports
        .for_each(|local, users| row!(out, "{local} {users}"));
}
