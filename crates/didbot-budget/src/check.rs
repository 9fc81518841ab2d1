//! Finds where stated rules contradict themselves. Keys are named as a config file spells them.

use std::{collections::BTreeSet, fmt};

use crate::{
    batch,
    limit::Unit,
    path::{self, BUILT_IN_ROUTES},
    pattern,
    route::Route,
    rules::{Rules, name},
    spec::{BucketSpec, Counts, RouteSpec, Spec, WindowSpec},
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

pub(crate) fn check(spec: &Spec, findings: &mut Findings) {
    let Spec { limits, calls, .. } = spec;
    findings.not_zero("limits.max_batch_writes", limits.max_batch_writes);
    findings.not_zero("limits.max_body_bytes", limits.max_body_bytes);
    findings.not_zero("limits.max_blob_bytes", limits.max_blob_bytes);
    findings.not_zero("limits.max_scopes", spec.max_scopes);
    findings.not_zero("calls.per_second", calls.per_second);
    findings.not_zero("calls.burst", calls.burst);
    findings.not_zero("calls.in_flight", calls.in_flight);
    if calls.burst.is_some() && calls.per_second.is_none() {
        findings.add("calls.burst", "nothing would refill it; set calls.per_second too");
    }
    let built_in: &[_] = if spec.builtin_routes { &BUILT_IN_ROUTES } else { &[] };
    let taken = [built_in, &name::ALL].concat();
    for (name, route) in &spec.routes {
        let key = format!("routes.{}", name.escape_debug());
        findings.name(&key, name, &taken);
        check_route(&key, route, spec, findings);
        check_batch(&key, route, findings);
    }
    let taken = [BUILT_IN_ROUTES, name::ALL].concat();
    for (name, bucket) in &spec.buckets {
        let key = format!("buckets.{}", name.escape_debug());
        findings.name(&key, name, &taken);
        if spec.windows.contains_key(name) {
            findings.add(
                &key,
                "a window has this name too, and a refusal names only one; rename either",
            );
        }
        check_bucket(&key, bucket, findings);
        check_counts(&key, bucket.unit(), &bucket.counts, spec, findings);
    }
    for (name, window) in &spec.windows {
        let key = format!("windows.{}", name.escape_debug());
        findings.name(&key, name, &taken);
        check_window(&key, window, findings);
        check_counts(&key, window.unit(), &window.counts, spec, findings);
    }
}

fn check_route(key: &str, route: &RouteSpec, spec: &Spec, findings: &mut Findings) {
    let method = route.method();
    if method.is_empty() || !method.bytes().all(|byte| byte.is_ascii_alphabetic() || byte == b'-') {
        findings.add(format_args!("{key}.method"), format_args!("{method:?} is no HTTP method"));
    }
    if !route.count_bytes && route.max_bytes.is_some() {
        let message = "with count_bytes = false the body is not limited; remove one of the two";
        findings.add(format_args!("{key}.max_bytes"), message);
    }
    let Some(pattern) = &route.path else { return };
    let method = method.to_ascii_uppercase();
    let is_taken = (spec.builtin_routes && path::built_in(&method, pattern).is_some())
        || (method == "GET" && path::is_budget_path(pattern));
    let fault = pattern::parse(pattern).err().or(is_taken.then_some("is a built-in route's path"));
    if let Some(fault) = fault {
        findings.add(format_args!("{key}.path"), format_args!("{pattern:?} {fault}"));
    }
}

fn check_batch(key: &str, route: &RouteSpec, findings: &mut Findings) {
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
    if !route.count_bytes {
        add("count_bytes", "a batch is read whole, so its size must be limited; remove this key");
    }
    if route.ops == 0 {
        add("ops", "a batch costs this for each element; the least value that passes is 1");
    }
}

fn check_bucket(key: &str, bucket: &BucketSpec, findings: &mut Findings) {
    if bucket.per_hour.is_some() == bucket.per_day.is_some() {
        findings.add(key, "set exactly one of `per_hour` and `per_day`");
    }
    findings.not_zero(format_args!("{key}.per_hour"), bucket.per_hour);
    findings.not_zero(format_args!("{key}.per_day"), bucket.per_day);
    findings.not_zero(format_args!("{key}.burst"), Some(bucket.burst));
    if bucket.shared && bucket.counts.scope.is_some() {
        let message = "a shared bucket is one for all accounts; remove `scope` or `shared`";
        findings.add(format_args!("{key}.scope"), message);
    }
}

fn check_window(key: &str, window: &WindowSpec, findings: &mut Findings) {
    findings.not_zero(format_args!("{key}.limit"), Some(window.limit));
    if window.period_ms == 0 {
        findings.add(format_args!("{key}.period"), "the least period that passes is 1ms");
    }
    if window.unit() == Unit::Calls && window.counts.routes.is_empty() {
        findings.add(format_args!("{key}.routes"), "name at least one route that spends it");
    }
}

fn check_counts(key: &str, unit: Unit, counts: &Counts, spec: &Spec, findings: &mut Findings) {
    let mut add = |part: &str, message: &str| findings.add(format_args!("{key}.{part}"), message);
    let unknown = |route: &String| match BUILT_IN_ROUTES.contains(&route.as_str()) {
        _ if spec.routes.contains_key(route) => None,
        true if spec.builtin_routes => None,
        true => {
            Some(format!("{route:?} is no route while meter.builtin_routes is false; remove it"))
        }
        false => Some(format!(
            "{route:?} is neither a declared nor a built-in route; remove it, or declare it in [routes]"
        )),
    };
    counts.routes.iter().filter_map(unknown).for_each(|fault| add("routes", &fault));

    if unit != Unit::Ops && !counts.collections.is_empty() {
        add("collections", &format!(r#"a collection has ops, not {unit}; set unit = "ops""#));
    }
    for name in &counts.collections {
        if !batch::is_collection(name.strip_suffix(".*").unwrap_or(name)) {
            let fix = r#"write one such as "app.bsky.graph.follow", or a prefix such as "app.bsky.graph.*""#;
            add("collections", &format!("{name:?} is no collection; {fix}"));
        }
    }

    if unit != Unit::Calls && !counts.weights.is_empty() {
        add("weights", &format!(r#"only calls are weighted, not {unit}; set unit = "calls""#));
    }
    for (route, &weight) in &counts.weights {
        let part = format!("weights.{}", route.escape_debug());
        if let Some(fault) = unknown(route) {
            add(&part, &fault);
        } else if !counts.routes.is_empty() && !counts.routes.contains(route) {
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
pub(crate) fn check_scopes_fit(rules: &Rules, findings: &mut Findings) {
    let scopes_of = |route: &Route| {
        let scopes = route.limits.iter().filter_map(|it| rules.limits()[it.0].scope.as_ref());
        scopes.collect::<BTreeSet<_>>().len()
    };
    let needs = rules.routes().iter().map(|route| (scopes_of(route), &route.name));
    let max = rules.max_scopes();
    if let Some((needed, route)) = needs.max().filter(|&(needed, _)| (1..needed).contains(&max)) {
        let message = format_args!(
            "{max} is below the {needed} scopes of one call of routes.{route}; \
             the least value that passes is {needed}"
        );
        findings.add("limits.max_scopes", message);
    }
}
