//! The `[store]` section and its startup checks.

mod url;

use std::{env, path::PathBuf, time::Duration};

use didbot_budget::Findings;
use serde::{Deserialize, Serialize};

#[cfg(feature = "redis")]
pub(crate) use self::url::StoreAddress;
pub use self::url::StoreUrl;
pub(super) use self::url::redact;
use super::value::Time;

/// `[store]`: Redis or Valkey, in place of this process's memory.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct StoreSection {
    /// Where it is, as in `redis://host:6379`.
    pub url: Option<StoreUrl>,
    /// The variable that holds the URL, in place of `url`.
    pub url_env: Option<String>,
    /// A PEM file with the client certificate to send.
    pub tls_cert_file: Option<PathBuf>,
    /// A PEM file with its private key.
    pub tls_key_file: Option<PathBuf>,
    /// What every key starts with.
    pub prefix: String,
    /// How long a call waits for its answer.
    pub timeout: Time,
    /// What becomes of writes while it is down.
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
            timeout: Duration::from_millis(100).into(),
            on_failure: OnFailure::Local,
        }
    }
}

/// What becomes of writes while the store is down.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum OnFailure {
    /// They are metered in memory.
    Local,
    /// They get 503.
    Refuse,
}

impl StoreSection {
    /// Where the store is. Only this reads `url_env`, so a config can be checked without its secret.
    pub(crate) fn address(&self) -> Result<url::StoreAddress, Findings> {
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

    pub(crate) fn check(&self, findings: &mut Findings) {
        match (&self.url, &self.url_env) {
            (Some(_), None) => findings.0.extend(self.address().err().unwrap_or_default().0),
            (None, Some(name)) if is_word(name, "_") => {}
            (None, Some(_)) => {
                findings.add("store.url_env", "give the name of a variable, such as REDIS_URL");
            }
            _ => findings.add("store", "set exactly one of `url` and `url_env`"),
        }
        if self.tls_cert_file.is_some() != self.tls_key_file.is_some() {
            findings.add("store", "set both of `tls_cert_file` and `tls_key_file`, or neither");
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
    }
}

fn is_word(text: &str, also: &str) -> bool {
    !text.is_empty() && text.chars().all(|c| c.is_ascii_alphanumeric() || also.contains(c))
}
