//! One account's page: why was it refused, until when, and what would raise its budget?

use std::{iter, sync::Arc};

use didbot_budget::internal::{Figures, Limit, Rate, Unit, limit};
use didbot_config::internal::Settings;
use didbot_serve::write_meter::Account;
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
    let allowance = current.settings.allowance(Some(account.as_str()), None);

    let content = html! {
        section #account {
            h2 { bdi { (admin.handles.of(&account).as_deref().unwrap_or("No handle")) } }
            p {
                code { (account.as_str()) }
                @match allowance.map(|it| it.plan) {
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
                @if let Some(refused) = record.refused() { (refusal(record, refused, now)) }
            }
        }
        (raise(&account, &refusals, &levels, &current.settings))
        (budget(&levels))
    };
    frame(None, name, content)
}

fn refusal(record: &Record, refused: &Refused, now: Reading) -> Markup {
    let Record { at, call, .. } = record;
    html! {
        div.refusal {
            strong {
                (refused.reason()) ": " (grouped(refused.count))
                @if refused.count == 1 { " time" } @else { " times" }
            }
            p {
                "The last was " (duration(now.at.saturating_sub(*at))) " ago, at " (now.date_of(*at)) ": "
                (call.name()) " (ops: " (grouped(call.ops().unwrap_or(1).into()))
                ", size: " (size(call.bytes())) "). "
                @match refused.wait.map(|wait| at.saturating_add(wait)) {
                    Some(until) if until > now.at => {
                        strong { "Its wait ends at " (now.date_of(until)) ", which is in " (duration(until - now.at)) "." }
                    }
                    Some(until) => { "Its wait ended at " (now.date_of(until)) "." }
                    None => {
                        @if let Some(limit) = &refused.limit { "It is more than the limit " code { (limit) } " takes at once. " }
                        "Waiting does not help."
                    }
                }
                @if !refused.is_enforced { " Shadow mode let it through." }
            }
        }
    }
}

/// Lines that double each limit that refused the account, or else its two own buckets.
fn raise(account: &Account, refusals: &[Record], levels: &[Level], settings: &Settings) -> Markup {
    let name_of = |record: &Record| record.refused()?.limit.clone();
    let mut names = Vec::from_iter(refusals.iter().filter_map(name_of));
    if names.is_empty() {
        names.extend([limit::OPS, limit::BYTES].map(String::from));
    }
    let has_refused = |limit: &str| names.iter().any(|name| name == limit);
    let calls = limits::calls(settings);
    let limits = levels.iter().map(|it| &it.limit).chain(&calls).filter(|it| has_refused(&it.name));
    let mut lines = Vec::from_iter(limits.flat_map(|it| doubled(it, account, refusals)));
    if let Some(cap) = settings.rules.spec().calls.in_flight
        && has_refused(limit::IN_FLIGHT)
    {
        let (section, key) = ("calls".into(), "in_flight".into());
        lines.push(Setting { section, key, value: 2 * u64::from(cap) });
    }
    lines.sort_by(|a, b| a.section.cmp(&b.section));

    let is_past_route_limit =
        |it: &Record| settings.rules.route(it.call.name()).price(&it.call).is_err();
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
                @if refusals.iter().any(is_past_route_limit) {
                    p {
                        "One request was larger than its route allows for any account. That size is set in "
                        code { "[limits]" } ", or with the route."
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
