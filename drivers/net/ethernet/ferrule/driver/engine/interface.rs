// SPDX-License-Identifier: GPL-2.0

//! An adapter as its engine and its connections know it: its devices, name, counters and trace.

use super::{
    trace,
    Engine, //
};
use crate::{
    abstractions::tcp,
    protocol::cpl::{
        Opcode,
        MESSAGES, //
    }, //
};
use kernel::fmt;
use rdma_support::{
    counters,
    net::NetDevice,
    prelude::*,
    Counter,
    Name, //
};

counters! {
    /// The manual says what each one counts.
    pub(crate) struct Counters {
        demux_backstop,
        demux_early,
        demux_fragment_copies,
        demux_icmp,
        demux_icmp_ignored,
        demux_policy_drops,
        rx_unreadable,
        tx_reflected,
        tx_by_host_route,
        tx_drops,
        tx_held_posts,
        tx_late_acks,
        tx_cgroup_waits,
        budget_waits,
        path_updates,
        port_conflicts,
        accept_failures,
        id_refusals,
    }
}

/// Yields the names of the values that [`Adapter::counters`](crate::Adapter::counters) yields.
pub fn counter_names() -> impl Iterator<Item = &'static CStr> {
    let messages = MESSAGES.iter().map(|it| it.counter);
    let own = Iterator::chain(messages, Counters::NAMES.iter().copied());
    Iterator::chain(own, tcp::COUNTERS.map(|it| it.name))
}

/// It knows its devices only by their indexes, so that it may be dropped in any context.
pub(crate) struct Interface {
    pub(crate) name: Arc<Name>,
    pub(crate) engine: Arc<Engine>,
    /// The index of the adapter's port, in the host's namespace. While the port is away, its last.
    pub(crate) host_ifindex: Atomic<i32>,
    /// The index of the adapter's device, in the engine's namespace.
    pub(crate) engine_ifindex: i32,
    pub(crate) counters: Counters,
    /// By opcode.
    pub(crate) messages: [Counter; MESSAGES.len()],
}

impl Interface {
    /// Returns the adapter's device in the engine, unless the adapter has gone.
    #[inline]
    pub(crate) fn device<'a>(&self, rcu: &'a rcu::Guard) -> Option<&'a NetDevice> {
        self.engine.net.device(self.engine_ifindex, rcu)
    }

    /// Yields the counts, in the order of [`counter_names`].
    pub(crate) fn counts(&self) -> impl Iterator<Item = u64> + '_ {
        let messages = self.messages.iter().map(Counter::get);
        let own = Iterator::chain(messages, self.counters.iter().map(|it| it.1));
        Iterator::chain(own, tcp::COUNTERS.map(|it| it.read(&self.engine.net)))
    }

    /// Counts and traces a message.
    #[inline]
    pub(crate) fn cpl(&self, opcode: Opcode, id: u32) {
        self.cpl_with(opcode, id, format_args!(""));
    }

    /// Counts and traces a message that has a status.
    pub(crate) fn cpl_status<T>(&self, opcode: Opcode, id: u32, status: &Result<T>) {
        match status {
            Ok(_) => self.cpl(opcode, id),
            Err(error) => self.cpl_with(opcode, id, format_args!(" {error:?}")),
        }
    }

    /// Counts and traces a message, with details that start with a space.
    #[inline(always)]
    pub(crate) fn cpl_with(&self, opcode: Opcode, id: u32, details: fmt::Arguments<'_>) {
        self.messages[opcode as usize].inc();
        if trace::ferrule_cpl_enabled() {
            let message = &MESSAGES[opcode as usize];
            (self.name).with(|name| trace::cpl(name, message, id, details));
        }
    }
}
