//! One account, as the manual tells it: levels in rational numbers, and lists that forget nothing.

use std::collections::{BTreeMap, BTreeSet};

use num_rational::BigRational;

use super::scenario::{Attempt, Rules};

const SECOND: u64 = 1_000_000;
const HINT: u64 = 100_000;

fn exact(number: u64) -> BigRational {
    BigRational::from_integer(number.into())
}

#[derive(Clone)]
pub struct Bucket {
    per_micro: BigRational,
    burst: BigRational,
    level: BigRational,
    at: u64,
}

impl Bucket {
    fn full((rate, burst): (u64, u64), period: u64) -> Self {
        Self {
            per_micro: exact(rate) / exact(period),
            burst: exact(burst),
            level: exact(burst),
            at: 0,
        }
    }

    fn level(&self, now: u64) -> BigRational {
        (&self.level + &self.per_micro * exact(now - self.at)).min(self.burst.clone())
    }

    fn add(&mut self, now: u64, tokens: BigRational) {
        (self.level, self.at) = (self.level(now) + tokens, now);
    }

    fn time_to(&self, now: u64, level: BigRational) -> u64 {
        let micros = ((level - self.level(now)) / &self.per_micro).ceil().max(exact(0));
        micros.to_integer().try_into().unwrap_or(u64::MAX)
    }
}

/// An admitted call.
struct Charge {
    attempt: Attempt,
    at: u64,
    /// For each bucket: what it lacked just afterwards, less the refunds of earlier charges since.
    lack: [BigRational; 2],
    is_refunded: bool,
    is_in_flight: bool,
}

pub struct Model {
    rules: Rules,
    buckets: [Bucket; 2],
    lines: BTreeMap<Option<u8>, Bucket>,
    charges: Vec<Charge>,
}

