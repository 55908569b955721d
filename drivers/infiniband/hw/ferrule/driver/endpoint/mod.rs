// SPDX-License-Identifier: GPL-2.0

//! Connections: their CPL handlers, the exchange of MPA frames, and the close.
//!
//! Data is handled in the context in which it arrives. Whatever changes a connection's state is
//! passed to [`control`], which may sleep.

mod control;
mod events;
pub(crate) mod listener;
pub(crate) mod party;
mod report;
mod trace;

use self::control::Control;
use crate::{
    driver::{
        device::{
            parameters::mpa_timeout,
            RnicState, //
        },
        qp::{
            Llp,
            Qp, //
        }, //
    },
    protocol::{
        ddp::Full,
        deframer::Pause,
        endpoint::{
            Input,
            State, //
        },
        mpa::{
            FrameReader,
            Kind, //
        },
        terminate::Terminate, //
    }, //
};
use core::mem;
use ferrule::{
    Owned,
    RxData,
    Tid,
    TxData, //
};
use kernel::sync::SetOnce;
use rdma_support::{
    prelude::*,
    rdma::iw_cm::provider::Addressing, //
};

/// Returns whom the host's firewall is to take for the owner of an id's connections.
pub(crate) fn owned(addressing: &Addressing) -> Owned {
    match addressing.called_by_owner {
        true => Owned::ByCaller,
        false => Owned::ByKernel,
    }
}

/// What happens to the peer's bytes while there is no stream.
enum Inbox {
    Reading(KBox<FrameReader>),
    /// The frame has been read. Later bytes stay with the adapter until it is known whether there
    /// will be a stream.
    Paused,
    Discarding,
}

/// What goes out ahead of the stream's FPDUs, or after the last of them, in this order.
#[derive(Default)]
struct Outbox {
    frame: Option<KVec<u8>>,
    terminate: Option<KBox<Terminate>>,
    fin: bool,
}

const INPUTS: u64 = 0;
const TIMER: u64 = 1;

/// One TCP connection, from its handshake to the release of its TID.
#[pin_data]
pub(crate) struct Endpoint {
    device: Arc<RnicState>,
    pub(crate) tid: SetOnce<Tid>,
    /// The queue pair, while it has a stream from this endpoint. A close can take minutes, and must
    /// not keep the pair's rings.
    #[pin]
    qp: SpinLockBh<Option<Arc<Qp>>>,
    #[pin]
    control: Mutex<(State, Control)>,
    #[pin]
    inbox: SpinLockBh<Inbox>,
    /// Bytes were left with the adapter. Changed under `inbox`.
    stalled: AtomicFlag,
    #[pin]
    outbox: SpinLockBh<Outbox>,
    /// Lets the data path skip the lock while the outbox is empty. Changed under `outbox`.
    outbox_in_use: AtomicFlag,
    /// The stream has failed, and the state machine has yet to be told.
    stream_ended: AtomicFlag,
    /// Tells the state machine of a complete frame or the end of the stream.
    #[pin]
    job: Job<Self, INPUTS>,
    #[pin]
    timer: Job<Self, TIMER>,
}

impl Endpoint {
    /// Creates an endpoint whose peer will start with a frame of the kind `expected`.
    fn new(device: &Arc<RnicState>, expected: Kind, control: Control) -> Result<Arc<Self>> {
        let reader = KBox::new(FrameReader::new(expected), GFP_KERNEL)?;
        let queue = &device.shared.queue;
        let endpoint = pin_init!(Self {
            device: device.clone(),
            tid: SetOnce::new(),
            qp <- new_spinlock_bh!(None),
            control <- new_mutex!((State::Closed, control)),
            inbox <- new_spinlock_bh!(Inbox::Reading(reader)),
            stalled: AtomicFlag::new(false),
            outbox <- new_spinlock_bh!(Outbox::default()),
            outbox_in_use: AtomicFlag::new(false),
            stream_ended: AtomicFlag::new(false),
            job <- new_job!(queue),
            timer <- new_job!(queue),
        });
        Arc::pin_init(endpoint, GFP_KERNEL)
    }

