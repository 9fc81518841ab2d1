//! A request's body on its way to the PDS.

use std::{
    pin::Pin,
    sync::Arc,
    task::{Context, Poll},
};

use axum_core::body::Body;
use bytes::Bytes;
use http::{
    HeaderMap, HeaderValue,
    header::{EXPECT, TRANSFER_ENCODING},
};
use http_body::{Body as _, Frame, SizeHint};
use parking_lot::Mutex;
use tokio::time::Instant;

/// Tells a silent PDS from a slow caller.
#[derive(Clone)]
pub(super) struct Progress(Arc<Mutex<Option<Instant>>>);

impl Progress {
    pub(super) fn new() -> Self {
        Self(Arc::new(Mutex::new(Some(Instant::now()))))
    }

    /// `None` while it is the caller that has more to send.
    pub(super) fn waiting_for_upstream_since(&self) -> Option<Instant> {
        *self.0.lock()
    }
}

pub(super) struct Outgoing {
    body: Body,
    progress: Progress,
}

impl Outgoing {
    pub(super) fn new(body: Body, headers: &mut HeaderMap, progress: Progress) -> Self {
        // Left to itself, hyper would drop such a body from a GET.
        if body.size_hint().exact().is_none() {
            headers.insert(TRANSFER_ENCODING, HeaderValue::from_static("chunked"));
        }
        // Our server asks the caller for the body when it is first read.
        headers.remove(EXPECT);
        Self { body, progress }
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
        *self.progress.0.lock() = frame.is_ready().then(Instant::now);
        frame
    }

    fn is_end_stream(&self) -> bool {
        self.body.is_end_stream()
    }

    fn size_hint(&self) -> SizeHint {
        self.body.size_hint()
    }
}
