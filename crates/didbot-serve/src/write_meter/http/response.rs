//! The one place where refusals and budgets become HTTP.

use std::{
    fmt::Write,
    time::{SystemTime, UNIX_EPOCH},
};

use axum_core::response::Response;
use compact_str::CompactString;
use didbot_budget::{Budget, Micros, SECOND, Unit};
use http::{
    HeaderMap, HeaderName, HeaderValue, StatusCode,
    header::{ACCESS_CONTROL_EXPOSE_HEADERS, CACHE_CONTROL, CONTENT_TYPE, ORIGIN, RETRY_AFTER},
};
use serde::Serialize;

use crate::write_meter::{
    config::Headers,
    decide::Active,
    refusal::{Cause, Exceeded, Refusal, RefusalKind},
    store::Quota,
};

const RETRY_AFTER_MS: HeaderName = HeaderName::from_static("retry-after-ms");
const NAME: HeaderName = HeaderName::from_static("ratelimit-name");
const LIMIT: HeaderName = HeaderName::from_static("ratelimit-limit");
const REMAINING: HeaderName = HeaderName::from_static("ratelimit-remaining");
const RESET: HeaderName = HeaderName::from_static("ratelimit-reset");
const POLICY: HeaderName = HeaderName::from_static("ratelimit-policy");
const IETF: HeaderName = HeaderName::from_static("ratelimit");

/// A limit as headers tell it. Bytes are told in calls of this one's size.
struct Told<'a> {
    name: &'a str,
    limit: u64,
    remaining: u64,
    reset_in: Micros,
    span: Micros,
}

impl<'a> Told<'a> {
    /// What remains is 0 once it is too little for another call like this one.
    fn after(quota: &'a Quota) -> Self {
        let Quota { ref name, unit, amount, size, left, reset_in, span } = *quota;
        let (limit, remaining) = match unit {
            Unit::Bytes => (size / amount.max(1), left / amount.max(1)),
            Unit::Ops | Unit::Calls => (size, if left < amount { 0 } else { left }),
        };
        Self { name, limit, remaining, reset_in, span }
    }

    fn refusing(exceeded: &'a Exceeded) -> Self {
        let Exceeded { ref name, unit, cost, size, left, wait, span, .. } = *exceeded;
        let (limit, remaining) = match unit {
            Unit::Bytes => (size / cost.max(1), 0),
            Unit::Ops | Unit::Calls => (size, left),
        };
        Self { name, limit, remaining, reset_in: wait, span }
    }
}

/// Which headers one request's response gets.
#[derive(Clone, Copy)]
pub(super) struct HeaderStyle {
    headers: Headers,
    /// A browser hides from its scripts the headers that are not exposed.
    is_cross_origin: bool,
}

impl HeaderStyle {
    pub(super) fn new(active: &Active, request: &HeaderMap) -> Self {
        let headers = if active.is_enforced() { active.headers } else { Headers::None };
        Self { headers, is_cross_origin: request.contains_key(ORIGIN) }
    }

    pub(super) fn tells_limits(self) -> bool {
        self.headers != Headers::None
    }

    /// Tells the tightest limit in a handler's response, unless that has a tighter one to tell.
    pub(super) fn add_to_admitted(self, response: &mut Response, quota: &Quota) {
        if !self.tells_limits() || is_limited(response) {
            return;
        }
        let (told, headers) = (Told::after(quota), response.headers_mut());
        if headers.keys().any(|name| name.as_str().starts_with(IETF.as_str())) {
            if remaining_in(headers).is_some_and(|theirs| theirs < told.remaining) {
                return;
            }
            // Both styles have a `RateLimit-Policy`, so theirs cannot stay beside ours.
            for name in [LIMIT, REMAINING, RESET, IETF] {
                headers.remove(name);
            }
        }
        self.add_name(headers, told.name);
        self.add_limit(headers, &told);
    }

    fn add_name(self, headers: &mut HeaderMap, name: &str) {
        headers.insert(NAME, text(name));
        self.expose(headers, "RateLimit-Name");
    }

