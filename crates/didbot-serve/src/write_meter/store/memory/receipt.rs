//! Charges that were reserved in memory, and how they are settled.

use std::sync::Arc;

use didbot_budget::{BYTES, Cost, Figures, Limit, Micros, OPS};

use super::{
    counter::Mark,
    entry::{Entry, Packed},
};
use crate::write_meter::{
    charge::Settlement,
    store::level::{Level, Quota},
    table::{Key, Part},
};

pub(crate) struct Receipt {
    pub(super) part: Arc<Part<Entry>>,
    pub(super) key: Key,
    pub(super) at: Micros,
    pub(super) reserved: Reserved,
}

pub(super) enum Reserved {
    /// Ops and bytes alone, with the buckets just after they paid.
    Packed { buckets: Packed, cost: Cost },
    /// Any charges, with the account's count of resets at the time.
    Items { items: Box<[Item]>, resets: u32 },
}

/// One charge that was reserved.
pub(super) struct Item {
    pub(super) limit: Arc<Limit>,
    pub(super) figures: Figures,
    pub(super) scope: Option<Key>,
    pub(super) amount: u64,
    pub(super) mark: Mark,
    /// Just after the charge.
    pub(super) level: Level,
}

impl Receipt {
    #[inline]
    pub(crate) fn is_changed_by(&self, settlement: Settlement) -> bool {
        let changes = |limit: &Limit, amount| settlement.amount(limit, amount) != amount;
        match &self.reserved {
            Reserved::Packed { cost, .. } => {
                let limits = &self.part.context.limits;
                changes(&limits[OPS], cost.ops) || changes(&limits[BYTES], cost.bytes)
            }
            Reserved::Items { items, .. } => {
                items.iter().any(|item| changes(&item.limit, item.amount))
            }
        }
    }

    #[inline]
    pub(crate) fn quota(&self) -> Option<Quota> {
        match &self.reserved {
            Reserved::Packed { buckets, cost } => {
                let spent =
                    [(OPS, cost.ops), (BYTES, cost.bytes)].into_iter().map(|(index, amount)| {
                        (
                            &*self.part.context.limits[index],
                            amount,
                            buckets.level(&self.part.context, index, self.at),
                        )
                    });
                Quota::tightest(spent)
            }
            Reserved::Items { items, .. } => quota(items),
        }
    }

    pub(crate) fn settle(self, settlement: Settlement) -> Option<Quota> {
        let common = &self.part.context;
        let (mut items, resets) = match self.reserved {
            Reserved::Items { items, resets } => (items, resets),
            Reserved::Packed { buckets, cost } => {
                let items = [(OPS, cost.ops), (BYTES, cost.bytes)].map(|(index, amount)| Item {
                    limit: common.limits[index].clone(),
                    figures: Figures::Bucket(buckets.rates(common)[index]),
                    scope: None,
                    amount,
                    mark: Mark::Bucket(buckets.bucket(index).into()),
                    level: buckets.level(common, index, self.at),
                });
                (items.into(), 0)
            }
        };
        let needs_shared = items.iter().any(|item| item.limit.is_shared);
        self.part.update(self.key, |entry, now| {
            common.step(entry, now, needs_shared, |counters, step| {
                for Item { limit, figures, scope, amount: charged, mark, level } in &mut items {
                    let (charged, actual) = (*charged, settlement.amount(limit, *charged));
                    let current = counters.figures_in_use(limit, *scope, step).unwrap_or(*figures);
                    let is_still_spent =
                        current == *figures && (limit.is_shared || counters.resets == resets);
                    *level = counters.update(limit, current, *scope, step, |counter| {
                        if actual > charged {
                            counter.overdraw(actual - charged);
                        } else if actual < charged && is_still_spent {
                            counter.refund(charged - actual, *mark, self.at);
                        }
                        counter.level(0)
                    });
                }
            });
        });
        quota(&items)
    }
}

fn quota(items: &[Item]) -> Option<Quota> {
    Quota::tightest(items.iter().map(|item| (&*item.limit, item.amount, item.level)))
}
