// SPDX-License-Identifier: GPL-2.0
/* Inline functions and macros, as functions that Rust can call. */

#include <linux/debugfs.h>
#include <linux/ipv6.h>
#include <linux/jiffies.h>
#include <linux/netdevice.h>
#include <linux/rhashtable.h>
#include <linux/seq_file.h>
#include <linux/spinlock.h>
#include <linux/workqueue.h>
#include <net/net_namespace.h>

void rust_helper_spin_lock_bh(spinlock_t *lock)
{
	spin_lock_bh(lock);
}

void rust_helper_spin_unlock_bh(spinlock_t *lock)
{
	spin_unlock_bh(lock);
}

int rust_helper_spin_trylock_bh(spinlock_t *lock)
{
	return spin_trylock_bh(lock);
}

void rust_helper_local_bh_disable(void)
{
	local_bh_disable();
}

void rust_helper_local_bh_enable(void)
{
	local_bh_enable();
}

u64 rust_helper_get_jiffies_64(void)
{
	return get_jiffies_64();
}

int rust_helper_rhashtable_init(struct rhashtable *ht,
				const struct rhashtable_params *params)
{
	return rhashtable_init(ht, params);
}

void *rust_helper_rhashtable_lookup(struct rhashtable *ht, const void *key)
{
	return rhashtable_lookup(ht, key, ht->p);
}

int rust_helper_rhashtable_lookup_insert_fast(struct rhashtable *ht,
					      struct rhash_head *obj)
{
	return rhashtable_lookup_insert_fast(ht, obj, ht->p);
}

int rust_helper_rhashtable_remove_fast(struct rhashtable *ht,
				       struct rhash_head *obj)
{
	return rhashtable_remove_fast(ht, obj, ht->p);
}

struct workqueue_struct *rust_helper_alloc_workqueue(const char *name,
						     unsigned int flags,
						     int max_active)
{
	return alloc_workqueue("%s", flags, max_active, name);
}

bool rust_helper_queue_delayed_work(struct workqueue_struct *wq,
				    struct delayed_work *dwork,
				    unsigned long delay)
{
	return queue_delayed_work(wq, dwork, delay);
}

void rust_helper_dev_hold(struct net_device *dev)
{
	dev_hold(dev);
}

void rust_helper_dev_put(struct net_device *dev)
{
	dev_put(dev);
}

struct net *rust_helper_dev_net_rcu(const struct net_device *dev)
{
	return dev_net_rcu(dev);
}

struct net *rust_helper_maybe_get_net(struct net *net)
{
	return maybe_get_net(net);
}

void rust_helper_put_net(struct net *net)
{
	put_net(net);
}

bool rust_helper_netif_running(const struct net_device *dev)
{
	return netif_running(dev);
}

bool rust_helper_ipv6_mod_enabled(void)
{
	return ipv6_mod_enabled();
}

bool rust_helper_netif_is_registered(const struct net_device *dev)
{
	return READ_ONCE(dev->reg_state) == NETREG_REGISTERED;
}

bool rust_helper_netif_carrier_ok(const struct net_device *dev)
{
	return netif_carrier_ok(dev);
}

struct dentry *rust_helper_debugfs_create_table(const char *name,
						struct dentry *parent,
						void *data,
						const struct file_operations *fops)
{
	return debugfs_create_file(name, 0400, parent, data, fops);
}

struct dentry *rust_helper_debugfs_create_folder(const char *name,
						 struct dentry *parent)
{
	return debugfs_create_dir(name, parent);
}

void rust_helper_debugfs_remove_recursive(struct dentry *dentry)
{
	debugfs_remove_recursive(dentry);
}
