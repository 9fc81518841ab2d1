//! How a limit stands. Both stores report this, so waits and remainders are worked out once.

use didbot_budget::internal::{Micros, Rate};

use crate::write_meter::{policy::Charge, refusal::Exceeded};

/// The counter of one charge, before that charge.
#[derive(Clone, Copy)]
pub(super) enum Level<'a> {
    Bucket {
        rate: &'a Rate,
        deficit: u128,
    },
    /// `wait` is the time until the charge fits, if it does not now.
    Window {
        remaining: u64,
        wait: Option<Micros>,
    },
}

impl Level<'_> {
    pub(super) fn remaining(self) -> u64 {
        match self {
            Self::Bucket { rate, deficit } => rate.remaining(deficit),
            Self::Window { remaining, .. } => remaining,
        }
    }

    /// How long until it can pay `amount`, or `None` if it can now.
    pub(super) fn wait(self, amount: u64) -> Option<Micros> {
        match self {
            Self::Bucket { rate, deficit } => rate.wait(deficit, amount),
            Self::Window { wait, .. } => wait,
        }
    }

    /// How it refuses `charge`, if it does.
    pub(super) fn exceeded(self, charge: &Charge<'_>) -> Option<Exceeded> {
        let wait = self.wait(charge.amount)?;
        Some(charge.limit.exceeded(charge.amount, self.remaining(), wait))
    }
}

/// An account's ops bucket, which the headers of an admitted request tell.
#[derive(Clone, Copy)]
pub(crate) struct OpsLevel {
    pub(crate) rate: Rate,
    pub(crate) deficit: u128,
}
