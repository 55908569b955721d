// SPDX-License-Identifier: GPL-2.0
/*
 * Makes an RDMA connection from a chosen address and port.
 *
 *	connect_from ADDRESS PORT PEER_ADDRESS PEER_PORT
 */
#include <err.h>
#include <rdma/rdma_cma.h>

int main(int argc, char **argv)
{
	struct rdma_addrinfo hints = { .ai_flags = RAI_PASSIVE, .ai_port_space = RDMA_PS_TCP };
	struct ibv_qp_init_attr qp = { .cap = { 1, 1, 1, 1 } };
	struct rdma_addrinfo *local, *peer;
	struct rdma_cm_id *id;

	if (argc != 5)
		errx(2, "usage: connect_from ADDRESS PORT PEER_ADDRESS PEER_PORT");
	if (rdma_getaddrinfo(argv[1], argv[2], &hints, &local))
		errx(1, "bad local address");
	hints.ai_flags = 0;
	if (rdma_getaddrinfo(argv[3], argv[4], &hints, &peer))
		errx(1, "bad peer address");
	peer->ai_src_addr = local->ai_src_addr;
	peer->ai_src_len = local->ai_src_len;
	if (rdma_create_ep(&id, peer, NULL, &qp))
		err(1, "rdma_create_ep");
	if (rdma_connect(id, NULL))
		err(1, "rdma_connect");
	return 0;
}
