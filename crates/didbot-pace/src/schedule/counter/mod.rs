//! A counter: what has been spent of one limit, for one scope value.

mod bucket;
mod endpoint;
mod in_flight;
mod shared;
mod window;

use didbot_budget::{Micros, SECOND};

pub(super) use self::shared::Left;
use self::{
    bucket::RemoteBucket, endpoint::Endpoint, in_flight::InFlight, shared::SharedBucket,
    window::RemoteWindow,
};
pub(crate) use self::{endpoint::RateLimit, in_flight::ANSWER_TIMEOUT};
use super::charge::{CallId, Rule};

/// A budget that is told sooner than this after a refusal is not believed over the refusal.
const MIN_PAUSE: Micros = 30 * SECOND;

/// The latest refusal: when it came, the end of its wait, and what its call would have spent.
#[derive(Debug, Default)]
struct Pause {
    at: Micros,
    until: Micros,
    amount: u64,
}

/// What a counter needs in order to know a call again when it ends.
#[derive(Clone, Copy, Debug)]
pub(super) struct Ticket {
    /// The [`Counter::serial`] of the counter that the call spent.
    pub(super) counter: u64,
    call: u64,
    version: u64,
}

/// What the end of a call tells one of its counters.
#[derive(Clone, Copy)]
pub(super) struct Ending<'a> {
    /// Whether the answer shows which limit outside the budget there is, if any, and that limit.
    pub(super) told: Option<Option<&'a RateLimit>>,
    pub(super) left: Option<Left>,
}

#[derive(Debug)]
pub(super) struct Counter {
    /// Tells it from an earlier counter with the same key.
    pub(super) serial: u64,
    /// The highest id among the calls that have spent it.
    pub(super) latest_call: CallId,
    pause: Pause,
    state: State,
}

#[derive(Debug)]
enum State {
    Bucket(RemoteBucket),
    Shared(SharedBucket),
    Window(RemoteWindow),
    InFlight(InFlight),
    Endpoint(Endpoint),
}

