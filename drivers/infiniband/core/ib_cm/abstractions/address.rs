// SPDX-License-Identifier: GPL-2.0

//! Path records and address vectors.
//!
//! C headers: [`include/rdma/ib_sa.h`](srctree/include/rdma/ib_sa.h),
//! [`include/rdma/ib_verbs.h`](srctree/include/rdma/ib_verbs.h)

use core::ptr;

use kernel::{
    error::to_result,
    prelude::*,
    types::Opaque, //
};

use super::{
    bindings,
    device::{
        Device,
        DeviceKey, //
    },
    headers::Headers, //
};
use crate::protocol::{
    field::Bytes,
    message::Gid,
    path::{
        Fabric,
        Path, //
    }, //
};

pub(super) fn gid_from_raw(gid: &bindings::ib_gid) -> Gid {
    // SAFETY: Both members of the union cover all of it with integers.
    Bytes(unsafe { gid.raw })
}

pub(super) fn gid_to_raw(gid: Gid) -> bindings::ib_gid {
    bindings::ib_gid { raw: gid.0 }
}

/// An entry of a port's GID table.
///
/// # Invariants
///
/// Someone holds a reference to the entry.
#[repr(transparent)]
pub(crate) struct GidEntry(Opaque<bindings::ib_gid_attr>);

impl GidEntry {
    /// # Safety
    ///
    /// `raw` must be null, or an entry that is referenced for `'a`.
    pub(super) unsafe fn from_raw<'a>(raw: *const bindings::ib_gid_attr) -> Option<&'a Self> {
        // SAFETY: The type is transparent, and the caller vouches for the entry.
        unsafe { raw.cast::<Self>().as_ref() }
    }

    pub(super) fn as_raw(entry: Option<&Self>) -> *const bindings::ib_gid_attr {
        entry.map_or(ptr::null(), |entry| entry.0.get())
    }

    pub(crate) fn gid(&self) -> Gid {
        // SAFETY: The entry is valid, and the field does not change.
        gid_from_raw(unsafe { &(*self.0.get()).gid })
    }

    pub(crate) fn device(&self) -> DeviceKey {
        // SAFETY: The entry is valid, and the field does not change.
        unsafe { (*self.0.get()).device }.addr()
    }

    pub(crate) fn port(&self) -> u32 {
        // SAFETY: The entry is valid, and the field does not change.
        unsafe { (*self.0.get()).port_num }
    }
}

/// A `struct sa_path_rec`.
///
/// # Invariants
///
/// The member of the union that `rec_type` selects is initialised.
#[derive(Clone, Copy)]
pub(crate) struct PathRecord(pub(super) bindings::sa_path_rec);

impl PathRecord {
    pub(crate) fn new(path: &Path, service_id: u64) -> Self {
        let exactly = bindings::ib_sa_selector_IB_SA_EQ as u8;
        // INVARIANT: `default()` zeroes the union.
        let mut record = bindings::sa_path_rec {
            dgid: gid_to_raw(path.destination_gid),
            sgid: gid_to_raw(path.source_gid),
            service_id: service_id.to_be(),
            flow_label: path.flow_label.to_be(),
            hop_limit: path.hop_limit,
            traffic_class: path.traffic_class,
            reversible: 1,
            pkey: path.pkey.to_be(),
            sl: path.service_level,
            mtu_selector: exactly,
            mtu: path.mtu,
            rate_selector: exactly,
            rate: path.rate,
            packet_life_time_selector: exactly,
            packet_life_time: path.packet_lifetime,
            ..Default::default()
        };
        let link = &mut record.__bindgen_anon_1;
        record.rec_type = match path.fabric {
            Fabric::InfiniBand => {
                // CAST: The LIDs of such a path come from fields of 16 bits.
                link.ib.slid = (path.source_lid as u16).to_be();
                link.ib.dlid = (path.destination_lid as u16).to_be();
                bindings::sa_path_rec_type_SA_PATH_REC_TYPE_IB
            }
            Fabric::Opa => {
                link.opa.slid = path.source_lid.to_be();
                link.opa.dlid = path.destination_lid.to_be();
                bindings::sa_path_rec_type_SA_PATH_REC_TYPE_OPA
            }
            Fabric::RoceV1 => bindings::sa_path_rec_type_SA_PATH_REC_TYPE_ROCE_V1,
            Fabric::RoceV2 => bindings::sa_path_rec_type_SA_PATH_REC_TYPE_ROCE_V2,
        };
        Self(record)
    }

