// SPDX-License-Identifier: GPL-2.0

//! Connections that a worker makes or accepts for a task.

use super::{
    client::{
        ActOpenReq,
        Options, //
    },
    open::Dialler,
    port::Port,
    Tid, //
};
use crate::abstractions::owner::Owner;
use core::net::{
    IpAddr,
    SocketAddr, //
};
use rdma_support::prelude::*;

/// Stands for the task that has made it, as the owner of connections from one local address.
///
/// It must be dropped before its adapter, and that sleeps.
pub struct Proxy {
    port: Arc<Port>,
    local: IpAddr,
    options: Options,
    owner: Owner,
}

impl Proxy {
    pub(crate) fn new(port: Arc<Port>, local: IpAddr, options: Options) -> Result<Self> {
        Ok(Self {
            owner: port.owner(options.owned, local)?,
            port,
            local,
            options,
        })
    }

    /// Returns the means to connect to `peer`, from any free port.
    pub fn dialler(&self, peer: SocketAddr) -> Dialler {
        let req = ActOpenReq {
            local: SocketAddr::new(self.local, 0),
            peer,
            auto_port: true,
            options: self.options,
        };
        Dialler::new(self.port.clone(), req, Some(self.owner.clone()))
    }

    /// Gives a connection the task's type of service, owner, share and memory cgroup. It sleeps.
    pub fn adopt(&self, tid: &Tid) -> Result {
        tid.set_options(&self.port, &self.options, Some(&self.owner))
    }
}
