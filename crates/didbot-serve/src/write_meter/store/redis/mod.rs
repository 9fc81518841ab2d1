//! The store that many processes share, on Redis or Valkey. A decision is one step of a Lua script.

mod client;
mod keys;
mod script;
mod wire;

use std::sync::Arc;

use didbot_budget::{Limit, NAMED};
use futures_util::future::{BoxFuture, try_join};
use smallvec::SmallVec;

use self::{
    client::{Client, Error},
    wire::{Answer, Request, Verb},
};
use super::{
    level::{Level, Quota},
    memory::Memory,
    remote::{self, Remote, RemoteReceipt},
};
use crate::write_meter::{
    charge::{Charge, Payer, Settlement},
    clock::Clock,
    config::{ConfigError, OnFailure, StoreSection},
    observe,
    refusal::{Cause, Exceeded},
};

/// Cheap to clone.
#[derive(Clone)]
struct Redis(Arc<Inner>);

struct Inner {
    client: Client,
    prefix: String,
    host_key: String,
    /// `None` for the server's own.
    clock: Option<Clock>,
    memory: Arc<Memory>,
    on_failure: OnFailure,
}

/// The store gave no answer. It may have acted all the same.
#[derive(Clone, Copy)]
struct Failed;

/// Starts to connect, and does not wait for it.
pub(super) fn connect(
    section: &StoreSection,
    memory: Arc<Memory>,
    clock: Option<Clock>,
) -> Result<Box<dyn Remote>, ConfigError> {
    let client = Client::start(section.address()?, section, script::SCRIPT).map_err(|error| {
        ConfigError::new("store", format_args!("cannot start its thread: {error}"))
    })?;
    // So that the counter is there, at 0, before the first failure.
    observe::store_failures(0);
    let StoreSection { prefix, on_failure, .. } = section.clone();
    let host_key = keys::host_key(&prefix);
    Ok(Box::new(Redis(Arc::new(Inner { client, prefix, host_key, clock, memory, on_failure }))))
}

impl Remote for Redis {
    fn reserve<'a>(
        &'a self,
        payer: &'a Payer<'_>,
        charges: &'a [Charge<'_>],
    ) -> BoxFuture<'a, Result<remote::Receipt, Cause>> {
        // Memory drops idle entries as it is used, and after an outage it no longer is.
        self.0.memory.sweep_if_due();
        Box::pin(async move {
            let outcome = match self.charge(payer, charges).await {
                Ok(outcome) => outcome.map(|receipt| remote::Receipt::Remote(receipt)),
                Err(Failed) => {
                    let memory = self.fallback().ok_or(Cause::Unavailable)?;
                    memory.reserve(payer, charges).map(remote::Receipt::Memory)
                }
            };
            outcome.map_err(Cause::Exceeded)
        })
    }

    fn check<'a>(
        &'a self,
        payer: &'a Payer<'_>,
        charges: &'a [Charge<'_>],
    ) -> BoxFuture<'a, Option<Exceeded>> {
        Box::pin(async move {
            let Ok(answers) = self.peek(payer, charges).await else {
                return self.fallback()?.check(payer, charges);
            };
            Exceeded::longest(
                answers.iter().filter_map(|(request, answer)| request.exceeded(answer)),
            )
        })
    }

    fn look<'a>(
        &'a self,
        payer: &'a Payer<'_>,
        charges: &'a [Charge<'_>],
    ) -> BoxFuture<'a, Option<Vec<u64>>> {
        Box::pin(async move {
            let Ok(answers) = self.peek(payer, charges).await else {
                return Some(self.fallback()?.look(payer, charges));
            };
            let levels = answers.iter().flat_map(|(request, answer)| request.levels(answer));
            let mut levels = Vec::from_iter(levels);
            levels.sort_by_key(|(limit, _)| limit.index);
            Some(levels.into_iter().map(|(_, level)| level.remaining()).collect())
        })
    }

    fn reset<'a>(&'a self, payer: &'a Payer<'_>) -> BoxFuture<'a, bool> {
        Box::pin(async move {
            if payer.plan.is_exempt {
                return true;
            }
            // Its ops and bytes tell the figures that it starts again with.
            let (key, request) = self.request(payer, &payer.own_limits()[..NAMED]);
            self.run(&key, Verb::Reset, &request).await.is_ok()
        })
    }

    fn is_up(&self) -> bool {
        self.0.client.is_up()
    }
}

impl Redis {
    /// What stands in when it gives no answer, if anything does.
    fn fallback(&self) -> Option<&Memory> {
        (self.0.on_failure == OnFailure::Local).then_some(&self.0.memory)
    }

