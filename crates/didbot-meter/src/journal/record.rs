//! One call, as the journal keeps it.

use didbot_budget::Micros;
use didbot_serve::write_meter::{Account, Call, Permit, Refusal, RefusalKind, WriteMeter};
use futures_util::FutureExt;
use parking_lot::Mutex;

#[derive(Clone, Debug, PartialEq)]
pub(crate) struct Record {
    /// On the journal's [`Timeline`](super::Timeline). No two records have the same.
    pub(crate) at: Micros,
    pub(crate) account: Account,
    /// It has its account's scopes too.
    pub(crate) call: Call,
    pub(crate) outcome: Outcome,
}

#[derive(Clone, Debug, PartialEq)]
pub(crate) enum Outcome {
    Admitted,
    /// Admitted, and then turned down by the PDS.
    Refunded,
    Refused(Box<Refused>),
}

#[derive(Clone, Debug, PartialEq)]
pub(crate) struct Refused {
    /// The `error` of the answer, such as `RateLimitExceeded`.
    pub(crate) error: String,
    pub(crate) limit: Option<String>,
    pub(crate) wait: Option<Micros>,
    /// `false` in shadow mode, where the call went through.
    pub(crate) is_enforced: bool,
    /// The calls that the record stands for. It is 1 except in a flood.
    pub(crate) count: u64,
}

impl Record {
    pub(crate) fn refused(&self) -> Option<&Refused> {
        match &self.outcome {
            Outcome::Refused(refused) => Some(refused),
            Outcome::Admitted | Outcome::Refunded => None,
        }
    }

    /// Whether its body was refused for its size while it was being read, so that its size is unknown.
    pub(crate) fn is_cut_short(&self) -> bool {
        let is_too_large = |it: &Refused| it.error == RefusalKind::PayloadTooLarge.as_str();
        self.call.bytes() == 0 && self.refused().is_some_and(is_too_large)
    }

    /// Its memory, counted in ordinary records. A batch can name hundreds of collections.
    pub(super) fn weight(&self) -> usize {
        let scopes = self.call.scopes().map(|(_, value)| value.len());
        let collections = self.call.collections().map(|(name, _)| 32 + name.len());
        1 + scopes.chain(collections).sum::<usize>() / 512
    }

    /// The calls that it stands for.
    pub(crate) fn count(&self) -> u64 {
        self.refused().map_or(1, |refused| refused.count)
    }
}

impl Refused {
    /// The refusal's message is left out, because it can quote the body.
    pub(crate) fn new(refusal: &Refusal, is_enforced: bool) -> Self {
        Self {
            error: refusal.kind().as_str().into(),
            limit: refusal.limit().map(Into::into),
            wait: refusal.wait().map(|wait| wait.as_micros().try_into().unwrap_or(Micros::MAX)),
            is_enforced,
            count: 1,
        }
    }

    /// The limit that had the call wait, or else the error. It is the `limit` label of the metrics.
    pub(crate) fn reason(&self) -> &str {
        self.wait.and(self.limit.as_deref()).unwrap_or(&self.error)
    }
}

/// An admitted call of this process, which can be refunded until the PDS has answered it.
pub(crate) struct Charge {
    pub(crate) record: Record,
    state: Mutex<State>,
}

enum State {
    /// It holds a permit from each meter that the charge was copied to.
    InFlight(Vec<Permit>),
    Kept,
    Refunded,
}

impl Charge {
    pub(super) fn new(record: Record) -> Self {
        Self { record, state: Mutex::new(State::InFlight(Vec::new())) }
    }

    /// Charges a meter other than the one that admitted the call. A later refund reaches it too.
    pub(crate) fn copy_to(&self, meter: &WriteMeter) {
        let charge = || meter.restore(&self.record.account, &self.record.call);
        match &mut *self.state.lock() {
            State::InFlight(permits) => permits.push(charge()),
            State::Kept => drop(charge()),
            State::Refunded => {}
        }
    }

    pub(crate) fn finish(&self, is_refunded: bool) {
        let mut state = self.state.lock();
        if let (State::InFlight(permits), true) = (&mut *state, is_refunded) {
            for permit in permits.drain(..) {
                // A meter in memory has nothing to wait for.
                permit.refund().now_or_never();
            }
        }
        *state = if is_refunded { State::Refunded } else { State::Kept };
    }

    /// `None` while the call is in flight.
    pub(super) fn is_refunded(&self) -> Option<bool> {
        match *self.state.lock() {
            State::InFlight(_) => None,
            State::Kept => Some(false),
            State::Refunded => Some(true),
        }
    }
}
