#!/usr/bin/env python3
# SPDX-License-Identifier: GPL-2.0
"""InfiniBand and OPA addressing, alternate paths and QP attributes, on the mock port."""

from lib.cm_peer import cm_counter, has_fields
from lib.ib_cm_wire import Kind, Reason, gid
from lib.ktap import case, equal, main, wait_until
from lib.mock_ib import (
    ALIAS_GID,
    GID,
    LID,
    OPA,
    PEER_GID,
    PEER_LID,
    QPN,
    SECOND_PKEY,
    MockPort,
    af_ib,
)
from lib.ucma import (
    INIT,
    PATH_MIG,
    PS_IB,
    QP_RC,
    QP_UC,
    QP_XRC_INI,
    QP_XRC_TGT,
    RTR,
    RTS,
    Event,
    Mask,
)

PERMISSIVE_LID, ROUTER_LID, ALTERNATE_LID = 0xFFFF, 9, 11
FAR_GID = gid("fec0::2:c903:0:7")
ALTERNATE = dict(
    alt_local_lid=ALTERNATE_LID,
    alt_remote_lid=LID,
    alt_local_gid=PEER_GID,
    alt_remote_gid=ALIAS_GID,
    alt_sl=5,
    alt_subnet_local=1,
    alt_ack_timeout=13,
)
TO_RTR = Mask.STATE | Mask.AV | Mask.PATH_MTU | Mask.DEST_QPN | Mask.RQ_PSN
RESPONDER = Mask.MAX_DEST_RD_ATOMIC | Mask.MIN_RNR_TIMER
TO_RTS = Mask.STATE | Mask.SQ_PSN
REQUESTER = Mask.TIMEOUT | Mask.RETRY_CNT | Mask.RNR_RETRY | Mask.MAX_RD_ATOMIC


@case(debug=True)
def passive_lid_path():
    port = MockPort()
    reply, server = port.accepted(header=dict(pkey=SECOND_PKEY, sl=2), pkey=SECOND_PKEY, sl=2)
    has_fields(reply.header, lid=PEER_LID, pkey_index=1, sl=2, has_grh=False)
    has_fields(server.qp_attr(INIT), pkey_index=1, port=1)
    has_fields(server.qp_attr(RTR).ah, dlid=PEER_LID, sl=2, is_global=0, rate=3, port=1)
    equal(server.peer[0], PEER_GID)


@case()
def active_lid_path():
    port = MockPort()
    client = port.route(pkey=SECOND_PKEY, sl=2).connect(QPN)
    request = port.expect(Kind.REQ, local_lid=LID, remote_lid=PEER_LID, subnet_local=1, sl=2)
    has_fields(request, local_gid=GID, remote_gid=PEER_GID, pkey=SECOND_PKEY, mtu=3, rate=3)
    has_fields(request, alt_local_lid=0, alt_local_gid=b"")
    has_fields(request.header, lid=PEER_LID, pkey_index=1, sl=2, has_grh=False)
    port.send(port.reply(request), pkey=SECOND_PKEY)
    client.expect(Event.CONNECT_RESPONSE)
    has_fields(client.qp_attr(RTR).ah, dlid=PEER_LID, sl=2, is_global=0)


@case(debug=True)
def passive_routed_path_takes_its_lid_from_the_packet():
    port = MockPort()
    reply, server = port.accepted(
        header=dict(lid=ROUTER_LID, sl=4, grh=(FAR_GID, ALIAS_GID)),
        local_lid=PERMISSIVE_LID,
        remote_lid=PERMISSIVE_LID,
        local_gid=FAR_GID,
        remote_gid=ALIAS_GID,
        subnet_local=0,
        hop_limit=8,
    )
    has_fields(reply.header, lid=ROUTER_LID, sl=4, has_grh=True, sgid=ALIAS_GID, dgid=FAR_GID)
    has_fields(server.qp_attr(RTR).ah, dlid=ROUTER_LID, is_global=1, dgid=FAR_GID, sgid_index=1)


@case()
def active_routed_path_names_no_lids():
    port = MockPort()
    port.route(dlid=ROUTER_LID, dgid=FAR_GID, hop_limit=8).connect(QPN)
    request = port.expect(Kind.REQ, local_lid=PERMISSIVE_LID, remote_lid=PERMISSIVE_LID)
    has_fields(request, subnet_local=0, hop_limit=8)
    has_fields(request.header, lid=ROUTER_LID, has_grh=True, sgid=GID, dgid=FAR_GID)


def opa_gid(lid):
    """The GID that carries a LID of more than 16 bits."""
    return GID[:8] + (0x00066A << 40 | lid).to_bytes(8)


@case(debug=True)
def opa_extended_lids_travel_in_gids():
    ours, theirs = 0x10003, 0x20007
    port = MockPort(OPA, gids=(GID, opa_gid(ours)))
    path = dict(local_lid=0, remote_lid=0, local_gid=opa_gid(theirs), remote_gid=opa_gid(ours))
    reply, server = port.established(header=dict(lid=theirs), **path)
    has_fields(reply.header, lid=theirs)
    # The consumer sees the port's real GID.
    equal(server.local[0], GID)

    port.route(dlid=0, dgid=opa_gid(theirs)).connect(QPN)
    request = port.expect(Kind.REQ, local_lid=0, remote_lid=0, remote_gid=opa_gid(theirs))
    has_fields(request, local_gid=opa_gid(LID))
    has_fields(request.header, lid=theirs)


