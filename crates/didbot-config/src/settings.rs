//! The startup checks: from a config as written to the settings that a meter runs on.

use std::{collections::BTreeMap, sync::Arc, time::Duration};

use bytesize::{GIB, KIB, MIB};
use didbot_budget::internal::{
    CallsSpec, Findings, LimitsSpec, RouteSpec, Rules, Spec, WindowSpec,
};

use crate::{
    config::Config,
    error::ConfigError,
    sections::{CallsSection, RouteSection, Sections, WindowSection},
    writes::{Allowance, WritesCheck, WritesSection},
};

/// The longest account, in bytes: that of the longest DID.
pub const MAX_ACCOUNT_BYTES: usize = 2_048;

/// A config that has passed the startup checks, with its defaults filled in.
#[derive(Debug)]
pub struct Settings {
    /// The buckets of an account that `accounts` does not list.
    pub writes: Allowance,
    /// The accounts with buckets of their own, or with none because they are exempt.
    pub accounts: BTreeMap<String, Option<Allowance>>,
    /// Limits, calls, routes and windows.
    pub rules: Arc<Rules>,
    /// `limits.body_timeout`.
    pub body_timeout: Duration,
    /// `limits.max_buffered_bytes`, raised to the largest body if that is more.
    pub max_buffered_bytes: u64,
    /// `limits.max_scopes`, which `rules` has only if something is scoped.
    pub max_scopes: u32,
    /// `capacity.log_budget_bytes`.
    pub log_budget_bytes: u64,
    /// `capacity.checkpoint_log_bytes`.
    pub checkpoint_log_bytes: u64,
    /// `capacity.log_bytes_per_op`.
    pub log_bytes_per_op: u64,
    /// `capacity.logs_records`.
    pub logs_records: bool,
    /// What passes, but may not be what was meant.
    pub warnings: Findings,
}

impl Settings {
    /// Runs the startup checks, and reports all that they find at once.
    pub fn new(config: &Config) -> Result<Self, ConfigError> {
        Self::with_findings(config, Findings::default())
    }

    /// Like [`new`](Self::new), for a caller whose own checks have found `findings`.
    pub fn with_findings(config: &Config, mut findings: Findings) -> Result<Self, ConfigError> {
        let file = config.sections();
        let max_scopes = file.limits.max_scopes.unwrap_or(10_000);
        let log_budget_bytes = file.capacity.log_budget_bytes.unwrap_or(2 * GIB);
        let spec = spec(file, max_scopes, &mut findings);
        let max_buffered_bytes = file.limits.max_buffered_bytes.unwrap_or(256 * MIB);
        let mut settings = Self {
            max_buffered_bytes: max_buffered_bytes.max(largest_body(&spec)),
            writes: Allowance::DEFAULT.with(&file.writes),
            accounts: BTreeMap::new(),
            rules: Arc::new(Rules::new(spec, &mut findings)),
            body_timeout: file.limits.body_timeout.map_or(Duration::from_secs(300), |it| it.0),
            max_scopes,
            log_budget_bytes,
            checkpoint_log_bytes: (file.capacity.checkpoint_log_bytes)
                .unwrap_or(log_budget_bytes.div_ceil(2)),
            log_bytes_per_op: file.capacity.log_bytes_per_op.unwrap_or(KIB),
            logs_records: file.capacity.logs_records,
            warnings: Findings::default(),
        };
        settings.add_accounts(file, &mut findings);
        settings.check_capacity(&mut findings);
        settings.warn_of_idle_routes();
        settings.warn_of_idle_scopes();
        if let Some(store) = &file.store {
            store.check(&settings, &mut findings);
        }
        if settings.body_timeout.is_zero() {
            findings.add("limits.body_timeout", "no body arrives in 0s; give it at least 1ms");
        }
        if findings.0.is_empty() { Ok(settings) } else { Err(ConfigError::from_findings(findings)) }
    }

    fn add_accounts(&mut self, file: &Sections, findings: &mut Findings) {
        let check = WritesCheck::new(&self.rules);
        check.run("writes", &self.writes, None, (findings, &mut self.warnings));
        for (account, section) in &file.accounts {
            let name = format!("accounts.{account:?}");
            if !(1..=MAX_ACCOUNT_BYTES).contains(&account.len()) {
                findings.add(&name, format_args!("an account is 1 to {MAX_ACCOUNT_BYTES} bytes"));
            }
            if section.exempt && section.writes() != WritesSection::default() {
                let message = "an exempt account has no buckets; remove `exempt` or the figures";
                findings.add(format_args!("{name}.exempt"), message);
            }
            let allowance = self.writes.with(&section.writes());
            check.run(&name, &allowance, Some(&self.writes), (findings, &mut self.warnings));
            self.accounts.insert(account.clone(), (!section.exempt).then_some(allowance));
        }
    }

