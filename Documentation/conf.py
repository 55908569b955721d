# SPDX-License-Identifier: GPL-2.0
"""Sphinx settings for building the manual outside a kernel tree."""

project = "Ferrule"
highlight_language = "none"
html_show_copyright = False