    /// Returns the CPL handlers to give to the adapter.
    fn client(self: &Arc<Self>) -> Result<Arc<dyn ferrule::Endpoint>> {
        Ok(Arc::new(Client(self.clone()), GFP_KERNEL)?)
    }

    /// Sends what is ready, in any context. If the adapter cannot send now, it calls `tx_ready`
    /// later.
    fn kick(self: &Arc<Self>) {
        if let Some(tid) = self.tid.as_ref() {
            let _ = tid.tx_data(|tx| self.transmit(tid, tx, false));
        }
    }

    fn transmit(self: &Arc<Self>, tid: &Tid, tx: &mut TxData<'_>, is_post: bool) {
        if self.outbox_in_use.load(Relaxed) && self.empty_outbox(tid, tx).is_err() {
            return;
        }
        if let Some(qp) = &*tx.context().lock(&self.qp) {
            qp.transmit(tid.id(), tx, is_post, |it| self.end_stream(it));
        }
    }

    /// Changes what is to be sent. A [`Self::kick`] has to follow.
    fn enqueue(&self, change: impl FnOnce(&mut Outbox)) {
        let mut outbox = self.outbox.lock();
        change(&mut outbox);
        self.outbox_in_use.store(true, Relaxed);
    }

    /// Queues a Terminate, unless there is no memory. The peer then sees only the close.
    fn enqueue_terminate(&self, terminate: Option<Terminate>) {
        let terminate = terminate.and_then(|it| KBox::new(it, GFP_ATOMIC | __GFP_NOWARN).ok());
        self.enqueue(|outbox| outbox.terminate = terminate);
    }

    #[cold]
    fn empty_outbox(&self, tid: &Tid, tx: &mut TxData<'_>) -> Result<(), Full> {
        let mut outbox = self.outbox.lock();
        if let Some(frame) = &outbox.frame {
            tx.record(|record| record.copy(frame))?;
            outbox.frame = None;
        }
        if let Some(terminate) = &outbox.terminate {
            tx.record(|record| terminate.emit(record))?;
            self.device.counters.terminates_sent.inc();
            outbox.terminate = None;
        }
        if mem::take(&mut outbox.fin) {
            tid.close_con(mpa_timeout());
        }
        self.outbox_in_use.store(false, Relaxed);
        Ok(())
    }

    /// Drops what is left in the outbox, and leaves the rest of the close to the adapter.
    fn close_now(&self) {
        *self.outbox.lock() = Outbox::default();
        if let Some(tid) = self.tid.as_ref() {
            tid.close_con(mpa_timeout());
        }
    }

    /// Queues the Terminate of a stream that has failed, and has the job close the connection.
    #[cold]
    fn end_stream(self: &Arc<Self>, terminate: Option<Terminate>) {
        self.enqueue_terminate(terminate);
        self.stream_ended.store(true, Relaxed);
        self.job.schedule(self);
    }

    /// Takes the bytes that belong to the MPA frame. Returns false if the frames are over, so that
    /// the bytes are for the stream or are to be discarded.
    #[cold]
    fn read_frame(self: &Arc<Self>, rx: &mut RxData<'_>) -> bool {
        let mut inbox = self.inbox.lock();
        match &mut *inbox {
            Inbox::Reading(reader) => {
                while reader.wanted() > 0 && rx.remaining() > 0 {
                    let bytes = rx.take(reader.wanted());
                    reader.feed(bytes);
                }
                if reader.wanted() == 0 {
                    self.job.schedule(self);
                }
            }
            Inbox::Paused => {}
            Inbox::Discarding => return false,
        }
        self.stalled.store(rx.remaining() > 0, Relaxed);
        true
    }

    /// Returns the peer's MPA frame, once, when it is complete or is known to be malformed.
    fn take_frame(&self) -> Option<KBox<FrameReader>> {
        let mut inbox = self.inbox.lock();
        match mem::replace(&mut *inbox, Inbox::Paused) {
            Inbox::Reading(reader) if reader.wanted() == 0 => Some(reader),
            unchanged => {
                *inbox = unchanged;
                None
            }
        }
    }

