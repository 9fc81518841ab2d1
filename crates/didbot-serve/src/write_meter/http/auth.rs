//! Runs the host's extractor, behind a trait object so that the layer needs no type parameter.

use std::{marker::PhantomData, mem};

use axum_core::{
    extract::{FromRequestParts, Request},
    response::{IntoResponse, Response},
};
use futures_util::future::BoxFuture;

use crate::write_meter::account::Account;

pub(super) trait Authenticate: Send + Sync {
    /// Puts the request's [`Account`] into its extensions, or returns the host's rejection.
    fn run<'a>(&'a self, request: &'a mut Request) -> BoxFuture<'a, Result<(), Response>>;
}

pub(super) struct Extractor<A, S> {
    state: S,
    extractor: PhantomData<fn() -> A>,
}

impl<A, S> Extractor<A, S> {
    pub(super) fn new(state: S) -> Self {
        Self { state, extractor: PhantomData }
    }
}

impl<A, S> Authenticate for Extractor<A, S>
where
    A: FromRequestParts<S> + TryInto<Account> + Clone + Send + Sync + 'static,
    S: Send + Sync,
{
    fn run<'a>(&'a self, request: &'a mut Request) -> BoxFuture<'a, Result<(), Response>> {
        Box::pin(async move {
            let (mut parts, body) = mem::take(request).into_parts();
            let extracted = A::from_request_parts(&mut parts, &self.state).await;
            *request = Request::from_parts(parts, body);
            let extensions = request.extensions_mut();
            extensions.remove::<Account>();
            let value = extracted.map_err(IntoResponse::into_response)?;
            if let Ok(account) = value.clone().try_into() {
                extensions.insert::<Account>(account);
            }
            extensions.insert(value);
            Ok(())
        })
    }
}
