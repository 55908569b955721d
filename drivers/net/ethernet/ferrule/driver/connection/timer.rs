// SPDX-License-Identifier: GPL-2.0

//! One CPU's high-resolution timer for any number of connections. Each interrupt costs several
//! thousand instructions, so they do not have one each.

use kernel::{
    impl_has_hr_timer,
    list::{
        List,
        ListArc,
        ListItem,
        TryNewListArc, //
    },
    sync::ArcBorrow,
    time::{
        hrtimer::{
            self,
            HrTimer,
            HrTimerPointer,
            HrTimerRestart, //
        },
        ClockSource,
        Monotonic, //
    }, //
};
use rdma_support::prelude::*;

/// Work is done this much early, if that saves the timer from running again.
const SLACK_NS: u64 = 5000;

#[inline]
pub(super) fn now_ns() -> u64 {
    // CAST: The clock starts at zero.
    Monotonic::ktime_get() as u64
}

/// What can wait for a [`Timer`], in the list with this `ID`.
pub(super) trait Timed<const ID: u64>:
    ListItem<ID> + TryNewListArc<ID> + Send + Sync + Sized + 'static
{
    /// The longest that it waits for the timer.
    const DELAY_NS: u64;

    /// Does its work, unless that is not due before `by_ns`. Then it returns when that is due.
    fn expire(this: &Arc<Self>, by_ns: u64) -> Option<u64>;
}

struct Waiting<T: Timed<ID>, const ID: u64> {
    list: List<T, ID>,
    /// The timer is pending, or is running and has yet to look at `list` for the last time.
    is_armed: bool,
    handle: Option<hrtimer::ArcHrTimerHandle<Timer<T, ID>>>,
}

#[pin_data]
pub(super) struct Timer<T: Timed<ID>, const ID: u64> {
    #[pin]
    waiting: SpinLockBh<Waiting<T, ID>>,
    may_have_work: AtomicFlag,
    #[pin]
    timer: HrTimer<Self>,
}

impl_has_hr_timer! {
    impl{T: Timed<ID>, const ID: u64} HasHrTimer<Self> for Timer<T, ID> {
        mode: hrtimer::RelativePinnedSoftMode<Monotonic>, field: self.timer
    }
}

impl<T: Timed<ID>, const ID: u64> Timer<T, ID> {
    pub(super) fn new() -> Result<Arc<Self>> {
        let this = pin_init!(Self {
            waiting <- new_spinlock_bh!(Waiting { list: List::new(), is_armed: false, handle: None }),
            may_have_work: AtomicFlag::new(false),
            timer <- HrTimer::new(),
        });
        Arc::pin_init(this, GFP_KERNEL)
    }

    /// Waits for the timer, and frees it of the reference to itself that its handle has.
    pub(super) fn stop(&self) {
        // The handle outlives the guard, as the timer's function takes the lock.
        let _handle = self.waiting.lock().handle.take();
    }

    /// Has the timer serve `entry`. Softirqs must be off, and this must be the CPU's own timer.
    pub(super) fn add(self: &Arc<Self>, entry: ListArc<T, ID>) {
        let mut waiting = self.waiting.lock();
        waiting.list.push_back(entry);
        self.may_have_work.store(true, Relaxed);
        if !core::mem::replace(&mut waiting.is_armed, true) {
            // The old handle goes first, as its drop cancels the timer. That cannot deadlock: once
            // `is_armed` is false, the timer's function does not take the lock again.
            waiting.handle = None;
            waiting.handle = Some(self.clone().start(Delta::from_nanos(T::DELAY_NS as i64)));
        }
    }

    /// Returns whether anything may be waiting. It takes no lock.
    #[inline]
    pub(super) fn may_have_work(&self) -> bool {
        self.may_have_work.load(Relaxed)
    }

    /// Does the work that is due before `by_ns`, and returns when the next is due.
    pub(super) fn expire(&self, by_ns: u64) -> Option<u64> {
        let (mut all, mut first) = (List::new(), None);
        let mut waiting = self.waiting.lock();
        all.push_all_back(&mut waiting.list);
        self.may_have_work.store(false, Relaxed);
        drop(waiting);
        while let Some(entry) = all.pop_front() {
            // From here on another CPU can put it on its own list.
            let item = entry.into_arc();
            let Some(deadline) = T::expire(&item, by_ns) else {
                continue;
            };
            if let Some(entry) = ListArc::try_from_arc_borrow(item.as_arc_borrow()) {
                self.waiting.lock().list.push_back(entry);
                self.may_have_work.store(true, Relaxed);
                first = Some(deadline.min(first.unwrap_or(u64::MAX)));
            }
        }
        first
    }
}

impl<T: Timed<ID>, const ID: u64> hrtimer::HrTimerCallback for Timer<T, ID> {
    type Pointer<'a> = Arc<Self>;

    fn run(
        this: ArcBorrow<'_, Self>,
        mut timer: hrtimer::HrTimerCallbackContext<'_, Self>,
    ) -> HrTimerRestart {
        let now = now_ns();
        let deadline = this.expire(now + SLACK_NS).unwrap_or(now + T::DELAY_NS);
        let mut waiting = this.waiting.lock();
        waiting.is_armed = !waiting.list.is_empty();
        if !waiting.is_armed {
            return HrTimerRestart::NoRestart;
        }
        // CAST: It is at most about `DELAY_NS`.
        timer.forward_now(Delta::from_nanos((deadline - now) as i64));
        HrTimerRestart::Restart
    }
}
