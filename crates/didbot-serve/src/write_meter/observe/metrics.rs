//! Counts decisions. Every label comes from the config, never from a request.

use std::{collections::BTreeMap, sync::Arc};

use didbot_budget::{NAMED, Policy, Route, name};
use metrics::{Key, Label, Level, Metadata, Unit, describe_counter, describe_gauge};

use super::Decision;
use crate::write_meter::refusal::RefusalKind;

const DECISIONS: &str = "didbot_decisions_total";
const OPS: &str = "didbot_admitted_ops_total";
const BYTES: &str = "didbot_admitted_bytes_total";
const HELD: &str = "didbot_held_total";
const UNMETERED: &str = "didbot_unmetered_writes_total";
const ACCOUNTS: &str = "didbot_accounts_tracked";
const STORE_FAILURES: &str = "didbot_store_failures_total";

/// The refusals whose `limit` label is their kind, since no limit with a wait refused them.
const KINDS: [RefusalKind; 8] = [
    RefusalKind::Forbidden,
    RefusalKind::InvalidRequest,
    RefusalKind::AuthMissing,
    RefusalKind::RequestTimeout,
    RefusalKind::PayloadTooLarge,
    RefusalKind::UnsupportedMediaType,
    RefusalKind::InternalServerError,
    RefusalKind::ServiceUnavailable,
];

/// Each route's keys, made beforehand so that counting does not allocate.
pub(crate) struct Metrics(Vec<RouteKeys>);

struct RouteKeys {
    admitted: Key,
    held: Key,
    ops: Key,
    bytes: Key,
    refused: BTreeMap<Arc<str>, Key>,
}

impl Metrics {
    pub(crate) fn new(policy: &Policy, is_enforced: bool) -> Self {
        describe_counter!(DECISIONS, "The write meter's decisions, by route, outcome and limit");
        describe_counter!(OPS, "Write ops admitted, before refunds");
        describe_counter!(BYTES, Unit::Bytes, "Request bytes admitted, before refunds");
        describe_counter!(HELD, "Calls that waited in the meter, and were then admitted");
        describe_counter!(UNMETERED, "Unlisted writes that passed, as they had no account");
        describe_gauge!(ACCOUNTS, "Accounts whose buckets or windows are in memory");
        describe_counter!(STORE_FAILURES, "Requests that the shared store did not answer");
        let refused = if is_enforced { "refused" } else { "shadow_refused" };
        let routes = Vec::from_iter(
            policy.routes().iter().map(|route| RouteKeys::new(policy, route, refused)),
        );
        // Prometheus's `rate()` misses the first event of a series that did not start at 0.
        for RouteKeys { admitted, held, ops, bytes, refused } in &routes {
            [admitted, held, ops, bytes]
                .into_iter()
                .chain(refused.values())
                .for_each(|key| add(key, 0));
        }
        accounts_tracked(0);
        unmetered_writes(0);
        Self(routes)
    }

    pub(super) fn count(&self, route: &Route, decision: &Decision<'_>) {
        let keys = &self.0[route.index];
        if decision.refusal.is_none() || decision.is_cut_off {
            let cost = route.cost(decision.call);
            add(&keys.ops, cost.ops);
            add(&keys.bytes, cost.bytes);
        }
        let Some(refusal) = decision.refusal else {
            add(&keys.admitted, 1);
            if decision.held.is_some() {
                add(&keys.held, 1);
            }
            return;
        };
        let limit = refusal.wait().and(refusal.limit()).unwrap_or(refusal.kind().as_str());
        if let Some(key) = keys.refused.get(limit) {
            add(key, 1);
        }
    }
}

impl RouteKeys {
    fn new(policy: &Policy, route: &Route, refused: &'static str) -> Self {
        let name = Label::new("route", route.name.clone());
        let decisions = |outcome: &'static str, limit: Arc<str>| {
            let labels = [name.clone(), Label::new("outcome", outcome), Label::new("limit", limit)];
            Key::from_parts(DECISIONS, labels.to_vec())
        };
        let named =
            route.limits.iter().skip(NAMED).map(|&(index, _)| policy.limits()[index].name.clone());
        let can_refuse = |name: &&str| match *name {
            name::CALLS => policy.options().calls.rate().is_some(),
            name::SCOPES => policy.options().max_scopes.is_some(),
            _ => true,
        };
        let limits = name::ALL
            .into_iter()
            .filter(can_refuse)
            .chain(KINDS.map(RefusalKind::as_str))
            .map(Arc::from);
        Self {
            admitted: decisions("admitted", "none".into()),
            held: Key::from_parts(HELD, vec![name.clone()]),
            ops: Key::from_parts(OPS, vec![name.clone()]),
            bytes: Key::from_parts(BYTES, vec![name.clone()]),
            refused: limits
                .chain(named)
                .map(|limit| (limit.clone(), decisions(refused, limit)))
                .collect(),
        }
    }
}

/// Asks the recorder each time, so that it may be installed after the meter is built.
fn add(key: &Key, amount: u64) {
    static METADATA: Metadata<'static> = Metadata::new(module_path!(), Level::INFO, None);
    metrics::with_recorder(|recorder| recorder.register_counter(key, &METADATA)).increment(amount);
}

pub(crate) fn unmetered_writes(count: u64) {
    metrics::counter!(UNMETERED).increment(count);
}

pub(crate) fn accounts_tracked(change: isize) {
    metrics::gauge!(ACCOUNTS).increment(change as f64);
}

#[cfg(feature = "redis")]
pub(crate) fn store_failures(count: u64) {
    metrics::counter!(STORE_FAILURES).increment(count);
}
