//! Who wrote what in the last hour and the last day, in bounded memory.
//!
//! The status page reads this and not the journal, so it is as quick with any number of calls, and
//! it works while the disk does not.

use std::{
    collections::{BTreeMap, HashMap},
    num::NonZeroUsize,
    sync::Arc,
};

use didbot_budget::{Cost, DAY, HOUR, Micros, Policy, SECOND, Unit};
use didbot_serve::write_meter::{Account, Call};
use lru::LruCache;
use parking_lot::Mutex;

use crate::journal::{Record, recorder::Observer};

const ACCOUNTS_PER_SLOT: usize = 2_048;
const COLLECTIONS_PER_ROUTE: usize = 256;
const REFUSED_ACCOUNTS: NonZeroUsize = NonZeroUsize::new(10_000).expect("it is not 0");

pub(crate) struct History(Mutex<Inner>);

struct Inner {
    hour: Period,
    day: Period,
    /// An account's latest refusal for each reason. Its `count` is that of all for that reason.
    refusals: LruCache<Account, Vec<Record>>,
}

/// The last hour in minutes, or the last day in hours.
#[derive(Clone)]
pub(crate) struct Period {
    slot_length: Micros,
    slot_count: u64,
    /// By number. A slot without writes has no entry. `Arc` makes a copy for the page cheap.
    slots: BTreeMap<u64, Arc<Slot>>,
}

#[derive(Clone, Default)]
pub(crate) struct Slot {
    pub(crate) admitted: Traffic,
    pub(crate) refused: Traffic,
    pub(crate) unidentified: u64,
    accounts: HashMap<Account, Usage>,
}

/// Calls, summed by route.
#[derive(Clone, Default)]
pub(crate) struct Traffic(BTreeMap<String, RouteTraffic>);

#[derive(Clone, Default)]
struct RouteTraffic {
    calls: u64,
    cost: Cost,
    collections: BTreeMap<String, u32>,
}

/// One account's calls.
#[derive(Clone, Debug, Default, PartialEq)]
pub(crate) struct Usage {
    /// Of the calls that went through. In shadow mode that is all of them.
    pub(crate) cost: Cost,
    /// How often it was refused, for each reason.
    pub(crate) refusals: Vec<(Box<str>, u64)>,
}

impl History {
    pub(crate) fn new() -> Self {
        let period = |slot_length, slot_count| Period { slot_length, slot_count, slots: [].into() };
        let (hour, day) = (period(60 * SECOND, 60), period(HOUR, 24));
        Self(Mutex::new(Inner { hour, day, refusals: LruCache::sparse(REFUSED_ACCOUNTS) }))
    }

    /// The last hour and the last day.
    pub(crate) fn periods(&self) -> [Period; 2] {
        let inner = self.0.lock();
        [inner.hour.clone(), inner.day.clone()]
    }

    /// The account's latest refusal for each reason, oldest first, with the count for that reason.
    pub(crate) fn refusals_of(&self, account: &Account) -> Vec<Record> {
        self.0.lock().refusals.peek(account).cloned().unwrap_or_default()
    }
}

impl Observer for History {
    fn add(&self, record: &Record) {
        self.add_past(record, record.at);
    }

    /// Adds a record to the periods that still hold it at the moment `now`.
    fn add_past(&self, record: &Record, now: Micros) {
        let Inner { hour, day, refusals } = &mut *self.0.lock();
        for (period, length) in [(hour, HOUR), (day, DAY)] {
            if now.saturating_sub(record.at) < length {
                period.slot(record.at).add(record);
            }
        }
        let Some(new) = record.refused() else { return };
        let latest = refusals.get_or_insert_mut_ref(&record.account, Vec::new);
        let is_alike = |it: &mut Record| it.refused().is_some_and(|it| it.reason() == new.reason());
        let earlier: u64 = latest.extract_if(.., is_alike).map(|it| it.count).sum();
        let call = Call::new(record.call.name()).with_bytes(record.call.bytes());
        let call = call.with_ops(record.call.ops().unwrap_or(1));
        latest.push(Record { call, count: record.count + earlier, ..record.clone() });
    }

    fn add_unidentified(&self, at: Micros, count: u64) {
        let Inner { hour, day, .. } = &mut *self.0.lock();
        hour.slot(at).unidentified += count;
        day.slot(at).unidentified += count;
    }
}

