//! Prices a request as the server will.

use std::{io, mem};

use didbot_budget::{Budget, Call};
use http::header::CONTENT_LENGTH;
use http_body::Body as _;
use http_body_util::{BodyExt, Limited};
use reqwest::Request;
use reqwest_middleware::{Error, Result};
use serde::Deserialize;
use serde_json::Value;

use super::account::CREDENTIALS;
use crate::schedule::{Charge, is_own};

/// The keys under which a login names its account.
const LOGIN_KEYS: [&str; 3] = ["identifier", "username", "email"];
const MAX_LOGIN_BYTES: usize = 4096;
/// A shorter segment with a digit among letters is a name, such as `v2beta1` or `ec2`.
const MIN_ID_BYTES: usize = 8;

/// The call that `request` makes, or `None` if it is not metered. Like the server, this reads a
/// streamed body first, up to its route's limit, if its price cannot be known otherwise.
pub(super) async fn price(budget: &Budget, request: &mut Request) -> Result<Option<Call>> {
    let Some(call) = budget.route(request.method().as_str(), request.url().path()) else {
        return Ok(None);
    };
    let route = budget.policy().route(call.name());
    // With no account, an unlisted write is free.
    if route.is_unlisted() && !is_own(budget) {
        return Ok(None);
    }
    let declared =
        request.headers().get(CONTENT_LENGTH).and_then(|text| text.to_str().ok()?.parse().ok());
    let (Some(max_bytes), Some(body)) = (route.max_bytes, request.body_mut()) else {
        return Ok(Some(call));
    };
    let length = body.size_hint().exact().or(declared);
    // An unlisted write may be on a part of the app that has no meter, so only the server can fail it.
    if route.is_unlisted() {
        let most = budget.bytes().map_or(max_bytes, |bytes| bytes.burst().min(max_bytes));
        return Ok((length <= Some(most)).then(|| call.with_bytes(length.unwrap_or(0))));
    }
    let is_priced_unread = length.is_some() && !route.reads_body();
    let has_limit = budget.is_enforced() && max_bytes < u64::MAX;
    if body.as_bytes().is_none() && !is_priced_unread && has_limit {
        let limited = Limited::new(&mut *body, max_bytes.try_into().unwrap_or(usize::MAX));
        let unread = |error| {
            let message =
                format!("cannot read a streamed body of up to {max_bytes} bytes: {error}");
            Error::middleware(io::Error::other(message))
        };
        *body = limited.collect().await.map_err(unread)?.to_bytes().into();
    }
    let Some(bytes) = request.body().and_then(|body| body.as_bytes()) else {
        return Ok(Some(call.with_bytes(length.unwrap_or(0))));
    };
    // A batch that cannot be counted goes as one op, for the server to say what is wrong with it.
    let priced = budget.price(request.method().as_str(), request.url().path(), bytes);
    Ok(priced.unwrap_or_else(|_| Some(call.with_bytes(bytes.len() as u64))))
}

/// What `request` is assumed to spend of a limit that is told only in response headers.
///
/// A stock PDS counts all record writes together, in points: 3 for a create, 2 for an update and
/// 1 for a delete. Any other request is 1 point, and is counted with the others to its endpoint.
pub(super) fn endpoint_charge(call: Option<&Call>, request: &Request) -> Charge {
    let points = match call.map(Call::name) {
        Some("createRecord") => 3,
        Some("putRecord") => 2,
        Some("deleteRecord") => 1,
        Some("applyWrites") => batch_points(request).unwrap_or(1).max(1),
        _ => return Charge::for_endpoint(&endpoint(call, request), 1),
    };
    Charge::for_endpoint("record writes", points)
}

fn batch_points(request: &Request) -> Option<u64> {
    #[derive(Deserialize)]
    struct Batch {
        writes: Vec<Write>,
    }
    #[derive(Deserialize)]
    struct Write {
        #[serde(default, rename = "$type")]
        kind: String,
    }

    let batch: Batch = serde_json::from_slice(request.body()?.as_bytes()?).ok()?;
    let points = |write: &Write| match write.kind.rsplit('#').next() {
        Some("create") => 3,
        Some("update") => 2,
        _ => 1,
    };
    Some(batch.writes.iter().map(points).sum())
}

/// A request's method and path without the ids in it, and the account that it logs in. The ids stay
/// if they are scopes, which a meter counts apart.
fn endpoint(call: Option<&Call>, request: &Request) -> String {
    let has_scopes = call.is_some_and(|call| call.scopes().next().is_some());
    let mut previous = "";
    let segments = request.url().path().split('/').map(|segment| {
        let is_method = mem::replace(&mut previous, segment) == "xrpc";
        let digits = segment.bytes().filter(u8::is_ascii_digit).count();
        let is_id = digits > 0 && (digits == segment.len() || segment.len() >= MIN_ID_BYTES);
        if is_id && !is_method && !has_scopes { "*" } else { segment }
    });
    let path = Vec::from_iter(segments).join("/");
    format!("{} {path} {}", request.method(), login(request).unwrap_or_default())
}

/// Servers count logins for each account, which only the body names.
fn login(request: &Request) -> Option<String> {
    // A login often has a cookie already.
    let has_credentials =
        CREDENTIALS.iter().any(|&name| name != "cookie" && request.headers().contains_key(name));
    let body = request.body()?.as_bytes()?;
    if has_credentials || body.len() > MAX_LOGIN_BYTES {
        return None;
    }
    let fields = serde_json::from_slice(body)
        .unwrap_or_else(|_| Value::from_iter(form_urlencoded::parse(body)));
    LOGIN_KEYS.iter().find_map(|key| Some(fields.get(key)?.as_str()?.to_owned()))
}
