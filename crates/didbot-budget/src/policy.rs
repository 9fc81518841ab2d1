//! A server's routes, limits and plans, laid out for deciding.

use std::{
    collections::{BTreeMap, BTreeSet},
    hash::{BuildHasher, BuildHasherDefault, DefaultHasher},
    sync::Arc,
};

use crate::{
    batch,
    bucket::Rate,
    check::{self, Findings},
    limit::{BYTES, Figures, Limit, NAMED, OPS, Unit, name},
    options::{Options, Unlisted},
    path::{self, BUILT_IN_ROUTES, Paths},
    pattern::{self, Segment},
    plan::{Plan, Plans},
    route::{PaidBy, Route},
};

/// The routes, one list of limits, and each plan's figures for them.
///
/// ```
/// # use didbot_budget::*;
/// let mut send = Route::new("send");
/// send.path = Some("/channels/{channel}".into());
/// let writes = [Rate::per_hour(3_600, 1_000), Rate::per_hour(1 << 26, 1 << 23)];
/// # let options = Budget::builder().build()?.policy().options().clone();
/// let mut findings = Findings::default();
/// let policy = Policy::new(options, vec![send], writes.map(Some), Vec::new(), &mut findings);
/// assert!(findings.0.is_empty());
/// assert_eq!(policy.find("POST", "/channels/7").map(|route| &*route.name), Some("send"));
/// # Ok::<(), BudgetError>(())
/// ```
#[derive(Debug)]
pub struct Policy {
    options: Options,
    /// The built-in routes, the declared ones, the one for unlisted writes, and last the one for
    /// calls of any other name.
    routes: Vec<Route>,
    /// The index of each route that is not built in.
    names: BTreeMap<Arc<str>, usize>,
    paths: Option<Paths>,
    limits: Vec<Arc<Limit>>,
    plans: Plans,
}

/// The routes at the end of the list, which stand for what no other route does.
const CATCH_ALL_ROUTES: usize = 2;

impl Policy {
    /// Lays out the declared `routes`, the rates of ops and of bytes in `writes`, and the `named`
    /// limits. A rate of `None` binds nobody.
    ///
    /// It adds to `findings` what is wrong with them. If anything is, the policy is good only for
    /// looking at.
    pub fn new(
        options: Options,
        routes: Vec<Route>,
        writes: [Option<Rate>; NAMED],
        named: Vec<Limit>,
        findings: &mut Findings,
    ) -> Self {
        let limits = all_limits(writes, named);
        let mut defaults = Plan::new(&limits);
        for index in [OPS, BYTES] {
            defaults.figures[index] = writes[index].map(Figures::Bucket);
        }
        check::check(&options, &routes, &limits, findings);

        let mut policy = Self {
            routes: built_in_routes(&options),
            names: BTreeMap::new(),
            paths: None,
            limits: limits.clone(),
            plans: Plans { defaults, named: BTreeMap::new(), accounts: BTreeMap::new() },
            options,
        };
        let unlisted = with_max_bytes(Route::UNLISTED, policy.options.max_body_bytes);
        for route in routes.into_iter().chain([unlisted, Route::new("(other)")]) {
            policy.add_route(route, findings);
        }
        limits.iter().for_each(|limit| policy.add_limit(limit));
        check::check_scopes_fit(&policy.options, &policy.routes, &limits, findings);
        policy
    }

