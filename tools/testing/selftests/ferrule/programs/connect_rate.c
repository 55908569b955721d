// SPDX-License-Identifier: GPL-2.0
/*
 * Times the set-up of many RC connections, each with a QP, on any transport.
 *
 *	connect_rate -s|-c ADDRESS PORT COUNT
 *
 * Both sides print "established COUNT in SECONDS", and then hold the idle
 * connections until a line, or the end, arrives on standard input.
 */
#include <err.h>
#include <rdma/rdma_cma.h>
#include <stdbool.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <time.h>

/* Connects in flight: enough to keep both sides busy, and within any backlog. */
#define WINDOW 32
#define TIMEOUT_MS 30000
/*
 * libsiw takes mmap offset 0x90000 for an error, and siw hands it out all the
 * same. A CQ this large covers that offset, so that no QP can get it.
 */
#define CQ_ENTRIES 32768

static struct rdma_event_channel *channel;
static struct rdma_addrinfo *address;
static struct ibv_cq *cq;

static double now(void)
{
	struct timespec time;

	clock_gettime(CLOCK_MONOTONIC, &time);
	return time.tv_sec + time.tv_nsec / 1e9;
}

static struct rdma_cm_id *create_id(void)
{
	struct rdma_cm_id *id;

	if (rdma_create_id(channel, &id, NULL, RDMA_PS_TCP))
		err(1, "rdma_create_id");
	return id;
}

static void create_qp(struct rdma_cm_id *id)
{
	struct ibv_qp_init_attr attr = {
		.cap = { .max_send_wr = 1, .max_recv_wr = 1, .max_send_sge = 1, .max_recv_sge = 1 },
		.qp_type = IBV_QPT_RC,
	};

	if (!cq)
		cq = ibv_create_cq(id->verbs, CQ_ENTRIES - 1, NULL, NULL, 0);
	if (!cq)
		err(1, "ibv_create_cq");
	attr.send_cq = cq;
	attr.recv_cq = cq;
	if (rdma_create_qp(id, NULL, &attr))
		err(1, "rdma_create_qp");
}

/* Takes one connection a step further, and returns whether it is established. */
static bool handle_event(void)
{
	struct rdma_conn_param param = { .retry_count = 7 };
	struct rdma_cm_event *event;
	bool established = false;
	int failed = 0;

	if (rdma_get_cm_event(channel, &event))
		err(1, "rdma_get_cm_event");

	switch (event->event) {
	case RDMA_CM_EVENT_ADDR_RESOLVED:
		failed = rdma_resolve_route(event->id, TIMEOUT_MS);
		break;
	case RDMA_CM_EVENT_ROUTE_RESOLVED:
		create_qp(event->id);
		failed = rdma_connect(event->id, &param);
		break;
	case RDMA_CM_EVENT_CONNECT_REQUEST:
		create_qp(event->id);
		failed = rdma_accept(event->id, &param);
		break;
	case RDMA_CM_EVENT_ESTABLISHED:
		established = true;
		break;
	default:
		errx(1, "%s, status %d", rdma_event_str(event->event), event->status);
	}
	if (failed)
		err(1, "after %s", rdma_event_str(event->event));
	rdma_ack_cm_event(event);
	return established;
}

int main(int argc, char **argv)
{
	struct rdma_addrinfo hints = { .ai_flags = RAI_NUMERICHOST | RAI_NOROUTE };
	int count, started = 0, established = 0;
	struct rdma_cm_id *listener;
	double start;
	bool server;

	if (argc != 5)
		errx(2, "usage: connect_rate -s|-c ADDRESS PORT COUNT");
	server = !strcmp(argv[1], "-s");
	count = atoi(argv[4]);
	hints.ai_flags |= server ? RAI_PASSIVE : 0;
	hints.ai_port_space = RDMA_PS_TCP;
	if (rdma_getaddrinfo(argv[2], argv[3], &hints, &address))
		errx(1, "cannot read the address");
	channel = rdma_create_event_channel();
	if (!channel)
		err(1, "rdma_create_event_channel");

	if (server) {
		listener = create_id();
		if (rdma_bind_addr(listener, address->ai_src_addr) || rdma_listen(listener, 1024))
			err(1, "listen");
	}

	start = now();
	while (established < count) {
		for (; !server && started < count && started - established < WINDOW; started++)
			if (rdma_resolve_addr(create_id(), NULL, address->ai_dst_addr, TIMEOUT_MS))
				err(1, "rdma_resolve_addr");
		established += handle_event();
	}
	printf("established %d in %.6f\n", count, now() - start);
	fflush(stdout);
	getchar();
	return 0;
}
