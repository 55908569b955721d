# SPDX-License-Identifier: GPL-2.0

obj-$(CONFIG_INFINIBAND_IB_CM_RUST) += ib_cm.o

crate := ib_cm
crate-uses := rdma_support cm_core
crate-bindgen := --allowlist-file '.*/abstractions/settings\.h'
ib_cm-y += $(addprefix abstractions/,exports.o settings.o trace.o)
ccflags-y += -I$(src)/abstractions
include $(srcroot)/scripts/Makefile.crate
