//! Finds where the parts of a policy contradict each other. Keys are named as a config file spells them.

use std::{collections::BTreeSet, fmt, sync::Arc};

use crate::{
    batch,
    limit::{Figures, Limit, NAMED, Unit, name},
    options::Options,
    path::{self, BUILT_IN_ROUTES},
    pattern,
    route::Route,
};

const MAX_WEIGHT: u32 = 1_000;

/// One thing that is wrong with one key.
#[derive(Clone, Debug, PartialEq, Eq, serde::Serialize)]
pub struct Finding {
    /// The key, such as `writes.ops_burst`.
    pub key: String,
    /// Its value, the limit that it breaks, and the fix.
    pub message: String,
}

impl fmt::Display for Finding {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}: {}", self.key, self.message)
    }
}

/// All that a check has found. Displayed a line each.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Findings(pub Vec<Finding>);

impl Findings {
    /// Adds a finding.
    pub fn add(&mut self, key: impl fmt::Display, message: impl fmt::Display) {
        self.0.push(Finding { key: key.to_string(), message: message.to_string() });
    }

    /// Adds a finding if `value` is set to 0.
    pub fn not_zero(&mut self, key: impl fmt::Display, value: Option<impl Into<u64>>) {
        if value.map(Into::into) == Some(0) {
            self.add(key, "0 would refuse calls for good; the least value that passes is 1");
        }
    }

    /// Adds a finding if `name` is ill-formed or among `taken`.
    pub fn name(&mut self, key: &str, name: &str, taken: &[&str]) {
        let is_allowed = |byte: u8| byte.is_ascii_alphanumeric() || b"_.-".contains(&byte);
        if !(1..=64).contains(&name.len()) || !name.bytes().all(is_allowed) {
            self.add(key, "a name is 1 to 64 of A-Z, a-z, 0-9, `_`, `.` and `-`");
        } else if taken.contains(&name) {
            self.add(key, "this name is built in; choose another");
        }
    }
}

impl fmt::Display for Findings {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.0.iter().try_for_each(|finding| write!(f, "\n  {finding}"))
    }
}

pub(crate) fn check(
    options: &Options,
    routes: &[Route],
    limits: &[Arc<Limit>],
    findings: &mut Findings,
) {
    let calls = &options.calls;
    findings.not_zero("limits.max_batch_writes", options.max_batch_writes);
    findings.not_zero("limits.max_body_bytes", options.max_body_bytes);
    findings.not_zero("limits.max_blob_bytes", options.max_blob_bytes);
    findings.not_zero("limits.max_scopes", options.max_scopes);
    findings.not_zero("calls.per_second", calls.per_second);
    findings.not_zero("calls.burst", calls.burst);
    findings.not_zero("calls.in_flight", calls.in_flight);
    if calls.burst.is_some() && calls.per_second.is_none() {
        findings.add("calls.burst", "nothing would refill it; set calls.per_second too");
    }
    let built_in: &[_] = if options.builtin_routes { &BUILT_IN_ROUTES } else { &[] };
    let taken = [built_in, &name::ALL].concat();
    for route in routes {
        let key = format!("routes.{}", route.name.escape_debug());
        findings.name(&key, &route.name, &taken);
        check_route(&key, route, options, findings);
        check_batch(&key, route, findings);
    }
    limits.iter().for_each(|limit| check_figures(limit, findings));
    let route_names = routes.iter().map(|route| &*route.name).chain(built_in.iter().copied());
    let (route_names, mut limit_names) = (route_names.collect(), BTreeSet::new());
    for limit in limits[NAMED..].iter().rev() {
        findings.name(&limit.key(), &limit.name, &[BUILT_IN_ROUTES, name::ALL].concat());
        if !limit_names.insert(&limit.name) {
            let message = "a window has this name too, and a refusal names only one; rename either";
            findings.add(limit.key(), message);
        }
        check_what_it_counts(limit, &route_names, findings);
    }
}

fn check_route(key: &str, route: &Route, options: &Options, findings: &mut Findings) {
    let method = route.method();
    if method.is_empty() || !method.bytes().all(|byte| byte.is_ascii_alphabetic() || byte == b'-') {
        findings.add(format_args!("{key}.method"), format_args!("{method:?} is no HTTP method"));
    }
    let Some(pattern) = &route.path else { return };
    let has_method = |name| [name, path::ANY_METHOD].contains(&&*method.to_ascii_uppercase());
    let is_built_in = options.builtin_routes && path::built_in("POST", pattern).is_some();
    let is_budget = options.builtin_routes && path::is_budget_path(pattern);
    let is_taken = (is_built_in && has_method("POST")) || (is_budget && has_method("GET"));
    let fault = pattern::parse(pattern).err().or(is_taken.then_some("is a built-in route's path"));
    if let Some(fault) = fault {
        findings.add(format_args!("{key}.path"), format_args!("{pattern:?} {fault}"));
    }
}

