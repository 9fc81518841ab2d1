//! Follows the limit that one endpoint tells in its headers, and resumes gradually after its 429.
//!
//! A server with several limits tells the one with the least left, so the latest answer bounds
//! them all. The headers do not say what a request costs. A request is assumed to cost its
//! *points*, as a stock PDS counts them, until the limit is seen to count requests.

use std::collections::BTreeMap;

use didbot_budget::{Micros, SECOND};

use super::in_flight::{ANSWER_TIMEOUT, InFlight};

/// The points that may be in flight while nothing is known of the limit.
const POINTS_WHILE_UNKNOWN: u64 = 10;
/// Resets are told in whole seconds, and a busy server's answers are late. So a reset counts as
/// moved only by more than this, plus a quarter of the time until it.
const RESET_TOLERANCE: Micros = 3 * SECOND;
/// How long after its last use an endpoint is forgotten.
const MEMORY: Micros = 60 * SECOND;

/// One limit, as the headers of an answer tell it.
#[derive(Debug)]
pub(crate) struct RateLimit {
    pub(crate) name: Option<String>,
    pub(crate) limit: Option<u64>,
    pub(crate) remaining: u64,
    pub(crate) reset_in: Micros,
    /// The `w` of its policy, in seconds.
    pub(crate) period: Option<u64>,
}

#[derive(Debug, Default)]
pub(super) struct Endpoint {
    told: Option<Told>,
    /// Until when calls wait for the first answer. It is set when the first is sent.
    learns_until: Option<Micros>,
    /// When each call in flight was sent, and its points, while it counts against what was told.
    calls: BTreeMap<u64, (Micros, u64)>,
    points_in_flight: u64,
    recovery: InFlight,
    last_active: Micros,
    next_call: u64,
    /// The calls from this one on were sent after the latest answer that was believed.
    first_fresh_call: u64,
}

#[derive(Clone, Copy, Debug)]
struct Told {
    limit: u64,
    remaining: u64,
    at: Micros,
    reset_at: Micros,
    /// The reset that was told when `remaining` began to fall.
    first_reset_at: Micros,
    /// Whether a request of several points was seen to cost 1.
    counts_requests: bool,
    /// Whether the reset was seen to move as calls were made. A fixed window's stays put. A token
    /// bucket's moves, and the bucket refills steadily until then.
    is_bucket: bool,
}

impl Told {
    fn available(&self, now: Micros) -> u64 {
        if now >= self.reset_at {
            self.limit.min(POINTS_WHILE_UNKNOWN)
        } else if self.is_bucket {
            let refilled = u128::from(self.limit - self.remaining) * u128::from(now - self.at);
            self.remaining + (refilled / u128::from(self.reset_at - self.at)) as u64
        } else {
            self.remaining
        }
    }

    fn available_at(&self, cost: u64) -> Micros {
        if cost <= self.remaining {
            self.at
        } else if self.is_bucket && cost <= self.limit {
            let time = u128::from(self.reset_at - self.at) * u128::from(cost - self.remaining);
            self.at + time.div_ceil((self.limit - self.remaining).into()) as Micros
        } else {
            self.reset_at
        }
    }

    /// What is known once a call of `points` has been answered.
    fn learn(last: Option<Self>, new: &RateLimit, now: Micros, points: u64) -> Self {
        let least = last.map_or(0, |last| last.limit).max(new.remaining.saturating_add(1));
        let limit = new.limit.unwrap_or(least);
        let (remaining, reset_at) = (new.remaining.min(limit), now + new.reset_in);
        let same = last.filter(|last| last.limit == limit);
        let before = same.filter(|same| now < same.reset_at && remaining < same.remaining);
        let spent = before.map_or(limit, |before| before.remaining) - remaining;
        let first_reset_at = before.map_or(reset_at, |before| before.first_reset_at);
        let counts_requests =
            same.is_some_and(|same| same.counts_requests) || (spent == 1 && points > 1);
        let is_bucket = same.is_some_and(|same| same.is_bucket)
            || reset_at > first_reset_at + RESET_TOLERANCE + new.reset_in / 4;
        Self { limit, remaining, at: now, reset_at, first_reset_at, counts_requests, is_bucket }
    }
}

