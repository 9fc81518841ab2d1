//! Relays a request to the PDS and its answer back.

use axum_core::body::Body;
use didbot_serve::write_meter::Refund;
use http::{Request, Response, StatusCode, Version, header::UPGRADE};

use super::head;
use crate::pds::{Client, Failure};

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
