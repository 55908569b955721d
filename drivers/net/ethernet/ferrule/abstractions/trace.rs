// SPDX-License-Identifier: GPL-2.0

//! The `ferrule_cpl` tracepoint.

use super::bindings;
use core::fmt::Write;
use kernel::{
    fmt,
    prelude::*, //
};

/// Room for a name and two IPv6 socket addresses.
const MAX_TEXT: usize = 160;

/// Returns whether anyone is tracing.
#[inline]
pub(crate) fn enabled() -> bool {
    // SAFETY: It has no requirements.
    unsafe { bindings::trace_ferrule_cpl_enabled() }
}

/// Records one message.
#[cold]
pub(crate) fn cpl(adapter: &CStr, opcode: u8, id: u32, text: fmt::Arguments<'_>) {
    let mut buffer = [0; MAX_TEXT];
    // A text that is too long is cut short.
    let _ = kernel::str::Formatter::new(&mut buffer[..MAX_TEXT - 1]).write_fmt(text);
    // SAFETY: Both strings end with a NUL: the buffer's last byte was not written.
    unsafe { bindings::trace_ferrule_cpl(adapter.as_char_ptr(), opcode, id, buffer.as_ptr()) };
}
