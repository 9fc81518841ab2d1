//! The PDS's answers that are refunded: it did not accept the token, or its own limit refused.
//!
//! Any other error stays charged, since the PDS did work for a signed-in account. A write to
//! another account's repo, for one, also gets 401, and must not be free.

use std::{mem, time::Duration};

use axum_core::body::Body;
use didbot_serve::write_meter::Refund;
use futures_util::{StreamExt, stream};
use http::{Response, StatusCode};
use http_body_util::{BodyExt, BodyStream, StreamBody};
use serde_json::Value;
use tokio::time::timeout;

/// The errors that are refunded are far shorter, and too short for the PDS to compress.
const MAX_ERROR_BYTES: usize = 1024;
const READ_TIMEOUT: Duration = Duration::from_secs(5);

pub(super) async fn mark_if_due(response: &mut Response<Body>) {
    if is_due(response).await {
        response.extensions_mut().insert(Refund);
    }
}

async fn is_due(response: &mut Response<Body>) -> bool {
    match response.status() {
        StatusCode::TOO_MANY_REQUESTS => true,
        StatusCode::BAD_REQUEST | StatusCode::UNAUTHORIZED => {
            let start = Box::pin(peek(response.body_mut())).await;
            let json: Value = serde_json::from_slice(&start).unwrap_or_default();
            json["error"].as_str().is_some_and(is_about_token)
        }
        _ => false,
    }
}

fn is_about_token(error: &str) -> bool {
    let of_session = matches!(error, "ExpiredToken" | "InvalidToken");
    let of_oauth = matches!(error, "use_dpop_nonce" | "invalid_token" | "invalid_dpop_proof");
    let of_service = error == "JwtExpired" || error.starts_with("BadJwt");
    of_session || of_oauth || of_service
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
