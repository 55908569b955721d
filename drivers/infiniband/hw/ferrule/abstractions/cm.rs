// SPDX-License-Identifier: GPL-2.0

//! The provider's side of `iw_cm`.
//!
//! C header: [`include/rdma/iw_cm.h`](srctree/include/rdma/iw_cm.h)

use super::{
    bindings,
    device::provider,
    provider::Provider,
    qp::Qp, //
};
use crate::protocol::{
    endpoint::{
        Event,
        Failure, //
    },
    negotiate::Depths, //
};
use core::{
    net::SocketAddr,
    ptr::{
        self,
        NonNull, //
    }, //
};
use kernel::{
    error::{
        from_result,
        to_result, //
    },
    prelude::*,
    sync::Arc, //
};
use rdma_support::net::{
    read_sockaddr,
    to_sockaddr, //
};

/// What a consumer asks for when it connects or accepts.
pub(crate) struct Terms<'a> {
    pub(crate) qp_number: u32,
    pub(crate) ird: u32,
    pub(crate) ord: u32,
    pub(crate) private: &'a [u8],
}

/// The addresses of a connection.
#[derive(Clone, Copy)]
pub(crate) struct Ends {
    pub(crate) local: SocketAddr,
    pub(crate) peer: SocketAddr,
}

/// What an id said of its addresses when it came to us.
#[derive(Clone, Copy)]
pub(crate) struct Addressing {
    pub(crate) local: Option<SocketAddr>,
    pub(crate) peer: Option<SocketAddr>,
    /// The type of service, if the consumer has set one.
    pub(crate) tos: Option<u8>,
    /// The id is a process's, and that process is making the call.
    pub(crate) called_by_owner: bool,
    pub(crate) one_family_only: bool,
    /// Nobody asked for the local port, so another will do.
    pub(crate) automatic_port: bool,
}

/// An id to which we may send events.
///
/// # Invariants
///
/// It owns a reference from the id's `add_ref`.
pub(crate) struct CmId(NonNull<bindings::iw_cm_id>);

// SAFETY: An id's callbacks may be called from any thread.
unsafe impl Send for CmId {}

impl CmId {
    /// # Safety
    ///
    /// `raw` must be the id of the operation that is running.
    unsafe fn new(raw: *mut bindings::iw_cm_id) -> Result<(Self, Addressing)> {
        // SAFETY: The id is valid, and does not change until we report an event.
        let id = unsafe { raw.as_ref() }.ok_or(EINVAL)?;
        let addressing = Addressing {
            // SAFETY: A `sockaddr_storage` is large enough for any family.
            local: unsafe { read_sockaddr(&id.local_addr) },
            // SAFETY: As above. The peer may have mapped its port, although we never do.
            peer: unsafe { read_sockaddr(&id.m_remote_addr) },
            tos: id.tos_set().then_some(id.tos),
            called_by_owner: id.called_by_owner(),
            one_family_only: id.afonly(),
            automatic_port: id.auto_port(),
        };
        let (add_ref, raw) = (id.add_ref.ok_or(EINVAL)?, NonNull::new(raw).ok_or(EINVAL)?);
        // SAFETY: The id is valid, and this is its own callback.
        unsafe { add_ref(raw.as_ptr()) };
        // INVARIANT: The reference was just taken.
        Ok((Self(raw), addressing))
    }

    fn send(
        &self,
        mut event: bindings::iw_cm_event,
        ends: Ends,
        depths: Option<Depths>,
        private: &[u8],
    ) -> Result {
        event.local_addr = to_sockaddr(ends.local);
        event.remote_addr = to_sockaddr(ends.peer);
        if let Some(depths) = depths {
            // An event has the peer's view: its IRD bounds the reads that we may issue.
            (event.ird, event.ord) = (depths.ord.try_into()?, depths.ird.try_into()?);
        }
        if !private.is_empty() {
            event.private_data_len = private.len().try_into()?;
            event.private_data = private.as_ptr().cast_mut().cast();
        }
        // SAFETY: By the invariant the id is valid, and the field does not change.
        let handler = unsafe { (*self.0.as_ptr()).event_handler }.ok_or(EINVAL)?;
        // SAFETY: This is the id's own callback. It copies the event and the private data.
        to_result(unsafe { handler(self.0.as_ptr(), &mut event) })
    }

