// SPDX-License-Identifier: GPL-2.0

//! What the two ends agree on for their queue pairs.

use super::{
    message::{
        Rep,
        Req, //
    },
    time, //
};

const NUMBER_MASK: u32 = 0x00ff_ffff;

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
pub(crate) enum QpType {
    #[default]
    Rc,
    Uc,
    XrcInitiator,
    XrcTarget,
}

impl Req {
    /// Returns the type of the receiver's QP, or `None` for reliable datagrams and reserved codes.
    pub(crate) fn qp_type(&self) -> Option<QpType> {
        match (self.transport, self.extended_transport) {
            (0, _) => Some(QpType::Rc),
            (1, _) => Some(QpType::Uc),
            (3, 1) => Some(QpType::XrcTarget),
            _ => None,
        }
    }

    /// Sets the type of the sender's QP, and clears the fields that this type has no use for.
    pub(crate) fn set_qp_type(&mut self, qp_type: QpType) {
        (self.transport, self.extended_transport) = match qp_type {
            QpType::Rc => (0, 0),
            QpType::Uc => (1, 0),
            QpType::XrcInitiator | QpType::XrcTarget => (3, 1),
        };
        if qp_type == QpType::XrcInitiator {
            self.responder_resources = 0;
            self.retry_count = 0;
            self.rnr_retry_count = 0;
            self.srq = false;
        }
    }
}

/// The parameters of our QP, as far as they are known.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
pub(crate) struct Qp {
    pub(crate) qp_type: QpType,
    pub(crate) local_qpn: u32,
    pub(crate) remote_qpn: u32,
    pub(crate) send_psn: u32,
    pub(crate) receive_psn: u32,
    pub(crate) pkey: u16,
    pub(crate) mtu: u8,
    pub(crate) responder_resources: u8,
    pub(crate) initiator_depth: u8,
    pub(crate) retry_count: u8,
    pub(crate) rnr_retry_count: u8,
    pub(crate) ack_timeout: u8,
    pub(crate) alternate_ack_timeout: u8,
}

impl Qp {
    /// For the sender of `req`, over paths with these packet lifetimes.
    pub(super) fn requester(req: &Req, qp_type: QpType, lifetimes: [u8; 2]) -> Self {
        let [ack_timeout, alternate_ack_timeout] = lifetimes.map(time::round_trip);
        Self {
            qp_type,
            local_qpn: req.qpn & NUMBER_MASK,
            receive_psn: req.starting_psn & NUMBER_MASK,
            pkey: req.pkey,
            mtu: req.mtu,
            responder_resources: req.responder_resources,
            initiator_depth: req.initiator_depth,
            retry_count: req.retry_count,
            ack_timeout,
            alternate_ack_timeout,
            ..Self::default()
        }
    }

    /// For the receiver of `req`.
    pub(super) fn responder(req: &Req, qp_type: QpType) -> Self {
        Self {
            qp_type,
            remote_qpn: req.qpn,
            send_psn: req.starting_psn,
            pkey: req.pkey,
            mtu: req.mtu,
            responder_resources: req.initiator_depth,
            initiator_depth: req.responder_resources,
            retry_count: req.retry_count,
            rnr_retry_count: req.rnr_retry_count,
            ack_timeout: req.primary.ack_timeout.max(1),
            alternate_ack_timeout: req.alternate.ack_timeout.max(1),
            ..Self::default()
        }
    }

    /// Notes what we reply, and rearranges `rep` for XRC.
    pub(super) fn send_reply(&mut self, rep: &mut Rep) {
        self.local_qpn = rep.qpn & NUMBER_MASK;
        self.receive_psn = rep.starting_psn & NUMBER_MASK;
        self.responder_resources = rep.responder_resources;
        self.initiator_depth = rep.initiator_depth;
        if self.qp_type == QpType::XrcTarget {
            rep.ee_context = core::mem::take(&mut rep.qpn);
            rep.initiator_depth = 0;
            rep.flow_control = false;
            rep.srq = true;
        }
    }

    /// Returns the number of the QP that `rep` offers us.
    pub(crate) fn offered_qpn(&self, rep: &Rep) -> u32 {
        match self.qp_type {
            QpType::XrcInitiator => rep.ee_context,
            _ => rep.qpn,
        }
    }

    pub(super) fn receive_reply(&mut self, rep: &Rep) {
        self.remote_qpn = self.offered_qpn(rep);
        self.send_psn = rep.starting_psn;
        self.responder_resources = rep.initiator_depth;
        self.initiator_depth = rep.responder_resources;
        self.rnr_retry_count = rep.rnr_retry_count;
        self.ack_timeout = time::sum(rep.target_ack_delay, self.ack_timeout);
        self.alternate_ack_timeout = time::sum(rep.target_ack_delay, self.alternate_ack_timeout);
    }

    /// Tells whether the QP serves RDMA reads and atomics, so has limits for them.
    pub(crate) fn is_reliable_responder(&self) -> bool {
        matches!(self.qp_type, QpType::Rc | QpType::XrcTarget)
    }

    /// Tells whether the QP retries its requests.
    pub(crate) fn is_reliable_requester(&self) -> bool {
        matches!(self.qp_type, QpType::Rc | QpType::XrcInitiator)
    }
}
