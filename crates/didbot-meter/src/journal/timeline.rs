//! The journal's time.
//!
//! A new journal starts at the wall clock's time, in microseconds since 1970. From there its time
//! follows the monotonic clock, and the machine's uptime tells how long the proxy was stopped. So a
//! wall clock that jumps neither fills nor empties a bucket.
//!
//! Only across a reboot is there nothing but the wall clock. Such a [`Stop`] refills buckets, but it
//! brings no call nearer to its expiry, and it is taken back if the wall clock later goes back.

use std::{
    fs,
    time::{Duration, SystemTime, UNIX_EPOCH},
};

use didbot_budget::{Micros, SECOND};
use tokio::time::Instant;

pub(super) const MINUTE: Micros = 60 * SECOND;
/// The last moment that can be written as a date: the end of the year 9999.
pub(super) const END_OF_TIME: Micros = 253_402_300_799_000_000;
/// The latest moment from which time may go on.
pub(super) const LATEST_START: Micros = END_OF_TIME / 2;

/// One moment, on both clocks.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Reading {
    pub(crate) at: Micros,
    pub(crate) wall: Micros,
}

impl Reading {
    /// How much further the wall clock has gone since `earlier` than the journal's time has.
    pub(super) fn jump_since(self, earlier: Self) -> i64 {
        let offset = |reading: Self| reading.wall as i64 - reading.at as i64;
        offset(self) - offset(earlier)
    }

    /// The moment `at` on the wall clock.
    pub(crate) fn wall_of(self, at: Micros) -> SystemTime {
        let wall = at.saturating_add(self.wall).saturating_sub(self.at).min(END_OF_TIME);
        UNIX_EPOCH + Duration::from_micros(wall)
    }

    /// The moment `at` as a date and time, such as `2026-03-01 09:30:00 UTC`.
    pub(crate) fn date_of(self, at: Micros) -> String {
        self.rfc3339_of(at).replace('T', " ").replace('Z', " UTC")
    }

    pub(crate) fn rfc3339_of(self, at: Micros) -> String {
        humantime::format_rfc3339_seconds(self.wall_of(at)).to_string()
    }
}

/// When the machine was last started, in the journal's time.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(super) struct Boot {
    pub(super) id: String,
    pub(super) at: Micros,
}

/// A stop of the proxy whose length only the wall clock told.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) struct Stop {
    /// The last write before it.
    pub(super) from: Reading,
    pub(super) length: Micros,
}

impl Stop {
    /// The part of it that never passed, if the wall clock had gone back by the time of `later`.
    fn overstated(self, later: Reading) -> Micros {
        later.jump_since(self.from).min(0).unsigned_abs().min(self.length)
    }
}

/// Stops, oldest first.
#[derive(Default)]
pub(super) struct Stops(pub(super) Vec<Stop>);

impl Stops {
    /// The moment before which calls have expired: `keep` ago, not counting the stops.
    pub(super) fn expiry(&self, now: Micros, keep: Micros) -> Micros {
        self.0.iter().rev().fold(now.saturating_sub(keep), |expiry, stop| {
            let is_later = stop.from.at + stop.length > expiry;
            if is_later { expiry.saturating_sub(stop.length) } else { expiry }
        })
    }

    /// Gives a function that moves a past moment forward by what the stops after it overstated.
    pub(super) fn correction(&self, now: Reading) -> impl Fn(Micros) -> Micros + use<> {
        let later = self.0.iter().skip(1).map(|next| next.from).chain([now]);
        let shifts = self.0.iter().zip(later).map(|(stop, later)| (stop, stop.overstated(later)));
        let shifts = shifts.filter(|(_, shift)| *shift > 0);
        let shifts = Vec::from_iter(shifts.map(|(stop, shift)| (stop.from.at, shift)));
        move |at| {
            let after = shifts.iter().filter(|(stopped_at, _)| at <= *stopped_at);
            after.fold(at, |at, (_, shift)| at.saturating_add(*shift)).min(now.at)
        }
    }
}

/// Where one run of the proxy starts.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(super) struct Start {
    pub(super) reading: Reading,
    pub(super) boot: Option<Boot>,
    pub(super) stop: Option<Stop>,
}

/// How long the machine has been up.
pub(super) struct Uptime {
    pub(super) boot_id: String,
    pub(super) length: Micros,
}

