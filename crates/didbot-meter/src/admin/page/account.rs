//! One account's page: can it write now, and why was it refused? An address has the same page.

use std::time::SystemTime;

use didbot_budget::{Policy, Route, Unit};
use didbot_serve::write_meter::{Account, Call, RefusalKind};
use maud::{Markup, html};

use super::{
    advice::advice,
    frame::Page,
    words::{self, limit_name, refill},
};
use crate::{
    admin::{
        history::Periods,
        search::Miss,
        standing::{Level, Obstacle, Standing},
    },
    figures::{duration, grouped, size},
    journal::{Record, Refused},
    limits::amount,
};

const MATCHES_LISTED: usize = 20;
/// About the size of a post.
const POST_BYTES: u64 = 500;

pub(in crate::admin) async fn payer(page: &Page, searched: &str, payer: &Account) -> Markup {
    let (standing, ()) =
        tokio::join!(Standing::of(payer, page.current.meter()), page.fetch_handles([payer]));
    let refusals = page.admin.history.refusals_of(payer);
    let content = html! {
        (summary(page, payer, &standing))
        section #refusals {
            h2 { "Why it was refused" }
            @if refusals.is_empty() { p { "There is no refusal on record." } }
            @for record in refusals.iter().rev() {
                @if let Some(refused) = record.refused() { (refusal(page, record, refused, &standing)) }
            }
        }
        (advice(page, payer, &standing, &refusals))
        (budget(page, &standing.levels))
    };
    page.with_problems(searched, &content)
}

pub(in crate::admin) async fn missed(
    page: &Page,
    searched: &str,
    miss: Miss,
    similar: &[Account],
) -> Markup {
    let listed = &similar[..similar.len().min(MATCHES_LISTED)];
    page.fetch_handles(listed).await;
    let (title, text) = match miss {
        Miss::Partial if similar.is_empty() => (
            "No match",
            "A part of a name finds only accounts that the proxy has seen. Give the whole handle or DID.",
        ),
        Miss::Partial => ("Matches", "These have it in their handle, DID or address."),
        Miss::NotOnPds => ("No such account", "The PDS has no account by that name."),
        Miss::Inactive => (
            "That account is deactivated or taken down",
            "The PDS does not tell its DID. Search for the DID itself.",
        ),
        Miss::PdsIsSilent => (
            "The PDS could not be asked",
            "So the account may well exist. Only those that the proxy has seen can be found now.",
        ),
    };
    let content = html! {
        section #matches {
            h2 { (title) }
            p { (text) @if miss != Miss::Partial && !listed.is_empty() { " These are similar:" } }
            ul { @for payer in listed { li { (page.link(payer)) } } }
            @if similar.len() > listed.len() {
                p { "There are " (grouped((similar.len() - listed.len()) as u64)) " more." }
            }
        }
    };
    page.with_problems(searched, &content)
}

fn summary(page: &Page, payer: &Account, standing: &Standing) -> Markup {
    let Periods { hour, day } = page.admin.history.periods_of(payer);
    let usages =
        [("hour", hour), ("day", day)].map(|(name, period)| (name, period.of(payer, page.now.at)));
    let has_shadow = usages.iter().any(|(_, usage)| usage.refused(false) > 0);
    let section = standing.policy.plans().account(payer.as_str(), SystemTime::now);
    let until = section.and_then(|section| section.until).map(humantime::format_rfc3339_seconds);
    let is_address = payer.address().is_some();
    html! {
        section #account {
            h2 { bdi { (page.admin.handles.of(payer).unwrap_or_else(|| payer.as_str().into())) } }
            @if !is_address { p #verdict { (verdict(page, standing)) } }
            p {
                code { (payer.as_str()) }
                @match &standing.plan.name {
                    _ if is_address => " is an address. It pays for calls that have no account",
                    _ if standing.is_blocked() => " is blocked",
                    _ if standing.plan.is_exempt => " is exempt",
                    Some(plan) => { " is on the plan " (plan) },
                    None if section.is_some() => " has a budget of its own",
                    None => " has the default budget",
                }
                @if let Some(until) = until { " until " (until.to_string().replace('T', " ").replace('Z', " UTC")) }
                "."
            }
            table {
                tr { th { "last" } th { "ops" } th { "bytes" } th { "held" } th { "failed" } th { "refused" } }
                @for (period, usage) in &usages {
                    tr {
                        td { (period) } td { (grouped(usage.written().ops)) } td { (size(usage.written().bytes)) }
                        td { (grouped(usage.held)) } td { (grouped(usage.failed)) }
                        td {
                            (grouped(usage.refused(true)))
                            @if has_shadow { small { (grouped(usage.refused(false))) " in shadow mode" } }
                        }
                    }
                }
            }
            p.note { (words::OPS) }
        }
    }
}

