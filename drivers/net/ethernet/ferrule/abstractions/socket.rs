// SPDX-License-Identifier: GPL-2.0

//! Kernel sockets, as a task uses them. Every method here sleeps, and so does dropping.
//!
//! C header: [`include/linux/net.h`](srctree/include/linux/net.h)

use super::bindings;
use crate::protocol::{
    headers::Tuple,
    rtnetlink::{
        self,
        Request, //
    },
};
use core::{
    net::SocketAddr,
    ptr::{
        self,
        NonNull, //
    },
};
use kernel::{
    error::to_result,
    prelude::*,
    sync::Arc, //
};
use rdma_support::net::{
    read_sockaddr,
    to_sockaddr,
    Net, //
};

type Storage = bindings::__kernel_sockaddr_storage;

const STORAGE_SIZE: c_int = size_of::<Storage>() as c_int;

/// A socket. It does not keep its namespace alive, so it must be dropped before that dies.
///
/// # Invariants
///
/// It owns the socket, which has a `sock`.
pub(crate) struct Socket(NonNull<bindings::socket>);

// SAFETY: A socket may be used from any thread.
unsafe impl Send for Socket {}
// SAFETY: The socket calls lock the socket.
unsafe impl Sync for Socket {}

impl Socket {
    fn new(net: &Net, family: u32, kind: u32, protocol: u32) -> Result<Self> {
        let [family, kind, protocol] = [family, kind, protocol].map(|number| number as c_int);
        let mut raw = ptr::null_mut();
        // SAFETY: The namespace is valid and `raw` writable.
        to_result(unsafe {
            bindings::sock_create_kern(net.as_raw(), family, kind, protocol, &mut raw)
        })?;
        // INVARIANT: The call succeeded.
        NonNull::new(raw).map(Self).ok_or(ENOMEM)
    }

    /// Makes a TCP socket for the family of `address` alone.
    fn tcp(net: &Net, address: SocketAddr) -> Result<Self> {
        let family = match address {
            SocketAddr::V4(_) => bindings::AF_INET,
            SocketAddr::V6(_) => bindings::AF_INET6,
        };
        let stream = bindings::sock_type_SOCK_STREAM;
        let socket = Self::new(net, family, stream, bindings::IPPROTO_TCP)?;
        if address.is_ipv6() {
            // SAFETY: Nobody else knows the socket yet.
            unsafe { bindings::sk_set_ipv6only(socket.sk()) };
        }
        Ok(socket)
    }

    /// Takes a port in the host's TCP, on the device `ifindex` alone unless that is zero.
    ///
    /// Such sockets can share a port with each other and with nothing else. The address is not
    /// checked, as a VRF would refuse the link-local ones of its devices.
    pub(crate) fn placeholder(net: &Net, address: SocketAddr, ifindex: i32) -> Result<Self> {
        let socket = Self::tcp(net, address)?;
        // SAFETY: Nobody else knows the socket yet.
        unsafe {
            bindings::sk_share_port_in_kernel(socket.sk());
            bindings::sk_set_transparent(socket.sk());
        }
        // SAFETY: The socket is valid and not locked.
        to_result(unsafe { bindings::sock_bindtoindex(socket.sk(), ifindex, true) })?;
        socket.bind(address)
    }

    /// Makes a TCP socket with an address that `net` does not have.
    pub(crate) fn transparent(net: &Net, address: SocketAddr, tos: u8) -> Result<Self> {
        let socket = Self::tcp(net, address)?;
        let sk = socket.sk();
        // SAFETY: It is an unlocked TCP socket of this family, which nobody else knows yet.
        unsafe {
            bindings::sk_set_transparent(sk);
            bindings::sock_set_reuseaddr(sk);
            bindings::tcp_sock_set_nodelay(sk);
            match address {
                SocketAddr::V4(_) => bindings::ip_sock_set_tos(sk, tos.into()),
                SocketAddr::V6(_) => bindings::sk_set_tclass(sk, tos),
            }
        }
        socket.bind(address)
    }

