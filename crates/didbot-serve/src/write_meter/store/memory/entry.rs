//! All of one account's counters, and the packed form that nearly every account has.

use std::{
    array, mem,
    num::NonZeroU64,
    sync::{Arc, Mutex, OnceLock},
};

use didbot_budget::{BYTES, Bucket, Cost, Figures, Limit, Micros, NAMED, OPS, Policy, Rate};

use super::{
    bucket::BucketState,
    counter::{Counter, Open, SharedBuckets, Step},
};
use crate::write_meter::{
    observe,
    store::level::Level,
    sync::lock,
    table::{self, Key, Scopes},
};

/// The rates of an account's ops and bytes.
type Rates = [Rate; NAMED];

/// What all accounts have in common.
pub(super) struct Common {
    /// The limits of ops and of bytes. Only their figures differ from one policy to the next.
    pub(super) limits: [Arc<Limit>; NAMED],
    /// The first distinct rates that were met, which packed accounts name by their place. An account
    /// with any other rates is not packed, so rates from the host's code take no lasting memory.
    rates: [OnceLock<Rates>; 1 << u8::BITS],
    /// It is locked after an account's part of the table, never before.
    shared: Mutex<SharedBuckets>,
}

impl Common {
    pub(super) fn new(policy: &Policy) -> Self {
        let limits = [OPS, BYTES].map(|index| policy.limits()[index].clone());
        let rates: [OnceLock<Rates>; _] = array::from_fn(|_| OnceLock::new());
        rates[0]
            .get_or_init(|| limits.each_ref().map(|limit| limit.figures.rate().expect("a bucket")));
        Self { limits, rates, shared: Mutex::default() }
    }

    fn place_of(&self, rates: &Rates) -> Option<u8> {
        self.rates.iter().position(|place| place.get_or_init(|| *rates) == rates).map(|at| at as u8)
    }

    /// Runs one decision or settlement. It has the shared buckets only if it needs them.
    pub(super) fn step<R>(
        &self,
        entry: &mut Entry,
        now: Micros,
        needs_shared: bool,
        run: impl FnOnce(&mut Counters, &mut Step<'_>) -> R,
    ) -> R {
        let mut shared = needs_shared.then(|| lock(&self.shared));
        let mut none = SharedBuckets::new();
        let step = &mut Step { now, shared: shared.as_deref_mut().unwrap_or(&mut none) };
        match entry {
            Entry::Unpacked(counters) => run(counters, step),
            Entry::Packed(packed) => {
                let mut counters = packed.unpack(self);
                let result = run(&mut counters, step);
                *entry = counters
                    .pack(self)
                    .map_or_else(|| Entry::Unpacked(counters.into()), Entry::Packed);
                result
            }
        }
    }
}

/// An account in 24 bytes. One that has more than its ops and its bytes goes to the heap.
pub(super) enum Entry {
    Packed(Packed),
    Unpacked(Box<Counters>),
}

impl Default for Entry {
    fn default() -> Self {
        Self::Packed(Packed { low: [0; NAMED], high: NonZeroU64::MIN })
    }
}

impl table::Entry for Entry {
    type Context = Arc<Common>;

    fn sweep(&mut self, common: &Self::Context, now: Micros) -> bool {
        match self {
            Self::Packed(packed) => packed.is_idle(common, now),
            Self::Unpacked(counters) => {
                let Counters { scopes, keep_until, .. } = &mut **counters;
                scopes.sweep_values(now) && idle_at(&scopes.unscoped).max(*keep_until) <= now
            }
        }
    }

    fn counted(change: isize) {
        observe::accounts_tracked(change);
    }
}

/// The buckets of ops and bytes, if they have no history and each `full_at` fits in 80 bits.
///
/// It is three whole words, because a processor stalls on a copy of narrower fields that were just
/// written.
#[derive(Clone, Copy)]
pub(super) struct Packed {
    /// The low 64 bits of each `full_at`.
    low: [u64; NAMED],
    /// From the top: the high 16 bits of ops and of bytes, the place of their rates, and a set bit.
    /// That bit leaves 0 to mark [`Entry::Unpacked`].
    high: NonZeroU64,
}

impl Packed {
    #[inline]
    fn new([ops, bytes]: [Bucket; NAMED], place: u8) -> Option<Self> {
        let high = |bucket: Bucket| u16::try_from(bucket.full_at >> 64).ok().map(u64::from);
        let high = NonZeroU64::MIN | high(ops)? << 48 | high(bytes)? << 32 | u64::from(place) << 8;
        Some(Self { low: [ops.full_at as u64, bytes.full_at as u64], high })
    }

