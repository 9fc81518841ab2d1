//! What has been recorded but is not in the file yet. Its memory is bounded, whatever the file does.

use std::{
    collections::{BTreeMap, HashMap},
    mem,
};

use didbot_budget::Micros;
use didbot_serve::write_meter::Account;

use super::{level::StoredLevel, record::Record, timeline::MINUTE};

/// Past this many refusals of one account in one batch, the rest are only counted.
const REFUSALS_PER_ACCOUNT: usize = 100;
// These three are sums of `Record::weight`.
const MAX_CALLS: usize = 100_000;
const MAX_UNCHARGED: usize = 20_000;
/// A queue that grows this long is written at once.
const LONG: usize = 8_192;

/// Calls that stay charged, by their time.
#[derive(Default)]
pub(super) struct Calls {
    records: BTreeMap<Micros, Record>,
    weight: usize,
}

impl Calls {
    /// It takes the place of an earlier record of the same call.
    pub(super) fn insert(&mut self, record: Record) {
        self.weight += record.weight();
        let earlier = self.records.insert(record.at, record);
        self.weight -= earlier.as_ref().map_or(0, Record::weight);
    }

    pub(super) fn extend(&mut self, later: Self) {
        later.records.into_values().for_each(|record| self.insert(record));
    }

    pub(super) fn remove(&mut self, at: Micros) -> Option<Record> {
        self.records.remove(&at).inspect(|record| self.weight -= record.weight())
    }

    /// Drops the oldest calls until none is from before `since` and the rest weigh at most
    /// `max_weight`. It gives how many it dropped.
    pub(super) fn trim(&mut self, since: Micros, max_weight: usize) -> u64 {
        let mut dropped = 0;
        while let Some((&at, _)) = self.records.first_key_value()
            && (at < since || self.weight > max_weight)
        {
            self.remove(at);
            dropped += 1;
        }
        dropped
    }

    /// Oldest first.
    pub(super) fn iter(&self) -> impl ExactSizeIterator<Item = &Record> {
        self.records.values()
    }
}

/// What one transaction writes.
#[derive(Default)]
pub(super) struct Batch {
    pub(super) calls: Calls,
    /// The times of calls in earlier batches that have been refunded since.
    pub(super) withdrawn: Vec<Micros>,
    /// One record for each payer and minute.
    pub(super) refunds: HashMap<(Account, Micros), Record>,
    /// The calls that were not charged.
    pub(super) refusals: HashMap<Account, Vec<Record>>,
    /// The writes with no verified account, by the start of their minute.
    pub(super) unidentified: BTreeMap<Micros, u64>,
    pub(super) handles: HashMap<Account, String>,
    pub(super) levels: Vec<StoredLevel>,
}

impl Batch {
    /// Those whose buckets it has changed.
    pub(super) fn payers(&self) -> impl Iterator<Item = &Account> {
        self.calls.iter().chain(self.refunds.values()).map(|record| &record.account)
    }

    pub(super) fn is_empty(&self) -> bool {
        self.calls.records.is_empty()
            && self.withdrawn.is_empty()
            && self.refunds.is_empty()
            && self.refusals.is_empty()
            && self.unidentified.is_empty()
            && self.handles.is_empty()
    }
}

#[derive(Default)]
pub(super) struct Queue {
    pub(super) batch: Batch,
    /// The weight of the batch's refunds and refusals. They take no room from its calls.
    uncharged: usize,
    /// Calls that there was no room for.
    pub(super) dropped: u64,
}

impl Queue {
    /// An admitted call may be added again, once more is known of it.
    pub(super) fn add(&mut self, record: Record) {
        if !record.is_charged {
            self.add_refusal(record);
        } else if record.is_refunded {
            self.add_refund(record);
        } else if record.account.address().is_some() && self.batch.calls.weight >= MAX_CALLS / 2 {
            // Anyone can make these, so they must not push out what accounts have spent.
            self.dropped += 1;
        } else {
            self.batch.calls.insert(record);
            self.dropped += self.batch.calls.trim(0, MAX_CALLS);
        }
    }

    fn add_refund(&mut self, record: Record) {
        if self.batch.calls.remove(record.at).is_none() {
            self.batch.withdrawn.push(record.at);
        }
        let key = (record.account.clone(), record.at / MINUTE);
        if let Some(earlier) = self.batch.refunds.get_mut(&key) {
            earlier.count += 1;
        } else if self.make_room(&record) {
            self.batch.refunds.insert(key, record);
        }
    }

    fn add_refusal(&mut self, record: Record) {
        let is_crowded = self.is_crowded();
        if let Some(earlier) = self.batch.refusals.get_mut(&record.account)
            && (is_crowded || earlier.len() >= REFUSALS_PER_ACCOUNT)
            && let Some(like) = earlier.iter_mut().rfind(|earlier| is_alike(earlier, &record))
        {
            (like.count, like.held) = (like.count + 1, like.held.max(record.held));
            if let (Some(old), Some(new)) = (&mut like.refusal, record.refusal) {
                old.wait = old.wait.max(new.wait);
            }
        } else if self.make_room(&record) {
            self.batch.refusals.entry(record.account.clone()).or_default().push(record);
        }
    }

