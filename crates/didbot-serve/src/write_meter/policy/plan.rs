//! Which figures an account has. Every combination is worked out at startup.

use std::{
    collections::HashMap,
    iter,
    sync::{Arc, Once},
};

use crate::write_meter::config::{Allowance, Settings};
use didbot_budget::{Figures, Rules, Unit};

use super::limit::{BYTES, Limit, LimitId, NAMED, OPS};
use crate::write_meter::key::{Key, Prehashed, Secret};

/// The limits of some accounts.
pub(crate) struct Plan {
    /// `None` if the accounts are exempt.
    pub(crate) allowance: Option<Allowance>,
    /// By [`Limit::position`]. `None` where a limit does not bind these accounts.
    pub(super) limits: Box<[Option<Arc<Limit>>]>,
}

/// A plan for each name that the host may give, after one for no name.
type ByHostPlan = Box<[Arc<Plan>]>;

pub(super) struct Plans {
    /// Each plan's place in a [`ByHostPlan`].
    names: HashMap<String, usize>,
    accounts: HashMap<Key, ByHostPlan, Prehashed>,
    others: ByHostPlan,
    unknown_name: Once,
}

impl Plans {
    /// Also returns every limit of every plan, by [`LimitId`]. The default plan's come first.
    pub(super) fn new(settings: &Settings, secret: &Secret) -> (Self, Arc<[Arc<Limit>]>) {
        let mut builder = Builder::new(&settings.rules);
        let mut by_host_plan = |account| {
            let names = iter::once(None).chain(settings.plans.keys().map(|name| Some(&**name)));
            names.map(|name| builder.plan(settings.allowance(account, name))).collect()
        };
        let others = by_host_plan(None);
        let accounts = settings.accounts.keys();
        let accounts = accounts.map(|it| (secret.account(it), by_host_plan(Some(it)))).collect();
        let names = settings.plans.keys().cloned().zip(1..).collect();
        (Self { names, accounts, others, unknown_name: Once::new() }, builder.limits.into())
    }

    pub(super) fn default(&self) -> &Plan {
        &self.others[0]
    }

    pub(super) fn of(&self, account: Key, host_plan: Option<&str>) -> &Plan {
        let plans = self.accounts.get(&account).unwrap_or(&self.others);
        &plans[host_plan.map_or(0, |name| self.place(name))]
    }

    fn place(&self, plan: &str) -> usize {
        self.names.get(plan).copied().unwrap_or_else(|| {
            self.unknown_name.call_once(|| {
                tracing::warn!(
                    plan,
                    "an account has a plan that is not in [plans], so the defaults apply to it. \
                     This is said once, for the first such plan"
                );
            });
            0
        })
    }
}

/// Makes equal plans and equal limits only once.
struct Builder<'a> {
    rules: &'a Rules,
    plans: HashMap<Option<Allowance>, Arc<Plan>>,
    ids: HashMap<(usize, Figures), LimitId>,
    limits: Vec<Arc<Limit>>,
}

impl<'a> Builder<'a> {
    fn new(rules: &'a Rules) -> Self {
        Self { rules, plans: HashMap::new(), ids: HashMap::new(), limits: Vec::new() }
    }

    fn plan(&mut self, allowance: Option<Allowance>) -> Arc<Plan> {
        if let Some(plan) = self.plans.get(&allowance) {
            return plan.clone();
        }
        let figures: Vec<_> = match &allowance {
            Some(Allowance { ops, bytes, named, .. }) => {
                let built_in = [*ops, *bytes].map(Figures::Bucket);
                built_in.iter().chain(&**named).copied().map(Some).collect()
            }
            None => {
                let shared =
                    self.rules.limits().iter().map(|it| it.is_shared.then_some(it.figures));
                [None; NAMED].into_iter().chain(shared).collect()
            }
        };
        let limits = figures.into_iter().enumerate();
        let limits =
            limits.map(|(position, figures)| Some(self.limit(position, figures?))).collect();
        let plan = Arc::new(Plan { allowance: allowance.clone(), limits });
        self.plans.insert(allowance, plan.clone());
        plan
    }

    fn limit(&mut self, position: usize, figures: Figures) -> Arc<Limit> {
        let built_in = |unit: Unit| didbot_budget::Limit {
            name: unit.as_str().into(),
            unit,
            scope: None,
            is_shared: false,
            figures,
            collections: Vec::new(),
        };
        let id = *self.ids.entry((position, figures)).or_insert_with(|| {
            let rule = match position {
                OPS => built_in(Unit::Ops),
                BYTES => built_in(Unit::Bytes),
                _ => didbot_budget::Limit {
                    figures,
                    ..self.rules.limits()[position - NAMED].clone()
                },
            };
            let id = self.limits.len() as LimitId;
            self.limits.push(Arc::new(Limit::new(id, position, rule)));
            id
        });
        self.limits[id as usize].clone()
    }
}
