//! A whole host, as the manual tells it: exact levels, and lists that forget nothing.

use std::collections::{BTreeMap, BTreeSet};

use didbot_serve::write_meter::Outcome;
use num_rational::BigRational;

use super::{
    bucket::{Bucket, RECENT, SURPLUS, Usage, exact, whole},
    calls::{Calls, Waits, scopes_wait},
    rules::{Counts, Figures, Per, Rules, Unit},
    scenario::{Attempt, EXEMPT},
};

/// Whose counter it is. A shared one has no account.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
struct Counter {
    limit: usize,
    account: Option<usize>,
    channel: Option<u8>,
}

/// What one call spent of one counter.
struct Spending {
    call: usize,
    counter: Counter,
    figures: Figures,
    at: u64,
    /// Net of refunds.
    amount: u64,
    /// For a bucket: its deficit just afterwards, less the refunds of earlier calls since.
    deficit: BigRational,
    /// For a window.
    expiry: u64,
}

#[derive(Debug)]
pub enum Refused {
    Later(Waits),
    Never { limit: &'static str, is_closed: bool },
}

pub struct Model {
    rules: Rules,
    /// For each account, which of each limit's figures it has.
    pub plans: [usize; 3],
    calls: [Calls; 3],
    buckets: BTreeMap<Counter, Bucket>,
    /// By limit and account.
    usage: BTreeMap<(usize, usize), Usage>,
    admitted: Vec<Attempt>,
    spendings: Vec<Spending>,
    /// The buckets that went into debt or changed figures. The plain bound is not theirs.
    unbound: BTreeSet<Counter>,
}

impl Model {
    pub fn new(rules: &Rules) -> Self {
        let (plans, calls, buckets, usage, admitted, spendings, unbound) = Default::default();
        Self { rules: rules.clone(), plans, calls, buckets, usage, admitted, spendings, unbound }
    }

    /// The counter of a limit, and its figures, if it binds this account in this channel.
    fn counter(
        &self,
        limit: usize,
        account: usize,
        channel: Option<u8>,
    ) -> Option<(Counter, Figures)> {
        let rule = &self.rules.limits[limit];
        let counter = match rule.per {
            Per::Host => Counter { limit, account: None, channel: None },
            _ if account == EXEMPT => return None,
            Per::Account => Counter { limit, account: Some(account), channel: None },
            Per::Channel => Counter { limit, account: Some(account), channel: Some(channel?) },
        };
        Some((counter, rule.figures[self.plans[account]]))
    }

    /// A bucket takes the figures of whatever touches it.
    fn bucket(&mut self, counter: Counter, figures: Figures, now: u64) -> &mut Bucket {
        let bucket = self.buckets.entry(counter).or_insert_with(|| Bucket::full(figures));
        if bucket.figures != figures {
            bucket.change(now, figures);
            self.unbound.insert(counter);
            self.spendings
                .iter_mut()
                .filter(|spending| spending.counter == counter)
                .for_each(|spending| spending.deficit = exact(0));
        }
        bucket
    }

    fn usage(&self, limit: usize, account: usize) -> Usage {
        self.usage.get(&(limit, account)).copied().unwrap_or_default()
    }

    fn in_window(&self, counter: Counter, at: u64) -> u64 {
        self.spendings
            .iter()
            .filter(|spending| spending.counter == counter && spending.expiry > at)
            .map(|spending| spending.amount)
            .sum()
    }

    /// What is left of each limit that has no scope.
    pub fn remaining(&mut self, account: usize, now: u64) -> BTreeMap<&'static str, u64> {
        let limits = 0..self.rules.limits.len();
        let remaining = |limit| {
            let (counter, figures) = self.counter(limit, account, None)?;
            let usage = self.usage(limit, account);
            let left = match figures {
                Figures::Window { limit, .. } => limit.saturating_sub(self.in_window(counter, now)),
                _ if counter.account.is_none() => {
                    self.bucket(counter, figures, now).share(usage, now)
                }
                _ => self.bucket(counter, figures, now).remaining(now),
            };
            Some((self.rules.limits[limit].name, left))
        };
        limits.filter_map(remaining).collect()
    }

    fn charges(&self, attempt: &Attempt) -> Vec<(Counter, Figures, u64)> {
        let charge = |limit: usize| {
            let rule = &self.rules.limits[limit];
            let amount = match rule.unit {
                Unit::Ops => attempt.cost[0],
                Unit::Follows => Some(attempt.follows).filter(|follows| *follows > 0)?,
                Unit::Bytes => attempt.cost[1],
                Unit::Calls(weight) if attempt.route == "edit" => weight,
                Unit::Calls(_) => 1,
            };
            let (counter, figures) = self.counter(limit, attempt.account, attempt.channel)?;
            (rule.routes.is_empty() || rule.routes.contains(&attempt.route))
                .then_some((counter, figures, amount))
        };
        (0..self.rules.limits.len()).filter_map(charge).collect()
    }

