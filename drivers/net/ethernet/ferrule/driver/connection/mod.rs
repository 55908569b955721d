// SPDX-License-Identifier: GPL-2.0

//! A connection, and the requests that a client may make of it from any context.
//!
//! A request sets a flag and schedules a job, so it cannot fail. A `Connection` may be dropped in
//! any context: whatever has to be released by a task is in its [`ControlJob`].

mod cgroup;
pub(crate) mod client;
mod control;
pub(crate) mod data;
mod ids;
pub(crate) mod l2t;
pub(crate) mod listener;
pub(crate) mod open;
pub(crate) mod per_cpu;
pub(crate) mod port;
pub(crate) mod proxy;
mod resources;
mod timer;

use super::{
    demux::claims::Claimant,
    engine::{
        interface::Interface,
        path::HostPath, //
    }, //
};
use crate::{
    abstractions::{
        output::{
            Output,
            Sent,
            TxSegment, //
        },
        owner::Owner,
        socket::Socket,
        tcp::{
            Info,
            Stream, //
        }, //
    },
    protocol::{
        cpl::Opcode,
        headers::Tuple,
        silence, //
    }, //
};
use client::{
    Options,
    Owned, //
};
use control::ControlJob;
use core::net::SocketAddr;
use data::DataPath;
use kernel::{
    list::{
        AtomicTracker,
        ListLinks, //
    },
    sync::atomic::Full, //
};
use port::{
    scoped,
    Port, //
};
use rdma_path::Subscription;
use rdma_support::{
    net::{
        NetDevice,
        Sock, //
    },
    prelude::*,
    time::is_due, //
};

/// The job that sends control messages, in a task.
pub(crate) const CONTROL: u64 = 0;
/// The job that moves the data that could not be moved inline, in softirq.
pub(crate) const DATA: u64 = 1;
/// The job that has the control job look at a peer that takes long to answer or to close.
pub(crate) const TIMER: u64 = 2;

/// Something to be done once, however often it is asked for meanwhile.
pub(crate) struct Request(AtomicFlag);

impl Default for Request {
    fn default() -> Self {
        Self(AtomicFlag::new(false))
    }
}

impl Request {
    /// Asks, and returns whether this is news.
    #[inline]
    pub(crate) fn raise(&self) -> bool {
        !self.0.xchg(true, Full)
    }

    #[inline]
    pub(crate) fn is_raised(&self) -> bool {
        self.0.load(Relaxed)
    }

    /// Returns whether it was asked for, which it then no longer is.
    #[inline]
    pub(crate) fn take(&self) -> bool {
        self.is_raised() && self.0.xchg(false, Full)
    }
}

#[derive(Default)]
pub(crate) struct Requests {
    pub(crate) send: Request,
    /// RX_DATA_ACK.
    pub(crate) unstall: Request,
    /// The memory cgroup is near its limit.
    pub(crate) reclaim: Request,
    /// The route or the L2T entry has changed.
    pub(crate) review_path: Request,
    /// The path has changed under frames in flight.
    pub(crate) retransmit: Request,
    /// CLOSE_CON_REQ. It stays raised.
    pub(crate) close: Request,
    /// ABORT_REQ. It stays raised.
    pub(crate) abort: Request,
}

#[pin_data]
pub(crate) struct Connection {
    pub(crate) id: u32,
    #[pin]
    pub(crate) path: HostPath,
    #[pin]
    pub(crate) l2t: SpinLockBh<Option<Arc<l2t::Entry>>>,
    /// When a segment last had the tracker check the path.
    checked_at: Atomic<u64>,
    /// The path has changed, so the segments in the host's queues may never arrive.
    has_moved: AtomicFlag,
    /// When [`Tid::tx_data`] last returned with nothing held back, in nanoseconds.
    posted_at: Atomic<u64>,
    pub(crate) stream: Stream<DataPath>,
    pub(crate) requests: Requests,
    /// Why the adapter has given up on it, as a negative error number, or zero.
    failure: Atomic<i32>,
    /// How long the client's close waits for the peer's FIN, once ours is acknowledged.
    pub(crate) fin_wait_ms: Atomic<u32>,
    /// How long the peer may acknowledge nothing, or zero for as long as TCP allows.
    pub(crate) ack_timeout_ms: Atomic<u32>,
    /// The peer has sent its FIN.
    pub(crate) peer_closed: AtomicFlag,
    /// A connect that waits for this connection's tuple.
    #[pin]
    successor: SpinLockBh<Option<Arc<Connection>>>,
    /// Empty while it is set up, while the control job has it, and after the end. The box
    /// keeps a connection within 1 KiB, beyond which `kmalloc()` would take 2 KiB.
    #[pin]
    pub(crate) control: SpinLockBh<Option<KBox<ControlJob>>>,
    #[pin]
    pub(crate) control_job: Job<Self, CONTROL>,
    #[pin]
    pub(crate) data_job: Job<Self, DATA>,
    #[pin]
    pub(crate) timer: Job<Self, TIMER>,
    #[pin]
    pub(crate) backlog_links: ListLinks,
    #[pin]
    pub(crate) corked_links: ListLinks<{ per_cpu::CORKED }>,
    #[pin]
    pub(crate) ack_links: ListLinks<{ per_cpu::OWES_ACK }>,
    #[pin]
    pub(crate) in_backlog: AtomicTracker,
    #[pin]
    pub(crate) owes_ack: AtomicTracker<{ per_cpu::OWES_ACK }>,
    #[pin]
    pub(crate) is_corked: AtomicTracker<{ per_cpu::CORKED }>,
}

