/* SPDX-License-Identifier: GPL-2.0 */
#ifndef IW_FERRULE_PARAMETERS_H
#define IW_FERRULE_PARAMETERS_H

#include <linux/types.h>

struct iw_ferrule_parameters {
	unsigned int mpa_rev;
	unsigned int mpa_timeout_ms;
	unsigned int rtr;
	bool crc;
	bool peer_to_peer;
};

extern struct iw_ferrule_parameters iw_ferrule_parameters;

#endif