    /// Admits the call and gives its number, or refuses it.
    pub fn charge(&mut self, attempt: &Attempt, now: u64) -> Result<usize, Refused> {
        let (account, charges) = (attempt.account, self.charges(attempt));
        let mut waits = match account {
            EXEMPT => Vec::new(),
            _ => self.calls[account].enter(&self.rules, attempt.line, now),
        };
        let too_large = charges.iter().filter(|(_, figures, amount)| *amount > figures.size());
        if let Some((counter, figures, _)) =
            too_large.min_by_key(|(_, figures, _)| figures.size() > 0)
        {
            let limit = self.rules.limits[counter.limit].name;
            return Err(Refused::Never { limit, is_closed: figures.size() == 0 });
        }
        for &(counter, figures, amount) in &charges {
            waits.push((
                self.rules.limits[counter.limit].name,
                self.wait(account, counter, figures, amount, now),
            ));
        }
        let channel = charges.iter().find_map(|(counter, ..)| counter.channel);
        let idle_in = |channel| self.idle_at(account, channel).saturating_sub(now);
        waits.push(("scopes", scopes_wait(&self.rules, channel, idle_in)));
        waits.retain(|(_, wait)| *wait > 0);
        if !waits.is_empty() {
            waits.push(("calls", self.calls[account].wait(attempt.line, now)));
            return Err(Refused::Later(waits));
        }
        let call = self.admitted.len();
        self.admitted.push(attempt.clone());
        self.calls[account].in_flight.push(attempt.line);
        charges
            .into_iter()
            .for_each(|(counter, figures, amount)| self.spend(call, counter, figures, amount, now));
        Ok(call)
    }

    fn wait(
        &mut self,
        account: usize,
        counter: Counter,
        figures: Figures,
        amount: u64,
        now: u64,
    ) -> u64 {
        let usage = self.usage(counter.limit, account);
        match figures {
            Figures::Window { limit, .. } => {
                let moments =
                    self.spendings.iter().map(|spending| spending.expiry.max(now)).chain([now]);
                moments.filter(|at| self.in_window(counter, *at) + amount <= limit).min().unwrap()
                    - now
            }
            _ if counter.account.is_none() => {
                self.bucket(counter, figures, now).time_to_share(usage, amount, now)
            }
            _ => self.bucket(counter, figures, now).time_to(now, exact(amount)),
        }
    }

    fn idle_at(&self, account: usize, channel: Option<u8>) -> u64 {
        let is_its =
            |counter: &Counter| (counter.account, counter.channel) == (Some(account), channel);
        let windows = self
            .spendings
            .iter()
            .filter(|spending| is_its(&spending.counter) && spending.amount > 0);
        let buckets = self.buckets.iter().filter(|(counter, _)| is_its(counter));
        windows
            .map(|spending| spending.expiry)
            .chain(buckets.map(|(_, bucket)| bucket.idle_at))
            .max()
            .unwrap_or(0)
    }

    fn spend(&mut self, call: usize, counter: Counter, figures: Figures, amount: u64, now: u64) {
        let (mut deficit, mut expiry) = (exact(0), 0);
        if let Figures::Window { period, .. } = figures {
            let is_exact = matches!(self.rules.limits[counter.limit].unit, Unit::Calls(_));
            expiry = period + if is_exact { now } else { now.next_multiple_of(period / 100) };
        } else {
            let bucket = self.bucket(counter, figures, now);
            bucket.overdraw(now, amount, counter.account.is_none());
            deficit = &bucket.burst - bucket.level(now);
            if amount > 0 {
                self.change_usage(call, counter, now, |parts, _, _| parts + amount * 256);
            }
        }
        self.spendings.push(Spending { call, counter, figures, at: now, amount, deficit, expiry });
    }

    /// `change` gets each count with its shortest half-life.
    fn change_usage(
        &mut self,
        call: usize,
        counter: Counter,
        now: u64,
        change: impl Fn(u64, u64, &Bucket) -> u64,
    ) {
        if counter.account.is_none() {
            let (bucket, account) = (&self.buckets[&counter], self.admitted[call].account);
            let usage = bucket.decayed(self.usage(counter.limit, account), now);
            let [lasting, recent] = [(usage.lasting, SURPLUS), (usage.recent, RECENT)]
                .map(|(parts, half_life)| change(parts, half_life, bucket).min(1 << 49));
            self.usage.insert((counter.limit, account), Usage { lasting, recent, at: now });
        }
    }