fn check_batch(key: &str, route: &Route, findings: &mut Findings) {
    findings.not_zero(format_args!("{key}.max_batch_writes"), route.max_batch_writes);
    let mut add = |part, message: &str| findings.add(format_args!("{key}.{part}"), message);
    let Some(pointer) = &route.batch else {
        if route.max_batch_writes.is_some() {
            add("max_batch_writes", "the route has no batch; set `batch`, or remove this key");
        }
        return;
    };
    if batch::pointer_steps(pointer).is_none_or(|steps| steps.len() > 64) {
        let fix = r#"write "/items" for the key `items`, or "" for the whole body"#;
        add("batch", &format!("{pointer:?} is no JSON pointer of at most 64 steps; {fix}"));
    }
    if route.max_bytes.is_none() {
        add("count_bytes", "a batch is read whole, so its size must be limited; remove this key");
    }
    if route.ops == 0 {
        add("ops", "a batch costs this for each element; the least value that passes is 1");
    }
}

/// A capacity of 0 passes, as it is how a budget tells that a limit is closed to its account.
fn check_figures(limit: &Limit, findings: &mut Findings) {
    let key = |figure| limit.figure_key(None, figure);
    match limit.figures {
        Figures::Bucket(rate) if rate.refill == 0 => {
            let message = "0 would never refill the bucket; the least value that passes is 1";
            findings.add(key(limit.figures.refill_key()), message);
        }
        Figures::Window { period: 0, .. } => {
            findings.add(key("period"), "the least period that passes is 1ms");
        }
        _ => {}
    }
    findings.not_zero(key("burst"), limit.is_shared.then_some(limit.figures.capacity()));
}

fn check_what_it_counts(limit: &Limit, route_names: &BTreeSet<&str>, findings: &mut Findings) {
    let (key, unit) = (limit.key(), limit.unit);
    let mut add = |part: &str, message: &str| findings.add(format_args!("{key}.{part}"), message);
    if limit.is_shared && limit.scope.is_some() {
        add("scope", "a shared bucket is one for all accounts; remove `scope` or `shared`");
    }
    if limit.figures.rate().is_none() && unit == Unit::Calls && limit.routes.is_empty() {
        add("routes", "name at least one route that spends it");
    }
    let unknown = |route: &String| match BUILT_IN_ROUTES.contains(&route.as_str()) {
        _ if route_names.contains(route.as_str()) => None,
        true => {
            Some(format!("{route:?} is no route while meter.builtin_routes is false; remove it"))
        }
        false => Some(format!(
            "{route:?} is neither a declared nor a built-in route; remove it, or declare it in [routes]"
        )),
    };
    limit.routes.iter().filter_map(unknown).for_each(|fault| add("routes", &fault));

    if unit != Unit::Ops && !limit.collections.is_empty() {
        add("collections", &format!(r#"a collection has ops, not {unit}; set unit = "ops""#));
    }
    for name in &limit.collections {
        if !batch::is_collection(name.strip_suffix(".*").unwrap_or(name)) {
            let fix = r#"write one such as "app.bsky.graph.follow", or a prefix such as "app.bsky.graph.*""#;
            add("collections", &format!("{name:?} is no collection; {fix}"));
        }
    }

    if unit != Unit::Calls && !limit.weights.is_empty() {
        add("weights", &format!(r#"only calls are weighted, not {unit}; set unit = "calls""#));
    }
    for (route, &weight) in &limit.weights {
        let part = format!("weights.{}", route.escape_debug());
        if let Some(fault) = unknown(route) {
            add(&part, &fault);
        } else if !limit.routes.is_empty() && !limit.routes.contains(route) {
            add(&part, "this route does not spend the limit; add it to `routes`");
        } else if weight == 0 {
            add(
                &part,
                "the least value that passes is 1; to count nothing, leave it out of `routes`",
            );
        } else if weight > MAX_WEIGHT {
            add(&part, &format!("{weight} is too large; the most that passes is {MAX_WEIGHT}"));
        }
    }
}

/// A call that is in more scopes than `max_scopes` could never be admitted.
pub(crate) fn check_scopes_fit(
    options: &Options,
    routes: &[Route],
    limits: &[Arc<Limit>],
    findings: &mut Findings,
) {
    let scopes_of = |route: &Route| {
        let scopes = route.limits.iter().filter_map(|&(index, _)| limits[index].scope.as_ref());
        scopes.collect::<BTreeSet<_>>().len()
    };
    let needs = routes.iter().map(|route| (scopes_of(route), &route.name));
    let Some(max) = options.max_scopes.map(|max| max as usize) else { return };
    if let Some((needed, route)) = needs.max().filter(|&(needed, _)| (1..needed).contains(&max)) {
        let message = format_args!(
            "{max} is below the {needed} scopes of one call of routes.{route}; \
             the least value that passes is {needed}"
        );
        findings.add("limits.max_scopes", message);
    }
}
