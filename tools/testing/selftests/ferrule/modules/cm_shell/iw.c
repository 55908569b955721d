// SPDX-License-Identifier: GPL-2.0
/* The shell's commands on iw_cm. */

#include "cm_shell.h"

static int iw_handler(struct iw_cm_id *id, struct iw_cm_event *event)
{
	enum shell_event what = OTHER;
	struct end *end = id->context;
	char more[160];

	switch (event->event) {
	case IW_CM_EVENT_CONNECT_REQUEST:
		end = shell_child(end, id);
		if (!end)
			return -ENOMEM;
		id->context = end;
		what = REQUEST;
		break;
	case IW_CM_EVENT_CONNECT_REPLY:
		if (event->status == -ECONNREFUSED || event->status == -ECONNRESET)
			what = REJECTED;
		else
			what = event->status ? FAILED : ESTABLISHED;
		break;
	case IW_CM_EVENT_ESTABLISHED:
		what = ESTABLISHED;
		break;
	case IW_CM_EVENT_CLOSE:
		what = CLOSED;
		break;
	default:
		break;
	}
	snprintf(more, sizeof(more), "local=%pISpc remote=%pISpc ird=%u ord=%u",
		 &event->local_addr, &event->remote_addr, event->ird, event->ord);
	return shell_handle(end, what, event->status, event->private_data,
			    event->private_data_len, more);
}

static void set_address(struct end *end, struct sockaddr_storage *address, u16 port)
{
	*address = end->session->address;
	/* The port is in the same place in both families. */
	((struct sockaddr_in *)address)->sin_port = htons(port);
}

static void *shell_iw_create(struct end *end)
{
	return iw_create_cm_id(end->session->device, iw_handler, end);
}

static int shell_iw_listen(struct end *end, u16 port, int backlog)
{
	struct iw_cm_id *id = end->id;

	set_address(end, &id->local_addr, port);
	return iw_cm_listen(id, backlog);
}

static int call_with_qp(struct end *end, const char *data,
			int (*call)(struct iw_cm_id *, struct iw_cm_conn_param *))
{
	int qp_number = shell_qp_number(end);
	struct iw_cm_conn_param param = {
		.private_data = data,
		.private_data_len = strlen(data),
		.ord = 1,
		.ird = 1,
		.qpn = qp_number,
	};

	return qp_number < 0 ? qp_number : call(end->id, &param);
}

/* A source port of 0 leaves the choice to the provider. */
static int shell_iw_connect(struct end *end, u16 port, u16 source_port, const char *data)
{
	struct iw_cm_id *id = end->id;

	set_address(end, &id->local_addr, source_port);
	set_address(end, &id->remote_addr, port);
	id->auto_port = !source_port;
	return call_with_qp(end, data, iw_cm_connect);
}

static int shell_iw_accept(struct end *end, const char *data)
{
	return call_with_qp(end, data, iw_cm_accept);
}

static int shell_iw_reject(struct end *end, const char *data)
{
	return iw_cm_reject(end->id, data, strlen(data));
}

static int shell_iw_disconnect(struct end *end)
{
	return iw_cm_disconnect(end->id, 0);
}

static int shell_iw_qp_attr(struct end *end, struct ib_qp_attr *attr, int *mask)
{
	return iw_cm_init_qp_attr(end->id, attr, mask);
}

static void shell_iw_destroy(struct end *end)
{
	iw_destroy_cm_id(end->id);
}

const struct cm_ops shell_iw_ops = {
	.create = shell_iw_create,
	.listen = shell_iw_listen,
	.connect = shell_iw_connect,
	.accept = shell_iw_accept,
	.reject = shell_iw_reject,
	.disconnect = shell_iw_disconnect,
	.qp_attr = shell_iw_qp_attr,
	.destroy = shell_iw_destroy,
};
