//! Finds the limits that can never bind, and the calls that can never pass.

use std::collections::HashSet;

use didbot_budget::{Figures, Findings, Route, Unit};
use didbot_serve::write_meter::config::{Allowance, Counter, Owner, Settings};
use serde::Serialize;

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
pub(super) fn too_large(settings: &Settings) -> Vec<TooLarge> {
    let (counters, mut found) = (settings.counters(), Vec::new());
    for Owner { key, allowance, inherited } in settings.owners() {
        for counter in &counters {
            let most = counter.figures(allowance).capacity();
            if inherited.is_some_and(|it| counter.figures(it).capacity() == most) {
                continue;
            }
            let routes_over = |amount: fn((u64, u64)) -> u64| {
                let routes = settings.rules.named_routes().iter();
                let over = routes.filter(|it| amount(counter.amounts(it).into_inner()) > most);
                Vec::from_iter(over.map(|route| route.name.to_string()))
            };
            let routes = routes_over(|(_, largest)| largest);
            if !routes.is_empty() {
                found.push(TooLarge {
                    key: counter.capacity_key(key.as_deref()),
                    unit: counter.limit.unit,
                    most,
                    collections: counter.limit.collections.clone(),
                    routes,
                    closed_routes: routes_over(|(smallest, _)| smallest),
                });
            }
        }
    }
    found
}

pub(super) fn warn(settings: &Settings, warnings: &mut Findings) {
    for TooLarge { key, most, closed_routes, .. } in too_large(settings) {
        if !closed_routes.is_empty() {
            let routes = closed_routes.join(", ");
            let message = format_args!(
                "{most} is below the smallest call of {routes}, so none can pass; raise it"
            );
            warnings.add(key, message);
        }
    }
    never_binding(settings, warnings);
}

fn never_binding(settings: &Settings, warnings: &mut Findings) {
    let (counters, routes) = (settings.counters(), settings.rules.named_routes());
    let allowances = possible_allowances(settings);
    let refuses_first = |first: &Counter, second: &Counter| {
        counts_all_of(first, second, settings.rules.routes())
            && allowances.iter().all(|it| is_within(first.figures(it), second.figures(it)))
    };
    for counter in counters.iter().filter(|counter| counter.index.is_some()) {
        // A route without a path is called from code, which may give it any cost.
        let may_spend = |route: &Route| {
            *counter.amounts(route).end() > 0
                || (route.last_segment.is_none() && counter.weight(route).is_some())
        };
        // Of two limits that are alike, only the later is needless.
        let is_tighter = |other: &&Counter| {
            other.index != counter.index
                && refuses_first(other, counter)
                && (other.index < counter.index || !refuses_first(counter, other))
        };
        let why = if !routes.is_empty() && !routes.iter().any(may_spend) {
            let what = match counter.limit.collections.is_empty() {
                true => counter.limit.unit.as_str(),
                false => "records",
            };
            format!("none of its routes has {what} to count; name one that has in `routes`")
        } else if let Some(other) = counters.iter().find(is_tighter) {
            let other = other.index.map_or("[writes]".into(), |_| other.limit.key());
            format!("{other} always refuses first; lower its figures, or remove it")
        } else {
            continue;
        };
        warnings.add(counter.limit.key(), format_args!("it can never bind, as {why}"));
    }
}

/// The host may put any account on any plan, and the account's own keys then change that plan.
fn possible_allowances(settings: &Settings) -> HashSet<Allowance> {
    let mut allowances = HashSet::new();
    for account in settings.accounts.keys().map(|it| Some(it.as_str())).chain([None]) {
        let plans = settings.plans.keys().map(|it| Some(it.as_str())).chain([None]);
        allowances.extend(plans.filter_map(|plan| settings.allowance(account, plan)));
    }
    allowances
}

/// Whether every call spends at least as much of `wide` as of `narrow`, and calls that share a
/// counter of `narrow` share one of `wide`.
fn counts_all_of(wide: &Counter, narrow: &Counter, routes: &[Route]) -> bool {
    let (ours, theirs) = (&wide.limit, &narrow.limit);
    let covers = |route: &Route| match (wide.weight(route), narrow.weight(route)) {
        (_, None) => true,
        (None, Some(_)) => false,
        (Some(_), Some(weight)) if (ours.unit, theirs.unit) == (Unit::Ops, Unit::Calls) => {
            route.ops >= weight
        }
        (Some(own), Some(weight)) => ours.unit == theirs.unit && own >= weight,
    };
    (ours.is_shared || !theirs.is_shared)
        && (ours.scope.is_none() || ours.scope == theirs.scope)
        && (ours.collections.is_empty() || ours.collections == theirs.collections)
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
