# SPDX-License-Identifier: GPL-2.0

obj-$(CONFIG_INFINIBAND_PATH) += rdma_path.o

crate := rdma_path
crate-uses := rdma_support
crate-shared := y
crate-bindgen := --allowlist-file '.*/rdma/ib_path\.h'
include $(srcroot)/scripts/Makefile.crate

rdma_path-y += abstractions/trace.o
CFLAGS_abstractions/trace.o += -I$(src)/abstractions
