//! A whole config, and those of its sections that set no bucket or window.

use std::{
    collections::BTreeMap,
    net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr},
    path::PathBuf,
    time::Duration,
};

use bytesize::{GIB, KIB, MIB};
use didbot_budget::{PaidBy, Unlisted};
use ipnet::{IpNet, Ipv4Net};
use serde::{Deserialize, Deserializer, Serialize, de};

use super::{
    limits::{AccountSection, BucketSection, PlanSection, WindowSection, WritesSection},
    store::StoreSection,
    value::{self, Time},
};

/// The fields of [`Config`].
pub(super) const SECTION_NAMES: [&str; 13] = [
    "accounts",
    "addresses",
    "buckets",
    "calls",
    "capacity",
    "limits",
    "meter",
    "plans",
    "proxy",
    "routes",
    "store",
    "windows",
    "writes",
];

/// A whole config. Every section is optional. `docs/config.md` in the repository lists every key.
///
/// [Load](Self::load) it from a file, parse it from TOML text, make it a field of your own config, or
/// build it in code:
///
/// ```
/// use std::time::Duration;
///
/// use didbot_serve::write_meter::config::{Config, RouteSection, WindowSection};
///
/// const COMMENTS: &str = "/posts/{post}/comments";
///
/// let config = Config::default()
///     .with_route("comment", RouteSection::new("POST", COMMENTS))
///     .with_window("comments", WindowSection::new(5, Duration::from_secs(60), ["comment"]));
/// # didbot_serve::write_meter::WriteMeter::new(&config)?;
/// # Ok::<(), didbot_serve::write_meter::ConfigError>(())
/// ```
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Config {
    /// Each account's two buckets.
    pub writes: WritesSection,
    /// How large a request may be.
    pub limits: LimitsSection,
    /// The host's log, for the capacity plan.
    pub capacity: CapacitySection,
    /// How the meter behaves.
    pub meter: MeterSection,
    /// Figures that some accounts have.
    pub plans: BTreeMap<String, PlanSection>,
    /// Figures that one account has.
    pub accounts: BTreeMap<String, AccountSection>,
    /// Callers with no account. If it is set, they pay for unlisted writes too.
    pub addresses: Option<AddressesSection>,
    /// The limits on attempts.
    pub calls: CallsSection,
    /// The routes beside the built-in five.
    pub routes: BTreeMap<String, RouteSection>,
    /// Named buckets.
    pub buckets: BTreeMap<String, BucketSection>,
    /// Sliding windows.
    pub windows: BTreeMap<String, WindowSection>,
    /// Where budgets are kept, if not in memory.
    pub store: Option<StoreSection>,
    /// The keys of `didbot-meter serve`. The library ignores them.
    pub proxy: ProxySection,
}

impl Config {
    /// Declares a route.
    #[must_use]
    pub fn with_route(mut self, name: &str, route: RouteSection) -> Self {
        self.routes.insert(name.into(), route);
        self
    }

    /// Declares a bucket.
    #[must_use]
    pub fn with_bucket(mut self, name: &str, bucket: BucketSection) -> Self {
        self.buckets.insert(name.into(), bucket);
        self
    }

    /// Declares a window.
    #[must_use]
    pub fn with_window(mut self, name: &str, window: WindowSection) -> Self {
        self.windows.insert(name.into(), window);
        self
    }

    /// Declares a plan, from a [`PlanSection`] or a [`WritesSection`].
    #[must_use]
    pub fn with_plan(mut self, name: &str, plan: impl Into<PlanSection>) -> Self {
        self.plans.insert(name.into(), plan.into());
        self
    }

    /// Sets `limits.max_body_bytes`: the largest body of a write that your server accepts.
    #[must_use]
    pub fn with_max_body_bytes(mut self, bytes: u64) -> Self {
        self.limits.max_body_bytes = bytes;
        self
    }
}

impl From<WritesSection> for Config {
    fn from(writes: WritesSection) -> Self {
        Self { writes, ..Self::default() }
    }
}

