//! How a limit stands. Both stores report this, so waits and remainders are worked out once.

use compact_str::CompactString;
use didbot_budget::{Limit, Micros, OPS, Rate, Share, Unit, Usage};

use crate::write_meter::refusal::Exceeded;

/// One counter at one moment.
#[derive(Clone, Copy)]
pub(crate) enum Level {
    Bucket {
        rate: Rate,
        deficit: u128,
    },
    /// `usage` is that of the account that asks.
    Shared {
        share: Share,
        deficit: u128,
        usage: Usage,
        now: Micros,
    },
    Window {
        size: u64,
        period: Micros,
        remaining: u64,
        /// The time until the amount that was asked about fits, if it does not now.
        wait: Option<Micros>,
        empty_in: Micros,
    },
}

impl Level {
    #[inline]
    pub(crate) fn remaining(&self) -> u64 {
        match *self {
            Self::Bucket { rate, deficit } => rate.remaining(deficit),
            Self::Shared { share, deficit, usage, now } => share.remaining(deficit, usage, now),
            Self::Window { remaining, .. } => remaining,
        }
    }

    /// What has been spent of it and has not come back, in whole tokens.
    #[cfg(feature = "redis")]
    pub(crate) fn spent(&self) -> u64 {
        match *self {
            Self::Bucket { rate, deficit }
            | Self::Shared { share: Share { rate, .. }, deficit, .. } => {
                deficit.div_ceil(rate.period.into()).try_into().unwrap_or(u64::MAX)
            }
            Self::Window { size, remaining, .. } => size - remaining,
        }
    }

    /// Its capacity, the time until all of that is back, and the time that takes from nothing.
    #[inline]
    fn recovery(&self) -> (u64, Micros, Micros) {
        match *self {
            Self::Bucket { rate, deficit }
            | Self::Shared { share: Share { rate, .. }, deficit, .. } => {
                (rate.burst, rate.time_for(deficit), rate.time_to_fill())
            }
            Self::Window { size, period, empty_in, .. } => (size, empty_in, period),
        }
    }

    /// How it refuses `amount` of `limit`, if it does.
    pub(crate) fn exceeded(&self, limit: &Limit, amount: u64) -> Option<Exceeded> {
        let wait = match *self {
            Self::Bucket { rate, deficit } => rate.time_until(deficit, amount),
            Self::Shared { share, deficit, usage, now } => share.wait(deficit, usage, amount, now),
            Self::Window { wait, .. } => wait,
        }?;
        let (name, (size, _, span)) = ((*limit.name).into(), self.recovery());
        let (is_shared, left) = (limit.is_shared, self.remaining());
        Some(Exceeded { name, unit: limit.unit, is_shared, wait, cost: amount, left, size, span })
    }
}

/// The limit that the headers of an admitted request tell.
#[derive(Clone)]
pub(crate) struct Quota {
    pub(crate) name: CompactString,
    pub(crate) unit: Unit,
    /// What the call spent of it.
    pub(crate) amount: u64,
    /// Its burst, or the most in one period.
    pub(crate) size: u64,
    pub(crate) left: u64,
    /// The time until it is full again.
    pub(crate) reset_in: Micros,
    /// The time that it takes to recover from having nothing left.
    pub(crate) span: Micros,
}

impl Quota {
    /// Of the limits that a call spent, each with its amount and its level afterwards, the one that
    /// allows the fewest more such calls. Of equals it is the first. A free call is told the ops.
    #[inline]
    pub(crate) fn tightest<'a>(
        spent: impl Iterator<Item = (&'a Limit, u64, Level)>,
    ) -> Option<Self> {
        let spent = spent.filter(|(limit, amount, _)| *amount > 0 || limit.index == OPS);
        let with_calls = spent.map(|(limit, amount, level)| {
            let left = level.remaining();
            (left.checked_div(amount).unwrap_or(u64::MAX), left, limit, amount, level)
        });
        let (_, left, limit, amount, level) = with_calls.min_by_key(|(calls, ..)| *calls)?;
        let (size, reset_in, span) = level.recovery();
        let (name, unit) = ((*limit.name).into(), limit.unit);
        Some(Self { name, unit, amount, size, left, reset_in, span })
    }

    /// How many more calls like this one it allows now.
    #[inline]
    pub(crate) fn calls(&self) -> u64 {
        self.left.checked_div(self.amount).unwrap_or(u64::MAX)
    }
}
