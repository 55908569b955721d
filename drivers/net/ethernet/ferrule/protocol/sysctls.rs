// SPDX-License-Identifier: GPL-2.0

//! Which of the host's sysctls in `net.ipv4` its engine follows.

/// Returns whether the engine takes a sysctl's value from the host.
pub(crate) fn is_inherited(name: &[u8]) -> bool {
    match name {
        // This one is a limit of the engine's own.
        b"tcp_max_tw_buckets" => false,
        // Nobody could see or flush the metrics that the engine saved.
        b"tcp_no_metrics_save" => false,
        // The adapter accepts a connection only once its handshake is over.
        b"tcp_fastopen" => false,
        b"fwmark_reflect" | b"ip_no_pmtu_disc" => true,
        _ => name.starts_with(b"tcp_"),
    }
}
