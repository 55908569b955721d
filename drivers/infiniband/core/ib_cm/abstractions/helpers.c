// SPDX-License-Identifier: GPL-2.0
/* Inline functions, macros and trace events, as functions that Rust can call. */

#include <rdma/ib_verbs.h>

#include "ib_cm_trace.h"
#include "settings.h"

u32 rust_helper_rdma_start_port(const struct ib_device *device)
{
	return rdma_start_port(device);
}

u32 rust_helper_rdma_end_port(const struct ib_device *device)
{
	return rdma_end_port(device);
}

bool rust_helper_rdma_cap_ib_cm(const struct ib_device *device, u32 port)
{
	return rdma_cap_ib_cm(device, port);
}

bool rust_helper_rdma_cap_opa_ah(struct ib_device *device, u32 port)
{
	return rdma_cap_opa_ah(device, port);
}

bool rust_helper_rdma_protocol_roce(const struct ib_device *device, u32 port)
{
	return rdma_protocol_roce(device, port);
}

bool rust_helper_ib_device_try_get(struct ib_device *device)
{
	return ib_device_try_get(device);
}

/* C moves these bit fields on to the next word. bindgen's setters do not. */
void rust_helper_set_req_event_tail(struct ib_cm_req_event_param *param,
				    u8 rnr_retry_count, bool srq)
{
	param->rnr_retry_count = rnr_retry_count;
	param->srq = srq;
}

#define ID_HELPER(name)							\
	void rust_helper_trace_icm_##name(const struct ib_cm_id *id)	\
	{								\
		trace_icm_##name(id);					\
	}
ICM_ID_EVENTS(ID_HELPER)

#define PAIR_HELPER(name)						\
	void rust_helper_trace_icm_##name(u32 local_id, u32 remote_id)	\
	{								\
		trace_icm_##name(local_id, remote_id);			\
	}
ICM_PAIR_EVENTS(PAIR_HELPER)

void rust_helper_trace_icm_remote_no_priv_err(u32 remote_id)
{
	trace_icm_remote_no_priv_err(remote_id);
}

void rust_helper_trace_icm_insert_failed_err(u32 remote_id)
{
	trace_icm_insert_failed_err(remote_id);
}

/* The event wants an id, and we make none for a request that nobody listens for. */
void rust_helper_trace_icm_no_listener_err(u32 remote_id)
{
	struct ib_cm_id id = { .remote_id = cpu_to_be32(remote_id), .state = IB_CM_REQ_RCVD };

	trace_icm_no_listener_err(&id);
}

void rust_helper_trace_icm_send_rej(const struct ib_cm_id *id, u16 reason)
{
	trace_icm_send_rej(id, reason);
}

void rust_helper_trace_icm_send_rep_err(const struct ib_cm_id *id)
{
	trace_icm_send_rep_err(id->local_id, id->state);
}

void rust_helper_trace_icm_rep_unknown_err(u32 local_id, u32 remote_id, u32 state)
{
	trace_icm_rep_unknown_err(local_id, remote_id, state);
}

void rust_helper_trace_icm_handler_err(u32 event)
{
	trace_icm_handler_err(event);
}

void rust_helper_trace_icm_timed_out(const struct ib_cm_id *id)
{
	trace_icm_mad_send_err(id->state, IB_WC_RESP_TIMEOUT_ERR);
}

void rust_helper_trace_icm_state_change(u32 local_id, u32 remote_id, u32 from, u32 to)
{
	trace_icm_state_change(local_id, remote_id, from, to);
}
