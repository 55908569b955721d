// SPDX-License-Identifier: GPL-2.0

//! A port's agent in the MAD layer, and the address handles that it sends with.
//!
//! Messages are posted without a time-out. The MAD layer would repeat one to the address that it
//! was first sent to, and would make it wait behind those for peers that no longer answer.
//!
//! C header: [`include/rdma/ib_mad.h`](srctree/include/rdma/ib_mad.h)

use core::ptr::{
    self,
    NonNull, //
};

use kernel::{
    error::{
        from_err_ptr,
        to_result, //
    },
    prelude::*,
    sync::{
        Arc,
        ArcBorrow, //
    }, //
};

use super::{
    address::{
        AddressVector,
        HandleKey, //
    },
    bindings,
    device::Device,
    headers::Headers, //
};
use crate::protocol::{
    field::{
        Mad,
        MAD_SIZE, //
    },
    message::{
        self,
        Message, //
    },
    path::Fabric, //
};

/// How many address handles a port keeps.
const CACHED_HANDLES: usize = 16;

/// Gets an agent's callbacks, in a context that may sleep but must not wait for a send.
pub(crate) trait Receiver: Send + Sync + Sized + 'static {
    /// As given by [`Device::managed_ports`].
    fn fabric(&self) -> Fabric;

    fn received(this: ArcBorrow<'_, Self>, mad: &Mad, headers: Headers);

    /// A message has left the send queue, successfully or not.
    fn sent(&self);
}

/// # Invariants
///
/// `raw` is an address handle in the protection domain of an [`Agent`]. Only that agent's cache
/// and its posted messages refer to this, so it ends before the agent does.
struct Handle {
    raw: NonNull<bindings::ib_ah>,
    key: HandleKey,
}

// SAFETY: An address handle may be destroyed from any thread.
unsafe impl Send for Handle {}
// SAFETY: An address handle may be used by many sends at once.
unsafe impl Sync for Handle {}

impl Drop for Handle {
    fn drop(&mut self) {
        // SAFETY: No posted message refers to the handle. Without flags the call does not sleep.
        unsafe { bindings::rdma_destroy_ah_user(self.raw.as_ptr(), 0, ptr::null_mut()) };
    }
}

/// A send buffer that the MAD layer does not own.
///
/// # Invariants
///
/// The buffer is from `ib_create_send_mad()`, and `context[0]` is from [`Arc<Handle>::into_raw`].
struct SendBuffer(*mut bindings::ib_mad_send_buf);

impl Drop for SendBuffer {
    fn drop(&mut self) {
        // The handle goes first, because the buffer is what keeps the agent registered.
        // SAFETY: By the invariant.
        drop(unsafe { Arc::from_raw((*self.0).context[0].cast::<Handle>()) });
        // SAFETY: By the invariant.
        unsafe { bindings::ib_free_send_mad(self.0) };
    }
}

/// Receives the connection management messages of one port, and sends ours.
///
/// Dropping it sleeps until every message has been sent and no callback runs.
///
/// # Invariants
///
/// `raw` is registered on `port` of `device`, with `_receiver` as its context.
pub(crate) struct Agent<T: Receiver> {
    raw: NonNull<bindings::ib_mad_agent>,
    device: Device,
    port: u32,
    /// The most recently used first.
    handles: [Option<Arc<Handle>>; CACHED_HANDLES],
    _receiver: Arc<T>,
}

// SAFETY: An agent may be used and unregistered from any thread.
unsafe impl<T: Receiver> Send for Agent<T> {}

impl<T: Receiver> Agent<T> {
    /// Registers the agent, and tells the subnet that the port has a connection manager.
    pub(crate) fn register(device: &Device, port: u32, receiver: Arc<T>) -> Result<Self> {
        let mut wanted = bindings::ib_mad_reg_req {
            mgmt_class: message::MGMT_CLASS,
            mgmt_class_version: message::CLASS_VERSION,
            ..Default::default()
        };
        wanted.method_mask[0] = 1 << message::METHOD_SEND;
        // SAFETY: The device is registered, the call checks the port, and the context is kept
        // until `drop` has unregistered the agent.
        let raw = from_err_ptr(unsafe {
            bindings::ib_register_mad_agent(
                device.as_raw(),
                port,
                bindings::ib_qp_type_IB_QPT_GSI,
                &mut wanted,
                0,
                Some(Self::send_handler),
                Some(Self::receive_handler),
                Arc::as_ptr(&receiver).cast_mut().cast(),
                0,
            )
        })?;
        // INVARIANT: Just registered.
        let agent = Self {
            raw: NonNull::new(raw).ok_or(EINVAL)?,
            device: device.clone(),
            port,
            handles: Default::default(),
            _receiver: receiver,
        };
        agent.advertise(true)?;
        Ok(agent)
    }

    fn advertise(&self, supported: bool) -> Result {
        let mut change = bindings::ib_port_modify::default();
        let mask = if supported {
            &mut change.set_port_cap_mask
        } else {
            &mut change.clr_port_cap_mask
        };
        *mask = bindings::ib_port_capability_mask_bits_IB_PORT_CM_SUP;
        // SAFETY: The device is registered, and the call checks the port.
        to_result(unsafe {
            bindings::ib_modify_port(self.device.as_raw(), self.port, 0, &mut change)
        })
    }

    pub(crate) fn device(&self) -> &Device {
        &self.device
    }

