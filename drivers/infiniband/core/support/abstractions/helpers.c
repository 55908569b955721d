// SPDX-License-Identifier: GPL-2.0
/* Inline functions and macros, as functions that Rust can call. */

#include <linux/debugfs.h>
#include <linux/jiffies.h>
#include <linux/rhashtable.h>
#include <linux/seq_file.h>
#include <linux/spinlock.h>
#include <linux/workqueue.h>

#include "helpers/netdevice.c"
#include "helpers/netfilter.c"
#include "helpers/route.c"
#include "helpers/skb.c"
#include "helpers/tcp.c"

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

int rust_helper_rhashtable_replace_fast(struct rhashtable *ht,
					struct rhash_head *old,
					struct rhash_head *new)
{
	return rhashtable_replace_fast(ht, old, new, ht->p);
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

int rust_helper_debugfs_set_name(struct dentry *dentry, const char *name)
{
	return debugfs_change_name(dentry, "%s", name);
}

void rust_helper_debugfs_remove_recursive(struct dentry *dentry)
{
	debugfs_remove_recursive(dentry);
}
