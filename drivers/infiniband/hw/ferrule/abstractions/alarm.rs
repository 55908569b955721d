// SPDX-License-Identifier: GPL-2.0

//! A high-resolution timer that can be set again and again.

use kernel::{
    impl_has_hr_timer,
    prelude::*,
    sync::{
        Arc,
        ArcBorrow, //
    },
    time::{
        hrtimer::{
            ArcHrTimerHandle,
            HrTimer,
            HrTimerCallback,
            HrTimerCallbackContext,
            HrTimerPointer,
            HrTimerRestart,
            RelativePinnedSoftMode, //
        },
        Delta,
        Monotonic, //
    }, //
};

/// What an [`Alarm`] wakes.
pub(crate) trait Sleeper: Send + Sync + Sized + 'static {
    /// Runs in softirq, on the CPU that set the alarm.
    fn wake(this: &Arc<Self>);
}

#[pin_data]
struct Clock<T: Sleeper> {
    #[pin]
    timer: HrTimer<Self>,
    sleeper: Arc<T>,
}

impl_has_hr_timer! {
    impl{T: Sleeper} HasHrTimer<Self> for Clock<T> {
        mode: RelativePinnedSoftMode<Monotonic>,
        field: self.timer,
    }
}

impl<T: Sleeper> HrTimerCallback for Clock<T> {
    type Pointer<'a> = Arc<Self>;

    fn run(this: ArcBorrow<'_, Self>, _: HrTimerCallbackContext<'_, Self>) -> HrTimerRestart {
        T::wake(&this.sleeper);
        HrTimerRestart::NoRestart
    }
}

/// Setting or dropping it waits for a wake that is in progress.
pub(crate) struct Alarm<T: Sleeper> {
    clock: Arc<Clock<T>>,
    setting: Option<ArcHrTimerHandle<Clock<T>>>,
}

impl<T: Sleeper> Alarm<T> {
    pub(crate) fn new(sleeper: Arc<T>) -> Result<Self> {
        let clock = pin_init!(Clock::<T> {
            timer <- HrTimer::new(),
            sleeper,
        });
        Ok(Self {
            clock: Arc::pin_init(clock, GFP_KERNEL)?,
            setting: None,
        })
    }

    pub(crate) fn set(&mut self, delay: Delta) {
        // Dropping a handle cancels the timer, so the old one goes first.
        self.setting = None;
        self.setting = Some(self.clock.clone().start(delay));
    }
}
