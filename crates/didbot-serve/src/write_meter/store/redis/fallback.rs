//! Keeps deciding while the store is down, and keeps the bound.
//!
//! Memory is charged for every call, and is raised to each level that the store tells. So it can take
//! over at any moment. While the store answers, its word counts. When it does not, memory's does, and
//! what memory admits becomes a debt. Until that is paid, a call must pass both.

use std::{
    sync::{
        Arc, Weak,
        atomic::{AtomicBool, AtomicU64, Ordering::Relaxed},
    },
    time::Duration,
};

use arc_swap::ArcSwapOption;
use didbot_budget::{Figures, Micros, Policy};
use futures_util::future::BoxFuture;
use smallvec::{SmallVec, smallvec};
use tokio::time::sleep;

use super::{
    debts::Debts,
    store::{Redis, Steps},
    wire::{Request, Verb},
};
use crate::write_meter::{
    charge::{Charge, Payer, Settlement},
    clock::Clock,
    refusal::{Cause, Exceeded},
    store::{
        level::{Level, Quota},
        memory::{self, Memory},
        remote::{Receipt, Remote, RemoteReceipt},
    },
    table::Key,
};

/// How soon debts are paid once the store is back.
const PAY_INTERVAL: Duration = Duration::from_millis(100);
/// So many of those pass between two sweeps of the debts, while the store is down.
const INTERVALS_PER_SWEEP: u32 = 100;

pub(super) struct Fallback {
    redis: Arc<Redis>,
    memory: Arc<Memory>,
    debts: Debts,
    /// An earlier process may have spent everything. So until the store has been up or calls have been
    /// restored, a call must also pass these buckets, which were empty at `started`.
    emptied: ArcSwapOption<Memory>,
    started: Micros,
    /// The clock of `started`. Memory's may have been set back, for calls that are to be restored.
    clock: Clock,
    /// While calls are restored, memory's clock is in the past.
    is_restoring: AtomicBool,
    /// How many calls the store has admitted that memory refused.
    overruled: AtomicU64,
}

impl Fallback {
    pub(super) fn start(
        redis: Arc<Redis>,
        policy: &Policy,
        memory: Arc<Memory>,
        clock: Clock,
    ) -> Arc<Self> {
        let emptied = Memory::new(policy, memory.secret, memory.clock.clone());
        let fallback = Arc::new(Self {
            redis,
            debts: Debts::new(memory.clone()),
            emptied: ArcSwapOption::from_pointee(emptied),
            started: clock.now(),
            clock,
            is_restoring: AtomicBool::new(false),
            overruled: AtomicU64::new(0),
            memory,
        });
        fallback.redis.client.spawn(pay_debts(Arc::downgrade(&fallback)));
        fallback
    }

    fn note_live_call(&self) {
        if self.is_restoring.load(Relaxed) {
            self.is_restoring.store(false, Relaxed);
        }
    }

    fn note_if_up(&self) {
        if self.emptied.load().is_some() && self.redis.client.is_up() {
            self.emptied.store(None);
        }
    }

    /// Raises memory to the levels that the store has told.
    fn learn(&self, key: Key, steps: &Steps) {
        self.note_if_up();
        for (item, level) in steps.levels() {
            self.memory.raise(key, &item.limit, item.figures, item.scope_key(), level);
        }
    }

