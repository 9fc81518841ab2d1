//! The startup checks: from a config as it is written to the policy that a meter decides with.

use std::time::{Duration, SystemTime};

use bytesize::MIB;
use didbot_budget::{
    AccountPlan, CallLimits, Counts, Figures, Findings, Limit, Options, Plan, Plans, Policy, Rate,
    Route, Unit,
};
use toml::value::{Datetime, Offset};

use super::{
    error::ConfigError,
    figures::{self, amount},
    limits::{BucketSection, PlanSection, WindowSection},
    sections::{CallsSection, Config, LimitsSection, RouteSection},
    value::Size,
};

/// The longest account, in bytes: that of the longest DID.
pub(crate) const MAX_ACCOUNT_BYTES: usize = 2_048;

impl Config {
    /// Runs the startup checks, and reports all that they find at once.
    ///
    /// ```
    /// # use didbot_serve::write_meter::Config;
    /// let config: Config = "writes.ops_per_hour = 0".parse()?;
    /// assert_eq!(config.policy().unwrap_err().findings()[0].key, "writes.ops_per_hour");
    /// # Ok::<(), didbot_serve::write_meter::ConfigError>(())
    /// ```
    pub fn policy(&self) -> Result<Policy, ConfigError> {
        let findings = &mut Findings::default();
        let routes = self.routes.iter().map(|(name, own)| route(name, own, &self.limits, findings));
        let routes = routes.collect();
        let buckets = self.buckets.iter().map(|(name, section)| bucket(name, section, findings));
        let mut named = Vec::from_iter(buckets);
        named.extend(self.windows.iter().map(|(name, section)| window(name, section, findings)));

        let options = self.options(&named, findings);
        let policy = Policy::new(options, routes, self.rates().map(Some), named, findings);
        let plans = self.plans(&policy, findings);
        let policy = policy.with_plans(plans);
        self.check_the_rest(findings);
        figures::check(&policy, self.store.is_some(), findings);
        if findings.0.is_empty() { Ok(policy) } else { Err(findings.clone().into()) }
    }

    fn rates(&self) -> [Rate; 2] {
        let writes = &self.writes;
        let ops = [writes.ops_per_hour.unwrap_or(3_600), writes.ops_burst.unwrap_or(1_000)];
        let bytes =
            [writes.bytes_per_hour.unwrap_or(64 * MIB), writes.bytes_burst.unwrap_or(8 * MIB)];
        [ops.map(u64::from), bytes].map(|[refill, burst]| Rate::per_hour(refill, burst))
    }

    fn options(&self, named: &[Limit], findings: &mut Findings) -> Options {
        let CallsSection { per_second, burst, in_flight, scope } = self.calls.clone();
        let calls = CallLimits { per_second, burst: burst.or(per_second), in_flight, scope };
        if calls.scope.is_some() && !calls.is_on() {
            findings
                .add("calls.scope", "it scopes nothing; set calls.per_second or calls.in_flight");
        }
        let LimitsSection { max_batch_writes, max_body_bytes, max_blob_bytes, max_scopes, .. } =
            self.limits;
        let is_scoped = calls.scope.is_some() || named.iter().any(|limit| limit.scope.is_some());
        Options {
            builtin_routes: self.meter.builtin_routes,
            unlisted: self.meter.unlisted,
            max_batch_writes: Some(max_batch_writes),
            max_body_bytes: Some(max_body_bytes),
            max_blob_bytes: max_blob_bytes.or(Some(max_body_bytes)),
            max_scopes: (is_scoped || max_scopes == 0).then_some(max_scopes),
            calls,
            hold: self.meter.hold.map(|hold| hold.0).filter(|hold| !hold.is_zero()),
        }
    }