impl Counter {
    /// A counter of which nothing has been spent.
    pub(super) fn new(rule: Rule, serial: u64) -> Self {
        let state = match rule {
            Rule::Bucket(rate) => State::Bucket(RemoteBucket::new(rate)),
            Rule::Shared(rate) => State::Shared(SharedBucket::new(rate)),
            Rule::Window { .. } => State::Window(RemoteWindow::default()),
            Rule::InFlight(_) => State::InFlight(InFlight::default()),
            Rule::Endpoint { has_budget } => State::Endpoint(Endpoint::new(has_budget)),
        };
        let mut counter =
            Self { serial, latest_call: CallId::default(), pause: Pause::default(), state };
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
            State::InFlight(in_flight) => in_flight.ready_at(now)?,
            State::Endpoint(endpoint) => endpoint.ready_at(now, amount)?,
        };
        Some(at.max(self.pause.until))
    }

    /// Whether the server may have room for `amount` sooner than [`Self::ready_at`] says. It may if
    /// the limit `gives_back` what calls in flight have spent.
    pub(super) fn is_estimate(&self, now: Micros, amount: u64, gives_back: bool) -> bool {
        let is_estimate = match &self.state {
            State::Bucket(_) => false,
            State::Shared(_) | State::InFlight(_) => true,
            State::Window(window) => window.is_estimate(now, amount),
            State::Endpoint(endpoint) => endpoint.is_estimate(),
        };
        (is_estimate || gives_back) && self.pause.until <= now
    }

    /// The least time in which it can admit `amount`, which may be more than its burst or limit.
    pub(super) fn time_for(&mut self, now: Micros, amount: u64) -> Micros {
        let time = match &mut self.state {
            _ if amount == 0 => return 0,
            State::Bucket(bucket) => bucket.time_for(now, amount),
            State::Shared(shared) => shared.ready_at(now, amount) - now,
            State::Window(window) => window.time_for(now, amount),
            State::InFlight(_) | State::Endpoint(_) => 0,
        };
        time.max(self.pause.until.saturating_sub(now))
    }

    /// Charges a call that is sent `now` and arrives within `margin`.
    pub(super) fn spend(&mut self, id: CallId, amount: u64, now: Micros, margin: Micros) -> Ticket {
        self.latest_call = self.latest_call.max(id);
        let mut ticket = Ticket { counter: self.serial, call: 0, version: 0 };
        match &mut self.state {
            State::Bucket(bucket) => bucket.spend(now, margin, amount),
            State::Shared(shared) => shared.spend(now, margin, amount),
            State::Window(window) => window.spend(now, margin, amount),
            State::InFlight(in_flight) => ticket.version = in_flight.start(now),
            State::Endpoint(endpoint) => {
                (ticket.call, ticket.version) = endpoint.start(now, amount)
            }
        }
        ticket
    }

    /// Ends a call that was in flight, and says whether that may have made room.
    pub(super) fn finish(
        &mut self,
        now: Micros,
        amount: u64,
        ticket: Ticket,
        ending: Ending<'_>,
    ) -> bool {
        match &mut self.state {
            State::Bucket(_) | State::Window(_) => return false,
            State::Shared(shared) => shared.finish(now, amount, ending.left),
            State::InFlight(in_flight) => in_flight.finish(now, ticket.version),
            State::Endpoint(endpoint) => {
                endpoint.finish(now, ticket.call, ticket.version);
                if let Some(told) = ending.told {
                    endpoint.learn(now, ticket.call, amount, told);
                }
            }
        }
        true
    }

    /// Undoes the charge of a call. Without `sent_at`, that is taken to be the latest call.
    pub(super) fn refund(
        &mut self,
        now: Micros,
        margin: Micros,
        amount: u64,
        sent_at: Option<Micros>,
    ) {
        match &mut self.state {
            State::Bucket(bucket) => bucket.refund(now, amount),
            State::Shared(shared) => shared.refund(now, amount),
            State::Window(window) => window.refund(margin, amount, sent_at),
            State::InFlight(_) | State::Endpoint(_) => {}
        }
    }

    /// Admits nothing before `until`, after a call of `amount` was refused.
    pub(super) fn pause(&mut self, now: Micros, until: Micros, amount: u64) {
        self.pause = Pause { at: now, until: self.pause.until.max(until), amount };
    }

    /// Whether a newer budget shows that the refusal which paused it no longer holds.
    pub(super) fn is_lifted(&self, now: Micros, remaining: Option<u64>, is_changed: bool) -> bool {
        let Pause { at, until, amount } = self.pause;
        let has_room = |remaining| now >= at + MIN_PAUSE && remaining >= amount;
        now < until
            && !matches!(self.state, State::Endpoint(_))
            && remaining.map_or(is_changed, has_room)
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
            State::Endpoint(endpoint) => endpoint.refuse(until),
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
            (State::Window(window), Rule::Window { limit, period, rounding, hold }) => {
                window.set_figures(limit, period, rounding, hold);
                if let Some(remaining) = remaining {
                    window.set_remaining(now, margin, remaining);
                }
            }
            (State::InFlight(in_flight), Rule::InFlight(cap)) => in_flight.cap = cap,
            (State::Endpoint(_), Rule::Endpoint { .. }) => {}
            _ => return false,
        }
        true
    }

    /// The earliest moment at which it may be forgotten. If that is not after `now`, it may.
    pub(super) fn idle_at(&mut self, now: Micros) -> Micros {
        self.pause.until.max(match &mut self.state {
            State::Bucket(bucket) => bucket.idle_at(now),
            State::Shared(shared) => shared.idle_at(now),
            State::Window(window) => window.idle_at(),
            State::InFlight(in_flight) => in_flight.idle_at(now),
            State::Endpoint(endpoint) => endpoint.idle_at(now),
        })
    }
}
