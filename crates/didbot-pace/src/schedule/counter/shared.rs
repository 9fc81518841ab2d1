//! An estimate of what this account may take from a bucket that all accounts share.
//!
//! The client cannot see what the others take, so it finds its share as TCP finds a link's: each
//! refusal halves the rate that it assumes, and each call raises that rate a little.

use didbot_budget::{Micros, Rate};

/// The share that stands for the bucket's whole refill.
const WHOLE: u128 = 1 << 16;
/// The least share. The server's own waits set the pace below it.
const MIN_SHARE: u128 = WHOLE / 256;
/// A call raises the share by one part in this many, so about 90 calls make up for a refusal.
const GROWTH: u128 = 128;

#[derive(Debug)]
pub(super) struct SharedBucket {
    rate: Rate,
    /// The part of the refill that we assume is ours, out of [`WHOLE`].
    share: u128,
    /// The scaled amount that this account may take at `level_at`.
    level: u128,
    /// In the future while a refusal's wait lasts.
    level_at: Micros,
    /// A budget that is received before this moment may not count our latest call.
    recent_until: Micros,
}

impl SharedBucket {
    pub(super) fn new(rate: Rate) -> Self {
        Self { rate, share: WHOLE, level: rate.scaled(rate.burst), level_at: 0, recent_until: 0 }
    }

    fn level(&self, now: Micros) -> u128 {
        let refilled = self.rate.refilled(now.saturating_sub(self.level_at));
        let level = self.level + refilled.saturating_mul(self.share) / WHOLE;
        level.min(self.rate.scaled(self.rate.burst))
    }

    /// When it will have paid `amount`, which may be more than a burst.
    pub(super) fn ready_at(&self, now: Micros, amount: u64) -> Micros {
        let shortfall = self.rate.scaled(amount).saturating_sub(self.level);
        let refill_time = self.rate.time_for((shortfall * WHOLE).div_ceil(self.share));
        let at = self.level_at.saturating_add(refill_time);
        // The refill stops at the burst, so what is beyond it is refilled only from now on.
        let beyond = self.rate.scaled(amount.saturating_sub(self.rate.burst));
        at.max(now.saturating_add(self.rate.time_for(beyond * WHOLE / self.share)))
    }

    /// The more an account takes, the more the server makes it leave for others: up to one more
    /// token for each that it takes. So a call lowers the level by twice its amount, down to zero.
    pub(super) fn spend(&mut self, now: Micros, margin: Micros, amount: u64) {
        self.level = self.level(now).saturating_sub(2 * self.rate.scaled(amount));
        self.level_at = now;
        self.share = WHOLE.min(self.share + self.share / GROWTH);
        self.recent_until = now + 2 * margin;
    }

    /// Notes that this bucket refused `amount` until `until`. Calls that were refused together
    /// halve the share once.
    pub(super) fn refuse(&mut self, now: Micros, until: Micros, amount: u64) {
        if self.level_at <= now {
            self.share = MIN_SHARE.max(self.share / 2);
        }
        (self.level, self.level_at) = (self.rate.scaled(amount), self.level_at.max(until));
    }

    /// Takes new figures, and what remains unless a refusal has told more exactly.
    pub(super) fn update(&mut self, now: Micros, rate: Rate, remaining: Option<u64>) {
        let mut level = self.level(now);
        if rate.period != self.rate.period {
            level = level / u128::from(self.rate.period) * u128::from(rate.period);
        }
        if let Some(remaining) = remaining.filter(|_| self.level_at <= now) {
            let told = rate.scaled(remaining);
            level = if now < self.recent_until { told.min(level) } else { told };
        }
        self.level = level.min(rate.scaled(rate.burst));
        (self.rate, self.level_at) = (rate, self.level_at.max(now));
    }

    pub(super) fn idle_at(&self, now: Micros) -> Micros {
        self.ready_at(now, self.rate.burst)
    }
}