    fn fabric(&self) -> Fabric {
        match self.0.rec_type {
            bindings::sa_path_rec_type_SA_PATH_REC_TYPE_OPA => Fabric::Opa,
            bindings::sa_path_rec_type_SA_PATH_REC_TYPE_ROCE_V1 => Fabric::RoceV1,
            bindings::sa_path_rec_type_SA_PATH_REC_TYPE_ROCE_V2 => Fabric::RoceV2,
            _ => Fabric::InfiniBand,
        }
    }

    pub(crate) fn path(&self) -> Path {
        let record = &self.0;
        let fabric = self.fabric();
        let (source_lid, destination_lid) = match fabric {
            Fabric::InfiniBand => {
                // SAFETY: By the invariant.
                let link = unsafe { record.__bindgen_anon_1.ib };
                (
                    u16::from_be(link.slid).into(),
                    u16::from_be(link.dlid).into(),
                )
            }
            Fabric::Opa => {
                // SAFETY: By the invariant.
                let link = unsafe { record.__bindgen_anon_1.opa };
                (u32::from_be(link.slid), u32::from_be(link.dlid))
            }
            Fabric::RoceV1 | Fabric::RoceV2 => (0, 0),
        };
        Path {
            fabric,
            source_gid: gid_from_raw(&record.sgid),
            destination_gid: gid_from_raw(&record.dgid),
            source_lid,
            destination_lid,
            flow_label: u32::from_be(record.flow_label),
            hop_limit: record.hop_limit,
            traffic_class: record.traffic_class,
            service_level: record.sl,
            pkey: u16::from_be(record.pkey),
            mtu: record.mtu,
            rate: record.rate,
            packet_lifetime: record.packet_life_time,
        }
    }

    pub(crate) fn set_source_gid(&mut self, gid: Gid) {
        self.0.sgid = gid_to_raw(gid);
    }

    /// Takes the hop limit, and on RoCE the next hop, from the way back to a request's sender.
    pub(crate) fn follow(&mut self, way_back: &AddressVector) {
        self.0.hop_limit = way_back.0.grh.hop_limit;
        let Link::Ethernet(dmac) = way_back.link() else {
            return;
        };
        // If the path joins the same two addresses, its route has just been looked up.
        let ends = (gid_from_raw(&self.0.sgid), gid_from_raw(&self.0.dgid));
        let route_resolved = self.fabric() == Fabric::RoceV2 && way_back.ends() == Some(ends);
        if self.fabric().is_roce() {
            self.0.__bindgen_anon_1.roce = bindings::sa_path_rec_roce {
                route_resolved,
                dmac,
            };
        }
    }
}

/// The link-layer part of an address.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub(crate) enum Link {
    Lid {
        lid: u32,
        path_bits: u8,
        make_grd: bool,
    },
    Ethernet([u8; 6]),
}

/// Everything that an address handle for management messages is made from.
#[derive(PartialEq, Eq)]
pub(super) struct HandleKey {
    link: Link,
    destination: Gid,
    source_entry: usize,
    flow_label: u32,
    small_fields: [u8; 6],
}

/// A `struct rdma_ah_attr`.
///
/// # Invariants
///
/// `grh.sgid_attr` is null or an owned reference. The member of the union that `type_` selects is
/// initialised.
pub(crate) struct AddressVector(bindings::rdma_ah_attr);

// SAFETY: A GID entry may be released from any thread.
unsafe impl Send for AddressVector {}
// SAFETY: Shared access only reads.
unsafe impl Sync for AddressVector {}

impl AddressVector {
    /// May sleep.
    pub(crate) fn from_path(
        device: &Device,
        port: u32,
        record: &mut PathRecord,
        source: Option<&GidEntry>,
    ) -> Result<Self> {
        device.check_port(port)?;
        let source = GidEntry::as_raw(source);
        let mut raw = bindings::rdma_ah_attr::default();
        // SAFETY: The device has this port, and the other pointers are valid or an allowed null.
        to_result(unsafe {
            bindings::ib_init_ah_attr_from_path(
                device.as_raw(),
                port,
                &mut record.0,
                &mut raw,
                source,
            )
        })?;
        // INVARIANT: The call filled it in.
        Ok(Self(raw))
    }

