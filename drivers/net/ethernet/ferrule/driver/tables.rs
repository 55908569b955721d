// SPDX-License-Identifier: GPL-2.0

//! An adapter's tables in debugfs, in place of `ss`, which cannot see the engine.

use super::connection::{
    l2t::Described,
    port::Port, //
};
use kernel::{
    seq_file::SeqFile,
    str::CString, //
};
use rdma_path::PathState;
use rdma_support::{
    debugfs::{
        Dir,
        Table, //
    },
    prelude::*, //
};

macro_rules! row {
    ($out:expr, $($format:tt)+) => {
        $out.call_printf(format_args!("{}\n", format_args!($($format)+)))
    };
}

/// The files. Dropping them waits for their readers.
pub(super) struct Tables {
    _files: [Table; 4],
    folder: Dir,
    parent: Dir,
}

/// Returns the adapter's name, or if that is taken, the name and its namespace's cookie.
///
/// Devices in different namespaces can have one name.
fn free_name(parent: &Dir, port: &Port) -> Result<CString> {
    let name = &*port.interface.name;
    match name.with(|name| parent.contains(name)) {
        false => CString::try_from_fmt(fmt!("{name}")),
        true => CString::try_from_fmt(fmt!("{name}@{}", port.demux.host_cookie)),
    }
}

impl Tables {
    /// Follows a change of the adapter's name. It sleeps.
    pub(super) fn rename(&self, port: &Port) -> Result {
        self.folder.rename(&free_name(&self.parent, port)?)
    }

    pub(super) fn new(parent: &Dir, port: &Arc<Port>) -> Result<Self> {
        let folder = parent.subdir(&free_name(parent, port)?)?;
        let table = |name, show: fn(&Port, &SeqFile)| {
            let port = port.clone();
            folder.table(name, move |out| show(&port, out))
        };
        Ok(Self {
            _files: [
                table(c"listeners", listeners)?,
                table(c"connections", connections)?,
                table(c"l2t", l2t)?,
                table(c"ports", ports)?,
            ],
            folder,
            parent: parent.clone(),
        })
    }
}

fn listeners(port: &Port, out: &SeqFile) {
    row!(out, "stid local backlog");
    port.stids.for_each(|listener| {
        let (id, local, backlog) = (listener.id, listener.local, listener.backlog);
        row!(out, "{id} {local} {backlog}");
    });
}

fn connections(port: &Port, out: &SeqFile) {
    row!(
        out,
        "tid local peer l2t state rtt_us mss cwnd retransmits unacked unread congestion"
    );
    port.tids.for_each(|connection| {
        let (id, tuple) = (connection.id, &connection.path.tuple);
        let l2t = connection.l2t.lock().as_ref().map_or(0, |it| it.index);
        out.call_printf(format_args!("{id} {} {} {l2t} ", tuple.local, tuple.peer));
        match connection.stream.try_with(|tcp, _| tcp.info()).flatten() {
            None => row!(out, "BUSY - - - - - - -"),
            Some(tcp) => row!(
                out,
                "{} {} {} {} {} {} {} {}",
                tcp.state.name(),
                tcp.rtt_us,
                tcp.mss,
                tcp.cwnd,
                tcp.retransmits,
                tcp.unacked,
                tcp.unread,
                tcp.congestion.name()
            ),
        }
    });
}

fn l2t(port: &Port, out: &SeqFile) {
    row!(out, "l2t source destination ifindex vlan users next_hop");
    port.l2t.for_each(|entry, users| {
        let (state, rcu) = (entry.state(), rcu::read_lock());
        let ifindex = match state {
            PathState::Ready(hop) => hop.ifindex,
            _ => 0,
        };
        let other = (port.host().ok())
            .and_then(|host| host.device(ifindex, &rcu))
            .filter(|_| ifindex != port.interface.host_ifindex.load(Relaxed));
        let vlan = other.and_then(|device| device.vlan_id()).unwrap_or(0);
        let (source, destination) = (entry.flow.source.ip(), entry.flow.destination.ip());
        let (index, state) = (entry.index, Described(state));
        row!(
            out,
            "{index} {source} {destination} {ifindex} {vlan} {users} {state}"
        );
    });
}

fn ports(port: &Port, out: &SeqFile) {
    row!(out, "local users");
    let show = |local, users| row!(out, "{local} {users}");
    port.reservations().for_each(&port.interface, show);
}
