//! A budget's JSON form.
//!
//! Pacers of version 0.1 must still read it. They ignore unknown keys, but reject a whole budget
//! for one route or window that they do not understand, and take every window for one of calls.
//! What they would reject, or be slowed by, is therefore told under keys that they do not know:
//! `pattern`, `everyRoute`, `moreRoutes` and `moreWindows`.

use std::collections::BTreeMap;

use serde::{Deserialize, Deserializer, Serialize, Serializer, de};

use crate::{
    budget::{Budget, HourlyBudget, Stated},
    limit::Unit,
    path::{self, BUILT_IN_ROUTES},
    pattern,
    route::Route,
    rules::Rules,
    spec::{BucketSpec, CallsSpec, LimitsSpec, RouteSpec, Spec, WindowSpec, is_default},
};

impl Serialize for Budget {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        Told::new(self).serialize(serializer)
    }
}

impl<'de> Deserialize<'de> for Budget {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        Told::deserialize(deserializer)?.into_stated().check().map_err(de::Error::custom)
    }
}

#[derive(Debug, Default, Serialize, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct Told {
    #[serde(skip_serializing_if = "is_default")]
    ops: Option<HourlyBudget>,
    #[serde(skip_serializing_if = "is_default")]
    bytes: Option<HourlyBudget>,
    #[serde(skip_serializing_if = "is_default")]
    exempt: bool,
    #[serde(skip_serializing_if = "is_default")]
    enforced: Option<bool>,
    #[serde(skip_serializing_if = "is_default")]
    plan: Option<String>,
    #[serde(skip_serializing_if = "is_default")]
    builtin_routes: Option<bool>,
    #[serde(skip_serializing_if = "is_default")]
    limits: LimitsSpec,
    #[serde(skip_serializing_if = "is_default")]
    calls: CallsSpec,
    #[serde(skip_serializing_if = "is_default")]
    routes: BTreeMap<String, ToldRoute>,
    #[serde(skip_serializing_if = "is_default")]
    more_routes: BTreeMap<String, ToldRoute>,
    #[serde(skip_serializing_if = "is_default")]
    buckets: BTreeMap<String, ToldLimit<BucketSpec>>,
    #[serde(skip_serializing_if = "is_default")]
    windows: BTreeMap<String, ToldLimit<WindowSpec>>,
    #[serde(skip_serializing_if = "is_default")]
    more_windows: BTreeMap<String, ToldLimit<WindowSpec>>,
    #[serde(skip_serializing_if = "is_default")]
    max_scopes: Option<u32>,
}

#[derive(Debug, PartialEq, Serialize, Deserialize)]
struct ToldRoute {
    #[serde(flatten)]
    spec: RouteSpec,
    /// The path, if a 0.1 pacer would reject it.
    #[serde(skip_serializing_if = "is_default")]
    pattern: Option<String>,
}

#[derive(Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
struct ToldLimit<S> {
    #[serde(flatten)]
    spec: S,
    /// Whether `routes` is there only because a 0.1 pacer requires it.
    #[serde(default, skip_serializing_if = "is_default")]
    every_route: bool,
    #[serde(skip_serializing_if = "is_default")]
    remaining: Option<u64>,
}

impl Told {
    fn new(budget: &Budget) -> Self {
        let rules = budget.rules();
        let spec = rules.spec().clone();
        let mut told = Self {
            ops: budget.ops(),
            bytes: budget.bytes(),
            exempt: budget.is_exempt(),
            enforced: (!budget.is_enforced()).then_some(false),
            plan: budget.plan().map(Into::into),
            builtin_routes: (!spec.builtin_routes).then_some(false),
            limits: spec.limits,
            calls: spec.calls,
            max_scopes: spec.max_scopes,
            ..Self::default()
        };
        for (name, mut spec) in spec.routes {
            let method = spec.method().to_ascii_uppercase();
            let pattern = spec.path.take_if(|path| {
                !pattern::has_only_whole_parameters(path) || path::built_in(&method, path).is_some()
            });
            let is_reserved = BUILT_IN_ROUTES.contains(&name.as_str());
            let routes = if is_reserved { &mut told.more_routes } else { &mut told.routes };
            routes.insert(name, ToldRoute { spec, pattern });
        }
        let mut remaining = budget.named_limits().map(|limit| limit.remaining());
        for (name, spec) in spec.buckets {
            let remaining = remaining.next().flatten();
            told.buckets.insert(name, ToldLimit { spec, every_route: false, remaining });
        }
        for (name, spec) in spec.windows {
            let remaining = remaining.next().flatten();
            let mut window = ToldLimit { spec, every_route: false, remaining };
            if let Some(routes) = routes_as_calls(&window.spec, rules) {
                window.every_route = window.spec.counts.routes.is_empty();
                window.spec.counts.routes = routes;
                told.windows.insert(name, window);
            } else {
                told.more_windows.insert(name, window);
            }
        }
        told
    }

    fn into_stated(self) -> Stated {
        let mut spec = Spec {
            builtin_routes: self.builtin_routes.unwrap_or(true),
            limits: self.limits,
            calls: self.calls,
            max_scopes: self.max_scopes,
            ..Spec::default()
        };
        for (name, route) in self.routes.into_iter().chain(self.more_routes) {
            let path = route.spec.path.or(route.pattern);
            spec.routes.insert(name, RouteSpec { path, ..route.spec });
        }
        let mut remaining = BTreeMap::new();
        for (name, bucket) in self.buckets {
            remaining.insert(name.clone(), bucket.remaining);
            spec.buckets.insert(name, bucket.spec);
        }
        for (name, mut window) in self.windows.into_iter().chain(self.more_windows) {
            if window.every_route {
                window.spec.counts.routes.clear();
            }
            remaining.insert(name.clone(), window.remaining);
            spec.windows.insert(name, window.spec);
        }
        let Told { ops, bytes, exempt, enforced, plan, .. } = self;
        Stated { ops, bytes, exempt, enforced, plan, spec, remaining }
    }
}

/// The routes to tell with a window, if a pacer that counts 1 for each of their calls would count
/// no more than the meter does.
fn routes_as_calls(window: &WindowSpec, rules: &Rules) -> Option<Vec<String>> {
    let spends = |route: &Route| match window.unit() {
        Unit::Ops => route.ops > 0,
        Unit::Bytes => route.max_bytes.is_some(),
        Unit::Calls => true,
    };
    let listed = &window.counts.routes;
    if !window.counts.collections.is_empty() || window.limit > u32::MAX.into() {
        None
    } else if listed.is_empty() {
        let routes = rules.named_routes().iter().filter(|route| spends(route));
        Some(Vec::from_iter(routes.map(|route| route.name.to_string()))).filter(|it| !it.is_empty())
    } else {
        listed.iter().all(|name| spends(rules.route(name))).then(|| listed.clone())
    }
}
