//! What memory holds for one limit, of one account or of one value of its scope.

use didbot_budget::{DAY, Micros, Rate, Usage, WindowLog};

use super::bucket::{self, BucketState};
use crate::write_meter::{
    policy::{Kind, Limit},
    store::level::Level,
};

pub(super) enum Counter {
    Bucket(BucketState),
    /// An account's part of a shared bucket. The bucket itself is in [`Step::shared`].
    Usage(Usage),
    Window(WindowLog),
}

/// What settling needs to know of a charge.
#[derive(Clone, Copy)]
pub(super) enum Mark {
    Bucket(bucket::Mark),
    Window { expiry: Micros },
}

/// The moment of one decision, and the shared buckets by position if it has locked them.
pub(super) struct Step<'a> {
    pub(super) now: Micros,
    pub(super) shared: &'a mut [BucketState],
}

const SAME_KIND: &str = "a limit is of the same kind in every plan";

impl Counter {
    /// One of which nothing is spent.
    pub(super) fn new(limit: &Limit) -> Self {
        match limit.kind {
            Kind::Bucket(_) => Self::Bucket(BucketState::default()),
            Kind::Shared(_) => Self::Usage(Usage::default()),
            Kind::Window { .. } => Self::Window(WindowLog::default()),
        }
    }

    /// Moves to another plan's figures. A window's entries keep the expiry that they have.
    pub(super) fn change_limit(&mut self, old: &Limit, new: &Limit, now: Micros) {
        if let (Self::Bucket(state), Kind::Bucket(old), Kind::Bucket(new)) =
            (self, old.kind, new.kind)
        {
            state.change_rate(&old, &new, now);
        }
    }

    pub(super) fn level<'a>(&self, limit: &'a Limit, amount: u64, step: &Step<'_>) -> Level<'a> {
        let now = step.now;
        match (self, &limit.kind) {
            (Self::Bucket(state), Kind::Bucket(rate)) => {
                Level::Bucket { rate, deficit: state.bucket.deficit(rate, now) }
            }
            (Self::Usage(usage), Kind::Shared(share)) => {
                let deficit = step.shared[limit.position].bucket.deficit(&share.rate, now);
                Level::Shared { share, deficit, usage: share.decayed(*usage, now), now }
            }
            (Self::Window(log), &Kind::Window { size, .. }) => Level::Window {
                remaining: log.remaining(size, now),
                wait: log.wait(size, amount, now),
            },
            _ => unreachable!("{SAME_KIND}"),
        }
    }

    /// Spends `amount`, which the caller has found that it can pay.
    pub(super) fn charge(&mut self, limit: &Limit, amount: u64, step: &mut Step<'_>) -> Mark {
        self.spend(limit, amount, step, |state, rate, now| state.charge(rate, now, amount))
    }

    /// Spends `amount` whether or not it can pay, but takes no bucket below empty.
    pub(super) fn restore(&mut self, limit: &Limit, amount: u64, step: &mut Step<'_>) -> Mark {
        self.spend(limit, amount, step, |state, rate, now| {
            state.charge_up_to(rate, now, amount, rate.scaled(rate.burst))
        })
    }

    /// Spends `amount` whether or not it can pay. An account's bucket takes at most a year to work
    /// off its debt, and a shared one at most its time to fill.
    pub(super) fn overdraw(&mut self, limit: &Limit, amount: u64, step: &mut Step<'_>) {
        self.spend(limit, amount, step, |state, rate, now| {
            // A whole number of microseconds, as in the script for Redis.
            let burst = rate.scaled(rate.burst) - rate.scaled(rate.burst) % u128::from(rate.refill);
            let debt = if limit.rule.is_shared {
                burst + rate.refilled(1)
            } else {
                rate.refilled(365 * DAY)
            };
            state.charge_up_to(rate, now, amount, burst + debt)
        });
    }

    fn spend(
        &mut self,
        limit: &Limit,
        amount: u64,
        step: &mut Step<'_>,
        charge: impl FnOnce(&mut BucketState, &Rate, Micros) -> bucket::Mark,
    ) -> Mark {
        let now = step.now;
        match (self, &limit.kind) {
            (Self::Bucket(state), Kind::Bucket(rate)) => Mark::Bucket(charge(state, rate, now)),
            (Self::Usage(usage), Kind::Shared(share)) => {
                share.add(usage, amount, now);
                Mark::Bucket(charge(&mut step.shared[limit.position], &share.rate, now))
            }
            (Self::Window(log), &Kind::Window { period, .. }) => {
                let expiry = limit.expiry(period, now);
                if amount > 0 {
                    log.add(amount, expiry, now);
                }
                Mark::Window { expiry }
            }
            _ => unreachable!("{SAME_KIND}"),
        }
    }

    /// Gives back `amount` of the charge that was made `at` some time, and left `mark`.
    pub(super) fn refund(
        &mut self,
        limit: &Limit,
        amount: u64,
        mark: Mark,
        at: Micros,
        step: &mut Step<'_>,
    ) {
        let now = step.now;
        match (self, &limit.kind, mark) {
            (Self::Bucket(state), Kind::Bucket(rate), Mark::Bucket(mark)) => {
                state.refund(rate, now, amount, mark);
            }
            (Self::Usage(usage), Kind::Shared(share), Mark::Bucket(mark)) => {
                share.remove(usage, amount, at, now);
                step.shared[limit.position].refund(&share.rate, now, amount, mark);
            }
            (Self::Window(log), _, Mark::Window { expiry }) => log.remove(amount, expiry),
            _ => unreachable!("{SAME_KIND}"),
        }
    }

    /// From when it is as good as a new one.
    pub(super) fn idle_at(&self, limit: &Limit) -> Micros {
        match (self, &limit.kind) {
            (Self::Bucket(state), Kind::Bucket(rate)) => state.idle_at(rate),
            (Self::Usage(usage), Kind::Shared(share)) => share.idle_at(*usage),
            (Self::Window(log), _) => log.idle_at(),
            _ => unreachable!("{SAME_KIND}"),
        }
    }
}
