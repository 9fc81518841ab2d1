//! The capacity plan: what one account can do to the host's log under a budget.

use didbot_budget::{Figures, HOUR, Limit, OPS, Policy, Route, Unit};
use serde::Serialize;

use crate::setup::Setup;

/// A record arrives as JSON and is logged as CBOR, where it can be this many times as large. A byte
/// that is not UTF-8 becomes the three of U+FFFD, and the number `5e9,` becomes nine bytes.
const MAX_RECORD_GROWTH: u64 = 3;

/// What one account that writes flat out can do. These are estimates for people, hence the floats.
#[derive(Clone, Copy, Debug, PartialEq, Serialize)]
#[serde(rename_all = "camelCase")]
pub(crate) struct CapacityPlan {
    /// The bound on ops in any hour.
    pub(crate) max_ops_in_an_hour: u64,
    /// The bound on request bytes in any hour.
    pub(crate) max_bytes_in_an_hour: u64,
    /// The log that those ops make, with their records' bytes if the log holds them.
    pub(crate) max_log_bytes_in_an_hour: u64,
    /// That log, as a percentage of the log's budget.
    pub(crate) percent_of_log_budget: f64,
    /// The log that an hour makes once the burst is spent.
    pub(crate) sustained_log_bytes_per_hour: u64,
    /// Days of writing flat out until the log reaches `checkpoint_log_bytes`.
    pub(crate) days_to_checkpoint: f64,
    /// The same if every hour reached the hourly bound.
    pub(crate) days_to_checkpoint_at_bound: f64,
    /// Minutes in which an empty ops bucket fills.
    pub(crate) minutes_to_refill_ops: f64,
    /// The largest body that is charged.
    pub(crate) largest_request_bytes: u64,
    /// Seconds between two such requests once the burst is spent.
    pub(crate) seconds_per_largest_request: f64,
}

/// What an account can spend of one unit, under all the limits that count it.
#[derive(Clone, Copy, Default)]
struct Supply {
    in_an_hour: u64,
    /// The burst and the hourly rate of the limit that is slowest in the long run.
    burst: f64,
    per_hour: f64,
}

impl CapacityPlan {
    /// The plan for an account with the default figures.
    pub(crate) fn new(Setup { config, policy, .. }: &Setup) -> Self {
        let capacity = &config.capacity;
        let routes = Vec::from_iter(policy.charged_routes());
        let ops = supply(policy, Unit::Ops, &routes);
        let bytes = supply(policy, Unit::Bytes, &routes);
        let records = match capacity.logs_records {
            true => supply(policy, Unit::Bytes, &routes_with_records(policy)),
            false => Supply::default(),
        };

        let per_op = capacity.log_bytes_per_op;
        let per_byte = if policy.options().builtin_routes { MAX_RECORD_GROWTH } else { 1 };
        let of_records = records.in_an_hour.saturating_mul(per_byte);
        let max_log = ops.in_an_hour.saturating_mul(per_op).saturating_add(of_records);
        let burst_log = ops.burst * per_op as f64 + records.burst * per_byte as f64;
        let sustained_log = ops.per_hour * per_op as f64 + records.per_hour * per_byte as f64;
        let checkpoint = capacity.checkpoint() as f64;
        let largest = policy.largest_body();
        CapacityPlan {
            max_ops_in_an_hour: ops.in_an_hour,
            max_bytes_in_an_hour: bytes.in_an_hour,
            max_log_bytes_in_an_hour: max_log,
            percent_of_log_budget: 100.0 * max_log as f64 / capacity.log_budget_bytes as f64,
            sustained_log_bytes_per_hour: sustained_log.ceil() as u64,
            days_to_checkpoint: (checkpoint - burst_log).max(0.0) / sustained_log / 24.0,
            days_to_checkpoint_at_bound: checkpoint / max_log as f64 / 24.0,
            minutes_to_refill_ops: policy.limits()[OPS].figures.time_to_recover() as f64 / 60e6,
            largest_request_bytes: largest,
            seconds_per_largest_request: 3_600.0 * largest as f64 / bytes.per_hour,
        }
    }
}

