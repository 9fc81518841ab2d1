//! Counts the calls in flight, and limits them after a refusal that the budget does not explain.
//!
//! Such a refusal says when one call may pass, but not how many. So calls go one at a time until
//! as many have passed as were refused. From then on each call that passes allows one more in
//! flight, as in TCP's slow start.

use didbot_budget::{Micros, SECOND};

/// How long after its last call a recovery is forgotten.
const RECOVERY_MEMORY: Micros = 60 * SECOND;

#[derive(Debug, Default)]
pub(super) struct InFlight {
    pub(super) cap: Option<u32>,
    count: u64,
    /// Counts refusals, so that a call can tell whether it was sent after the latest.
    version: u64,
    recovery: Option<Recovery>,
}

#[derive(Debug, Default)]
struct Recovery {
    /// How many calls must still pass one at a time.
    serial: u64,
    /// How many calls may be in flight, and how many are, of those sent since the latest refusal.
    allowed: u64,
    in_flight: u64,
    last_active: Micros,
}

impl InFlight {
    pub(super) fn has_room(&self) -> bool {
        self.cap.is_none_or(|cap| self.count < cap.into())
            && self.recovery.as_ref().is_none_or(|it| it.in_flight < it.allowed)
    }

    /// Starts a call, and returns the version to pass to [`Self::finish`].
    pub(super) fn start(&mut self) -> u64 {
        self.count += 1;
        if let Some(recovery) = &mut self.recovery {
            recovery.in_flight += 1;
        }
        self.version
    }

    pub(super) fn finish(&mut self, now: Micros, version: u64) {
        self.count -= 1;
        if let Some(recovery) = self.recovery.as_mut().filter(|_| version == self.version) {
            recovery.in_flight -= 1;
            recovery.serial = recovery.serial.saturating_sub(1);
            recovery.allowed += u64::from(recovery.serial == 0);
            recovery.last_active = recovery.last_active.max(now);
        }
    }

    pub(super) fn refuse(&mut self, until: Micros) {
        self.version += 1;
        let Recovery { serial, last_active, .. } = self.recovery.take().unwrap_or_default();
        let (serial, last_active) = (serial + 1, last_active.max(until));
        self.recovery = Some(Recovery { serial, allowed: 1, in_flight: 0, last_active });
    }

    pub(super) fn idle_at(&self, now: Micros) -> Micros {
        match &self.recovery {
            _ if self.count > 0 => now + SECOND,
            Some(recovery) => recovery.last_active + RECOVERY_MEMORY,
            None => now,
        }
    }
}
