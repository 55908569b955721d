// SPDX-License-Identifier: GPL-2.0
/* The tracepoint, as functions that Rust can call. */

#include "trace.h"

bool rust_helper_trace_ferrule_cpl_enabled(void)
{
	return trace_ferrule_cpl_enabled();
}

void rust_helper_trace_ferrule_cpl(const char *adapter, u8 opcode, u32 id,
				   const char *text)
{
	trace_ferrule_cpl(adapter, opcode, id, text);
}