impl Start {
    /// Goes on from the last write of an earlier run, if there was one, and from that run's boot.
    pub(super) fn new(
        last_write: Option<Reading>,
        last_boot: Option<&Boot>,
        wall: Micros,
        uptime: Option<Uptime>,
    ) -> Self {
        let (at, stop) = match (last_write, last_boot.zip(uptime.as_ref())) {
            (None, _) => (wall.min(LATEST_START), None),
            (Some(from), Some((boot, uptime))) if boot.id == uptime.boot_id => {
                (from.at.max(boot.at.min(from.at) + uptime.length), None)
            }
            (Some(from), _) => {
                let length = wall.saturating_sub(from.wall);
                let length = if from.at + length < LATEST_START { length } else { 0 };
                (from.at + length, (length > 0).then_some(Stop { from, length }))
            }
        };
        let boot =
            uptime.and_then(|up| Some(Boot { at: at.checked_sub(up.length)?, id: up.boot_id }));
        Self { reading: Reading { at, wall }, boot, stop }
    }
}

impl Uptime {
    /// `None` on a system other than Linux.
    pub(super) fn of_this_machine() -> Option<Self> {
        let boot_id = fs::read_to_string("/proc/sys/kernel/random/boot_id").ok()?.trim().into();
        let seconds = fs::read_to_string("/proc/uptime").ok()?.split(' ').next()?.parse().ok()?;
        let length = Duration::try_from_secs_f64(seconds).ok()?.as_micros() as Micros;
        Some(Self { boot_id, length })
    }
}

#[derive(Clone, Copy)]
pub(crate) struct Timeline {
    start: Instant,
    start_at: Micros,
}

impl Timeline {
    pub(super) fn starting_at(start_at: Micros) -> Self {
        Self { start: Instant::now(), start_at }
    }

    pub(crate) fn now(&self) -> Micros {
        self.start_at + self.start.elapsed().as_micros() as Micros
    }

    pub(crate) fn read(&self) -> Reading {
        Reading { at: self.now(), wall: wall_clock() }
    }
}

pub(crate) fn wall_clock() -> Micros {
    let since_1970 = SystemTime::now().duration_since(UNIX_EPOCH).unwrap_or_default();
    since_1970.as_micros().min(END_OF_TIME.into()) as Micros
}

#[cfg(test)]
mod tests {
    use didbot_budget::{DAY, HOUR};

    use super::*;

    const LAST: Reading = Reading { at: 100 * DAY, wall: 500 * DAY };

    /// A start an hour after `LAST` by the machine's uptime.
    fn start(boot_id: &str, wall: Micros) -> Start {
        let boot = Boot { id: "first".into(), at: LAST.at - HOUR };
        let uptime = Uptime { boot_id: boot_id.into(), length: 2 * HOUR };
        Start::new(Some(LAST), Some(&boot), wall, Some(uptime))
    }

    #[test]
    fn without_a_reboot_the_wall_clock_has_no_say_in_how_long_a_stop_was() {
        for wall in [0, LAST.wall + HOUR, LAST.wall + 15 * DAY, END_OF_TIME] {
            let Start { reading, boot, stop } = start("first", wall);
            assert_eq!((reading.at, stop), (LAST.at + HOUR, None));
            assert_eq!(boot.unwrap().at, LAST.at - HOUR);
        }
    }

    #[test]
    fn after_a_reboot_the_wall_clock_is_believed_unless_it_went_back_or_is_absurd() {
        for (wall, length) in [(LAST.wall + DAY, DAY), (0, 0), (END_OF_TIME, 0)] {
            let Start { reading, stop, .. } = start("second", wall);
            let expected = (length > 0).then_some(Stop { from: LAST, length });
            assert_eq!((reading.at, stop), (LAST.at + length, expected));
        }
    }

    fn two_stops() -> Stops {
        let stop = |day, length| Stop { from: Reading { at: day * DAY, wall: day * DAY }, length };
        Stops(vec![stop(50, 10 * DAY), stop(62, 15 * DAY)])
    }

    #[test]
    fn stops_bring_no_call_nearer_to_its_expiry() {
        for (keep, expiry) in [(1, 77), (2, 61), (3, 60), (4, 49), (99, 0)] {
            assert_eq!(two_stops().expiry(78 * DAY, keep * DAY), expiry * DAY, "keep {keep}");
        }
    }

    #[test]
    fn a_wall_clock_that_goes_back_takes_back_as_much_of_the_last_stop() {
        for (wall, shift) in [(90, 0), (78, 0), (74, 4), (63, 15), (0, 15)] {
            let correct = two_stops().correction(Reading { at: 78 * DAY, wall: wall * DAY });
            let corrected = [49, 62, 77].map(|day| correct(day * DAY) / DAY);
            assert_eq!(corrected, [49 + shift, 62 + shift, 77], "wall {wall}");
        }
    }
}
