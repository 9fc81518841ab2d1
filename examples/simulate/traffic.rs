//! Who writes, and when.

use std::time::Duration;

use clap::ValueEnum;
use didbot_serve::write_meter::Call;
use rand::Rng;

use crate::relay::{DAY, HOUR};

const RECORD_BYTES: u64 = 300;

const fn seconds(seconds: u64) -> Duration {
    Duration::from_secs(seconds)
}

/// A call that writes so many posts, and so makes one event.
pub(crate) fn posts(count: u32) -> Call {
    Call::new(if count == 1 { "createRecord" } else { "applyWrites" })
        .with_ops(count)
        .with_bytes(u64::from(count) * RECORD_BYTES)
        .with_collection("app.bsky.feed.post", count)
}

/// The times of one person's writes. A person has five sittings a day, all within the same 16
/// hours as everyone else. A sitting is 10 to 30 writes, 2 to 30 seconds apart.
pub(crate) fn person(days: u32, rng: &mut impl Rng) -> Vec<Duration> {
    let mut times = Vec::new();
    for day in (0..days).flat_map(|day| [day; 5]) {
        let mut time = DAY * day + rng.random_range(Duration::ZERO..HOUR * 16);
        for _ in 0..rng.random_range(10..=30) {
            times.push(time);
            time += rng.random_range(seconds(2)..seconds(30));
        }
    }
    times
}

/// How the heavy accounts of one run behave.
#[derive(Clone, Copy, PartialEq, Eq, ValueEnum)]
pub(crate) enum Shape {
    /// They write until refused, and try again a few seconds later.
    FlatOut,
    /// They wait exactly as long as each refusal tells them to.
    AsTold,
    /// Like flat-out, but all except the first join halfway through.
    Late,
    /// Like as-told, with five records in each call.
    Batches,
    /// They write until refused, once in ten minutes.
    Periodic,
    /// They take turns at being flat-out, periodic, as-told and batches.
    Mixed,
    /// Halfway through, 1,000 accounts start at one moment and write for three hours.
    Crowd,
}

/// An account that writes as much as it can.
pub(crate) struct Heavy {
    pub(crate) call: Call,
    pub(crate) from: Duration,
    pub(crate) until: Duration,
    /// The usual time that it lets pass after a refusal. `None` means the wait that it is told.
    pause: Option<Duration>,
}

impl Shape {
    /// The heavy account with this number, in a run that lasts `span`.
    pub(crate) fn heavy(self, number: usize, span: Duration) -> Heavy {
        let as_told = Heavy { call: posts(1), from: Duration::ZERO, until: span, pause: None };
        match self {
            Self::AsTold => as_told,
            Self::FlatOut => Heavy { pause: Some(seconds(5)), ..as_told },
            Self::Late if number == 0 => Self::FlatOut.heavy(number, span),
            Self::Late => Heavy { from: span / 2, ..Self::FlatOut.heavy(number, span) },
            Self::Batches => Heavy { call: posts(5), ..as_told },
            Self::Periodic => Heavy { pause: Some(seconds(600)), ..as_told },
            Self::Mixed => {
                let shapes = [Self::FlatOut, Self::Periodic, Self::AsTold, Self::Batches];
                shapes[number % shapes.len()].heavy(number, span)
            }
            Self::Crowd => {
                let (from, pause) = (span / 2, Some(seconds(120)));
                Heavy { from, until: from + HOUR * 3, pause, ..as_told }
            }
        }
    }
}

impl Heavy {
    /// The time from a call that was admitted to the next.
    pub(crate) const ROUND_TRIP: Duration = Duration::from_millis(50);

    /// The time from a refusal that told this `wait` to its next call.
    pub(crate) fn pause(&self, wait: Duration, rng: &mut impl Rng) -> Duration {
        self.pause.map_or(wait, |pause| pause.mul_f64(rng.random_range(0.5..1.5)))
    }
}
