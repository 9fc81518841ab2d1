//! The time by which limits refill.

use std::{
    fmt,
    panic::{RefUnwindSafe, UnwindSafe},
    sync::{Arc, Mutex},
    time::{Duration, Instant, SystemTime},
};

use didbot_budget::Micros;

use super::sync::lock;

/// Where a meter takes its time from, for [`WriteMeterBuilder::clock`](super::WriteMeterBuilder::clock).
///
/// Make one from a [`ManualClock`], or with [`Clock::tokio`] or [`Clock::from_fn`]. Whichever it is,
/// `body_timeout` and `hold` run on tokio's clock.
#[derive(Clone)]
pub struct Clock {
    source: Source,
    wall_time: Arc<dyn Fn() -> SystemTime + Send + Sync>,
}

#[derive(Clone)]
enum Source {
    Monotonic { start: Instant },
    Tokio { start: tokio::time::Instant },
    Function(Arc<dyn Fn() -> Duration + Send + Sync>),
}

// `Clock` promises these. It has no state of its own that a function's panic could leave broken.
impl UnwindSafe for Clock {}
impl RefUnwindSafe for Clock {}

impl Clock {
    /// Follows tokio's clock, so that the meter is paused and advanced with it.
    ///
    /// ```
    /// # use didbot_serve::write_meter::{Clock, Config, WriteMeter};
    /// let meter = WriteMeter::builder(&Config::default()).clock(Clock::tokio()).build()?;
    /// # Ok::<(), didbot_serve::write_meter::ConfigError>(())
    /// ```
    pub fn tokio() -> Self {
        Self::dated_now(Source::Tokio { start: tokio::time::Instant::now() })
    }

    /// Asks `elapsed` for the time since any fixed moment. It must be quick, and never go back.
    ///
    /// ```
    /// # use didbot_serve::write_meter::Clock;
    /// let start = std::time::Instant::now();
    /// let sixty_times_as_fast = Clock::from_fn(move || start.elapsed() * 60);
    /// ```
    pub fn from_fn(elapsed: impl Fn() -> Duration + Send + Sync + 'static) -> Self {
        Self::dated_now(Source::Function(Arc::new(elapsed)))
    }

    /// Asks `now` for the date and time, by which an account's `until` ends.
    ///
    /// Without this, the date starts as the system's and moves with this clock.
    ///
    /// ```
    /// # use didbot_serve::write_meter::{Clock, ManualClock};
    /// let clock = ManualClock::new();
    /// let in_1970 = Clock::from(clock.clone())
    ///     .with_wall_time(move || std::time::UNIX_EPOCH + clock.elapsed());
    /// ```
    #[must_use]
    pub fn with_wall_time(self, now: impl Fn() -> SystemTime + Send + Sync + 'static) -> Self {
        Self { wall_time: Arc::new(now), ..self }
    }

    fn dated_now(source: Source) -> Self {
        let (date, start, moving) = (SystemTime::now(), source.now(), source.clone());
        let wall_time = move || date + Duration::from_micros(moving.now().saturating_sub(start));
        Self { source, wall_time: Arc::new(wall_time) }
    }

    /// The system's monotonic clock. A raw processor counter would be quicker to read, but it can
    /// go back, and then nothing refills.
    #[expect(clippy::disallowed_methods, reason = "this is the meter's clock")]
    pub(super) fn monotonic() -> Self {
        let source = Source::Monotonic { start: Instant::now() };
        Self { source, wall_time: Arc::new(SystemTime::now) }
    }

    #[inline]
    pub(super) fn now(&self) -> Micros {
        self.source.now()
    }

    pub(super) fn wall_time(&self) -> SystemTime {
        (self.wall_time)()
    }
}

impl Source {
    #[inline]
    fn now(&self) -> Micros {
        let elapsed = match self {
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
        let Source::Monotonic { start } = clock.source else { panic!("{clock:?}") };
        let micros = || Instant::now().duration_since(start).as_micros() as Micros;
        let readings = Vec::from_iter((0..10_000).flat_map(|_| [micros(), clock.now()]));
        assert!(readings.is_sorted() && readings[0] < readings[19_999]);
    }
}
