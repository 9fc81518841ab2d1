//! The capacity plan: what one account can do to the host's log under a budget.

use serde::Serialize;

use crate::{
    allowance::Allowance,
    settings::{Settings, largest_body},
};

/// What an op adds to the host's log, whatever the size of its record.
const LOG_BYTES_PER_OP: u64 = 1_024;

/// What one account that writes flat out can do. These are estimates for people, hence the floats.
#[derive(Clone, Copy, Debug, PartialEq, Serialize)]
#[serde(rename_all = "camelCase")]
pub struct CapacityPlan {
    /// The bound on ops in any hour.
    pub max_ops_in_an_hour: u64,
    /// The bound on request bytes in any hour.
    pub max_bytes_in_an_hour: u64,
    /// The log that `max_ops_in_an_hour` makes.
    pub max_log_bytes_in_an_hour: u64,
    /// That log, as a percentage of the log's budget.
    pub percent_of_log_budget: f64,
    /// The log that an hour makes once the burst is spent.
    pub sustained_log_bytes_per_hour: u64,
    /// Days of writing flat out until the log reaches the checkpoint.
    pub days_to_checkpoint: f64,
    /// The same if every hour reached the hourly bound.
    pub days_to_checkpoint_at_bound: f64,
    /// Minutes in which an empty ops bucket fills.
    pub minutes_to_refill_ops: f64,
    /// The largest body that is charged.
    pub largest_request_bytes: u64,
    /// Seconds between two such requests once the burst is spent.
    pub seconds_per_largest_request: f64,
}

impl Settings {
    /// The plan for an account with this allowance.
    pub fn plan(&self, Allowance { ops, bytes, .. }: &Allowance) -> CapacityPlan {
        let largest = largest_body(&self.rules);
        let max_log = (ops.burst + ops.refill) * LOG_BYTES_PER_OP;
        let sustained_log = ops.refill * LOG_BYTES_PER_OP;
        let after_burst = self.checkpoint_log_bytes.saturating_sub(ops.burst * LOG_BYTES_PER_OP);
        CapacityPlan {
            max_ops_in_an_hour: ops.burst + ops.refill,
            max_bytes_in_an_hour: bytes.burst.saturating_add(bytes.refill),
            max_log_bytes_in_an_hour: max_log,
            percent_of_log_budget: 100.0 * max_log as f64 / self.log_budget_bytes as f64,
            sustained_log_bytes_per_hour: sustained_log,
            days_to_checkpoint: after_burst as f64 / sustained_log as f64 / 24.0,
            days_to_checkpoint_at_bound: self.checkpoint_log_bytes as f64 / max_log as f64 / 24.0,
            minutes_to_refill_ops: 60.0 * ops.burst as f64 / ops.refill as f64,
            largest_request_bytes: largest,
            seconds_per_largest_request: 3_600.0 * largest as f64 / bytes.refill as f64,
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn plan(toml: &str) -> CapacityPlan {
        let settings = Settings::new(&toml.parse().unwrap()).unwrap();
        settings.plan(&settings.writes)
    }

    fn mib(bytes: u64) -> f64 {
        bytes as f64 / f64::from(1 << 20)
    }

    #[test]
    fn the_defaults_give_the_figures_of_the_manual() {
        let plan = plan("");
        assert_eq!((plan.max_ops_in_an_hour, plan.max_bytes_in_an_hour), (4_600, 72 << 20));
        let figures = [
            mib(plan.max_log_bytes_in_an_hour),
            plan.percent_of_log_budget,
            plan.days_to_checkpoint,
            plan.days_to_checkpoint_at_bound,
            plan.minutes_to_refill_ops,
            plan.seconds_per_largest_request,
        ];
        let rounded = figures.map(|figure| format!("{figure:.1}"));
        assert_eq!(rounded, ["4.5", "0.2", "12.1", "9.5", "16.7", "112.5"]);
    }

    #[test]
    fn the_top_reasonable_rate_sustains_351_mib_of_log_an_hour() {
        let sustained = plan("writes.ops_per_hour = 360_000").sustained_log_bytes_per_hour;
        assert_eq!(format!("{:.1}", mib(sustained)), "351.6");
    }
}
