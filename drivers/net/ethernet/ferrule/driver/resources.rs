// SPDX-License-Identifier: GPL-2.0

//! All that a connection holds and only a task can release: its socket, and its places in tables.

use super::{
    claims::{
        scope_of,
        scoped_key,
        TupleClaim, //
    },
    connection::{
        Connection,
        Tid, //
    },
    demux,
    l2t::Lease,
    offload::Offload,
    reservations::Reservation,
    transit::Review, //
};
use crate::protocol::{
    claim::Holds,
    headers::Tuple, //
};
use rdma_support::{
    net::{
        tcp::{
            Congestion,
            WatchedSocket, //
        },
        Owner,
        Socket, //
    },
    prelude::*, //
};

/// A connection's places in the tables.
struct Listing {
    connection: Arc<Connection>,
    /// Without one the connection works as the host's own would: it takes the host's way, and waits
    /// out TCP's back-off after a move.
    lease: Option<Lease>,
    offload: Arc<Offload>,
}

impl Listing {
    fn is_ours(&self, claim: &TupleClaim) -> bool {
        matches!(claim, TupleClaim::Live(it) if Arc::ptr_eq(it, &self.connection))
    }
}

impl Drop for Listing {
    fn drop(&mut self) {
        let (connection, offload) = (&self.connection, &self.offload);
        let key = scoped_key(connection.tuple(), connection.scope);
        offload
            .engine()
            .claims
            .tuples
            .remove_if(&key, |claim| self.is_ours(claim));
        offload.tids.remove(connection.id);
        connection.close_timer.stop();
        connection.data_job.stop();
        connection.transit.close();
        connection.wake_successor();
    }
}

/// When a connect's SYN leaves.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Dialled {
    Now,
    /// Its tuple is that of a connection which is closing. That one's end wakes the control job.
    Later,
}

/// Dropping it sleeps, and resets the connection if that is open.
pub(super) struct Resources {
    // First, so that a reset still finds the connection's owner and route.
    pub(super) socket: WatchedSocket<Connection>,
    listing: Listing,
    _reservation: Reservation,
}

impl Resources {
    /// Fails as a TCP socket's connect would if the host has no route for the connection.
    pub(super) fn new(
        offload: &Arc<Offload>,
        id: u32,
        tuple: Tuple,
        socket: Socket,
        reservation: Reservation,
        owner: Owner,
        tos: u8,
    ) -> Result<Self> {
        let device = offload.device_with(tuple.local.ip())?;
        let scope = scope_of(&tuple, &device, &rcu::read_lock());
        let user = owner.user();
        let connection = Connection::new(offload, id, tuple, scope, tos, owner, &socket)?;
        let listing = Listing {
            connection: connection.clone(),
            lease: None,
            offload: offload.clone(),
        };
        offload.tids.insert(id, connection.clone(), user)?;
        let mut this = Self {
            socket: WatchedSocket::new(socket, connection),
            listing,
            _reservation: reservation,
        };
        let review = this.review_path()?;
        this.adopt_settings(&review)?;
        Ok(this)
    }

    pub(super) fn tid(&self) -> Tid {
        Tid(self.listing.connection.clone())
    }

    /// Returns the connection's route, and moves it to the L2T entry that goes with that.
    pub(super) fn review_path(&mut self) -> Result<Review> {
        let Listing {
            connection,
            lease,
            offload,
        } = &mut self.listing;
        let netdev = &offload.nic().netdev;
        let review = connection.transit.review(netdev)?;
        offload.l2t.renew(lease, connection, netdev, &review);
        Ok(review)
    }

    /// Gives the engine's socket what the host's would have got from its route and namespace.
    fn adopt_settings(&self, review: &Review) -> Result {
        let metrics = review.route.tcp_metrics();
        let host = self.listing.offload.host()?;
        let wanted = metrics.congestion.and_then(Congestion::with_key);
        let wanted = wanted.unwrap_or_else(|| Congestion::default_of(&host));
        let present = self.listing.connection.stream.try_with(|tcp, _| {
            tcp.adopt(&metrics);
            tcp.congestion()
        });
        match present.flatten() == Some(wanted) {
            true => Ok(()),
            false => self.socket.set_congestion(wanted),
        }
    }

    /// Has the demux and the transmit path find the connection, in place of a claim that `yields`.
    pub(super) fn publish(&self, yields: impl FnOnce(&TupleClaim) -> bool) -> Result {
        let (connection, offload) = (&self.listing.connection, &self.listing.offload);
        let key = scoped_key(connection.tuple(), connection.scope);
        let claim = TupleClaim::Live(connection.clone());
        offload
            .engine()
            .claims
            .tuples
            .replace_if(key, claim, yields, GFP_KERNEL)
    }

    /// Sends the SYN, unless the tuple is in use. If `may_wait`, one that is closing does not count.
    pub(super) fn dial(&self, may_wait: bool) -> Result<Dialled> {
        let (connection, offload) = (&self.listing.connection, &self.listing.offload);
        let (tuple, claims) = (connection.tuple(), &offload.engine().claims);
        let holder = || {
            claims
                .tuples
                .get_cloned(&scoped_key(tuple, connection.scope))
        };
        if let Some(TupleClaim::Live(predecessor)) = holder() {
            if !may_wait || !predecessor.is_closing() || !predecessor.set_successor(connection) {
                return Err(EADDRINUSE);
            }
            // It may have ended before it had a successor to wake.
            if matches!(holder(), Some(TupleClaim::Live(it)) if Arc::ptr_eq(&it, &predecessor)) {
                return Ok(Dialled::Later);
            }
        }
        let device = offload.device_with(tuple.local.ip())?;
        if demux::holds(&device, tuple, &rcu::read_lock()) == Holds::Connection {
            offload.counters().port_conflicts.inc();
            return Err(EADDRINUSE);
        }
        // The caller speaks first, so the handshake's last ACK can travel with its data.
        self.socket.delay_acks();
        self.publish(|claim| matches!(claim, TupleClaim::TimeWait(..)))
            .and_then(|()| self.socket.connect(offload.in_engine(tuple.peer)))
            .map(|()| Dialled::Now)
            .map_err(|error| match error {
                // The tuple is a connection's, or in a TIME-WAIT that TCP will not cut short.
                EEXIST | EADDRNOTAVAIL => EADDRINUSE,
                _ => error,
            })
    }

    /// Keeps the tuple the engine's after the connection's end.
    pub(super) fn enter_time_wait(&self) {
        let (connection, offload) = (&self.listing.connection, &self.listing.offload);
        let is_ours = |claim: &TupleClaim| self.listing.is_ours(claim);
        let time_wait = &offload.engine().time_wait;
        time_wait.keep(
            *connection.tuple(),
            connection.scope,
            &offload.inlet,
            is_ours,
        );
    }
}
