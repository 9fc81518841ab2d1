//! Settings that pass the startup checks, but may not be what was meant.

use bytesize::{GIB, MIB};
use didbot_budget::{Findings, NAMED, Policy, Route};

use super::{figures::show, sections::Config, value::Time};

impl Config {
    /// What passes the startup checks, but may not be what was meant. `policy` is this config's.
    pub fn warnings(&self, policy: &Policy) -> Findings {
        let mut warnings = Findings::default();
        unusual_figures(policy, &mut warnings);
        idle_keys(self, &mut warnings);
        idle_routes(policy, &mut warnings);
        hidden_routes(policy, &mut warnings);
        uncounted_batches(policy, &mut warnings);
        idle_scopes(policy, &mut warnings);
        months(self, &mut warnings);
        warnings
    }
}

/// The low ends are those of a PDS's usual account. A plan, or another kind of app, may need less.
fn unusual_figures(policy: &Policy, warnings: &mut Findings) {
    let ranges = [[(600, 360_000), (200, 100_000)], [(8 * MIB, 4 * GIB), (2 * MIB, GIB)]];
    for owner in policy.plans().owners() {
        let has_low_end = owner.key.is_none() && policy.options().builtin_routes;
        for (limit, figures) in owner.own_figures(&policy.limits()[..NAMED]) {
            let inherited = owner.inherited.and_then(|plan| plan.figures[limit.index]);
            let [own, inherited] = [Some(figures), inherited]
                .map(|figures| figures.map(|of| [of.sustained().0, of.capacity()]));
            for (at, figure) in ["per_hour", "burst"].into_iter().enumerate() {
                let (low, high) = ranges[limit.index][at];
                let low = if has_low_end { low } else { 0 };
                if let Some(value) = own.map(|own| own[at])
                    && inherited.is_none_or(|inherited| inherited[at] != value)
                    && !(low..=high).contains(&value)
                {
                    let [value, low, high] = [value, low, high].map(|n| show(limit.unit, n));
                    warnings.add(
                        limit.figure_key(owner.key.as_deref(), figure),
                        format_args!("{value} is outside the reasonable range, {low} to {high}"),
                    );
                }
            }
        }
    }
}

fn idle_keys(config: &Config, warnings: &mut Findings) {
    for (account, section) in &config.accounts {
        if let Some(plan) = section.plan.as_ref().filter(|plan| !config.plans.contains_key(*plan)) {
            let message = format_args!(
                "there is no plan {plan:?}, so the defaults apply; correct it, or declare it in [plans]"
            );
            warnings.add(format_args!("accounts.{account:?}.plan"), message);
        }
    }
    let plans = config.plans.iter().map(|(name, plan)| (format!("plans.{name}"), &plan.windows));
    let accounts =
        config.accounts.iter().map(|(name, own)| (format!("accounts.{name:?}"), &own.windows));
    for (owner, windows) in plans.chain(accounts) {
        for (name, _) in windows.iter().filter(|(_, window)| window.period.is_some()) {
            let message = "it is ignored, as a window has one period for all accounts; remove it";
            warnings.add(format_args!("{owner}.windows.{name}.period"), message);
        }
    }
}

/// A route that no request matches meters nothing, and nothing else would say so.
fn idle_routes(policy: &Policy, warnings: &mut Findings) {
    const USUAL: [&str; 8] = ["POST", "PUT", "PATCH", "DELETE", "GET", "HEAD", "OPTIONS", "ANY"];
    for route @ Route { name, .. } in policy.declared_routes() {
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
fn hidden_routes(policy: &Policy, warnings: &mut Findings) {
    const PATH: &str = "/xrpc/com.atproto.repo.createRecord";
    let Some(route) = policy.find_declared("POST", PATH) else { return };
    let path = route.path.as_deref().unwrap_or_default();
    if policy.options().builtin_routes && !path.to_ascii_lowercase().starts_with("/xrpc/") {
        let message = format_args!(
            "it also matches {PATH}, which is charged as the built-in route; if you do not serve \
             that, set meter.builtin_routes = false"
        );
        warnings.add(format_args!("routes.{}.path", route.name), message);
    }
}

/// Without `batch`, an `applyWrites` of another namespace gets past the ops and the collections.
fn uncounted_batches(policy: &Policy, warnings: &mut Findings) {
    for route in policy.named_routes() {
        if route.record_method() == Some("applyWrites") && route.batch.is_none() {
            let message = r#"it is not set, so a whole batch costs as much as one write; set it to "/writes""#;
            warnings.add(format_args!("routes.{}.batch", route.name), message);
        }
    }
}

/// A call that lacks a limit's scope does not spend it, so a misspelt scope turns the limit off.
///
/// The host may give its accounts any scope in code. A scope that no path has is therefore doubted
/// only if it is the same as some path's parameter, or nearly so.
fn idle_scopes(policy: &Policy, warnings: &mut Findings) {
    for limit in policy.limits() {
        let Some(scope) = limit.scope.as_deref() else { continue };
        let spends = |route: &&Route| route.weight(limit).is_some();
        let may_have_it = |route: &Route| {
            route.last_segment.is_none()
                || route.scopes.iter().any(|parameter| parameter.name == scope)
        };
        if policy.named_routes().iter().filter(spends).any(may_have_it) {
            continue;
        }
        let parameters = policy.routes().iter().flat_map(|route| &route.scopes);
        let distance = |name: &str| {
            strsim::osa_distance(&format!("{name:.64}").to_lowercase(), &scope.to_lowercase())
        };
        let nearest =
            parameters.map(|parameter| (distance(&parameter.name), &parameter.name)).min();
        let Some((_, name)) = nearest.filter(|&(edits, _)| edits <= scope.len() / 4) else {
            continue;
        };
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
fn months(config: &Config, warnings: &mut Findings) {
    let mut check = |key: &dyn std::fmt::Display, time: Option<Time>| {
        if time.is_some_and(|time| time.has_capital_m()) {
            warnings.add(key, "a capital M means months; write m for minutes, or spell out months");
        }
    };
    check(&"limits.body_timeout", Some(config.limits.body_timeout));
    check(&"meter.hold", config.meter.hold);
    check(&"store.timeout", config.store.as_ref().map(|store| store.timeout));
    check(&"proxy.upstream_timeout", config.proxy.upstream_timeout);
    check(&"proxy.keep", config.proxy.keep);
    for (name, window) in &config.windows {
        check(&format_args!("windows.{name}.period"), window.period);
    }
}
