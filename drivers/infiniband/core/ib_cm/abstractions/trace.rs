// SPDX-License-Identifier: GPL-2.0

//! The trace events of `ib_cm_trace.h`.

use super::{
    bindings,
    cm_id::CmId, //
};
use crate::protocol::{
    connection::State,
    message::CommId, //
};

/// Defines functions for the events that record an id.
macro_rules! id_events {
    ($($name:ident),+ $(,)?) => {$(
        pub(crate) fn $name(id: &CmId) {
            // SAFETY: The event only reads the id, which is valid.
            unsafe { kernel::macros::paste!(bindings::[<trace_icm_ $name>](id.as_raw())) }
        }
    )+};
}

/// Defines functions for the events that record only numbers.
macro_rules! number_events {
    ($($name:ident($($argument:ident),+)),+ $(,)?) => {$(
        pub(crate) fn $name($($argument: CommId),+) {
            // SAFETY: The event takes only numbers.
            unsafe { kernel::macros::paste!(bindings::[<trace_icm_ $name>]($($argument),+)) }
        }
    )+};
}

id_events! {
    send_req,
    send_rep,
    send_rtu,
    send_mra,
    send_dreq,
    send_drep,
    send_sidr_req,
    send_sidr_rep,
    send_dup_req,
    send_dup_rep,
    dreq_skipped,
    send_cm_rtu_err,
    send_drep_err,
    send_unknown_rej_err,
    prepare_mra_unknown_err,
    establish_err,
    dreq_unknown_err,
    rej_unknown_err,
    mra_unknown_err,
    qp_init_err,
    qp_rtr_err,
    qp_rts_err,
    send_rep_err,
    timed_out,
}

number_events! {
    issue_rej(sender, addressee),
    issue_drep(sender, addressee),
    staleconn_err(sender, addressee),
    no_priv_err(sender, addressee),
    remote_no_priv_err(addressee),
    insert_failed_err(addressee),
    no_listener_err(sender),
}

pub(crate) fn send_rej(id: &CmId, reason: u16) {
    // SAFETY: The event only reads the id, which is valid.
    unsafe { bindings::trace_icm_send_rej(id.as_raw(), reason) }
}

pub(crate) fn rep_unknown_err(sender: CommId, addressee: CommId, state: State) {
    // SAFETY: The event takes only numbers.
    unsafe { bindings::trace_icm_rep_unknown_err(sender, addressee, state as u32) }
}

pub(super) fn handler_err(event: bindings::ib_cm_event_type) {
    // SAFETY: The event takes only a number.
    unsafe { bindings::trace_icm_handler_err(event) }
}

/// `from` is the number of a [`State`].
pub(crate) fn state_change(local_id: CommId, remote_id: CommId, from: u32, to: State) {
    // SAFETY: The event takes only numbers.
    unsafe { bindings::trace_icm_state_change(local_id, remote_id, from, to as u32) }
}
