//! The only place where the meter reads the time.

use std::{
    fmt,
    panic::{RefUnwindSafe, UnwindSafe},
    sync::{Arc, Mutex},
    time::{Duration, Instant},
};

use didbot_budget::Micros;

use super::sync::lock;

/// Where a meter takes its time from, for [`WriteMeterBuilder::clock`](super::WriteMeterBuilder::clock).
///
/// Make one from a [`ManualClock`], or with [`Clock::tokio`] or [`Clock::from_fn`]. Whichever it is,
/// `body_timeout` runs on tokio's clock.
#[derive(Clone)]
pub struct Clock(Source);

#[derive(Clone)]
enum Source {
    Monotonic { start: Instant },
    Tokio { start: tokio::time::Instant },
    Function(Arc<dyn Fn() -> Duration + Send + Sync>),
}

// `Clock` promises these. It has no state of its own that a function's panic could leave broken.
impl UnwindSafe for Source {}
impl RefUnwindSafe for Source {}

impl Clock {
    /// Follows tokio's clock, so that the meter is paused and advanced with it.
    ///
    /// ```
    /// # use didbot_serve::write_meter::{Clock, Config, WriteMeter};
    /// let meter = WriteMeter::builder(&Config::default()).clock(Clock::tokio()).build()?;
    /// # Ok::<(), didbot_serve::write_meter::ConfigError>(())
    /// ```
    pub fn tokio() -> Self {
        Self(Source::Tokio { start: tokio::time::Instant::now() })
    }

    /// Asks `elapsed` for the time since any fixed moment. It must be quick, and never go back.
    ///
    /// ```
    /// # use didbot_serve::write_meter::Clock;
    /// let start = std::time::Instant::now();
    /// let sixty_times_as_fast = Clock::from_fn(move || start.elapsed() * 60);
    /// ```
    pub fn from_fn(elapsed: impl Fn() -> Duration + Send + Sync + 'static) -> Self {
        Self(Source::Function(Arc::new(elapsed)))
    }

    /// The system's monotonic clock. A raw processor counter would be quicker to read, but it can
    /// go back, and then nothing refills.
    #[expect(clippy::disallowed_methods, reason = "this is the meter's clock")]
    pub(super) fn monotonic() -> Self {
        Self(Source::Monotonic { start: Instant::now() })
    }

    pub(super) fn now(&self) -> Micros {
        let elapsed = match &self.0 {
            Source::Monotonic { start } => start.elapsed(),
            Source::Tokio { start } => start.elapsed(),
            Source::Function(elapsed) => elapsed(),
        };
        elapsed.as_micros().min(1 << 63) as Micros
    }
}

impl fmt::Debug for Clock {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Clock").finish_non_exhaustive()
    }
}

/// A clock for tests, which moves only when it is told to. Clones share their time.
///
/// ```
/// # use didbot_serve::write_meter::{Config, ManualClock, WriteMeter};
/// # use std::time::Duration;
/// let clock = ManualClock::new();
/// let meter = WriteMeter::builder(&Config::default()).clock(clock.clone()).build()?;
/// clock.advance(Duration::from_secs(1));
/// # Ok::<(), didbot_serve::write_meter::ConfigError>(())
/// ```
#[derive(Clone, Debug, Default)]
pub struct ManualClock(Arc<Mutex<Duration>>);

impl ManualClock {
    /// A clock that stands still.
    pub fn new() -> Self {
        Self::default()
    }

    /// Moves it forward.
    pub fn advance(&self, by: Duration) {
        let mut elapsed = lock(&self.0);
        *elapsed = elapsed.saturating_add(by);
    }

    /// How far it has been moved.
    pub fn elapsed(&self) -> Duration {
        *lock(&self.0)
    }
}

impl From<ManualClock> for Clock {
    fn from(clock: ManualClock) -> Self {
        Self::from_fn(move || clock.elapsed())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    #[expect(clippy::disallowed_methods, reason = "it is compared with the system's clock")]
    fn the_default_clock_reads_the_systems_monotonic_time() {
        let clock = Clock::monotonic();
        let Source::Monotonic { start } = clock.0 else { panic!("{clock:?}") };
        let micros = || Instant::now().duration_since(start).as_micros() as Micros;
        let readings = Vec::from_iter((0..10_000).flat_map(|_| [micros(), clock.now()]));
        assert!(readings.is_sorted() && readings[0] < readings[19_999]);
    }
}
