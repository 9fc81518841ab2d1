//! The books of one limit for one scope value: when it next has room.

use didbot_budget::internal::{Micros, SECOND, Window, WindowLog};

use super::{Ticket, bucket::RemoteBucket, need::Rule};

#[derive(Debug)]
pub(super) struct Gate {
    /// The latest in line of the calls that have passed.
    pub(super) newest: Ticket,
    /// The end of the wait that a refusal told.
    held_until: Micros,
    tally: Tally,
}

#[derive(Debug)]
enum Tally {
    Bucket(RemoteBucket),
    Window {
        window: Window,
        log: WindowLog,
        /// After a refusal, calls are spread evenly until then.
        spread_until: Micros,
    },
    InFlight {
        cap: u32,
        count: u32,
        probe: Probe,
    },
}

/// After a refusal, calls go one at a time until one ends without another.
#[derive(Debug, PartialEq)]
enum Probe {
    Passed,
    Due,
    Out(Ticket),
}

impl Gate {
    /// A gate at which nothing has been spent. With no rule it only counts calls in flight.
    pub(super) fn new(rule: Option<Rule<'_>>) -> Self {
        let in_flight = |cap| Tally::InFlight { cap, count: 0, probe: Probe::Passed };
        let tally = match rule {
            Some(Rule::Bucket(rate)) => Tally::Bucket(RemoteBucket::new(rate)),
            Some(Rule::Window(window)) => {
                Tally::Window { window: window.clone(), log: WindowLog::default(), spread_until: 0 }
            }
            Some(Rule::InFlight(cap)) => in_flight(cap),
            None => in_flight(u32::MAX),
        };
        Self { newest: Ticket::default(), held_until: 0, tally }
    }

    /// A moment before which it has no room for `cost`. It has if that is `now`. `None` means not
    /// until a slot is dropped.
    pub(super) fn opens_at(&mut self, now: Micros, cost: u64) -> Option<Micros> {
        let at = match &mut self.tally {
            Tally::Bucket(bucket) => bucket.opens_at(now, cost),
            Tally::Window { window, log, .. } => {
                now + log.wait(window.limit.into(), 1, now).unwrap_or(0)
            }
            Tally::InFlight { probe: Probe::Out(_), .. } => return None,
            Tally::InFlight { cap, count, .. } => (count < cap).then_some(now)?,
        };
        Some(at.max(self.held_until))
    }

    /// The least time that a bucket takes to pay `cost`, which may be more than its burst.
    pub(super) fn time_for(&mut self, now: Micros, cost: u64) -> Micros {
        match &mut self.tally {
            Tally::Bucket(bucket) if cost > 0 => {
                bucket.time_for(now, cost).max(self.held_until.saturating_sub(now))
            }
            _ => 0,
        }
    }

    /// Books a call that leaves `now` and arrives within `margin`.
    pub(super) fn spend(&mut self, ticket: Ticket, cost: u64, now: Micros, margin: Micros) {
        self.newest = self.newest.max(ticket);
        match &mut self.tally {
            Tally::Bucket(bucket) => bucket.spend(now, margin, cost),
            Tally::Window { window, log, spread_until } => {
                let period = window.period.saturating_add(margin);
                log.add(1, now.saturating_add(period).max(log.idle_at()), now);
                if now < *spread_until {
                    self.held_until = now.saturating_add(period / Micros::from(window.limit));
                }
            }
            Tally::InFlight { count, probe, .. } => {
                *count = count.saturating_add(1);
                if *probe == Probe::Due {
                    *probe = Probe::Out(ticket);
                }
            }
        }
    }

    /// Ends a call's flight.
    pub(super) fn release(&mut self, ticket: Ticket) {
        if let Tally::InFlight { count, probe, .. } = &mut self.tally {
            *count = count.saturating_sub(1);
            if *probe == Probe::Out(ticket) {
                *probe = Probe::Passed;
            }
        }
    }

    /// Takes back what a refused call booked in a bucket.
    pub(super) fn give_back(&mut self, now: Micros, cost: u64) {
        if let Tally::Bucket(bucket) = &mut self.tally {
            bucket.give_back(now, cost);
        }
    }

    /// Closes it after a call of `cost` was refused, to reopen gently at `until`. `named` says
    /// that the refusal is known to come from this gate.
    pub(super) fn hold(&mut self, now: Micros, until: Micros, cost: u64, named: bool) {
        self.held_until = self.held_until.max(until);
        match &mut self.tally {
            Tally::Bucket(bucket) => bucket.drain(now, until, cost, named),
            Tally::Window { window, log, spread_until } => {
                *spread_until = self.held_until.saturating_add(window.period);
                if named {
                    log.remove(1, log.idle_at());
                }
            }
            Tally::InFlight { probe, .. } => *probe = Probe::Due,
        }
    }

    /// Takes its limit's new figures. False if the limit is now off and nothing is left to count.
    pub(super) fn retell(
        &mut self,
        now: Micros,
        rule: Option<Rule<'_>>,
        left: Option<u64>,
    ) -> bool {
        match (&mut self.tally, rule) {
            (Tally::Bucket(bucket), Some(Rule::Bucket(rate))) => bucket.retell(now, rate, left),
            (Tally::Window { window, .. }, Some(Rule::Window(told))) => window.clone_from(told),
            (Tally::InFlight { cap, .. }, Some(Rule::InFlight(told))) => *cap = told,
            (Tally::InFlight { cap, .. }, None) => *cap = u32::MAX,
            _ => return false,
        }
        true
    }

    /// When to look again whether it is as good as new. It is if that is not after `now`.
    pub(super) fn idle_at(&mut self, now: Micros) -> Micros {
        /// A refusal's probe is still owed to a call that comes this long after the wait.
        const PROBE_OWED: Micros = 60 * SECOND;
        self.held_until.max(match &mut self.tally {
            Tally::Bucket(bucket) => bucket.idle_at(now),
            Tally::Window { log, spread_until, .. } => log.idle_at().max(*spread_until),
            Tally::InFlight { count: 1.., .. } => now + SECOND,
            Tally::InFlight { probe: Probe::Passed, .. } => now,
            Tally::InFlight { .. } => self.held_until + PROBE_OWED,
        })
    }
}
