//! Access tokens, of password sessions and of OAuth. The PDS signs both with its secret.

use std::{env, fs};

use anyhow::{Context, ensure};
use base64::{Engine, prelude::BASE64_URL_SAFE_NO_PAD as BASE64};
use didbot_serve::write_meter::Account;
use hmac::{Hmac, KeyInit, Mac};
use serde_json::json;
use sha2::{Digest, Sha256};

use super::{
    jwt::{Jwt, did_account},
    rejection::{Rejection, Scheme},
    signatures::Signatures,
};
use crate::pds::Client;

/// The only scope that the proxy gives an account. Its value is an OAuth token's `client_id`.
pub(crate) const APP_SCOPE: &str = "app";
/// An app picks its own `client_id`, and the journal keeps it with each call. A longer one is hashed.
const MAX_APP_BYTES: usize = 256;

/// The PDS's `PDS_JWT_SECRET`. It has no `Debug`, so it cannot be logged.
pub(crate) struct Secret {
    key: Hmac<Sha256>,
    pub(super) signatures: Signatures,
}

impl Secret {
    pub(crate) fn from_env(name: &str) -> anyhow::Result<Self> {
        // Not `env::var`, whose error would quote the value.
        let secret = env::var_os(name).unwrap_or_default();
        Self::new(secret.as_encoded_bytes()).with_context(|| {
            format!("set {name} to the PDS's secret, or name a file in proxy.jwt_secret_file")
        })
    }

    pub(crate) fn from_file(path: &std::path::Path) -> anyhow::Result<Self> {
        let read = || {
            let text = fs::read_to_string(path)?;
            Self::new(text.trim_start_matches('\u{feff}').trim().as_bytes())
        };
        read().with_context(|| format!("proxy.jwt_secret_file {}", path.display()))
    }

    pub(super) fn new(secret: &[u8]) -> anyhow::Result<Self> {
        ensure!(!secret.is_empty(), "there is no secret to verify tokens with");
        Ok(Self { key: Hmac::new_from_slice(secret)?, signatures: Signatures::default() })
    }

    /// Asks the PDS, with a token that names no account and expired in 1970. It checks the
    /// signature first, so it says `ExpiredToken` if the secret is its own, and `InvalidToken` if not.
    pub(super) async fn is_that_of(&self, upstream: &Client) -> bool {
        let audience = upstream.describe_server().await.unwrap_or_default().did;
        let parts =
            [json!({ "typ": "at+jwt", "alg": "HS256" }), json!({ "aud": audience, "exp": 1 })];
        let signed = parts.map(|part| BASE64.encode(part.to_string())).join(".");
        let token = format!("{signed}.{}", BASE64.encode(self.sign(&signed)));
        matches!(upstream.token_error(&token).await, Ok(Some(error)) if error == "ExpiredToken")
    }

    pub(super) fn sign(&self, text: &str) -> impl AsRef<[u8]> {
        self.key.clone().chain_update(text).finalize().into_bytes()
    }

    fn has_signed(&self, jwt: &Jwt<'_>) -> bool {
        if jwt.header.alg != "HS256" {
            return false;
        }
        let is_good = self.key.clone().chain_update(jwt.signed).verify_slice(jwt.signature).is_ok();
        self.signatures.note(is_good);
        is_good
    }
}

/// The checks come in the PDS's order, so that a token with two faults gets the PDS's answer.
pub(super) fn verify(
    jwt: &Jwt<'_>,
    now: f64,
    scheme: Scheme,
    secret: &Secret,
) -> Result<Account, Rejection> {
    if !secret.has_signed(jwt) || jwt.header.typ != "at+jwt" {
        return Err(Rejection::Invalid(scheme));
    }
    if jwt.is_expired(now) {
        return Err(Rejection::Expired(scheme));
    }
    if jwt.claims.cnf.is_some() != (scheme == Scheme::Dpop) {
        return Err(Rejection::WrongScheme(scheme));
    }
    let account = did_account(&jwt.claims.sub).ok_or(Rejection::Invalid(scheme))?;
    Ok(match &*jwt.claims.client_id {
        "" => account,
        app if app.len() > MAX_APP_BYTES => account.with_scope(APP_SCOPE, hex_digest(app)),
        app => account.with_scope(APP_SCOPE, app),
    })
}

fn hex_digest(text: &str) -> String {
    Sha256::digest(text).iter().map(|byte| format!("{byte:02x}")).collect()
}
