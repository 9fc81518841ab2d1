//! The reqwest middleware, with a router in place of the network so that time can be paused.

use std::{
    convert::Infallible,
    sync::{Arc, Mutex},
};

use axum::{
    Extension, Router,
    body::Bytes,
    extract::Request,
    http::{self, Extensions, Method, StatusCode},
    middleware::map_request,
    response::IntoResponse,
    routing::post,
};
use didbot_pace::{Call, PaceMiddleware, Pacer};
use futures_util::{future::join_all, stream};
use http_body::Frame;
use http_body_util::StreamBody;
use reqwest_middleware::{ClientBuilder, ClientWithMiddleware, Middleware, Next, RequestBuilder};
use tokio::time::Instant;
use tower::ServiceExt;

use super::{Server, sleep};
use crate::harness::app::{batch, ms};

pub const CREATE: &str = "/xrpc/com.atproto.repo.createRecord";
pub const APPLY: &str = "/xrpc/com.atproto.repo.applyWrites";

/// Answers every request from a router, 10 ms later, and notes what was asked.
struct Wire {
    router: Router,
    start: Instant,
    log: Mutex<Vec<Exchange>>,
}

/// The millisecond at which a request left, its method, and the status of its answer.
type Exchange = (u128, Method, u16);

#[async_trait::async_trait]
impl Middleware for Wire {
    async fn handle(
        &self,
        request: reqwest::Request,
        _: &mut Extensions,
        _: Next<'_>,
    ) -> reqwest_middleware::Result<reqwest::Response> {
        let (at, method) = (self.start.elapsed().as_millis(), request.method().clone());
        sleep(10).await;
        let request = http::Request::<reqwest::Body>::try_from(request)?;
        let (head, body) = self.router.clone().oneshot(request).await.unwrap().into_parts();
        self.log.lock().unwrap().push((at, method, head.status.as_u16()));
        let body = axum::body::to_bytes(body, usize::MAX).await.unwrap();
        Ok(http::Response::from_parts(head, body).into())
    }
}

pub struct Client(pub ClientWithMiddleware, Arc<Wire>);

impl Client {
    pub fn new(pace: PaceMiddleware, router: Router) -> Self {
        let wire = Arc::new(Wire { router, start: Instant::now(), log: Mutex::default() });
        Self(
            ClientBuilder::new(reqwest::Client::new()).with(pace).with_arc(wire.clone()).build(),
            wire,
        )
    }

    /// A client of a metered server that echoes bodies, and knows its account by any token.
    pub fn metered(pace: PaceMiddleware, server: &Server) -> Self {
        let account = server.account.clone();
        let sign_in = move |mut request: Request| {
            if request.headers().contains_key("authorization") {
                request.extensions_mut().insert(account.clone());
            }
            async { request }
        };
        let router = Router::new().fallback(async |body: Bytes| body);
        Self::new(pace, router.layer(server.meter.layer()).layer(map_request(sign_in)))
    }

    pub fn post(&self, path: &str) -> RequestBuilder {
        self.0.post(format!("http://127.0.0.1{path}")).bearer_auth("token")
    }

    /// The times and statuses of the requests that had this method.
    pub fn log(&self, method: Method) -> Vec<(u128, u16)> {
        let log = self.1.log.lock().unwrap();
        log.iter()
            .filter(|(_, made, _)| *made == method)
            .map(|&(at, _, status)| (at, status))
            .collect()
    }
}

pub async fn status(request: RequestBuilder) -> u16 {
    request.send().await.unwrap().status().as_u16()
}

pub fn streamed(text: String) -> reqwest::Body {
    reqwest::Body::wrap(StreamBody::new(stream::iter([Ok::<_, Infallible>(Frame::data(
        Bytes::from(text),
    ))])))
}

async fn spend(server: &Server, ops: u32) {
    server.call(&Call::new("elsewhere").with_ops(ops), 0, 0).await.unwrap();
}

#[tokio::test(start_paused = true)]
async fn it_asks_for_the_budget_each_minute_while_it_waits_and_meets_no_refusal() {
    let server = Server::new("");
    spend(&server, 900).await;
    let client = Client::metered(PaceMiddleware::new(), &server);
    join_all((0..3).map(|_| status(client.post(APPLY).body(batch(100))))).await;
    assert_eq!(client.log(Method::GET), [0, 60_010, 120_020, 180_030].map(|at| (at, 200)));
    assert_eq!(client.log(Method::POST), [(10, 200), (100_010, 200), (200_010, 200)]);
}

#[tokio::test(start_paused = true)]
async fn a_budget_told_before_the_login_is_asked_for_again() {
    let server = Server::new("");
    spend(&server, 1_000).await;
    let client = Client::metered(PaceMiddleware::new(), &server);
    status(client.0.post("http://127.0.0.1/xrpc/com.atproto.server.createSession")).await;
    status(client.post(CREATE)).await;
    assert_eq!(client.log(Method::POST), [(10, 200), (1_030, 200)]);
}

#[tokio::test(start_paused = true)]
async fn declared_routes_are_paced_by_scope_and_other_requests_not_at_all() {
    let server = Server::new(
        r#"routes.send = { path = "/channels/{channel}" }
        windows.lines = { limit = 1, scope = "channel", routes = ["send"] }"#,
    );
    let client = Client::metered(PaceMiddleware::new(), &server);
    let paths = ["/channels/a", "/channels/%61", "/channels/b", "/xrpc/a.b.c", "/other"];
    join_all(paths.map(|path| status(client.post(path)))).await;
    assert_eq!(client.log(Method::POST), [10, 10, 10, 10, 1_110].map(|at| (at, 200)));
}

