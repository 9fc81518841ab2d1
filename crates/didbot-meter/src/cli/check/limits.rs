//! Finds the limits that can never bind, the calls that can never pass, and the plans that nobody is on.

use std::{collections::HashSet, sync::Arc, time::SystemTime};

use didbot_budget::{
    Counts, Figures, Findings, Limit, NAMED, Owner, PaidBy, Plan, Plans, Policy, Route, Unit,
};
use serde::Serialize;

use crate::setup::Setup;

/// The calls that are larger than one limit's burst, or one window's limit.
#[derive(Serialize)]
pub(super) struct TooLarge {
    /// The key that sets `most`.
    pub(super) key: String,
    pub(super) unit: Unit,
    pub(super) most: u64,
    /// Only the records in these count. None means that everything does.
    pub(super) collections: Vec<String>,
    /// The routes that can have such calls.
    pub(super) routes: Vec<String>,
    /// Those of them whose smallest call is too large.
    #[serde(skip)]
    closed_routes: Vec<String>,
}

/// Each figure that some call within `[limits]` is over.
pub(super) fn too_large(policy: &Policy) -> Vec<TooLarge> {
    let mut found = Vec::new();
    for ref owner @ Owner { ref key, plan, inherited } in policy.plans().owners() {
        let is_anonymous = plan.name.as_deref() == Some(Plans::ANONYMOUS);
        let routes = policy.named_routes().iter();
        let routes = routes.filter(|route| !is_anonymous || route.payer != PaidBy::Account);
        for (limit, figures) in owner.own_figures(policy.limits()) {
            let most = figures.capacity();
            let inherited = inherited.and_then(|plan| plan.figures[limit.index]);
            // A figure of 0 closes the limit on purpose.
            if most == 0 || inherited.is_some_and(|figures| figures.capacity() == most) {
                continue;
            }
            let routes_over = |amount: fn((u64, u64)) -> u64| {
                let over =
                    routes.clone().filter(|route| amount(route.amounts(limit).into_inner()) > most);
                Vec::from_iter(over.map(|route| route.name.to_string()))
            };
            let routes = routes_over(|(_, largest)| largest);
            if !routes.is_empty() {
                found.push(TooLarge {
                    key: limit.figure_key(key.as_deref(), figures.capacity_key()),
                    unit: limit.unit,
                    most,
                    collections: limit.collections.clone(),
                    routes,
                    closed_routes: routes_over(|(smallest, _)| smallest),
                });
            }
        }
    }
    found
}

pub(super) fn warn(setup @ Setup { policy, .. }: &Setup, warnings: &mut Findings) {
    for TooLarge { key, most, closed_routes, .. } in too_large(policy) {
        if !closed_routes.is_empty() {
            let routes = closed_routes.join(", ");
            let message = format_args!(
                "{most} is below the smallest call of {routes}, so none can pass; raise it"
            );
            warnings.add(key, message);
        }
    }
    never_binding(policy, warnings);
    unused_plans(setup, warnings);
}

/// An app may name any plan in its code. In the proxy, only the config can.
fn unused_plans(setup @ Setup { config, policy, .. }: &Setup, warnings: &mut Findings) {
    let (plans, now) = (policy.plans(), SystemTime::now());
    let named = plans.accounts.keys().filter_map(|account| plans.of(account, now).name.as_deref());
    let mut used: HashSet<_> = named.collect();
    let has_addresses = config.addresses.is_some()
        || policy.charged_routes().any(|route| route.payer != PaidBy::Account);
    used.extend(has_addresses.then_some(Plans::ANONYMOUS));
    for name in plans.named.keys().filter(|name| !used.contains(name.as_str())) {
        let why = match name.as_str() {
            Plans::ANONYMOUS => "no address ever pays; give a route payer = \"address\"".into(),
            _ if setup.is_for_proxy() => format!(
                "the proxy takes plans only from [accounts]; run `didbot-meter account HANDLE --plan {name}`"
            ),
            _ => continue,
        };
        warnings.add(format_args!("plans.{name}"), format_args!("nobody is on it, as {why}"));
    }
}

fn never_binding(policy: &Policy, warnings: &mut Findings) {
    let (limits, routes) = (policy.limits(), Vec::from_iter(policy.charged_routes()));
    let plans = possible_plans(policy);
    let refuses_first = |first: &Limit, second: &Limit| {
        counts_all_of(first, second, policy.routes())
            && plans.iter().all(|plan| {
                let both = plan.figures[first.index].zip(plan.figures[second.index]);
                both.is_none_or(|(tight, loose)| is_within(tight, loose))
            })
    };
    for limit in &limits[NAMED..] {
        // A route without a path is called from code, which may give it any cost.
        let may_spend = |route: &Route| {
            *route.amounts(limit).end() > 0
                || (route.last_segment.is_none()
                    && !route.is_unlisted()
                    && route.weight(limit).is_some())
        };
        // Of two limits that are alike, only the later is needless.
        let is_tighter = |other: &&Arc<Limit>| {
            other.index != limit.index
                && refuses_first(other, limit)
                && (other.index < limit.index || !refuses_first(limit, other))
        };
        let why = if !routes.is_empty() && !routes.iter().any(|route| may_spend(route)) {
            let what = match limit.collections.is_empty() {
                true => limit.unit.as_str(),
                false => "records",
            };
            format!("none of its routes has {what} to count; name one that has in `routes`")
        } else if let Some(other) = limits.iter().find(is_tighter) {
            let other = if other.index < NAMED { "[writes]".into() } else { other.key() };
            format!("{other} always refuses first; lower its figures, or remove it")
        } else {
            continue;
        };
        warnings.add(limit.key(), format_args!("it can never bind, as {why}"));
    }
}

/// The host may put any account on any plan, and the account's own keys then change that plan.
fn possible_plans(policy: &Policy) -> HashSet<Plan> {
    let (plans, mut possible) = (policy.plans(), HashSet::new());
    for own in plans.accounts.values().map(Some).chain([None]) {
        let names = plans.named.keys().map(|name| Some(name.as_str())).chain([None]);
        possible.extend(names.map(|name| plans.resolve(own, name, &[]).into_owned()));
    }
    possible
}

/// Whether every call spends at least as much of `wide` as of `narrow`, and calls that share a
/// counter of `narrow` share one of `wide`.
fn counts_all_of(wide: &Limit, narrow: &Limit, routes: &[Route]) -> bool {
    let covers = |route: &Route| match (route.weight(wide), route.weight(narrow)) {
        (_, None) => true,
        (None, Some(_)) => false,
        (Some(_), Some(weight)) if (wide.unit, narrow.unit) == (Unit::Ops, Unit::Calls) => {
            route.ops >= weight
        }
        (Some(own), Some(weight)) => wide.unit == narrow.unit && own >= weight,
    };
    (wide.counts == Counts::All || wide.counts == narrow.counts)
        && (wide.is_shared || !narrow.is_shared)
        && (wide.scope.is_none() || wide.scope == narrow.scope)
        && (wide.collections.is_empty() || wide.collections == narrow.collections)
        && routes.iter().all(covers)
}

/// Whether `loose` admits all the traffic that `tight` does.
fn is_within(tight: Figures, loose: Figures) -> bool {
    match loose {
        Figures::Window { limit, period } => tight.most_in(period) <= limit,
        Figures::Bucket(rate) => {
            let (amount, period) = tight.sustained();
            tight.capacity() <= rate.burst && rate.scaled(amount) <= rate.refilled(period)
        }
    }
}
