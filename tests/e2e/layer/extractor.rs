//! An app whose handlers already take its auth extractor, and that has a usage endpoint.

use std::{
    cell::Cell,
    marker::PhantomData,
    sync::{
        Arc,
        atomic::{AtomicUsize, Ordering::Relaxed},
    },
};

use axum::{
    Json, Router,
    extract::{FromRequestParts, Path},
    routing::{get, get_service, post},
};
use didbot_pace::PaceMiddleware;
use didbot_serve::write_meter::{
    Account, Clock, Refusal, WriteMeter, WriteMeterLayer, take_authenticated,
};
use futures_util::future::join_all;
use http::{
    Method, Request, StatusCode,
    request::{Builder, Parts},
};
use serde::Deserialize;
use serde_json::json;

use crate::{
    harness::app::{Answer, account, auth, meter, request},
    pace::middleware::{Client, status},
};

const CONFIG: &str = "
    meter.builtin_routes = false
    writes.ops_burst = 10
    routes.add = { path = '/v1/{project}/items', batch = '/items', max_batch_writes = 4 }
    buckets.key = { scope = 'key', per_hour = 1_800, burst = 6 }
    plans.pro.ops_burst = 100\n";

/// Counts its queries.
#[derive(Clone, Default)]
struct Db(Arc<AtomicUsize>);

impl Db {
    fn queries(&self) -> usize {
        self.0.load(Relaxed)
    }
}

/// Neither `Clone` nor `Sync`. Its API key is `ORG/PLAN/NUMBER`.
struct User {
    key: String,
    not_sync: PhantomData<Cell<()>>,
}

impl User {
    fn account(&self) -> Option<Account> {
        let mut parts = self.key.split('/');
        let org: Account = parts.next()?.parse().ok()?;
        Some(org.with_plan(parts.next()?).with_scope("key", &self.key))
    }
}

