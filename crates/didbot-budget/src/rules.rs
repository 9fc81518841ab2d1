//! A service's rules, laid out for look-up: which route a request is, and what a call costs.

use std::{
    collections::{BTreeMap, BTreeSet},
    sync::Arc,
};

use crate::{
    batch::{self, BatchError, BodyFormat},
    bucket::Rate,
    call::Call,
    check::{self, Findings},
    limit::{Figures, Limit, Unit},
    path::{self, BUILT_IN_ROUTES, Paths},
    pattern::{self, Parameter, Segment},
    spec::{Counts, RouteSpec, Spec},
    window::Window,
};

/// The methods that write records, which a limit with `collections` reads without being told to.
const RECORD_METHODS: [&str; 4] = ["createRecord", "putRecord", "deleteRecord", "applyWrites"];

/// The names of the limits that are built in.
pub mod limit {
    pub const OPS: &str = "ops";
    pub const BYTES: &str = "bytes";
    pub const CALLS: &str = "calls";
    pub const IN_FLIGHT: &str = "in_flight";
    pub const SCOPES: &str = "scopes";
    pub const ALL: [&str; 5] = [OPS, BYTES, CALLS, IN_FLIGHT, SCOPES];
}

/// What a call takes from an account's two buckets.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Cost {
    pub ops: u64,
    pub bytes: u64,
}

/// A call that no wait can make fit.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
#[error("the call is {cost} {unit}, and the most that can be admitted is {max}")]
pub struct Oversize {
    /// [`limit::OPS`] or [`limit::BYTES`].
    pub unit: &'static str,
    pub cost: u64,
    pub max: u64,
}

impl Cost {
    /// Checks that neither part is over its maximum.
    #[inline]
    pub fn within(self, max_ops: u64, max_bytes: u64) -> Result<Self, Oversize> {
        if self.ops > max_ops {
            Err(Oversize { unit: limit::OPS, cost: self.ops, max: max_ops })
        } else if self.bytes > max_bytes {
            Err(Oversize { unit: limit::BYTES, cost: self.bytes, max: max_bytes })
        } else {
            Ok(self)
        }
    }
}

/// A built-in or declared route.
#[derive(Debug)]
pub struct Route {
    /// Its place in [`Rules::routes`].
    pub index: usize,
    pub name: Arc<str>,
    /// What a call costs, or each element if it is a batch.
    pub ops: u32,
    /// `None` if its bodies are neither limited nor charged.
    pub max_bytes: Option<u64>,
    /// The most elements in a batch. Set for the routes whose ops are counted from their bodies.
    pub max_batch_writes: Option<u32>,
    /// The named limits that it spends, as places in [`Rules::limits`], each with its weight.
    pub limits: Vec<(usize, u32)>,
    /// The windows of calls that it spends, as places in [`Rules::windows`].
    pub windows: Vec<usize>,
    /// The parameters of its path.
    pub scopes: Vec<Parameter>,
    body: BodyFormat,
    /// The last segment of its path. For an XRPC method, that is the method's full name.
    pub last_segment: Option<String>,
}

impl Route {
    /// Whether its body must be read to price a call: for a batch's length, or for collections.
    #[inline]
    pub fn reads_body(&self) -> bool {
        self.max_batch_writes.is_some() || self.body.has_collections
    }

    /// Whether the collections of its records are read from its body.
    pub fn reads_collections(&self) -> bool {
        self.body.has_collections
    }

    /// Which of `createRecord`, `putRecord`, `deleteRecord` and `applyWrites` it is, in any namespace.
    pub fn record_method(&self) -> Option<&'static str> {
        let (_, name) = self.last_segment.as_ref()?.rsplit_once('.')?;
        RECORD_METHODS.into_iter().find(|it| it.eq_ignore_ascii_case(name))
    }

    /// Sets the ops, bytes and collections of `call` from its whole body.
    pub fn read(&self, body: &[u8], call: &mut Call) -> Result<(), BatchError> {
        let mut ops = self.ops;
        if self.reads_body() {
            let mut records = self.body.read(body, self.max_batch_writes.unwrap_or(1))?;
            ops = ops.saturating_mul(records.count.max(1));
            records.collections.values_mut().for_each(|it| *it = it.saturating_mul(self.ops));
            call.set_collections(records.collections);
        }
        call.set_cost(ops, if self.max_bytes.is_some() { body.len() as u64 } else { 0 });
        Ok(())
    }

    /// The most that one request can cost.
    pub fn max_cost(&self) -> Cost {
        let ops = u64::from(self.ops) * u64::from(self.max_batch_writes.unwrap_or(1));
        Cost { ops, bytes: self.max_bytes.unwrap_or(0) }
    }

    /// What a call of this route costs, whether or not that is within the route's limits.
    #[inline]
    pub fn cost(&self, call: &Call) -> Cost {
        let bytes = if self.max_bytes.is_some() { call.bytes() } else { 0 };
        Cost { ops: call.ops().unwrap_or(self.ops).into(), bytes }
    }

    /// What a call of this route costs, if that is within the route's limits.
    #[inline]
    pub fn price(&self, call: &Call) -> Result<Cost, Oversize> {
        let max = self.max_cost();
        let max_ops = if self.max_batch_writes.is_some() { max.ops } else { u64::MAX };
        self.cost(call).within(max_ops, max.bytes)
    }

    /// The call that a request for `path` makes, before its body is known.
    #[inline]
    pub fn call(&self, path: &str) -> Call {
        let mut call = Call::new(&self.name).with_ops(self.ops);
        for scope in &self.scopes {
            scope.with_value(path, |value| call.set_scope(&scope.name, value));
        }
        call
    }
}

