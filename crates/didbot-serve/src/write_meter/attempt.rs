//! The decision: a call passes the gate, is priced, and is charged.
//!
//! From here down to the table, the path of an admitted call is `inline(always)`. Otherwise copying
//! its permit from frame to frame takes longer than deciding.

use didbot_budget::{
    Call,
    internal::{Cost, Route, limit},
};
use didbot_config::internal::Allowance;

use super::{
    Account, Permit, WriteMeter,
    allowances::Payer,
    gate::Place,
    over::Over,
    refusal::Cause,
    store::{Bill, Memory},
};

/// A call that has been to the gate, and whose cost may not be known yet.
pub(super) struct Attempt<'a> {
    meter: &'a WriteMeter,
    account: &'a Account,
    route: &'a Route,
    /// `None` if the account is exempt.
    pub(super) payer: Option<Payer<'a>>,
    /// Its place in flight, if those are capped.
    place: Option<Box<Place>>,
    /// What has turned it away already.
    pub(super) over: Option<Over>,
}

impl<'a> Attempt<'a> {
    /// Spends one of the account's calls, whatever becomes of this one.
    #[inline(always)]
    pub(super) fn enter(
        meter: &'a WriteMeter,
        account: &'a Account,
        route: &'a Route,
        call: &Call,
    ) -> Self {
        let payer = meter.0.allowances.payer(account);
        let mut attempt = Self { meter, account, route, payer, place: None, over: None };
        if let (Some(gate), Some(payer)) = (&meter.0.gate, payer) {
            match gate.enter(payer.key, call) {
                Ok(place) => attempt.place = place,
                Err(over) => attempt.over = Some(over),
            }
        }
        attempt
    }

    /// Charges the priced call and reports it as admitted, or finds the longest wait over all limits.
    pub(super) async fn charge(self, call: &Call) -> Result<Permit, Cause> {
        let (store, report) = (&self.meter.0.store, self.report(call));
        let Some(bill) = self.bill(call)? else {
            report();
            return Ok(Permit::free());
        };
        let cause = match self.over {
            None => match store.charge(&bill).await {
                Ok(receipt) => {
                    report();
                    return Ok(Permit::new(self.meter, receipt, self.place));
                }
                Err(cause) => cause,
            },
            Some(over) => Cause::Over(over.or_longer(store.peek(&bill).await)),
        };
        Err(cause.or_longer(next_call(self.meter, &bill)))
    }

    /// The same with nothing to await, for a meter whose store is `memory`.
    #[inline(always)]
    pub(super) fn charge_in(self, memory: &Memory, call: &Call) -> Result<Permit, Cause> {
        let report = self.report(call);
        let Some(bill) = self.bill(call)? else {
            report();
            return Ok(Permit::free());
        };
        let over = match self.over {
            None => match memory.charge_and(&bill, report) {
                Ok(receipt) => return Ok(Permit::new(self.meter, receipt, self.place)),
                Err(over) => over,
            },
            Some(over) => over.or_longer(memory.peek(&bill)),
        };
        Err(Cause::Over(over.or_longer(next_call(self.meter, &bill))))
    }

    #[inline(always)]
    fn report(&self, call: &'a Call) -> impl FnOnce() + use<'a> {
        let Self { meter, account, route, .. } = *self;
        move || meter.0.observer.observe(Some(account), route, call, None)
    }

    /// `None` if the account is exempt.
    #[inline(always)]
    fn bill(&self, call: &'a Call) -> Result<Option<Bill<'a>>, Cause> {
        let cost = price(self.route, call)?;
        let Some(payer) = self.payer else { return Ok(None) };
        let Allowance { ops, bytes, .. } = payer.allowance;
        let cost = cost.within(ops.burst, bytes.burst).map_err(Cause::Oversize)?;
        Ok(Some(Bill { payer, route: self.route, call, cost }))
    }
}

/// A refused attempt may have spent the last call, and the next attempt needs one too.
fn next_call(meter: &WriteMeter, bill: &Bill<'_>) -> Option<Over> {
    meter.0.gate.as_ref()?.peek(bill.payer.key, bill.call)
}

/// What a call costs, if that is within its route's limits.
#[inline(always)]
pub(super) fn price(route: &Route, call: &Call) -> Result<Cost, Cause> {
    route.price(call).map_err(|oversize| match oversize.unit {
        limit::OPS => Cause::TooManyWrites { writes: oversize.cost, max: oversize.max },
        _ => Cause::Oversize(oversize),
    })
}