    fn check_capacity(&self, findings: &mut Findings) {
        let (budget, checkpoint) = (self.log_budget_bytes, self.checkpoint_log_bytes);
        if budget == 0 {
            findings.add("capacity.log_budget_bytes", "the least value that passes is 1, not 0");
        } else if !(1..=budget).contains(&checkpoint) {
            let message = format_args!("{checkpoint} is not from 1 to log_budget_bytes, {budget}");
            findings.add("capacity.checkpoint_log_bytes", message);
        }
    }

    /// A route that no request matches meters nothing, and nothing else would say so.
    fn warn_of_idle_routes(&mut self) {
        const USUAL: [&str; 7] = ["POST", "PUT", "PATCH", "DELETE", "GET", "HEAD", "OPTIONS"];
        for (name, route) in &self.rules.spec().routes {
            let Some(method) = route.method.as_deref() else { continue };
            let fault = match route.path {
                None => "matches no request, as the route has no path",
                Some(_) if !USUAL.contains(&method) => "is not a usual HTTP method",
                Some(_) => continue,
            };
            let key = format_args!("routes.{name}.method");
            self.warnings.add(key, format_args!("{method:?} {fault}"));
        }
    }

    /// A call that lacks a window's scope does not spend it, so a misspelt scope turns it off.
    fn warn_of_idle_scopes(&mut self) {
        let spec = self.rules.spec();
        for (name, window) in &spec.windows {
            let Some(scope) = &window.scope else { continue };
            let may_have_it = |route: &String| {
                spec.routes.get(route).is_some_and(|route| route.path.is_none())
                    || self.rules.route(route).scopes.iter().any(|(_, name)| **name == **scope)
            };
            if !window.routes.iter().any(may_have_it) {
                let message = format_args!(
                    "none of its routes has {{{scope}}} in its path, so no request spends it"
                );
                self.warnings.add(format_args!("windows.{name}.scope"), message);
            }
        }
    }
}

/// The largest body that is charged.
pub(crate) fn largest_body(spec: &Spec) -> u64 {
    let limits = [spec.limits.max_body_bytes, spec.limits.max_blob_bytes];
    spec.routes.values().map(|route| route.max_bytes).chain(limits).flatten().max().unwrap_or(0)
}

/// The rules in the form in which they are told to clients.
fn spec(file: &Sections, max_scopes: u32, findings: &mut Findings) -> Spec {
    let max_body_bytes = file.limits.max_body_bytes.unwrap_or(2 * MIB);
    let CallsSection { per_second, burst, in_flight, scope } = file.calls.clone();
    if scope.is_some() && per_second.is_none() && in_flight.is_none() {
        findings.add("calls.scope", "it scopes nothing; set calls.per_second or calls.in_flight");
    }
    let is_scoped = scope.is_some() || file.windows.values().any(|window| window.scope.is_some());
    let route = |(name, it): (&String, _)| (name.clone(), route_spec(it, max_body_bytes));
    let window = |(name, it): (&String, _)| (name.clone(), window_spec(name, it, findings));
    Spec {
        limits: LimitsSpec {
            max_batch_writes: file.limits.max_batch_writes.or(Some(200)),
            max_body_bytes: Some(max_body_bytes),
            max_blob_bytes: file.limits.max_blob_bytes.or(Some(max_body_bytes)),
        },
        calls: CallsSpec { per_second, burst: burst.or(per_second), in_flight, scope },
        routes: file.routes.iter().map(route).collect(),
        windows: file.windows.iter().map(window).collect(),
        max_scopes: (is_scoped || max_scopes == 0).then_some(max_scopes),
    }
}

fn route_spec(route: &RouteSection, max_body_bytes: u64) -> RouteSpec {
    let count_bytes = route.count_bytes.unwrap_or(true);
    let method = route.method.as_deref().or(route.path.as_ref().map(|_| "POST"));
    RouteSpec {
        method: method.map(str::to_ascii_uppercase),
        path: route.path.clone(),
        ops: route.ops.unwrap_or(1),
        max_bytes: route.max_bytes.or(count_bytes.then_some(max_body_bytes)),
        count_bytes,
    }
}

fn window_spec(name: &str, window: &WindowSection, findings: &mut Findings) -> WindowSpec {
    let WindowSection { limit, period, scope, routes } = window.clone();
    let period = period.map_or(Duration::from_secs(1), |it| it.0);
    let period_ms = period.as_nanos().div_ceil(1_000_000).try_into().unwrap_or(u64::MAX);
    if Duration::from_millis(period_ms) != period {
        let message = format_args!("{period:?} is not whole milliseconds; {period_ms}ms passes");
        findings.add(format_args!("windows.{name}.period"), message);
    }
    WindowSpec { limit, period_ms, scope, routes }
}
