//! The `[store]` section and its startup checks.

mod url;

use std::{env, path::PathBuf, time::Duration};

use didbot_budget::{Findings, HOUR, Rate};
use serde::{Deserialize, Serialize};

pub(crate) use self::url::redact;
pub use self::url::{StoreAddress, StoreUrl};
use crate::write_meter::config::{
    allowance::Allowance,
    maxima::{CENTURY, for_each_allowance},
    settings::Settings,
    time::Time,
};

// The store counts in doubles. Within this and `CENTURY`, every sum that it makes is below 2^53.
const MAX_PER_HOUR: u64 = 1 << 52;

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct StoreSection {
    pub url: Option<StoreUrl>,
    pub url_env: Option<String>,
    pub tls_cert_file: Option<PathBuf>,
    pub tls_key_file: Option<PathBuf>,
    pub prefix: String,
    pub timeout: Time,
    pub on_failure: OnFailure,
}

impl Default for StoreSection {
    fn default() -> Self {
        Self {
            url: None,
            url_env: None,
            tls_cert_file: None,
            tls_key_file: None,
            prefix: "didbot".into(),
            timeout: Time::new(Duration::from_millis(100)),
            on_failure: OnFailure::Local,
        }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum OnFailure {
    Local,
    Refuse,
}

impl StoreSection {
    /// Where the store is. Only this reads `url_env`, so a config can be checked without its secret.
    pub fn address(&self) -> Result<StoreAddress, Findings> {
        let mut findings = Findings::default();
        let name = self.url_env.as_deref().unwrap_or_default();
        let url = self.url.clone().or_else(|| env::var(name).ok().map(StoreUrl));
        url.map_or(Err("is not set"), |url| url.parse()).map_err(|fault| {
            match self.url {
                Some(_) => findings.add("store.url", format_args!("it {fault}")),
                None => findings.add("store.url_env", format_args!("${name} {fault}")),
            }
            findings
        })
    }

    pub(crate) fn check(&self, settings: &Settings, findings: &mut Findings) {
        match (&self.url, &self.url_env) {
            (Some(_), None) => findings.0.extend(self.address().err().unwrap_or_default().0),
            (None, Some(name)) if is_word(name, "_") => {}
            (None, Some(_)) => {
                findings.add("store.url_env", "give the name of a variable, such as REDIS_URL");
            }
            _ => findings.add("store", "set exactly one of `url` and `url_env`"),
        }
        // A brace would put every account into one slot of a cluster.
        if !is_word(&self.prefix, "_.:/-") {
            findings.add("store.prefix", "it is one or more of A-Z, a-z, 0-9 and `_.:/-`");
        }
        if self.timeout.0 < Duration::from_millis(1) {
            let message =
                format_args!("no answer comes in {:?}; give it at least 1ms", self.timeout.0);
            findings.add("store.timeout", message);
        }
        for_each_allowance(settings, findings, check_exact);
    }
}

fn is_word(text: &str, also: &str) -> bool {
    !text.is_empty() && text.chars().all(|it| it.is_ascii_alphanumeric() || also.contains(it))
}

/// Finds the buckets that the store cannot keep exact, less those reported for `inherited`.
fn check_exact(
    owner: Option<&str>,
    own: &Allowance,
    inherited: Option<&Allowance>,
    findings: &mut Findings,
) {
    let name = owner.unwrap_or("writes");
    let buckets = [
        ("ops", own.ops, inherited.map(|it| it.ops)),
        ("bytes", own.bytes, inherited.map(|it| it.bytes)),
    ];
    for (unit, Rate { refill, burst, .. }, _) in buckets.into_iter().filter(|it| Some(it.1) != it.2)
    {
        let least = burst.div_ceil(CENTURY / HOUR);
        let fault = match refill {
            0 => continue,
            _ if refill > MAX_PER_HOUR => {
                format!(
                    "is more than the store keeps exact; the most that passes is {MAX_PER_HOUR}"
                )
            }
            _ if refill < least => format!(
                "takes over 100 years to fill {unit}_burst, which the store cannot keep exact; \
                 the least value that passes is {least}"
            ),
            _ => continue,
        };
        findings.add(format_args!("{name}.{unit}_per_hour"), format_args!("{refill} {fault}"));
    }
}
