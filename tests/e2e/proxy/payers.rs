//! Requests that an address pays for, or nobody, and writes that no route lists.

use axum::{
    Json,
    http::{HeaderMap, StatusCode},
};
use serde_json::json;

use super::*;
use crate::harness::pds::Pds;

const LOGIN: &str = "/xrpc/com.atproto.server.createSession";
const PAGE: &str = "/@atproto/oauth-provider/~api/sign-in";
const CONFIG: &str = "
    writes = { ops_per_hour = 1, bytes_per_hour = 1, ops_burst = 10 }
    limits.max_batch_writes = 3
    routes.login = { path = '/xrpc/com.atproto.server.createSession', payer = 'address' }
    routes.page = { path = '/@atproto/oauth-provider/~api/sign-in', payer = 'address' }
    routes.either = { path = '/either', payer = 'account_or_address' }
    routes.free = { path = '/free', payer = 'nobody' }
    windows.tries = { routes = ['login', 'page', 'either', 'free'], limit = 2, period = '1d' }
";

/// A request as a front passes it on.
fn from(address: &str, proxy: &Program, path: &str) -> RequestBuilder {
    client().post(format!("{}{path}", proxy.url)).header("x-forwarded-for", address).body("{}")
}

async fn thrice(request: RequestBuilder) -> [u16; 3] {
    let send = async || request.try_clone().unwrap().send().await.unwrap().status().as_u16();
    [send().await, send().await, send().await]
}

#[tokio::test]
async fn the_address_that_the_front_saw_pays_whatever_else_a_caller_sends() {
    let proxy = in_front_of(echo(), CONFIG).await;
    assert_eq!(thrice(from("192.0.2.1", &proxy, LOGIN)).await, [200, 200, 429]);
    assert_eq!(thrice(from("192.0.2.9, 192.0.2.1", &proxy, LOGIN)).await, [429; 3]);
    let signed_in = from("192.0.2.1", &proxy, LOGIN).bearer_auth(access_token(ALICE));
    assert_eq!(thrice(signed_in).await, [429; 3]);
    assert_eq!(thrice(from("192.0.2.2", &proxy, LOGIN)).await, [200, 200, 429]);
    assert_eq!(spent(&proxy, ALICE).await, (0, 0));
}

#[tokio::test]
async fn a_peer_that_is_not_trusted_pays_itself() {
    let config = format!("{CONFIG}addresses.trusted_proxies = ['10.0.0.0/8']");
    let proxy = in_front_of(echo(), &config).await;
    assert_eq!(thrice(from("192.0.2.1", &proxy, LOGIN)).await, [200, 200, 429]);
    assert_eq!(thrice(from("192.0.2.2", &proxy, LOGIN)).await, [429; 3]);
}

#[tokio::test]
async fn an_address_pays_in_place_of_an_account_only_without_a_verified_token() {
    let proxy = in_front_of(echo(), CONFIG).await;
    let either = |token: String| from("192.0.2.1", &proxy, "/either").bearer_auth(token);
    assert_eq!(thrice(either(access_token(ALICE) + "A")).await, [200, 200, 429]);
    assert_eq!(spent(&proxy, ALICE).await.0, 0);
    assert_eq!(thrice(either(access_token(ALICE))).await, [200, 200, 429]);
    assert_eq!(spent(&proxy, ALICE).await.0, 2);
    assert_eq!(thrice(from("192.0.2.1", &proxy, "/free")).await, [200; 3]);
}

#[tokio::test]
async fn an_unlisted_write_is_charged_to_its_account_and_never_needs_one() {
    let proxy = in_front_of(echo(), CONFIG).await;
    let token_request = || from("192.0.2.1", &proxy, "/oauth/token");
    assert_eq!(thrice(token_request()).await, [200; 3]);
    assert_eq!(thrice(token_request().basic_auth("app", Some("secret"))).await, [200; 3]);
    assert_eq!(thrice(post(&proxy, "/xrpc/com.example.other", ALICE)).await, [200; 3]);
    assert_eq!(thrice(post(&proxy, "/other", ALICE).body("{}")).await, [200; 3]);
    assert_eq!(spent(&proxy, ALICE).await, (3, 6));

    assert!(
        proxy.reload(&format!("{CONFIG}addresses = {{}}\nplans.anonymous.ops_burst = 2")).await
    );
    assert_eq!(thrice(token_request()).await, [200, 200, 429]);
}

#[tokio::test]
async fn the_bypass_key_goes_with_no_request_that_an_address_could_pay_for() {
    let has_key = async |headers: HeaderMap| Json(headers.contains_key("x-ratelimit-bypass"));
    let mut command = Program::command();
    command.env("BYPASS", "b1a5");
    let config = format!("{CONFIG}proxy.bypass_key_env = 'BYPASS'");
    let proxy =
        Program::serve_with(command, &config, &stand_in(Router::new().fallback(has_key)).await);

    assert_eq!(json_of(post(&proxy, CREATE, ALICE)).await, (200, json!(true)));
    for path in [LOGIN, "/either", "/free", "/other"] {
        assert_eq!(json_of(post(&proxy, path, ALICE)).await, (200, json!(false)), "{path}");
        assert_eq!(json_of(from("192.0.2.1", &proxy, path)).await, (200, json!(false)), "{path}");
    }
}

#[tokio::test]
async fn an_error_about_a_token_refunds_nothing_to_an_address() {
    let reject = async || (StatusCode::UNAUTHORIZED, Json(json!({ "error": "BadJwt" })));
    let proxy = in_front_of(Router::new().fallback(reject), CONFIG).await;
    assert_eq!(thrice(from("192.0.2.1", &proxy, LOGIN)).await, [401, 401, 429]);
}