/// `[limits]`: what the server behind the meter accepts.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct LimitsSection {
    /// The writes in one batch.
    pub max_batch_writes: u32,
    /// A write's body.
    #[serde(deserialize_with = "value::bytes")]
    pub max_body_bytes: u64,
    /// An `uploadBlob`'s body, if that is not `max_body_bytes`.
    #[serde(deserialize_with = "value::optional_bytes")]
    pub max_blob_bytes: Option<u64>,
    /// The bodies being read, over all accounts.
    #[serde(deserialize_with = "value::bytes")]
    pub max_buffered_bytes: u64,
    /// The time for a write's whole body to arrive.
    pub body_timeout: Time,
    /// The scope values that one account may have in use.
    pub max_scopes: u32,
}

impl Default for LimitsSection {
    fn default() -> Self {
        Self {
            max_batch_writes: 200,
            max_body_bytes: 2 * MIB,
            max_blob_bytes: None,
            max_buffered_bytes: 256 * MIB,
            body_timeout: Duration::from_secs(300).into(),
            max_scopes: 10_000,
        }
    }
}

/// `[capacity]`: the host's log. Only `didbot-meter check` reads it.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct CapacitySection {
    /// The room that the log has.
    #[serde(deserialize_with = "value::bytes")]
    pub log_budget_bytes: u64,
    /// The size at which you must act, if that is not half of the room.
    #[serde(deserialize_with = "value::optional_bytes")]
    pub checkpoint_log_bytes: Option<u64>,
    /// What an op adds to the log.
    #[serde(deserialize_with = "value::bytes")]
    pub log_bytes_per_op: u64,
    /// Whether the log also holds each record's bytes.
    pub logs_records: bool,
}

impl CapacitySection {
    /// `checkpoint_log_bytes`, set or not.
    pub fn checkpoint(&self) -> u64 {
        self.checkpoint_log_bytes.unwrap_or(self.log_budget_bytes.div_ceil(2))
    }
}

impl Default for CapacitySection {
    fn default() -> Self {
        Self {
            log_budget_bytes: 2 * GIB,
            checkpoint_log_bytes: None,
            log_bytes_per_op: KIB,
            logs_records: false,
        }
    }
}

/// `[meter]`: how the meter behaves.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct MeterSection {
    /// Whether it refuses.
    pub mode: Mode,
    /// Which headers tell a caller its limit.
    pub headers: Headers,
    /// Whether the five write methods of AT Protocol are routes.
    pub builtin_routes: bool,
    /// What a write costs that matches no route.
    pub unlisted: Unlisted,
    /// The longest that a call waits in the meter, in place of being refused.
    pub hold: Option<Time>,
}

impl Default for MeterSection {
    fn default() -> Self {
        Self {
            mode: Mode::Enforce,
            headers: Headers::Atproto,
            builtin_routes: true,
            unlisted: Unlisted::Charge,
            hold: None,
        }
    }
}

/// Whether a meter refuses.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Mode {
    /// It does.
    Enforce,
    /// It counts and logs refusals, but lets every call through.
    Shadow,
}

/// Which headers tell a caller its limit.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Headers {
    /// The `RateLimit-*` headers that AT Protocol clients read.
    Atproto,
    /// `RateLimit` and `RateLimit-Policy`, as in revision 10 of the IETF draft.
    #[serde(rename = "ietf-10")]
    Ietf10,
    /// Only those of a refusal's wait.
    None,
}

/// `[addresses]`: how a caller with no account is told from another.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct AddressesSection {
    /// The peers whose `X-Forwarded-For` is believed. Loopback by default.
    #[serde(deserialize_with = "ranges")]
    pub trusted_proxies: Vec<IpNet>,
    /// The leading bits that make IPv6 addresses one caller.
    pub ipv6_prefix: u8,
    /// The addresses that are remembered at once. Any further ones share one budget.
    pub max: usize,
}

impl AddressesSection {
    /// The address that pays for `caller`: itself, or for IPv6 the first of its prefix.
    pub fn payer(&self, caller: IpAddr) -> IpAddr {
        match caller.to_canonical() {
            v6 @ IpAddr::V6(_) => IpNet::new(v6, self.ipv6_prefix).map_or(v6, |net| net.network()),
            v4 => v4,
        }
    }
}

