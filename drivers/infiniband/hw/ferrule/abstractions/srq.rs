// SPDX-License-Identifier: GPL-2.0

//! The entry points for shared receive queues.

use super::{
    bindings,
    device::{
        provider,
        Pd, //
    },
    handle::{
        Anchor,
        SrqHandle, //
    },
    mmap::{
        Caller,
        Mapping, //
    },
    object::Object,
    provider::{
        Provider,
        SharedQueue, //
    },
    ring::ReceiveRing, //
};
use crate::protocol::limits::{
    ring_depth,
    MAX_SGE,
    MAX_SRQ_DEPTH, //
};
use kernel::{
    error::from_result,
    prelude::*,
    sync::Arc, //
};

/// What a new shared receive queue is made of.
pub(crate) struct SrqSetup {
    pub(crate) ring: ReceiveRing,
    pub(crate) handle: Arc<SrqHandle>,
}

pub(super) struct SrqData<P: Provider> {
    pub(super) data: P::Srq,
    depth: u32,
    max_sge: u32,
    _mapping: Option<Mapping>,
    anchor: Anchor<bindings::ib_srq>,
}

pub(super) type Srq<P> = Object<bindings::ib_srq, SrqData<P>>;

pub(super) fn install<P: Provider>(ops: &mut bindings::ib_device_ops) {
    ops.size_ib_srq = Srq::<P>::SIZE;
    ops.create_srq = Some(create_srq::<P>);
    super::install_with_enum!(
        ops.modify_srq,
        modify_srq::<P>,
        unsafe extern "C" fn(_, _, _, _) -> _
    );
    ops.query_srq = Some(query_srq::<P>);
    ops.destroy_srq = Some(destroy_srq::<P>);
}

/// # Safety
///
/// Only `ib_core` may call this, as the operation of this name.
unsafe extern "C" fn create_srq<P: Provider>(
    srq: *mut bindings::ib_srq,
    init: *mut bindings::ib_srq_init_attr,
    udata: *mut bindings::ib_udata,
) -> c_int {
    // SAFETY: These are the call's own arguments, and the core has set the queue's device.
    let (provider, init, caller) =
        unsafe { (provider::<P>((*srq).device), &mut *init, Caller::new(udata)) };
    from_result(|| {
        if init.srq_type != bindings::ib_srq_type_IB_SRQT_BASIC {
            return Err(EOPNOTSUPP);
        }
        let attr = &mut init.attr;
        let depth = ring_depth(attr.max_wr, MAX_SRQ_DEPTH).ok_or(EINVAL)?;
        if attr.max_wr == 0 || attr.max_sge as usize > MAX_SGE {
            return Err(EINVAL);
        }
        let ring = ReceiveRing::new(depth, 0, caller.owner(), |pages| {
            provider.charge_ring(pages)
        })?;
        let mapping = caller.map(ring.words())?;
        caller.respond([depth, 0], [Mapping::offset(&mapping)])?;
        // SAFETY: The core frees the queue only after this call has failed or `destroy_srq` has run.
        let anchor = unsafe { Anchor::new(srq) }?;
        let handle = Arc::clone(&anchor);
        // SAFETY: A basic queue has a domain, which the core keeps for it.
        let pd = unsafe { Pd::<P>::data((*srq).pd) };
        let data = provider.create_srq(pd, SrqSetup { ring, handle })?;
        data.set_limit(attr.srq_limit)?;
        attr.max_wr = depth;
        let data = SrqData::<P> {
            data,
            depth,
            max_sge: attr.max_sge,
            _mapping: mapping,
            anchor,
        };
        // SAFETY: The core allocated `size_ib_srq` bytes.
        unsafe { Srq::init(srq, data) };
        Ok(0)
    })
}

/// See [`super::install_with_enum`].
#[repr(C)]
#[allow(non_camel_case_types)]
struct ib_srq_attr_mask(bindings::ib_srq_attr_mask);

/// # Safety
///
/// Only `ib_core` may call this, as the operation of this name.
unsafe extern "C" fn modify_srq<P: Provider>(
    srq: *mut bindings::ib_srq,
    attr: *mut bindings::ib_srq_attr,
    ib_srq_attr_mask(mask): ib_srq_attr_mask,
    _udata: *mut bindings::ib_udata,
) -> c_int {
    // SAFETY: The consumer keeps both during the call.
    let (srq, attr) = unsafe { (Srq::<P>::data(srq), &*attr) };
    from_result(|| match mask {
        0 => Ok(0),
        bindings::ib_srq_attr_mask_IB_SRQ_LIMIT => srq.data.set_limit(attr.srq_limit).map(|()| 0),
        _ => Err(EOPNOTSUPP),
    })
}

/// # Safety
///
/// Only `ib_core` may call this, as the operation of this name.
unsafe extern "C" fn query_srq<P: Provider>(
    srq: *mut bindings::ib_srq,
    attr: *mut bindings::ib_srq_attr,
) -> c_int {
    // SAFETY: The consumer keeps its queue during the call.
    let srq = unsafe { Srq::<P>::data(srq) };
    let answer = bindings::ib_srq_attr {
        max_wr: srq.depth,
        max_sge: srq.max_sge,
        srq_limit: srq.data.limit(),
    };
    // SAFETY: The consumer gives room for the answer.
    unsafe { attr.write(answer) };
    0
}

/// # Safety
///
/// Only `ib_core` may call this, as the operation of this name.
unsafe extern "C" fn destroy_srq<P: Provider>(
    srq: *mut bindings::ib_srq,
    _udata: *mut bindings::ib_udata,
) -> c_int {
    // SAFETY: `create_srq` succeeded, so the data is there.
    unsafe { Srq::<P>::data(srq) }.anchor.revoke();
    // SAFETY: Neither the consumer nor its event handler use the queue any more.
    drop(unsafe { Srq::<P>::take(srq) });
    0
}
