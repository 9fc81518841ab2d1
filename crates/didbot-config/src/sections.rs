//! The sections of a config file, as they are written.

use std::{collections::BTreeMap, net::SocketAddr, path::PathBuf};

use serde::{Deserialize, Serialize};

use crate::{size, store::StoreSection, time::Time, writes::WritesSection};

#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Sections {
    pub writes: WritesSection,
    pub limits: LimitsSection,
    pub capacity: CapacitySection,
    pub meter: MeterSection,
    pub accounts: BTreeMap<String, AccountSection>,
    pub calls: CallsSection,
    pub routes: BTreeMap<String, RouteSection>,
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

#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct MeterSection {
    pub mode: Mode,
    pub headers: Headers,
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

// It repeats the keys of `[writes]` because serde cannot deny unknown keys beside `flatten`.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct AccountSection {
    pub exempt: bool,
    pub ops_per_hour: Option<u32>,
    pub ops_burst: Option<u32>,
    #[serde(deserialize_with = "size::deserialize")]
    pub bytes_per_hour: Option<u64>,
    #[serde(deserialize_with = "size::deserialize")]
    pub bytes_burst: Option<u64>,
}

impl AccountSection {
    pub fn writes(&self) -> WritesSection {
        let &Self { exempt: _, ops_per_hour, ops_burst, bytes_per_hour, bytes_burst } = self;
        WritesSection { ops_per_hour, ops_burst, bytes_per_hour, bytes_burst }
    }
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
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct WindowSection {
    pub limit: u32,
    pub period: Option<Time>,
    pub scope: Option<String>,
    pub routes: Vec<String>,
}

/// Only the program reads it.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct ProxySection {
    pub listen: Option<SocketAddr>,
    pub upstream: Option<String>,
    pub upstream_timeout: Option<Time>,
    pub admin_listen: Option<SocketAddr>,
    pub jwt_secret_env: Option<String>,
    pub jwt_secret_file: Option<PathBuf>,
    pub bypass_key_env: Option<String>,
    pub state_dir: Option<PathBuf>,
    pub keep: Option<Time>,
}