    fn add_route(&mut self, mut route: Route, findings: &mut Findings) {
        route.index = self.routes.len();
        route.body.batch = route.batch.as_deref().and_then(batch::pointer_steps);
        if let Some(path) = &route.path
            && let Ok(pattern) = pattern::parse(path)
        {
            let paths = self.paths.get_or_insert_default();
            if let Some(twin) =
                paths.insert(route.method(), &pattern, route.index, route.payer == PaidBy::Nobody)
            {
                let twin = &self.routes[twin].name;
                let message =
                    format_args!("{path:?} has the method and shape of routes.{twin}.path");
                findings.add(format_args!("routes.{}.path", route.name), message);
            }
            let last = pattern::segments(path).next_back().map(pattern::decode);
            route.last_segment = last.map(|last| String::from_utf8_lossy(&last).into());
            route.scopes.extend(pattern.into_iter().filter_map(|segment| match segment {
                Segment::Parameter(parameter) => Some(parameter),
                Segment::Literal(_) => None,
            }));
        }
        self.names.insert(route.name.clone(), route.index);
        self.routes.push(route);
    }

    fn add_limit(&mut self, limit: &Limit) {
        let is_listed = !limit.routes.is_empty();
        let spenders: BTreeSet<_> = match is_listed {
            true => limit.routes.iter().map(|name| self.route(name).index).collect(),
            false => (0..self.routes.len()).collect(),
        };
        for index in spenders {
            let route = &mut self.routes[index];
            if route.payer == PaidBy::Nobody {
                continue;
            }
            route.limits.push((limit.index, limit.weights.get(&*route.name).copied().unwrap_or(1)));
            // A blob is no record, and a body that is not counted has no size that bounds reading it.
            let is_blob = self.options.builtin_routes && &*route.name == "uploadBlob";
            let has_records = (route.record_method().is_some() || is_listed) && !is_blob;
            route.body.has_collections |=
                !limit.collections.is_empty() && has_records && route.max_bytes.is_some();
        }
    }

    /// Gives it plans, whose figures are for its [`limits`](Self::limits).
    #[must_use]
    pub fn with_plans(self, plans: Plans) -> Self {
        Self { plans, ..self }
    }

    /// What holds for every route and every account.
    #[inline]
    pub fn options(&self) -> &Options {
        &self.options
    }

    /// The figures of every account.
    #[inline]
    pub fn plans(&self) -> &Plans {
        &self.plans
    }

    /// The ops bucket, the bytes bucket, and then the named limits.
    #[inline]
    pub fn limits(&self) -> &[Arc<Limit>] {
        &self.limits
    }

    /// Every route. The last two stand for unlisted writes, and for calls whose name is no route's.
    #[inline]
    pub fn routes(&self) -> &[Route] {
        &self.routes
    }

    /// The built-in and the declared routes.
    pub fn named_routes(&self) -> &[Route] {
        &self.routes[..self.routes.len() - CATCH_ALL_ROUTES]
    }

    /// The routes that it was given.
    pub fn declared_routes(&self) -> &[Route] {
        &self.named_routes()[if self.options.builtin_routes { BUILT_IN_ROUTES.len() } else { 0 }..]
    }

    /// The routes that a request can be charged as.
    pub fn charged_routes(&self) -> impl Iterator<Item = &Route> + Clone {
        let is_charged = self.options.unlisted == Unlisted::Charge;
        let routes = &self.routes[..self.named_routes().len() + usize::from(is_charged)];
        routes.iter().filter(|route| route.payer != PaidBy::Nobody)
    }

    /// The largest body that is charged.
    pub fn largest_body(&self) -> u64 {
        self.charged_routes().filter_map(|route| route.max_bytes).max().unwrap_or(0)
    }

    /// The scope values that one account may have in use.
    pub fn max_scopes(&self) -> usize {
        self.options.max_scopes.map_or(usize::MAX, |max| max as usize)
    }

    /// The route of calls with this name.
    #[inline]
    pub fn route(&self, name: &str) -> &Route {
        let built_in = BUILT_IN_ROUTES.iter().position(|route| *route == name);
        let built_in = built_in.filter(|_| self.options.builtin_routes);
        let index = built_in.or_else(|| self.names.get(name).copied());
        &self.routes[index.unwrap_or(self.routes.len() - 1)]
    }

