//! How one bucket is shared fairly: the more an account takes, and the faster, the more it must
//! leave for others.
//!
//! Two numbers count what an account took. `lasting` halves in three times the bucket's time to
//! fill, and tells a heavy account from a light one. `recent` halves in a 120th of that time to
//! fill, and tells a script that is running from one that has finished.
//!
//! ```text
//! heavy   = min(6 × lasting / burst, 1)
//! pace    = min(100 × recent / burst, 5)
//! weight  = burst / 6 × heavy × (1 + heavy × pace)
//! reserve = burst × weight / (weight + burst)
//! ```
//!
//! A call passes if it leaves the account's reserve in the bucket, which is at most half of the
//! burst. A full bucket admits any call that fits.
//!
//! All of it is in integers below 2^53, so that a Lua script reaches the same results.

use crate::bucket::{Micros, Rate};

/// Usage is counted in these parts of a token, so that it can decay in small steps.
const PARTS: u64 = 256;
const MAX_PARTS: u64 = 1 << 49;

/// Half-lives, in steps. They are long, so that a script's calls are evenly spaced.
const RECENT: u64 = 1_024;
const LASTING: u64 = 360 * RECENT;
/// For lasting usage beyond a quarter of the burst. An account only gets that far while few others
/// want the bucket, and it should not have to sit out a day when they come.
const SURPLUS: u64 = LASTING / 8;

const STEPS_TO_FILL: u64 = 120 * RECENT;
/// Keeps [`Share::idle_at`] below 2^53. It is the step of a bucket that fills in about a year.
const MAX_STEP: Micros = 1 << 28;

/// The figures of a shared bucket.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Share {
    /// The bucket itself. Its burst is at most 2^40.
    pub rate: Rate,
    /// Usage decays at each multiple of this time.
    pub step: Micros,
}

/// What one account took from a shared bucket, in 256ths of a token. The default is nothing.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Usage {
    /// The count that decays slowly.
    pub lasting: u64,
    /// The count that decays quickly.
    pub recent: u64,
    /// When it last changed. Both counts are as of then.
    pub at: Micros,
}

impl Share {
    /// The share of a bucket with this rate.
    pub fn new(rate: Rate) -> Self {
        Self { rate, step: (rate.time_to_fill() / STEPS_TO_FILL).clamp(1, MAX_STEP) }
    }

    /// Counts `tokens` that were taken `now`.
    pub fn add(&self, usage: &mut Usage, tokens: u64, now: Micros) {
        if tokens > 0 {
            let Usage { lasting, recent, at } = self.decayed(*usage, now);
            let more =
                |parts: u64| parts.saturating_add(tokens.saturating_mul(PARTS)).min(MAX_PARTS);
            *usage = Usage { lasting: more(lasting), recent: more(recent), at };
        }
    }

    /// Takes back the least that can be left of `tokens` that were counted at `taken_at`.
    pub fn remove(&self, usage: &mut Usage, tokens: u64, taken_at: Micros, now: Micros) {
        if tokens > 0 {
            let Usage { lasting, recent, at } = self.decayed(*usage, now);
            let (taken, steps) =
                (tokens.saturating_mul(PARTS).min(MAX_PARTS), self.steps(taken_at, now));
            // No decay is faster than a straight line to nothing in one half-life.
            let left =
                |half_life| fraction(taken, u64::saturating_sub(half_life, steps), half_life);
            *usage = Usage {
                lasting: lasting.saturating_sub(left(SURPLUS)),
                recent: recent.saturating_sub(left(RECENT)),
                at,
            };
        }
    }

    /// When `usage` is forgotten. Less than half a token is left of it by then.
    pub fn idle_at(&self, usage: Usage) -> Micros {
        let Some(bits) = (usage.lasting / (PARTS / 2)).checked_ilog2() else { return 0 };
        usage.at + u64::from(bits + 1) * LASTING * self.step
    }