impl Default for AddressesSection {
    fn default() -> Self {
        let loopback = Ipv4Net::new_assert(Ipv4Addr::LOCALHOST, 8).trunc();
        let trusted_proxies = vec![loopback.into(), IpAddr::from(Ipv6Addr::LOCALHOST).into()];
        Self { trusted_proxies, ipv6_prefix: 56, max: 100_000 }
    }
}

fn ranges<'de, D: Deserializer<'de>>(from: D) -> Result<Vec<IpNet>, D::Error> {
    let range = |text: String| {
        let range = text.trim().parse().or_else(|_| text.trim().parse::<IpAddr>().map(Into::into));
        let fault = format_args!(r#"{text:?} is no address, nor a range such as "10.0.0.0/8""#);
        range.map_err(|_| de::Error::custom(fault))
    };
    Vec::deserialize(from)?.into_iter().map(range).collect()
}

/// `[calls]`: the limits that make hammering cost something.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct CallsSection {
    /// What a second refills of the bucket that every attempt spends.
    pub per_second: Option<u32>,
    /// The size of that bucket, if that is not `per_second`.
    pub burst: Option<u32>,
    /// The most calls at once.
    pub in_flight: Option<u32>,
    /// The scope whose values are counted apart.
    pub scope: Option<String>,
}

/// `[routes.NAME]`: a kind of request, or of call without HTTP.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct RouteSection {
    /// `POST` by default. `ANY` matches every method.
    pub method: Option<String>,
    /// The whole path, in axum's syntax.
    pub path: Option<String>,
    /// What a call costs, or each element of a batch: 1 by default.
    pub ops: Option<u32>,
    /// The largest body, if that is not `limits.max_body_bytes`.
    #[serde(deserialize_with = "value::optional_bytes")]
    pub max_bytes: Option<u64>,
    /// If `false`, the body is neither limited nor charged.
    pub count_bytes: Option<bool>,
    /// A JSON pointer to an array in the body.
    pub batch: Option<String>,
    /// The most elements in that array, if that is not `limits.max_batch_writes`.
    pub max_batch_writes: Option<u32>,
    /// Who pays.
    pub payer: PaidBy,
}

impl RouteSection {
    /// A route with every default. `method` is text such as `"PUT"`, or an `http::Method`.
    pub fn new(method: impl AsRef<str>, path: &str) -> Self {
        Self { method: Some(method.as_ref().into()), path: Some(path.into()), ..Self::default() }
    }
}

/// `[proxy]`: the keys of `didbot-meter serve`.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct ProxySection {
    /// Where it takes requests.
    pub listen: Option<SocketAddr>,
    /// The PDS's URL.
    pub upstream: Option<String>,
    /// How long the PDS may take to answer.
    pub upstream_timeout: Option<Time>,
    /// Where it serves its status page, `/health` and `/metrics`.
    pub admin_listen: Option<SocketAddr>,
    /// The names by which the status page may be reached.
    pub admin_hosts: Vec<String>,
    /// The most connections at once.
    pub max_connections: Option<u32>,
    /// The relay's limit on the host's accounts.
    pub relay_accounts: Option<u32>,
    /// The variable that holds the PDS's JWT secret.
    pub jwt_secret_env: Option<String>,
    /// The file that holds it instead.
    pub jwt_secret_file: Option<PathBuf>,
    /// The variable that holds the PDS's key to its own limits.
    pub bypass_key_env: Option<String>,
    /// The folder of the journal.
    pub state_dir: Option<PathBuf>,
    /// How long the journal keeps a call.
    pub keep: Option<Time>,
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_section_is_listed_by_name() {
        let sections = serde_json::to_value(Config::default()).unwrap();
        let mut names = Vec::from_iter(sections.as_object().unwrap().keys());
        names.sort();
        assert_eq!(names, SECTION_NAMES);
    }
}
