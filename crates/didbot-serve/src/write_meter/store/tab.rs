//! A bucket whose charges can be refunded.
//!
//! A refund must never leave more in a bucket than if the call had not come. Time may have refilled
//! the charge already, and other refunds may have taken the bucket to where it would have spilled.
//! So a refund is at most what the bucket lacked just after the charge, less the refill and the
//! other refunds since.

use didbot_budget::internal::{Bucket, Micros, Rate};

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(super) struct Tab {
    pub(super) bucket: Bucket,
    /// All the drops that were refunded. It may wrap, as only differences matter.
    refunded: u128,
    /// The lowest that the bucket has stood before a refund. Until that is full too, an earlier
    /// charge may be refunded, so `refunded` must not be forgotten.
    lowest: Bucket,
}

/// A tab as it stood just after a charge.
#[derive(Clone, Copy, Debug)]
#[repr(Rust, packed(8))] // Leaves a receipt room to say which store it is from.
pub(super) struct Mark {
    bucket: Bucket,
    refunded: u128,
}

impl Tab {
    #[inline]
    pub(super) fn new(bucket: Bucket) -> Self {
        Self { bucket, ..Self::default() }
    }

    #[inline]
    pub(super) fn can_pay(&self, rate: &Rate, now: Micros, cost: u64) -> bool {
        rate.shortfall(self.bucket.deficit(rate, now), cost) == 0
    }

    #[inline]
    pub(super) fn charge(&mut self, rate: &Rate, now: Micros, cost: u64) -> Mark {
        self.bucket.charge(rate, now, cost);
        Mark { bucket: self.bucket, refunded: self.refunded }
    }

    pub(super) fn refund(&mut self, rate: &Rate, now: Micros, cost: u64, mark: &Mark) {
        let others = self.refunded.wrapping_sub(mark.refunded);
        let drops =
            rate.scaled(cost).min({ mark.bucket }.deficit(rate, now).saturating_sub(others));
        if drops > 0 {
            self.lowest = self.lowest.max(self.bucket);
            self.refunded = self.refunded.wrapping_add(drops);
            self.bucket.full_at = self.bucket.full_at.saturating_sub(drops);
        }
    }

    /// Whether it is full, and no refund can give anything back.
    #[inline]
    pub(super) fn is_idle(&self, rate: &Rate, now: Micros) -> bool {
        self.bucket.max(self.lowest).deficit(rate, now) == 0
    }
}

#[cfg(test)]
mod tests {
    use didbot_budget::internal::SECOND;

    use super::*;

    const RATE: Rate = Rate::per_second(1, 10);

    #[test]
    fn it_can_pay_exactly_what_is_left() {
        let mut tab = Tab::default();
        tab.charge(&RATE, 0, 4);
        assert_eq!([6, 7].map(|cost| tab.can_pay(&RATE, 0, cost)), [true, false]);
    }

    #[test]
    fn a_refund_of_nothing_leaves_nothing_to_remember() {
        let mut tab = Tab::default();
        let mark = tab.charge(&RATE, 0, 4);
        tab.refund(&RATE, 4 * SECOND, 4, &mark);
        assert_eq!(tab, Tab::new(mark.bucket));
    }
}
