//! Logs refusals, at a bounded rate.

use std::sync::Mutex;

use didbot_budget::{Bucket, Rate, Route};

use crate::write_meter::{account::Account, clock::Clock, refusal::Refusal, sync::lock};

const EVENTS: Rate = Rate::per_second(1, 20);

pub(crate) struct RefusalLog {
    clock: Clock,
    quota: Mutex<Allowance>,
}

#[derive(Default)]
struct Allowance {
    events: Bucket,
    unlogged: u64,
}

impl RefusalLog {
    pub(super) fn new(clock: Clock) -> Self {
        Self { clock, quota: Mutex::default() }
    }

    pub(super) fn refused(
        &self,
        account: Option<&Account>,
        route: &Route,
        refusal: &Refusal,
        is_enforced: bool,
    ) {
        let Some(unlogged) = self.take_turn() else { return };
        tracing::warn!(
            account = account.map(Account::as_str),
            route = &*route.name,
            error = refusal.kind().as_str(),
            limit = refusal.limit(),
            wait_ms = refusal.wait().map(|wait| wait.as_millis() as u64),
            enforced = is_enforced,
            unlogged,
            "write refused"
        );
    }

    /// If an event may be logged now, the number of refusals since the last that were not.
    fn take_turn(&self) -> Option<u64> {
        let now = self.clock.now();
        let mut quota = lock(&self.quota);
        if EVENTS.wait(quota.events.deficit(&EVENTS, now), 1).is_some() {
            quota.unlogged += 1;
            return None;
        }
        quota.events.charge(&EVENTS, now, 1);
        Some(std::mem::take(&mut quota.unlogged))
    }
}
