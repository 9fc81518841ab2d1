//! The capacity plan: what a config lets accounts do to the host's log and disk.

use didbot_budget::{Counts, DAY, Figures, HOUR, Limit, Micros, OPS, PaidBy, Policy, Route, Unit};
use serde::Serialize;

use crate::setup::Setup;

/// A record arrives as JSON and is logged as CBOR, where it can be this many times as large. A byte
/// that is not UTF-8 becomes the three of U+FFFD, and the number `5e9,` becomes nine bytes.
const MAX_RECORD_GROWTH: u64 = 3;
/// The PDS allows a commit 2 MB of blocks, and its event also lists the ops. An account that chooses
/// its record keys by their hash can fill that with the proof alone.
const MAX_EVENT_BYTES: u64 = 2_250_000;
/// What takes longer than this is told as never.
const HORIZON: Micros = 36_500 * DAY;

/// Whose writes a bound is for.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Writers {
    /// One account with the default figures.
    One,
    /// Any number of accounts and addresses.
    All,
}

/// What one account that writes flat out can do. These are estimates for people, hence the floats.
#[derive(Clone, Copy, Debug, PartialEq, Serialize)]
#[serde(rename_all = "camelCase")]
pub(crate) struct CapacityPlan {
    /// The bound on ops in any hour.
    pub(crate) max_ops_in_an_hour: u64,
    /// The bound on request bytes in any hour.
    pub(crate) max_bytes_in_an_hour: u64,
    /// The log that those ops make with ordinary record keys, with their records if it holds them.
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
    /// The log of any hour, whatever the record keys. `None` unless the log is a PDS's.
    pub(crate) max_log_bytes_in_an_hour_with_chosen_keys: Option<u64>,
    /// Days until the log reaches `checkpoint_log_bytes` with such keys.
    pub(crate) days_to_checkpoint_with_chosen_keys: Option<f64>,
}

/// How soon what accounts store can reach the size of a disk, in days. `None` is for no bound.
#[derive(Clone, Copy, Debug, PartialEq, Serialize)]
#[serde(rename_all = "camelCase")]
pub(crate) struct DiskPlan {
    pub(crate) bytes: u64,
    pub(crate) one_account: DaysToFill,
    pub(crate) all_accounts: DaysToFill,
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize)]
#[serde(rename_all = "camelCase")]
pub(crate) struct DaysToFill {
    pub(crate) blobs: Option<f64>,
    /// With ordinary record keys.
    pub(crate) blobs_and_log: Option<f64>,
    pub(crate) blobs_and_log_with_chosen_keys: Option<f64>,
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
    pub(crate) fn new(setup @ Setup { config, policy, .. }: &Setup) -> Self {
        let capacity = &config.capacity;
        let routes = Vec::from_iter(routes_of_accounts(policy));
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
        let is_largest = |route: &&Route| route.max_bytes == Some(largest);
        let largest_per_hour = (routes.iter().copied().filter(is_largest))
            .map(|route| supply(policy, Unit::Bytes, &[route]).per_hour)
            .reduce(f64::max);
        let with_chosen_keys =
            |span| most_log_with_chosen_keys(policy, Writers::One, span).filter(|_| is_pds(setup));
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
            seconds_per_largest_request: 3_600.0 * largest as f64
                / largest_per_hour.unwrap_or(bytes.per_hour),
            max_log_bytes_in_an_hour_with_chosen_keys: with_chosen_keys(HOUR),
            days_to_checkpoint_with_chosen_keys: days_to(capacity.checkpoint(), with_chosen_keys),
        }
    }
}

impl DiskPlan {
    /// `None` unless the host is a PDS.
    pub(crate) fn new(setup @ Setup { config, policy, .. }: &Setup, bytes: u64) -> Option<Self> {
        let days_to_fill = |writers| {
            let most = |unit, routes: &[&Route], span| {
                bounds(policy, writers, unit, routes).map(|figures| figures.most_in(span)).min()
            };
            let blobs = |span| most(Unit::Bytes, &[policy.route("uploadBlob")], span);
            let worst_log = |span| most_log_with_chosen_keys(policy, writers, span);
            let log = |span| {
                let routes = routes_with_commits(policy);
                let of_ops = most(Unit::Ops, &routes, span)?;
                let of_records = most(Unit::Bytes, &routes_with_records(policy), span)?;
                let of_ops = of_ops.saturating_mul(config.capacity.log_bytes_per_op);
                Some(of_records.saturating_mul(MAX_RECORD_GROWTH).saturating_add(of_ops))
            };
            let with_blobs = |log: Option<u64>, span| Some(blobs(span)?.saturating_add(log?));
            DaysToFill {
                blobs: days_to(bytes, blobs),
                blobs_and_log: days_to(bytes, |span| {
                    with_blobs(log(span).into_iter().chain(worst_log(span)).min(), span)
                }),
                blobs_and_log_with_chosen_keys: days_to(bytes, |span| {
                    with_blobs(worst_log(span), span)
                }),
            }
        };
        is_pds(setup).then(|| Self {
            bytes,
            one_account: days_to_fill(Writers::One),
            all_accounts: days_to_fill(Writers::All),
        })
    }
}

/// Whether the host's log is like the reference PDS's.
fn is_pds(setup: &Setup) -> bool {
    setup.policy.options().builtin_routes
        && (setup.config.capacity.logs_records || setup.is_for_proxy())
}

/// The shortest time, up to the horizon, in which `most_in` reaches `total`.
fn days_to(total: u64, most_in: impl Fn(Micros) -> Option<u64>) -> Option<f64> {
    let (mut short, mut enough) = (0, HORIZON);
    while short < enough {
        let middle = short.midpoint(enough);
        if most_in(middle)? >= total { enough = middle } else { short = middle + 1 }
    }
    Some(enough as f64 / DAY as f64)
}

