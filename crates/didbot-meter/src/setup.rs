//! A config that has passed the meter's startup checks and the proxy's.

use std::{
    env,
    net::{Ipv4Addr, SocketAddr},
    path::PathBuf,
    sync::Arc,
    time::Duration,
};

use didbot_budget::{DAY, Findings, Micros, Policy};
use didbot_serve::write_meter::config::{Config, ConfigError, ProxySection};

use crate::{figures::duration, pds::Address};

const LISTEN: (Ipv4Addr, u16) = (Ipv4Addr::LOCALHOST, 3001);
const MAX_CONNECTIONS: usize = 1_024;
const KEEP: Micros = 14 * DAY;
const UPSTREAM: &str = "http://127.0.0.1:3000";
const UPSTREAM_TIMEOUT: Duration = Duration::from_secs(60);

/// They win over the file.
#[derive(Clone, Default)]
pub(crate) struct Flags {
    pub(crate) listen: Option<SocketAddr>,
    pub(crate) upstream: Option<Address>,
}

pub(crate) struct Setup {
    pub(crate) config: Config,
    pub(crate) policy: Arc<Policy>,
    pub(crate) listen: SocketAddr,
    pub(crate) admin_listen: Option<SocketAddr>,
    pub(crate) max_connections: usize,
    pub(crate) upstream: Address,
    pub(crate) upstream_timeout: Duration,
    pub(crate) secret: SecretSource,
    pub(crate) bypass_key_env: Option<String>,
}

pub(crate) enum SecretSource {
    Env(String),
    File(PathBuf),
}

impl Setup {
    pub(crate) fn new(config: Config, flags: Flags) -> Result<Self, ConfigError> {
        let mut findings = Findings::default();
        let proxy = &config.proxy;

        let listen = flags.listen.or(proxy.listen).unwrap_or(LISTEN.into());
        if proxy.admin_listen == Some(listen) && listen.port() != 0 {
            findings.add("proxy.admin_listen", format_args!("{listen} is proxy.listen already"));
        }
        let upstream = flags.upstream.or_else(|| {
            let address = proxy.upstream.as_deref().unwrap_or(UPSTREAM).parse();
            address.map_err(|error| findings.add("proxy.upstream", error)).ok()
        });
        if upstream.as_ref().is_some_and(|upstream| upstream.is(listen)) {
            findings
                .add("proxy.upstream", format_args!("{listen} is the proxy itself, not the PDS"));
        }
        let upstream_timeout = proxy.upstream_timeout.map_or(UPSTREAM_TIMEOUT, |time| time.0);
        if upstream_timeout.is_zero() {
            findings.add("proxy.upstream_timeout", "no answer comes in 0s; give it at least 1ms");
        }
        let max_connections = proxy.max_connections.map_or(MAX_CONNECTIONS, |max| max as usize);
        if max_connections == 0 {
            findings.add("proxy.max_connections", "0 would let nobody in; give at least 1");
        }
        let secret = secret_source(proxy, &mut findings);
        let bypass_key_env = proxy.bypass_key_env.clone();
        if let Some(name) = &bypass_key_env {
            check_variable("proxy.bypass_key_env", name, &mut findings);
        }

        let policy = match config.policy() {
            Ok(policy) if findings.0.is_empty() => Arc::new(policy),
            checked => {
                findings.0.extend(checked.err().iter().flat_map(ConfigError::findings).cloned());
                return Err(findings.into());
            }
        };
        let upstream = upstream.expect("a bad upstream is a finding");
        let admin_listen = proxy.admin_listen;
        Ok(Self {
            config,
            policy,
            listen,
            admin_listen,
            max_connections,
            upstream,
            upstream_timeout,
            secret,
            bypass_key_env,
        })
    }

    /// A file without `[proxy]` may be for a host that has the meter built in.
    pub(crate) fn is_for_proxy(&self) -> bool {
        self.config.proxy != ProxySection::default()
    }

    /// How long the journal keeps a call.
    pub(crate) fn keep(&self) -> Micros {
        let keep = self.config.proxy.keep;
        keep.map_or(KEEP, |time| time.0.as_micros().try_into().unwrap_or(Micros::MAX))
    }

    /// A restart restores only what the journal still has.
    pub(crate) fn keep_warnings(&self) -> Findings {
        let file = &self.config;
        let limits =
            self.policy.plans().owners().flat_map(|owner| owner.plan.figures.iter().flatten());
        let mut warnings = Findings::default();
        if let Some(longest) = limits
            .map(|figures| figures.time_to_recover())
            .max()
            .filter(|longest| *longest > self.keep())
            && file.proxy.state_dir.is_some()
            && file.store.is_none()
        {
            let (keep, longest) = (duration(self.keep()), duration(longest));
            let message = format_args!(
                "{keep}, but a limit takes {longest} to come back in full, so a restart forgets \
                 part of what was spent"
            );
            warnings.add("proxy.keep", message);
        }
        warnings
    }

    /// A limit below the PDS's refuses uploads that it would take; one above charges for uploads
    /// that it then refuses.
    pub(crate) fn blob_limit_warnings(&self) -> Findings {
        const KEY: &str = "limits.max_blob_bytes";
        let ours = self.policy.options().max_blob_bytes.unwrap_or_default();
        let mut warnings = Findings::default();

        if self.config.limits.max_blob_bytes.is_none() {
            let fix = "set it to the PDS's PDS_BLOB_UPLOAD_LIMIT";
            warnings.add(KEY, format_args!("unset, so a blob over {ours} bytes is refused; {fix}"));
        }
        if let Ok(theirs) = env::var("PDS_BLOB_UPLOAD_LIMIT")
            && !theirs.is_empty()
            && theirs.trim().parse() != Ok(ours)
        {
            let theirs = theirs.escape_debug();
            let message =
                format_args!("{ours}, but PDS_BLOB_UPLOAD_LIMIT is {theirs}; make them equal");
            warnings.add(KEY, message);
        }
        warnings
    }
}

/// The accounts that the relay takes from the host.
pub(crate) fn relay_accounts(config: &Config) -> u64 {
    config.proxy.relay_accounts.unwrap_or(100).into()
}

fn secret_source(proxy: &ProxySection, findings: &mut Findings) -> SecretSource {
    let name = proxy.jwt_secret_env.as_deref().unwrap_or("PDS_JWT_SECRET");
    check_variable("proxy.jwt_secret_env", name, findings);
    match &proxy.jwt_secret_file {
        Some(path) => {
            if proxy.jwt_secret_env.is_some() {
                findings.add("proxy.jwt_secret_file", "proxy.jwt_secret_env is set too; keep one");
            }
            SecretSource::File(path.clone())
        }
        None => SecretSource::Env(name.into()),
    }
}

/// A variable's name is printed, so a secret must not pass for one. The PDS's installer makes its
/// secrets of hex digits.
fn check_variable(key: &str, name: &str, findings: &mut Findings) {
    let is_word = name.bytes().all(|byte| byte.is_ascii_alphanumeric() || byte == b'_');
    let is_secret = name.len() >= 16 && name.bytes().all(|byte| byte.is_ascii_hexdigit());
    if name.is_empty() || !is_word || is_secret {
        findings.add(key, "give the name of a variable, not the secret itself");
    }
}
