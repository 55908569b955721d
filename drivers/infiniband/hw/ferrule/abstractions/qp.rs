// SPDX-License-Identifier: GPL-2.0

//! The entry points that make, change, describe and destroy queue pairs.

use super::{
    bindings,
    cq::Cq,
    device::{
        provider,
        Pd,
        PORT, //
    },
    handle::{
        Anchor,
        QpHandle, //
    },
    mmap::{
        Caller,
        Mapping, //
    },
    object::Object,
    provider::{
        Provider,
        QueuePair, //
    },
    ring::{
        ReceiveRing,
        SendRing, //
    },
    srq::Srq, //
};
use crate::protocol::limits::{
    ring_depth,
    MAX_INLINE,
    MAX_QUEUE_DEPTH,
    MAX_SGE, //
};
use kernel::{
    error::{
        from_result,
        to_result, //
    },
    prelude::*,
    sync::Arc, //
};

/// The states of a queue pair, as `iw_cm` and the verbs name them.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum QpState {
    Reset,
    Init,
    ReadyToReceive,
    /// Connected.
    ReadyToSend,
    /// What `iw_cm` asks for to disconnect.
    Draining,
    Error,
}

const STATES: [(QpState, bindings::ib_qp_state); 7] = [
    (QpState::Reset, bindings::ib_qp_state_IB_QPS_RESET),
    (QpState::Init, bindings::ib_qp_state_IB_QPS_INIT),
    (QpState::ReadyToReceive, bindings::ib_qp_state_IB_QPS_RTR),
    (QpState::ReadyToSend, bindings::ib_qp_state_IB_QPS_RTS),
    (QpState::Draining, bindings::ib_qp_state_IB_QPS_SQD),
    (QpState::Error, bindings::ib_qp_state_IB_QPS_ERR),
    (QpState::Error, bindings::ib_qp_state_IB_QPS_SQE),
];

/// Where a queue pair finds its receive buffers.
pub(crate) enum Receives<'a, P: Provider> {
    Own(ReceiveRing),
    Shared(&'a P::Srq),
}

/// What a new queue pair is made of.
pub(crate) struct QpSetup<'a, P: Provider> {
    pub(crate) pd: &'a P::Pd,
    pub(crate) send_cq: &'a P::Cq,
    pub(crate) receive_cq: &'a P::Cq,
    pub(crate) sends: SendRing,
    pub(crate) receives: Receives<'a, P>,
    pub(crate) handle: Arc<QpHandle>,
}

pub(super) struct QpData<P: Provider> {
    pub(super) data: P::Qp,
    pub(super) signal_all: bool,
    capacity: bindings::ib_qp_cap,
    _mappings: [Option<Mapping>; 2],
    pub(super) anchor: Anchor<bindings::ib_qp>,
}

pub(super) type Qp<P> = Object<bindings::ib_qp, QpData<P>>;

pub(super) fn install<P: Provider>(ops: &mut bindings::ib_device_ops) {
    ops.size_ib_qp = Qp::<P>::SIZE;
    ops.create_qp = Some(create_qp::<P>);
    ops.modify_qp = Some(modify_qp::<P>);
    ops.query_qp = Some(query_qp::<P>);
    ops.fill_res_qp_entry = Some(fill_res_qp_entry::<P>);
    ops.destroy_qp = Some(destroy_qp::<P>);
}

/// What we grant for `asked`. Even an unused ring gets an entry, because libsiw maps both.
fn grant(asked: &bindings::ib_qp_cap, shared_receives: bool) -> Option<bindings::ib_qp_cap> {
    let (max_recv_wr, max_recv_sge) = match shared_receives {
        true => (0, 0),
        false => (
            ring_depth(asked.max_recv_wr, MAX_QUEUE_DEPTH)?,
            asked.max_recv_sge,
        ),
    };
    let granted = bindings::ib_qp_cap {
        max_send_wr: ring_depth(asked.max_send_wr, MAX_QUEUE_DEPTH)?,
        max_recv_wr,
        max_recv_sge,
        max_inline_data: MAX_INLINE as u32,
        ..*asked
    };
    let elements = granted.max_send_sge.max(max_recv_sge) as usize;
    (elements <= MAX_SGE && asked.max_inline_data <= granted.max_inline_data).then_some(granted)
}