    pub(super) fn rtnetlink(net: &Net) -> Result<Self> {
        let raw = bindings::sock_type_SOCK_RAW;
        Self::new(net, bindings::AF_NETLINK, raw, bindings::NETLINK_ROUTE)
    }

    /// Makes one request on an rtnetlink socket.
    pub(super) fn ask(&self, request: &Request) -> Result {
        // Without a destination, netlink would look for the credentials of the socket's file.
        let mut kernel = bindings::sockaddr_nl {
            nl_family: bindings::AF_NETLINK as u16,
            ..Default::default()
        };
        let mut message = bindings::msghdr {
            msg_name: (&raw mut kernel).cast(),
            msg_namelen: size_of::<bindings::sockaddr_nl>() as c_int,
            ..Default::default()
        };
        let (bytes, raw) = (request.as_bytes(), self.0.as_ptr());
        let mut part = bindings::kvec {
            iov_base: bytes.as_ptr().cast_mut().cast(),
            iov_len: bytes.len(),
        };
        // SAFETY: The socket is valid, and the call only reads the address and the bytes.
        to_result(unsafe {
            bindings::kernel_sendmsg(raw, &mut message, &mut part, 1, bytes.len())
        })?;

        let mut ack = [0; rtnetlink::ACK_SIZE];
        let mut part = bindings::kvec {
            iov_base: ack.as_mut_ptr().cast(),
            iov_len: ack.len(),
        };
        let (mut message, flags) = (Default::default(), bindings::MSG_DONTWAIT as c_int);
        // SAFETY: The socket is valid, and `part` describes `ack`.
        to_result(unsafe {
            bindings::kernel_recvmsg(raw, &mut message, &mut part, 1, ack.len(), flags)
        })?;
        to_result(rtnetlink::status(&ack).ok_or(EPROTO)?)
    }

    pub(super) fn sk(&self) -> *mut bindings::sock {
        // SAFETY: By the invariant, the socket is valid.
        unsafe { (*self.0.as_ptr()).sk }
    }

    fn bind(self, address: SocketAddr) -> Result<Self> {
        let mut address = to_sockaddr(address);
        let address = (&raw mut address).cast();
        // SAFETY: The socket is valid, and the address has that size.
        to_result(unsafe { bindings::kernel_bind(self.0.as_ptr(), address, STORAGE_SIZE) })?;
        Ok(self)
    }

    /// Sends a SYN, and does not wait for the answer.
    pub(crate) fn connect(&self, peer: SocketAddr) -> Result {
        let (mut peer, flags) = (to_sockaddr(peer), bindings::O_NONBLOCK as c_int);
        let peer = (&raw mut peer).cast();
        // The caller speaks first, so the handshake's last ACK can travel with its data.
        // SAFETY: It is a TCP socket, and not locked.
        unsafe { bindings::tcp_sock_set_quickack(self.sk(), 0) };
        // SAFETY: The socket is valid, and the address has that size.
        to_result(unsafe { bindings::kernel_connect(self.0.as_ptr(), peer, STORAGE_SIZE, flags) })
            .or_else(|error| match error {
                EINPROGRESS => Ok(()),
                _ => Err(error),
            })
    }

    fn name(
        &self,
        get: unsafe extern "C" fn(*mut bindings::socket, *mut bindings::sockaddr) -> c_int,
    ) -> Result<SocketAddr> {
        let mut address = Storage::default();
        // SAFETY: The socket is valid, and any address fits the storage.
        to_result(unsafe { get(self.0.as_ptr(), (&raw mut address).cast()) })?;
        // SAFETY: The storage holds a whole address.
        let address = unsafe { read_sockaddr(&address) }.ok_or(EAFNOSUPPORT)?;
        Ok(SocketAddr::new(address.ip(), address.port()))
    }

    /// Returns the local address, without a scope.
    pub(crate) fn local(&self) -> Result<SocketAddr> {
        self.name(bindings::kernel_getsockname)
    }

    /// Returns both addresses, unless the connection is over.
    pub(crate) fn tuple(&self) -> Result<Tuple> {
        Ok(Tuple {
            local: self.local()?,
            peer: self.name(bindings::kernel_getpeername)?,
        })
    }

