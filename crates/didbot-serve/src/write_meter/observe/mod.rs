//! Who hears of a decision: the host's hook, the log and the metrics.

mod hints;
mod log;
#[cfg(feature = "metrics")]
mod metrics;
/// Without the feature, nothing is counted.
#[cfg(not(feature = "metrics"))]
mod metrics {
    use didbot_budget::{Policy, Route};

    pub(crate) struct Metrics;

    impl Metrics {
        pub(crate) fn new(_: &Policy, _is_enforced: bool) -> Self {
            Self
        }

        pub(super) fn count(&self, _: &Route, _: &super::Decision<'_>) {}
    }

    pub(crate) fn unmetered_writes(_count: u64) {}

    pub(crate) fn accounts_tracked(_change: isize) {}

    #[cfg(feature = "redis")]
    pub(crate) fn store_failures(_count: u64) {}
}

use std::time::Duration;

use didbot_budget::{Call, Route};
use http::Extensions;

pub(super) use self::hints::UnlistedWrite;
#[cfg(feature = "redis")]
pub(super) use self::metrics::store_failures;
pub(super) use self::metrics::{Metrics, accounts_tracked, unmetered_writes};
use self::{hints::Hints, log::RefusalLog};
use super::{account::Account, clock::Clock, refusal::Refusal};

/// One decision of the meter, as [`on_decision`](super::WriteMeterBuilder::on_decision) sees it.
///
/// Each call has one. That of a body which is still arriving is told when the body ends.
#[derive(Clone, Copy, Debug)]
pub struct Decision<'a> {
    pub(super) account: Option<&'a Account>,
    pub(super) call: &'a Call,
    pub(super) refusal: Option<&'a Refusal>,
    pub(super) held: Option<Duration>,
    pub(super) is_enforced: bool,
    pub(super) is_exempt: bool,
    pub(super) is_cut_off: bool,
    pub(super) extensions: Option<&'a Extensions>,
}

impl<'a> Decision<'a> {
    /// Whose call it was, or `None` for a write that came with no account.
    pub fn account(&self) -> Option<&'a Account> {
        self.account
    }

    /// The call. If its body was refused unread, it has the least that it could have cost. If its
    /// body broke off or was cut off, it has the bytes that came.
    pub fn call(&self) -> &'a Call {
        self.call
    }

    /// Why it was refused, or `None` if it was admitted.
    pub fn refusal(&self) -> Option<&'a Refusal> {
        self.refusal
    }

    /// Whether it was refused while its body was already streaming to the handler. Its ops and its
    /// bytes until then stay charged.
    pub fn is_cut_off(&self) -> bool {
        self.is_cut_off
    }

    /// How long `[meter] hold` kept it waiting before it was admitted. In shadow mode nothing waits,
    /// and this is the wait that it would have had.
    pub fn held(&self) -> Option<Duration> {
        self.held
    }

    /// `false` in shadow mode, where a refused call goes ahead all the same.
    pub fn is_enforced(&self) -> bool {
        self.is_enforced
    }

    /// Whether `[accounts]` exempts its account, so that only shared buckets count the call.
    pub fn is_exempt(&self) -> bool {
        self.is_exempt
    }

    /// The extensions of its request, such as a request ID. A call that came another way has none.
    pub fn extensions(&self) -> Option<&'a Extensions> {
        self.extensions
    }
}

pub(super) type Hook = Box<dyn Fn(&Decision<'_>) + Send + Sync>;

pub(super) struct Observer {
    hook: Option<Hook>,
    log: RefusalLog,
    pub(super) hints: Hints,
}

impl Observer {
    pub(super) fn new(hook: Option<Hook>, clock: Clock) -> Self {
        Self { hook, log: RefusalLog::new(clock), hints: Hints::new() }
    }

    #[inline]
    pub(super) fn has_hook(&self) -> bool {
        self.hook.is_some()
    }

    #[inline]
    pub(super) fn observe(&self, decision: Decision<'_>, route: &Route, metrics: &Metrics) {
        if let Some(refusal) = decision.refusal {
            self.log.refused(decision.account, route, refusal, decision.is_enforced);
        }
        metrics.count(route, &decision);
        if let Some(hook) = &self.hook {
            hook(&decision);
        }
    }
}