    /// Half of the room is kept for records that are the first of their kind for an account.
    fn is_crowded(&self) -> bool {
        self.uncharged >= MAX_UNCHARGED / 2
    }

    fn make_room(&mut self, record: &Record) -> bool {
        let is_address = record.account.address().is_some();
        let has_room = if is_address { !self.is_crowded() } else { self.uncharged < MAX_UNCHARGED };
        if has_room {
            self.uncharged += record.weight();
        } else {
            self.dropped += 1;
        }
        has_room
    }

    pub(super) fn is_long(&self) -> bool {
        self.batch.calls.weight + self.uncharged >= LONG
    }

    pub(super) fn take(&mut self) -> Batch {
        self.uncharged = 0;
        mem::take(&mut self.batch)
    }
}

fn is_alike(one: &Record, other: &Record) -> bool {
    fn kind(record: &Record) -> impl PartialEq {
        let refusal = record.refused().map(|refused| (refused.reason(), refused.is_enforced));
        (record.call.name(), refusal, record.status, record.is_refunded)
    }
    kind(one) == kind(other)
}

#[cfg(test)]
mod tests {
    use didbot_serve::write_meter::Call;

    use super::*;
    use crate::journal::tests::{admitted, calls_of, from_address, refunded, refused};

    fn queue_of(records: impl IntoIterator<Item = Record>) -> Queue {
        let mut queue = Queue::default();
        records.into_iter().for_each(|record| queue.add(record));
        queue
    }

    fn refusals(queue: Queue) -> Vec<Record> {
        queue.batch.refusals.into_values().flatten().collect()
    }

    #[test]
    fn a_flood_of_refusals_is_counted_in_few_records() {
        let flood =
            (0..50_000).map(|at| refused(at, "flood", if at % 5 == 0 { "bytes" } else { "ops" }));
        let records = refusals(queue_of(flood.chain([refused(50_000, "quiet", "ops")])));
        assert_eq!(records.len(), REFUSALS_PER_ACCOUNT + 1);
        let by_bytes =
            records.iter().filter(|record| record.refused().unwrap().reason() == "bytes");
        assert_eq!(by_bytes.map(|record| record.count).sum::<u64>(), 10_000);
        assert_eq!((calls_of(&records, "flood"), calls_of(&records, "quiet")), (50_000, 1));
    }

    #[test]
    fn floods_from_many_accounts_and_addresses_leave_room_for_anothers_refusal() {
        let accounts = (0..50_000).map(|at| refused(at, &(at % 500).to_string(), "ops"));
        let addresses = (0..50_000).map(|n| from_address(n, refused(0, "a", "ops")));
        let queue = queue_of(accounts.chain(addresses).chain([refused(0, "quiet", "ops")]));
        assert_eq!(queue.dropped, 50_000);
        let records = refusals(queue);
        assert_eq!((calls_of(&records, "7"), calls_of(&records, "quiet")), (100, 1));
    }

    #[test]
    fn a_flood_of_refunds_pushes_out_no_call_that_was_spent() {
        let flood =
            (1..=2 * MAX_CALLS as u64).flat_map(|at| [admitted(at, "a"), refunded(at, "a")]);
        let Queue { batch, dropped, .. } =
            queue_of([admitted(0, "quiet")].into_iter().chain(flood));
        assert!(batch.calls.iter().eq([&admitted(0, "quiet")]));
        assert_eq!((batch.refunds.len(), batch.withdrawn.len(), dropped), (1, 0, 0));
    }

    #[test]
    fn it_holds_fewer_calls_when_they_are_large() {
        let names = (0..200).map(|n| format!("{n:0>317}"));
        let call = names.fold(Call::new("applyWrites"), |call, name| call.with_collection(name, 1));
        let records =
            (0..400).flat_map(|at| [admitted(at, "a"), refused(at, &at.to_string(), "ops")]);
        let queue = queue_of(records.map(|record| Record { call: call.clone(), ..record }));
        assert_eq!((queue.batch.calls.iter().len(), queue.batch.refusals.len()), (366, 74));
    }

    #[test]
    fn a_queue_that_is_never_written_stays_bounded_and_counts_what_it_drops() {
        let calls = (0..MAX_CALLS as u64 + 7).map(|at| admitted(at, "a"));
        let refusals = (0..MAX_UNCHARGED + 5).map(|n| refused(0, &n.to_string(), "ops"));
        let Queue { batch, dropped, .. } = queue_of(calls.chain(refusals));
        assert_eq!((batch.calls.iter().len(), batch.refusals.len()), (MAX_CALLS, MAX_UNCHARGED));
        assert_eq!((batch.calls.iter().next().unwrap().at, dropped), (7, 7 + 5));
    }
}
