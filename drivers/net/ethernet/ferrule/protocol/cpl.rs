// SPDX-License-Identifier: GPL-2.0

//! The CPL opcodes, numbered as on Chelsio's T3.

/// The kind of a message between the engine and its client.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[repr(u8)]
pub(crate) enum Opcode {
    PassOpenReq = 0x01,
    PassAcceptRpl = 0x02,
    ActOpenReq = 0x03,
    SetTcbField = 0x05,
    CloseConReq = 0x08,
    CloseListsrvReq = 0x09,
    AbortReq = 0x0a,
    TxData = 0x0c,
    RxDataAck = 0x0d,
    L2tWriteReq = 0x12,
    TidRelease = 0x1a,
    CloseListsrvRpl = 0x20,
    L2tWriteRpl = 0x23,
    PeerClose = 0x26,
    AbortReqRss = 0x30,
    AbortRplRss = 0x31,
    CloseConRpl = 0x32,
    RxData = 0x39,
    ActOpenRpl = 0x40,
    PassOpenRpl = 0x41,
    ActEstablish = 0x50,
    PassEstablish = 0x51,
    PassAcceptReq = 0x70,
    TxDmaAck = 0xa0,
}

impl Opcode {
    /// Returns the message's name after an arrow: `->` goes to the engine, `<-` comes from it.
    pub(crate) fn label(self) -> &'static str {
        match self {
            Self::PassOpenReq => "-> PASS_OPEN_REQ",
            Self::PassAcceptRpl => "-> PASS_ACCEPT_RPL",
            Self::ActOpenReq => "-> ACT_OPEN_REQ",
            Self::SetTcbField => "-> SET_TCB_FIELD",
            Self::CloseConReq => "-> CLOSE_CON_REQ",
            Self::CloseListsrvReq => "-> CLOSE_LISTSRV_REQ",
            Self::AbortReq => "-> ABORT_REQ",
            Self::TxData => "-> TX_DATA",
            Self::RxDataAck => "-> RX_DATA_ACK",
            Self::L2tWriteReq => "-> L2T_WRITE_REQ",
            Self::TidRelease => "<- TID_RELEASE",
            Self::CloseListsrvRpl => "<- CLOSE_LISTSRV_RPL",
            Self::L2tWriteRpl => "<- L2T_WRITE_RPL",
            Self::PeerClose => "<- PEER_CLOSE",
            Self::AbortReqRss => "<- ABORT_REQ",
            Self::AbortRplRss => "<- ABORT_RPL",
            Self::CloseConRpl => "<- CLOSE_CON_RPL",
            Self::RxData => "<- RX_DATA",
            Self::ActOpenRpl => "<- ACT_OPEN_RPL",
            Self::PassOpenRpl => "<- PASS_OPEN_RPL",
            Self::ActEstablish => "<- ACT_ESTABLISH",
            Self::PassEstablish => "<- PASS_ESTABLISH",
            Self::PassAcceptReq => "<- PASS_ACCEPT_REQ",
            Self::TxDmaAck => "<- TX_DMA_ACK",
        }
    }

    /// Returns what the message's number names.
    pub(crate) fn id_kind(self) -> &'static str {
        match self {
            Self::PassOpenReq
            | Self::PassOpenRpl
            | Self::CloseListsrvReq
            | Self::CloseListsrvRpl => "stid",
            Self::ActOpenReq | Self::ActOpenRpl => "atid",
            Self::L2tWriteReq | Self::L2tWriteRpl => "l2t",
            _ => "tid",
        }
    }
}
