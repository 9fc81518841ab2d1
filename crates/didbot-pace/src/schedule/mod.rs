//! Decides when each call may be sent. It reads no clock and starts no timer: it is handed `now`.
//!
//! A call has a list of charges, each against one counter. It may be sent when every counter has
//! room and no earlier call waits at it. All its charges are then spent in one step. Otherwise it
//! waits at the first counter that blocks it, and holds back only the calls that need that
//! counter. The first call at a counter sets a timer, and wakes the next call when it leaves.

mod charge;
mod counter;
mod counters;
mod queues;
#[cfg(test)]
mod tests;

use std::{
    collections::{BTreeMap, HashMap},
    mem,
    task::Waker,
};

use didbot_budget::{BYTES, Budget, Call, Counts, Limit, Micros, OPS, Outcome, SECOND};

#[cfg_attr(
    not(feature = "reqwest"),
    allow(unused_imports, reason = "the middleware needs some")
)]
pub(crate) use self::{
    charge::{
        CallId, Charge, Demand, ENDPOINT, Rule, checked_charges, is_default, is_metered, is_own,
    },
    counter::{ANSWER_TIMEOUT, RateLimit},
};
use self::{
    charge::{Key, LimitId, charges},
    counter::{Ending, Left, Ticket},
    counters::Counters,
    queues::{Queues, Waiter},
};
use crate::error::PaceError;

#[derive(Debug)]
pub(crate) enum Decision {
    /// Its charges are spent. Pass the receipt to [`Schedule::finish`] when it is answered.
    Send(Receipt),
    Wait(Blocked),
}

/// Why a call must wait. It should ask again when it is woken, or at `until` if that is known.
#[derive(Debug)]
pub(crate) struct Blocked {
    pub(crate) until: Option<Micros>,
    /// Whether the server may have room sooner.
    pub(crate) is_estimate: bool,
    /// Whether it waits for a limit of the budget, and not for its endpoint's.
    pub(crate) is_of_budget: bool,
}

/// What a call in flight has spent.
#[derive(Debug)]
pub(crate) struct Receipt {
    sent_at: Micros,
    spent: Vec<(Charge, Ticket)>,
}

/// What an answer tells.
#[derive(Debug)]
pub(crate) struct Answer {
    /// A call that the meter refused has none.
    pub(crate) outcome: Option<Outcome>,
    /// The limits in its headers, tightest first, or `None` if it shows nothing of them.
    pub(crate) limits: Option<Vec<RateLimit>>,
}

#[derive(Debug)]
pub(crate) struct Schedule {
    budget: Budget,
    pub(crate) margin: Micros,
    counters: Counters,
    queues: Queues,
    waiters: BTreeMap<CallId, Box<Waiter>>,
    /// For the caller to wake once it has released its lock.
    pub(crate) to_wake: Vec<Waker>,
}

impl Schedule {
    pub(crate) fn new(budget: Budget, margin: Micros, now: Micros) -> Self {
        let mut counters = Counters::default();
        counters.update(now, margin, &budget, &budget);
        Self {
            budget,
            margin,
            counters,
            queues: Queues::default(),
            waiters: BTreeMap::new(),
            to_wake: Vec::new(),
        }
    }

    pub(crate) fn budget(&self) -> &Budget {
        &self.budget
    }

    /// Spends the charges of `call` if it may be sent, and else queues it. The call may differ
    /// from the one that `id` last asked for. After an error it is not queued.
    pub(crate) fn ask(
        &mut self,
        id: CallId,
        demand: Demand<'_>,
        waker: &Waker,
        now: Micros,
    ) -> Result<Decision, PaceError> {
        self.counters.remove_idle(now);
        let known = self.dequeue(id).filter(|waiter| waiter.call.as_ref() == demand.call);
        let waiter = known.map_or_else(|| Waiter::new(&self.budget, demand, waker), Ok);
        let decision = waiter.map(|mut waiter| {
            let Some((index, until)) = self.first_blocker(id, &waiter.charges, now) else {
                return Decision::Send(self.spend(id, waiter.charges, now));
            };
            let Charge { key, amount } = &waiter.charges[index];
            let gives_back = key.limit.counts(&self.budget) == Counts::Failures;
            let counter = self.counters.get(key);
            let is_estimate =
                counter.is_some_and(|counter| counter.is_estimate(now, *amount, gives_back));
            let is_of_budget = key.limit != LimitId::Endpoint;
            waiter.waker.clone_from(waker);
            self.enqueue(id, waiter, index);
            Decision::Wait(Blocked { until, is_estimate, is_of_budget })
        });
        self.collect_wakers(Some(id));
        decision
    }

