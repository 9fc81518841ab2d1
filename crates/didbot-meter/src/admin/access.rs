//! Keeps other sites' web pages out. The listener has no password, and an operator's browser can
//! reach it through a tunnel while it runs their scripts.

use std::{net::IpAddr, sync::Arc};

use axum::{
    extract::{Request, State},
    middleware::Next,
    response::{IntoResponse, Response},
};
use http::{
    HeaderValue, StatusCode,
    header::{CACHE_CONTROL, CONTENT_SECURITY_POLICY, HOST, X_CONTENT_TYPE_OPTIONS},
    uri::Authority,
};

use super::state::Admin;

const POLICY: &str = "default-src 'none'; script-src 'self'; connect-src 'self'; \
                      style-src 'unsafe-inline'; img-src data:; base-uri 'none'; \
                      form-action 'self'; frame-ancestors 'none'";

/// A site can point its own name at this listener, and the browser then lets its scripts read the
/// answers. That is DNS rebinding. The request still has the site's name as its `Host`.
pub(super) async fn require_known_host(
    State(admin): State<Arc<Admin>>,
    request: Request,
    next: Next,
) -> Response {
    let host = request.headers().get(HOST).and_then(|host| host.to_str().ok());
    if is_known(host.unwrap_or_default(), &admin.current().config.proxy.admin_hosts) {
        return next.run(request).await;
    }
    let advice = "This page answers only to localhost, to an IP address, or to a name in \
                  proxy.admin_hosts.\n";
    (StatusCode::FORBIDDEN, advice).into_response()
}

fn is_known(host: &str, listed: &[String]) -> bool {
    let Some(name) = name_of(host) else { return false };
    let is_address = name.trim_matches(['[', ']']).parse::<IpAddr>().is_ok();
    is_address
        || name == "localhost"
        || listed.iter().any(|own| name_of(own).as_ref() == Some(&name))
}

/// The name alone, in lower case, with no port and no final dot.
fn name_of(host: &str) -> Option<String> {
    let authority: Authority = host.parse().ok().filter(|_| !host.contains('@'))?;
    Some(authority.host().trim_end_matches('.').to_ascii_lowercase())
}

pub(super) async fn add_headers(mut response: Response) -> Response {
    let headers = response.headers_mut();
    headers.insert(CACHE_CONTROL, HeaderValue::from_static("no-store"));
    headers.insert(CONTENT_SECURITY_POLICY, HeaderValue::from_static(POLICY));
    headers.insert(X_CONTENT_TYPE_OPTIONS, HeaderValue::from_static("nosniff"));
    response
}

#[test]
fn only_localhost_an_address_or_a_listed_name_is_known() {
    let listed = ["Meter.Example.com".to_owned()];
    for host in ["localhost", "LOCALHOST.:9", "10.0.0.1:3002", "[::1]:3002", "meter.example.com:1"]
    {
        assert!(is_known(host, &listed), "{host}");
    }
    for host in ["", "a.test", "localhost.a.test", "127.0.0.1.a.test", "a.test@localhost"] {
        assert!(!is_known(host, &listed), "{host}");
    }
    assert!(!is_known("x.meter.example.com", &listed));
}
