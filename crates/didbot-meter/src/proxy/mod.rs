//! One request's way through: its head is made plain, its token verified, its body decoded, and
//! then the meter's layer decides whether it is forwarded.

mod caller;
mod decode;
mod forward;
mod head;
mod refund;
mod shared;
mod turns;

use std::{convert::Infallible, sync::Arc};

use axum_core::{body::Body, response::IntoResponse};
use didbot_serve::write_meter::discard;
use http::{
    HeaderValue, Request, Response, StatusCode, header::ACCESS_CONTROL_ALLOW_ORIGIN, request::Parts,
};
use hyper::body::Incoming;
use tower::{Layer, ServiceExt, service_fn};

pub(crate) use self::{caller::Caller, shared::Shared};
use self::{
    decode::Encoding,
    forward::{Relayed, forward},
};
use crate::{answer, counters, identity::Rejection, log::Throttle, upstream::Upstream};

/// One worker thread's proxy.
pub(crate) struct Proxy {
    shared: Arc<Shared>,
    upstream: Upstream,
}

impl Proxy {
    pub(crate) fn new(shared: Arc<Shared>) -> Self {
        Self { upstream: shared.connect(), shared }
    }

    pub(crate) async fn handle(
        &self,
        request: Request<Incoming>,
        caller: &Arc<Caller>,
    ) -> Response<Body> {
        let (mut head, body) = request.into_parts();
        let mut response = match head::prepare(&mut head, &caller.address) {
            Ok(()) => match self.shared.meter.route(&head.method, head.uri.path()) {
                Some(route) => self.write(route, head, body, caller).await,
                None => self.pass(Request::from_parts(head, body)).await,
            },
            Err(reason) => {
                discard(Request::from_parts(head, body));
                answer::error(StatusCode::BAD_REQUEST, "InvalidRequest", reason)
            }
        };
        // As the PDS does, or a browser would hide our answer from its script.
        if response.extensions().get::<Relayed>().is_none() {
            response
                .headers_mut()
                .insert(ACCESS_CONTROL_ALLOW_ORIGIN, HeaderValue::from_static("*"));
        }
        response
    }

    /// Forwards a request that is not a write, unless it asks for the budget: the layer answers that.
    async fn pass(&self, request: Request<Incoming>) -> Response<Body> {
        let pds = service_fn(|request| async {
            Ok::<_, Infallible>(forward(&self.upstream, request).await)
        });
        let Ok(response) = self.shared.read_layer.layer(pds).oneshot(request).await;
        response
    }

    async fn write(
        &self,
        route: &str,
        mut head: Parts,
        body: Incoming,
        caller: &Arc<Caller>,
    ) -> Response<Body> {
        let account = match self.shared.identity.verify(&head, route, &self.upstream).await {
            Ok(account) => account,
            Err(rejection) => return Box::pin(self.reject(route, head, body, rejection)).await,
        };
        let (_in_flight, body) = caller.start_write(body);
        let Some(encoding) = Encoding::of(&head.headers) else {
            head.extensions.insert(account);
            return self.meter(Request::from_parts(head, body)).await;
        };
        head.extensions.insert(account.clone());
        let (request, metered) = (Request::from_parts(head, body), |request| self.meter(request));
        Box::pin(self.shared.decoders.run(account, encoding, request, metered)).await
    }

    async fn meter(&self, request: Request<Body>) -> Response<Body> {
        let pds = service_fn(|request| async {
            let mut response = forward(&self.upstream, request).await;
            refund::mark_if_due(&mut response).await;
            Ok::<_, Infallible>(response)
        });
        let Ok(response) = self.shared.meter.layer().layer(pds).oneshot(request).await;
        response
    }

    async fn reject(
        &self,
        route: &str,
        head: Parts,
        body: Incoming,
        rejection: Rejection,
    ) -> Response<Body> {
        static LOG: Throttle = Throttle::new();

        counters::unidentified_writes().increment(1);
        self.shared.history.record_unidentified();
        if LOG.is_due() {
            tracing::info!(route, reason = %rejection, "a write has no verified account");
        }
        let request = Request::from_parts(head, Body::new(body));
        if !self.shared.meter.is_enforced() {
            return forward(&self.upstream, request).await;
        }
        discard(request);
        rejection.into_response()
    }
}
