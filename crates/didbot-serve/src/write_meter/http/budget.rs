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
use crate::write_meter::{account::Account, meter::WriteMeter};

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
        let (admitter, mut request) = (self.0.clone(), request.map(|_| Body::empty()));
        Box::pin(async move {
            if let Some(auth) = &admitter.auth
                && let Err(rejection) = auth.run(&mut request).await
            {
                return Ok(rejection);
            }
            Ok(answer(&admitter.meter, request).await)
        })
    }
}

/// Answers `GET /xrpc/_budget`, where a caller without credentials is told the defaults.
pub(super) async fn tell_budget(admitter: Admitter, mut request: Request) -> Response {
    let has_credentials = request.headers().contains_key(AUTHORIZATION);
    if let Some(auth) = &admitter.auth
        && let Err(rejection) = auth.run(&mut request).await
        && has_credentials
    {
        return rejection;
    }
    answer(&admitter.meter, request).await
}

async fn answer(meter: &WriteMeter, mut request: Request) -> Response {
    response::budget(&match request.extensions_mut().remove::<Account>() {
        Some(account) => meter.budget(&account).await,
        None => meter.default_budget(),
    })
}