fn most_log_with_chosen_keys(policy: &Policy, writers: Writers, span: Micros) -> Option<u64> {
    let routes = Vec::from_iter(routes_with_commits(policy).into_iter().map(|route| (route, 1)));
    Some(most_events(policy, writers, &routes, span)?.saturating_mul(MAX_EVENT_BYTES))
}

/// The most events in any `span`, if a call of each route makes the number beside it.
pub(super) fn most_events(
    policy: &Policy,
    writers: Writers,
    routes: &[(&Route, u64)],
    span: Micros,
) -> Option<u64> {
    // The worst case spends all of a limit on the route that makes the most events for its price.
    let bound = |limit: &Limit| {
        let admitted = limit.figures.most_in(span);
        routes.iter().try_fold(0, |most: u64, &(route, events)| {
            // One account can come from many addresses.
            let is_bound = limit.is_shared || route.payer != PaidBy::Address;
            let price = if is_bound { *route.amounts(limit).start() } else { 0 };
            Some(most.max(admitted.saturating_mul(events).checked_div(price)?))
        })
    };
    certain_limits(policy, writers).filter_map(bound).min()
}

fn routes_of_accounts(policy: &Policy) -> impl Iterator<Item = &Route> {
    policy.charged_routes().filter(|route| route.payer != PaidBy::Address)
}

fn routes_with_commits(policy: &Policy) -> Vec<&Route> {
    routes_of_accounts(policy).filter(|route| route.record_method().is_some()).collect()
}

/// The limits that bind `writers`, and that keep the charge of every call that succeeds.
fn certain_limits(policy: &Policy, writers: Writers) -> impl Iterator<Item = &Limit> {
    policy.limits().iter().map(|limit| &**limit).filter(move |limit| {
        limit.is_unconditional()
            && limit.counts != Counts::Failures
            && (limit.is_shared || writers == Writers::One)
    })
}

/// The routes whose bodies go into a log that holds records. For a host that has no AT Protocol
/// methods, that may be any route.
fn routes_with_records(policy: &Policy) -> Vec<&Route> {
    let has_records = |route: &&Route| match route.record_method() {
        Some(method) => method != "deleteRecord",
        None => !policy.options().builtin_routes,
    };
    routes_of_accounts(policy).filter(has_records).collect()
}

/// Only a limit that counts all of `unit` on every one of `routes` bounds their sum.
fn bounds(
    policy: &Policy,
    writers: Writers,
    unit: Unit,
    routes: &[&Route],
) -> impl Iterator<Item = Figures> {
    let is_free = move |route: &Route| match unit {
        Unit::Bytes => route.max_bytes.is_none(),
        _ => route.ops == 0,
    };
    let bounds_all = move |limit: &&Limit| {
        limit.unit == unit
            && routes.iter().all(|route| route.weight(limit).is_some() || is_free(route))
    };
    certain_limits(policy, writers).filter(bounds_all).map(|limit| limit.figures)
}

fn supply(policy: &Policy, unit: Unit, routes: &[&Route]) -> Supply {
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
    bounds(policy, Writers::One, unit, routes).map(supply).reduce(tighter).unwrap_or_default()
}

#[cfg(test)]
mod tests {
    use super::*;

    fn setup(toml: &str) -> Setup {
        Setup::new(toml.parse().unwrap(), Default::default()).unwrap()
    }

    fn plan(toml: &str) -> CapacityPlan {
        CapacityPlan::new(&setup(toml))
    }

    #[test]
    fn a_disk_fills_with_blobs_and_log_as_fast_as_their_tightest_limits_allow() {
        let days = |fill: DaysToFill| {
            [fill.blobs, fill.blobs_and_log, fill.blobs_and_log_with_chosen_keys]
                .map(|days| days.map_or("none".into(), |days| format!("{days:.2}")))
        };
        let own = "capacity = { logs_records = true, log_bytes_per_op = 1_000 }
            [windows]
            blobs = { unit = 'bytes', routes = ['uploadBlob'], limit = '1 GB', period = '1d' }
            [buckets]
            records = { unit = 'bytes', routes = ['createRecord', 'putRecord', 'applyWrites'], per_day = '1 GB', burst = '1 GB' }
            daily = { per_day = 4_000, burst = 1_000 }\n";
        let shared = "events = { shared = true, unit = 'calls', per_day = 2_000, burst = 1_000 }
            all = { shared = true, unit = 'bytes', routes = ['uploadBlob'], per_day = '2 GB', burst = '2 GB' }";
        let own = format!("writes = {{ bytes_per_hour = '4 GiB', bytes_burst = '1 GiB' }}\n{own}");

        // In 4.33 days: five windows of blobs, and three times 5.33 GB of records.
        let disk = DiskPlan::new(&setup(&own), 21_000_000_000).unwrap();
        assert_eq!(days(disk.one_account), ["20.00", "4.33", "1.86"]);
        assert_eq!(days(disk.all_accounts), ["none"; 3]);

        // All accounts: 4.25 GB at once, and then 2 GB of blobs and 4.5 GB of events a day.
        let disk = DiskPlan::new(&setup(&(own + shared)), 21_000_000_000).unwrap();
        assert_eq!(days(disk.all_accounts), ["9.50", "2.58", "2.58"]);
        assert_eq!(DiskPlan::new(&setup(""), 1), None);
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
        for hole in
            ["routes = ['createRecord', 'putRecord']", "scope = 'app'", "counts = 'failures'"]
        {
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
