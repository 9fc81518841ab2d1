//! The one place where refusals and budgets become HTTP.

use std::{
    fmt::Write,
    time::{SystemTime, UNIX_EPOCH},
};

use axum_core::response::Response;
use compact_str::CompactString;
use didbot_budget::{Budget, Micros, SECOND};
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

/// Which headers one request's response gets.
#[derive(Clone, Copy)]
pub(super) struct HeaderStyle {
    is_atproto: bool,
    /// A browser hides from its scripts the headers that are not exposed.
    is_cross_origin: bool,
}

impl HeaderStyle {
    pub(super) fn new(active: &Active, request: &HeaderMap) -> Self {
        let is_atproto = active.is_enforced() && active.config.meter.headers == Headers::Atproto;
        Self { is_atproto, is_cross_origin: request.contains_key(ORIGIN) }
    }

    /// Tells the tightest limit in a handler's response, unless that has a tighter one to tell.
    pub(super) fn add_to_admitted(self, response: &mut Response, quota: Option<Quota>) {
        let Some(Quota { name, size, remaining, reset_in, span }) =
            quota.filter(|_| self.is_atproto)
        else {
            return;
        };
        let theirs = response.headers().get(REMAINING);
        let theirs = theirs.and_then(|value| value.to_str().ok()?.parse::<u64>().ok());
        let is_tighter = theirs.is_some_and(|theirs| theirs < remaining);
        if !is_tighter && !is_limited(response) {
            response.headers_mut().insert(NAME, text(&name));
            self.add_rate_limit(response.headers_mut(), size, remaining, reset_in, span);
        }
    }

    /// Adds the four headers that AT Protocol clients read.
    fn add_rate_limit(
        self,
        headers: &mut HeaderMap,
        limit: u64,
        remaining: u64,
        reset_in: Micros,
        span: Micros,
    ) {
        let now = SystemTime::now().duration_since(UNIX_EPOCH).unwrap_or_default();
        let reset = reset_in.saturating_add(now.as_micros() as Micros).div_ceil(SECOND);
        let mut policy = CompactString::new(itoa::Buffer::new().format(limit));
        headers.insert(LIMIT, text(&policy));
        headers.insert(REMAINING, number(remaining));
        headers.insert(RESET, number(reset));
        policy.push_str(";w=");
        policy.push_str(itoa::Buffer::new().format(span.div_ceil(SECOND)));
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
    if let Cause::Exceeded(exceeded) = &refusal.0 {
        headers.insert(RETRY_AFTER_MS, number(exceeded.wait_ms()));
        headers.insert(NAME, text(&exceeded.name));
        style.expose(headers, "Retry-After-Ms, RateLimit-Name");
        if style.is_atproto {
            let Exceeded { size, left, wait, span, .. } = *exceeded;
            style.add_rate_limit(headers, size, left, wait, span);
        }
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
