//! A service's rules as they are stated and told, before they are checked.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};

use crate::{
    bucket::{DAY, Rate},
    limit::{Figures, Unit},
};

/// The routes and limits of a budget, other than its ops and bytes.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Spec {
    pub builtin_routes: bool,
    pub limits: LimitsSpec,
    pub calls: CallsSpec,
    pub routes: BTreeMap<String, RouteSpec>,
    pub buckets: BTreeMap<String, BucketSpec>,
    pub windows: BTreeMap<String, WindowSpec>,
    pub max_scopes: Option<u32>,
}

impl Default for Spec {
    fn default() -> Self {
        let (limits, calls, routes, buckets, windows) = Default::default();
        Self { builtin_routes: true, limits, calls, routes, buckets, windows, max_scopes: None }
    }
}

impl Spec {
    /// What each named limit counts, in the order of `Rules::limits`.
    pub fn counts(&self) -> impl Iterator<Item = &Counts> {
        let buckets = self.buckets.values().map(|bucket| &bucket.counts);
        buckets.chain(self.windows.values().map(|window| &window.counts))
    }

    pub(crate) fn counts_mut(&mut self) -> impl Iterator<Item = &mut Counts> {
        let buckets = self.buckets.values_mut().map(|bucket| &mut bucket.counts);
        buckets.chain(self.windows.values_mut().map(|window| &mut window.counts))
    }

    /// What binds an exempt account: the sizes, and any shared buckets with the routes that spend them.
    pub(crate) fn for_exempt_account(&self) -> Self {
        let mut buckets = self.buckets.clone();
        buckets.retain(|_, bucket| bucket.shared);
        let routes = if buckets.is_empty() { BTreeMap::new() } else { self.routes.clone() };
        let Self { builtin_routes, limits, .. } = *self;
        Self { builtin_routes, limits, routes, buckets, ..Self::default() }
    }

    /// Replaces the figures of the named limits, given in the order of `Rules::limits`.
    pub(crate) fn set_figures(&mut self, figures: impl IntoIterator<Item = Figures>) {
        let (mut buckets, mut windows) = (self.buckets.values_mut(), self.windows.values_mut());
        for figures in figures {
            match figures {
                Figures::Bucket(rate) => buckets.next().map(|bucket| bucket.set_rate(rate)),
                Figures::Window { limit, period } => {
                    windows.next().map(|it| (it.limit, it.period_ms) = (limit, period / 1_000))
                }
            };
        }
    }
}

/// The largest requests that the server accepts.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct LimitsSpec {
    #[serde(skip_serializing_if = "is_default")]
    pub max_batch_writes: Option<u32>,
    #[serde(skip_serializing_if = "is_default")]
    pub max_body_bytes: Option<u64>,
    #[serde(skip_serializing_if = "is_default")]
    pub max_blob_bytes: Option<u64>,
}

/// The bucket that every attempt spends, and the in-flight cap.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct CallsSpec {
    #[serde(skip_serializing_if = "is_default")]
    pub per_second: Option<u32>,
    #[serde(skip_serializing_if = "is_default")]
    pub burst: Option<u32>,
    #[serde(skip_serializing_if = "is_default")]
    pub in_flight: Option<u32>,
    #[serde(skip_serializing_if = "is_default")]
    pub scope: Option<String>,
}

/// A declared route.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct RouteSpec {
    #[serde(skip_serializing_if = "is_default")]
    pub method: Option<String>,
    #[serde(skip_serializing_if = "is_default")]
    pub path: Option<String>,
    pub ops: u32,
    #[serde(skip_serializing_if = "is_default")]
    pub max_bytes: Option<u64>,
    #[serde(skip_serializing_if = "is_true")]
    pub count_bytes: bool,
    /// A JSON pointer to the array for each of whose elements it costs `ops`.
    #[serde(skip_serializing_if = "is_default")]
    pub batch: Option<String>,
    #[serde(skip_serializing_if = "is_default")]
    pub max_batch_writes: Option<u32>,
}

impl RouteSpec {
    /// Its HTTP method, stated or not.
    pub fn method(&self) -> &str {
        self.method.as_deref().unwrap_or("POST")
    }
}

impl Default for RouteSpec {
    fn default() -> Self {
        Self {
            method: None,
            path: None,
            ops: 1,
            max_bytes: None,
            count_bytes: true,
            batch: None,
            max_batch_writes: None,
        }
    }
}

/// The keys with which a bucket or a window chooses what it counts.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default)]
pub struct Counts {
    #[serde(skip_serializing_if = "is_default")]
    pub unit: Option<Unit>,
    #[serde(skip_serializing_if = "is_default")]
    pub scope: Option<String>,
    /// Empty means every route.
    #[serde(skip_serializing_if = "is_default")]
    pub routes: Vec<String>,
    /// Empty means every op, in a collection or not.
    #[serde(skip_serializing_if = "is_default")]
    pub collections: Vec<String>,
    #[serde(skip_serializing_if = "is_default")]
    pub weights: BTreeMap<String, u32>,
}

/// A named bucket.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct BucketSpec {
    #[serde(flatten)]
    pub counts: Counts,
    #[serde(default, skip_serializing_if = "is_default")]
    pub shared: bool,
    #[serde(skip_serializing_if = "is_default")]
    pub per_hour: Option<u64>,
    #[serde(skip_serializing_if = "is_default")]
    pub per_day: Option<u64>,
    pub burst: u64,
}

impl BucketSpec {
    /// Its unit, stated or not.
    pub fn unit(&self) -> Unit {
        self.counts.unit.unwrap_or(Unit::Ops)
    }

    pub fn rate(&self) -> Rate {
        match self.per_day {
            Some(refill) => Rate::per_day(refill, self.burst),
            None => Rate::per_hour(self.per_hour.unwrap_or(0), self.burst),
        }
    }

    fn set_rate(&mut self, Rate { refill, period, burst }: Rate) {
        self.per_day = (period == DAY).then_some(refill);
        self.per_hour = (period != DAY).then_some(refill);
        self.burst = burst;
    }
}

/// A sliding window.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct WindowSpec {
    pub limit: u64,
    pub period_ms: u64,
    #[serde(flatten)]
    pub counts: Counts,
}

impl WindowSpec {
    /// Its unit, stated or not.
    pub fn unit(&self) -> Unit {
        let usual = if self.counts.collections.is_empty() { Unit::Calls } else { Unit::Ops };
        self.counts.unit.unwrap_or(usual)
    }

    pub fn figures(&self) -> Figures {
        Figures::Window { limit: self.limit, period: self.period_ms.saturating_mul(1_000) }
    }
}

pub(crate) fn is_default<T: Default + PartialEq>(value: &T) -> bool {
    *value == T::default()
}

fn is_true(value: &bool) -> bool {
    *value
}
