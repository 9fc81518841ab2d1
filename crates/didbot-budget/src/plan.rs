//! Which figures an account has: the defaults, changed by its plan and then by figures of its own.

use std::{borrow::Cow, collections::BTreeMap, sync::Arc, time::SystemTime};

use crate::{
    bucket::{Micros, Rate},
    limit::{BYTES, Figures, Limit, NAMED, OPS},
};

/// The figures that some accounts have for each of a policy's limits.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Plan {
    /// Its name in the config. An account with figures of its own keeps that of its plan.
    pub name: Option<Arc<str>>,
    /// Whether only shared buckets bind these accounts.
    pub is_exempt: bool,
    /// By the limit's index. `None` where a limit does not bind these accounts.
    pub figures: Box<[Option<Figures>]>,
}

/// The figures that a plan or an account sets for one limit.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Change {
    /// The limit's index.
    pub limit: usize,
    /// A bucket's burst, or a window's limit.
    pub capacity: Option<u64>,
    /// A bucket's refill, and the period that it is for.
    pub refill: Option<(u64, Micros)>,
}

impl Plan {
    /// The plan of an account that has the figures of `limits` themselves.
    pub fn new(limits: &[Arc<Limit>]) -> Self {
        let figures = limits.iter().map(|limit| Some(limit.figures)).collect();
        Self { name: None, is_exempt: false, figures }
    }

    /// The plan of an exempt account.
    pub fn exempt(limits: &[Arc<Limit>]) -> Self {
        let figures = limits.iter().map(|limit| limit.is_shared.then_some(limit.figures)).collect();
        Self { name: None, is_exempt: true, figures }
    }

    /// The rates of ops and of bytes, if both bind.
    #[inline]
    pub fn rates(&self) -> Option<[Rate; NAMED]> {
        Some([self.figures[OPS]?.rate()?, self.figures[BYTES]?.rate()?])
    }

    /// This plan, with `changes` made to the limits that bind it.
    #[must_use]
    pub fn with(mut self, changes: &[Change]) -> Self {
        for change in changes {
            let Some(figures) = &mut self.figures[change.limit] else { continue };
            let capacity = change.capacity.unwrap_or(figures.capacity());
            *figures = match *figures {
                Figures::Bucket(rate) => {
                    let (refill, period) = change.refill.unwrap_or((rate.refill, rate.period));
                    Figures::Bucket(Rate { refill, period, burst: capacity })
                }
                Figures::Window { period, .. } => Figures::Window { limit: capacity, period },
            };
        }
        self
    }
}

/// What a config says of one account.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct AccountPlan {
    /// Its figures, if the host's code gives it no plan and no figures.
    pub plan: Plan,
    /// Whether the config names its plan, so that the host's code cannot.
    pub names_plan: bool,
    /// The figures that it sets itself.
    pub changes: Vec<Change>,
    /// From then on, the account is like any other.
    pub until: Option<SystemTime>,
}

/// The figures of every account.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Plans {
    /// Those of an account with no plan and no figures of its own.
    pub defaults: Plan,
    /// The plans, by name.
    pub named: BTreeMap<String, Plan>,
    /// The accounts that the config names.
    pub accounts: BTreeMap<String, AccountPlan>,
}

/// The defaults, a plan, or an account that is not exempt.
#[derive(Debug)]
pub struct Owner<'a> {
    /// Its section in a config, such as `plans.new`, or `None` for the defaults.
    pub key: Option<String>,
    /// Its figures.
    pub plan: &'a Plan,
    /// The figures that it has where it sets none.
    pub inherited: Option<&'a Plan>,
}

impl Plans {
    /// The name of the plan that addresses are on, if there is one.
    pub const ANONYMOUS: &str = "anonymous";

    /// The plan with this name. Any other name means the defaults.
    #[inline]
    pub fn get(&self, name: Option<&str>) -> &Plan {
        name.and_then(|name| self.named.get(name)).unwrap_or(&self.defaults)
    }

    /// What the config says of `account`, unless that has ended. `now` is asked only if it may have.
    #[inline]
    pub fn account(&self, account: &str, now: impl FnOnce() -> SystemTime) -> Option<&AccountPlan> {
        self.accounts.get(account).filter(|own| own.until.is_none_or(|until| now() < until))
    }

    /// The figures of an account at the time `now`, if the host's code gives it none.
    pub fn of(&self, account: &str, now: SystemTime) -> &Plan {
        self.account(account, || now).map_or(&self.defaults, |own| &own.plan)
    }

    /// The figures of an account to which the host's code gives a `plan`, or `changes` to it. What
    /// the config says of the account, in `own`, beats both.
    #[inline]
    pub fn resolve<'a>(
        &'a self,
        own: Option<&'a AccountPlan>,
        plan: Option<&str>,
        changes: &[Change],
    ) -> Cow<'a, Plan> {
        match own {
            None if changes.is_empty() => Cow::Borrowed(self.get(plan)),
            None => Cow::Owned(self.get(plan).clone().with(changes)),
            Some(own) if own.names_plan || own.plan.is_exempt => Cow::Borrowed(&own.plan),
            Some(own) if plan.is_none() && changes.is_empty() => Cow::Borrowed(&own.plan),
            Some(own) => Cow::Owned(self.get(plan).clone().with(changes).with(&own.changes)),
        }
    }

    /// The defaults, then each plan, then each account that is not exempt.
    pub fn owners(&self) -> impl Iterator<Item = Owner<'_>> {
        let defaults = Owner { key: None, plan: &self.defaults, inherited: None };
        let plans = self.named.iter().map(|(name, plan)| {
            let key = Some(format!("plans.{}", name.escape_debug()));
            Owner { key, plan, inherited: Some(&self.defaults) }
        });
        let accounts = self.accounts.iter().filter(|(_, own)| !own.plan.is_exempt);
        let accounts = accounts.map(|(account, AccountPlan { plan, .. })| {
            let key = Some(format!("accounts.{account:?}"));
            Owner { key, plan, inherited: Some(self.get(plan.name.as_deref())) }
        });
        [defaults].into_iter().chain(plans).chain(accounts)
    }
}

impl Owner<'_> {
    /// Each of `limits` for which it has other figures than it inherits, with those figures.
    pub fn own_figures<'a>(
        &self,
        limits: &'a [Arc<Limit>],
    ) -> impl Iterator<Item = (&'a Limit, Figures)> {
        limits.iter().filter_map(|limit| {
            let figures = self.plan.figures[limit.index];
            let is_own = self.inherited.is_none_or(|plan| plan.figures[limit.index] != figures);
            figures.filter(|_| is_own).map(|figures| (&**limit, figures))
        })
    }
}
