// SPDX-License-Identifier: GPL-2.0

//! Listeners. The engine's TCP does each handshake alone, so a SYN costs no TID and no path.

use super::{
    client::{
        PassOpenReq,
        Server, //
    },
    engine::{
        canonical,
        Engine, //
    },
    open,
    ports::Reservation, //
};
use crate::{
    abstractions::socket::{
        Acceptor,
        ListeningSocket,
        Socket, //
    },
    protocol::{
        cpl::Opcode,
        limits::{
            MAX_BACKLOG,
            MEMORY_RETRY_MS,
            MIN_BACKLOG, //
        },
    },
};
use core::net::{
    Ipv4Addr,
    SocketAddr, //
};
use kernel::{
    new_mutex,
    prelude::*,
    sync::{
        Arc,
        Mutex, //
    },
    time::Delta, //
};
use rdma_support::{
    new_job, pr_info_ratelimited,
    work::{
        Job,
        Worker, //
    },
};

/// How many connections a job accepts from a socket before it lets others run.
const ACCEPT_BATCH: usize = 64;

/// One socket for each family: IPv4's, then IPv6's.
type Sockets = [Option<(ListeningSocket<Listener>, Reservation)>; 2];

#[pin_data]
pub(super) struct Listener {
    pub(super) id: u32,
    pub(super) local: SocketAddr,
    pub(super) backlog: u32,
    server: Arc<dyn Server>,
    #[pin]
    sockets: Mutex<Sockets>,
    #[pin]
    acceptor: Job<Self>,
    engine: Arc<Engine>,
}

impl Listener {
    fn listen(self: &Arc<Self>, reservation: Reservation, tos: u8) -> Result {
        let socket = self.engine.socket(&reservation, tos)?;
        let mut sockets = self.sockets.lock();
        let socket = ListeningSocket::new(socket, self.backlog, self.clone())?;
        let family = usize::from(reservation.local().is_ipv6());
        sockets[family] = Some((socket, reservation));
        Ok(())
    }

    fn accept(&self, family: usize) -> Result<(Socket, Reservation)> {
        let sockets = self.sockets.lock();
        let (socket, reservation) = sockets.get(family).and_then(Option::as_ref).ok_or(EAGAIN)?;
        Ok((socket.accept()?, reservation.clone()))
    }

    /// Accepts a batch, and returns how soon to come back if more may be waiting.
    fn accept_batch(&self, family: usize) -> Option<Delta> {
        for _ in 0..ACCEPT_BATCH {
            let (socket, reservation) = match self.accept(family) {
                Ok(accepted) => accepted,
                Err(EAGAIN) => return None,
                Err(_) => return Some(Delta::from_millis(MEMORY_RETRY_MS)),
            };
            if let Err(error) = open::passive(&self.engine, socket, reservation, &*self.server) {
                let stats = self.engine.stats();
                stats.counters.accept_failures.inc();
                let (name, local) = (&*stats.name, self.local);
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
    fn job(&self) -> &Job<Self> {
        &self.acceptor
    }

    fn run(this: Arc<Self>) {
        if let Some(delay) = this.accept_batch(0).max(this.accept_batch(1)) {
            this.acceptor.schedule_after(&this, delay);
        }
    }
}

/// Ends a listener when it is dropped, which breaks the cycle through its sockets.
struct Closer(Arc<Listener>);

impl Drop for Closer {
    fn drop(&mut self) {
        self.0.acceptor.stop();
        *self.0.sockets.lock() = [None, None];
        self.0.engine.stids.remove(self.0.id);
    }
}

/// A listener.
///
/// Dropping it is CLOSE_LISTSRV_REQ. That sleeps until no connection is being accepted, so it must
/// not be done from a call of the server or of its endpoints. Accepted connections live on.
pub struct Stid(Option<Closer>);

impl Stid {
    pub(super) fn open(
        engine: &Arc<Engine>,
        req: &PassOpenReq,
        server: Arc<dyn Server>,
    ) -> Result<Self> {
        let (id, local) = (engine.stids.next_id(), canonical(req.local));
        engine
            .stats()
            .cpl_with(Opcode::PassOpenReq, id, format_args!(" {local}"));
        let closer = Self::listen(engine, id, req, server);
        engine.stats().cpl_status(Opcode::PassOpenRpl, id, &closer);
        Ok(Self(Some(closer?)))
    }

    fn listen(
        engine: &Arc<Engine>,
        id: u32,
        req: &PassOpenReq,
        server: Arc<dyn Server>,
    ) -> Result<Closer> {
        let reservation = engine.reserve(canonical(req.local))?;
        let bound = reservation.local();
        let listener = pin_init!(Listener {
            id,
            local: bound,
            backlog: req.backlog.clamp(MIN_BACKLOG, MAX_BACKLOG),
            server,
            sockets <- new_mutex!([None, None]),
            acceptor <- new_job!(&engine.control_queue),
            engine: engine.clone(),
        });
        let closer = Closer(Arc::pin_init(listener, GFP_KERNEL)?);
        engine.stids.insert(id, closer.0.clone())?;
        if bound.is_ipv6() && bound.ip().is_unspecified() && !req.v6_only {
            let v4 = engine.reserve((Ipv4Addr::UNSPECIFIED, bound.port()).into())?;
            closer.0.listen(v4, req.tos)?;
        }
        closer.0.listen(reservation, req.tos)?;
        Ok(closer)
    }
}

impl Drop for Stid {
    fn drop(&mut self) {
        if let Some(closer) = self.0.take() {
            let (stats, id) = (closer.0.engine.stats().clone(), closer.0.id);
            stats.cpl(Opcode::CloseListsrvReq, id);
            drop(closer);
            stats.cpl(Opcode::CloseListsrvRpl, id);
        }
    }
}
