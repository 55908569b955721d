// SPDX-License-Identifier: GPL-2.0

//! Listeners. The engine's TCP does each handshake alone, so a SYN costs no TID and no path.

use super::{
    client::{
        Owned,
        PassOpenReq,
        Server, //
    },
    control::ControlJob,
    port::{
        canonical,
        Port,
        Purpose, //
    },
    resources::Resources, //
};
use crate::{
    abstractions::{
        owner::Owner,
        socket::{
            Acceptor,
            ListeningSocket,
            Socket, //
        },
        tcp::Congestion, //
    },
    driver::demux::{
        claims::{
            listen_key,
            ListenClaim, //
        },
        reservations::Reservation, //
    },
    protocol::{
        cpl::Opcode,
        headers::Tuple,
        lifecycle::Lifecycle,
        limits::{
            MAX_BACKLOG,
            MEMORY_RETRY_MS, //
        },
        loopback::translate, //
    }, //
};
use core::net::{
    Ipv4Addr,
    SocketAddr, //
};
use kernel::types::ScopeGuard;
use rdma_support::prelude::*;

/// How many connections a job accepts from a socket before it lets others run.
const ACCEPT_BATCH: usize = 64;

/// The listening of one family. Dropping it sleeps.
struct Listening {
    socket: ListeningSocket<Listener>,
    reservation: Reservation,
    local: SocketAddr,
    port: Arc<Port>,
}

impl Drop for Listening {
    fn drop(&mut self) {
        let key = listen_key(self.local, &self.port.interface);
        self.port.demux.claims.listeners.remove(&key);
        // The connections keep the reservation. This fails only if the port has been given back.
        let _ = self.reservation.set_exclusive(false);
    }
}

#[pin_data]
pub(crate) struct Listener {
    pub(crate) id: u32,
    pub(crate) local: SocketAddr,
    pub(crate) backlog: u32,
    tos: u8,
    owner: Owner,
    server: Arc<dyn Server>,
    /// IPv4's, then IPv6's.
    #[pin]
    sockets: Mutex<[Option<Listening>; 2]>,
    #[pin]
    acceptor: Job<Self>,
    port: Arc<Port>,
}

impl Listener {
    /// Returns whether nobody would listen again on a new adapter. `rdma_cm` does that only for a
    /// wildcard or a loopback address, and a process is told when its device goes.
    pub(crate) fn is_irreplaceable(&self) -> bool {
        let address = self.local.ip();
        !self.owner.has_user() && !address.is_unspecified() && !address.is_loopback()
    }

    fn listen(
        self: &Arc<Self>,
        (reservation, local): (Reservation, SocketAddr),
        receiver: &Owner,
    ) -> Result {
        let port = &self.port;
        let socket = port.socket(local, self.tos)?;
        // The choice shows in the SYN-ACK, if the algorithm needs ECN.
        socket.set_congestion(Congestion::default_of(&port.host()?))?;
        let mut sockets = self.sockets.lock();
        // The ACK of a caller's first data travels with the answer.
        let socket = ListeningSocket::new(socket, self.backlog, self.clone())?;
        let claim = ListenClaim {
            sender: self.owner.clone(),
            receiver: receiver.clone(),
        };
        let listeners = &port.demux.claims.listeners;
        listeners.insert(listen_key(local, &port.interface), claim, GFP_KERNEL)?;
        sockets[usize::from(local.is_ipv6())] = Some(Listening {
            socket,
            reservation,
            local,
            port: port.clone(),
        });
        Ok(())
    }

    /// Ends the listening, which breaks the cycle through its sockets. It sleeps.
    fn close(&self) {
        self.acceptor.stop();
        *self.sockets.lock() = [None, None];
        self.port.stids.remove(self.id);
    }

    fn accept(&self, family: usize) -> Result<(Socket, Reservation)> {
        let sockets = self.sockets.lock();
        let listening = sockets.get(family).and_then(Option::as_ref).ok_or(EAGAIN)?;
        Ok((listening.socket.accept()?, listening.reservation.clone()))
    }