impl Period {
    fn slot(&mut self, at: Micros) -> &mut Slot {
        let number = at / self.slot_length;
        if !self.slots.contains_key(&number) {
            self.slots.retain(|&other, _| other + self.slot_count > number);
        }
        Arc::make_mut(self.slots.entry(number).or_default())
    }

    /// Every slot of the period that ends `now`, oldest first.
    pub(crate) fn slots(&self, now: Micros) -> impl DoubleEndedIterator<Item = Option<&Slot>> {
        let slot = move |age| self.slots.get(&(now / self.slot_length).checked_sub(age)?);
        (0..self.slot_count).rev().map(move |age| slot(age).map(|it| &**it))
    }

    /// What each account did in the period that ends `now`.
    pub(crate) fn accounts(&self, now: Micros) -> HashMap<&Account, Usage> {
        let mut accounts = HashMap::<_, Usage>::new();
        for (account, usage) in self.slots(now).flatten().flat_map(|slot| &slot.accounts) {
            let total = accounts.entry(account).or_default();
            add_cost(&mut total.cost, usage.cost, 1);
            usage.refusals.iter().for_each(|(reason, count)| total.refuse(reason, *count));
        }
        accounts
    }
}

impl Slot {
    pub(crate) fn accounts(&self) -> impl Iterator<Item = &Account> {
        self.accounts.keys()
    }

    fn add(&mut self, record: &Record) {
        if self.accounts.len() >= ACCOUNTS_PER_SLOT && !self.accounts.contains_key(&record.account)
        {
            self.forget_the_lighter_half();
        }
        let usage = self.accounts.entry(record.account.clone()).or_default();
        let cost = Cost { ops: record.call.ops().unwrap_or(1).into(), bytes: record.call.bytes() };
        if record.refused().is_none_or(|refused| !refused.is_enforced) {
            add_cost(&mut usage.cost, cost, record.count);
        }
        if let Some(refused) = record.refused() {
            usage.refuse(refused.reason(), record.count);
            self.refused.add(&record.call, cost, record.count);
        } else {
            self.admitted.add(&record.call, cost, record.count);
        }
    }

    /// The heavy accounts stay, and no count is ever too high.
    fn forget_the_lighter_half(&mut self) {
        let weight = |usage: &Usage| {
            usage.cost.ops.saturating_add(usage.cost.bytes / 1024 + usage.refused())
        };
        let mut accounts = Vec::from_iter(self.accounts.drain());
        let half = accounts.len() / 2;
        accounts.select_nth_unstable_by_key(half, |(_, usage)| weight(usage));
        self.accounts.extend(accounts.drain(half..));
    }
}

impl Traffic {
    fn add(&mut self, call: &Call, cost: Cost, count: u64) {
        let route = match self.0.get_mut(call.name()) {
            Some(route) => route,
            None => self.0.entry(call.name().into()).or_default(),
        };
        route.calls += count;
        add_cost(&mut route.cost, cost, count);
        for (name, ops) in call.collections() {
            let ops = ops.saturating_mul(count.try_into().unwrap_or(u32::MAX));
            if let Some(total) = route.collections.get_mut(name) {
                *total = total.saturating_add(ops);
            } else if route.collections.len() < COLLECTIONS_PER_ROUTE {
                route.collections.insert(name.into(), ops);
            }
        }
    }

    pub(crate) fn calls(&self) -> u64 {
        self.0.values().map(|route| route.calls).sum()
    }

    /// What these calls cost of the limit at this place in `policy.limits()`.
    pub(crate) fn amount(&self, policy: &Policy, index: usize) -> u64 {
        let limit = &policy.limits()[index];
        let of_route = |(name, traffic): (&String, &RouteTraffic)| {
            let &(_, weight) = policy.route(name).limits.iter().find(|(it, _)| *it == index)?;
            let all = traffic.collections.iter();
            let call = all.fold(Call::new(name), |call, (it, ops)| call.with_collection(it, *ops));
            let times = if limit.unit == Unit::Calls { traffic.calls } else { 1 };
            Some(limit.amount(weight, &call, traffic.cost).saturating_mul(times))
        };
        self.0.iter().filter_map(of_route).fold(0, u64::saturating_add)
    }
}

impl Usage {
    fn refuse(&mut self, reason: &str, count: u64) {
        match self.refusals.iter_mut().find(|(it, _)| **it == *reason) {
            Some((_, total)) => *total += count,
            None => self.refusals.push((reason.into(), count)),
        }
    }

