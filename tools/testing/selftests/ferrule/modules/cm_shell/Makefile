# SPDX-License-Identifier: GPL-2.0

obj-m += cm_shell.o
cm_shell-y := shell.o ib.o iw.o mock_iwarp.o