    /// Offers the server a connection whose handshake is over. An error has reset it.
    fn offer(&self, (socket, reservation): (Socket, Reservation)) -> Result {
        let (port, interface) = (&self.port, &self.port.interface);
        // Nothing may fail once the server has taken the connection.
        let (id, memory) = (port.tids.next_id(), KBox::new_uninit(GFP_KERNEL)?);
        let (local, peer) = (translate(socket.local()?), translate(socket.peer()?));
        let (tuple, owner) = (Tuple { local, peer }, self.owner.clone());
        let resources = Resources::new(port, id, tuple, socket, reservation, owner, self.tos)?;
        let tid = resources.tid();
        // TCP has let the tuple be used again, so any connection that still has it is closed.
        resources.publish(true)?;

        interface.cpl_with(Opcode::PassAcceptReq, id, format_args!(" {local} < {peer}"));
        let endpoint = self.server.pass_accept_req(&tid);
        interface.cpl_status(Opcode::PassAcceptRpl, id, &endpoint);
        let control = ControlJob::new(resources, Lifecycle::Accepted, endpoint?);
        tid.0.start(memory.write(control));
        Ok(())
    }

    /// Accepts a batch, and returns how soon to come back if more may be waiting.
    fn accept_batch(&self, family: usize) -> Option<Delta> {
        for _ in 0..ACCEPT_BATCH {
            let accepted = match self.accept(family) {
                Ok(accepted) => accepted,
                Err(EAGAIN) => return None,
                Err(_) => return Some(Delta::from_millis(MEMORY_RETRY_MS)),
            };
            if let Err(error) = self.offer(accepted) {
                let interface = &self.port.interface;
                interface.counters.accept_failures.inc();
                let (name, local) = (&*interface.name, self.local);
                pr_info_ratelimited!("{}: reset a caller of {:?}: {:?}\n", name, local, error);
            }
        }
        Some(Delta::ZERO)
    }
}

impl Acceptor for Listener {
    fn connection_ready(this: &Arc<Self>) {
        this.acceptor.schedule(this);
    }
}

impl Worker for Listener {
    type Timing = Delayed;

    fn job(&self) -> &Job<Self> {
        &self.acceptor
    }

    fn run(this: Arc<Self>) {
        if let Some(delay) = this.accept_batch(0).max(this.accept_batch(1)) {
            this.acceptor.schedule_after(&this, delay);
        }
    }
}

/// A listener.
///
/// Dropping it is CLOSE_LISTSRV_REQ. That sleeps until no connection is being accepted, so it must
/// not be done from a call of the server. Accepted connections live on.
pub struct Stid(Arc<Listener>);

impl Stid {
    pub(crate) fn open(
        port: &Arc<Port>,
        req: &PassOpenReq,
        server: Arc<dyn Server>,
    ) -> Result<Self> {
        let (id, local) = (port.stids.next_id(), canonical(req.local));
        (port.interface).cpl_with(Opcode::PassOpenReq, id, format_args!(" {local}"));
        let stid = Self::listen(port, id, req, server);
        port.interface.cpl_status(Opcode::PassOpenRpl, id, &stid);
        stid
    }

    fn listen(
        port: &Arc<Port>,
        id: u32,
        req: &PassOpenReq,
        server: Arc<dyn Server>,
    ) -> Result<Self> {
        let (reservation, bound) = port.reserve(canonical(req.local), Purpose::Listen)?;
        let has_v4 = bound.is_ipv6() && bound.ip().is_unspecified() && !req.v6_only;
        let v4 = (Ipv4Addr::UNSPECIFIED, bound.port()).into();
        let v4 = (has_v4.then(|| port.reserve(v4, Purpose::Listen))).transpose()?;
        let owner = port.owner(req.owned, bound.ip())?;
        let receiver = match req.owned {
            Owned::ByCaller => Owner::without_user(&port.host()?, bound.is_ipv6())?,
            Owned::ByKernel => owner.clone(),
        };
        let listener = pin_init!(Listener {
            id,
            local: bound,
            backlog: req.backlog.min(MAX_BACKLOG),
            tos: req.tos,
            owner,
            server,
            sockets <- new_mutex!([None, None]),
            acceptor <- new_job!(&port.control_queue),
            port: port.clone(),
        });
        let listener = Arc::pin_init(listener, GFP_KERNEL)?;
        let listener = ScopeGuard::new_with_data(listener, |it| it.close());
        // This comes after the reservations, so that a port that has closed keeps none of them.
        (port.stids).insert(id, listener.clone(), listener.owner.user())?;
        for reserved in [v4, Some((reservation, bound))].into_iter().flatten() {
            listener.listen(reserved, &receiver)?;
        }
        Ok(Self(listener.dismiss()))
    }
}

impl Drop for Stid {
    fn drop(&mut self) {
        let (interface, id) = (&self.0.port.interface, self.0.id);
        interface.cpl(Opcode::CloseListsrvReq, id);
        self.0.close();
        interface.cpl(Opcode::CloseListsrvRpl, id);
    }
}
