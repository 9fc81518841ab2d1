//! A counter: what has been spent of one limit, for one scope value.

mod bucket;
mod headers;
mod in_flight;
mod shared;
mod window;

use didbot_budget::Micros;
pub(crate) use headers::RateLimit;

use self::{
    bucket::RemoteBucket, headers::HeaderLimit, in_flight::InFlight, shared::SharedBucket,
    window::RemoteWindow,
};
use super::charge::{CallId, Rule};

#[derive(Debug)]
pub(super) struct Counter {
    /// The highest id among the calls that have spent it.
    pub(super) latest_call: CallId,
    /// The end of the wait that a refusal told.
    paused_until: Micros,
    state: State,
}

#[derive(Debug)]
enum State {
    Bucket(RemoteBucket),
    Shared(SharedBucket),
    Window(RemoteWindow),
    InFlight(InFlight),
    Headers(HeaderLimit),
}

impl Counter {
    /// A counter of which nothing has been spent.
    pub(super) fn new(rule: Rule) -> Self {
        let state = match rule {
            Rule::Bucket(rate) => State::Bucket(RemoteBucket::new(rate)),
            Rule::Shared(rate) => State::Shared(SharedBucket::new(rate)),
            Rule::Window { .. } => State::Window(RemoteWindow::default()),
            Rule::InFlight(_) => State::InFlight(InFlight::default()),
            Rule::Headers { has_budget } => State::Headers(HeaderLimit::new(has_budget)),
        };
        let mut counter = Self { latest_call: CallId::default(), paused_until: 0, state };
        counter.update(0, 0, rule, None);
        counter
    }

    /// The earliest moment at which it may have room for `amount`. If that is not after `now`, it
    /// has. `None` means not until a call in flight ends.
    pub(super) fn ready_at(&mut self, now: Micros, amount: u64) -> Option<Micros> {
        let at = match &mut self.state {
            State::Bucket(bucket) => bucket.ready_at(now, amount),
            State::Shared(shared) => shared.ready_at(now, amount),
            State::Window(window) => window.ready_at(now, amount),
            State::InFlight(in_flight) => in_flight.has_room().then_some(now)?,
            State::Headers(headers) => headers.ready_at(now, amount)?,
        };
        Some(at.max(self.paused_until))
    }

    /// Whether the server may have room for `amount` sooner than [`Self::ready_at`] says.
    pub(super) fn is_estimate(&self, now: Micros, amount: u64) -> bool {
        let is_estimate = match &self.state {
            State::Bucket(_) | State::InFlight(_) => false,
            State::Shared(_) => true,
            State::Window(window) => window.is_estimate(now, amount),
            State::Headers(headers) => headers.is_estimate(),
        };
        is_estimate && self.paused_until <= now
    }

    /// The least time in which it can admit `amount`, which may be more than its burst or limit.
    pub(super) fn time_for(&mut self, now: Micros, amount: u64) -> Micros {
        let time = match &mut self.state {
            _ if amount == 0 => return 0,
            State::Bucket(bucket) => bucket.time_for(now, amount),
            State::Shared(shared) => shared.ready_at(now, amount) - now,
            State::Window(window) => window.time_for(now, amount),
            State::InFlight(_) | State::Headers(_) => 0,
        };
        time.max(self.paused_until.saturating_sub(now))
    }

    /// Charges a call that is sent `now` and arrives within `margin`. If this counter must hear of
    /// the call's end, it returns the version to pass to [`Self::answer`] and [`Self::finish`].
    pub(super) fn spend(
        &mut self,
        id: CallId,
        amount: u64,
        now: Micros,
        margin: Micros,
    ) -> Option<u64> {
        self.latest_call = self.latest_call.max(id);
        match &mut self.state {
            State::Bucket(bucket) => bucket.spend(now, margin, amount),
            State::Shared(shared) => shared.spend(now, margin, amount),
            State::Window(window) => window.spend(now, margin, amount),
            State::InFlight(in_flight) => return Some(in_flight.start()),
            State::Headers(headers) => return Some(headers.start(now, amount)),
        }
        None
    }

    /// Takes what the answer to a call told in its headers.
    pub(super) fn answer(
        &mut self,
        now: Micros,
        amount: u64,
        version: u64,
        told: Option<RateLimit>,
    ) {
        if let State::Headers(headers) = &mut self.state {
            headers.answer(now, amount, version, told);
        }
    }

    /// Ends a call that was in flight.
    pub(super) fn finish(&mut self, now: Micros, amount: u64, version: u64) {
        match &mut self.state {
            State::InFlight(in_flight) => in_flight.finish(now, version),
            State::Headers(headers) => headers.finish(now, amount),
            State::Bucket(_) | State::Shared(_) | State::Window(_) => {}
        }
    }

    /// Undoes the charge of a refused call. A refusal that names no limit may come from behind the
    /// meter, which has then counted the call, so a window keeps it.
    pub(super) fn refund(&mut self, now: Micros, amount: u64, names_a_limit: bool) {
        match &mut self.state {
            State::Bucket(bucket) => bucket.refund(now, amount),
            State::Window(window) if names_a_limit => window.refund(amount),
            _ => {}
        }
    }

    /// Admits nothing before `until`.
    pub(super) fn pause(&mut self, until: Micros) {
        self.paused_until = self.paused_until.max(until);
    }

    /// Prepares it to resume gradually at `until`, after a call of `amount` was refused.
    /// `is_named` says that the refusal is known to come from this limit.
    pub(super) fn refuse(&mut self, now: Micros, until: Micros, amount: u64, is_named: bool) {
        match &mut self.state {
            State::Bucket(bucket) => bucket.refuse(now, until, amount, is_named),
            State::Shared(shared) if is_named => shared.refuse(now, until, amount),
            State::Shared(_) => {}
            State::Window(window) => window.refuse(until, is_named),
            State::InFlight(in_flight) => in_flight.refuse(until),
            State::Headers(headers) => headers.refuse(),
        }
    }

    /// Takes its limit's new figures. Returns false if the limit is now of another kind.
    pub(super) fn update(
        &mut self,
        now: Micros,
        margin: Micros,
        rule: Rule,
        remaining: Option<u64>,
    ) -> bool {
        match (&mut self.state, rule) {
            (State::Bucket(bucket), Rule::Bucket(rate)) => bucket.update(now, rate, remaining),
            (State::Shared(shared), Rule::Shared(rate)) => shared.update(now, rate, remaining),
            (State::Window(window), Rule::Window { limit, period, rounding }) => {
                window.set_figures(limit, period, rounding);
                if let Some(remaining) = remaining {
                    window.set_remaining(now, margin, remaining);
                }
            }
            (State::InFlight(in_flight), Rule::InFlight(cap)) => in_flight.cap = cap,
            (State::Headers(_), Rule::Headers { .. }) => {}
            _ => return false,
        }
        true
    }

    /// The earliest moment at which it may be forgotten. If that is not after `now`, it may.
    pub(super) fn idle_at(&mut self, now: Micros) -> Micros {
        self.paused_until.max(match &mut self.state {
            State::Bucket(bucket) => bucket.idle_at(now),
            State::Shared(shared) => shared.idle_at(now),
            State::Window(window) => window.idle_at(),
            State::InFlight(in_flight) => in_flight.idle_at(now),
            State::Headers(headers) => headers.idle_at(now),
        })
    }
}
