// SPDX-License-Identifier: GPL-2.0

//! The entry points for completion queues.

use super::{
    bindings,
    device::provider,
    handle::{
        Anchor,
        CqHandle, //
    },
    mmap::{
        Caller,
        Mapping, //
    },
    object::Object,
    provider::{
        CompletionQueue,
        Provider, //
    },
    ring::CompletionRing, //
};
use crate::protocol::{
    limits::{
        ring_depth,
        MAX_CQ_DEPTH, //
    },
    rings::{
        Arming,
        Owner, //
    },
    work::{
        Completion,
        Opcode,
        Status, //
    }, //
};
use kernel::{
    error::from_result,
    prelude::*,
    sync::Arc, //
};

/// What a new completion queue is made of.
pub(crate) struct CqSetup {
    pub(crate) ring: CompletionRing,
    pub(crate) handle: Arc<CqHandle>,
    /// The completion handler is `ib_core`'s own and only wakes somebody, so it may be called
    /// with locks held. Any other may post, poll or take its consumer's locks.
    pub(crate) handler_only_wakes: bool,
}

pub(super) struct CqData<P: Provider> {
    pub(super) data: P::Cq,
    _mapping: Option<Mapping>,
    anchor: Anchor<bindings::ib_cq>,
}

pub(super) type Cq<P> = Object<bindings::ib_cq, CqData<P>>;

pub(super) fn install<P: Provider>(ops: &mut bindings::ib_device_ops) {
    ops.size_ib_cq = Cq::<P>::SIZE;
    ops.create_cq = Some(create_cq::<P>);
    ops.destroy_cq = Some(destroy_cq::<P>);
    ops.poll_cq = Some(poll_cq::<P>);
    super::install_with_enum!(
        ops.req_notify_cq,
        req_notify_cq::<P>,
        unsafe extern "C" fn(_, _) -> _
    );
}

/// # Safety
///
/// Only `ib_core` may call this, as the operation of this name.
unsafe extern "C" fn create_cq<P: Provider>(
    cq: *mut bindings::ib_cq,
    attr: *const bindings::ib_cq_init_attr,
    command: *mut bindings::uverbs_attr_bundle,
) -> c_int {
    let udata = match command.is_null() {
        true => core::ptr::null_mut(),
        // SAFETY: The command is valid.
        false => unsafe { bindings::bundle_udata(command) },
    };
    // SAFETY: These are the call's own arguments, and the core has set the queue's device.
    let (provider, attr, caller) =
        unsafe { (provider::<P>((*cq).device), &*attr, Caller::new(udata)) };
    // SAFETY: The queue is valid. Only `ib_alloc_cq()` sets this field.
    let polled_by_core = !unsafe { (*cq).wc }.is_null();
    from_result(|| {
        if attr.flags != 0 {
            return Err(EOPNOTSUPP);
        }
        let depth = ring_depth(attr.cqe, MAX_CQ_DEPTH)
            .filter(|_| attr.cqe > 0)
            .ok_or(EINVAL)?;
        let ring = CompletionRing::new(depth, 1, caller.owner(), |pages| {
            provider.charge_ring(pages)
        })?;
        let mapping = caller.map(ring.words())?;
        caller.respond([0, depth], [Mapping::offset(&mapping)])?;
        // SAFETY: The core frees the queue only after this call has failed or `destroy_cq` has run.
        let anchor = unsafe { Anchor::new(cq) }?;
        let data = provider.create_cq(CqSetup {
            ring,
            handle: Arc::clone(&anchor),
            handler_only_wakes: polled_by_core || caller.owner() == Owner::Process,
        })?;
        let data = CqData::<P> {
            data,
            _mapping: mapping,
            anchor,
        };
        // SAFETY: The core allocated `size_ib_cq` bytes, and has not published the queue.
        unsafe {
            (*cq).cqe = depth as c_int;
            Cq::init(cq, data);
        }
        Ok(0)
    })
}

