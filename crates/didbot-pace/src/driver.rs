//! Runs a schedule: holds its lock, reads tokio's clock for it, and wakes its calls.

use std::{
    fmt, mem,
    sync::{Mutex, MutexGuard, PoisonError},
    task::Waker,
    time::Duration,
};

use didbot_budget::{Budget, DAY, Micros};
use tokio::time::Instant;

use crate::{
    schedule::Schedule,
    wait::{WaitHook, WaitOptions},
};

/// A longer wait is always an error.
pub(crate) const YEAR: Micros = 366 * DAY;

pub(crate) struct Driver {
    /// The schedule's moment 0.
    epoch: Instant,
    schedule: Mutex<Schedule>,
    wait_options: Mutex<WaitOptions>,
}

impl Driver {
    pub(crate) fn new(budget: Budget, margin: Duration) -> Self {
        let schedule = Mutex::new(Schedule::new(budget, micros(margin), 0));
        let wait_options = WaitOptions { max_wait: None, hook: Some(WaitHook::warning()) };
        Self { epoch: Instant::now(), schedule, wait_options: Mutex::new(wait_options) }
    }

    /// Hands `act` the schedule and the time, then wakes the calls that must check again.
    pub(crate) fn with<T>(&self, act: impl FnOnce(&mut Schedule, Micros) -> T) -> T {
        let mut schedule = lock(&self.schedule);
        // Read under the lock, so that the schedule never sees time go back.
        let now = self.epoch.elapsed().as_micros() as Micros;
        let result = act(&mut schedule, now);
        let to_wake = mem::take(&mut schedule.to_wake);
        drop(schedule);
        to_wake.into_iter().for_each(Waker::wake);
        result
    }

    pub(crate) fn instant(&self, moment: Micros) -> Instant {
        self.epoch + Duration::from_micros(moment)
    }

    pub(crate) fn wait_options(&self) -> MutexGuard<'_, WaitOptions> {
        lock(&self.wait_options)
    }
}

impl fmt::Debug for Driver {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Driver").finish_non_exhaustive()
    }
}

/// Ignores poison, because these locks are also taken in `Drop`, where a second panic aborts.
pub(crate) fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}

/// Rounds up, and caps at a span that is too long to wait out but safe to add to a moment.
pub(crate) fn micros(span: Duration) -> Micros {
    span.as_nanos().div_ceil(1_000).min((2 * YEAR).into()) as Micros
}
