use std::{fmt, sync::Arc, time::Duration};

use compact_str::CompactString;
use didbot_budget::{Micros, Oversize, SECOND, Unit, name};

/// Told where nobody can know when a call in flight will end.
const UNKNOWN_WAIT: Micros = SECOND / 10;

/// Told with a 503, as nobody knows when the store will be back or memory will be free.
const UNAVAILABLE_WAIT: Duration = Duration::from_secs(1);

/// Why a call was not admitted. It did nothing, and spent nothing of any bucket or window.
///
/// The one exception is an upload that is [cut off](super::Decision::is_cut_off) on its way.
///
/// ```
/// # use didbot_serve::write_meter::*;
/// # #[tokio::main(flavor = "current_thread")]
/// # async fn main() -> Result<(), Box<dyn std::error::Error>> {
/// # let meter = WriteMeter::builder(&Config::default()).clock(ManualClock::new()).build()?;
/// # let account = "did:plc:abc".parse()?;
/// let _all = meter.charge(&account, &Call::new("import").with_ops(1_000)).await?;
/// let refusal = meter.charge(&account, &Call::new("send")).await.unwrap_err();
/// assert_eq!(refusal.kind(), RefusalKind::RateLimitExceeded);
/// assert_eq!(refusal.limit(), Some("ops"));
/// assert_eq!(refusal.wait(), Some(std::time::Duration::from_secs(1)));
/// # Ok(()) }
/// ```
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[error(transparent)]
pub struct Refusal(pub(super) Cause);

#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
pub(super) enum Cause {
    #[error(transparent)]
    Exceeded(Exceeded),
    #[error(transparent)]
    Oversize(Oversize),
    #[error("the call is {amount} {unit}, and the limit `{name}` never admits more than {size}")]
    LargerThanLimit { name: Arc<str>, unit: Unit, amount: u64, size: u64 },
    #[error("the limit `{name}` is closed to this account, and no wait will open it")]
    Closed { name: Arc<str> },
    #[error("the batch has {writes} writes, and the most that can be admitted is {max}")]
    TooManyWrites { writes: u64, max: u64 },
    #[error("{0}")]
    Uncountable(String),
    #[error("the body broke off, or could not be decoded")]
    BrokenBody,
    #[error("the body did not arrive within {0:?}")]
    SlowBody(Duration),
    #[error("the body is encoded; send it without a Content-Encoding")]
    Encoded,
    #[error("the meter must read this body, so send it as UTF-8")]
    Charset,
    #[error("a write needs an authenticated account")]
    NoAccount,
    #[error(
        "the server does not tell the meter its callers' addresses; with axum, serve \
         `app.into_make_service_with_connect_info::<SocketAddr>()`"
    )]
    NoAddress,
    #[error("the server holds too many large bodies; retry in {} ms", UNAVAILABLE_WAIT.as_millis())]
    BuffersFull,
    #[cfg_attr(not(feature = "redis"), expect(dead_code))]
    #[error("the store that keeps the budgets is down; retry in {} ms", UNAVAILABLE_WAIT.as_millis())]
    Unavailable,
}

/// The kinds of [`Refusal`], each named as the `error` of its HTTP answer.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum RefusalKind {
    /// 429: over a bucket, a window, the in-flight cap or `max_scopes`.
    RateLimitExceeded,
    /// 400: a body that cannot be counted or broke off, a batch with too many writes, or a call
    /// with more ops than one of its limits ever admits.
    InvalidRequest,
    /// 401: a write with no account.
    AuthMissing,
    /// 403: a call that spends a limit whose figure is 0 for its account.
    Forbidden,
    /// 408: `body_timeout` passed before the body had all come.
    RequestTimeout,
    /// 413: a call that is over its route's limit, or larger than a full bucket.
    PayloadTooLarge,
    /// 415: an encoded body, or one that must be read and states a charset other than UTF-8.
    UnsupportedMediaType,
    /// 500: an address must pay, and the server has not put the peer's into the request.
    InternalServerError,
    /// 503: the shared store is down and `on_failure` is `"refuse"`, or the bodies in memory have
    /// reached `max_buffered_bytes`.
    ServiceUnavailable,
}

impl RefusalKind {
    /// Its name, such as `"RateLimitExceeded"`.
    pub fn as_str(self) -> &'static str {
        match self {
            Self::RateLimitExceeded => "RateLimitExceeded",
            Self::InvalidRequest => "InvalidRequest",
            Self::AuthMissing => "AuthMissing",
            Self::Forbidden => "Forbidden",
            Self::RequestTimeout => "RequestTimeout",
            Self::PayloadTooLarge => "PayloadTooLarge",
            Self::UnsupportedMediaType => "UnsupportedMediaType",
            Self::InternalServerError => "InternalServerError",
            Self::ServiceUnavailable => "ServiceUnavailable",
        }
    }
}

