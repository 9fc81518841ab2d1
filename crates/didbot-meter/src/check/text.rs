//! The report for people.

use std::time::Duration;

use didbot_budget::internal::{CallsSpec, Rate, RouteSpec, WindowSpec};
use didbot_config::internal::{Allowance, Headers, Mode, OnFailure, Settings, StoreSection};
use humantime::format_duration;

use crate::{
    figures::{grouped, size},
    setup::{SecretSource, Setup},
};

/// One name that is longer still should not push every row across.
const MAX_LABEL_WIDTH: usize = 36;

type Rows = Vec<(String, String)>;

macro_rules! rows {
    ($($label:expr => $value:expr),* $(,)?) => { vec![$(($label.to_string(), $value.to_string())),*] };
}

pub(super) fn report(name: &str, setup: &Setup) -> String {
    let Settings { writes, accounts, rules, warnings, .. } = &setup.settings;
    let spec = rules.spec();
    let accounts = accounts.iter().map(|(name, it)| (name.escape_debug().to_string(), account(it)));
    let sections = [
        ("Warnings", warnings.0.iter().map(|it| (it.key.clone(), it.message.clone())).collect()),
        ("Meter", meter(setup)),
        (
            "Each account's budget",
            rows!["ops" => bucket(writes.ops, grouped), "bytes" => bucket(writes.bytes, size)],
        ),
        ("Accounts with their own", accounts.collect()),
        ("Limits", limits(&setup.settings)),
        ("Calls", calls(&spec.calls)),
        (
            "Routes beside the built-in five",
            spec.routes.iter().map(|(name, it)| (name.clone(), route(it))).collect(),
        ),
        ("Windows", spec.windows.iter().map(|(name, it)| (name.clone(), window(it))).collect()),
        ("Proxy", if super::is_for_proxy(setup) { proxy(setup) } else { Rows::new() }),
        ("Capacity plan, for one account that writes flat out", plan(&setup.settings)),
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
    let file = setup.config.sections();
    rows![
        "mode" => match file.meter.mode {
            Mode::Enforce => "enforce",
            Mode::Shadow => "shadow: refusals are counted, but every write goes through",
        },
        "headers" => match file.meter.headers {
            Headers::Atproto => "atproto",
            Headers::None => "none",
        },
        "store" => file.store.as_ref().map_or("in memory".into(), store),
    ]
}

fn store(StoreSection { url, url_env, prefix, timeout, on_failure }: &StoreSection) -> String {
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

fn bucket(rate: Rate, show: fn(u64) -> String) -> String {
    format!("{} an hour, in bursts of {}", show(rate.refill), show(rate.burst))
}

fn account(allowance: &Option<Allowance>) -> String {
    allowance.clone().map_or("exempt".into(), |Allowance { ops, bytes, .. }| {
        format!("ops {}; bytes {}", bucket(ops, grouped), bucket(bytes, size))
    })
}

fn limits(settings: &Settings) -> Rows {
    let limits = settings.rules.spec().limits;
    let exact = |bytes: Option<u64>| bytes.map(|it| format!("{} ({})", size(it), grouped(it)));
    rows![
        "max_batch_writes" => grouped(limits.max_batch_writes.unwrap_or_default().into()),
        "max_body_bytes" => exact(limits.max_body_bytes).unwrap_or_default(),
        "max_blob_bytes" => exact(limits.max_blob_bytes).unwrap_or_default(),
        "body_timeout" => format_duration(settings.body_timeout),
        "max_scopes" => grouped(settings.max_scopes.into()),
    ]
}

fn calls(CallsSpec { per_second, burst, in_flight, scope }: &CallsSpec) -> Rows {
    let figures = [("per_second", per_second), ("burst", burst), ("in_flight", in_flight)];
    let row = |(key, figure): (&str, &Option<u32>)| {
        Some((key.into(), format!("{} {}", grouped((*figure)?.into()), for_each(scope))))
    };
    figures.into_iter().filter_map(row).collect()
}

fn route(route: &RouteSpec) -> String {
    let request = route.path.as_ref().map(|path| format!("{} {path}", route.method()));
    let request = request.as_deref().unwrap_or("without HTTP");
    let ops = if route.ops == 1 { "op" } else { "ops" };
    let bytes = route.max_bytes.map_or("no bytes".into(), |max| format!("up to {}", size(max)));
    format!("{request}: {} {ops} and {bytes}", grouped(route.ops.into()))
}

fn window(WindowSpec { limit, period_ms, counts }: &WindowSpec) -> String {
    let (scope, routes) = (&counts.scope, &counts.routes);
    let (limit, period) = (grouped(*limit), format_duration(Duration::from_millis(*period_ms)));
    format!("{limit} in {period} {}, spent by {}", for_each(scope), routes.join(", "))
}

fn for_each(scope: &Option<String>) -> String {
    format!("for each {}", scope.as_deref().unwrap_or("account"))
}

fn proxy(setup: &Setup) -> Rows {
    rows![
        "listen" => setup.listen,
        "upstream" => setup.upstream,
        "upstream_timeout" => format_duration(setup.upstream_timeout),
        "admin_listen" => setup.admin_listen.map_or("off".into(), |address| address.to_string()),
        "secret" => match &setup.secret {
            SecretSource::Env(name) => format!("from ${name}"),
            SecretSource::File(path) => format!("from {}", path.display()),
        },
    ]
}

fn plan(settings: &Settings) -> Rows {
    let plan = settings.plan(&settings.writes);
    rows![
        "in any hour" => format!(
            "at most {} ops and {}", grouped(plan.max_ops_in_an_hour), size(plan.max_bytes_in_an_hour)
        ),
        "log in such an hour" => format!(
            "{}, {:.1}% of the log's budget of {}",
            size(plan.max_log_bytes_in_an_hour), plan.percent_of_log_budget, size(settings.log_budget_bytes)
        ),
        "log once the burst is spent" => format!("{} an hour", size(plan.sustained_log_bytes_per_hour)),
        format!("checkpoint at {}", size(settings.checkpoint_log_bytes)) => format!(
            "in {:.1} days, or {:.1} days if every hour reached the bound",
            plan.days_to_checkpoint, plan.days_to_checkpoint_at_bound
        ),
        "an empty ops bucket" => format!("is full in {:.1} minutes", plan.minutes_to_refill_ops),
        "the largest request" => format!(
            "{}, once every {:.1} seconds", size(plan.largest_request_bytes), plan.seconds_per_largest_request
        ),
    ]
}
