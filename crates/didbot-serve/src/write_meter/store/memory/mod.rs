//! The store in this process's memory. A decision is made under the lock of its account's shard.

mod account_state;
mod bucket;
mod counter;

use std::sync::{Arc, Mutex};

use didbot_budget::internal::Micros;
use smallvec::SmallVec;

use self::{
    account_state::AccountState,
    bucket::BucketState,
    counter::{Counter, Mark, Step},
};
use super::level::{Level, OpsLevel};
use crate::write_meter::{
    clock::Clock,
    key::{Key, Secret},
    observe,
    policy::{Charge, Kind, Limit, LimitId, NAMED, OPS, Payer, Policy, Settlement},
    refusal::Exceeded,
    sync::lock,
    table::{Entry, Shard, Table},
};

pub(super) struct Memory {
    table: Table<AccountState>,
    common: Arc<Common>,
    secret: Secret,
    max_scopes: usize,
    #[cfg(feature = "redis")]
    clock: Clock,
}

/// What all accounts have in common.
pub(super) struct Common {
    /// Every limit of every plan, by [`LimitId`].
    limits: Arc<[Arc<Limit>]>,
    /// The shared buckets, by position. It is locked after an account's shard, never before.
    shared: Mutex<Vec<BucketState>>,
}

impl Common {
    fn step<R>(&self, now: Micros, needs_shared: bool, run: impl FnOnce(&mut Step<'_>) -> R) -> R {
        let mut shared = needs_shared.then(|| lock(&self.shared));
        run(&mut Step { now, shared: shared.as_deref_mut().map_or(&mut [], Vec::as_mut_slice) })
    }
}

impl Entry for AccountState {
    type Context = Arc<Common>;

    fn sweep(&mut self, common: &Self::Context, now: Micros) -> bool {
        self.drop_idle(&common.limits, now)
    }

    fn counted(change: isize) {
        observe::accounts_tracked(change);
    }
}

impl Memory {
    pub(super) fn new(policy: &Policy, clock: &Clock) -> Self {
        let shared = (0..NAMED + policy.rules.limits().len()).map(|_| BucketState::default());
        let common = Arc::new(Common {
            limits: policy.limits.clone(),
            shared: Mutex::new(shared.collect()),
        });
        Self {
            table: Table::new(common.clone(), clock),
            common,
            secret: policy.secret,
            max_scopes: policy.rules.max_scopes(),
            #[cfg(feature = "redis")]
            clock: clock.clone(),
        }
    }

    pub(super) fn reserve(
        &self,
        payer: &Payer<'_>,
        charges: &[Charge<'_>],
    ) -> Result<Receipt, Exceeded> {
        let mut receipt = self.receipt(payer);
        self.table.update(payer.key, |account, now| {
            self.common.step(now, has_shared(charges), |step| {
                self.check_all(account, charges, step)?;
                self.spend_all(account, charges, step, &mut receipt, Counter::charge);
                Ok(())
            })
        })?;
        Ok(receipt)
    }

    pub(super) fn restore(&self, payer: &Payer<'_>, charges: &[Charge<'_>]) -> Receipt {
        let mut receipt = self.receipt(payer);
        self.table.update(payer.key, |account, now| {
            self.common.step(now, has_shared(charges), |step| {
                self.spend_all(account, charges, step, &mut receipt, Counter::restore);
            });
        });
        receipt
    }

    pub(super) fn check(&self, payer: &Payer<'_>, charges: &[Charge<'_>]) -> Option<Exceeded> {
        self.table.shard(payer.key).read(payer.key, |account, now| {
            self.common
                .step(now, has_shared(charges), |step| self.check_all(account, charges, step).err())
        })
    }