    fn plans(&self, policy: &Policy, findings: &mut Findings) -> Plans {
        let (limits, mut plans) = (policy.limits(), policy.plans().clone());
        for (name, section) in &self.plans {
            let key = format!("plans.{}", name.escape_debug());
            findings.name(&key, name, &[]);
            let plan =
                plans.defaults.clone().with(&figures::changes(&key, section, limits, findings));
            plans.named.insert(name.clone(), Plan { name: Some(name.as_str().into()), ..plan });
        }
        for (account, section) in &self.accounts {
            let (key, own_keys) = (format!("accounts.{account:?}"), section.own_keys());
            if !(1..=MAX_ACCOUNT_BYTES).contains(&account.len()) {
                findings.add(&key, format_args!("an account is 1 to {MAX_ACCOUNT_BYTES} bytes"));
            }
            if section.exempt && (section.plan.is_some() || own_keys != PlanSection::default()) {
                let message = "an exempt account has no buckets; remove `exempt` or the other keys";
                findings.add(format_args!("{key}.exempt"), message);
            }
            let until = section.until.and_then(moment);
            if section.until.is_some() && until.is_none() {
                let message = "write a date, a time and an offset, as in 2027-01-31T18:00:00Z";
                findings.add(format_args!("{key}.until"), message);
            }
            let changes = figures::changes(&key, &own_keys, limits, findings);
            let plan = match section.exempt {
                true => Plan::exempt(limits),
                false => plans.get(section.plan.as_deref()).clone().with(&changes),
            };
            let own = AccountPlan { plan, names_plan: section.plan.is_some(), changes, until };
            plans.accounts.insert(account.clone(), own);
        }
        plans
    }

    /// Checks the keys that are no part of the policy.
    fn check_the_rest(&self, findings: &mut Findings) {
        const NOT_0: &str = "the least value that passes is 1, not 0";
        let (budget, checkpoint) = (self.capacity.log_budget_bytes, self.capacity.checkpoint());
        if budget == 0 {
            findings.add("capacity.log_budget_bytes", NOT_0);
        } else if !(1..=budget).contains(&checkpoint) {
            let message = format_args!("{checkpoint} is not from 1 to log_budget_bytes, {budget}");
            findings.add("capacity.checkpoint_log_bytes", message);
        }
        if self.capacity.log_bytes_per_op == 0 {
            findings.add("capacity.log_bytes_per_op", NOT_0);
        }
        if self.limits.body_timeout.0.is_zero() {
            findings.add("limits.body_timeout", "no body arrives in 0s; give it at least 1ms");
        }
        if self.meter.hold.is_some_and(|hold| hold.0 > Duration::from_secs(3_600)) {
            findings.add("meter.hold", "the most that passes is 1h; few callers wait over 30s");
        }
        if let Some(store) = &self.store {
            store.check(findings);
        }
        let Some(addresses) = &self.addresses else { return };
        if addresses.max == 0 {
            findings.add("addresses.max", NOT_0);
        }
        if !(1..=128).contains(&addresses.ipv6_prefix) {
            findings.add("addresses.ipv6_prefix", "it is from 1 to 128; one customer often has 56");
        }
        for range in addresses.trusted_proxies.iter().filter(|range| range.prefix_len() == 0) {
            let message = format_args!(
                "{range} lets every caller choose its address; list only your own proxies"
            );
            findings.add("addresses.trusted_proxies", message);
        }
    }
}

/// The moment that a TOML date and time stands for. One with no offset stands for none.
fn moment(datetime: Datetime) -> Option<SystemTime> {
    let (date, time) = (datetime.date?, datetime.time?);
    let midnight = humantime::parse_rfc3339(&format!("{date}T00:00:00Z")).ok()?;
    let minutes = u64::from(time.hour) * 60 + u64::from(time.minute);
    let seconds = minutes * 60 + u64::from(time.second.unwrap_or(0));
    let local = midnight + Duration::new(seconds, time.nanosecond.unwrap_or(0));
    let minutes = if let Offset::Custom { minutes } = datetime.offset? { minutes } else { 0 };
    let offset = Duration::from_secs(u64::from(minutes.unsigned_abs()) * 60);
    let moment = if minutes < 0 { local.checked_add(offset) } else { local.checked_sub(offset) };
    // So that it can be printed as a date in UTC.
    let last = SystemTime::UNIX_EPOCH + Duration::from_secs(253_402_300_799);
    moment.map(|moment| moment.clamp(SystemTime::UNIX_EPOCH, last))
}

