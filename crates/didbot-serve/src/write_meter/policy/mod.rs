//! Resolves a call into its charges: which limits it spends, for which scope values, and how much.

mod limit;
mod plan;

use std::sync::Arc;

use crate::write_meter::config::Settings;
use didbot_budget::{Call, Oversize, Route, Rules, Unit};

use self::plan::Plans;
pub(super) use self::{
    limit::{BYTES, Charge, Charges, Kind, Limit, LimitId, NAMED, OPS, Settlement},
    plan::Plan,
};
use super::{
    account::Account,
    key::{Key, Secret},
    refusal::Cause,
};

/// An account, with its key and its limits.
#[derive(Clone, Copy)]
pub(super) struct Payer<'a> {
    pub(super) account: &'a Account,
    pub(super) key: Key,
    pub(super) plan: &'a Plan,
}

impl<'a> Payer<'a> {
    /// The value of a scope. An account's beats a call's.
    pub(super) fn scope(&self, name: &str, call: &'a Call) -> Option<&'a [u8]> {
        self.account.scope(name).or_else(|| call.scope(name))
    }

    /// A charge of nothing for each limit that needs no call's scope, to ask a store what is left.
    pub(super) fn own_limits(&self) -> Charges<'a> {
        let charge = |limit: &'a Arc<Limit>| {
            let scope = match limit.rule.scope.as_deref() {
                Some(name) => Some((name, self.account.scope(name)?)),
                None => None,
            };
            Some(Charge { limit, scope, amount: 0 })
        };
        self.plan.limits.iter().flatten().filter_map(charge).collect()
    }
}

pub(super) struct Policy {
    pub(super) rules: Arc<Rules>,
    pub(super) secret: Secret,
    /// Every limit of every plan, by [`LimitId`].
    pub(super) limits: Arc<[Arc<Limit>]>,
    plans: Plans,
    /// For each route, the position and the weight of each limit that it spends.
    by_route: Vec<Vec<(usize, u32)>>,
}

impl Policy {
    pub(super) fn new(settings: &Settings) -> Self {
        let (rules, secret) = (settings.rules.clone(), Secret::random());
        let (plans, limits) = Plans::new(settings, &secret);
        let positions = |route: &Route| {
            let named = route.limits.iter().map(|&(index, weight)| (NAMED + index, weight));
            [(OPS, 1), (BYTES, 1)].into_iter().chain(named).collect()
        };
        let by_route = rules.routes().iter().map(positions).collect();
        Self { rules, secret, limits, plans, by_route }
    }

    #[inline]
    pub(super) fn payer<'a>(&'a self, account: &'a Account) -> Payer<'a> {
        let key = self.secret.account(account.as_str());
        Payer { account, key, plan: self.plans.of(key, account.plan()) }
    }

    pub(super) fn default_plan(&self) -> &Plan {
        self.plans.default()
    }

    /// Fills `charges` with those of a call.
    ///
    /// A charge of no ops or no bytes is kept, since settling may raise it. It waits only while its
    /// limit is in debt, or while a shared bucket holds less than the account must leave.
    #[inline]
    pub(super) fn resolve<'a>(
        &self,
        payer: &Payer<'a>,
        route: &Route,
        call: &'a Call,
        charges: &mut Charges<'a>,
    ) {
        let cost = route.cost(call);
        for &(position, weight) in &self.by_route[route.index] {
            let Some(limit) = &payer.plan.limits[position] else { continue };
            let scope = match limit.rule.scope.as_deref().map(|it| (it, payer.scope(it, call))) {
                Some((_, None)) => continue,
                Some((name, Some(value))) => Some((name, value)),
                None => None,
            };
            let amount = limit.rule.amount(weight, call, cost);
            if amount > 0 || limit.rule.collections.is_empty() {
                charges.push(Charge { limit, scope, amount });
            }
        }
    }
}

/// Checks that some wait could make a call fit its route and all its limits.
#[inline]
pub(super) fn check_size(
    payer: &Payer<'_>,
    route: &Route,
    call: &Call,
    charges: &[Charge<'_>],
) -> Result<(), Cause> {
    route.price(call).map_err(|oversize| match oversize.unit == Unit::Ops.as_str() {
        true => {
            let writes = |ops: u64| ops.div_ceil(route.ops.into());
            Cause::TooManyWrites { writes: writes(oversize.cost), max: writes(oversize.max) }
        }
        false => Cause::Oversize(oversize),
    })?;
    let Some(&Charge { limit, amount, .. }) = charges.iter().find(|it| it.amount > it.limit.size())
    else {
        return Ok(());
    };
    let (unit, size) = (limit.rule.unit, limit.size());
    let has_plan = payer.plan.allowance.as_ref().is_some_and(|it| it.plan.is_some());
    Err(if limit.position < NAMED && !has_plan {
        Cause::Oversize(Oversize { unit: unit.as_str(), cost: amount, max: size })
    } else {
        Cause::LargerThanLimit { name: limit.rule.name.clone(), unit, amount, size }
    })
}
