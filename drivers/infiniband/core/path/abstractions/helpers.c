// SPDX-License-Identifier: GPL-2.0
/* Inline functions, macros and parameters, as functions that Rust can call. */

#include <linux/module.h>
#include <linux/netdevice.h>
#include <net/netns/generic.h>
#include <rdma/ib_verbs.h>
#include <rdma/ib_path.h>

#include "trace.h"

/* Parameters that Rust declares cannot be changed through sysfs. */
static bool tracking = true;
module_param(tracking, bool, 0644);
MODULE_PARM_DESC(tracking, "Follow changes; if off, a path keeps its first next hop");

static unsigned int max_paths = 16384;
module_param(max_paths, uint, 0644);
MODULE_PARM_DESC(max_paths, "Most paths tracked at once, in all namespaces");

void *rust_helper_net_generic(const struct net *net, unsigned int id)
{
	return net_generic(net, id);
}

bool rust_helper_rdma_path_tracking(void)
{
	return READ_ONCE(tracking);
}

unsigned int rust_helper_rdma_path_max_paths(void)
{
	return READ_ONCE(max_paths);
}

void rust_helper_rdma_path_trace_change(int ifindex, const u8 *source,
					const u8 *destination,
					const char *state, size_t state_len,
					const u8 *mac, u32 mtu)
{
	trace_rdma_path_change(ifindex, source, destination, state, state_len,
			       mac, mtu);
}
