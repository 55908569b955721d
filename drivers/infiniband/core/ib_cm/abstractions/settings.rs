// SPDX-License-Identifier: GPL-2.0

//! The module parameter and the counter files of `settings.c`.

use kernel::{
    error::to_result,
    prelude::*, //
};

use super::{
    bindings,
    device::Device, //
};

pub(crate) fn max_half_open() -> u32 {
    // SAFETY: It has no requirements.
    unsafe { bindings::ib_cm_max_half_open() }
}

/// The `cm_*` directories of a port in sysfs. Dropping it sleeps.
///
/// # Invariants
///
/// The directories have been added to `port` of `device`.
pub(crate) struct CounterFiles {
    device: Device,
    port: u32,
}

impl CounterFiles {
    pub(crate) fn new(device: &Device, port: u32) -> Result<Self> {
        device.check_port(port)?;
        // SAFETY: The device is registered and has this port.
        to_result(unsafe { bindings::ib_cm_add_port_counters(device.as_raw(), port) })?;
        // INVARIANT: Just added.
        Ok(Self {
            device: device.clone(),
            port,
        })
    }
}

impl Drop for CounterFiles {
    fn drop(&mut self) {
        // SAFETY: By the invariant.
        unsafe { bindings::ib_cm_remove_port_counters(self.device.as_raw(), self.port) };
    }
}
