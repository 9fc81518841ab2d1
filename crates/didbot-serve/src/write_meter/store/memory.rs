//! The store in this process's memory.

use std::sync::Arc;

use didbot_budget::internal::{Cost, Micros, Rules};
use didbot_config::internal::Allowance;

use super::{
    Bill, Receipt,
    ledger::Ledger,
    tab::Mark,
    windows::{self, Slot, Slots},
};
use crate::write_meter::{
    allowances::{Allowances, Payer},
    clock::Clock,
    over::Over,
    table::{Key, Table},
};

pub(crate) struct Memory {
    table: Table<Ledger>,
    rules: Arc<Rules>,
}

/// What a refund needs to know of a charge.
pub(super) struct Claim {
    cost: Cost,
    marks: [Mark; 2],
    slots: Slots,
}

impl Memory {
    pub(super) fn new(rules: Arc<Rules>, allowances: Arc<Allowances>, clock: Clock) -> Self {
        Self { table: Table::new(allowances, clock), rules }
    }

    /// Checks both buckets and every window, then spends all of them or none.
    pub(super) fn charge(&self, bill: &Bill<'_>) -> Result<Receipt, Over> {
        self.charge_and(bill, || {})
    }

    /// The same, and calls `paid` just before it makes the receipt. Any call that may panic while a
    /// receipt exists takes that out of registers, which costs a tenth of a decision's time.
    #[inline(always)]
    pub(in crate::write_meter) fn charge_and(
        &self,
        bill: &Bill<'_>,
        paid: impl FnOnce(),
    ) -> Result<Receipt, Over> {
        let Bill { payer: Payer { key, allowance, .. }, cost, .. } = *bill;
        let mut slots = self.slots(bill);
        let (mut ledger, now) = self.table.lock(key);
        let [mut ops, mut bytes] = ledger.tabs();
        let is_plain = slots.is_empty()
            && ops.can_pay(&allowance.ops, now, cost.ops)
            && bytes.can_pay(&allowance.bytes, now, cost.bytes);
        if !is_plain {
            if let Some(over) = self.check(&mut ledger, bill, &slots, now) {
                return Err(over);
            }
            ledger.windows_or_default().take(&mut slots, &self.rules, now);
        }
        let marks = [
            ops.charge(&allowance.ops, now, cost.ops),
            bytes.charge(&allowance.bytes, now, cost.bytes),
        ];
        ledger.set_tabs([ops, bytes]);
        drop(ledger);
        paid();
        let ops_lack = ops.bucket.deficit(&allowance.ops, now);
        Ok(Receipt { key, ops_lack, claim: super::Claim::Local(Claim { cost, marks, slots }) })
    }

    /// How it would refuse the bill, if it would.
    pub(in crate::write_meter) fn peek(&self, bill: &Bill<'_>) -> Option<Over> {
        let slots = self.slots(bill);
        self.table.read(bill.payer.key, |ledger, now| self.check(ledger, bill, &slots, now))
    }

    pub(super) fn refund(&self, key: Key, Claim { cost, marks, slots }: &Claim) -> u128 {
        let allowance = self.table.rules().of(&key);
        let (mut ledger, now) = self.table.lock(key);
        if let Some(windows) = ledger.windows() {
            windows.give_back(slots, now);
        }
        let [mut ops, mut bytes] = ledger.tabs();
        ops.refund(&allowance.ops, now, cost.ops, &marks[0]);
        bytes.refund(&allowance.bytes, now, cost.bytes, &marks[1]);
        ledger.set_tabs([ops, bytes]);
        ops.bucket.deficit(&allowance.ops, now)
    }

    pub(super) fn deficit(&self, Payer { key, allowance, .. }: Payer<'_>) -> [u128; 2] {
        self.table.read(key, |ledger, now| deficit(ledger, allowance, now))
    }

    #[cfg(feature = "redis")]
    pub(super) fn sweep_if_due(&self) {
        self.table.sweep_if_due();
    }

    pub(super) fn accounts(&self) -> usize {
        self.table.len()
    }

    #[inline(always)]
    fn slots(&self, bill: &Bill<'_>) -> Slots {
        if bill.route.windows.is_empty() {
            return Slots::default();
        }
        windows::slots(bill, &self.rules, &self.table.rules().secret)
    }

    /// The limit with the longest wait, among those that cannot pay.
    fn check(
        &self,
        ledger: &mut Ledger,
        bill: &Bill<'_>,
        slots: &[Slot],
        now: Micros,
    ) -> Option<Over> {
        let windows = ledger.windows().and_then(|it| it.check(slots, &self.rules, now));
        Over::longer(bill.over(deficit(ledger, bill.payer.allowance, now)), windows)
    }
}

fn deficit(ledger: &Ledger, allowance: &Allowance, now: Micros) -> [u128; 2] {
    let [ops, bytes] = ledger.tabs();
    [ops.bucket.deficit(&allowance.ops, now), bytes.bucket.deficit(&allowance.bytes, now)]
}
