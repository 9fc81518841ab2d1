//! Where buckets and windows are kept: in this process's memory, or in a store that others share.
//!
//! This is the one place where a decision may have to wait. Memory's answers are ready at once.

#[cfg(feature = "redis")]
mod redis;

mod remote;

mod memory;

mod level;

use std::sync::Arc;

use didbot_budget::{BYTES, Cost, NAMED, Policy, Rate};

pub(super) use self::{level::Quota, remote::Receipt};
use self::{memory::Memory, remote::Remote};
use super::{
    charge::{Charge, Payer},
    clock::Clock,
    config::{ConfigError, StoreSection},
    refusal::{Cause, Exceeded},
    table::{Key, Secret},
};

pub(super) struct Store {
    /// A remote store falls back on it.
    memory: Arc<Memory>,
    remote: Option<Box<dyn Remote>>,
}

impl Store {
    /// With no `store_clock`, a remote store keeps its own time.
    pub(super) fn new(
        policy: &Policy,
        section: Option<&StoreSection>,
        secret: Secret,
        clock: Clock,
        store_clock: Option<Clock>,
    ) -> Result<Self, ConfigError> {
        let memory = Arc::new(Memory::new(policy, secret, clock));
        let remote = section
            .map(|section| connect(section, policy, memory.clone(), store_clock))
            .transpose()?;
        Ok(Self { memory, remote })
    }

    /// Spends `cost` of an account's two buckets, if that is as simple as it nearly always is.
    #[inline(always)]
    pub(super) fn reserve_packed(
        &self,
        key: Key,
        rates: &[Rate; NAMED],
        cost: Cost,
    ) -> Option<Receipt> {
        if self.is_remote() {
            return None;
        }
        self.memory.reserve_packed(key, rates, cost).map(Receipt::Memory)
    }

    /// Spends all of `charges`, or finds the limit with the longest wait and spends none.
    pub(super) async fn reserve(
        &self,
        payer: &Payer<'_>,
        charges: &[Charge<'_>],
    ) -> Result<Receipt, Cause> {
        if let [ops, bytes] = charges
            && bytes.limit.index == BYTES
            && let Some(rates) = payer.plan.rates()
            && let cost = (Cost { ops: ops.amount, bytes: bytes.amount })
            && let Some(receipt) = self.reserve_packed(payer.key, &rates, cost)
        {
            return Ok(receipt);
        }
        match &self.remote {
            Some(remote) => remote.reserve(payer, charges).await,
            None => {
                self.memory.reserve(payer, charges).map(Receipt::Memory).map_err(Cause::Exceeded)
            }
        }
    }

    /// How [`reserve`](Self::reserve) would refuse `charges`, if it would.
    pub(super) async fn check(
        &self,
        payer: &Payer<'_>,
        charges: &[Charge<'_>],
    ) -> Option<Exceeded> {
        match &self.remote {
            Some(remote) => remote.check(payer, charges).await,
            None => self.memory.check(payer, charges),
        }
    }

    /// What remains of each charge's limit, if that can be known.
    pub(super) async fn look(&self, payer: &Payer<'_>, charges: &[Charge<'_>]) -> Option<Vec<u64>> {
        match &self.remote {
            Some(remote) => remote.look(payer, charges).await,
            None => Some(self.memory.look(payer, charges)),
        }
    }

    /// Forgets what an account has spent of its own limits, and says whether that was done.
    pub(super) async fn reset(&self, payer: &Payer<'_>) -> bool {
        self.memory.reset(payer);
        match &self.remote {
            Some(remote) => remote.reset(payer).await,
            None => true,
        }
    }

    /// Spends `charges` in memory whether or not they fit.
    pub(super) fn restore(&self, payer: &Payer<'_>, charges: &[Charge<'_>]) -> Option<Receipt> {
        match &self.remote {
            Some(remote) => remote.restore(payer, charges),
            None => Some(Receipt::Memory(self.memory.force(payer, charges, 1))),
        }
    }

    /// Spends in memory until the charge's limit lacks its amount.
    pub(super) fn raise(&self, payer: &Payer<'_>, charge: Charge<'_>) {
        let lacking = charge.figures.capacity() - self.memory.look(payer, &[charge])[0];
        if let amount @ 1.. = charge.amount.saturating_sub(lacking) {
            self.memory.force(payer, &[Charge { amount, ..charge }], 1);
        }
    }

    /// Whether an address is remembered, or fewer than `max` are.
    pub(super) fn has_room_for_address(&self, key: Key, max: usize) -> bool {
        self.memory.has_room_for_address(key, max)
    }

    /// Whether its answers can be pending.
    #[inline]
    pub(super) fn is_remote(&self) -> bool {
        self.remote.is_some()
    }

    /// Whether the remote store is up, if there is one.
    pub(super) fn is_up(&self) -> Option<bool> {
        self.remote.as_ref().map(|remote| remote.is_up())
    }

    /// The accounts that have an entry in this process's memory.
    pub(super) fn accounts(&self) -> usize {
        self.memory.accounts()
    }
}

#[cfg(feature = "redis")]
use self::redis::connect;

#[cfg(not(feature = "redis"))]
fn connect(
    _: &StoreSection,
    _: &Policy,
    _: Arc<Memory>,
    _: Option<Clock>,
) -> Result<Box<dyn Remote>, ConfigError> {
    Err(ConfigError::new("store", "it needs the cargo feature `redis` of didbot-serve"))
}
