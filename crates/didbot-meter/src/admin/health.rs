//! Is it working? One answer, for `/health`, the gauges and the page.

use std::time::Duration;

use serde_json::{Value, json};
use tokio::time::timeout;

use super::Current;
use crate::{
    journal::Journal,
    pds::{Client, identity::Verdict},
};

const PDS_TIMEOUT: Duration = Duration::from_secs(2);

pub(super) struct Health {
    pub(super) is_enforced: bool,
    pub(super) is_stale: bool,
    /// The store is among them only if there is one.
    pub(super) checks: Vec<Check>,
}

pub(super) struct Check {
    /// Its key in the JSON, and its label in the metrics.
    pub(super) name: &'static str,
    pub(super) state: &'static str,
    pub(super) problems: Vec<String>,
}

impl Check {
    fn good(name: &'static str, state: &'static str) -> Self {
        Self { name, state, problems: Vec::new() }
    }

    fn bad(name: &'static str, state: &'static str, problem: impl Into<String>) -> Self {
        Self { name, state, problems: vec![problem.into()] }
    }
}

impl Health {
    pub(super) async fn check(current: &Current, journal: &Journal) -> Self {
        let meter = &current.shared.meter;
        let verdict = timeout(PDS_TIMEOUT, current.shared.secret_verdict(&current.upstream));
        let (pds, verdict) = tokio::join!(ask_pds(&current.upstream), verdict);
        let pds = match pds {
            Ok(()) => Check::good("pds", "up"),
            Err(problem) => Check::bad("pds", "down", problem),
        };
        // The verdict waits for the PDS only when the tokens say that the secret is wrong.
        let tokens = match verdict.unwrap_or(Verdict::Wrong) {
            Verdict::Untested => Check::good("tokens", "untested"),
            Verdict::Right => Check::good("tokens", "ok"),
            Verdict::Wrong => Check::bad(
                "tokens",
                "failing",
                "no token's signature verifies; check that the proxy has the PDS's PDS_JWT_SECRET",
            ),
        };
        let store = meter.is_store_up().map(|is_up| match is_up {
            true => Check::good("store", "up"),
            false => {
                Check::bad("store", "down", "the store that keeps the budgets does not answer")
            }
        });
        let journal = match journal.problems() {
            _ if !journal.has_file() => Check::good("journal", "off"),
            problems if problems.is_empty() => Check::good("journal", "ok"),
            problems => Check { name: "journal", state: "degraded", problems },
        };
        let checks = [pds, tokens].into_iter().chain(store).chain([journal]).collect();
        Self { is_enforced: meter.is_enforced(), is_stale: current.is_stale, checks }
    }

    pub(super) fn problems(&self) -> Vec<&str> {
        self.checks.iter().flat_map(|check| &check.problems).map(String::as_str).collect()
    }

    pub(super) fn to_json(&self) -> Value {
        let problems = self.problems();
        let mut health = json!({
            "status": if problems.is_empty() { "ok" } else { "degraded" },
            "mode": if self.is_enforced { "enforce" } else { "shadow" },
            "config": if self.is_stale { "stale" } else { "ok" },
            "problems": problems,
        });
        for check in &self.checks {
            health[check.name] = check.state.into();
        }
        health
    }

    pub(super) fn set_gauges(&self) {
        for name in ["pds", "tokens", "store", "journal"] {
            let has_failed =
                self.checks.iter().any(|it| it.name == name && !it.problems.is_empty());
            metrics::gauge!("didbot_proxy_healthy", "check" => name).set(u8::from(!has_failed));
        }
        metrics::gauge!("didbot_proxy_healthy", "check" => "config").set(u8::from(!self.is_stale));
    }
}

async fn ask_pds(upstream: &Client) -> Result<(), String> {
    match timeout(PDS_TIMEOUT, upstream.health()).await {
        Ok(Ok(status)) if status.is_server_error() => {
            Err(format!("the PDS answers its health check with {status}"))
        }
        Ok(Ok(_)) => Ok(()),
        Ok(Err(failure)) => Err(format!("{:#}", anyhow::Error::from(failure))),
        Err(_) => Err(format!("the PDS did not answer its health check within {PDS_TIMEOUT:?}")),
    }
}
