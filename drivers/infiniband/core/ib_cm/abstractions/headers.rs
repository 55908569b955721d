// SPDX-License-Identifier: GPL-2.0

//! What a received packet's headers and work completion say.

use core::mem;

use super::{
    address::gid_from_raw,
    bindings, //
};
use crate::protocol::{
    message::Gid,
    path::{
        Arrival,
        Fabric, //
    }, //
};

const GRH_SIZE: usize = size_of::<bindings::ib_grh>();

#[derive(Clone, Copy)]
pub(crate) struct Headers {
    /// Zeros if the packet had none. An IPv4 header takes the last 20 bytes.
    grh: [u8; GRH_SIZE],
    flags: i32,
    network: u8,
    vlan: u16,
    pub(crate) pkey_index: u16,
    pub(crate) arrival: Arrival,
    destination_gid: Gid,
}

impl Headers {
    /// `port_fabric` is from [`super::device::Device::managed_ports`].
    pub(super) fn new(
        completion: &bindings::ib_wc,
        grh: Option<&bindings::ib_grh>,
        port_fabric: Fabric,
    ) -> Self {
        let has = |flag| completion.wc_flags as u32 & flag != 0;
        let mut this = Self {
            grh: [0; GRH_SIZE],
            flags: completion.wc_flags,
            network: completion.network_hdr_type,
            vlan: if has(bindings::ib_wc_flags_IB_WC_WITH_VLAN) {
                completion.vlan_id
            } else {
                0
            },
            pkey_index: completion.pkey_index,
            arrival: Arrival {
                fabric: port_fabric,
                source_gid: Gid::ZERO,
                // RoCE drivers leave anything here.
                source_lid: if port_fabric.is_roce() {
                    0
                } else {
                    completion.slid
                },
                service_level: completion.sl,
                path_bits: completion.dlid_path_bits,
            },
            destination_gid: Gid::ZERO,
        };
        let Some(grh) = grh.filter(|_| has(bindings::ib_wc_flags_IB_WC_GRH)) else {
            return this;
        };
        // SAFETY: The header is integers without padding.
        this.grh = unsafe { mem::transmute::<bindings::ib_grh, [u8; GRH_SIZE]>(*grh) };

        let network = if !port_fabric.is_roce() {
            bindings::rdma_network_type_RDMA_NETWORK_IB
        } else if has(bindings::ib_wc_flags_IB_WC_WITH_NETWORK_HDR_TYPE) {
            completion.network_hdr_type.into()
        } else {
            guess_network(grh)
        };
        if let bindings::rdma_network_type_RDMA_NETWORK_IPV4
        | bindings::rdma_network_type_RDMA_NETWORK_IPV6 = network
        {
            this.arrival.fabric = Fabric::RoceV2;
        }
        let [mut source, mut destination] = [bindings::ib_gid::default(); 2];
        let header = core::ptr::from_ref(grh).cast();
        // SAFETY: A GRH is the largest member of `union rdma_network_hdr`. On failure the call
        // leaves the GIDs zero, and then no way back to the sender is found either.
        unsafe {
            bindings::ib_get_gids_from_rdma_hdr(header, network, &mut source, &mut destination)
        };
        this.arrival.source_gid = gid_from_raw(&source);
        this.destination_gid = gid_from_raw(&destination);
        this
    }

    /// Tells whether the way back to the sender is the same for both packets.
    pub(crate) fn same_way_back(&self, other: &Self) -> bool {
        let way = |headers: &Self| {
            // The traffic class is in the first word of a GRH, which an IPv4 header leaves out.
            let class = headers.grh.first_chunk::<4>().copied();
            (
                headers.arrival,
                headers.destination_gid,
                headers.vlan,
                headers.flags,
                class,
            )
        };
        way(self) == way(other)
    }

    /// Returns as much of the completion and the GRH as it takes to find the way back.
    pub(super) fn to_raw(self) -> (bindings::ib_wc, bindings::ib_grh) {
        let completion = bindings::ib_wc {
            wc_flags: self.flags,
            network_hdr_type: self.network,
            vlan_id: self.vlan,
            pkey_index: self.pkey_index,
            slid: self.arrival.source_lid,
            sl: self.arrival.service_level,
            dlid_path_bits: self.arrival.path_bits,
            ..Default::default()
        };
        // SAFETY: Any bytes are a valid header.
        let grh = unsafe { mem::transmute::<[u8; GRH_SIZE], bindings::ib_grh>(self.grh) };
        (completion, grh)
    }
}

/// For RoCE devices that do not say. It must decide as `ib_init_ah_attr_from_wc()` does.
fn guess_network(grh: &bindings::ib_grh) -> bindings::rdma_network_type {
    const UDP: u8 = 17;

    // SAFETY: A GRH is the largest member of `union rdma_network_hdr`.
    match unsafe { bindings::ib_get_rdma_header_version(core::ptr::from_ref(grh).cast()) } {
        4 => bindings::rdma_network_type_RDMA_NETWORK_IPV4,
        _ if grh.next_hdr == UDP => bindings::rdma_network_type_RDMA_NETWORK_IPV6,
        _ => bindings::rdma_network_type_RDMA_NETWORK_ROCE_V1,
    }
}
