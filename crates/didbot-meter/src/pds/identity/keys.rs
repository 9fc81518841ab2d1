//! Accounts' signing keys, as the PDS describes them.

use std::{num::NonZeroUsize, sync::Arc, time::Duration};

use axum_core::body::Body;
use didbot_serve::write_meter::Account;
use http::{HeaderMap, Request, StatusCode};
use lru::LruCache;
use percent_encoding::{NON_ALPHANUMERIC, utf8_percent_encode};
use tokio::time::{Instant, timeout};

use super::{hosted::Hosted, jwt::Jwt, public_key::PublicKey};
use crate::pds::upstream::{Failure, Upstream, X_FORWARDED_FOR, read_json};

const MAX_ACCOUNTS: NonZeroUsize = NonZeroUsize::new(4096).expect("it is not 0");
const FETCH_TIMEOUT: Duration = Duration::from_secs(10);
/// How long a key that still verifies tokens is trusted.
const MAX_AGE: Duration = Duration::from_secs(10 * 60);
/// A signature that fails may be a new key's, but forgeries must not each cost a fetch.
const MIN_AGE: Duration = Duration::from_secs(5);

struct Fetched {
    at: Instant,
    key: Option<PublicKey>,
}

/// Locked during a fetch, so that an account's concurrent uploads share one.
type Entry = tokio::sync::Mutex<Option<Fetched>>;

pub(super) struct Keys {
    entries: parking_lot::Mutex<LruCache<Account, Arc<Entry>>>,
    hosted: tokio::sync::Mutex<Hosted>,
}

impl Default for Keys {
    fn default() -> Self {
        Self { entries: LruCache::new(MAX_ACCOUNTS).into(), hosted: Hosted::default().into() }
    }
}

impl Keys {
    pub(super) async fn has_signed(
        &self,
        account: &Account,
        jwt: &Jwt<'_>,
        caller: &HeaderMap,
        upstream: &Upstream,
    ) -> Result<bool, Failure> {
        let verifies = |fetched: &Fetched| fetched.key.is_some_and(|key| key.has_signed(jwt));
        let entry = Arc::clone(self.entries.lock().get_or_insert_ref(account, Arc::default));
        let mut entry = entry.lock().await;

        if let Some(known) = entry.as_ref().filter(|known| known.at.elapsed() < MAX_AGE) {
            let is_signed = verifies(known);
            if is_signed || known.at.elapsed() < MIN_AGE {
                return Ok(is_signed);
            }
        }
        let may_be_hosted =
            async { self.hosted.lock().await.may_include(account.as_str(), upstream).await };
        if !timeout(FETCH_TIMEOUT, may_be_hosted).await.map_err(|_| Failure::Silent)?? {
            // Made-up issuers must not push real accounts' keys out.
            self.entries.lock().pop(account);
            return Ok(false);
        }
        let key = timeout(FETCH_TIMEOUT, fetch(account.as_str(), caller, upstream)).await;
        let key = key.map_err(|_| Failure::Silent)??;
        Ok(verifies(entry.insert(Fetched { at: Instant::now(), key })))
    }
}

/// `None` if the PDS has no such active account. A failure says nothing about the account, and so
/// is never kept.
async fn fetch(
    did: &str,
    caller: &HeaderMap,
    upstream: &Upstream,
) -> Result<Option<PublicKey>, Failure> {
    let repo = utf8_percent_encode(did, NON_ALPHANUMERIC);
    let mut request = Request::get(format!("/xrpc/com.atproto.repo.describeRepo?repo={repo}"));
    // The PDS limits requests by address. A forger should use up its own allowance, not ours.
    if let Some(addresses) = caller.get(X_FORWARDED_FOR) {
        request = request.header(X_FORWARDED_FOR, addresses);
    }
    let response = upstream.send(request.body(Body::empty()).map_err(Failure::broken)?).await?;

    match response.status() {
        StatusCode::OK => {}
        StatusCode::BAD_REQUEST | StatusCode::NOT_FOUND => return Ok(None),
        status => return Err(Failure::broken(format!("describeRepo answered {status}"))),
    }
    Ok(PublicKey::from_document(did, &read_json(response).await?["didDoc"]))
}
