//! Takes a token apart. Nothing here is verified.

use std::borrow::Cow;

use base64::{Engine, prelude::BASE64_URL_SAFE_NO_PAD};
use didbot_serve::write_meter::Account;
use serde::{Deserialize, de::IgnoredAny};

pub(super) struct Jwt<'a> {
    pub(super) header: Header<'a>,
    pub(super) claims: Claims<'a>,
    /// The text that the signature covers.
    pub(super) signed: &'a [u8],
    pub(super) signature: &'a [u8],
}

#[derive(Deserialize)]
pub(super) struct Header<'a> {
    #[serde(borrow)]
    pub(super) alg: Cow<'a, str>,
    #[serde(borrow, default)]
    pub(super) typ: Cow<'a, str>,
}

/// A claim of text that is absent reads as empty.
#[derive(Deserialize)]
pub(super) struct Claims<'a> {
    #[serde(borrow, default)]
    pub(super) sub: Cow<'a, str>,
    #[serde(borrow, default)]
    pub(super) iss: Cow<'a, str>,
    /// The app that an OAuth token was issued to.
    #[serde(borrow, default)]
    pub(super) client_id: Cow<'a, str>,
    pub(super) exp: Option<f64>,
    /// The one method that a service token is good for.
    pub(super) lxm: Option<String>,
    /// Binds an OAuth token to its client's DPoP key.
    pub(super) cnf: Option<IgnoredAny>,
}

impl<'a> Jwt<'a> {
    /// Decodes all three parts into `buffer`, so that a token costs one allocation.
    pub(super) fn parse(token: &'a str, buffer: &'a mut Vec<u8>) -> Option<Self> {
        let (signed, signature) = token.rsplit_once('.')?;
        let (header, claims) = signed.split_once('.')?;

        buffer.reserve(token.len());
        let mut decode = |part| {
            BASE64_URL_SAFE_NO_PAD.decode_vec(part, buffer).ok()?;
            Some(buffer.len())
        };
        let (header_end, claims_end, _) = (decode(header)?, decode(claims)?, decode(signature)?);

        Some(Self {
            header: serde_json::from_slice(&buffer[..header_end]).ok()?,
            claims: serde_json::from_slice(&buffer[header_end..claims_end]).ok()?,
            signed: signed.as_bytes(),
            signature: &buffer[claims_end..],
        })
    }

    pub(super) fn is_expired(&self, now: f64) -> bool {
        self.claims.exp.is_some_and(|exp| exp <= now)
    }
}

/// The account that a claim names, if it is a DID.
pub(super) fn did_account(did: &str) -> Option<Account> {
    did.starts_with("did:").then(|| did.parse().ok())?
}
