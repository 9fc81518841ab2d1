//! The store in this process's memory. A decision is made under the lock of its account's shard.

mod account_state;
mod bucket;
mod counter;

use std::sync::Arc;

use didbot_budget::internal::Micros;
use smallvec::SmallVec;

use self::{account_state::AccountState, counter::Mark};
use super::level::{Level, OpsLevel};
use crate::write_meter::{
    clock::Clock,
    key::{Key, Secret},
    observe,
    policy::{Charge, Kind, Limit, LimitId, OPS, Payer, Policy},
    refusal::Exceeded,
    table::{Entry, Shard, Table},
};

pub(super) struct Memory {
    table: Table<AccountState>,
    limits: Arc<[Arc<Limit>]>,
    secret: Secret,
    max_scopes: usize,
    #[cfg(feature = "redis")]
    clock: Clock,
}

impl Entry for AccountState {
    type Context = Arc<[Arc<Limit>]>;

    fn sweep(&mut self, limits: &Self::Context, now: Micros) -> bool {
        self.sweep(limits, now)
    }

    fn counted(change: isize) {
        observe::accounts_tracked(change);
    }
}

impl Memory {
    pub(super) fn new(policy: &Policy, clock: &Clock) -> Self {
        Self {
            table: Table::new(policy.limits.clone(), clock),
            limits: policy.limits.clone(),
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
        let mut items = SmallVec::new();
        let at = self.table.update(payer.key, |account, now| {
            if let Some(exceeded) = self.exceeded(account, charges, now) {
                return Err(exceeded);
            }
            for charge @ &Charge { limit, amount, .. } in charges {
                let scope = self.scope_key(charge);
                let mark = account.update(&self.limits, limit, scope, now, |counter| {
                    counter.charge(limit, amount, now)
                });
                items.push(Item { limit: limit.id, scope, amount, mark });
            }
            Ok(now)
        })?;
        Ok(Receipt { shard: self.table.shard(payer.key).clone(), key: payer.key, at, items })
    }

    pub(super) fn check(&self, payer: &Payer<'_>, charges: &[Charge<'_>]) -> Option<Exceeded> {
        self.table.shard(payer.key).read(payer.key, |it, now| self.exceeded(it, charges, now))
    }

    pub(super) fn look(&self, payer: &Payer<'_>, charges: &[Charge<'_>]) -> Vec<u64> {
        self.table.shard(payer.key).read(payer.key, |account, now| {
            charges.iter().map(|charge| self.level(account, charge, now).remaining()).collect()
        })
    }

    #[cfg(feature = "redis")]
    pub(super) fn sweep_if_due(&self) {
        self.table.sweep_if_due(self.clock.now());
    }

    pub(super) fn accounts(&self) -> usize {
        self.table.len()
    }

    /// The limit with the longest wait, among those that cannot pay.
    fn exceeded(
        &self,
        account: &mut AccountState,
        charges: &[Charge<'_>],
        now: Micros,
    ) -> Option<Exceeded> {
        let mut longest = None;
        for charge in charges {
            if let Some(exceeded) = self.level(account, charge, now).exceeded(charge) {
                longest = Exceeded::longest(longest.into_iter().chain([exceeded]));
            }
        }
        if charges.iter().any(|charge| charge.scope.is_some()) {
            longest = Exceeded::longest(
                longest.into_iter().chain(self.too_many_scopes(account, charges, now)),
            );
        }
        longest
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
        let idle_at = account.make_room(&keys, self.max_scopes, now).err()?;
        Some(Exceeded::scopes(self.max_scopes, idle_at, now))
    }

    fn level<'a>(&self, account: &mut AccountState, charge: &Charge<'a>, now: Micros) -> Level<'a> {
        account.update(&self.limits, charge.limit, self.scope_key(charge), now, |counter| {
            counter.level(charge.limit, charge.amount, now)
        })
    }

    fn scope_key(&self, charge: &Charge<'_>) -> Option<Key> {
        charge.scope.map(|(name, value)| self.secret.scope(name, value))
    }
}

pub(crate) struct Receipt {
    shard: Arc<Shard<AccountState>>,
    key: Key,
    at: Micros,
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
    pub(super) fn refund(self) -> Option<OpsLevel> {
        let limits = &self.shard.context;
        self.shard.update(self.key, |account, now| {
            let mut ops_level = None;
            for item in &self.items {
                let limit = &limits[item.limit as usize];
                let level = account.update(limits, limit, item.scope, now, |counter| {
                    counter.refund(limit, item.amount, &item.mark, now);
                    counter.level(limit, 0, now)
                });
                if let (OPS, Level::Bucket { rate, deficit }) = (limit.position, level) {
                    ops_level = Some(OpsLevel { rate: *rate, deficit });
                }
            }
            ops_level
        })
    }

    pub(super) fn ops_level(&self) -> Option<OpsLevel> {
        let item = self.items.first()?;
        let limit = &self.shard.context[item.limit as usize];
        match (limit.position, limit.kind, &item.mark) {
            (OPS, Kind::Bucket(rate), Mark::Bucket(mark)) => {
                Some(OpsLevel { rate, deficit: mark.bucket.deficit(&rate, self.at) })
            }
            _ => None,
        }
    }
}
