//! One call, as the journal keeps it.

use didbot_budget::Micros;
use didbot_serve::write_meter::{Account, Call, Outcome, Permit, Refusal, RefusalKind};
use futures_util::FutureExt;
use http::StatusCode;

#[derive(Clone, Debug, PartialEq)]
pub(crate) struct Record {
    /// When it was decided, on the journal's [`Timeline`](super::Timeline). No two have the same.
    pub(crate) at: Micros,
    /// Who pays: an account or an address.
    pub(crate) account: Account,
    /// It has its account's scopes too.
    pub(crate) call: Call,
    /// `None` if the call was admitted, or held.
    pub(crate) refusal: Option<Box<Refused>>,
    /// How long it was held before it was decided. In shadow mode, how long it would have been.
    pub(crate) held: Micros,
    /// Whether the meter charged it. It charges an upload that it cuts off, though that is refused,
    /// and in shadow mode it does not charge a call that it would have held.
    pub(crate) is_charged: bool,
    /// Whether its account was exempt. Format 1 did not tell.
    pub(crate) was_exempt: Option<bool>,
    /// The answer to a call that went through, unless it is in flight or its caller hung up.
    pub(crate) status: Option<StatusCode>,
    /// Whether the PDS turned it down in a way that costs the payer nothing.
    pub(crate) is_refunded: bool,
    /// The calls that it stands for. Only calls that cost nothing are ever merged.
    pub(crate) count: u64,
}

#[derive(Clone, Debug, PartialEq)]
pub(crate) struct Refused {
    /// The `error` of the answer, such as `RateLimitExceeded`.
    pub(crate) error: String,
    pub(crate) limit: Option<String>,
    pub(crate) wait: Option<Micros>,
    /// `false` in shadow mode, where the call went through.
    pub(crate) is_enforced: bool,
}

impl Record {
    /// One call that was admitted at once, and has no answer yet.
    pub(crate) fn new(at: Micros, account: Account, call: Call) -> Self {
        Self {
            at,
            account,
            call,
            refusal: None,
            held: 0,
            is_charged: true,
            was_exempt: Some(false),
            status: None,
            is_refunded: false,
            count: 1,
        }
    }

    pub(crate) fn refused(&self) -> Option<&Refused> {
        self.refusal.as_deref()
    }

    /// When it came to the meter.
    pub(crate) fn arrival(&self) -> Micros {
        self.at.saturating_sub(if self.is_charged { self.held } else { 0 })
    }

    /// Whether it went through, and the answer was an error.
    pub(crate) fn has_failed(&self) -> bool {
        self.is_refunded || self.status.is_some_and(|status| status.as_u16() >= 400)
    }

    /// Whether its body was refused for its size while it was being read, so that its size is unknown.
    pub(crate) fn is_cut_short(&self) -> bool {
        let is_too_large =
            |refused: &Refused| refused.error == RefusalKind::PayloadTooLarge.as_str();
        self.call.bytes() == 0 && self.refused().is_some_and(is_too_large)
    }

    /// How it ended, by the layer's rule. A call with no answer stays charged in every limit.
    pub(crate) fn outcome(&self) -> Option<Outcome> {
        let is_cut_off = self.is_charged && self.refusal.is_some();
        let is_failure = is_cut_off || self.status?.is_client_error();
        Some(if is_failure { Outcome::Failure } else { Outcome::Success })
    }

    /// Ends `permit` as the layer ended this call's own. It must be from a meter in memory.
    pub(crate) fn finish(&self, permit: Permit) {
        if self.is_refunded {
            permit.refund().now_or_never();
        } else if let Some(outcome) = self.outcome() {
            permit.finish(outcome).now_or_never();
        }
    }

    /// Its memory, counted in ordinary records. A batch can name hundreds of collections.
    pub(super) fn weight(&self) -> usize {
        let scopes = self.call.scopes().map(|(_, value)| value.len());
        let collections = self.call.collections().map(|(name, _)| 32 + name.len());
        1 + scopes.chain(collections).sum::<usize>() / 256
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
        }
    }

    /// The limit that had the call wait, or else the error. It is the `limit` label of the metrics.
    pub(crate) fn reason(&self) -> &str {
        self.wait.and(self.limit.as_deref()).unwrap_or(&self.error)
    }
}
