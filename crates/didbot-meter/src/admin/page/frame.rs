//! What every page has: the search box, the problems, and the time at which it was drawn.

use std::{sync::Arc, time::Duration};

use didbot_serve::write_meter::Account;
use futures_util::future::join_all;
use maud::{DOCTYPE, Markup, PreEscaped, html};
use percent_encoding::{NON_ALPHANUMERIC, utf8_percent_encode};
use tokio::time::timeout;

use crate::{
    admin::{
        health::{Check, Health},
        state::{Admin, Current},
    },
    figures::grouped,
    journal::Reading,
};

pub(in crate::admin) const REFRESH_SCRIPT: &str = include_str!("refresh.mjs");
/// How long a page waits for handles. Those that come later are on the next one.
const HANDLES_TIMEOUT: Duration = Duration::from_millis(400);

/// What one page is drawn from.
pub(in crate::admin) struct Page {
    pub(super) admin: Arc<Admin>,
    pub(super) current: Current,
    pub(super) health: Health,
    pub(super) now: Reading,
}

impl Page {
    pub(in crate::admin) async fn new(admin: Arc<Admin>) -> Self {
        admin.journal.restored().await;
        let current = admin.current();
        let health = Health::check(&admin, &current).await;
        Self { now: admin.journal.timeline.read(), admin, current, health }
    }

    /// The whole page. `root` is the way from its own path to the front page's, which is relative
    /// so that a front can serve the pages under a prefix.
    fn document(&self, root: &str, searched: &str, content: &Markup) -> Markup {
        html! {
            (DOCTYPE)
            html lang="en" {
                head {
                    meta charset="utf-8";
                    meta name="viewport" content="width=device-width, initial-scale=1";
                    link rel="icon" href="data:,";
                    title { "didbot-meter" }
                    style { (PreEscaped(include_str!("page.css"))) }
                    script type="module" src={ (root) "refresh.mjs" } {}
                }
                body {
                    header {
                        h1 { a href=(root) { "didbot-meter" } }
                        form action={ (root) "account" } role="search" {
                            input type="search" name="q" value=(searched) required
                                placeholder="Handle, DID or link" aria-label="Handle, DID or link"
                                autocapitalize="none" spellcheck="false";
                            button { "Find" }
                        }
                    }
                    section #stale .alarm role="alert" hidden {
                        h2 { "The proxy does not answer, so this page is out of date" }
                    }
                    main {
                        p #drawn { "Drawn at " (self.now.date_of(self.now.at)) }
                        (content)
                    }
                }
            }
        }
    }

    pub(super) fn with_status(&self, content: &Markup) -> Markup {
        self.document("./", "", &html! { (self.status()) (content) })
    }

    pub(super) fn with_problems(&self, searched: &str, content: &Markup) -> Markup {
        self.document("./", searched, &html! { (self.problems()) (content) })
    }

    pub(in crate::admin) fn not_found(&self, path: &str) -> Markup {
        let root = format!("./{}", "../".repeat(path.matches('/').count().saturating_sub(1)));
        let content = html! {
            (self.problems())
            section #missing {
                h2 { "No such page" }
                p {
                    "There is the " a href=(root) { "status page" } ", "
                    a href={ (root) "health" } { "/health" } " and "
                    a href={ (root) "metrics" } { "/metrics" } "."
                }
            }
        };
        self.document(&root, "", &content)
    }

    fn problems(&self) -> Markup {
        html! { @if !self.health.is_ok() { (self.status()) } }
    }

    fn status(&self) -> Markup {
        let health = &self.health;
        html! {
            section #status .alarm[!health.is_ok()] {
                h2 { @if health.is_ok() { "It is working" } @else { "It needs attention" } }
                @for problem in health.problems() { p.problem { (problem) } }
                @if let Some(reason) = &self.current.reload_error { pre #reload-error { (reason) } }
                p #mode {
                    @if health.is_enforced {
                        strong { "Enforcing." } " A write over its account's budget is refused."
                    } @else {
                        strong { "Shadow mode." } " Refusals are counted, but every write goes through."
                    }
                }
                ul.checks {
                    @for (name, check) in health.checks() { (self.check(name, check)) }
                }
            }
        }
    }

    fn check(&self, name: &str, check: Option<&Check>) -> Markup {
        let state = check.map_or("in memory", |check| check.state);
        let is_idle = matches!(state, "in memory" | "off" | "untested" | "unknown");
        html! {
            li id={ "check-" (name) } .bad[check.is_some_and(Check::has_failed)] .idle[is_idle] {
                @match (name, self.health.active_accounts) {
                    ("accounts", Some(active)) => {
                        "active accounts " strong { (grouped(active)) }
                        " of the relay's " (grouped(self.health.relay_accounts))
                    }
                    ("pds", _) => { "PDS " strong { (state) } }
                    ("shared", _) => { "shared buckets " strong { (state) } }
                    _ => { (name) " " strong { (state) } }
                }
            }
        }
    }

    pub(super) async fn fetch_handles(&self, accounts: impl IntoIterator<Item = &Account>) {
        let due = accounts.into_iter().filter(|account| self.admin.handles.claim(account));
        let fetches = due.cloned().map(|account| {
            let (admin, pds) = (Arc::clone(&self.admin), Arc::clone(&self.current.upstream));
            tokio::spawn(async move { admin.handles.refresh(&account, &pds).await })
        });
        timeout(HANDLES_TIMEOUT, join_all(fetches)).await.ok();
    }

    /// A payer's name, as a link to its page.
    pub(super) fn link(&self, payer: &Account) -> Markup {
        html! {
            @if let Some(handle) = self.admin.handles.of(payer) {
                a href=(url_of(payer)) { bdi { (handle) } } code { (payer.as_str()) }
            } @else {
                a href=(url_of(payer)) { bdi { (payer.as_str()) } }
            }
        }
    }
}

pub(super) fn url_of(payer: &Account) -> String {
    format!("account?q={}", utf8_percent_encode(payer.as_str(), NON_ALPHANUMERIC))
}
