// SPDX-License-Identifier: GPL-2.0

//! The control job: carries out a connection's [`Lifecycle`], and tells its endpoint.

use super::{
    client::{
        Control,
        Endpoint, //
    },
    connection::{
        Connection,
        Tid,
        CONTROL, //
    },
    data::DataPath,
    open::Resources, //
};
use crate::{
    abstractions::tcp::Tcp,
    protocol::{
        cpl::Opcode,
        lifecycle::{
            Ending,
            Facts,
            Lifecycle,
            Step,
            Transport, //
        },
    },
};
use kernel::{
    prelude::*,
    sync::Arc, //
};
use rdma_path::PathState;
use rdma_support::work::{
    Job,
    Worker, //
};

/// What only the control job touches, and before it the task that opens the connection.
pub(super) struct Machinery {
    resources: Resources,
    lifecycle: Lifecycle,
    endpoint: Arc<dyn Endpoint>,
    /// The peer's MSS option, once the handshake is over.
    peer_mss: Option<u16>,
    /// Our FIN went before the peer's came, so TIME-WAIT will be ours.
    closed_first: bool,
}

impl Machinery {
    pub(super) fn new(
        resources: Resources,
        lifecycle: Lifecycle,
        endpoint: Arc<dyn Endpoint>,
    ) -> Self {
        Self {
            resources,
            lifecycle,
            endpoint,
            peer_mss: None,
            closed_first: false,
        }
    }

    /// Takes every step that is due. Returns itself unless the connection has ended.
    pub(super) fn run(mut self, tid: &Tid) -> Option<Self> {
        let stream = &tid.0.stream;
        loop {
            let is_active = self.lifecycle == Lifecycle::Connecting;
            // No other task owns the socket, so this cannot fail to enter it.
            match stream
                .try_with(|tcp, data| self.next_step(&tid.0, tcp, data))
                .flatten()
            {
                None => return Some(self),
                Some(Step::Establish) => {
                    let cpl = match is_active {
                        true => Control::ActEstablish,
                        false => Control::PassEstablish,
                    };
                    deliver(tid, &*self.endpoint, cpl);
                    let client = (tid.clone(), self.endpoint.clone());
                    stream.try_with(|_, data| data.client = Some(client));
                }
                Some(Step::PeerClose) => deliver(tid, &*self.endpoint, Control::PeerClose),
                Some(Step::SendFin) => self.resources.socket.finish(),
                Some(Step::End(ending)) => {
                    self.end(tid, ending);
                    return None;
                }
            }
        }
    }

    /// Chooses a step, and does the part of it that needs the socket's lock.
    fn next_step(
        &mut self,
        connection: &Arc<Connection>,
        tcp: &mut Tcp,
        data: &mut DataPath,
    ) -> Option<Step<Error>> {
        self.follow_path(connection, tcp);
        connection.pump(tcp, data);
        let requests = &connection.requests;
        let step = self.lifecycle.step(&Facts {
            transport: connection
                .failure()
                .map_or(tcp.transport(), Transport::Failed),
            peer_done: tcp.got_fin() && tcp.unread() == 0,
            client_done: requests.close.is_raised() && data.sender.staging.bytes() == 0,
            client_abort: requests.abort.is_raised(),
        })?;
        match step {
            Step::Establish => data.sender.open = true,
            Step::PeerClose => (),
            Step::SendFin => {
                data.sender.open = false;
                self.closed_first = !tcp.got_fin();
            }
            Step::End(_) => {
                data.sender.open = false;
                data.sender.staging.flush(tcp);
                data.sender.staging.truncate(0);
                // These are not the last references: we have both.
                data.client = None;
            }
        }
        Some(step)
    }

    /// Brings TCP into line with the L2T entry.
    fn follow_path(&mut self, connection: &Arc<Connection>, tcp: &mut Tcp) {
        let transport = tcp.transport();
        let just_opened = self.peer_mss.is_none() && transport == Transport::Open;
        if just_opened {
            self.peer_mss = Some(tcp.mss_limit());
        }
        if !connection.requests.review_path.take() && !just_opened {
            return;
        }
        let mtu = match connection.l2t.state() {
            PathState::Ready(hop) => hop.mtu,
            PathState::Resolving { mtu } | PathState::Local { mtu } => mtu,
            PathState::Unreachable(why) => {
                // As in TCP, an established connection waits for its path to come back.
                if transport == Transport::Connecting {
                    connection.fail(why.error());
                }
                return;
            }
        };
        if let Some(peer_mss) = self.peer_mss {
            tcp.set_mss_limit(peer_mss.min(connection.tuple.mss(mtu)));
        }
        if connection.requests.retransmit.take() {
            tcp.resume();
        }
    }

    /// Releases everything before the endpoint hears, so that it can use the tuple again at once.
    fn end(self, tid: &Tid, ending: Ending<Error>) {
        if ending == Ending::Closed && self.closed_first {
            let resources = &self.resources;
            resources
                .engine()
                .time_wait
                .keep(resources.reservation.clone());
        }
        drop(self.resources);
        let cpl = match ending {
            Ending::NeverOpened(error) => Control::ActOpenRpl(error),
            Ending::Closed => Control::CloseConRpl,
            Ending::Broken(error) => Control::AbortReq(error),
            Ending::Aborted => Control::AbortRpl,
        };
        deliver(tid, &*self.endpoint, cpl);
        deliver(tid, &*self.endpoint, Control::TidRelease);
    }
}

fn deliver(tid: &Tid, endpoint: &dyn Endpoint, cpl: Control) {
    let (opcode, status) = match cpl {
        Control::ActOpenRpl(error) => (Opcode::ActOpenRpl, Err(error)),
        Control::ActEstablish => (Opcode::ActEstablish, Ok(())),
        Control::PassEstablish => (Opcode::PassEstablish, Ok(())),
        Control::PeerClose => (Opcode::PeerClose, Ok(())),
        Control::CloseConRpl => (Opcode::CloseConRpl, Ok(())),
        Control::AbortReq(error) => (Opcode::AbortReqRss, Err(error)),
        Control::AbortRpl => (Opcode::AbortRplRss, Ok(())),
        Control::TidRelease => (Opcode::TidRelease, Ok(())),
    };
    tid.0.stats.cpl_status(opcode, tid.id(), &status);
    endpoint.control(tid, cpl);
}

impl Worker<CONTROL> for Connection {
    fn job(&self) -> &Job<Self, CONTROL> {
        &self.control_job
    }

    fn run(this: Arc<Self>) {
        let tid = Tid(this);
        let machinery = tid.0.machinery.lock().take();
        if let Some(machinery) = machinery.and_then(|machinery| machinery.run(&tid)) {
            *tid.0.machinery.lock() = Some(machinery);
        }
    }
}
