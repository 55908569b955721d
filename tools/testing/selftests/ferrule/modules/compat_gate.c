// SPDX-License-Identifier: GPL-2.0
/* Holds up the removal of RDMA devices from one network namespace's sysfs. */
#include <linux/delay.h>
#include <linux/module.h>
#include <net/net_namespace.h>
#include <rdma/ib_verbs.h>

/* The namespace's inode number. Zero opens the gate. */
static unsigned int netns;
static bool reached;
module_param(netns, uint, 0644);
module_param(reached, bool, 0444);

static void gate_remove_dev(struct device *dev)
{
	struct ib_core_device *core = container_of(dev, struct ib_core_device, dev);

	if (read_pnet(&core->rdma_net)->ns.inum != READ_ONCE(netns))
		return;
	WRITE_ONCE(reached, true);
	while (READ_ONCE(netns))
		msleep(20);
}

static struct class_interface gate = {
	.remove_dev = gate_remove_dev,
};

/* ib_core does not export its class, but each device points to it. */
static int learn_class(struct ib_device *device)
{
	gate.class = device->dev.class;
	return 0;
}

static struct ib_client client = {
	.name = "compat_gate",
	.add = learn_class,
};

static int __init gate_init(void)
{
	int ret = ib_register_client(&client);

	if (ret)
		return ret;
	ib_unregister_client(&client);
	return class_interface_register(&gate);
}
module_init(gate_init);

static void __exit gate_exit(void)
{
	class_interface_unregister(&gate);
}
module_exit(gate_exit);

MODULE_DESCRIPTION("A gate in the removal of RDMA compat devices, for tests");
MODULE_LICENSE("GPL");
