//! `/health`, and what the status page says about accounts.

use std::sync::{
    Arc,
    atomic::{AtomicBool, Ordering::Relaxed},
};

use axum::{Json, extract::RawQuery, http::StatusCode};
use serde_json::json;

use super::{
    journal::{BOB, State, write},
    *,
};
use crate::harness::{pds::Pds, program::free_port};

pub const ADMIN: &str = "proxy.admin_listen = '127.0.0.1:0'";

pub async fn page(proxy: &Program, path: &str) -> String {
    let response = client().get(format!("{}{path}", proxy.admin_url)).send().await.unwrap();
    assert_eq!(response.status(), 200, "{path}");
    response.text().await.unwrap()
}

pub async fn health(proxy: &Program) -> Value {
    serde_json::from_str(&page(proxy, "/health").await).unwrap()
}

async fn assert_health(proxy: &Program, check: &str, state: &str, is_ok: bool) {
    let health = health(proxy).await;
    assert_eq!([&health[check], &health["status"]], [state, if is_ok { "ok" } else { "degraded" }]);
    let gauge = format!("didbot_proxy_healthy{{check=\"{check}\"}} {}\n", u8::from(is_ok));
    assert!(page(proxy, "/metrics").await.contains(&gauge), "{gauge}");
    assert_eq!(page(proxy, "/").await.contains("It is working"), is_ok);
    let strict = client().get(format!("{}/health/strict", proxy.admin_url));
    assert_eq!(json_of(strict).await.0, if is_ok { 200 } else { 503 });
}

#[tokio::test]
async fn health_follows_the_pds() {
    let absent = Program::serve(ADMIN, &format!("http://127.0.0.1:{}", free_port()));
    assert_health(&absent, "pds", "down", false).await;

    let is_well = Arc::new(AtomicBool::new(false));
    let answer = {
        let is_well = is_well.clone();
        async move || {
            if is_well.load(Relaxed) { StatusCode::OK } else { StatusCode::SERVICE_UNAVAILABLE }
        }
    };
    let proxy = in_front_of(Router::new().fallback(answer), ADMIN).await;
    assert_health(&proxy, "pds", "down", false).await;
    is_well.store(true, Relaxed);
    assert_health(&proxy, "pds", "up", true).await;
}

#[tokio::test]
async fn a_wrong_secret_shows_in_health_but_forged_tokens_beside_good_ones_do_not() {
    let secret = tempfile::NamedTempFile::new().unwrap();
    std::fs::write(&secret, "wrong").unwrap();
    let proxy =
        in_front_of(echo(), &format!("{ADMIN}\nproxy.jwt_secret_file = {:?}", secret.path())).await;
    let send_often = async |token: &str| {
        for _ in 0..20 {
            let request = client().post(format!("{}{CREATE}", proxy.url)).bearer_auth(token);
            assert_eq!(json_of(request).await.0, 400);
        }
    };
    send_often("not.a.token").await;
    assert_health(&proxy, "tokens", "untested", true).await;
    send_often(&access_token(ALICE)).await;
    assert_health(&proxy, "tokens", "failing", false).await;

    assert!(proxy.reload(ADMIN).await);
    assert_eq!(write(&proxy, ALICE, 1).await, [200]);
    let [alices, bobs] = [ALICE, BOB].map(access_token);
    let [(signed, _), (_, signature)] =
        [&alices, &bobs].map(|token| token.rsplit_once('.').unwrap());
    send_often(&format!("{signed}.{signature}")).await;
    assert_health(&proxy, "tokens", "ok", true).await;
}

#[tokio::test]
#[ignore = "needs the PDS"]
async fn when_only_bad_tokens_come_the_pds_tells_whether_the_secret_is_wrong() {
    let (_pds, proxy) = Pds::behind_proxy(ADMIN, &[("ACCOUNTS", "1")]);
    let [alices, bobs] = [ALICE, BOB].map(access_token);
    let [(signed, _), (_, signature)] =
        [&alices, &bobs].map(|token| token.rsplit_once('.').unwrap());
    let send_bad_tokens = async || {
        for _ in 0..5 {
            let request = client().post(format!("{}{CREATE}", proxy.url));
            assert_eq!(json_of(request.bearer_auth(format!("{signed}.{signature}"))).await.0, 400);
        }
    };
    send_bad_tokens().await;
    assert_health(&proxy, "tokens", "ok", true).await;

    let secret = tempfile::NamedTempFile::new().unwrap();
    std::fs::write(&secret, "wrong").unwrap();
    assert!(proxy.reload(&format!("{ADMIN}\nproxy.jwt_secret_file = {:?}", secret.path())).await);
    send_bad_tokens().await;
    assert_health(&proxy, "tokens", "failing", false).await;
}

