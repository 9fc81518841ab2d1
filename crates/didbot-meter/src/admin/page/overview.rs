//! The front page: is it working, who writes most, and who is refused?

use std::{cmp::Reverse, sync::Arc};

use didbot_budget::{DAY, HOUR, Limit, Micros, Policy, SECOND, Unit};
use didbot_serve::write_meter::Account;
use futures_util::future::join_all;
use maud::{Markup, html};

use super::{
    chart::{Chart, Series},
    frame::{Page, url_of},
    words::{self, limit_name, refill},
};
use crate::{
    admin::{
        history::{Period, Periods, Slot, Traffic, Usage},
        standing::{Standing, is_spent_by},
    },
    figures::{grouped, size},
    limits::amount,
};

const WRITERS_LISTED: usize = 10;
const REFUSED_LISTED: usize = 20;
const ADDRESSES_LISTED: usize = 5;

/// What a payer did in the last hour and in the last day.
struct Row<'a> {
    payer: &'a Account,
    hour: Usage,
    day: Usage,
}

pub(in crate::admin) async fn overview(page: &Page) -> Markup {
    let (history, meter, now) = (&page.admin.history, page.current.meter(), page.now.at);
    let (accounts, addresses) = (history.accounts(), history.addresses());
    let rows = rows(&accounts, now);
    let writers = top_writers(&rows);
    let refused = top(&rows, REFUSED_LISTED, |row| row.day.all_refused());

    // An account that has used none of a shared bucket may take all that is in it.
    let newcomer = "newcomer".parse().expect("it is an account");
    let (standings, budget, ()) = tokio::join!(
        join_all(writers.iter().map(|row| Standing::of(row.payer, meter))),
        meter.budget(&newcomer),
        page.fetch_handles(writers.iter().chain(&refused).map(|row| row.payer)),
    );
    let policy = meter.policy();
    let shared = policy.limits().iter().filter(|limit| limit.is_shared);
    let shared = Vec::from_iter(shared.map(|limit| (limit, budget.remaining(limit))));

    page.with_status(&html! {
        (writes(page, &accounts))
        (shared_buckets(&shared, &policy, [&accounts.day, &addresses.day], now))
        (most_active(page, &writers, &standings))
        (most_refused(page, &refused))
        (busiest_addresses(page, &addresses))
        (default_budget(&policy))
        p {
            "Accounts tracked: " (grouped(meter.accounts_tracked() as u64))
            " · " a href="metrics" { "metrics" } " · " a href="health" { "health" }
            " · version " (env!("CARGO_PKG_VERSION"))
        }
    })
}

fn rows(periods: &Periods, now: Micros) -> Vec<Row<'_>> {
    let mut hour = periods.hour.by_payer(now);
    let row = |(payer, day)| Row { payer, hour: hour.remove(payer).unwrap_or_default(), day };
    periods.day.by_payer(now).into_iter().map(row).collect()
}

fn top<'a, 'b>(rows: &'a [Row<'b>], count: usize, by: fn(&Row<'_>) -> u64) -> Vec<&'a Row<'b>> {
    let mut rows = Vec::from_iter(rows.iter().filter(|row| by(row) > 0));
    rows.sort_by_cached_key(|row| (Reverse(by(row)), row.payer.as_str()));
    rows.truncate(count);
    rows
}

/// The heaviest of the day and of the hour, in ops and in bytes, and those that fail most.
fn top_writers<'a, 'b>(rows: &'a [Row<'b>]) -> Vec<&'a Row<'b>> {
    let mut writers = [
        top(rows, WRITERS_LISTED, |row| row.day.written().ops),
        top(rows, WRITERS_LISTED / 2, |row| row.hour.written().ops),
        top(rows, WRITERS_LISTED / 3, |row| row.day.written().bytes),
        top(rows, WRITERS_LISTED / 3, |row| row.hour.written().bytes),
        top(rows, WRITERS_LISTED / 3, |row| row.day.failed),
    ]
    .concat();
    writers.sort_unstable_by_key(|row| (Reverse(row.day.written().ops), row.payer.as_str()));
    writers.dedup_by_key(|row| row.payer);
    writers
}

/// A way for a write to end.
struct Ending {
    class: &'static str,
    label: &'static str,
    meaning: &'static str,
    count: fn(&Slot) -> u64,
}

