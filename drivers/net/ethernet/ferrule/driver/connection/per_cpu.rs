// SPDX-License-Identifier: GPL-2.0

//! The connections that each CPU has to come back to.
//!
//! Those in its backlog have more to copy than the CPU's budget has allowed. They take turns in a
//! later softirq. That runs before the one for new packets, which could otherwise spend every budget.
//!
//! Those that are corked have posts that wait for the end of their run. Others have withheld an
//! acknowledgement. Each of these two kinds has a timer.

use super::{
    timer::{
        Timed,
        Timer, //
    },
    Connection, //
};
use crate::{
    abstractions::tcp::has_budget,
    protocol::{
        acks,
        cork, //
    }, //
};
use kernel::{
    cpu::{
        nr_cpu_ids,
        CpuId, //
    },
    list::{
        impl_list_arc_safe,
        impl_list_item,
        AtomicTracker,
        List,
        ListArc,
        TryNewListArc, //
    }, //
};
use rdma_support::{
    global::{
        Global,
        Installed, //
    },
    prelude::*,
    sync::disable_bh,
    work::{
        Kind,
        WorkQueue, //
    }, //
};

/// The id of the lists of corked connections.
pub(crate) const CORKED: u64 = 1;

/// The id of the lists of connections that have withheld an acknowledgement.
pub(crate) const OWES_ACK: u64 = 2;

impl_list_arc_safe! {
    impl ListArcSafe<0> for Connection { tracked_by in_backlog: AtomicTracker; }
    impl ListArcSafe<CORKED> for Connection { tracked_by is_corked: AtomicTracker<CORKED>; }
    impl ListArcSafe<OWES_ACK> for Connection { tracked_by owes_ack: AtomicTracker<OWES_ACK>; }
}
impl_list_item! {
    impl ListItem<0> for Connection { using ListLinks { self.backlog_links }; }
    impl ListItem<CORKED> for Connection { using ListLinks { self.corked_links }; }
    impl ListItem<OWES_ACK> for Connection { using ListLinks { self.ack_links }; }
}

impl Timed<CORKED> for Connection {
    const DELAY_NS: u64 = cork::GAP_NS;

    fn expire(this: &Arc<Self>, by_ns: u64) -> Option<u64> {
        this.push_posts_due(by_ns)
    }
}

impl Timed<OWES_ACK> for Connection {
    const DELAY_NS: u64 = acks::DELAY_NS;

    /// If a task owns the socket, it tries again.
    fn expire(this: &Arc<Self>, by_ns: u64) -> Option<u64> {
        let sent = this.stream.try_with(|tcp, _| {
            if tcp.unacknowledged() != 0 {
                this.interface().counters.tx_late_acks.inc();
                tcp.send_ack();
            }
        });
        sent.is_none().then_some(by_ns + acks::DELAY_NS)
    }
}

/// By the number of the CPU.
static CPUS: Global<KVVec<Arc<Cpu>>> = Global::new();

#[pin_data]
struct Cpu {
    #[pin]
    backlog: SpinLockBh<List<Connection>>,
    #[pin]
    job: Job<Self>,
    corked: Arc<Timer<Connection, CORKED>>,
    acks: Arc<Timer<Connection, OWES_ACK>>,
}

/// Keeps the lists of each CPU. It must outlive every adapter. Dropping it sleeps.
pub(crate) struct Cpus {
    all: Installed<KVVec<Arc<Cpu>>>,
    _queue: WorkQueue,
}

impl Cpus {
    pub(crate) fn new() -> Result<Self> {
        let queue = WorkQueue::new(c"ferrule_backlog", Kind::FirstSoftIrq)?;
        let mut all = KVVec::with_capacity(nr_cpu_ids() as usize, GFP_KERNEL)?;
        for _ in 0..nr_cpu_ids() {
            let queue = &queue;
            let cpu = try_pin_init!(Cpu {
                backlog <- new_spinlock_bh!(List::new()),
                job <- new_job!(queue),
                corked: Timer::new()?,
                acks: Timer::new()?,
            });
            all.push(Arc::pin_init(cpu, GFP_KERNEL)?, GFP_KERNEL)?;
        }
        Ok(Self {
            all: CPUS.install(Arc::new(all, GFP_KERNEL)?)?,
            _queue: queue,
        })
    }
}

impl Drop for Cpus {
    fn drop(&mut self) {
        for cpu in self.all.iter() {
            cpu.corked.stop();
            cpu.acks.stop();
        }
    }
}

#[inline]
fn with_this_cpu(work: impl FnOnce(&Arc<Cpu>)) {
    let rcu = rcu::read_lock();
    let (all, index) = (CPUS.borrow(&rcu), CpuId::current().as_u32() as usize);
    all.as_deref().and_then(|all| all.get(index)).map(work);
}

/// Has the connection take a turn later, unless it waits for one already. Softirqs must be off.
pub(crate) fn await_budget(connection: &Arc<Connection>) {
    if let Some(entry) = ListArc::try_from_arc_borrow(connection.as_arc_borrow()) {
        connection.interface().counters.budget_waits.inc();
        with_this_cpu(|cpu| {
            cpu.backlog.lock().push_back(entry);
            cpu.job.schedule(cpu);
        });
    }
}

/// Has the timer send the connection's posts at the end of their run. Softirqs must be off.
#[inline]
pub(crate) fn await_posts(connection: &Arc<Connection>) {
    if let Some(entry) = ListArc::try_from_arc_borrow(connection.as_arc_borrow()) {
        with_this_cpu(|cpu| cpu.corked.add(entry));
    }
}

/// Has the timer send the acknowledgement that a connection withholds. Softirqs must be off.
#[inline]
pub(crate) fn await_ack(connection: &Arc<Connection>) {
    if let Some(entry) = ListArc::try_from_arc_borrow(connection.as_arc_borrow()) {
        with_this_cpu(|cpu| cpu.acks.add(entry));
    }
}

/// Sends the posts that wait on this CPU, for a program that is about to sleep. Interrupts must be
/// on.
#[inline]
pub fn push_posts() {
    with_this_cpu(|cpu| {
        if cpu.corked.may_have_work() {
            let _softirqs = disable_bh();
            cpu.corked.expire(u64::MAX);
        }
    });
}

impl Worker for Cpu {
    type Timing = Prompt;

    fn job(&self) -> &Job<Self> {
        &self.job
    }

    fn run(this: Arc<Self>) {
        while has_budget() {
            let Some(first) = this.backlog.lock().pop_front() else {
                return;
            };
            // From here on the connection can join again, at the end.
            first.into_arc().take_turn();
        }
        if !this.backlog.lock().is_empty() {
            this.job.schedule(&this);
        }
    }
}
