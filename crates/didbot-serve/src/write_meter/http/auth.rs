//! Runs the host's extractor, behind a trait object so that the layer needs no type parameter.

use std::{
    marker::PhantomData,
    mem,
    sync::{Arc, Mutex},
};

use axum_core::{
    extract::{FromRequestParts, Request},
    response::{IntoResponse, Response},
};
use futures_util::future::BoxFuture;
use http::request::Parts;

use crate::write_meter::{account::Account, sync::lock};

type Found = Result<Option<Account>, Response>;

pub(super) trait Authenticate: Send + Sync {
    /// Finds the request's account, or returns the host's rejection. The account is this layer's
    /// alone: another meter must not take it for the one that an auth layer has verified.
    fn run<'a>(&'a self, request: &'a mut Request) -> BoxFuture<'a, Found>;

    /// Whether a layer further out has left the extractor's value in the request.
    fn has_run(&self, request: &Request) -> bool;
}

/// Runs the extractor `A`. From its value, `keep` makes the account and a `K` for the extensions.
struct Extractor<A, K, S, F> {
    state: S,
    keep: F,
    types: PhantomData<fn() -> (A, K)>,
}

/// Leaves the value for handlers that take `Extension<A>`.
pub(super) fn as_extension<A, S>(state: S) -> impl Authenticate
where
    A: FromRequestParts<S> + TryInto<Account> + Clone + Send + Sync + 'static,
    S: Send + Sync,
{
    let keep = |value: A| (value.clone().try_into().ok(), value);
    Extractor { state, keep, types: PhantomData }
}

/// Leaves the value for [`take_authenticated`].
pub(super) fn for_taking<A, S>(
    state: S,
    account: impl Fn(&A) -> Option<Account> + Send + Sync,
) -> impl Authenticate
where
    A: FromRequestParts<S> + Send + 'static,
    S: Send + Sync,
{
    let keep = move |value: A| (account(&value), Authenticated(Arc::new(Mutex::new(Some(value)))));
    Extractor { state, keep, types: PhantomData }
}

impl<A, K, S, F> Authenticate for Extractor<A, K, S, F>
where
    A: FromRequestParts<S>,
    K: Clone + Send + Sync + 'static,
    S: Send + Sync,
    F: Fn(A) -> (Option<Account>, K) + Send + Sync,
{
    fn run<'a>(&'a self, request: &'a mut Request) -> BoxFuture<'a, Found> {
        Box::pin(async move {
            let (mut parts, body) = mem::take(request).into_parts();
            let extracted = A::from_request_parts(&mut parts, &self.state).await;
            *request = Request::from_parts(parts, body);
            let (account, kept) = (self.keep)(extracted.map_err(IntoResponse::into_response)?);
            request.extensions_mut().insert(kept);
            Ok(account)
        })
    }

    fn has_run(&self, request: &Request) -> bool {
        request.extensions().get::<K>().is_some()
    }
}

/// Extensions must be `Clone` and `Sync`, and an extractor's value need be neither.
struct Authenticated<A>(Arc<Mutex<Option<A>>>);

impl<A> Clone for Authenticated<A> {
    fn clone(&self) -> Self {
        Self(self.0.clone())
    }
}

/// Takes the value that the layer has already extracted from this request.
///
/// Call it first in your extractor, so that the work is not done again for the handler. It returns
/// `None` on a route that is not metered, and once the value has been taken. See
/// [`WriteMeterLayer::authenticate_with`](super::WriteMeterLayer::authenticate_with) for an example.
pub fn take_authenticated<A: Send + 'static>(parts: &mut Parts) -> Option<A> {
    lock(&parts.extensions.remove::<Authenticated<A>>()?.0).take()
}
