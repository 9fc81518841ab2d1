//! A budget's JSON, and how it is made from a policy and turned back into one.

use std::{collections::BTreeMap, time::Duration};

use serde::{Deserialize, Serialize};

use crate::{
    bucket::{DAY, Rate},
    check::Findings,
    limit::{BYTES, Counts, Figures, Limit, OPS, Unit},
    options::{CallLimits, Options, Unlisted},
    plan::Plan,
    policy::Policy,
    route::{PaidBy, Route},
};

/// The rate and the burst of an account's ops bucket or bytes bucket.
///
/// ```
/// # use didbot_budget::HourlyBudget;
/// let ops = HourlyBudget::new(3_600, 1_000).with_remaining(998);
/// assert_eq!((ops.per_hour(), ops.burst()), (3_600, 1_000));
/// ```
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct HourlyBudget {
    per_hour: u64,
    burst: u64,
    #[serde(skip_serializing_if = "is_default")]
    remaining: Option<u64>,
}

impl HourlyBudget {
    /// A bucket that refills by `per_hour` and holds at most `burst`.
    pub fn new(per_hour: u64, burst: u64) -> Self {
        Self { per_hour, burst, remaining: None }
    }

    /// Sets how much is left in the bucket now.
    #[must_use]
    pub fn with_remaining(self, remaining: u64) -> Self {
        Self { remaining: Some(remaining), ..self }
    }

    /// How much the bucket refills in an hour.
    pub fn per_hour(&self) -> u64 {
        self.per_hour
    }

    /// How much the bucket holds when full, which is the most that can be spent at once.
    pub fn burst(&self) -> u64 {
        self.burst
    }

    /// How much was left when the budget was read, rounded down. It is `None` if the caller was
    /// not signed in.
    pub fn remaining(&self) -> Option<u64> {
        self.remaining
    }

