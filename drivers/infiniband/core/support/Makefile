# SPDX-License-Identifier: GPL-2.0

obj-$(CONFIG_RDMA_SUPPORT) += rdma_support.o

crate := rdma_support
crate-shared := y
include $(srcroot)/scripts/Makefile.crate
