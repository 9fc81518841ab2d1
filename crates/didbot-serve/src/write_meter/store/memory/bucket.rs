//! A bucket whose charges can be refunded.
//!
//! A refund must never leave more in a bucket than if the call had not come. Time may have refilled
//! the charge already, and so may the refunds of *earlier* charges. So a refund is at most the
//! deficit just after the charge, less the refill and those refunds since. A refund of a *later*
//! charge only undoes that charge, and takes nothing from this one.
//!
//! Charges are ordered by their *position*: the bucket's `full_at` just after the charge, plus all
//! that was refunded until then. A charge raises that sum and a refund leaves it alone.

use didbot_budget::internal::{Bucket, Micros, Rate};

/// The refunds whose positions are remembered. One that is forgotten counts as earlier than any
/// charge, which errs low.
const REMEMBERED: usize = 64;

#[derive(Debug, Default)]
pub(super) struct BucketState {
    pub(super) bucket: Bucket,
    /// `None` until something is refunded.
    pub(super) history: Option<Box<History>>,
}

#[derive(Debug, Default)]
pub(super) struct History {
    /// All that was refunded, scaled. It may wrap, as only differences matter.
    refunded: u128,
    latest: Vec<PastRefund>,
    /// Until then a charge may have something to get back, so this must not be forgotten.
    keep_until: Micros,
}

#[derive(Debug)]
struct PastRefund {
    position: u128,
    amount: u128,
}

/// A bucket as it stood just after a charge.
#[derive(Clone, Copy, Debug)]
pub(super) struct Mark {
    pub(super) bucket: Bucket,
    refunded: u128,
}

impl BucketState {
    pub(super) fn charge(&mut self, rate: &Rate, now: Micros, amount: u64) -> Mark {
        self.bucket.charge(rate, now, amount);
        Mark { bucket: self.bucket, refunded: self.history.as_ref().map_or(0, |it| it.refunded) }
    }

    pub(super) fn refund(&mut self, rate: &Rate, now: Micros, amount: u64, mark: &Mark) {
        let position = mark.bucket.full_at.saturating_add(mark.refunded);
        let earlier = self.history.as_ref().map_or(0, |history| {
            let later = history.latest.iter().filter(|refund| refund.position > position);
            let since = history.refunded.wrapping_sub(mark.refunded);
            later.fold(since, |since, refund| since.saturating_sub(refund.amount))
        });
        let amount =
            rate.scaled(amount).min(mark.bucket.deficit(rate, now).saturating_sub(earlier));
        if amount == 0 {
            return;
        }
        let keep_until = self.idle_at(rate);
        let history = self.history.get_or_insert_default();
        history.keep_until = keep_until;
        history.refunded = history.refunded.wrapping_add(amount);
        let index = history.latest.partition_point(|refund| refund.position < position);
        history.latest.insert(index, PastRefund { position, amount });
        if history.latest.len() > REMEMBERED {
            history.latest.remove(0);
        }
        self.bucket.full_at = self.bucket.full_at.saturating_sub(amount);
    }

    /// From when it is full, and no refund can give anything back.
    pub(super) fn idle_at(&self, rate: &Rate) -> Micros {
        rate.time_for(self.bucket.full_at).max(self.history.as_ref().map_or(0, |it| it.keep_until))
    }
}

#[cfg(test)]
mod tests {
    use didbot_budget::internal::SECOND;

    use super::*;

    const RATE: Rate = Rate::per_second(1, 1_000);

    #[test]
    fn a_refund_of_nothing_leaves_nothing_to_remember() {
        let mut state = BucketState::default();
        let mark = state.charge(&RATE, 0, 4);
        state.refund(&RATE, 4 * SECOND, 4, &mark);
        assert!(state.history.is_none());
    }

    #[test]
    fn refunds_in_reverse_are_exact_for_64_later_calls_and_then_err_low() {
        for (calls, left) in [(65, 1_000), (66, 999)] {
            let mut state = BucketState::default();
            let marks = Vec::from_iter((0..calls).map(|_| state.charge(&RATE, 0, 1)));
            marks.iter().rev().for_each(|mark| state.refund(&RATE, 0, 1, mark));
            assert_eq!(RATE.remaining(state.bucket.deficit(&RATE, 0)), left);
        }
    }
}
