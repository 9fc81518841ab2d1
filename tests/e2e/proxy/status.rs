//! `/health`, and what the status page says about accounts.

use std::sync::{
    Arc,
    atomic::{AtomicBool, Ordering::Relaxed},
};

use axum::http::StatusCode;

use super::{
    journal::{BOB, NAMED_LIMITS, State, spend_some_of_everything, write},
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
    let [(signed, _), (_, signature)] = [&alices, &bobs].map(|it| it.rsplit_once('.').unwrap());
    send_often(&format!("{signed}.{signature}")).await;
    assert_health(&proxy, "tokens", "ok", true).await;
}

#[tokio::test]
#[ignore = "needs the PDS"]
async fn when_only_bad_tokens_come_the_pds_tells_whether_the_secret_is_wrong() {
    let (_pds, proxy) = Pds::behind_proxy(ADMIN, &[("ACCOUNTS", "1")]);
    let [alices, bobs] = [ALICE, BOB].map(access_token);
    let [(signed, _), (_, signature)] = [&alices, &bobs].map(|it| it.rsplit_once('.').unwrap());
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
        "<code>limits.max_blob_bytes</code> sets that size for all accounts, and is now 2 KiB.";
    for (did, path, body, words) in [
        (ALICE, UPLOAD, vec![0; 3_000].into(), blob_key),
        (BOB, UPLOAD, reqwest::Body::wrap(chunks), blob_key),
        ("did:plc:carol", APPLY, batch.into(), "max_batch_writes</code> sets that size"),
        ("did:plc:dave", APPLY, "{".into(), "malformed"),
    ] {
        assert_ne!(json_of(post(&proxy, path, did).body(body)).await.0, 200);
        let page = page(&proxy, &format!("/account?q={did}")).await;
        assert!(page.contains(words) && !page.contains("To double"), "{page}");
    }
    // Bob's upload was not read to its end, so a replay cannot tell whether it would fit.
    proxy.stop().await;
    let report = replay::report(&config);
    assert_eq!([&report["actual"]["refused"], &report["replayed"]["refused"]], [2, 2]);
}

#[tokio::test]
async fn an_accounts_page_says_why_and_until_when_and_its_lines_raise_the_budget() {
    let state = State::new().await;
    let proxy = state.serve(10, NAMED_LIMITS);
    spend_some_of_everything(&proxy).await;
    let overview = page(&proxy, "/").await;
    assert!(
        overview.contains("100% of ops") && overview.contains("<div>ops 1</div>"),
        "{overview}"
    );
    assert!(overview.contains("<strong>11 of 20 left."), "{overview}");

    let alice = page(&proxy, "/account?q=+did%3Aplc%3Aalice").await;
    assert!(alice.contains("ops: 1 time") && alice.contains("which is in 59m"), "{alice}");
    let lines = alice.split_once("<pre>").unwrap().1.split_once("</pre>").unwrap().0;
    let lines = lines.replace("&quot;", "\"");
    assert_eq!(lines, "[accounts.\"did:plc:alice\"]\nops_burst = 20\nops_per_hour = 2\n");
    assert!(proxy.reload(&(state.config(10, NAMED_LIMITS) + &lines)).await);
    assert_eq!(write(&proxy, ALICE, 1).await, [200]);

    let bob = async || page(&proxy, "/account?q=did:plc:bob").await;
    assert!(bob().await.contains("no refusal on record"));
    assert!(write(&proxy, BOB, 9).await.contains(&429));
    let bob = bob().await;
    assert!(bob.contains("[buckets.relay]\nburst = 40") && bob.contains("only if that limit"));
    assert!(page(&proxy, "/account?q=nobody.test").await.contains("No such account"));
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

    let search = format!("/account?q=%40{}", account.handle.to_uppercase());
    assert!(page(&proxy, &search).await.contains("ops: 1 time"));
    drop(pds);
    assert_health(&proxy, "pds", "down", false).await;
    assert!(page(&proxy, "/").await.contains(&account.handle));
    assert!(page(&proxy, &search).await.contains("ops: 1 time"));
}