/// The routes whose bodies go into a log that holds records. For a host that has no AT Protocol
/// methods, that may be any route.
fn routes_with_records(policy: &Policy) -> Vec<&Route> {
    let has_records = |route: &&Route| match route.record_method() {
        Some(method) => method != "deleteRecord",
        None => !policy.options().builtin_routes,
    };
    policy.charged_routes().filter(has_records).collect()
}

/// Only a limit that counts all of `unit` on every one of `routes` bounds their sum.
fn supply(policy: &Policy, unit: Unit, routes: &[&Route]) -> Supply {
    let is_free = |route: &Route| match unit {
        Unit::Bytes => route.max_bytes.is_none(),
        _ => route.ops == 0,
    };
    let bounds_all = |limit: &&Limit| {
        limit.unit == unit
            && limit.is_unconditional()
            && routes.iter().all(|route| route.weight(limit).is_some() || is_free(route))
    };
    let supply = |figures: Figures| {
        let (amount, period) = figures.sustained();
        Supply {
            in_an_hour: figures.most_in(HOUR),
            burst: figures.capacity() as f64,
            per_hour: amount as f64 * (HOUR as f64 / period as f64),
        }
    };
    let tighter = |one: Supply, other: Supply| Supply {
        in_an_hour: one.in_an_hour.min(other.in_an_hour),
        ..if other.per_hour < one.per_hour { other } else { one }
    };
    let limits = policy.limits().iter().map(|limit| &**limit).filter(bounds_all);
    limits.map(|limit| supply(limit.figures)).reduce(tighter).unwrap_or_default()
}

#[cfg(test)]
mod tests {
    use super::*;

    fn plan(toml: &str) -> CapacityPlan {
        CapacityPlan::new(&Setup::new(toml.parse().unwrap(), Default::default()).unwrap())
    }

    fn mib(bytes: u64) -> f64 {
        bytes as f64 / f64::from(1 << 20)
    }

    #[test]
    fn the_defaults_give_the_figures_of_the_manual() {
        let plan = plan("");
        assert_eq!((plan.max_ops_in_an_hour, plan.max_bytes_in_an_hour), (4_600, 72 << 20));
        let figures = [
            mib(plan.max_log_bytes_in_an_hour),
            plan.percent_of_log_budget,
            plan.days_to_checkpoint,
            plan.days_to_checkpoint_at_bound,
            plan.minutes_to_refill_ops,
            plan.seconds_per_largest_request,
        ];
        let rounded = figures.map(|figure| format!("{figure:.1}"));
        assert_eq!(rounded, ["4.5", "0.2", "12.1", "9.5", "16.7", "112.5"]);
    }

    #[test]
    fn a_log_that_holds_records_grows_by_the_tightest_bound_on_their_bytes() {
        let log = |toml: &str| {
            let capacity = "capacity = { log_bytes_per_op = 4096, logs_records = true }";
            plan(&format!("{capacity}\n{toml}")).max_log_bytes_in_an_hour - 4_600 * 4_096
        };
        let bucket = "[buckets.records]\nunit = 'bytes'\nper_hour = '8 MiB'\nburst = '2 MiB'\n";
        assert_eq!(log(""), 3 * (72 << 20));
        assert_eq!(log(bucket), 3 * (10 << 20));
        assert_eq!(log("meter.builtin_routes = false\nroutes.send.path = '/send'"), 72 << 20);
        let routes = "routes = ['createRecord', 'putRecord', 'applyWrites']";
        assert_eq!(log(&format!("{bucket}{routes}")), 3 * (10 << 20));
        for hole in ["routes = ['createRecord', 'putRecord']", "scope = 'app'"] {
            assert_eq!(log(&format!("{bucket}{hole}")), 3 * (72 << 20), "{hole}");
        }
    }

    #[test]
    fn a_daily_quota_slows_the_way_to_the_checkpoint() {
        let plan = plan("windows.daily = { unit = 'ops', limit = 10_240, period = '1d' }");
        assert_eq!(plan.max_ops_in_an_hour, 4_600);
        assert_eq!(format!("{:.1}", plan.days_to_checkpoint), "101.4");
    }

    #[test]
    fn the_top_reasonable_rate_sustains_351_mib_of_log_an_hour() {
        let sustained = plan("writes.ops_per_hour = 360_000").sustained_log_bytes_per_hour;
        assert_eq!(format!("{:.1}", mib(sustained)), "351.6");
    }
}
