//! Serves HTTP/1 on a connection, and a WebSocket after an upgrade.

use std::{convert::Infallible, future::poll_fn, time::Duration};

use axum_core::body::Body;
use futures_util::FutureExt;
use http::{HeaderValue, Request, Response, StatusCode, header::CONNECTION};
use hyper::{
    body::Incoming,
    server::conn::http1,
    service::service_fn,
    upgrade::{self, OnUpgrade},
};
use hyper_util::rt::TokioIo;
use parking_lot::Mutex;
use tokio::{
    io::{AsyncWriteExt, copy_bidirectional},
    sync::watch,
    time::timeout,
};
use tower::BoxError;

use super::listener::Place;
use crate::{
    pds::MAX_BUFFER_BYTES,
    proxy::{Activity, Caller, Socket},
};

/// How long a connection may hold up the exit without a live write.
const STOP_GRACE: Duration = Duration::from_secs(3);

/// Serves until the caller leaves or `stop` changes. After that, the request in flight has
/// [`STOP_GRACE`] to finish, and as long again for as long as it is a write that has not stalled.
pub(super) async fn serve<F: Future<Output = Response<Body>> + Unpin>(
    caller: &Caller,
    socket: Socket,
    place: &Place,
    handle: impl Fn(Request<Incoming>) -> F + Unpin,
    mut stop: watch::Receiver<()>,
) {
    caller.begin(Activity::Open);
    // hyper hands out an upgraded connection only for HTTP/1.1, and nginx asks in HTTP/1.0 unless
    // told otherwise. So we take the socket back from hyper ourselves, once it has sent the 101.
    let websocket = &Mutex::new(None);
    let service = service_fn(move |request| {
        caller.begin(Activity::Request);
        handle(request).map(move |mut response| {
            caller.begin(Activity::Open);
            if response.status() == StatusCode::SWITCHING_PROTOCOLS {
                *websocket.lock() = Some(upgrade::on(&mut response));
            } else if place.is_wanted() {
                response.headers_mut().insert(CONNECTION, HeaderValue::from_static("close"));
            }
            Ok::<_, Infallible>(response)
        })
    });
    let mut connection = http1::Builder::new()
        .max_buf_size(MAX_BUFFER_BYTES)
        .serve_connection(TokioIo::new(socket), service);

    let served = tokio::select! {
        biased;
        result = poll_fn(|cx| connection.poll_without_shutdown(cx)) => result,
        _ = stop.changed() => {
            std::pin::Pin::new(&mut connection).graceful_shutdown();
            while timeout(STOP_GRACE, &mut connection).await.is_err() && has_live_write(caller) {}
            return;
        }
    };
    let http1::Parts { io, read_buf, .. } = connection.into_parts();
    let (mut socket, pds) = (io.into_inner(), websocket.lock().take());
    let rest = async {
        served?;
        let Some(pds) = pds else { return Ok(socket.shutdown().await?) };
        caller.begin(Activity::WebSocket);
        Box::pin(tunnel(socket, &read_buf, pds)).await
    };
    tokio::select! {
        result = rest => if let Err(error) = result {
            tracing::debug!(%error, "a connection ended badly");
        },
        _ = stop.changed() => {}
    }
}

fn has_live_write(caller: &Caller) -> bool {
    let progress = caller.progress();
    matches!(progress.activity, Activity::Write { .. })
        && (!progress.is_awaited || progress.moved_at.elapsed() < STOP_GRACE)
}

/// `early` is what the caller sent right behind its request.
async fn tunnel(mut socket: Socket, early: &[u8], pds: OnUpgrade) -> Result<(), BoxError> {
    let mut pds = TokioIo::new(pds.await?);
    pds.write_all(early).await?;
    copy_bidirectional(&mut socket, &mut pds).await?;
    Ok(())
}
