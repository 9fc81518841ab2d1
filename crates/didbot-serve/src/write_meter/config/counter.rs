//! The ops bucket, the bytes bucket and the named limits, in one form for reasoning about a config.

use std::ops::RangeInclusive;

use didbot_budget::{Figures, Limit, Route, Unit};

use crate::write_meter::config::{allowance::Allowance, settings::Settings};

/// A bucket or a window that calls are counted in.
#[derive(Clone, Debug)]
pub struct Counter {
    /// What it counts, and its default figures.
    pub limit: Limit,
    /// Its place in `Rules::limits`, or `None` for the two buckets of `[writes]`.
    pub index: Option<usize>,
}

impl Settings {
    /// The ops bucket, the bytes bucket, and then each of `Rules::limits`.
    pub fn counters(&self) -> Vec<Counter> {
        let built_in = [(Unit::Ops, self.writes.ops), (Unit::Bytes, self.writes.bytes)];
        let built_in = built_in.map(|(unit, rate)| {
            let (name, figures) = (unit.as_str().into(), Figures::Bucket(rate));
            let limit =
                Limit { name, unit, scope: None, is_shared: false, figures, collections: vec![] };
            Counter { limit, index: None }
        });
        let named = self.rules.limits().iter().cloned().enumerate();
        let named = named.map(|(index, limit)| Counter { limit, index: Some(index) });
        built_in.into_iter().chain(named).collect()
    }
}

impl Counter {
    /// Its figures for an account with this allowance.
    pub fn figures(&self, allowance: &Allowance) -> Figures {
        match (self.index, self.limit.unit) {
            (Some(index), _) => allowance.named[index],
            (None, Unit::Bytes) => Figures::Bucket(allowance.bytes),
            (None, _) => Figures::Bucket(allowance.ops),
        }
    }

    /// The key with which `owner` sets its capacity. No owner means the defaults.
    pub fn capacity_key(&self, owner: Option<&str>) -> String {
        let own = match (self.index, self.limit.figures) {
            (None, _) => return format!("{}.{}_burst", owner.unwrap_or("writes"), self.limit.unit),
            (_, Figures::Bucket(_)) => format!("{}.burst", self.limit.key()),
            (_, Figures::Window { .. }) => format!("{}.limit", self.limit.key()),
        };
        owner.map_or(own.clone(), |owner| format!("{owner}.{own}"))
    }

    /// The weight of `route` in it, or `None` if it does not count that route.
    pub fn weight(&self, route: &Route) -> Option<u32> {
        let Some(index) = self.index else { return Some(1) };
        route.limits.binary_search_by_key(&index, |it| it.0).ok().map(|at| route.limits[at].1)
    }

    /// The least and the most that a request of `route` spends of it, if the request is in its
    /// scope and its collections.
    pub fn amounts(&self, route: &Route) -> RangeInclusive<u64> {
        let Some(weight) = self.weight(route).map(u64::from) else { return 0..=0 };
        match self.limit.unit {
            Unit::Calls => weight..=weight,
            Unit::Bytes => 0..=route.max_cost().bytes,
            Unit::Ops if !self.limit.collections.is_empty() && !route.reads_collections() => 0..=0,
            Unit::Ops => route.ops.into()..=route.max_cost().ops,
        }
    }

    /// Whether it counts a route's calls together, whatever their scopes and collections.
    pub fn is_unconditional(&self) -> bool {
        self.limit.scope.is_none() && self.limit.collections.is_empty()
    }
}
