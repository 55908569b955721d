// SPDX-License-Identifier: GPL-2.0

//! Setting up a connection, from either side.

use super::{
    client::{
        ActOpenReq,
        Endpoint,
        Server, //
    },
    connection::Tid,
    control::Machinery,
    offload::{
        canonical,
        Offload,
        Purpose, //
    },
    reservations::Reservation,
    resources::{
        Dialled,
        Resources, //
    }, //
};
use crate::protocol::{
    cpl::Opcode,
    headers::Tuple,
    lifecycle::Lifecycle,
    limits::AUTO_PORT_TRIES, //
};
use core::net::SocketAddr;
use rdma_support::{
    net::{
        Owner,
        Socket, //
    },
    prelude::*, //
};

/// ACT_OPEN_REQ.
pub(super) fn active(
    offload: &Arc<Offload>,
    req: &ActOpenReq,
    endpoint: Arc<dyn Endpoint>,
) -> Result<Tid> {
    let id = offload.tids.next_id()?;
    let (local, peer, stats) = (canonical(req.local), canonical(req.peer), offload.stats());
    stats.cpl_with(Opcode::ActOpenReq, id.0, format_args!(" {local} > {peer}"));
    let outcome = connect(offload, id.0, Tuple { local, peer }, req);
    if let Err(error) = &outcome {
        stats.cpl_status(Opcode::ActOpenRpl, id.0, &outcome);
        pr_info_ratelimited!(
            "{}: cannot connect {:?} to {:?}: {:?}\n",
            &*stats.name,
            local,
            peer,
            error
        );
    }
    let (resources, dialled) = outcome?;
    let tid = resources.tid();
    let mut machinery = Machinery::new(id, resources, Lifecycle::Connecting, endpoint);
    machinery.awaits_tuple = dialled == Dialled::Later;
    tid.0.start(machinery);
    Ok(tid)
}

/// Connects from the wanted port, or from another if that is taken and nobody asked for it.
fn connect(
    offload: &Arc<Offload>,
    id: u32,
    wanted: Tuple,
    req: &ActOpenReq,
) -> Result<(Resources, Dialled)> {
    let Tuple { local, peer } = wanted;
    if local.is_ipv4() != peer.is_ipv4()
        || local.ip().is_unspecified()
        || peer.ip().is_unspecified()
    {
        return Err(EINVAL);
    }
    let owner = offload.owner(req.owned, local.ip())?;
    let any_port = req.auto_port || local.port() == 0;
    let from = |local| {
        let (reservation, local) = offload.reserve(local, Purpose::Connect(&owner))?;
        let tuple = Tuple { local, peer };
        // To TCP this would be a simultaneous open with itself.
        if tuple.local == peer {
            return Err(EADDRINUSE);
        }
        let socket = offload.socket(local, req.tos)?;
        let resources = Resources::new(
            offload,
            id,
            tuple,
            socket,
            reservation,
            owner.clone(),
            req.tos,
        )?;
        let dialled = resources.dial(!any_port)?;
        Ok((resources, dialled))
    };
    let mut outcome = from(local);
    for _ in 0..AUTO_PORT_TRIES {
        if !any_port || !matches!(outcome, Err(EADDRINUSE)) {
            break;
        }
        outcome = from(SocketAddr::new(local.ip(), 0));
    }
    outcome
}

/// A connection whose handshake is over, with what it inherits from its listener.
pub(super) struct Accepted {
    pub(super) socket: Socket,
    pub(super) reservation: Reservation,
    pub(super) owner: Owner,
    pub(super) tos: u8,
}

/// Offers a server a connection. An error has reset it.
pub(super) fn passive(offload: &Arc<Offload>, accepted: Accepted, server: &dyn Server) -> Result {
    let Accepted {
        socket,
        reservation,
        owner,
        tos,
    } = accepted;
    let (id, stats) = (offload.tids.next_id()?, offload.stats());
    let (local, peer) = (socket.local()?, socket.peer()?);
    let tuple = Tuple { local, peer };
    let resources = Resources::new(offload, id.0, tuple, socket, reservation, owner, tos)?;
    let tid = resources.tid();
    // TCP has let the tuple be used again, so any connection that still has it is closed.
    resources.publish(|_| true)?;

    stats.cpl_with(
        Opcode::PassAcceptReq,
        id.0,
        format_args!(" {local} < {peer}"),
    );
    let endpoint = server.pass_accept_req(&tid);
    stats.cpl_status(Opcode::PassAcceptRpl, id.0, &endpoint);
    let machinery = Machinery::new(id, resources, Lifecycle::Accepted, endpoint?);
    tid.0.start(machinery);
    Ok(())
}
