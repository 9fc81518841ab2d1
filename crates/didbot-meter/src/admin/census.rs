//! How many active accounts the PDS hosts. A relay drops the commits of those past its limit.

use std::{sync::Arc, time::Duration};

use parking_lot::Mutex;
use tokio::time::sleep;

use crate::pds::Client;

/// Between two counts, for each page of the list. So a large host is asked no more than a small one.
const PAUSE_PER_PAGE: Duration = Duration::from_secs(60);
const PAUSE_AFTER_FAILURE: Duration = Duration::from_secs(10);
/// A million accounts. It ends a list that goes round in a circle.
const MAX_PAGES: u32 = 1_000;

#[derive(Default)]
pub(super) struct Census(Mutex<Option<u64>>);

impl Census {
    /// The last count, if the PDS has ever given one.
    pub(super) fn active_accounts(&self) -> Option<u64> {
        *self.0.lock()
    }

    pub(super) async fn keep_counting(&self, pds: impl Fn() -> Arc<Client>) {
        loop {
            let (accounts, pages) = count(&pds()).await;
            if accounts.is_some() {
                *self.0.lock() = accounts;
            }
            let pause = if accounts.is_some() { PAUSE_PER_PAGE } else { PAUSE_AFTER_FAILURE };
            sleep(pause * pages).await;
        }
    }
}

/// The active accounts unless the PDS failed to list them, and the pages that were asked for.
async fn count(pds: &Client) -> (Option<u64>, u32) {
    let (mut accounts, mut cursor) = (0, None);
    for pages in 1..=MAX_PAGES {
        let Ok(page) = pds.list_repos(cursor.as_deref()).await else { return (None, pages) };
        accounts += page.repos.iter().filter(|repo| repo.active != Some(false)).count() as u64;
        if page.is_last() {
            return (Some(accounts), pages);
        }
        cursor = page.cursor;
    }
    (Some(accounts), MAX_PAGES)
}
