//! `[calls]`: the bucket that every attempt spends, and the in-flight cap.
//!
//! They guard this process, so they stay in its memory whatever the store.

use std::sync::Arc;

use didbot_budget::{
    Call,
    internal::{Bucket, Micros, Rate, Rules, limit},
};

use super::{
    clock::Clock,
    over::Over,
    table::{Entry, Key, Scopes, Secret, Table},
};

pub(super) struct Gate {
    table: Table<Scopes<Lane>>,
    rate: Option<Rate>,
    cap: Option<u32>,
    scope: Option<String>,
    max_scopes: usize,
    secret: Secret,
}

/// The calls of an account, or of one value of its scope.
#[derive(Clone, Copy, Default)]
struct Lane {
    calls: Bucket,
    in_flight: u32,
}

impl Entry for Scopes<Lane> {
    type Rules = ();

    fn sweep(&mut self, _: &Key, (): &(), now: Micros) -> bool {
        Scopes::sweep(self, now)
    }
}

impl Gate {
    /// `None` if neither limit is on.
    pub(super) fn new(rules: &Rules, secret: Secret, clock: &Clock) -> Option<Arc<Self>> {
        let calls = &rules.spec().calls;
        calls.per_second.or(calls.in_flight)?;
        Some(Arc::new(Self {
            table: Table::new((), clock.clone()),
            rate: rules.calls_rate(),
            cap: calls.in_flight,
            scope: calls.scope.clone(),
            max_scopes: rules.max_scopes(),
            secret,
        }))
    }

    /// Spends a call, even if there is then no place in flight, and takes a place if they are capped.
    pub(super) fn enter(
        self: &Arc<Self>,
        key: Key,
        call: &Call,
    ) -> Result<Option<Box<Place>>, Over> {
        let scope = self.scope_of(call);
        let (mut lanes, now) = self.table.lock(key);
        let room = lanes.make_room(scope.as_slice(), self.max_scopes, now);
        room.map_err(|idle_at| Over::scopes(self.max_scopes, idle_at, now))?;
        let lane = lanes.get(scope).copied().unwrap_or_default();
        let full = self.cap.filter(|&cap| lane.in_flight >= cap);
        let full = full.map(|cap| Over::in_flight(cap.into()));
        if let Some(over) = self.out_of_calls(&lane, now) {
            return Err(over.or_longer(full));
        }
        lanes.update(scope, |lane| {
            self.rate.inspect(|rate| lane.calls.charge(rate, now, 1));
            lane.in_flight += u32::from(self.cap.is_some() && full.is_none());
            self.idle_at(lane)
        });
        full.map_or_else(
            || Ok(self.cap.map(|_| Box::new(Place { gate: self.clone(), key, scope }))),
            Err,
        )
    }

    /// How the calls bucket would refuse the next attempt, if it would.
    pub(super) fn peek(&self, key: Key, call: &Call) -> Option<Over> {
        let scope = self.scope_of(call);
        self.table.read(key, |lanes, now| self.out_of_calls(lanes.get(scope)?, now))
    }

    fn scope_of(&self, call: &Call) -> Option<Key> {
        let name = self.scope.as_ref()?;
        Some(self.secret.scope(name, call.scope(name)?))
    }

    fn out_of_calls(&self, lane: &Lane, now: Micros) -> Option<Over> {
        let rate = self.rate.as_ref()?;
        Over::bucket(limit::CALLS, rate, lane.calls.deficit(rate, now), 1)
    }

    fn idle_at(&self, lane: &Lane) -> Micros {
        if lane.in_flight > 0 {
            return Micros::MAX;
        }
        self.rate.map_or(0, |rate| rate.time_for(lane.calls.full_at))
    }
}

/// A place in flight, which is free again when this is dropped.
pub(super) struct Place {
    gate: Arc<Gate>,
    key: Key,
    scope: Option<Key>,
}

impl Drop for Place {
    fn drop(&mut self) {
        let (mut lanes, _) = self.gate.table.lock(self.key);
        lanes.update(self.scope, |lane| {
            lane.in_flight -= 1;
            self.gate.idle_at(lane)
        });
    }
}

#[cfg(test)]
mod tests {
    use std::time::Duration;

    use super::*;
    use crate::write_meter::{ManualClock, WriteMeter};

    #[test]
    fn a_lane_is_dropped_once_its_calls_are_back_and_none_is_in_flight() {
        let config = "calls = { per_second = 1, burst = 1, in_flight = 1 }".parse().unwrap();
        let clock = ManualClock::new();
        let meter = WriteMeter::builder(&config).clock(clock.clone()).build().unwrap();
        let (gate, call) = (meter.0.gate.clone().unwrap(), Call::new("send"));
        let enter = |account| gate.enter(gate.secret.account(account), &call);
        let lanes_after = |millis| {
            clock.advance(Duration::from_millis(millis));
            (0..200).for_each(|_| drop(enter("busy")));
            gate.table.len() - 1
        };
        let (in_flight, _) = (enter("slow").unwrap(), enter("done").is_ok());
        assert_eq!([lanes_after(999), lanes_after(1_000)], [2, 1]);
        drop(in_flight);
        assert_eq!(lanes_after(1_000), 0);
    }
}
