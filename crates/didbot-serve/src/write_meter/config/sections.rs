//! The sections of a config file, as they are written.

use std::{collections::BTreeMap, net::SocketAddr, path::PathBuf};

use didbot_budget::Unit;
use serde::{Deserialize, Deserializer, Serialize, Serializer, de};

use crate::write_meter::config::{
    size::{self, Size},
    store::StoreSection,
    time::Time,
    writes::WritesSection,
};

/// The fields of [`Sections`].
pub(crate) const SECTION_NAMES: [&str; 12] = [
    "accounts", "buckets", "calls", "capacity", "limits", "meter", "plans", "proxy", "routes",
    "store", "windows", "writes",
];

#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Sections {
    pub writes: WritesSection,
    pub limits: LimitsSection,
    pub capacity: CapacitySection,
    pub meter: MeterSection,
    pub plans: BTreeMap<String, PlanSection>,
    pub accounts: BTreeMap<String, AccountSection>,
    pub calls: CallsSection,
    pub routes: BTreeMap<String, RouteSection>,
    pub buckets: BTreeMap<String, BucketSection>,
    pub windows: BTreeMap<String, WindowSection>,
    pub store: Option<StoreSection>,
    pub proxy: ProxySection,
}

#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct LimitsSection {
    pub max_batch_writes: Option<u32>,
    #[serde(deserialize_with = "size::deserialize")]
    pub max_body_bytes: Option<u64>,
    #[serde(deserialize_with = "size::deserialize")]
    pub max_blob_bytes: Option<u64>,
    #[serde(deserialize_with = "size::deserialize")]
    pub max_buffered_bytes: Option<u64>,
    pub body_timeout: Option<Time>,
    pub max_scopes: Option<u32>,
}

#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct CapacitySection {
    #[serde(deserialize_with = "size::deserialize")]
    pub log_budget_bytes: Option<u64>,
    #[serde(deserialize_with = "size::deserialize")]
    pub checkpoint_log_bytes: Option<u64>,
    #[serde(deserialize_with = "size::deserialize")]
    pub log_bytes_per_op: Option<u64>,
    pub logs_records: bool,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct MeterSection {
    pub mode: Mode,
    pub headers: Headers,
    pub builtin_routes: bool,
}

impl Default for MeterSection {
    fn default() -> Self {
        Self { mode: Mode::default(), headers: Headers::default(), builtin_routes: true }
    }
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Mode {
    #[default]
    Enforce,
    Shadow,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Headers {
    #[default]
    Atproto,
    None,
}

// Sections repeat each other's keys because serde cannot deny unknown keys beside `flatten`.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct PlanSection {
    pub ops_per_hour: Option<u32>,
    pub ops_burst: Option<u32>,
    #[serde(deserialize_with = "size::deserialize")]
    pub bytes_per_hour: Option<u64>,
    #[serde(deserialize_with = "size::deserialize")]
    pub bytes_burst: Option<u64>,
    pub buckets: BTreeMap<String, BucketFigures>,
    pub windows: BTreeMap<String, WindowFigures>,
}

impl PlanSection {
    pub fn writes(&self) -> WritesSection {
        let Self { ops_per_hour, ops_burst, bytes_per_hour, bytes_burst, .. } = *self;
        WritesSection { ops_per_hour, ops_burst, bytes_per_hour, bytes_burst }
    }
}

#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct AccountSection {
    pub exempt: bool,
    pub plan: Option<String>,
    pub ops_per_hour: Option<u32>,
    pub ops_burst: Option<u32>,
    #[serde(deserialize_with = "size::deserialize")]
    pub bytes_per_hour: Option<u64>,
    #[serde(deserialize_with = "size::deserialize")]
    pub bytes_burst: Option<u64>,
    pub buckets: BTreeMap<String, BucketFigures>,
    pub windows: BTreeMap<String, WindowFigures>,
}

impl AccountSection {
    /// The keys of a plan that it has itself.
    pub fn own_keys(&self) -> PlanSection {
        let Self { ops_per_hour, ops_burst, bytes_per_hour, bytes_burst, buckets, windows, .. } =
            self.clone();
        PlanSection { ops_per_hour, ops_burst, bytes_per_hour, bytes_burst, buckets, windows }
    }
}

/// What a plan or an account changes of a named bucket.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct BucketFigures {
    pub per_hour: Option<Size>,
    pub per_day: Option<Size>,
    pub burst: Option<Size>,
}

/// What a plan or an account changes of a window.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct WindowFigures {
    pub limit: Option<Size>,
    /// It may only repeat the window's own.
    pub period: Option<Time>,
}

#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct CallsSection {
    pub per_second: Option<u32>,
    pub burst: Option<u32>,
    pub in_flight: Option<u32>,
    pub scope: Option<String>,
}

#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct RouteSection {
    pub method: Option<String>,
    pub path: Option<String>,
    pub ops: Option<u32>,
    #[serde(deserialize_with = "size::deserialize")]
    pub max_bytes: Option<u64>,
    pub count_bytes: Option<bool>,
    pub batch: Option<String>,
    pub max_batch_writes: Option<u32>,
}

#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct BucketSection {
    pub per_hour: Option<Size>,
    pub per_day: Option<Size>,
    pub burst: Option<Size>,
    pub shared: bool,
    pub unit: Option<Unit>,
    pub routes: Option<Vec<String>>,
    pub collections: Option<Vec<String>>,
    pub scope: Option<String>,
    pub weights: BTreeMap<String, u32>,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(remote = "Self", deny_unknown_fields)]
pub struct WindowSection {
    pub limit: Size,
    pub period: Option<Time>,
    pub unit: Option<Unit>,
    pub routes: Option<Vec<String>>,
    pub collections: Option<Vec<String>>,
    pub scope: Option<String>,
    #[serde(default)]
    pub weights: BTreeMap<String, u32>,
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

/// Only the program reads it.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct ProxySection {
    pub listen: Option<SocketAddr>,
    pub upstream: Option<String>,
    pub upstream_timeout: Option<Time>,
    pub admin_listen: Option<SocketAddr>,
    #[serde(default)]
    pub admin_hosts: Vec<String>,
    pub max_connections: Option<u32>,
    pub relay_accounts: Option<u32>,
    pub jwt_secret_env: Option<String>,
    pub jwt_secret_file: Option<PathBuf>,
    pub bypass_key_env: Option<String>,
    pub state_dir: Option<PathBuf>,
    pub keep: Option<Time>,
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_section_is_listed_by_name() {
        let sections = serde_json::to_value(Sections::default()).unwrap();
        let mut names = Vec::from_iter(sections.as_object().unwrap().keys());
        names.sort();
        assert_eq!(names, SECTION_NAMES);
    }
}
