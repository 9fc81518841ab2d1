//! Pacing inside a reqwest client.

mod account;
mod price;
mod redirect;
mod response;

use std::{
    future::poll_fn,
    pin::pin,
    sync::{Arc, Mutex},
    task::Poll,
    time::{Duration, SystemTime},
};

use didbot_budget::{Budget, Outcome};
use http::{Extensions, StatusCode};
use reqwest::{Request, Response};
use reqwest_middleware::{Error, Middleware, Next, Result};
use tokio::time::sleep_until;

use self::account::{Account, Accounts};
use crate::{
    driver::{lock, micros},
    error::PaceError,
    pacer::Pacer,
    schedule::{Demand, ENDPOINT, Rule, is_metered},
    slot::{PendingSlot, Slot},
    wait::{Wait, WaitHook, WaitOptions},
};

/// Paces the requests of a client. Clones share all their state.
///
/// ```
/// # use didbot_pace::PaceMiddleware;
/// let client = reqwest_middleware::ClientBuilder::new(reqwest::Client::new())
///     .with(PaceMiddleware::new())
///     .build();
/// ```
///
/// It fetches each account's budget, and holds each request until the budget has room for it. A
/// request that can never fit fails with a [`PaceError`], and is not sent. If a server has no
/// budget, the middleware follows its `RateLimit-*` headers and its 429s.
///
/// It resends a request only after a 429, which means that the request did nothing. It returns the
/// 429 if the body was streamed, the request carries a `DPoP` proof, or the wait is over a day.
/// It also returns a 429 that follows a write's redirect, since that write may have landed.
///
/// Add it before whatever signs requests, because tokens and proofs expire during a long wait.
#[derive(Clone, Debug)]
pub struct PaceMiddleware {
    pacer: Option<Pacer>,
    margin: Option<Duration>,
    wait_options: WaitOptions,
    budget_path: Option<String>,
    max_resends: u32,
    accounts: Arc<Mutex<Accounts>>,
}

impl PaceMiddleware {
    /// Makes a middleware that learns its limits from each server.
    pub fn new() -> Self {
        Self {
            pacer: None,
            margin: None,
            wait_options: WaitOptions::default(),
            budget_path: None,
            max_resends: 8,
            accounts: Arc::default(),
        }
    }

    /// Charges requests to `pacer`, to share it with other code. Its budget prices every request,
    /// so use the client for one account only. The budget is not fetched before the first request.
    #[must_use]
    pub fn with_pacer(self, pacer: Pacer) -> Self {
        Self { pacer: Some(pacer), accounts: Arc::default(), ..self }
    }

    /// Sets the path from which the budget is fetched. The default is `/xrpc/_budget`.
    ///
    /// ```
    /// # use didbot_pace::PaceMiddleware;
    /// let pace = PaceMiddleware::new().with_budget_path("/v1/usage");
    /// ```
    #[must_use]
    pub fn with_budget_path(self, path: impl Into<String>) -> Self {
        Self { budget_path: Some(path.into()), accounts: Arc::default(), ..self }
    }

    /// Sets the margin of its pacers, as [`Pacer::with_margin`] does.
    #[must_use]
    pub fn with_margin(self, margin: Duration) -> Self {
        Self { margin: Some(margin), accounts: Arc::default(), ..self }
    }

    /// Sets the longest that a request may wait in total, resends included. A request that would
    /// wait longer fails with a [`PaceError`]. If the longer wait comes from a 429, you get that 429.
    #[must_use]
    pub fn with_max_wait(mut self, max_wait: Duration) -> Self {
        self.wait_options.max_wait = Some(max_wait);
        Self { accounts: Arc::default(), ..self }
    }

    /// Calls `hook` when a request begins a wait of at least `threshold`, as [`Pacer::on_wait`] does.
    #[must_use]
    pub fn on_wait(
        mut self,
        threshold: Duration,
        hook: impl Fn(&Wait) + Send + Sync + 'static,
    ) -> Self {
        self.wait_options.hook = Some(WaitHook { threshold, call: Arc::new(hook) });
        Self { accounts: Arc::default(), ..self }
    }

    /// Sets how many times one request is resent before you get its 429. The default is 8.
    ///
    /// Refusals by a bucket that all accounts share are not counted, because they can go on for
    /// hours. Use [`with_max_wait`](Self::with_max_wait) to bound those.
    #[must_use]
    pub fn with_max_resends(self, max_resends: u32) -> Self {
        Self { max_resends, ..self }
    }

