//! Counts the calls in flight, and limits them after a refusal that the budget does not explain.
//!
//! Such a refusal says when one call may pass, but not how many. So calls go one at a time until
//! as many have passed as were refused. From then on each call that passes allows one more in
//! flight, as in TCP's slow start. A call that is long unanswered counts as passed.

use didbot_budget::{Micros, SECOND};

/// How long other calls wait for a call's answer. It may never come.
pub(crate) const ANSWER_TIMEOUT: Micros = 5 * SECOND;
/// How long after its last call a recovery is forgotten.
const RECOVERY_MEMORY: Micros = 60 * SECOND;

#[derive(Debug, Default)]
pub(super) struct InFlight {
    pub(super) cap: Option<u32>,
    count: u64,
    /// Changes whenever the calls in flight stop counting toward the recovery.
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
    last_sent_at: Micros,
    last_active: Micros,
}

impl Recovery {
    fn is_full(&self) -> bool {
        self.in_flight >= self.allowed
    }

    fn pass(&mut self, calls: u64) {
        self.in_flight -= calls;
        self.serial = self.serial.saturating_sub(calls);
        if self.serial == 0 {
            self.allowed += calls;
        }
    }
}

impl InFlight {
    /// When it has room. `None` means not until a call in flight ends.
    pub(super) fn ready_at(&self, now: Micros) -> Option<Micros> {
        let full = self.recovery.as_ref().filter(|recovery| recovery.is_full());
        let at = full.map_or(now, |recovery| recovery.last_sent_at + ANSWER_TIMEOUT);
        self.cap.is_none_or(|cap| self.count < cap.into()).then_some(at)
    }

    /// Starts a call, and returns the version to pass to [`Self::finish`].
    pub(super) fn start(&mut self, now: Micros) -> u64 {
        self.count += 1;
        if let Some(recovery) = &mut self.recovery {
            if recovery.is_full() {
                recovery.pass(recovery.in_flight);
                self.version += 1;
            }
            recovery.in_flight += 1;
            recovery.last_sent_at = now;
        }
        self.version
    }

    pub(super) fn finish(&mut self, now: Micros, version: u64) {
        self.count -= 1;
        if let Some(recovery) = self.recovery.as_mut().filter(|_| version == self.version) {
            recovery.pass(1);
            recovery.last_active = recovery.last_active.max(now);
        }
    }

    pub(super) fn refuse(&mut self, until: Micros) {
        self.version += 1;
        let Recovery { serial, last_active, .. } = self.recovery.take().unwrap_or_default();
        let (serial, last_active) = (serial + 1, last_active.max(until));
        self.recovery =
            Some(Recovery { serial, allowed: 1, in_flight: 0, last_sent_at: 0, last_active });
    }

    pub(super) fn idle_at(&self, now: Micros) -> Micros {
        match &self.recovery {
            _ if self.count > 0 => now + SECOND,
            Some(recovery) => recovery.last_active + RECOVERY_MEMORY,
            None => now,
        }
    }
}
