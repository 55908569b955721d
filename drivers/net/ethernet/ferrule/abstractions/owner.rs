// SPDX-License-Identifier: GPL-2.0

//! Whom a packet belongs to, as a firewall sees it.
//!
//! Rules on a user, a cgroup or a security label all look at the packet's socket. An owner is a
//! TCP socket that is never connected, and is there to be looked at. It can also hold a port.

use super::{
    bindings,
    socket::{
        bind,
        tcp_kind,
        KernelSocket, //
    },
    unshare::adopt_file, //
};
use core::{
    mem::ManuallyDrop,
    net::SocketAddr,
    ptr, //
};
use kernel::{
    error::to_result,
    fs::File, //
};
use rdma_support::{
    net::{
        Net,
        NetRef,
        Sock, //
    },
    prelude::*,
    read_once,
    User, //
};

/// A user, a cgroup and a security label. It may be cloned and dropped in any context.
///
/// # Invariants
///
/// `sk` is a TCP socket in the closed state. It keeps its `struct net` allocated, which is all that
/// those who look at a packet's socket need. With a `file`, it is not released.
#[derive(Clone)]
pub(crate) struct Owner {
    sk: ARef<Sock>,
    /// Netfilter takes the user and the group from the socket's file.
    file: Option<ARef<File>>,
}

impl Owner {
    /// Returns the owner that a TCP socket of the current task would have. It sleeps.
    ///
    /// It fails if a security module would refuse that socket, and like one it holds `net`.
    pub(crate) fn current(net: &NetRef, ipv6: bool) -> Result<Self> {
        let [family, kind, protocol] = tcp_kind(ipv6).map(|it| it as c_int);
        let mut socket = ptr::null_mut();
        // SAFETY: `net` holds the namespace, and `socket` is writable.
        to_result(unsafe {
            bindings::__sock_create(net.as_raw(), family, kind, protocol, &mut socket, 0)
        })?;
        // SAFETY: The call has made a TCP socket for us.
        unsafe { Self::with_file(socket) }
    }

    /// # Safety
    ///
    /// The caller gives up `socket`, which must be a new TCP socket.
    unsafe fn with_file(socket: *mut bindings::socket) -> Result<Self> {
        // SAFETY: The caller passes a valid socket.
        let sk = unsafe { Sock::from_raw((*socket).sk) }.into();
        // SAFETY: We own the socket. The file takes it over, and a failure releases it.
        let file = unsafe { adopt_file(bindings::sock_alloc_file(socket, 0, ptr::null())) }?;
        // INVARIANT: Nobody else knows the socket, and only the file's end releases it.
        Ok(Self {
            sk,
            file: Some(file),
        })
    }

    /// Returns an owner with the current task's cgroup, and no user. It sleeps.
    ///
    /// It does not keep `net` from dying.
    pub(crate) fn without_user(net: &NetRef, ipv6: bool) -> Result<Self> {
        let socket = KernelSocket::new(net, tcp_kind(ipv6))?;
        // SAFETY: `socket` keeps the new TCP socket valid. Our reference then outlasts its
        // release, as those of packets in flight do.
        let sk = unsafe { Sock::from_raw(socket.sk()) }.into();
        // INVARIANT: Nobody else knows the socket.
        Ok(Self { sk, file: None })
    }

    /// Returns the socket.
    #[inline]
    pub(crate) fn sock(&self) -> &Sock {
        &self.sk
    }

    #[inline]
    fn sk(&self) -> *mut bindings::sock {
        self.sk.as_raw()
    }

    /// Returns its namespace, unless that is dying.
    pub(crate) fn net(&self) -> Option<NetRef> {
        // SAFETY: The socket keeps its namespace allocated, which is enough to read its count.
        unsafe { Net::from_raw(bindings::sk_net(self.sk())) }.try_hold()
    }

    /// Returns the socket for a packet of this family, or fails with `EAFNOSUPPORT`.
    ///
    /// Security modules and TCP parse a packet by its socket's family. They expect IPv4 packets on
    /// an IPv6 socket, but never the reverse.
    #[inline]
    pub(super) fn sk_for(&self, ipv6: bool) -> Result<*mut bindings::sock> {
        // SAFETY: Our reference keeps the socket valid, and its family never changes.
        let family = unsafe { (*self.sk()).__sk_common.skc_family };
        (!ipv6 || u32::from(family) == bindings::AF_INET6)
            .then(|| self.sk())
            .ok_or(EAFNOSUPPORT)
    }

    /// Binds the socket of an owner that has a user, with `SO_REUSEADDR`, on all devices. It sleeps.
    ///
    /// The namespace need not have the address. It fails with `EINVAL` if the owner has a port.
    pub(crate) fn bind(&self, address: SocketAddr) -> Result<BoundPort> {
        self.clone().into_port(address, 0, false)
    }

