//! What the nodes of one client share: its settings, and what they have learned about the store.

use std::{
    sync::atomic::{AtomicBool, Ordering::Relaxed},
    time::Duration,
};

use crate::write_meter::config::{StoreAddress, StoreSection};
use tokio::sync::watch;

use super::slots::SlotMap;

pub(super) struct Context {
    pub(super) address: StoreAddress,
    pub(super) timeout: Duration,
    pub(super) prefix: String,
    pub(super) script: &'static str,
    pub(super) script_hash: String,
    /// Empty unless the store is a cluster.
    pub(super) slots: watch::Sender<SlotMap>,
    are_slots_stale: AtomicBool,
    is_sharded: AtomicBool,
}

impl Context {
    pub(super) fn new(address: StoreAddress, section: &StoreSection, script: &'static str) -> Self {
        Self {
            address,
            timeout: section.timeout.0,
            prefix: section.prefix.clone(),
            script,
            script_hash: redis::Script::new(script).get_hash().into(),
            slots: watch::Sender::default(),
            are_slots_stale: AtomicBool::new(false),
            is_sharded: AtomicBool::new(false),
        }
    }

    pub(super) fn is_sharded(&self) -> bool {
        self.is_sharded.load(Relaxed)
    }

    pub(super) fn mark_sharded(&self) {
        self.is_sharded.store(true, Relaxed);
    }

    /// Has the next node that is checked read the slots again.
    pub(super) fn mark_slots_stale(&self) {
        self.are_slots_stale.store(true, Relaxed);
    }

    /// Whether the slots should be read again. Only one caller is told so.
    pub(super) fn take_slots_stale(&self) -> bool {
        self.are_slots_stale.swap(false, Relaxed)
    }
}
