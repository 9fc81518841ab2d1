use std::time::Duration;

use axum_core::{BoxError, body::Body};
use bytes::Bytes;
use futures_util::FutureExt;
use http::{Request, Version, header::EXPECT};
use http_body::Body as _;
use http_body_util::BodyExt;
use tokio::{
    runtime::Handle,
    task::coop,
    time::{sleep, timeout},
};

const MAX_BYTES: usize = 64 << 20;
const MAX_TIME: Duration = Duration::from_secs(30);
/// For the answer to be written. Until it is, hyper takes a read as leave to ask for the body.
const ANSWER_TIME: Duration = Duration::from_millis(50);
/// For the start of a body that was sent right behind its head.
const TRIP_TIME: Duration = Duration::from_millis(500);

/// Throws away a request that is answered unread, so that its caller gets to read the answer.
///
/// Closing on an unread body resets the connection, and the answer is lost with it. So the body is
/// drained in the background, for at most 64 MiB or 30 seconds. A caller that waits on
/// `Expect: 100-continue` is not asked for its body.
///
/// The layer does this for its own refusals. Use it in a layer in front that refuses uploads too.
///
/// ```
/// use axum::{extract::Request, http::StatusCode};
///
/// async fn read_only(request: Request) -> StatusCode {
///     didbot_serve::write_meter::discard(request);
///     StatusCode::FORBIDDEN
/// }
/// ```
pub fn discard<B>(request: Request<B>)
where
    B: http_body::Body<Data = Bytes, Error: Into<BoxError>> + Send + 'static,
{
    let expect = request.headers().get(EXPECT);
    let may_wait = request.version() >= Version::HTTP_11
        && expect.is_some_and(|it| it.as_bytes().eq_ignore_ascii_case(b"100-continue"));
    let mut body = Body::new(request.into_body());
    // A small body has arrived with its head, and needs no task.
    let is_over = !may_wait && matches!(body.frame().now_or_never(), Some(None | Some(Err(_))));
    if !is_over
        && !body.is_end_stream()
        && let Ok(runtime) = Handle::try_current()
    {
        runtime.spawn(async move {
            if !may_wait || comes_unasked(&mut body).await {
                timeout(MAX_TIME, drain(body)).await.ok();
            }
        });
    }
}

/// A caller need not wait after `Expect`, and a proxy that passes the header on often does not.
async fn comes_unasked(body: &mut Body) -> bool {
    sleep(ANSWER_TIME).await;
    timeout(TRIP_TIME, body.frame()).await.is_ok()
}

async fn drain(mut body: Body) {
    let mut drained = 0;
    while drained < MAX_BYTES
        && let Some(Ok(frame)) = body.frame().await
    {
        drained += frame.data_ref().map_or(0, Bytes::len);
        drop(frame);
        coop::consume_budget().await;
    }
}
