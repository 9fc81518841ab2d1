//! The way to the PDS. A request that may have been sent is never sent again.

mod address;
mod body;
mod failure;

use std::time::Duration;

use axum_core::body::Body;
use http::{HeaderName, Request, Response, header::HOST};
use http_body_util::{BodyExt, Limited};
use hyper::body::Incoming;
use hyper_util::{
    client::legacy::{Client, connect::HttpConnector},
    rt::{TokioExecutor, TokioTimer},
};
use serde_json::Value;
use tokio::time::{Instant, timeout_at};

use self::body::{Outgoing, Progress};
pub(crate) use self::{address::Address, failure::Failure};

pub(crate) const X_FORWARDED_FOR: HeaderName = HeaderName::from_static("x-forwarded-for");
/// The most that a connection buffers each way, and so the longest head. Node takes 16 KiB.
pub(crate) const MAX_BUFFER_BYTES: usize = 64 * 1024;
const MAX_JSON_BYTES: usize = 1 << 20;
const CONNECT_TIMEOUT: Duration = Duration::from_secs(5);
/// We must be the one to close an idle connection: a write that crossed the PDS's close could not
/// be sent again. The reference PDS keeps one for 90 seconds, and a default Node server for 5.
const MAX_IDLE: Duration = Duration::from_secs(4);

/// A pool of connections to the PDS. Each worker thread has its own, so a request never waits on
/// another thread.
pub(crate) struct Upstream {
    address: Address,
    client: Client<HttpConnector, Outgoing>,
    timeout: Duration,
}

impl Upstream {
    /// `timeout` is how long the PDS may neither read a request's body nor answer it.
    pub(crate) fn new(address: Address, timeout: Duration) -> Self {
        let mut connector = HttpConnector::new();
        connector.set_nodelay(true);
        connector.set_connect_timeout(Some(CONNECT_TIMEOUT));
        let client = Client::builder(TokioExecutor::new())
            .pool_idle_timeout(MAX_IDLE)
            .pool_timer(TokioTimer::new())
            .http1_max_buf_size(MAX_BUFFER_BYTES)
            .set_host(false)
            .build(connector);
        Self { address, client, timeout }
    }

    pub(crate) async fn send(&self, request: Request<Body>) -> Result<Response<Incoming>, Failure> {
        let progress = Progress::new();
        let (mut head, body) = request.into_parts();
        let body = Outgoing::new(body, &mut head.headers, progress.clone());
        head.headers.entry(HOST).or_insert_with(|| self.address.host_header.clone());
        head.uri = self.address.url_of(head.uri).map_err(|it| Failure::Unreachable(it.into()))?;

        let mut answer = self.client.request(Request::from_parts(head, body));
        let mut since = Instant::now();
        loop {
            if let Ok(answer) = timeout_at(since + self.timeout, &mut answer).await {
                return Ok(answer?);
            }
            since = progress.waiting_for_upstream_since().unwrap_or_else(Instant::now);
            if since.elapsed() >= self.timeout {
                return Err(Failure::Silent);
            }
        }
    }
}

/// Reads the answer to a question that the proxy itself asked.
pub(crate) async fn read_json(response: Response<Incoming>) -> Result<Value, Failure> {
    let body = Limited::new(response.into_body(), MAX_JSON_BYTES).collect().await;
    serde_json::from_slice(&body.map_err(Failure::broken)?.to_bytes()).map_err(Failure::broken)
}
