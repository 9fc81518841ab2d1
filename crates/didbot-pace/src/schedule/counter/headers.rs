//! Follows the limit that one endpoint tells in its `RateLimit-*` headers.
//!
//! A server with several limits tells the one with the least left, so the latest answer bounds
//! them all. The headers do not say what a request costs. A request is assumed to cost its
//! *points*, as a stock PDS counts them, until the limit is seen to count requests.

use didbot_budget::{Micros, SECOND};

/// The points that may be in flight while nothing is known of the limit.
const POINTS_WHILE_UNKNOWN: u64 = 10;
/// How long to wait for a first answer. An endpoint that is slower is not held back.
const FIRST_ANSWER_TIMEOUT: Micros = 5 * SECOND;
/// Resets are told in whole seconds, and a busy server's answers are late. So a reset counts as
/// moved only by more than this, plus a quarter of the time until it.
const RESET_TOLERANCE: Micros = 3 * SECOND;
/// How long after its last use an endpoint is forgotten.
const MEMORY: Micros = 60 * SECOND;

/// What the headers of one answer tell.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) struct RateLimit {
    pub(crate) limit: u64,
    pub(crate) remaining: u64,
    pub(crate) reset_in: Micros,
}

#[derive(Debug)]
pub(super) struct HeaderLimit {
    told: Option<Told>,
    /// Whether the latest answer told no limit, or the server has a budget and has not answered.
    is_unlimited: bool,
    points_in_flight: u64,
    /// When a call last started with nothing else in flight.
    busy_since: Micros,
    last_active: Micros,
    /// Counts answers, so that a call can tell whether it was sent after the latest.
    version: u64,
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

    fn ready_at(&self, points: u64) -> Micros {
        let cost = if self.counts_requests { 1 } else { points };
        let shortfall = cost.min(self.limit).saturating_sub(self.remaining);
        if shortfall == 0 {
            self.at
        } else if self.is_bucket {
            let time = u128::from(self.reset_at - self.at) * u128::from(shortfall);
            self.at + time.div_ceil((self.limit - self.remaining).into()) as Micros
        } else {
            self.reset_at
        }
    }
}

impl HeaderLimit {
    pub(super) fn new(has_budget: bool) -> Self {
        let (told, points_in_flight, busy_since, last_active, version) = Default::default();
        Self { told, is_unlimited: has_budget, points_in_flight, busy_since, last_active, version }
    }

    /// When it has room for `points`. `None` means not until a call in flight is answered.
    pub(super) fn ready_at(&self, now: Micros, points: u64) -> Option<Micros> {
        let wanted = self.points_in_flight + points;
        match self.told {
            Some(told) if self.points_in_flight == 0 => Some(told.ready_at(points)),
            Some(told) => (wanted <= told.available(now)).then_some(now),
            None if self.is_unlimited || wanted <= POINTS_WHILE_UNKNOWN.max(points) => Some(now),
            None => Some(self.busy_since + FIRST_ANSWER_TIMEOUT),
        }
    }

    /// Whether an answer may make room sooner than [`Self::ready_at`] says.
    pub(super) fn is_estimate(&self) -> bool {
        self.told.is_none()
    }

    /// Starts a call, and returns the version to pass to [`Self::answer`].
    pub(super) fn start(&mut self, now: Micros, points: u64) -> u64 {
        if self.points_in_flight == 0 {
            self.busy_since = now;
        }
        self.points_in_flight += points;
        self.version
    }

    pub(super) fn finish(&mut self, now: Micros, points: u64) {
        self.points_in_flight -= points;
        self.last_active = now;
    }

    /// Takes the headers of the answer to a call of `points`.
    pub(super) fn answer(
        &mut self,
        now: Micros,
        points: u64,
        version: u64,
        new: Option<RateLimit>,
    ) {
        // Answers to calls that overlapped may come in any order. The lowest is then the latest.
        let current = self.told.filter(|told| now < told.reset_at);
        let is_lower = |told: Told| new.is_some_and(|new| new.remaining < told.available(now));
        if version != self.version && !current.is_none_or(is_lower) {
            return;
        }
        self.version += 1;
        self.is_unlimited = new.is_none();
        self.told = new.map(|RateLimit { limit, remaining, reset_in }| {
            let (remaining, reset_at) = (remaining.min(limit), now + reset_in);
            let known = self.told.filter(|told| told.limit == limit);
            let before = known.filter(|told| now < told.reset_at && remaining < told.remaining);
            let spent = before.map_or(limit, |told| told.remaining) - remaining;
            let first_reset_at = before.map_or(reset_at, |told| told.first_reset_at);
            let counts_requests =
                known.is_some_and(|told| told.counts_requests) || (spent == 1 && points > 1);
            let is_bucket = known.is_some_and(|told| told.is_bucket)
                || reset_at > first_reset_at + RESET_TOLERANCE + reset_in / 4;
            Told { limit, remaining, at: now, reset_at, first_reset_at, counts_requests, is_bucket }
        });
    }

    /// Forgets what was told, since a refusal has shown it wrong.
    pub(super) fn refuse(&mut self) {
        self.told = None;
        self.version += 1;
    }

    pub(super) fn idle_at(&self, now: Micros) -> Micros {
        if self.points_in_flight > 0 {
            return now + SECOND;
        }
        self.told.map_or(0, |told| told.reset_at).max(self.last_active) + MEMORY
    }
}
