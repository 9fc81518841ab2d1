//! What all accounts have in common.

use std::sync::{Arc, Mutex};

use didbot_budget::Micros;

use super::{account_state::AccountState, bucket::BucketState, counter::Step};
use crate::write_meter::{
    observe,
    policy::{Limit, NAMED, Policy},
    sync::lock,
    table::Entry,
};

pub(super) struct Common {
    /// Every limit of every plan, by its id.
    pub(super) limits: Arc<[Arc<Limit>]>,
    /// The shared buckets, by position. It is locked after an account's shard, never before.
    shared: Mutex<Vec<BucketState>>,
}

impl Common {
    pub(super) fn new(policy: &Policy) -> Self {
        let shared = (0..NAMED + policy.rules.limits().len()).map(|_| BucketState::default());
        Self { limits: policy.limits.clone(), shared: Mutex::new(shared.collect()) }
    }

    /// Runs one decision or settlement. It has the shared buckets only if it needs them.
    pub(super) fn step<R>(
        &self,
        now: Micros,
        needs_shared: bool,
        run: impl FnOnce(&mut Step<'_>) -> R,
    ) -> R {
        let mut shared = needs_shared.then(|| lock(&self.shared));
        run(&mut Step { now, shared: shared.as_deref_mut().map_or(&mut [], Vec::as_mut_slice) })
    }
}

impl Entry for AccountState {
    type Context = Arc<Common>;

    fn sweep(&mut self, common: &Self::Context, now: Micros) -> bool {
        self.drop_idle(&common.limits, now)
    }

    fn counted(change: isize) {
        observe::accounts_tracked(change);
    }
}