impl Endpoint {
    pub(super) fn new(has_budget: bool) -> Self {
        Self { learns_until: has_budget.then_some(0), ..Self::default() }
    }

    pub(super) fn ready_at(&mut self, now: Micros, points: u64) -> Option<Micros> {
        Some(self.room_at(now, points).max(self.recovery.ready_at(now)?))
    }

    fn room_at(&mut self, now: Micros, points: u64) -> Micros {
        let Some(told) = self.told else {
            let fits = self.points_in_flight + points <= POINTS_WHILE_UNKNOWN.max(points);
            return self.learns_until.filter(|_| !fits).unwrap_or(now);
        };
        let overdue_at = if now < told.reset_at { None } else { self.forget_overdue(now) };
        // Behind a limit that counts requests, one that counts points may have little more left.
        let all_points = self.points_in_flight + points;
        let fits = self.calls.is_empty() || all_points <= told.remaining.max(POINTS_WHILE_UNKNOWN);
        let cost =
            if told.counts_requests && fits { self.calls.len() as u64 + 1 } else { all_points };
        match overdue_at {
            None if self.calls.is_empty() => told.available_at(cost.min(told.limit)),
            None => told.available_at(cost),
            Some(_) if cost <= told.available(now) => now,
            Some(overdue_at) => overdue_at,
        }
    }

    /// Stops counting calls that are long unanswered, and says when the next will be.
    fn forget_overdue(&mut self, now: Micros) -> Option<Micros> {
        loop {
            let oldest = self.calls.first_entry()?;
            let (sent_at, points) = *oldest.get();
            if now < sent_at + ANSWER_TIMEOUT {
                return Some(sent_at + ANSWER_TIMEOUT);
            }
            oldest.remove();
            self.points_in_flight -= points;
        }
    }

    /// Whether an answer may make room sooner than [`Self::ready_at`] says.
    pub(super) fn is_estimate(&self) -> bool {
        !self.calls.is_empty()
    }

    /// Starts a call, and returns its number and its recovery's version for [`Self::finish`].
    pub(super) fn start(&mut self, now: Micros, points: u64) -> (u64, u64) {
        let call = self.next_call;
        self.next_call += 1;
        self.learns_until.get_or_insert(now + ANSWER_TIMEOUT);
        self.calls.insert(call, (now, points));
        self.points_in_flight += points;
        (call, self.recovery.start(now))
    }

    pub(super) fn finish(&mut self, now: Micros, call: u64, version: u64) {
        self.recovery.finish(now, version);
        self.points_in_flight -= self.calls.remove(&call).map_or(0, |(_, points)| points);
        (self.last_active, self.learns_until) = (now, Some(0));
    }

    /// Takes the limit that the answer to a call of `points` told, or that it told none.
    pub(super) fn learn(&mut self, now: Micros, call: u64, points: u64, new: Option<&RateLimit>) {
        // Answers to calls that overlapped may come in any order. The lowest is then the latest.
        let current = self.told.filter(|told| now < told.reset_at);
        let is_lower = |told: Told| new.is_some_and(|new| new.remaining < told.available(now));
        if call >= self.first_fresh_call || current.is_none_or(is_lower) {
            self.first_fresh_call = self.next_call;
            self.told = new.map(|new| Told::learn(self.told, new, now, points));
        }
    }

    /// Forgets what was told, since a refusal has shown it wrong.
    pub(super) fn refuse(&mut self, until: Micros) {
        self.recovery.refuse(until);
        (self.told, self.first_fresh_call) = (None, self.next_call);
    }

    pub(super) fn idle_at(&self, now: Micros) -> Micros {
        let last_use = self.told.map_or(0, |told| told.reset_at).max(self.last_active);
        self.recovery.idle_at(now).max(last_use + MEMORY)
    }
}
