//! `didbot-meter`, run as a program: in front of a stand-in, and in front of the real PDS.

mod account;
mod admin;
mod alerts;
mod browser;
mod bypass;
pub mod check;
mod clients;
mod events;
#[cfg(target_os = "linux")]
mod faults;
mod follows;
mod fronts;
mod hold;
mod init;
mod issuers;
mod journal;
mod lifecycle;
mod log_size;
mod metrics;
mod payers;
mod relay;
mod reload;
mod replay;
mod scripts;
mod shared_bucket;
mod spellings;
pub mod status;
mod stays_up;
#[cfg(target_os = "linux")]
mod strain;
mod template;
#[cfg(target_os = "linux")]
mod uploads;
mod walkthrough;
mod wire;
mod writes;

use std::time::Duration;

use axum::{Router, routing::get};
use reqwest::{Client, RequestBuilder};
use serde_json::Value;
use tokio::{
    net::TcpListener,
    time::{sleep, timeout},
};

use crate::harness::{
    pds::PdsAccount,
    program::{Program, access_token, stock_config},
};

pub const CREATE: &str = "/xrpc/com.atproto.repo.createRecord";
pub const APPLY: &str = "/xrpc/com.atproto.repo.applyWrites";
const UPLOAD: &str = "/xrpc/com.atproto.repo.uploadBlob";
pub const ALICE: &str = "did:plc:alice";
const BYTES_BURST: u64 = 64 << 20;

/// The stock config with buckets that do not refill during a test, so that every charge shows.
fn frozen(ops_burst: u32, changes: &str) -> String {
    stock_config(&format!(
        "writes = {{ ops_per_hour = 1, bytes_per_hour = 1, ops_burst = {ops_burst} }}
         limits.max_batch_writes = 3
         {changes}"
    ))
}

/// A proxy on `config`, in front of `app`.
pub async fn in_front_of(app: Router, config: &str) -> Program {
    Program::serve(config, &stand_in(app).await)
}

pub async fn stand_in(app: Router) -> String {
    // The proxy asks this on its own, so it must not reach a test that counts requests.
    let server = async || r#"{"blobUploadLimit":52428800,"availableUserDomains":[".test"]}"#;
    let app = app.route("/xrpc/com.atproto.server.describeServer", get(server));
    let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
    let url = format!("http://{}", listener.local_addr().unwrap());
    tokio::spawn(axum::serve(listener, app).into_future());
    url
}

/// Answers each request with its own body.
pub fn echo() -> Router {
    Router::new().fallback(async |body: axum::body::Body| {
        axum::body::to_bytes(body, usize::MAX).await.unwrap_or_default()
    })
}

pub fn client() -> Client {
    Client::builder().no_proxy().timeout(Duration::from_secs(60)).build().unwrap()
}

pub fn post(proxy: &Program, path: &str, did: &str) -> RequestBuilder {
    client().post(format!("{}{path}", proxy.url)).bearer_auth(access_token(did))
}

/// A call of `path` at `url`, by an account of the real PDS.
pub fn call(url: &str, path: &str, account: &PdsAccount, body: &Value) -> RequestBuilder {
    client().post(format!("{url}{path}")).bearer_auth(&account.access_jwt).json(body)
}

/// The body of a `createRecord` in the repo of `account`.
pub fn note(account: &PdsAccount, text: &str) -> Value {
    serde_json::json!({ "repo": account.did, "collection": "com.example.note", "record": { "text": text } })
}

pub async fn json_of(request: RequestBuilder) -> (u16, Value) {
    let response = request.send().await.unwrap();
    (response.status().as_u16(), response.json().await.unwrap())
}

/// The ops and the bytes that an account's buckets lack.
async fn spent(proxy: &Program, did: &str) -> (u64, u64) {
    let request = client().get(format!("{}/xrpc/_budget", proxy.url));
    let (_, budget) = json_of(request.bearer_auth(access_token(did))).await;
    let lack =
        |bucket: &Value| bucket["burst"].as_u64().unwrap() - bucket["remaining"].as_u64().unwrap();
    (lack(&budget["ops"]), lack(&budget["bytes"]))
}

pub async fn until(what: &str, mut is_so: impl AsyncFnMut() -> bool) {
    let wait = async {
        while !is_so().await {
            sleep(Duration::from_millis(10)).await;
        }
    };
    timeout(Duration::from_secs(30), wait).await.expect(what);
}