const ENDINGS: [Ending; 6] = [
    Ending {
        class: "admitted",
        label: "admitted",
        meaning: "went to the PDS at once",
        count: |slot| slot.all.admitted.calls() - slot.all.held,
    },
    Ending {
        class: "held",
        label: "held",
        meaning: "waited for room in a limit, or in shadow mode would have, and then went to the PDS",
        count: |slot| slot.all.held,
    },
    Ending {
        class: "failed",
        label: "failed",
        meaning: "passed the meter, but the PDS turned it down or did not answer",
        count: |slot| slot.all.failed,
    },
    Ending {
        class: "shadow",
        label: "would be refused",
        meaning: "broke a limit, but shadow mode let it through",
        count: |slot| slot.all.refused(false),
    },
    Ending {
        class: "refused",
        label: "refused",
        meaning: "broke a limit, and did not land",
        count: |slot| slot.all.refused(true),
    },
    Ending {
        class: "unidentified",
        label: "unidentified",
        meaning: "had no valid token, so it is on nobody's page; a few are normal, as tokens expire",
        count: |slot| slot.unidentified,
    },
];

fn writes(page: &Page, Periods { hour, day }: &Periods) -> Markup {
    let now = page.now.at;
    let other_mode = if page.health.is_enforced { "shadow" } else { "refused" };
    let has_happened =
        |ending: &Ending| day.slots(now).flatten().any(|slot| (ending.count)(slot) > 0);
    let endings =
        ENDINGS.iter().filter(|ending| ending.class != other_mode || has_happened(ending));
    let chart = |period: &Period| {
        let series = endings.clone().map(|&Ending { class, label, count, .. }| Series {
            class,
            label,
            values: period.slots(now).map(|slot| slot.map_or(0, count)).collect(),
        });
        Chart { series: series.collect(), unit: Unit::Calls, bound: None }
    };
    let (hour, day) = (chart(hour), chart(day));
    html! {
        section #writes {
            div.pair {
                div { h2 { "Writes in the last hour" } (hour.totals("")) (hour.minutes()) }
                div { h2 { "Writes in the last day" } (day.totals("day-")) (day.hours()) }
            }
            ul.legend {
                @for ending in endings {
                    li { i class=(ending.class) {} strong { (ending.label) } " " (ending.meaning) }
                }
            }
        }
    }
}

/// What is left of each, and charts of the day.
fn shared_buckets(
    levels: &[(&Arc<Limit>, Option<u64>)],
    policy: &Policy,
    days: [&Period; 2],
    now: Micros,
) -> Markup {
    let chart = |limit: &Limit| {
        let series = |class, label, traffic: &dyn for<'a> Fn(&'a Usage) -> Option<&'a Traffic>| {
            let amount = |slot: Option<&Slot>| Some(traffic(&slot?.all)?.amount(limit, policy));
            let [accounts, addresses] = days.map(|day| day.slots(now).map(amount));
            let sums =
                accounts.zip(addresses).map(|(a, b)| a.unwrap_or(0).saturating_add(b.unwrap_or(0)));
            Series { class, label, values: sums.collect() }
        };
        let (refill, period) = limit.figures.sustained();
        let series = vec![
            series("admitted", "admitted", &|usage| Some(&usage.admitted)),
            series("shadow", "would be refused", &|usage| usage.refused_by(limit, false)),
            series("refused", "refused", &|usage| usage.refused_by(limit, true)),
        ];
        Chart { series, unit: limit.unit, bound: Some(refill / (period / HOUR).max(1)) }
    };
    // Hours say little of a bucket that fills in seconds or in weeks.
    let has_chart = |limit: &Limit| (60 * SECOND..=DAY).contains(&limit.figures.time_to_recover());
    let charts =
        levels.iter().filter(|(limit, _)| has_chart(limit)).map(|(limit, _)| (limit, chart(limit)));
    html! {
        @if !levels.is_empty() {
            section #shared {
                h2 { "Shared by all accounts" }
                table {
                    tr { th { "bucket" } th { "left" } th { "of" } th { "comes back" } }
                    @for (limit, remaining) in levels {
                        tr {
                            td { (limit.name) }
                            td { (remaining.map_or("unknown".into(), |left| amount(limit.unit, left))) }
                            td { (amount(limit.unit, limit.figures.capacity())) }
                            td { (refill(limit, limit.figures)) }
                        }
                    }
                }
                div.pair {
                    @for (limit, chart) in charts.filter(|(_, chart)| !chart.is_empty()) {
                        div {
                            p { strong { (limit.name) } ", in " (limit.unit) " an hour. The line is what comes back." }
                            (chart.hours())
                        }
                    }
                }
            }
        }
    }
}