    pub fn finish(&mut self, call: usize) {
        let Attempt { account, line, .. } = self.admitted[call];
        let in_flight = &mut self.calls[account].in_flight;
        in_flight.remove(in_flight.iter().position(|other| *other == line).unwrap());
    }

    /// With no `spent`, it is a refund.
    pub fn settle(
        &mut self,
        call: usize,
        spent: Option<[Option<u64>; 2]>,
        outcome: Option<Outcome>,
        now: u64,
    ) {
        let attempt = self.admitted[call].clone();
        let mut changes = Vec::new();
        for (index, spending) in
            self.spendings.iter().enumerate().filter(|(_, spending)| spending.call == call)
        {
            let rule = &self.rules.limits[spending.counter.limit];
            let spent = match (rule.counts, outcome) {
                (Counts::Successes, Some(Outcome::Failure))
                | (Counts::Failures, Some(Outcome::Success)) => None,
                _ => spent,
            };
            let (charged, actual) = match rule.unit {
                Unit::Ops => (attempt.cost[0], spent.map(|[ops, _]| ops)),
                Unit::Follows => {
                    (attempt.follows, spent.map(|[ops, _]| ops.map(|ops| ops.min(attempt.follows))))
                }
                Unit::Bytes => (attempt.cost[1], spent.map(|[_, bytes]| bytes)),
                Unit::Calls(weight) => {
                    (if attempt.route == "edit" { weight } else { 1 }, spent.map(|_| None))
                }
            };
            let most = if spending.counter.account.is_none() {
                charged + spending.figures.size()
            } else {
                u64::MAX
            };
            changes.push((
                index,
                charged,
                actual.map_or(0, |actual| actual.unwrap_or(charged).min(most)),
            ));
        }
        if changes.iter().any(|(_, charged, actual)| charged != actual) {
            for (index, charged, actual) in changes {
                let Spending { counter, figures: as_charged, .. } = self.spendings[index];
                // A settlement does not bring back the figures of its charge.
                let in_use = self.buckets.get(&counter).filter(|bucket| !bucket.is_unspent(now));
                let figures = in_use.map_or(as_charged, |bucket| bucket.figures);
                if actual > charged {
                    self.spend(call, counter, figures, actual - charged, now);
                    self.unbound.insert(counter);
                } else if figures == as_charged {
                    self.give_back(index, charged - actual, now);
                }
            }
        }
        self.finish(call);
    }

    fn give_back(&mut self, index: usize, amount: u64, now: u64) {
        let Spending { call, counter, figures, at, .. } = self.spendings[index];
        self.spendings[index].amount = self.spendings[index].amount.saturating_sub(amount);
        if let Figures::Bucket { .. } = figures {
            let refilled = &self.bucket(counter, figures, now).per_micro * exact(now - at);
            let back = (&self.spendings[index].deficit - refilled).clamp(exact(0), exact(amount));
            self.bucket(counter, figures, now).add(now, back.clone());
            let later =
                self.spendings[index..].iter_mut().filter(|spending| spending.counter == counter);
            later.for_each(|spending| spending.deficit -= &back);
            if amount > 0 {
                self.change_usage(call, counter, now, |parts, half_life, bucket| {
                    let left =
                        exact(half_life.saturating_sub(bucket.steps(at, now))) / exact(half_life);
                    parts.saturating_sub(whole(exact(amount * 256) * left))
                });
            }
        }
    }

    pub fn reset(&mut self, account: usize) {
        self.buckets.retain(|counter, _| counter.account != Some(account));
        for spending in
            self.spendings.iter_mut().filter(|spending| spending.counter.account == Some(account))
        {
            (spending.amount, spending.deficit) = (0, exact(0));
        }
    }

    /// The first promise, checked apart from the rules above: the calls, net of refunds, would have
    /// fitted into a bucket on their own, and it would hold no less than this one does.
    pub fn assert_bound(&self, now: u64) {
        for (counter, bucket) in
            self.buckets.iter().filter(|(counter, _)| !self.unbound.contains(counter))
        {
            let mut alone = Bucket::full(bucket.figures);
            for spending in self.spendings.iter().filter(|spending| spending.counter == *counter) {
                alone.add(spending.at, -exact(spending.amount));
                assert!(
                    alone.level(spending.at) >= exact(0),
                    "more than the burst and the refill was admitted"
                );
            }
            assert!(bucket.level(now) <= alone.level(now), "a refund gave back too much");
        }
    }
}
