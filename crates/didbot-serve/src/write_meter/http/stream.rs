//! A body that goes on to the handler as it arrives, for as long as it is paid for and in time.

use std::{
    io::{self, ErrorKind},
    mem,
    pin::Pin,
    sync::Arc,
    task::{Context, Poll, ready},
    time::Duration,
};

use axum_core::{BoxError, Error, body::Body, extract::Request};
use bytes::Bytes;
use futures_util::{FutureExt, future::BoxFuture};
use http::header::EXPECT;
use http_body::{Body as _, Frame, SizeHint};
use http_body_util::BodyExt;
use tokio::time::{Sleep, sleep};

use crate::write_meter::{
    buffers::SMALL_BODY_BYTES,
    meter::WriteMeter,
    refusal::{Cause, Refusal},
    upload::Upload,
};

/// A body that has not all come yet.
pub(super) struct Arriving {
    is_stated: bool,
    /// What is left of `body_timeout`.
    timeout: Duration,
    /// Taken from the body, and not yet handed on.
    next: Option<Result<Frame<Bytes>, Error>>,
}

impl Arriving {
    pub(super) fn unstated(timeout: Duration) -> Self {
        Self { is_stated: false, timeout, next: None }
    }

    /// `None` if the body has all come with its head, as most have. It then needs no watching.
    #[inline]
    pub(super) fn stated(request: &mut Request, length: u64, timeout: Duration) -> Option<Self> {
        // A look makes hyper ask for the body, which the handler may not want.
        let may_look = length <= SMALL_BODY_BYTES || !request.headers().contains_key(EXPECT);
        let body = request.body_mut();
        let next = match may_look.then(|| body.frame().now_or_never()).flatten() {
            Some(None) if length == 0 => {
                *body = Body::empty();
                return None;
            }
            Some(None) => {
                *body = Body::empty();
                None
            }
            Some(Some(Ok(frame))) if data_bytes(&frame) == length && body.is_end_stream() => {
                match frame.into_data() {
                    Ok(data) => {
                        *body = Body::from(data);
                        return None;
                    }
                    Err(trailers) => Some(Ok(trailers)),
                }
            }
            next => next.flatten(),
        };
        Some(Self { is_stated: true, timeout, next })
    }

    /// Has `upload` pay for `body`, and hear how it ends.
    pub(super) fn stream(self, body: &mut Body, upload: Arc<Upload>) {
        let Self { is_stated, timeout, next } = self;
        let paid = upload.first_bytes();
        *body = Body::new(Streamed {
            inner: mem::take(body),
            next,
            upload,
            stated: is_stated.then_some(paid),
            received: 0,
            paid,
            paying: None,
            timeout,
            timer: None,
            was_polled: false,
        });
    }
}

struct Streamed {
    inner: Body,
    next: Option<Result<Frame<Bytes>, Error>>,
    upload: Arc<Upload>,
    stated: Option<u64>,
    /// The bytes that the handler has got.
    received: u64,
    paid: u64,
    /// The installment that pays for `next`.
    paying: Option<BoxFuture<'static, Result<u64, Cause>>>,
    timeout: Duration,
    /// Started when the body first makes its reader wait.
    timer: Option<Pin<Box<Sleep>>>,
    was_polled: bool,
}

impl Streamed {
    fn is_enforced(&self) -> bool {
        self.upload.active.is_enforced()
    }

    fn next_frame(&mut self, cx: &mut Context<'_>) -> Poll<Result<Option<Frame<Bytes>>, BoxError>> {
        loop {
            if let Some(paying) = &mut self.paying {
                let paid = ready!(paying.poll_unpin(cx));
                self.paying = None;
                self.paid = paid.or_else(|cause| self.cut_off(cause).map(|()| u64::MAX))?;
            }
            let polled = match self.next.take() {
                Some(next) => Poll::Ready(Some(next)),
                None => Pin::new(&mut self.inner).poll_frame(cx),
            };
            let has_data = matches!(&polled, Poll::Ready(Some(Ok(frame))) if frame.is_data());
            if polled.is_pending() && self.timer.is_none() {
                self.timer = Some(Box::pin(sleep(self.timeout)));
            }
            let timer = self.timer.as_mut().filter(|_| polled.is_pending() || has_data);
            if timer.is_some_and(|timer| timer.poll_unpin(cx).is_ready()) {
                self.cut_off(Cause::SlowBody(self.upload.active.body_timeout))?;
            }
            // Unwrapped, since `Body` wraps it again and extractors look only so deep for its cause.
            let Some(frame) = ready!(polled).transpose().map_err(Error::into_inner)? else {
                if self.stated > Some(self.received) {
                    self.fail(ErrorKind::UnexpectedEof, "the body is shorter than it said")?;
                }
                return Poll::Ready(Ok(None));
            };
            let needed = self.received + data_bytes(&frame);
            if needed > self.paid && self.stated.is_none() {
                self.paying = Some(self.upload.clone().pay(self.paid, needed).boxed());
                self.next = Some(Ok(frame));
                continue;
            }
            if needed > self.paid {
                self.fail(ErrorKind::InvalidData, "the body is longer than it said")?;
            }
            self.received = needed;
            return Poll::Ready(Ok(Some(frame)));
        }
    }

    /// In shadow mode the refusal is only noted, and the body goes on.
    fn cut_off(&mut self, cause: Cause) -> Result<(), BoxError> {
        let (is_slow, refusal) = (matches!(cause, Cause::SlowBody(_)), Refusal(cause));
        self.upload.cut_off(&refusal);
        if !self.is_enforced() {
            return Ok(());
        }
        if !is_slow {
            WriteMeter(self.upload.decider.clone())
                .discard(Request::new(mem::take(&mut self.inner)));
        }
        Err(refusal.into())
    }

    fn fail(&self, kind: ErrorKind, message: &str) -> Result<(), BoxError> {
        if self.is_enforced() { Err(io::Error::new(kind, message).into()) } else { Ok(()) }
    }

    fn end(&self) {
        // What was read before the decision has come, whether or not the handler takes it. So has,
        // most likely, a small body that the handler never asked for.
        let first = self.upload.first_bytes();
        let has_come = self.stated.is_none() || (!self.was_polled && first <= SMALL_BODY_BYTES);
        self.upload.end(self.received.max(if has_come { first } else { 0 }));
    }
}

impl http_body::Body for Streamed {
    type Data = Bytes;
    type Error = BoxError;

    fn poll_frame(
        mut self: Pin<&mut Self>,
        cx: &mut Context<'_>,
    ) -> Poll<Option<Result<Frame<Bytes>, BoxError>>> {
        self.was_polled = true;
        let frame = ready!(self.next_frame(cx)).transpose();
        if !matches!(frame, Some(Ok(_))) {
            (self.inner, self.next, self.timer) = (Body::empty(), None, None);
            self.stated = self.stated.and(Some(self.received));
        }
        if self.stated == Some(self.received) || self.is_end_stream() {
            self.end();
        }
        Poll::Ready(frame)
    }

    fn is_end_stream(&self) -> bool {
        self.stated <= Some(self.received) && self.next.is_none() && self.inner.is_end_stream()
    }

    fn size_hint(&self) -> SizeHint {
        let left = self.stated.and_then(|stated| stated.checked_sub(self.received));
        left.map_or_else(SizeHint::new, SizeHint::with_exact)
    }
}

impl Drop for Streamed {
    fn drop(&mut self) {
        self.end();
    }
}

fn data_bytes(frame: &Frame<Bytes>) -> u64 {
    frame.data_ref().map_or(0, Bytes::len) as u64
}