    fn add_limit(self, headers: &mut HeaderMap, told: &Told<'_>) {
        let Told { name, limit, remaining, reset_in, span } = *told;
        match self.headers {
            Headers::Atproto => {
                let now = SystemTime::now().duration_since(UNIX_EPOCH).unwrap_or_default();
                let reset = reset_in.saturating_add(now.as_micros() as Micros).div_ceil(SECOND);
                let mut policy = CompactString::new(itoa::Buffer::new().format(limit));
                headers.insert(LIMIT, text(&policy));
                headers.insert(REMAINING, number(remaining));
                headers.insert(RESET, number(reset));
                policy.push_str(";w=");
                policy.push_str(itoa::Buffer::new().format(span.div_ceil(SECOND)));
                headers.insert(POLICY, text(&policy));
                let names =
                    "RateLimit-Limit, RateLimit-Remaining, RateLimit-Reset, RateLimit-Policy";
                self.expose(headers, names);
            }
            Headers::Ietf10 => {
                // A structured field's integer has at most 15 digits.
                let [limit, remaining] = [limit, remaining].map(|n| n.min(999_999_999_999_999));
                let [reset_in, span] = [reset_in, span].map(|time| time.div_ceil(SECOND));
                headers.insert(IETF, text(&format!("\"{name}\";r={remaining};t={reset_in}")));
                headers.insert(POLICY, text(&format!("\"{name}\";q={limit};w={span}")));
                self.expose(headers, "RateLimit, RateLimit-Policy");
            }
            Headers::None => {}
        }
    }

    fn expose(self, headers: &mut HeaderMap, names: &'static str) {
        if self.is_cross_origin {
            headers.append(ACCESS_CONTROL_EXPOSE_HEADERS, HeaderValue::from_static(names));
        }
    }
}

/// The least that a handler's own headers say remains, in either style.
fn remaining_in(headers: &HeaderMap) -> Option<u64> {
    let lines = |name| headers.get_all(name).into_iter().filter_map(|line| line.to_str().ok());
    let parameters = lines(IETF).flat_map(|line| line.split([',', ';']));
    let ietf = parameters.filter_map(|parameter| parameter.trim().strip_prefix("r="));
    lines(REMAINING).chain(ietf).filter_map(|number| number.parse().ok()).min()
}

/// Whether a handler, or a meter further in, has refused the request for its rate.
fn is_limited(response: &Response) -> bool {
    let refusal = response.extensions().get::<Refusal>();
    refusal.map_or(response.status(), Refusal::status) == StatusCode::TOO_MANY_REQUESTS
}

impl Refusal {
    /// The HTTP status that suits it. [`RefusalKind`] lists them.
    pub fn status(&self) -> StatusCode {
        match self.kind() {
            RefusalKind::RateLimitExceeded => StatusCode::TOO_MANY_REQUESTS,
            RefusalKind::InvalidRequest => StatusCode::BAD_REQUEST,
            RefusalKind::AuthMissing => StatusCode::UNAUTHORIZED,
            RefusalKind::Forbidden => StatusCode::FORBIDDEN,
            RefusalKind::RequestTimeout => StatusCode::REQUEST_TIMEOUT,
            RefusalKind::PayloadTooLarge => StatusCode::PAYLOAD_TOO_LARGE,
            RefusalKind::UnsupportedMediaType => StatusCode::UNSUPPORTED_MEDIA_TYPE,
            RefusalKind::InternalServerError => StatusCode::INTERNAL_SERVER_ERROR,
            RefusalKind::ServiceUnavailable => StatusCode::SERVICE_UNAVAILABLE,
        }
    }
}

/// Makes the status and the body of a refusal.
pub(super) type OnRefusal = dyn Fn(&Refusal) -> Response + Send + Sync;

fn xrpc_error(refusal: &Refusal) -> Response {
    // Some clients raise their typed error only if these are the only fields.
    #[derive(Serialize)]
    struct XrpcError<'a> {
        error: &'static str,
        message: &'a str,
    }

    let mut message = String::with_capacity(128);
    write!(message, "{refusal}").expect("a string takes any text");
    let mut response = json(&XrpcError { error: refusal.kind().as_str(), message: &message });
    *response.status_mut() = refusal.status();
    response
}

pub(super) fn refusal(
    refusal: Refusal,
    style: HeaderStyle,
    on_refusal: Option<&OnRefusal>,
) -> Response {
    let mut response = on_refusal.unwrap_or(&xrpc_error)(&refusal);
    let headers = response.headers_mut();
    if let Some(wait) = refusal.wait() {
        headers.insert(RETRY_AFTER, number((wait.as_millis() as u64).div_ceil(1_000)));
        style.expose(headers, "Retry-After");
    }
    match &refusal.0 {
        Cause::Exceeded(exceeded) => {
            headers.insert(RETRY_AFTER_MS, number(exceeded.wait_ms()));
            style.expose(headers, "Retry-After-Ms");
            style.add_name(headers, &exceeded.name);
            style.add_limit(headers, &Told::refusing(exceeded));
        }
        Cause::Closed { name } => style.add_name(headers, name),
        _ => {}
    }
    response.extensions_mut().insert(refusal);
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