/// Whether a post would go through now.
fn verdict(page: &Page, standing: &Standing) -> Markup {
    let (health, post) = (&page.health, Call::new("createRecord").with_bytes(POST_BYTES));
    let no = |why: Markup| html! { strong.bad { "It cannot write now." } " " (why) };
    match standing.obstacle(&post, None) {
        _ if health.pds.has_failed() => no(html! { "The PDS is down." }),
        _ if !health.is_enforced => {
            html! { strong.good { "It can write now." } " Shadow mode lets every write through." }
        }
        _ if health.tokens.has_failed() => no(html! { "The proxy rejects every token." }),
        Some(Obstacle::Spent(_)) | None if health.is_store_down() => html! {
            strong.bad { "It may not be able to write now." }
            " The store is down, so " code { "store.on_failure" } " decides."
        },
        Some(Obstacle::Spent(level)) if let Some(hold) = standing.policy.options().hold => html! {
            strong.bad { "It cannot write at once." } " " (has_no_room(level))
            " A write waits up to " (humantime::format_duration(hold)) " for room, and is refused if it needs longer."
        },
        Some(obstacle) => no(explain(&obstacle, &post, &standing.policy)),
        None => html! { strong.good { "It can write now." } },
    }
}

/// What happened then comes from the record alone. Only what follows "Now" is by today's config.
fn refusal(page: &Page, record: &Record, refused: &Refused, standing: &Standing) -> Markup {
    let (Record { at, call, count, .. }, now) = (record, page.now);
    let was = if refused.is_enforced { "was" } else { "would have been" };
    // A refusal that stays charged is of an upload that was cut off.
    let is_size_known = !record.is_cut_short() && !record.is_charged;
    let obstacle = standing.obstacle(call, refused.limit.as_deref());
    html! {
        div.refusal {
            strong {
                (words::reason(refused.reason())) ": " (grouped(*count))
                @if *count == 1 { " time" } @else { " times" }
                @if !refused.is_enforced { ", in shadow mode" }
            }
            p.then {
                "The last was " (duration(now.at.saturating_sub(*at))) " ago, at " (now.date_of(*at)) ": "
                (call.name()) " (ops: " (grouped(call.ops().unwrap_or(1).into())) ", size: "
                @if is_size_known { (size(call.bytes())) } @else { "unknown" } "). "
                @match (refused.wait, &*refused.error, &refused.limit) {
                    (Some(wait), ..) => { "It " (was) " told to wait " (duration(wait)) "." }
                    (None, "Forbidden", Some(limit)) => { "The limit " code { (limit) } " was closed to it." }
                    (None, "RequestTimeout", _) => "Its body did not arrive in time.",
                    (None, "UnsupportedMediaType", _) => "Its body was in an encoding that the meter cannot read.",
                    (None, "InvalidRequest", None) => "It was malformed, or had too many writes.",
                    (None, ..) => "It was larger than was then allowed, so no wait could help.",
                }
                @if !refused.is_enforced { " Shadow mode let it through." }
            }
            p.now {
                strong { "Now: " }
                @match obstacle {
                    _ if !is_size_known && refused.error == RefusalKind::PayloadTooLarge.as_str() => (route_limit(standing.policy.route(call.name()), Unit::Bytes, &standing.policy)),
                    Some(Obstacle::Spent(_)) | None if page.health.is_store_down() => "What is left is not known while the store is down.",
                    Some(obstacle) => (explain(&obstacle, call, &standing.policy)),
                    None if is_unknown(refused, standing) => "That limit is counted apart for each app, which this page does not show.",
                    None if !is_size_known => "Its budget has room for the part that had arrived.",
                    None => "Its budget has room for the same write.",
                }
            }
        }
    }
}

