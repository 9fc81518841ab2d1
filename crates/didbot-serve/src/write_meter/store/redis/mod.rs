//! The store that many processes share, on Redis or Valkey.

mod client;
mod wire;

use std::sync::Arc;

use didbot_budget::internal::Rules;
use didbot_config::internal::{Allowance, Findings, OnFailure, StoreSection};

use self::{
    client::Client,
    wire::{Answer, Request, Verb},
};
use super::{Bill, Receipt};
use crate::write_meter::{allowances::Payer, clock::Clock, observe, over::Over};

pub(super) struct Shared {
    client: Client,
    prefix: String,
    rules: Arc<Rules>,
    /// `None` for the store's own.
    clock: Option<Clock>,
    pub(super) on_failure: OnFailure,
}

/// What a refund needs to know of a charge.
pub(super) struct Claim {
    key: String,
    request: Request,
    allowance: Allowance,
}

/// The store gave no answer. It may have acted all the same.
#[derive(Clone, Copy)]
pub(super) struct Failed;

impl Shared {
    /// Starts to connect, and does not wait for it.
    pub(super) fn start(
        section: &StoreSection,
        rules: Arc<Rules>,
        clock: Option<Clock>,
    ) -> Result<Self, Findings> {
        let client = Client::start(section.address()?, section, wire::SOURCE).map_err(|error| {
            let mut findings = Findings::default();
            findings.add("store", format_args!("cannot start its thread: {error}"));
            findings
        })?;
        // So that the counter is there, at 0, before the first failure.
        observe::store_failures(0);
        let StoreSection { prefix, on_failure, .. } = section.clone();
        Ok(Self { client, prefix, rules, clock, on_failure })
    }

    pub(super) fn is_up(&self) -> bool {
        self.client.is_up()
    }

    pub(super) async fn charge(&self, bill: &Bill<'_>) -> Result<Result<Receipt, Over>, Failed> {
        let (key, request) = (self.key(bill.payer), Request::new(bill, &self.rules));
        let answer = self.ask(&key, Verb::Charge, &request).await?;
        if !answer.is_paid {
            return self.over(bill, &answer).map(Err).ok_or(Failed);
        }
        let allowance = bill.payer.allowance.clone();
        let [ops_lack, _] = answer.deficit(&allowance);
        let claim = Claim { key, request: request.refund(&answer), allowance };
        Ok(Ok(Receipt { key: bill.payer.key, ops_lack, claim: super::Claim::Shared(claim.into()) }))
    }

    pub(super) async fn peek(&self, bill: &Bill<'_>) -> Result<Option<Over>, Failed> {
        let (key, request) = (self.key(bill.payer), Request::new(bill, &self.rules));
        Ok(self.over(bill, &self.ask(&key, Verb::Peek, &request).await?))
    }

    pub(super) async fn refund(&self, claim: &Claim) -> Result<u128, Failed> {
        Ok(self.ask(&claim.key, Verb::Refund, &claim.request).await?.deficit(&claim.allowance)[0])
    }

    pub(super) async fn deficit(&self, payer: Payer<'_>) -> Result<[u128; 2], Failed> {
        let (key, request) = (self.key(payer), Request::free(payer.allowance));
        Ok(self.ask(&key, Verb::Peek, &request).await?.deficit(payer.allowance))
    }

    fn key(&self, payer: Payer<'_>) -> String {
        wire::key(&self.prefix, payer.account)
    }

    async fn ask(&self, key: &str, verb: Verb, request: &Request) -> Result<Answer, Failed> {
        let encode = || request.encode(verb, self.clock.as_ref().map(Clock::now));
        let answer =
            self.client.run(key, &[key], encode).await.ok().and_then(|bytes| request.answer(bytes));
        answer.ok_or(Failed).inspect_err(|_| observe::store_failures(1))
    }

    /// The limit with the longest wait, among those that cannot pay.
    fn over(&self, bill: &Bill<'_>, answer: &Answer) -> Option<Over> {
        Over::longer(
            bill.over(answer.deficit(bill.payer.allowance)),
            answer.windows(bill, &self.rules),
        )
    }
}
