//! The key that turns off the PDS's own rate limits for one request.

use std::env;

use anyhow::Context;
use http::{HeaderMap, HeaderName, HeaderValue};

use crate::throttle::Throttle;

const HEADER: HeaderName = HeaderName::from_static("x-ratelimit-bypass");

/// The PDS's `PDS_RATE_LIMIT_BYPASS_KEY`. It has no `Debug`, so it cannot be logged.
pub(super) struct BypassKey(HeaderValue);

impl BypassKey {
    pub(super) fn from_env(name: &str) -> anyhow::Result<Self> {
        let key = env::var_os(name).filter(|key| !key.is_empty()).with_context(|| {
            format!("set {name} to the PDS's bypass key, or remove proxy.bypass_key_env")
        })?;
        let mut key = HeaderValue::from_bytes(key.as_encoded_bytes())
            .with_context(|| format!("{name} holds a line break or another control character"))?;
        key.set_sensitive(true);
        Ok(Self(key))
    }

    pub(super) fn add_to(&self, request: &mut HeaderMap) {
        request.insert(HEADER, self.0.clone());
    }
}

/// The PDS sends its `RateLimit-*` headers only with a request that it counted.
pub(super) fn warn_if_ignored(response: &HeaderMap) {
    static LOG: Throttle = Throttle::new();

    if response.contains_key("ratelimit-policy") && LOG.is_due() {
        tracing::warn!(
            "the PDS did not take the bypass key, so its own limits still apply; \
             restart it with the same PDS_RATE_LIMIT_BYPASS_KEY"
        );
    }
}
