// SPDX-License-Identifier: GPL-2.0
/* Inline functions, macros and bit fields, as functions that Rust can call. */

#include <linux/if_arp.h>
#include <linux/if_vlan.h>
#include <linux/inetdevice.h>
#include <linux/netdevice.h>
#include <linux/sched/signal.h>
#include <linux/skbuff.h>
#include <net/inet6_hashtables.h>
#include <net/ipv6.h>
#include <net/l3mdev.h>
#include <net/route.h>
#include <net/tcp.h>

#include "trace.h"

/* Tracing */

bool rust_helper_trace_ferrule_cpl_enabled(void)
{
	return trace_ferrule_cpl_enabled();
}

void rust_helper_trace_ferrule_cpl(const char *adapter, u8 opcode, u32 id,
				   const char *text)
{
	trace_ferrule_cpl(adapter, opcode, id, text);
}

/* Per-CPU state, used with softirqs off */

struct ferrule_cpu {
	struct sock *locked;
	struct page_frag frag;
};

static DEFINE_PER_CPU(struct ferrule_cpu, ferrule_cpu);

struct ferrule_cpu *rust_helper_ferrule_this_cpu(void)
{
	return this_cpu_ptr(&ferrule_cpu);
}

void rust_helper_ferrule_visit_cpus(void (*visit)(struct ferrule_cpu *))
{
	int cpu;

	for_each_possible_cpu(cpu)
		visit(per_cpu_ptr(&ferrule_cpu, cpu));
}

bool rust_helper_ferrule_irqs_off(void)
{
	return in_hardirq() || irqs_disabled();
}

void rust_helper_ferrule_bh_disable(void)
{
	local_bh_disable();
}

void rust_helper_ferrule_bh_enable(void)
{
	local_bh_enable();
}

/* Pages */

void rust_helper_ferrule_get_page(struct page *page)
{
	get_page(page);
}

void rust_helper_ferrule_put_page(struct page *page)
{
	put_page(page);
}

u8 *rust_helper_ferrule_page_address(struct page *page)
{
	return page_address(page);
}

/* Packets */

struct sk_buff *rust_helper_skb_share_check(struct sk_buff *skb)
{
	return skb_share_check(skb, GFP_ATOMIC);
}

void rust_helper_kfree_skb(struct sk_buff *skb)
{
	kfree_skb(skb);
}

bool rust_helper_skb_is_for_host(const struct sk_buff *skb)
{
	return skb->pkt_type == PACKET_HOST;
}

u16 rust_helper_skb_ethertype(const struct sk_buff *skb)
{
	return ntohs(skb->protocol);
}

u16 rust_helper_skb_vlan_id(const struct sk_buff *skb)
{
	return skb_vlan_tag_present(skb) ? skb_vlan_tag_get_id(skb) : 0;
}

bool rust_helper_skb_get_dst_pending_confirm(const struct sk_buff *skb)
{
	return skb_get_dst_pending_confirm(skb);
}

bool rust_helper_skb_sender_timed_out(const struct sk_buff *skb)
{
	return skb->sk && sk_fullsock(skb->sk) && sk_is_tcp(skb->sk) &&
	       READ_ONCE(inet_csk(skb->sk)->icsk_retransmits);
}

void rust_helper_skb_move_to(struct sk_buff *skb, struct net_device *dev)
{
	__vlan_hwaccel_clear_tag(skb);
	skb_scrub_packet(skb, true);
	skb->dev = dev;
}

void rust_helper_skb_orphan(struct sk_buff *skb)
{
	skb_orphan(skb);
}

int rust_helper_skb_cow_link_header(struct sk_buff *skb,
				    const struct net_device *dev)
{
	return skb_cow_head(skb, LL_RESERVED_SPACE(dev));
}

int rust_helper_dev_hard_header(struct sk_buff *skb, struct net_device *dev,
				const u8 *to, const u8 *from)
{
	return dev_hard_header(skb, dev, ntohs(skb->protocol), to, from,
			       skb->len);
}

int rust_helper_dev_queue_xmit(struct sk_buff *skb)
{
	return dev_queue_xmit(skb);
}

int rust_helper_skb_output_by(struct sk_buff *skb, struct net *net,
			      struct dst_entry *dst)
{
	skb_orphan(skb);
	skb_scrub_packet(skb, true);
	memset(skb->cb, 0, sizeof(skb->cb));
	skb_dst_set(skb, dst);
	return dst_output(net, NULL, skb);
}

