// SPDX-License-Identifier: GPL-2.0
/*
 * An RC connection that follows its peer: on each path event, drain the send
 * queue, give the QP its new address vector, and go on.
 */
#include <unistd.h>

#include "path_owner.h"

static int modify_and_drain(struct ibv_qp *qp, struct ibv_qp_attr *attr, int mask)
{
	struct ibv_qp_init_attr init_attr;
	struct ibv_qp_attr now;

	if (ibv_modify_qp(qp, attr, mask))
		return -1;

	for (;;) {
		if (ibv_query_qp(qp, &now, IBV_QP_STATE, &init_attr) || now.qp_state != IBV_QPS_SQD)
			return -1;
		if (!now.sq_draining)
			return 0;
		usleep(1000);
	}
}

static void retarget(struct rdma_cm_event *event)
{
	struct ibv_qp_attr attr = { .qp_state = IBV_QPS_SQD };
	struct ibv_qp_attr resume = { .qp_state = IBV_QPS_RTS };
	struct ibv_qp *qp = event->id->qp;
	int mask;

	/*
	 * Some devices have no SQD state, and on others the drain can fail, as it
	 * needs the old path. A real application would reconnect here, at once.
	 */
	if (modify_and_drain(qp, &attr, IBV_QP_STATE) ||
	    rdma_init_qp_attr(event->id, &attr, &mask) ||
	    modify_and_drain(qp, &attr, mask) ||
	    ibv_modify_qp(qp, &resume, IBV_QP_STATE))
		errx(1, "this QP cannot follow its peer: reconnect");
}

int main(int argc, char **argv)
{
	static const struct owner owner = {
		.port_space = RDMA_PS_TCP,
		.qp_type = IBV_QPT_RC,
		.moved = retarget,
	};

	return run_owner(&owner, argc, argv);
}
