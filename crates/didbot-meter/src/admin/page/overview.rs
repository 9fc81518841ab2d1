//! The front page: is it working, who writes most, and who is refused?

use std::{cmp::Reverse, collections::HashMap, sync::Arc};

use didbot_budget::{Figures, HOUR, Limit, Micros, Unit};
use didbot_serve::write_meter::Account;
use futures_util::future::join_all;
use maud::{Markup, html};
use percent_encoding::{NON_ALPHANUMERIC, utf8_percent_encode};

use super::{Level, chart::Chart, fetch_handles, frame, limit_name, refill};
use crate::{
    admin::{
        Admin, Current,
        health::Health,
        history::{Period, Slot, Usage},
    },
    figures::{grouped, size},
    limits,
};

const REFRESH_SECONDS: u32 = 60;
const WRITERS_LISTED: usize = 10;
const REFUSED_LISTED: usize = 20;

/// What an account did in the last hour and in the last day.
struct Row<'a> {
    account: &'a Account,
    hour: Usage,
    day: Usage,
}

pub(in crate::admin) async fn render(
    admin: &Arc<Admin>,
    current: &Current,
    health: &Health,
) -> String {
    let ([hour, day], now) = (admin.history.periods(), admin.journal.timeline.now());
    let rows = rows(hour.accounts(now), day.accounts(now));
    let writers = top_writers(&rows);
    let refused_rows = top(&rows, REFUSED_LISTED, |row| row.day.refused());
    fetch_handles(admin, current, writers.iter().chain(&refused_rows).map(|row| row.account)).await;

    let levels = join_all(writers.iter().map(|row| Level::all_of(row.account, current))).await;
    let refused = if health.is_enforced { "refused" } else { "would be refused" };
    let shared_buckets = shared_buckets(current, &day, now, refused).await;
    let content = html! {
        (status(health))
        (writes(&hour, &day, now, refused))
        (shared_buckets)
        (most_active(admin, &writers, &levels))
        (most_refused(admin, &refused_rows, health.is_enforced))
        (budget(current))
        p {
            "Accounts tracked: " (grouped(current.shared.meter.accounts_tracked() as u64))
            " · " a href="metrics" { "metrics" } " · " a href="health" { "health" }
            " · version " (env!("CARGO_PKG_VERSION"))
        }
    };
    frame(Some(REFRESH_SECONDS), "", content)
}

fn rows<'a>(
    mut hour: HashMap<&'a Account, Usage>,
    day: HashMap<&'a Account, Usage>,
) -> Vec<Row<'a>> {
    let row = |(account, day)| Row { account, hour: hour.remove(account).unwrap_or_default(), day };
    day.into_iter().map(row).collect()
}

fn top<'a, 'b>(rows: &'a [Row<'b>], count: usize, by: fn(&Row<'_>) -> u64) -> Vec<&'a Row<'b>> {
    let mut rows = Vec::from_iter(rows.iter().filter(|row| by(row) > 0));
    rows.sort_unstable_by_key(|row| (Reverse(by(row)), row.account.as_str()));
    rows.truncate(count);
    rows
}

/// The heaviest of the day and of the hour, in ops and in bytes.
fn top_writers<'a, 'b>(rows: &'a [Row<'b>]) -> Vec<&'a Row<'b>> {
    let mut writers = [
        top(rows, WRITERS_LISTED, |row| row.day.cost.ops),
        top(rows, WRITERS_LISTED / 2, |row| row.hour.cost.ops),
        top(rows, WRITERS_LISTED / 3, |row| row.day.cost.bytes),
        top(rows, WRITERS_LISTED / 3, |row| row.hour.cost.bytes),
    ]
    .concat();
    writers.sort_unstable_by_key(|row| (Reverse(row.day.cost.ops), row.account.as_str()));
    writers.dedup_by_key(|row| row.account);
    writers
}

fn status(health: &Health) -> Markup {
    let problems = health.problems();
    html! {
        section #status {
            h2 { @if problems.is_empty() { "It is working" } @else { "It needs attention" } }
            p #mode {
                @if health.is_enforced {
                    strong { "Enforcing." } " A write over its account's budget is refused."
                } @else {
                    strong { "Shadow mode." } " Refusals are counted, but every write goes through."
                }
            }
            ul.checks {
                @for (name, check) in health.checks() {
                    @let state = check.map_or("in memory", |check| check.state);
                    li id={ "check-" (name) } .bad[check.is_some_and(|check| check.has_failed())] {
                        @if name == "pds" { "PDS" } @else { (name) } " " strong { (state) }
                    }
                }
            }
            p { "A relay takes " (health.relay_accounts) " accounts." }
            @for problem in problems { p.problem { (problem) } }
        }
    }
}

