//! A limit as a store sees it, and what a call spends of one.

use std::sync::Arc;

use didbot_budget::{DAY, Figures, Micros, Rate, Share, Unit, WindowLog};
use smallvec::SmallVec;

use crate::write_meter::{refusal::Exceeded, spent::Spent};

/// The [`Limit::position`] of the ops bucket.
pub(crate) const OPS: usize = 0;
/// The [`Limit::position`] of the bytes bucket.
pub(crate) const BYTES: usize = 1;
/// The [`Limit::position`] of the first named bucket or window.
pub(crate) const NAMED: usize = 2;

/// An index into [`Policy::limits`](super::Policy::limits).
pub(crate) type LimitId = u32;

/// One bucket or window, with the figures that some accounts have for it.
#[derive(Debug)]
pub(crate) struct Limit {
    /// Differs if the figures do, so state that keeps it knows the rate that it was counted at.
    pub(crate) id: LimitId,
    /// Its place in every plan.
    pub(crate) position: usize,
    /// Its name, and what it counts.
    pub(crate) rule: didbot_budget::Limit,
    pub(crate) kind: Kind,
}

#[derive(Clone, Copy, Debug)]
pub(crate) enum Kind {
    Bucket(Rate),
    Shared(Share),
    Window { size: u64, period: Micros },
}

impl Limit {
    pub(super) fn new(id: LimitId, position: usize, rule: didbot_budget::Limit) -> Self {
        let kind = match rule.figures {
            Figures::Bucket(rate) if position < NAMED => Kind::Bucket(rate),
            Figures::Bucket(rate) => {
                // One plan may count by the hour and another by the day. With one period for all,
                // a scaled amount means the same in each.
                let rate = Rate::per_day(rate.refill * (DAY / rate.period), rate.burst);
                if rule.is_shared { Kind::Shared(Share::new(rate)) } else { Kind::Bucket(rate) }
            }
            Figures::Window { limit, period } => Kind::Window { size: limit, period },
        };
        Self { id, position, rule, kind }
    }

    /// Its burst, or the most in one period.
    pub(crate) fn size(&self) -> u64 {
        self.rule.figures.capacity()
    }

    /// When an amount that is spent `now` leaves a window with this `period`.
    pub(crate) fn expiry(&self, period: Micros, now: Micros) -> Micros {
        match self.rule.unit {
            Unit::Calls => now.saturating_add(period),
            Unit::Ops | Unit::Bytes => WindowLog::rounded_expiry(period, now),
        }
    }

    /// Its refusal of `cost`, when it has `left` and will have enough after `wait`.
    pub(crate) fn exceeded(&self, cost: u64, left: u64, wait: Micros) -> Exceeded {
        let span = match self.kind {
            Kind::Bucket(rate) | Kind::Shared(Share { rate, .. }) => rate.time_to_fill(),
            Kind::Window { period, .. } => period,
        };
        let (name, is_shared) = ((*self.rule.name).into(), self.rule.is_shared);
        Exceeded { name, is_shared, wait, cost, left, size: self.size(), span }
    }

    /// What a call that was charged `charged` should have been charged.
    pub(crate) fn settled(&self, charged: u64, settlement: Settlement) -> u64 {
        let Settlement::Spent(spent) = settlement else { return 0 };
        let actual = match self.rule.unit {
            Unit::Calls => None,
            Unit::Bytes => spent.bytes,
            Unit::Ops if self.rule.collections.is_empty() => spent.ops,
            // Nothing says that further ops were in its collections.
            Unit::Ops => spent.ops.map(|ops| ops.min(charged)),
        };
        // One account's absurd amount must not close the host to all others.
        let most = if self.rule.is_shared { charged + self.size() } else { u64::MAX };
        actual.unwrap_or(charged).min(most)
    }
}

/// What a call spends of one limit.
#[derive(Clone, Copy)]
pub(crate) struct Charge<'a> {
    pub(crate) limit: &'a Arc<Limit>,
    /// The name and the value of the limit's scope, if it has one.
    pub(crate) scope: Option<(&'a str, &'a [u8])>,
    pub(crate) amount: u64,
}

/// All that a call spends, in the order of the limits' positions.
pub(crate) type Charges<'a> = SmallVec<[Charge<'a>; 4]>;

/// What became of a call that was charged.
#[derive(Clone, Copy)]
pub(crate) enum Settlement {
    /// It did nothing, so it does not even count as a call.
    Refund,
    Spent(Spent),
}