    /// The whole tokens that an account must leave for others.
    pub fn reserve(&self, usage: Usage, now: Micros) -> u64 {
        let (Usage { lasting, recent, .. }, burst) =
            (self.decayed(usage, now), self.rate.burst * PARTS);
        if lasting == 0 || burst == 0 {
            return 0;
        }
        let (heavy, pace) = (burst / 6, (100 * recent).min(5 * burst));
        let lasting = lasting.min(heavy);
        let weight = lasting + fraction(fraction(lasting, lasting, heavy), pace, burst);
        fraction(self.rate.burst, weight, weight + burst)
    }

    /// The largest call that an account may make.
    pub fn remaining(&self, deficit: u128, usage: Usage, now: Micros) -> u64 {
        match deficit {
            0 => self.rate.burst,
            _ => self.rate.remaining(deficit).saturating_sub(self.reserve(usage, now)),
        }
    }

    /// How long until an account may take `tokens` if nobody writes meanwhile, or `None` if it may
    /// now.
    pub fn wait(&self, deficit: u128, usage: Usage, tokens: u64, now: Micros) -> Option<Micros> {
        // When the bucket would hold enough, if the reserve stayed as it is in this step.
        let ready_at = |step: u64| {
            let needed = tokens.saturating_add(self.reserve(usage, (step * self.step).max(now)));
            let wait = self.rate.time_until(deficit, needed.min(self.rate.burst));
            now.saturating_add(wait.unwrap_or(0))
        };
        // The reserve only shrinks, so bisection finds the first step in which the call passes.
        let mut first = now / self.step;
        let mut last = Some(ready_at(first)).filter(|&ready| ready > now)? / self.step;
        while first < last {
            let middle = first.midpoint(last);
            if ready_at(middle) / self.step <= middle { last = middle } else { first = middle + 1 }
        }
        Some(ready_at(last).max(last * self.step) - now)
    }

    /// What is left of `usage` by `now`.
    fn decayed(&self, usage: Usage, now: Micros) -> Usage {
        if now >= self.idle_at(usage) {
            return Usage { at: now, ..Usage::default() };
        }
        let (Usage { lasting, recent, at }, quarter) = (usage, self.rate.burst * PARTS / 4);
        let steps = self.steps(at, now);
        let without_surplus = quarter + halved(lasting.saturating_sub(quarter), steps, SURPLUS);
        let lasting = halved(lasting, steps, LASTING).min(without_surplus);
        Usage { lasting, recent: halved(recent, steps, RECENT), at: now }
    }

    fn steps(&self, from: Micros, to: Micros) -> u64 {
        (to / self.step).saturating_sub(from / self.step)
    }
}

/// What is left of `parts` after `steps`. It falls in a straight line from each half to the next.
fn halved(parts: u64, steps: u64, half_life: u64) -> u64 {
    let parts = parts >> (steps / half_life).min(63);
    parts - fraction(parts, steps % half_life, 2 * half_life)
}

