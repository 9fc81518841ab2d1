//! A semaphore for each account, which exists only while the account holds or awaits a permit.

use std::{
    collections::{HashMap, hash_map::Entry},
    sync::Arc,
};

use didbot_serve::write_meter::Account;
use parking_lot::Mutex;
use tokio::sync::{OwnedSemaphorePermit, Semaphore};

pub(super) struct KeyedSemaphore {
    permits: usize,
    queues: Mutex<HashMap<Account, Queue>>,
}

struct Queue {
    semaphore: Arc<Semaphore>,
    /// Those that hold a permit or wait for one. The last to leave removes the queue.
    members: usize,
}

pub(super) struct Permit<'a> {
    owner: &'a KeyedSemaphore,
    account: Account,
    permit: Option<OwnedSemaphorePermit>,
}

impl KeyedSemaphore {
    pub(super) fn new(permits: usize) -> Self {
        Self { permits, queues: Mutex::default() }
    }

    pub(super) async fn acquire(&self, account: Account) -> Permit<'_> {
        let semaphore = {
            let mut queues = self.queues.lock();
            let new = || Queue { semaphore: Arc::new(Semaphore::new(self.permits)), members: 0 };
            let queue = queues.entry(account.clone()).or_insert_with(new);
            queue.members += 1;
            Arc::clone(&queue.semaphore)
        };
        // Made before the wait, so that a waiter that is cancelled leaves too.
        let mut entry = Permit { owner: self, account, permit: None };
        entry.permit = semaphore.acquire_owned().await.ok();
        entry
    }
}

impl Drop for Permit<'_> {
    fn drop(&mut self) {
        if let Entry::Occupied(mut queue) = self.owner.queues.lock().entry(self.account.clone()) {
            queue.get_mut().members -= 1;
            if queue.get().members == 0 {
                queue.remove();
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use futures_util::FutureExt;

    use super::*;

    #[test]
    fn an_account_waits_only_for_its_own_permits_and_leaves_nothing_behind() {
        let semaphore = KeyedSemaphore::new(1);
        let try_acquire =
            |account: &str| semaphore.acquire(account.parse().unwrap()).now_or_never();

        let first = try_acquire("a").unwrap();
        assert!(try_acquire("a").is_none());
        assert!(try_acquire("b").is_some());
        drop(first);
        assert!(try_acquire("a").is_some());
        assert!(semaphore.queues.lock().is_empty());
    }
}
