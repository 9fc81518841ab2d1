//! One call's way to its permit: it passes `[calls]`, and a store reserves its charges.
//!
//! With `[meter] hold`, it may wait at either step.

use std::{pin::pin, time::Duration};

use didbot_budget::{Call, Figures, Limit, NAMED, Route, name};
use tokio::time::Instant;

use super::{
    account::Account,
    calls::{CallLimiter, CallsLeft, InFlight},
    charge::{Charge, Charges, Payer, check_size},
    decide::{Active, Decider},
    held::QueueId,
    permit::Permit,
    refusal::{Cause, Exceeded},
};

/// A call that has met `[calls]`. Its cost may not be known until its body is read.
pub(super) struct Attempt<'a> {
    decider: &'a Decider,
    active: &'a Active,
    pub(super) payer: Payer<'a>,
    route: &'a Route,
    in_flight: Option<InFlight>,
    pub(super) calls_left: Option<CallsLeft>,
    /// A limit that has refused it already. The store is still asked, as it may have a longer wait.
    pub(super) exceeded: Option<Box<Exceeded>>,
    /// How `[calls]` refused it, if it may wait for that instead.
    owed_call: Option<Box<Exceeded>>,
    held_since: Option<Instant>,
}

impl Decider {
    /// Admits the usual call: one that has the default figures, spends only ops and bytes, in memory,
    /// and has room in both. An [`Attempt`] would do the same in nearly twice the time.
    ///
    /// `None` means that nothing was done.
    #[inline(always)]
    pub(super) fn reserve_plain(
        &self,
        active: &Active,
        account: &Account,
        route: &Route,
        call: &Call,
    ) -> Option<Permit> {
        let is_plain = route.limits.len() == NAMED
            && account.is_plain()
            && !active.policy.plans().accounts.contains_key(account.as_str());
        let (rates, cost) =
            (active.plain_rates.as_ref().filter(|_| is_plain)?, route.price(call).ok()?);
        let key = Some(self.secret.payer(account.as_str().as_bytes()))
            .filter(|&key| !self.held.has_any_of(key))?;
        Some(Permit::new(self.store.reserve_packed(key, rates, cost)?))
    }

    /// Spends one of the account's `[calls]`, whatever becomes of this call.
    #[inline]
    pub(super) fn begin<'a>(
        &'a self,
        active: &'a Active,
        account: &'a Account,
        route: &'a Route,
        call: &Call,
    ) -> Attempt<'a> {
        let mut attempt = Attempt::new(self, active, account, route);
        if CallLimiter::binds(&attempt.payer) {
            attempt.enter(call);
        }
        attempt
    }
}

impl<'a> Attempt<'a> {
    #[inline]
    fn new(
        decider: &'a Decider,
        active: &'a Active,
        account: &'a Account,
        route: &'a Route,
    ) -> Self {
        let payer = decider.payer(active, account);
        Self {
            decider,
            active,
            payer,
            route,
            in_flight: None,
            calls_left: None,
            exceeded: None,
            owed_call: None,
            held_since: None,
        }
    }

    fn enter(&mut self, call: &Call) {
        let (Decider { calls, held, .. }, payer) = (self.decider, &self.payer);
        let ahead = self.hold().and_then(|_| held.amount_in(payer.key, self.calls_queue(call)));
        let entered = match ahead.zip(payer.policy.options().calls.rate()) {
            None => calls.enter(payer, call),
            Some((ahead, rate)) => {
                let next = calls.check(payer, call).map_or(0, |exceeded| exceeded.wait);
                let wait = next + rate.time_for(rate.scaled(ahead));
                Err(Exceeded {
                    span: rate.time_to_fill(),
                    ..Exceeded::full(name::CALLS, rate.burst, wait)
                })
            }
        };
        match entered {
            Ok(entered) => (self.in_flight, self.calls_left) = entered,
            Err(exceeded) if self.may_hold(&exceeded) => self.owed_call = Some(exceeded.into()),
            Err(exceeded) => self.exceeded = Some(exceeded.into()),
        }
    }