    #[inline]
    pub(super) fn bucket(&self, index: usize) -> Bucket {
        let high = (self.high.get() >> (48 - 16 * index)) as u16;
        Bucket { full_at: u128::from(high) << 64 | u128::from(self.low[index]) }
    }

    #[inline]
    fn place(&self) -> u8 {
        (self.high.get() >> 8) as u8
    }

    #[inline]
    pub(super) fn rates<'a>(&self, common: &'a Common) -> &'a Rates {
        common.rates[usize::from(self.place())].get().expect("only a filled place is handed out")
    }

    #[inline]
    pub(super) fn level(&self, common: &Common, index: usize, now: Micros) -> Level {
        let rate = self.rates(common)[index];
        Level::Bucket { rate, deficit: self.bucket(index).deficit(&rate, now) }
    }

    /// The buckets after paying `cost` at `rates`, if both can pay and they stay packed.
    #[inline(always)]
    pub(super) fn after(
        &self,
        common: &Common,
        rates: &Rates,
        cost: Cost,
        now: Micros,
    ) -> Option<Self> {
        let is_same = self.rates(common) == rates;
        let packed = if is_same { *self } else { self.at_other_rates(common, *rates, now)? };
        let pay = |index: usize, amount| {
            let (rate, mut bucket) = (&rates[index], packed.bucket(index));
            bucket.charge(rate, now, amount);
            (bucket.deficit(rate, now) <= rate.scaled(rate.burst)).then_some(bucket)
        };
        Self::new([pay(OPS, cost.ops)?, pay(BYTES, cost.bytes)?], packed.place())
    }

    /// Full buckets can take any rates. Others need a history to change theirs.
    #[cold]
    fn at_other_rates(&self, common: &Common, rates: Rates, now: Micros) -> Option<Self> {
        let place = self.is_idle(common, now).then(|| common.place_of(&rates))??;
        Self::new([Bucket::default(); NAMED], place)
    }

    fn is_idle(&self, common: &Common, now: Micros) -> bool {
        let rates = self.rates(common);
        [OPS, BYTES].iter().all(|&index| self.bucket(index).deficit(&rates[index], now) == 0)
    }

    fn unpack(&self, common: &Common) -> Counters {
        let mut counters = Counters::default();
        let counter = |index: usize| (common.limits[index].id, self.counter(common, index));
        counters.scopes.unscoped.extend([OPS, BYTES].map(counter));
        counters
    }

    fn counter(&self, common: &Common, index: usize) -> Counter {
        let (rate, bucket) = (self.rates(common)[index], self.bucket(index));
        Counter::Bucket(BucketState { rate, bucket, history: None })
    }
}

/// All of an account's counters.
#[derive(Default)]
pub(super) struct Counters {
    /// For the account and for each value of its scopes, the counters with their limits' ids.
    pub(super) scopes: Scopes<Vec<(u64, Counter)>>,
    /// How often it was reset. A charge from before a reset gets no refund.
    pub(super) resets: u32,
    /// Until then a charge from before the last reset may ask for a refund.
    keep_until: Micros,
}

impl Counters {
    /// Hands `change` the counter of a limit, once that has these figures. A new counter is kept
    /// only if something is spent of it.
    pub(super) fn update<R>(
        &mut self,
        limit: &Limit,
        figures: Figures,
        scope: Option<Key>,
        step: &mut Step<'_>,
        change: impl FnOnce(&mut Open<'_, '_>) -> R,
    ) -> R {
        let now = step.now;
        let change = |counter: &mut Counter| {
            counter.set_figures(figures, now);
            change(&mut Open { counter, limit, figures, step })
        };
        let known =
            self.scopes.get(scope).and_then(|all| all.iter().position(|(id, _)| *id == limit.id));
        if let Some(at) = known {
            return self.scopes.update(scope, |all| change(&mut all[at].1), |all| idle_at(all));
        }
        let mut counter = Counter::new(limit, figures);
        let result = change(&mut counter);
        if counter.idle_at() > now {
            let insert = |all: &mut Vec<_>| {
                // Most scopes have one counter, and there may be very many scopes.
                all.reserve_exact(1);
                all.push((limit.id, counter));
            };
            self.scopes.update(scope, insert, |all| idle_at(all));
        }
        result
    }

