//! Who hears of a decision: the host's hook, the log and the metrics.

mod log;
#[cfg(feature = "metrics")]
mod metrics;

use didbot_budget::{Call, Route, Rules};

use self::log::RefusalLog;
#[cfg(feature = "metrics")]
pub(super) use self::metrics::accounts_tracked;
#[cfg(all(feature = "metrics", feature = "redis"))]
pub(super) use self::metrics::store_failures;
use super::{account::Account, clock::Clock, refusal::Refusal};

#[cfg(not(feature = "metrics"))]
pub(super) fn accounts_tracked(_change: isize) {}

#[cfg(all(not(feature = "metrics"), feature = "redis"))]
pub(super) fn store_failures(_count: u64) {}

/// One decision of the meter, as [`on_decision`](super::WriteMeterBuilder::on_decision) sees it.
#[derive(Clone, Copy, Debug)]
pub struct Decision<'a> {
    account: Option<&'a Account>,
    call: &'a Call,
    refusal: Option<&'a Refusal>,
    is_enforced: bool,
}

impl<'a> Decision<'a> {
    /// Whose call it was, or `None` for a write that came with no account.
    pub fn account(&self) -> Option<&'a Account> {
        self.account
    }

    /// The call. If its body was refused unread, it has the least that it could have cost.
    pub fn call(&self) -> &'a Call {
        self.call
    }

    /// Why it was refused, or `None` if it was admitted.
    pub fn refusal(&self) -> Option<&'a Refusal> {
        self.refusal
    }

    /// `false` in shadow mode, where a refused call goes ahead all the same.
    pub fn is_enforced(&self) -> bool {
        self.is_enforced
    }
}

pub(super) type Hook = Box<dyn Fn(&Decision<'_>) + Send + Sync>;

pub(super) struct Observer {
    hook: Option<Hook>,
    pub(super) log: RefusalLog,
    #[cfg(feature = "metrics")]
    metrics: metrics::Metrics,
    is_enforced: bool,
}

impl Observer {
    #[cfg_attr(not(feature = "metrics"), expect(unused_variables))]
    pub(super) fn new(rules: &Rules, hook: Option<Hook>, is_enforced: bool, clock: Clock) -> Self {
        Self {
            hook,
            log: RefusalLog::new(clock),
            #[cfg(feature = "metrics")]
            metrics: metrics::Metrics::new(rules, is_enforced),
            is_enforced,
        }
    }

    pub(super) fn observe(
        &self,
        account: Option<&Account>,
        route: &Route,
        call: &Call,
        refusal: Option<&Refusal>,
    ) {
        if let Some(refusal) = refusal {
            self.log.refused(account, route, refusal, self.is_enforced);
        }
        #[cfg(feature = "metrics")]
        self.metrics.count(route, call, refusal);
        if let Some(hook) = &self.hook {
            hook(&Decision { account, call, refusal, is_enforced: self.is_enforced });
        }
    }
}
