//! Tells callers their budget.

use std::{
    convert::Infallible,
    task::{Context, Poll},
};

use axum_core::{body::Body, extract::Request, response::Response};
use futures_util::future::BoxFuture;
use http::header::AUTHORIZATION;
use tower_service::Service;

use super::{admit::Admitter, response};
use crate::write_meter::account::Account;

/// A service that answers any request with the caller's budget.
///
/// [`WriteMeterLayer::budget_service`](super::WriteMeterLayer::budget_service) makes one, and has an
/// example.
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
        let (admitter, request) = (self.0.clone(), request.map(|_| Body::empty()));
        Box::pin(async move { Ok(answer(admitter, request, true).await) })
    }
}

/// Answers `GET /xrpc/_budget`, where a caller without credentials is told the defaults.
pub(super) async fn tell_budget(admitter: Admitter, request: Request) -> Response {
    let has_credentials = request.headers().contains_key(AUTHORIZATION);
    answer(admitter, request, has_credentials).await
}

async fn answer(admitter: Admitter, mut request: Request, may_reject: bool) -> Response {
    let account = match &admitter.auth {
        None => request.extensions_mut().remove::<Account>(),
        Some(auth) => match auth.run(&mut request).await {
            Err(rejection) if may_reject => return rejection,
            found => found.ok().flatten(),
        },
    };
    response::budget(&match account {
        Some(account) => admitter.meter.budget(&account).await,
        None => admitter.meter.default_budget(),
    })
}
