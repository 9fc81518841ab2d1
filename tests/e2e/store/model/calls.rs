//! One account's `[calls]`, for each line.

use std::collections::BTreeMap;

use super::{
    bucket::{Bucket, exact},
    rules::{Figures, Rules, SECOND},
};

const HINT: u64 = 100_000;

/// The limits that refuse, each with its wait in microseconds.
pub type Waits = Vec<(&'static str, u64)>;

#[derive(Default)]
pub struct Calls {
    buckets: BTreeMap<Option<u8>, Bucket>,
    /// The line of each call in flight.
    pub in_flight: Vec<Option<u8>>,
}

impl Calls {
    pub fn wait(&self, line: Option<u8>, now: u64) -> u64 {
        self.buckets.get(&line).map_or(0, |calls| calls.time_to(now, exact(1)))
    }

    pub fn enter(&mut self, rules: &Rules, line: Option<u8>, now: u64) -> Waits {
        let in_flight = |line| {
            rules
                .in_flight
                .map_or(0, |_| self.in_flight.iter().filter(|other| **other == line).count())
        };
        let idle_in = |line| match in_flight(line) {
            0 => self.buckets.get(&line).map_or(0, |calls| calls.time_to(now, calls.burst.clone())),
            _ => u64::MAX,
        };
        let crowded = scopes_wait(rules, line, idle_in);
        if crowded > 0 {
            return vec![("scopes", if crowded == u64::MAX { HINT } else { crowded })];
        }
        let (calls, is_full) = (self.wait(line, now), rules.in_flight == Some(in_flight(line)));
        if let (Some((rate, burst)), 0) = (rules.calls, calls) {
            let full = Bucket::full(Figures::Bucket { rate, period: SECOND, burst });
            self.buckets.entry(line).or_insert(full).add(now, -exact(1));
        }
        vec![("calls", calls), ("in_flight", if is_full { HINT } else { 0 })]
    }
}

/// How long until `value` fits among the scope values that are not idle yet.
pub fn scopes_wait(rules: &Rules, value: Option<u8>, idle_in: impl Fn(Option<u8>) -> u64) -> u64 {
    let in_use = Vec::from_iter((0..3).map(Some).filter(|value| idle_in(*value) > 0));
    let fits = value.is_none() || in_use.contains(&value) || in_use.len() < rules.max_scopes;
    if fits { 0 } else { in_use.into_iter().map(idle_in).min().unwrap() }
}
