//! The decision: a call passes `[calls]`, is resolved into charges, and a store reserves them.

use didbot_budget::{Call, Route};

use super::{
    account::Account,
    calls::{CallLimiter, InFlight},
    observe::Observer,
    permit::Permit,
    policy::{Charges, Payer, Policy, check_size},
    refusal::{Cause, Exceeded, Refusal},
    store::Store,
};

pub(super) struct Decider {
    pub(super) policy: Policy,
    pub(super) calls: Option<CallLimiter>,
    pub(super) store: Store,
    pub(super) observer: Observer,
    pub(super) is_enforced: bool,
}

/// A call that has spent from `[calls]`. Its cost may not be known until its body is read.
pub(super) struct Attempt<'a> {
    pub(super) payer: Payer<'a>,
    route: &'a Route,
    in_flight: Option<InFlight>,
    /// A limit that has refused it already. The store is still asked, as it may have a longer wait.
    pub(super) exceeded: Option<Exceeded>,
}

impl Decider {
    /// Spends one of the account's `[calls]`, whatever becomes of this call.
    #[inline]
    pub(super) fn begin<'a>(
        &'a self,
        account: &'a Account,
        route: &'a Route,
        call: &Call,
    ) -> Attempt<'a> {
        let payer = self.policy.payer(account);
        match self.calls_of(&payer).map_or(Ok(None), |calls| calls.enter(&payer, call)) {
            Ok(in_flight) => Attempt { payer, route, in_flight, exceeded: None },
            Err(exceeded) => Attempt { payer, route, in_flight: None, exceeded: Some(exceeded) },
        }
    }

    /// Checks that some wait could make the call fit, so that a hopeless body need not be read.
    pub(super) fn check_size(&self, attempt: &Attempt<'_>, call: &Call) -> Result<(), Cause> {
        let (Attempt { payer, route, .. }, mut charges) = (attempt, Charges::new());
        self.policy.resolve(payer, route, call, &mut charges);
        check_size(payer, route, call, &charges)
    }

    /// Reserves all the charges of a call, or finds the longest wait over all its limits.
    pub(super) async fn reserve(
        &self,
        attempt: &mut Attempt<'_>,
        call: &Call,
    ) -> Result<Permit, Cause> {
        let (payer, mut charges) = (&attempt.payer, Charges::new());
        self.policy.resolve(payer, attempt.route, call, &mut charges);
        check_size(payer, attempt.route, call, &charges)?;
        let exceeded = match attempt.exceeded.take() {
            None if charges.is_empty() => return Ok(Permit::free()),
            None => match self.store.reserve(payer, &charges).await {
                Ok(receipt) => return Ok(Permit::new(receipt, attempt.in_flight.take())),
                Err(Cause::Exceeded(exceeded)) => exceeded,
                Err(cause) => return Err(cause),
            },
            Some(exceeded) => exceeded.or_longer(self.store.check(payer, &charges).await),
        };
        // This attempt may have spent the last of `[calls]`, and the retry will need one too.
        let next_call = self.calls_of(payer).and_then(|calls| calls.check(payer, call));
        Err(Cause::Exceeded(exceeded.or_longer(next_call)))
    }

    /// Reports a decision to the hook, the log and the metrics. In shadow mode a refusal then
    /// becomes a permit.
    #[inline]
    pub(super) fn conclude(
        &self,
        account: Option<&Account>,
        route: &Route,
        call: &Call,
        outcome: Result<Permit, Cause>,
    ) -> Result<Permit, Refusal> {
        let outcome = outcome.map_err(Refusal);
        self.observer.observe(account, route, call, outcome.as_ref().err());
        if outcome.is_err() && !self.is_enforced { Ok(Permit::free()) } else { outcome }
    }

    /// Charges a call that was admitted earlier. Nothing can refuse it, and nobody hears of it.
    pub(super) fn restore(&self, account: &Account, call: &Call) -> Permit {
        let (payer, mut charges) = (self.policy.payer(account), Charges::new());
        self.policy.resolve(&payer, self.policy.rules.route(call.name()), call, &mut charges);
        charges
            .iter_mut()
            .for_each(|charge| charge.amount = charge.amount.min(charge.limit.size()));
        let receipt = (!charges.is_empty()).then(|| self.store.restore(&payer, &charges));
        receipt.flatten().map_or_else(Permit::free, |receipt| Permit::new(receipt, None))
    }

    fn calls_of(&self, payer: &Payer<'_>) -> Option<&CallLimiter> {
        self.calls.as_ref().filter(|_| payer.plan.allowance.is_some())
    }
}
