//! Accepts connections and serves HTTP/1 on them, and WebSockets after an upgrade.

use std::{convert::Infallible, future::poll_fn, net::SocketAddr, time::Duration};

use anyhow::Context;
use axum_core::body::Body;
use futures_util::FutureExt;
use http::{Request, Response, StatusCode};
use hyper::{
    body::Incoming,
    server::conn::http1,
    service::service_fn,
    upgrade::{self, OnUpgrade},
};
use hyper_util::rt::{TokioIo, TokioTimer};
use parking_lot::Mutex;
use tokio::{
    io::{AsyncRead, AsyncWrite, AsyncWriteExt, copy_bidirectional},
    net::{TcpListener, TcpSocket, TcpStream},
    sync::watch,
    time::{sleep, timeout},
};
use tower::BoxError;

use crate::{pds::MAX_BUFFER_BYTES, throttle::Throttle};

/// For the next request's whole head, so also for an idle connection. The front must be the one to
/// close, or a request that it sends at that moment is lost. Caddy keeps a connection for 120
/// seconds, Traefik for 90 and nginx for 60.
const HEAD_TIMEOUT: Duration = Duration::from_secs(150);
/// How long a connection may hold up the exit without a live write.
const STOP_GRACE: Duration = Duration::from_secs(3);
const BACKLOG: u32 = 4096;
const ACCEPT_RETRY: Duration = Duration::from_millis(50);

pub(super) fn listen(address: SocketAddr) -> anyhow::Result<TcpListener> {
    let listen = || {
        let socket = if address.is_ipv4() { TcpSocket::new_v4() } else { TcpSocket::new_v6() }?;
        socket.set_reuseaddr(true)?;
        socket.bind(address)?;
        socket.listen(BACKLOG)
    };
    listen().with_context(|| format!("cannot listen on {address}"))
}

/// Never fails. When file descriptors run out, callers wait in the backlog until some are free.
pub(super) async fn accept(listener: &TcpListener) -> (TcpStream, SocketAddr) {
    static LOG: Throttle = Throttle::new();

    loop {
        match listener.accept().await {
            Ok((stream, peer)) => {
                stream.set_nodelay(true).ok();
                return (stream, peer);
            }
            Err(error) if LOG.is_due() => tracing::warn!(%error, "cannot accept a connection"),
            Err(_) => {}
        }
        sleep(ACCEPT_RETRY).await;
    }
}

/// Serves until the caller leaves or `stop` changes. After that, the request in flight has
/// [`STOP_GRACE`] to finish, and as long again each time that `has_live_write` is true.
pub(super) async fn serve<F: Future<Output = Response<Body>>>(
    stream: impl AsyncRead + AsyncWrite + Unpin,
    handle: impl Fn(Request<Incoming>) -> F + Unpin,
    has_live_write: impl Fn() -> bool,
    mut stop: watch::Receiver<()>,
) {
    // hyper hands out an upgraded connection only for HTTP/1.1, and nginx asks in HTTP/1.0 unless
    // told otherwise. So we take the socket back from hyper ourselves, once it has sent the 101.
    let websocket = &Mutex::new(None);
    let service = service_fn(move |request| {
        Box::pin(handle(request).map(|mut response| {
            if response.status() == StatusCode::SWITCHING_PROTOCOLS {
                *websocket.lock() = Some(upgrade::on(&mut response));
            }
            Ok::<_, Infallible>(response)
        }))
    });
    let mut connection = http1::Builder::new()
        .timer(TokioTimer::new())
        .header_read_timeout(HEAD_TIMEOUT)
        .max_buf_size(MAX_BUFFER_BYTES)
        .serve_connection(TokioIo::new(stream), service);

    let served = tokio::select! {
        biased;
        result = poll_fn(|cx| connection.poll_without_shutdown(cx)) => result,
        _ = stop.changed() => {
            std::pin::Pin::new(&mut connection).graceful_shutdown();
            // What arrived before the stop is no sign of life.
            has_live_write();
            while timeout(STOP_GRACE, &mut connection).await.is_err() && has_live_write() {}
            return;
        }
    };
    let http1::Parts { io, read_buf, .. } = connection.into_parts();
    let (mut stream, pds) = (io.into_inner(), websocket.lock().take());
    let rest = async {
        served?;
        match pds {
            Some(pds) => tunnel(stream, &read_buf, pds).await,
            None => Ok(stream.shutdown().await?),
        }
    };
    tokio::select! {
        result = rest => if let Err(error) = result {
            tracing::debug!(%error, "a connection ended badly");
        },
        _ = stop.changed() => {}
    }
}

/// `early` is what the caller sent right behind its request.
async fn tunnel(
    mut caller: impl AsyncRead + AsyncWrite + Unpin,
    early: &[u8],
    pds: OnUpgrade,
) -> Result<(), BoxError> {
    let mut pds = TokioIo::new(pds.await?);
    pds.write_all(early).await?;
    copy_bidirectional(&mut caller, &mut pds).await?;
    Ok(())
}

#[cfg(test)]
mod tests {
    use tokio::{io::AsyncReadExt, time::Instant};

    use super::*;

    #[tokio::test(start_paused = true)]
    async fn an_idle_connection_outlasts_the_two_minutes_that_caddy_keeps_it() {
        let (mut front, stream) = tokio::io::duplex(1024);
        let (stop, start) = (watch::Sender::new(()), Instant::now());
        front.write_all(b"GET / HTTP/1.1\r\n\r\n").await.unwrap();
        serve(stream, async |_| Response::default(), || false, stop.subscribe()).await;

        let mut answer = String::new();
        front.read_to_string(&mut answer).await.unwrap();
        assert!(answer.starts_with("HTTP/1.1 200"), "{answer}");
        assert!((130..300).contains(&start.elapsed().as_secs()), "{:?}", start.elapsed());
    }
}
