# SPDX-License-Identifier: GPL-2.0

# Outside a kernel tree, name that tree's tools/testing/selftests.
KSELFTEST_DIR ?= ..
ferrule := ../../../..

CFLAGS += -O2 -Wall -Wextra -Werror -I$(ferrule)/include/uapi
LDLIBS += -lrdmacm -libverbs -lpthread

# The samples' programs are tested here too. The others there are kernel modules.
sources := $(wildcard programs/*.c) \
	   $(shell grep -ls '^int main' $(ferrule)/samples/ferrule/*.c)
vpath %.c $(sort $(dir $(sources)))

TEST_PROGS := $(sort $(wildcard test_*.py))
TEST_GEN_FILES := $(basename $(notdir $(sources)))
TEST_FILES := lib settings
LOCAL_HDRS := $(wildcard programs/*.h $(ferrule)/samples/ferrule/*.h)

include $(KSELFTEST_DIR)/lib.mk