    /// The buckets that were empty at the start, if they still count.
    fn emptied(&self, payer: &Payer<'_>, charges: &[Charge<'_>]) -> Option<Arc<Memory>> {
        let emptied = self.emptied.load_full()?;
        for charge in charges {
            let Figures::Bucket(rate) = charge.figures else { continue };
            let deficit = rate.scaled(rate.burst).saturating_sub(rate.refilled(self.age()));
            let (scope, level) = (emptied.scope_key(charge), Level::Bucket { rate, deficit });
            emptied.raise(payer.key, charge.limit, charge.figures, scope, level);
        }
        Some(emptied)
    }

    fn age(&self) -> Micros {
        self.clock.now().saturating_sub(self.started)
    }

    /// Decides on a call that the store did not answer.
    fn decide_in_memory(
        &self,
        payer: &Payer<'_>,
        charges: &[Charge<'_>],
    ) -> Result<SmallVec<[memory::Receipt; 1]>, Cause> {
        let Some(emptied) = self.emptied(payer, charges) else {
            return Ok(smallvec![self.memory.reserve(payer, charges).map_err(Cause::Exceeded)?]);
        };
        // A window may have been full at the start. Only the store can tell when it has room.
        let may_be_full = |charge: &Charge<'_>| matches!(charge.figures, Figures::Window { period, .. } if period > self.age());
        if charges.iter().any(may_be_full) {
            return Err(Cause::Unavailable);
        }
        let first = emptied.reserve(payer, charges).map_err(Cause::Exceeded)?;
        match self.memory.reserve(payer, charges) {
            Ok(second) => Ok(smallvec![first, second]),
            Err(exceeded) => {
                first.settle(Settlement::Refund);
                Err(Cause::Exceeded(exceeded))
            }
        }
    }

    async fn charge(
        self: &Arc<Self>,
        payer: &Payer<'_>,
        charges: &[Charge<'_>],
    ) -> Result<Receipt, Cause> {
        self.note_live_call();
        let (key, request) = (payer.key, self.redis.request(payer, charges));
        let receipt = |local, stored| {
            Receipt::Remote(Box::new(Charged { fallback: self.clone(), key, local, stored }))
        };
        let overruled = self.overruled.load(Relaxed);
        // Memory goes first, so that it has every call that is under way when the store fails.
        let local = match self.memory.reserve(payer, charges) {
            Err(exceeded) if self.debts.may_cause(key, &exceeded) => {
                return Err(Cause::Exceeded(exceeded));
            }
            local => local,
        };
        let Ok(mut steps) = self.redis.decide(Verb::Charge, request).await else {
            // What was reserved stands, unless the store may have given it to a later call.
            let stands = self.overruled.load(Relaxed) == overruled && self.emptied.load().is_none();
            let local = match local {
                Ok(local) if stands => smallvec![local],
                local => {
                    refund(local);
                    self.decide_in_memory(payer, charges)?
                }
            };
            let request = self.redis.request(payer, charges);
            self.debts.add(key, &request, false);
            return Ok(receipt(local, Stored::Owed(request)));
        };
        let outcome = match (steps.outcome(), local) {
            (Ok(()), Ok(local)) => Ok(local),
            // A debt that arose while the store was asked.
            (Ok(()), Err(exceeded)) if self.debts.may_cause(key, &exceeded) => {
                steps.settle_or(Settlement::Refund, |_| ()).await;
                Err(Cause::Exceeded(exceeded))
            }
            // Memory does not hear of another process's resets. Or it has reserved for calls that are
            // still under way, and then must go into debt to count this one too.
            (Ok(()), Err(_)) => {
                self.overruled.fetch_add(1, Relaxed);
                Ok(self.memory.force(payer, charges, 2))
            }
            (Err(cause), local) => {
                refund(local);
                Err(cause)
            }
        };
        self.learn(key, &steps);
        Ok(receipt(smallvec![outcome?], Stored::Paid(steps)))
    }

    /// The store's answer, or else the memory that stands in for it.
    async fn peek(&self, payer: &Payer<'_>, charges: &[Charge<'_>]) -> Result<Steps, Arc<Memory>> {
        self.note_live_call();
        let Ok(steps) = self.redis.decide(Verb::Peek, self.redis.request(payer, charges)).await
        else {
            return Err(self.emptied(payer, charges).unwrap_or_else(|| self.memory.clone()));
        };
        self.learn(payer.key, &steps);
        Ok(steps)
    }
}

fn refund(local: Result<memory::Receipt, Exceeded>) {
    if let Ok(local) = local {
        local.settle(Settlement::Refund);
    }
}

