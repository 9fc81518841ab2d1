//! Tells accounts apart by their credentials, and fetches each one's budget.

use std::{
    collections::HashMap,
    hash::{BuildHasher, RandomState},
    sync::{Arc, Mutex},
    time::Duration,
};

use base64::{Engine, prelude::BASE64_URL_SAFE_NO_PAD};
use didbot_budget::{BUDGET_PATH, Budget};
use http::{Extensions, HeaderMap, HeaderName, Method, StatusCode};
use http_body_util::{BodyExt, Limited};
use reqwest::{Body, Request};
use reqwest_middleware::Next;
use serde_json::Value;
use tokio::time::{Instant, timeout};

use crate::{
    driver::lock,
    pacer::Pacer,
    schedule::{Schedule, is_default, is_own},
};

pub(super) const CREDENTIALS: [&str; 4] = ["authorization", "x-api-key", "api-key", "cookie"];

const MAX_BUDGET_BYTES: usize = 1 << 20;
const FETCH_TIMEOUT: Duration = Duration::from_secs(10);
/// The least time between two fetches, however many refusals there are. Each failure doubles it.
const FETCH_INTERVAL: Duration = Duration::from_secs(1);
const MAX_FETCH_INTERVAL: Duration = Duration::from_hours(1);
/// How often the budget is fetched while a request waits for one of its limits.
const REFRESH_INTERVAL: Duration = Duration::from_mins(1);
/// How many writes may have the budget fetched at once. The first ones may be steps of a login.
const EAGER_FETCHES: u32 = 3;

/// The accounts in use. Idle ones are dropped whenever their number has doubled.
#[derive(Debug, Default)]
pub(super) struct Accounts {
    /// By a hash, so that no credentials are kept.
    accounts: HashMap<u64, Arc<Account>>,
    hasher: RandomState,
    sweep_at: usize,
}

impl Accounts {
    /// The account that makes `request`. With no request, there is only one.
    pub(super) fn get_or_new(
        &mut self,
        request: Option<&Request>,
        new: impl FnOnce() -> Account,
    ) -> Arc<Account> {
        let key = self.hasher.hash_one(request.map(|request| {
            let headers = request.headers();
            let identity =
                subject(headers).ok_or_else(|| CREDENTIALS.map(|name| headers.get(name)));
            (request.url().origin(), identity)
        }));
        if self.accounts.len() >= self.sweep_at.max(64) {
            self.accounts.retain(|_, account| {
                Arc::strong_count(account) > 1 || !account.pacer.0.with(Schedule::is_idle)
            });
            self.sweep_at = 2 * self.accounts.len();
        }
        self.accounts.entry(key).or_insert_with(|| Arc::new(new())).clone()
    }
}

/// The account that a JWT names, and its later tokens too. The server checks the signature.
fn subject(headers: &HeaderMap) -> Option<String> {
    let payload = headers.get("authorization")?.to_str().ok()?.split('.').nth(1)?;
    let claims: Value =
        serde_json::from_slice(&BASE64_URL_SAFE_NO_PAD.decode(payload).ok()?).ok()?;
    // A service token names its account as the issuer.
    let issuer = claims
        .get("iss")
        .filter(|issuer| issuer.as_str().is_some_and(|issuer| issuer.starts_with("did:")));
    claims.get("sub").or(issuer).map(Value::to_string)
}

/// What is known of one account at one server.
#[derive(Debug)]
pub(super) struct Account {
    pub(super) pacer: Pacer,
    budget_path: Option<String>,
    last_fetch: Mutex<Option<Fetch>>,
    /// Locked during a fetch, so that requests wait for its result in order.
    turn: tokio::sync::Mutex<()>,
}

#[derive(Clone, Debug)]
struct Fetch {
    at: Instant,
    /// How many in a row have not told the account's own budget.
    failures: u32,
    /// If the server did not know the caller, the path of the request whose credentials were sent.
    unknown_at: Option<String>,
    is_stale: bool,
}

impl Fetch {
    fn interval(&self) -> Duration {
        let interval = FETCH_INTERVAL * 2u32.saturating_pow(self.failures.saturating_sub(1));
        interval.min(MAX_FETCH_INTERVAL)
    }
}

impl Account {
    /// Unless `has_budget`, the budget is fetched before the first request.
    pub(super) fn new(pacer: Pacer, has_budget: bool, budget_path: Option<String>) -> Self {
        let given = Fetch { at: Instant::now(), failures: 0, unknown_at: None, is_stale: false };
        let last_fetch = Mutex::new(has_budget.then_some(given));
        Self { pacer, budget_path, last_fetch, turn: tokio::sync::Mutex::default() }
    }

    /// Notes that the budget may be out of date.
    pub(super) fn mark_stale(&self) {
        if let Some(last) = &mut *lock(&self.last_fetch) {
            last.is_stale = true;
        }
    }