    /// Queues a call without spending anything, so that later calls stay behind it until it asks.
    /// Returns false if the call can never fit.
    pub(crate) fn reserve(
        &mut self,
        id: CallId,
        demand: Demand<'_>,
        waker: &Waker,
        now: Micros,
    ) -> bool {
        let Ok(waiter) = Waiter::new(&self.budget, demand, waker) else { return false };
        let blocker = self.first_blocker(id, &waiter.charges, now);
        self.enqueue(id, waiter, blocker.map_or(0, |(index, _)| index));
        true
    }

    /// The name of the limit at which a queued call waits.
    pub(crate) fn blocking_limit(&self, id: CallId) -> &str {
        let waiter = self.waiters.get(&id);
        waiter.map_or("", |waiter| waiter.blocker().limit.name(&self.budget))
    }

    /// Removes a call that no longer waits.
    pub(crate) fn cancel(&mut self, id: CallId) {
        self.dequeue(id);
        self.collect_wakers(None);
    }

    /// Ends a call in flight.
    ///
    /// Headers that name one of its limits tell the tightest of the budget. Any others tell the
    /// endpoint's own limit, such as that of a PDS behind the meter.
    pub(crate) fn finish(&mut self, receipt: &Receipt, answer: &Answer, now: Micros) {
        let (budget, limits) = (&self.budget, answer.limits.as_deref());
        let charge_of = |told: &RateLimit| {
            let mut charges = receipt.spent.iter().map(|(charge, _)| charge);
            charges.find(|charge| is_own(budget) && is_told(budget, charge, told))
        };
        let tightest = limits.unwrap_or_default().iter().find_map(|told| {
            let charge = charge_of(told)?;
            Some((charge, calls_left(budget, charge, told)))
        });
        let other = limits.map(|limits| limits.iter().find(|told| charge_of(told).is_none()));
        // A failure may have been answered before the server's limiter saw the request.
        let told =
            other.filter(|other| other.is_some() || answer.outcome == Some(Outcome::Success));

        for (charge @ Charge { key, amount }, ticket) in &receipt.spent {
            let counter = self.counters.get(key).filter(|counter| counter.serial == ticket.counter);
            let Some(counter) = counter else { continue };
            let counts = key.limit.counts(budget);
            let is_refunded = answer.outcome.is_some_and(|outcome| !counts.includes(outcome));
            if is_refunded {
                counter.refund(now, self.margin, *amount, Some(receipt.sent_at));
            }
            let left = tightest.map(|(tightest, calls)| Left {
                amount: calls.saturating_mul(*amount),
                is_exact: charge == tightest,
            });
            if counter.finish(now, *amount, *ticket, Ending { told, left }) || is_refunded {
                self.queues.mark_changed(key.clone());
            }
        }
        self.collect_wakers(None);
    }

    /// Pauses the limit of the call that a refusal named, and returns how that one is counted.
    ///
    /// A refusal that names none of them is known to hold only for the call's endpoint. If the call
    /// has no endpoint, all of its limits are paused.
    pub(crate) fn refused(
        &mut self,
        demand: Demand<'_>,
        limit: Option<&str>,
        wait: Micros,
        now: Micros,
    ) -> Option<Rule> {
        let budget = &self.budget;
        let mut charges = charges(budget, demand);
        let is_named = |id: LimitId| id != LimitId::Endpoint && Some(id.name(budget)) == limit;
        let named = charges.iter().map(|charge| charge.key.limit).find(|&id| is_named(id));
        if named.is_none() && demand.endpoint.is_some() {
            charges.truncate(1);
        }
        for Charge { key, amount } in &charges {
            let Some((counter, rule)) =
                self.counters.get_or_new(key, budget).zip(key.limit.rule(budget))
            else {
                continue;
            };
            // The server counts a refused call against `calls`, and against nothing else. But a
            // refusal with no name may come from behind the meter, whose windows have counted it.
            if key.limit != LimitId::Calls && (named.is_some() || matches!(rule, Rule::Bucket(_))) {
                counter.refund(now, self.margin, *amount, None);
            }
            if named.is_none_or(|named| named == key.limit) {
                counter.refuse(now, now + wait, *amount, named.is_some());
                // Every call spends the in-flight counter. Unless it has a cap, pausing it would
                // hold back calls that share no limit with this one.
                if rule != Rule::InFlight(None) || named.is_some() || charges.len() == 1 {
                    counter.pause(now, now + wait, *amount);
                }
            }
            self.queues.mark_changed(key.clone());
        }
        let rule = named.and_then(|named| named.rule(budget));
        self.collect_wakers(None);
        rule
    }

    /// Changes the budget. The calls that wait get new charges, and keep their order.
    pub(crate) fn update(&mut self, budget: Budget, now: Micros) {
        self.counters.update(now, self.margin, &self.budget, &budget);
        self.budget = budget;
        self.queues = Queues::default();
        for (id, old) in mem::take(&mut self.waiters) {
            if !self.reserve(id, old.demand(), &old.waker, now) {
                // It gets the error when it asks again.
                self.to_wake.push(old.waker);
            }
        }
        self.queues.mark_all_changed();
        self.collect_wakers(None);
    }

