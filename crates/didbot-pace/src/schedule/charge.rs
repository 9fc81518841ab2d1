//! Resolves a call into its charges: which counters it spends, and how much of each.

use std::{sync::Arc, time::Duration};

use didbot_budget::{Budget, Call, Counts, Figures, Limit, Micros, NAMED, Rate, Unit, name};

use crate::error::PaceError;

/// The name of a limit that is known only from an endpoint's headers and refusals.
pub(crate) const ENDPOINT: &str = "RateLimit";

/// Identifies a call. A call that asked earlier has a lower number.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct CallId(pub(crate) u64);

/// What a caller asks to spend.
#[derive(Clone, Copy)]
pub(crate) struct Demand<'a> {
    /// The call that the account pays for, if it does.
    pub(crate) call: Option<&'a Call>,
    /// The charge against its endpoint's own limit, if it is an HTTP request.
    pub(crate) endpoint: Option<&'a Charge>,
}

/// One of the limits that a call can spend.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub(super) enum LimitId {
    /// A bucket or a window, by its [`Limit::id`], which is the same in later budgets.
    Listed(u64),
    Endpoint,
    Calls,
    InFlight,
}

/// Names a counter: a limit, as it is counted for one scope value or for the whole account.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub(super) struct Key {
    pub(super) limit: LimitId,
    pub(super) scope: Option<Arc<[u8]>>,
}

/// What a call spends of one counter.
#[derive(Clone, Debug, PartialEq)]
pub(crate) struct Charge {
    pub(super) key: Key,
    pub(super) amount: u64,
}

/// How a limit is counted, with its figures.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Rule {
    Bucket(Rate),
    Shared(Rate),
    /// The server may round a call's time up by `rounding`, and holds a call that is `hold` early.
    Window {
        limit: u64,
        period: Micros,
        rounding: Micros,
        hold: Micros,
    },
    InFlight(Option<u32>),
    Endpoint {
        has_budget: bool,
    },
}

impl<'a> Demand<'a> {
    pub(crate) fn of(call: &'a Call) -> Self {
        Self { call: Some(call), endpoint: None }
    }
}

impl Charge {
    pub(crate) fn for_endpoint(endpoint: &str, points: u64) -> Self {
        let key = Key { limit: LimitId::Endpoint, scope: Some(endpoint.as_bytes().into()) };
        Self { key, amount: points }
    }
}

impl Key {
    pub(super) fn unscoped(limit: &Limit) -> Self {
        Self { limit: LimitId::Listed(limit.id), scope: None }
    }
}

impl LimitId {
    pub(super) fn listed(self, budget: &Budget) -> Option<&Limit> {
        let mut limits = budget.policy().limits().iter();
        limits.find(|limit| self == Self::Listed(limit.id)).map(Arc::as_ref)
    }

    /// The name that its refusals and errors carry.
    pub(super) fn name(self, budget: &Budget) -> &str {
        match self {
            Self::Listed(_) => self.listed(budget).map_or("", |limit| &limit.name),
            Self::Endpoint => ENDPOINT,
            Self::Calls => name::CALLS,
            Self::InFlight => name::IN_FLIGHT,
        }
    }

    /// How it is counted, or `None` if it does not bind this account.
    pub(super) fn rule(self, budget: &Budget) -> Option<Rule> {
        let (policy, binds) = (budget.policy(), budget.is_enforced() && !budget.is_exempt());
        let calls = &policy.options().calls;
        let limit = match self {
            Self::Endpoint => return Some(Rule::Endpoint { has_budget: is_own(budget) }),
            Self::InFlight => return Some(Rule::InFlight(calls.in_flight.filter(|_| binds))),
            Self::Calls => return calls.rate().filter(|_| binds).map(Rule::Bucket),
            Self::Listed(_) => self.listed(budget)?,
        };
        match policy.plans().defaults.figures[limit.index]? {
            Figures::Bucket(rate) if limit.is_shared => {
                budget.is_enforced().then_some(Rule::Shared(rate))
            }
            Figures::Bucket(rate) => binds.then_some(Rule::Bucket(rate)),
            Figures::Window { limit: most, period } => {
                let rounding = if limit.unit == Unit::Calls { 0 } else { period.div_ceil(100) };
                let hold = budget.hold().unwrap_or(Duration::ZERO).as_micros();
                let hold = hold.try_into().unwrap_or(Micros::MAX);
                binds.then_some(Rule::Window { limit: most, period, rounding, hold })
            }
        }
    }

