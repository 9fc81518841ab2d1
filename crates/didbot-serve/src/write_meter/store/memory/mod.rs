//! The store in this process's memory. A decision is made under the lock of its account's shard.

mod account_state;
mod bucket;
mod common;
mod counter;
mod receipt;

use std::sync::Arc;

use didbot_budget::Micros;
use smallvec::SmallVec;

pub(super) use self::receipt::Receipt;
use self::{account_state::AccountState, common::Common, counter::Step};
use super::level::Level;
use crate::write_meter::{
    clock::Clock,
    key::{Key, Secret},
    policy::{Charge, Payer, Policy},
    refusal::Exceeded,
    table::Table,
};

pub(super) struct Memory {
    table: Table<AccountState>,
    common: Arc<Common>,
    secret: Secret,
    max_scopes: usize,
    #[cfg(feature = "redis")]
    clock: Clock,
}

impl Memory {
    pub(super) fn new(policy: &Policy, clock: &Clock) -> Self {
        let common = Arc::new(Common::new(policy));
        Self {
            table: Table::new(common.clone(), clock),
            common,
            secret: policy.secret,
            max_scopes: policy.rules.max_scopes(),
            #[cfg(feature = "redis")]
            clock: clock.clone(),
        }
    }

    #[inline]
    pub(super) fn reserve(
        &self,
        payer: &Payer<'_>,
        charges: &[Charge<'_>],
    ) -> Result<Receipt, Exceeded> {
        let mut receipt = Receipt::new(self.table.shard(payer.key).clone(), payer.key);
        self.table.update(payer.key, |account, now| {
            self.common.step(now, has_shared(charges), |step| {
                self.check_all(account, charges, step)?;
                receipt.stamp(account, now);
                for charge @ &Charge { limit, amount, .. } in charges {
                    let scope = self.scope_key(charge);
                    let packed = account.packed(limit);
                    let mark = packed.and_then(|(it, rate)| it.charge(rate, now, amount));
                    let mark = mark.unwrap_or_else(|| {
                        account.update(&self.common.limits, limit, scope, now, |counter| {
                            counter.charge(limit, amount, step)
                        })
                    });
                    receipt.push(charge, scope, mark);
                }
                Ok(())
            })
        })?;
        Ok(receipt)
    }

    pub(super) fn restore(&self, payer: &Payer<'_>, charges: &[Charge<'_>]) -> Receipt {
        let mut receipt = Receipt::new(self.table.shard(payer.key).clone(), payer.key);
        self.table.update(payer.key, |account, now| {
            self.common.step(now, has_shared(charges), |step| {
                receipt.stamp(account, now);
                for charge @ &Charge { limit, amount, .. } in charges {
                    let scope = self.scope_key(charge);
                    let mark = account.update(&self.common.limits, limit, scope, now, |counter| {
                        counter.restore(limit, amount, step)
                    });
                    receipt.push(charge, scope, mark);
                }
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
    #[inline]
    fn check_all(
        &self,
        account: &mut AccountState,
        charges: &[Charge<'_>],
        step: &Step<'_>,
    ) -> Result<(), Exceeded> {
        let can_pay = |it: &Charge<'_>| {
            it.scope.is_none() && self.level(account, it, step).wait(it.amount).is_none()
        };
        if charges.iter().all(can_pay) {
            return Ok(());
        }
        self.longest_wait(account, charges, step).map_or(Ok(()), Err)
    }

    fn longest_wait(
        &self,
        account: &mut AccountState,
        charges: &[Charge<'_>],
        step: &Step<'_>,
    ) -> Option<Exceeded> {
        let scopes = self.too_many_scopes(account, charges, step.now);
        let limits = charges
            .iter()
            .filter_map(|it| self.level(account, it, step).exceeded(it.limit, it.amount));
        Exceeded::longest(limits.chain(scopes))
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

    #[inline]
    fn level<'a>(
        &self,
        account: &mut AccountState,
        charge: &Charge<'a>,
        step: &Step<'_>,
    ) -> Level<'a> {
        if let Some((packed, rate)) = account.packed(charge.limit) {
            return Level::Bucket { rate, deficit: packed.bucket().deficit(rate, step.now) };
        }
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
}

fn has_shared(charges: &[Charge<'_>]) -> bool {
    charges.iter().any(|charge| charge.limit.rule.is_shared)
}
