use std::{borrow::Cow, fmt};

use didbot_budget::internal::{Micros, Rate, SECOND, Window, limit};

/// Told where nobody can know when a place comes free.
const UNKNOWN_WAIT: Micros = SECOND / 10;

/// A limit that cannot pay for a call now, but will.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(super) struct Over {
    pub(super) name: Cow<'static, str>,
    pub(super) wait: Micros,
    pub(super) cost: u64,
    pub(super) left: u64,
    /// Its burst or its limit.
    pub(super) size: u64,
    /// The time that it takes to come back from empty.
    pub(super) span: Micros,
}

impl Over {
    /// How a bucket that lacks `lack` drops refuses `cost`, if it does.
    #[inline]
    pub(super) fn bucket(name: &'static str, rate: &Rate, lack: u128, cost: u64) -> Option<Self> {
        rate.wait(lack, cost).map(|wait| Self {
            name: name.into(),
            wait,
            cost,
            left: rate.remaining(lack),
            size: rate.burst,
            span: rate.time_for(rate.scaled(rate.burst)),
        })
    }

    pub(super) fn window(window: &Window, wait: Micros) -> Self {
        Self {
            span: window.period,
            ..Self::full(window.name.to_string(), window.limit.into(), wait)
        }
    }

    pub(super) fn in_flight(cap: u64) -> Self {
        Self::full(limit::IN_FLIGHT, cap, UNKNOWN_WAIT)
    }

    /// `idle_at` is `Micros::MAX` if every value has a call in flight.
    pub(super) fn scopes(max: usize, idle_at: Micros, now: Micros) -> Self {
        let wait = if idle_at == Micros::MAX { UNKNOWN_WAIT } else { idle_at - now };
        Self::full(limit::SCOPES, max as u64, wait)
    }

    fn full(name: impl Into<Cow<'static, str>>, size: u64, wait: Micros) -> Self {
        Self { name: name.into(), wait, cost: 1, left: 0, size, span: wait }
    }

    /// The one with the longer wait; of equals, `self`.
    pub(super) fn or_longer(self, other: Option<Self>) -> Self {
        other.filter(|other| other.wait > self.wait).unwrap_or(self)
    }

    /// [`or_longer`](Self::or_longer), where neither may refuse.
    #[inline]
    pub(super) fn longer(first: Option<Self>, second: Option<Self>) -> Option<Self> {
        match first {
            Some(first) => Some(first.or_longer(second)),
            None => second,
        }
    }

    pub(super) fn wait_ms(&self) -> u64 {
        self.wait.div_ceil(1_000)
    }
}

impl fmt::Display for Over {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { name, cost, left, size, .. } = self;
        let wait_ms = self.wait_ms();
        write!(
            f,
            "rate limit `{name}` exceeded: this call costs {cost}, and {left} of {size} are left; \
             retry in {wait_ms} ms"
        )
    }
}
