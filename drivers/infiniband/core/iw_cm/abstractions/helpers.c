// SPDX-License-Identifier: GPL-2.0

#include <linux/module.h>
#include <linux/rcupdate.h>
#include <linux/skbuff.h>
#include <net/net_namespace.h>
#include <net/netlink.h>

#include "iw_cm_trace.h"

void rust_helper_iw_cm_module_get(void)
{
	__module_get(THIS_MODULE);
}

void rust_helper_iw_cm_module_put(void)
{
	module_put(THIS_MODULE);
}

void rust_helper_iw_cm_synchronize_rcu_tasks(void)
{
	synchronize_rcu_tasks();
}

struct ctl_table_header *
rust_helper_iw_cm_register_sysctl(const char *path, struct ctl_table *table)
{
	return register_net_sysctl_sz(&init_net, path, table, 1);
}

void rust_helper_iw_cm_unregister_sysctl(struct ctl_table_header *header)
{
	unregister_net_sysctl_table(header);
}

struct sk_buff *rust_helper_iw_cm_alloc_skb(unsigned int size)
{
	return alloc_skb(size, GFP_KERNEL);
}

void rust_helper_iw_cm_skb_put_data(struct sk_buff *skb, const void *data,
				    unsigned int len)
{
	skb_put_data(skb, data, len);
}

u32 rust_helper_iw_cm_sender_port(const struct netlink_callback *cb)
{
	return NETLINK_CB(cb->skb).portid;
}

void rust_helper_trace_iw_cm_state(const struct iw_cm_id *id, unsigned int from,
				   unsigned int to)
{
	trace_iw_cm_state(id, from, to);
}

void rust_helper_trace_iw_cm_upcall(const struct iw_cm_id *id,
				    const struct iw_cm_event *event)
{
	trace_iw_cm_upcall(id, event);
}
