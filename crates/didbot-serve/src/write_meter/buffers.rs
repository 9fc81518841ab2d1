//! Bounds the memory of bodies that must be read before they can be charged.
//!
//! There are two bounds. An account may have at most its bytes burst being read, since it has paid
//! for none of that. All accounts together may have at most `max_buffered_bytes` in memory, from
//! when a byte is read until the handler takes it.

use std::{
    collections::{HashMap, hash_map::Entry},
    sync::{
        Arc, Mutex,
        atomic::{AtomicU64, Ordering::Relaxed},
    },
};

use super::{
    refusal::{Cause, Exceeded},
    sync::lock,
    table::{Key, Prehashed},
};

/// A body up to this size counts towards the total, but is never refused for it.
const SMALL_BODY_BYTES: u64 = 64 * 1024;

#[derive(Default)]
pub(super) struct Buffers {
    of_accounts: Mutex<HashMap<Key, u64, Prehashed>>,
    total: Arc<AtomicU64>,
}

/// The bytes of a body that is being read. They count for both bounds.
pub(super) struct Reservation<'a> {
    buffers: &'a Buffers,
    account: Key,
    max_for_account: u64,
    max_total: u64,
    of_account: u64,
    of_total: Buffered,
}

/// The bytes of one body that count towards the total, until this is dropped.
pub(super) struct Buffered {
    total: Arc<AtomicU64>,
    bytes: u64,
}

impl Buffers {
    /// `max_for_account` is `None` for an exempt account.
    pub(super) fn reservation(
        &self,
        account: Key,
        max_for_account: Option<u64>,
        max_total: u64,
    ) -> Reservation<'_> {
        Reservation {
            buffers: self,
            account,
            max_for_account: max_for_account.unwrap_or(u64::MAX),
            max_total,
            of_account: 0,
            of_total: self.nothing_buffered(),
        }
    }

    fn nothing_buffered(&self) -> Buffered {
        Buffered { total: Arc::clone(&self.total), bytes: 0 }
    }
}

impl Reservation<'_> {
    pub(super) fn grow(&mut self, more: u64) -> Result<(), Cause> {
        // The total grows only under this lock, so it cannot grow between the check and the add.
        let mut of_accounts = lock(&self.buffers.of_accounts);
        let of_account = of_accounts.entry(self.account).or_default();
        let left = self.max_for_account.saturating_sub(*of_account);
        if more > left {
            let exceeded = Exceeded::in_flight(self.max_for_account);
            return Err(Cause::Exceeded(Exceeded { cost: more, left, ..exceeded }));
        }
        let total = &self.buffers.total;
        if self.of_account + more > SMALL_BODY_BYTES && total.load(Relaxed) + more > self.max_total
        {
            return Err(Cause::BuffersFull);
        }
        total.fetch_add(more, Relaxed);
        *of_account += more;
        self.of_account += more;
        self.of_total.bytes += more;
        Ok(())
    }

    /// Frees the account's part. What was read still counts towards the total.
    pub(super) fn finish(mut self) -> Buffered {
        std::mem::replace(&mut self.of_total, self.buffers.nothing_buffered())
    }
}

impl Drop for Reservation<'_> {
    fn drop(&mut self) {
        if let Entry::Occupied(mut bytes) = lock(&self.buffers.of_accounts).entry(self.account) {
            *bytes.get_mut() -= self.of_account;
            if *bytes.get() == 0 {
                bytes.remove();
            }
        }
    }
}

impl Buffered {
    pub(super) fn release(&mut self, bytes: u64) {
        self.bytes -= bytes;
        self.total.fetch_sub(bytes, Relaxed);
    }
}

impl Drop for Buffered {
    fn drop(&mut self) {
        self.release(self.bytes);
    }
}
