// SPDX-License-Identifier: GPL-2.0
/* Inline functions and macros, as functions that Rust can call. */

#include <linux/mm.h>
#include <linux/module.h>
#include <linux/scatterlist.h>
#include <linux/spinlock.h>
#include <linux/vmalloc.h>
#include <net/addrconf.h>
#include <net/netlink.h>
#include <rdma/ib_umem.h>
#include <rdma/ib_verbs.h>
#include <rdma/uverbs_ioctl.h>

#include "parameters.h"
#include "trace.h"

struct module *rust_helper_this_module(void)
{
	return THIS_MODULE;
}

unsigned int rust_helper_mpa_rev(void)
{
	return READ_ONCE(iw_ferrule_parameters.mpa_rev);
}

unsigned int rust_helper_mpa_timeout_ms(void)
{
	return READ_ONCE(iw_ferrule_parameters.mpa_timeout_ms);
}

unsigned int rust_helper_mpa_rtr(void)
{
	return READ_ONCE(iw_ferrule_parameters.rtr);
}

bool rust_helper_mpa_crc(void)
{
	return READ_ONCE(iw_ferrule_parameters.crc);
}

bool rust_helper_mpa_peer_to_peer(void)
{
	return READ_ONCE(iw_ferrule_parameters.peer_to_peer);
}

void rust_helper_trace_state(const char *device, u32 tid, const char *from, const char *to)
{
	trace_iw_ferrule_state(device, tid, from, to);
}

void rust_helper_rwlock_init(rwlock_t *lock)
{
	rwlock_init(lock);
}

void rust_helper_read_lock(rwlock_t *lock)
{
	read_lock(lock);
}

void rust_helper_read_unlock(rwlock_t *lock)
{
	read_unlock(lock);
}

void rust_helper_write_lock(rwlock_t *lock)
{
	write_lock(lock);
}

void rust_helper_write_unlock(rwlock_t *lock)
{
	write_unlock(lock);
}

void *rust_helper_kvzalloc_kernel(size_t size)
{
	return kvzalloc(size, GFP_KERNEL);
}

unsigned long rust_helper_totalram_pages(void)
{
	return totalram_pages();
}

void *rust_helper_vzalloc_account(unsigned long size)
{
	return __vmalloc(size, GFP_KERNEL_ACCOUNT | __GFP_ZERO | __GFP_NOWARN);
}

struct ib_umem *rust_helper_ib_umem_get_va(struct ib_device *device, unsigned long addr,
					   size_t size, int access)
{
	return ib_umem_get_va(device, addr, size, access);
}

void *rust_helper_sg_page_iter_address(struct sg_page_iter *iter)
{
	return page_address(sg_page_iter_page(iter));
}

struct ib_ucontext *rust_helper_udata_context(struct ib_udata *udata)
{
	return rdma_udata_to_uverbs_attr_bundle(udata)->context;
}

struct ib_udata *rust_helper_bundle_udata(struct uverbs_attr_bundle *attrs)
{
	return &attrs->driver_udata;
}

int rust_helper_respond_udata(struct ib_udata *udata, const void *src, size_t len)
{
	return _ib_respond_udata(udata, src, len);
}

bool rust_helper_ib_device_try_get(struct ib_device *device)
{
	return ib_device_try_get(device);
}

struct device *rust_helper_ib_device_dev(struct ib_device *device)
{
	return &device->dev;
}

void rust_helper_netdev_release(struct net_device *dev)
{
	dev_put(dev);
}

void rust_helper_addrconf_addr_eui48(u8 *eui, const u8 *mac)
{
	addrconf_addr_eui48(eui, mac);
}

unsigned int rust_helper_num_possible_cpus(void)
{
	return num_possible_cpus();
}

struct nlattr *rust_helper_nla_nest_start_noflag(struct sk_buff *skb, int type)
{
	return nla_nest_start_noflag(skb, type);
}

void rust_helper_nla_nest_end(struct sk_buff *skb, struct nlattr *start)
{
	nla_nest_end(skb, start);
}
