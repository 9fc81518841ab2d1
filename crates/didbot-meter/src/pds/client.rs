//! The HTTP client for the PDS. A request that may have been sent is never sent again.

use std::{
    pin::Pin,
    sync::Arc,
    task::{Context, Poll},
    time::Duration,
};

use axum_core::body::Body;
use bytes::Bytes;
use http::{
    HeaderMap, HeaderName, HeaderValue, Request, Response,
    header::{EXPECT, HOST, TRANSFER_ENCODING},
};
use http_body::{Body as _, Frame, SizeHint};
use hyper::body::Incoming;
use hyper_util::{
    client::legacy::{self, connect::HttpConnector},
    rt::{TokioExecutor, TokioTimer},
};
use parking_lot::Mutex;
use tokio::time::{Instant, timeout_at};

use super::{address::Address, failure::Failure};

pub(crate) const X_FORWARDED_FOR: HeaderName = HeaderName::from_static("x-forwarded-for");
/// The most that a connection buffers each way, and so the longest head. Node takes no longer one.
pub(crate) const MAX_BUFFER_BYTES: usize = 16 * 1024;
const CONNECT_TIMEOUT: Duration = Duration::from_secs(5);
/// We must be the one to close an idle connection: a write that crossed the PDS's close could not
/// be sent again. The reference PDS keeps one for 90 seconds, and a default Node server for 5.
const MAX_IDLE: Duration = Duration::from_secs(4);
const MAX_IDLE_CONNECTIONS: usize = 64;

/// A pool of connections to the PDS. Each worker thread has its own, so a request never waits on
/// another thread.
pub(crate) struct Client {
    address: Address,
    pool: legacy::Client<HttpConnector, Outgoing>,
    timeout: Duration,
}

impl Client {
    /// `timeout` is how long the PDS may neither read a request's body nor answer it.
    pub(crate) fn new(address: Address, timeout: Duration) -> Self {
        let mut connector = HttpConnector::new();
        connector.set_nodelay(true);
        connector.set_connect_timeout(Some(CONNECT_TIMEOUT));
        let pool = legacy::Client::builder(TokioExecutor::new())
            .pool_idle_timeout(MAX_IDLE)
            .pool_max_idle_per_host(MAX_IDLE_CONNECTIONS)
            .pool_timer(TokioTimer::new())
            .http1_max_buf_size(MAX_BUFFER_BYTES)
            .set_host(false)
            .build(connector);
        Self { address, pool, timeout }
    }

    pub(crate) async fn send(&self, request: Request<Body>) -> Result<Response<Incoming>, Failure> {
        let wait = UpstreamWait::new();
        let (mut head, body) = request.into_parts();
        let body = Outgoing::new(body, &mut head.headers, wait.clone());
        head.headers.entry(HOST).or_insert_with(|| self.address.host_header.clone());
        head.uri =
            self.address.url_of(head.uri).map_err(|error| Failure::Unreachable(error.into()))?;

        let mut answer = self.pool.request(Request::from_parts(head, body));
        let mut since = Instant::now();
        loop {
            if let Ok(answer) = timeout_at(since + self.timeout, &mut answer).await {
                return Ok(answer?);
            }
            since = wait.since().unwrap_or_else(Instant::now);
            if since.elapsed() >= self.timeout {
                return Err(Failure::Silent);
            }
        }
    }
}

/// Tells a silent PDS from a slow caller.
#[derive(Clone)]
struct UpstreamWait(Arc<Mutex<Option<Instant>>>);

impl UpstreamWait {
    fn new() -> Self {
        Self(Arc::new(Mutex::new(Some(Instant::now()))))
    }

    /// `None` while it is the caller that has more to send.
    fn since(&self) -> Option<Instant> {
        *self.0.lock()
    }
}

struct Outgoing {
    body: Body,
    wait: UpstreamWait,
}

impl Outgoing {
    fn new(body: Body, headers: &mut HeaderMap, wait: UpstreamWait) -> Self {
        // Left to itself, hyper would drop such a body from a GET.
        if body.size_hint().exact().is_none() {
            headers.insert(TRANSFER_ENCODING, HeaderValue::from_static("chunked"));
        }
        // Our server asks the caller for the body when it is first read.
        headers.remove(EXPECT);
        Self { body, wait }
    }
}

impl http_body::Body for Outgoing {
    type Data = Bytes;
    type Error = axum_core::Error;

    fn poll_frame(
        mut self: Pin<&mut Self>,
        cx: &mut Context<'_>,
    ) -> Poll<Option<Result<Frame<Bytes>, Self::Error>>> {
        let frame = Pin::new(&mut self.body).poll_frame(cx);
        *self.wait.0.lock() = frame.is_ready().then(Instant::now);
        frame
    }

    fn is_end_stream(&self) -> bool {
        self.body.is_end_stream()
    }

    fn size_hint(&self) -> SizeHint {
        self.body.size_hint()
    }
}
