use std::{sync::Arc, time::Duration};

use didbot_budget::{Limit, Oversize, Unit};

/// Why a call got no slot. It is larger than one of its limits, or that limit is closed, or it
/// would wait longer than [`Pacer::with_max_wait`](crate::Pacer::with_max_wait) allows.
///
/// ```
/// # use didbot_pace::{Budget, Call, HourlyBudget, Pacer};
/// # #[tokio::main(flavor = "current_thread")]
/// # async fn main() -> Result<(), didbot_pace::BudgetError> {
/// let pacer = Pacer::new(Budget::builder().ops(HourlyBudget::new(3_600, 100)).build()?);
/// let error = pacer.slot(&Call::new("applyWrites").with_ops(101)).await.unwrap_err();
/// assert_eq!(error.limit(), "ops");
/// # Ok(()) }
/// ```
#[derive(Clone, Debug, thiserror::Error)]
#[error(transparent)]
pub struct PaceError(Cause);

#[derive(Clone, Debug, thiserror::Error)]
enum Cause {
    #[error(transparent)]
    Oversize(Oversize),
    #[error("the call is {amount} {unit}, and the limit `{limit}` admits at most {capacity}")]
    OverCapacity { limit: Arc<str>, unit: Unit, amount: u64, capacity: u64 },
    #[error("the limit `{limit}` is closed")]
    Closed { limit: Arc<str> },
    #[error("the call would have to wait over {} for the limit `{limit}`", describe(*.max_wait))]
    TooLong { limit: Arc<str>, wait: Option<Duration>, max_wait: Option<Duration> },
}

fn describe(max_wait: Option<Duration>) -> String {
    max_wait.map_or("a year".into(), |max_wait| format!("{max_wait:?}"))
}

impl PaceError {
    /// The limit that stands in the way: `ops`, `bytes`, `calls`, `in_flight`, or the name of a
    /// bucket or window. It is `RateLimit` for a limit that is known only from response headers.
    pub fn limit(&self) -> &str {
        match &self.0 {
            Cause::Oversize(oversize) => oversize.unit.as_str(),
            Cause::OverCapacity { limit, .. }
            | Cause::Closed { limit }
            | Cause::TooLong { limit, .. } => limit,
        }
    }

    /// Whether the call fits its limits, and failed only because its wait was too long.
    pub fn is_timeout(&self) -> bool {
        matches!(self.0, Cause::TooLong { .. })
    }

    /// How much longer the call would have had to wait, if that is known.
    pub fn wait(&self) -> Option<Duration> {
        match self.0 {
            Cause::TooLong { wait, .. } => wait,
            Cause::Oversize(_) | Cause::OverCapacity { .. } | Cause::Closed { .. } => None,
        }
    }

    pub(crate) fn oversize(oversize: Oversize) -> Self {
        Self(Cause::Oversize(oversize))
    }

    pub(crate) fn over_capacity(limit: &Limit, amount: u64) -> Self {
        let (unit, capacity, limit) = (limit.unit, limit.figures.capacity(), limit.name.clone());
        Self(match capacity {
            0 => Cause::Closed { limit },
            _ => Cause::OverCapacity { limit, unit, amount, capacity },
        })
    }

    pub(crate) fn too_long(
        limit: &str,
        wait: Option<Duration>,
        max_wait: Option<Duration>,
    ) -> Self {
        Self(Cause::TooLong { limit: limit.into(), wait, max_wait })
    }
}
