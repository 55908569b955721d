// SPDX-License-Identifier: GPL-2.0
/* TCP sockets, and the pages that they send. */

#include <linux/cred.h>
#include <linux/jhash.h>
#include <linux/kernel_stat.h>
#include <linux/memcontrol.h>
#include <linux/sched/rt.h>
#include <linux/security.h>
#include <net/ipv6.h>
#include <net/tcp.h>

struct stream_budget {
	size_t spent;
	size_t granted;
	unsigned int softirq_runs;
};

/* Rust cannot define a per-CPU variable. */
struct stream_cpu {
	struct sock *locked;
	struct page_frag frags[2];
	struct stream_budget budget;
};

static DEFINE_PER_CPU(struct stream_cpu, stream_cpu);

struct stream_cpu *rust_helper_stream_this_cpu(void)
{
	return this_cpu_ptr(&stream_cpu);
}

void rust_helper_stream_put_pages(void)
{
	int cpu;

	for_each_possible_cpu(cpu) {
		struct page_frag *frags = per_cpu(stream_cpu, cpu).frags;

		for (int i = 0; i < ARRAY_SIZE(stream_cpu.frags); i++)
			if (frags[i].page)
				put_page(frags[i].page);
	}
}

bool rust_helper_irqs_off(void)
{
	return in_hardirq() || irqs_disabled();
}

bool rust_helper_need_resched(void)
{
	return need_resched();
}

bool rust_helper_softirq_delays_rt_task(void)
{
	return in_serving_softirq() && rt_or_dl_task(current);
}

/* How often this CPU has started the softirqs that receive packets and run BH workqueues. */
unsigned int rust_helper_data_softirq_runs(void)
{
	const unsigned int *runs = kstat_this_cpu->softirqs;

	return runs[HI_SOFTIRQ] + runs[NET_RX_SOFTIRQ] + runs[TASKLET_SOFTIRQ];
}

void rust_helper_frag_page_get(struct page *page)
{
	get_page(page);
}

void rust_helper_frag_page_put(struct page *page)
{
	put_page(page);
}

struct sock *rust_helper_inet_lookup(struct net *net, __be32 saddr, __be16 sport,
				     __be32 daddr, __be16 dport, int dif)
{
	return inet_lookup(net, NULL, 0, saddr, sport, daddr, dport, dif);
}

int rust_helper_sysctl_table_size(const struct ctl_table_header *header)
{
	return header->ctl_table_size;
}

/* The key by which a route names an algorithm. */
u32 rust_helper_tcp_ca_key(const char *name)
{
	return jhash(name, TCP_CA_NAME_MAX, strnlen(name, TCP_CA_NAME_MAX));
}

/* The kernel does not export snmp_fold_field(). */
u64 rust_helper_snmp_sum(void __percpu *mib, int field)
{
	u64 sum = 0;
	int cpu;

	for_each_possible_cpu(cpu)
		sum += snmp_get_cpu_field(mib, cpu, field);
	return sum;
}

#define SOCK_GETTER(type_t, name, value)			\
	type_t rust_helper_sk_##name(const struct sock *sk)	\
	{							\
		return value;					\
	}

SOCK_GETTER(bool, owned, READ_ONCE(sk->sk_lock.owned))
SOCK_GETTER(bool, got_fin, sock_flag(sk, SOCK_DONE))
SOCK_GETTER(bool, stream_memory_free, sk_stream_memory_free(sk))
SOCK_GETTER(bool, stream_is_writeable, sk_stream_is_writeable(sk))
SOCK_GETTER(struct sk_buff *, write_queue_tail, tcp_write_queue_tail(sk))
SOCK_GETTER(struct net *, net, sock_net(sk))
SOCK_GETTER(u8, tos, inet6_sk(sk) ? inet6_sk(sk)->tclass : READ_ONCE(inet_sk(sk)->tos))
SOCK_GETTER(bool, may_fragment, READ_ONCE(inet_sk(sk)->pmtudisc) == IP_PMTUDISC_DONT)
SOCK_GETTER(u16, local_port, READ_ONCE(sk->sk_num))
SOCK_GETTER(u32, orphan_retries, READ_ONCE(sock_net(sk)->ipv4.sysctl_tcp_orphan_retries))
SOCK_GETTER(u32, rto_by_rtt, __tcp_set_rto(tcp_sk(sk)))