    /// Checks that some wait could make the call fit, so that a hopeless body need not be read.
    pub(super) fn check_size(&self, call: &Call) -> Result<(), Cause> {
        check_size(self.route, call, &self.charges(call))
    }

    /// Reserves all the charges of a call, or finds the longest wait over all its limits.
    ///
    /// `while_held` is run only if the call is held, and must end before the call can pass.
    pub(super) async fn reserve(
        &mut self,
        call: &Call,
        while_held: impl Future<Output = Result<(), Cause>> + Send,
    ) -> Result<Permit, Cause> {
        let outcome = match self.hold() {
            None => self.reserve_now(call).await,
            Some(hold) => Box::pin(self.reserve_within(hold, call, while_held)).await,
        };
        match outcome {
            Ok(permit) => Ok(permit.in_flight(self.in_flight.take())),
            // This attempt may have spent the last of `[calls]`, and the retry will need one too.
            Err(Cause::Exceeded(exceeded)) if CallLimiter::binds(&self.payer) => Err(
                Cause::Exceeded(exceeded.or_longer(self.decider.calls.check(&self.payer, call))),
            ),
            refused => refused,
        }
    }

    async fn reserve_now(&self, call: &Call) -> Result<Permit, Cause> {
        let (store, payer, charges) = (&self.decider.store, &self.payer, self.charges(call));
        check_size(self.route, call, &charges)?;
        match self.exceeded.as_deref().cloned() {
            None if charges.is_empty() => Ok(Permit::free()),
            None => Ok(Permit::new(store.reserve(payer, &charges).await?)),
            Some(exceeded) => {
                Err(Cause::Exceeded(exceeded.or_longer(store.check(payer, &charges).await)))
            }
        }
    }

    fn charges<'b>(&self, call: &'b Call) -> Charges<'b>
    where
        'a: 'b,
    {
        let payer: &Payer<'b> = &self.payer;
        let lacks_scope = |limit: &Limit| self.active.note_missing_scope(limit);
        payer.charges(self.route, call, self.route.cost(call), lacks_scope)
    }
}

