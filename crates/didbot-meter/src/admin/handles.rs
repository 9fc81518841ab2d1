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
    pds::{Client, Repo},
};

const MAX_ACCOUNTS: NonZeroUsize = NonZeroUsize::new(100_000).expect("it is not 0");
const MAX_HANDLE_BYTES: usize = 253;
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
            let ([_, day], now) = (history.periods(), self.journal.timeline.now());
            let recent = day.slots(now).rev().take(2).flatten().flat_map(|slot| slot.accounts());
            let due = Vec::from_iter(recent.filter(|account| self.claim(account)).take(PER_SECOND));
            for account in due {
                self.refresh(account, &pds()).await;
            }
        }
    }

    pub(crate) fn of(&self, account: &Account) -> Option<String> {
        self.known.lock().get(account)?.handle.clone()
    }

    /// Whether the PDS should be asked about `account`. If so, the caller must do that.
    pub(crate) fn claim(&self, account: &Account) -> bool {
        let (mut known, now) = (self.known.lock(), self.journal.timeline.now());
        let known = known.get_or_insert_mut_ref(account, Known::default);
        let is_due = known.ask_again_at <= now;
        if is_due {
            known.ask_again_at = now + RETRY_AFTER;
        }
        is_due
    }

    pub(crate) async fn refresh(&self, account: &Account, upstream: &Client) {
        let Some(answer) = describe(account.as_str(), upstream).await else { return };
        self.learn(account, answer.filter(|(did, _)| did == account).map(|(_, handle)| handle));
    }

    /// The account that has this handle. If the PDS does not say, it is the one that had it last.
    pub(crate) async fn find(&self, handle: &str, upstream: &Client) -> Option<Account> {
        if let Some((account, handle)) = describe(handle, upstream).await.flatten() {
            self.learn(&account, Some(handle));
            return Some(account);
        }
        let known = self.known.lock();
        let has_it =
            |it: &Known| it.handle.as_ref().is_some_and(|it| it.eq_ignore_ascii_case(handle));
        known.iter().find(|(_, it)| has_it(it)).map(|(account, _)| account.clone())
    }

    /// With `None` the account keeps its last handle, as one that is deactivated should.
    fn learn(&self, account: &Account, handle: Option<String>) {
        let mut known = self.known.lock();
        let known = known.get_or_insert_mut_ref(account, Known::default);
        known.ask_again_at = self.journal.timeline.now() + MAX_AGE;
        known.handle = handle.or(known.handle.take());
        if let Some(handle) = &known.handle {
            self.journal.add_handle(account.clone(), handle.clone());
        }
    }
}

/// The DID and the handle of `repo`, which is either. It is `None` if the PDS gave no answer, and
/// `Some(None)` if the PDS has no such active account.
async fn describe(repo: &str, upstream: &Client) -> Option<Option<(Account, String)>> {
    Some(match upstream.describe_repo(repo, None).await.ok()? {
        Repo::Active(repo) if repo.handle.len() <= MAX_HANDLE_BYTES => {
            Some((repo.did.parse().ok()?, repo.handle))
        }
        _ => None,
    })
}
