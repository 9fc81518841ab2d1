//! Why a request got no answer from the PDS.

use std::{error::Error, io};

use axum_core::body::Body;
use http::{Response, StatusCode};
use hyper_util::client::legacy;
use tower::BoxError;

use crate::{answer, counters, throttle::Throttle};

#[derive(Debug, thiserror::Error)]
pub(crate) enum Failure {
    /// Nothing was sent.
    #[error("The PDS could not be reached")]
    Unreachable(#[source] BoxError),
    #[error("The PDS gave no usable answer")]
    Broken(#[source] BoxError),
    #[error("The PDS did not answer in time")]
    Silent,
    #[error("The request's body broke off, or could not be decoded")]
    BrokenBody,
    #[error("The request's body did not arrive in time")]
    SlowBody,
    /// Nothing was sent.
    #[error("The caller hung up before its request was forwarded")]
    HungUp,
}

impl Failure {
    pub(crate) fn broken(cause: impl Into<BoxError>) -> Self {
        Self::Broken(cause.into())
    }

    pub(crate) fn into_response(self) -> Response<Body> {
        static LOG: Throttle = Throttle::new();

        let (status, error) = match self {
            Self::Unreachable(_) | Self::Broken(_) => (StatusCode::BAD_GATEWAY, "UpstreamFailure"),
            Self::Silent => (StatusCode::GATEWAY_TIMEOUT, "UpstreamTimeout"),
            Self::BrokenBody | Self::HungUp => (StatusCode::BAD_REQUEST, "InvalidRequest"),
            Self::SlowBody => (StatusCode::REQUEST_TIMEOUT, "RequestTimeout"),
        };
        let response = answer::error(status, error, &self.to_string());
        if status.is_server_error() {
            counters::upstream_failures(error).increment(1);
            if LOG.is_due() {
                tracing::warn!("{:#}", anyhow::Error::from(self));
            }
        }
        response
    }
}

impl From<legacy::Error> for Failure {
    fn from(error: legacy::Error) -> Self {
        let of_hyper = error.source().and_then(|cause| cause.downcast_ref::<hyper::Error>());
        // hyper calls a request canceled only if none of it was written.
        if error.is_connect() || of_hyper.is_some_and(hyper::Error::is_canceled) {
            return Self::Unreachable(error.into());
        }
        let cause = of_hyper.and_then(Error::source);
        let Some(of_body) = cause.filter(|cause| cause.is::<axum_core::Error>()) else {
            return Self::broken(error);
        };
        match of_body.source().and_then(|cause| cause.downcast_ref()).map(io::Error::kind) {
            Some(io::ErrorKind::TimedOut) => Self::SlowBody,
            _ => Self::BrokenBody,
        }
    }
}
