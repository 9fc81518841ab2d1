//! The report for people.

use std::time::Duration;

use didbot_budget::{
    BYTES, CallLimits, DAY, Figures, Findings, Limit, NAMED, OPS, Plan, Policy, Route, Unit,
};
use didbot_serve::write_meter::config::{Headers, Mode, OnFailure, StoreSection};
use humantime::format_duration;

use super::{
    limits::{TooLarge, too_large},
    relay::{Events, Relay},
};
use crate::{
    cli::capacity::CapacityPlan,
    figures::{grouped, size},
    setup::{SecretSource, Setup},
};

/// One name that is longer still should not push every row across.
const MAX_LABEL_WIDTH: usize = 36;

type Rows = Vec<(String, String)>;

macro_rules! rows {
    ($($label:expr => $value:expr),* $(,)?) => { vec![$(($label.to_string(), $value.to_string())),*] };
}

pub(super) fn report(name: &str, setup: &Setup, warnings: &Findings) -> String {
    let (policy, all) = (&*setup.policy, setup.policy.plans());
    let plans = all.named.iter().map(|(name, plan)| (name.clone(), allowance(plan, policy)));
    let accounts = (all.accounts.iter())
        .map(|(name, own)| (name.escape_debug().to_string(), account(&own.plan, policy)));
    let mut named =
        policy.limits()[NAMED..].iter().map(|limit| (limit.name.to_string(), named_limit(limit)));
    let routes_title =
        if policy.options().builtin_routes { "Routes beside the built-in five" } else { "Routes" };
    let sections = [
        ("Warnings", warnings.0.iter().map(|it| (it.key.clone(), it.message.clone())).collect()),
        ("Meter", meter(setup)),
        (
            "Each account's budget",
            rows!["ops" => figures(policy.limits()[OPS].figures, grouped), "bytes" => figures(policy.limits()[BYTES].figures, size)],
        ),
        ("Plans", plans.collect()),
        ("Accounts with their own", accounts.collect()),
        ("Limits", limits(setup)),
        ("Calls", calls(&policy.options().calls)),
        (
            routes_title,
            policy.declared_routes().iter().map(|own| (own.name.to_string(), route(own))).collect(),
        ),
        ("Buckets", named.by_ref().take(setup.config.buckets.len()).collect()),
        ("Windows", named.collect()),
        ("Calls that are too large ever to pass", too_large(policy).iter().map(oversize).collect()),
        ("Proxy", if setup.is_for_proxy() { proxy(setup) } else { Rows::new() }),
        ("Capacity plan, for one account that writes flat out", plan(setup)),
        ("Events for the relay", Relay::new(policy).map(relay).unwrap_or_default()),
    ];

    let mut text = format!("{name}: a meter would start.\n");
    for (title, rows) in sections.iter().filter(|(_, rows)| !rows.is_empty()) {
        let width =
            rows.iter().map(|(label, _)| label.len().min(MAX_LABEL_WIDTH)).max().unwrap_or(0);
        text += &format!("\n{title}\n");
        text.extend(rows.iter().map(|(label, value)| format!("  {label:width$}  {value}\n")));
    }
    text
}

fn meter(setup: &Setup) -> Rows {
    let file = &setup.config;
    rows![
        "mode" => match file.meter.mode {
            Mode::Enforce => "enforce",
            Mode::Shadow => "shadow: refusals are counted, but every write goes through",
        },
        "headers" => match file.meter.headers {
            Headers::Atproto => "atproto",
            Headers::Ietf10 => "ietf-10",
            Headers::None => "none",
        },
        "store" => file.store.as_ref().map_or("in memory".into(), store),
    ]
}

fn store(StoreSection { url, url_env, prefix, timeout, on_failure, .. }: &StoreSection) -> String {
    let place =
        url.as_ref().map(ToString::to_string).or(url_env.as_ref().map(|it| format!("${it}")));
    let when_down = match on_failure {
        OnFailure::Local => "metered in memory",
        OnFailure::Refuse => "refused",
    };
    let (place, timeout) = (place.unwrap_or_default(), format_duration(timeout.0));
    format!(
        "{place}, prefix {prefix:?}, timeout {timeout}; while it is down, writes are {when_down}"
    )
}

