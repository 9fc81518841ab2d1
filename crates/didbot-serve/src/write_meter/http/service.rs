use std::{
    mem,
    pin::pin,
    sync::Arc,
    task::{Context, Poll},
};

use axum_core::{BoxError, body::Body, extract::Request, response::Response};
use bytes::Bytes;
use futures_util::FutureExt;
use tower_service::Service;

use super::{
    admit::Admitter,
    budget::tell_budget,
    future::ResponseFuture,
    request::{self, Length},
};

/// The service that a [`WriteMeterLayer`](super::WriteMeterLayer) wraps around another.
///
/// It takes a request with any body. The inner service gets, and the caller is answered with,
/// axum's `Body`.
#[derive(Clone, Debug)]
pub struct WriteMeterService<S> {
    pub(super) inner: S,
    pub(super) admitter: Admitter,
}

impl<S, ReqBody, ResBody> Service<Request<ReqBody>> for WriteMeterService<S>
where
    S: Service<Request, Response = Response<ResBody>> + Clone,
    ReqBody: http_body::Body<Data = Bytes, Error: Into<BoxError>> + Send + 'static,
    ResBody: http_body::Body<Data = Bytes, Error: Into<BoxError>> + Send + 'static,
{
    type Response = Response;
    type Error = S::Error;
    type Future = ResponseFuture<S>;

    fn poll_ready(&mut self, cx: &mut Context<'_>) -> Poll<Result<(), S::Error>> {
        self.inner.poll_ready(cx)
    }

    fn call(&mut self, request: Request<ReqBody>) -> Self::Future {
        let mut request = request.map(Body::new);
        let (active, path) = (self.admitter.meter.0.active(), request::path(&request));
        if request::is_for_budget(&active.policy, &request, path) {
            return ResponseFuture::answer(tell_budget(self.admitter.clone(), request).boxed());
        }
        let Some(route) = request::route(&active.policy, &request, path) else {
            return ResponseFuture::handle(self.inner.call(request), None);
        };
        let length = Length::of(&request, route);

        if let Some(admitted) = self.admitter.admit_plain(&active, route, length, &mut request) {
            return ResponseFuture::handle(self.inner.call(request), Some(admitted));
        }

        // A write that waits for nothing needs no box, so its future can stay on the stack.
        if !self.admitter.may_wait(&active, route, length) {
            let outcome =
                pin!(self.admitter.admit(&active, route, length, &mut request)).now_or_never();
            return match outcome.expect("it waits for nothing") {
                Ok(admitted) => ResponseFuture::handle(self.inner.call(request), Some(admitted)),
                Err(response) => ResponseFuture::answer(async { response }.boxed()),
            };
        }

        let (admitter, route) = (self.admitter.clone(), route.index);
        let active = Arc::clone(&active);
        let admission = async move {
            let route = &active.policy.routes()[route];
            Ok((admitter.admit(&active, route, length, &mut request).await?, request))
        };
        // The service that was polled ready goes with the request, and its clone stays.
        let clone = self.inner.clone();
        ResponseFuture::decide(admission.boxed(), mem::replace(&mut self.inner, clone))
    }
}
