// SPDX-License-Identifier: GPL-2.0
/* Segments, on their way between the engine's TCP and the host's IP layer. */

#include <net/ip.h>
#include <net/protocol.h>
#include <net/route.h>
#include <net/tcp.h>
#include <net/xfrm.h>

static bool skb_is_bridged(const struct sk_buff *skb)
{
#if IS_ENABLED(CONFIG_BRIDGE_NETFILTER)
	return skb_ext_exist(skb, SKB_EXT_BRIDGE_NF);
#else
	return false;
#endif
}

/* These are inline functions, bit fields, or members of unions that have no name. */
#define SKB_GETTER(type_t, name, value)					\
	type_t rust_helper_skb_##name(const struct sk_buff *skb)	\
	{								\
		return value;						\
	}

SKB_GETTER(u32, mark, skb->mark)
SKB_GETTER(u32, hash, skb_get_hash_raw(skb))
SKB_GETTER(int, iif, skb->skb_iif)
SKB_GETTER(bool, has_dst, skb->_skb_refdst)
SKB_GETTER(bool, checksum_is_pending, skb->ip_summed == CHECKSUM_PARTIAL)
SKB_GETTER(bool, ooo_okay, skb->ooo_okay)
SKB_GETTER(u32, pagelen, skb_pagelen(skb))
SKB_GETTER(struct sk_buff *, frag_list, skb_shinfo(skb)->frag_list)
SKB_GETTER(struct sk_buff *, next_in_list, skb->next)
SKB_GETTER(struct skb_shared_info *, shinfo, skb_shinfo(skb))
SKB_GETTER(void **, destructor_arg, &skb_shinfo(skb)->destructor_arg)
/* These run prerouting with a continuation of their own, which stealing the packet would skip. */
SKB_GETTER(bool, has_own_input_path,
	   skb_is_bridged(skb) || secpath_exists(skb) || netif_is_l3_master(skb->dev) ||
	   netif_is_l3_slave(skb->dev) || netif_has_l3_rx_handler(skb->dev))
/* ip_rcv_finish() does more for such a packet than to route it. */
SKB_GETTER(bool, needs_ip_rcv_finish,
	   dst_tclassid(skb) || skb_dst(skb)->lwtstate ||
	   (skb->protocol == htons(ETH_P_IP) && IPCB(skb)->flags & IPSKB_NOPOLICY))

#if IS_ENABLED(CONFIG_KUNIT)
/* For the tests, which build skbs of every shape. */
const gfp_t RUST_CONST_HELPER_COMPOUND_PAGE = __GFP_COMP;

void rust_helper_skb_add_rx_frag(struct sk_buff *skb, struct page *page, int offset, int size)
{
	skb_add_rx_frag(skb, skb_shinfo(skb)->nr_frags, page, offset, size, size);
}

void rust_helper_skb_set_next(struct sk_buff *skb, struct sk_buff *next)
{
	skb->next = next;
}

void rust_helper_skb_set_unreadable(struct sk_buff *skb)
{
	skb->unreadable = true;
}

struct sk_buff *rust_helper_sk_last_received(struct sock *sk)
{
	return skb_peek_tail(&sk->sk_receive_queue);
}
#endif

void rust_helper_skb_orphan(struct sk_buff *skb)
{
	skb_orphan(skb);
}

void rust_helper_skb_set_destructor(struct sk_buff *skb, void (*destructor)(struct sk_buff *))
{
	skb->destructor = destructor;
}

void rust_helper_skb_set_psh(struct sk_buff *skb)
{
	tcp_hdr(skb)->psh = 1;
}

void rust_helper_skb_set_sender_cpu(struct sk_buff *skb, u32 cpu)
{
#ifdef CONFIG_XPS
	skb->sender_cpu = cpu + 1;
#endif
}

/* As early demux does. The skb must have no socket. */
void rust_helper_skb_set_receiver(struct sk_buff *skb, struct sock *sk)
{
	sock_hold(sk);
	skb->sk = sk;
	skb->destructor = sock_edemux;
}

