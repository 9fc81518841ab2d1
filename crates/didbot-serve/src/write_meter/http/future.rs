use std::{
    fmt,
    pin::Pin,
    task::{Context, Poll, ready},
};

use axum_core::{BoxError, body::Body, extract::Request, response::Response};
use bytes::Bytes;
use didbot_budget::Outcome;
use futures_util::{FutureExt, future::BoxFuture};
use pin_project_lite::pin_project;
use tower_service::Service;

use super::response::HeaderStyle;
use crate::write_meter::{
    charge::{Settlement, Spent},
    permit::Permit,
    refusal::Refusal,
};

/// Put this into a response's extensions to give back the charge for a request that wrote nothing.
///
/// Without it an admitted write stays charged, whatever the handler answers. See
/// [`Permit::refund`] for what comes back.
///
/// ```
/// # use didbot_serve::write_meter::Refund;
/// use axum::{Extension, http::StatusCode, response::IntoResponse};
///
/// async fn already_there() -> impl IntoResponse {
///     (StatusCode::CONFLICT, Extension(Refund))
/// }
/// ```
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Refund;

/// What an admitted request holds until its response's head is ready.
pub(super) struct Admitted {
    pub(super) permit: Permit,
    pub(super) style: HeaderStyle,
}

impl Admitted {
    async fn settle(self, settlement: Settlement, mut response: Response) -> Response {
        let quota = self.permit.close(settlement).await;
        self.style.add_to_admitted(&mut response, quota);
        response
    }
}

/// What a response says of its request's cost. A [`Refusal`] is that of a meter further in.
fn settlement(response: &Response) -> Settlement {
    let extensions = response.extensions();
    if extensions.get::<Refund>().is_some() || extensions.get::<Refusal>().is_some() {
        return Settlement::Refund;
    }
    let is_failure = response.status().is_client_error();
    let outcome = if is_failure { Outcome::Failure } else { Outcome::Success };
    let spent = extensions.get::<Spent>().copied().unwrap_or(outcome.into());
    Settlement::Spent(spent.with_outcome(spent.outcome.unwrap_or(outcome)))
}

/// Ends with a request for the handler, or with the answer that is sent instead.
type Admission = BoxFuture<'static, Result<(Admitted, Request), Response>>;

pin_project! {
    /// The future of a [`WriteMeterService`](super::WriteMeterService).
    pub struct ResponseFuture<S> where S: Service<Request> {
        #[pin]
        state: State<S, S::Future>,
    }
}

pin_project! {
    #[project = Projection]
    enum State<S, F> {
        Deciding { admission: Admission, inner: S },
        Handling { #[pin] response: F, admitted: Option<Admitted> },
        Answering { response: BoxFuture<'static, Response> },
    }
}

impl<S: Service<Request>> ResponseFuture<S> {
    pub(super) fn decide(admission: Admission, inner: S) -> Self {
        Self { state: State::Deciding { admission, inner } }
    }

    pub(super) fn handle(response: S::Future, admitted: Option<Admitted>) -> Self {
        Self { state: State::Handling { response, admitted } }
    }

    pub(super) fn answer(response: BoxFuture<'static, Response>) -> Self {
        Self { state: State::Answering { response } }
    }
}

impl<S, B> Future for ResponseFuture<S>
where
    S: Service<Request, Response = Response<B>>,
    B: http_body::Body<Data = Bytes, Error: Into<BoxError>> + Send + 'static,
{
    type Output = Result<Response, S::Error>;

    fn poll(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<Self::Output> {
        loop {
            let next = match self.as_mut().project().state.project() {
                Projection::Deciding { admission, inner } => match ready!(admission.poll_unpin(cx))
                {
                    Ok((admitted, request)) => Self::handle(inner.call(request), Some(admitted)),
                    Err(response) => return Poll::Ready(Ok(response)),
                },
                Projection::Handling { response, admitted } => {
                    let result = ready!(response.poll(cx));
                    let mut response = result.inspect_err(|_| *admitted = None)?.map(Body::new);
                    // It is taken, so that the call is no longer in flight even if this future is kept.
                    let Some(admitted) = admitted.take() else { return Poll::Ready(Ok(response)) };
                    let settlement = settlement(&response);
                    if !admitted.permit.is_changed_by(settlement) {
                        admitted.style.add_to_admitted(&mut response, admitted.permit.quota());
                        return Poll::Ready(Ok(response));
                    }
                    Self::answer(admitted.settle(settlement, response).boxed())
                }
                Projection::Answering { response } => return response.poll_unpin(cx).map(Ok),
            };
            self.set(next);
        }
    }
}

impl<S: Service<Request>> fmt::Debug for ResponseFuture<S> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("ResponseFuture").finish_non_exhaustive()
    }
}
