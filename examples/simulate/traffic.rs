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

/// The middle of people's hours, on the middle day of a run that lasts `span`.
pub(crate) fn noon(span: Duration) -> Duration {
    DAY * (span.div_duration_f64(DAY) as u32 / 2) + HOUR * 8
}

/// A call that writes so many posts, and so makes one event.
pub(crate) fn posts(count: u32) -> Call {
    Call::new(if count == 1 { "createRecord" } else { "applyWrites" })
        .with_ops(count)
        .with_bytes(u64::from(count) * RECORD_BYTES)
        .with_collection("app.bsky.feed.post", count)
}

/// The time between a person's writes in a sitting.
pub(crate) fn thinking(rng: &mut impl Rng) -> Duration {
    rng.random_range(seconds(2)..seconds(30))
}

/// The times of one person's writes. A person has five sittings a day, all within the same 16
/// hours as everyone else. A sitting is 10 to 30 writes, 2 to 30 seconds apart.
pub(crate) fn person(days: u32, rng: &mut impl Rng) -> Vec<Duration> {
    let mut times = Vec::new();
    for day in (0..days).flat_map(|day| [day; 5]) {
        let mut time = DAY * day + rng.random_range(Duration::ZERO..HOUR * 16);
        for _ in 0..rng.random_range(10..=30) {
            times.push(time);
            time += thinking(rng);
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
    /// Six accounts start together. Once they are all refused, a person sends 30 posts at once.
    Rush,
    /// Someone imports 1,000 records and then writes 20 posts, waiting as long as refusals tell.
    Import,
    /// Like import, but another import starts when the first is done, and does not stop.
    TwoImports,
}

/// The person whose posts a run looks at closely, in the shapes that have one.
#[derive(Clone, Copy, Default)]
pub(crate) struct Poster {
    /// What they import before they post.
    pub(crate) records: u32,
    pub(crate) posts: u32,
    /// Whether they post at a person's pace and wait when told to, or send all posts at once.
    pub(crate) is_patient: bool,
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
    /// How many heavy accounts it has, unless that is the user's choice.
    pub(crate) fn fixed_count(self) -> Option<u16> {
        match self {
            Self::Crowd => Some(1_000),
            Self::Rush => Some(6),
            Self::Import => Some(0),
            Self::TwoImports => Some(1),
            _ => None,
        }
    }

    pub(crate) fn poster(self) -> Option<Poster> {
        match self {
            Self::Rush => Some(Poster { records: 0, posts: 30, is_patient: false }),
            Self::Import | Self::TwoImports => {
                Some(Poster { records: 1_000, posts: 20, is_patient: true })
            }
            _ => None,
        }
    }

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
            Self::Rush | Self::Import | Self::TwoImports => {
                Heavy { from: noon(span), until: noon(span) + HOUR * 6, ..as_told }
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