/// The limits that refuse, each with its wait in microseconds.
pub type Waits = Vec<(&'static str, u64)>;

impl Model {
    pub fn new(rules: &Rules) -> Self {
        let buckets = rules.buckets.map(|figures| Bucket::full(figures, 3_600 * SECOND));
        Self { rules: rules.clone(), buckets, lines: BTreeMap::new(), charges: Vec::new() }
    }

    pub fn remaining(&self, now: u64) -> [u64; 2] {
        self.buckets.each_ref().map(|bucket| bucket.level(now).to_integer().try_into().unwrap())
    }

    /// Admits the call and gives its number, or refuses it.
    pub fn charge(&mut self, attempt: &Attempt, now: u64) -> Result<usize, Waits> {
        let mut waits = self.pass_gate(attempt.line, now);
        for (at, name) in ["ops", "bytes"].into_iter().enumerate() {
            waits.push((name, self.buckets[at].time_to(now, exact(attempt.cost[at]))));
        }
        waits.extend(self.window_waits(attempt, now));
        waits.retain(|(_, wait)| *wait > 0);
        if !waits.is_empty() {
            waits.push(("calls", self.calls_wait(attempt.line, now)));
            return Err(waits);
        }
        let lack = [0, 1].map(|at| {
            self.buckets[at].add(now, -exact(attempt.cost[at]));
            &self.buckets[at].burst - &self.buckets[at].level
        });
        let attempt = attempt.clone();
        self.charges.push(Charge {
            attempt,
            at: now,
            lack,
            is_refunded: false,
            is_in_flight: true,
        });
        Ok(self.charges.len() - 1)
    }

    pub fn finish(&mut self, number: usize) {
        self.charges[number].is_in_flight = false;
    }

    pub fn refund(&mut self, number: usize, now: u64) {
        for (at, bucket) in self.buckets.iter_mut().enumerate() {
            let charge = &self.charges[number];
            let unrefilled = &charge.lack[at] - &bucket.per_micro * exact(now - charge.at);
            let back = unrefilled.clamp(exact(0), exact(charge.attempt.cost[at]));
            bucket.add(now, back.clone());
            self.charges[number..].iter_mut().for_each(|later| later.lack[at] -= &back);
        }
        self.charges[number].is_refunded = true;
        self.finish(number);
    }

    fn calls_wait(&self, line: Option<u8>, now: u64) -> u64 {
        self.lines.get(&line).map_or(0, |calls| calls.time_to(now, exact(1)))
    }

    fn in_flight(&self, line: Option<u8>) -> usize {
        let held = self.charges.iter().filter(|it| it.is_in_flight && it.attempt.line == line);
        self.rules.in_flight.map_or(0, |_| held.count())
    }

    fn pass_gate(&mut self, line: Option<u8>, now: u64) -> Waits {
        let idle_in = |line| match self.in_flight(line) {
            0 => self.lines.get(&line).map_or(0, |calls| calls.time_to(now, calls.burst.clone())),
            _ => u64::MAX,
        };
        let crowded = self.scopes_wait(line, idle_in);
        if crowded > 0 {
            return vec![("scopes", if crowded == u64::MAX { HINT } else { crowded })];
        }
        let calls = self.calls_wait(line, now);
        if let (Some(figures), 0) = (self.rules.calls, calls) {
            self.lines.entry(line).or_insert(Bucket::full(figures, SECOND)).add(now, -exact(1));
        }
        let is_full = self.rules.in_flight == Some(self.in_flight(line));
        vec![("calls", calls), ("in_flight", if is_full { HINT } else { 0 })]
    }

    /// How long until `value` fits among those that are not idle yet.
    fn scopes_wait(&self, value: Option<u8>, idle_in: impl Fn(Option<u8>) -> u64) -> u64 {
        let in_use = BTreeSet::from_iter((0..3).map(Some).filter(|it| idle_in(*it) > 0));
        let fits =
            value.is_none() || in_use.contains(&value) || in_use.len() < self.rules.max_scopes;
        if fits { 0 } else { in_use.into_iter().map(idle_in).min().unwrap() }
    }

    fn window_waits(&self, attempt: &Attempt, now: u64) -> Waits {
        // For each slot that is still taken, how long until it is free.
        let slots = |period_ms: u64, spends: &dyn Fn(&Attempt) -> bool| -> Vec<u64> {
            let kept = self.charges.iter().filter(|it| !it.is_refunded && spends(&it.attempt));
            kept.map(|it| (it.at + period_ms * 1_000).saturating_sub(now))
                .filter(|it| *it > 0)
                .collect()
        };
        let wait = |limit, slots: Vec<u64>| if slots.len() < limit { 0 } else { slots[0] };
        let mut waits = Vec::new();
        if let Some((limit, period)) = self.rules.windows[0]
            && attempt.route != "putRecord"
            && attempt.channel.is_some()
        {
            let of =
                |channel| slots(period, &|it| it.route != "putRecord" && it.channel == channel);
            waits.push(("channel", wait(limit, of(attempt.channel))));
            let idle_in = |channel| of(channel).last().copied().unwrap_or(0);
            waits.push(("scopes", self.scopes_wait(attempt.channel, idle_in)));
        }
        if let (Some((limit, period)), "edit") = (self.rules.windows[1], attempt.route) {
            waits.push(("edits", wait(limit, slots(period, &|it| it.route == "edit"))));
        }
        waits
    }

    /// The first promise, checked apart from the rules above: the calls that were not refunded would
    /// have fitted into a bucket on their own, and it would hold no less than this one does.
    pub fn assert_bound(&self, now: u64) {
        for (at, bucket) in self.buckets.iter().enumerate() {
            let mut alone = Bucket::full(self.rules.buckets[at], 3_600 * SECOND);
            for charge in self.charges.iter().filter(|charge| !charge.is_refunded) {
                alone.add(charge.at, -exact(charge.attempt.cost[at]));
                assert!(alone.level >= exact(0), "more than the burst and the refill was admitted");
            }
            assert!(bucket.level(now) <= alone.level(now), "a refund gave back too much");
        }
    }
}
