//! Settings that pass the startup checks, but may not be what was meant.

use didbot_budget::{Findings, Route, Rules};

use crate::write_meter::config::{sections::Sections, time::Time};

pub(crate) fn warn(file: &Sections, rules: &Rules, warnings: &mut Findings) {
    idle_routes(rules, warnings);
    hidden_routes(rules, warnings);
    uncounted_batches(rules, warnings);
    idle_scopes(rules, warnings);
    months(file, warnings);
}

/// A route that no request matches meters nothing, and nothing else would say so.
fn idle_routes(rules: &Rules, warnings: &mut Findings) {
    const USUAL: [&str; 7] = ["POST", "PUT", "PATCH", "DELETE", "GET", "HEAD", "OPTIONS"];
    for (name, route) in &rules.spec().routes {
        let Some(method) = route.method.as_deref() else { continue };
        let fault = match route.path {
            None => "matches no request, as the route has no path",
            Some(_) if !USUAL.contains(&method) => "is not a usual HTTP method",
            Some(_) => continue,
        };
        warnings.add(format_args!("routes.{name}.method"), format_args!("{method:?} {fault}"));
    }
}

/// The built-in routes keep their own paths, which a host that does not serve them may not expect.
fn hidden_routes(rules: &Rules, warnings: &mut Findings) {
    const PATH: &str = "/xrpc/com.atproto.repo.createRecord";
    let Some(route) = rules.find_declared("POST", PATH) else { return };
    let path = rules.spec().routes[&*route.name].path.as_deref().unwrap_or_default();
    if rules.spec().builtin_routes && !path.to_ascii_lowercase().starts_with("/xrpc/") {
        let message = format_args!(
            "it also matches {PATH}, which is charged as the built-in route; if you do not serve \
             that, set meter.builtin_routes = false"
        );
        warnings.add(format_args!("routes.{}.path", route.name), message);
    }
}

/// Without `batch`, an `applyWrites` of another namespace gets past the ops and the collections.
fn uncounted_batches(rules: &Rules, warnings: &mut Findings) {
    for route in rules.named_routes() {
        if route.record_method() == Some("applyWrites") && route.max_batch_writes.is_none() {
            let message = r#"it is not set, so a whole batch costs as much as one write; set it to "/writes""#;
            warnings.add(format_args!("routes.{}.batch", route.name), message);
        }
    }
}

/// A call that lacks a limit's scope does not spend it, so a misspelt scope turns the limit off.
///
/// The host may give its accounts any scope in code. A scope that no path has is therefore doubted
/// only if it is the same as some path's parameter, or nearly so.
fn idle_scopes(rules: &Rules, warnings: &mut Findings) {
    for (index, limit) in rules.limits().iter().enumerate() {
        let Some(scope) = limit.scope.as_deref() else { continue };
        let spends = |route: &&Route| route.limits.iter().any(|it| it.0 == index);
        let may_have_it = |route: &Route| {
            route.last_segment.is_none() || route.scopes.iter().any(|it| it.name == scope)
        };
        if rules.named_routes().iter().filter(spends).any(may_have_it) {
            continue;
        }
        let parameters = rules.routes().iter().flat_map(|route| &route.scopes);
        let distance = |name: &str| {
            strsim::osa_distance(&format!("{name:.64}").to_lowercase(), &scope.to_lowercase())
        };
        let nearest = parameters.map(|it| (distance(&it.name), &it.name)).min();
        let Some((_, name)) = nearest.filter(|it| it.0 <= scope.len() / 4) else { continue };
        let fix = match name == scope {
            true => "add a route that has it to `routes`".into(),
            false => format!("did you mean {name:?}?"),
        };
        let message = format_args!(
            "none of its routes has {{{}}} in its path, so it is spent only by an account that \
             your code gives this scope; {fix}",
            scope.escape_debug()
        );
        warnings.add(format_args!("{}.scope", limit.key()), message);
    }
}

/// `5M` is five months, and whoever writes it most likely means five minutes.
fn months(file: &Sections, warnings: &mut Findings) {
    let mut check = |key: &dyn std::fmt::Display, time: Option<Time>| {
        if time.is_some_and(|time| time.has_capital_m()) {
            warnings.add(key, "a capital M means months; write m for minutes, or spell out months");
        }
    };
    check(&"limits.body_timeout", file.limits.body_timeout);
    check(&"store.timeout", file.store.as_ref().map(|store| store.timeout));
    check(&"proxy.upstream_timeout", file.proxy.upstream_timeout);
    check(&"proxy.keep", file.proxy.keep);
    for (name, window) in &file.windows {
        check(&format_args!("windows.{name}.period"), window.period);
    }
}
