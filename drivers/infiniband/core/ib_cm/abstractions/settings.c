// SPDX-License-Identifier: GPL-2.0
/* What the module shows in sysfs, which Rust cannot declare yet. */

#include <linux/moduleparam.h>
#include <rdma/ib_sysfs.h>

#include "settings.h"

static unsigned int max_half_open = 16384;
module_param(max_half_open, uint, 0644);
MODULE_PARM_DESC(max_half_open, "Most requests per listener whose handshake is not over");

u32 ib_cm_max_half_open(void)
{
	return READ_ONCE(max_half_open);
}

struct counter_file {
	struct ib_port_attribute file;
	u8 group;
	u8 kind;
};

static ssize_t show(struct ib_device *device, u32 port,
		    struct ib_port_attribute *file, char *page)
{
	struct counter_file *counter = container_of(file, struct counter_file, file);

	return sysfs_emit(page, "%llu\n",
			  ib_cm_read_port_counter(device, port, counter->group, counter->kind));
}

#define COUNTER(_name, _group, _kind) \
	(&(&(struct counter_file){ __ATTR(_name, 0444, show, NULL), _group, _kind })->file.attr)

/* The numbers are those of Group and Kind in Rust. */
#define GROUP(_name, _group) (&(const struct attribute_group){	\
	.name = _name,						\
	.attrs = (struct attribute *[]){			\
		COUNTER(req, _group, 0),			\
		COUNTER(mra, _group, 1),			\
		COUNTER(rej, _group, 2),			\
		COUNTER(rep, _group, 3),			\
		COUNTER(rtu, _group, 4),			\
		COUNTER(dreq, _group, 5),			\
		COUNTER(drep, _group, 6),			\
		COUNTER(sidr_req, _group, 7),			\
		COUNTER(sidr_rep, _group, 8),			\
		COUNTER(lap, _group, 9),			\
		COUNTER(apr, _group, 10),			\
		NULL,						\
	},							\
})

static const struct attribute_group *groups[] = {
	GROUP("cm_tx_msgs", 0),
	GROUP("cm_tx_retries", 1),
	GROUP("cm_rx_msgs", 2),
	GROUP("cm_rx_duplicates", 3),
	NULL,
};

int ib_cm_add_port_counters(struct ib_device *device, u32 port)
{
	return ib_port_register_client_groups(device, port, groups);
}

void ib_cm_remove_port_counters(struct ib_device *device, u32 port)
{
	ib_port_unregister_client_groups(device, port, groups);
}
