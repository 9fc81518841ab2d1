//! Who wrote what in the last hour and the last day, in bounded memory.
//!
//! The status page reads this and not the journal, so it is as quick with any number of calls, and
//! it works while the disk does not.

use std::{
    collections::{BTreeMap, HashMap, HashSet},
    num::NonZeroUsize,
    sync::Arc,
};

use didbot_budget::{Cost, DAY, HOUR, Limit, Micros, Policy, SECOND, Unit};
use didbot_serve::write_meter::{Account, Call};
use lru::LruCache;
use parking_lot::Mutex;

use crate::journal::{Record, Refused, recorder::Observer};

const ACCOUNTS: Bounds = Bounds::new(2_048, 10_000);
const ADDRESSES: Bounds = Bounds::new(256, 1_000);
const COLLECTIONS_PER_ROUTE: usize = 256;

/// Anyone can make up addresses, so they are kept apart, where they cannot push out an account.
pub(crate) struct History {
    accounts: Mutex<Ledger>,
    addresses: Mutex<Ledger>,
}

struct Bounds {
    payers_per_slot: usize,
    refused_payers: NonZeroUsize,
}

struct Ledger {
    periods: Periods,
    /// A payer's latest refusal for each reason. Its `count` is that of all for that reason.
    refusals: LruCache<Account, Vec<Record>>,
}

#[derive(Clone)]
pub(super) struct Periods {
    /// In minutes.
    pub(super) hour: Period,
    /// In hours.
    pub(super) day: Period,
}

#[derive(Clone)]
pub(super) struct Period {
    slot_length: Micros,
    slot_count: u64,
    payers_per_slot: usize,
    /// By number. A slot without calls has no entry. `Arc` makes a copy for the page cheap.
    slots: BTreeMap<u64, Arc<Slot>>,
}

#[derive(Clone, Default)]
pub(super) struct Slot {
    pub(super) all: Usage,
    pub(super) unidentified: u64,
    payers: HashMap<Account, Usage>,
}

/// Some calls, by how they ended. Each is counted once.
#[derive(Clone, Default)]
pub(super) struct Usage {
    /// Those that the meter admitted and the PDS did not turn down.
    pub(super) admitted: Traffic,
    /// How many of those had to wait first.
    pub(super) held: u64,
    /// Those that the meter admitted, and that ended in an error.
    pub(super) failed: u64,
    pub(super) refusals: Vec<Refusals>,
}

/// The calls that were refused for one reason, in one mode.
#[derive(Clone)]
pub(super) struct Refusals {
    pub(super) reason: Box<str>,
    /// If not, shadow mode let them through.
    pub(super) is_enforced: bool,
    pub(super) traffic: Traffic,
}

/// Calls, summed by route.
#[derive(Clone, Default)]
pub(super) struct Traffic(Vec<RouteTraffic>);

#[derive(Clone, Default)]
struct RouteTraffic {
    route: Box<str>,
    calls: u64,
    cost: Cost,
    /// They are kept only for a whole slot, not for each payer.
    collections: BTreeMap<Box<str>, u32>,
}

impl Bounds {
    const fn new(payers_per_slot: usize, refused_payers: usize) -> Self {
        let refused_payers = NonZeroUsize::new(refused_payers).expect("it is not 0");
        Self { payers_per_slot, refused_payers }
    }
}

impl History {
    pub(crate) fn new() -> Self {
        Self { accounts: Ledger::new(&ACCOUNTS).into(), addresses: Ledger::new(&ADDRESSES).into() }
    }

    fn ledger_of(&self, payer: &Account) -> &Mutex<Ledger> {
        if payer.address().is_some() { &self.addresses } else { &self.accounts }
    }

    pub(super) fn accounts(&self) -> Periods {
        self.accounts.lock().periods.clone()
    }

    pub(super) fn addresses(&self) -> Periods {
        self.addresses.lock().periods.clone()
    }

    /// The periods that have `payer`'s calls.
    pub(super) fn periods_of(&self, payer: &Account) -> Periods {
        self.ledger_of(payer).lock().periods.clone()
    }