impl Connection {
    pub(crate) fn new(
        port: &Port,
        id: u32,
        scoped_tuple: (Tuple, i32),
        tos: u8,
        owner: Owner,
        socket: &Socket,
    ) -> Result<Arc<Self>> {
        let connection = pin_init!(Self {
            id,
            path <- HostPath::new(port.interface.clone(), scoped_tuple, owner, tos),
            l2t <- new_spinlock_bh!(None),
            checked_at: Atomic::new(0),
            has_moved: AtomicFlag::new(false),
            posted_at: Atomic::new(0),
            stream: Stream::new(socket, DataPath::default()),
            requests: Requests::default(),
            failure: Atomic::new(0),
            fin_wait_ms: Atomic::new(0),
            ack_timeout_ms: Atomic::new(0),
            peer_closed: AtomicFlag::new(false),
            successor <- new_spinlock_bh!(None),
            control <- new_spinlock_bh!(None),
            control_job <- new_job!(&port.control_queue),
            data_job <- new_job!(&port.data_queue),
            timer <- new_job!(&port.control_queue),
            backlog_links <- ListLinks::new(),
            in_backlog <- AtomicTracker::new(),
            corked_links <- ListLinks::new(),
            is_corked <- AtomicTracker::new(),
            ack_links <- ListLinks::new(),
            owes_ack <- AtomicTracker::new(),
        });
        Arc::pin_init(connection, GFP_KERNEL)
    }

    #[inline]
    pub(crate) fn interface(&self) -> &Interface {
        &self.path.interface
    }

    /// Has `next` woken when this connection gives up its tuple, unless another waits for that.
    pub(crate) fn set_successor(&self, next: &Arc<Self>) -> bool {
        let mut successor = self.successor.lock();
        let is_free = successor
            .as_ref()
            .is_none_or(|it| Arc::ptr_eq(it, next) || it.is_closing());
        if is_free {
            *successor = Some(next.clone());
        }
        is_free
    }

    pub(crate) fn wake_successor(&self) {
        let successor = self.successor.lock().take();
        successor.inspect(|successor| successor.wake_control());
    }

    pub(crate) fn set_ack_timeout(&self, options: &Options) {
        let limit = silence::limit_ms(options.ack_timeout_ms);
        self.ack_timeout_ms.store(limit, Relaxed);
    }

    pub(crate) fn wake_control(self: &Arc<Self>) {
        self.control_job.schedule(self);
    }

    /// Starts the control job. Any earlier run of it has found `control` empty, and done nothing.
    pub(crate) fn start(self: &Arc<Self>, control: KBox<ControlJob>) {
        *self.control.lock() = Some(control);
        self.wake_control();
    }

    /// Aborts the connection on the adapter's behalf. The first cause is the one reported.
    pub(crate) fn fail(self: &Arc<Self>, cause: Error) {
        if self.failure.cmpxchg(0, cause.to_errno(), Full).is_ok() {
            self.wake_control();
        }
    }

    pub(crate) fn failure(&self) -> Option<Error> {
        let errno = self.failure.load(Relaxed);
        (errno != 0).then(|| Error::from_errno(errno))
    }

    /// Takes note of a new route, or of a rewritten L2T entry.
    pub(crate) fn path_changed(self: &Arc<Self>, frames_lost: bool) {
        self.has_moved.store(true, Relaxed);
        if frames_lost {
            self.requests.retransmit.raise();
        }
        self.requests.review_path.raise();
        self.wake_control();
    }

    /// Tells the tracker something. `tell` must not sleep.
    fn with_path(&self, tell: impl FnOnce(&Subscription)) {
        if let Some(entry) = &*self.l2t.lock() {
            entry.with_path(tell);
        }
    }

    /// Tells the tracker, and the control job, what a segment that leaves shows of the path.
    #[cold]
    fn check_path(self: &Arc<Self>, has_timed_out: bool, follows_queued: bool) {
        if !follows_queued {
            self.has_moved.store(false, Relaxed);
        }
        self.with_path(Subscription::check);
        if has_timed_out {
            self.with_path(Subscription::suspect);
        }
        self.path.refresh_sysctls();
        if has_timed_out && self.ack_timeout_ms.load(Relaxed) != 0 {
            self.wake_control();
        }
    }
}