impl Refusal {
    /// What kind of refusal it is.
    pub fn kind(&self) -> RefusalKind {
        match self.0 {
            Cause::Exceeded(_) => RefusalKind::RateLimitExceeded,
            Cause::Oversize(_) | Cause::LargerThanLimit { unit: Unit::Bytes, .. } => {
                RefusalKind::PayloadTooLarge
            }
            Cause::LargerThanLimit { .. }
            | Cause::TooManyWrites { .. }
            | Cause::Uncountable(_)
            | Cause::BrokenBody => RefusalKind::InvalidRequest,
            Cause::Closed { .. } => RefusalKind::Forbidden,
            Cause::SlowBody(_) => RefusalKind::RequestTimeout,
            Cause::Encoded | Cause::Charset => RefusalKind::UnsupportedMediaType,
            Cause::NoAccount => RefusalKind::AuthMissing,
            Cause::NoAddress => RefusalKind::InternalServerError,
            Cause::BuffersFull | Cause::Unavailable => RefusalKind::ServiceUnavailable,
        }
    }

    /// The limit that refused: `ops`, `bytes`, `calls`, `in_flight`, `scopes`, or the name of a
    /// bucket or a window. Of several, it is the one with the longest wait. A call that is too
    /// large for any wait, or whose limit is closed, names it too. A call that is otherwise at fault names none.
    pub fn limit(&self) -> Option<&str> {
        match &self.0 {
            Cause::Exceeded(exceeded) => Some(&exceeded.name),
            Cause::Oversize(oversize) => Some(oversize.unit.as_str()),
            Cause::LargerThanLimit { name, .. } | Cause::Closed { name } => Some(name),
            _ => None,
        }
    }

    /// When the same call will be admitted, rounded up to a whole millisecond, or `None` if
    /// waiting cannot help.
    ///
    /// It is only a hint for `in_flight` and `scopes`, for a body that was refused before its end, and
    /// for a 503. An upload that was cut off is told the wait for the largest body of its route. For
    /// a shared bucket it holds if nobody else writes meanwhile.
    pub fn wait(&self) -> Option<Duration> {
        match &self.0 {
            Cause::Exceeded(exceeded) => Some(Duration::from_millis(exceeded.wait_ms())),
            Cause::BuffersFull | Cause::Unavailable => Some(UNAVAILABLE_WAIT),
            _ => None,
        }
    }
}

/// A limit that cannot pay for a call now, but will.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
pub(super) struct Exceeded {
    pub(super) name: CompactString,
    pub(super) unit: Unit,
    pub(super) is_shared: bool,
    pub(super) wait: Micros,
    pub(super) cost: u64,
    pub(super) left: u64,
    /// Its burst, or the most in one period.
    pub(super) size: u64,
    /// The time that it takes to recover from having nothing left.
    pub(super) span: Micros,
}

impl fmt::Display for Exceeded {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self { name, cost, left, size, .. } = self;
        if self.is_shared {
            write!(
                f,
                "rate limit `{name}` exceeded: it is the host's, and all accounts share it; this \
                 call costs {cost}, and this account may take {left} now"
            )?;
        } else {
            write!(
                f,
                "rate limit `{name}` exceeded: this call costs {cost}, and {left} of {size} are left"
            )?;
        }
        write!(f, "; retry in {} ms", self.wait_ms())
    }
}

impl Exceeded {
    /// For a limit that has no room for one more call.
    pub(super) fn full(name: &'static str, size: u64, wait: Micros) -> Self {
        let name = CompactString::const_new(name);
        Self { name, unit: Unit::Calls, is_shared: false, wait, cost: 1, left: 0, size, span: wait }
    }

    pub(super) fn in_flight(cap: u64) -> Self {
        Self::full(name::IN_FLIGHT, cap, UNKNOWN_WAIT)
    }

    /// `idle_at` is `Micros::MAX` if every value has a call in flight.
    pub(super) fn scopes(max: usize, idle_at: Micros, now: Micros) -> Self {
        let wait = if idle_at == Micros::MAX { UNKNOWN_WAIT } else { idle_at - now };
        Self::full(name::SCOPES, max as u64, wait)
    }

    /// Whether its wait is true enough to hold a call for. Nobody knows when a call in flight will end.
    pub(super) fn can_be_held(&self) -> bool {
        ![name::IN_FLIGHT, name::SCOPES].contains(&&*self.name)
    }

    /// The one with the longer wait; of equals, `self`.
    pub(super) fn or_longer(self, other: Option<Self>) -> Self {
        other.filter(|other| other.wait > self.wait).unwrap_or(self)
    }

    /// The one with the longest wait; of equals, the first.
    pub(super) fn longest(all: impl IntoIterator<Item = Self>) -> Option<Self> {
        all.into_iter().reduce(|longest, next| longest.or_longer(Some(next)))
    }

    pub(super) fn wait_ms(&self) -> u64 {
        self.wait.div_ceil(1_000)
    }
}