    /// Tells a listener of a request. `token` comes back with the accept or reject, if one comes.
    pub(crate) fn request(
        &self,
        token: usize,
        ends: Ends,
        depths: Depths,
        private: &[u8],
    ) -> Result {
        let event = bindings::iw_cm_event {
            event: bindings::iw_cm_event_type_IW_CM_EVENT_CONNECT_REQUEST,
            provider_data: ptr::without_provenance_mut(token),
            ..Default::default()
        };
        self.send(event, ends, Some(depths), private)
    }

    pub(crate) fn report(&self, event: Event<'_>, ends: Ends) -> Result {
        const REPLY: bindings::iw_cm_event_type =
            bindings::iw_cm_event_type_IW_CM_EVENT_CONNECT_REPLY;
        let (kind, status, depths, private): (_, _, _, &[u8]) = match event {
            Event::Connected(depths, private) => (REPLY, 0, Some(depths), private),
            Event::Failed(failure, depths, private) => (REPLY, errno(failure), depths, private),
            Event::Accepted(depths) => (
                bindings::iw_cm_event_type_IW_CM_EVENT_ESTABLISHED,
                0,
                Some(depths),
                &[],
            ),
            Event::Disconnecting => (
                bindings::iw_cm_event_type_IW_CM_EVENT_DISCONNECT,
                0,
                None,
                &[],
            ),
            Event::Closed => (bindings::iw_cm_event_type_IW_CM_EVENT_CLOSE, 0, None, &[]),
        };
        let event = bindings::iw_cm_event {
            event: kind,
            status,
            ..Default::default()
        };
        self.send(event, ends, depths, private)
    }
}

impl Drop for CmId {
    fn drop(&mut self) {
        // SAFETY: By the invariant the id is valid, and the field does not change.
        if let Some(rem_ref) = unsafe { (*self.0.as_ptr()).rem_ref } {
            // SAFETY: This is the id's own callback, and the reference is ours.
            unsafe { rem_ref(self.0.as_ptr()) };
        }
    }
}

fn errno(failure: Failure) -> c_int {
    match failure {
        Failure::Rejected => ECONNREFUSED.to_errno(),
        Failure::Reset => ECONNRESET.to_errno(),
        Failure::TimedOut => ETIMEDOUT.to_errno(),
        Failure::Protocol => EPROTO.to_errno(),
        Failure::NoMemory => ENOMEM.to_errno(),
        Failure::Transport(errno) => errno,
    }
}

pub(super) fn install<P: Provider>(ops: &mut bindings::ib_device_ops) {
    ops.iw_get_qp = Some(iw_get_qp::<P>);
    ops.iw_add_ref = Some(iw_add_ref);
    ops.iw_rem_ref = Some(iw_rem_ref::<P>);
    ops.iw_create_listen = Some(iw_create_listen::<P>);
    ops.iw_destroy_listen = Some(iw_destroy_listen::<P>);
    ops.iw_connect = Some(iw_connect::<P>);
    ops.iw_accept = Some(iw_accept::<P>);
    ops.iw_reject = Some(iw_reject::<P>);
}

/// `iw_cm` follows this with one `iw_add_ref`, by when the pair could be gone. So the reference is
/// taken here already.
///
/// # Safety
///
/// Only `iw_cm` may call this, as the operation of this name.
unsafe extern "C" fn iw_get_qp<P: Provider>(
    device: *mut bindings::ib_device,
    number: c_int,
) -> *mut bindings::ib_qp {
    // SAFETY: The id's owner keeps the device.
    let handle = unsafe { provider::<P>(device) }.find_qp(number as u32);
    handle
        .and_then(|it| it.acquire())
        .unwrap_or(ptr::null_mut())
}

extern "C" fn iw_add_ref(_qp: *mut bindings::ib_qp) {}

/// # Safety
///
/// Only `iw_cm` may call this, as the operation of this name.
unsafe extern "C" fn iw_rem_ref<P: Provider>(qp: *mut bindings::ib_qp) {
    // SAFETY: The caller's reference keeps the pair. The clone outlasts it.
    let handle = Arc::clone(&unsafe { Qp::<P>::data(qp) }.anchor);
    // SAFETY: This is the use that `iw_get_qp` acquired.
    unsafe { handle.release() };
}

