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

use axum_core::body::Body;
use http::Request;
use percent_encoding::{NON_ALPHANUMERIC, utf8_percent_encode};
use tokio::time::Instant;

use crate::pds::upstream::{Failure, Upstream, read_json};

const UNCHECKED_PER_MINUTE: u32 = 20;
const MINUTE: Duration = Duration::from_secs(60);
/// How old the list may be when it rules an account out.
const MAX_AGE: Duration = Duration::from_secs(2);
/// The most that `listRepos` gives at once.
const PAGE: usize = 1_000;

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
        upstream: &Upstream,
    ) -> Result<bool, Failure> {
        let hash = self.hasher.hash_one(did);
        if self.listed.contains(&hash) || self.take_unchecked() {
            return Ok(true);
        }
        if self.asked_at.is_none_or(|at| at.elapsed() >= MAX_AGE) {
            (self.asked_at, self.is_complete) = (Some(Instant::now()), false);
            while self.list_page(upstream).await? == PAGE {}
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

    /// Adds the next page to the list, and returns its length.
    async fn list_page(&mut self, upstream: &Upstream) -> Result<usize, Failure> {
        let mut target = format!("/xrpc/com.atproto.sync.listRepos?limit={PAGE}");
        if let Some(cursor) = &self.cursor {
            target += &format!("&cursor={}", utf8_percent_encode(cursor, NON_ALPHANUMERIC));
        }
        let request = Request::get(target).body(Body::empty()).map_err(Failure::broken)?;
        let response = upstream.send(request).await?;
        let (status, page) = (response.status(), read_json(response).await?);
        let Some(repos) = page["repos"].as_array() else {
            return Err(Failure::broken(format!("listRepos answered {status}")));
        };

        let dids = repos.iter().filter_map(|repo| repo["did"].as_str());
        self.listed.extend(dids.map(|did| self.hasher.hash_one(did)));
        let Some(cursor) = page["cursor"].as_str() else { return Ok(0) };
        self.cursor = Some(cursor.into());
        Ok(repos.len())
    }
}
