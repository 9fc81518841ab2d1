//! The status page. It runs no script and loads nothing, and `maud` escapes all that it is given.

mod account;
mod chart;
mod overview;

use std::{sync::Arc, time::Duration};

use didbot_budget::{DAY, Figures, HOUR, Limit};
use didbot_serve::write_meter::Account;
use futures_util::future::join_all;
use maud::{DOCTYPE, Markup, PreEscaped, html};
use tokio::time::timeout;

pub(super) use self::{account::render as account, overview::render as overview};
use super::{Admin, Current};
use crate::{figures::duration, limits};

/// How long a page waits for handles. Those that come later are on the next one.
const HANDLES_TIMEOUT: Duration = Duration::from_millis(400);

fn frame(refresh_seconds: Option<u32>, searched: &str, content: Markup) -> String {
    let page = html! {
        (DOCTYPE)
        html lang="en" {
            head {
                meta charset="utf-8";
                meta name="viewport" content="width=device-width, initial-scale=1";
                @if let Some(seconds) = refresh_seconds {
                    meta http-equiv="refresh" content=(seconds);
                }
                link rel="icon" href="data:,";
                title { "didbot-meter" }
                style { (PreEscaped(include_str!("page.css"))) }
            }
            body {
                header {
                    h1 { a href="." { "didbot-meter" } }
                    form action="account" role="search" {
                        input type="search" name="q" value=(searched) placeholder="Handle or DID"
                            aria-label="Handle or DID" autocapitalize="none" spellcheck="false" required;
                        button { "Find" }
                    }
                }
                main { (content) }
            }
        }
    };
    page.into_string()
}

async fn fetch_handles<'a>(
    admin: &Arc<Admin>,
    current: &Current,
    accounts: impl Iterator<Item = &'a Account>,
) {
    let fetches = accounts.filter(|account| admin.handles.claim(account)).map(|account| {
        let (admin, upstream, account) = (admin.clone(), current.upstream.clone(), account.clone());
        tokio::spawn(async move { admin.handles.refresh(&account, &upstream).await })
    });
    timeout(HANDLES_TIMEOUT, join_all(fetches)).await.ok();
}

/// One of an account's limits, as it stands now.
struct Level {
    limit: Limit,
    /// `None` if the limit has a scope, or if the store is down.
    remaining: Option<u64>,
}

impl Level {
    async fn all_of(account: &Account, current: &Current) -> Vec<Self> {
        let budget = current.shared.meter.budget(account).await;
        let remaining =
            |limit: &Limit| match budget.named_limits().find(|it| it.name() == &*limit.name) {
                Some(named) => named.remaining(),
                None if &*limit.name == "ops" => budget.ops()?.remaining(),
                None => budget.bytes()?.remaining(),
            };
        let limits = limits::of(&current.policy, Some(account.as_str())).into_iter().flatten();
        limits.map(|limit| Self { remaining: remaining(&limit), limit }).collect()
    }

    fn percent_used(&self) -> Option<u64> {
        let capacity = u128::from(self.limit.figures.capacity());
        Some((100 * capacity.saturating_sub(self.remaining?.into()) / capacity) as u64)
    }
}

/// How a limit comes back, such as `3,600 an hour`.
fn refill(limit: &Limit) -> String {
    match limit.figures {
        Figures::Bucket(rate) => {
            let period = match rate.period {
                DAY => "a day",
                HOUR => "an hour",
                _ => "a second",
            };
            format!("{} {period}", limits::amount(limit.unit, rate.refill))
        }
        Figures::Window { period, .. } => format!("after {}", duration(period)),
    }
}

/// A limit's name, with what sets it apart.
fn limit_name(limit: &Limit) -> Markup {
    html! {
        (limit.name)
        @if limit.is_shared { small { "shared by all accounts" } }
        @if let Some(scope) = &limit.scope { small { "for each " (scope) } }
    }
}
