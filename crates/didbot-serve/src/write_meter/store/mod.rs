//! Where buckets and windows are kept: in this process's memory, or in Redis.
//!
//! This is the one place where a decision may have to wait. Memory's answers are ready at once.
//! Redis's futures are boxed, so that they do not make every caller's future larger.

mod level;
mod memory;
#[cfg(feature = "redis")]
mod redis;

pub(super) use self::level::OpsLevel;
use self::memory::Memory;
use super::{
    clock::Clock,
    policy::{Charge, Payer, Policy, Settlement},
    refusal::{Cause, Exceeded},
};

pub(super) struct Store {
    /// With Redis, it is used only while that is down, and only if `on_failure` is `"local"`.
    memory: Memory,
    #[cfg(feature = "redis")]
    redis: Option<redis::Redis>,
}

impl Store {
    pub(super) fn in_memory(policy: &Policy, clock: &Clock) -> Self {
        Self {
            memory: Memory::new(policy, clock),
            #[cfg(feature = "redis")]
            redis: None,
        }
    }

    /// Moves to the server that `section` names. With no `clock`, the time is that server's.
    #[cfg(feature = "redis")]
    pub(super) fn with_redis(
        self,
        section: &crate::write_meter::config::StoreSection,
        policy: &Policy,
        clock: Option<Clock>,
    ) -> Result<Self, crate::write_meter::config::ConfigError> {
        Ok(Self { redis: Some(redis::Redis::start(section, policy, clock)?), ..self })
    }

    /// Spends all of `charges`, or finds the limit with the longest wait and spends none.
    pub(super) async fn reserve(
        &self,
        payer: &Payer<'_>,
        charges: &[Charge<'_>],
    ) -> Result<Receipt, Cause> {
        #[cfg(feature = "redis")]
        if let Some(redis) = &self.redis {
            // Memory drops idle entries as it is used, and after an outage it no longer is.
            self.memory.sweep_if_due();
            match Box::pin(redis.reserve(payer, charges)).await {
                Ok(outcome) => return outcome.map(Receipt::Redis).map_err(Cause::Exceeded),
                Err(redis::Failed) if redis.falls_back() => {}
                Err(redis::Failed) => return Err(Cause::Unavailable),
            }
        }
        self.memory.reserve(payer, charges).map(Receipt::Memory).map_err(Cause::Exceeded)
    }

    /// How [`reserve`](Self::reserve) would refuse `charges`, if it would.
    pub(super) async fn check(
        &self,
        payer: &Payer<'_>,
        charges: &[Charge<'_>],
    ) -> Option<Exceeded> {
        #[cfg(feature = "redis")]
        if let Some(redis) = &self.redis {
            match Box::pin(redis.check(payer, charges)).await {
                Err(redis::Failed) if redis.falls_back() => {}
                answer => return answer.ok()?,
            }
        }
        self.memory.check(payer, charges)
    }

    /// What remains of each charge's limit, if that can be known.
    pub(super) async fn look(&self, payer: &Payer<'_>, charges: &[Charge<'_>]) -> Option<Vec<u64>> {
        #[cfg(feature = "redis")]
        if let Some(redis) = &self.redis {
            match Box::pin(redis.look(payer, charges)).await {
                Err(redis::Failed) if redis.falls_back() => {}
                answer => return answer.ok(),
            }
        }
        Some(self.memory.look(payer, charges))
    }

    /// Forgets what an account has spent of its own limits, and says whether that was done.
    pub(super) async fn reset(&self, payer: &Payer<'_>) -> bool {
        self.memory.reset(payer);
        #[cfg(feature = "redis")]
        if let (Some(redis), Some(_)) = (&self.redis, &payer.plan.allowance) {
            return redis.reset(payer, &payer.own_limits()[..super::policy::NAMED]).await.is_ok();
        }
        true
    }

    /// Spends `charges` in memory whether or not they fit. Redis needs none of this.
    pub(super) fn restore(&self, payer: &Payer<'_>, charges: &[Charge<'_>]) -> Option<Receipt> {
        (!self.is_remote()).then(|| Receipt::Memory(self.memory.restore(payer, charges)))
    }

    /// Whether its answers can be pending.
    pub(super) fn is_remote(&self) -> bool {
        #[cfg(feature = "redis")]
        return self.redis.is_some();
        #[cfg(not(feature = "redis"))]
        false
    }

    /// Whether Redis is up, if it is used.
    pub(super) fn is_up(&self) -> Option<bool> {
        #[cfg(feature = "redis")]
        return self.redis.as_ref().map(redis::Redis::is_up);
        #[cfg(not(feature = "redis"))]
        None
    }

    /// The accounts that have an entry in this process's memory.
    pub(super) fn accounts(&self) -> usize {
        self.memory.accounts()
    }
}

/// Charges that were reserved. It owns all that is needed to settle them.
pub(super) enum Receipt {
    Memory(memory::Receipt),
    #[cfg(feature = "redis")]
    Redis(Box<redis::Receipt>),
}

impl Receipt {
    /// Changes the charges to what they should have been, and tells the ops bucket afterwards.
    pub(super) async fn settle(self, settlement: Settlement) -> Option<OpsLevel> {
        match self {
            Self::Memory(receipt) => receipt.settle(settlement),
            #[cfg(feature = "redis")]
            Self::Redis(receipt) => Box::pin(receipt.settle(settlement)).await,
        }
    }

    /// The ops bucket just after the charge.
    pub(super) fn ops_level(&self) -> Option<OpsLevel> {
        match self {
            Self::Memory(receipt) => receipt.ops_level(),
            #[cfg(feature = "redis")]
            Self::Redis(receipt) => receipt.ops_level(),
        }
    }
}
