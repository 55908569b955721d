// SPDX-License-Identifier: GPL-2.0
/* Inline functions, macros and parameters, as functions that Rust can call. */

#include <linux/module.h>
#include <linux/netdevice.h>
#include <net/addrconf.h>
#include <net/ip6_route.h>
#include <net/neighbour.h>
#include <net/netns/generic.h>
#include <net/route.h>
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

const u8 RUST_CONST_HELPER_NUD_VALID_STATES = NUD_VALID;

void *rust_helper_net_generic(const struct net *net, unsigned int id)
{
	return net_generic(net, id);
}

struct rtable *rust_helper___ip_route_output_key(struct net *net,
						 struct flowi4 *flow)
{
	return __ip_route_output_key(net, flow);
}

int rust_helper_fib_lookup(struct net *net, struct flowi4 *flow,
			   struct fib_result *result)
{
	return fib_lookup(net, flow, result, 0);
}

struct dst_entry *rust_helper_xfrm_lookup(struct net *net,
					  struct dst_entry *dst,
					  const struct flowi *flow)
{
	return xfrm_lookup(net, dst, flow, NULL, 0);
}

u32 rust_helper_rt6_get_cookie(const struct rt6_info *rt)
{
	return rt6_get_cookie(rt);
}

bool rust_helper_rt6_is_local(const struct dst_entry *dst)
{
	return dst_rt6_info(dst)->rt6i_flags & RTF_LOCAL;
}

void rust_helper_dst_hold(struct dst_entry *dst)
{
	dst_hold(dst);
}

struct dst_entry *rust_helper_dst_check(struct dst_entry *dst, u32 cookie)
{
	return dst_check(dst, cookie);
}

struct net_device *rust_helper_dst_dev(const struct dst_entry *dst)
{
	return dst_dev(dst);
}

u32 rust_helper_dst_mtu(const struct dst_entry *dst)
{
	return dst_mtu(dst);
}

int rust_helper_ip4_dst_hoplimit(const struct dst_entry *dst)
{
	return ip4_dst_hoplimit(dst);
}

struct neighbour *rust_helper_dst_neigh_lookup(const struct dst_entry *dst,
					       const void *daddr)
{
	return dst_neigh_lookup(dst, daddr);
}

void rust_helper_neigh_hold(struct neighbour *neigh)
{
	neigh_hold(neigh);
}

void rust_helper_neigh_release(struct neighbour *neigh)
{
	neigh_release(neigh);
}

void rust_helper_neigh_event_send(struct neighbour *neigh)
{
	neigh_event_send(neigh, NULL);
}

void rust_helper_neigh_confirm(struct neighbour *neigh)
{
	neigh_confirm(neigh);
}

void rust_helper_neigh_read_lock_bh(struct neighbour *neigh)
{
	read_lock_bh(&neigh->lock);
}

void rust_helper_neigh_read_unlock_bh(struct neighbour *neigh)
{
	read_unlock_bh(&neigh->lock);
}

void rust_helper_addrconf_addr_solict_mult(const struct in6_addr *addr,
					   struct in6_addr *group)
{
	addrconf_addr_solict_mult(addr, group);
}

struct sk_buff *rust_helper_alloc_skb_atomic(unsigned int size)
{
	return alloc_skb(size, GFP_ATOMIC);
}

void rust_helper_skb_put_data(struct sk_buff *skb, const void *data,
			      unsigned int len)
{
	skb_put_data(skb, data, len);
}

void rust_helper_skb_reset_network_header(struct sk_buff *skb)
{
	skb_reset_network_header(skb);
}

void rust_helper_skb_set_transport_header(struct sk_buff *skb, int offset)
{
	skb_set_transport_header(skb, offset);
}

void rust_helper_skb_set_dev(struct sk_buff *skb, struct net_device *dev)
{
	skb->dev = dev;
}

void rust_helper_consume_skb(struct sk_buff *skb)
{
	consume_skb(skb);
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
