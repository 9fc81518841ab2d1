//! Tells a wrong secret from forged tokens.
//!
//! Both make signatures fail. But under a wrong secret no signature verifies, while a forger's
//! tokens arrive beside good ones.

use std::time::Duration;

use parking_lot::Mutex;
use tokio::time::Instant;

/// How many must fail in a row before the secret is doubted.
const FAILURES: u32 = 3;
/// How long a signature counts as evidence, for the secret or against it.
const RECENT: Duration = Duration::from_secs(5 * 60);

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Verdict {
    Untested,
    Right,
    Wrong,
}

#[derive(Default)]
pub(super) struct Signatures(Mutex<Seen>);

#[derive(Default)]
struct Seen {
    last_good: Option<Instant>,
    last_bad: Option<Instant>,
    bad_in_a_row: u32,
}

impl Signatures {
    pub(super) fn note(&self, is_good: bool) {
        let (now, mut seen) = (Some(Instant::now()), self.0.lock());
        if is_good {
            (seen.last_good, seen.bad_in_a_row) = (now, 0);
        } else {
            (seen.last_bad, seen.bad_in_a_row) = (now, seen.bad_in_a_row.saturating_add(1));
        }
    }

    pub(super) fn verdict(&self) -> Verdict {
        let seen = self.0.lock();
        let is_recent = |at: Option<Instant>| at.is_some_and(|at| at.elapsed() < RECENT);
        if seen.bad_in_a_row >= FAILURES && is_recent(seen.last_bad) && !is_recent(seen.last_good) {
            Verdict::Wrong
        } else if seen.last_good.is_some() {
            Verdict::Right
        } else {
            Verdict::Untested
        }
    }
}

#[cfg(test)]
#[tokio::test(start_paused = true)]
async fn the_secret_is_doubted_only_while_signatures_fail_and_none_verifies() {
    let signatures = Signatures::default();
    let after = |is_good, times| {
        (0..times).for_each(|_| signatures.note(is_good));
        signatures.verdict()
    };
    assert_eq!([after(false, 2), after(false, 1)], [Verdict::Untested, Verdict::Wrong]);
    assert_eq!([after(true, 1), after(false, 1_000)], [Verdict::Right; 2]);

    tokio::time::advance(RECENT).await;
    assert_eq!([after(false, 0), after(false, 1)], [Verdict::Right, Verdict::Wrong]);
}
