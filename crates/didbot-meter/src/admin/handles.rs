//! Accounts' handles. They are asked of the PDS, and never while a write waits.

use std::{num::NonZeroUsize, sync::Arc, time::Duration};

use didbot_budget::{HOUR, Micros, SECOND};
use didbot_serve::write_meter::Account;
use lru::LruCache;
use parking_lot::Mutex;
use tokio::time::sleep;

use super::history::History;
use crate::{
    journal::Journal,
    pds::{Client, Lookup},
};

const MAX_ACCOUNTS: NonZeroUsize = NonZeroUsize::new(100_000).expect("it is not 0");
/// The PDS takes 10 requests a second from one address, and this leaves it half of them.
const PER_SECOND: usize = 5;
const MAX_AGE: Micros = 6 * HOUR;
const RETRY_AFTER: Micros = 60 * SECOND;

pub(crate) struct Handles {
    journal: Arc<Journal>,
    known: Mutex<LruCache<Account, Known>>,
}

#[derive(Default)]
struct Known {
    handle: Option<String>,
    ask_again_at: Micros,
}

impl Handles {
    /// It starts with those in the journal, and adds new ones to it.
    pub(crate) fn new(journal: Arc<Journal>) -> Self {
        let mut known = LruCache::sparse(MAX_ACCOUNTS);
        for (account, handle, at) in journal.take_handles() {
            known.put(account, Known { handle: Some(handle), ask_again_at: at + MAX_AGE });
        }
        Self { journal, known: known.into() }
    }

    /// Keeps learning the handles of the accounts that write.
    pub(super) async fn collect(&self, history: &History, pds: impl Fn() -> Arc<Client>) {
        loop {
            sleep(Duration::from_secs(1)).await;
            for account in self.claim_some_writers(history) {
                self.refresh(&account, &pds()).await;
            }
        }
    }

    fn claim_some_writers(&self, history: &History) -> Vec<Account> {
        let day = history.accounts().day;
        let writers = day.latest(2, self.journal.timeline.now()).map(|(account, _)| account);
        writers.filter(|account| self.claim(account)).take(PER_SECOND).cloned().collect()
    }

    pub(super) fn of(&self, account: &Account) -> Option<String> {
        self.known.lock().get(account)?.handle.clone()
    }

    /// The accounts whose handle or DID contains `text`, which is in lower case.
    pub(super) fn containing(&self, text: &str) -> Vec<Account> {
        let has_it = |(account, known): &(&Account, &Known)| {
            let has_it = |handle: &String| handle.contains(text) || account.as_str().contains(text);
            known.handle.as_ref().is_some_and(has_it)
        };
        self.known.lock().iter().filter(has_it).map(|(account, _)| account.clone()).collect()
    }

    /// Whether the PDS should be asked about `account`. If so, the caller must do that.
    pub(super) fn claim(&self, account: &Account) -> bool {
        if account.address().is_some() {
            return false;
        }
        let (mut known, now) = (self.known.lock(), self.journal.timeline.now());
        let known = known.get_or_insert_mut_ref(account, Known::default);
        let is_due = known.ask_again_at <= now;
        if is_due {
            known.ask_again_at = now + RETRY_AFTER;
        }
        is_due
    }

    pub(super) async fn refresh(&self, account: &Account, pds: &Client) {
        match pds.look_up(account.as_str()).await {
            Ok(Lookup::Found { did, handle }) if did == account.as_str() => {
                self.learn(account, handle)
            }
            Ok(_) => self.learn(account, None),
            Err(_) => {}
        }
    }

    /// With `None` the account keeps its last handle, as one that is deactivated should.
    pub(super) fn learn(&self, account: &Account, handle: Option<String>) {
        let mut known = self.known.lock();
        let known = known.get_or_insert_mut_ref(account, Known::default);
        known.ask_again_at = self.journal.timeline.now() + MAX_AGE;
        known.handle = handle.or(known.handle.take());
        if let Some(handle) = &known.handle {
            self.journal.add_handle(account.clone(), handle.clone());
        }
    }
}