bool rust_helper_current_is_killed(void)
{
	return fatal_signal_pending(current);
}

/* The host's devices, routes and sockets */

bool rust_helper_netif_is_lag_master(const struct net_device *dev)
{
	return netif_is_lag_master(dev);
}

bool rust_helper_netif_is_any_bridge_port(const struct net_device *dev)
{
	return netif_is_any_bridge_port(dev);
}

bool rust_helper_is_vlan_dev(const struct net_device *dev)
{
	return is_vlan_dev(dev);
}

u16 rust_helper_vlan_dev_vlan_id(const struct net_device *dev)
{
	return vlan_dev_vlan_id(dev);
}

int rust_helper_l3mdev_master_ifindex_rcu(const struct net_device *dev)
{
	return l3mdev_master_ifindex_rcu(dev);
}

struct in_ifaddr *rust_helper_in_dev_first_ifa_rcu(const struct net_device *dev)
{
	struct in_device *in_dev = __in_dev_get_rcu(dev);

	return in_dev ? rcu_dereference(in_dev->ifa_list) : NULL;
}

struct in_ifaddr *rust_helper_in_dev_next_ifa_rcu(const struct in_ifaddr *ifa)
{
	return rcu_dereference(ifa->ifa_next);
}

struct dst_entry *rust_helper_tcp_route4(struct net *net, int oif,
					 __be32 saddr, __be16 sport,
					 __be32 daddr, __be16 dport)
{
	struct flowi4 fl4;

	return (struct dst_entry *)ip_route_output_ports(net, &fl4, NULL, daddr,
							 saddr, dport, sport,
							 IPPROTO_TCP, 0, oif);
}

struct dst_entry *rust_helper_tcp_route6(struct net *net, int oif,
					 const struct in6_addr *saddr, __be16 sport,
					 const struct in6_addr *daddr, __be16 dport)
{
	struct flowi6 fl6 = {
		.flowi6_oif = oif,
		.flowi6_proto = IPPROTO_TCP,
		.saddr = *saddr,
		.daddr = *daddr,
		.fl6_sport = sport,
		.fl6_dport = dport,
	};

	return ip6_dst_lookup_flow(net, NULL, &fl6, NULL);
}

struct net_device *rust_helper_dst_dev_rcu(const struct dst_entry *dst)
{
	return dst_dev_rcu(dst);
}

bool rust_helper_dst_has_xfrm(const struct dst_entry *dst)
{
	return dst_xfrm(dst);
}

struct sock *rust_helper_tcp_lookup4(struct net *net, int dif,
				     __be32 saddr, __be16 sport,
				     __be32 daddr, __be16 dport)
{
	return inet_lookup(net, NULL, 0, saddr, sport, daddr, dport, dif);
}

struct sock *rust_helper_tcp_lookup6(struct net *net, int dif,
				     const struct in6_addr *saddr, __be16 sport,
				     const struct in6_addr *daddr, __be16 dport)
{
	return inet6_lookup(net, NULL, 0, saddr, sport, daddr, dport, dif);
}

bool rust_helper_inet_port_requires_bind_service(struct net *net, u16 port)
{
	return inet_port_requires_bind_service(net, port);
}

bool rust_helper_net_bind_capable(struct net *net)
{
	return ns_capable(net->user_ns, CAP_NET_BIND_SERVICE);
}

/* The engine's namespace and device */

void rust_helper_ferrule_engine_setup(struct net_device *dev)
{
	/* IPv6 gives a device of this type no address. */
	dev->type = ARPHRD_VOID;
	dev->flags = IFF_POINTOPOINT | IFF_NOARP;
	dev->priv_flags |= IFF_NO_QUEUE;
	dev->lltx = true;
	dev->netns_immutable = true;
	dev->features = NETIF_F_SG | NETIF_F_FRAGLIST | NETIF_F_HW_CSUM |
			NETIF_F_HIGHDMA | NETIF_F_GSO_SOFTWARE;
	dev->mtu = ETH_DATA_LEN;
	dev->min_mtu = IPV6_MIN_MTU;
	dev->max_mtu = ETH_MAX_MTU;
}

