//! How a limit stands. Both stores report this, so waits and remainders are worked out once.

use didbot_budget::{Micros, Rate, Share, Usage};

use crate::write_meter::{policy::Limit, refusal::Exceeded};

/// The counter of one charge, before that charge.
#[derive(Clone, Copy)]
pub(super) enum Level<'a> {
    Bucket {
        rate: &'a Rate,
        deficit: u128,
    },
    /// `usage` is that of the account that asks, as of `now`.
    Shared {
        share: &'a Share,
        deficit: u128,
        usage: Usage,
        now: Micros,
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
            Self::Shared { share, deficit, usage, .. } => share.remaining(deficit, usage),
            Self::Window { remaining, .. } => remaining,
        }
    }

    /// How long until it can pay `amount`, or `None` if it can now.
    #[inline]
    pub(super) fn wait(self, amount: u64) -> Option<Micros> {
        match self {
            Self::Bucket { rate, deficit } => rate.time_until(deficit, amount),
            Self::Shared { share, deficit, usage, now } => share.wait(deficit, usage, amount, now),
            Self::Window { wait, .. } => wait,
        }
    }

    /// For the level of the ops bucket.
    pub(super) fn as_ops(self) -> Option<OpsLevel> {
        let Self::Bucket { rate, deficit } = self else { return None };
        Some(OpsLevel { rate: *rate, deficit })
    }

    /// How it refuses `amount` of `limit`, if it does.
    pub(super) fn exceeded(self, limit: &Limit, amount: u64) -> Option<Exceeded> {
        let wait = self.wait(amount)?;
        Some(limit.exceeded(amount, self.remaining(), wait))
    }
}

/// An account's ops bucket, which the headers of an admitted request tell.
#[derive(Clone, Copy)]
pub(crate) struct OpsLevel {
    pub(crate) rate: Rate,
    pub(crate) deficit: u128,
}