    /// The payer's latest refusal for each reason, oldest first, with the count for that reason.
    pub(super) fn refusals_of(&self, payer: &Account) -> Vec<Record> {
        self.ledger_of(payer).lock().refusals.peek(payer).cloned().unwrap_or_default()
    }

    /// Every account and address that it knows of.
    pub(super) fn payers(&self, now: Micros) -> HashSet<Account> {
        let mut payers = HashSet::new();
        for ledger in [&self.accounts, &self.addresses] {
            payers.extend(ledger.lock().refusals.iter().map(|(payer, _)| payer.clone()));
            let day = ledger.lock().periods.day.clone();
            payers.extend(day.slots(now).flatten().flat_map(|slot| slot.payers.keys()).cloned());
        }
        payers
    }
}

impl Observer for History {
    fn add(&self, record: &Record) {
        self.add_past(record, record.at);
    }

    fn add_past(&self, record: &Record, now: Micros) {
        let Ledger { periods, refusals } = &mut *self.ledger_of(&record.account).lock();
        for (period, length) in [(&mut periods.hour, HOUR), (&mut periods.day, DAY)] {
            if now.saturating_sub(record.at) < length {
                period.add(record);
            }
        }
        let Some(new) = record.refused() else { return };
        let latest = refusals.get_or_insert_mut_ref(&record.account, Vec::new);
        let is_alike =
            |old: &Refused| (old.reason(), old.is_enforced) == (new.reason(), new.is_enforced);
        let earlier = latest.extract_if(.., |old| old.refused().is_some_and(is_alike));
        let count = record.count + earlier.map(|old| old.count).sum::<u64>();
        // Its collections and scopes can be large.
        let call = Call::new(record.call.name()).with_bytes(record.call.bytes());
        let call = call.with_ops(record.call.ops().unwrap_or(1));
        let kept = Record::new(record.at, record.account.clone(), call);
        latest.push(Record {
            refusal: record.refusal.clone(),
            is_charged: record.is_charged,
            count,
            ..kept
        });
    }

    fn add_unidentified(&self, at: Micros, count: u64) {
        let Periods { hour, day } = &mut self.accounts.lock().periods;
        hour.slot(at).unidentified += count;
        day.slot(at).unidentified += count;
    }
}

impl Ledger {
    fn new(&Bounds { payers_per_slot, refused_payers }: &Bounds) -> Self {
        let period = |slot_length, slot_count| Period {
            slot_length,
            slot_count,
            payers_per_slot,
            slots: BTreeMap::new(),
        };
        let periods = Periods { hour: period(60 * SECOND, 60), day: period(HOUR, 24) };
        Self { periods, refusals: LruCache::sparse(refused_payers) }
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

    fn add(&mut self, record: &Record) {
        let most_payers = self.payers_per_slot;
        let slot = self.slot(record.at);
        slot.all.add(record, COLLECTIONS_PER_ROUTE);
        if let Some(usage) = slot.payers.get_mut(&record.account) {
            return usage.add(record, 0);
        }
        if slot.payers.len() >= most_payers {
            slot.forget_the_lighter_half();
        }
        slot.payers.entry(record.account.clone()).or_default().add(record, 0);
    }

    /// Every slot of the period that ends `now`, oldest first.
    pub(super) fn slots(&self, now: Micros) -> impl DoubleEndedIterator<Item = Option<&Slot>> {
        let slot = move |age| self.slots.get(&(now / self.slot_length).checked_sub(age)?);
        (0..self.slot_count).rev().map(move |age| slot(age).map(Arc::as_ref))
    }

    /// What each payer did in the last `count` slots.
    pub(super) fn latest(
        &self,
        count: usize,
        now: Micros,
    ) -> impl Iterator<Item = (&Account, &Usage)> {
        self.slots(now).rev().take(count).flatten().flat_map(|slot| &slot.payers)
    }

    /// What each payer did in the period that ends `now`.
    pub(super) fn by_payer(&self, now: Micros) -> HashMap<&Account, Usage> {
        let mut payers = HashMap::<_, Usage>::new();
        for (payer, usage) in self.latest(usize::MAX, now) {
            payers.entry(payer).or_default().merge(usage);
        }
        payers
    }

    /// What one payer did in the period that ends `now`.
    pub(super) fn of(&self, payer: &Account, now: Micros) -> Usage {
        let mut total = Usage::default();
        let usages = self.slots(now).flatten().filter_map(|slot| slot.payers.get(payer));
        usages.for_each(|usage| total.merge(usage));
        total
    }
}

impl Slot {
    /// The heavy payers stay, and no count is ever too high.
    fn forget_the_lighter_half(&mut self) {
        let weight = |usage: &Usage| {
            let Cost { ops, bytes } = usage.written();
            ops.saturating_add(bytes / 1024 + usage.failed + usage.all_refused())
        };
        let mut payers = Vec::from_iter(self.payers.drain());
        let half = payers.len() / 2;
        payers.select_nth_unstable_by_key(half, |(_, usage)| weight(usage));
        self.payers.extend(payers.drain(half..));
    }
}

impl Usage {
    fn add(&mut self, record: &Record, most_collections: usize) {
        let traffic = match record.refused() {
            Some(refused) => self.refused_for(refused.reason(), refused.is_enforced),
            None if record.has_failed() => return self.failed += record.count,
            None => {
                self.held += if record.held > 0 { record.count } else { 0 };
                &mut self.admitted
            }
        };
        traffic.add(&record.call, record.count, most_collections);
    }

