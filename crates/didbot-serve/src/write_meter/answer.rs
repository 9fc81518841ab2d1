//! The one place where refusals and budgets become HTTP.

use std::{
    fmt::Write,
    time::{SystemTime, UNIX_EPOCH},
};

use axum_core::response::Response;
use compact_str::CompactString;
use didbot_budget::{
    Budget,
    internal::{Micros, SECOND},
};
use http::{
    HeaderMap, HeaderName, HeaderValue, StatusCode,
    header::{ACCESS_CONTROL_EXPOSE_HEADERS, CACHE_CONTROL, CONTENT_TYPE, ORIGIN, RETRY_AFTER},
};
use serde::Serialize;

use super::{Refusal, RefusalKind, WriteMeter, permit::OpsLeft, refusal::Cause};

const RETRY_AFTER_MS: HeaderName = HeaderName::from_static("retry-after-ms");
const NAME: HeaderName = HeaderName::from_static("ratelimit-name");
const LIMIT: HeaderName = HeaderName::from_static("ratelimit-limit");
const REMAINING: HeaderName = HeaderName::from_static("ratelimit-remaining");
const RESET: HeaderName = HeaderName::from_static("ratelimit-reset");
const POLICY: HeaderName = HeaderName::from_static("ratelimit-policy");

/// Which headers one request's response gets.
#[derive(Clone, Copy)]
pub(super) struct Style {
    is_atproto: bool,
    /// A browser hides from its scripts the headers that are not exposed.
    is_cross_origin: bool,
}

/// The four headers that AT Protocol clients read.
#[derive(Clone, Copy)]
pub(super) struct RateLimit {
    limit: u64,
    remaining: u64,
    reset: u64,
    window: u64,
}

impl RateLimit {
    fn new(limit: u64, remaining: u64, reset_in: Micros, span: Micros) -> Self {
        let now = SystemTime::now().duration_since(UNIX_EPOCH).unwrap_or_default();
        let reset = reset_in.saturating_add(now.as_micros() as Micros).div_ceil(SECOND);
        Self { limit, remaining, reset, window: span.div_ceil(SECOND) }
    }
}

impl Style {
    #[inline]
    pub(super) fn new(meter: &WriteMeter, request: &HeaderMap) -> Self {
        let is_cross_origin = request.contains_key(ORIGIN);
        Self { is_atproto: meter.0.has_atproto_headers, is_cross_origin }
    }

    /// The headers for an ops bucket, if this style has them.
    #[inline]
    pub(super) fn of_ops(self, ops: impl FnOnce() -> Option<OpsLeft>) -> Option<RateLimit> {
        let OpsLeft { rate, lack } = self.is_atproto.then(ops)??;
        let span = rate.time_for(rate.scaled(rate.burst));
        Some(RateLimit::new(rate.burst, rate.remaining(lack), rate.time_for(lack), span))
    }

    /// Adds `ours` to a handler's response, unless that has a tighter limit to tell.
    #[inline]
    pub(super) fn add_to_admitted(self, response: &mut Response, ours: Option<RateLimit>) {
        let Some(ours) = ours else { return };
        let theirs = response.headers().get(REMAINING);
        let theirs = theirs.and_then(|value| value.to_str().ok()?.parse::<u64>().ok());
        let is_tighter = theirs.is_some_and(|theirs| theirs < ours.remaining);
        if !is_tighter && response.status() != StatusCode::TOO_MANY_REQUESTS {
            self.add(response.headers_mut(), ours);
        }
    }

    fn add(
        self,
        headers: &mut HeaderMap,
        RateLimit { limit, remaining, reset, window }: RateLimit,
    ) {
        let mut policy = CompactString::new(itoa::Buffer::new().format(limit));
        headers.insert(LIMIT, text(&policy));
        headers.insert(REMAINING, number(remaining));
        headers.insert(RESET, number(reset));
        policy.push_str(";w=");
        policy.push_str(itoa::Buffer::new().format(window));
        headers.insert(POLICY, text(&policy));
        self.expose(
            headers,
            "RateLimit-Limit, RateLimit-Remaining, RateLimit-Reset, RateLimit-Policy",
        );
    }

    fn expose(self, headers: &mut HeaderMap, names: &'static str) {
        if self.is_cross_origin {
            headers.append(ACCESS_CONTROL_EXPOSE_HEADERS, HeaderValue::from_static(names));
        }
    }
}

pub(super) fn refusal(refusal: &Refusal, style: Style) -> Response {
    // Some clients raise their typed error only if these are the only fields.
    #[derive(Serialize)]
    struct XrpcError<'a> {
        error: &'static str,
        message: &'a str,
    }

    let mut message = String::with_capacity(128);
    write!(message, "{refusal}").expect("a string takes any text");
    let mut response = json(&XrpcError { error: refusal.kind().as_str(), message: &message });
    *response.status_mut() = match refusal.kind() {
        RefusalKind::RateLimitExceeded => StatusCode::TOO_MANY_REQUESTS,
        RefusalKind::InvalidRequest => StatusCode::BAD_REQUEST,
        RefusalKind::AuthMissing => StatusCode::UNAUTHORIZED,
        RefusalKind::RequestTimeout => StatusCode::REQUEST_TIMEOUT,
        RefusalKind::PayloadTooLarge => StatusCode::PAYLOAD_TOO_LARGE,
        RefusalKind::UnsupportedMediaType => StatusCode::UNSUPPORTED_MEDIA_TYPE,
        RefusalKind::ServiceUnavailable => StatusCode::SERVICE_UNAVAILABLE,
    };
    let headers = response.headers_mut();
    if let Some(wait) = refusal.wait() {
        headers.insert(RETRY_AFTER, number((wait.as_millis() as u64).div_ceil(1_000)));
        style.expose(headers, "Retry-After");
    }
    if let Cause::Over(over) = &refusal.0 {
        headers.insert(RETRY_AFTER_MS, number(over.wait_ms()));
        headers.insert(NAME, text(&over.name));
        style.expose(headers, "Retry-After-Ms, RateLimit-Name");
        if style.is_atproto {
            style.add(headers, RateLimit::new(over.size, over.left, over.wait, over.span));
        }
    }
    response
}

pub(super) fn budget(budget: &Budget) -> Response {
    let mut response = json(budget);
    response.headers_mut().insert(CACHE_CONTROL, HeaderValue::from_static("no-store"));
    response
}

fn json(value: &impl Serialize) -> Response {
    let body = serde_json::to_vec(value).expect("its maps have text keys");
    let mut response = Response::new(body.into());
    response.headers_mut().reserve(12);
    response.headers_mut().insert(CONTENT_TYPE, HeaderValue::from_static("application/json"));
    response
}

/// Allocates once, where `HeaderValue::from` does twice.
fn number(number: u64) -> HeaderValue {
    text(itoa::Buffer::new().format(number))
}

fn text(text: &str) -> HeaderValue {
    HeaderValue::from_str(text).expect("digits, or a name that startup checked")
}
