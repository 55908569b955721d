// SPDX-License-Identifier: GPL-2.0

//! The entry points that post work requests. They may be called in any context.

use super::{
    bindings,
    provider::{
        PostReceive,
        Provider,
        QueuePair, //
    },
    qp::Qp,
    srq::Srq, //
};
use crate::protocol::{
    ddp::{
        Place,
        Read,
        SendKind, //
    },
    grant::{
        Extent,
        Rights,
        KEY_BITS, //
    },
    limits::MAX_INLINE,
    work::{
        Operation,
        Payload,
        SendRequest,
        SgList,
        Sge, //
    }, //
};
use kernel::prelude::*;

pub(super) fn install<P: Provider>(ops: &mut bindings::ib_device_ops) {
    ops.post_send = Some(post_send::<P>);
    ops.post_recv = Some(post_recv::<P>);
    ops.post_srq_recv = Some(post_srq_recv::<P>);
}

/// # Safety
///
/// If `count` is positive, `list` must point to that many elements for `'a`.
unsafe fn elements<'a>(list: *const bindings::ib_sge, count: c_int) -> &'a [bindings::ib_sge] {
    match usize::try_from(count) {
        // SAFETY: The caller promises them.
        Ok(count @ 1..) => unsafe { core::slice::from_raw_parts(list, count) },
        _ => &[],
    }
}

fn to_sge(sge: &bindings::ib_sge) -> Sge {
    Sge {
        place: Place {
            stag: sge.lkey,
            offset: sge.addr,
        },
        len: sge.length,
    }
}

fn to_list(elements: &[bindings::ib_sge]) -> Result<SgList> {
    SgList::new(elements.iter().map(to_sge)).ok_or(EINVAL)
}

/// # Safety
///
/// The elements must hold kernel addresses of readable memory.
unsafe fn copy_inline(elements: &[bindings::ib_sge]) -> Result<Payload> {
    let (mut bytes, mut len) = ([0; MAX_INLINE], 0);
    for sge in elements {
        let room = bytes
            .get_mut(len..)
            .and_then(|it| it.get_mut(..sge.length as usize));
        let room = room.ok_or(EINVAL)?;
        // SAFETY: The caller promises the source, and `room` is ours.
        unsafe {
            bindings::memcpy(
                room.as_mut_ptr().cast(),
                sge.addr as usize as *const c_void,
                room.len(),
            )
        };
        len += room.len();
    }
    let len = len as u32;
    Ok(Payload::Inline { bytes, len })
}

/// # Safety
///
/// `raw` must be a kernel consumer's request, in the larger struct that its opcode calls for.
unsafe fn to_operation(raw: *const bindings::ib_send_wr) -> Result<Operation> {
    // SAFETY: The caller promises a request, and with it its list.
    let (wr, elements) = unsafe { (&*raw, elements((*raw).sg_list, (*raw).num_sge)) };
    let flag = |flag: bindings::ib_send_flags| wr.send_flags as bindings::ib_send_flags & flag != 0;
    let payload = || match flag(bindings::ib_send_flags_IB_SEND_INLINE) {
        // SAFETY: That is what a kernel consumer means by this flag.
        true => unsafe { copy_inline(elements) },
        false => to_list(elements).map(Payload::Gather),
    };
    // SAFETY: Both members of the union are integers.
    let stag = unsafe { wr.ex.invalidate_rkey };
    let remote = || {
        // SAFETY: This is called only for the opcodes that come in an `ib_rdma_wr`.
        let wr = unsafe { &*raw.cast::<bindings::ib_rdma_wr>() };
        Place {
            stag: wr.rkey,
            offset: wr.remote_addr,
        }
    };
    let send = |invalidate| -> Result<Operation> {
        let solicited = flag(bindings::ib_send_flags_IB_SEND_SOLICITED);
        Ok(Operation::Send(
            payload()?,
            SendKind {
                solicited,
                invalidate,
            },
        ))
    };
    let read = |invalidate| {
        let Sge { place: sink, len } = match elements {
            [] => Sge::NOWHERE,
            [sink] => to_sge(sink),
            _ => return Err(EINVAL),
        };
        let read = Read {
            sink,
            source: remote(),
            len,
        };
        Ok(Operation::Read { read, invalidate })
    };
    match wr.opcode {
        bindings::ib_wr_opcode_IB_WR_SEND => send(None),
        bindings::ib_wr_opcode_IB_WR_SEND_WITH_INV => send(Some(stag)),
        bindings::ib_wr_opcode_IB_WR_RDMA_WRITE => Ok(Operation::Write(payload()?, remote())),
        bindings::ib_wr_opcode_IB_WR_RDMA_READ => read(false),
        bindings::ib_wr_opcode_IB_WR_RDMA_READ_WITH_INV => read(true),
        bindings::ib_wr_opcode_IB_WR_LOCAL_INV => Ok(Operation::Invalidate(stag)),
        bindings::ib_wr_opcode_IB_WR_REG_MR => {
            // SAFETY: This opcode comes in an `ib_reg_wr`.
            let wr = unsafe { &*raw.cast::<bindings::ib_reg_wr>() };
            // SAFETY: The consumer keeps its region, and leaves it alone, while it posts this.
            let (lkey, offset, len) = unsafe { ((*wr.mr).lkey, (*wr.mr).iova, (*wr.mr).length) };
            let extent = Extent {
                start: Place {
                    stag: wr.key,
                    offset,
                },
                len,
                rights: Rights(wr.access as u32),
            };
            let same_region = lkey >> KEY_BITS == wr.key >> KEY_BITS;
            same_region
                .then_some(Operation::Register(extent))
                .ok_or(EINVAL)
        }
        _ => Err(EINVAL),
    }
}

