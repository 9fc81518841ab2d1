//! Relays a request to the PDS and its answer back, and tells which answers are refunded.

use std::{mem, time::Duration};

use axum_core::body::Body;
use didbot_budget::{BUILT_IN_ROUTES, Route};
use didbot_serve::write_meter::Refund;
use futures_util::{StreamExt, stream};
use http::{Request, Response, StatusCode, Version, header::UPGRADE};
use http_body_util::{BodyExt, BodyStream, StreamBody};
use serde_json::Value;
use tokio::time::timeout;

use super::head;
use crate::pds::{Client, Failure};

/// The errors that are refunded are far shorter, and too short for the PDS to compress.
const MAX_ERROR_BYTES: usize = 1024;
const READ_TIMEOUT: Duration = Duration::from_secs(5);

/// Marks a response as the PDS's own.
#[derive(Clone, Copy)]
pub(super) struct Relayed;

/// A 101 keeps the PDS's end of the WebSocket in its extensions, for the caller's connection.
pub(super) async fn forward(upstream: &Client, request: Request<Body>) -> Response<Body> {
    let is_websocket = request.headers().contains_key(UPGRADE);
    let mut response = match upstream.send(request).await {
        Ok(response) => response.map(Body::new),
        Err(failure) => return failed(failure),
    };

    if response.status() != StatusCode::SWITCHING_PROTOCOLS {
        head::remove_hop_by_hop(response.headers_mut());
    } else if !is_websocket {
        return failed(Failure::broken("it switched protocols unasked"));
    }
    *response.version_mut() = Version::HTTP_11;
    response.extensions_mut().insert(Relayed);
    response
}

pub(super) fn failed(failure: Failure) -> Response<Body> {
    let is_unsent = matches!(failure, Failure::Unreachable(_) | Failure::HungUp);
    let mut response = failure.into_response();
    if is_unsent {
        response.extensions_mut().insert(Refund);
    }
    response
}

/// Whether the PDS turned down the token that an account sent to `route`, and so did no work.
///
/// Any other error stays charged. A write to another account's repo, for one, also gets 401.
pub(super) async fn is_about_token(response: &mut Response<Body>, route: &Route) -> bool {
    if !matches!(response.status(), StatusCode::BAD_REQUEST | StatusCode::UNAUTHORIZED) {
        return false;
    }
    let start = Box::pin(peek(response.body_mut())).await;
    let json: Value = serde_json::from_slice(&start).unwrap_or_default();
    match json["error"].as_str().unwrap_or_default() {
        // Other methods, such as `updateEmail`, also say these of a wrong emailed code.
        "ExpiredToken" | "InvalidToken" => BUILT_IN_ROUTES.contains(&&*route.name),
        "use_dpop_nonce" | "invalid_token" | "invalid_dpop_proof" | "JwtExpired" => true,
        error => error.starts_with("BadJwt"),
    }
}

/// Reads the start of a body, and leaves the body as it was.
async fn peek(body: &mut Body) -> Vec<u8> {
    let (mut start, mut frames) = (Vec::new(), Vec::new());
    let read = async {
        while start.len() <= MAX_ERROR_BYTES
            && let Some(frame) = body.frame().await
        {
            let data = frame.as_ref().ok().and_then(|frame| frame.data_ref()).cloned();
            frames.push(frame);
            let Some(data) = data else { break };
            start.extend_from_slice(&data);
        }
    };
    timeout(READ_TIMEOUT, read).await.ok();

    let rest = BodyStream::new(mem::take(body));
    *body = Body::new(StreamBody::new(stream::iter(frames).chain(rest)));
    start
}