#[tokio::test]
async fn a_request_too_large_for_its_route_is_explained_by_its_key_and_not_by_a_budget() {
    let state = State::new().await;
    let config = state.config(10, "limits.max_blob_bytes = 2_048");
    let proxy = Program::serve(&config, &state.upstream);
    let chunk = http_body::Frame::data(bytes::Bytes::from(vec![0; 3_000]));
    let chunks = http_body_util::StreamBody::new(futures_util::stream::iter([Ok::<
        _,
        std::io::Error,
    >(chunk)]));
    let batch = r#"{"writes": [{}, {}, {}, {}]}"#;
    let blob_key =
        "<code>limits.max_blob_bytes</code> sets that size for all accounts, and is 2 KiB.";
    for (did, path, body, words) in [
        (ALICE, UPLOAD, vec![0; 3_000].into(), blob_key),
        (BOB, UPLOAD, reqwest::Body::wrap(chunks), blob_key),
        ("did:plc:carol", APPLY, batch.into(), "max_batch_writes</code> sets that size"),
        ("did:plc:dave", APPLY, "{".into(), "malformed"),
    ] {
        assert_ne!(json_of(post(&proxy, path, did).body(body)).await.0, 200);
        let page = page(&proxy, &format!("/account?q={did}")).await;
        assert!(page.contains(words) && !page.contains("--exempt"), "{page}");
    }
    // Bob's upload was not read to its end, so a replay cannot tell whether it would fit.
    proxy.stop().await;
    let report = replay::report(&config);
    assert_eq!([&report["actual"]["refused"], &report["replayed"]["refused"]], [2, 2]);
}

#[tokio::test]
async fn health_is_degraded_when_a_shared_bucket_refuses_a_light_user_but_not_a_heavy_one() {
    let relay = "buckets.relay = { shared = true, unit = 'calls', per_day = 1, burst = 20 }";
    let proxy = in_front_of(echo(), &frozen(99, &format!("{ADMIN}\n{relay}"))).await;
    assert_eq!(write(&proxy, ALICE, 20).await.last(), Some(&429));
    assert_health(&proxy, "shared", "ok", true).await;

    for user in 0..20 {
        write(&proxy, &format!("did:plc:{user}"), 1).await;
    }
    assert_health(&proxy, "shared", "refusing", false).await;
}

#[tokio::test]
async fn health_is_degraded_when_the_pds_has_more_active_accounts_than_the_relay_takes() {
    let list = async |RawQuery(query): RawQuery| match query.unwrap().contains("cursor") {
        false => Json(json!({ "repos": vec![json!({ "active": true }); 1_000], "cursor": "1::a" })),
        true => Json(json!({ "repos": [{ "active": false }, {}], "cursor": "2::b" })),
    };
    let pds = echo().route("/xrpc/com.atproto.sync.listRepos", get(list));
    let proxy = in_front_of(pds, &format!("{ADMIN}\nproxy.relay_accounts = 1_000")).await;
    until("they are counted", async || health(&proxy).await["accounts"] != "unknown").await;
    assert_health(&proxy, "accounts", "over", false).await;
    assert!(page(&proxy, "/metrics").await.contains("didbot_proxy_active_accounts 1001\n"));

    assert!(proxy.reload(&format!("{ADMIN}\nproxy.relay_accounts = 1_001")).await);
    assert_health(&proxy, "accounts", "ok", true).await;
}

#[tokio::test]
async fn a_failed_reloads_reason_is_on_the_page_but_not_in_health_which_answers_to_any_name() {
    let proxy = in_front_of(echo(), ADMIN).await;
    assert!(!proxy.reload(&format!("{ADMIN}\naccounts.'{ALICE}'.ops_per_hour = 0")).await);
    assert_health(&proxy, "config", "stale", false).await;
    assert!(page(&proxy, "/").await.contains(ALICE));
    assert!(!page(&proxy, "/health").await.contains(ALICE));
}

#[tokio::test]
#[ignore = "needs the PDS"]
async fn handles_come_from_the_pds_and_outlast_it() {
    let state = State::new().await;
    let (pds, proxy) = Pds::behind_proxy(&state.config(3, ""), &[("ACCOUNTS", "1")]);
    let account = pds.accounts[0].clone();
    for status in [200, 200, 200, 429] {
        let upload =
            client().post(format!("{}{UPLOAD}", proxy.url)).bearer_auth(&account.access_jwt);
        assert_eq!(
            json_of(upload.header("content-type", "text/plain").body("blob")).await.0,
            status
        );
    }
    state.until_it_has("handles", 1).await;
    assert_eq!(
        replay::report(&state.config(3, ""))["refused_accounts"][0]["handle"],
        account.handle
    );
    assert_health(&proxy, "pds", "up", true).await;
    // This one starts when the account exists, and has never seen it.
    let newcomer = Program::serve(ADMIN, &pds.url);
    let is_counted = async || page(&newcomer, "/metrics").await.contains("active_accounts 1\n");
    until("the PDS lists its account", is_counted).await;
    let (label, _) = account.handle.split_once('.').unwrap();
    assert!(page(&newcomer, &format!("/account?q={label}")).await.contains(&account.did));
    let cut_off = format!("/account?q={}", &account.did[..account.did.len() - 1]);
    assert!(page(&newcomer, &cut_off).await.contains("No such account"));

    let search = format!("/account?q=%40{}", account.handle.to_uppercase());
    assert!(page(&proxy, &search).await.contains("ops: 1 time"));
    drop(pds);
    assert_health(&proxy, "pds", "down", false).await;
    assert!(page(&proxy, "/").await.contains(&account.handle));
    assert!(page(&proxy, &search).await.contains("ops: 1 time"));
}
