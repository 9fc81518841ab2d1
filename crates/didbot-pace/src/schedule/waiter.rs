//! A call that waits, and the counters that have blocked it so far.

use std::{slice, task::Waker};

use didbot_budget::{Budget, Call};

use super::charge::{Charge, Key, checked_charges};
use crate::error::PaceError;

/// A call that needs two counters could starve: while it waits at one, later calls empty the
/// other. Once it has been overtaken this many times in a row, it waits at both.
const MAX_OVERTAKES: u32 = 4;

#[derive(Debug)]
pub(super) struct Waiter {
    pub(super) call: Call,
    pub(super) headers: Option<Charge>,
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
        call: &Call,
        headers: Option<&Charge>,
        waker: &Waker,
    ) -> Result<Box<Self>, PaceError> {
        Ok(Box::new(Self {
            charges: checked_charges(budget, call, headers)?,
            call: call.clone(),
            headers: headers.cloned(),
            waker: waker.clone(),
            blockers: Vec::new(),
            blocked_at: None,
            overtakes: 0,
        }))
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
