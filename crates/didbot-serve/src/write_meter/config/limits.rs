//! The sections that set limits: `[writes]`, buckets, windows, plans and accounts.
//!
//! Sections repeat each other's keys, because serde cannot deny unknown keys beside `flatten`.

use std::{collections::BTreeMap, time::Duration};

use didbot_budget::{Counts, Unit};
use serde::{Deserialize, Deserializer, Serialize, Serializer, de};
use toml::value::Datetime;

use super::value::{self, Size, Time};

/// The four keys of `[writes]`: each account's two buckets. `None` means the default.
///
/// In any hour, an account can spend at most a bucket's burst plus its hourly rate.
///
/// ```
/// # use didbot_serve::write_meter::WritesSection;
/// let writes = WritesSection { ops_per_hour: Some(7_200), ..Default::default() };
/// ```
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct WritesSection {
    /// The ops that refill in an hour: 3,600 by default.
    pub ops_per_hour: Option<u32>,
    /// The ops that can be spent at once: 1,000 by default. The largest batch must fit in it.
    pub ops_burst: Option<u32>,
    /// The request bytes that refill in an hour: 64 MiB by default.
    #[serde(deserialize_with = "value::optional_bytes")]
    pub bytes_per_hour: Option<u64>,
    /// The bytes that can be spent at once: 8 MiB by default. The largest body must fit in it.
    #[serde(deserialize_with = "value::optional_bytes")]
    pub bytes_burst: Option<u64>,
}

/// `[buckets.NAME]`: one more bucket for each account, or one for all of them.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct BucketSection {
    /// What an hour refills.
    pub per_hour: Option<Size>,
    /// What a day refills. Set exactly one of the two.
    pub per_day: Option<Size>,
    /// The most that can be spent at once. It is required.
    pub burst: Option<Size>,
    /// Whether it is one bucket for all accounts.
    pub shared: bool,
    /// What it measures: ops by default.
    pub unit: Option<Unit>,
    /// The routes that spend it, if not all do.
    pub routes: Option<Vec<String>>,
    /// The collections whose records it counts, if not all.
    pub collections: Option<Vec<String>>,
    /// The scope whose values it counts apart.
    pub scope: Option<String>,
    /// What one call of a route counts, where that is not 1.
    pub weights: BTreeMap<String, u32>,
    /// The calls that stay charged: by default all, but successes for a shared bucket.
    pub counts: Option<Counts>,
}

impl BucketSection {
    /// A bucket of `burst` ops for each account, which refills by `refill` an hour.
    pub fn per_hour(refill: u64, burst: u64) -> Self {
        Self { per_hour: Some(refill.into()), burst: Some(burst.into()), ..Self::default() }
    }

    /// A bucket of `burst` ops for each account, which refills by `refill` a day.
    pub fn per_day(refill: u64, burst: u64) -> Self {
        Self { per_day: Some(refill.into()), burst: Some(burst.into()), ..Self::default() }
    }
}

/// `[windows.NAME]`: at most so much in any period.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(remote = "Self", deny_unknown_fields)]
pub struct WindowSection {
    /// The most in one period.
    pub limit: Size,
    /// One second by default.
    pub period: Option<Time>,
    /// What it measures: calls by default, or ops if it has `collections`.
    pub unit: Option<Unit>,
    /// The routes that spend it, if not all do.
    pub routes: Option<Vec<String>>,
    /// The collections whose records it counts, if not all.
    pub collections: Option<Vec<String>>,
    /// The scope whose values it counts apart.
    pub scope: Option<String>,
    /// What one call of a route counts, where that is not 1.
    #[serde(default)]
    pub weights: BTreeMap<String, u32>,
    /// The calls that stay charged: by default all, but successes for a shared bucket.
    pub counts: Option<Counts>,
}

impl WindowSection {
    /// At most `limit` calls of `routes` in any `period`, for each account.
    pub fn new(
        limit: u64,
        period: Duration,
        routes: impl IntoIterator<Item: Into<String>>,
    ) -> Self {
        Self {
            limit: limit.into(),
            period: Some(period.into()),
            unit: None,
            routes: Some(routes.into_iter().map(Into::into).collect()),
            collections: None,
            scope: None,
            weights: BTreeMap::new(),
            counts: None,
        }
    }
}