    /// Returns the way back to the sender of a packet. On RoCE this sleeps until the next hop is
    /// resolved, for up to a second.
    pub(crate) fn to_sender(device: &Device, port: u32, headers: &Headers) -> Result<Self> {
        device.check_port(port)?;
        let (completion, grh) = headers.to_raw();
        let mut raw = bindings::rdma_ah_attr::default();
        // SAFETY: The device has this port. The call follows no pointer in `completion`.
        to_result(unsafe {
            bindings::ib_init_ah_attr_from_wc(device.as_raw(), port, &completion, &grh, &mut raw)
        })?;
        // INVARIANT: The call filled it in.
        Ok(Self(raw))
    }

    /// # Safety
    ///
    /// `raw` must be an initialised address vector whose GID entry, if any, is referenced.
    pub(super) unsafe fn copy_from(raw: *const bindings::rdma_ah_attr) -> Self {
        let mut copy = bindings::rdma_ah_attr::default();
        // SAFETY: The caller vouches for `raw`.
        unsafe { bindings::rdma_copy_ah_attr(&mut copy, raw) };
        // INVARIANT: The call took a reference to the GID entry.
        Self(copy)
    }

    /// The copy owns no reference to the GID entry.
    pub(super) fn to_raw(&self) -> bindings::rdma_ah_attr {
        self.0
    }

    pub(crate) fn port(&self) -> u32 {
        self.0.port_num
    }

    pub(crate) fn source(&self) -> Option<&GidEntry> {
        // SAFETY: By the invariant.
        unsafe { GidEntry::from_raw(self.0.grh.sgid_attr) }
    }

    /// Our GID and the peer's, if packets carry them.
    pub(crate) fn ends(&self) -> Option<(Gid, Gid)> {
        let routed = u32::from(self.0.ah_flags) & bindings::ib_ah_flags_IB_AH_GRH != 0;
        let source = self.source().filter(|_| routed)?;
        Some((source.gid(), gid_from_raw(&self.0.grh.dgid)))
    }

    pub(crate) fn link(&self) -> Link {
        let link = &self.0.__bindgen_anon_1;
        let (lid, path_bits, make_grd) = match self.0.type_ {
            bindings::rdma_ah_attr_type_RDMA_AH_ATTR_TYPE_ROCE => {
                // SAFETY: By the invariant.
                return Link::Ethernet(unsafe { link.roce.dmac });
            }
            bindings::rdma_ah_attr_type_RDMA_AH_ATTR_TYPE_OPA => {
                // SAFETY: By the invariant.
                let opa = unsafe { link.opa };
                (opa.dlid, opa.src_path_bits, opa.make_grd)
            }
            bindings::rdma_ah_attr_type_RDMA_AH_ATTR_TYPE_IB => {
                // SAFETY: By the invariant.
                let ib = unsafe { link.ib };
                (ib.dlid.into(), ib.src_path_bits, false)
            }
            _ => (0, 0, false),
        };
        Link::Lid {
            lid,
            path_bits,
            make_grd,
        }
    }

    pub(crate) fn is_roce(&self) -> bool {
        matches!(self.link(), Link::Ethernet(_))
    }

    /// Replaces the destination LID. Only an InfiniBand address is changed.
    pub(crate) fn redirect(&mut self, lid: u16) {
        if self.0.type_ == bindings::rdma_ah_attr_type_RDMA_AH_ATTR_TYPE_IB {
            self.0.__bindgen_anon_1.ib.dlid = lid;
        }
    }

    /// Returns the address to make a handle from, which borrows our GID entry, and its key.
    pub(super) fn for_management(&self) -> (bindings::rdma_ah_attr, HandleKey) {
        let raw = self.0;
        let grh = &raw.grh;
        let key = HandleKey {
            link: self.link(),
            destination: gid_from_raw(&grh.dgid),
            source_entry: grh.sgid_attr.addr(),
            flow_label: grh.flow_label,
            small_fields: [
                grh.sgid_index,
                grh.hop_limit,
                grh.traffic_class,
                raw.sl,
                raw.static_rate,
                raw.ah_flags,
            ],
        };
        (raw, key)
    }
}

impl Clone for AddressVector {
    fn clone(&self) -> Self {
        // SAFETY: By the invariant.
        unsafe { Self::copy_from(&self.0) }
    }
}

impl Drop for AddressVector {
    fn drop(&mut self) {
        // SAFETY: By the invariant, the reference that this drops is ours. It does not sleep.
        unsafe { bindings::rdma_destroy_ah_attr(&mut self.0) };
    }
}
