//! How an app bounds waits and hears of them.

use std::{
    fmt,
    io::{self, Write},
    sync::{Arc, Mutex},
    time::Duration,
};

use tokio::time::Instant;
use tracing::{dispatcher, subscriber::NoSubscriber};

/// The least wait that is warned of when the app has set no hook.
const LONG_WAIT: Duration = Duration::from_secs(10);

/// A wait that a call has just begun, for [`Pacer::on_wait`](crate::Pacer::on_wait).
#[derive(Clone, Debug)]
pub struct Wait {
    pub(crate) limit: String,
    pub(crate) duration: Duration,
}

impl Wait {
    /// The limit that the call waits for, named as in [`PaceError::limit`](crate::PaceError::limit).
    pub fn limit(&self) -> &str {
        &self.limit
    }

    /// How long the call expects to wait for that limit. A newer budget may end the wait sooner.
    pub fn duration(&self) -> Duration {
        self.duration
    }
}

#[derive(Clone, Debug, Default)]
pub(crate) struct WaitOptions {
    pub(crate) max_wait: Option<Duration>,
    pub(crate) hook: Option<WaitHook>,
}

#[derive(Clone)]
pub(crate) struct WaitHook {
    pub(crate) threshold: Duration,
    pub(crate) call: Arc<dyn Fn(&Wait) + Send + Sync>,
}

impl WaitHook {
    /// Warns of a long wait once. Within the next hour it warns only of one that is twice as long.
    pub(crate) fn warning() -> Self {
        let last = Mutex::new(None::<(Instant, Duration)>);
        let warn = move |Wait { limit, duration }: &Wait| {
            let Ok(mut last) = last.lock() else { return };
            let is_said = |(at, said): (Instant, Duration)| {
                at.elapsed() < Duration::from_hours(1) && *duration < 2 * said
            };
            if last.is_some_and(is_said) {
                return;
            }
            *last = Some((Instant::now(), *duration));
            let text = format!("waiting {:.0} s for the limit `{limit}`", duration.as_secs_f64());
            if dispatcher::get_default(|current| current.is::<NoSubscriber>()) {
                // Unlike `eprintln!`, this does not panic if stderr is closed.
                _ = writeln!(io::stderr(), "didbot-pace: {text}");
            } else {
                tracing::warn!("{text}");
            }
        };
        Self { threshold: LONG_WAIT, call: Arc::new(warn) }
    }
}

impl fmt::Debug for WaitHook {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("WaitHook").field("threshold", &self.threshold).finish_non_exhaustive()
    }
}
