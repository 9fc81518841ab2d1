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
mod waiter;

use std::{
    collections::{BTreeMap, HashMap},
    mem,
    task::Waker,
};

pub(crate) use charge::{CallId, Charge, checked_charges};
pub(crate) use counter::RateLimit;
use didbot_budget::{Budget, Call, Micros};

use self::{
    charge::{Key, LimitId, Rule, charges},
    counters::Counters,
    queues::Queues,
    waiter::Waiter,
};
use crate::error::PaceError;

#[derive(Debug)]
pub(crate) enum Decision {
    /// Its charges are spent. Pass the receipt to [`Schedule::finish`] when it is answered.
    Send(Receipt),
    /// It should ask again when it is woken, or at `until` if that is known.
    Wait {
        until: Option<Micros>,
        /// Whether the server may have room sooner.
        is_estimate: bool,
    },
}

/// The charges of a call in flight whose counters must hear of its end, each with its version.
#[derive(Debug, Default)]
pub(crate) struct Receipt(Vec<(Charge, u64)>);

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
        let (mut counters, queues, waiters, to_wake): (Counters, _, _, _) = Default::default();
        counters.update(now, margin, &budget, &budget);
        Self { budget, margin, counters, queues, waiters, to_wake }
    }

    pub(crate) fn budget(&self) -> &Budget {
        &self.budget
    }

    /// Spends the charges of `call` if it may be sent, and else queues it. The call may differ
    /// from the one that `id` last asked for. After an error it is not queued.
    pub(crate) fn ask(
        &mut self,
        id: CallId,
        call: &Call,
        headers: Option<&Charge>,
        waker: &Waker,
        now: Micros,
    ) -> Result<Decision, PaceError> {
        self.counters.remove_idle(now);
        let known = self.dequeue(id).filter(|waiter| waiter.call == *call);
        let waiter = known.map_or_else(|| Waiter::new(&self.budget, call, headers, waker), Ok);
        let decision = waiter.map(|mut waiter| {
            let Some((index, until)) = self.first_blocker(id, &waiter.charges, now) else {
                return Decision::Send(self.spend(id, waiter.charges, now));
            };
            let Charge { key, amount } = &waiter.charges[index];
            let is_estimate = self.counters.get(key).is_some_and(|it| it.is_estimate(now, *amount));
            waiter.waker.clone_from(waker);
            self.enqueue(id, waiter, index);
            Decision::Wait { until, is_estimate }
        });
        self.collect_wakers(Some(id));
        decision
    }

    /// Queues a call without spending anything, so that later calls stay behind it until it asks.
    /// Returns false if the call can never fit.
    pub(crate) fn reserve(
        &mut self,
        id: CallId,
        call: &Call,
        headers: Option<&Charge>,
        waker: &Waker,
        now: Micros,
    ) -> bool {
        let Ok(waiter) = Waiter::new(&self.budget, call, headers, waker) else { return false };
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

    /// Takes what the answer to a call in flight told in its headers.
    pub(crate) fn answer(&mut self, receipt: &Receipt, told: Option<RateLimit>, now: Micros) {
        for (Charge { key, amount }, version) in &receipt.0 {
            if let Some(counter) = self.counters.get(key) {
                counter.answer(now, *amount, *version, told);
            }
        }
    }

    /// Ends a call in flight.
    pub(crate) fn finish(&mut self, receipt: Receipt, now: Micros) {
        for (Charge { key, amount }, version) in receipt.0 {
            if let Some(counter) = self.counters.get(&key) {
                counter.finish(now, amount, version);
            }
            self.queues.mark_changed(key);
        }
        self.collect_wakers(None);
    }

    /// Pauses the counter of `call` that a refusal named, or all of them if it named none.
    pub(crate) fn refused(
        &mut self,
        call: &Call,
        headers: Option<&Charge>,
        limit: Option<&str>,
        wait: Micros,
        now: Micros,
    ) {
        let budget = &self.budget;
        let charges = charges(budget, call, headers);
        let named = charges.iter().find(|it| Some(it.key.limit.name(budget)) == limit);
        let has_other_limits =
            charges.iter().any(|it| !matches!(it.key.limit, LimitId::InFlight | LimitId::Headers));
        for charge @ Charge { key, amount } in &charges {
            let Some(counter) = self.counters.get_or_new(key, budget) else { continue };
            // The server counts a refused call against `calls`, and against nothing else.
            if key.limit != LimitId::Calls {
                counter.refund(now, *amount, named.is_some());
            }
            if named.is_none_or(|named| named == charge) {
                counter.refuse(now, now + wait, *amount, named.is_some());
                // Every call spends the in-flight counter. Unless it has a cap, pausing it would
                // hold back calls that share no limit with this one.
                let is_uncapped = matches!(key.limit.rule(budget), Some(Rule::InFlight(None)));
                if !is_uncapped || named.is_some() || !has_other_limits {
                    counter.pause(now + wait);
                }
            }
            self.queues.mark_changed(key.clone());
        }
        self.collect_wakers(None);
    }

    /// Changes the budget. The calls that wait get new charges, and keep their order.
    pub(crate) fn update(&mut self, budget: Budget, now: Micros) {
        self.counters.update(now, self.margin, &self.budget, &budget);
        self.budget = budget;
        self.queues = Queues::default();
        for (id, old) in mem::take(&mut self.waiters) {
            if !self.reserve(id, &old.call, old.headers.as_ref(), &old.waker, now) {
                // It gets the error when it asks again.
                self.to_wake.push(old.waker);
            }
        }
        self.queues.mark_all_changed();
        self.collect_wakers(None);
    }

    /// The least time in which the ops and bytes buckets can pay this much.
    pub(crate) fn estimate(&mut self, ops: u64, bytes: u64, now: Micros) -> Micros {
        let ops = self.time_for(&Key::unscoped(LimitId::Ops), ops, now);
        ops.max(self.time_for(&Key::unscoped(LimitId::Bytes), bytes, now))
    }

    /// The least time in which every limit can admit these calls.
    pub(crate) fn estimate_for(
        &mut self,
        calls: &[Call],
        now: Micros,
    ) -> Result<Micros, PaceError> {
        let mut totals = HashMap::<Key, u64>::new();
        for call in calls {
            for Charge { key, amount } in checked_charges(&self.budget, call, None)? {
                let total = totals.entry(key).or_default();
                *total = total.saturating_add(amount);
            }
        }
        Ok(totals.iter().map(|(key, total)| self.time_for(key, *total, now)).max().unwrap_or(0))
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
            counter.spend(id, charge.amount, now, self.margin).map(|version| (charge, version))
        };
        Receipt(charges.into_iter().filter_map(spend).collect())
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