    async fn charge(
        &self,
        payer: &Payer<'_>,
        charges: &[Charge<'_>],
    ) -> Result<Result<Box<Receipt>, Exceeded>, Failed> {
        let (key, request) = self.request(payer, charges);
        let mut receipt = Box::new(Receipt {
            redis: self.clone(),
            key,
            paid: SmallVec::new(),
            spent: SmallVec::new(),
        });
        let exceeded = match self.run(&receipt.key, Verb::Charge, &request).await {
            Ok(answer) => receipt.add(request, answer)?,
            Err(Error::CrossSlot) => return self.reserve_in_two_steps(receipt, request).await,
            Err(Error::Failed) => return Err(Failed),
        };
        Ok(exceeded.map_or(Ok(receipt), Err))
    }

    /// On a cluster the account and the host are in different slots. The account pays first, so
    /// that one which is over its own budget never holds any of the host's. It is refunded if the
    /// host then refuses.
    async fn reserve_in_two_steps(
        &self,
        mut receipt: Box<Receipt>,
        request: Request,
    ) -> Result<Result<Box<Receipt>, Exceeded>, Failed> {
        let [own, shared] = request.split();
        let answer = self.run(&receipt.key, Verb::Charge, &own).await?;
        if let Some(exceeded) = receipt.add(own, answer)? {
            let answer = self.run(&receipt.key, Verb::Peek, &shared).await.ok();
            return Ok(Err(exceeded.or_longer(answer.and_then(|answer| shared.exceeded(&answer)))));
        }
        let answer = self.run(&receipt.key, Verb::Charge, &shared).await;
        match answer
            .map_err(Failed::from)
            .and_then(|answer| receipt.add(shared, answer))
            .transpose()
        {
            None => Ok(Ok(receipt)),
            Some(refused) => {
                receipt.settle(Settlement::Refund).await;
                refused.map(Err)
            }
        }
    }

    async fn peek(
        &self,
        payer: &Payer<'_>,
        charges: &[Charge<'_>],
    ) -> Result<Vec<(Request, Answer)>, Failed> {
        let (key, request) = self.request(payer, charges);
        match self.run(&key, Verb::Peek, &request).await {
            Err(Error::CrossSlot) => {
                let [own, shared] = request.split();
                let peek = |request| self.run(&key, Verb::Peek, request);
                let (own_answer, shared_answer) = try_join(peek(&own), peek(&shared)).await?;
                Ok(vec![(own, own_answer), (shared, shared_answer)])
            }
            answer => Ok(vec![(request, answer?)]),
        }
    }

    fn request(&self, payer: &Payer<'_>, charges: &[Charge<'_>]) -> (String, Request) {
        let account = keys::account_digest(payer.identity);
        (
            keys::account_key(&self.0.prefix, account),
            Request::new(account, charges, payer.policy.max_scopes()),
        )
    }

    /// One step of the script, for the account whose key is `key`.
    async fn run(&self, key: &str, verb: Verb, request: &Request) -> Result<Answer, Error> {
        let Inner { client, host_key, clock, .. } = &*self.0;
        let keys = [
            request.uses_account_key().then_some(key),
            request.uses_host_key().then_some(host_key),
        ];
        let keys: SmallVec<[&str; 2]> = keys.into_iter().flatten().collect();
        let encode = || request.encode(verb, clock.as_ref().map(Clock::now));
        let answer = client.run(key, &keys, request.cost(), encode).await;
        let answer = answer.and_then(|bytes| request.answer(bytes).ok_or(Error::Failed));
        if matches!(answer, Err(Error::Failed)) {
            observe::store_failures(1);
        }
        answer
    }
}

impl From<Error> for Failed {
    fn from(_: Error) -> Self {
        Self
    }
}

struct Receipt {
    redis: Redis,
    key: String,
    /// One for each step that paid.
    paid: SmallVec<[Request; 1]>,
    /// Each limit that was spent, with its amount and its latest level.
    spent: SmallVec<[(Arc<Limit>, u64, Level); 2]>,
}

impl Receipt {
    /// Adds a step if it paid, and else says what refused it.
    fn add(&mut self, request: Request, answer: Answer) -> Result<Option<Exceeded>, Failed> {
        if !answer.is_paid {
            return request.exceeded(&answer).map(Some).ok_or(Failed);
        }
        let spent = request.levels_after(&answer).zip(request.amounts());
        self.spent.extend(spent.map(|((limit, level), amount)| (limit, amount, level)));
        self.paid.push(request.paid(answer));
        Ok(None)
    }
}

impl RemoteReceipt for Receipt {
    fn is_changed_by(&self, settlement: Settlement) -> bool {
        self.paid.iter().any(|request| request.is_changed_by(settlement))
    }

    /// A settlement that gets no answer is lost. Memory cannot stand in, as it never had the charge.
    fn settle(mut self: Box<Self>, settlement: Settlement) -> BoxFuture<'static, Option<Quota>> {
        Box::pin(async move {
            for request in std::mem::take(&mut self.paid) {
                let request = request.settling(settlement);
                let Ok(answer) = self.redis.run(&self.key, Verb::Settle, &request).await else {
                    continue;
                };
                for (limit, level) in request.levels_after(&answer) {
                    let spent = self.spent.iter_mut().filter(|(other, ..)| other.id == limit.id);
                    spent.for_each(|(.., latest)| *latest = level);
                }
            }
            self.quota()
        })
    }

    fn quota(&self) -> Option<Quota> {
        Quota::tightest(self.spent.iter().map(|(limit, amount, level)| (&**limit, *amount, *level)))
    }
}
