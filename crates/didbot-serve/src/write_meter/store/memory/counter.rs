//! What memory holds for one limit, of one account or of one value of its scope.
//!
//! A counter knows the figures that it was last counted at. So it needs no policy to tell when it
//! is idle, and a reload or a change of plan need not visit it.

use didbot_budget::{DAY, Figures, Limit, Micros, Rate, Share, Unit, Usage, WindowLog};

use super::bucket::{self, BucketState};
use crate::write_meter::store::level::Level;

pub(super) enum Counter {
    Bucket(BucketState),
    /// An account's part of a shared bucket. The bucket itself is in [`Step::shared`].
    Usage {
        usage: Usage,
        idle_at: Micros,
    },
    Window(WindowLog),
}

/// What settling needs to know of a charge.
#[derive(Clone, Copy)]
pub(super) enum Mark {
    Bucket(bucket::Mark),
    Window { expiry: Micros },
}

/// Each shared bucket, with its limit's id.
pub(super) type SharedBuckets = Vec<(u64, BucketState)>;

/// The moment of one decision, and the shared buckets if it has locked them.
pub(super) struct Step<'a> {
    pub(super) now: Micros,
    pub(super) shared: &'a mut SharedBuckets,
}

impl Step<'_> {
    fn shared_bucket(&mut self, limit: &Limit, rate: Rate) -> &mut BucketState {
        let at = self.shared.iter().position(|(id, _)| *id == limit.id).unwrap_or_else(|| {
            // A reload may have left some behind.
            self.shared.retain(|(_, state)| state.idle_at() > self.now);
            self.shared.push((limit.id, BucketState::full(rate)));
            self.shared.len() - 1
        });
        let (_, state) = &mut self.shared[at];
        state.set_rate(rate, self.now);
        state
    }
}

/// A counter, with the limit and the figures of the call that is at it.
pub(super) struct Open<'a, 'b> {
    pub(super) counter: &'a mut Counter,
    pub(super) limit: &'a Limit,
    pub(super) figures: Figures,
    pub(super) step: &'a mut Step<'b>,
}

const SAME_KIND: &str = "limits with one id are of one kind";

impl Counter {
    /// One of which nothing is spent.
    pub(super) fn new(limit: &Limit, figures: Figures) -> Self {
        match figures {
            Figures::Bucket(_) if limit.is_shared => {
                Self::Usage { usage: Usage::default(), idle_at: 0 }
            }
            Figures::Bucket(rate) => Self::Bucket(BucketState::full(rate)),
            Figures::Window { .. } => Self::Window(WindowLog::default()),
        }
    }

    /// Moves a bucket to `figures`. A window's entries keep the expiry that they have.
    pub(super) fn set_figures(&mut self, figures: Figures, now: Micros) {
        if let (Self::Bucket(state), Figures::Bucket(rate)) = (self, figures) {
            state.set_rate(rate, now);
        }
    }

    /// From when it is as good as a new one.
    pub(super) fn idle_at(&self) -> Micros {
        match self {
            Self::Bucket(state) => state.idle_at(),
            Self::Usage { idle_at, .. } => *idle_at,
            Self::Window(log) => log.idle_at(),
        }
    }
}

impl Open<'_, '_> {
    /// How it stands to a charge of `amount`.
    pub(super) fn level(&mut self, amount: u64) -> Level {
        let now = self.step.now;
        match (&*self.counter, self.figures) {
            (Counter::Bucket(state), _) => {
                Level::Bucket { rate: state.rate, deficit: state.deficit(now) }
            }
            (Counter::Usage { usage, .. }, Figures::Bucket(rate)) => {
                let (share, state) = (Share::new(rate), self.step.shared_bucket(self.limit, rate));
                Level::Shared { share, deficit: state.deficit(now), usage: *usage, now }
            }
            (Counter::Window(log), Figures::Window { limit: size, period }) => Level::Window {
                size,
                period,
                remaining: log.remaining(size, now),
                wait: log.wait(size, amount, now),
                empty_in: log.idle_at().saturating_sub(now),
            },
            _ => unreachable!("{SAME_KIND}"),
        }
    }

    /// Spends `amount`, which the caller has found that it can pay.
    pub(super) fn charge(&mut self, amount: u64) -> Mark {
        self.spend(amount, |state, now| state.charge(now, amount))
    }

