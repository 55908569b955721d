// SPDX-License-Identifier: GPL-2.0
/*
 * A UD sender that follows its peer: each path event carries the attributes of
 * a new address handle.
 */
#include "path_owner.h"

static struct ibv_ah *ah;
static uint32_t remote_qpn, remote_qkey;

static void replace_ah(struct rdma_cm_event *event)
{
	/* A handle must outlive the sends that use it. */
	while (send_pending)
		poll_completions();
	if (ah)
		ibv_destroy_ah(ah);

	/* The attributes have no MAC address: the kernel fills in the present one. */
	ah = ibv_create_ah(event->id->pd, &event->param.ud.ah_attr);
	if (!ah)
		err(1, "cannot create an address handle");
}

static void established(struct rdma_cm_event *event)
{
	remote_qpn = event->param.ud.qp_num;
	remote_qkey = event->param.ud.qkey;
	replace_ah(event);
}

static void address(struct ibv_send_wr *wr)
{
	wr->wr.ud.ah = ah;
	wr->wr.ud.remote_qpn = remote_qpn;
	wr->wr.ud.remote_qkey = remote_qkey;
}

int main(int argc, char **argv)
{
	static const struct owner owner = {
		.port_space = RDMA_PS_UDP,
		.qp_type = IBV_QPT_UD,
		.established = established,
		.address = address,
		.moved = replace_ah,
	};

	return run_owner(&owner, argc, argv);
}
