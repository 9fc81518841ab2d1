//! What memory admitted and the store has not been charged for, and how that is paid.
//!
//! A counter owes the sum of those charges, but no more than memory still has spent of it. The rest
//! has refilled meanwhile. For one process that leaves a bucket as if the store had never been down.
//!
//! Restored calls may be in the store already. So their counters are only raised to memory's level.

use std::{
    collections::{BTreeMap, btree_map::Entry},
    sync::{Arc, Mutex},
};

use didbot_budget::{Figures, NAMED, Share};
use futures_util::{StreamExt, stream};

use super::{
    script::PayerDigest,
    store::Redis,
    wire::{Item, Request, Verb},
};
use crate::write_meter::{
    charge::Identity,
    refusal::Exceeded,
    store::{level::Level, memory::Memory},
    sync::lock,
    table::Key,
};

/// The most counters in one step of the script, and the most steps that are under way at once.
const MAX_COUNTERS: usize = 16;
const MAX_STEPS: usize = 64;

pub(super) struct Debts {
    memory: Arc<Memory>,
    /// Shared buckets are owed by nobody in particular, whose key this is.
    host: Key,
    by_payer: Mutex<BTreeMap<Key, Debt>>,
}

struct Debt {
    owner: PayerDigest,
    /// Ops and bytes come first, as in a request. An item's `amount` is the sum of its charges.
    counters: BTreeMap<CounterId, Item>,
    is_restored: bool,
}

type CounterId = (usize, u64, Option<Key>);

/// No account has an empty name.
const NOBODY: Identity<'_> = Identity::Account("");

impl Debts {
    pub(super) fn new(memory: Arc<Memory>) -> Self {
        Self { host: memory.secret.payer(&NOBODY.bytes()), memory, by_payer: Mutex::default() }
    }

    /// Adds each item's `change` to what the payer with this `key` owes, or to what the host does.
    pub(super) fn add(&self, key: Key, request: &Request, is_restored: bool) {
        // An address that has no room in memory is counted there with all others.
        let is_further = request.owner.max_addresses.is_some() && !key.is_address();
        let mut by_payer = lock(&self.by_payer);
        for item in &request.items {
            let key = if item.limit.is_shared { self.host } else { key };
            let debt = by_payer.entry(key).or_insert_with(|| {
                let owner = match item.limit.is_shared {
                    true => PayerDigest::new(NOBODY),
                    false if is_further => PayerDigest::new(Identity::FurtherAddresses),
                    false => request.owner,
                };
                Debt { owner, counters: BTreeMap::new(), is_restored }
            });
            let owed = debt.counters.entry(id_of(item)).or_insert_with(|| item.unspent());
            owed.figures = item.figures;
            owed.amount = (i128::from(owed.amount) + item.change).clamp(0, u64::MAX.into()) as u64;
        }
    }

    /// Whether memory may have refused for something that the store has not been charged yet.
    pub(super) fn may_cause(&self, key: Key, exceeded: &Exceeded) -> bool {
        let by_payer = lock(&self.by_payer);
        by_payer.contains_key(&key) || (exceeded.is_shared && by_payer.contains_key(&self.host))
    }

    /// How many counters are owed for.
    pub(super) fn len(&self) -> usize {
        lock(&self.by_payer).values().map(|debt| debt.counters.len()).sum()
    }

    /// Forgets the counters that have refilled, so that a long outage takes bounded memory.
    pub(super) fn forget_refilled(&self) {
        for key in self.payers() {
            self.retain(key, |item, _| self.level(key, item).spent() > 0);
        }
    }

    /// Pays for some counters of every payer. Whatever gets no answer is still owed.
    pub(super) async fn pay(&self, redis: &Redis) {
        let pay = async |key| self.pay_for(key, redis).await.unwrap_or_default();
        stream::iter(self.payers()).for_each_concurrent(MAX_STEPS, pay).await;
    }

    async fn pay_for(&self, key: Key, redis: &Redis) -> Option<()> {
        let (mut request, is_restored) = {
            let by_payer = lock(&self.by_payer);
            let Debt { owner, counters, is_restored } = by_payer.get(&key)?;
            let items = counters.values().take(MAX_COUNTERS).cloned().collect();
            (Request::new(*owner, items, usize::MAX), *is_restored)
        };
        let spent = Vec::from_iter(request.items.iter_mut().map(|item| {
            let level = self.level(key, item);
            // Memory may have moved to other figures since.
            if let Level::Bucket { rate, .. } | Level::Shared { share: Share { rate, .. }, .. } =
                level
            {
                item.figures = Figures::Bucket(rate);
            }
            level.spent()
        }));
        if spent.iter().any(|&spent| spent > 0) {
            redis.run(Verb::Peek, &mut request).await.ok()?;
            for (item, spent) in request.items.iter_mut().zip(spent) {
                item.change = match is_restored {
                    true => spent.saturating_sub(item.level?.spent()).into(),
                    false => spent.min(item.amount).into(),
                };
            }
        }
        if request.items.iter().any(|item| item.change > 0) {
            redis.run(Verb::Settle, &mut request).await.ok()?;
        }
        // More may have been added meanwhile.
        self.retain(key, |owed, id| {
            let Some(paid) = request.items.iter().find(|item| id_of(item) == id) else {
                return true;
            };
            owed.amount = owed.amount.saturating_sub(paid.amount);
            owed.amount > 0
        });
        Some(())
    }

    /// Keeps the counters that `is_owed` picks. Every request needs ops and bytes, so they go last.
    fn retain(&self, key: Key, mut is_owed: impl FnMut(&mut Item, CounterId) -> bool) {
        let mut by_payer = lock(&self.by_payer);
        let Entry::Occupied(mut debt) = by_payer.entry(key) else { return };
        let mut is_any_owed = false;
        debt.get_mut().counters.retain(|&id, item| {
            let is_owed = is_owed(item, id);
            is_any_owed |= is_owed;
            is_owed || item.limit.index < NAMED
        });
        if !is_any_owed {
            debt.remove();
        }
    }

    fn payers(&self) -> Vec<Key> {
        lock(&self.by_payer).keys().copied().collect()
    }

    fn level(&self, key: Key, item: &Item) -> Level {
        self.memory.level_of(key, &item.limit, item.figures, item.scope_key())
    }
}

/// A reload can change the index of a named limit, but not its id.
fn id_of(item: &Item) -> CounterId {
    (item.limit.index.min(NAMED), item.limit.id, item.scope_key())
}