    /// Like [`Packed::after`], and keeps the result. Its other counters are left alone.
    #[inline(never)]
    pub(super) fn pay(
        &mut self,
        common: &Common,
        rates: &Rates,
        cost: Cost,
        now: Micros,
    ) -> Option<Packed> {
        let after = self.packed_buckets(common)?.after(common, rates, cost, now)?;
        for (index, (_, counter)) in self.scopes.unscoped[..NAMED].iter_mut().enumerate() {
            *counter = after.counter(common, index);
        }
        Some(after)
    }

    /// The figures at which something is spent of a bucket. They may be newer than those of a
    /// settlement or a debt, which must not bring theirs back.
    pub(super) fn figures_in_use(
        &self,
        limit: &Limit,
        scope: Option<Key>,
        step: &Step<'_>,
    ) -> Option<Figures> {
        let state = if limit.is_shared {
            &step.shared.iter().find(|(id, _)| *id == limit.id)?.1
        } else {
            match self.scopes.get(scope)?.iter().find(|(id, _)| *id == limit.id)? {
                (_, Counter::Bucket(state)) => state,
                _ => return None,
            }
        };
        (!state.is_unspent(step.now)).then_some(Figures::Bucket(state.rate))
    }

    /// Forgets all that the account has spent of its own limits.
    pub(super) fn reset(&mut self) {
        let Self { scopes, resets, keep_until } = self;
        *resets = resets.wrapping_add(1);
        *keep_until = idle_at(&scopes.unscoped).max(scopes.idle_at()).max(*keep_until);
        let mut usage = mem::take(scopes).unscoped;
        usage.retain(|(_, counter)| matches!(counter, Counter::Usage { .. }));
        scopes.unscoped = usage;
    }

    /// The packed form of counters that were just unpacked, if they still have one.
    fn pack(&self, common: &Common) -> Option<Packed> {
        let has_no_more = self.scopes.unscoped.len() == NAMED && self.scopes.idle_at() == 0;
        has_no_more.then(|| self.packed_buckets(common))?
    }

    /// Ops and bytes, if they have no history. Until a reset they are the first two counters.
    fn packed_buckets(&self, common: &Common) -> Option<Packed> {
        let [(_, Counter::Bucket(ops)), (_, Counter::Bucket(bytes)), ..] =
            &self.scopes.unscoped[..]
        else {
            return None;
        };
        if ops.history.is_some() || bytes.history.is_some() || self.resets > 0 {
            return None;
        }
        Packed::new([ops.bucket, bytes.bucket], common.place_of(&[ops.rate, bytes.rate])?)
    }
}

fn idle_at(counters: &[(u64, Counter)]) -> Micros {
    counters.iter().map(|(_, counter)| counter.idle_at()).max().unwrap_or(0)
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::write_meter::config::Config;

    fn policy() -> Policy {
        "buckets.more = { per_hour = 1, burst = 1_000 }"
            .parse::<Config>()
            .unwrap()
            .policy()
            .unwrap()
    }

    #[test]
    fn an_account_takes_40_bytes_of_its_table() {
        assert_eq!(size_of::<(Key, Entry)>(), 40);
    }

    #[test]
    fn an_account_stays_packed_until_it_spends_of_a_named_limit() {
        let (policy, mut entry) = (policy(), Entry::default());
        let mut is_packed_after = |amounts: [u64; 3]| {
            Common::new(&policy).step(&mut entry, 0, false, |counters, step| {
                for (limit, amount) in policy.limits().iter().zip(amounts) {
                    counters.update(limit, limit.figures, None, step, |open| open.charge(amount));
                }
            });
            matches!(entry, Entry::Packed(_))
        };
        assert!(is_packed_after([1, 1, 0]) && !is_packed_after([1, 1, 1]));
    }

    #[test]
    fn a_bucket_is_packed_only_if_no_bit_is_lost() {
        let repacked =
            |full_at| Some(Packed::new([Bucket { full_at }; NAMED], 0)?.bucket(BYTES).full_at);
        assert_eq!([(1 << 80) - 1, 1 << 80].map(repacked), [Some((1 << 80) - 1), None]);
    }

    #[test]
    fn only_so_many_distinct_rates_are_remembered() {
        let common = Common::new(&policy());
        let places = (1..1_000).filter_map(|n| common.place_of(&[Rate::per_hour(n, n); NAMED]));
        assert!(places.eq(1..=u8::MAX));
    }
}
