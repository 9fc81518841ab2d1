//! One account's page: why was it refused, until when, and what would raise its budget?

use std::{iter, sync::Arc, time::SystemTime};

use didbot_budget::{Figures, Limit, Policy, Rate, Route, Unit, name};
use didbot_serve::write_meter::{Account, RefusalKind};
use maud::{Markup, html};

use super::{Level, fetch_handles, frame, limit_name, refill};
use crate::{
    admin::{Admin, Current},
    figures::{duration, grouped, size},
    journal::{Reading, Record, Refused},
    limits::{self, Setting},
};

pub(in crate::admin) async fn render(admin: &Arc<Admin>, current: &Current, name: &str) -> String {
    let account = match name {
        "" => None,
        did if did.starts_with("did:") => did.parse().ok(),
        handle => admin.handles.find(&handle.to_ascii_lowercase(), &current.upstream).await,
    };
    let Some(account) = account else {
        let advice = "Give its whole handle, or its DID.";
        return frame(None, name, html! { section { h2 { "No such account" } p { (advice) } } });
    };
    fetch_handles(admin, current, iter::once(&account)).await;
    let levels = Level::all_of(&account, current).await;
    let (refusals, now) = (admin.history.refusals_of(&account), admin.journal.timeline.read());
    let [hour, day] =
        admin.history.periods().map(|it| it.accounts(now.at).remove(&account).unwrap_or_default());
    let plan = current.policy.plans().of(account.as_str(), SystemTime::now());

    let content = html! {
        section #account {
            h2 { bdi { (admin.handles.of(&account).as_deref().unwrap_or("No handle")) } }
            p {
                code { (account.as_str()) }
                @match (!plan.is_exempt).then_some(&plan.name) {
                    None => " is exempt.",
                    Some(Some(plan)) => { " is on the plan " (plan) "." },
                    Some(None) => {},
                }
            }
            table {
                tr { th { "in the last" } th { "ops" } th { "bytes" } th { "refusals" } }
                @for (period, usage) in [("hour", hour), ("day", day)] {
                    tr {
                        td { (period) } td { (grouped(usage.cost.ops)) }
                        td { (size(usage.cost.bytes)) } td { (grouped(usage.refused())) }
                    }
                }
            }
        }
        section #refusals {
            h2 { "Why it was refused" }
            @if refusals.is_empty() { p { "There is no refusal on record." } }
            @for record in refusals.iter().rev() {
                @if let Some(refused) = record.refused() { (refusal(record, refused, now, &current.policy)) }
            }
        }
        (raise(&account, &refusals, &levels, &current.policy))
        (budget(&levels))
    };
    frame(None, name, content)
}

fn refusal(record: &Record, refused: &Refused, now: Reading, policy: &Policy) -> Markup {
    let Record { at, call, .. } = record;
    let route = policy.route(call.name());
    html! {
        div.refusal {
            strong {
                (refused.reason()) ": " (grouped(record.count))
                @if record.count == 1 { " time" } @else { " times" }
            }
            p {
                "The last was " (duration(now.at.saturating_sub(*at))) " ago, at " (now.date_of(*at)) ": "
                (call.name()) " (ops: " (grouped(call.ops().unwrap_or(1).into()))
                ", size: " (size(call.bytes())) "). "
                @match (refused.wait.map(|wait| at.saturating_add(wait)), &refused.limit) {
                    (Some(until), _) if until > now.at => {
                        strong { "It had to wait until " (now.date_of(until)) ", which is in " (duration(until - now.at)) "." }
                    }
                    (Some(until), _) => { "It had to wait until " (now.date_of(until)) ", which has passed." }
                    _ if is_too_large_for_route(record, policy) => {
                        @let (key, most) = route_limit(route, refused, policy);
                        "It was too large for its route, so waiting does not help. "
                        code { (key) } " sets that size for all accounts, and is now " (most) "."
                    }
                    (None, Some(limit)) => {
                        "It was more than the limit " code { (limit) } " takes at once, so waiting does not help."
                    }
                    (None, None) => "The request was malformed or too slow. No budget changes that.",
                }
                @if !refused.is_enforced { " Shadow mode let it through." }
            }
        }
    }
}

/// Such a refusal names the limit `bytes`, or none, but no account's budget would admit the call.
fn is_too_large_for_route(record: &Record, policy: &Policy) -> bool {
    record.is_cut_short() || policy.route(record.call.name()).price(&record.call).is_err()
}