fn route(
    name: &str,
    section: &RouteSection,
    limits: &LimitsSection,
    findings: &mut Findings,
) -> Route {
    let count_bytes = section.count_bytes.unwrap_or(true);
    if !count_bytes && section.max_bytes.is_some() {
        let message = "with count_bytes = false the body is not limited; remove one of the two";
        findings.add(format_args!("routes.{}.max_bytes", name.escape_debug()), message);
    }
    let method = section.method.as_deref().or(section.path.as_ref().map(|_| "POST"));
    let usual_writes = section.batch.as_ref().map(|_| limits.max_batch_writes);
    let mut route = Route::new(name);
    route.method = method.map(str::to_ascii_uppercase);
    route.path = section.path.clone();
    route.ops = section.ops.unwrap_or(1);
    route.max_bytes = count_bytes.then_some(section.max_bytes.unwrap_or(limits.max_body_bytes));
    route.batch = section.batch.clone();
    route.max_batch_writes = section.max_batch_writes.or(usual_writes);
    route.payer = section.payer;
    route
}

fn bucket(name: &str, section: &BucketSection, findings: &mut Findings) -> Limit {
    let (key, unit) =
        (format!("buckets.{}", name.escape_debug()), section.unit.unwrap_or(Unit::Ops));
    if section.per_hour.is_some() == section.per_day.is_some() {
        findings.add(&key, "set exactly one of `per_hour` and `per_day`");
    }
    if section.burst.is_none() {
        let message = "it is required; set it to the most that may be spent at once";
        findings.add(format_args!("{key}.burst"), message);
    }
    // A figure that is missing is reported above, and 1 in its place brings no further finding.
    let mut figure = |figure, size: Option<Size>| {
        size.map_or(1, |size| amount(|| format!("{key}.{figure}"), size, unit, findings))
    };
    let burst = figure("burst", section.burst);
    let rate = match section.per_day {
        Some(_) => Rate::per_day(figure("per_day", section.per_day), burst),
        None => Rate::per_hour(figure("per_hour", section.per_hour), burst),
    };
    Limit {
        is_shared: section.shared,
        counts: section.counts.unwrap_or(Counts::usual(section.shared)),
        scope: section.scope.clone(),
        routes: list(&key, "routes", &section.routes, findings),
        collections: list(&key, "collections", &section.collections, findings),
        weights: section.weights.clone(),
        ..Limit::new(name, unit, Figures::Bucket(rate))
    }
}

fn window(name: &str, section: &WindowSection, findings: &mut Findings) -> Limit {
    let key = format!("windows.{}", name.escape_debug());
    let unit =
        section.unit.unwrap_or(if section.collections.is_some() { Unit::Ops } else { Unit::Calls });
    let period = section.period.map_or(Duration::from_secs(1), |period| period.0);
    let period_ms = period.as_nanos().div_ceil(1_000_000).try_into().unwrap_or(u64::MAX);
    if Duration::from_millis(period_ms) != period {
        let message = format_args!("{period:?} is not whole milliseconds; {period_ms}ms passes");
        findings.add(format_args!("{key}.period"), message);
    }
    let limit = amount(|| format!("{key}.limit"), section.limit, unit, findings);
    Limit {
        counts: section.counts.unwrap_or(Counts::All),
        scope: section.scope.clone(),
        routes: match unit {
            // The policy's own checks require the routes of a window of calls.
            Unit::Calls => section.routes.clone().unwrap_or_default(),
            _ => list(&key, "routes", &section.routes, findings),
        },
        collections: list(&key, "collections", &section.collections, findings),
        weights: section.weights.clone(),
        ..Limit::new(name, unit, Figures::Window { limit, period: period_ms.saturating_mul(1_000) })
    }
}

/// In a policy an empty list means all, which is not what a file that has one says.
fn list(key: &str, part: &str, list: &Option<Vec<String>>, findings: &mut Findings) -> Vec<String> {
    if list.as_ref().is_some_and(Vec::is_empty) {
        let message =
            "an empty list counts nothing; name at least one, or remove the key to count all";
        findings.add(format_args!("{key}.{part}"), message);
    }
    list.clone().unwrap_or_default()
}