    fn rate(&self) -> Rate {
        Rate::per_hour(self.per_hour, self.burst)
    }
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub(crate) struct BudgetJson {
    #[serde(skip_serializing_if = "is_default")]
    pub(crate) ops: Option<HourlyBudget>,
    #[serde(skip_serializing_if = "is_default")]
    pub(crate) bytes: Option<HourlyBudget>,
    #[serde(skip_serializing_if = "is_default")]
    pub(crate) exempt: bool,
    #[serde(skip_serializing_if = "is_true")]
    pub(crate) enforced: bool,
    #[serde(skip_serializing_if = "is_default")]
    pub(crate) plan: Option<String>,
    #[serde(skip_serializing_if = "is_true")]
    pub(crate) builtin_routes: bool,
    #[serde(skip_serializing_if = "is_default")]
    pub(crate) unlisted: Unlisted,
    #[serde(skip_serializing_if = "is_default")]
    pub(crate) hold_ms: Option<u64>,
    #[serde(skip_serializing_if = "is_default")]
    pub(crate) limits: SizesJson,
    #[serde(skip_serializing_if = "is_default")]
    pub(crate) calls: CallLimits,
    #[serde(skip_serializing_if = "is_default")]
    pub(crate) routes: BTreeMap<String, RouteJson>,
    #[serde(skip_serializing_if = "is_default")]
    pub(crate) buckets: BTreeMap<String, BucketJson>,
    #[serde(skip_serializing_if = "is_default")]
    pub(crate) windows: BTreeMap<String, WindowJson>,
    #[serde(skip_serializing_if = "is_default")]
    pub(crate) max_scopes: Option<u32>,
}

#[derive(Clone, Debug, Copy, Default, PartialEq, Serialize, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub(crate) struct SizesJson {
    #[serde(skip_serializing_if = "is_default")]
    pub(crate) max_batch_writes: Option<u32>,
    #[serde(skip_serializing_if = "is_default")]
    pub(crate) max_body_bytes: Option<u64>,
    #[serde(skip_serializing_if = "is_default")]
    pub(crate) max_blob_bytes: Option<u64>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub(crate) struct RouteJson {
    #[serde(skip_serializing_if = "is_default")]
    pub(crate) method: Option<String>,
    #[serde(skip_serializing_if = "is_default")]
    pub(crate) path: Option<String>,
    pub(crate) ops: u32,
    #[serde(skip_serializing_if = "is_default")]
    pub(crate) max_bytes: Option<u64>,
    #[serde(skip_serializing_if = "is_true")]
    pub(crate) count_bytes: bool,
    #[serde(skip_serializing_if = "is_default")]
    pub(crate) batch: Option<String>,
    #[serde(skip_serializing_if = "is_default")]
    pub(crate) max_batch_writes: Option<u32>,
    #[serde(skip_serializing_if = "is_default")]
    pub(crate) payer: PaidBy,
}

/// The keys that buckets and windows have in common.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub(crate) struct LimitJson {
    #[serde(skip_serializing_if = "is_default")]
    pub(crate) unit: Option<Unit>,
    #[serde(skip_serializing_if = "is_default")]
    pub(crate) scope: Option<String>,
    #[serde(skip_serializing_if = "is_default")]
    pub(crate) routes: Vec<String>,
    #[serde(skip_serializing_if = "is_default")]
    pub(crate) collections: Vec<String>,
    #[serde(skip_serializing_if = "is_default")]
    pub(crate) weights: BTreeMap<String, u32>,
    #[serde(skip_serializing_if = "is_default")]
    pub(crate) counts: Option<Counts>,
    #[serde(skip_serializing_if = "is_default")]
    pub(crate) remaining: Option<u64>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub(crate) struct BucketJson {
    #[serde(flatten)]
    pub(crate) common: LimitJson,
    #[serde(default, skip_serializing_if = "is_default")]
    pub(crate) shared: bool,
    #[serde(skip_serializing_if = "is_default")]
    pub(crate) per_hour: Option<u64>,
    #[serde(skip_serializing_if = "is_default")]
    pub(crate) per_day: Option<u64>,
    pub(crate) burst: u64,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub(crate) struct WindowJson {
    pub(crate) limit: u64,
    pub(crate) period_ms: u64,
    #[serde(flatten)]
    pub(crate) common: LimitJson,
}

impl BudgetJson {
    pub(crate) fn new(
        policy: &Policy,
        plan: &Plan,
        enforced: bool,
        remaining: impl Fn(&Limit) -> Option<u64>,
    ) -> Self {
        let options = policy.options();
        let routes = policy.declared_routes().iter();
        let mut json = Self {
            exempt: plan.is_exempt,
            enforced,
            plan: plan.name.as_deref().map(Into::into),
            builtin_routes: options.builtin_routes,
            unlisted: options.unlisted,
            hold_ms: options.hold.map(|hold| hold.as_millis() as u64),
            limits: SizesJson {
                max_batch_writes: options.max_batch_writes.filter(|_| options.builtin_routes),
                max_body_bytes: options.max_body_bytes,
                max_blob_bytes: options.max_blob_bytes.filter(|_| options.builtin_routes),
            },
            calls: if plan.is_exempt { CallLimits::default() } else { options.calls.clone() },
            routes: routes.map(|route| (route.name.to_string(), RouteJson::new(route))).collect(),
            max_scopes: options.max_scopes.filter(|_| !plan.is_exempt),
            ..Self::default()
        };
        for (limit, figures) in policy.limits().iter().zip(&plan.figures) {
            if let Some(figures) = *figures {
                json.add_limit(limit, figures, remaining(limit));
            }
        }
        json
    }

    fn add_limit(&mut self, limit: &Limit, figures: Figures, remaining: Option<u64>) {
        let hourly =
            |rate: Rate| HourlyBudget { per_hour: rate.refill, burst: rate.burst, remaining };
        let common = |unit| LimitJson {
            unit,
            scope: limit.scope.clone().filter(|_| remaining.is_none()),
            routes: limit.routes.clone(),
            collections: limit.collections.clone(),
            weights: limit.weights.clone(),
            counts: Some(limit.counts).filter(|&counts| counts != Counts::usual(limit.is_shared)),
            remaining,
        };
        match (limit.index, figures) {
            (OPS, Figures::Bucket(rate)) => self.ops = Some(hourly(rate)),
            (BYTES, Figures::Bucket(rate)) => self.bytes = Some(hourly(rate)),
            (_, Figures::Bucket(Rate { refill, period, burst })) => {
                let bucket = BucketJson {
                    common: common(Some(limit.unit)),
                    shared: limit.is_shared,
                    per_hour: (period != DAY).then_some(refill),
                    per_day: (period == DAY).then_some(refill),
                    burst,
                };
                self.buckets.insert(limit.name.to_string(), bucket);
            }
            (_, Figures::Window { limit: most, period }) => {
                let common = common(Some(limit.unit).filter(|&unit| unit != Unit::Calls));
                let window = WindowJson { limit: most, period_ms: period / 1_000, common };
                self.windows.insert(limit.name.to_string(), window);
            }
        }
    }

    /// Drops the declared routes, and the limits that only they spend.
    pub(crate) fn without_routes(mut self) -> Self {
        let hidden = std::mem::take(&mut self.routes);
        let is_still_spent = |limit: &mut LimitJson| {
            let is_for_all = limit.routes.is_empty();
            limit.routes.retain(|route| !hidden.contains_key(route));
            limit.weights.retain(|route, _| !hidden.contains_key(route));
            is_for_all || !limit.routes.is_empty()
        };
        self.buckets.retain(|_, bucket| is_still_spent(&mut bucket.common));
        self.windows.retain(|_, window| is_still_spent(&mut window.common));
        if !hidden.is_empty() {
            // Or a client would take the hidden routes for unlisted, and refuse itself their sizes.
            self.unlisted = Unlisted::Free;
        }
        self
    }

    pub(crate) fn policy(&self, findings: &mut Findings) -> Policy {
        let options = Options {
            builtin_routes: self.builtin_routes,
            unlisted: self.unlisted,
            max_batch_writes: self.limits.max_batch_writes,
            max_body_bytes: self.limits.max_body_bytes,
            max_blob_bytes: self.limits.max_blob_bytes,
            max_scopes: self.max_scopes,
            calls: self.calls.clone(),
            hold: self.hold_ms.map(Duration::from_millis),
        };
        let routes = self.routes.iter().map(|(name, route)| route.route(name, self.limits));
        let buckets = self.buckets.iter().map(|(name, bucket)| {
            let rate = match bucket.per_day {
                Some(refill) => Rate::per_day(refill, bucket.burst),
                None => Rate::per_hour(bucket.per_hour.unwrap_or(0), bucket.burst),
            };
            bucket.common.limit(name, Unit::Ops, Figures::Bucket(rate), bucket.shared)
        });
        let windows = self.windows.iter().map(|(name, WindowJson { limit, period_ms, common })| {
            let figures =
                Figures::Window { limit: *limit, period: period_ms.saturating_mul(1_000) };
            let unit = if common.collections.is_empty() { Unit::Calls } else { Unit::Ops };
            common.limit(name, unit, figures, false)
        });
        let writes = [self.ops, self.bytes].map(|bucket| Some(bucket?.rate()));
        Policy::new(options, routes.collect(), writes, buckets.chain(windows).collect(), findings)
    }
}

impl RouteJson {
    fn new(route: &Route) -> Self {
        Self {
            method: route.method.clone(),
            path: route.path.clone(),
            ops: route.ops,
            max_bytes: route.max_bytes,
            count_bytes: route.max_bytes.is_some(),
            batch: route.batch.clone(),
            max_batch_writes: route.max_batch_writes,
            payer: route.payer,
        }
    }

    fn route(&self, name: &str, sizes: SizesJson) -> Route {
        let max_bytes = self.max_bytes.or(sizes.max_body_bytes).unwrap_or(u64::MAX);
        let usual_writes = sizes.max_batch_writes.filter(|_| self.batch.is_some());
        Route {
            method: self.method.clone(),
            path: self.path.clone(),
            ops: self.ops,
            max_bytes: self.count_bytes.then_some(max_bytes),
            batch: self.batch.clone(),
            max_batch_writes: self.max_batch_writes.or(usual_writes),
            payer: self.payer,
            ..Route::new(name)
        }
    }
}

impl LimitJson {
    fn limit(&self, name: &str, usual_unit: Unit, figures: Figures, is_shared: bool) -> Limit {
        Limit {
            is_shared,
            counts: self.counts.unwrap_or(Counts::usual(is_shared)),
            scope: self.scope.clone(),
            routes: self.routes.clone(),
            collections: self.collections.clone(),
            weights: self.weights.clone(),
            ..Limit::new(name, self.unit.unwrap_or(usual_unit), figures)
        }
    }
}

impl Default for BudgetJson {
    fn default() -> Self {
        Self {
            ops: None,
            bytes: None,
            exempt: false,
            enforced: true,
            plan: None,
            builtin_routes: true,
            unlisted: Unlisted::Charge,
            hold_ms: None,
            limits: SizesJson::default(),
            calls: CallLimits::default(),
            routes: BTreeMap::new(),
            buckets: BTreeMap::new(),
            windows: BTreeMap::new(),
            max_scopes: None,
        }
    }
}

impl Default for RouteJson {
    fn default() -> Self {
        let mut route = Self::new(&Route::new(""));
        route.max_bytes = None;
        route
    }
}

fn is_default<T: Default + PartialEq>(value: &T) -> bool {
    *value == T::default()
}

fn is_true(value: &bool) -> bool {
    *value
}