    fn merge(&mut self, other: &Self) {
        self.admitted.merge(&other.admitted);
        self.held += other.held;
        self.failed += other.failed;
        for Refusals { reason, is_enforced, traffic } in &other.refusals {
            self.refused_for(reason, *is_enforced).merge(traffic);
        }
    }

    fn refused_for(&mut self, reason: &str, is_enforced: bool) -> &mut Traffic {
        let is_alike = |old: &Refusals| (&*old.reason, old.is_enforced) == (reason, is_enforced);
        let new = || Refusals { reason: reason.into(), is_enforced, traffic: Traffic::default() };
        &mut find_or_push(&mut self.refusals, is_alike, new).traffic
    }

    /// The calls that were refused, or with `false` those that shadow mode let through.
    pub(super) fn refused(&self, is_enforced: bool) -> u64 {
        let refusals = self.refusals.iter().filter(|refusals| refusals.is_enforced == is_enforced);
        refusals.map(|refusals| refusals.traffic.calls()).sum()
    }

    pub(super) fn all_refused(&self) -> u64 {
        self.refused(true) + self.refused(false)
    }

    /// The calls that `limit` refused, in that mode.
    pub(super) fn refused_by(&self, limit: &Limit, is_enforced: bool) -> Option<&Traffic> {
        let is_its =
            |old: &&Refusals| (&*old.reason, old.is_enforced) == (&*limit.name, is_enforced);
        self.refusals.iter().find(is_its).map(|refusals| &refusals.traffic)
    }

    /// What was admitted, and what shadow mode let through.
    pub(super) fn written(&self) -> Cost {
        let in_shadow = self.refusals.iter().filter(|refusals| !refusals.is_enforced);
        let traffic = in_shadow.map(|refusals| &refusals.traffic).chain([&self.admitted]);
        let mut total = Cost::default();
        traffic
            .flat_map(|traffic| &traffic.0)
            .for_each(|route| add_cost(&mut total, route.cost, 1));
        total
    }
}

impl Traffic {
    fn route(&mut self, name: &str) -> &mut RouteTraffic {
        let new = || RouteTraffic { route: name.into(), ..RouteTraffic::default() };
        find_or_push(&mut self.0, |old| *old.route == *name, new)
    }