/// `whole × numerator / denominator`, rounded down.
fn fraction(whole: u64, numerator: u64, denominator: u64) -> u64 {
    (u128::from(whole) * u128::from(numerator) / u128::from(denominator)) as u64
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::bucket::{Bucket, DAY, HOUR, SECOND};

    const MINUTE: Micros = 60 * SECOND;

    fn relay() -> Share {
        Share::new(Rate::per_hour(750, 1_500))
    }

    fn used(tokens: u64) -> Usage {
        let mut usage = Usage::default();
        relay().add(&mut usage, tokens, 0);
        usage
    }

    #[test]
    fn an_account_leaves_up_to_half_while_it_writes_and_a_seventh_afterwards() {
        let reserves =
            |now| [0, 1, 30, 100, 250, 1 << 40].map(|tokens| relay().reserve(used(tokens), now));
        assert_eq!(reserves(0), [0, 0, 36, 250, 750, 750]);
        assert_eq!(reserves(HOUR), [0, 0, 27, 86, 198, 214]);
    }

    #[test]
    fn recent_usage_halves_in_a_minute_and_lasting_usage_in_six_hours() {
        let left = |now| relay().decayed(used(320), now);
        assert_eq!([0, 1, 2].map(|minutes| left(minutes * MINUTE).recent / PARTS), [320, 160, 80]);
        assert_eq!(
            [0, 6, 12].map(|hours| left(hours * HOUR).lasting.div_ceil(PARTS)),
            [320, 160, 80]
        );
    }

    #[test]
    fn usage_beyond_a_quarter_of_the_burst_halves_eight_times_as_fast() {
        let left = |halvings| relay().decayed(used(1_175), halvings * SURPLUS * relay().step);
        assert_eq!([1, 2, 3].map(|halvings| left(halvings).lasting / PARTS), [775, 575, 475]);
    }

    #[test]
    fn usage_is_forgotten_when_half_a_token_is_left() {
        let (share, slowest) = (relay(), Share::new(Rate::per_day(1, 1 << 40)));
        for tokens in [1, 2, 255, 256] {
            let idle_at = share.idle_at(used(tokens));
            let [before, after] =
                [idle_at - 1, idle_at].map(|now| share.decayed(used(tokens), now));
            assert!((1..=PARTS / 2).contains(&before.lasting) && after.lasting == 0, "{tokens}");
        }
        assert!(
            slowest.idle_at(Usage { lasting: MAX_PARTS, recent: 0, at: 36_500 * DAY }) < 1 << 53
        );
    }

    #[test]
    fn a_full_bucket_admits_any_call_that_fits() {
        let (share, usage) = (relay(), used(9_000));
        let told =
            |deficit| (share.wait(deficit, usage, 1_500, 0), share.remaining(deficit, usage, 0));
        assert_eq!([0, 1].map(told), [(None, 1_500), (Some(1), 749)]);
    }

    #[test]
    fn the_wait_is_the_first_moment_at_which_the_call_passes() {
        let share = relay();
        for lacks in [1_000, 1_310, 1_499, 1_500, 3_000] {
            for tokens_used in [300, 700, 1_500, 90_000] {
                let (deficit, usage) = (share.rate.scaled(lacks), used(tokens_used));
                let wait = share.wait(deficit, usage, 3, SECOND).unwrap();
                let remaining_after = |time| {
                    let deficit = deficit.saturating_sub(share.rate.refilled(time));
                    share.remaining(deficit, usage, SECOND + time)
                };
                assert!(remaining_after(wait - 1) < 3 && remaining_after(wait) >= 3, "{lacks}");
            }
        }
    }

    /// httpx, for one, gives up on a held call after five seconds.
    #[test]
    fn a_script_that_is_alone_never_waits_longer_than_a_token_takes_to_refill() {
        let (share, mut bucket, mut usage, mut now) = (relay(), Bucket::default(), used(0), 0);
        for _ in 0..5_000 {
            let wait = share.wait(bucket.deficit(&share.rate, now), usage, 1, now).unwrap_or(0);
            assert!(wait <= 4_800_000, "{wait} at {now}");
            bucket.charge(&share.rate, now + wait, 1);
            share.add(&mut usage, 1, now + wait);
            now += wait + 50_000;
        }
    }

    #[test]
    fn a_refund_never_leaves_less_usage_than_if_the_call_had_not_come() {
        let share = relay();
        for before in [0, 100, 5_000] {
            for now in [0, SECOND, MINUTE / 2, 2 * MINUTE, HOUR / 2, DAY] {
                let mut usage = used(before + 200);
                share.remove(&mut usage, 200, 0, now);
                let without = share.decayed(used(before), now);
                assert!(usage.lasting >= without.lasting && usage.recent >= without.recent);
                assert!(now > 0 || usage == without, "{before}");
            }
        }
    }
}
