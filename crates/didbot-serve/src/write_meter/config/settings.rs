//! The startup checks: from a config as written to the settings that a meter runs on.

use std::{collections::BTreeMap, sync::Arc, time::Duration};

use bytesize::{GIB, KIB, MIB};
use didbot_budget::{Findings, Rules};

use crate::write_meter::config::{
    allowance::{Allowance, Overrides},
    error::ConfigError,
    file::Config,
    maxima,
    sections::{PlanSection, Sections},
    spec::spec,
    warnings,
    writes::WritesCheck,
};

/// The longest account, in bytes: that of the longest DID.
pub const MAX_ACCOUNT_BYTES: usize = 2_048;

/// A config that has passed the startup checks, with its defaults filled in.
#[derive(Clone, Debug)]
pub struct Settings {
    /// The figures of an account with no plan and no keys of its own.
    pub writes: Allowance,
    /// The figures of each plan.
    pub plans: BTreeMap<String, Allowance>,
    /// The figures of each account in the config if the host names no plan, or `None` if exempt.
    pub accounts: BTreeMap<String, Option<Allowance>>,
    /// The own keys of those accounts whose plan the config leaves to the host.
    pub(crate) own_keys: BTreeMap<String, Overrides>,
    /// Sizes, calls, routes, named buckets and windows.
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

/// The defaults, a plan, or an account that is not exempt.
#[derive(Debug)]
pub struct Owner<'a> {
    /// Its section, such as `plans.new`, or `None` for the defaults.
    pub key: Option<String>,
    /// Its figures.
    pub allowance: &'a Allowance,
    /// The figures that it has where it sets none.
    pub inherited: Option<&'a Allowance>,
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
        let rules = Rules::new(spec(file, max_scopes, &mut findings), &mut findings);
        let max_buffered_bytes = file.limits.max_buffered_bytes.unwrap_or(256 * MIB);
        let mut settings = Self {
            max_buffered_bytes: max_buffered_bytes.max(largest_body(&rules)),
            writes: Allowance::new(&file.writes, &rules),
            plans: BTreeMap::new(),
            accounts: BTreeMap::new(),
            own_keys: BTreeMap::new(),
            rules: Arc::new(rules),
            body_timeout: file.limits.body_timeout.map_or(Duration::from_secs(300), |it| it.0),
            max_scopes,
            log_budget_bytes,
            checkpoint_log_bytes: (file.capacity.checkpoint_log_bytes)
                .unwrap_or(log_budget_bytes.div_ceil(2)),
            log_bytes_per_op: file.capacity.log_bytes_per_op.unwrap_or(KIB),
            logs_records: file.capacity.logs_records,
            warnings: Findings::default(),
        };
        settings.add_plans(file, &mut findings);
        settings.add_accounts(file, &mut findings);
        settings.check_capacity(&mut findings);
        maxima::check(&settings, file.store.is_some(), &mut findings);
        warnings::warn(file, &settings.rules, &mut settings.warnings);
        if let Some(store) = &file.store {
            store.check(&settings, &mut findings);
        }
        if settings.body_timeout.is_zero() {
            findings.add("limits.body_timeout", "no body arrives in 0s; give it at least 1ms");
        }
        if findings.0.is_empty() { Ok(settings) } else { Err(ConfigError::from_findings(findings)) }
    }

    /// An account's figures, or `None` if it is exempt.
    ///
    /// Its own keys beat its plan, and a plan in the config beats `host_plan`. A plan that does not
    /// exist means the defaults.
    pub fn allowance(&self, account: Option<&str>, host_plan: Option<&str>) -> Option<Allowance> {
        let planned = host_plan.and_then(|plan| self.plans.get(plan)).unwrap_or(&self.writes);
        match account.and_then(|account| self.own_keys.get(account)) {
            Some(own_keys) => Some(planned.with(own_keys)),
            None => account
                .and_then(|it| self.accounts.get(it))
                .cloned()
                .unwrap_or(Some(planned.clone())),
        }
    }

    /// The defaults, then each plan, then each account that is not exempt.
    pub fn owners(&self) -> impl Iterator<Item = Owner<'_>> {
        let defaults = Owner { key: None, allowance: &self.writes, inherited: None };
        let plans = self.plans.iter().map(|(name, allowance)| {
            let key = Some(format!("plans.{}", name.escape_debug()));
            Owner { key, allowance, inherited: Some(&self.writes) }
        });
        let accounts = self.accounts.iter().filter_map(|(account, allowance)| {
            let allowance = allowance.as_ref()?;
            let plan = allowance.plan.as_deref().and_then(|plan| self.plans.get(plan));
            let key = Some(format!("accounts.{account:?}"));
            Some(Owner { key, allowance, inherited: plan.or(Some(&self.writes)) })
        });
        [defaults].into_iter().chain(plans).chain(accounts)
    }

    fn add_plans(&mut self, file: &Sections, findings: &mut Findings) {
        let check = WritesCheck::for_plans(&self.rules);
        for (name, section) in &file.plans {
            let key = format!("plans.{}", name.escape_debug());
            findings.name(&key, name, &[]);
            let plan = self.writes.with(&Overrides::new(&key, section, &self.rules, findings));
            check.run(
                &key,
                plan.writes(),
                Some(self.writes.writes()),
                (findings, &mut self.warnings),
            );
            self.plans.insert(name.clone(), Allowance { plan: Some(name.as_str().into()), ..plan });
        }
    }

    fn add_accounts(&mut self, file: &Sections, findings: &mut Findings) {
        let check = WritesCheck::new(&self.rules);
        check.run("writes", self.writes.writes(), None, (findings, &mut self.warnings));
        for (account, section) in &file.accounts {
            let (key, own_keys) = (format!("accounts.{account:?}"), section.own_keys());
            if !(1..=MAX_ACCOUNT_BYTES).contains(&account.len()) {
                findings.add(&key, format_args!("an account is 1 to {MAX_ACCOUNT_BYTES} bytes"));
            }
            if section.exempt && (section.plan.is_some() || own_keys != PlanSection::default()) {
                let message = "an exempt account has no buckets; remove `exempt` or the other keys";
                findings.add(format_args!("{key}.exempt"), message);
            }
            if let Some(plan) = section.plan.as_ref().filter(|it| !self.plans.contains_key(*it)) {
                let message = format_args!(
                    "there is no plan {plan:?}, so the defaults apply; correct it, or declare it in [plans]"
                );
                self.warnings.add(format_args!("{key}.plan"), message);
            }
            let planned =
                section.plan.as_ref().and_then(|it| self.plans.get(it)).unwrap_or(&self.writes);
            let own_keys = Overrides::new(&key, &own_keys, &self.rules, findings);
            let own = planned.with(&own_keys);
            check.run(&key, own.writes(), Some(planned.writes()), (findings, &mut self.warnings));
            self.accounts.insert(account.clone(), (!section.exempt).then_some(own));
            if !section.exempt && section.plan.is_none() {
                self.own_keys.insert(account.clone(), own_keys);
            }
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
        if self.log_bytes_per_op == 0 {
            findings.add("capacity.log_bytes_per_op", "the least value that passes is 1, not 0");
        }
    }
}

/// The largest body that is charged.
pub(crate) fn largest_body(rules: &Rules) -> u64 {
    rules.named_routes().iter().filter_map(|route| route.max_bytes).max().unwrap_or(0)
}