@case(debug=True)
def alternate_path_in_req_is_armed_and_migrated_to():
    port = MockPort()
    _, server = port.established(**ALTERNATE)
    attr = server.qp_attr(RTR)
    has_fields(attr, mask=TO_RTR | RESPONDER | Mask.ALT_PATH, alt_port=1, alt_timeout=13)
    has_fields(attr.alt_ah, dlid=ALTERNATE_LID, sl=5)
    has_fields(server.qp_attr(RTS), mask=TO_RTS | REQUESTER | Mask.PATH_MIG_STATE)
    server.notify(PATH_MIG)
    server.disconnect()
    has_fields(port.expect(Kind.DREQ).header, lid=ALTERNATE_LID, sl=5)


@case(debug=True)
def alternate_path_to_a_foreign_gid_is_rejected():
    port = MockPort()
    fields = ALTERNATE | dict(alt_remote_gid=FAR_GID)
    port.send(port.request(port.listen().service, af_ib(), **fields))
    port.expect(Kind.REJ, reason=Reason.INVALID_ALT_GID)


@case(debug=True)
def lap_loads_an_alternate_path():
    port = MockPort()
    reply, server = port.established()
    path = {name.removeprefix("alt_"): value for name, value in ALTERNATE.items()}
    lap = port.send(port.answer(reply, Kind.LAP, remote_qpn=QPN, **path))
    wait_until(lambda: Mask.ALT_PATH in server.qp_attr(RTS).mask, "the alternate path")
    attr = server.qp_attr(RTS)
    has_fields(attr, mask=Mask.ALT_PATH | Mask.PATH_MIG_STATE, alt_port=1, alt_timeout=13)
    has_fields(attr.alt_ah, dlid=ALTERNATE_LID, sl=5)

    port.send(lap)
    wait_until(lambda: cm_counter("mock0", "cm_rx_duplicates/lap") == 1, "the duplicate")
    server.disconnect()
    has_fields(port.expect(Kind.DREQ).header, lid=PEER_LID)


@case()
def apr_that_answers_no_lap_is_ignored():
    port = MockPort()
    reply, server = port.established()
    port.send(port.answer(reply, Kind.APR))
    port.expect_silence()
    equal(cm_counter("mock0", "cm_rx_msgs/apr"), 1)
    has_fields(server.qp_attr(RTS), mask=TO_RTS | REQUESTER)


PASSIVE = {
    "rc": (QP_RC, dict(transport=0), RESPONDER, REQUESTER),
    "uc": (QP_UC, dict(transport=1), Mask(0), Mask(0)),
    "xrc": (QP_XRC_TGT, dict(transport=3, extended_transport=1), RESPONDER, Mask.TIMEOUT),
}


@case(each=PASSIVE)
def passive_qp_attributes(name):
    qp_type, transport, responder, requester = PASSIVE[name]
    port = MockPort()
    reply, server = port.accepted(listener=port.listen(PS_IB, qp_type), qpn=77, **transport)
    has_fields(reply, **(dict(eecn=QPN, srq=1) if name == "xrc" else dict(qpn=QPN)))
    rtr, rts = server.qp_attr(RTR), server.qp_attr(RTS)
    has_fields(rtr, mask=TO_RTR | responder, dest_qpn=77, path_mtu=3)
    has_fields(rts, mask=TO_RTS | requester, sq_psn=0x123456)
    if responder:
        has_fields(rtr, max_dest_rd_atomic=2)
        has_fields(rts, timeout=10)
    if name == "rc":
        has_fields(rts, retry_count=2, rnr_retry=3, max_rd_atomic=1)


ACTIVE = {
    "rc": (QP_RC, dict(transport=0), RESPONDER, REQUESTER),
    "uc": (QP_UC, dict(transport=1), Mask(0), Mask(0)),
    "xrc": (QP_XRC_INI, dict(transport=3, extended_transport=1), Mask(0), REQUESTER),
}


@case(each=ACTIVE)
def active_qp_attributes(name):
    qp_type, transport, responder, requester = ACTIVE[name]
    port = MockPort()
    client = port.route(PS_IB, qp_type).connect(QPN)
    request = port.expect(Kind.REQ, **transport)
    limits = dict(responder_resources=1, initiator_depth=2, rnr_retry_count=4)
    port.send(port.reply(request, qpn=77, eecn=88, **limits))
    client.expect(Event.CONNECT_RESPONSE)
    rtr, rts = client.qp_attr(RTR), client.qp_attr(RTS)
    has_fields(rtr, mask=TO_RTR | responder, dest_qpn=88 if name == "xrc" else 77, path_mtu=3)
    has_fields(rts, mask=TO_RTS | requester, sq_psn=0x654321)
    if requester:
        has_fields(rts, retry_count=6, rnr_retry=4, max_rd_atomic=1, timeout=10)


main()