    /// The least time in which the ops and bytes buckets can pay this much.
    pub(crate) fn estimate(&mut self, ops: u64, bytes: u64, now: Micros) -> Micros {
        let [ops_key, bytes_key] =
            [OPS, BYTES].map(|index| Key::unscoped(&self.budget.policy().limits()[index]));
        self.time_for(&ops_key, ops, now).max(self.time_for(&bytes_key, bytes, now))
    }

    /// The least time in which every limit can admit these calls.
    pub(crate) fn estimate_for(
        &mut self,
        calls: &[Call],
        now: Micros,
    ) -> Result<Micros, PaceError> {
        let mut totals = HashMap::<Key, u64>::new();
        for call in calls {
            for Charge { key, amount } in checked_charges(&self.budget, Demand::of(call))? {
                let total = totals.entry(key).or_default();
                *total = total.saturating_add(amount);
            }
        }
        totals.retain(|key, _| key.limit.counts(&self.budget) != Counts::Failures);
        Ok(totals.iter().map(|(key, total)| self.time_for(key, *total, now)).max().unwrap_or(0))
    }

    /// Whether nothing that was spent still counts.
    pub(crate) fn is_idle(&mut self, now: Micros) -> bool {
        self.counters.remove_idle(now);
        self.counters.is_empty()
    }

    fn time_for(&mut self, key: &Key, amount: u64, now: Micros) -> Micros {
        let counter = self.counters.get_or_new(key, &self.budget);
        counter.map_or(0, |counter| counter.time_for(now, amount))
    }

    /// The index of the first charge that cannot be spent now, and when to check it again.
    fn first_blocker(
        &mut self,
        id: CallId,
        charges: &[Charge],
        now: Micros,
    ) -> Option<(usize, Option<Micros>)> {
        charges.iter().enumerate().find_map(|(index, Charge { key, amount })| {
            if self.queues.first(key).is_some_and(|first| first < id) {
                return Some((index, None));
            }
            let ready_at = self.counters.get(key)?.ready_at(now, *amount);
            ready_at.is_none_or(|at| at > now).then_some((index, ready_at))
        })
    }

    fn spend(&mut self, id: CallId, charges: Vec<Charge>, now: Micros) -> Receipt {
        let spend = |charge: Charge| {
            let counter = self.counters.get_or_new(&charge.key, &self.budget)?;
            let ticket = counter.spend(id, charge.amount, now, self.margin);
            Some((charge, ticket))
        };
        Receipt { sent_at: now, spent: charges.into_iter().filter_map(spend).collect() }
    }

    /// Has a call wait at the counter of its charge at `index`.
    fn enqueue(&mut self, id: CallId, mut waiter: Box<Waiter>, index: usize) {
        let counter = self.counters.get(&waiter.charges[index].key);
        waiter.block(index, counter.is_some_and(|counter| counter.latest_call > id));
        self.queues.insert(id, waiter.queue(), waiter.waits_at());
        self.waiters.insert(id, waiter);
    }

    fn dequeue(&mut self, id: CallId) -> Option<Box<Waiter>> {
        self.waiters.remove(&id).inspect(|waiter| self.queues.remove(id, waiter.queue()))
    }

    /// Fills `to_wake` with the first call at each changed counter, but for the one that is asking.
    fn collect_wakers(&mut self, asking: Option<CallId>) {
        let others = self.queues.take_calls_to_wake().filter(|&id| Some(id) != asking);
        self.to_wake.extend(others.filter_map(|id| Some(self.waiters.get(&id)?.waker.clone())));
    }
}

/// Whether headers tell the limit of `charge`. A front may hide its name, and then its figures show it.
fn is_told(budget: &Budget, charge: &Charge, told: &RateLimit) -> bool {
    let has_figures = |limit: &Limit| {
        let period = limit.figures.time_to_recover().div_ceil(SECOND);
        (told.limit, told.period) == (Some(limit.figures.capacity()), Some(period))
    };
    match &told.name {
        Some(name) => charge.key.limit.name(budget) == name,
        None => charge.key.limit.listed(budget).is_some_and(has_figures),
    }
}

/// How many more calls that make `charge` its limit has room for, by what headers `told` of it.
fn calls_left(budget: &Budget, charge: &Charge, told: &RateLimit) -> u64 {
    // A limit of bytes is told in calls, and so is its size.
    let size = charge.key.limit.listed(budget).map(|limit| limit.figures.capacity());
    let (size, told_size) = size.zip(told.limit.filter(|&limit| limit > 0)).unwrap_or((1, 1));
    let left = u128::from(told.remaining) * u128::from(size) / u128::from(told_size);
    (left / u128::from(charge.amount)).min(told.remaining.into()) as u64
}