/// The key that sets the size which `refused` went over, and its value.
fn route_limit(route: &Route, refused: &Refused, policy: &Policy) -> (String, String) {
    let (own, name) =
        (policy.declared_routes().iter().find(|own| own.index == route.index), &route.name);
    if refused.error == RefusalKind::PayloadTooLarge.as_str() {
        let key = match own.and_then(|it| it.max_bytes) {
            Some(_) => format!("routes.{name}.max_bytes"),
            None if &**name == "uploadBlob" => "limits.max_blob_bytes".into(),
            None => "limits.max_body_bytes".into(),
        };
        return (key, size(route.max_cost().bytes));
    }
    let key = match own.and_then(|it| it.max_batch_writes) {
        Some(_) => format!("routes.{name}.max_batch_writes"),
        None => "limits.max_batch_writes".into(),
    };
    (key, grouped(route.max_batch_writes.unwrap_or(1).into()))
}

/// Lines that double each limit that refused the account. If it was never refused, they double its
/// two own buckets.
fn raise(account: &Account, refusals: &[Record], levels: &[Level], policy: &Policy) -> Markup {
    let mut by_budget = refusals.to_vec();
    by_budget.retain(|it| !is_too_large_for_route(it, &policy));
    let mut names = Vec::from_iter(by_budget.iter().filter_map(|it| it.refused()?.limit.clone()));
    if refusals.is_empty() {
        names.extend([name::OPS, name::BYTES].map(String::from));
    }
    let has_refused = |limit: &str| names.iter().any(|name| name == limit);
    let calls = limits::calls(policy);
    let limits = levels.iter().map(|it| &it.limit).chain(&calls).filter(|it| has_refused(&it.name));
    let mut lines = Vec::from_iter(limits.flat_map(|it| doubled(it, account, &by_budget)));
    let caps = [
        (name::IN_FLIGHT, "calls", "in_flight", policy.options().calls.in_flight),
        (name::SCOPES, "limits", "max_scopes", policy.options().max_scopes),
    ];
    for (name, section, key, cap) in caps {
        if let Some(value) = cap.filter(|_| has_refused(name)).map(|it| it.saturating_mul(2).into())
        {
            lines.push(Setting { section: section.into(), key: key.into(), value });
        }
    }
    lines.sort_by(|a, b| a.section.cmp(&b.section));

    html! {
        @if !lines.is_empty() {
            section #raise {
                h2 { "To double its budget" }
                p { "Set these keys in the config, and reload." }
                pre { (limits::toml(lines.iter().map(|line| (line, None)))) }
                @if lines.iter().any(|line| !line.section.starts_with("accounts.")) {
                    p { "Keys outside " code { "[accounts]" } " change the limit for every account." }
                }
                @if levels.iter().any(|it| it.limit.is_shared && has_refused(&it.limit.name)) {
                    p.problem {
                        "A shared bucket keeps the whole host within an outside limit, such as a relay's. "
                        "Raise it only if that limit has room."
                    }
                }
            }
        }
    }
}

fn doubled(limit: &Limit, account: &Account, refusals: &[Record]) -> Vec<Setting> {
    let most = if limit.unit == Unit::Bytes { i64::MAX as u64 } else { u32::MAX.into() };
    let double = |it: u64| it.saturating_mul(2).min(most);
    let by_it = refusals
        .iter()
        .filter(|it| it.refused().is_some_and(|it| it.limit.as_deref() == Some(&limit.name)));
    let largest = by_it.map(|it| {
        if limit.unit == Unit::Bytes { it.call.bytes() } else { it.call.ops().unwrap_or(1).into() }
    });
    let capacity = double(limit.figures.capacity()).max(largest.max().unwrap_or(0).min(most));

    let account = Some(account.as_str());
    let mut lines = vec![Setting::capacity(limit, account, capacity)];
    if let Figures::Bucket(rate) = limit.figures {
        lines.push(Setting::refill(limit, account, Rate { refill: double(rate.refill), ..rate }));
    }
    lines
}

fn budget(levels: &[Level]) -> Markup {
    html! {
        @if !levels.is_empty() {
            section #budget {
                h2 { "Its budget now" }
                table {
                    tr { th { "limit" } th { "left" } th { "of" } th { "comes back" } }
                    @for level @ Level { limit, remaining } in levels {
                        tr {
                            td { (limit_name(limit)) }
                            td {
                                @if let Some((left, percent)) = remaining.zip(level.percent_used()) {
                                    (limits::amount(limit.unit, left)) small { (percent) "% used" }
                                }
                            }
                            td { (limits::amount(limit.unit, limit.figures.capacity())) }
                            td { (refill(limit)) }
                        }
                    }
                }
            }
        }
    }
}