/// The rules that hold for every account.
#[derive(Debug)]
pub struct Rules {
    spec: Spec,
    /// The built-in routes, the declared ones, and last the one for calls of any other name.
    routes: Vec<Route>,
    declared: BTreeMap<String, usize>,
    paths: Option<Paths>,
    limits: Vec<Limit>,
    windows: Vec<Window>,
}

impl Rules {
    /// Lays out `spec`, and adds to `findings` what is wrong with it. If anything is, the rules
    /// are good only for looking at.
    pub fn new(spec: Spec, findings: &mut Findings) -> Self {
        check::check(&spec, findings);
        let (routes, declared, limits, windows) = Default::default();
        let base =
            Spec { builtin_routes: spec.builtin_routes, limits: spec.limits, ..Spec::default() };
        let mut rules = Self { spec: base, routes, declared, paths: None, limits, windows };
        for name in BUILT_IN_ROUTES.into_iter().filter(|_| spec.builtin_routes) {
            let max_bytes = spec.limits.max_blob_bytes.filter(|_| name == "uploadBlob");
            let batch = (name == "applyWrites").then(|| "/writes".into());
            let route =
                rules.add_route(name, &RouteSpec { max_bytes, batch, ..Default::default() });
            route.last_segment = Some(format!("com.atproto.repo.{name}"));
        }
        for (name, route) in &spec.routes {
            let index = rules.add_route(name, route).index;
            rules.declared.insert(name.clone(), index);
            rules.add_path(index, route, findings);
        }
        rules.add_route("(other)", &RouteSpec { max_bytes: Some(u64::MAX), ..Default::default() });
        for (name, it) in &spec.buckets {
            let limit = Limit::new(name, it.unit(), &it.counts, Figures::Bucket(it.rate()));
            rules.add_limit(Limit { is_shared: it.shared, ..limit }, &it.counts);
        }
        for (name, it) in &spec.windows {
            rules.add_limit(Limit::new(name, it.unit(), &it.counts, it.figures()), &it.counts);
        }
        rules.spec = spec;
        check::check_scopes_fit(&rules, findings);
        rules
    }

    fn add_route(&mut self, name: &str, spec: &RouteSpec) -> &mut Route {
        let limits = self.spec.limits;
        let max_bytes = spec.max_bytes.or(limits.max_body_bytes).unwrap_or(u64::MAX);
        let max_writes = spec.max_batch_writes.or(limits.max_batch_writes).unwrap_or(u32::MAX);
        let batch = spec.batch.as_deref().and_then(batch::pointer_steps);
        self.routes.push_mut(Route {
            index: self.routes.len(),
            name: name.into(),
            ops: spec.ops,
            max_bytes: spec.count_bytes.then_some(max_bytes),
            max_batch_writes: batch.is_some().then_some(max_writes),
            limits: Vec::new(),
            windows: Vec::new(),
            scopes: Vec::new(),
            body: BodyFormat { batch, has_collections: false },
            last_segment: None,
        })
    }

    fn add_path(&mut self, index: usize, spec: &RouteSpec, findings: &mut Findings) {
        let Some(path) = &spec.path else { return };
        let Ok(pattern) = pattern::parse(path) else { return };
        if let Some(twin) =
            self.paths.get_or_insert_default().insert(spec.method(), &pattern, index)
        {
            let (name, twin) = (&self.routes[index].name, &self.routes[twin].name);
            let message = format_args!("{path:?} has the method and shape of routes.{twin}.path");
            findings.add(format_args!("routes.{name}.path"), message);
        }
        let route = &mut self.routes[index];
        let last = path::segments(path).next_back().map(path::decode);
        route.last_segment = last.map(|it| String::from_utf8_lossy(&it).into());
        route.scopes.extend(pattern.into_iter().filter_map(|segment| match segment {
            Segment::Parameter(parameter) => Some(parameter),
            Segment::Literal(_) => None,
        }));
    }

