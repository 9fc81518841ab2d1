//! Token buckets in exact integer arithmetic.
//!
//! The algorithm is GCRA: a bucket's whole state is the moment at which it will be full.
//!
//! Amounts are *scaled*: multiplied by the microseconds in the rate's period. At 7 tokens an hour,
//! one microsecond then refills exactly 7 scaled units, so no fraction is ever rounded away.
//! A bucket's *deficit* is the scaled amount by which it is short of full.

/// A moment on a monotonic clock, or a span of time, in microseconds. Moments stay below 2^63.
pub type Micros = u64;

/// One second.
pub const SECOND: Micros = 1_000_000;
/// One hour.
pub const HOUR: Micros = 3_600 * SECOND;
/// One day.
pub const DAY: Micros = 24 * HOUR;

/// How large a bucket is and how fast it refills.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Rate {
    /// Tokens that a period refills. Never 0.
    pub refill: u64,
    /// The period: [`SECOND`], [`HOUR`] or [`DAY`].
    pub period: Micros,
    /// Tokens in a full bucket.
    pub burst: u64,
}

impl Rate {
    /// A bucket of `burst` tokens that refills by `refill` an hour.
    pub const fn per_hour(refill: u64, burst: u64) -> Self {
        Self { refill, period: HOUR, burst }
    }

    /// A bucket of `burst` tokens that refills by `refill` a day.
    pub const fn per_day(refill: u64, burst: u64) -> Self {
        Self { refill, period: DAY, burst }
    }

    /// A bucket of `burst` tokens that refills by `refill` a second.
    pub const fn per_second(refill: u64, burst: u64) -> Self {
        Self { refill, period: SECOND, burst }
    }

    /// So many tokens, as a scaled amount.
    #[inline]
    pub fn scaled(&self, tokens: u64) -> u128 {
        u128::from(tokens) * u128::from(self.period)
    }

    /// The scaled amount that so much time refills.
    #[inline]
    pub fn refilled(&self, time: Micros) -> u128 {
        u128::from(time) * u128::from(self.refill)
    }

    /// The time that a scaled amount takes to refill, rounded up.
    #[inline]
    pub fn time_for(&self, scaled: u128) -> Micros {
        scaled.div_ceil(self.refill.into()).try_into().unwrap_or(Micros::MAX)
    }

    /// The time in which an empty bucket fills, rounded up.
    #[inline]
    pub fn time_to_fill(&self) -> Micros {
        self.time_for(self.scaled(self.burst))
    }

    /// The whole tokens in a bucket with this deficit.
    #[inline]
    pub fn remaining(&self, deficit: u128) -> u64 {
        (self.scaled(self.burst).saturating_sub(deficit) / u128::from(self.period)) as u64
    }

    /// How long until a bucket with this deficit can pay `cost`, or `None` if it can now.
    /// `cost` must be within the burst.
    #[inline]
    pub fn wait(&self, deficit: u128, cost: u64) -> Option<Micros> {
        self.time_until(deficit, cost).filter(|_| cost > 0)
    }

    /// Like [`wait`](Self::wait), but a free call also waits while the bucket is in debt.
    #[inline]
    pub fn time_until(&self, deficit: u128, cost: u64) -> Option<Micros> {
        let shortfall = (deficit + self.scaled(cost)).saturating_sub(self.scaled(self.burst));
        (shortfall > 0).then(|| self.time_for(shortfall))
    }
}

/// A bucket's whole state. The default is a full bucket.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub struct Bucket {
    /// The moment at which it is full, as the scaled amount refilled between time 0 and then.
    pub full_at: u128,
}

impl Bucket {
    /// The scaled amount by which it is short of full.
    #[inline]
    pub fn deficit(&self, rate: &Rate, now: Micros) -> u128 {
        self.full_at.saturating_sub(rate.refilled(now))
    }

    /// Takes `cost` tokens, which the caller has found it can pay.
    #[inline]
    pub fn charge(&mut self, rate: &Rate, now: Micros, cost: u64) {
        self.full_at = self.full_at.max(rate.refilled(now)) + rate.scaled(cost);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn emptied(rate: &Rate, now: Micros) -> Bucket {
        let mut bucket = Bucket::default();
        bucket.charge(rate, now, rate.burst);
        bucket
    }

    #[test]
    fn a_full_bucket_pays_its_burst_and_no_more() {
        let rate = Rate::per_hour(3_600, 1_000);
        assert_eq!(rate.wait(0, 1_000), None);
        let deficit = emptied(&rate, 5).deficit(&rate, 5);
        assert_eq!(rate.remaining(deficit), 0);
        assert_eq!(rate.wait(deficit, 1), Some(SECOND));
        assert_eq!(rate.wait(deficit, 3), Some(3 * SECOND));
    }

    #[test]
    fn a_free_call_never_waits() {
        let rate = Rate::per_second(1, 1);
        assert_eq!(rate.wait(rate.scaled(5), 0), None);
    }

    #[test]
    fn an_odd_rate_waits_to_the_microsecond() {
        let rate = Rate::per_second(7, 1);
        let bucket = emptied(&rate, 0);
        assert_eq!(rate.wait(bucket.deficit(&rate, 0), 1), Some(142_858));
        assert_eq!(rate.wait(bucket.deficit(&rate, 142_857), 1), Some(1));
        assert_eq!(rate.wait(bucket.deficit(&rate, 142_858), 1), None);
    }

    #[test]
    fn idle_time_saves_no_more_than_the_burst() {
        let rate = Rate::per_second(10, 5);
        let mut bucket = emptied(&rate, 0);
        bucket.charge(&rate, HOUR, 2);
        assert_eq!(rate.remaining(bucket.deficit(&rate, HOUR)), 3);
    }

    #[test]
    fn the_largest_values_do_not_overflow() {
        let now = 1 << 63;
        let fast = Rate::per_hour(u64::MAX, u64::MAX);
        assert_eq!(fast.remaining(0), u64::MAX);
        assert_eq!(fast.wait(emptied(&fast, now).deficit(&fast, now), u64::MAX), Some(HOUR));
        let slow = Rate::per_hour(1, u64::MAX);
        assert_eq!(slow.wait(emptied(&slow, now).deficit(&slow, now), u64::MAX), Some(Micros::MAX));
    }
}
