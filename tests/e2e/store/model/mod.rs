//! The three promises: the meter decides as a slow, obvious model does, on seeded traces.

mod bucket;
mod calls;
mod rules;
mod scenario;
mod slow;
mod trace;
mod uploads;

use std::collections::BTreeSet;

pub use self::{scenario::scenarios, uploads::assert_uploads_follow_model};
use self::{
    scenario::{Scenario, Step},
    trace::Trace,
};

/// Every limit that a scenario can have, and any that is closed.
pub const LIMITS: [&str; 14] = [
    "bytes",
    "calls",
    "channel",
    "closed",
    "edits",
    "follows",
    "host_bytes",
    "in_flight",
    "ops",
    "per_channel",
    "quota",
    "relay",
    "scopes",
    "volume",
];

/// Runs a scenario with `more_config` added to its own, and gives the limits that refused.
pub async fn assert_follows_model(scenario: &Scenario, more_config: &str) -> BTreeSet<String> {
    let mut trace = Trace::new(&scenario.rules, more_config);
    for (number, step) in scenario.steps.iter().enumerate() {
        trace.step(step).await;
        // Asking moves an account to its plan's figures, so it must not always come first.
        if matches!(step, Step::SwitchPlan(..)) && number % 2 == 0 {
            continue;
        }
        trace.assert_budgets(&(number, scenario)).await;
    }
    trace.model.assert_bound(trace.now());
    trace.refused_by
}

#[tokio::test]
async fn the_meter_decides_as_the_model_does_up_to_the_largest_values() {
    let mut refused_by = BTreeSet::new();
    for scenario in scenarios(400, u32::MAX.into(), u64::MAX) {
        refused_by.extend(assert_follows_model(&scenario, "").await);
    }
    assert_eq!(Vec::from_iter(refused_by), LIMITS);
}
