//! Pacing inside a reqwest client.

mod origin;
mod price;
mod response;

use std::{
    collections::HashMap,
    future::poll_fn,
    sync::{Arc, Mutex},
    task::Poll,
    time::{Duration, SystemTime},
};

use didbot_budget::{Budget, Call};
use http::{Extensions, StatusCode};
use reqwest::{Request, Response};
use reqwest_middleware::{Error, Middleware, Next, Result};
use tokio::time::sleep;

use self::origin::Origin;
use crate::{
    driver::micros,
    error::PaceError,
    pacer::Pacer,
    schedule::{Charge, RateLimit},
    slot::{PendingSlot, Slot},
    util::lock,
    wait::{Wait, WaitHook, WaitOptions},
};

/// The longest wait of a refusal that is waited out. It is the longest window of a stock PDS.
const MAX_RETRY_AFTER: Duration = Duration::from_hours(24);
const MAX_BACKOFF: Duration = Duration::from_mins(1);
/// How often the budget is fetched while a request waits on an estimate.
const REFRESH_INTERVAL: Duration = Duration::from_mins(1);

/// Paces the requests of one account. Clones share all their state.
///
/// ```
/// # use didbot_pace::PaceMiddleware;
/// let client = reqwest_middleware::ClientBuilder::new(reqwest::Client::new())
///     .with(PaceMiddleware::new())
///     .build();
/// ```
///
/// It fetches each server's budget, and holds each request until the budget has room for it. A
/// request that can never fit fails with a [`PaceError`], and is not sent. If a server has no
/// budget, the middleware follows its `RateLimit-*` headers and its 429s.
///
/// It resends a request only after a 429, which means that the request did nothing. It returns the
/// 429 if the body was streamed, the request carries a `DPoP` proof, or the wait is over a day.
///
/// Add it before whatever signs requests, because tokens and proofs expire during a long wait.
#[derive(Clone, Debug)]
pub struct PaceMiddleware {
    pacer: Option<Pacer>,
    margin: Option<Duration>,
    wait_options: WaitOptions,
    budget_path: Option<String>,
    max_resends: u32,
    origins: Arc<Mutex<HashMap<String, Arc<Origin>>>>,
}

impl PaceMiddleware {
    /// Makes a middleware that learns its limits from each server.
    pub fn new() -> Self {
        let (pacer, margin, wait_options, budget_path, origins) = Default::default();
        Self { pacer, margin, wait_options, budget_path, max_resends: 8, origins }
    }

    /// Charges requests to `pacer`, to share it with other code. Its budget prices every request,
    /// so use the client for one server only. The budget is not fetched before the first request.
    #[must_use]
    pub fn with_pacer(self, pacer: Pacer) -> Self {
        Self { pacer: Some(pacer), origins: Arc::default(), ..self }
    }

    /// Sets the path from which the budget is fetched. The default is `/xrpc/_budget`.
    ///
    /// ```
    /// # use didbot_pace::PaceMiddleware;
    /// let pace = PaceMiddleware::new().with_budget_path("/v1/usage");
    /// ```
    #[must_use]
    pub fn with_budget_path(self, path: impl Into<String>) -> Self {
        Self { budget_path: Some(path.into()), origins: Arc::default(), ..self }
    }

    /// Sets the margin of its pacers, as [`Pacer::with_margin`] does.
    #[must_use]
    pub fn with_margin(self, margin: Duration) -> Self {
        Self { margin: Some(margin), origins: Arc::default(), ..self }
    }

    /// Sets the longest that a request may wait in total, resends included. A request that would
    /// wait longer fails with a [`PaceError`]. If the longer wait comes from a 429, you get that 429.
    #[must_use]
    pub fn with_max_wait(mut self, max_wait: Duration) -> Self {
        self.wait_options.max_wait = Some(max_wait);
        Self { origins: Arc::default(), ..self }
    }

    /// Calls `hook` when a request begins a wait of at least `threshold`, as [`Pacer::on_wait`] does.
    #[must_use]
    pub fn on_wait(
        mut self,
        threshold: Duration,
        hook: impl Fn(&Wait) + Send + Sync + 'static,
    ) -> Self {
        self.wait_options.hook = Some(WaitHook { threshold, call: Arc::new(hook) });
        Self { origins: Arc::default(), ..self }
    }

    /// Sets how many times one request is resent before you get its 429. The default is 8.
    ///
    /// Refusals by a bucket that all accounts share are not counted, because they can go on for
    /// hours. Use [`with_max_wait`](Self::with_max_wait) to bound those.
    #[must_use]
    pub fn with_max_resends(self, max_resends: u32) -> Self {
        Self { max_resends, ..self }
    }

    fn origin(&self, request: &Request) -> Arc<Origin> {
        let name = request.url().origin().ascii_serialization();
        let new = || {
            let configure = |pacer| self.configure(pacer);
            Arc::new(Origin::new(self.pacer.clone(), self.budget_path.clone(), configure))
        };
        lock(&self.origins).entry(name).or_insert_with(new).clone()
    }

