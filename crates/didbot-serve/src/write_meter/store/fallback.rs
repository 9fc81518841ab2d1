//! `on_failure`: what stands in for the shared store when it gives no answer.

use std::sync::Arc;

use didbot_budget::internal::Rules;
use didbot_config::{
    ConfigError,
    internal::{OnFailure, StoreSection},
};

use super::{
    Bill, Receipt, Store,
    memory::Memory,
    redis::{Claim, Failed, Shared},
};
use crate::write_meter::{allowances::Payer, clock::Clock, over::Over, refusal::Cause};

impl Store {
    /// Moves to the store that `section` names. With no `clock`, time is that store's.
    pub(in crate::write_meter) fn share(
        self,
        section: &StoreSection,
        rules: Arc<Rules>,
        clock: Option<Clock>,
    ) -> Result<Self, ConfigError> {
        let shared = Shared::start(section, rules, clock).map_err(ConfigError::from_findings)?;
        Ok(Self { shared: Some(shared.into()), ..self })
    }

    pub(super) async fn charge_shared(
        &self,
        shared: &Shared,
        bill: &Bill<'_>,
    ) -> Result<Receipt, Cause> {
        // Memory drops idle entries as it is used, and after an outage it no longer is.
        self.memory.sweep_if_due();
        let outcome = match shared.charge(bill).await {
            Ok(outcome) => outcome,
            Err(Failed) => self.fallback(shared).ok_or(Cause::Unavailable)?.charge(bill),
        };
        outcome.map_err(Cause::Over)
    }

    pub(super) async fn peek_shared(&self, shared: &Shared, bill: &Bill<'_>) -> Option<Over> {
        shared.peek(bill).await.unwrap_or_else(|Failed| self.fallback(shared)?.peek(bill))
    }

    /// A refund that fails is lost: memory never had the charge.
    pub(super) async fn refund_shared(&self, claim: &Claim) -> Option<u128> {
        self.shared.as_ref()?.refund(claim).await.ok()
    }

    pub(super) async fn lack_shared(&self, shared: &Shared, payer: Payer<'_>) -> Option<[u128; 2]> {
        shared.deficit(payer).await.ok().or_else(|| Some(self.fallback(shared)?.deficit(payer)))
    }

    fn fallback(&self, shared: &Shared) -> Option<&Memory> {
        (shared.on_failure == OnFailure::Local).then_some(&self.memory)
    }
}
