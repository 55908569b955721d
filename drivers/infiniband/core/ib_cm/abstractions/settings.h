/* SPDX-License-Identifier: GPL-2.0 */
#ifndef IB_CM_SETTINGS_H
#define IB_CM_SETTINGS_H

#include <rdma/ib_verbs.h>

/* Defined in settings.c. */
u32 ib_cm_max_half_open(void);
int ib_cm_add_port_counters(struct ib_device *device, u32 port);
void ib_cm_remove_port_counters(struct ib_device *device, u32 port);

/* Defined in Rust. */
u64 ib_cm_read_port_counter(struct ib_device *device, u32 port, u8 group, u8 kind);

#endif
