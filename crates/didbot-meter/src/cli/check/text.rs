//! The report for people.

use std::time::Duration;

use bytesize::ByteSize;
use didbot_budget::{
    AccountPlan, BYTES, CallLimits, Counts, DAY, Figures, Findings, Limit, NAMED, OPS, PaidBy,
    Plan, Policy, Route, Unit, Unlisted,
};
use didbot_serve::write_meter::config::{AddressesSection, Headers, Mode, OnFailure, StoreSection};
use humantime::format_duration;

use super::{
    limits::{TooLarge, too_large},
    relay::{Relay, short_names},
};
use crate::{
    cli::capacity::{CapacityPlan, DaysToFill, DiskPlan},
    figures::{duration, grouped, size},
    setup::{SecretSource, Setup},
};

/// One name that is longer still should not push every row across.
const MAX_LABEL_WIDTH: usize = 36;

type Rows = Vec<(String, String)>;

macro_rules! rows {
    ($($label:expr => $value:expr),* $(,)?) => { vec![$(($label.to_string(), $value.to_string())),*] };
}

pub(super) fn report(name: &str, setup: &Setup, warnings: &Findings, disk_bytes: u64) -> String {
    let (policy, all) = (&*setup.policy, setup.policy.plans());
    let plans = all.named.iter().map(|(name, plan)| (name.clone(), allowance(plan, policy)));
    let accounts = (all.accounts.iter())
        .map(|(name, own)| (name.escape_debug().to_string(), account(own, policy)));
    let mut named = policy.limits()[NAMED..]
        .iter()
        .map(|limit| (limit.name.to_string(), named_limit(limit, policy)));
    let warnings = warnings.0.iter().map(|warning| (warning.key.clone(), warning.message.clone()));
    let disk_title =
        format!("The least time to fill a disk of {}", ByteSize(disk_bytes).display().si());
    let routes_title =
        if policy.options().builtin_routes { "Routes beside the built-in five" } else { "Routes" };
    let sections = [
        ("Warnings", warnings.collect()),
        ("Meter", meter(setup)),
        (
            "Each account's budget",
            rows!["ops" => figures(policy.limits()[OPS].figures, grouped), "bytes" => figures(policy.limits()[BYTES].figures, size)],
        ),
        ("Plans", plans.collect()),
        ("Accounts with their own", accounts.collect()),
        ("Limits", limits(setup)),
        ("Addresses", setup.config.addresses.as_ref().map(addresses).unwrap_or_default()),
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
        (&disk_title, DiskPlan::new(setup, disk_bytes).map(disk).unwrap_or_default()),
        ("Events for the relay", Relay::new(setup).map(relay).unwrap_or_default()),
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
        "hold" => file.meter.hold.map_or("off".into(), |hold| format_duration(hold.0).to_string()),
        "unlisted writes" => match file.meter.unlisted {
            Unlisted::Charge => "charged",
            Unlisted::Free => "free",
        },
        "store" => file.store.as_ref().map_or("in memory".into(), store),
    ]
}

fn store(StoreSection { url, url_env, prefix, timeout, on_failure, .. }: &StoreSection) -> String {
    let place =
        url.as_ref().map(ToString::to_string).or(url_env.as_ref().map(|name| format!("${name}")));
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
        _ if figures.capacity() == 0 => "closed".into(),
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

fn account(AccountPlan { plan, until, .. }: &AccountPlan, policy: &Policy) -> String {
    let mut text = plan.name.as_ref().map(|name| format!("plan {name}; ")).unwrap_or_default();
    text += &if plan.is_exempt { "exempt".into() } else { allowance(plan, policy) };
    text.extend(until.map(|until| format!("; until {}", humantime::format_rfc3339_seconds(until))));
    text
}

fn addresses(section: &AddressesSection) -> Rows {
    let ranges = Vec::from_iter(section.trusted_proxies.iter().map(ToString::to_string));
    rows![
        "trusted_proxies" => if ranges.is_empty() { "none".into() } else { ranges.join(", ") },
        "ipv6_prefix" => section.ipv6_prefix,
        "max" => grouped(section.max as u64),
    ]
}

fn limits(setup: &Setup) -> Rows {
    let (limits, file) = (setup.policy.options(), &setup.config.limits);
    let exact =
        |bytes: Option<u64>| bytes.map(|bytes| format!("{} ({})", size(bytes), grouped(bytes)));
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
    let payer = match route.payer {
        PaidBy::Nobody => return format!("{request}: free"),
        PaidBy::Account => "",
        PaidBy::Address => ", paid by the address",
        PaidBy::AccountOrAddress => ", paid by the account or else the address",
    };
    let ops = if route.ops == 1 { "op" } else { "ops" };
    let bytes = route.max_bytes.map_or("no bytes".into(), |max| format!("up to {}", size(max)));
    let batch = route.batch.as_ref().zip(route.max_batch_writes).map(|(pointer, most)| {
        format!(" for each of up to {} elements of {pointer:?},", grouped(most.into()))
    });
    format!(
        "{request}: {} {ops}{} and {bytes}{payer}",
        grouped(route.ops.into()),
        batch.unwrap_or_default()
    )
}

fn named_limit(limit: &Limit, policy: &Policy) -> String {
    let figures = figures(limit.figures, |figure| amount(figure, limit.unit));
    let spenders = policy.charged_routes().filter(|route| route.weight(limit).is_some());
    let all_paid_by = |payer| spenders.clone().all(|route| route.payer == payer);
    let whose = match &limit.scope {
        _ if limit.is_shared => "for all accounts together".into(),
        scope if scope.is_some() || all_paid_by(PaidBy::Account) => for_each(scope),
        _ if all_paid_by(PaidBy::Address) => "for each address".into(),
        _ => "for each account or address".into(),
    };
    let routes =
        if limit.routes.is_empty() { "every route".into() } else { limit.routes.join(", ") };
    let mut text = format!("{figures} {whose}, spent by {routes}");
    if !limit.collections.is_empty() {
        text += &format!("; only records{} count", only_in(&limit.collections));
    }
    text.extend(limit.weights.iter().map(|(route, weight)| format!("; {route} counts {weight}")));
    text + match limit.counts {
        Counts::All => "",
        Counts::Successes => "; only successes count",
        Counts::Failures => "; only failures count",
    }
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
        "max_connections" => grouped(setup.max_connections as u64),
        "secret" => match &setup.secret {
            SecretSource::Env(name) => format!("from ${name}"),
            SecretSource::File(path) => format!("from {}", path.display()),
        },
        "bypass key" => file.bypass_key_env.as_ref().map_or("off".into(), |name| format!("from ${name}")),
        "state_dir" => file.state_dir.as_ref().map_or("off".into(), |dir| dir.to_string_lossy()),
        "keep" => duration(setup.keep()),
    ]
}