impl<'de> Deserialize<'de> for WindowSection {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        match Self::deserialize(deserializer)? {
            Self { unit: None, collections: None, routes: None, .. } => Err(de::Error::custom(
                "missing field `routes`; name the routes whose calls it counts, \
                 or set unit = \"ops\" or \"bytes\" to count those of every route",
            )),
            window => Ok(window),
        }
    }
}

impl Serialize for WindowSection {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        Self::serialize(self, serializer)
    }
}

/// `[plans.NAME]`: the figures that a plan changes. It inherits the rest.
///
/// ```
/// # use didbot_serve::write_meter::config::{PlanSection, WindowFigures};
/// let daily = WindowFigures { limit: Some(50_000.into()), ..Default::default() };
/// let pro = PlanSection { windows: [("daily".into(), daily)].into(), ..Default::default() };
/// ```
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct PlanSection {
    /// The ops that refill in an hour.
    pub ops_per_hour: Option<u32>,
    /// The ops that can be spent at once. 0 refuses every call that costs an op.
    pub ops_burst: Option<u32>,
    /// The bytes that refill in an hour.
    #[serde(deserialize_with = "value::optional_bytes")]
    pub bytes_per_hour: Option<u64>,
    /// The bytes that can be spent at once.
    #[serde(deserialize_with = "value::optional_bytes")]
    pub bytes_burst: Option<u64>,
    /// Its figures for named buckets.
    pub buckets: BTreeMap<String, BucketFigures>,
    /// Its figures for windows.
    pub windows: BTreeMap<String, WindowFigures>,
}

impl From<WritesSection> for PlanSection {
    fn from(writes: WritesSection) -> Self {
        let WritesSection { ops_per_hour, ops_burst, bytes_per_hour, bytes_burst } = writes;
        Self { ops_per_hour, ops_burst, bytes_per_hour, bytes_burst, ..Self::default() }
    }
}

/// `[accounts."NAME"]`: one account's plan and figures.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct AccountSection {
    /// Frees it from all but `[limits]` and shared buckets.
    pub exempt: bool,
    /// Its plan, whichever one the host's code names.
    pub plan: Option<String>,
    /// The date and time from which this section no longer applies.
    pub until: Option<Datetime>,
    /// The ops that refill in an hour.
    pub ops_per_hour: Option<u32>,
    /// The ops that can be spent at once. 0 refuses every call that costs an op.
    pub ops_burst: Option<u32>,
    /// The bytes that refill in an hour.
    #[serde(deserialize_with = "value::optional_bytes")]
    pub bytes_per_hour: Option<u64>,
    /// The bytes that can be spent at once.
    #[serde(deserialize_with = "value::optional_bytes")]
    pub bytes_burst: Option<u64>,
    /// Its figures for named buckets.
    pub buckets: BTreeMap<String, BucketFigures>,
    /// Its figures for windows.
    pub windows: BTreeMap<String, WindowFigures>,
}

impl AccountSection {
    /// The keys of a plan that it has itself.
    pub(super) fn own_keys(&self) -> PlanSection {
        let Self { ops_per_hour, ops_burst, bytes_per_hour, bytes_burst, buckets, windows, .. } =
            self.clone();
        PlanSection { ops_per_hour, ops_burst, bytes_per_hour, bytes_burst, buckets, windows }
    }
}

/// What a plan or an account changes of a named bucket.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct BucketFigures {
    /// What an hour refills.
    pub per_hour: Option<Size>,
    /// What a day refills. Set at most one of the two.
    pub per_day: Option<Size>,
    /// The most that can be spent at once. 0 closes the bucket.
    pub burst: Option<Size>,
}

/// What a plan or an account changes of a window.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct WindowFigures {
    /// The most in one period. 0 closes the window.
    pub limit: Option<Size>,
    /// Ignored, with a warning. A window has one period for all accounts.
    pub period: Option<Time>,
}
