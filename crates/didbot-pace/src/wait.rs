//! How an app bounds waits and hears of them.

use std::{
    fmt,
    panic::{RefUnwindSafe, UnwindSafe},
    sync::Arc,
    time::Duration,
};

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

// `PaceMiddleware` promises these. No lock is held while the hook runs, so its panic harms no state.
impl UnwindSafe for WaitHook {}
impl RefUnwindSafe for WaitHook {}

impl fmt::Debug for WaitHook {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("WaitHook").field("threshold", &self.threshold).finish_non_exhaustive()
    }
}
