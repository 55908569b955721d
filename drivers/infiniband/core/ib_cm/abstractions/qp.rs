// SPDX-License-Identifier: GPL-2.0

//! Attributes for `ib_modify_qp()`.

use kernel::prelude::*;

use super::{
    address::AddressVector,
    bindings::{
        self,
        ib_qp_attr, //
    },
    device::Device, //
};
use crate::protocol::qp::Qp;

/// The path that a QP fails over to.
pub(crate) struct Alternate {
    pub(crate) address: AddressVector,
    pub(crate) pkey_index: u16,
    pub(crate) ack_timeout: u8,
}

/// What one transition of a QP needs.
pub(crate) enum QpAttributes {
    Init {
        qp: Qp,
        port: u32,
        pkey_index: u16,
    },
    ReadyToReceive {
        qp: Qp,
        address: AddressVector,
        alternate: Option<Alternate>,
    },
    ReadyToSend {
        qp: Qp,
        has_alternate: bool,
    },
    /// For a QP that is ready to send, and has been given a new alternate path.
    Rearm(Alternate),
}

impl QpAttributes {
    /// Writes the attributes and returns their mask.
    ///
    /// The addresses that are written borrow their GID entries from the id, as in the C module.
    pub(super) fn write(&self, device: &Device, out: &mut ib_qp_attr) -> c_int {
        let mask = match self {
            Self::Init {
                qp,
                port,
                pkey_index,
            } => {
                out.qp_access_flags = access(qp, device) as c_int;
                out.pkey_index = *pkey_index;
                out.port_num = *port;
                bindings::ib_qp_attr_mask_IB_QP_STATE
                    | bindings::ib_qp_attr_mask_IB_QP_ACCESS_FLAGS
                    | bindings::ib_qp_attr_mask_IB_QP_PKEY_INDEX
                    | bindings::ib_qp_attr_mask_IB_QP_PORT
            }
            Self::ReadyToReceive {
                qp,
                address,
                alternate,
            } => {
                let alternate = alternate.as_ref().map_or(0, |path| path.write(out));
                write_receiver(qp, address, out) | alternate
            }
            Self::ReadyToSend { qp, has_alternate } => {
                write_sender(qp, out) | if *has_alternate { rearm(out) } else { 0 }
            }
            Self::Rearm(alternate) => alternate.write(out) | rearm(out),
        };
        // CAST: No flag is in the sign bit.
        mask as c_int
    }
}

fn access(qp: &Qp, device: &Device) -> u32 {
    let mut access = bindings::ib_access_flags_IB_ACCESS_REMOTE_WRITE;
    if qp.responder_resources == 0 {
        return access;
    }
    access |= bindings::ib_access_flags_IB_ACCESS_REMOTE_READ
        | bindings::ib_access_flags_IB_ACCESS_REMOTE_ATOMIC;
    let flush = bindings::ib_device_cap_flags_IB_DEVICE_FLUSH_GLOBAL
        | bindings::ib_device_cap_flags_IB_DEVICE_FLUSH_PERSISTENT;
    if device.capabilities() & flush as u64 != 0 {
        access |= bindings::ib_access_flags_IB_ACCESS_FLUSH_GLOBAL
            | bindings::ib_access_flags_IB_ACCESS_FLUSH_PERSISTENT;
    }
    access
}

fn write_receiver(qp: &Qp, address: &AddressVector, out: &mut ib_qp_attr) -> u32 {
    out.ah_attr = address.to_raw();
    out.path_mtu = qp.mtu.into();
    out.dest_qp_num = qp.remote_qpn;
    out.rq_psn = qp.receive_psn;
    let mut mask = bindings::ib_qp_attr_mask_IB_QP_STATE
        | bindings::ib_qp_attr_mask_IB_QP_AV
        | bindings::ib_qp_attr_mask_IB_QP_PATH_MTU
        | bindings::ib_qp_attr_mask_IB_QP_DEST_QPN
        | bindings::ib_qp_attr_mask_IB_QP_RQ_PSN;
    if qp.is_reliable_responder() {
        out.max_dest_rd_atomic = qp.responder_resources;
        out.min_rnr_timer = 0;
        mask |= bindings::ib_qp_attr_mask_IB_QP_MAX_DEST_RD_ATOMIC
            | bindings::ib_qp_attr_mask_IB_QP_MIN_RNR_TIMER;
    }
    mask
}

fn write_sender(qp: &Qp, out: &mut ib_qp_attr) -> u32 {
    out.sq_psn = qp.send_psn;
    let mut mask = bindings::ib_qp_attr_mask_IB_QP_STATE | bindings::ib_qp_attr_mask_IB_QP_SQ_PSN;
    if qp.is_reliable_requester() {
        out.retry_cnt = qp.retry_count;
        out.rnr_retry = qp.rnr_retry_count;
        out.max_rd_atomic = qp.initiator_depth;
        mask |= bindings::ib_qp_attr_mask_IB_QP_RETRY_CNT
            | bindings::ib_qp_attr_mask_IB_QP_RNR_RETRY
            | bindings::ib_qp_attr_mask_IB_QP_MAX_QP_RD_ATOMIC;
    }
    if qp.is_reliable_requester() || qp.is_reliable_responder() {
        out.timeout = qp.ack_timeout;
        mask |= bindings::ib_qp_attr_mask_IB_QP_TIMEOUT;
    }
    mask
}

fn rearm(out: &mut ib_qp_attr) -> u32 {
    out.path_mig_state = bindings::ib_mig_state_IB_MIG_REARM;
    bindings::ib_qp_attr_mask_IB_QP_PATH_MIG_STATE
}

impl Alternate {
    fn write(&self, out: &mut ib_qp_attr) -> u32 {
        out.alt_ah_attr = self.address.to_raw();
        out.alt_port_num = self.address.port();
        out.alt_pkey_index = self.pkey_index;
        out.alt_timeout = self.ack_timeout;
        bindings::ib_qp_attr_mask_IB_QP_ALT_PATH
    }
}