impl Output for Connection {
    #[inline]
    fn transmit<'a>(this: &Arc<Self>, segment: TxSegment<'a>, rcu: &'a rcu::Guard) -> Result<Sent> {
        let has_timed_out = segment.follows_timeout();
        let is_check_due = is_due(&this.checked_at, 1) || has_timed_out;
        if is_check_due {
            this.check_path(has_timed_out, segment.follows_queued());
        }
        if segment.repeats_queued() && !this.has_moved.load(Relaxed) {
            return Err(EBUSY);
        }
        let sent = this
            .path
            .send(segment, is_check_due, || this.path_changed(false), rcu);
        this.interface().count_drop(sent)
    }
}

impl Claimant for Connection {
    #[inline]
    fn path(&self) -> &HostPath {
        &self.path
    }

    #[inline]
    fn sock(&self) -> &Sock {
        self.stream.sock()
    }

    fn is_closing(&self) -> bool {
        self.requests.close.is_raised()
            || self.requests.abort.is_raised()
            || self.peer_closed.load(Relaxed)
            || self.failure().is_some()
    }

    fn is_in_flight(&self, sequence: u32) -> bool {
        self.stream.try_with(|tcp, _| tcp.is_in_flight(sequence)) == Some(true)
    }

    fn route_changed(this: &Arc<Self>) {
        this.path_changed(false);
    }

    fn redirected(&self, device: &NetDevice, packet: &[u8]) {
        self.with_path(|path| path.report_redirect(device, packet));
    }
}

impl Worker<TIMER> for Connection {
    type Timing = Delayed;

    fn job(&self) -> &Job<Self, TIMER> {
        &self.timer
    }

    fn run(this: Arc<Self>) {
        this.wake_control();
    }
}

/// A connection. Dropping it closes nothing, and after TID_RELEASE its requests do nothing.
///
/// Its public functions may be called in any context, and do not sleep.
#[derive(Clone)]
pub struct Tid(pub(crate) Arc<Connection>);

impl Tid {
    /// SET_TCB_FIELD, for the task that `owner` stands for, or else the current one. It sleeps.
    pub(crate) fn set_options(
        &self,
        port: &Port,
        options: &Options,
        owner: Option<&Owner>,
    ) -> Result {
        let (connection, interface) = (&self.0, self.0.interface());
        if let Some(tos) = options.tos {
            interface.cpl_with(Opcode::SetTcbField, self.id(), format_args!(" tos {tos}"));
            connection.path.set_tos(tos);
        }
        if options.owned == Owned::ByCaller {
            connection.charge_to(owner)?;
            connection.path.adopt(|| {
                let current = || port.owner(options.owned, self.local().ip());
                let owner = owner.cloned().map_or_else(current, Ok)?;
                port.tids.transfer(self.id(), owner.user()).map(|()| owner)
            })?;
        }
        // Last, because the control job then takes the socket, which would keep the charge out.
        connection.set_ack_timeout(options);
        Ok(())
    }

    /// Returns the number that the trace and debugfs show.
    #[inline]
    pub fn id(&self) -> u32 {
        self.0.id
    }

    /// Returns the local address. An IPv4 one is never mapped into IPv6.
    pub fn local(&self) -> SocketAddr {
        scoped(self.0.path.tuple.local, self.0.path.scope)
    }

    /// Returns the peer's address.
    pub fn peer(&self) -> SocketAddr {
        scoped(self.0.path.tuple.peer, self.0.path.scope)
    }

    /// Returns whether the peer's FIN has arrived, though bytes before it may be left. Those are
    /// offered again when it does.
    pub fn has_fin(&self) -> bool {
        self.0.peer_closed.load(Relaxed)
    }

    /// Returns TCP's figures, unless the socket is busy or gone.
    pub fn info(&self) -> Option<Info> {
        self.0.stream.try_with(|tcp, _| tcp.info())?
    }

    /// Replaces [`Options::ack_timeout_ms`].
    pub fn limit_silence(&self, ack_timeout_ms: Option<u32>) {
        let limit = silence::limit_ms(ack_timeout_ms);
        if self.0.ack_timeout_ms.xchg(limit, Relaxed) != limit {
            self.0.wake_control();
        }
    }

    /// CLOSE_CON_REQ: sends a FIN after every record so far.
    ///
    /// The records get at least the time that a closed TCP socket's data would. Once the peer has
    /// them all, it has `fin_wait` to close its side.
    pub fn close_con(&self, fin_wait: Delta) {
        let fin_wait_ms = fin_wait.as_millis().max(0).try_into().unwrap_or(u32::MAX);
        self.0.fin_wait_ms.store(fin_wait_ms, Relaxed);
        if self.0.requests.close.raise() {
            self.0.interface().cpl(Opcode::CloseConReq, self.0.id);
            self.0.wake_control();
        }
    }

    /// ABORT_REQ: resets the connection, or withdraws the connect. No new data call starts.
    pub fn abort(&self) {
        if self.0.requests.abort.raise() {
            self.0.interface().cpl(Opcode::AbortReq, self.0.id);
            self.0.wake_control();
        }
    }
}