    /// Posts `message` for the QP `remote_qpn` at `to`. Never sleeps.
    ///
    /// `on_new_handle` is called if an address handle had to be made.
    pub(crate) fn send(
        &mut self,
        message: &Message,
        to: &AddressVector,
        pkey_index: u16,
        remote_qpn: u32,
        on_new_handle: impl FnOnce(),
    ) -> Result {
        let handle = self.handle(to, on_new_handle)?;
        // SAFETY: The agent is registered.
        let raw = from_err_ptr(unsafe {
            bindings::ib_create_send_mad(
                self.raw.as_ptr(),
                remote_qpn,
                pkey_index,
                0,
                message::HEADER_SIZE as c_int,
                (MAD_SIZE - message::HEADER_SIZE) as c_int,
                bindings::GFP_ATOMIC,
                message::BASE_VERSION,
            )
        })?;
        // SAFETY: The buffer is new, so ours alone.
        let fields = unsafe { &mut *raw };
        // SAFETY: `mad` points to `MAD_SIZE` zeroed bytes, also ours alone.
        message.emit(unsafe { &mut *fields.mad.cast::<Mad>() });
        fields.ah = handle.raw.as_ptr();
        fields.context[0] = Arc::into_raw(handle).cast_mut().cast();
        // INVARIANT: Established above.
        let buffer = SendBuffer(raw);

        // SAFETY: The buffer is complete, and its address handle lives until it is freed.
        to_result(unsafe { bindings::ib_post_send_mad(raw, ptr::null_mut()) })?;
        // The MAD layer hands it to `send_handler`.
        core::mem::forget(buffer);
        Ok(())
    }

    fn handle(&mut self, to: &AddressVector, on_new_handle: impl FnOnce()) -> Result<Arc<Handle>> {
        let source_device = to
            .source()
            .map_or(self.device.key(), |entry| entry.device());
        if (source_device, to.port()) != (self.device.key(), self.port) {
            return Err(EINVAL);
        }
        let (mut address, key) = to.for_management();
        let is_match = |slot: &Option<Arc<Handle>>| slot.as_ref().is_some_and(|old| old.key == key);
        if let Some(found) = self.handles.iter().position(is_match) {
            self.handles.swap(0, found);
        } else {
            // SAFETY: The agent is registered, so its QP is valid.
            let domain = unsafe { (*(*self.raw.as_ptr()).qp).pd };
            // SAFETY: `address` is for this device, and `to` keeps its GID entry. Without flags
            // the call does not sleep.
            let raw = from_err_ptr(unsafe { bindings::rdma_create_ah(domain, &mut address, 0) })?;
            // INVARIANT: Just created. It is only returned to `send`.
            let handle = Handle {
                raw: NonNull::new(raw).ok_or(EINVAL)?,
                key,
            };
            let handle = Arc::new(handle, GFP_ATOMIC)?;
            self.handles.rotate_right(1);
            self.handles[0] = Some(handle);
            on_new_handle();
        }
        self.handles[0].clone().ok_or(EINVAL)
    }

    /// Empties the cache of address handles. Never sleeps.
    pub(crate) fn forget_handles(&mut self) {
        self.handles = Default::default();
    }

    /// # Safety
    ///
    /// `agent` must be that of an `Agent<T>`, and stay registered for `'a`.
    unsafe fn receiver<'a>(agent: *mut bindings::ib_mad_agent) -> ArcBorrow<'a, T> {
        // SAFETY: By the type's invariant the context is an `Arc<T>` that outlives the agent.
        unsafe { ArcBorrow::from_raw((*agent).context.cast::<T>()) }
    }

    /// # Safety
    ///
    /// Only the MAD layer may call this, for a buffer that `send` posted.
    unsafe extern "C" fn send_handler(
        agent: *mut bindings::ib_mad_agent,
        completion: *mut bindings::ib_mad_send_wc,
    ) {
        // SAFETY: The completion is valid during the call.
        let buffer = unsafe { (*completion).send_buf };
        // INVARIANT: `send` set the buffer up, and the MAD layer is done with it.
        drop(SendBuffer(buffer));
        // SAFETY: Unregistration waits for the callback.
        unsafe { Self::receiver(agent) }.sent();
    }

    /// # Safety
    ///
    /// Only the MAD layer may call this.
    unsafe extern "C" fn receive_handler(
        agent: *mut bindings::ib_mad_agent,
        _request: *mut bindings::ib_mad_send_buf,
        received: *mut bindings::ib_mad_recv_wc,
    ) {
        // SAFETY: Unregistration waits for the callback.
        let receiver = unsafe { Self::receiver(agent) };
        // SAFETY: What `received` points to is ours until we free it. The MAD layer always sets
        // `wc` and `mad`, and its buffers hold at least `MAD_SIZE` initialised bytes. `grh` is null
        // for a local SMP, which comes here if it is a response that bears our agent's number.
        let (completion, grh, mad) = unsafe {
            let buffer = &(*received).recv_buf;
            (
                &*(*received).wc,
                buffer.grh.as_ref(),
                &*buffer.__bindgen_anon_1.mad.cast::<Mad>(),
            )
        };
        T::received(
            receiver,
            mad,
            Headers::new(completion, grh, receiver.fabric()),
        );
        // SAFETY: We own it, and the references above have ended.
        unsafe { bindings::ib_free_recv_mad(received) };
    }
}

impl<T: Receiver> Drop for Agent<T> {
    fn drop(&mut self) {
        // A device that is going away may refuse, and then it does not matter.
        let _ = self.advertise(false);
        self.forget_handles();
        // SAFETY: By the invariant.
        unsafe { bindings::ib_unregister_mad_agent(self.raw.as_ptr()) };
    }
}