    pub(crate) fn refused(&self) -> u64 {
        self.refusals.iter().map(|(_, count)| count).sum()
    }
}

/// It saturates, because a refused call can claim any size.
fn add_cost(total: &mut Cost, cost: Cost, times: u64) {
    total.ops = total.ops.saturating_add(cost.ops.saturating_mul(times));
    total.bytes = total.bytes.saturating_add(cost.bytes.saturating_mul(times));
}

#[cfg(test)]
mod tests {
    use didbot_serve::write_meter::Config;

    use super::*;
    use crate::journal::tests::{admitted, refused};

    const START: Micros = 1_000 * DAY;

    fn totals(period: &Period, now: Micros) -> Vec<[u64; 3]> {
        let total = |it: &Slot| [it.admitted.calls(), it.refused.calls(), it.unidentified];
        period.slots(now).map(|slot| slot.map(total).unwrap_or_default()).collect()
    }

    #[test]
    fn a_write_moves_back_a_place_each_minute_and_leaves_the_hour_and_then_the_day() {
        let history = History::new();
        history.add(&admitted(START, "a"));
        history.add(&refused(START, "a", "ops"));
        let late = START + HOUR - 1;
        history.add_unidentified(late, 1);

        let [hour, day] = history.periods();
        assert_eq!((totals(&hour, late)[0], totals(&hour, late)[59]), ([1, 1, 0], [0, 0, 1]));
        assert_eq!((hour.accounts(late).len(), hour.accounts(late + 1).len()), (1, 0));
        assert_eq!(totals(&day, START + DAY - 1)[0], [1, 1, 1]);
        assert!(day.accounts(START + DAY).is_empty());

        history.add(&admitted(late + 1, "a"));
        assert_eq!(history.periods()[0].slots.len(), 2);
    }

    #[test]
    fn a_crowd_of_refused_accounts_neither_grows_the_list_nor_hides_the_heaviest() {
        let history = History::new();
        for n in 0..20_000 {
            history.add(&refused(START, &n.to_string(), "ops"));
            if n >= 15_000 && n % 10 == 0 {
                history.add(&refused(START, "heavy", "ops"));
            }
        }
        let [hour, _] = history.periods();
        let accounts = hour.accounts(START);
        assert!(accounts.len() <= ACCOUNTS_PER_SLOT);
        assert_eq!(accounts[&"heavy".parse::<Account>().unwrap()].refused(), 500);
    }

    #[test]
    fn an_account_has_written_what_shadow_mode_let_through() {
        let (history, mut shadow) = (History::new(), refused(START, "a", "ops"));
        if let Some(refused) = &mut shadow.refusal {
            (refused.is_enforced, shadow.count) = (false, 5);
        }
        [admitted(START, "a"), refused(START, "a", "ops"), shadow]
            .iter()
            .for_each(|it| history.add(it));
        let usage = history.periods()[0].accounts(START).into_values().next().unwrap();
        assert_eq!((usage.cost, usage.refused()), (Cost { ops: 6, bytes: 1_800 }, 6));
    }

    #[test]
    fn the_latest_refusal_for_each_reason_outlasts_the_day() {
        let history = History::new();
        for (at, limit) in [(1, "ops"), (2, "bytes"), (3, "ops")] {
            history.add_past(&refused(at, "a", limit), START);
        }
        let latest = history.refusals_of(&"a".parse().unwrap());
        assert_eq!(Vec::from_iter(latest.iter().map(|it| (it.at, it.count))), [(2, 1), (3, 2)]);
        assert!(history.periods()[1].slots.is_empty());
    }

    #[test]
    fn traffic_is_counted_as_a_shared_bucket_counts_it() {
        let config = "[buckets.relay]\nshared = true\nunit = 'calls'\nper_hour = 9\nburst = 9
                      routes = ['createRecord', 'putRecord']\nweights = { putRecord = 3 }";
        let policy = config.parse::<Config>().unwrap().policy().unwrap();
        let mut traffic = Traffic::default();
        for (route, count) in [("createRecord", 1), ("putRecord", 2), ("uploadBlob", 50)] {
            traffic.add(&Call::new(route), Cost { ops: 1, bytes: 9 }, count);
        }
        assert_eq!((traffic.calls(), traffic.amount(&policy, didbot_budget::NAMED)), (53, 7));
    }
}