/// Holding.
impl Attempt<'_> {
    fn hold(&self) -> Option<Duration> {
        self.active.policy.options().hold
    }

    fn may_hold(&self, exceeded: &Exceeded) -> bool {
        exceeded.can_be_held() && self.hold() >= Some(Duration::from_micros(exceeded.wait))
    }

    /// Waits for `[calls]`, if the call is held for that. Its body is not priced before.
    pub(super) async fn wait_for_calls(
        &mut self,
        call: &Call,
        while_held: impl Future<Output = Result<(), Cause>> + Send,
    ) -> Result<(), Cause> {
        let Some((exceeded, hold)) = self.owed_call.take().zip(self.hold()) else { return Ok(()) };
        let deadline = *self.held_since.insert(Instant::now()) + hold;
        if self.active.is_enforced() {
            let Decider { calls, held, .. } = self.decider;
            let place = held.join(self.payer.key, self.calls_queue(call), 1);
            let place = place.ok_or_else(|| Cause::Exceeded(*exceeded.clone()))?;
            let enter = || async { calls.enter(&self.payer, call).map_err(Cause::Exceeded) };
            (self.in_flight, self.calls_left) =
                place.wait(*exceeded, deadline, while_held, enter).await?;
        }
        Ok(())
    }

    async fn reserve_within(
        &mut self,
        hold: Duration,
        call: &Call,
        while_held: impl Future<Output = Result<(), Cause>> + Send,
    ) -> Result<Permit, Cause> {
        self.check_size(call)?;
        let (mut while_held, has_run) = (pin!(while_held), self.owed_call.is_some());
        self.wait_for_calls(call, &mut while_held).await?;
        let (start, was_held) =
            (self.held_since.unwrap_or_else(Instant::now), self.held_since.is_some());
        let (held, deadline) = (&self.decider.held, start + hold);

        let (exceeded, queue) = match self.behind_held_calls(call).await {
            Some(behind) => behind,
            None => match self.reserve_now(call).await {
                Err(Cause::Exceeded(exceeded)) => {
                    let charges = self.charges(call);
                    let charge = charges.iter().find(|charge| *charge.limit.name == *exceeded.name);
                    (exceeded, charge.map(|charge| (self.queue_of(charge), charge.amount)))
                }
                Ok(permit) if was_held => return Ok(permit.held_for(start.elapsed())),
                outcome => return outcome,
            },
        };
        let wait = Duration::from_micros(exceeded.wait);
        let queue = queue.filter(|_| self.exceeded.is_none() && start.elapsed() + wait <= hold);
        if queue.is_some() && !self.active.is_enforced() {
            return Ok(Permit::free().held_for(wait));
        }
        let place = queue.and_then(|(id, amount)| held.join(self.payer.key, id, amount));
        let place = place.ok_or_else(|| Cause::Exceeded(exceeded.clone()))?;
        let while_held = async { if has_run { Ok(()) } else { while_held.await } };
        let permit = place.wait(exceeded, deadline, while_held, || self.reserve_anew(call)).await?;
        Ok(permit.held_for(start.elapsed()))
    }

    /// Decides by the config that is in force by now, so that a block binds held calls too.
    async fn reserve_anew(&self, call: &Call) -> Result<Permit, Cause> {
        let active = self.decider.active();
        let route = active.policy.route(call.name());
        Attempt::new(self.decider, &active, self.payer.account, route).reserve_now(call).await
    }

    /// If held calls wait for one of this call's limits: its wait behind them, and its queue with
    /// its amount.
    async fn behind_held_calls(&self, call: &Call) -> Option<(Exceeded, Option<(QueueId, u64)>)> {
        let (held, payer) = (&self.decider.held, &self.payer);
        if self.exceeded.is_some() || !held.has_any_of(payer.key) {
            return None;
        }
        let mut charges = self.charges(call);
        let (own, ahead) =
            charges.iter_mut().filter(|charge| charge.amount > 0).find_map(|charge| {
                held.amount_in(payer.key, self.queue_of(charge)).map(|ahead| (charge, ahead))
            })?;
        // The store tells when it can pay for as much as it can at once. The rest takes its refill,
        // or whole periods.
        let (charge, all) = (*own, own.amount.saturating_add(ahead));
        let Charge { limit, figures, amount, .. } = charge;
        let rest;
        (own.amount, rest) = match figures {
            Figures::Bucket(rate) => {
                (all.min(rate.burst), rate.time_for(rate.scaled(all.saturating_sub(rate.burst))))
            }
            Figures::Window { limit, period } => {
                ((all - 1) % limit + 1, ((all - 1) / limit).saturating_mul(period))
            }
        };
        let longest = self.decider.store.check(payer, &charges).await;
        let first = longest.as_ref().filter(|longest| *longest.name == *limit.name);
        let behind = Exceeded {
            name: (*limit.name).into(),
            unit: limit.unit,
            is_shared: limit.is_shared,
            wait: first.map_or(0, |first| first.wait).saturating_add(rest),
            cost: amount,
            left: 0,
            size: figures.capacity(),
            span: figures.time_to_recover(),
        };
        Some((behind.or_longer(longest), Some((self.queue_of(&charge), amount))))
    }

    fn queue_of(&self, charge: &Charge<'_>) -> QueueId {
        let scope = charge.scope.map(|(name, value)| self.decider.secret.scope(name, value));
        QueueId { limit: Some(charge.limit.id), scope }
    }

    fn calls_queue(&self, call: &Call) -> QueueId {
        QueueId { limit: None, scope: self.decider.calls.scope_of(&self.payer, call) }
    }
}
