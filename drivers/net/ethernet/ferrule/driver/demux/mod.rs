// SPDX-License-Identifier: GPL-2.0

//! Takes the engine's packets out of a host namespace's traffic.

pub(crate) mod claims;
pub(crate) mod input;
pub(crate) mod pool;
pub(crate) mod reservations;

use super::engine::Engine;
use crate::abstractions::owner::Owner;
use claims::{
    Claimant,
    Claims, //
};
use input::{
    EarlyDemux,
    FirstInput,
    LastInput, //
};
use rdma_support::{
    net::{
        netfilter::{
            self,
            Registration, //
        },
        NetRef, //
    },
    prelude::*, //
};

/// An engine, hooked into its host, for connections of type `C`.
///
/// It does not keep the host alive. Dropping it sleeps.
pub(crate) struct Demux<C: Claimant> {
    // `_last` is registered first and removed last, because it clears the owner that `_first` sets.
    _early: Registration,
    _first: Registration,
    _last: Registration,
    /// The cookie of the host's namespace.
    pub(crate) host_cookie: u64,
    pub(crate) engine: Arc<Engine>,
    pub(crate) claims: Arc<Claims<C>>,
    /// The owners of the connections that belong to no process: IPv4's, then IPv6's.
    kernel: [Option<Owner>; 2],
}

impl<C: Claimant> Demux<C> {
    /// Call this in a worker, whose cgroup becomes that of the kernel's connections.
    fn new(host: &NetRef) -> Result<Self> {
        let claims = Claims::new()?;
        let early = Arc::new(EarlyDemux(claims.clone()), GFP_KERNEL)?;
        let first = Arc::new(FirstInput(claims.clone()), GFP_KERNEL)?;
        let last = Arc::new(LastInput(claims.clone()), GFP_KERNEL)?;
        // The host may have been booted with IPv6 off.
        let ipv6 = match Owner::without_user(host, true) {
            Err(EAFNOSUPPORT) => None,
            owner => Some(owner?),
        };
        Ok(Self {
            engine: Engine::new()?,
            kernel: [Some(Owner::without_user(host, false)?), ipv6],
            _last: Registration::at_local_input(host, netfilter::LAST, last)?,
            _first: Registration::at_local_input(host, netfilter::FIRST, first)?,
            _early: Registration::at_prerouting(host, netfilter::LAST, early)?,
            host_cookie: host.cookie(),
            claims,
        })
    }

    /// Returns the owner of a connection that belongs to no process.
    pub(crate) fn kernel_owner(&self, ipv6: bool) -> Result<&Owner> {
        self.kernel[usize::from(ipv6)].as_ref().ok_or(EAFNOSUPPORT)
    }
}