/// Runs on the client's thread, for as long as there is a meter.
async fn pay_debts(fallback: Weak<Fallback>) -> Option<()> {
    let mut intervals = 0_u32;
    loop {
        sleep(PAY_INTERVAL).await;
        intervals = intervals.wrapping_add(1);
        let fallback = fallback.upgrade()?;
        let Fallback { redis, debts, is_restoring, .. } = &*fallback;
        fallback.note_if_up();
        if is_restoring.load(Relaxed) {
            continue;
        }
        if intervals.is_multiple_of(INTERVALS_PER_SWEEP) {
            debts.forget_refilled();
        }
        let mut owed = usize::MAX;
        while redis.client.is_up() && (1..owed).contains(&debts.len()) {
            owed = debts.len();
            debts.pay(redis).await;
        }
    }
}

impl Remote for Arc<Fallback> {
    fn reserve<'a>(
        &'a self,
        payer: &'a Payer<'_>,
        charges: &'a [Charge<'_>],
    ) -> BoxFuture<'a, Result<Receipt, Cause>> {
        Box::pin(self.charge(payer, charges))
    }

    fn check<'a>(
        &'a self,
        payer: &'a Payer<'_>,
        charges: &'a [Charge<'_>],
    ) -> BoxFuture<'a, Option<Exceeded>> {
        Box::pin(async move {
            match self.peek(payer, charges).await {
                Ok(steps) => steps.exceeded(),
                Err(memory) => memory.check(payer, charges),
            }
        })
    }

    fn look<'a>(
        &'a self,
        payer: &'a Payer<'_>,
        charges: &'a [Charge<'_>],
    ) -> BoxFuture<'a, Option<Vec<u64>>> {
        Box::pin(async move {
            Some(match self.peek(payer, charges).await {
                Ok(steps) => steps.remaining(),
                Err(memory) => memory.look(payer, charges),
            })
        })
    }

    fn reset<'a>(&'a self, payer: &'a Payer<'_>) -> BoxFuture<'a, bool> {
        self.redis.reset(payer)
    }

    fn restore(&self, payer: &Payer<'_>, charges: &[Charge<'_>]) -> Option<Receipt> {
        if !self.is_restoring.swap(true, Relaxed) {
            self.emptied.store(None);
        }
        let receipt = self.memory.force(payer, charges, 1);
        self.debts.add(payer.key, &self.redis.request(payer, charges), true);
        Some(Receipt::Memory(receipt))
    }

    fn is_up(&self) -> bool {
        self.redis.is_up()
    }
}

/// A call that memory was charged for.
struct Charged {
    fallback: Arc<Fallback>,
    key: Key,
    local: SmallVec<[memory::Receipt; 1]>,
    stored: Stored,
}

enum Stored {
    Paid(Steps),
    Owed(Request),
}

impl RemoteReceipt for Charged {
    fn is_changed_by(&self, settlement: Settlement) -> bool {
        self.local.iter().any(|local| local.is_changed_by(settlement))
    }

    fn settle(self: Box<Self>, settlement: Settlement) -> BoxFuture<'static, Option<Quota>> {
        let Self { fallback, key, local, stored } = *self;
        let quota = local.into_iter().map(|local| local.settle(settlement)).reduce(Option::or);
        Box::pin(async move {
            match stored {
                Stored::Paid(mut steps) => {
                    // A refund with no answer may have been made, so only what was added is owed.
                    let owe = |request: &mut Request| {
                        request.items.iter_mut().for_each(|item| item.change = item.change.max(0));
                        fallback.debts.add(key, request, false);
                    };
                    steps.settle_or(settlement, owe).await;
                    steps.quota()
                }
                Stored::Owed(mut request) => {
                    request.prepare(settlement);
                    fallback.debts.add(key, &request, false);
                    quota?
                }
            }
        })
    }

    fn quota(&self) -> Option<Quota> {
        match &self.stored {
            Stored::Paid(steps) => steps.quota(),
            Stored::Owed(_) => self.local.first()?.quota(),
        }
    }
}