fn is_unknown(refused: &Refused, standing: &Standing) -> bool {
    let level = refused.limit.as_deref().and_then(|name| standing.level(name));
    level.is_some_and(|level| level.remaining.is_none())
}

fn explain(obstacle: &Obstacle<'_>, call: &Call, policy: &Policy) -> Markup {
    match obstacle {
        Obstacle::Route(unit) => {
            html! { "It is too large for any account. " (route_limit(policy.route(call.name()), *unit, policy)) }
        }
        Obstacle::Closed(level) => {
            html! { "The limit " code { (level.limit.name) } " is closed to it." }
        }
        Obstacle::Capacity(Level { limit, figures, .. }) => html! {
            "The limit " code { (limit.name) } " takes at most " (amount(limit.unit, figures.capacity())) " at once."
        },
        Obstacle::Spent(level) => has_no_room(level),
    }
}

fn has_no_room(Level { limit, .. }: &Level) -> Markup {
    html! {
        @if limit.is_shared { "The shared bucket " } @else { "Its limit " }
        code { (limit.name) } " has no room for it."
    }
}

/// The key that sets the most that `route` takes, and its value.
fn route_limit(route: &Route, unit: Unit, policy: &Policy) -> Markup {
    let name = &*route.name;
    let is_declared = policy.declared_routes().iter().any(|declared| declared.index == route.index);
    let (key, most) = match unit {
        Unit::Bytes => {
            let key = match name {
                _ if is_declared && route.max_bytes != policy.options().max_body_bytes => {
                    format!("routes.{name}.max_bytes")
                }
                "uploadBlob" => "limits.max_blob_bytes".into(),
                _ => "limits.max_body_bytes".into(),
            };
            (key, size(route.max_cost().bytes))
        }
        Unit::Ops | Unit::Calls => {
            let is_own = is_declared && route.max_batch_writes != policy.options().max_batch_writes;
            let section = if is_own { format!("routes.{name}") } else { "limits".into() };
            (
                format!("{section}.max_batch_writes"),
                grouped(route.max_batch_writes.unwrap_or(1).into()),
            )
        }
    };
    html! { code { (key) } " sets that size for all accounts, and is " (most) "." }
}

fn budget(page: &Page, levels: &[Level]) -> Markup {
    html! {
        @if !levels.is_empty() {
            section #budget {
                h2 { "Its budget now" }
                table {
                    tr { th { "limit" } th { "left" } th { "of" } th { "comes back" } }
                    @for level @ Level { limit, figures, remaining } in levels {
                        tr {
                            td { (limit_name(limit)) }
                            td {
                                @if let Some(left) = remaining.filter(|_| !page.health.is_store_down()) {
                                    (amount(limit.unit, left))
                                    @if limit.is_shared {
                                        small { "for it" }
                                    } @else if let Some(percent) = level.percent_used() {
                                        small { (percent) "% used" }
                                    }
                                } @else {
                                    "unknown"
                                }
                            }
                            td { (amount(limit.unit, figures.capacity())) }
                            td { (refill(limit, *figures)) }
                        }
                    }
                }
            }
        }
    }
}
