// SPDX-License-Identifier: GPL-2.0

//! Setting up a connection, from either side.

use super::{
    client::{
        ActOpenReq,
        Endpoint,
        Server, //
    },
    connection::{
        Connection,
        Tid, //
    },
    control::Machinery,
    engine::{
        canonical,
        scoped,
        Engine, //
    },
    l2t::{
        Lease,
        Link, //
    },
    ports::Reservation, //
};
use crate::{
    abstractions::{
        socket::Socket,
        stream::WatchedSocket, //
    },
    protocol::{
        cpl::Opcode,
        headers::Tuple,
        lifecycle::Lifecycle,
        limits::AUTO_PORT_TRIES, //
    },
};
use core::net::SocketAddr;
use kernel::{
    prelude::*,
    sync::Arc, //
};
use rdma_path::PathState;

/// A connection's places in the adapter's tables.
struct Registration {
    connection: Arc<Connection>,
    lease: Lease,
    engine: Arc<Engine>,
}

impl Drop for Registration {
    fn drop(&mut self) {
        let connection = &self.connection;
        let is_ours = |flow: &Arc<Connection>| Arc::ptr_eq(flow, connection);
        self.engine
            .port()
            .flows
            .remove_if(&connection.tuple.key(), is_ours);
        self.engine.tids.remove(connection.id);
        connection.close_timer.stop();
        connection.data_job.stop();
    }
}

/// All that a connection holds. Dropping it sleeps, and resets the connection if that is open.
pub(super) struct Resources {
    // First, so that a reset can still use the L2T entry.
    pub(super) socket: WatchedSocket<Connection>,
    registration: Registration,
    pub(super) reservation: Reservation,
}

impl Resources {
    fn new(
        engine: &Arc<Engine>,
        id: u32,
        tuple: Tuple,
        socket: Socket,
        reservation: Reservation,
    ) -> Result<Self> {
        let device = engine.owner_of(tuple.local.ip())?;
        let lease = engine
            .l2t
            .lease(&device, Link::new(&engine.port().device, &device, &tuple))?;
        let connection = Connection::new(engine, id, tuple, lease.entry.clone(), &socket)?;
        let mut registration = Registration {
            connection: connection.clone(),
            lease,
            engine: engine.clone(),
        };
        registration.lease.report_to(&connection)?;
        engine.tids.insert(id, connection.clone())?;
        Ok(Self {
            socket: WatchedSocket::new(socket, connection),
            registration,
            reservation,
        })
    }

    pub(super) fn engine(&self) -> &Engine {
        &self.registration.engine
    }

    fn tid(&self) -> Tid {
        Tid(self.registration.connection.clone())
    }

    /// Has the demux and the transmit path find the connection.
    fn publish(&self) -> Result {
        let connection = &self.registration.connection;
        let flows = &self.engine().port().flows;
        flows.insert(connection.tuple.key(), connection.clone(), GFP_KERNEL)
    }
}

/// ACT_OPEN_REQ.
pub(super) fn active(
    engine: &Arc<Engine>,
    req: &ActOpenReq,
    endpoint: Arc<dyn Endpoint>,
) -> Result<Tid> {
    let (id, local, peer) = (
        engine.tids.next_id(),
        canonical(req.local),
        canonical(req.peer),
    );
    engine
        .stats()
        .cpl_with(Opcode::ActOpenReq, id, format_args!(" {local} > {peer}"));
    let mut outcome = connect(engine, id, local, peer, req.tos);
    if req.auto_port || local.port() == 0 {
        for _ in 0..AUTO_PORT_TRIES {
            if !matches!(outcome, Err(EADDRINUSE)) {
                break;
            }
            outcome = connect(engine, id, SocketAddr::new(local.ip(), 0), peer, req.tos);
        }
    }
    if outcome.is_err() {
        engine.stats().cpl_status(Opcode::ActOpenRpl, id, &outcome);
    }
    let resources = outcome?;
    let tid = resources.tid();
    // The control job fails the connect if the peer cannot be reached.
    tid.0.path_changed(false);
    tid.0
        .hand_over(Machinery::new(resources, Lifecycle::Connecting, endpoint));
    Ok(tid)
}

fn connect(
    engine: &Arc<Engine>,
    id: u32,
    local: SocketAddr,
    peer: SocketAddr,
    tos: u8,
) -> Result<Resources> {
    if local.is_ipv4() != peer.is_ipv4()
        || local.ip().is_unspecified()
        || peer.ip().is_unspecified()
    {
        return Err(EINVAL);
    }
    let reservation = engine.reserve(local)?;
    let tuple = Tuple {
        local: reservation.local(),
        peer,
    };
    // To TCP this would be a simultaneous open with itself.
    if tuple.local == peer {
        return Err(EADDRINUSE);
    }
    let socket = engine.socket(&reservation, tos)?;
    let resources = Resources::new(engine, id, tuple, socket, reservation)?;
    resources
        .publish()
        .and_then(|()| {
            resources
                .socket
                .connect(scoped(peer, engine.device().ifindex()))
        })
        .map_err(|error| match error {
            // The tuple is a connection's, or in TIME-WAIT.
            EEXIST | EADDRNOTAVAIL => EADDRINUSE,
            _ => error,
        })?;
    Ok(resources)
}

/// Offers a server a connection whose handshake is over. An error has reset it.
pub(super) fn passive(
    engine: &Arc<Engine>,
    socket: Socket,
    reservation: Reservation,
    server: &dyn Server,
) -> Result {
    let (id, tuple) = (engine.tids.next_id(), socket.tuple()?);
    let resources = Resources::new(engine, id, tuple, socket, reservation)?;
    let tid = resources.tid();
    if let PathState::Unreachable(why) = tid.0.l2t.state() {
        return Err(why.error());
    }
    // TCP has let the tuple be used again, so any connection that still has it is closed.
    engine.port().flows.remove(&tuple.key());
    resources.publish()?;

    let Tuple { local, peer } = tuple;
    engine
        .stats()
        .cpl_with(Opcode::PassAcceptReq, id, format_args!(" {local} < {peer}"));
    let endpoint = server.pass_accept_req(&tid);
    engine
        .stats()
        .cpl_status(Opcode::PassAcceptRpl, id, &endpoint);
    let machinery = Machinery::new(resources, Lifecycle::Accepted, endpoint?);
    // This task can take the first steps, which spares the control job a run.
    tid.0.requests.control.take();
    if let Some(machinery) = machinery.run(&tid) {
        tid.0.hand_over(machinery);
    }
    Ok(())
}