/// # Safety
///
/// Only `ib_core` may call this, as the operation of this name.
unsafe extern "C" fn create_qp<P: Provider>(
    qp: *mut bindings::ib_qp,
    init: *mut bindings::ib_qp_init_attr,
    udata: *mut bindings::ib_udata,
) -> c_int {
    // SAFETY: These are the call's own arguments, and the core has set the pair's device and domain.
    let (provider, pd, init, caller) = unsafe {
        (
            provider::<P>((*qp).device),
            (*qp).pd,
            &mut *init,
            Caller::new(udata),
        )
    };
    from_result(|| {
        if init.qp_type != bindings::ib_qp_type_IB_QPT_RC || init.create_flags != 0 {
            return Err(EOPNOTSUPP);
        }
        if pd.is_null() || init.send_cq.is_null() || init.recv_cq.is_null() {
            return Err(EINVAL);
        }
        let capacity = grant(&init.cap, !init.srq.is_null()).ok_or(EINVAL)?;
        let sends = SendRing::new(capacity.max_send_wr, 0, caller.owner(), |pages| {
            provider.charge_ring(pages)
        })?;
        let mut mappings = [caller.map(sends.words())?, None];
        let receives = if init.srq.is_null() {
            let ring = ReceiveRing::new(capacity.max_recv_wr, 0, caller.owner(), |pages| {
                provider.charge_ring(pages)
            })?;
            mappings[1] = caller.map(ring.words())?;
            Receives::Own(ring)
        } else {
            // SAFETY: It is a queue of this device's, and the core holds it during the call.
            Receives::Shared(&unsafe { Srq::<P>::data(init.srq) }.data)
        };
        // SAFETY: The core frees the pair only after this call has failed or `destroy_qp` has run.
        let anchor = unsafe { Anchor::new(qp) }?;
        // SAFETY: They are objects of this device's, and the core holds them during the call.
        let (pd, send_cq, receive_cq) = unsafe {
            (
                Pd::<P>::data(pd),
                Cq::<P>::data(init.send_cq),
                Cq::<P>::data(init.recv_cq),
            )
        };
        let data = provider.create_qp(QpSetup {
            pd,
            send_cq: &send_cq.data,
            receive_cq: &receive_cq.data,
            sends,
            receives,
            handle: Arc::clone(&anchor),
        })?;
        let number = data.number();
        let depths = [number, capacity.max_send_wr, capacity.max_recv_wr, 0];
        caller.respond(depths, mappings.each_ref().map(Mapping::offset))?;
        init.cap = capacity;
        let data = QpData::<P> {
            data,
            signal_all: init.sq_sig_type == bindings::ib_sig_type_IB_SIGNAL_ALL_WR,
            capacity,
            _mappings: mappings,
            anchor,
        };
        // SAFETY: The core allocated `size_ib_qp` bytes, and has not published the pair.
        unsafe {
            (*qp).qp_num = number;
            Qp::init(qp, data);
        }
        // SAFETY: Just initialised.
        unsafe { Qp::<P>::data(qp) }.data.publish();
        Ok(0)
    })
}

/// Only the state means anything on iWARP: the rest is settled when connecting.
///
/// # Safety
///
/// Only `ib_core` may call this, as the operation of this name.
unsafe extern "C" fn modify_qp<P: Provider>(
    qp: *mut bindings::ib_qp,
    attr: *mut bindings::ib_qp_attr,
    mask: c_int,
    _udata: *mut bindings::ib_udata,
) -> c_int {
    from_result(|| {
        let mask = mask as bindings::ib_qp_attr_mask;
        if mask & !bindings::ib_qp_attr_mask_IB_QP_ATTR_STANDARD_BITS != 0 {
            return Err(EOPNOTSUPP);
        }
        if mask & bindings::ib_qp_attr_mask_IB_QP_STATE != 0 {
            // SAFETY: The caller keeps both during the call, and has set the field in the mask.
            let (qp, state) = unsafe { (Qp::<P>::data(qp), (*attr).qp_state) };
            let row = STATES.iter().find(|row| row.1 == state).ok_or(EINVAL)?;
            qp.data.modify(row.0)?;
        }
        Ok(0)
    })
}