void rust_helper_skb_dst_set_noref(struct sk_buff *skb, struct dst_entry *dst)
{
	skb_dst_set_noref(skb, dst);
}

bool rust_helper_xfrm_policy_check_in(struct sk_buff *skb, bool ipv6)
{
	return xfrm_policy_check(NULL, XFRM_POLICY_IN, skb, ipv6 ? AF_INET6 : AF_INET);
}

/* The steps of ip_local_deliver_finish() and ip6_input_finish() for a plain TCP segment. */
void rust_helper_skb_deliver_to_tcp(struct sk_buff *skb, unsigned int header_len, bool ipv6)
{
	if (skb_orphan_frags_rx(skb, GFP_ATOMIC))
		return kfree_skb_reason(skb, SKB_DROP_REASON_NOMEM);
	skb_clear_delivery_time(skb);
	__skb_pull(skb, header_len);
	skb_reset_transport_header(skb);
	memset(skb->cb, 0, sizeof(struct inet6_skb_parm));
	skb->skb_iif = skb->dev->ifindex;
	if (!ipv6) {
		IPCB(skb)->iif = skb->skb_iif;
		rcu_dereference(inet_protos[IPPROTO_TCP])->handler(skb);
		return;
	}
	IP6CB(skb)->iif = skb->skb_iif;
	skb_postpull_rcsum(skb, skb_network_header(skb), header_len);
	rcu_dereference(inet6_protos[IPPROTO_TCP])->handler(skb);
}

/* Leaves a packet as TCP hands it to IP. */
void rust_helper_skb_undo_ip_output(struct sk_buff *skb, unsigned int header_len)
{
	skb_orphan(skb);
	skb_scrub_packet(skb, false);
	__skb_pull(skb, header_len);
	skb_reset_transport_header(skb);
	skb_unset_mac_header(skb);
	memset(skb->cb, 0, sizeof(skb->cb));
	skb->dev = NULL;
}

/* As the second half of __ip_queue_xmit(), which would take these values from skb->sk. */
int rust_helper_ip_xmit(struct sk_buff *skb, struct sock *sender, __be32 saddr, __be32 daddr,
			u32 mark, u8 tos, bool may_fragment)
{
	struct net *net = sock_net(skb->sk);
	struct iphdr *iph = __skb_push(skb, sizeof(*iph));

	skb_reset_network_header(skb);
	*iph = (struct iphdr){
		.version = 4,
		.ihl = sizeof(*iph) / 4,
		.tos = tos,
		.frag_off = may_fragment || ip_mtu_locked(skb_dst(skb)) ? 0 : htons(IP_DF),
		.ttl = ip4_dst_hoplimit(skb_dst(skb)),
		.protocol = IPPROTO_TCP,
		.saddr = saddr,
		.daddr = daddr,
	};
	ip_select_ident_segs(net, skb, sender, skb_shinfo(skb)->gso_segs ?: 1);
	skb->priority = rt_tos2priority(tos);
	skb->mark = mark;
	return ip_local_out(net, skb->sk, skb);
}

/*
 * Finds the contiguous bytes at @offset of an skb's head and fragments, and returns their length.
 * Splicing cuts a large folio into a fragment for each page, so neighbours are joined again.
 */
unsigned int rust_helper_skb_run_at(const struct sk_buff *skb, unsigned int offset,
				    const u8 **data)
{
	const skb_frag_t *frag = skb_shinfo(skb)->frags, *end = frag + skb_shinfo(skb)->nr_frags;
	unsigned int len = skb_headlen(skb);

	BUILD_BUG_ON(IS_ENABLED(CONFIG_HIGHMEM));
	if (offset < len) {
		*data = skb->data + offset;
		return len - offset;
	}
	for (offset -= len; frag < end && offset >= skb_frag_size(frag); frag++)
		offset -= skb_frag_size(frag);
	if (frag == end || !skb_frags_readable(skb))
		return 0;

	*data = skb_frag_address(frag) + offset;
	len = skb_frag_size(frag) - offset;
	while (++frag < end && skb_frag_address(frag) == *data + len)
		len += skb_frag_size(frag);
	return len;
}