#[tokio::test]
async fn a_compressed_body_with_no_account_is_decoded_only_if_it_is_small() {
    let proxy = in_front_of(echo(), CONFIG).await;
    let login =
        |body| from("192.0.2.1", &proxy, LOGIN).header("content-encoding", "gzip").body(body);
    assert_eq!(json_of(login(wire::encode("gzip", b"[1]"))).await, (200, json!([1])));
    assert_eq!(json_of(login(wire::encode("gzip", b" ").repeat(5_000))).await.0, 400);
}

/// Those pages show only errors in OAuth's form, and only with this exact content type.
#[tokio::test]
async fn the_account_pages_get_a_refusal_in_their_own_form() {
    let proxy = in_front_of(echo(), CONFIG).await;
    thrice(from("192.0.2.1", &proxy, PAGE)).await;
    let refusal = from("192.0.2.1", &proxy, PAGE).send().await.unwrap();
    assert_eq!(refusal.status(), 429);
    assert_eq!(refusal.headers()["content-type"], "application/json");
    assert!(refusal.headers().contains_key("retry-after"));
    let error: Value = refusal.json().await.unwrap();
    assert_eq!(error["error"], "access_denied");
    assert!(error["error_description"].as_str().unwrap().contains("tries"), "{error}");
}

#[tokio::test]
#[ignore = "needs the PDS"]
async fn each_spelling_of_a_login_that_the_pds_takes_is_charged() {
    let (pds, proxy) = Pds::behind_proxy(CONFIG, &[("ACCOUNTS", "1")]);
    let account = &pds.accounts[0];
    let login = json!({ "identifier": account.handle, "password": account.password }).to_string();
    let spellings = [
        (LOGIN.replace("xrpc", "XRPC"), "identity"),
        (LOGIN.to_lowercase(), "identity"),
        (format!("{LOGIN}/"), "identity"),
        (format!("{LOGIN}?a#b"), "identity"),
        (format!("http://pds{LOGIN}"), "identity"),
        (LOGIN.into(), "gzip"),
        (LOGIN.into(), "deflate"),
        (LOGIN.into(), "br"),
    ];
    for (number, (target, encoding)) in spellings.into_iter().enumerate() {
        let body = wire::encode(encoding, login.as_bytes());
        let head = format!(
            "POST {target} HTTP/1.1\r\nhost: pds\r\nx-forwarded-for: 192.0.2.{number}\r\n\
             content-type: application/json\r\ncontent-encoding: {encoding}\r\n\
             content-length: {}\r\n\r\n",
            body.len()
        );
        for expected in [200, 200, 429] {
            let status =
                wire::status(wire::send(&proxy.url, &[head.as_bytes(), &body]).await).await;
            assert_eq!(status, Some(expected), "{target} {encoding}");
        }
    }
}

#[tokio::test]
#[ignore = "needs the PDS"]
async fn a_wrong_emailed_code_stays_charged() {
    const UPDATE: &str = "/xrpc/com.atproto.server.updateEmail";
    let config = format!("{CONFIG}routes.updateEmail.path = '{UPDATE}'");
    let (pds, proxy) = Pds::behind_proxy(&config, &[("ACCOUNTS", "1")]);
    let account = &pds.accounts[0];
    let update = json!({ "email": "new@example.com", "token": "AAAAA-AAAAA" });
    let (status, answer) = json_of(call(&proxy.url, UPDATE, account, &update)).await;
    assert_eq!((status, &answer["error"]), (400, &json!("InvalidToken")), "{answer}");
    assert_eq!(spent(&proxy, &account.did).await.0, 1);
}

#[tokio::test]
async fn a_sign_up_that_fails_is_given_back_though_its_caller_has_left() {
    let (arrived, may_answer) =
        (tokio::sync::watch::Sender::new(0), tokio::sync::watch::Sender::new(false));
    let reject = {
        let (arrived, mut may_answer) = (arrived.clone(), may_answer.subscribe());
        async move |_unread: axum::body::Body| {
            arrived.send_modify(|count| *count += 1);
            may_answer.wait_for(|may_answer| *may_answer).await.unwrap();
            http::StatusCode::BAD_REQUEST
        }
    };
    let config = "routes.sign_up = { path = '/sign-up', payer = 'address' }
        buckets.sign_ups = { shared = true, unit = 'calls', routes = ['sign_up'], per_day = 1, burst = 40 }";
    let proxy = in_front_of(Router::new().fallback(reject), &frozen(10, config)).await;
    let left = async || {
        let request =
            client().get(format!("{}/xrpc/_budget", proxy.url)).bearer_auth(access_token(ALICE));
        json_of(request).await.1["buckets"]["sign_ups"]["remaining"].as_u64()
    };

    let head = b"POST /sign-up HTTP/1.1\r\nhost: pds\r\ncontent-length: 2\r\n\r\n";
    let callers =
        [wire::send(&proxy.url, &[head, b"{}"]).await, wire::send(&proxy.url, &[head, b"{"]).await];
    arrived.subscribe().wait_for(|count| *count == 2).await.unwrap();
    assert_eq!(left().await, Some(38));
    drop(callers);
    until("the broken one is given back", async || left().await == Some(39)).await;
    may_answer.send_replace(true);
    until("the rejected one is given back", async || left().await == Some(40)).await;
}