void rust_helper_ferrule_engine_tune(struct net *net, int max_time_wait)
{
	/* The host's own rule is applied when the port is reserved. */
	net->ipv4.sysctl_ip_prot_sock = 0;
	net->ipv4.sysctl_tcp_slow_start_after_idle = 0;
	net->ipv4.sysctl_tcp_nometrics_save = 1;
	/* A client may come straight back from the same port. */
	net->ipv4.sysctl_tcp_tw_reuse = 1;
	net->ipv4.sysctl_tcp_tw_reuse_delay = 1;
	net->ipv4.tcp_death_row.sysctl_max_tw_buckets = max_time_wait;
}

void rust_helper_dev_net_set(struct net_device *dev, struct net *net)
{
	dev_net_set(dev, net);
}

void *rust_helper_netdev_priv(const struct net_device *dev)
{
	return netdev_priv(dev);
}

u64 rust_helper_tcp_mib_sum(struct net *net, int field)
{
	u64 sum = 0;
	int cpu;

	for_each_possible_cpu(cpu)
		sum += snmp_get_cpu_field(net->mib.tcp_statistics, cpu, field);
	return sum;
}

u64 rust_helper_net_mib_sum(struct net *net, int field)
{
	u64 sum = 0;
	int cpu;

	for_each_possible_cpu(cpu)
		sum += snmp_get_cpu_field(net->mib.net_statistics, cpu, field);
	return sum;
}

const int RUST_CONST_HELPER_MIB_IN_SEGS = TCP_MIB_INSEGS;
const int RUST_CONST_HELPER_MIB_OUT_SEGS = TCP_MIB_OUTSEGS;
const int RUST_CONST_HELPER_MIB_RETRANS_SEGS = TCP_MIB_RETRANSSEGS;
const int RUST_CONST_HELPER_MIB_SYN_COOKIES = LINUX_MIB_SYNCOOKIESSENT;
const int RUST_CONST_HELPER_MIB_LISTEN_DROPS = LINUX_MIB_LISTENDROPS;
const int RUST_CONST_HELPER_MIB_TIME_WAIT_OVERFLOW = LINUX_MIB_TCPTIMEWAITOVERFLOW;

/*
 * Sockets. bindgen does not see into the socket's lock, so it can misplace
 * the fields after it: they are reached only from here.
 */

#define SOCK_GETTER(name, field)				\
	u32 rust_helper_sk_##name(const struct sock *sk)	\
	{							\
		return READ_ONCE(field);			\
	}

SOCK_GETTER(state, sk->sk_state)
SOCK_GETTER(copied_seq, tcp_sk(sk)->copied_seq)
SOCK_GETTER(rcv_nxt, tcp_sk(sk)->rcv_nxt)
SOCK_GETTER(snd_una, tcp_sk(sk)->snd_una)
SOCK_GETTER(snd_nxt, tcp_sk(sk)->snd_nxt)
SOCK_GETTER(write_seq, tcp_sk(sk)->write_seq)
SOCK_GETTER(packets_out, tcp_sk(sk)->packets_out)
SOCK_GETTER(mss, tcp_sk(sk)->mss_cache)
SOCK_GETTER(srtt, tcp_sk(sk)->srtt_us)
SOCK_GETTER(cwnd, tcp_sk(sk)->snd_cwnd)
SOCK_GETTER(total_retrans, tcp_sk(sk)->total_retrans)

int rust_helper_sk_error(const struct sock *sk)
{
	return READ_ONCE(sk->sk_err);
}

int rust_helper_sk_queued(const struct sock *sk)
{
	return READ_ONCE(sk->sk_wmem_queued);
}

bool rust_helper_sk_owned(const struct sock *sk)
{
	return READ_ONCE(sk->sk_lock.owned);
}

bool rust_helper_sk_has_socket(const struct sock *sk)
{
	return READ_ONCE(sk->sk_socket);
}

void *rust_helper_sk_user_data(const struct sock *sk)
{
	return READ_ONCE(sk->sk_user_data);
}

u16 rust_helper_sk_mss_clamp(const struct sock *sk)
{
	return READ_ONCE(tcp_sk(sk)->rx_opt.mss_clamp);
}

bool rust_helper_sk_is_tcp(const struct sock *sk)
{
	return sk_is_tcp(sk);
}

void rust_helper_sk_set_user_data(struct sock *sk, const void *data)
{
	sk->sk_user_data = (void *)data;
}