    /// Has the adapter offer the bytes after the frame. Without a stream they are discarded.
    fn resume(&self) {
        let mut inbox = self.inbox.lock();
        *inbox = Inbox::Discarding;
        let stalled = self.stalled.xchg(false, Relaxed);
        drop(inbox);
        if let (true, Some(tid)) = (stalled, self.tid.as_ref()) {
            tid.rx_data_ack();
        }
    }
}

impl Llp for Endpoint {
    fn doorbell(self: Arc<Self>) {
        self.kick();
    }

    fn post(self: Arc<Self>) {
        if let Some(tid) = self.tid.as_ref() {
            let _ = tid.tx_data(|tx| self.transmit(tid, tx, true));
        }
    }

    fn disconnect(self: Arc<Self>) {
        // What was posted before the disconnect is sent first, as far as TCP has room.
        self.kick();
        self.handle(Input::Leave);
    }

    fn stream_failed(self: Arc<Self>, terminate: Option<Terminate>) {
        self.end_stream(terminate);
    }

    fn deferred_close(self: Arc<Self>) {
        self.handle(Input::PeerClosed);
    }

    fn tid(&self) -> Option<Tid> {
        self.tid.as_ref().cloned()
    }
}

impl Worker<INPUTS> for Endpoint {
    type Timing = Prompt;

    fn job(&self) -> &Job<Self, INPUTS> {
        &self.job
    }

    fn run(this: Arc<Self>) {
        this.handle_pending();
    }
}

impl Worker<TIMER> for Endpoint {
    type Timing = Delayed;

    fn job(&self) -> &Job<Self, TIMER> {
        &self.timer
    }

    fn run(this: Arc<Self>) {
        this.expire();
    }
}

/// The adapter calls its handlers through `&self`, and an endpoint needs its `Arc` to schedule a
/// job.
struct Client(Arc<Endpoint>);

impl ferrule::Endpoint for Client {
    fn control(&self, tid: &Tid, cpl: ferrule::Control) {
        use ferrule::Control as Cpl;
        match cpl {
            // The request is waiting in the outbox.
            Cpl::ActEstablish => self.0.established(),
            Cpl::PeerClose => {
                let qp = self.0.qp.lock().clone();
                if !qp.is_some_and(|qp| qp.defer_close(tid.id())) {
                    self.0.handle(Input::PeerClosed);
                }
            }
            Cpl::ActOpenRpl(error) | Cpl::AbortReq(error) => {
                self.0.handle(Input::Down(Some(error.to_errno())))
            }
            Cpl::CloseConRpl | Cpl::AbortRpl => self.0.handle(Input::Down(None)),
            Cpl::PassEstablish | Cpl::TidRelease => {}
        }
    }

    fn rx_data(&self, tid: &Tid, rx: &mut RxData<'_>) {
        let endpoint = &self.0;
        let receive = |rx: &mut RxData<'_>| {
            let qp = rx.context().lock(&endpoint.qp);
            Some(qp.as_ref()?.receive(tid, rx, |it| endpoint.end_stream(it)))
        };
        let pause = loop {
            if let Some(pause) = receive(rx) {
                break pause;
            }
            if endpoint.read_frame(rx) {
                return;
            }
            // The stream may have started just before the inbox was opened.
            if endpoint.qp.lock().is_none() {
                break None;
            }
        };
        match pause {
            None => {}
            Some(Pause::Until(len)) => return rx.await_bytes(len),
            Some(Pause::NoMemory) => return tid.rx_data_retry(),
            // The queue pair asks for the rest when it has a receive, or room in its backlog.
            Some(Pause::NotReady) => return,
        }
        // Bytes after the end of a stream are discarded. Otherwise the adapter would never report
        // the peer's FIN.
        while !rx.take(usize::MAX).is_empty() {}
    }

    fn tx_ready(&self, tid: &Tid, tx: &mut TxData<'_>) {
        self.0.transmit(tid, tx, false);
    }
}
