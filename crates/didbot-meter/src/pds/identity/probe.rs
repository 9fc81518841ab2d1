//! Asks the PDS whether it has our secret, for when no good token has shown that lately.
//!
//! We send it a token that names no account and expired in 1970. The PDS checks the signature first,
//! so it says `ExpiredToken` if the secret is its own, and `InvalidToken` if not.

use axum_core::body::Body;
use base64::{Engine, prelude::BASE64_URL_SAFE_NO_PAD as BASE64};
use http::{Request, header::AUTHORIZATION, request::Builder};
use serde_json::{Value, json};

use super::access::Secret;
use crate::pds::upstream::{Upstream, read_json};

pub(super) async fn is_secret_of_pds(secret: &Secret, upstream: &Upstream) -> bool {
    let server = ask(Request::get("/xrpc/com.atproto.server.describeServer"), upstream).await;
    let parts =
        [json!({ "typ": "at+jwt", "alg": "HS256" }), json!({ "aud": server["did"], "exp": 1 })];
    let signed = parts.map(|part| BASE64.encode(part.to_string())).join(".");
    let token = format!("Bearer {signed}.{}", BASE64.encode(secret.sign(&signed)));
    let session = Request::get("/xrpc/com.atproto.server.getSession").header(AUTHORIZATION, token);
    ask(session, upstream).await["error"] == "ExpiredToken"
}

/// The answer's JSON, or null if there is none.
async fn ask(request: Builder, upstream: &Upstream) -> Value {
    let request = request.body(Body::empty()).expect("its path and its header are plain text");
    let answer = async { read_json(upstream.send(request).await?).await };
    answer.await.unwrap_or_default()
}