    fn account(&self, request: &Request) -> Arc<Account> {
        let new = || {
            let unlimited = || Budget::builder().build().expect("no limits, so no faults");
            let pacer = self.pacer.clone().unwrap_or_else(|| Pacer::new(unlimited()));
            Account::new(self.configure(pacer), self.pacer.is_some(), self.budget_path.clone())
        };
        lock(&self.accounts).get_or_new(self.pacer.is_none().then_some(request), new)
    }

    /// Gives `pacer` our options. Where we have none, its own hold.
    fn configure(&self, pacer: Pacer) -> Pacer {
        let WaitOptions { max_wait, hook } = self.wait_options.clone();
        let theirs = pacer.0.wait_options().clone();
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
        let account = self.account(&request);
        let mut pending = PendingSlot::new(&account.pacer.0);
        let (mut refusals, mut resends, mut has_doubted_budget) = (0, 0, false);
        loop {
            account.refresh(&request, extensions, next.clone()).await;
            let budget = account.pacer.budget();
            let call = price::price(&budget, &mut request).await?;
            let endpoint = price::endpoint_charge(call.as_ref(), &request);
            let demand = Demand { call: call.as_ref(), endpoint: Some(&endpoint) };

            let mut slot = match slot_or_refresh(&account, &mut pending, demand).await {
                Some(Ok(slot)) => slot,
                Some(Err(error)) if error.limit() == ENDPOINT => {
                    return Err(Error::middleware(error));
                }
                // The server may allow more by now, so a request does not fail for an old budget.
                Some(Err(error)) => {
                    account.mark_stale();
                    let has_time =
                        !error.is_timeout() || pending.has_time_for(Duration::from_millis(1));
                    if has_doubted_budget || !account.is_due() || !has_time {
                        return Err(Error::middleware(error));
                    }
                    has_doubted_budget = true;
                    pending.requeue(demand);
                    continue;
                }
                None => {
                    account.mark_stale();
                    continue;
                }
            };

            let is_read = request.method().is_safe();
            let may_resend = resends < self.max_resends && !request.headers().contains_key("dpop");
            let copy = may_resend.then(|| request.try_clone()).flatten();
            let (response, is_redirected) =
                redirect::send(request, extensions, next.clone()).await?;
            if is_redirected {
                return Ok(response);
            }
            let (status, headers, now) = (response.status(), response.headers(), SystemTime::now());
            let name = response::limit_name(headers);
            if status.is_client_error() {
                slot.answer.outcome = Some(Outcome::Failure);
            }
            match name {
                Some(_) if status == StatusCode::FORBIDDEN => account.mark_stale(),
                Some(_) => account.note_meter(),
                None => {}
            }
            if status != StatusCode::TOO_MANY_REQUESTS {
                let limits = response::rate_limits(headers, now);
                let tells_nothing = response::is_cached(headers, now, is_read)
                    || (status.is_server_error() && limits.is_empty());
                slot.answer.limits = (!tells_nothing).then_some(limits);
                return Ok(response);
            }

            let wait = response::wait_after(headers, now, refusals);
            if wait > response::MAX_TOLD_WAIT {
                return Ok(response);
            }
            let driver = &account.pacer.0;
            let refuser =
                driver.with(|schedule, now| schedule.refused(demand, name, micros(wait), now));
            if refuser.is_some() {
                slot.answer.outcome = None;
            }
            if call.is_some() && is_metered(&budget) {
                account.mark_stale();
            }
            let Some(copy) = copy.filter(|_| pending.has_time_for(wait)) else {
                return Ok(response);
            };
            pending.requeue(demand);
            // A shared bucket refuses an account until the others have caught up, even for hours.
            let is_shared = matches!(refuser, Some(Rule::Shared(_)));
            (request, refusals, resends) = (copy, refusals + 1, resends + u32::from(!is_shared));
        }
    }
}

/// Waits for a slot. Returns `None`, and stays queued, when the budget that it waits for is old,
/// since a limit may have been lifted.
async fn slot_or_refresh(
    account: &Account,
    pending: &mut PendingSlot,
    demand: Demand<'_>,
) -> Option<std::result::Result<Slot, PaceError>> {
    let mut timer = pin!(sleep_until(account.refresh_at()));
    poll_fn(|cx| match pending.poll(cx, demand) {
        Poll::Pending if pending.waits_on_budget() => {
            timer.as_mut().reset(account.refresh_at());
            timer.as_mut().poll(cx).map(|()| None)
        }
        slot => slot.map(Some),
    })
    .await
}
