//! Is it working? One answer, for `/health`, the gauges and the pages.

use std::{sync::Arc, time::Duration};

use didbot_budget::{Limit, Micros, Policy};
use serde_json::{Value, json};
use tokio::time::timeout;

use super::{
    history::{History, Periods},
    state::{Admin, Current},
};
use crate::{figures::grouped, journal::Journal, pds::identity::Verdict, setup::relay_accounts};

pub(super) const PDS_TIMEOUT: Duration = Duration::from_secs(2);
/// How long one refusal of a light user shows.
const REFUSING_MINUTES: usize = 5;
/// A light user has taken at most one part in so many of a bucket's burst in the last day.
const LIGHT_SHARE: u64 = 10;

pub(super) struct Health {
    pub(super) is_enforced: bool,
    pub(super) pds: Check,
    pub(super) tokens: Check,
    /// `None` if the budgets are kept in memory.
    pub(super) store: Option<Check>,
    pub(super) journal: Check,
    pub(super) config: Check,
    pub(super) shared: Check,
    pub(super) accounts: Check,
    /// `None` until the PDS has listed them.
    pub(super) active_accounts: Option<u64>,
    pub(super) relay_accounts: u64,
}

/// `/health` answers to any name, so no problem may name an account.
pub(super) struct Check {
    pub(super) state: &'static str,
    pub(super) problems: Vec<String>,
}

impl Check {
    fn good(state: &'static str) -> Self {
        Self { state, problems: Vec::new() }
    }

    fn bad(state: &'static str, problem: impl Into<String>) -> Self {
        Self { state, problems: vec![problem.into()] }
    }

    /// It is `ok` if there are no problems.
    fn of(bad_state: &'static str, problems: Vec<String>) -> Self {
        Self { state: if problems.is_empty() { "ok" } else { bad_state }, problems }
    }

    pub(super) fn has_failed(&self) -> bool {
        !self.problems.is_empty()
    }
}

impl Health {
    pub(super) async fn check(admin: &Admin, current: &Current) -> Self {
        let (pds, tokens) = tokio::join!(pds(current), tokens(current));
        let active_accounts = admin.census.active_accounts();
        let relay_accounts = relay_accounts(&current.config);
        Self {
            is_enforced: current.meter().is_enforced(),
            pds,
            tokens,
            store: current.meter().is_store_up().map(store),
            journal: journal(&admin.journal),
            config: config(current),
            shared: shared(&admin.history, &current.meter().policy(), admin.journal.timeline.now()),
            accounts: accounts(active_accounts, relay_accounts),
            active_accounts,
            relay_accounts,
        }
    }

    /// Each has its key in the JSON, which is also its label in the metrics.
    pub(super) fn checks(&self) -> [(&'static str, Option<&Check>); 7] {
        [
            ("pds", Some(&self.pds)),
            ("tokens", Some(&self.tokens)),
            ("store", self.store.as_ref()),
            ("journal", Some(&self.journal)),
            ("config", Some(&self.config)),
            ("shared", Some(&self.shared)),
            ("accounts", Some(&self.accounts)),
        ]
    }

    pub(super) fn problems(&self) -> Vec<&String> {
        let checks = self.checks().into_iter().filter_map(|(_, check)| check);
        checks.flat_map(|check| &check.problems).collect()
    }

    pub(super) fn is_ok(&self) -> bool {
        self.problems().is_empty()
    }

    pub(super) fn is_store_down(&self) -> bool {
        self.store.as_ref().is_some_and(Check::has_failed)
    }

    pub(super) fn to_json(&self) -> Value {
        let mut health = json!({
            "status": if self.is_ok() { "ok" } else { "degraded" },
            "mode": if self.is_enforced { "enforce" } else { "shadow" },
            "problems": self.problems(),
        });
        for (name, check) in self.checks() {
            if let Some(check) = check {
                health[name] = check.state.into();
            }
        }
        health
    }

    pub(super) fn set_gauges(&self) {
        for (name, check) in self.checks() {
            let is_healthy = !check.is_some_and(Check::has_failed);
            metrics::gauge!("didbot_proxy_healthy", "check" => name).set(u8::from(is_healthy));
        }
        if let Some(accounts) = self.active_accounts {
            metrics::gauge!("didbot_proxy_active_accounts").set(accounts as f64);
        }
    }
}

async fn pds(current: &Current) -> Check {
    let problem = match timeout(PDS_TIMEOUT, current.upstream.health()).await {
        Ok(Ok(status)) if !status.is_server_error() => return Check::good("up"),
        Ok(Ok(status)) => format!("the PDS answers its health check with {status}"),
        Ok(Err(failure)) => format!("{:#}", anyhow::Error::from(failure)),
        Err(_) => format!("the PDS did not answer its health check within {PDS_TIMEOUT:?}"),
    };
    Check::bad("down", problem)
}

async fn tokens(current: &Current) -> Check {
    // The verdict waits for the PDS only when the tokens say that the secret is wrong.
    match timeout(PDS_TIMEOUT, current.shared.secret_verdict(&current.upstream)).await {
        Ok(Verdict::Untested) => Check::good("untested"),
        Ok(Verdict::Right) => Check::good("ok"),
        Ok(Verdict::Wrong) | Err(_) => Check::bad(
            "failing",
            "no token's signature verifies; check that the proxy has the PDS's PDS_JWT_SECRET",
        ),
    }
}

fn store(is_up: bool) -> Check {
    if is_up {
        Check::good("up")
    } else {
        Check::bad("down", "the store that keeps the budgets does not answer")
    }
}

fn journal(journal: &Journal) -> Check {
    if journal.has_file() { Check::of("degraded", journal.problems()) } else { Check::good("off") }
}

/// The reason is left out, because it can name an account.
fn config(current: &Current) -> Check {
    match current.reload_error {
        Some(_) => {
            Check::bad("stale", "the last reload failed, so the earlier config still applies")
        }
        None => Check::good("ok"),
    }
}

/// A shared bucket is meant to refuse those who take much of it, and nobody else.
fn shared(history: &History, policy: &Policy, now: Micros) -> Check {
    let periods = [history.accounts(), history.addresses()];
    let refuses_light_users = |limit: &&Arc<Limit>| {
        // One payer's history has no collections, so all of its ops count.
        let limit = Limit { collections: Vec::new(), ..Limit::clone(limit) };
        periods.iter().any(|Periods { hour, day }| {
            let taken = |payer| day.of(payer, now).admitted.amount(&limit, policy);
            hour.latest(REFUSING_MINUTES, now).any(|(payer, usage)| {
                usage.refused_by(&limit, true).is_some()
                    && taken(payer) <= limit.figures.capacity() / LIGHT_SHARE
            })
        })
    };
    let refusing =
        policy.limits().iter().filter(|limit| limit.is_shared).filter(refuses_light_users);
    let problem = |limit: &Arc<Limit>| {
        format!("the shared bucket {} is refusing users who have taken little of it", limit.name)
    };
    Check::of("refusing", refusing.map(problem).collect())
}

fn accounts(active: Option<u64>, limit: u64) -> Check {
    match active {
        None => Check::good("unknown"),
        Some(active) if active <= limit => Check::good("ok"),
        Some(active) => Check::bad(
            "over",
            format!(
                "the PDS has {} active accounts, and a relay drops the posts of those past {}; \
                 once the relay's operator has raised that limit, set proxy.relay_accounts",
                grouped(active),
                grouped(limit)
            ),
        ),
    }
}