fn plan(setup: &Setup) -> Rows {
    let (plan, capacity) = (CapacityPlan::new(setup), &setup.config.capacity);
    let chosen = plan
        .max_log_bytes_in_an_hour_with_chosen_keys
        .zip(plan.days_to_checkpoint_with_chosen_keys);
    let keys = if chosen.is_some() { ", with ordinary record keys" } else { "" };
    let checkpoint = size(capacity.checkpoint());
    let mut rows = rows![
        "in any hour" => format!(
            "at most {} ops and {}", grouped(plan.max_ops_in_an_hour), size(plan.max_bytes_in_an_hour)
        ),
        "log in such an hour" => format!(
            "{}, {:.1}% of the log's budget of {}{keys}",
            size(plan.max_log_bytes_in_an_hour), plan.percent_of_log_budget, size(capacity.log_budget_bytes)
        ),
        "log once the burst is spent" => format!("{} an hour", size(plan.sustained_log_bytes_per_hour)),
        format!("log reaches {checkpoint}") => format!(
            "in {}, or {} if every hour reached the bound",
            time(plan.days_to_checkpoint), time(plan.days_to_checkpoint_at_bound)
        ),
    ];
    rows.extend(chosen.map(|(in_an_hour, days)| {
        let worst = format!("{} in an hour; {checkpoint} takes {}", size(in_an_hour), time(days));
        ("log with chosen record keys".into(), worst)
    }));
    rows.extend(rows![
        "an empty ops bucket" => format!("is full in {:.1} minutes", plan.minutes_to_refill_ops),
        "the largest request" => format!(
            "{}, once every {}", size(plan.largest_request_bytes), time(plan.seconds_per_largest_request / 86_400.0)
        ),
    ]);
    rows
}

fn time(days: f64) -> String {
    match days * 86_400.0 {
        0.0 => "no time".into(),
        seconds @ ..600.0 => format!("{seconds:.1} seconds"),
        seconds @ ..3_600.0 => format!("{:.1} minutes", seconds / 60.0),
        ..86_400.0 => format!("{:.1} hours", days * 24.0),
        _ => format!("{days:.1} days"),
    }
}

fn disk(plan: DiskPlan) -> Rows {
    let row = |fill: DaysToFill| {
        let [blobs, with_log, with_chosen_keys] =
            [fill.blobs, fill.blobs_and_log, fill.blobs_and_log_with_chosen_keys]
                .map(|days| days.map_or("no bound".into(), time));
        format!(
            "blobs: {blobs}; blobs and log: {with_log}; with chosen record keys: {with_chosen_keys}"
        )
    };
    rows!["one account" => row(plan.one_account), "all accounts" => row(plan.all_accounts)]
}

fn relay(relay: Relay) -> Rows {
    let standing = |most| relay.standing(most);
    let mut rows = rows![
        "the relay takes" => format!("{} from a host of up to {} accounts", relay.limit, grouped(relay.accounts)),
        "one account" => relay.one_account.map_or("no bound".into(), standing),
        "all accounts" => relay.all_accounts.map_or(format!("no bound, as {}", relay.why_unbounded()), standing),
    ];
    if !relay.not_metered.is_empty() {
        let names = short_names(&relay.not_metered);
        rows.extend(rows!["not counted" => format!("{names}; add them to [routes]")]);
    }
    rows
}
