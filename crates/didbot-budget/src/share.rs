//! How one bucket is shared fairly: the more an account has used, the more it leaves for others.
//!
//! A call passes if it leaves the account's *reserve* in the bucket, and a full bucket admits any
//! call that fits. The reserve is `burst × usage / (usage + burst)`. Usage is what the account took,
//! and it halves in three times the bucket's time to fill.
//!
//! Usage beyond a quarter of the burst halves eight times as fast. An account only gets that far
//! while few others want the bucket, and it should not have to sit out a day when they come.
//!
//! All of it is in integers below 2^53, so that a Lua script reaches the same results.

use crate::bucket::{Micros, Rate};

/// Usage is counted in these parts of a token, so that it can decay in small steps.
const PARTS: u64 = 256;
const MAX_USAGE: u64 = 1 << 49;
/// Each step leaves at most 11/12 of the usage, so this many steps halve it.
const STEPS_TO_HALVE: u64 = 8;

/// The figures of a shared bucket.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Share {
    /// The bucket itself. Its burst is at most 2^40.
    pub rate: Rate,
    /// Usage decays at each multiple of this time.
    pub step: Micros,
}

/// What one account took from a shared bucket, less what has decayed.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Usage {
    /// In 256ths of a token.
    pub parts: u64,
    /// The end of the step for which `parts` holds.
    pub decays_at: Micros,
}

impl Share {
    /// The share of a bucket with this rate.
    pub fn new(rate: Rate) -> Self {
        Self { rate, step: (rate.time_to_fill().saturating_mul(3) / STEPS_TO_HALVE).max(1) }
    }

    /// A usage of so many `parts` at the moment `now`.
    pub fn usage(&self, parts: u64, now: Micros) -> Usage {
        Usage { parts, decays_at: (now / self.step + 1) * self.step }
    }

    /// What is left of `usage` by `now`. Less than half a token counts as nothing.
    #[inline]
    pub fn decayed(&self, usage: Usage, now: Micros) -> Usage {
        if now < usage.decays_at {
            return usage;
        }
        let (mut parts, mut steps) = (usage.parts, (now - usage.decays_at) / self.step + 1);
        let quarter_burst = self.rate.burst * PARTS / 4;
        while parts > 0 && steps > 0 {
            let left = (parts * 11 / 12).min(parts.midpoint(quarter_burst));
            parts = if left < PARTS / 2 { 0 } else { left };
            steps -= 1;
        }
        self.usage(parts, now)
    }

    /// Counts `tokens` that were taken `now`.
    #[inline]
    pub fn add(&self, usage: &mut Usage, tokens: u64, now: Micros) {
        *usage = self.decayed(*usage, now);
        usage.parts = (usage.parts + tokens * PARTS).min(MAX_USAGE);
    }

    /// Takes back the least that can be left of `tokens` that were counted at `taken_at`. Each step
    /// since may have halved them.
    pub fn remove(&self, usage: &mut Usage, tokens: u64, taken_at: Micros, now: Micros) {
        let steps = (now / self.step).saturating_sub(taken_at / self.step);
        let left = (tokens * PARTS) >> steps.min(63);
        *usage = self.decayed(*usage, now);
        usage.parts = usage.parts.saturating_sub(left);
    }

    /// A moment by which `usage` has decayed to nothing.
    pub fn idle_at(&self, usage: Usage) -> Micros {
        let Some(bits) = usage.parts.checked_ilog2() else { return 0 };
        let halvings = u64::from(bits.saturating_sub(PARTS.ilog2() - 2));
        usage.decays_at.saturating_add(self.step.saturating_mul(halvings * STEPS_TO_HALVE))
    }

    /// The whole tokens that an account must leave for others.
    #[inline]
    pub fn reserve(&self, usage: Usage) -> u64 {
        let (burst, parts) = (u128::from(self.rate.burst), u128::from(usage.parts));
        (burst * parts / (parts + burst * u128::from(PARTS))) as u64
    }

    /// The largest call that an account may make. `usage` is as of now.
    pub fn remaining(&self, deficit: u128, usage: Usage) -> u64 {
        match deficit {
            0 => self.rate.burst,
            _ => self.rate.remaining(deficit).saturating_sub(self.reserve(usage)),
        }
    }

