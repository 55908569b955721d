// SPDX-License-Identifier: GPL-2.0
/* The shell's commands on ib_cm. A port stands for a service id. */

#include "cm_shell.h"

/* About four seconds. */
#define RESPONSE_TIMEOUT 20

static __be64 service_id(u16 port)
{
	return cpu_to_be64(0x1000fe0000000000ULL | port);
}

static int ib_handler(struct ib_cm_id *id, const struct ib_cm_event *event)
{
	const char *data = event->private_data;
	enum shell_event what = OTHER;
	struct end *end = id->context;
	int status = 0;

	switch (event->event) {
	case IB_CM_REQ_RECEIVED:
		end = shell_child(end, id);
		if (!end)
			return -ENOMEM;
		id->context = end;
		what = REQUEST;
		break;
	case IB_CM_REP_RECEIVED:
		status = ib_send_cm_rtu(id, NULL, 0);
		fallthrough;
	case IB_CM_RTU_RECEIVED:
		what = ESTABLISHED;
		break;
	case IB_CM_REJ_RECEIVED:
		status = event->param.rej_rcvd.reason;
		what = REJECTED;
		break;
	case IB_CM_DREQ_RECEIVED:
		ib_send_cm_drep(id, NULL, 0);
		fallthrough;
	case IB_CM_DREP_RECEIVED:
		what = CLOSED;
		break;
	case IB_CM_REQ_ERROR:
	case IB_CM_REP_ERROR:
	case IB_CM_DREQ_ERROR:
		status = event->param.send_status;
		what = FAILED;
		break;
	default:
		break;
	}
	/* The data is padded with zeros, and that of a REQ is the shortest. */
	return shell_handle(end, what, status, data, data ? IB_CM_REQ_PRIVATE_DATA_SIZE : 0, "");
}

static void *shell_ib_create(struct end *end)
{
	return ib_create_cm_id(end->session->device, ib_handler, end);
}

static int shell_ib_listen(struct end *end, u16 port, int backlog)
{
	return ib_cm_listen(end->id, service_id(port));
}

static int shell_ib_connect(struct end *end, u16 port, u16 source_port, const char *data)
{
	struct rdma_route *route = &end->session->route->route;
	int qp_number = shell_qp_number(end);
	struct ib_cm_req_param param = {
		.primary_path = route->path_rec,
		.ppath_sgid_attr = route->addr.dev_addr.sgid_attr,
		.service_id = service_id(port),
		.qp_num = qp_number,
		.qp_type = IB_QPT_RC,
		.private_data = data,
		.private_data_len = strlen(data),
		.responder_resources = 1,
		.initiator_depth = 1,
		.remote_cm_response_timeout = RESPONSE_TIMEOUT,
		.local_cm_response_timeout = RESPONSE_TIMEOUT,
		.max_cm_retries = 15,
	};

	return qp_number < 0 ? qp_number : ib_send_cm_req(end->id, &param);
}

static int shell_ib_accept(struct end *end, const char *data)
{
	int qp_number = shell_qp_number(end);
	struct ib_cm_rep_param param = {
		.qp_num = qp_number,
		.private_data = data,
		.private_data_len = strlen(data),
		.responder_resources = 1,
		.initiator_depth = 1,
	};

	return qp_number < 0 ? qp_number : ib_send_cm_rep(end->id, &param);
}

static int shell_ib_reject(struct end *end, const char *data)
{
	return ib_send_cm_rej(end->id, IB_CM_REJ_CONSUMER_DEFINED, NULL, 0, data, strlen(data));
}

static int shell_ib_disconnect(struct end *end)
{
	return ib_send_cm_dreq(end->id, NULL, 0);
}

static int shell_ib_qp_attr(struct end *end, struct ib_qp_attr *attr, int *mask)
{
	return ib_cm_init_qp_attr(end->id, attr, mask);
}

static void shell_ib_destroy(struct end *end)
{
	ib_destroy_cm_id(end->id);
}

const struct cm_ops shell_ib_ops = {
	.create = shell_ib_create,
	.listen = shell_ib_listen,
	.connect = shell_ib_connect,
	.accept = shell_ib_accept,
	.reject = shell_ib_reject,
	.disconnect = shell_ib_disconnect,
	.qp_attr = shell_ib_qp_attr,
	.destroy = shell_ib_destroy,
};