    /// Spends `amount` whether or not it can pay, but leaves no bucket more than `bursts` short.
    pub(super) fn force(&mut self, amount: u64, bursts: u128) -> Mark {
        self.spend(amount, |state, now| {
            state.charge_up_to(now, amount, bursts * state.rate.scaled(state.rate.burst))
        })
    }

    /// Spends `amount` whether or not it can pay. An account's bucket takes at most a year to work
    /// off its debt, and a shared one at most its time to fill.
    pub(super) fn overdraw(&mut self, amount: u64) {
        let is_shared = self.limit.is_shared;
        self.spend(amount, |state, now| {
            let rate = state.rate;
            // A whole number of microseconds, as in the script for Redis.
            let burst = rate.scaled(rate.burst) - rate.scaled(rate.burst) % u128::from(rate.refill);
            let debt = if is_shared { burst + rate.refilled(1) } else { rate.refilled(365 * DAY) };
            state.charge_up_to(now, amount, burst + debt)
        });
    }

    /// Spends whatever more has been spent at `level`, which is this counter's in another store.
    #[cfg(feature = "redis")]
    pub(super) fn raise(&mut self, level: Level) {
        let now = self.step.now;
        let raise = |state: &mut BucketState, deficit| {
            if deficit > state.deficit(now) {
                state.charge_up_to(now, level.spent(), deficit);
            }
        };
        match (&mut *self.counter, level) {
            (Counter::Bucket(state), Level::Bucket { deficit, .. }) => raise(state, deficit),
            (Counter::Usage { .. }, Level::Bucket { rate, deficit }) => {
                raise(self.step.shared_bucket(self.limit, rate), deficit);
            }
            (
                Counter::Usage { usage, idle_at },
                Level::Shared { share, deficit, usage: told, now: told_at },
            ) => {
                raise(self.step.shared_bucket(self.limit, share.rate), deficit);
                if share.reserve(told, told_at) > share.reserve(*usage, now) {
                    *usage =
                        Usage { at: now.saturating_sub(told_at.saturating_sub(told.at)), ..told };
                    *idle_at = share.idle_at(*usage);
                }
            }
            // Nobody tells when those calls were made, so they count from now.
            _ => {
                let more = level.spent().saturating_sub(self.level(0).spent());
                self.charge(more);
            }
        }
    }

    fn spend(
        &mut self,
        amount: u64,
        charge: impl FnOnce(&mut BucketState, Micros) -> bucket::Mark,
    ) -> Mark {
        let now = self.step.now;
        match (&mut *self.counter, self.figures) {
            (Counter::Bucket(state), _) => Mark::Bucket(charge(state, now)),
            (Counter::Usage { usage, idle_at }, Figures::Bucket(rate)) => {
                let share = Share::new(rate);
                share.add(usage, amount, now);
                *idle_at = share.idle_at(*usage);
                Mark::Bucket(charge(self.step.shared_bucket(self.limit, rate), now))
            }
            (Counter::Window(log), Figures::Window { period, .. }) => {
                let expiry = match self.limit.unit {
                    Unit::Calls => now.saturating_add(period),
                    Unit::Ops | Unit::Bytes => WindowLog::rounded_expiry(period, now),
                };
                if amount > 0 {
                    log.add(amount, expiry, now);
                }
                Mark::Window { expiry }
            }
            _ => unreachable!("{SAME_KIND}"),
        }
    }

    /// Gives back `amount` of the charge that was made `at` some time, and left `mark`.
    pub(super) fn refund(&mut self, amount: u64, mark: Mark, at: Micros) {
        let now = self.step.now;
        match (&mut *self.counter, self.figures, mark) {
            (Counter::Bucket(state), _, Mark::Bucket(mark)) => state.refund(now, amount, mark),
            (Counter::Usage { usage, idle_at }, Figures::Bucket(rate), Mark::Bucket(mark)) => {
                let share = Share::new(rate);
                share.remove(usage, amount, at, now);
                *idle_at = share.idle_at(*usage);
                self.step.shared_bucket(self.limit, rate).refund(now, amount, mark);
            }
            (Counter::Window(log), _, Mark::Window { expiry }) => log.remove(amount, expiry),
            _ => unreachable!("{SAME_KIND}"),
        }
    }
}
