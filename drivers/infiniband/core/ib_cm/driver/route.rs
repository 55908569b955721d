// SPDX-License-Identifier: GPL-2.0

//! Where an id's messages go.

use kernel::{
    prelude::*,
    sync::Arc, //
};

use super::port::{
    self,
    Port, //
};
use crate::abstractions::{
    address::{
        AddressVector,
        GidEntry,
        Link,
        PathRecord, //
    },
    device::Device, //
};

#[derive(Clone)]
pub(super) struct Route {
    pub(super) port: Arc<Port>,
    pub(super) address: AddressVector,
    pub(super) pkey_index: u16,
    /// Where the QP sends, if that is not where messages go.
    pub(super) data_lid: Option<u16>,
}

impl Route {
    /// Follows a path from the port that owns its source GID. May sleep.
    pub(super) fn along(
        device: &Device,
        record: &mut PathRecord,
        source: Option<&GidEntry>,
    ) -> Result<Self> {
        let path = record.path();
        let number = match source {
            Some(entry) if entry.device() == device.key() => entry.port(),
            Some(_) => return Err(EINVAL),
            None => device
                .find_gid(path.source_gid, path.fabric)
                .or(Err(EINVAL))?,
        };
        Ok(Self {
            port: port::find(device.key(), number).ok_or(EINVAL)?,
            pkey_index: device.find_pkey(number, path.pkey)?,
            address: AddressVector::from_path(device, number, record, source)?,
            data_lid: None,
        })
    }

    /// Returns a number that is the same for all routes to one peer.
    pub(super) fn destination_hash(&self) -> usize {
        match (self.address.link(), self.address.ends()) {
            (Link::Lid { lid, .. }, None) => lid as usize,
            (_, ends) => ends.map_or(0, |(_, peer)| hash(&peer.0)),
        }
    }
}

/// Spreads neighbouring addresses over neighbouring numbers.
pub(super) fn hash(bytes: &[u8]) -> usize {
    bytes.iter().fold(0, |sum: usize, byte| {
        sum.wrapping_mul(31).wrapping_add((*byte).into())
    })
}
