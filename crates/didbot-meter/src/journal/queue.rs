//! What has been recorded but is not in the file yet. Its memory is bounded, whatever the file does.

use std::{
    collections::{BTreeMap, HashMap, VecDeque},
    mem,
    sync::Arc,
};

use didbot_budget::{Micros, SECOND};
use didbot_serve::write_meter::Account;

use super::record::{Charge, Outcome, Record};

pub(super) const MINUTE: Micros = 60 * SECOND;
/// Past this many refusals of one account in one batch, the rest are only counted.
pub(super) const REFUSALS_PER_ACCOUNT: usize = 100;
const MAX_REFUSALS: usize = 20_000;

/// What one transaction writes.
#[derive(Default)]
pub(super) struct Batch {
    /// Oldest first.
    pub(super) charges: VecDeque<Arc<Charge>>,
    pub(super) refusals: HashMap<Account, Vec<Record>>,
    /// The writes with no verified account, by the start of their minute.
    pub(super) unidentified: BTreeMap<Micros, u64>,
    pub(super) handles: HashMap<Account, String>,
}

impl Batch {
    pub(super) fn is_empty(&self) -> bool {
        self.charges.is_empty()
            && self.refusals.is_empty()
            && self.unidentified.is_empty()
            && self.handles.is_empty()
    }
}

#[derive(Default)]
pub(super) struct Queue {
    pub(super) batch: Batch,
    max_charges: usize,
    /// The weights of the batch's charges, and of its refusals.
    pub(super) charges: usize,
    refusals: usize,
    /// The time of the latest record.
    pub(super) last_at: Micros,
    /// Calls that there was no room for.
    pub(super) dropped: u64,
    /// While a meter is being restored, a second list of the new charges.
    pub(super) copies: Option<Vec<Arc<Charge>>>,
}

impl Queue {
    pub(super) fn new(max_charges: usize, now: Micros) -> Self {
        Self { max_charges, last_at: now, ..Self::default() }
    }

    pub(super) fn add_charge(&mut self, mut record: Record) -> Arc<Charge> {
        self.make_unique(&mut record);
        self.charges += record.weight();
        let charge = Arc::new(Charge::new(record));
        while self.charges > self.max_charges
            && let Some(oldest) = self.batch.charges.pop_front()
        {
            self.charges -= oldest.record.weight();
            self.dropped += 1;
        }
        self.batch.charges.push_back(Arc::clone(&charge));
        if let Some(copies) = &mut self.copies {
            copies.push(Arc::clone(&charge));
        }
        charge
    }

    pub(super) fn add_refusal(&mut self, mut record: Record) {
        self.make_unique(&mut record);
        // Half of the room is kept for refusals that are the first of their kind for their account.
        let is_crowded = self.refusals >= MAX_REFUSALS / 2;
        let earlier = self.batch.refusals.get_mut(&record.account);
        let is_flood = |it: &&mut Vec<_>| is_crowded || it.len() >= REFUSALS_PER_ACCOUNT;
        if earlier.filter(is_flood).is_some_and(|earlier| count_with(earlier, &record)) {
            return;
        }
        if self.refusals < MAX_REFUSALS {
            self.refusals += record.weight();
            self.batch.refusals.entry(record.account.clone()).or_default().push(record);
        } else {
            self.dropped += 1;
        }
    }

    /// A record's time is its row's key.
    fn make_unique(&mut self, record: &mut Record) {
        self.last_at = record.at.max(self.last_at + 1);
        record.at = self.last_at;
    }

    pub(super) fn take(&mut self) -> Batch {
        (self.charges, self.refusals) = (0, 0);
        mem::take(&mut self.batch)
    }
}

/// Adds `record` to the count of the latest of `earlier` with its route and reason, if there is one.
fn count_with(earlier: &mut [Record], record: &Record) -> bool {
    let Some(new) = record.refused() else { return false };
    for Record { call, outcome, .. } in earlier.iter_mut().rev() {
        if let Outcome::Refused(old) = outcome
            && (call.name(), old.reason()) == (record.call.name(), new.reason())
        {
            old.count += new.count;
            old.wait = old.wait.max(new.wait);
            return true;
        }
    }
    false
}