fn writes(hour: &Period, day: &Period, now: Micros, refused: &str) -> Markup {
    let counts = |it: &Slot| [it.admitted.calls(), it.refused.calls(), it.unidentified];
    let series = [("admitted", "admitted"), ("refused", refused), ("unidentified", "unidentified")];
    let chart = |period: &Period| Chart {
        series: &series,
        bars: period.slots(now).map(|slot| slot.map(counts).unwrap_or_default()).collect(),
        unit: Unit::Calls,
        bound: None,
    };
    let (hour, day) = (chart(hour), chart(day));
    html! {
        div.pair {
            section { h2 { "Writes in the last hour" } (hour.totals("")) (hour.minutes()) }
            section { h2 { "Writes in the last day" } (day.totals("day-")) (day.hours()) }
        }
    }
}

/// For each shared bucket, the day's writes in its unit, under a line at its refill.
async fn shared_buckets(current: &Current, day: &Period, now: Micros, refused: &str) -> Markup {
    let policy = &current.policy;
    // An account that has used none of a shared bucket may take all that is in it.
    let nobody = "nobody".parse().expect("it is an account");
    let levels = Level::all_of(&nobody, current).await;
    let section = |(index, limit): (usize, &Arc<Limit>)| {
        let Figures::Bucket(rate) = limit.figures else { return None };
        let level = levels.iter().find(|it| it.limit.is_shared && it.limit.name == limit.name)?;
        let amounts =
            |it: &Slot| [it.admitted.amount(policy, index), it.refused.amount(policy, index), 0];
        let chart = Chart {
            series: &[("admitted", "admitted"), ("refused", refused)],
            bars: day.slots(now).map(|slot| slot.map(amounts).unwrap_or_default()).collect(),
            unit: limit.unit,
            bound: Some(rate.refill / (rate.period / HOUR).max(1)),
        };
        let amount = |it| limits::amount(limit.unit, it);
        Some(html! {
            section.shared {
                h2 { "The shared bucket " code { (limit.name) } }
                p {
                    @if let Some(left) = level.remaining {
                        strong { (amount(left)) " of " (amount(rate.burst)) " left." } " "
                    }
                    "The bars are the " (limit.unit) " of all accounts in each hour. The line is the refill, "
                    (refill(limit)) ". Admitted writes above it use up the burst."
                }
                (chart.hours())
            }
        })
    };
    html! { @for section in policy.limits().iter().enumerate().filter_map(section) { (section) } }
}

fn most_active(admin: &Admin, rows: &[&Row<'_>], levels: &[Vec<Level>]) -> Markup {
    let cost =
        |usage: &Usage| html! { (grouped(usage.cost.ops)) small { (size(usage.cost.bytes)) } };
    let nearest = |levels: &[Level]| {
        let used = levels.iter().filter_map(|it| Some((it.percent_used()?, &it.limit.name)));
        match used.rev().max_by_key(|(percent, _)| *percent) {
            Some((percent, name)) => html! { (percent) "% of " (name) (gauge(percent)) },
            None if levels.is_empty() => html! { "exempt" },
            None => html! { "unknown" },
        }
    };
    html! {
        section #writers {
            h2 { "Who writes most" }
            @if rows.is_empty() {
                p { "Nobody wrote in the last day." }
            } @else {
                table {
                    tr { th { "account" } th { "ops, day" } th { "ops, hour" } th { "nearest limit" } }
                    @for (row, levels) in rows.iter().zip(levels) {
                        tr {
                            td { (name(admin, row.account)) }
                            td { (cost(&row.day)) } td { (cost(&row.hour)) } td { (nearest(levels)) }
                        }
                    }
                }
            }
        }
    }
}

fn gauge(percent: u64) -> Markup {
    let class = if percent < 90 { "admitted" } else { "refused" };
    html! { span.gauge { i class=(class) style={ "width:" (percent) "%" } {} } }
}

fn most_refused(admin: &Admin, rows: &[&Row<'_>], is_enforced: bool) -> Markup {
    html! {
        section #accounts {
            h2 { @if is_enforced { "Who was refused" } @else { "Who would be refused" } }
            @if rows.is_empty() {
                p { "No account went over a limit in the last day." }
            } @else {
                table {
                    tr { th { "account" } th { "day" } th { "hour" } th { "by limit" } }
                    @for row in rows {
                        tr {
                            td { (name(admin, row.account)) }
                            td { (grouped(row.day.refused())) } td { (grouped(row.hour.refused())) }
                            td { @for (reason, count) in &row.day.refusals { div { (reason) " " (grouped(*count)) } } }
                        }
                    }
                }
            }
        }
    }
}

fn name(admin: &Admin, account: &Account) -> Markup {
    let link = format!("account?q={}", utf8_percent_encode(account.as_str(), NON_ALPHANUMERIC));
    html! {
        a href=(link) { bdi { (admin.handles.of(account).as_deref().unwrap_or("no handle")) } }
        code { (account.as_str()) }
    }
}

fn budget(current: &Current) -> Markup {
    html! {
        section #budget {
            h2 { "Each account's budget" }
            table {
                tr { th { "limit" } th { "at once" } th { "comes back" } }
                @for limit in limits::of(&current.policy, None).iter().flatten() {
                    tr {
                        td { (limit_name(limit)) }
                        td { (limits::amount(limit.unit, limit.figures.capacity())) }
                        td { (refill(limit)) }
                    }
                }
            }
        }
    }
}
