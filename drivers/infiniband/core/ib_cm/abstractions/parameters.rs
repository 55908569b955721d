// SPDX-License-Identifier: GPL-2.0

//! Converts the parameters of the exported functions.
//!
//! "Valid parameters" below are those whose pointers are each null or valid for what they point
//! to, with the lengths that go with them.

use kernel::prelude::*;

use super::{
    address::{
        GidEntry,
        PathRecord, //
    },
    bindings,
    device::Device, //
};
use crate::{
    driver::commands::{
        Accept,
        Connect,
        Resolve,
        Target, //
    },
    protocol::{
        field::Bytes,
        message::{
            Rep,
            Req,
            SidrRep,
            SidrReq, //
        },
        qp::QpType, //
    }, //
};

pub(super) fn qp_type_to_raw(qp_type: QpType) -> bindings::ib_qp_type {
    match qp_type {
        QpType::Rc => bindings::ib_qp_type_IB_QPT_RC,
        QpType::Uc => bindings::ib_qp_type_IB_QPT_UC,
        QpType::XrcInitiator => bindings::ib_qp_type_IB_QPT_XRC_INI,
        QpType::XrcTarget => bindings::ib_qp_type_IB_QPT_XRC_TGT,
    }
}

/// # Safety
///
/// `data` must be null, or readable for `length` bytes during `'a`.
pub(super) unsafe fn slice<'a>(data: *const c_void, length: u8) -> &'a [u8] {
    if data.is_null() {
        return &[];
    }
    // SAFETY: The caller vouches for the bytes.
    unsafe { core::slice::from_raw_parts(data.cast(), length.into()) }
}

/// Fails if the data is too long for its field.
///
/// # Safety
///
/// `data` must be null, or readable for `length` bytes.
pub(super) unsafe fn bytes<const N: usize>(data: *const c_void, length: u8) -> Result<Bytes<N>> {
    // SAFETY: The caller vouches for the bytes.
    Bytes::padded(unsafe { slice(data, length) }).ok_or(EINVAL)
}

/// # Safety
///
/// `raw` must be null or an initialised path record.
unsafe fn record(raw: *const bindings::sa_path_rec) -> Option<PathRecord> {
    // SAFETY: The caller vouches for the record.
    unsafe { raw.as_ref() }.copied().map(PathRecord)
}

/// # Safety
///
/// The parameters must be valid for `'a`.
pub(super) unsafe fn connect<'a>(
    device: &'a Device,
    raw: &'a bindings::ib_cm_req_param,
) -> Result<Connect<'a>> {
    let qp_type = [QpType::Rc, QpType::Uc, QpType::XrcInitiator]
        .into_iter()
        .find(|qp_type| qp_type_to_raw(*qp_type) == raw.qp_type)
        .ok_or(EINVAL)?;
    let [primary, alternate, inbound, outbound] = [
        raw.primary_path,
        raw.alternate_path,
        raw.primary_path_inbound,
        raw.primary_path_outbound,
    ]
    // SAFETY: The caller vouches for the pointers.
    .map(|path| unsafe { record(path) });
    let lid = |record: PathRecord| record.path().destination_lid.try_into().ok();
    Ok(Connect {
        target: Target {
            device,
            path: primary.ok_or(EINVAL)?,
            // SAFETY: The caller vouches for the pointer.
            source: unsafe { GidEntry::from_raw(raw.ppath_sgid_attr) },
        },
        alternate,
        inbound_lid: inbound.and_then(lid),
        outbound_lid: outbound.and_then(lid),
        qp_type,
        options: raw.ece.attr_mod,
        req: Req {
            vendor_id: raw.ece.vendor_id,
            service_id: u64::from_be(raw.service_id),
            qpn: raw.qp_num,
            starting_psn: raw.starting_psn,
            responder_resources: raw.responder_resources,
            initiator_depth: raw.initiator_depth,
            remote_response_timeout: raw.remote_cm_response_timeout,
            local_response_timeout: raw.local_cm_response_timeout,
            flow_control: raw.flow_control != 0,
            retry_count: raw.retry_count,
            rnr_retry_count: raw.rnr_retry_count,
            max_retries: raw.max_cm_retries,
            srq: raw.srq != 0,
            // SAFETY: The caller vouches for the data.
            private_data: unsafe { bytes(raw.private_data, raw.private_data_len) }?,
            ..Req::default()
        },
    })
}

/// # Safety
///
/// The parameters must be valid.
pub(super) unsafe fn accept(raw: &bindings::ib_cm_rep_param) -> Result<Accept> {
    let mut rep = Rep {
        qpn: raw.qp_num,
        starting_psn: raw.starting_psn,
        responder_resources: raw.responder_resources,
        initiator_depth: raw.initiator_depth,
        failover_accepted: raw.failover_accepted,
        flow_control: raw.flow_control != 0,
        rnr_retry_count: raw.rnr_retry_count,
        srq: raw.srq != 0,
        // SAFETY: The caller vouches for the data.
        private_data: unsafe { bytes(raw.private_data, raw.private_data_len) }?,
        ..Rep::default()
    };
    rep.set_vendor_id(raw.ece.vendor_id);
    Ok(Accept {
        rep,
        options: raw.ece.attr_mod,
    })
}

/// # Safety
///
/// The parameters must be valid for `'a`.
pub(super) unsafe fn resolve<'a>(
    device: &'a Device,
    raw: &'a bindings::ib_cm_sidr_req_param,
) -> Result<Resolve<'a>> {
    Ok(Resolve {
        target: Target {
            device,
            // SAFETY: The caller vouches for the pointer.
            path: unsafe { record(raw.path) }.ok_or(EINVAL)?,
            // SAFETY: The caller vouches for the pointer.
            source: unsafe { GidEntry::from_raw(raw.sgid_attr) },
        },
        max_retries: raw.max_cm_retries,
        timeout_ms: raw.timeout_ms.try_into().unwrap_or(u32::MAX),
        req: SidrReq {
            service_id: u64::from_be(raw.service_id),
            // SAFETY: The caller vouches for the data.
            private_data: unsafe { bytes(raw.private_data, raw.private_data_len) }?,
            ..SidrReq::default()
        },
    })
}

/// # Safety
///
/// The parameters must be valid.
pub(super) unsafe fn resolved(raw: &bindings::ib_cm_sidr_rep_param) -> Result<SidrRep> {
    let mut rep = SidrRep {
        status: raw.status.try_into()?,
        qpn: raw.qp_num,
        qkey: raw.qkey,
        info_length: if raw.info.is_null() {
            0
        } else {
            raw.info_length
        },
        // SAFETY: The caller vouches for the data.
        info: unsafe { bytes(raw.info, raw.info_length) }?,
        // SAFETY: The caller vouches for the data.
        private_data: unsafe { bytes(raw.private_data, raw.private_data_len) }?,
        ..SidrRep::default()
    };
    rep.set_vendor_id(raw.ece.vendor_id);
    Ok(rep)
}