    pub(super) fn look(&self, payer: &Payer<'_>, charges: &[Charge<'_>]) -> Vec<u64> {
        self.table.shard(payer.key).read(payer.key, |account, now| {
            self.common.step(now, has_shared(charges), |step| {
                charges.iter().map(|charge| self.level(account, charge, step).remaining()).collect()
            })
        })
    }

    pub(super) fn reset(&self, payer: &Payer<'_>) {
        self.table.shard(payer.key).read(payer.key, |it, _| it.reset(&self.common.limits));
    }

    #[cfg(feature = "redis")]
    pub(super) fn sweep_if_due(&self) {
        self.table.sweep_if_due(self.clock.now());
    }

    pub(super) fn accounts(&self) -> usize {
        self.table.len()
    }

    /// The error is the limit with the longest wait, among those that cannot pay.
    fn check_all(
        &self,
        account: &mut AccountState,
        charges: &[Charge<'_>],
        step: &Step<'_>,
    ) -> Result<(), Exceeded> {
        let can_pay = |account: &mut _, it: &Charge<'_>| {
            self.level(account, it, step).wait(it.amount).is_none()
        };
        if charges.iter().all(|charge| charge.scope.is_none() && can_pay(account, charge)) {
            return Ok(());
        }
        let scopes = self.too_many_scopes(account, charges, step.now);
        let limits = charges
            .iter()
            .filter_map(|it| self.level(account, it, step).exceeded(it.limit, it.amount));
        Exceeded::longest(limits.chain(scopes)).map_or(Ok(()), Err)
    }

    fn too_many_scopes(
        &self,
        account: &mut AccountState,
        charges: &[Charge<'_>],
        now: Micros,
    ) -> Option<Exceeded> {
        let mut keys: SmallVec<[Key; 4]> =
            charges.iter().filter_map(|it| self.scope_key(it)).collect();
        keys.sort_unstable();
        keys.dedup();
        if keys.is_empty() {
            return None;
        }
        let idle_at = account.make_room(&keys, self.max_scopes, now).err()?;
        Some(Exceeded::scopes(self.max_scopes, idle_at, now))
    }

    fn spend_all(
        &self,
        account: &mut AccountState,
        charges: &[Charge<'_>],
        step: &mut Step<'_>,
        receipt: &mut Receipt,
        spend: impl Fn(&mut Counter, &Limit, u64, &mut Step<'_>) -> Mark,
    ) {
        (receipt.at, receipt.resets) = (step.now, account.resets());
        for charge @ &Charge { limit, amount, .. } in charges {
            let scope = self.scope_key(charge);
            let mark = account.update(&self.common.limits, limit, scope, step.now, |counter| {
                spend(counter, limit, amount, step)
            });
            receipt.items.push(Item { limit: limit.id, scope, amount, mark });
        }
    }

    fn level<'a>(
        &self,
        account: &mut AccountState,
        charge: &Charge<'a>,
        step: &Step<'_>,
    ) -> Level<'a> {
        account.update(
            &self.common.limits,
            charge.limit,
            self.scope_key(charge),
            step.now,
            |counter| counter.level(charge.limit, charge.amount, step),
        )
    }

    fn scope_key(&self, charge: &Charge<'_>) -> Option<Key> {
        charge.scope.map(|(name, value)| self.secret.scope(name, value))
    }

    fn receipt(&self, &Payer { key, .. }: &Payer<'_>) -> Receipt {
        Receipt {
            shard: self.table.shard(key).clone(),
            key,
            at: 0,
            resets: 0,
            items: SmallVec::new(),
        }
    }
}

fn has_shared(charges: &[Charge<'_>]) -> bool {
    charges.iter().any(|charge| charge.limit.rule.is_shared)
}

pub(crate) struct Receipt {
    shard: Arc<Shard<AccountState>>,
    key: Key,
    at: Micros,
    resets: u32,
    items: SmallVec<[Item; 2]>,
}

/// One charge that was reserved.
struct Item {
    limit: LimitId,
    scope: Option<Key>,
    amount: u64,
    mark: Mark,
}

impl Receipt {
    pub(super) fn settle(self, settlement: Settlement) -> Option<OpsLevel> {
        if self.items.iter().all(|it| self.limit(it).settled(it.amount, settlement) == it.amount) {
            return self.ops_level();
        }
        let needs_shared = self.items.iter().any(|item| self.limit(item).rule.is_shared);
        self.shard.update(self.key, |account, now| {
            self.shard.context.step(now, needs_shared, |step| {
                let levels =
                    self.items.iter().map(|it| self.settle_item(it, settlement, account, step));
                levels.fold(None, Option::or)
            })
        })
    }

    fn settle_item(
        &self,
        item: &Item,
        settlement: Settlement,
        account: &mut AccountState,
        step: &mut Step<'_>,
    ) -> Option<OpsLevel> {
        let (limit, charged) = (self.limit(item), item.amount);
        let actual = limit.settled(charged, settlement);
        let is_still_spent = limit.rule.is_shared || account.resets() == self.resets;
        account.update(&self.shard.context.limits, limit, item.scope, step.now, |counter| {
            if actual > charged {
                counter.overdraw(limit, actual - charged, step);
            } else if actual < charged && is_still_spent {
                counter.refund(limit, charged - actual, item.mark, self.at, step);
            }
            (limit.position == OPS).then(|| counter.level(limit, 0, step))?.as_ops()
        })
    }

    pub(super) fn ops_level(&self) -> Option<OpsLevel> {
        let item = self.items.first()?;
        match (self.limit(item), item.mark) {
            (&Limit { position: OPS, kind: Kind::Bucket(rate), .. }, Mark::Bucket(mark)) => {
                Some(OpsLevel { rate, deficit: { mark.bucket }.deficit(&rate, self.at) })
            }
            _ => None,
        }
    }

    fn limit(&self, item: &Item) -> &Limit {
        &self.shard.context.limits[item.limit as usize]
    }
}
