//! The proxy's own Prometheus counters. The meter's are the library's.

use metrics::{Counter, counter};

/// Prometheus sees no increase in a series' first sample, so each series must exist before its
/// first event.
pub(crate) fn start_at_zero() {
    let failures = ["UpstreamFailure", "UpstreamTimeout"].map(upstream_failures);
    let closed = ["silent", "full"].map(closed_connections);
    for counter in [[unidentified_writes(), dropped_log_lines()], failures, closed].concat() {
        counter.increment(0);
    }
}

pub(crate) fn unidentified_writes() -> Counter {
    counter!("didbot_proxy_unidentified_writes_total")
}

pub(crate) fn upstream_failures(error: &'static str) -> Counter {
    counter!("didbot_proxy_upstream_failures_total", "error" => error)
}

pub(crate) fn closed_connections(reason: &'static str) -> Counter {
    counter!("didbot_proxy_closed_connections_total", "reason" => reason)
}

pub(crate) fn dropped_log_lines() -> Counter {
    counter!("didbot_proxy_dropped_log_lines_total")
}
