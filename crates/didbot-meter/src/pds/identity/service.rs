//! Service tokens, which an account's own key signs. Video uploads arrive with one.

use didbot_serve::write_meter::Account;
use http::request::Parts;

use super::{
    jwt::{Jwt, did_account},
    keys::Keys,
    rejection::Rejection,
};
use crate::pds::Client;

/// The checks come in the PDS's order and have its names. The audience is left to the PDS, which
/// alone knows its own DID.
pub(super) async fn verify(
    jwt: &Jwt<'_>,
    now: f64,
    request: &Parts,
    keys: &Keys,
    upstream: &Client,
) -> Result<Account, Rejection> {
    let reject = |error, message| Err(Rejection::Service { error, message });

    if matches!(&*jwt.header.typ, "at+jwt" | "refresh+jwt" | "dpop+jwt") {
        return reject("BadJwtType", "A service token cannot be of this type");
    }
    if jwt.claims.iss.is_empty() || jwt.claims.exp.is_none() {
        return reject("BadJwt", "A service token needs an issuer and an expiry");
    }
    if jwt.is_expired(now) {
        return reject("JwtExpired", "The service token has expired");
    }
    let method = request.uri.path().trim_end_matches('/').rsplit('/').next();
    if jwt.claims.lxm.as_deref() != method {
        return reject("BadJwtLexiconMethod", "The service token is for another method");
    }
    // A fragment names one of the account's services. It must not make a second budget.
    let Some(account) = jwt.claims.iss.split('#').next().and_then(did_account) else {
        return reject("BadJwtIss", "The service token's issuer is not a DID");
    };
    match keys.has_signed(&account, jwt, &request.headers, upstream).await {
        Ok(true) => Ok(account),
        Ok(false) => reject(
            "BadJwtSignature",
            "The service token is not signed with the key of an active account on this server",
        ),
        Err(failure) => Err(Rejection::KeyUnavailable(failure)),
    }
}