#define SOCK_ACTION(name, action)			\
	void rust_helper_##name(struct sock *sk)	\
	{						\
		action;					\
	}

SOCK_ACTION(lock_sock, lock_sock(sk))
SOCK_ACTION(bh_lock_sock, bh_lock_sock(sk))
SOCK_ACTION(bh_unlock_sock, bh_unlock_sock(sk))
SOCK_ACTION(sk_callback_read_lock, read_lock_bh(&sk->sk_callback_lock))
SOCK_ACTION(sk_callback_read_unlock, read_unlock_bh(&sk->sk_callback_lock))
SOCK_ACTION(sk_callback_write_lock, write_lock_bh(&sk->sk_callback_lock))
SOCK_ACTION(sk_callback_write_unlock, write_unlock_bh(&sk->sk_callback_lock))
SOCK_ACTION(sk_set_ipv6only, sk->sk_ipv6only = true)
SOCK_ACTION(sk_set_reuseport, sk->sk_reuseport = true)
SOCK_ACTION(sk_set_transparent, inet_set_bit(TRANSPARENT, sk))
SOCK_ACTION(sk_set_freebind, inet_set_bit(FREEBIND, sk))
SOCK_ACTION(sk_clear_linger, sock_reset_flag(sk, SOCK_LINGER))
SOCK_ACTION(sk_set_nospace, set_bit(SOCK_NOSPACE, &sk->sk_socket->flags))
SOCK_ACTION(sk_clear_nospace, clear_bit(SOCK_NOSPACE, &sk->sk_socket->flags))

void rust_helper_sk_set_reuse(struct sock *sk, bool reuse)
{
	sk->sk_reuse = reuse ? SK_CAN_REUSE : SK_NO_REUSE;
}

void rust_helper_sk_unbind(struct sock *sk)
{
	lock_sock(sk);
	sk->sk_prot->put_port(sk);
	release_sock(sk);
}

/* The step of listen() that claims the port, without the one that attracts SYNs. */
int rust_helper_sk_get_port_as_listener(struct sock *sk)
{
	int err;

	WRITE_ONCE(sk->sk_state, TCP_LISTEN);
	err = sk->sk_prot->get_port(sk, inet_sk(sk)->inet_num);
	WRITE_ONCE(sk->sk_state, TCP_CLOSE);
	return err;
}

/* With the kernel's rights, so that any congestion control may be chosen. */
int rust_helper_sock_set_option(struct socket *sock, int level, int name, const void *value,
				unsigned int size)
{
	const struct cred *old = override_creds(kernel_cred());
	int err = sock->ops->setsockopt(sock, level, name, KERNEL_SOCKPTR((void *)value), size);

	revert_creds(old);
	return err;
}

int rust_helper_sk_security_check(struct sock *sk, struct sk_buff *skb)
{
	return security_sock_rcv_skb(sk, skb);
}

/* The payload in the receive queue that follows the first @offset bytes of @skb. */
u32 rust_helper_tcp_received_after(const struct sock *sk, const struct sk_buff *skb, u32 offset)
{
	return tcp_sk(sk)->rcv_nxt - sock_flag(sk, SOCK_DONE) - TCP_SKB_CB(skb)->seq - offset;
}

/* A segment can start with bytes that the one before has brought. */
struct sk_buff *rust_helper_tcp_next_received(struct sock *sk, struct sk_buff *skb, u32 *offset)
{
	struct sk_buff *next = skb_peek_next(skb, &sk->sk_receive_queue);

	*offset = next ? TCP_SKB_CB(skb)->end_seq - TCP_SKB_CB(next)->seq : 0;
	return next;
}

/* If this stops being so, tcp_epollin_ready() reports data whatever the low-water mark. */
bool rust_helper_tcp_can_await(const struct sock *sk, u32 missing)
{
	return !(sk->sk_shutdown & RCV_SHUTDOWN) && !tcp_rmem_pressure(sk) &&
	       tcp_receive_window(tcp_sk(sk)) > missing + inet_csk(sk)->icsk_ack.rcv_mss;
}

bool rust_helper_tcp_skb_can_collapse_to(const struct sk_buff *skb)
{
	return tcp_skb_can_collapse_to(skb);
}