fn figures(figures: Figures, show: impl Fn(u64) -> String) -> String {
    match figures {
        Figures::Bucket(rate) => {
            let per = if rate.period == DAY { "a day" } else { "an hour" };
            format!("{} {per}, in bursts of {}", show(rate.refill), show(rate.burst))
        }
        Figures::Window { limit, period } => {
            format!("{} in {}", show(limit), format_duration(Duration::from_micros(period)))
        }
    }
}

/// A count of calls is left bare, as it is followed by the routes that spend it.
fn amount(amount: u64, unit: Unit) -> String {
    match unit {
        Unit::Ops if amount == 1 => "1 op".into(),
        Unit::Ops => format!("{} ops", grouped(amount)),
        Unit::Bytes => size(amount),
        Unit::Calls => grouped(amount),
    }
}

/// Ops, bytes, and the named limits whose figures are not the defaults.
fn allowance(own: &Plan, policy: &Policy) -> String {
    let parts = policy.limits().iter().filter_map(|limit| {
        let own =
            own.figures[limit.index].filter(|own| limit.index < NAMED || *own != limit.figures)?;
        let show = if limit.unit == Unit::Bytes { size } else { grouped };
        Some(format!("{} {}", limit.name, figures(own, show)))
    });
    Vec::from_iter(parts).join("; ")
}

fn account(own: &Plan, policy: &Policy) -> String {
    if own.is_exempt {
        return "exempt".into();
    }
    let plan = own.name.as_ref().map(|plan| format!("plan {plan}; "));
    plan.unwrap_or_default() + &allowance(own, policy)
}

fn limits(setup: &Setup) -> Rows {
    let (limits, file) = (setup.policy.options(), &setup.config.limits);
    let exact = |bytes: Option<u64>| bytes.map(|it| format!("{} ({})", size(it), grouped(it)));
    rows![
        "max_batch_writes" => grouped(limits.max_batch_writes.unwrap_or_default().into()),
        "max_body_bytes" => exact(limits.max_body_bytes).unwrap_or_default(),
        "max_blob_bytes" => exact(limits.max_blob_bytes).unwrap_or_default(),
        "max_buffered_bytes" => size(file.max_buffered_bytes),
        "body_timeout" => format_duration(file.body_timeout.0),
        "max_scopes" => grouped(file.max_scopes.into()),
    ]
}

fn calls(CallLimits { per_second, burst, in_flight, scope }: &CallLimits) -> Rows {
    let figures = [("per_second", per_second), ("burst", burst), ("in_flight", in_flight)];
    let row = |(key, figure): (&str, &Option<u32>)| {
        Some((key.into(), format!("{} {}", grouped((*figure)?.into()), for_each(scope))))
    };
    figures.into_iter().filter_map(row).collect()
}

fn route(route: &Route) -> String {
    let request = route.path.as_ref().map(|path| format!("{} {path}", route.method()));
    let request = request.as_deref().unwrap_or("without HTTP");
    let ops = if route.ops == 1 { "op" } else { "ops" };
    let bytes = route.max_bytes.map_or("no bytes".into(), |max| format!("up to {}", size(max)));
    let batch = route.batch.as_ref().zip(route.max_batch_writes).map(|(pointer, most)| {
        format!(" for each of up to {} elements of {pointer:?},", grouped(most.into()))
    });
    format!(
        "{request}: {} {ops}{} and {bytes}",
        grouped(route.ops.into()),
        batch.unwrap_or_default()
    )
}

fn named_limit(limit: &Limit) -> String {
    let figures = figures(limit.figures, |it| amount(it, limit.unit));
    let whose =
        if limit.is_shared { "for all accounts together".into() } else { for_each(&limit.scope) };
    let routes =
        if limit.routes.is_empty() { "every route".into() } else { limit.routes.join(", ") };
    let mut text = format!("{figures} {whose}, spent by {routes}");
    if !limit.collections.is_empty() {
        text += &format!("; only records{} count", only_in(&limit.collections));
    }
    text.extend(limit.weights.iter().map(|(route, weight)| format!("; {route} counts {weight}")));
    text
}

