//! The counters that are in use. An idle counter equals a new one, so it is removed.

use std::{
    cmp::Reverse,
    collections::{BinaryHeap, HashMap},
    hash::Hash,
};

use didbot_budget::{Budget, Micros};

use super::{charge::Key, counter::Counter};

#[derive(Debug, Default)]
pub(super) struct Counters {
    counters: HashMap<Key, Counter>,
    /// Every counter's key, ordered by when to check next whether it is idle.
    checks: BinaryHeap<Reverse<(Micros, Key)>>,
    made: u64,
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
            self.made += 1;
            Counter::new(rule, self.made)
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
        self.remove_idle(now);
        self.counters.retain(|Key { limit, .. }, counter| {
            let (rule, remaining) = (limit.rule(new), limit.remaining(new));
            !counter.is_lifted(now, remaining, limit.rule(old) != rule)
                && rule.is_some_and(|rule| counter.update(now, margin, rule, remaining))
        });
        self.checks = self.counters.keys().map(|key| Reverse((0, key.clone()))).collect();
        for limit in new.policy().limits() {
            let (key, remaining) = (Key::unscoped(limit), new.remaining(limit));
            if remaining.is_some()
                && !self.counters.contains_key(&key)
                && let Some((counter, rule)) = self.get_or_new(&key, new).zip(key.limit.rule(new))
            {
                counter.update(now, margin, rule, remaining);
            }
        }
    }

    pub(super) fn is_empty(&self) -> bool {
        self.counters.is_empty()
    }

    #[cfg(test)]
    pub(super) fn capacity(&self) -> usize {
        self.counters.capacity() + self.checks.capacity()
    }
}

/// Frees the memory of a map that is mostly empty, and says whether it did.
pub(super) fn shrink<K: Eq + Hash, V>(map: &mut HashMap<K, V>) -> bool {
    let is_sparse = map.capacity() > 64.max(8 * map.len());
    if is_sparse {
        map.shrink_to(2 * map.len());
    }
    is_sparse
}
