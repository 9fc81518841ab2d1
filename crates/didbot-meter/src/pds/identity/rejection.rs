//! Why a request has no account, answered as the PDS would: clients refresh their tokens on its
//! exact status, `error` and challenge.

use axum_core::{body::Body, response::IntoResponse};
use http::{
    HeaderValue, Response, StatusCode,
    header::{ACCESS_CONTROL_EXPOSE_HEADERS, WWW_AUTHENTICATE},
};

use self::Scheme::{Bearer, Dpop};
use crate::{answer, pds::Failure};

const DPOP_CHALLENGE: &str = concat!(
    r#"DPoP algs="RS256 RS384 RS512 PS256 PS384 PS512 ES256 ES256K ES384 ES512", "#,
    r#"error="invalid_token""#,
);

/// The scheme of an `Authorization` header.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Scheme {
    Bearer,
    Dpop,
}

#[derive(Debug, thiserror::Error)]
pub(crate) enum Rejection {
    #[error("Authentication Required")]
    Missing,
    #[error("The Authorization header must be Bearer or DPoP, a space, and a token")]
    MalformedHeader,
    #[error("Token could not be verified")]
    Invalid(Scheme),
    #[error("Token has expired")]
    Expired(Scheme),
    #[error("An OAuth token must be sent as DPoP, and any other as Bearer")]
    WrongScheme(Scheme),
    #[error("{message}")]
    Service { error: &'static str, message: &'static str },
    #[error(transparent)]
    KeyUnavailable(Failure),
}

impl IntoResponse for Rejection {
    fn into_response(self) -> Response<Body> {
        let (bad_request, unauthorized) = (StatusCode::BAD_REQUEST, StatusCode::UNAUTHORIZED);
        let (status, error, challenge) = match self {
            Self::Missing => (unauthorized, "AuthMissing", None),
            Self::MalformedHeader | Self::Invalid(Bearer) | Self::WrongScheme(Bearer) => {
                (bad_request, "InvalidToken", None)
            }
            Self::Expired(Bearer) => (bad_request, "ExpiredToken", None),
            Self::Invalid(Dpop) | Self::Expired(Dpop) | Self::WrongScheme(Dpop) => {
                (unauthorized, "invalid_token", Some(DPOP_CHALLENGE))
            }
            Self::Service { error, .. } => (unauthorized, error, None),
            Self::KeyUnavailable(failure) => return failure.into_response(),
        };

        let mut response = answer::error(status, error, &self.to_string());
        if let Some(challenge) = challenge {
            let headers = response.headers_mut();
            headers.insert(WWW_AUTHENTICATE, HeaderValue::from_static(challenge));
            headers.insert(
                ACCESS_CONTROL_EXPOSE_HEADERS,
                HeaderValue::from_static("WWW-Authenticate"),
            );
        }
        response
    }
}
