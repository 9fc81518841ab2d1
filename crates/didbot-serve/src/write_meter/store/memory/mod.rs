//! The store in this process's memory. A decision is made under the lock of its account's entry.

mod receipt;

mod entry;

mod counter;

mod bucket;

use std::sync::Arc;

use didbot_budget::{Cost, Figures, Micros, NAMED, Policy, Rate};
use smallvec::SmallVec;

pub(super) use self::receipt::Receipt;
use self::{
    counter::{Mark, Open, Step},
    entry::{Common, Counters, Entry},
    receipt::{Item, Reserved},
};
use super::level::Level;
use crate::write_meter::{
    charge::{Charge, Payer},
    clock::Clock,
    refusal::Exceeded,
    table::{Key, Secret, Table},
};

pub(super) struct Memory {
    table: Table<Entry>,
    common: Arc<Common>,
    pub(super) secret: Secret,
    #[cfg_attr(not(feature = "redis"), expect(dead_code, reason = "only a fallback asks for it"))]
    pub(super) clock: Clock,
}

impl Memory {
    pub(super) fn new(policy: &Policy, secret: Secret, clock: Clock) -> Self {
        let common = Arc::new(Common::new(policy));
        Self { table: Table::new(common.clone(), &clock), common, secret, clock }
    }

    /// Spends `cost` if ops and bytes have a packed form and can pay. `None` means nothing was done.
    #[inline(always)]
    pub(super) fn reserve_packed(
        &self,
        key: Key,
        rates: &[Rate; NAMED],
        cost: Cost,
    ) -> Option<Receipt> {
        let (buckets, at) = self.table.update(key, |entry, now| match entry {
            Entry::Packed(packed) => {
                *packed = packed.after(&self.common, rates, cost, now)?;
                Some((*packed, now))
            }
            Entry::Unpacked(counters) => Some((counters.pay(&self.common, rates, cost, now)?, now)),
        })?;
        Some(self.receipt(key, at, Reserved::Packed { buckets, cost }))
    }

    pub(super) fn reserve(
        &self,
        payer: &Payer<'_>,
        charges: &[Charge<'_>],
    ) -> Result<Receipt, Exceeded> {
        self.table.update(payer.key, |entry, now| {
            if let Some(exceeded) = self.packed_refusal(entry, charges, now) {
                return Err(exceeded);
            }
            self.common.step(entry, now, has_shared(charges), |counters, step| {
                match self.longest_wait(payer, counters, charges, step) {
                    Some(exceeded) => Err(exceeded),
                    None => {
                        Ok(self.spend(payer, counters, charges, step, |open, n| open.charge(n)))
                    }
                }
            })
        })
    }

    /// Spends `charges` whether or not they fit. No bucket ends up more than `bursts` short of full.
    pub(super) fn force(&self, payer: &Payer<'_>, charges: &[Charge<'_>], bursts: u128) -> Receipt {
        self.table.update(payer.key, |entry, now| {
            self.common.step(entry, now, has_shared(charges), |counters, step| {
                self.spend(payer, counters, charges, step, |open, amount| {
                    open.force(amount, bursts)
                })
            })
        })
    }

