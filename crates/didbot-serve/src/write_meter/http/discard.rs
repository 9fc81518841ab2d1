//! Reads away the body of a request that is answered unread.

use std::time::Duration;

use axum_core::{BoxError, body::Body};
use bytes::Bytes;
use futures_util::FutureExt;
use http::{
    Request, Version,
    header::{CONTENT_LENGTH, EXPECT},
};
use http_body::Body as _;
use http_body_util::BodyExt;
use tokio::{
    runtime::Handle,
    task::coop,
    time::{sleep, timeout},
};

use crate::write_meter::meter::WriteMeter;

/// Any body is drained this far and this long, and none through a longer pause.
const MIN_BYTES: u64 = 64 << 20;
const MIN_TIME: Duration = Duration::from_secs(30);
/// The time for the answer to be written. Until then, a read makes hyper send `100 Continue`.
const ANSWER_TIME: Duration = Duration::from_millis(50);
/// The time for a body to start arriving, if it was sent right behind its head.
const TRIP_TIME: Duration = Duration::from_millis(500);

impl WriteMeter {
    /// Throws away a request that is answered unread, so that its caller gets to read the answer.
    ///
    /// Closing on an unread body resets the connection, and the answer is lost with it. So the body is
    /// drained in the background: whole if the config would take it, and else for 64 MiB or 30
    /// seconds. A caller that waits on `Expect: 100-continue` is not asked for its body.
    ///
    /// The layer does this for its own refusals. Use it where you refuse uploads too.
    ///
    /// ```
    /// # use didbot_serve::write_meter::WriteMeter;
    /// use axum::{extract::{Request, State}, http::StatusCode};
    ///
    /// async fn read_only(State(meter): State<WriteMeter>, request: Request) -> StatusCode {
    ///     meter.discard(request);
    ///     StatusCode::FORBIDDEN
    /// }
    /// ```
    pub fn discard<B>(&self, request: Request<B>)
    where
        B: http_body::Body<Data = Bytes, Error: Into<BoxError>> + Send + 'static,
    {
        let active = self.0.active();
        let (largest, time) = (active.largest_body, active.body_timeout);
        let stated = request.headers().get(CONTENT_LENGTH);
        let stated = stated.and_then(|length| length.to_str().ok()?.parse().ok());
        if stated.unwrap_or(request.body().size_hint().lower()) > largest {
            return discard_within(request.map(Body::new), MIN_BYTES, MIN_TIME);
        }
        // One byte more, so that the end of a chunked body of the largest size is read too.
        let bytes = largest.saturating_add(1).max(MIN_BYTES);
        discard_within(request.map(Body::new), bytes, time.max(MIN_TIME));
    }
}

fn discard_within(request: Request<Body>, max_bytes: u64, max_time: Duration) {
    let expect = request.headers().get(EXPECT);
    let may_wait = request.version() >= Version::HTTP_11
        && expect.is_some_and(|value| value.as_bytes().eq_ignore_ascii_case(b"100-continue"));
    let mut body = request.into_body();
    // A small body has arrived with its head, and needs no task.
    let is_over = !may_wait && matches!(body.frame().now_or_never(), Some(None | Some(Err(_))));
    if !is_over
        && !body.is_end_stream()
        && let Ok(runtime) = Handle::try_current()
    {
        runtime.spawn(async move {
            if !may_wait || comes_unasked(&mut body).await {
                timeout(max_time, drain(body, max_bytes)).await.ok();
            }
        });
    }
}

/// A caller need not wait after `Expect`, and a proxy that passes the header on often does not.
async fn comes_unasked(body: &mut Body) -> bool {
    sleep(ANSWER_TIME).await;
    timeout(TRIP_TIME, body.frame()).await.is_ok()
}

async fn drain(mut body: Body, max_bytes: u64) {
    let mut drained = 0;
    while drained < max_bytes
        && let Ok(Some(Ok(frame))) = timeout(MIN_TIME, body.frame()).await
    {
        drained += frame.data_ref().map_or(0, Bytes::len) as u64;
        drop(frame);
        coop::consume_budget().await;
    }
}
