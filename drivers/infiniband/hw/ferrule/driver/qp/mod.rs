// SPDX-License-Identifier: GPL-2.0

//! Queue pairs: posting, the data path, messages that wait for a receive, and the error state.

mod by_hand;
mod data_path;
mod failure;
mod held;
mod report;
mod spool;
mod wire;

use self::data_path::DataPath;
use crate::{
    driver::{
        device::RnicState,
        queue::{
            backoff::Backoff,
            byte_queue::MemoryAccount,
            cq::Cq,
            kernel_wr,
            receive_queue::ReceiveQueue,
            ring::Ring, //
        }, //
    },
    protocol::{
        grant::{
            Accessor,
            Domain, //
        },
        rings::RingOwner,
        terminate::Terminate, //
    }, //
};
use core::ptr;
use ferrule::Tid;
use kernel::sync::SpinLockIrqGuard;
use rdma_support::{
    prelude::*,
    rdma::{
        provider::{
            QpHandle,
            SendWr,
            Sge, //
        },
        QpState, //
    },
    Process, //
};

/// The connection under a queue pair, which RFC 5041 calls the lower layer protocol (LLP).
pub(crate) trait Llp: Send + Sync {
    /// Has [`Qp::transmit`] called, now or as soon as the connection can send. Any context.
    fn doorbell(self: Arc<Self>);
    /// As [`Self::doorbell`], for a post of the consumer, which may share a packet with the next.
    fn post(self: Arc<Self>);
    /// Closes the connection because the consumer wants it. It sleeps.
    fn disconnect(self: Arc<Self>);
    /// Closes the connection because its stream has failed, after sending any `terminate`.
    fn stream_failed(self: Arc<Self>, terminate: Option<Terminate>);
    /// Handles the peer's close, which [`Qp::defer_close`] has delayed. It sleeps.
    fn deferred_close(self: Arc<Self>);
    /// Returns the connection on which it sends, if there is one yet. Any context.
    fn tid(&self) -> Option<Tid>;
}

/// What a post needs to know after it has written its request.
///
/// A post can race with the flush of a failing queue pair. Each flush sets `failed` before it reads
/// the rings, and a post reads `failed` after writing its entry, so one of them sees the request.
#[derive(Default)]
struct Doorbell {
    /// It is set from the connect or accept until the connection is over.
    llp: Option<Arc<dyn Llp>>,
    failed: bool,
    /// The position for a kernel consumer's next send.
    put: u32,
}

/// The arguments of [`Qp::new`].
pub(crate) struct QpParts {
    pub(crate) domain: Domain,
    pub(crate) signals_all: bool,
    pub(crate) send_elements: u8,
    pub(crate) process: Process,
    pub(crate) account: MemoryAccount,
    pub(crate) handle: Arc<QpHandle>,
    pub(crate) sends: Ring,
    pub(crate) receives: Arc<ReceiveQueue>,
    pub(crate) send_cq: Arc<Cq>,
    pub(crate) receive_cq: Arc<Cq>,
}

const TIMER: u64 = 1;

/// What a queue pair needs for work outside the data path. It is allocated apart, so that [`Qp`]
/// stays within 1 KiB, beyond which `kmalloc()` would take 2 KiB.
#[pin_data]
struct Background {
    /// Raises events, flushes, and continues with a long send queue and with held messages.
    #[pin]
    job: Job<Qp>,
    /// Polls for what a process does without a system call: posting receives and polling its CQ.
    #[pin]
    timer: Job<Qp, TIMER>,
    backoff: Backoff,
    account: MemoryAccount,
    /// The one that has made the queue pair.
    process: Process,
    ack_timeout: Atomic<u32>,
}

#[pin_data]
pub(crate) struct Qp {
    pub(crate) device: Arc<RnicState>,
    accessor: Accessor,
    /// Every send has a completion, whether or not it asks for one.
    signals_all: bool,
    /// The `max_send_sge` that the consumer has asked for.
    send_elements: u8,
    pub(crate) handle: Arc<QpHandle>,
    sends: Ring,
    receives: Arc<ReceiveQueue>,
    send_cq: Arc<Cq>,
    receive_cq: Arc<Cq>,
    pub(crate) number: Atomic<u32>,
    #[pin]
    doorbell: SpinLockIrq<Doorbell>,
    #[pin]
    data_path: SpinLockBh<DataPath>,
    background: Pin<KBox<Background>>,
}

impl Qp {
    /// Creates a queue pair, whose `number` the caller has to set.
    pub(crate) fn new(device: &Arc<RnicState>, parts: QpParts) -> Result<Arc<Self>> {
        let background = pin_init!(Background {
            job <- new_job!(&device.shared.queue),
            timer <- new_job!(&device.shared.queue),
            backoff: Backoff::new(),
            account: parts.account,
            process: parts.process,
            ack_timeout: Atomic::new(0),
        });
        let background = KBox::pin_init(background, GFP_KERNEL)?;
        let qp = pin_init!(Self {
            device: device.clone(),
            accessor: Accessor { domain: parts.domain, pair: device.shared.serial() },
            signals_all: parts.signals_all,
            send_elements: parts.send_elements,
            handle: parts.handle,
            sends: parts.sends,
            receives: parts.receives,
            send_cq: parts.send_cq,
            receive_cq: parts.receive_cq,
            number: Atomic::new(0),
            doorbell <- new_spinlock_irq!(Doorbell::default()),
            data_path <- new_spinlock_bh!(DataPath::new()),
            background,
        });
        Arc::pin_init(qp, GFP_KERNEL)
    }

