//! The calls that wait, and for which counters.
//!
//! Calls that have been blocked by the same set of counters share a queue. Only the queue's head
//! is listed at a counter. The others need that counter too, so they sleep behind the head. When
//! two busy counters block by turns, one head moves between them and not every call. A call
//! changes queues at most once for each of its charges.

use std::{
    collections::{BTreeSet, HashMap},
    mem, slice,
    task::Waker,
};

use didbot_budget::{Budget, Call};

use super::{
    charge::{CallId, Charge, Demand, Key, checked_charges},
    counters::shrink,
};
use crate::error::PaceError;

/// A call that needs two counters could starve: while it waits at one, later calls empty the
/// other. Once it has been overtaken this many times in a row, it waits at both.
const MAX_OVERTAKES: u32 = 4;

#[derive(Debug)]
pub(super) struct Waiter {
    pub(super) call: Option<Call>,
    endpoint: Option<Charge>,
    pub(super) waker: Waker,
    pub(super) charges: Vec<Charge>,
    /// Every counter that has blocked it, sorted.
    blockers: Vec<Key>,
    /// The index of the charge that blocked it last.
    blocked_at: Option<usize>,
    overtakes: u32,
}

impl Waiter {
    /// Boxed, so that the tree that holds many waiters stays small.
    pub(super) fn new(
        budget: &Budget,
        demand: Demand<'_>,
        waker: &Waker,
    ) -> Result<Box<Self>, PaceError> {
        Ok(Box::new(Self {
            charges: checked_charges(budget, demand)?,
            call: demand.call.cloned(),
            endpoint: demand.endpoint.cloned(),
            waker: waker.clone(),
            blockers: Vec::new(),
            blocked_at: None,
            overtakes: 0,
        }))
    }

    pub(super) fn demand(&self) -> Demand<'_> {
        Demand { call: self.call.as_ref(), endpoint: self.endpoint.as_ref() }
    }

    /// Notes that the charge at `index` blocked it, and whether a later call spent that counter.
    pub(super) fn block(&mut self, index: usize, is_overtaken: bool) {
        if self.blocked_at.replace(index) != Some(index) {
            self.overtakes = if is_overtaken { self.overtakes.saturating_add(1) } else { 0 };
        }
        let key = &self.charges[index].key;
        if let Err(position) = self.blockers.binary_search(key) {
            self.blockers.insert(position, key.clone());
        }
    }

    /// The counter that blocked it last.
    pub(super) fn blocker(&self) -> &Key {
        &self.charges[self.blocked_at.unwrap_or(0)].key
    }

    /// The name of its queue.
    pub(super) fn queue(&self) -> &[Key] {
        &self.blockers
    }

    /// The counters at which no later call may pass it.
    pub(super) fn waits_at(&self) -> &[Key] {
        match self.blocked_at {
            Some(index) if self.overtakes < MAX_OVERTAKES => {
                slice::from_ref(&self.charges[index].key)
            }
            _ => &self.blockers,
        }
    }
}

#[derive(Debug, Default)]
pub(super) struct Queues {
    /// By the sorted keys of the counters that have blocked their calls.
    queues: HashMap<Vec<Key>, Queue>,
    heads: Heads,
}

#[derive(Debug, Default)]
struct Queue {
    calls: BTreeSet<CallId>,
    /// The counters at which its head is listed.
    waits_at: Vec<Key>,
}

#[derive(Debug, Default)]
struct Heads {
    by_counter: HashMap<Key, BTreeSet<CallId>>,
    /// The counters whose earliest head must be woken.
    changed: Vec<Key>,
}

impl Queues {
    /// The earliest call that waits at a counter.
    pub(super) fn first(&self, key: &Key) -> Option<CallId> {
        self.heads.by_counter.get(key)?.first().copied()
    }

    /// Adds a call to a queue. If it becomes the head, it is listed at the counters `waits_at`.
    pub(super) fn insert(&mut self, id: CallId, queue: &[Key], waits_at: &[Key]) {
        let queue = self.queues.entry(queue.to_vec()).or_default();
        let head = queue.calls.first().copied();
        if head.is_none_or(|head| id < head) {
            if let Some(head) = head {
                self.heads.remove(head, &queue.waits_at);
            }
            waits_at.clone_into(&mut queue.waits_at);
            self.heads.insert(id, waits_at);
        }
        queue.calls.insert(id);
    }

    /// Removes a call from its queue. If it was the head, the next call is listed in its place.
    pub(super) fn remove(&mut self, id: CallId, name: &[Key]) {
        let Some(queue) = self.queues.get_mut(name) else { return };
        queue.calls.remove(&id);
        let next = queue.calls.first().copied();
        if next.is_none_or(|next| id < next) {
            self.heads.remove(id, &queue.waits_at);
        }
        match next {
            Some(next) if id < next => self.heads.insert(next, &queue.waits_at),
            Some(_) => {}
            None => {
                self.queues.remove(name);
                shrink(&mut self.queues);
            }
        }
    }

    /// Notes that a counter has changed, so that the first call at it checks it again.
    pub(super) fn mark_changed(&mut self, key: Key) {
        self.heads.changed.push(key);
    }

    pub(super) fn mark_all_changed(&mut self) {
        self.heads.changed.extend(self.heads.by_counter.keys().cloned());
    }

    /// The first call at each counter that has changed since this was last called.
    pub(super) fn take_calls_to_wake(&mut self) -> impl Iterator<Item = CallId> {
        let Heads { by_counter, changed } = &mut self.heads;
        mem::take(changed).into_iter().filter_map(|key| by_counter.get(&key)?.first().copied())
    }

    #[cfg(test)]
    pub(super) fn capacity(&self) -> usize {
        self.queues.capacity() + self.heads.by_counter.capacity()
    }
}

impl Heads {
    fn insert(&mut self, id: CallId, counters: &[Key]) {
        for key in counters {
            self.by_counter.entry(key.clone()).or_default().insert(id);
        }
    }

    fn remove(&mut self, id: CallId, counters: &[Key]) {
        for key in counters {
            let Some(heads) = self.by_counter.get_mut(key) else { continue };
            if heads.first() == Some(&id) {
                self.changed.push(key.clone());
            }
            heads.remove(&id);
            if heads.is_empty() {
                self.by_counter.remove(key);
                shrink(&mut self.by_counter);
            }
        }
    }
}