    pub(super) fn check(&self, payer: &Payer<'_>, charges: &[Charge<'_>]) -> Option<Exceeded> {
        self.read(payer, charges, |counters, step| {
            self.longest_wait(payer, counters, charges, step)
        })
    }

    pub(super) fn look(&self, payer: &Payer<'_>, charges: &[Charge<'_>]) -> Vec<u64> {
        self.read(payer, charges, |counters, step| {
            charges.iter().map(|charge| self.level(counters, charge, step).remaining()).collect()
        })
    }

    pub(super) fn reset(&self, payer: &Payer<'_>) {
        self.read(payer, &[], |counters, _| counters.reset());
    }

    pub(super) fn has_room_for_address(&self, key: Key, max: usize) -> bool {
        self.table.has_room_for_address(key, max)
    }

    pub(super) fn accounts(&self) -> usize {
        self.table.len()
    }

    /// How a packed account refuses ops and bytes alone. Unpacking it to find out would allocate.
    fn packed_refusal(
        &self,
        entry: &Entry,
        charges: &[Charge<'_>],
        now: Micros,
    ) -> Option<Exceeded> {
        let Entry::Packed(packed) = entry else { return None };
        let rates = packed.rates(&self.common).map(Figures::Bucket);
        let is_packed =
            |charge: &Charge<'_>| rates.get(charge.limit.index) == Some(&charge.figures);
        let exceeded = charges.iter().filter_map(|&Charge { limit, amount, .. }| {
            packed.level(&self.common, limit.index, now).exceeded(limit, amount)
        });
        charges.iter().all(is_packed).then(|| Exceeded::longest(exceeded))?
    }

    /// Hands `look` the payer's counters, but makes no entry for it.
    fn read<R>(
        &self,
        payer: &Payer<'_>,
        charges: &[Charge<'_>],
        look: impl FnOnce(&mut Counters, &mut Step<'_>) -> R,
    ) -> R {
        let step = |entry: &mut Entry, now| self.common.step(entry, now, has_shared(charges), look);
        self.table.part(payer.key).read(payer.key, step)
    }

    fn spend(
        &self,
        payer: &Payer<'_>,
        counters: &mut Counters,
        charges: &[Charge<'_>],
        step: &mut Step<'_>,
        spend: impl Fn(&mut Open<'_, '_>, u64) -> Mark,
    ) -> Receipt {
        let items = charges.iter().map(|charge @ &Charge { limit, figures, amount, .. }| {
            let scope = self.scope_key(charge);
            let (mark, level) = counters.update(limit, figures, scope, step, |counter| {
                (spend(counter, amount), counter.level(0))
            });
            Item { limit: limit.clone(), figures, scope, amount, mark, level }
        });
        let items = items.collect();
        self.receipt(payer.key, step.now, Reserved::Items { items, resets: counters.resets })
    }

    #[inline]
    fn receipt(&self, key: Key, at: Micros, reserved: Reserved) -> Receipt {
        Receipt { part: self.table.part(key).clone(), key, at, reserved }
    }

    /// The limit with the longest wait, among those that cannot pay.
    fn longest_wait(
        &self,
        payer: &Payer<'_>,
        counters: &mut Counters,
        charges: &[Charge<'_>],
        step: &mut Step<'_>,
    ) -> Option<Exceeded> {
        let mut keys: SmallVec<[Key; 4]> =
            charges.iter().filter_map(|charge| self.scope_key(charge)).collect();
        keys.sort_unstable();
        keys.dedup();
        let (max_scopes, now) = (payer.policy.max_scopes(), step.now);
        let no_room = counters.scopes.make_room(&keys, max_scopes, now).err();
        let limits = charges.iter().filter_map(|charge| {
            self.level(counters, charge, step).exceeded(charge.limit, charge.amount)
        });
        Exceeded::longest(
            limits.chain(no_room.map(|idle_at| Exceeded::scopes(max_scopes, idle_at, now))),
        )
    }

    fn level(&self, counters: &mut Counters, charge: &Charge<'_>, step: &mut Step<'_>) -> Level {
        let scope = self.scope_key(charge);
        counters.update(charge.limit, charge.figures, scope, step, |counter| {
            counter.level(charge.amount)
        })
    }

    pub(super) fn scope_key(&self, charge: &Charge<'_>) -> Option<Key> {
        charge.scope.map(|(name, value)| self.secret.scope(name, value))
    }
}

/// What it takes to stand in for a remote store.
#[cfg(feature = "redis")]
impl Memory {
    pub(super) fn level_of(
        &self,
        key: Key,
        limit: &didbot_budget::Limit,
        figures: Figures,
        scope: Option<Key>,
    ) -> Level {
        self.table.part(key).read(key, |entry, now| {
            self.common.step(entry, now, limit.is_shared, |counters, step| {
                let figures = counters.figures_in_use(limit, scope, step).unwrap_or(figures);
                counters.update(limit, figures, scope, step, |counter| counter.level(0))
            })
        })
    }

    /// Leaves a counter with no more than it has at `level`.
    pub(super) fn raise(
        &self,
        key: Key,
        limit: &didbot_budget::Limit,
        figures: Figures,
        scope: Option<Key>,
        level: Level,
    ) {
        self.table.update(key, |entry, now| {
            self.common.step(entry, now, limit.is_shared, |counters, step| {
                counters.update(limit, figures, scope, step, |counter| counter.raise(level));
            });
        });
    }
}

fn has_shared(charges: &[Charge<'_>]) -> bool {
    charges.iter().any(|charge| charge.limit.is_shared)
}
