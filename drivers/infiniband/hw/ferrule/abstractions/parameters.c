// SPDX-License-Identifier: GPL-2.0
/* Module parameters. Those that Rust declares cannot be changed in sysfs. */

#include <linux/module.h>

#include "parameters.h"

struct iw_ferrule_parameters iw_ferrule_parameters = {
	.mpa_rev = 2,
	.mpa_timeout_ms = 10000,
	.rtr = 3,
	.crc = true,
	.peer_to_peer = true,
};

#define bounded_param(name, min, max)						\
	static int set_##name(const char *text, const struct kernel_param *kp)	\
	{									\
		return param_set_uint_minmax(text, kp, min, max);		\
	}									\
	module_param_call(name, set_##name, param_get_uint,			\
			  &iw_ferrule_parameters.name, 0644)

bounded_param(mpa_rev, 1, 2);
MODULE_PARM_DESC(mpa_rev, "MPA revision to connect with: 1 or 2 (default)");

bounded_param(mpa_timeout_ms, 1, 3600000);
MODULE_PARM_DESC(mpa_timeout_ms, "Wait for the peer in set-up and close (default 10000)");

bounded_param(rtr, 1, 3);
MODULE_PARM_DESC(rtr, "Ready-to-receive messages to offer: 1 Write, 2 Read, 3 both (default)");

module_param_named(crc, iw_ferrule_parameters.crc, bool, 0644);
MODULE_PARM_DESC(crc, "Ask for the MPA CRC (default on)");

module_param_named(peer_to_peer, iw_ferrule_parameters.peer_to_peer, bool, 0644);
MODULE_PARM_DESC(peer_to_peer, "Connect in peer-to-peer mode (default on)");