    /// The route that a request is charged as, or `None` if it is free.
    pub fn find(&self, method: &str, path: &str) -> Option<&Route> {
        let route = self.find_listed(method, path).or_else(|| self.find_unlisted(method, path));
        route.filter(|route| route.payer != PaidBy::Nobody)
    }

    /// The built-in or declared route that a request matches, even if nobody pays for it.
    pub fn find_listed(&self, method: &str, path: &str) -> Option<&Route> {
        let built_in = self.find_built_in(method, path);
        let Some(paths) = &self.paths else { return built_in };
        let Some(declared) = paths.find(method, path) else { return built_in };
        // Parameters that spell a built-in method do not buy its price. But no pattern hides the
        // built-in five where they are served: in `/xrpc/`, at the root or as the pattern spells it.
        let is_served = || {
            path::is_xrpc(path)
                && (paths.is_xrpc_route(declared) || pattern::segments(path).count() == 3)
        };
        Some(built_in.filter(|_| is_served()).unwrap_or(&self.routes[declared]))
    }

    /// The route that a request is charged as if it matches no other.
    pub fn find_unlisted(&self, method: &str, path: &str) -> Option<&Route> {
        let is_charged = matches!(method, "POST" | "PUT" | "PATCH" | "DELETE")
            && self.options.unlisted == Unlisted::Charge
            // On a PDS, only the built-in five of its many methods write records.
            && !(self.options.builtin_routes && path::is_xrpc_method(path));
        is_charged.then(|| &self.routes[self.routes.len() - CATCH_ALL_ROUTES])
    }

    /// The declared route whose pattern matches a request, even if a built-in one hides it.
    pub fn find_declared(&self, method: &str, path: &str) -> Option<&Route> {
        Some(&self.routes[self.paths.as_ref()?.find(method, path)?])
    }

    /// The built-in route that a path's last segment names, whatever comes before it.
    pub fn find_built_in(&self, method: &str, path: &str) -> Option<&Route> {
        let index = path::built_in(method, path).filter(|_| self.options.builtin_routes)?;
        Some(&self.routes[index])
    }
}

/// This is the one place where ops and bytes become limits.
fn all_limits(writes: [Option<Rate>; NAMED], named: Vec<Limit>) -> Vec<Arc<Limit>> {
    let built_in = [(name::OPS, Unit::Ops), (name::BYTES, Unit::Bytes)].into_iter().zip(writes);
    let built_in = built_in.map(|((name, unit), rate)| {
        Limit::new(name, unit, Figures::Bucket(rate.unwrap_or(Rate::per_hour(u64::MAX, u64::MAX))))
    });
    let number = |(index, limit): (usize, Limit)| {
        let kind = (&limit.name, limit.unit, limit.is_shared, limit.figures.rate().is_some());
        let digest = BuildHasherDefault::<DefaultHasher>::default().hash_one(kind);
        let id = if index < NAMED { index as u64 } else { digest.max(NAMED as u64) };
        Arc::new(Limit { index, id, ..limit })
    };
    built_in.chain(named).enumerate().map(number).collect()
}

fn built_in_routes(options: &Options) -> Vec<Route> {
    let route = |(index, name)| {
        let max_blob_bytes = options.max_blob_bytes.filter(|_| name == "uploadBlob");
        let mut route = with_max_bytes(name, max_blob_bytes.or(options.max_body_bytes));
        (route.index, route.last_segment) = (index, Some(format!("com.atproto.repo.{name}")));
        if name == "applyWrites" {
            (route.batch, route.max_batch_writes) =
                (Some("/writes".into()), options.max_batch_writes);
            route.body.batch = batch::pointer_steps("/writes");
        }
        route
    };
    BUILT_IN_ROUTES.into_iter().filter(|_| options.builtin_routes).enumerate().map(route).collect()
}

fn with_max_bytes(name: &str, max_bytes: Option<u64>) -> Route {
    Route { max_bytes: Some(max_bytes.unwrap_or(u64::MAX)), ..Route::new(name) }
}
