//! A metered axum app on a manual clock, called without a socket.

use std::{
    cell::RefCell,
    io,
    sync::{
        Arc,
        atomic::{AtomicUsize, Ordering::Relaxed},
    },
    time::Duration,
};

use axum::{
    Router,
    body::Body,
    extract::{Request, State},
    middleware::map_request,
    response::{IntoResponse, Response},
};
use bytes::Bytes;
use didbot_serve::write_meter::{
    Account, Config, ManualClock, Refund, WriteMeter, config::StoreSection,
};
use futures_util::{StreamExt, stream};
use http::{HeaderMap, StatusCode};
use http_body_util::BodyExt;
use serde_json::Value;
use tower::ServiceExt;

pub const MIB: usize = 1 << 20;

pub fn account(name: &str) -> Account {
    name.parse().unwrap()
}

pub fn ms(millis: u64) -> Duration {
    Duration::from_millis(millis)
}

/// If set, a `[store]` that ends every config of [`meter`], so that one suite tests both stores.
pub const STORE_VARIABLE: &str = "DIDBOT_TEST_STORE";

/// A meter on a manual clock.
pub fn meter(config: &str) -> (WriteMeter, ManualClock) {
    static METERS: AtomicUsize = AtomicUsize::new(0);
    let on_store = |store| format!("{config}{store}prefix = '{}'", METERS.fetch_add(1, Relaxed));
    let config = std::env::var(STORE_VARIABLE).map_or(config.into(), on_store);
    let (config, clock): (Config, _) = (config.parse().unwrap(), ManualClock::new());
    LATEST_STORE.set(config.store.clone());
    (WriteMeter::builder(&config).clock(clock.clone()).build().unwrap(), clock)
}

thread_local!(static LATEST_STORE: RefCell<Option<StoreSection>> = const { RefCell::new(None) });

/// A config to reload this test's latest [`meter`] with. It keeps that meter's `[store]`.
pub fn config(text: &str) -> Config {
    Config { store: LATEST_STORE.with_borrow(Clone::clone), ..text.parse().unwrap() }
}

/// Takes the `x-account` header for the account.
pub async fn auth<B>(mut request: http::Request<B>) -> http::Request<B> {
    if let Some(name) = request.headers().get("x-account") {
        let account = account(name.to_str().unwrap());
        request.extensions_mut().insert(account);
    }
    request
}

/// The head of a request by alice.
pub fn request(method: &str, path: &str) -> http::request::Builder {
    Request::builder().method(method).uri(path).header("x-account", "alice")
}

/// The head of alice's call of a built-in route.
pub fn write(route: &str) -> http::request::Builder {
    request("POST", &format!("/xrpc/com.atproto.repo.{route}"))
}

/// The body of an `applyWrites`.
pub fn batch(writes: usize) -> String {
    format!(r#"{{"writes":[{}]}}"#, vec!["{}"; writes].join(","))
}

/// An app whose one handler echoes the body, with the trailers as headers. It answers a body error
/// with 422 and its text, and refunds a request that has the header `x-refund`.
#[derive(Clone)]
pub struct App {
    pub meter: WriteMeter,
    pub clock: ManualClock,
    pub router: Router,
    handled: Arc<AtomicUsize>,
}

impl App {
    pub fn new(config: &str) -> Self {
        let ((meter, clock), handled) = (meter(config), Arc::default());
        let router = Router::new().fallback(echo).with_state(Arc::clone(&handled));
        let router = router.layer(meter.layer()).layer(map_request(auth::<Body>));
        Self { meter, clock, router, handled }
    }

    pub async fn send(&self, head: http::request::Builder, body: impl Into<Body>) -> Answer {
        Answer::of(&self.router, head, body).await
    }

    /// How often the handler was called.
    pub fn handled(&self) -> usize {
        self.handled.load(Relaxed)
    }

    /// The ops and the bytes that alice's buckets lack.
    pub async fn spent(&self) -> (u64, u64) {
        let budget = self.meter.budget(&account("alice")).await;
        let spent = |bucket: didbot_serve::write_meter::HourlyBudget| {
            bucket.burst() - bucket.remaining().unwrap()
        };
        (spent(budget.ops().unwrap()), spent(budget.bytes().unwrap()))
    }
}

async fn echo(State(handled): State<Arc<AtomicUsize>>, request: Request) -> Response {
    handled.fetch_add(1, Relaxed);
    let refund = request.headers().contains_key("x-refund").then_some(axum::Extension(Refund));
    match request.into_body().collect().await {
        Ok(body) => (refund, body.trailers().cloned(), body.to_bytes()).into_response(),
        Err(error) => (StatusCode::UNPROCESSABLE_ENTITY, error.to_string()).into_response(),
    }
}

/// A whole response.
#[derive(Debug)]
pub struct Answer {
    pub status: u16,
    pub headers: HeaderMap,
    pub body: Bytes,
}

impl Answer {
    pub async fn of(router: &Router, head: http::request::Builder, body: impl Into<Body>) -> Self {
        let response = router.clone().oneshot(head.body(body.into()).unwrap()).await;
        let (head, body) = response.unwrap().into_parts();
        let body = body.collect().await.unwrap().to_bytes();
        Self { status: head.status.as_u16(), headers: head.headers, body }
    }

    pub fn header(&self, name: &str) -> Option<&str> {
        self.headers.get(name).map(|value| value.to_str().unwrap())
    }

    pub fn json(&self) -> Value {
        serde_json::from_slice(&self.body).unwrap()
    }

    /// Asserts that it is a well-formed refusal of this kind, and gives its message.
    #[track_caller]
    pub fn refused(&self, status: u16, error: &str) -> String {
        assert_eq!(self.status, status, "{self:?}");
        assert_eq!(self.header("content-type"), Some("application/json"));
        assert_eq!(self.headers.contains_key("retry-after"), matches!(status, 429 | 503));
        let json = self.json();
        assert_eq!((json.as_object().unwrap().len(), json["error"].as_str()), (2, Some(error)));
        json["message"].as_str().unwrap().into()
    }

    /// Asserts that it is a 429, and gives its limit and its wait in milliseconds.
    #[track_caller]
    pub fn limited(&self) -> (&str, u64) {
        self.refused(429, "RateLimitExceeded");
        let wait = self.header("retry-after-ms").unwrap().parse().unwrap();
        (self.header("ratelimit-name").unwrap(), wait)
    }
}

/// A body that does not say its length.
pub fn chunked(data: impl Into<Bytes>) -> Body {
    Body::from_stream(stream::iter([io::Result::Ok(data.into())]))
}

/// A body that delivers `data`, and then neither goes on nor ends.
pub fn stalled(data: impl Into<Bytes>) -> Body {
    Body::from_stream(stream::iter([io::Result::Ok(data.into())]).chain(stream::pending()))
}
