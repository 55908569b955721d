// SPDX-License-Identifier: GPL-2.0

//! A network sysctl that holds a number.

use core::ptr::NonNull;

use kernel::{
    prelude::*,
    sync::atomic::Atomic,
    types::Opaque, //
};

use super::bindings;

static MINIMUM: c_int = 0;

/// Lets root set a value from 0 up, in the initial network namespace.
///
/// # Invariants
///
/// `header` is the registration of `_table`. A kernel without sysctls gives none.
pub(crate) struct Sysctl {
    header: Option<NonNull<bindings::ctl_table_header>>,
    _table: Pin<KBox<Opaque<bindings::ctl_table>>>,
}

// SAFETY: A table may be unregistered from any thread.
unsafe impl Send for Sysctl {}
// SAFETY: There are no methods on a shared reference.
unsafe impl Sync for Sysctl {}

impl Sysctl {
    pub(crate) fn register(
        folder: &'static CStr,
        name: &'static CStr,
        value: &'static Atomic<c_int>,
    ) -> Result<Self> {
        let entry = bindings::ctl_table {
            procname: name.as_char_ptr(),
            data: value.as_ptr().cast(),
            maxlen: size_of::<c_int>() as c_int,
            mode: 0o644,
            proc_handler: Some(bindings::proc_dointvec_minmax),
            extra1: (&raw const MINIMUM).cast_mut().cast(),
            ..Default::default()
        };
        let table = KBox::pin(Opaque::new(entry), GFP_KERNEL)?;
        // SAFETY: The table has one entry, points to statics only, and outlives its registration.
        let header = unsafe { bindings::iw_cm_register_sysctl(folder.as_char_ptr(), table.get()) };
        if header.is_null() && cfg!(CONFIG_SYSCTL) {
            return Err(ENOMEM);
        }
        Ok(Self {
            header: NonNull::new(header),
            _table: table,
        })
    }
}

impl Drop for Sysctl {
    fn drop(&mut self) {
        if let Some(header) = self.header {
            // SAFETY: By the invariant. It waits for readers and writers.
            unsafe { bindings::iw_cm_unregister_sysctl(header.as_ptr()) };
        }
    }
}