void rust_helper_sk_set_data_ready(struct sock *sk, void (*call)(struct sock *))
{
	WRITE_ONCE(sk->sk_data_ready, call);
}

void rust_helper_sk_set_write_space(struct sock *sk, void (*call)(struct sock *))
{
	WRITE_ONCE(sk->sk_write_space, call);
}

void rust_helper_sk_set_state_change(struct sock *sk, void (*call)(struct sock *))
{
	WRITE_ONCE(sk->sk_state_change, call);
}

void rust_helper_sk_set_mss_clamp(struct sock *sk, u16 mss)
{
	struct inet_connection_sock *icsk = inet_csk(sk);

	WRITE_ONCE(tcp_sk(sk)->rx_opt.mss_clamp, mss);
	/* FPDUs are cut to the cached MSS before TCP would work it out again. */
	icsk->icsk_sync_mss(sk, icsk->icsk_pmtu_cookie);
}

void rust_helper_sock_hold(struct sock *sk)
{
	sock_hold(sk);
}

void rust_helper_sock_put(struct sock *sk)
{
	sock_put(sk);
}

void rust_helper_lock_sock(struct sock *sk)
{
	lock_sock(sk);
}

void rust_helper_bh_lock_sock(struct sock *sk)
{
	bh_lock_sock(sk);
}

void rust_helper_bh_unlock_sock(struct sock *sk)
{
	bh_unlock_sock(sk);
}

void rust_helper_sk_callback_read_lock(struct sock *sk)
{
	read_lock_bh(&sk->sk_callback_lock);
}

void rust_helper_sk_callback_read_unlock(struct sock *sk)
{
	read_unlock_bh(&sk->sk_callback_lock);
}

void rust_helper_sk_callback_write_lock(struct sock *sk)
{
	write_lock_bh(&sk->sk_callback_lock);
}

void rust_helper_sk_callback_write_unlock(struct sock *sk)
{
	write_unlock_bh(&sk->sk_callback_lock);
}

void rust_helper_sk_set_ipv6only(struct sock *sk)
{
	sk->sk_ipv6only = true;
}

/* SO_REUSEPORT, under an owner that no user's socket can have. */
void rust_helper_sk_share_port_in_kernel(struct sock *sk)
{
	sk->sk_reuseport = true;
	sk->sk_uid = INVALID_UID;
}

void rust_helper_sk_set_transparent(struct sock *sk)
{
	inet_set_bit(TRANSPARENT, sk);
}

void rust_helper_sk_set_tclass(struct sock *sk, u8 tclass)
{
	inet6_sk(sk)->tclass = tclass & ~INET_ECN_MASK;
}

void rust_helper_sk_set_atomic(struct sock *sk)
{
	sk->sk_allocation = GFP_ATOMIC | __GFP_NOWARN;
	sk->sk_use_task_frag = false;
}

bool rust_helper_sk_stream_memory_free(const struct sock *sk)
{
	return sk_stream_memory_free(sk);
}

bool rust_helper_sk_stream_is_writeable(const struct sock *sk)
{
	return sk_stream_is_writeable(sk);
}

void rust_helper_sk_clear_nospace(struct sock *sk)
{
	clear_bit(SOCK_NOSPACE, &sk->sk_socket->flags);
}

bool rust_helper_sk_got_fin(const struct sock *sk)
{
	return sock_flag(sk, SOCK_DONE);
}

void rust_helper_tcp_forget_backoff(struct sock *sk)
{
	struct tcp_sock *tp = tcp_sk(sk);

	inet_csk(sk)->icsk_backoff = 0;
	inet_csk(sk)->icsk_rto = tp->srtt_us ? __tcp_set_rto(tp) : TCP_TIMEOUT_INIT;
}

void rust_helper_tcp_expire_rto(struct sock *sk)
{
	tcp_reset_xmit_timer(sk, ICSK_TIME_RETRANS, 0, false);
}

const unsigned int RUST_CONST_HELPER_SEND_BY_COPY = MSG_DONTWAIT | MSG_NOSIGNAL;
const unsigned int RUST_CONST_HELPER_SEND_OWN_PAGES =
	MSG_DONTWAIT | MSG_NOSIGNAL | MSG_SPLICE_PAGES | MSG_NO_SHARED_FRAGS;
const size_t RUST_CONST_HELPER_GSO_PAYLOAD = GSO_LEGACY_MAX_SIZE - 1 - MAX_TCP_HEADER;