    /// Notes that an answer came from a meter, which has a budget even if we have failed to get it.
    pub(super) fn note_meter(&self) {
        if let Some(last) = &mut *lock(&self.last_fetch) {
            last.is_stale |= last.failures > 0;
        }
    }

    /// Whether the budget may be out of date, and it is not too soon to fetch it.
    pub(super) fn is_due(&self) -> bool {
        let last = lock(&self.last_fetch);
        last.as_ref().is_none_or(|last| last.is_stale && last.at.elapsed() >= last.interval())
    }

    /// When a request that waits for a limit of the budget should have it fetched again.
    pub(super) fn refresh_at(&self) -> Instant {
        let last = lock(&self.last_fetch);
        last.as_ref()
            .map_or_else(Instant::now, |last| last.at + last.interval().max(REFRESH_INTERVAL))
    }

    /// Fetches the budget with the credentials of `request`, if it is unknown or stale. A request
    /// that is not metered waits for no fetch but the first.
    pub(super) async fn refresh(&self, request: &Request, extensions: &Extensions, next: Next<'_>) {
        let path = request.url().path();
        let is_concerned = || {
            let is_first = lock(&self.last_fetch).is_none();
            is_first || may_be_metered(&self.pacer.budget(), request)
        };
        if !is_concerned() {
            return;
        }
        let _turn = self.turn.lock().await;
        let last = lock(&self.last_fetch).clone();
        let (failures, unknown_at) =
            last.map_or((0, None), |last| (last.failures, last.unknown_at));
        let knows_account = is_own(&self.pacer.budget());
        let may_have_logged_in = !knows_account
            && unknown_at.is_some_and(|unknown_at| unknown_at != path)
            && failures < EAGER_FETCHES;
        if !((may_have_logged_in || self.is_due()) && is_concerned()) {
            return;
        }

        let fetch = fetch(self.budget_request(request), extensions.clone(), next);
        let (is_known, is_unknown) = match timeout(FETCH_TIMEOUT, fetch).await.unwrap_or(Err(None))
        {
            Ok(budget) => {
                let is_default = is_default(&budget);
                // Once a token has expired, the server tells only its defaults.
                if !(is_default && knows_account) {
                    self.pacer.update(budget);
                }
                (!is_default, is_default)
            }
            Err(Some(StatusCode::UNAUTHORIZED | StatusCode::FORBIDDEN)) => (false, true),
            Err(_) => (false, false),
        };
        *lock(&self.last_fetch) = Some(Fetch {
            at: Instant::now(),
            failures: if is_known { 0 } else { failures + 1 },
            unknown_at: is_unknown.then(|| path.to_owned()),
            is_stale: false,
        });
    }

    /// Credentials may be in any header or in the query, so this keeps all that it can of `request`.
    fn budget_request(&self, request: &Request) -> Request {
        let mut url = request.url().clone();
        let prefix = request.url().path().rsplit_once("/xrpc/").map_or("", |(prefix, _)| prefix);
        url.set_path(self.budget_path.as_ref().unwrap_or(&format!("{prefix}{BUDGET_PATH}")));
        let mut budget_request = Request::new(Method::GET, url);
        // A DPoP proof is good for one request, and its token is no good without a proof.
        let has_proof = request.headers().contains_key("dpop");
        for (name, value) in request.headers() {
            if !is_for_one_request(name) && (name != "authorization" || !has_proof) {
                budget_request.headers_mut().append(name, value.clone());
            }
        }
        budget_request
    }
}

/// Only an account's own budget lists all routes. With any other, every write may be on one.
fn may_be_metered(budget: &Budget, request: &Request) -> bool {
    let (method, path) = (request.method(), request.url().path());
    let is_write = !matches!(*method, Method::GET | Method::HEAD) && !path.contains("/xrpc/");
    budget.route(method.as_str(), path).is_some() || (is_write && !is_own(budget))
}

/// Whether a header is about one request's body, response or destination, and not its sender.
fn is_for_one_request(name: &HeaderName) -> bool {
    const PREFIXES: [&str; 4] = ["accept", "content-", "if-", "x-http-method"];
    const NAMES: [&str; 11] = [
        "atproto-proxy",
        "connection",
        "digest",
        "dpop",
        "expect",
        "idempotency-key",
        "range",
        "te",
        "trailer",
        "transfer-encoding",
        "upgrade",
    ];
    let name = name.as_str();
    NAMES.contains(&name) || PREFIXES.iter().any(|prefix| name.starts_with(prefix))
}

/// The error is the status of an answer that is no success, or `None` after any other failure.
async fn fetch(
    request: Request,
    mut extensions: Extensions,
    next: Next<'_>,
) -> Result<Budget, Option<StatusCode>> {
    let response = next.run(request, &mut extensions).await.map_err(|_| None)?;
    let body = Body::from(response.error_for_status().map_err(|error| error.status())?);
    let body = Limited::new(body, MAX_BUDGET_BYTES).collect().await.map_err(|_| None)?;
    serde_json::from_slice(&body.to_bytes()).map_err(|_| None)
}
