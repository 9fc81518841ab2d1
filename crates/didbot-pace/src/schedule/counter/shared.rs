//! An estimate of what this account may take from a bucket that all accounts share.
//!
//! The server makes a busy account leave a *reserve* for others, of up to half of the burst. Budgets
//! and answers tell what is left beyond it. In between, each call is taken to raise the reserve by
//! the most that it can.
//!
//! The client cannot see what the others take, so it finds its share of the refill as TCP finds a
//! link's: each refusal halves the rate that it assumes, and each call raises that rate a little.

use didbot_budget::{Micros, Rate, SECOND};

/// The share that stands for the bucket's whole refill.
const WHOLE: u128 = 1 << 16;
/// The least share. The server's own waits set the pace below it.
const MIN_SHARE: u128 = WHOLE / 256;
/// A call raises the share by one part in this many, so about 90 calls make up for a refusal.
const GROWTH: u128 = 128;
/// The most by which the server raises an account's reserve for each token that it takes.
const RESERVE_PER_TOKEN: u64 = 13;

/// What an answer shows to be left of a limit: exactly that, or at least that.
#[derive(Clone, Copy)]
pub(in crate::schedule) struct Left {
    pub(in crate::schedule) amount: u64,
    pub(in crate::schedule) is_exact: bool,
}

#[derive(Debug)]
pub(super) struct SharedBucket {
    rate: Rate,
    /// The part of the refill that we assume is ours, out of [`WHOLE`].
    share: u128,
    /// The scaled amount that this account may take at `level_at`.
    level: i128,
    /// In the future while a refusal's wait lasts.
    level_at: Micros,
    /// A budget that is received before this moment may not count our latest call.
    recent_until: Micros,
    /// By how many tokens the reserve can still grow.
    growth: u64,
    in_flight: u64,
}

impl SharedBucket {
    pub(super) fn new(rate: Rate) -> Self {
        let (level, growth) = (rate.scaled(rate.burst) as i128, rate.burst / 2);
        Self { rate, share: WHOLE, level, level_at: 0, recent_until: 0, growth, in_flight: 0 }
    }

    fn scaled(&self, amount: u64) -> i128 {
        self.rate.scaled(amount) as i128
    }

    fn level(&self, now: Micros) -> i128 {
        let refilled = self.rate.refilled(now.saturating_sub(self.level_at));
        let level = self.level + (refilled.saturating_mul(self.share) / WHOLE) as i128;
        level.min(self.scaled(self.rate.burst))
    }

    /// When it will have paid `amount`, which may be more than a burst.
    pub(super) fn ready_at(&self, now: Micros, amount: u64) -> Micros {
        let shortfall = (self.scaled(amount) - self.level).max(0) as u128;
        let refill_time = self.rate.time_for((shortfall * WHOLE).div_ceil(self.share));
        let at = self.level_at.saturating_add(refill_time);
        // The refill stops at the burst, so what is beyond it is refilled only from now on.
        let beyond = self.rate.scaled(amount.saturating_sub(self.rate.burst));
        at.max(now.saturating_add(self.rate.time_for(beyond * WHOLE / self.share)))
    }

    pub(super) fn spend(&mut self, now: Micros, margin: Micros, amount: u64) {
        (self.level, self.level_at) = (self.level(now), now);
        self.take(amount);
        self.share = WHOLE.min(self.share + self.share / GROWTH);
        self.recent_until = now + 2 * margin;
        self.in_flight += amount;
    }

    /// Only `amount` itself can make a debt, as it does while the server holds our calls.
    fn take(&mut self, amount: u64) {
        let growth = self.growth.min(amount.saturating_mul(RESERVE_PER_TOKEN));
        let level = self.level - self.scaled(amount);
        self.level = level.min(0).max(level - self.scaled(growth));
        self.growth -= growth;
    }

    /// Takes what the server says is left. It may not have counted the calls in flight.
    fn learn(&mut self, now: Micros, remaining: u64) {
        (self.level, self.level_at) = (self.scaled(remaining.min(self.rate.burst)), now);
        self.growth = self.rate.burst / 2;
        self.take(self.in_flight);
    }

    /// Ends a call of `amount`, whose answer may show what is `left`.
    pub(super) fn finish(&mut self, now: Micros, amount: u64, left: Option<Left>) {
        self.in_flight -= amount;
        if let Some(left) = left.filter(|_| self.level_at <= now) {
            let before = self.level(now);
            self.learn(now, left.amount);
            if !left.is_exact {
                self.level = self.level.max(before);
            }
        }
    }

    pub(super) fn refund(&mut self, now: Micros, amount: u64) {
        if self.level_at <= now {
            self.level += self.scaled(amount);
        }
    }

    /// Notes that this bucket refused `amount` until `until`. Calls that were refused together
    /// halve the share once.
    pub(super) fn refuse(&mut self, now: Micros, until: Micros, amount: u64) {
        if self.level_at <= now {
            self.share = MIN_SHARE.max(self.share / 2);
        }
        (self.level, self.level_at) = (self.scaled(amount), self.level_at.max(until));
    }

    /// Takes new figures, and what remains unless a refusal has told more exactly.
    pub(super) fn update(&mut self, now: Micros, rate: Rate, remaining: Option<u64>) {
        let mut level = self.level(now);
        if rate.period != self.rate.period {
            level = level.div_euclid(self.rate.period.into()) * i128::from(rate.period);
        }
        self.rate = rate;
        level = level.min(self.scaled(rate.burst));
        (self.level, self.level_at) = (level, self.level_at.max(now));
        // What remains is rounded down, so a level that rounds to it is the more exact.
        if let Some(remaining) = remaining
            && self.level_at <= now
            && level.div_euclid(rate.period.into()) != remaining.into()
        {
            self.learn(now, remaining);
            if now < self.recent_until {
                self.level = self.level.min(level);
            }
        }
    }

    pub(super) fn idle_at(&self, now: Micros) -> Micros {
        let answered_at = if self.in_flight > 0 { now + SECOND } else { now };
        self.ready_at(now, self.rate.burst).max(answered_at)
    }
}
