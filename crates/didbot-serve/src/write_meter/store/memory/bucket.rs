//! A bucket whose charges can be settled, and whose figures can change.
//!
//! A refund must never leave more in a bucket than if the call had not come. Time may have refilled
//! the charge already, and so may the refunds of *earlier* charges. So a refund is at most the
//! deficit just after the charge, less the refill and those refunds since. A refund of a *later*
//! charge only undoes that charge, and takes nothing from this one.
//!
//! Charges are ordered by their *position*: the bucket's `full_at` just after the charge, plus all
//! that was refunded until then. A charge raises that sum and a refund leaves it alone.

use didbot_budget::{Bucket, Micros, Rate};

/// The refunds whose positions are remembered. One that is forgotten counts as earlier than any
/// charge, which errs low.
const REMEMBERED: usize = 64;

#[derive(Debug)]
pub(super) struct BucketState {
    /// The figures that it was last counted at.
    pub(super) rate: Rate,
    pub(super) bucket: Bucket,
    /// `None` until something is refunded or the figures change.
    pub(super) history: Option<Box<History>>,
}

#[derive(Debug, Default)]
pub(super) struct History {
    /// Counts the changes of figures. A charge from before one gets no refund.
    epoch: u32,
    /// All that was refunded in this epoch, scaled. It may wrap, as only differences matter.
    refunded: u128,
    /// In the order of their positions.
    latest: Vec<PastRefund>,
    /// What was spent beyond a burst that was then lowered, scaled. It refills once the bucket is full.
    excess: u128,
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
    epoch: u32,
}

impl From<Bucket> for Mark {
    /// For a bucket that has no history.
    fn from(bucket: Bucket) -> Self {
        Self { bucket, refunded: 0, epoch: 0 }
    }
}

impl BucketState {
    pub(super) fn full(rate: Rate) -> Self {
        Self { rate, bucket: Bucket::default(), history: None }
    }

    pub(super) fn deficit(&self, now: Micros) -> u128 {
        self.bucket.deficit(&self.rate, now)
    }

    pub(super) fn is_unspent(&self, now: Micros) -> bool {
        let excess = self.history.as_ref().map_or(0, |history| history.excess);
        self.rate.time_for(self.bucket.full_at + excess) <= now
    }

    pub(super) fn charge(&mut self, now: Micros, amount: u64) -> Mark {
        let rate = &self.rate;
        let (mut refunded, mut epoch) = (0, 0);
        if let Some(history) = &mut self.history {
            history.excess = history.excess_at(self.bucket, rate, now);
            (refunded, epoch) = (history.refunded, history.epoch);
        }
        self.bucket.charge(rate, now, amount);
        Mark { bucket: self.bucket, refunded, epoch }
    }

    /// Charges as much of `amount` as leaves the deficit within `max_deficit`.
    pub(super) fn charge_up_to(&mut self, now: Micros, amount: u64, max_deficit: u128) -> Mark {
        let most = self.bucket.max(Bucket { full_at: self.rate.refilled(now) + max_deficit });
        let mark = self.charge(now, amount);
        self.bucket = self.bucket.min(most);
        Mark { bucket: self.bucket, ..mark }
    }

    pub(super) fn refund(&mut self, now: Micros, amount: u64, mark: Mark) {
        let (rate, Mark { bucket, refunded, epoch }) = (&self.rate, mark);
        let position = bucket.full_at.saturating_add(refunded);
        let earlier = match &self.history {
            Some(history) if history.epoch != epoch => return,
            Some(history) => {
                let later = history.latest.iter().filter(|refund| refund.position > position);
                let since = history.refunded.wrapping_sub(refunded);
                later.fold(since, |since, refund| since.saturating_sub(refund.amount))
            }
            None => 0,
        };
        let amount = rate.scaled(amount).min(bucket.deficit(rate, now).saturating_sub(earlier));
        if amount == 0 {
            return;
        }
        let keep_until = self.idle_at();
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

    /// Moves to other figures of the same period. What was spent stays spent.
    ///
    /// The part beyond the new burst is set aside, so it locks nobody out. It is not forgiven, or
    /// an account would gain the difference each time that it went back and forth.
    pub(super) fn set_rate(&mut self, new: Rate, now: Micros) {
        if new == self.rate {
            return;
        }
        let keep_until = self.idle_at();
        if keep_until <= now {
            *self = Self::full(new);
            return;
        }
        let old = &std::mem::replace(&mut self.rate, new);
        let history = self.history.get_or_insert_default();
        let spent = self.bucket.deficit(old, now) + history.excess_at(self.bucket, old, now);
        let deficit = spent.min(new.scaled(new.burst));
        let epoch = history.epoch.wrapping_add(1);
        **history = History { epoch, excess: spent - deficit, keep_until, ..History::default() };
        self.bucket.full_at = new.refilled(now) + deficit;
    }

    /// From when it is full, and no refund can give anything back.
    pub(super) fn idle_at(&self) -> Micros {
        let (excess, keep_until) =
            self.history.as_ref().map_or((0, 0), |history| (history.excess, history.keep_until));
        self.rate.time_for(self.bucket.full_at + excess).max(keep_until)
    }
}

impl History {
    fn excess_at(&self, bucket: Bucket, rate: &Rate, now: Micros) -> u128 {
        self.excess.saturating_sub(rate.refilled(now).saturating_sub(bucket.full_at))
    }
}

#[cfg(test)]
mod tests {
    use didbot_budget::SECOND;

    use super::*;

    const RATE: Rate = Rate::per_second(1, 1_000);

    #[test]
    fn a_refund_of_nothing_leaves_nothing_to_remember() {
        let mut state = BucketState::full(RATE);
        let mark = state.charge(0, 4);
        state.refund(4 * SECOND, 4, mark);
        assert!(state.history.is_none());
    }

    #[test]
    fn refunds_in_reverse_are_exact_for_64_later_calls_and_then_err_low() {
        for (calls, left) in [(65, 1_000), (66, 999)] {
            let mut state = BucketState::full(RATE);
            let marks = Vec::from_iter((0..calls).map(|_| state.charge(0, 1)));
            marks.into_iter().rev().for_each(|mark| state.refund(0, 1, mark));
            assert_eq!(RATE.remaining(state.deficit(0)), left);
        }
    }

    #[test]
    fn the_refund_that_is_forgotten_is_that_of_the_earliest_charge() {
        let mut state = BucketState::full(RATE);
        let marks = Vec::from_iter((0..66).map(|_| state.charge(0, 1)));
        for index in [0].into_iter().chain((1..66).rev()) {
            state.refund(0, 1, marks[index]);
        }
        assert_eq!(state.deficit(0), 0);
    }

    #[test]
    fn a_change_of_figures_is_remembered_while_an_earlier_charge_could_be_refunded() {
        let (mut state, faster) = (BucketState::full(RATE), Rate::per_second(100, 1_000));
        state.charge(0, 500);
        state.set_rate(faster, 0);
        assert_eq!(state.idle_at(), 500 * SECOND);
    }

    #[test]
    fn a_charge_that_was_cut_short_gets_back_no_more_than_the_bucket_then_lacked() {
        let mut state = BucketState::full(RATE);
        let mark = state.charge_up_to(0, 500, RATE.scaled(100));
        state.charge(0, 300);
        state.refund(0, 500, mark);
        assert_eq!(RATE.remaining(state.deficit(0)), 700);
    }
}
