//! What memory holds for one limit, of one account or of one value of its scope.

use didbot_budget::internal::{Micros, WindowLog};

use super::bucket::{self, BucketState};
use crate::write_meter::{
    policy::{Kind, Limit},
    store::level::Level,
};

pub(super) enum Counter {
    Bucket(BucketState),
    Window(WindowLog),
}

/// What a refund needs to know of a charge.
#[derive(Clone, Copy)]
pub(super) enum Mark {
    Bucket(bucket::Mark),
    Window { expiry: Micros },
}

const SAME_KIND: &str = "a limit is of the same kind in every plan";

impl Counter {
    /// One of which nothing is spent.
    pub(super) fn new(limit: &Limit) -> Self {
        match limit.kind {
            Kind::Bucket(_) => Self::Bucket(BucketState::default()),
            Kind::Window { .. } => Self::Window(WindowLog::default()),
        }
    }

    pub(super) fn level<'a>(&self, limit: &'a Limit, amount: u64, now: Micros) -> Level<'a> {
        match (self, &limit.kind) {
            (Self::Bucket(state), Kind::Bucket(rate)) => {
                Level::Bucket { rate, deficit: state.bucket.deficit(rate, now) }
            }
            (Self::Window(log), &Kind::Window { size, .. }) => Level::Window {
                remaining: log.remaining(size, now),
                wait: log.wait(size, amount, now),
            },
            _ => unreachable!("{SAME_KIND}"),
        }
    }

    pub(super) fn charge(&mut self, limit: &Limit, amount: u64, now: Micros) -> Mark {
        match (self, &limit.kind) {
            (Self::Bucket(state), Kind::Bucket(rate)) => {
                Mark::Bucket(state.charge(rate, now, amount))
            }
            (Self::Window(log), &Kind::Window { period, .. }) => {
                let expiry = now.saturating_add(period);
                log.add(amount, expiry, now);
                Mark::Window { expiry }
            }
            _ => unreachable!("{SAME_KIND}"),
        }
    }

    pub(super) fn refund(&mut self, limit: &Limit, amount: u64, mark: &Mark, now: Micros) {
        match (self, &limit.kind, mark) {
            (Self::Bucket(state), Kind::Bucket(rate), Mark::Bucket(mark)) => {
                state.refund(rate, now, amount, mark);
            }
            (Self::Window(log), _, Mark::Window { expiry }) => log.remove(amount, *expiry),
            _ => unreachable!("{SAME_KIND}"),
        }
    }

    /// From when it is as good as a new one.
    pub(super) fn idle_at(&self, limit: &Limit) -> Micros {
        match (self, &limit.kind) {
            (Self::Bucket(state), Kind::Bucket(rate)) => state.idle_at(rate),
            (Self::Window(log), _) => log.idle_at(),
            _ => unreachable!("{SAME_KIND}"),
        }
    }
}
