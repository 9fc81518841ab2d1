//! Who is charged, for what, and when it is given back.

use std::sync::{
    Arc,
    atomic::{AtomicUsize, Ordering},
};

use axum::{extract::RawQuery, http::StatusCode};
use base64::{Engine, prelude::BASE64_URL_SAFE_NO_PAD as BASE64};
use futures_util::future::join_all;
use serde_json::json;

use super::*;
use crate::harness::pds::Pds;

#[tokio::test]
async fn a_write_is_refunded_exactly_when_the_pds_wrote_nothing_for_its_token_or_its_limits() {
    let app = Router::new().fallback(async |RawQuery(status): RawQuery, body: String| {
        (status.unwrap().parse::<StatusCode>().unwrap(), body)
    });
    let proxy = in_front_of(app, &frozen(10, "")).await;
    let long = format!("Invalid{}", "Token".repeat(50_000));
    let cases = [
        (401, "use_dpop_nonce", 0),
        (401, "AuthenticationRequired", 1),
        (429, "RateLimitExceeded", 0),
        (400, "ExpiredToken", 0),
        (400, "InvalidToken", 0),
        (400, "InvalidRequest", 1),
        (400, &long, 1),
        (403, "InvalidToken", 1),
        (500, "InternalServerError", 1),
        (502, "UpstreamFailure", 1),
        (200, "ExpiredToken", 1),
    ];
    for (n, (status, error, ops)) in cases.into_iter().enumerate() {
        let did = format!("did:plc:{n}");
        let answer = json!({ "error": error, "message": "not \"ExpiredToken\"" });
        let request = post(&proxy, &format!("{CREATE}?{status}"), &did).json(&answer);
        assert_eq!(json_of(request).await, (status, answer));
        assert_eq!(spent(&proxy, &did).await.0, ops, "case {n}");
    }
}

#[tokio::test]
async fn a_compressed_write_is_charged_and_forwarded_decoded() {
    let proxy = in_front_of(echo(), &frozen(10, "")).await;
    let batch = json!({ "writes": [{}, { "text": "a".repeat(100_000) }] });
    let plain = batch.to_string();
    for encoding in ["gzip", "X-GZip", "deflate", "br", "identity"] {
        let did = format!("did:plc:{encoding}");
        let request = post(&proxy, APPLY, &did).header("content-encoding", encoding);
        let answer = json_of(request.body(wire::encode(encoding, plain.as_bytes()))).await;
        assert_eq!(answer, (200, batch.clone()), "{encoding}");
        assert_eq!(spent(&proxy, &did).await, (2, plain.len() as u64));
    }
}

#[tokio::test]
async fn a_write_that_cannot_be_decoded_is_refused_and_spends_nothing() {
    let proxy = in_front_of(echo(), &frozen(10, "")).await;
    let gzip = wire::encode("gzip", b"{}");
    for (encoding, body, status) in [
        ("gzip", b"plain".to_vec(), 400),
        ("gzip", gzip[..gzip.len() - 4].to_vec(), 400),
        ("br", wire::BROTLI_GIANT[..3].to_vec(), 400),
        ("zstd", gzip.clone(), 415),
        ("gzip, gzip", wire::encode("gzip", &gzip), 415),
    ] {
        let request = post(&proxy, CREATE, ALICE).header("content-encoding", encoding);
        assert_eq!(json_of(request.body(body)).await.0, status, "{encoding}");
    }
    assert_eq!(spent(&proxy, ALICE).await, (0, 0));
}

#[tokio::test]
async fn the_stock_budget_has_room_for_a_post_after_the_largest_video() {
    let app = Router::new().fallback(async |body: axum::body::Body| {
        axum::body::to_bytes(body, usize::MAX).await.unwrap().len().to_string()
    });
    let proxy = in_front_of(app, &stock_config("")).await;
    let upload = |len: usize| json_of(post(&proxy, UPLOAD, ALICE).body(vec![0; len]));
    assert_eq!(upload((50 << 20) + 1).await.0, 413);
    assert_eq!(upload(50 << 20).await, (200, json!(50 << 20)));
    assert_eq!(json_of(post(&proxy, CREATE, ALICE).body(vec![0; 1_000_000])).await.0, 200);
    assert_eq!(upload(50 << 20).await.0, 429);
}

#[tokio::test]
async fn the_budget_is_told_to_anyone_but_what_remains_only_to_its_account() {
    let proxy = in_front_of(echo(), &stock_config("")).await;
    let ask = || client().get(format!("{}/xrpc/_budget", proxy.url));

    let response = ask().send().await.unwrap();
    assert_eq!(response.headers()["access-control-allow-origin"], "*");
    assert_eq!(
        response.json::<Value>().await.unwrap()["ops"],
        json!({"perHour": 3600, "burst": 1000})
    );
    let (_, own) = json_of(ask().bearer_auth(access_token(ALICE))).await;
    assert_eq!(own["bytes"]["remaining"], BYTES_BURST);
    assert_eq!(json_of(ask().bearer_auth("forged")).await.1["error"], "InvalidToken");
}

#[tokio::test]
async fn forged_service_tokens_share_one_look_up_of_the_key_and_a_failed_one_is_not_kept() {
    let fetches = Arc::new(AtomicUsize::new(0));
    let count = Arc::clone(&fetches);
    let app = Router::new().fallback(async move || match count.fetch_add(1, Ordering::SeqCst) {
        0 => StatusCode::TOO_MANY_REQUESTS,
        _ => StatusCode::BAD_REQUEST,
    });
    let proxy = in_front_of(app, &frozen(10, "")).await;
    let claims = json!({ "iss": ALICE, "exp": u32::MAX, "lxm": "com.atproto.repo.uploadBlob" });
    let parts =
        [r#"{"alg":"ES256K"}"#, &claims.to_string(), "signature"].map(|part| BASE64.encode(part));
    let upload =
        || json_of(client().post(format!("{}{UPLOAD}", proxy.url)).bearer_auth(parts.join(".")));

    assert_eq!(upload().await.0, 502);
    for (status, answer) in join_all((0..20).map(|_| upload())).await {
        assert_eq!((status, answer["error"].as_str()), (401, Some("BadJwtSignature")));
    }
    assert_eq!(fetches.load(Ordering::SeqCst), 2);
    assert_eq!(spent(&proxy, ALICE).await, (0, 0));
}

#[tokio::test]
#[ignore = "needs the PDS"]
async fn a_write_to_anothers_repo_and_an_app_password_are_paid_for() {
    let (pds, proxy) = Pds::behind_proxy(&frozen(4, ""), &[]);
    let [alice, bob] = &pds.accounts[..] else { panic!() };
    let to_bobs_repo = || json_of(call(&proxy.url, CREATE, alice, &note(bob, "")));
    assert_eq!(to_bobs_repo().await.1["error"], "AuthenticationRequired");

    let name = json!({ "name": "n".repeat(150_000) });
    let password = call(&proxy.url, "/xrpc/com.atproto.server.createAppPassword", bob, &name);
    assert_eq!(json_of(password).await.0, 200);
    assert_eq!(spent(&proxy, &bob.did).await, (1, name.to_string().len() as u64));

    let leave = call(&proxy.url, "/xrpc/com.atproto.server.deactivateAccount", bob, &json!({}));
    assert_eq!(leave.send().await.unwrap().status(), 200);
    for _ in 0..3 {
        assert_eq!(to_bobs_repo().await.1["error"], "AccountDeactivated");
    }
    assert_eq!(to_bobs_repo().await.0, 429);
}
