// SPDX-License-Identifier: GPL-2.0

//! The `kernel` crate's prelude, and the locks, references and jobs that nearly every driver needs.

#[doc(no_inline)]
pub use crate::{
    new_job,
    new_spinlock_bh,
    pr_info_ratelimited,
    pr_warn_ratelimited,
    sync::{
        BhDisabled,
        SpinLockBh, //
    },
    time::now_ms,
    work::{
        Delayed,
        Job,
        Prompt,
        Queue,
        Worker, //
    }, //
};
#[doc(no_inline)]
pub use kernel::{
    prelude::*,
    sync::{
        aref::ARef,
        atomic::{
            Atomic,
            AtomicFlag,
            Relaxed, //
        },
        new_mutex,
        new_spinlock_irq,
        rcu,
        Arc,
        Mutex,
        SpinLockIrq, //
    },
    time::Delta, //
};