void rust_helper_tcp_skb_set_eor(struct sk_buff *skb)
{
	TCP_SKB_CB(skb)->eor = 1;
}

void rust_helper_tcp_set_nonagle(struct sock *sk, unsigned int flags)
{
	tcp_sk(sk)->nonagle = flags;
}

void rust_helper_tcp_expire_timer(struct sock *sk, unsigned int which)
{
	tcp_reset_xmit_timer(sk, which, 0, false);
}

const u32 RUST_CONST_HELPER_TCP_FIRST_RTO = TCP_TIMEOUT_INIT;
const unsigned int RUST_CONST_HELPER_SEND_OWN_PAGES =
	MSG_DONTWAIT | MSG_NOSIGNAL | MSG_SPLICE_PAGES | MSG_NO_SHARED_FRAGS;
const size_t RUST_CONST_HELPER_GSO_PAYLOAD = GSO_LEGACY_MAX_SIZE - 1 - MAX_TCP_HEADER;

void rust_helper_tcp_delay_ack(struct sock *sk)
{
	inet_csk(sk)->icsk_ack.pending &= ~ICSK_ACK_PUSHED;
}

/*
 * A sender needs each ACK in slow start, after a loss, and after a mark of ECN. DCTCP
 * has to know that one is due, as it tells the sender which bytes were marked.
 */
bool rust_helper_tcp_withhold_ack(struct sock *sk)
{
	struct inet_connection_sock *icsk = inet_csk(sk);

	if (icsk->icsk_ack.pending & ICSK_ACK_NOW || tcp_ca_needs_ecn(sk) ||
	    !RB_EMPTY_ROOT(&tcp_sk(sk)->out_of_order_queue) ||
	    (icsk->icsk_ack.quick && !inet_csk_in_pingpong_mode(sk)))
		return false;
	icsk->icsk_ack.pending &= ~(ICSK_ACK_SCHED | ICSK_ACK_PUSHED | ICSK_ACK_PUSHED2);
	return true;
}

/* Version 1 of cgroups has a limit of its own for sockets, which holds in any context. */
#define sockets_count_as_memory() \
	(mem_cgroup_sockets_enabled && cgroup_subsys_on_dfl(memory_cgrp_subsys))

ssize_t rust_helper_sk_cgroup_margin(const struct sock *sk)
{
	long pages = PAGE_COUNTER_MAX;
#ifdef CONFIG_MEMCG
	struct mem_cgroup *memcg = sockets_count_as_memory() ? mem_cgroup_from_sk(sk) : NULL;

	for (; memcg; memcg = parent_mem_cgroup(memcg)) {
		long limit = READ_ONCE(memcg->memory.max);

		if (limit != PAGE_COUNTER_MAX)
			pages = min(pages, limit - (long)page_counter_read(&memcg->memory));
	}
#endif
	return pages * (long)PAGE_SIZE;
}

/*
 * As __inet_accept(), whose parts are not exported. The cgroup will be credited with what the
 * queues hold already. So that is charged again, to TCP and the cgroup, and TCP is paid back.
 *
 * The cgroup is that of @model, or of the current task if there is none.
 */
bool rust_helper_sk_charge_to(struct sock *sk, const struct sock *model)
{
#ifdef CONFIG_MEMCG
	int held = sk->sk_forward_alloc + sk_rmem_alloc_get(sk) + sk->sk_wmem_queued;
	struct mem_cgroup *memcg;
	bool charged;

	if (!sockets_count_as_memory() || !in_task() || sk->sk_memcg)
		return true;
	memcg = model ? model->sk_memcg : get_mem_cgroup_from_mm(current->mm);
	if (!memcg || mem_cgroup_is_root(memcg))
		return true;
	if (model)
		css_get(&memcg->css);

	held = PAGE_ALIGN(held);
	sk->sk_memcg = memcg;
	if (!held)
		return true;
	charged = __sk_mem_schedule(sk, held, SK_MEM_RECV);
	sk->sk_memcg = NULL;
	if (!charged) {
		mem_cgroup_put(memcg);
		return false;
	}
	__sk_mem_reclaim(sk, held);
	sk->sk_memcg = memcg;
#endif
	return true;
}