    /// Reserves the queue pair for a connection.
    pub(crate) fn bind(&self, llp: Arc<dyn Llp>) -> Result {
        let mut doorbell = self.doorbell.lock();
        if doorbell.failed || doorbell.llp.is_some() {
            return Err(EINVAL);
        }
        doorbell.llp = Some(llp);
        Ok(())
    }

    /// Ends the reservation, if it is that of `llp`.
    pub(crate) fn unbind<T: Llp>(&self, llp: &T) {
        let is_bound = |it: &mut Arc<dyn Llp>| ptr::addr_eq(&**it, llp);
        // The reference is dropped after the lock has been released.
        let _llp = self.doorbell.lock().llp.take_if(is_bound);
    }

    fn llp(&self) -> Option<Arc<dyn Llp>> {
        self.doorbell.lock().llp.clone()
    }

    pub(crate) fn tid(&self) -> Option<Tid> {
        self.llp()?.tid()
    }

    /// Queues a kernel consumer's requests, and starts work on the send queue. Any context.
    #[inline]
    pub(crate) fn post_send<'a>(
        self: &Arc<Self>,
        mut requests: impl Iterator<Item = Result<SendWr<'a>>>,
    ) -> Result {
        let mut doorbell = self.doorbell.lock();
        let result = requests.try_for_each(|wr| {
            let (wr, slots) = (wr?, &self.sends.slots);
            slots.put(&mut doorbell.put, |slot| kernel_wr::encode_send(slot, &wr))
        });
        self.ring_doorbell(doorbell);
        // A process that sends has probably posted receives too.
        self.receives.wake();
        result
    }

    #[inline]
    fn ring_doorbell(self: &Arc<Self>, doorbell: SpinLockIrqGuard<'_, Doorbell>) {
        let (failed, llp) = (doorbell.failed, doorbell.llp.clone());
        drop(doorbell);
        match llp {
            _ if failed => self.background.job.schedule(self),
            Some(llp) => llp.post(),
            // The requests wait for a connection.
            None => {}
        }
    }

    /// Queues a kernel consumer's receives. Any context.
    #[inline]
    pub(crate) fn post_receive<'a>(
        self: &Arc<Self>,
        requests: impl Iterator<Item = (u64, &'a [Sge])>,
    ) -> Result {
        if self.receives.is_shared() {
            return Err(EINVAL);
        }
        let result = self.receives.post(requests);
        if self.doorbell.lock().failed {
            self.background.job.schedule(self);
        }
        result
    }

    /// Returns the exponent that its connection has got from `RDMA_OPTION_ID_ACK_TIMEOUT`.
    pub(crate) fn ack_timeout(&self) -> &Atomic<u32> {
        &self.background.ack_timeout
    }

    pub(crate) fn owner(&self) -> RingOwner {
        self.sends.owner()
    }

    pub(crate) fn state(&self) -> QpState {
        self.data_path.lock().state
    }

    pub(crate) fn modify(self: &Arc<Self>, wanted: QpState) -> Result {
        match (self.state(), wanted) {
            // On iWARP `rdma_disconnect()` asks for SQD, in whatever state the queue pair is.
            (_, QpState::Error | QpState::Draining) => self.shut_down(),
            (_, QpState::Reset) => {
                self.quiesce();
                self.shut_down();
                self.reset();
            }
            // Programs written for InfiniBand move a queue pair through INIT, RTR and RTS
            // themselves.
            (QpState::ReadyToSend, _) => {}
            (_, QpState::Init | QpState::ReadyToReceive) => {
                self.data_path.lock().prepare(wanted)?
            }
            // Only a connection makes a queue pair ready to send.
            (_, QpState::ReadyToSend) => return Err(EINVAL),
        }
        Ok(())
    }

    /// Ends the connection, if there is one, and flushes the queues.
    fn shut_down(self: &Arc<Self>) {
        let mut doorbell = self.doorbell.lock();
        doorbell.failed = true;
        let llp = doorbell.llp.clone();
        drop(doorbell);
        if let Some(llp) = llp {
            llp.disconnect();
        }
        self.fail_locked(&mut self.data_path.lock(), None);
    }

    /// Ends the connection and all work for good, because the consumer destroys the queue pair.
    pub(crate) fn stop(self: &Arc<Self>) {
        self.quiesce();
        self.shut_down();
        self.background.job.stop();
        self.background.timer.stop();
    }

    /// Removes what the completion queues still have of a queue pair that has been stopped.
    pub(crate) fn leave_cqs(&self) {
        self.send_cq.remove_qp(self.handle.cookie());
        self.receive_cq.remove_qp(self.handle.cookie());
    }

    /// Starts the timer, with its shortest delay, for work that has just begun to wait.
    fn poll_soon(self: &Arc<Self>) {
        self.background
            .timer
            .reschedule(self, self.background.backoff.reset());
    }

    /// Keeps the timer going, with a growing delay, for work that still waits.
    fn poll_again(self: &Arc<Self>, longest_ms: u64) {
        self.background
            .timer
            .schedule_after(self, self.background.backoff.next_delay(longest_ms));
    }

    /// Does the work that is left for the job and the timer.
    fn make_progress(self: &Arc<Self>) {
        if self.flush_if_failed() {
            return;
        }
        self.resume();
        if let Some(llp) = self.llp() {
            llp.doorbell();
        }
    }
}

impl Worker for Qp {
    type Timing = Prompt;

    fn job(&self) -> &Job<Self> {
        &self.background.job
    }

    fn run(this: Arc<Self>) {
        this.raise_events();
        this.make_progress();
    }
}

impl Worker<TIMER> for Qp {
    type Timing = Delayed;

    fn job(&self) -> &Job<Self, TIMER> {
        &self.background.timer
    }

    fn run(this: Arc<Self>) {
        this.prompt_peer();
        this.make_progress();
    }
}