    /// Gives `pacer` our options. Where we have none, those of the app's own pacer hold.
    fn configure(&self, pacer: Pacer) -> Pacer {
        let theirs = self.pacer.as_ref().map(|it| it.0.wait_options().clone()).unwrap_or_default();
        let WaitOptions { max_wait, hook } = self.wait_options.clone();
        *pacer.0.wait_options() =
            WaitOptions { max_wait: max_wait.or(theirs.max_wait), hook: hook.or(theirs.hook) };
        self.margin.into_iter().fold(pacer, Pacer::with_margin)
    }
}

impl Default for PaceMiddleware {
    fn default() -> Self {
        Self::new()
    }
}

#[async_trait::async_trait]
impl Middleware for PaceMiddleware {
    async fn handle(
        &self,
        mut request: Request,
        extensions: &mut Extensions,
        next: Next<'_>,
    ) -> Result<Response> {
        let origin = self.origin(&request);
        let (mut pending, mut refusals, mut resends) = (PendingSlot::new(&origin.metered.0), 0, 0);
        loop {
            origin.refresh(&request, extensions, next.clone()).await;
            let budget = origin.metered.budget();
            let call = price::price(&budget, &mut request).await?;
            let charge = price::header_charge(call.as_ref(), &request);
            let pacer = if call.is_some() { &origin.metered } else { &origin.unmetered };
            let call = call.unwrap_or_else(|| Call::new(""));

            pending.move_to(&pacer.0);
            let slot = match slot_or_refresh(&mut pending, &call, &charge).await {
                Some(Ok(slot)) => slot,
                // In both cases the server may allow more by now than the budget says.
                Some(Err(error)) => {
                    origin.mark_stale();
                    return Err(Error::middleware(error));
                }
                None => {
                    origin.mark_stale();
                    continue;
                }
            };

            let may_resend = resends < self.max_resends && !request.headers().contains_key("dpop");
            let copy = may_resend.then(|| request.try_clone()).flatten();
            let response = next.clone().run(request, extensions).await?;
            let (status, headers, now) = (response.status(), response.headers(), SystemTime::now());
            if status != StatusCode::TOO_MANY_REQUESTS {
                let told = response::rate_limit(headers, now).filter(|it| !is_in(&budget, it));
                // An error may have been answered before the server's limiter saw the request.
                if told.is_some() || status.is_success() {
                    slot.finish(told);
                }
                return Ok(response);
            }

            let wait = wait_after(refusals, response::retry_after(headers, now));
            if wait > MAX_RETRY_AFTER {
                return Ok(response);
            }
            let limit = response::limit_name(headers);
            pacer.0.with(|it, now| it.refused(&call, Some(&charge), limit, micros(wait), now));
            // A refusal with no name has emptied our buckets, though it may not be the meter's.
            if limit.is_some() || pacer.budget().ops().is_some() {
                origin.mark_stale();
            }
            let Some(copy) = copy.filter(|_| pending.has_time_for(wait)) else {
                return Ok(response);
            };
            pending.requeue(&call, Some(&charge));
            // A shared bucket refuses an account until the others have caught up, even for hours.
            let is_shared =
                budget.named_limits().any(|it| it.is_shared() && Some(it.name()) == limit);
            (request, refusals, resends) = (copy, refusals + 1, resends + u32::from(!is_shared));
        }
    }
}

/// Waits for a slot. Returns `None`, and stays queued, if it is time to fetch the budget again.
async fn slot_or_refresh(
    pending: &mut PendingSlot,
    call: &Call,
    charge: &Charge,
) -> Option<std::result::Result<Slot, PaceError>> {
    let mut timer = None;
    poll_fn(|cx| match pending.poll(cx, call, Some(charge)) {
        Poll::Pending if pending.waits_on_estimate() => {
            let timer = timer.get_or_insert_with(|| Box::pin(sleep(REFRESH_INTERVAL)));
            timer.as_mut().poll(cx).map(|()| None)
        }
        slot => slot.map(Some),
    })
    .await
}

/// Whether headers tell of a limit that `budget` tells more exactly. Any other is that of a server
/// behind the meter, such as a PDS's own.
fn is_in(budget: &Budget, told: &RateLimit) -> bool {
    let bursts = budget.ops().into_iter().chain(budget.bytes()).map(|bucket| bucket.burst());
    bursts.chain(budget.named_limits().map(|it| it.capacity())).any(|it| it == told.limit)
}

/// How long to wait after a 429, given how often the request was refused before.
///
/// The wait that is told is believed twice. If none is told, or it has not helped, the request
/// backs off exponentially from one second, with jitter to keep processes apart.
fn wait_after(refusals: u32, told: Option<Duration>) -> Duration {
    let backoff = |doublings| {
        let base = Duration::from_secs(2u64.saturating_pow(doublings)).min(MAX_BACKOFF);
        base.mul_f64(1.0 + fastrand::f64() / 2.0)
    };
    match told.filter(|told| !told.is_zero()) {
        None => backoff(refusals),
        Some(told) if refusals < 2 => told,
        Some(told) => told.max(backoff(refusals - 2)),
    }
}
