//! Resolves a call into its charges: which counters it spends, and how much of each.

use std::sync::Arc;

use didbot_budget::{
    BYTES, Budget, Call, Figures, Limit, Micros, NAMED, OPS, Oversize, Rate, Unit, name,
};

use crate::error::PaceError;

/// Identifies a call. A call that asked earlier has a lower number.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct CallId(pub(crate) u64);

/// One of the limits that a call can spend.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub(super) enum LimitId {
    /// A named bucket or a window, by its index in the budget.
    Named(usize),
    /// The limit that a server tells in its `RateLimit-*` headers, and not in a budget.
    Headers,
    Calls,
    InFlight,
    Ops,
    Bytes,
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
#[derive(Clone, Copy)]
pub(super) enum Rule {
    Bucket(Rate),
    Shared(Rate),
    /// The server may round a call's time up by as much as `rounding`.
    Window {
        limit: u64,
        period: Micros,
        rounding: Micros,
    },
    InFlight(Option<u32>),
    Headers {
        has_budget: bool,
    },
}

impl Charge {
    /// The charge of a request against the limit that the headers of its `endpoint` tell.
    pub(crate) fn for_headers(endpoint: &str, points: u64) -> Self {
        let key = Key { limit: LimitId::Headers, scope: Some(endpoint.as_bytes().into()) };
        Self { key, amount: points }
    }
}

impl Key {
    pub(super) fn unscoped(limit: LimitId) -> Self {
        Self { limit, scope: None }
    }
}

impl LimitId {
    /// The limits whose `remaining` a budget can tell.
    pub(super) fn with_remaining(budget: &Budget) -> impl Iterator<Item = Self> {
        let named = (NAMED..budget.policy().limits().len()).map(Self::Named);
        let all = named.chain([Self::Ops, Self::Bytes]);
        all.filter(|limit| limit.remaining(budget).is_some())
    }

    /// The name that its refusals and errors carry.
    pub(super) fn name(self, budget: &Budget) -> &str {
        match self {
            Self::Named(index) => &budget.policy().limits()[index].name,
            Self::Headers => "RateLimit",
            Self::Calls => name::CALLS,
            Self::InFlight => name::IN_FLIGHT,
            Self::Ops => name::OPS,
            Self::Bytes => name::BYTES,
        }
    }

    /// How it is counted, or `None` if it does not bind this account.
    pub(super) fn rule(self, budget: &Budget) -> Option<Rule> {
        let policy = budget.policy();
        let binds = budget.is_enforced() && !budget.is_exempt();
        let own = match self {
            Self::Headers => {
                let has_budget = budget.ops().or(budget.bytes()).is_some()
                    || budget.is_exempt()
                    || policy.limits().len() > NAMED
                    || !policy.declared_routes().is_empty()
                    || policy.options().calls.is_on()
                    || budget.max_body_bytes().is_some();
                return Some(Rule::Headers { has_budget });
            }
            Self::InFlight => {
                return Some(Rule::InFlight(policy.options().calls.in_flight.filter(|_| binds)));
            }
            Self::Named(index) => match Rule::of(&policy.limits()[index]) {
                shared @ Rule::Shared(_) => return budget.is_enforced().then_some(shared),
                own => own,
            },
            Self::Calls => Rule::Bucket(policy.options().calls.rate()?),
            Self::Ops => Rule::Bucket(policy.plans().defaults.figures[OPS]?.rate()?),
            Self::Bytes => Rule::Bucket(policy.plans().defaults.figures[BYTES]?.rate()?),
        };
        binds.then_some(own)
    }

    /// What `budget` says is left of it.
    pub(super) fn remaining(self, budget: &Budget) -> Option<u64> {
        match self {
            Self::Named(index) => budget.remaining(&budget.policy().limits()[index]),
            Self::Ops => budget.ops()?.remaining(),
            Self::Bytes => budget.bytes()?.remaining(),
            Self::Headers | Self::Calls | Self::InFlight => None,
        }
    }