    fn into_port(self, address: SocketAddr, ifindex: i32, is_private: bool) -> Result<BoundPort> {
        self.file.as_ref().ok_or(EINVAL)?;
        // SAFETY: The file keeps the TCP socket from being released, and it is not locked.
        unsafe {
            // A transparent socket would do too, but a firewall's rules can tell it from others.
            bindings::sk_set_freebind(self.sk());
            bind(self.sk(), address, ifindex)?;
        }
        // INVARIANT: The socket had no port before, or the call would have failed.
        Ok(BoundPort(self, is_private))
    }

    /// Returns whether rules on a user can match it.
    pub(crate) fn has_user(&self) -> bool {
        self.file.is_some()
    }

    /// Returns the user by which its packets are routed, as the kernel numbers users.
    #[inline]
    pub(crate) fn uid(&self) -> u32 {
        // SAFETY: Our reference keeps the socket valid.
        unsafe { read_once!((*self.sk()).sk_uid).val }
    }

    /// Returns the user against whose share its connections count.
    pub(crate) fn user(&self) -> User {
        match self.has_user() {
            true => User::with_uid(self.uid()),
            false => User::KERNEL,
        }
    }

    /// Returns the mark that a cgroup's program gave the socket, or zero.
    #[inline]
    pub(crate) fn mark(&self) -> u32 {
        // SAFETY: Our reference keeps the socket valid.
        unsafe { read_once!((*self.sk()).sk_mark) }
    }

    /// Returns the index of the device to which a cgroup's program bound the socket, or zero.
    #[inline]
    pub(crate) fn bound_device(&self) -> i32 {
        // SAFETY: Our reference keeps the socket valid.
        unsafe { read_once!((*self.sk()).__sk_common.skc_bound_dev_if) }
    }
}

/// The port to which an [`Owner`] is bound. Dropping it sleeps, and gives the port back at once,
/// although packets may keep the socket for longer.
///
/// # Invariants
///
/// The owner has a file, and its socket has a port that only this value's drop gives back.
/// If the flag is set, nothing else has the owner.
pub(crate) struct BoundPort(Owner, bool);

impl BoundPort {
    /// As [`Owner::bind`], with a new socket, on the device `ifindex` unless that is zero.
    ///
    /// With `is_shared`, others that say the same can have the port too, but no user's socket.
    pub(crate) fn new(
        net: &NetRef,
        address: SocketAddr,
        ifindex: i32,
        is_shared: bool,
    ) -> Result<Self> {
        let socket = KernelSocket::new(net, tcp_kind(address.is_ipv6()))?.hold_namespace();
        if is_shared {
            // SAFETY: Nobody else knows the new socket.
            unsafe {
                bindings::sk_set_reuseport(socket.sk());
                (*socket.sk()).sk_uid.val = u32::MAX;
            }
        }
        // SAFETY: It is a new TCP socket, which `ManuallyDrop` gives up.
        // INVARIANT: The owner goes nowhere else.
        unsafe { Owner::with_file(ManuallyDrop::new(socket).as_raw()) }?
            .into_port(address, ifindex, true)
    }

    /// Returns the port's number.
    pub(crate) fn number(&self) -> u16 {
        // SAFETY: The owner keeps the socket valid.
        unsafe { bindings::sk_local_port(self.0.sk()) }
    }

    /// Moves a port from [`Self::new`] to the device `new`, if it is on `old`. It sleeps.
    pub(crate) fn change_device(&self, old: i32, new: i32) {
        let sk = self.0.sk();
        if self.1 && self.0.bound_device() == old {
            // SAFETY: By the invariant the socket is not released. It is locked as for
            // `SO_BINDTOIFINDEX`, which makes the same `WRITE_ONCE()` but needs `CAP_NET_RAW`.
            unsafe {
                bindings::lock_sock(sk);
                write_once!((*sk).__sk_common.skc_bound_dev_if, new);
                bindings::release_sock(sk);
            }
        }
    }

    /// Keeps other sockets off the port as a listener does, or stops doing so. It sleeps.
    ///
    /// To begin fails with `EADDRINUSE` where `listen()` would. Only a port from [`Self::new`] can.
    pub(crate) fn set_exclusive(&self, exclusive: bool) -> Result {
        let sk = self.1.then(|| self.0.sk()).ok_or(EINVAL)?;
        // SAFETY: By the invariant the socket is not released, and it is locked as for
        // `setsockopt()`. It is in no packet and in no table of listeners, so no segment can find it
        // during the moment in which its state says that it listens.
        unsafe {
            bindings::lock_sock(sk);
            let status = match exclusive {
                true => bindings::sk_get_port_as_listener(sk),
                false => 0,
            };
            bindings::sk_set_reuse(sk, !exclusive || status != 0);
            bindings::release_sock(sk);
            to_result(status)
        }
    }
}

impl Drop for BoundPort {
    fn drop(&mut self) {
        // SAFETY: By the invariant the socket is not released, and has a port. It is closed, so it
        // is in no other table.
        unsafe { bindings::sk_unbind(self.0.sk()) };
    }
}
