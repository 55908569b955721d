// SPDX-License-Identifier: GPL-2.0
/* Holds up the clean-up of dead network namespaces, before it removes their devices. */
#include <linux/delay.h>
#include <linux/module.h>
#include <net/net_namespace.h>

static bool closed, reached;
module_param(closed, bool, 0644);
module_param(reached, bool, 0444);

static void gate_pre_exit(struct net *net)
{
	while (READ_ONCE(closed)) {
		WRITE_ONCE(reached, true);
		msleep(20);
	}
}

static struct pernet_operations gate_ops = {
	.pre_exit = gate_pre_exit,
};

static int __init gate_init(void)
{
	return register_pernet_subsys(&gate_ops);
}
module_init(gate_init);

static void __exit gate_exit(void)
{
	unregister_pernet_subsys(&gate_ops);
}
module_exit(gate_exit);

MODULE_DESCRIPTION("A gate in the clean-up of network namespaces, for tests");
MODULE_LICENSE("GPL");
