//! Resolves a call into its charges: which limits it spends, for which scope values, and how much.

use std::{collections::HashMap, sync::Arc};

use compact_str::CompactString;
use didbot_budget::{
    Call,
    internal::{Cost, Micros, Oversize, Rate, Route, Rules, limit},
};
use didbot_config::internal::{Allowance, Settings};
use smallvec::SmallVec;

use super::{
    account::Account,
    key::{Key, Prehashed, Secret},
    refusal::{Cause, Exceeded},
};

/// The [`Limit::position`] of the ops bucket.
pub(super) const OPS: usize = 0;
/// The [`Limit::position`] of the bytes bucket.
pub(super) const BYTES: usize = 1;

/// One bucket or window, with the figures that some accounts have for it.
#[derive(Debug)]
pub(super) struct Limit {
    /// Differs if the figures do, so state that keeps it knows the rate that it was counted at.
    pub(super) id: LimitId,
    /// Its place in every [`Plan`]: ops, bytes, then the named limits.
    pub(super) position: usize,
    pub(super) name: CompactString,
    pub(super) unit: Unit,
    pub(super) scope: Option<Box<str>>,
    pub(super) kind: Kind,
}

/// An index into [`Policy::limits`].
pub(super) type LimitId = u32;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Unit {
    Ops,
    Bytes,
    Calls,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(super) enum Kind {
    Bucket(Rate),
    Window { size: u64, period: Micros },
}

impl Limit {
    /// Its burst, or the most in one period.
    pub(super) fn size(&self) -> u64 {
        match self.kind {
            Kind::Bucket(rate) => rate.burst,
            Kind::Window { size, .. } => size,
        }
    }

    /// Its refusal of `cost`, when it has `left` and will have enough after `wait`.
    pub(super) fn exceeded(&self, cost: u64, left: u64, wait: Micros) -> Exceeded {
        let span = match self.kind {
            Kind::Bucket(rate) => rate.time_to_fill(),
            Kind::Window { period, .. } => period,
        };
        Exceeded { name: self.name.clone(), wait, cost, left, size: self.size(), span }
    }
}

/// What a call spends of one limit.
#[derive(Clone, Copy)]
pub(super) struct Charge<'a> {
    pub(super) limit: &'a Arc<Limit>,
    /// The name and the value of the limit's scope, if it has one.
    pub(super) scope: Option<(&'a str, &'a [u8])>,
    pub(super) amount: u64,
}

/// All that a call spends. A store reserves the whole list, or none of it.
pub(super) type Charges<'a> = SmallVec<[Charge<'a>; 4]>;

/// An account, with its key and its limits.
#[derive(Clone, Copy)]
pub(super) struct Payer<'a> {
    #[cfg_attr(not(feature = "redis"), expect(dead_code))]
    pub(super) account: &'a Account,
    pub(super) key: Key,
    pub(super) plan: &'a Plan,
}

/// The limits of some accounts.
pub(super) struct Plan {
    /// `None` if the accounts are exempt.
    pub(super) allowance: Option<Allowance>,
    /// By [`Limit::position`]. `None` where a limit does not bind these accounts.
    limits: Box<[Option<Arc<Limit>>]>,
}

impl Plan {
    /// A charge of nothing for each limit that has no scope, to ask a store what is left.
    pub(super) fn unscoped(&self) -> Charges<'_> {
        let limits = self.limits.iter().flatten().filter(|limit| limit.scope.is_none());
        limits.map(|limit| Charge { limit, scope: None, amount: 0 }).collect()
    }
}

pub(super) struct Policy {
    pub(super) rules: Arc<Rules>,
    pub(super) secret: Secret,
    /// Every limit of every plan, by [`LimitId`].
    pub(super) limits: Arc<[Arc<Limit>]>,
    pub(super) default: Plan,
    accounts: HashMap<Key, Plan, Prehashed>,
    /// For each route, the positions of the limits that it spends.
    by_route: Vec<Vec<usize>>,
}