    /// Sends a FIN after the queued data.
    pub(crate) fn finish(&self) {
        // It fails only on a closed connection, which its owner hears of anyway.
        // SAFETY: The socket is valid.
        unsafe {
            bindings::kernel_sock_shutdown(self.0.as_ptr(), bindings::sock_shutdown_cmd_SHUT_WR)
        };
    }
}

impl Drop for Socket {
    /// Resets a connection that is still open: a closed kernel socket has no timers to end it with.
    fn drop(&mut self) {
        // SAFETY: The socket is valid and not locked.
        unsafe { bindings::sock_no_linger(self.sk()) };
        // SAFETY: By the invariant, the socket is ours.
        unsafe { bindings::sock_release(self.0.as_ptr()) };
    }
}

/// The owner of a [`ListeningSocket`].
pub(crate) trait Acceptor: Send + Sync + 'static {
    /// A handshake is complete. Called with softirqs off.
    fn connection_ready(this: &Arc<Self>);
}

/// A TCP socket that listens.
///
/// # Invariants
///
/// Under its callback lock, the socket's user data is null or points to `owner`.
pub(crate) struct ListeningSocket<T: Acceptor> {
    socket: Socket,
    owner: KBox<Arc<T>>,
}

impl<T: Acceptor> ListeningSocket<T> {
    /// Starts to listen on a bound socket.
    pub(crate) fn new(socket: Socket, backlog: u32, owner: Arc<T>) -> Result<Self> {
        let owner = KBox::new(owner, GFP_KERNEL)?;
        let this = Self { socket, owner };
        this.set_owner(&raw const *this.owner);
        // SAFETY: The socket gets no packets yet, so nothing reads its callbacks.
        unsafe { bindings::sk_set_data_ready(this.socket.sk(), Some(Self::data_ready)) };
        // SAFETY: The socket is valid.
        to_result(unsafe { bindings::kernel_listen(this.socket.0.as_ptr(), backlog.try_into()?) })?;
        // Children inherit this, so the ACK of a caller's first data can travel with the answer.
        // SAFETY: It is a TCP socket, and not locked.
        unsafe { bindings::tcp_sock_set_quickack(this.socket.sk(), 0) };
        Ok(this)
    }

    fn set_owner(&self, owner: *const Arc<T>) {
        let sk = self.socket.sk();
        // SAFETY: The socket is valid, and this lock guards its user data.
        unsafe {
            bindings::sk_callback_write_lock(sk);
            bindings::sk_set_user_data(sk, owner.cast());
            bindings::sk_callback_write_unlock(sk);
        }
    }

    /// Takes a connection whose handshake is complete, or fails with `EAGAIN`.
    pub(crate) fn accept(&self) -> Result<Socket> {
        let (mut raw, flags) = (ptr::null_mut(), bindings::O_NONBLOCK as c_int);
        // SAFETY: The socket is valid and `raw` writable.
        to_result(unsafe { bindings::kernel_accept(self.socket.0.as_ptr(), &mut raw, flags) })?;
        // INVARIANT: The call succeeded.
        NonNull::new(raw).map(Socket).ok_or(ENOMEM)
    }

    /// # Safety
    ///
    /// Only TCP may call this, for a `ListeningSocket<T>` or a child that inherited the callback.
    unsafe extern "C" fn data_ready(sk: *mut bindings::sock) {
        // A child's user data is a stale copy.
        // SAFETY: The socket is valid.
        if unsafe { bindings::sk_state(sk) } != bindings::TCP_LISTEN {
            return;
        }
        // SAFETY: The socket is valid.
        unsafe { bindings::sk_callback_read_lock(sk) };
        // SAFETY: By the invariant, as we hold the lock.
        if let Some(owner) = unsafe { bindings::sk_user_data(sk).cast::<Arc<T>>().as_ref() } {
            T::connection_ready(owner);
        }
        // SAFETY: Locked above.
        unsafe { bindings::sk_callback_read_unlock(sk) };
    }
}

impl<T: Acceptor> Drop for ListeningSocket<T> {
    fn drop(&mut self) {
        self.set_owner(ptr::null());
    }
}
