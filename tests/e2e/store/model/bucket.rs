//! A bucket as the manual tells it, with its level in rational numbers.

use num_rational::BigRational;

use super::rules::{Figures, YEAR};

pub fn exact(number: u64) -> BigRational {
    BigRational::from_integer(number.into())
}

pub fn whole(number: BigRational) -> u64 {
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

    pub fn is_unspent(&self, now: u64) -> bool {
        self.with_spill(now) >= &self.burst + &self.excess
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
pub struct Usage {
    pub lasting: u64,
    pub recent: u64,
    pub at: u64,
}

/// Half-lives in steps: of recent usage, of lasting usage, and of that beyond a quarter of the burst.
pub const RECENT: u64 = 1_024;
const LASTING: u64 = 360 * RECENT;
pub const SURPLUS: u64 = 45 * RECENT;

impl Bucket {
    fn fill(&self) -> u64 {
        let Figures::Bucket { rate, period, burst } = self.figures else { unreachable!() };
        (u128::from(burst) * u128::from(period)).div_ceil(rate.into()) as u64
    }

    fn step(&self) -> u64 {
        (self.fill() / (120 * RECENT)).clamp(1, 1 << 28)
    }

    /// How often usage has decayed between two times.
    pub fn steps(&self, from: u64, to: u64) -> u64 {
        to / self.step() - from / self.step()
    }

    pub fn decayed(&self, Usage { lasting, recent, at }: Usage, now: u64) -> Usage {
        let halvings = (now - at) / (LASTING * self.step());
        if lasting >> halvings.min(63) < 128 {
            return Usage { lasting: 0, recent: 0, at: now };
        }
        let steps = self.steps(at, now);
        let halved = |parts: u64, half_life: u64| {
            let parts = u128::from(parts >> (steps / half_life).min(63));
            let left = parts * u128::from(2 * half_life - steps % half_life);
            left.div_ceil(u128::from(2 * half_life)) as u64
        };
        let quarter = self.figures.size() * 64;
        let lasting = halved(lasting, LASTING)
            .min(quarter + halved(lasting.saturating_sub(quarter), SURPLUS));
        Usage { lasting, recent: halved(recent, RECENT), at: now }
    }

    fn reserve(&self, usage: Usage, now: u64) -> u64 {
        let Usage { lasting, recent, .. } = self.decayed(usage, now);
        let [lasting, recent, burst] = [lasting, recent, self.figures.size() * 256].map(u128::from);
        let (lasting, pace) = (lasting.min(burst / 6), (100 * recent).min(5 * burst));
        let weight = lasting + lasting * lasting / (burst / 6) * pace / burst;
        (burst / 256 * weight / (weight + burst)) as u64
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