fn only_in(collections: &[String]) -> String {
    if collections.is_empty() { String::new() } else { format!(" in {}", collections.join(", ")) }
}

fn oversize(TooLarge { key, unit, most, collections, routes, .. }: &TooLarge) -> (String, String) {
    let size = match unit {
        Unit::Calls => format!("with a weight over {most}"),
        _ => format!("of over {}{}", amount(*most, *unit), only_in(collections)),
    };
    (key.clone(), format!("{} {size}", routes.join(", ")))
}

fn for_each(scope: &Option<String>) -> String {
    format!("for each {}", scope.as_deref().unwrap_or("account"))
}

fn proxy(setup: &Setup) -> Rows {
    let file = &setup.config.proxy;
    rows![
        "listen" => setup.listen,
        "upstream" => setup.upstream,
        "upstream_timeout" => format_duration(setup.upstream_timeout),
        "admin_listen" => setup.admin_listen.map_or("off".into(), |address| address.to_string()),
        "secret" => match &setup.secret {
            SecretSource::Env(name) => format!("from ${name}"),
            SecretSource::File(path) => format!("from {}", path.display()),
        },
        "bypass key" => file.bypass_key_env.as_ref().map_or("off".into(), |name| format!("from ${name}")),
        "state_dir" => file.state_dir.as_ref().map_or("off".into(), |dir| dir.to_string_lossy()),
    ]
}

fn plan(setup: &Setup) -> Rows {
    let (plan, capacity) = (CapacityPlan::new(setup), &setup.config.capacity);
    rows![
        "in any hour" => format!(
            "at most {} ops and {}", grouped(plan.max_ops_in_an_hour), size(plan.max_bytes_in_an_hour)
        ),
        "log in such an hour" => format!(
            "{}, {:.1}% of the log's budget of {}",
            size(plan.max_log_bytes_in_an_hour), plan.percent_of_log_budget, size(capacity.log_budget_bytes)
        ),
        "log once the burst is spent" => format!("{} an hour", size(plan.sustained_log_bytes_per_hour)),
        format!("log reaches {}", size(capacity.checkpoint())) => format!(
            "in {}, or {} if every hour reached the bound",
            days_or_hours(plan.days_to_checkpoint), days_or_hours(plan.days_to_checkpoint_at_bound)
        ),
        "an empty ops bucket" => format!("is full in {:.1} minutes", plan.minutes_to_refill_ops),
        "the largest request" => format!(
            "{}, once every {:.1} seconds", size(plan.largest_request_bytes), plan.seconds_per_largest_request
        ),
    ]
}

fn days_or_hours(days: f64) -> String {
    if days < 1.0 { format!("{:.1} hours", days * 24.0) } else { format!("{days:.1} days") }
}

fn relay(Relay { limit, one_account, all_accounts, not_shared, not_metered }: Relay) -> Rows {
    let count = |it: Events| {
        format!("{} an hour and {} a day", grouped(it.in_an_hour), grouped(it.in_a_day))
    };
    let standing = |most: Events| {
        let verdict = match (most.in_an_hour > limit.in_an_hour, most.in_a_day > limit.in_a_day) {
            (false, false) => "within both limits",
            (true, false) => "past the hourly limit",
            (false, true) => "past the daily limit",
            (true, true) => "past both limits",
        };
        format!("at most {}: {verdict}", count(most))
    };
    let unbounded = match not_shared.as_slice() {
        [] => "no bound, as no one shared bucket counts every method that makes an event".into(),
        methods => {
            format!("no bound; set one with a shared bucket that counts {}", short_names(methods))
        }
    };
    let mut rows = rows![
        "the relay takes" => format!("{} from a host of up to 100 accounts", count(limit)),
        "one account" => one_account.map_or("no bound".into(), standing),
        "all accounts" => all_accounts.map_or(unbounded, standing),
    ];
    if !not_metered.is_empty() {
        rows.extend(
            rows!["not counted" => format!("{}; add them to [routes]", short_names(&not_metered))],
        );
    }
    rows
}

fn short_names(methods: &[&str]) -> String {
    Vec::from_iter(methods.iter().filter_map(|method| method.rsplit('.').next())).join(", ")
}
