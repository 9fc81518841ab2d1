//! Accounts' signing keys, as the PDS describes them.

use std::{num::NonZeroUsize, sync::Arc, time::Duration};

use didbot_serve::write_meter::Account;
use http::HeaderMap;
use lru::LruCache;
use tokio::time::{Instant, timeout};

use super::{hosted::Hosted, jwt::Jwt, public_key::PublicKey};
use crate::pds::{Client, Failure, Repo, X_FORWARDED_FOR};

const MAX_ACCOUNTS: NonZeroUsize = NonZeroUsize::new(4096).expect("it is not 0");
const LIST_TIMEOUT: Duration = Duration::from_secs(10);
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
        upstream: &Client,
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
        if !timeout(LIST_TIMEOUT, may_be_hosted).await.map_err(|_| Failure::Silent)?? {
            // Made-up issuers must not push real accounts' keys out.
            self.entries.lock().pop(account);
            return Ok(false);
        }
        // A forger should use up its own allowance at the PDS, not ours.
        let key =
            match upstream.describe_repo(account.as_str(), caller.get(X_FORWARDED_FOR)).await? {
                Repo::Active(repo) => PublicKey::from_document(account.as_str(), &repo.did_doc),
                Repo::Inactive | Repo::NotFound => None,
            };
        Ok(verifies(entry.insert(Fetched { at: Instant::now(), key })))
    }
}
