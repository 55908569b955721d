# SPDX-License-Identifier: GPL-2.0
#
# The external build. Kconfig does not run here, so every module defaults to
# "m"; CONFIG_<name>=n on the command line leaves one out.

export CONFIG_RDMA_SUPPORT ?= m
export CONFIG_INFINIBAND_CM_CORE ?= m
export CONFIG_INFINIBAND_IW_CM_RUST ?= m
export CONFIG_INFINIBAND_IB_CM_RUST ?= m
export CONFIG_INFINIBAND_PATH ?= m
export CONFIG_FERRULE ?= m
export CONFIG_INFINIBAND_FERRULE ?= m

subdir-ccflags-y += -I$(src)/include -I$(src)/include/uapi

support := drivers/infiniband/core/support
cm-core := drivers/infiniband/core/cm_core
iw-cm := drivers/infiniband/core/iw_cm
ib-cm := drivers/infiniband/core/ib_cm
path := drivers/infiniband/core/path
lld := drivers/net/ethernet/ferrule
iwarp := drivers/infiniband/hw/ferrule
samples := samples/ferrule
test-modules := tools/testing/selftests/ferrule/modules

present = $(if $(wildcard $(src)/$(1)/Makefile $(src)/$(1)/Kbuild),$(1)/)

obj-$(CONFIG_RDMA_SUPPORT) += $(support)/
obj-$(CONFIG_INFINIBAND_CM_CORE) += $(call present,$(cm-core))
obj-$(CONFIG_INFINIBAND_IW_CM_RUST) += $(call present,$(iw-cm))
obj-$(CONFIG_INFINIBAND_IB_CM_RUST) += $(call present,$(ib-cm))
obj-$(CONFIG_INFINIBAND_PATH) += $(call present,$(path))
obj-$(CONFIG_FERRULE) += $(call present,$(lld))
obj-$(CONFIG_INFINIBAND_FERRULE) += $(call present,$(iwarp))
obj-$(CONFIG_SAMPLE_FERRULE) += $(call present,$(samples))
obj-$(CONFIG_FERRULE_TEST_MODULES) += $(call present,$(test-modules))

# A crate is compiled after those whose metadata it reads.
$(cm-core) $(path): $(support)
$(iw-cm) $(ib-cm): $(cm-core)
$(lld): $(path)
$(iwarp): $(lld)
$(samples) $(test-modules): $(patsubst %/,%,$(filter drivers/%,$(obj-m)))
