//! What is known of one server, and fetching its budget.

use std::{
    sync::atomic::{AtomicBool, Ordering},
    time::Duration,
};

use didbot_budget::{BUDGET_PATH, Budget};
use http::{Extensions, HeaderName, Method};
use http_body_util::{BodyExt, Limited};
use reqwest::{Body, Request};
use reqwest_middleware::Next;
use tokio::{
    sync::Mutex,
    time::{Instant, timeout},
};

use crate::pacer::Pacer;

const MAX_BUDGET_BYTES: usize = 1 << 20;
const FETCH_TIMEOUT: Duration = Duration::from_secs(10);
/// The least time between two fetches, however many refusals there are. Each failure doubles it.
const FETCH_INTERVAL: Duration = Duration::from_secs(1);
/// A server that told no budget may have gained a meter since.
const MAX_FETCH_INTERVAL: Duration = Duration::from_hours(1);

#[derive(Debug)]
pub(super) struct Origin {
    pub(super) metered: Pacer,
    /// For requests that the budget does not price. Only refusals and headers hold them back.
    pub(super) unmetered: Pacer,
    budget_path: Option<String>,
    is_stale: AtomicBool,
    /// Locked during a fetch, so that requests wait for its result.
    last_fetch: Mutex<Option<Fetch>>,
}

#[derive(Debug)]
struct Fetch {
    at: Instant,
    /// Whether a metered request caused it. Any other, such as a login, may have had no
    /// credentials, and then the server told only its defaults.
    was_metered: bool,
    /// How many in a row have failed.
    failures: u32,
}

impl Origin {
    /// With no pacer `given`, the budget is fetched before the first request.
    pub(super) fn new(
        given: Option<Pacer>,
        budget_path: Option<String>,
        configure: impl Fn(Pacer) -> Pacer,
    ) -> Self {
        let unlimited = || Pacer::new(Budget::builder().build().expect("no limits, so no faults"));
        let fetched = Fetch { at: Instant::now(), was_metered: true, failures: 0 };
        Self {
            last_fetch: Mutex::new(given.is_some().then_some(fetched)),
            metered: configure(given.unwrap_or_else(unlimited)),
            unmetered: configure(unlimited()),
            budget_path,
            is_stale: AtomicBool::new(false),
        }
    }

    /// Notes that the budget may be out of date.
    pub(super) fn mark_stale(&self) {
        self.is_stale.store(true, Ordering::Relaxed);
    }

    /// Fetches the budget with the credentials of `request`, if it is unknown or stale.
    pub(super) async fn refresh(&self, request: &Request, extensions: &Extensions, next: Next<'_>) {
        let is_metered = || {
            let (method, path) = (request.method().as_str(), request.url().path());
            self.metered.budget().policy().find(method, path).is_some()
        };
        let mut last_fetch = self.last_fetch.lock().await;
        let is_due = last_fetch.as_ref().is_none_or(|&Fetch { at, was_metered, failures }| {
            let interval = FETCH_INTERVAL * 2u32.saturating_pow(failures.saturating_sub(1));
            let interval = interval.min(MAX_FETCH_INTERVAL);
            let is_wanted = failures > 0 || self.is_stale.load(Ordering::Relaxed);
            (!was_metered && is_metered()) || (is_wanted && at.elapsed() >= interval)
        });
        if !is_due {
            return;
        }
        let fetch = fetch(self.budget_request(request), extensions.clone(), next);
        let failures = match timeout(FETCH_TIMEOUT, fetch).await {
            Ok(Some(budget)) if !self.lost_the_account(&budget) => {
                self.metered.update(budget);
                0
            }
            _ => last_fetch.as_ref().map_or(0, |last| last.failures) + 1,
        };
        self.is_stale.store(false, Ordering::Relaxed);
        *last_fetch = Some(Fetch { at: Instant::now(), was_metered: is_metered(), failures });
    }

    /// Whether `new` is only the server's defaults, although we know the account's own budget.
    /// That happens when a token expires during a long wait.
    fn lost_the_account(&self, new: &Budget) -> bool {
        let is_an_accounts = |budget: &Budget| budget.ops().map(|ops| ops.remaining().is_some());
        is_an_accounts(&self.metered.budget()) == Some(true) && is_an_accounts(new) == Some(false)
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

async fn fetch(request: Request, mut extensions: Extensions, next: Next<'_>) -> Option<Budget> {
    let response = next.run(request, &mut extensions).await.ok()?.error_for_status().ok()?;
    let body = Limited::new(Body::from(response), MAX_BUDGET_BYTES).collect().await.ok()?;
    serde_json::from_slice(&body.to_bytes()).ok()
}