impl Policy {
    pub(super) fn new(settings: &Settings) -> Self {
        let (rules, secret) = (settings.rules.clone(), Secret::random());
        let mut plans = PlanBuilder { rules: &rules, limits: Vec::new(), ids: HashMap::new() };
        let default = plans.build(Some(settings.writes.clone()));
        let account =
            |(name, own): (&String, &Option<_>)| (secret.account(name), plans.build(own.clone()));
        let accounts = settings.accounts.iter().map(account).collect();
        let positions = |route: &Route| {
            [OPS, BYTES].into_iter().chain(route.windows.iter().map(|index| index + 2)).collect()
        };
        let by_route = rules.routes().iter().map(positions).collect();
        Self { limits: plans.limits.into(), rules, secret, default, accounts, by_route }
    }

    pub(super) fn payer<'a>(&'a self, account: &'a Account) -> Payer<'a> {
        let key = self.secret.account(account.as_str());
        Payer { account, key, plan: self.accounts.get(&key).unwrap_or(&self.default) }
    }

    /// Fills `charges` with those of a call. Fails if no wait could make the call fit.
    pub(super) fn resolve<'a>(
        &self,
        payer: &Payer<'a>,
        route: &Route,
        call: &'a Call,
        charges: &mut Charges<'a>,
    ) -> Result<(), Cause> {
        let cost = price(route, call)?;
        for &position in &self.by_route[route.index] {
            let Some(limit) = &payer.plan.limits[position] else { continue };
            let scope = match limit.scope.as_deref().map(|name| (name, call.scope(name))) {
                Some((_, None)) => continue,
                Some((name, Some(value))) => Some((name, value)),
                None => None,
            };
            let (amount, unit) = match limit.unit {
                Unit::Ops => (cost.ops, limit::OPS),
                Unit::Bytes => (cost.bytes, limit::BYTES),
                Unit::Calls => (1, limit::CALLS),
            };
            if amount > limit.size() {
                return Err(Cause::Oversize(Oversize { unit, cost: amount, max: limit.size() }));
            }
            charges.push(Charge { limit, scope, amount });
        }
        Ok(())
    }
}

/// What a call costs, if that is within its route's limits.
fn price(route: &Route, call: &Call) -> Result<Cost, Cause> {
    route.price(call).map_err(|oversize| match oversize.unit {
        limit::OPS => Cause::TooManyWrites { writes: oversize.cost, max: oversize.max },
        _ => Cause::Oversize(oversize),
    })
}

/// Makes plans that share their equal limits.
struct PlanBuilder<'a> {
    rules: &'a Rules,
    limits: Vec<Arc<Limit>>,
    ids: HashMap<(usize, Kind), LimitId>,
}

impl PlanBuilder<'_> {
    fn build(&mut self, allowance: Option<Allowance>) -> Plan {
        let positions = 0..2 + self.rules.windows().len();
        let limits =
            positions.map(|position| Some(self.limit(position, allowance.as_ref()?))).collect();
        Plan { allowance, limits }
    }

    fn limit(&mut self, position: usize, allowance: &Allowance) -> Arc<Limit> {
        let (name, unit, scope, kind) = match position {
            OPS => (limit::OPS, Unit::Ops, &None, Kind::Bucket(allowance.ops)),
            BYTES => (limit::BYTES, Unit::Bytes, &None, Kind::Bucket(allowance.bytes)),
            _ => {
                let window = &self.rules.windows()[position - 2];
                let kind = Kind::Window { size: window.limit.into(), period: window.period };
                (&*window.name, Unit::Calls, &window.scope, kind)
            }
        };
        let id = *self.ids.entry((position, kind)).or_insert_with(|| {
            let (id, name, scope) = (self.limits.len() as LimitId, name.into(), scope.clone());
            self.limits.push(Arc::new(Limit { id, position, name, unit, scope, kind }));
            id
        });
        self.limits[id as usize].clone()
    }
}
