//! A bucket as the manual tells it, with its level in rational numbers.

use num_rational::BigRational;

use super::rules::{Figures, YEAR};

pub fn exact(number: u64) -> BigRational {
    BigRational::from_integer(number.into())
}

fn whole(number: BigRational) -> u64 {
    number.max(exact(0)).to_integer().try_into().unwrap_or(u64::MAX)
}

#[derive(Clone)]
pub struct Bucket {
    pub figures: Figures,
    pub per_micro: BigRational,
    pub burst: BigRational,
    /// Below 0 in debt.
    level: BigRational,
    /// Spent beyond a burst that was lowered. What the full bucket spills pays it off.
    excess: BigRational,
    at: u64,
    /// The latest moment at which it was ever going to be full.
    pub idle_at: u64,
}

impl Bucket {
    pub fn full(figures: Figures) -> Self {
        let Figures::Bucket { rate, period, burst } = figures else { panic!("{figures:?}") };
        let (per_micro, burst) = (exact(rate) / exact(period), exact(burst));
        Self {
            figures,
            per_micro,
            level: burst.clone(),
            burst,
            excess: exact(0),
            at: 0,
            idle_at: 0,
        }
    }

    fn with_spill(&self, now: u64) -> BigRational {
        &self.level + &self.per_micro * exact(now - self.at)
    }

    pub fn level(&self, now: u64) -> BigRational {
        self.with_spill(now).min(self.burst.clone())
    }

    pub fn remaining(&self, now: u64) -> u64 {
        whole(self.level(now))
    }

    pub fn add(&mut self, now: u64, tokens: BigRational) {
        let level = self.level(now);
        self.excess = (&self.excess - (self.with_spill(now) - &level)).max(exact(0));
        (self.level, self.at) = (level + tokens, now);
        let until_full = self.time_to(now, &self.burst + &self.excess);
        self.idle_at = self.idle_at.max(now.saturating_add(until_full));
    }

    /// Its deficit stays within the whole microseconds that fill it and a year, or twice those and
    /// one if it is shared.
    pub fn overdraw(&mut self, now: u64, tokens: u64, is_shared: bool) {
        let fill = (&self.burst / &self.per_micro).floor();
        let debt = if is_shared { &fill + exact(1) } else { exact(YEAR) };
        let lowest = &self.burst - (fill + debt) * &self.per_micro;
        self.add(now, -exact(tokens).min(self.level(now) - lowest).max(exact(0)));
    }

    pub fn change(&mut self, now: u64, figures: Figures) {
        self.add(now, exact(0));
        let (spent, new) = (&self.burst - &self.level + &self.excess, Self::full(figures));
        let level = (&new.burst - &spent).max(exact(0));
        let excess = spent - (&new.burst - &level);
        *self = Self { level, excess, at: now, idle_at: self.idle_at, ..new };
        self.add(now, exact(0));
    }

    pub fn time_to(&self, now: u64, level: BigRational) -> u64 {
        whole(((level - self.level(now)) / &self.per_micro).ceil())
    }
}

/// What an account took from a shared bucket, in 256ths, as of some time.
#[derive(Clone, Copy, Default)]
pub struct Usage(pub u64, pub u64);

impl Bucket {
    fn fill(&self) -> u64 {
        whole((&self.burst / &self.per_micro).ceil())
    }

    /// How often usage has decayed between two times.
    pub fn steps(&self, from: u64, to: u64) -> u64 {
        let step = (self.fill() * 3 / 8).max(1);
        to / step - from / step
    }

    pub fn decayed(&self, Usage(parts, at): Usage, now: u64) -> u64 {
        let quarter = whole(self.burst.clone()) * 64;
        let decay = |parts: u64, _| {
            let beyond = parts.saturating_sub(quarter);
            Some((parts * 11 / 12).min(parts - beyond.div_ceil(2))).filter(|it| *it >= 128)
        };
        (0..self.steps(at, now)).try_fold(parts, decay).unwrap_or(0)
    }

    fn reserve(&self, usage: Usage, now: u64) -> u64 {
        let used = exact(self.decayed(usage, now)) / exact(256);
        whole(&self.burst * &used / (&used + &self.burst))
    }

    pub fn share(&self, usage: Usage, now: u64) -> u64 {
        let reserve = if self.level(now) == self.burst { 0 } else { self.reserve(usage, now) };
        self.remaining(now).saturating_sub(reserve)
    }

    /// By bisection, as a call that passes at one moment passes at all later ones.
    pub fn time_to_share(&self, usage: Usage, amount: u64, now: u64) -> u64 {
        let passes = |at| {
            let level = self.level(at);
            level == self.burst || level >= exact(amount + self.reserve(usage, at))
        };
        let (mut low, mut high) = (0, if passes(now) { 0 } else { 2 * self.fill() + 1 });
        while low < high {
            let middle = low.midpoint(high);
            (low, high) = if passes(now + middle) { (low, middle) } else { (middle + 1, high) };
        }
        low
    }
}
