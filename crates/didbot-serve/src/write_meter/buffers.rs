//! Bounds the memory of bodies that are read before they are charged.
//!
//! A byte counts from when it is read until the handler takes it. All accounts together may have
//! `max_buffered_bytes`. One account may have a quarter of that, and no more than its bytes burst.

use std::{
    collections::{HashMap, hash_map::Entry},
    sync::{Arc, Mutex},
};

use didbot_budget::Unit;

use super::{
    refusal::{Cause, Exceeded},
    sync::lock,
    table::{Key, Prehashed},
};

/// A body up to this size is read whole if it states no length, and is never refused for what
/// other accounts have in memory.
pub(super) const SMALL_BODY_BYTES: u64 = 64 * 1024;

#[derive(Clone, Default)]
pub(super) struct Buffers(Arc<Mutex<InMemory>>);

#[derive(Default)]
struct InMemory {
    of_accounts: HashMap<Key, u64, Prehashed>,
    total: u64,
}

/// The most bytes in memory.
#[derive(Clone, Copy)]
pub(super) struct BufferLimits {
    of_account: u64,
    total: u64,
}

impl BufferLimits {
    /// There is always room for the largest body that must be read, and for another account's too.
    pub(super) fn new(max_buffered_bytes: u64, largest_read: u64) -> Self {
        let of_account = (max_buffered_bytes / 4).max(largest_read).max(SMALL_BODY_BYTES);
        Self { of_account, total: max_buffered_bytes.max(of_account.saturating_mul(2)) }
    }
}

/// The bytes of one body. They count until they are released, or this is dropped.
pub(super) struct Reservation {
    buffers: Buffers,
    account: Key,
    limits: BufferLimits,
    bytes: u64,
}

impl Buffers {
    /// `burst` is that of the account's bytes, or `None` if it is exempt.
    pub(super) fn reservation(
        &self,
        account: Key,
        burst: Option<u64>,
        mut limits: BufferLimits,
    ) -> Reservation {
        limits.of_account = limits.of_account.min(burst.unwrap_or(u64::MAX));
        Reservation { buffers: self.clone(), account, limits, bytes: 0 }
    }
}

impl Reservation {
    pub(super) fn grow(&mut self, more: u64) -> Result<(), Cause> {
        let InMemory { of_accounts, total } = &mut *lock(&self.buffers.0);
        let of_account = of_accounts.entry(self.account).or_default();
        let left = self.limits.of_account.saturating_sub(*of_account);
        if more > left {
            let exceeded = Exceeded::in_flight(self.limits.of_account);
            let exceeded = Exceeded { unit: Unit::Bytes, cost: more, left, ..exceeded };
            return Err(Cause::Exceeded(exceeded));
        }
        if self.bytes + more > SMALL_BODY_BYTES && *total + more > self.limits.total {
            return Err(Cause::BuffersFull);
        }
        *total += more;
        *of_account += more;
        self.bytes += more;
        Ok(())
    }

    pub(super) fn release(&mut self, bytes: u64) {
        let InMemory { of_accounts, total } = &mut *lock(&self.buffers.0);
        self.bytes -= bytes;
        *total -= bytes;
        if let Entry::Occupied(mut of_account) = of_accounts.entry(self.account) {
            *of_account.get_mut() -= bytes;
            if *of_account.get() == 0 {
                of_account.remove();
            }
        }
    }
}

impl Drop for Reservation {
    fn drop(&mut self) {
        self.release(self.bytes);
    }
}
