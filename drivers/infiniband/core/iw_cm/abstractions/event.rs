// SPDX-License-Identifier: GPL-2.0

//! `struct iw_cm_event`, on its way from the provider and on its way to the consumer.

use core::{
    net::SocketAddr,
    ptr,
    slice, //
};

use cm_core::{
    Managed,
    Turn, //
};
use kernel::{
    page::PAGE_SIZE,
    prelude::*,
    sync::Arc, //
};
use rdma_support::net::{
    read_sockaddr,
    to_sockaddr, //
};

use super::{
    bindings,
    id::{
        CmId,
        Origin, //
    }, //
};
use crate::protocol::machine::{
    Report,
    Upcall, //
};

/// The most private data that an event can carry.
pub(crate) const MAX_PRIVATE_DATA: usize = u8::MAX as usize;

/// What an event says beside its type.
pub(crate) struct Details {
    pub(crate) status: c_int,
    pub(crate) local: Option<SocketAddr>,
    pub(crate) remote: Option<SocketAddr>,
    pub(crate) private_data: KVec<u8>,
    ird: u8,
    ord: u8,
}

/// An event that a provider is raising.
///
/// # Invariants
///
/// The conditions of [`Self::new`] hold.
pub(crate) struct ProviderEvent<'a> {
    raw: &'a bindings::iw_cm_event,
    device: *mut bindings::ib_device,
}

impl<'a> ProviderEvent<'a> {
    /// # Safety
    ///
    /// The driver of `device` must be raising `raw`. Where [`Self::private_data`] trusts the
    /// private data, it must be readable for `'a`.
    pub(super) unsafe fn new(
        raw: &'a bindings::iw_cm_event,
        device: *mut bindings::ib_device,
    ) -> Self {
        Self { raw, device }
    }

    /// Returns `None` for an unknown type, and for a request that reports an error.
    pub(crate) fn kind(&self) -> Option<Upcall> {
        Some(match (self.raw.event, self.raw.status) {
            (bindings::iw_cm_event_type_IW_CM_EVENT_CONNECT_REQUEST, 0) => Upcall::Request,
            (bindings::iw_cm_event_type_IW_CM_EVENT_CONNECT_REPLY, 0) => Upcall::ReplyOk,
            (bindings::iw_cm_event_type_IW_CM_EVENT_CONNECT_REPLY, _) => Upcall::ReplyError,
            (bindings::iw_cm_event_type_IW_CM_EVENT_ESTABLISHED, _) => Upcall::Established,
            (bindings::iw_cm_event_type_IW_CM_EVENT_DISCONNECT, _) => Upcall::Disconnect,
            (bindings::iw_cm_event_type_IW_CM_EVENT_CLOSE, _) => Upcall::Close,
            _ => return None,
        })
    }

    pub(crate) fn is_request(&self) -> bool {
        self.raw.event == bindings::iw_cm_event_type_IW_CM_EVENT_CONNECT_REQUEST
    }

    /// Returns `None` if the provider claims private data that cannot be there.
    ///
    /// Only a request, an acceptance and a rejection carry any. After other failures siw has
    /// passed a length from a peer that does not speak MPA, with a pointer just above null.
    pub(crate) fn private_data(&self) -> Option<&'a [u8]> {
        let len = usize::from(self.raw.private_data_len);
        if len == 0 {
            return Some(&[]);
        }
        let rejected = [ECONNREFUSED, ECONNRESET].map(Error::to_errno);
        let carries_data = match self.kind()? {
            Upcall::Request | Upcall::ReplyOk => true,
            Upcall::ReplyError => rejected.contains(&self.raw.status),
            Upcall::Established | Upcall::Disconnect | Upcall::Close => false,
        };
        let data = self.raw.private_data.cast::<u8>();
        if !carries_data || data.addr() < PAGE_SIZE {
            return None;
        }
        // SAFETY: By the invariant, since this is data that we trust.
        Some(unsafe { slice::from_raw_parts(data, len) })
    }

    /// Returns the details, with `private_data` as their private data.
    pub(crate) fn details(&self, private_data: KVec<u8>) -> Details {
        Details {
            status: self.raw.status,
            // SAFETY: The storage is large enough for any family.
            local: unsafe { read_sockaddr(&self.raw.local_addr) },
            // SAFETY: As above.
            remote: unsafe { read_sockaddr(&self.raw.remote_addr) },
            private_data,
            ird: self.raw.ird,
            ord: self.raw.ord,
        }
    }

    /// Returns what the id for this request is made from, if the event is a request.
    pub(crate) fn into_origin(self) -> Option<Origin> {
        // INVARIANT: A listener's consumer keeps the device until the listener is destroyed, and
        // that destroys the ids of unannounced requests. The event is used up.
        self.is_request().then_some(Origin {
            device: self.device,
            handler: None,
            context: ptr::null_mut(),
            request: Some(self.raw.provider_data),
        })
    }
}

impl<T> CmId<T>
where
    Self: Managed,
{
    /// Calls the consumer's handler, and returns its result.
    pub(crate) fn call_handler(
        turn: &Turn<'_, Self>,
        report: Report,
        mut details: Details,
    ) -> c_int {
        let mut event = bindings::iw_cm_event {
            event: match report {
                Report::Request => bindings::iw_cm_event_type_IW_CM_EVENT_CONNECT_REQUEST,
                Report::Connected | Report::ConnectFailed => {
                    bindings::iw_cm_event_type_IW_CM_EVENT_CONNECT_REPLY
                }
                Report::Accepted => bindings::iw_cm_event_type_IW_CM_EVENT_ESTABLISHED,
                Report::Closed => bindings::iw_cm_event_type_IW_CM_EVENT_CLOSE,
            },
            status: details.status,
            local_addr: details.local.map(to_sockaddr).unwrap_or_default(),
            remote_addr: details.remote.map(to_sockaddr).unwrap_or_default(),
            private_data: match details.private_data.as_mut_slice() {
                [] => ptr::null_mut(),
                data => data.as_mut_ptr().cast(),
            },
            provider_data: ptr::null_mut(),
            private_data_len: details.private_data.len().try_into().unwrap_or(u8::MAX),
            ord: details.ord,
            ird: details.ird,
        };
        let raw = turn.id().as_raw();
        // SAFETY: Consumers change the handler only from the handler, and we have the turn.
        let handler = unsafe { (*raw).cm_handler };
        // SAFETY: The handler may be called until the id is destroyed, which waits for the turn.
        handler.map_or(EINVAL.to_errno(), |handler| unsafe {
            handler(raw, &mut event)
        })
    }

    /// Gives `child` the listener's handler and context, and calls that handler with the request.
    pub(crate) fn announce(turn: &mut Turn<'_, Self>, child: Arc<Self>, details: Details) {
        let listener = turn.id().as_raw();
        turn.announce(child, |turn| {
            let child = turn.id().as_raw();
            // SAFETY: We have the turns of both ids. A consumer that listens knows that its
            // handler and context are passed on.
            unsafe {
                (*child).cm_handler = (*listener).cm_handler;
                (*child).context = (*listener).context;
            }
            Self::call_handler(turn, Report::Request, details)
        });
    }
}