    fn add_limit(&mut self, limit: Limit, counts: &Counts) {
        let is_listed = !counts.routes.is_empty();
        let covered: BTreeSet<_> = match is_listed {
            true => counts.routes.iter().map(|name| self.route(name).index).collect(),
            false => (0..self.routes.len()).collect(),
        };
        if let (Unit::Calls, Figures::Window { limit: calls, period }) = (limit.unit, limit.figures)
        {
            covered.iter().for_each(|&it| self.routes[it].windows.push(self.windows.len()));
            let (name, scope) = (limit.name.clone(), limit.scope.clone());
            self.windows.push(Window {
                name,
                limit: calls.try_into().unwrap_or(u32::MAX),
                period,
                scope,
            });
        }
        for index in covered {
            let route = &mut self.routes[index];
            let weight = counts.weights.get(&*route.name).copied().unwrap_or(1);
            route.limits.push((self.limits.len(), weight));
            // A blob is no record, and a body that is not counted has no size that bounds reading it.
            let is_blob = self.spec.builtin_routes && &*route.name == "uploadBlob";
            let has_records = (route.record_method().is_some() || is_listed) && !is_blob;
            route.body.has_collections |=
                !limit.collections.is_empty() && has_records && route.max_bytes.is_some();
        }
        self.limits.push(limit);
    }

    /// The rules as they were stated.
    pub fn spec(&self) -> &Spec {
        &self.spec
    }

    /// Every route. The last stands for calls whose name is no route's.
    #[inline]
    pub fn routes(&self) -> &[Route] {
        &self.routes
    }

    /// The built-in and the declared routes.
    pub fn named_routes(&self) -> &[Route] {
        &self.routes[..self.routes.len() - 1]
    }

    /// The named buckets and then the windows, each in the order of their names.
    #[inline]
    pub fn limits(&self) -> &[Limit] {
        &self.limits
    }

    /// Every window of calls, in the order of their names.
    #[inline]
    pub fn windows(&self) -> &[Window] {
        &self.windows
    }

    /// The bucket that every attempt spends, if it is on.
    pub fn calls_rate(&self) -> Option<Rate> {
        let per_second = self.spec.calls.per_second?;
        Some(Rate::per_second(
            per_second.into(),
            self.spec.calls.burst.unwrap_or(per_second).into(),
        ))
    }

    /// The scope values that one account may have in use.
    pub fn max_scopes(&self) -> usize {
        self.spec.max_scopes.map_or(usize::MAX, |max| max as usize)
    }

    /// The route of calls with this name.
    #[inline]
    pub fn route(&self, name: &str) -> &Route {
        let built_in = BUILT_IN_ROUTES.iter().position(|route| *route == name);
        let built_in = built_in.filter(|_| self.spec.builtin_routes);
        let index = built_in.or_else(|| self.declared.get(name).copied());
        &self.routes[index.unwrap_or(self.routes.len() - 1)]
    }

    /// The route that meters a request, if any does.
    pub fn find(&self, method: &str, path: &str) -> Option<&Route> {
        let built_in = self.find_built_in(method, path);
        let Some(paths) = &self.paths else { return built_in };
        let Some(declared) = paths.find(method, path) else { return built_in };
        // Parameters that spell a built-in method do not buy its price. But no pattern hides the
        // built-in five where they are served: in `/xrpc/`, at the root or as the pattern spells it.
        let is_served = || {
            path::is_xrpc(path)
                && (paths.is_xrpc_route(declared) || path::segments(path).count() == 3)
        };
        Some(built_in.filter(|_| is_served()).unwrap_or(&self.routes[declared]))
    }

    /// The declared route whose pattern matches a request, even if a built-in one hides it.
    pub fn find_declared(&self, method: &str, path: &str) -> Option<&Route> {
        Some(&self.routes[self.paths.as_ref()?.find(method, path)?])
    }

    /// The built-in route that a path's last segment names, whatever comes before it.
    pub fn find_built_in(&self, method: &str, path: &str) -> Option<&Route> {
        let index = path::built_in(method, path).filter(|_| self.spec.builtin_routes)?;
        Some(&self.routes[index])
    }
}
