//! Whose write it is.
//!
//! An account comes only from a token whose signature was checked here. Otherwise anyone could
//! spend another's budget, or write on a made-up account's. What needs the PDS's state (revocation,
//! scopes, DPoP proofs) is left to the PDS, and refunded when it says no.

mod access;
mod hosted;
mod jwt;
mod keys;
mod public_key;
mod rejection;
mod service;
mod signatures;
#[cfg(test)]
mod tests;

use std::{
    sync::Arc,
    time::{SystemTime, UNIX_EPOCH},
};

use axum_core::extract::FromRequestParts;
use didbot_serve::write_meter::Account;
use http::{header::AUTHORIZATION, request::Parts};

pub(crate) use self::{
    access::{APP_SCOPE, Secret},
    rejection::Rejection,
    signatures::Verdict,
};
use self::{jwt::Jwt, keys::Keys, rejection::Scheme};
use crate::pds::Client;

pub(crate) struct Identity {
    secret: Secret,
    keys: Keys,
}

impl Identity {
    pub(crate) fn new(secret: Secret) -> Self {
        Self { secret, keys: Keys::default() }
    }

    /// What the tokens so far say about the secret. On a quiet host a stranger's forged tokens may be
    /// the only recent ones, so before the secret is called wrong, the PDS is asked.
    pub(crate) async fn secret_verdict(&self, upstream: &Client) -> Verdict {
        let signatures = &self.secret.signatures;
        if signatures.verdict() == Verdict::Wrong && self.secret.is_that_of(upstream).await {
            signatures.note(true);
        }
        signatures.verdict()
    }

    /// The account behind a request to `route`.
    pub(crate) async fn verify(
        &self,
        request: &Parts,
        route: &str,
        upstream: &Client,
    ) -> Result<Account, Rejection> {
        let (scheme, token) = credentials(request)?;
        let mut buffer = Vec::new();
        let jwt = Jwt::parse(token, &mut buffer).ok_or(Rejection::Invalid(scheme))?;

        // The PDS tells the two kinds of token apart in the same way.
        if route == "uploadBlob" && scheme == Scheme::Bearer && jwt.claims.lxm.is_some() {
            return Box::pin(service::verify(&jwt, now(), request, &self.keys, upstream)).await;
        }
        access::verify(&jwt, now(), scheme, &self.secret)
    }
}

/// The account of an access token, as an extractor for the meter's layer.
#[derive(Clone)]
pub(crate) struct SignedIn(Account);

impl FromRequestParts<Arc<Identity>> for SignedIn {
    type Rejection = Rejection;

    async fn from_request_parts(
        request: &mut Parts,
        identity: &Arc<Identity>,
    ) -> Result<Self, Rejection> {
        let (scheme, token) = credentials(request)?;
        let mut buffer = Vec::new();
        let jwt = Jwt::parse(token, &mut buffer).ok_or(Rejection::Invalid(scheme))?;
        access::verify(&jwt, now(), scheme, &identity.secret).map(Self)
    }
}

impl From<SignedIn> for Account {
    fn from(SignedIn(account): SignedIn) -> Self {
        account
    }
}

/// In Unix seconds, as a token's `exp` is.
fn now() -> f64 {
    SystemTime::now().duration_since(UNIX_EPOCH).unwrap_or_default().as_secs_f64()
}

/// Reads the first `Authorization` header, as the PDS does.
fn credentials(request: &Parts) -> Result<(Scheme, &str), Rejection> {
    let header = request.headers.get(AUTHORIZATION).filter(|header| !header.is_empty());
    let header = header.ok_or(Rejection::Missing)?;
    let (scheme, token) = str::from_utf8(header.as_bytes())
        .ok()
        .and_then(|text| text.split_once(' '))
        .filter(|(_, token)| !token.contains(' '))
        .ok_or(Rejection::MalformedHeader)?;
    if scheme.eq_ignore_ascii_case("Bearer") {
        Ok((Scheme::Bearer, token))
    } else if scheme.eq_ignore_ascii_case("DPoP") {
        Ok((Scheme::Dpop, token))
    } else {
        Err(Rejection::MalformedHeader)
    }
}
