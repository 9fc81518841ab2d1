//! One request's way through the proxy. Its head is normalized. If it is metered, its token is
//! verified and its body decoded, and then the meter's layer decides whether it is forwarded.

mod body;
mod bypass;
mod caller;
mod decode;
mod forward;
mod head;
mod keyed_semaphore;
mod shared;

use std::{convert::Infallible, hash::BuildHasher, sync::Arc};

use axum_core::{body::Body, response::IntoResponse};
use didbot_budget::{PaidBy, Route, is_budget_path};
use didbot_serve::write_meter::{Refund, Refusal};
use http::{
    HeaderValue, Request, Response, StatusCode,
    header::{ACCESS_CONTROL_ALLOW_ORIGIN, CONTENT_LENGTH},
    request::Parts,
};
use hyper::body::Incoming;
use serde_json::json;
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

/// Where the scripts of the PDS's sign-in and account pages send their requests.
const PAGES_API: &str = "/@atproto/oauth-provider/~api/";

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
        let is_from_page = head.uri.path().starts_with(PAGES_API);
        let prepared = head::prepare(&mut head, &caller.address);
        let (body, body_closed) =
            body::wrap(body, &mut head.headers, caller, is_behind_front, &self.shared.meter);
        let mut response = match prepared {
            Ok(()) => match self.shared.policy.find(head.method.as_str(), head.uri.path()) {
                Some(route) => self.identify(route, head, body, caller).await,
                None => self.pass(head, body, caller).await,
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
        if is_from_page {
            word_for_page(&mut response);
        }
        // As the PDS does, or a browser would hide our answer from its script.
        response.headers_mut().insert(ACCESS_CONTROL_ALLOW_ORIGIN, HeaderValue::from_static("*"));
        response
    }

    /// Forwards a request that nobody pays for, unless it asks for the budget: the layer answers that.
    async fn pass(&self, mut head: Parts, body: Body, caller: &Caller) -> Response<Body> {
        if is_budget_path(head.uri.path()) {
            self.shared.recorder.restored().await;
        }
        head.extensions.insert(caller.peer);
        let pds = service_fn(|request| async {
            Ok::<_, Infallible>(forward(&self.upstream, request).await)
        });
        let request = Request::from_parts(head, body);
        let Ok(response) = self.shared.read_layer.layer(pds).oneshot(request).await;
        response
    }

    /// Finds who pays. Without an account, the layer has the caller's address pay.
    async fn identify(
        &self,
        route: &Route,
        mut head: Parts,
        body: Body,
        caller: &Caller,
    ) -> Response<Body> {
        let Shared { identity, hasher, decoders, has_addresses, .. } = &*self.shared;
        let account = match route.payer {
            PaidBy::Address => None,
            _ => match identity.verify(&head, &route.name, &self.upstream).await {
                Ok(account) => Some(account),
                Err(rejection) if route.needs_account() => {
                    return Box::pin(self.reject(route, head, body, rejection)).await;
                }
                Err(_) if route.is_unlisted() && !has_addresses => {
                    return Box::pin(self.pass(head, body, caller)).await;
                }
                Err(_) => None,
            },
        };
        let hash = account.as_ref().map(|account| hasher.hash_one(account.as_str()));
        caller.continue_as(Activity::Write { account: hash });

        let compressed = Encoding::of(&head.headers).map(|encoding| (encoding, account.clone()));
        match account {
            Some(account) => _ = head.extensions.insert(account),
            None => _ = head.extensions.insert(caller.peer),
        }
        let request = Request::from_parts(head, body);
        let metered = |request| self.meter(route, request, caller);
        let Some((encoding, account)) = compressed else { return metered(request).await };
        let max_bytes = self.shared.max_decoded_bytes();
        Box::pin(decoders.run(account, caller, encoding, max_bytes, request, metered)).await
    }

    async fn meter(
        &self,
        route: &Route,
        request: Request<Body>,
        caller: &Caller,
    ) -> Response<Body> {
        let pds = service_fn(|request| async {
            Ok::<_, Infallible>(self.forward_admitted(route, request, caller).await)
        });
        let metered = |request| self.shared.write_layer.layer(pds).oneshot(request);
        let Ok(response) = self.shared.recorder.run(request, metered).await;
        response
    }

    async fn forward_admitted(
        &self,
        route: &Route,
        mut request: Request<Body>,
        caller: &Caller,
    ) -> Response<Body> {
        // It may have given up while its write was held.
        if caller.has_hung_up() {
            return forward::failed(Failure::HungUp);
        }
        caller.note_forwarded();
        // On any other route, an account's token would lift the PDS's limits on logins and the like.
        let is_write = route.needs_account() && !request.method().is_safe();
        let key = self.shared.bypass_key().filter(|_| is_write);
        if let Some(key) = key {
            key.add_to(request.headers_mut());
        }
        let mut response = forward(&self.upstream, request).await;
        if key.is_some() {
            bypass::warn_if_ignored(response.headers());
        }
        if response.status() == StatusCode::TOO_MANY_REQUESTS
            || route.needs_account() && forward::is_about_token(&mut response, route).await
        {
            response.extensions_mut().insert(Refund);
        }
        response
    }

    async fn reject(
        &self,
        route: &Route,
        head: Parts,
        body: Body,
        rejection: Rejection,
    ) -> Response<Body> {
        static LOG: Throttle = Throttle::new();

        counters::unidentified_writes().increment(1);
        self.shared.recorder.record_unidentified();
        if LOG.is_due() {
            let route = &*route.name;
            tracing::info!(route, reason = %rejection, "a write has no verified account");
        }
        if !self.shared.meter.is_enforced() {
            return forward(&self.upstream, Request::from_parts(head, body)).await;
        }
        rejection.into_response()
    }
}

/// The PDS's pages read only OAuth's form of an error, and show a text of their own for each name.
/// For this one they say that the request was denied and to try again, with ours as its detail.
fn word_for_page(response: &mut Response<Body>) {
    if let Some(refusal) = response.extensions().get::<Refusal>() {
        let error = json!({ "error": "access_denied", "error_description": refusal.to_string() });
        *response.body_mut() = error.to_string().into();
        response.headers_mut().remove(CONTENT_LENGTH);
    }
}
