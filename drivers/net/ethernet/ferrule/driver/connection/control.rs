// SPDX-License-Identifier: GPL-2.0

//! The control job: carries out a connection's [`Lifecycle`], and tells its endpoint.

use super::{
    client::{
        Control,
        Endpoint, //
    },
    data::DataPath,
    resources::{
        Dialled,
        Resources, //
    },
    Connection,
    Tid,
    CONTROL, //
};
use crate::{
    abstractions::tcp::{
        State,
        Tcp, //
    },
    driver::demux::claims::Claimant,
    protocol::{
        cpl::Opcode,
        lifecycle::{
            Ending,
            Facts,
            Lifecycle,
            Step,
            Transport, //
        },
        limits::QUIET_CLOSE_S,
        linger::{
            Linger,
            Progress,
            Verdict, //
        },
        silence::{
            self,
            Silence, //
        }, //
    }, //
};
use core::mem;
use rdma_support::prelude::*;

/// Returns how far a connection has come.
fn transport(tcp: &Tcp) -> Transport<Error> {
    match (tcp.state(), tcp.error()) {
        (State::SynSent | State::SynReceived, _) => Transport::Connecting,
        (State::Closed, None) if tcp.got_fin() => Transport::Closed,
        // A reset after the peer's FIN is `EPIPE`. A connect that fails at once takes the error.
        (State::Closed, None | Some(EPIPE)) => Transport::Failed(ECONNRESET),
        (State::Closed, Some(error)) => Transport::Failed(error),
        _ => Transport::Open,
    }
}

/// What only the control job touches.
pub(crate) struct ControlJob {
    resources: Resources,
    lifecycle: Lifecycle,
    endpoint: Arc<dyn Endpoint>,
    /// The peer's MSS option, once the handshake is over.
    peer_mss: Option<u16>,
    linger: Linger,
    silence: Silence,
    /// The limit on the peer's silence to which TCP's back-off has been fitted.
    ack_timeout_ms: u32,
    /// The SYN is not sent yet: see [`Dialled::Later`].
    pub(crate) awaits_tuple: bool,
}

impl ControlJob {
    pub(crate) fn new(
        resources: Resources,
        lifecycle: Lifecycle,
        endpoint: Arc<dyn Endpoint>,
    ) -> Self {
        Self {
            resources,
            lifecycle,
            endpoint,
            peer_mss: None,
            linger: Linger::default(),
            silence: Silence::default(),
            ack_timeout_ms: 0,
            awaits_tuple: false,
        }
    }

