//! Bounds what service tokens with made-up issuers cost the PDS.
//!
//! Anyone can send such a token, and fetching its issuer's key is one request. A few fetches a
//! minute are simply made. Past those, an issuer must be in the PDS's list of repos, which costs one
//! request for 1,000 accounts and is then only extended.

use std::{
    collections::HashSet,
    hash::{BuildHasher, RandomState},
    time::Duration,
};

use tokio::time::Instant;

use crate::pds::{Client, Failure};

const UNCHECKED_PER_MINUTE: u32 = 20;
const MINUTE: Duration = Duration::from_secs(60);
/// How old the list may be when it rules an account out.
const MAX_AGE: Duration = Duration::from_secs(2);

/// The accounts that the PDS hosts.
#[derive(Default)]
pub(super) struct Hosted {
    minute_began: Option<Instant>,
    unchecked: u32,
    /// Hashes of DIDs, to keep a large host's list small. A collision costs one fetch.
    listed: HashSet<u64>,
    hasher: RandomState,
    /// The PDS lists repos by age, so new ones come after this.
    cursor: Option<String>,
    asked_at: Option<Instant>,
    is_complete: bool,
}

impl Hosted {
    /// Whether the key of `did` is worth fetching.
    pub(super) async fn may_include(
        &mut self,
        did: &str,
        upstream: &Client,
    ) -> Result<bool, Failure> {
        let hash = self.hasher.hash_one(did);
        if self.listed.contains(&hash) || self.take_unchecked() {
            return Ok(true);
        }
        if self.asked_at.is_none_or(|at| at.elapsed() >= MAX_AGE) {
            (self.asked_at, self.is_complete) = (Some(Instant::now()), false);
            self.list_new_repos(upstream).await?;
            self.is_complete = true;
        }
        if !self.is_complete {
            return Err(Failure::broken("it did not finish listing its repos"));
        }
        Ok(self.listed.contains(&hash))
    }

    fn take_unchecked(&mut self) -> bool {
        if self.minute_began.is_none_or(|at| at.elapsed() >= MINUTE) {
            (self.minute_began, self.unchecked) = (Some(Instant::now()), 0);
        }
        self.unchecked = self.unchecked.saturating_add(1);
        self.unchecked <= UNCHECKED_PER_MINUTE
    }

    async fn list_new_repos(&mut self, upstream: &Client) -> Result<(), Failure> {
        loop {
            let page = upstream.list_repos(self.cursor.as_deref()).await?;
            self.listed.extend(page.repos.iter().map(|repo| self.hasher.hash_one(&repo.did)));
            let is_last = page.is_last();
            self.cursor = page.cursor.or(self.cursor.take());
            if is_last {
                return Ok(());
            }
        }
    }
}