    /// What `budget` says is left of it.
    pub(super) fn remaining(self, budget: &Budget) -> Option<u64> {
        budget.remaining(self.listed(budget)?)
    }

    pub(super) fn counts(self, budget: &Budget) -> Counts {
        self.listed(budget).map_or(Counts::All, |limit| limit.counts)
    }
}

/// Whether `budget` tells of a meter at all.
pub(crate) fn is_metered(budget: &Budget) -> bool {
    let (policy, options) = (budget.policy(), budget.policy().options());
    budget.is_exempt()
        || policy.plans().defaults.figures.iter().any(Option::is_some)
        || !policy.declared_routes().is_empty()
        || options.calls.is_on()
        || options.max_batch_writes.is_some()
        || budget.max_blob_bytes().is_some()
}

/// Whether `budget` is what a meter tells a caller that it does not know.
pub(crate) fn is_default(budget: &Budget) -> bool {
    budget.ops().is_some_and(|ops| ops.remaining().is_none())
}

/// Whether `budget` is that of the account that asked.
pub(crate) fn is_own(budget: &Budget) -> bool {
    is_metered(budget) && !is_default(budget)
}

/// The charges of a call, in the order in which the schedule checks them.
///
/// A call holds back later calls at the first counter that has no room for it. The limits that
/// few calls spend therefore come first, and ops and bytes last. Every call has an in-flight
/// charge, even with no cap, because that counter also sets the pace after a refusal.
pub(super) fn charges(budget: &Budget, demand: Demand<'_>) -> Vec<Charge> {
    let mut charges = Vec::from_iter(demand.endpoint.cloned());
    let Some(call) = demand.call else { return charges };
    let policy = budget.policy();
    let route = policy.route(call.name());
    let cost = route.cost(call);
    let value = |scope: &str| call.scope(scope).map(Arc::<[u8]>::from);
    let charge = |limit, scope, amount| Charge { key: Key { limit, scope }, amount };
    let listed = |&(index, weight): &(usize, u32)| {
        let limit = &policy.limits()[index];
        let scope = match &limit.scope {
            Some(scope) => Some(value(scope)?),
            None => None,
        };
        Some(charge(LimitId::Listed(limit.id), scope, limit.amount(weight, call, cost)))
    };

    let (writes, mut named): (Vec<_>, Vec<_>) =
        route.limits.iter().copied().partition(|&(index, _)| index < NAMED);
    named.sort_by_key(|&(index, _)| {
        let limit = &policy.limits()[index];
        (limit.collections.is_empty(), limit.scope.is_none(), limit.is_shared)
    });
    let calls_scope = policy.options().calls.scope.as_deref().and_then(value);
    charges.extend(named.iter().filter_map(listed));
    charges
        .extend([LimitId::Calls, LimitId::InFlight].map(|id| charge(id, calls_scope.clone(), 1)));
    charges.extend(writes.iter().filter_map(listed));
    charges.retain(|charge| charge.amount > 0 && charge.key.limit.rule(budget).is_some());
    charges
}

/// The same as [`charges`], but an error if no wait can make the call fit.
pub(crate) fn checked_charges(
    budget: &Budget,
    demand: Demand<'_>,
) -> Result<Vec<Charge>, PaceError> {
    if let Some(call) = demand.call.filter(|_| budget.is_enforced()) {
        budget.policy().route(call.name()).price(call).map_err(PaceError::oversize)?;
    }
    let charges = charges(budget, demand);
    for &Charge { ref key, amount } in &charges {
        if let Some(limit) = key.limit.listed(budget)
            && amount > limit.figures.capacity()
        {
            return Err(PaceError::over_capacity(limit, amount));
        }
    }
    Ok(charges)
}
