//! Bounds the memory of bodies that must be read before they can be charged.

use std::{
    collections::{HashMap, hash_map::Entry},
    sync::Mutex,
};

use super::{
    key::{Key, Prehashed},
    refusal::Exceeded,
    sync::lock,
};

/// The bytes that have been read of each account's unfinished bodies.
#[derive(Default)]
pub(super) struct Buffers(Mutex<HashMap<Key, u64, Prehashed>>);

/// The bytes of one body. They count for its account until this is dropped.
pub(super) struct Reservation<'a> {
    buffers: &'a Buffers,
    account: Key,
    max_for_account: u64,
    bytes: u64,
}

impl Buffers {
    pub(super) fn reservation(&self, account: Key, max_for_account: u64) -> Reservation<'_> {
        Reservation { buffers: self, account, max_for_account, bytes: 0 }
    }
}

impl Reservation<'_> {
    pub(super) fn grow(&mut self, more: u64) -> Result<(), Exceeded> {
        let mut totals = lock(&self.buffers.0);
        let total = totals.entry(self.account).or_default();
        let left = self.max_for_account.saturating_sub(*total);
        if more > left {
            return Err(Exceeded { cost: more, left, ..Exceeded::in_flight(self.max_for_account) });
        }
        *total += more;
        self.bytes += more;
        Ok(())
    }
}

impl Drop for Reservation<'_> {
    fn drop(&mut self) {
        if let Entry::Occupied(mut total) = lock(&self.buffers.0).entry(self.account) {
            *total.get_mut() -= self.bytes;
            if *total.get() == 0 {
                total.remove();
            }
        }
    }
}
