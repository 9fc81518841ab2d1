//! Whose write it is.

use std::sync::{
    Arc,
    atomic::{AtomicUsize, Ordering::Relaxed},
};

use axum::{Extension, Router, extract::FromRequestParts};
use didbot_serve::write_meter::{Account, AccountError};
use http::{Request, StatusCode, request::Parts};

use crate::harness::app::{Answer, App, account, meter};

const PUT: &str = "/xrpc/com.atproto.repo.putRecord";

#[derive(Clone)]
struct User(String);

impl FromRequestParts<Arc<AtomicUsize>> for User {
    type Rejection = (StatusCode, &'static str);

    async fn from_request_parts(
        parts: &mut Parts,
        runs: &Arc<AtomicUsize>,
    ) -> Result<Self, Self::Rejection> {
        runs.fetch_add(1, Relaxed);
        tokio::task::yield_now().await;
        let token = parts.headers.get("authorization").and_then(|value| value.to_str().ok());
        let name = token.and_then(|token| token.strip_prefix("valid:"));
        name.map(|name| Self(name.into())).ok_or((StatusCode::BAD_REQUEST, "ExpiredToken"))
    }
}

impl TryFrom<User> for Account {
    type Error = AccountError;

    fn try_from(user: User) -> Result<Self, AccountError> {
        user.0.parse()
    }
}

fn app(config: &str) -> (Router, Arc<AtomicUsize>) {
    let runs = Arc::default();
    let handler =
        async |user: Option<Extension<User>>| user.map(|user| user.0.0).unwrap_or_default();
    let layer = meter(config).0.layer().authenticate::<User, _>(Arc::clone(&runs));
    (Router::new().fallback(handler).layer(layer), runs)
}

#[tokio::test]
async fn the_extractor_runs_once_and_only_for_metered_routes() {
    let (app, runs) = app("");
    let answer = Answer::of(&app, Request::post(PUT).header("authorization", "valid:al"), "").await;
    assert_eq!((&*answer.body, answer.header("ratelimit-remaining")), (&b"al"[..], Some("999")));
    assert_eq!(Answer::of(&app, Request::get("/other"), "").await.status, 200);
    assert_eq!(runs.load(Relaxed), 1);
}

#[tokio::test]
async fn its_rejection_is_the_response_in_shadow_mode_too() {
    for config in ["", "meter.mode = 'shadow'"] {
        let (app, _) = app(config);
        let stale = Request::get("/xrpc/_budget").header("authorization", "stale");
        for head in [Request::post(PUT), stale] {
            assert_eq!(Answer::of(&app, head, "").await.body, "ExpiredToken");
        }
    }
}

#[tokio::test]
async fn a_budget_request_needs_no_credentials() {
    let (app, _) = app("");
    let anonymous = Answer::of(&app, Request::get("/xrpc/_budget"), "").await;
    assert_eq!(anonymous.json()["ops"], serde_json::json!({"perHour": 3600, "burst": 1000}));
    let known = Request::get("/xrpc/_budget").header("authorization", "valid:al");
    assert_eq!(Answer::of(&app, known, "").await.json()["ops"]["remaining"], 1_000);
}

#[tokio::test]
async fn a_write_with_no_account_is_refused() {
    let plain = App::new("");
    plain.send(Request::post(PUT), "").await.refused(401, "AuthMissing");
    assert_eq!(plain.handled(), 0);
    let nameless = Request::post(PUT).header("authorization", "valid:").extension(account("stale"));
    Answer::of(&app("").0, nameless, "").await.refused(401, "AuthMissing");
}
