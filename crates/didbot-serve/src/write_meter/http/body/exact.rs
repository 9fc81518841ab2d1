//! A body that was charged by its stated length, and is streamed through.

use std::{
    io::{self, ErrorKind},
    mem,
    pin::Pin,
    task::{Context, Poll},
    time::Duration,
};

use axum_core::{BoxError, body::Body};
use bytes::Bytes;
use futures_util::FutureExt;
use http_body::{Frame, SizeHint};
use tokio::time::{Sleep, sleep};

/// Makes `body` fail unless it delivers exactly `length` bytes within `timeout`.
pub(crate) fn require_length(body: &mut Body, length: u64, timeout: Duration) {
    *body = Body::new(ExactBody { inner: mem::take(body), left: length, timeout, timer: None });
}

struct ExactBody {
    inner: Body,
    left: u64,
    timeout: Duration,
    /// Started when the body first makes its reader wait, as most never do.
    timer: Option<Pin<Box<Sleep>>>,
}

type Polled = Poll<Option<Result<Frame<Bytes>, BoxError>>>;

impl ExactBody {
    fn fail(&mut self, kind: ErrorKind, message: &str) -> Polled {
        (self.inner, self.left, self.timer) = (Body::empty(), 0, None);
        Poll::Ready(Some(Err(io::Error::new(kind, message).into())))
    }
}

impl http_body::Body for ExactBody {
    type Data = Bytes;
    type Error = BoxError;

    fn poll_frame(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Polled {
        let polled = Pin::new(&mut self.inner).poll_frame(cx);
        if polled.is_pending() && self.timer.is_none() {
            self.timer = Some(Box::pin(sleep(self.timeout)));
        }
        let is_awaited = polled.is_pending() || self.left > 0;
        if is_awaited && self.timer.as_mut().is_some_and(|timer| timer.poll_unpin(cx).is_ready()) {
            return self.fail(ErrorKind::TimedOut, "the body did not arrive within body_timeout");
        }
        match &polled {
            Poll::Ready(Some(Ok(frame))) => {
                let length = frame.data_ref().map_or(0, Bytes::len) as u64;
                let Some(left) = self.left.checked_sub(length) else {
                    return self.fail(ErrorKind::InvalidData, "the body is longer than it said");
                };
                self.left = left;
            }
            Poll::Ready(None) if self.left > 0 => {
                return self.fail(ErrorKind::UnexpectedEof, "the body is shorter than it said");
            }
            _ => {}
        }
        // Unwrapped, since `Body` wraps it again and extractors look only so deep for its cause.
        polled.map_err(axum_core::Error::into_inner)
    }

    fn is_end_stream(&self) -> bool {
        self.left == 0 && self.inner.is_end_stream()
    }

    fn size_hint(&self) -> SizeHint {
        SizeHint::with_exact(self.left)
    }
}
