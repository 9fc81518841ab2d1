//! Tells callers their budget.

use std::{
    convert::Infallible,
    task::{Context, Poll},
};

use axum_core::{body::Body, extract::Request, response::Response};
use futures_util::{FutureExt, future::BoxFuture};
use http::header::AUTHORIZATION;
use tower_service::Service;

use super::{admit::Admitter, response};
use crate::write_meter::account::Account;

/// Answers any request with the caller's budget. See
/// [`WriteMeterLayer::budget_service`](super::WriteMeterLayer::budget_service).
#[derive(Clone, Debug)]
pub struct BudgetService(pub(super) Admitter);

impl<B> Service<Request<B>> for BudgetService {
    type Response = Response;
    type Error = Infallible;
    type Future = BoxFuture<'static, Result<Response, Infallible>>;

    fn poll_ready(&mut self, _: &mut Context<'_>) -> Poll<Result<(), Infallible>> {
        Poll::Ready(Ok(()))
    }

    fn call(&mut self, request: Request<B>) -> Self::Future {
        tell_budget(self.0.clone(), request.map(|_| Body::empty())).map(Ok).boxed()
    }
}

/// A caller without credentials is told the defaults.
pub(super) async fn tell_budget(
    Admitter { meter, auth, .. }: Admitter,
    mut request: Request,
) -> Response {
    let has_credentials = request.headers().contains_key(AUTHORIZATION);
    if let Some(auth) = &auth
        && let Err(rejection) = auth.run(&mut request).await
        && has_credentials
    {
        return rejection;
    }
    response::budget(&match request.extensions_mut().remove::<Account>() {
        Some(account) => meter.budget(&account).await,
        None => meter.default_budget(),
    })
}