    /// How long until an account may take `tokens` if nobody writes meanwhile, or `None` if it may
    /// now. `usage` is as of `now`.
    #[inline]
    pub fn wait(
        &self,
        deficit: u128,
        mut usage: Usage,
        tokens: u64,
        now: Micros,
    ) -> Option<Micros> {
        let mut from = 0;
        // The reserve shrinks at each step, and the bucket is full within a few of them.
        loop {
            let needed = (tokens + self.reserve(usage)).min(self.rate.burst);
            let wait = self.rate.time_until(deficit, needed).unwrap_or(0).max(from);
            from = usage.decays_at - now;
            if wait < from || usage.parts == 0 {
                return (wait > 0).then_some(wait);
            }
            usage = self.decayed(usage, usage.decays_at);
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::bucket::{HOUR, SECOND};

    fn relay() -> Share {
        Share::new(Rate::per_hour(750, 1_500))
    }

    fn used(tokens: u64) -> Usage {
        let mut usage = Usage::default();
        relay().add(&mut usage, tokens, 0);
        usage
    }

    #[test]
    fn an_account_that_used_one_burst_leaves_half_of_it() {
        assert_eq!(
            [0, 1, 500, 1_500, 1 << 40].map(|it| relay().reserve(used(it))),
            [0, 0, 375, 750, 1_499]
        );
    }

    #[test]
    fn usage_halves_in_three_times_the_time_to_fill() {
        let tokens_at = |now| relay().decayed(used(400), now).parts / PARTS;
        assert_eq!(
            [HOUR * 3 / 4 - 1, HOUR * 3 / 4, 6 * HOUR, 12 * HOUR].map(tokens_at),
            [400, 366, 199, 99]
        );
    }

    #[test]
    fn usage_beyond_a_quarter_of_the_burst_halves_at_each_step() {
        let tokens_after = |steps| relay().decayed(used(1_175), steps * relay().step).parts / PARTS;
        assert_eq!([1, 2, 3, 4, 5].map(tokens_after), [775, 575, 475, 425, 389]);
    }

    #[test]
    fn usage_is_nothing_by_the_time_that_it_is_idle() {
        for parts in (0..=49).flat_map(|bits| [(1 << bits) - 1, 1 << bits]) {
            let usage = relay().usage(parts, 5);
            assert_eq!(relay().decayed(usage, relay().idle_at(usage).max(5)).parts, 0, "{parts}");
        }
    }

    #[test]
    fn less_than_half_a_token_decays_to_nothing() {
        let after_a_step = |parts| relay().decayed(relay().usage(parts, 0), relay().step).parts;
        assert_eq!([139, 140].map(after_a_step), [0, PARTS / 2]);
    }

    #[test]
    fn a_refund_takes_back_half_as_much_for_each_step_since_its_call() {
        let share = relay();
        let (taken_at, now) = (5 * share.step + 1, 7 * share.step);
        let mut usage = share.usage(100 * PARTS, now);
        share.remove(&mut usage, 40, taken_at, now);
        assert_eq!(usage.parts, 90 * PARTS);
    }

    #[test]
    fn a_full_bucket_admits_any_call_that_fits() {
        let share = relay();
        assert_eq!(
            (share.wait(0, used(9_000), 1_500, 0), share.remaining(0, used(9_000))),
            (None, 1_500)
        );
        assert_eq!(
            (share.wait(1, used(9_000), 1_500, 0), share.remaining(1, used(9_000))),
            (Some(1), 214)
        );
    }

    #[test]
    fn the_wait_is_the_first_moment_at_which_the_call_passes() {
        let share = relay();
        for (lacks, tokens_used) in
            [(1_500, 0), (1_500, 1_500), (1_310, 1_500), (900, 90_000), (3_000, 700)]
        {
            let (deficit, usage) = (share.rate.scaled(lacks), used(tokens_used));
            let wait = share.wait(deficit, usage, 3, SECOND).unwrap();
            let remaining_after = |time| {
                let deficit = deficit.saturating_sub(share.rate.refilled(time));
                share.remaining(deficit, share.decayed(usage, SECOND + time))
            };
            assert!(remaining_after(wait - 1) < 3 && remaining_after(wait) >= 3, "{lacks}");
        }
    }

    #[test]
    fn a_refund_never_leaves_less_usage_than_if_the_call_had_not_come() {
        let share = relay();
        for (before, steps) in
            [0, 100, 5_000].into_iter().flat_map(|it| [(it, 0), (it, 1), (it, 70)])
        {
            let (now, mut usage) = (steps * share.step, used(before + 200));
            share.remove(&mut usage, 200, 0, now);
            let without = share.decayed(used(before), now).parts;
            assert!(usage.parts >= without, "{before}, {steps}");
            assert!(steps > 0 || usage.parts == without, "{before}");
        }
    }
}