/// # Safety
///
/// Only `ib_core` may call this, as the operation of this name.
unsafe extern "C" fn query_qp<P: Provider>(
    raw: *mut bindings::ib_qp,
    attr: *mut bindings::ib_qp_attr,
    _mask: c_int,
    init: *mut bindings::ib_qp_init_attr,
) -> c_int {
    // SAFETY: The caller keeps the pair during the call.
    let qp = unsafe { Qp::<P>::data(raw) };
    let state = qp.data.state();
    let state = STATES
        .iter()
        .find(|row| row.0 == state)
        .map_or(0, |row| row.1);
    let depths = qp.data.connection().map(|(_, terms)| terms.depths);
    let answer = bindings::ib_qp_attr {
        qp_state: state,
        cur_qp_state: state,
        cap: qp.capacity,
        port_num: PORT,
        path_mtu: bindings::ib_mtu_IB_MTU_1024,
        // CAST: at most `MAX_READ_DEPTH`.
        max_rd_atomic: depths.map_or(0, |it| it.ord as u8),
        max_dest_rd_atomic: depths.map_or(0, |it| it.ird as u8),
        qp_access_flags: (bindings::ib_access_flags_IB_ACCESS_REMOTE_READ
            | bindings::ib_access_flags_IB_ACCESS_REMOTE_WRITE) as c_int,
        ..Default::default()
    };
    // SAFETY: As above, and these fields do not change.
    let (send_cq, recv_cq, srq) = unsafe { ((*raw).send_cq, (*raw).recv_cq, (*raw).srq) };
    let init_answer = bindings::ib_qp_init_attr {
        qp_type: bindings::ib_qp_type_IB_QPT_RC,
        send_cq,
        recv_cq,
        srq,
        cap: qp.capacity,
        sq_sig_type: match qp.signal_all {
            true => bindings::ib_sig_type_IB_SIGNAL_ALL_WR,
            false => bindings::ib_sig_type_IB_SIGNAL_REQ_WR,
        },
        ..Default::default()
    };
    // SAFETY: The caller gives room for both answers.
    unsafe {
        attr.write(answer);
        init.write(init_answer);
    }
    0
}

/// The driver's part of `rdma -dd res show qp`.
///
/// # Safety
///
/// Only `ib_core` may call this, as the operation of this name.
unsafe extern "C" fn fill_res_qp_entry<P: Provider>(
    message: *mut bindings::sk_buff,
    qp: *mut bindings::ib_qp,
) -> c_int {
    // SAFETY: The core keeps the pair during the call.
    let Some((tid, terms)) = unsafe { Qp::<P>::data(qp) }.data.connection() else {
        return 0;
    };
    let fields = [
        (c"tid", tid),
        (c"ird", terms.depths.ird.into()),
        (c"ord", terms.depths.ord.into()),
        (c"crc", terms.framing.crc.into()),
        (c"markers", terms.framing.markers.into()),
    ];
    from_result(|| {
        let kind = bindings::rdma_nldev_attr_RDMA_NLDEV_ATTR_DRIVER as c_int;
        // SAFETY: The message is ours during the call. After an error the core trims it.
        let nest = unsafe { bindings::nla_nest_start_noflag(message, kind) };
        if nest.is_null() {
            return Err(EMSGSIZE);
        }
        for (name, value) in fields {
            // SAFETY: As above, and the name is a C string.
            to_result(unsafe {
                bindings::rdma_nl_put_driver_u32(message, name.as_char_ptr(), value)
            })?;
        }
        // SAFETY: `nest` was started in this message.
        unsafe { bindings::nla_nest_end(message, nest) };
        Ok(0)
    })
}

/// # Safety
///
/// Only `ib_core` may call this, as the operation of this name.
unsafe extern "C" fn destroy_qp<P: Provider>(
    raw: *mut bindings::ib_qp,
    _udata: *mut bindings::ib_udata,
) -> c_int {
    // SAFETY: `create_qp` succeeded, so the data is there.
    let qp = unsafe { Qp::<P>::data(raw) };
    qp.data.retire();
    // The connection manager may still modify the pair until it lets go.
    qp.anchor.revoke();
    // SAFETY: Nobody uses the pair any more.
    drop(unsafe { Qp::<P>::take(raw) });
    0
}