#[tokio::test(start_paused = true)]
async fn a_streamed_batch_is_counted_and_arrives_whole() {
    let server = Server::new("");
    spend(&server, 1_000).await;
    let client = Client::metered(PaceMiddleware::new(), &server);
    let response = client.post(APPLY).body(streamed(batch(7))).send().await.unwrap();
    assert_eq!(response.text().await.unwrap(), batch(7));
    assert_eq!(client.log(Method::POST), [(7_010, 200)]);
}

#[tokio::test(start_paused = true)]
async fn a_request_that_can_never_fit_is_not_sent() {
    let client = Client::metered(PaceMiddleware::new(), &Server::new(""));
    let error = client.post(APPLY).body(batch(201)).send().await.unwrap_err();
    assert!(error.to_string().contains("the call is 201 ops"), "{error}");
    let error = client.post(CREATE).body(streamed("x".repeat(3 << 20))).send().await.unwrap_err();
    assert!(error.to_string().contains("2097152"), "{error}");
    assert_eq!(client.log(Method::POST), []);
}

#[tokio::test(start_paused = true)]
async fn refused_requests_are_resent_once_each_and_in_order() {
    let server = Server::new("");
    let pacer = Pacer::new(server.budget().await);
    spend(&server, 1_000).await;
    let client = Client::metered(PaceMiddleware::new().with_pacer(pacer.clone()), &server);
    let ended = join_all((0..4).map(async |index| {
        // The last two ask once the first two have been refused.
        sleep(index / 2 * 15).await;
        assert_eq!(status(client.post(CREATE)).await, 200);
        client.1.start.elapsed().as_secs()
    }));
    assert_eq!(ended.await, [1, 2, 3, 4]);
    let statuses: Vec<_> = client.log(Method::POST).into_iter().map(|(_, status)| status).collect();
    assert_eq!(statuses, [429, 429, 200, 200, 200, 200]);
    assert_eq!(pacer.estimate(100, 0).as_secs_f64().round(), 100.0);
}

#[tokio::test(start_paused = true)]
async fn a_refusal_has_the_budget_asked_for_again() {
    let server = Server::new("writes.ops_per_hour = 1_800");
    let stale = Pacer::new(Server::new("").budget().await);
    spend(&server, 1_000).await;
    let client = Client::metered(PaceMiddleware::new().with_pacer(stale), &server);
    sleep(1_000).await;
    for _ in 0..10 {
        status(client.post(CREATE)).await;
    }
    assert_eq!(client.log(Method::POST).iter().filter(|(_, status)| *status == 429).count(), 1);
}

#[tokio::test(start_paused = true)]
async fn a_429_that_is_not_the_meters_costs_only_its_wait() {
    let server = Server::new("");
    let router = untold(&[429], "1").layer(server.meter.layer());
    let client = Client::new(PaceMiddleware::new(), router.layer(Extension(server.account)));
    for _ in 0..3 {
        assert_eq!(status(client.post(CREATE)).await, 200);
    }
    assert_eq!(client.log(Method::POST), [(10, 429), (1_020, 200), (1_040, 200), (1_050, 200)]);
}

#[tokio::test(start_paused = true)]
async fn with_a_margin_it_still_asks_first() {
    let server = Server::new("windows.one = { limit = 1, routes = ['createRecord'] }");
    let client = Client::metered(PaceMiddleware::new().with_margin(ms(500)), &server);
    join_all((0..2).map(|_| status(client.post(CREATE)))).await;
    assert_eq!(client.log(Method::POST), [(10, 200), (1_510, 200)]);
}

/// A server with no budget, which gives these answers with `Retry-After: wait`, and then 200s.
pub fn untold(statuses: &[u16], wait: &'static str) -> Router {
    let statuses = Arc::new(Mutex::new(Vec::from(statuses).into_iter()));
    let answer = async move || {
        let status = StatusCode::from_u16(statuses.lock().unwrap().next().unwrap_or(200));
        (status.unwrap(), [("retry-after", wait)]).into_response()
    };
    Router::new().route(CREATE, post(answer))
}

#[tokio::test(start_paused = true)]
async fn with_no_budget_it_honours_retry_after_then_resends_one_at_a_time() {
    let client = Client::new(PaceMiddleware::new(), untold(&[429; 4], "5"));
    assert_eq!(join_all((0..3).map(|_| status(client.post(CREATE)))).await, [200; 3]);
    let refused = [(10, 429), (10, 429), (10, 429), (5_020, 429)];
    let admitted = [(10_030, 200), (10_040, 200), (10_050, 200)];
    assert_eq!(client.log(Method::POST), [&refused[..], &admitted].concat());
}

#[tokio::test(start_paused = true)]
async fn only_a_429_is_resent_and_only_when_that_is_safe_and_bounded() {
    type Change = fn(RequestBuilder) -> RequestBuilder;
    let cases: [(u16, _, Change, usize); 5] = [
        (429, "1", |request| request, 3),
        (503, "1", |request| request, 1),
        (429, "90000", |request| request, 1),
        (429, "1", |request| request.header("DPoP", "proof"), 1),
        (429, "1", |request| request.body(streamed("once".into())), 1),
    ];
    for (answer, wait, change, sent) in cases {
        let pace = PaceMiddleware::new().with_max_resends(2);
        let client = Client::new(pace, untold(&[answer; 9], wait));
        assert_eq!(status(change(client.post(CREATE))).await, answer);
        assert_eq!(client.log(Method::POST).len(), sent);
    }
}
