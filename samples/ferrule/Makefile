# SPDX-License-Identifier: GPL-2.0

obj-$(CONFIG_SAMPLE_FERRULE) += path_kernel_owner.o
