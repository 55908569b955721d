// SPDX-License-Identifier: GPL-2.0

//! All that a connection holds and only a task can release: its socket, and its places in tables.

use super::{
    port::Port,
    Connection,
    Tid, //
};
use crate::{
    abstractions::{
        owner::Owner,
        socket::Socket,
        tcp::{
            Congestion,
            WatchedSocket, //
        }, //
    },
    driver::{
        demux::{
            claims::{
                scope_of,
                scoped_key,
                Claimant,
                ScopedKey, //
            },
            input::holds,
            reservations::Reservation, //
        },
        engine::path::Review, //
    },
    protocol::{
        claim::Holds,
        headers::Tuple, //
    }, //
};
use rdma_support::{
    net::NetDevice,
    prelude::*, //
};

/// A connection's places in the tables.
struct TableEntries {
    connection: Arc<Connection>,
    port: Arc<Port>,
}

impl TableEntries {
    fn key(&self) -> ScopedKey {
        scoped_key(&self.connection.path.tuple, self.connection.path.scope)
    }
}

impl Drop for TableEntries {
    fn drop(&mut self) {
        let (connection, port) = (&self.connection, &self.port);
        (port.demux.claims.tuples).remove_if(&self.key(), |it| Arc::ptr_eq(it, connection));
        port.tids.remove(connection.id);
        connection.timer.stop();
        connection.data_job.stop();
        connection.path.close();
        connection.wake_successor();
        port.l2t.leave(connection);
    }
}

/// When a connect's SYN leaves.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Dialled {
    Now,
    /// Its tuple is that of a connection which is closing. That one's end wakes the control job.
    Later,
}

/// Dropping it sleeps, and resets the connection if that is open.
pub(crate) struct Resources {
    // First, so that a reset still finds the connection's owner and route.
    pub(crate) socket: WatchedSocket<Connection>,
    entries: TableEntries,
    _reservation: Reservation,
}

impl Resources {
    /// Fails as a TCP socket's connect would if the host has no route for the connection.
    pub(crate) fn new(
        port: &Arc<Port>,
        id: u32,
        tuple: Tuple,
        socket: Socket,
        reservation: Reservation,
        owner: Owner,
        tos: u8,
    ) -> Result<Self> {
        let device = port.device_with(tuple.local.ip())?;
        let scope = scope_of(&tuple, &device, &rcu::read_lock());
        let user = owner.user();
        let connection = Connection::new(port, id, (tuple, scope), tos, owner, &socket)?;
        let entries = TableEntries {
            connection: connection.clone(),
            port: port.clone(),
        };
        port.tids.insert(id, connection.clone(), user)?;
        let mut this = Self {
            socket: WatchedSocket::new(socket, connection),
            entries,
            _reservation: reservation,
        };
        let review = this.review_path()?;
        this.socket.divert()?;
        this.adopt_settings(&review)?;
        Ok(this)
    }

    pub(crate) fn tid(&self) -> Tid {
        Tid(self.entries.connection.clone())
    }

    /// Returns the connection's route, and moves it to the L2T entry that goes with that.
    pub(crate) fn review_path(&self) -> Result<Review> {
        let TableEntries { connection, port } = &self.entries;
        let review = connection.path.review()?;
        let netdev = port.netdev(&rcu::read_lock()).map(ARef::<NetDevice>::from);
        netdev.inspect(|it| port.l2t.renew(connection, it, &review));
        Ok(review)
    }

    /// Gives the engine's socket what the host's would have got from its route and namespace.
    fn adopt_settings(&self, review: &Review) -> Result {
        let metrics = review.route.tcp_metrics();
        if let Some(window) = metrics.window {
            self.socket.clamp_window(window.get())?;
        }
        let wanted = metrics.congestion.and_then(Congestion::with_key);
        let wanted = wanted.unwrap_or_else(|| Congestion::default_of(review.route.net()));
        let present = self.entries.connection.stream.try_with(|tcp, _| {
            tcp.adopt(&metrics);
            tcp.congestion()
        });
        match present.flatten() == Some(wanted) {
            true => Ok(()),
            false => self.socket.set_congestion(wanted),
        }
    }

    /// Has the demux find the connection. If it `replaces`, it takes the tuple from any other.
    pub(crate) fn publish(&self, replaces: bool) -> Result {
        let TableEntries { connection, port } = &self.entries;
        let (tuples, key) = (&port.demux.claims.tuples, self.entries.key());
        tuples.replace_if(key, connection.clone(), |_| replaces, GFP_KERNEL)
    }

    /// Sends the SYN, unless the tuple is in use. If `may_wait`, one that is closing does not count.
    pub(crate) fn dial(&self, may_wait: bool) -> Result<Dialled> {
        let TableEntries { connection, port } = &self.entries;
        let tuple = &connection.path.tuple;
        let holder = || port.demux.claims.tuples.get_cloned(&self.entries.key());
        if let Some(predecessor) = holder() {
            if !may_wait || !predecessor.is_closing() || !predecessor.set_successor(connection) {
                return Err(EADDRINUSE);
            }
            // It may have ended before it had a successor to wake.
            if holder().is_some_and(|it| Arc::ptr_eq(&it, &predecessor)) {
                return Ok(Dialled::Later);
            }
        }
        let device = port.device_with(tuple.local.ip())?;
        if holds(&device, tuple, &rcu::read_lock()) == Holds::Connection {
            port.interface.counters.port_conflicts.inc();
            return Err(EADDRINUSE);
        }
        // The caller speaks first, so the handshake's last ACK can travel with its data.
        self.socket.delay_acks();
        self.publish(false)
            .and_then(|()| self.socket.connect(port.in_engine(tuple.peer)))
            .map(|()| Dialled::Now)
            .map_err(|error| match error {
                // The tuple is a connection's, or in a TIME-WAIT that TCP will not cut short.
                EEXIST | EADDRNOTAVAIL => EADDRINUSE,
                _ => error,
            })
    }
}
