//! One request's way through the proxy. Its head is normalized. If it is a write, its token is
//! verified and its body decoded, and then the meter's layer decides whether it is forwarded.

mod body;
mod bypass;
mod caller;
mod decode;
mod forward;
mod head;
mod keyed_semaphore;
mod refund;
mod shared;

use std::{convert::Infallible, hash::BuildHasher, sync::Arc};

use axum_core::{body::Body, response::IntoResponse};
use didbot_budget::is_budget_path;
use http::{
    HeaderValue, Request, Response, StatusCode, header::ACCESS_CONTROL_ALLOW_ORIGIN, request::Parts,
};
use hyper::body::Incoming;
use tower::{Layer, ServiceExt, service_fn};

pub(crate) use self::{
    caller::{Activity, Caller, Progress, Socket},
    shared::Shared,
};
use self::{
    decode::Encoding,
    forward::{Relayed, forward},
};
use crate::{
    answer, counters,
    pds::{Client, Failure, X_FORWARDED_FOR, identity::Rejection},
    throttle::Throttle,
};

/// One worker thread's proxy.
pub(crate) struct Proxy {
    shared: Arc<Shared>,
    upstream: Client,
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
        let is_behind_front = head.headers.contains_key(X_FORWARDED_FOR);
        let prepared = head::prepare(&mut head, &caller.address);
        let (body, body_closed) =
            body::wrap(body, &mut head.headers, caller, is_behind_front, &self.shared.meter);
        let mut response = match prepared {
            Ok(()) => match self.shared.meter.route(&head.method, head.uri.path()) {
                Some(route) => self.write(route, head, body, caller).await,
                None => self.pass(Request::from_parts(head, body)).await,
            },
            Err(reason) => {
                drop(body);
                answer::error(StatusCode::BAD_REQUEST, "InvalidRequest", reason)
            }
        };
        if response.extensions().get::<Relayed>().is_some() {
            return response;
        }
        if let Some(closed) = body_closed
            && response.status() != StatusCode::REQUEST_TIMEOUT
        {
            caller.continue_as(Activity::Request);
            closed.await.ok();
        }
        // As the PDS does, or a browser would hide our answer from its script.
        response.headers_mut().insert(ACCESS_CONTROL_ALLOW_ORIGIN, HeaderValue::from_static("*"));
        response
    }

    /// Forwards a request that is not a write, unless it asks for the budget: the layer answers that.
    async fn pass(&self, request: Request<Body>) -> Response<Body> {
        if is_budget_path(request.uri().path()) {
            self.shared.recorder.restored().await;
        }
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
        body: Body,
        caller: &Caller,
    ) -> Response<Body> {
        let account = match self.shared.identity.verify(&head, route, &self.upstream).await {
            Ok(account) => account,
            Err(rejection) => return Box::pin(self.reject(route, head, body, rejection)).await,
        };
        let hash = self.shared.hasher.hash_one(account.as_str());
        caller.continue_as(Activity::Write { account: Some(hash) });
        let Some(encoding) = Encoding::of(&head.headers) else {
            head.extensions.insert(account);
            return self.meter(Request::from_parts(head, body), caller).await;
        };
        head.extensions.insert(account.clone());
        let (request, metered) =
            (Request::from_parts(head, body), |request| self.meter(request, caller));
        Box::pin(self.shared.decoders.run(account, caller, encoding, request, metered)).await
    }

    async fn meter(&self, request: Request<Body>, caller: &Caller) -> Response<Body> {
        let pds = service_fn(|mut request: Request<Body>| async {
            // It may have given up while its write was held.
            if caller.has_hung_up() {
                return Ok(forward::failed(Failure::HungUp));
            }
            let key = self.shared.bypass_key().filter(|_| !request.method().is_safe());
            if let Some(key) = key {
                key.add_to(request.headers_mut());
            }
            let mut response = forward(&self.upstream, request).await;
            if key.is_some() {
                bypass::warn_if_ignored(response.headers());
            }
            refund::mark_if_due(&mut response).await;
            Ok::<_, Infallible>(response)
        });
        let metered = |request| self.shared.meter.layer().layer(pds).oneshot(request);
        let Ok(response) = self.shared.recorder.run(request, metered).await;
        response
    }

    async fn reject(
        &self,
        route: &str,
        head: Parts,
        body: Body,
        rejection: Rejection,
    ) -> Response<Body> {
        static LOG: Throttle = Throttle::new();

        counters::unidentified_writes().increment(1);
        self.shared.recorder.record_unidentified();
        if LOG.is_due() {
            tracing::info!(route, reason = %rejection, "a write has no verified account");
        }
        if !self.shared.meter.is_enforced() {
            return forward(&self.upstream, Request::from_parts(head, body)).await;
        }
        rejection.into_response()
    }
}
