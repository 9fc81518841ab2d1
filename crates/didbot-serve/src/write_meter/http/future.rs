use std::{
    fmt,
    pin::Pin,
    sync::Arc,
    task::{Context, Poll, ready},
};

use axum_core::{BoxError, body::Body, extract::Request, response::Response};
use bytes::Bytes;
use didbot_budget::Outcome;
use futures_util::{FutureExt, future::BoxFuture};
use pin_project_lite::pin_project;
use tower_service::Service;

use super::response::{self, HeaderStyle, OnRefusal};
use crate::write_meter::{
    calls::CallsLeft,
    charge::{Settlement, Spent},
    permit::Permit,
    refusal::Refusal,
    store::Quota,
    upload::Upload,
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
    pub(super) calls_left: Option<CallsLeft>,
    /// Set if its body was still arriving. It then has the charge, and may yet refuse the call.
    pub(super) upload: Option<(Arc<Upload>, Option<Arc<OnRefusal>>)>,
}

impl Admitted {
    pub(super) fn free(style: HeaderStyle) -> Self {
        Self { permit: Permit::free(), style, calls_left: None, upload: None }
    }

    /// The answer to an upload that the meter has cut off. What came until then stays charged,
    /// unless the handler's own answer says otherwise.
    fn cut_off(&self, of_handler: Option<&Response>) -> Option<Response> {
        let (upload, on_refusal) = self.upload.as_ref()?;
        let mut response = response::refusal(upload.refusal()?, self.style, on_refusal.as_deref());
        if let Settlement::Spent(spent) = of_handler.map_or(Settlement::UNCHANGED, settlement) {
            response.extensions_mut().insert(spent);
        } else {
            response.extensions_mut().insert(Refund);
        }
        Some(response)
    }

    async fn settle(mut self, settlement: Settlement, mut response: Response) -> Response {
        let quota = match self.upload.take() {
            Some((upload, _)) => upload.settle(settlement).await,
            None => self.permit.close(settlement).await,
        };
        self.add_headers(&mut response, quota);
        response
    }

    fn add_headers(&self, response: &mut Response, quota: Option<Quota>) {
        let quota = match self.calls_left {
            None => quota,
            Some(calls) => quota.into_iter().chain([calls.quota()]).min_by_key(Quota::calls),
        };
        if let Some(quota) = quota {
            self.style.add_to_admitted(response, &quota);
        }
    }
}

/// What a response says of its request's cost. A [`Refusal`] is that of a meter further in.
fn settlement(response: &Response) -> Settlement {
    let extensions = response.extensions();
    let spent = extensions.get::<Spent>().copied();
    let did_nothing = spent.is_none() && extensions.get::<Refusal>().is_some();
    if did_nothing || extensions.get::<Refund>().is_some() {
        return Settlement::Refund;
    }
    let is_failure = response.status().is_client_error();
    let by_status = if is_failure { Outcome::Failure } else { Outcome::Success };
    let said = spent.and_then(|spent| spent.outcome).or(extensions.get().copied());
    let outcome = said.unwrap_or(by_status);
    Settlement::Spent(spent.map_or(outcome.into(), |spent| spent.with_outcome(outcome)))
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
                    let mut result =
                        ready!(response.poll(cx)).map(|response| response.map(Body::new));
                    // Either way it is let go of, so the call is not in flight while this future is kept.
                    if let (Some(usual), Ok(response)) = (&*admitted, &mut result)
                        && usual.upload.is_none()
                        && !usual.permit.is_changed_by(settlement(response))
                    {
                        if usual.style.tells_limits() {
                            usual.add_headers(response, usual.permit.quota());
                        }
                        *admitted = None;
                    }
                    let Some(admitted) = admitted.take() else { return Poll::Ready(result) };
                    let response = admitted.cut_off(result.as_ref().ok()).map_or(result, Ok)?;
                    Self::answer(admitted.settle(settlement(&response), response).boxed())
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
