//! One payer's limits as they are now, and what they would do to a call.

use std::{sync::Arc, time::SystemTime};

use didbot_budget::{Figures, Limit, OPS, PaidBy, Plan, Plans, Policy, Unit};
use didbot_serve::write_meter::{Account, Call, WriteMeter};

pub(super) struct Standing {
    pub(super) policy: Arc<Policy>,
    pub(super) plan: Plan,
    /// The limits that bind it, on the routes that it can pay for.
    pub(super) levels: Vec<Level>,
}

pub(super) struct Level {
    pub(super) limit: Arc<Limit>,
    pub(super) figures: Figures,
    /// `None` if the limit has a scope, or if the store is down.
    pub(super) remaining: Option<u64>,
}

/// What keeps a call from passing at once.
pub(super) enum Obstacle<'a> {
    /// It has more of this unit than its route takes from anyone.
    Route(Unit),
    /// The limit's capacity is 0.
    Closed(&'a Level),
    /// It costs more than the limit ever has.
    Capacity(&'a Level),
    /// It costs more than the limit has now.
    Spent(&'a Level),
}

impl Standing {
    pub(super) async fn of(payer: &Account, meter: &WriteMeter) -> Self {
        let (policy, budget) = (meter.policy(), meter.budget(payer).await);
        let is_address = payer.address().is_some();
        let plan = match is_address {
            true => policy.plans().get(Some(Plans::ANONYMOUS)).clone(),
            false => policy.plans().of(payer.as_str(), SystemTime::now()).clone(),
        };
        let level = |limit: &Arc<Limit>| {
            let figures =
                plan.figures[limit.index].filter(|_| is_spent_by(limit, is_address, &policy))?;
            Some(Level { limit: Arc::clone(limit), figures, remaining: budget.remaining(limit) })
        };
        let levels = policy.limits().iter().filter_map(level).collect();
        Self { policy, plan, levels }
    }

    pub(super) fn is_blocked(&self) -> bool {
        self.plan.figures[OPS].is_some_and(|figures| figures.capacity() == 0)
    }

    pub(super) fn level(&self, name: &str) -> Option<&Level> {
        self.levels.iter().find(|level| *level.limit.name == *name)
    }

    /// Of its own limits, the one that it has used the most of, and that part in percent.
    pub(super) fn most_used(&self) -> Option<(&Level, u64)> {
        let own = self.levels.iter().filter(|level| !level.limit.is_shared);
        let used = own.filter_map(|level| Some((level, level.percent_used()?)));
        used.rev().max_by_key(|(_, percent)| *percent)
    }

    /// The gravest obstacle to `call`. A call on record has lost its collections, so the limit that
    /// it is known to spend is named in `spends`.
    pub(super) fn obstacle(&self, call: &Call, spends: Option<&str>) -> Option<Obstacle<'_>> {
        let route = self.policy.route(call.name());
        let cost = match route.price(call) {
            Ok(cost) => cost,
            Err(oversize) => return Some(Obstacle::Route(oversize.unit)),
        };
        let charges = self.levels.iter().filter_map(|level| {
            let amount = level.limit.amount(route.weight(&level.limit)?, call, cost);
            let amount = amount.max((spends == Some(&level.limit.name)).into());
            (amount > 0).then_some((level, amount))
        });
        let first = |is_so: fn(&Level, u64) -> bool| {
            charges.clone().find(|&(level, amount)| is_so(level, amount)).map(|(level, _)| level)
        };
        let closed = first(|level, _| level.figures.capacity() == 0);
        let too_small = first(|level, amount| level.figures.capacity() < amount);
        let spent = first(|level, amount| level.remaining.is_some_and(|left| left < amount));
        closed
            .map(Obstacle::Closed)
            .or(too_small.map(Obstacle::Capacity))
            .or(spent.map(Obstacle::Spent))
    }
}

impl Level {
    pub(super) fn percent_used(&self) -> Option<u64> {
        let capacity = u128::from(self.figures.capacity());
        let used = capacity.saturating_sub(self.remaining?.into());
        Some((100 * used).checked_div(capacity)? as u64)
    }
}

/// Whether any route that accounts pay for, or any that addresses do, spends `limit`.
pub(super) fn is_spent_by(limit: &Limit, is_address: bool, policy: &Policy) -> bool {
    let other = if is_address { PaidBy::Account } else { PaidBy::Address };
    policy.charged_routes().any(|route| route.payer != other && route.weight(limit).is_some())
}
