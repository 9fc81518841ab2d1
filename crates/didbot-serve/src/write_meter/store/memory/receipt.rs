//! Charges that were reserved in memory, and how they are settled.

use std::sync::Arc;

use didbot_budget::Micros;
use smallvec::SmallVec;

use super::{
    account_state::AccountState,
    counter::{Mark, Step},
};
use crate::write_meter::{
    key::Key,
    policy::{Charge, Kind, Limit, LimitId, OPS, Settlement},
    store::level::OpsLevel,
    table::Shard,
};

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
    /// One that has no charges yet.
    pub(super) fn new(shard: Arc<Shard<AccountState>>, key: Key) -> Self {
        Self { shard, key, at: 0, resets: 0, items: SmallVec::new() }
    }

    /// Notes when its charges are made.
    pub(super) fn stamp(&mut self, account: &AccountState, now: Micros) {
        (self.at, self.resets) = (now, account.resets());
    }

    #[inline]
    pub(super) fn push(&mut self, charge: &Charge<'_>, scope: Option<Key>, mark: Mark) {
        self.items.push(Item { limit: charge.limit.id, scope, amount: charge.amount, mark });
    }

    pub(crate) fn settle(self, settlement: Settlement) -> Option<OpsLevel> {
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

    pub(crate) fn ops_level(&self) -> Option<OpsLevel> {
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
