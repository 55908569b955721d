# SPDX-License-Identifier: GPL-2.0
"""What the Ferrule selftests share."""