impl FromRequestParts<Db> for User {
    type Rejection = (StatusCode, &'static str);

    async fn from_request_parts(parts: &mut Parts, db: &Db) -> Result<Self, Self::Rejection> {
        if let Some(user) = take_authenticated(parts) {
            return Ok(user);
        }
        db.0.fetch_add(1, Relaxed);
        tokio::task::yield_now().await;
        let key = parts.headers.get("x-api-key").and_then(|key| key.to_str().ok());
        let key = key.filter(|key| *key != "revoked").ok_or((StatusCode::FORBIDDEN, "bad key"))?;
        Ok(Self { key: key.into(), not_sync: PhantomData })
    }
}

#[derive(Deserialize)]
struct Items {
    items: Vec<u8>,
}

/// The app as it was before it had a meter.
fn routes(db: &Db) -> Router {
    let add = async |user: User, Path(project): Path<String>, Json(body): Json<Items>| {
        format!("{} added {} to {project}", user.key, body.items.len())
    };
    let api = Router::new().route("/{project}/items", post(add));
    let api = api.route("/me", get(async |user: User| user.key));
    Router::new().nest("/v1", api).with_state(db.clone())
}

fn layer(meter: &WriteMeter, db: &Db) -> WriteMeterLayer {
    meter.layer().authenticate_with(db.clone(), User::account)
}

fn app(meter: &WriteMeter, db: &Db) -> Router {
    let layer = layer(meter, db);
    routes(db).route("/v1/usage", get_service(layer.budget_service())).layer(layer)
}

fn adding(key: &str) -> Builder {
    Request::post("/v1/p/items").header("x-api-key", key).header("content-type", "application/json")
}

async fn add(app: &Router, key: &str, items: usize) -> Answer {
    Answer::of(app, adding(key), json!({ "items": vec![0; items] }).to_string()).await
}

async fn read(app: &Router, path: &str, key: &str) -> Answer {
    Answer::of(app, Request::get(path).header("x-api-key", key), "").await
}

#[tokio::test]
async fn the_handler_gets_its_own_callers_value_from_one_query() {
    let ((meter, _clock), db) = (meter(CONFIG), Db::default());
    let (app, keys) = (app(&meter, &db), ["a/pro/1", "b/pro/2", "c/pro/3"]);
    for (key, answer) in keys.iter().zip(join_all(keys.map(|key| add(&app, key, 3))).await) {
        assert_eq!(answer.body, format!("{key} added 3 to p"));
        assert_eq!(answer.header("ratelimit-remaining"), Some("3"));
    }
    assert_eq!(db.queries(), 3);

    let unmetered = read(&app, "/v1/me", "a/pro/1").await;
    assert_eq!((&*unmetered.body, db.queries()), (&b"a/pro/1"[..], 4));
}

#[tokio::test]
async fn one_query_serves_a_meter_that_is_layered_twice_and_two_meters() {
    let ((first, _), (second, _), db) = (meter(CONFIG), meter(CONFIG), Db::default());
    let app = routes(&db).layer(layer(&first, &db)).layer(layer(&second, &db));
    let answer = add(&app.layer(layer(&first, &db)), "a/free/1", 3).await;
    assert_eq!((answer.status, db.queries()), (200, 1));
    for meter in [first, second] {
        assert_eq!(meter.budget(&account("a")).await.ops().unwrap().remaining(), Some(7));
    }
}

#[tokio::test]
async fn the_extractors_rejection_is_the_response_in_shadow_mode_too() {
    for mode in ["enforce", "shadow"] {
        let (meter, _clock) = meter(&format!("{CONFIG}meter.mode = '{mode}'"));
        let db = Db::default();
        let answer = add(&app(&meter, &db), "revoked", 1).await;
        assert_eq!((answer.status, &*answer.body, db.queries()), (403, &b"bad key"[..], 1));
    }
}

#[tokio::test]
async fn a_caller_who_has_no_account_cannot_use_one_that_was_there_before() {
    let app = app(&meter(CONFIG).0, &Db::default());
    let head = adding("no plan").extension(account("stale"));
    Answer::of(&app, head, r#"{"items":[0]}"#).await.refused(401, "AuthMissing");
}

#[tokio::test]
async fn the_account_that_one_meters_extractor_finds_is_no_other_meters() {
    let ((teams, _), (users, _), db) = (meter(CONFIG), meter(CONFIG), Db::default());
    let app = routes(&db).layer(users.layer()).layer(layer(&teams, &db));
    let app = app.layer(axum::middleware::map_request(auth::<axum::body::Body>));
    let by_alice = adding("team/free/1").header("x-account", "alice");
    assert_eq!(Answer::of(&app, by_alice, r#"{"items":[0,0]}"#).await.status, 200);
    add(&app, "team/free/1", 1).await.refused(401, "AuthMissing");
    for (meter, name, left) in [(&teams, "team", 8), (&users, "alice", 8), (&users, "team", 10)] {
        assert_eq!(meter.budget(&account(name)).await.ops().unwrap().remaining(), Some(left));
    }
}

#[tokio::test]
async fn every_refusal_is_in_the_apps_format_and_a_rejection_is_left_alone() {
    let ((meter, _clock), db) = (meter(CONFIG), Db::default());
    let as_text = |refusal: &Refusal| (refusal.status(), refusal.kind().as_str());
    let app = routes(&db).layer(layer(&meter, &db).on_refusal(as_text));
    let key = "a/free/1";
    assert_eq!(add(&app, key, 4).await.status, 200);
    for (answer, status, body) in [
        (add(&app, key, 4).await, 429, "RateLimitExceeded"),
        (add(&app, key, 5).await, 400, "InvalidRequest"),
        (add(&app, "no plan", 1).await, 401, "AuthMissing"),
        (add(&app, key, 2 << 20).await, 413, "PayloadTooLarge"),
        (
            Answer::of(&app, adding(key).header("content-encoding", "gzip"), "").await,
            415,
            "UnsupportedMediaType",
        ),
        (add(&app, "revoked", 1).await, 403, "bad key"),
    ] {
        assert_eq!((answer.status, &*answer.body), (status, body.as_bytes()));
        assert_eq!(answer.header("retry-after"), (status == 429).then_some("4"));
    }
}

#[tokio::test]
async fn no_spelling_that_the_handler_accepts_gets_a_batch_for_less() {
    let (app, key) = (app(&meter(CONFIG).0, &Db::default()), "a/free/1");
    let escaped = Answer::of(&app, adding(key), r#"{"\u0069tems":[0,0,0]}"#).await;
    assert_eq!((escaped.status, escaped.header("ratelimit-remaining")), (200, Some("3")));

    // serde also reads a struct from an array of its fields.
    let positional = "[[0,0,0]]";
    assert_eq!(Answer::of(&routes(&Db::default()), adding(key), positional).await.status, 200);
    Answer::of(&app, adding(key), positional).await.refused(400, "InvalidRequest");
}

#[tokio::test]
async fn the_usage_endpoint_tells_the_callers_plan_and_what_its_key_has_left() {
    let ((meter, _clock), db) = (meter(CONFIG), Db::default());
    let app = app(&meter, &db);
    add(&app, "a/pro/1", 4).await;
    for (key, left) in [("a/pro/1", 2), ("a/pro/2", 6)] {
        let usage = read(&app, "/v1/usage", key).await;
        assert_eq!(usage.header("cache-control"), Some("no-store"));
        let usage = usage.json();
        assert_eq!((&usage["plan"], &usage["ops"]["remaining"]), (&json!("pro"), &json!(96)));
        assert_eq!(usage["buckets"]["key"]["remaining"], left, "{usage}");
    }
    assert_eq!(db.queries(), 3);
}

#[tokio::test]
async fn the_usage_endpoint_rejects_whom_the_extractor_rejects() {
    let app = app(&meter(CONFIG).0, &Db::default());
    assert_eq!(read(&app, "/v1/usage", "revoked").await.body, "bad key");
    assert_eq!(Answer::of(&app, Request::get("/v1/usage"), "").await.status, 403);
}

#[tokio::test]
async fn the_usage_endpoint_needs_no_layer_round_it_and_takes_an_auth_layers_account() {
    let usage = get_service(meter(CONFIG).0.layer().budget_service());
    let app = Router::new().nest("/v1", Router::new().route("/usage", usage));
    let app = app.layer(axum::middleware::map_request(auth::<axum::body::Body>));
    let known = Answer::of(&app, request("GET", "/v1/usage"), "").await.json();
    assert_eq!(known["ops"], json!({"perHour": 3600, "burst": 10, "remaining": 10}));
    let anonymous = Answer::of(&app, Request::get("/v1/usage"), "").await.json();
    assert_eq!(anonymous["ops"], json!({"perHour": 3600, "burst": 10}));
}

#[tokio::test(start_paused = true)]
async fn a_pacer_that_is_told_the_usage_endpoint_keeps_to_its_keys_bucket() {
    let meter = WriteMeter::builder(&CONFIG.parse().unwrap()).clock(Clock::tokio());
    let (meter, db) = (meter.build().unwrap(), Db::default());
    // Under `route_layer`, the layer does not answer at `/xrpc/_budget`.
    let layer = layer(&meter, &db);
    let app =
        routes(&db).route("/v1/usage", get_service(layer.budget_service())).route_layer(layer);
    add(&app, "a/pro/1", 4).await;

    let client = Client::new(PaceMiddleware::new().with_budget_path("/v1/usage"), app);
    for _ in 0..10 {
        let request = client.post("/v1/p/items").header("x-api-key", "a/pro/1");
        let request = request.header("content-type", "application/json");
        assert_eq!(status(request.body(r#"{"items":[0,0,0]}"#)).await, 200);
    }
    let writes = client.log(Method::POST);
    assert_eq!(writes.len(), 10, "some were refused: {writes:?}");
    // The key had 2 of the 30 ops, and gains one in 2 seconds.
    assert_eq!(writes[9].0 / 1_000, 56);
}