/// # Safety
///
/// Only `ib_core` may call this, as the operation of this name.
unsafe extern "C" fn destroy_cq<P: Provider>(
    cq: *mut bindings::ib_cq,
    _udata: *mut bindings::ib_udata,
) -> c_int {
    // SAFETY: `create_cq` succeeded, so the data is there.
    let data = unsafe { Cq::<P>::data(cq) };
    // A completion handler that is still running may poll.
    data.anchor.revoke();
    // SAFETY: Neither the consumer nor its handlers use the queue any more.
    drop(unsafe { Cq::<P>::take(cq) });
    0
}

fn to_wc(completion: &Completion, qp: u64) -> bindings::ib_wc {
    let mut wc = bindings::ib_wc {
        status: match completion.status {
            Status::Success => bindings::ib_wc_status_IB_WC_SUCCESS,
            Status::LocalLength => bindings::ib_wc_status_IB_WC_LOC_LEN_ERR,
            Status::LocalProtection => bindings::ib_wc_status_IB_WC_LOC_PROT_ERR,
            Status::LocalOperation => bindings::ib_wc_status_IB_WC_LOC_QP_OP_ERR,
            Status::RemoteAccess => bindings::ib_wc_status_IB_WC_REM_ACCESS_ERR,
            Status::Flushed => bindings::ib_wc_status_IB_WC_WR_FLUSH_ERR,
        },
        opcode: match completion.opcode {
            Opcode::Send => bindings::ib_wc_opcode_IB_WC_SEND,
            Opcode::Write => bindings::ib_wc_opcode_IB_WC_RDMA_WRITE,
            Opcode::Read => bindings::ib_wc_opcode_IB_WC_RDMA_READ,
            Opcode::Register => bindings::ib_wc_opcode_IB_WC_REG_MR,
            Opcode::Invalidate => bindings::ib_wc_opcode_IB_WC_LOCAL_INV,
            Opcode::Receive => bindings::ib_wc_opcode_IB_WC_RECV,
        },
        byte_len: completion.len,
        qp: qp as usize as *mut bindings::ib_qp,
        ..Default::default()
    };
    wc.__bindgen_anon_1.wr_id = completion.id;
    if let Some(stag) = completion.invalidated {
        wc.wc_flags = bindings::ib_wc_flags_IB_WC_WITH_INVALIDATE as c_int;
        wc.ex.invalidate_rkey = stag;
    }
    wc
}

/// # Safety
///
/// Only `ib_core` may call this, as the operation of this name.
unsafe extern "C" fn poll_cq<P: Provider>(
    cq: *mut bindings::ib_cq,
    room: c_int,
    wc: *mut bindings::ib_wc,
) -> c_int {
    // SAFETY: The consumer keeps its queue during the call.
    let cq = &unsafe { Cq::<P>::data(cq) }.data;
    for polled in 0..room {
        let Some((completion, qp)) = cq.poll() else {
            return polled;
        };
        // SAFETY: The consumer gives room for `room` entries.
        unsafe { wc.add(polled as usize).write(to_wc(&completion, qp)) };
    }
    room.max(0)
}

/// See [`super::install_with_enum`].
#[repr(C)]
#[allow(non_camel_case_types)]
struct ib_cq_notify_flags(bindings::ib_cq_notify_flags);

/// # Safety
///
/// Only `ib_core` may call this, as the operation of this name.
unsafe extern "C" fn req_notify_cq<P: Provider>(
    cq: *mut bindings::ib_cq,
    ib_cq_notify_flags(flags): ib_cq_notify_flags,
) -> c_int {
    let arming = match flags & bindings::ib_cq_notify_flags_IB_CQ_SOLICITED_MASK {
        bindings::ib_cq_notify_flags_IB_CQ_SOLICITED => Arming::SOLICITED,
        _ => Arming::ANY,
    };
    // SAFETY: The consumer keeps its queue during the call.
    let missed = unsafe { Cq::<P>::data(cq) }.data.arm(arming);
    (missed && flags & bindings::ib_cq_notify_flags_IB_CQ_REPORT_MISSED_EVENTS != 0).into()
}
