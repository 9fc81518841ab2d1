//! The journal's time.
//!
//! A new journal starts at the wall clock's time, in microseconds since 1970. From there its time
//! follows the monotonic clock, so a wall clock that jumps neither fills nor empties a bucket. The
//! wall clock only measures how long the proxy was stopped.

use std::time::{Duration, SystemTime, UNIX_EPOCH};

use didbot_budget::Micros;
use tokio::time::Instant;

/// The last moment that can be written as a date: the end of the year 9999.
pub(super) const END_OF_TIME: Micros = 253_402_300_799_000_000;

/// One moment, on both clocks.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Reading {
    pub(crate) at: Micros,
    pub(crate) wall: Micros,
}

impl Reading {
    /// How much further the wall clock has gone since `earlier` than the journal's time has.
    pub(super) fn jump_since(self, earlier: Self) -> i64 {
        let offset = |it: Self| it.wall as i64 - it.at as i64;
        offset(self) - offset(earlier)
    }

    /// The moment `at` as a date and time, such as `2026-03-01 09:30:00 UTC`.
    pub(crate) fn date_of(self, at: Micros) -> String {
        self.rfc3339_of(at).replace('T', " ").replace('Z', " UTC")
    }

    pub(crate) fn rfc3339_of(self, at: Micros) -> String {
        let wall = at.saturating_add(self.wall).saturating_sub(self.at).min(END_OF_TIME);
        humantime::format_rfc3339_seconds(UNIX_EPOCH + Duration::from_micros(wall)).to_string()
    }
}

#[derive(Clone, Copy)]
pub(crate) struct Timeline {
    start: Instant,
    start_at: Micros,
}

impl Timeline {
    /// Goes on from the last reading of an earlier run, if there was one.
    pub(super) fn resume(last: Option<Reading>) -> Self {
        let wall = wall_clock();
        let start_at = last.map_or(wall, |last| last.at + wall.saturating_sub(last.wall));
        Self { start: Instant::now(), start_at }
    }

    pub(crate) fn now(&self) -> Micros {
        self.start_at + self.start.elapsed().as_micros() as Micros
    }

    pub(crate) fn read(&self) -> Reading {
        Reading { at: self.now(), wall: wall_clock() }
    }
}

fn wall_clock() -> Micros {
    let since_1970 = SystemTime::now().duration_since(UNIX_EPOCH).unwrap_or_default();
    since_1970.as_micros().min(END_OF_TIME.into()) as Micros
}
