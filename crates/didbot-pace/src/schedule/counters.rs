//! The counters that are in use. An idle counter equals a new one, so it is removed.

use std::{
    cmp::Reverse,
    collections::{BinaryHeap, HashMap},
    mem,
};

use didbot_budget::{Budget, Micros};

use super::{
    charge::{Key, LimitId},
    counter::Counter,
};
use crate::util::shrink;

#[derive(Debug, Default)]
pub(super) struct Counters {
    counters: HashMap<Key, Counter>,
    /// Every counter's key, ordered by when to check next whether it is idle.
    checks: BinaryHeap<Reverse<(Micros, Key)>>,
}

impl Counters {
    pub(super) fn get(&mut self, key: &Key) -> Option<&mut Counter> {
        self.counters.get_mut(key)
    }

    /// The counter for `key`, or `None` if its limit does not bind under `budget`.
    pub(super) fn get_or_new(&mut self, key: &Key, budget: &Budget) -> Option<&mut Counter> {
        let rule = key.limit.rule(budget)?;
        Some(self.counters.entry(key.clone()).or_insert_with(|| {
            self.checks.push(Reverse((0, key.clone())));
            Counter::new(rule)
        }))
    }

    pub(super) fn remove_idle(&mut self, now: Micros) {
        while self.checks.peek().is_some_and(|Reverse((at, _))| *at <= now)
            && let Some(Reverse((_, key))) = self.checks.pop()
        {
            match self.counters.get_mut(&key).map(|counter| counter.idle_at(now)) {
                Some(at) if at > now => self.checks.push(Reverse((at, key))),
                _ => drop(self.counters.remove(&key)),
            }
        }
        if shrink(&mut self.counters) {
            self.checks.shrink_to(self.counters.capacity());
        }
    }

    /// Carries what was spent over to a new budget, and applies what that says remains.
    pub(super) fn update(&mut self, now: Micros, margin: Micros, old: &Budget, new: &Budget) {
        for (key, mut counter) in mem::take(self).counters {
            if let Some(limit) = key.limit.translate(old, new)
                && let Some(rule) = limit.rule(new)
                && counter.update(now, margin, rule, limit.remaining(new))
            {
                let key = Key { limit, ..key };
                self.checks.push(Reverse((0, key.clone())));
                self.counters.insert(key, counter);
            }
        }
        for limit in LimitId::with_remaining(new) {
            let key = Key::unscoped(limit);
            if !self.counters.contains_key(&key)
                && let Some((counter, rule)) = self.get_or_new(&key, new).zip(limit.rule(new))
            {
                counter.update(now, margin, rule, limit.remaining(new));
            }
        }
    }

    #[cfg(test)]
    pub(super) fn capacity(&self) -> usize {
        self.counters.capacity() + self.checks.capacity()
    }
}