fn most_active(page: &Page, rows: &[&Row<'_>], standings: &[Standing]) -> Markup {
    let written = |usage: &Usage| {
        html! {
            (grouped(usage.written().ops)) small { (size(usage.written().bytes)) }
            @if usage.failed > 0 { small { (grouped(usage.failed)) " failed" } }
        }
    };
    let used = |standing: &Standing| match standing.most_used() {
        _ if standing.is_blocked() => html! { "blocked" },
        _ if standing.plan.is_exempt => html! { "exempt" },
        Some((level, percent)) if !page.health.is_store_down() => {
            let class = if percent < 90 { "admitted" } else { "refused" };
            html! {
                (percent) "% of " (level.limit.name)
                span.gauge { i class=(class) style={ "width:" (percent) "%" } {} }
            }
        }
        _ => html! { "unknown" },
    };
    html! {
        section #writers .payers {
            h2 { "Who writes most" }
            @if rows.is_empty() {
                p { "Nobody wrote in the last day." }
            } @else {
                table {
                    tr { th { "account" } th { "ops, day" } th { "ops, hour" } th { "own budget used" } th {} }
                    @for (row, standing) in rows.iter().zip(standings) {
                        tr {
                            td { (page.link(row.payer)) }
                            td { (written(&row.day)) } td { (written(&row.hour)) } td { (used(standing)) }
                            td { a href={ (url_of(row.payer)) "#advice" } { @if standing.is_blocked() { "unblock" } @else { "block" } } }
                        }
                    }
                }
                p.note { (words::OPS) }
            }
        }
    }
}

fn most_refused(page: &Page, rows: &[&Row<'_>]) -> Markup {
    let has = |is_enforced| rows.iter().any(|row| row.day.refused(is_enforced) > 0);
    html! {
        section #accounts .payers {
            h2 {
                @match (has(true), has(false)) {
                    (true, true) => "Who was refused, or would have been",
                    (false, true) => "Who would be refused",
                    (false, false) if !page.health.is_enforced => "Who would be refused",
                    (_, false) => "Who was refused",
                }
            }
            @if rows.is_empty() {
                p { "No account went over a limit in the last day." }
            } @else {
                table {
                    tr { th { "account" } th { "day" } th { "hour" } th { "why" } }
                    @for row in rows {
                        tr {
                            td { (page.link(row.payer)) }
                            td { (grouped(row.day.all_refused())) } td { (grouped(row.hour.all_refused())) }
                            td { (reasons(&row.day)) }
                        }
                    }
                }
            }
        }
    }
}

fn reasons(usage: &Usage) -> Markup {
    html! {
        @for refusals in &usage.refusals {
            div {
                (words::reason(&refusals.reason)) " " (grouped(refusals.traffic.calls()))
                @if !refusals.is_enforced { small { "in shadow mode" } }
            }
        }
    }
}

fn busiest_addresses(page: &Page, periods: &Periods) -> Markup {
    let rows = rows(periods, page.now.at);
    let rows = top(&rows, ADDRESSES_LISTED, |row| {
        row.day.admitted.calls() + row.day.failed + row.day.all_refused()
    });
    let total = |count: fn(&Usage) -> u64| {
        grouped(periods.day.slots(page.now.at).flatten().map(|slot| count(&slot.all)).sum())
    };
    html! {
        @if !rows.is_empty() {
            section #addresses .payers {
                h2 { "Callers with no account, in the last day" }
                table {
                    tr { th { "address" } th { "admitted" } th { "failed" } th { "refused" } }
                    @for row in rows {
                        tr {
                            td { (page.link(row.payer)) }
                            td { (grouped(row.day.admitted.calls())) } td { (grouped(row.day.failed)) }
                            td { @if row.day.refusals.is_empty() { "0" } (reasons(&row.day)) }
                        }
                    }
                    tr {
                        td { "all addresses" }
                        td { (total(|usage| usage.admitted.calls())) } td { (total(|usage| usage.failed)) }
                        td { (total(Usage::all_refused)) }
                    }
                }
                p.note { "Logins, sign-ups and the PDS's account pages are charged to the caller's address." }
            }
        }
    }
}

fn default_budget(policy: &Policy) -> Markup {
    let is_own = |limit: &&Arc<Limit>| !limit.is_shared && is_spent_by(limit, false, policy);
    html! {
        section #budget {
            h2 { "Each account's budget" }
            table {
                tr { th { "limit" } th { "at once" } th { "comes back" } }
                @for limit in policy.limits().iter().filter(is_own) {
                    tr {
                        td { (limit_name(limit)) }
                        td { (amount(limit.unit, limit.figures.capacity())) }
                        td { (refill(limit, limit.figures)) }
                    }
                }
            }
        }
    }
}