/// # Safety
///
/// Only `iw_cm` may call this, as the operation of this name.
unsafe extern "C" fn iw_create_listen<P: Provider>(
    raw: *mut bindings::iw_cm_id,
    backlog: c_int,
) -> c_int {
    from_result(|| {
        // SAFETY: It is the call's id, whose owner keeps the device.
        let (provider, (id, addressing)) =
            unsafe { (provider::<P>((*raw).device), CmId::new(raw)?) };
        let slot = KBox::new_uninit(GFP_KERNEL)?;
        let listener = provider.listen(id, &addressing, backlog.try_into().unwrap_or(0))?;
        let listener: KBox<P::Listener> = slot.write(listener);
        // SAFETY: The id is valid, and the field is the provider's.
        unsafe { (*raw).provider_data = KBox::into_raw(listener).cast() };
        Ok(0)
    })
}

/// # Safety
///
/// Only `iw_cm` may call this, as the operation of this name.
unsafe extern "C" fn iw_destroy_listen<P: Provider>(raw: *mut bindings::iw_cm_id) -> c_int {
    // SAFETY: The id is valid, and the field is the provider's.
    let listener = unsafe { ptr::replace(&raw mut (*raw).provider_data, ptr::null_mut()) };
    if !listener.is_null() {
        // SAFETY: `iw_create_listen` stored it, and it has been taken out.
        drop(unsafe { KBox::from_raw(listener.cast::<P::Listener>()) });
    }
    0
}

/// # Safety
///
/// `data` must be null or point to `len` bytes for `'a`.
unsafe fn private_data<'a>(data: *const c_void, len: usize) -> &'a [u8] {
    match data.is_null() {
        true => &[],
        // SAFETY: The caller promises them.
        false => unsafe { core::slice::from_raw_parts(data.cast(), len) },
    }
}

/// # Safety
///
/// `param`, and the private data that it names, must be valid for `'a`.
unsafe fn terms<'a>(param: *const bindings::iw_cm_conn_param) -> Terms<'a> {
    // SAFETY: The caller promises it.
    let param = unsafe { &*param };
    Terms {
        qp_number: param.qpn,
        ird: param.ird,
        ord: param.ord,
        // SAFETY: The caller promises it.
        private: unsafe { private_data(param.private_data, param.private_data_len.into()) },
    }
}

/// # Safety
///
/// Only `iw_cm` may call this, as the operation of this name.
unsafe extern "C" fn iw_connect<P: Provider>(
    raw: *mut bindings::iw_cm_id,
    param: *mut bindings::iw_cm_conn_param,
) -> c_int {
    from_result(|| {
        // SAFETY: These are the call's own arguments, and the id's owner keeps the device.
        let (provider, (id, addressing), terms) =
            unsafe { (provider::<P>((*raw).device), CmId::new(raw)?, terms(param)) };
        provider.connect(id, &addressing, &terms).map(|()| 0)
    })
}

/// # Safety
///
/// Only `iw_cm` may call this, as the operation of this name.
unsafe extern "C" fn iw_accept<P: Provider>(
    raw: *mut bindings::iw_cm_id,
    param: *mut bindings::iw_cm_conn_param,
) -> c_int {
    from_result(|| {
        // SAFETY: These are the call's own arguments, and the id's owner keeps the device.
        let (provider, token, (id, addressing), terms) = unsafe {
            (
                provider::<P>((*raw).device),
                (*raw).provider_data.addr(),
                CmId::new(raw)?,
                terms(param),
            )
        };
        provider.accept(token, id, &addressing, &terms).map(|()| 0)
    })
}

/// # Safety
///
/// Only `iw_cm` may call this, as the operation of this name.
unsafe extern "C" fn iw_reject<P: Provider>(
    raw: *mut bindings::iw_cm_id,
    data: *const c_void,
    len: u8,
) -> c_int {
    // SAFETY: These are the call's own arguments, and the id's owner keeps the device.
    let (provider, token, private) = unsafe {
        (
            provider::<P>((*raw).device),
            (*raw).provider_data.addr(),
            private_data(data, len.into()),
        )
    };
    from_result(|| provider.reject(token, private).map(|()| 0))
}
