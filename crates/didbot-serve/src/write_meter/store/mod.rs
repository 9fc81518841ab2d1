//! Where buckets and windows are kept.

#[cfg(feature = "redis")]
mod fallback;
mod ledger;
mod memory;
#[cfg(feature = "redis")]
mod redis;
mod tab;
mod windows;

use std::sync::Arc;

use didbot_budget::{
    Call,
    internal::{Cost, Route, Rules, limit},
};

pub(super) use self::memory::Memory;
use super::{
    allowances::{Allowances, Payer},
    clock::Clock,
    over::Over,
    refusal::Cause,
    table::Key,
};

/// A priced call, within its payer's bursts.
pub(super) struct Bill<'a> {
    pub(super) payer: Payer<'a>,
    pub(super) route: &'a Route,
    pub(super) call: &'a Call,
    pub(super) cost: Cost,
}

impl Bill<'_> {
    /// How buckets that lack so many drops refuse it, if they do.
    fn over(&self, [ops, bytes]: [u128; 2]) -> Option<Over> {
        let Self { payer: Payer { allowance, .. }, cost, .. } = self;
        let ops = Over::bucket(limit::OPS, &allowance.ops, ops, cost.ops);
        Over::longer(ops, Over::bucket(limit::BYTES, &allowance.bytes, bytes, cost.bytes))
    }
}

/// A bill that was paid.
pub(super) struct Receipt {
    pub(super) key: Key,
    /// The drops that the ops bucket lacked just afterwards.
    pub(super) ops_lack: u128,
    claim: Claim,
}

enum Claim {
    Local(memory::Claim),
    #[cfg(feature = "redis")]
    Shared(Box<redis::Claim>),
}

/// The shared store's futures are boxed, so that they do not make those of memory larger.
pub(super) struct Store {
    /// With a shared store, it is used only while that is down.
    memory: Memory,
    #[cfg(feature = "redis")]
    shared: Option<Box<redis::Shared>>,
}

impl Store {
    pub(super) fn new(rules: Arc<Rules>, allowances: Arc<Allowances>, clock: Clock) -> Self {
        Self {
            memory: Memory::new(rules, allowances, clock),
            #[cfg(feature = "redis")]
            shared: None,
        }
    }

    /// Its memory, if that is all there is to it.
    #[inline]
    pub(super) fn local(&self) -> Option<&Memory> {
        #[cfg(feature = "redis")]
        if self.shared.is_some() {
            return None;
        }
        Some(&self.memory)
    }

    /// Whether the shared store is up, if there is one.
    #[inline]
    pub(super) fn is_up(&self) -> Option<bool> {
        #[cfg(feature = "redis")]
        if let Some(shared) = &self.shared {
            return Some(shared.is_up());
        }
        None
    }

    /// Checks both buckets and every window, then spends all of them or none.
    pub(super) async fn charge(&self, bill: &Bill<'_>) -> Result<Receipt, Cause> {
        #[cfg(feature = "redis")]
        if let Some(shared) = &self.shared {
            return Box::pin(self.charge_shared(shared, bill)).await;
        }
        self.memory.charge(bill).map_err(Cause::Over)
    }

    /// How it would refuse the bill, if it would.
    pub(super) async fn peek(&self, bill: &Bill<'_>) -> Option<Over> {
        #[cfg(feature = "redis")]
        if let Some(shared) = &self.shared {
            return Box::pin(self.peek_shared(shared, bill)).await;
        }
        self.memory.peek(bill)
    }

    /// Gives a charge back, and returns the drops that the ops bucket then lacks.
    pub(super) async fn refund(&self, receipt: Receipt) -> u128 {
        match &receipt.claim {
            Claim::Local(claim) => self.memory.refund(receipt.key, claim),
            #[cfg(feature = "redis")]
            Claim::Shared(claim) => {
                Box::pin(self.refund_shared(claim)).await.unwrap_or(receipt.ops_lack)
            }
        }
    }

    /// The drops that the ops bucket and the bytes bucket lack, if that can be known.
    pub(super) async fn deficit(&self, payer: Payer<'_>) -> Option<[u128; 2]> {
        #[cfg(feature = "redis")]
        if let Some(shared) = &self.shared {
            return Box::pin(self.lack_shared(shared, payer)).await;
        }
        Some(self.memory.deficit(payer))
    }

    /// The accounts that have an entry in this process's memory.
    pub(super) fn accounts(&self) -> usize {
        self.memory.accounts()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_shared_store_makes_a_receipt_no_larger() {
        assert_eq!(size_of::<Receipt>(), size_of::<(Key, u128, memory::Claim)>());
    }
}