    /// The limit in the budget `new` that has the same name, unit and scope as this one in `old`.
    pub(super) fn translate(self, old: &Budget, new: &Budget) -> Option<Self> {
        let Self::Named(index) = self else { return Some(self) };
        let old = &old.policy().limits()[index];
        let is_same = |new: &Arc<Limit>| {
            (&new.name, new.unit, &new.scope) == (&old.name, old.unit, &old.scope)
        };
        new.policy().limits().iter().position(is_same).map(Self::Named)
    }
}

impl Rule {
    fn of(named: &Limit) -> Self {
        match named.figures {
            Figures::Bucket(rate) if named.is_shared => Self::Shared(rate),
            Figures::Bucket(rate) => Self::Bucket(rate),
            Figures::Window { limit, period } => {
                let rounding = if named.unit == Unit::Calls { 0 } else { period.div_ceil(100) };
                Self::Window { limit, period, rounding }
            }
        }
    }
}

/// The charges of a call, in the order in which the schedule checks them.
///
/// A call holds back later calls at the first counter that has no room for it. The limits that
/// few calls spend therefore come first, and ops and bytes last. Every call has an in-flight
/// charge, even with no cap, because that counter also sets the pace after a refusal.
pub(super) fn charges(budget: &Budget, call: &Call, headers: Option<&Charge>) -> Vec<Charge> {
    let policy = budget.policy();
    let route = policy.route(call.name());
    let cost = route.cost(call);
    let value = |scope: &str| call.scope(scope).map(Arc::<[u8]>::from);
    let charge = |limit, scope, amount| Charge { key: Key { limit, scope }, amount };

    let mut named = route.limits.clone();
    named.retain(|&(index, _)| index >= NAMED);
    named.sort_by_key(|&(index, _)| {
        let limit = &policy.limits()[index];
        (limit.collections.is_empty(), limit.scope.is_none(), limit.is_shared)
    });
    let named = named.into_iter().filter_map(|(index, weight)| {
        let limit = &policy.limits()[index];
        let scope = match &limit.scope {
            Some(scope) => Some(value(scope)?),
            None => None,
        };
        Some(charge(LimitId::Named(index), scope, limit.amount(weight, call, cost)))
    });
    let calls_scope = policy.options().calls.scope.as_deref().and_then(value);
    (headers.cloned().into_iter())
        .chain(named)
        .chain([
            charge(LimitId::Calls, calls_scope.clone(), 1),
            charge(LimitId::InFlight, calls_scope, 1),
            charge(LimitId::Ops, None, cost.ops),
            charge(LimitId::Bytes, None, cost.bytes),
        ])
        .filter(|charge| charge.amount > 0 && charge.key.limit.rule(budget).is_some())
        .collect()
}

/// The same as [`charges`], but an error if no wait can make the call fit.
pub(crate) fn checked_charges(
    budget: &Budget,
    call: &Call,
    headers: Option<&Charge>,
) -> Result<Vec<Charge>, PaceError> {
    if budget.is_enforced() {
        let burst = |limit: LimitId| match limit.rule(budget) {
            Some(Rule::Bucket(rate)) => rate.burst,
            _ => u64::MAX,
        };
        let cost = budget.policy().route(call.name()).price(call);
        let cost = cost.map_err(PaceError::oversize)?;
        for (unit, cost, limit) in
            [(Unit::Ops, cost.ops, LimitId::Ops), (Unit::Bytes, cost.bytes, LimitId::Bytes)]
        {
            if cost > burst(limit) {
                return Err(PaceError::oversize(Oversize { unit, cost, max: burst(limit) }));
            }
        }
    }
    let charges = charges(budget, call, headers);
    for &Charge { ref key, amount } in &charges {
        if let LimitId::Named(index) = key.limit
            && let limit = &budget.policy().limits()[index]
            && amount > limit.figures.capacity()
        {
            return Err(PaceError::over_capacity(limit, amount));
        }
    }
    Ok(charges)
}
