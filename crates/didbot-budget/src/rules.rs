//! A service's rules, laid out for look-up: which route a request is, and which limits there are.

use std::collections::{BTreeMap, BTreeSet};

use crate::{
    batch::{self, BodyFormat},
    bucket::Rate,
    check::{self, Findings},
    limit::{Figures, Limit},
    path::{self, BUILT_IN_ROUTES, Paths},
    pattern::{self, Segment},
    route::Route,
    spec::{Counts, RouteSpec, Spec},
};

/// The names of the limits that are built in.
pub mod name {
    pub const OPS: &str = "ops";
    pub const BYTES: &str = "bytes";
    pub const CALLS: &str = "calls";
    pub const IN_FLIGHT: &str = "in_flight";
    pub const SCOPES: &str = "scopes";
    pub const ALL: [&str; 5] = [OPS, BYTES, CALLS, IN_FLIGHT, SCOPES];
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
}

impl Rules {
    /// Lays out `spec`, and adds to `findings` what is wrong with it. If anything is, the rules
    /// are good only for looking at.
    pub fn new(spec: Spec, findings: &mut Findings) -> Self {
        check::check(&spec, findings);
        let (routes, declared, limits) = Default::default();
        let base =
            Spec { builtin_routes: spec.builtin_routes, limits: spec.limits, ..Spec::default() };
        let mut rules = Self { spec: base, routes, declared, paths: None, limits };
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
