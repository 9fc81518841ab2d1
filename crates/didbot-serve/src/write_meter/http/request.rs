//! What a request's head says of it.

use axum_core::extract::Request;
use didbot_budget::{BUDGET_PATH, Call, PaidBy, Policy, Route, is_budget_path};
use http::{
    HeaderMap, HeaderName, HeaderValue, Method,
    header::{CONTENT_ENCODING, CONTENT_LENGTH, CONTENT_TYPE, TRANSFER_ENCODING},
};
use http_body::Body;
use mime::Mime;

use crate::write_meter::refusal::Cause;

/// The whole path, from before any `Router::nest` stripped its prefix.
pub(super) fn path(request: &Request) -> &str {
    #[cfg(feature = "axum")]
    if let Some(original) = request.extensions().get::<axum::extract::OriginalUri>() {
        return original.path();
    }
    request.uri().path()
}

/// The pattern of the axum route that it matched. A caller cannot make one up.
#[cfg_attr(not(feature = "axum"), expect(unused_variables))]
pub(super) fn pattern(request: &Request) -> Option<&str> {
    #[cfg(feature = "axum")]
    if let Some(matched) = request.extensions().get::<axum::extract::MatchedPath>() {
        return Some(matched.as_str());
    }
    None
}

/// The route that a request is charged as, or `None` if it is free.
#[inline]
pub(super) fn route<'a>(policy: &'a Policy, request: &Request, path: &str) -> Option<&'a Route> {
    let method = request.method().as_str();
    let route = policy
        .find_listed(method, path)
        // A layer in front may have rewritten the path since axum noted the original.
        .or_else(|| policy.find_built_in(method, request.uri().path()))
        .or_else(|| policy.find_unlisted(method, path))
        // Only an XRPC method is free for its path, and the app may not take it for one.
        .or_else(|| {
            let pattern = (!request.method().is_safe()).then(|| other_than_xrpc(request, path))?;
            policy.find_unlisted(method, pattern?)
        });
    route.filter(|route| route.payer != PaidBy::Nobody)
}

/// Whether it asks for the budget. With the built-in routes, that may also be below a prefix.
#[inline]
pub(super) fn is_for_budget(policy: &Policy, request: &Request, path: &str) -> bool {
    let is_nested = || is_budget_path(path) && other_than_xrpc(request, path).is_none();
    request.method() == Method::GET
        && (path == BUDGET_PATH || (policy.options().builtin_routes && is_nested()))
}

/// The pattern of an app's route that serves no XRPC, even if its parameters spell `xrpc/…`.
fn other_than_xrpc<'a>(request: &'a Request, path: &str) -> Option<&'a str> {
    let is_call =
        path.starts_with("/xrpc/") && matches!(*request.method(), Method::GET | Method::POST);
    let serves_xrpc =
        |pattern: &str| pattern.contains("/xrpc/") || (is_call && pattern.starts_with("/{*"));
    pattern(request).filter(|pattern| !serves_xrpc(pattern))
}

pub(super) fn is_grpc(request: &Request) -> bool {
    let content_type = request.headers().get(CONTENT_TYPE);
    content_type.is_some_and(|value| value.as_bytes().starts_with(b"application/grpc"))
}

/// How long a body says it is.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Length {
    Known(u64),
    Unknown,
    /// Its route neither limits nor charges it.
    Uncounted,
}

impl Length {
    pub(super) fn of(request: &Request, route: &Route) -> Self {
        if route.max_bytes.is_none() {
            return Self::Uncounted;
        }
        let header = || request.headers().get(CONTENT_LENGTH)?.to_str().ok()?.parse().ok();
        request.body().size_hint().exact().or_else(header).map_or(Self::Unknown, Self::Known)
    }

    /// Whether the body, or at least its start, must be read to be priced.
    pub(super) fn must_read(self, route: &Route) -> bool {
        self == Self::Unknown || route.reads_body()
    }

    /// The length of a body that is charged first, and then streamed through.
    pub(super) fn streamed(self, route: &Route) -> Option<u64> {
        match self {
            Self::Known(bytes) if !self.must_read(route) => Some(bytes),
            _ => None,
        }
    }

    /// The request's call, at the least that it can cost.
    pub(super) fn call(self, route: &Route, request: &Request) -> Call {
        let mut call = route.call(if route.scopes.is_empty() { "" } else { path(request) });
        if let Self::Known(bytes) = self {
            call.set_cost(route.ops, bytes);
        }
        call
    }
}

/// Refuses a body that the server behind might decode into something else than was priced.
pub(super) fn check_plain(headers: &HeaderMap, route: &Route) -> Result<(), Cause> {
    if route.max_bytes.is_none() && !route.reads_body() {
        return Ok(());
    }
    if headers.iter().any(is_encoding) {
        return Err(Cause::Encoded);
    }
    if route.reads_body() && !headers.get_all(CONTENT_TYPE).iter().all(is_utf8) {
        return Err(Cause::Charset);
    }
    Ok(())
}

fn is_encoding((name, list): (&HeaderName, &HeaderValue)) -> bool {
    let harmless: &[u8] = match *name {
        CONTENT_ENCODING => b"identity",
        TRANSFER_ENCODING => b"chunked",
        _ => return false,
    };
    let mut codings = list.as_bytes().split(|&byte| byte == b',').map(<[u8]>::trim_ascii);
    codings.any(|coding| !coding.is_empty() && !coding.eq_ignore_ascii_case(harmless))
}

/// Whether every mention of a charset is a parameter that says UTF-8. A mention that `mime` does
/// not understand might be understood by the server behind.
fn is_utf8(content_type: &HeaderValue) -> bool {
    let text = String::from_utf8_lossy(content_type.as_bytes()).to_ascii_lowercase();
    let utf8 = text.replace([' ', '\t'], "").parse::<Mime>().map_or(0, |mime| {
        let charsets = mime.params().filter(|(name, _)| *name == mime::CHARSET);
        charsets.filter(|(_, value)| matches!(value.as_str(), "utf-8" | "utf8")).count()
    });
    text.matches("charset").count() == utf8
}
