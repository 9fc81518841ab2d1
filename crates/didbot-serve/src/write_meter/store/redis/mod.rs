//! The store that many processes share, on Redis or Valkey. A decision is one step of a Lua script.

mod client;
mod keys;
mod script;
mod wire;

use std::sync::Arc;

use crate::write_meter::config::{ConfigError, OnFailure, StoreSection};
use didbot_budget::Findings;
use futures_util::future::try_join;
use smallvec::SmallVec;

use self::{
    client::{Client, Error},
    wire::{Answer, Request, Verb},
};
use super::level::OpsLevel;
use crate::write_meter::{
    clock::Clock,
    observe,
    policy::{Charge, Payer, Policy, Settlement},
    refusal::Exceeded,
};

/// Cheap to clone.
#[derive(Clone)]
pub(super) struct Redis(Arc<Inner>);

struct Inner {
    client: Client,
    prefix: String,
    host_key: String,
    max_scopes: usize,
    /// `None` for the server's own.
    clock: Option<Clock>,
    on_failure: OnFailure,
}

/// The store gave no answer. It may have acted all the same.
#[derive(Clone, Copy)]
pub(super) struct Failed;

impl Redis {
    /// Starts to connect, and does not wait for it.
    pub(super) fn start(
        section: &StoreSection,
        policy: &Policy,
        clock: Option<Clock>,
    ) -> Result<Self, ConfigError> {
        let address = section.address().map_err(ConfigError::from_findings)?;
        let client = Client::start(address, section, script::SCRIPT).map_err(|error| {
            let mut findings = Findings::default();
            findings.add("store", format_args!("cannot start its thread: {error}"));
            ConfigError::from_findings(findings)
        })?;
        // So that the counter is there, at 0, before the first failure.
        observe::store_failures(0);
        let StoreSection { prefix, on_failure, .. } = section.clone();
        let (host_key, max_scopes) = (keys::host_key(&prefix), policy.rules.max_scopes());
        Ok(Self(Arc::new(Inner { client, prefix, host_key, max_scopes, clock, on_failure })))
    }

    pub(super) fn is_up(&self) -> bool {
        self.0.client.is_up()
    }

    /// Whether memory stands in when it gives no answer.
    pub(super) fn falls_back(&self) -> bool {
        self.0.on_failure == OnFailure::Local
    }

    pub(super) async fn reserve(
        &self,
        payer: &Payer<'_>,
        charges: &[Charge<'_>],
    ) -> Result<Result<Box<Receipt>, Exceeded>, Failed> {
        let (key, request) = self.request(payer, charges);
        let mut receipt =
            Box::new(Receipt { redis: self.clone(), key, paid: SmallVec::new(), ops_level: None });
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
            return Ok(Err(exceeded.or_longer(answer.and_then(|it| shared.exceeded(&it, 0)))));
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

    pub(super) async fn check(
        &self,
        payer: &Payer<'_>,
        charges: &[Charge<'_>],
    ) -> Result<Option<Exceeded>, Failed> {
        let answers = self.peek(payer, charges).await?;
        let exceeded = answers
            .iter()
            .filter_map(|(request, answer)| request.exceeded(answer, self.0.max_scopes));
        Ok(Exceeded::longest(exceeded))
    }

    pub(super) async fn look(
        &self,
        payer: &Payer<'_>,
        charges: &[Charge<'_>],
    ) -> Result<Vec<u64>, Failed> {
        let answers = self.peek(payer, charges).await?;
        let mut levels =
            Vec::from_iter(answers.iter().flat_map(|(request, it)| request.levels(it)));
        levels.sort_by_key(|(limit, _)| limit.position);
        Ok(levels.into_iter().map(|(_, level)| level.remaining()).collect())
    }

    /// `charges` are the account's ops and bytes, which tell the figures that it starts again with.
    pub(super) async fn reset(
        &self,
        payer: &Payer<'_>,
        charges: &[Charge<'_>],
    ) -> Result<(), Failed> {
        let (key, request) = self.request(payer, charges);
        self.run(&key, Verb::Reset, &request).await?;
        Ok(())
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
        let account = keys::account_digest(payer.account);
        (keys::account_key(&self.0.prefix, account), Request::new(account, charges))
    }

    /// One step of the script, for the account whose key is `key`.
    async fn run(&self, key: &str, verb: Verb, request: &Request) -> Result<Answer, Error> {
        let Inner { client, host_key, max_scopes, clock, .. } = &*self.0;
        let keys = [
            request.uses_account_key().then_some(key),
            request.uses_host_key().then_some(host_key),
        ];
        let keys: SmallVec<[&str; 2]> = keys.into_iter().flatten().collect();
        let encode = || request.encode(verb, clock.as_ref().map(Clock::now), *max_scopes);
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

pub(crate) struct Receipt {
    redis: Redis,
    key: String,
    /// One for each step that paid.
    paid: SmallVec<[Request; 1]>,
    ops_level: Option<OpsLevel>,
}

impl Receipt {
    /// Adds a step if it paid, and else says what refused it.
    fn add(&mut self, request: Request, answer: Answer) -> Result<Option<Exceeded>, Failed> {
        if !answer.is_paid {
            return request.exceeded(&answer, self.redis.0.max_scopes).map(Some).ok_or(Failed);
        }
        self.ops_level = self.ops_level.or(request.ops_level(&answer));
        self.paid.push(request.paid(answer));
        Ok(None)
    }

    /// A settlement that gets no answer is lost. Memory cannot stand in, as it never had the charge.
    pub(super) async fn settle(self, settlement: Settlement) -> Option<OpsLevel> {
        let Self { redis, key, paid, mut ops_level } = self;
        if !paid.iter().any(|request| request.is_changed_by(settlement)) {
            return ops_level;
        }
        for request in paid.into_iter().map(|request| request.settling(settlement)) {
            if let Ok(answer) = redis.run(&key, Verb::Settle, &request).await {
                ops_level = request.ops_level(&answer).or(ops_level);
            }
        }
        ops_level
    }

    pub(super) fn ops_level(&self) -> Option<OpsLevel> {
        self.ops_level
    }
}
