//! A caller's request body, which is read to its end whatever becomes of the request.
//!
//! Closing a connection on an unread body resets it, and the caller loses the answer. A request can
//! end early in many places: it is refused, it cannot be decoded, the PDS is down. So it is the body
//! itself that has its rest discarded when it is dropped.

use std::{
    mem,
    pin::Pin,
    sync::Arc,
    task::{Context, Poll, ready},
};

use axum_core::body::Body;
use bytes::Bytes;
use didbot_serve::write_meter::WriteMeter;
use http::{HeaderMap, HeaderValue, Request, header::EXPECT};
use http_body::{Body as _, Frame, SizeHint};
use hyper::body::Incoming;
use tokio::sync::oneshot;
use tower::BoxError;

use super::caller::Caller;

/// Go's HTTP server, and so Caddy and Traefik, reads at most this much of a body after its answer.
const FRONT_DISCARDS_BYTES: u64 = 256 * 1024;

/// Wraps `body`. The receiver, if there is one, is closed when nobody will read more of the body.
///
/// An answer of our own must wait for that behind a front. The front would pass an early answer on
/// and then close on the rest of a large body, so a client that sends before it reads gets a reset.
pub(super) fn wrap(
    body: Incoming,
    headers: &mut HeaderMap,
    caller: &Arc<Caller>,
    is_behind_front: bool,
    meter: &WriteMeter,
) -> (Body, Option<oneshot::Receiver<()>>) {
    if body.is_end_stream() {
        return (Body::empty(), None);
    }
    let is_large = body.size_hint().upper().is_none_or(|bytes| bytes > FRONT_DISCARDS_BYTES);
    let (_open, closed) = (is_behind_front && is_large).then(oneshot::channel).unzip();
    if closed.is_some() {
        headers.remove(EXPECT);
    }
    let unread = Some(Watched { body, caller: Arc::clone(caller), has_begun: false, _open });
    (
        Body::new(DiscardOnDrop {
            unread,
            expect: headers.get(EXPECT).cloned(),
            meter: meter.clone(),
        }),
        closed,
    )
}

struct DiscardOnDrop {
    /// `None` once the body has ended.
    unread: Option<Watched>,
    /// The caller's `Expect`, until some of the body has come.
    expect: Option<HeaderValue>,
    meter: WriteMeter,
}

impl http_body::Body for DiscardOnDrop {
    type Data = Bytes;
    type Error = BoxError;

    fn poll_frame(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Polled {
        let unread = self.unread.as_mut().filter(|unread| !unread.is_end_stream());
        let Some(unread) = unread else { return Poll::Ready(None) };
        let frame = Pin::new(unread).poll_frame(cx);
        match frame {
            Poll::Ready(Some(Ok(_))) => self.expect = None,
            Poll::Ready(None) => self.unread = None,
            Poll::Ready(Some(Err(_))) | Poll::Pending => {}
        }
        frame
    }

    fn is_end_stream(&self) -> bool {
        self.unread.as_ref().is_none_or(Watched::is_end_stream)
    }

    fn size_hint(&self) -> SizeHint {
        self.unread.as_ref().map_or(SizeHint::with_exact(0), Watched::size_hint)
    }
}

impl Drop for DiscardOnDrop {
    fn drop(&mut self) {
        if let Some(unread) = self.unread.take().filter(|unread| !unread.is_end_stream()) {
            let mut request = Request::new(unread);
            request.headers_mut().extend(self.expect.take().map(|expect| (EXPECT, expect)));
            self.meter.discard(request);
        }
    }
}

/// Tells the [`Caller`] how its body arrives.
struct Watched {
    body: Incoming,
    caller: Arc<Caller>,
    has_begun: bool,
    _open: Option<oneshot::Sender<()>>,
}

type Polled = Poll<Option<Result<Frame<Bytes>, BoxError>>>;

impl http_body::Body for Watched {
    type Data = Bytes;
    type Error = BoxError;

    fn poll_frame(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Polled {
        let frame = Pin::new(&mut self.body).poll_frame(cx);
        self.caller.set_awaited(frame.is_pending());
        let frame = ready!(frame);
        // A write that was held may have waited in the kernel's buffers while its caller gave up.
        // Without its end, it cannot land.
        let is_last = frame.is_none() || self.body.is_end_stream();
        if mem::replace(&mut self.has_begun, true) && is_last && self.caller.is_at_end() {
            return Poll::Ready(Some(Err("the caller has hung up".into())));
        }
        Poll::Ready(frame.map(|frame| frame.map_err(BoxError::from)))
    }

    fn is_end_stream(&self) -> bool {
        self.body.is_end_stream()
    }

    fn size_hint(&self) -> SizeHint {
        self.body.size_hint()
    }
}
