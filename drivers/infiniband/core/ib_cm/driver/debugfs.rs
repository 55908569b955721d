// SPDX-License-Identifier: GPL-2.0

//! The directory `ib_cm` in debugfs.

use core::net::Ipv6Addr;

use kernel::{
    prelude::*,
    seq_file::SeqFile,
    seq_print, //
};
use rdma_support::debugfs::{
    Dir,
    Table, //
};

use super::{
    counters::COUNTERS,
    module::tables, //
};
use crate::abstractions::address::Link;

pub(super) fn create() -> Result<[Table; 2]> {
    let dir = Dir::new(c"ib_cm")?;
    Ok([
        dir.table(c"counters", show_counters)?,
        dir.table(c"ids", show_ids)?,
    ])
}

fn show_counters(file: &SeqFile) {
    for (name, count) in COUNTERS.iter() {
        seq_print!(file, "{} {}\n", name, count);
    }
}

fn show_ids(file: &SeqFile) {
    seq_print!(
        file,
        "local_id remote_id state service_id local_qpn remote_qpn port peer\n"
    );
    let Ok(tables) = tables() else { return };
    tables.ids.for_each(|_, id| {
        // A copy of the route would hold a GID entry, which could outlast its device's table.
        let (connection, peer) = {
            let locked = id.lock();
            let address = locked.route.as_ref().map(|route| &route.address);
            let peer = address.map(|address| (address.port(), address.ends(), address.link()));
            (locked.connection, peer)
        };
        seq_print!(
            file,
            "{} {} {:?} {:#018x} {} {} ",
            connection.local_id(),
            connection.remote_id(),
            connection.state(),
            connection.service_id(),
            connection.qp().local_qpn,
            connection.qp().remote_qpn
        );
        let Some((port, ends, link)) = peer else {
            return seq_print!(file, "- -\n");
        };
        match (ends, link) {
            (Some((_, gid)), _) => seq_print!(file, "{} {:?}\n", port, Ipv6Addr::from(gid.0)),
            (None, Link::Lid { lid, .. }) => seq_print!(file, "{} lid:{}\n", port, lid),
            (None, Link::Ethernet(_)) => seq_print!(file, "{} -\n", port),
        }
    });
}
