//! The store that many processes share, on Redis or Valkey. A decision is one step of a Lua script.

mod client;
mod wire;

use std::sync::Arc;

use didbot_budget::internal::Findings;
use didbot_config::{
    ConfigError,
    internal::{OnFailure, StoreSection},
};

use self::{
    client::Client,
    wire::{Answer, Request, Verb},
};
use super::level::OpsLevel;
use crate::write_meter::{
    clock::Clock,
    observe,
    policy::{Charge, Payer, Policy},
    refusal::Exceeded,
};

/// Cheap to clone.
#[derive(Clone)]
pub(super) struct Redis(Arc<Inner>);

struct Inner {
    client: Client,
    prefix: String,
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
        let client = Client::start(address, section, wire::SOURCE).map_err(|error| {
            let mut findings = Findings::default();
            findings.add("store", format_args!("cannot start its thread: {error}"));
            ConfigError::from_findings(findings)
        })?;
        // So that the counter is there, at 0, before the first failure.
        observe::store_failures(0);
        let StoreSection { prefix, on_failure, .. } = section.clone();
        let max_scopes = policy.rules.max_scopes();
        Ok(Self(Arc::new(Inner { client, prefix, max_scopes, clock, on_failure })))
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
        let answer = self.ask(&key, Verb::Charge, &request).await?;
        if !answer.is_paid {
            return answer.exceeded(charges, self.0.max_scopes).map(Err).ok_or(Failed);
        }
        let (ops_level, refund) = (answer.ops_level(&request), request.refund(&answer));
        Ok(Ok(Box::new(Receipt { redis: self.clone(), key, refund, ops_level })))
    }

    pub(super) async fn check(
        &self,
        payer: &Payer<'_>,
        charges: &[Charge<'_>],
    ) -> Result<Option<Exceeded>, Failed> {
        let (key, request) = self.request(payer, charges);
        Ok(self.ask(&key, Verb::Peek, &request).await?.exceeded(charges, self.0.max_scopes))
    }

    pub(super) async fn look(
        &self,
        payer: &Payer<'_>,
        charges: &[Charge<'_>],
    ) -> Result<Vec<u64>, Failed> {
        let (key, request) = self.request(payer, &charges[..2]);
        let answer = self.ask(&key, Verb::Peek, &request).await?;
        Ok(answer.buckets(&request.rates).map(|level| level.remaining()).into())
    }

    fn request(&self, payer: &Payer<'_>, charges: &[Charge<'_>]) -> (String, Request) {
        (wire::key(&self.0.prefix, payer.account), Request::new(charges, self.0.max_scopes))
    }

    async fn ask(&self, key: &str, verb: Verb, request: &Request) -> Result<Answer, Failed> {
        let encode = || request.encode(verb, self.0.clock.as_ref().map(Clock::now));
        let answer = self.0.client.run(key, &[key], encode).await;
        let answer = answer.ok().and_then(|bytes| request.answer(bytes));
        answer.ok_or(Failed).inspect_err(|_| observe::store_failures(1))
    }
}

pub(crate) struct Receipt {
    redis: Redis,
    key: String,
    refund: Request,
    ops_level: OpsLevel,
}

impl Receipt {
    /// A refund that gets no answer is lost. Memory cannot stand in, as it never had the charge.
    pub(super) async fn refund(self) -> Option<OpsLevel> {
        let answer = self.redis.ask(&self.key, Verb::Refund, &self.refund).await;
        Some(answer.map_or(self.ops_level, |answer| answer.ops_level(&self.refund)))
    }

    pub(super) fn ops_level(&self) -> Option<OpsLevel> {
        Some(self.ops_level)
    }
}
