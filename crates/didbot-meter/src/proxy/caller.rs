//! What the proxy knows about the other end of a connection.

use std::{
    net::IpAddr,
    pin::Pin,
    sync::{
        Arc,
        atomic::{AtomicBool, Ordering::Relaxed},
    },
    task::{Context, Poll},
};

use axum_core::body::Body;
use bytes::Bytes;
use http::HeaderValue;
use http_body::{Frame, SizeHint};
use hyper::body::Incoming;

pub(crate) struct Caller {
    /// As it is appended to `X-Forwarded-For`.
    pub(super) address: HeaderValue,
    is_writing: AtomicBool,
    /// Whether the write's body has more to come, which has not arrived yet.
    is_awaited: AtomicBool,
    has_sent_more: AtomicBool,
}

impl Caller {
    pub(crate) fn new(address: IpAddr) -> Arc<Self> {
        let address = HeaderValue::try_from(address.to_canonical().to_string());
        Arc::new(Self {
            address: address.expect("an IP address is a header value"),
            is_writing: AtomicBool::new(false),
            is_awaited: AtomicBool::new(false),
            has_sent_more: AtomicBool::new(false),
        })
    }

    /// Whether a write is in flight that has not stalled: its body is complete, or more of it has
    /// arrived since the last time that this was asked.
    pub(crate) fn has_live_write(&self) -> bool {
        let has_sent_more = self.has_sent_more.swap(false, Relaxed);
        self.is_writing.load(Relaxed) && (has_sent_more || !self.is_awaited.load(Relaxed))
    }

    /// Notes that a write is in flight until the guard is dropped, and watches its body arrive.
    pub(super) fn start_write(self: &Arc<Self>, body: Incoming) -> (WriteGuard<'_>, Body) {
        self.is_writing.store(true, Relaxed);
        (WriteGuard(self), Body::new(Watched { body, caller: Arc::clone(self) }))
    }
}

pub(super) struct WriteGuard<'a>(&'a Caller);

impl Drop for WriteGuard<'_> {
    fn drop(&mut self) {
        self.0.is_writing.store(false, Relaxed);
    }
}

struct Watched {
    body: Incoming,
    caller: Arc<Caller>,
}

impl http_body::Body for Watched {
    type Data = Bytes;
    type Error = hyper::Error;

    fn poll_frame(
        mut self: Pin<&mut Self>,
        cx: &mut Context<'_>,
    ) -> Poll<Option<hyper::Result<Frame<Bytes>>>> {
        let frame = Pin::new(&mut self.body).poll_frame(cx);
        self.caller.is_awaited.store(frame.is_pending(), Relaxed);
        if frame.is_ready() {
            self.caller.has_sent_more.store(true, Relaxed);
        }
        frame
    }

    fn is_end_stream(&self) -> bool {
        self.body.is_end_stream()
    }

    fn size_hint(&self) -> SizeHint {
        self.body.size_hint()
    }
}