    fn add(&mut self, call: &Call, count: u64, most_collections: usize) {
        let route = self.route(call.name());
        route.calls += count;
        let cost = Cost { ops: call.ops().unwrap_or(1).into(), bytes: call.bytes() };
        add_cost(&mut route.cost, cost, count);
        for (name, ops) in call.collections() {
            let ops = ops.saturating_mul(count.try_into().unwrap_or(u32::MAX));
            if let Some(total) = route.collections.get_mut(name) {
                *total = total.saturating_add(ops);
            } else if route.collections.len() < most_collections {
                route.collections.insert(name.into(), ops);
            }
        }
    }

    /// It is for one payer's traffic, which has no collections.
    fn merge(&mut self, other: &Self) {
        for more in &other.0 {
            let route = self.route(&more.route);
            route.calls += more.calls;
            add_cost(&mut route.cost, more.cost, 1);
        }
    }

    pub(super) fn calls(&self) -> u64 {
        self.0.iter().map(|route| route.calls).sum()
    }

    /// What these calls cost of `limit`.
    pub(super) fn amount(&self, limit: &Limit, policy: &Policy) -> u64 {
        let of_route = |traffic: &RouteTraffic| {
            let weight = policy.route(&traffic.route).weight(limit)?;
            let collections = traffic.collections.iter();
            let call = collections.fold(Call::new(&traffic.route), |call, (name, ops)| {
                call.with_collection(name, *ops)
            });
            let times = if limit.unit == Unit::Calls { traffic.calls } else { 1 };
            Some(limit.amount(weight, &call, traffic.cost).saturating_mul(times))
        };
        self.0.iter().filter_map(of_route).fold(0, u64::saturating_add)
    }
}

/// Most of these lists have one item, and there are many, so none is given room to grow.
fn find_or_push<T>(
    list: &mut Vec<T>,
    is_it: impl Fn(&T) -> bool,
    new: impl FnOnce() -> T,
) -> &mut T {
    let index = list.iter().position(is_it).unwrap_or_else(|| {
        list.reserve_exact(1);
        list.push(new());
        list.len() - 1
    });
    &mut list[index]
}

/// It saturates, because a refused call can claim any size.
fn add_cost(total: &mut Cost, cost: Cost, times: u64) {
    total.ops = total.ops.saturating_add(cost.ops.saturating_mul(times));
    total.bytes = total.bytes.saturating_add(cost.bytes.saturating_mul(times));
}

#[cfg(test)]
mod tests {
    use didbot_serve::write_meter::{Config, WriteMeter};
    use http::StatusCode;

    use super::*;

    const START: Micros = 1_000 * DAY;

    fn admitted(at: Micros, account: &str) -> Record {
        Record::new(at, account.parse().unwrap(), Call::new("createRecord").with_bytes(300))
    }

    fn refused(at: Micros, account: &str, limit: &str) -> Record {
        let (error, limit) = ("RateLimitExceeded".into(), Some(limit.into()));
        let refusal = Refused { error, limit, wait: Some(SECOND), is_enforced: true };
        Record { refusal: Some(refusal.into()), ..admitted(at, account) }
    }

    fn history_of(records: impl IntoIterator<Item = Record>) -> History {
        let history = History::new();
        records.into_iter().for_each(|record| history.add(&record));
        history
    }

    fn totals(period: &Period, now: Micros) -> Vec<[u64; 3]> {
        let total =
            |slot: &Slot| [slot.all.admitted.calls(), slot.all.refused(true), slot.unidentified];
        period.slots(now).map(|slot| slot.map(total).unwrap_or_default()).collect()
    }

    #[test]
    fn a_write_moves_back_a_place_each_minute_and_leaves_the_hour_and_then_the_day() {
        let history = history_of([admitted(START, "a"), refused(START, "a", "ops")]);
        let late = START + HOUR - 1;
        history.add_unidentified(late, 1);

        let Periods { hour, day } = history.accounts();
        assert_eq!((totals(&hour, late)[0], totals(&hour, late)[59]), ([1, 1, 0], [0, 0, 1]));
        assert_eq!((hour.by_payer(late).len(), hour.by_payer(late + 1).len()), (1, 0));
        assert_eq!(totals(&day, START + DAY - 1)[0], [1, 1, 1]);
        assert!(day.by_payer(START + DAY).is_empty());

        history.add(&admitted(late + 1, "a"));
        assert_eq!(history.accounts().hour.slots.len(), 2);
    }