/// Offers each request of a chain to `post`, and reports the last one offered if that fails.
///
/// # Safety
///
/// `bad` must be writable. `step` gets `first`, and then what it returns as the next request.
unsafe fn post_chain<W, T>(
    first: *const W,
    bad: *mut *const W,
    mut step: impl FnMut(*const W) -> (Result<T>, *const W),
    post: impl FnOnce(&mut dyn Iterator<Item = Result<T>>) -> Result,
) -> c_int {
    let (mut current, mut next) = (first, first);
    let mut requests = core::iter::from_fn(|| {
        (!next.is_null()).then(|| {
            current = next;
            let request;
            (request, next) = step(current);
            request
        })
    });
    let Err(error) = post(&mut requests) else {
        return 0;
    };
    // SAFETY: The caller promises that it is writable.
    unsafe { bad.write(current) };
    error.to_errno()
}

/// # Safety
///
/// Only `ib_core` may call this, as the operation of this name.
unsafe extern "C" fn post_send<P: Provider>(
    raw: *mut bindings::ib_qp,
    first: *const bindings::ib_send_wr,
    bad: *mut *const bindings::ib_send_wr,
) -> c_int {
    // SAFETY: The consumer keeps its pair during the call, and the field does not change.
    let (qp, is_user) = unsafe { (Qp::<P>::data(raw), !(*raw).uobject.is_null()) };
    let step = |raw: *const bindings::ib_send_wr| {
        // SAFETY: It is in the consumer's chain. Both members of the union are plain bits.
        let (wr, id) = unsafe { (&*raw, (*raw).__bindgen_anon_1.wr_id) };
        let flags = wr.send_flags as bindings::ib_send_flags;
        let operation = match is_user {
            // A process posts in its ring. Here its addresses would pass for the kernel's.
            true => Err(EINVAL),
            // SAFETY: It is a kernel consumer's request.
            false => unsafe { to_operation(raw) },
        };
        let request = operation.map(|operation| SendRequest {
            id,
            signalled: qp.signal_all || flags & bindings::ib_send_flags_IB_SEND_SIGNALED != 0,
            fenced: flags & bindings::ib_send_flags_IB_SEND_FENCE != 0,
            operation,
        });
        (request, wr.next.cast_const())
    };
    // SAFETY: The core always gives somewhere to report the bad request.
    unsafe { post_chain(first, bad, step, |requests| qp.data.post_send(requests)) }
}

/// # Safety
///
/// `first` must start a chain of requests, and `bad` must be writable.
unsafe fn post_receives(
    queue: &impl PostReceive,
    first: *const bindings::ib_recv_wr,
    bad: *mut *const bindings::ib_recv_wr,
) -> c_int {
    let step = |raw: *const bindings::ib_recv_wr| {
        // SAFETY: It is in the caller's chain, with its list. Both members of the union are plain
        // bits.
        let (id, elements, next) = unsafe {
            (
                (*raw).__bindgen_anon_1.wr_id,
                elements((*raw).sg_list, (*raw).num_sge),
                (*raw).next,
            )
        };
        (to_list(elements).map(|list| (id, list)), next.cast_const())
    };
    // SAFETY: The caller promises `bad`.
    unsafe { post_chain(first, bad, step, |requests| queue.post_receive(requests)) }
}

/// # Safety
///
/// Only `ib_core` may call this, as the operation of this name.
unsafe extern "C" fn post_recv<P: Provider>(
    qp: *mut bindings::ib_qp,
    first: *const bindings::ib_recv_wr,
    bad: *mut *const bindings::ib_recv_wr,
) -> c_int {
    // SAFETY: These are the call's own arguments.
    unsafe { post_receives(&Qp::<P>::data(qp).data, first, bad) }
}

/// # Safety
///
/// Only `ib_core` may call this, as the operation of this name.
unsafe extern "C" fn post_srq_recv<P: Provider>(
    srq: *mut bindings::ib_srq,
    first: *const bindings::ib_recv_wr,
    bad: *mut *const bindings::ib_recv_wr,
) -> c_int {
    // SAFETY: These are the call's own arguments.
    unsafe { post_receives(&Srq::<P>::data(srq).data, first, bad) }
}
