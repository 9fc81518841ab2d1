//! Service tokens whose issuers are made up.

use std::sync::{Arc, Mutex};

use axum::{
    extract::RawQuery,
    http::{StatusCode, Uri},
};
use base64::{Engine, prelude::BASE64_URL_SAFE_NO_PAD as BASE64};
use futures_util::{StreamExt, stream};
use serde_json::json;

use super::*;
use crate::harness::pds::Pds;

/// Sends an upload with a token for each issuer, `at_once` at a time. Each must be rejected.
async fn claim(proxy: &Program, issuers: impl Iterator<Item = String>, at_once: usize) {
    let client = &client();
    let upload = async |issuer| {
        let claims =
            json!({ "iss": issuer, "exp": u32::MAX, "lxm": "com.atproto.repo.uploadBlob" });
        let parts =
            [r#"{"alg":"ES256K"}"#, &claims.to_string(), "none"].map(|part| BASE64.encode(part));
        let request = client.post(format!("{}{UPLOAD}", proxy.url)).bearer_auth(parts.join("."));
        assert_eq!(json_of(request).await.1["error"], "BadJwtSignature");
    };
    stream::iter(issuers).for_each_concurrent(at_once, upload).await;
}

fn made_up(count: usize) -> impl Iterator<Item = String> {
    (0..count).map(|n| format!("did:plc:madeup{n}"))
}

#[tokio::test]
async fn eight_hundred_made_up_issuers_cost_the_pds_few_requests_and_a_hosted_one_is_looked_up() {
    for at_once in [1, 100] {
        let asked = Arc::new(Mutex::new(Vec::new()));
        let log = Arc::clone(&asked);
        // It hosts 2,500 accounts, and a cursor is the number of those that were listed.
        let app = Router::new().fallback(async move |uri: Uri, RawQuery(query): RawQuery| {
            log.lock().unwrap().push(uri.to_string());
            if !uri.path().ends_with("listRepos") {
                return (StatusCode::BAD_REQUEST, String::new());
            }
            let from =
                query.unwrap().split_once("cursor=").map_or(0, |parts| parts.1.parse().unwrap());
            let to = (from + 1_000).min(2_500);
            let repos =
                Vec::from_iter((from..to).map(|n| json!({ "did": format!("did:plc:{n}") })));
            let cursor = (from < to).then(|| to.to_string());
            (StatusCode::OK, json!({ "repos": repos, "cursor": cursor }).to_string())
        });
        let proxy = in_front_of(app, "").await;

        claim(&proxy, made_up(800).chain(["did:plc:2499".into()]), at_once).await;
        let asked = asked.lock().unwrap();
        println!("{at_once} at once: {} requests", asked.len());
        assert!(asked.len() <= 200, "{}", asked.len());
        assert!(asked.iter().any(|target| target.ends_with("describeRepo?repo=did%3Aplc%3A2499")));
    }
}

#[tokio::test]
#[ignore = "needs the PDS"]
async fn a_real_accounts_service_token_works_after_a_flood_of_made_up_ones() {
    let (pds, proxy) = Pds::behind_proxy(&frozen(10, ""), &[]);
    claim(&proxy, made_up(800), 16).await;
    let genuine = &pds.run_script("service-token.mjs", &[])["genuine"];
    assert_eq!(genuine, &json!({ "answer": "200", "spent": [1, 5] }));
}