    #[test]
    fn a_crowd_of_refused_accounts_neither_grows_the_list_nor_hides_the_heaviest() {
        let history = history_of((0..20_000).flat_map(|n| {
            let heavy = (n >= 15_000 && n % 10 == 0).then(|| refused(START, "heavy", "ops"));
            [refused(START, &n.to_string(), "ops")].into_iter().chain(heavy)
        }));
        let hour = history.accounts().hour;
        assert!(hour.by_payer(START).len() <= ACCOUNTS.payers_per_slot);
        assert_eq!(hour.of(&"heavy".parse().unwrap(), START).refused(true), 500);
    }

    #[test]
    fn a_flood_of_addresses_takes_bounded_memory_and_pushes_out_no_account() {
        let flood = (0..30_000).map(|n: u32| {
            let account = Account::from_address(std::net::Ipv4Addr::from(n).into());
            Record { account, ..refused(START, "a", "logins") }
        });
        let history = history_of([refused(START, "a", "ops")].into_iter().chain(flood));
        let most = 1 + ADDRESSES.payers_per_slot + ADDRESSES.refused_payers.get();
        assert!(history.payers(START).len() <= most);
        assert_eq!(totals(&history.addresses().day, START)[23], [0, 30_000, 0]);
        assert_eq!(history.accounts().day.by_payer(START).len(), 1);
        assert_eq!(history.refusals_of(&"a".parse().unwrap()).len(), 1);
    }

    #[test]
    fn each_call_is_counted_as_it_ended() {
        let mut in_shadow = Record { count: 5, ..refused(START, "a", "ops") };
        in_shadow.refusal.as_mut().unwrap().is_enforced = false;
        let history = history_of([
            admitted(START, "a"),
            Record { held: SECOND, ..admitted(START, "a") },
            Record { status: Some(StatusCode::BAD_GATEWAY), held: SECOND, ..admitted(START, "a") },
            Record { is_refunded: true, count: 3, ..admitted(START, "a") },
            refused(START, "a", "ops"),
            in_shadow,
        ]);
        let usage = history.accounts().day.of(&"a".parse().unwrap(), START);
        assert_eq!([usage.admitted.calls(), usage.held, usage.failed], [2, 1, 4]);
        assert_eq!([usage.refused(true), usage.refused(false)], [1, 5]);
        assert_eq!(usage.written(), Cost { ops: 7, bytes: 2_100 });
        assert_eq!(history.refusals_of(&"a".parse().unwrap()).len(), 2);
    }

    #[test]
    fn the_latest_refusal_for_each_reason_outlasts_the_day() {
        let history = History::new();
        for (at, limit) in [(1, "ops"), (2, "bytes"), (3, "ops")] {
            history.add_past(&refused(at, "a", limit), START);
        }
        let latest = history.refusals_of(&"a".parse().unwrap());
        assert_eq!(Vec::from_iter(latest.iter().map(|old| (old.at, old.count))), [(2, 1), (3, 2)]);
        assert!(history.accounts().day.slots.is_empty());
    }

    #[test]
    fn traffic_is_counted_as_a_shared_bucket_counts_it() {
        let config = "[buckets.relay]\nshared = true\nunit = 'calls'\nper_hour = 9\nburst = 9
                      routes = ['createRecord', 'putRecord']\nweights = { putRecord = 3 }";
        let policy = WriteMeter::new(&config.parse::<Config>().unwrap()).unwrap().policy();
        let mut traffic = Traffic::default();
        for (route, count) in [("createRecord", 1), ("putRecord", 2), ("uploadBlob", 50)] {
            traffic.add(&Call::new(route), count, 0);
        }
        let relay = policy.limits().last().unwrap();
        assert_eq!((traffic.calls(), traffic.amount(relay, &policy)), (53, 7));
    }
}
