//! A timer for judging the server, which does not count this process's own delays against it.

use std::time::Duration;

use tokio::time::{MissedTickBehavior, interval, sleep};

const STEPS: u32 = 10;

/// Waits until this thread has been running for `duration`.
///
/// The time is counted in steps, and a step that ends late still counts as one. So if the process
/// is stopped or starved, for however long, the server loses a tenth of its time at most.
pub(super) async fn sleep_while_running(duration: Duration) {
    let mut steps = interval(duration / STEPS);
    steps.set_missed_tick_behavior(MissedTickBehavior::Delay);
    // The first tick comes at once.
    for _ in 0..=STEPS {
        steps.tick().await;
    }
    // The delay may have come in the last step. Let the runtime read what the sockets hold.
    sleep(Duration::from_millis(1)).await;
}

#[cfg(test)]
mod tests {
    use std::pin::pin;

    use futures_util::FutureExt;
    use tokio::time::{Instant, advance};

    use super::*;

    #[tokio::test(start_paused = true)]
    async fn a_pause_of_any_length_counts_as_one_step() {
        for (pause, left) in [(0, 101), (150, 91), (3_600_000, 91)] {
            let mut timer = pin!(sleep_while_running(Duration::from_millis(100)));
            assert!(timer.as_mut().now_or_never().is_none());
            advance(Duration::from_millis(pause)).await;
            let resumed = Instant::now();
            timer.await;
            assert_eq!(resumed.elapsed(), Duration::from_millis(left));
        }
    }
}