    /// Takes every step that is due. Returns how the connection has ended, if it has.
    fn run(&mut self, tid: &Tid) -> Option<Ending<Error>> {
        let stream = &tid.0.stream;
        if self.awaits_tuple && !tid.0.is_closing() {
            match self.resources.dial(true) {
                Ok(dialled) => self.awaits_tuple = dialled == Dialled::Later,
                Err(error) => tid.0.fail(error),
            }
        }
        tid.0.reclaim(&self.resources.socket);
        let limit = tid.0.ack_timeout_ms.load(Relaxed);
        if mem::replace(&mut self.ack_timeout_ms, limit) != limit {
            // It fails only for a value that is out of range.
            let _ = (self.resources.socket).limit_backoff(silence::max_backoff_ms(limit));
        }
        loop {
            self.follow_path(&tid.0);
            let is_active = self.lifecycle == Lifecycle::Connecting;
            // No other task owns the socket, so this cannot fail to enter it.
            match stream.try_with(|tcp, data| self.next_step(&tid.0, tcp, data))?? {
                Step::Establish => {
                    let cpl = match is_active {
                        true => Control::ActEstablish,
                        false => Control::PassEstablish,
                    };
                    deliver(tid, &*self.endpoint, cpl);
                    let client = (tid.clone(), self.endpoint.clone());
                    stream.try_with(|_, data| data.client = Some(client));
                }
                Step::PeerClose => deliver(tid, &*self.endpoint, Control::PeerClose),
                Step::SendFin => self.resources.socket.finish(),
                Step::End(ending) => return Some(ending),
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
        // A client that has left bytes gets them offered again, so that it learns of the FIN.
        if tcp.got_fin() && !connection.peer_closed.xchg(true, Relaxed) {
            connection.requests.unstall.raise();
        }
        connection.pump(tcp, data);
        let transport = match transport(tcp) {
            _ if self.awaits_tuple => Transport::Connecting,
            // The handshake has ended since `follow_path` looked, and has woken us again.
            Transport::Open
                if self.peer_mss.is_none() && self.lifecycle == Lifecycle::Connecting =>
            {
                Transport::Connecting
            }
            // What came before a reset is still the client's.
            Transport::Failed(_) if data.is_behind => Transport::Open,
            Transport::Open => self.watch_peer(connection, tcp),
            transport => transport,
        };
        let requests = &connection.requests;
        let step = self.lifecycle.step(&Facts {
            transport: connection.failure().map_or(transport, Transport::Failed),
            peer_done: tcp.got_fin() && tcp.unread() == 0,
            client_done: requests.close.is_raised() && data.outbox.staging.bytes() == 0,
            client_abort: requests.abort.is_raised(),
        })?;
        match step {
            Step::Establish => data.is_open = true,
            Step::PeerClose => (),
            Step::SendFin => data.is_open = false,
            Step::End(_) => {
                data.is_open = false;
                data.outbox.staging.flush(tcp);
                data.outbox.staging.truncate(0);
                // These are not the last references: we have both.
                data.client = None;
            }
        }
        Some(step)
    }

    /// Returns what an open connection counts as, by how long its peer takes to answer or to close.
    fn watch_peer(&mut self, connection: &Arc<Connection>, tcp: &Tcp) -> Transport<Error> {
        let last_ack = tcp.unanswered_since().filter(|_| self.ack_timeout_ms != 0);
        let silence = self
            .silence
            .left_ms(now_ms(), last_ack, self.ack_timeout_ms);
        let linger = connection.requests.close.is_raised().then(|| {
            let progress = match tcp.state() {
                State::FinWait2 => Progress::Delivered,
                _ => Progress::Acknowledged(tcp.acknowledged()),
            };
            let fin_wait_ms = connection.fin_wait_ms.load(Relaxed).into();
            (self.linger).judge(now_ms(), progress, tcp.orphan_retries(), fin_wait_ms)
        });
        let wait_ms = match (silence, linger) {
            (Some(0), _) | (_, Some(Verdict::Abort)) => return Transport::Failed(ETIMEDOUT),
            (_, Some(Verdict::Release)) => return Transport::Unanswered,
            (_, Some(Verdict::Wait(ms))) => Some(silence.map_or(ms, |left| left.min(ms))),
            (_, None) => silence,
        };
        if let Some(ms) = wait_ms {
            // CAST: Both limits fit 32 bits.
            (connection.timer).reschedule(connection, Delta::from_millis(ms as i64));
        }
        Transport::Open
    }

    /// Brings TCP into line with the host's route, once it is open and after each change.
    fn follow_path(&mut self, connection: &Arc<Connection>) {
        let stream = &connection.stream;
        let opened = |tcp: &mut Tcp| (transport(tcp) == Transport::Open).then(|| tcp.mss_limit());
        let just_opened = self.peer_mss.is_none() && {
            self.peer_mss = stream.try_with(|tcp, _| opened(tcp)).flatten();
            self.peer_mss.is_some()
        };
        if !connection.requests.review_path.take() && !just_opened {
            return;
        }
        // As in TCP, a connection that has lost its route waits for it to come back.
        let Ok(review) = self.resources.review_path() else {
            return;
        };
        stream.try_with(|tcp, _| {
            if just_opened {
                tcp.adopt(&review.route.tcp_metrics());
            }
            if let Some(peer_mss) = self.peer_mss {
                // Records are whole words, and could not fill a segment of any other size.
                tcp.set_mss_limit(peer_mss.min(connection.path.tuple.mss(review.mtu)) & !3);
            }
            if connection.requests.retransmit.take() || review.shrank {
                tcp.resume();
            }
        });
    }

    /// Releases everything before the endpoint hears, so that it can use the tuple again at once.
    fn end(self, tid: &Tid, ending: Ending<Error>) {
        if ending == Ending::Unanswered {
            // It fails only for a value that is out of range.
            let _ = self.resources.socket.close_quietly(QUIET_CLOSE_S);
        }
        drop(self.resources);
        let cpl = match ending {
            Ending::NeverOpened(error) => Control::ActOpenRpl(error),
            Ending::Closed | Ending::Unanswered => Control::CloseConRpl,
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
    tid.0.interface().cpl_status(opcode, tid.id(), &status);
    endpoint.control(tid, cpl);
}

impl Worker<CONTROL> for Connection {
    type Timing = Prompt;

    fn job(&self) -> &Job<Self, CONTROL> {
        &self.control_job
    }

    fn run(this: Arc<Self>) {
        let tid = Tid(this);
        let Some(mut control) = tid.0.control.lock().take() else {
            return;
        };
        match control.run(&tid) {
            Some(ending) => KBox::into_inner(control).end(&tid, ending),
            None => *tid.0.control.lock() = Some(control),
        }
    }
}
