//! A metered request's way to its handler: find the account, price the body, decide.

use std::{fmt, mem, sync::Arc};

use axum_core::{extract::Request, response::Response};
use didbot_budget::{Call, Route};
use http::header::EXPECT;

use super::{
    auth::Authenticate,
    body,
    future::Admitted,
    nested,
    request::{self, Length},
    response::{self, HeaderStyle, OnRefusal},
};
use crate::write_meter::{
    account::Account, attempt::Attempt, decide::Active, meter::WriteMeter, permit::Permit,
    refusal::Cause,
};

/// A meter, with the options of one layer.
#[derive(Clone)]
pub(super) struct Admitter {
    pub(super) meter: WriteMeter,
    pub(super) auth: Option<Arc<dyn Authenticate>>,
    pub(super) on_refusal: Option<Arc<OnRefusal>>,
}

impl Admitter {
    /// Whether [`admit`](Self::admit) may have to wait: for an extractor, a body, a store or a hold.
    pub(super) fn may_wait(&self, active: &Active, route: &Route, length: Length) -> bool {
        self.auth.is_some()
            || length.must_read(route)
            || self.meter.0.store.is_remote()
            || active.policy.options().hold.is_some()
    }

    /// Decides on a request. The error is the answer to send, and the request is then discarded.
    pub(super) async fn admit(
        &self,
        active: &Active,
        route: &Route,
        length: Length,
        request: &mut Request,
    ) -> Result<Admitted, Response> {
        let meter = &self.meter.0;
        let is_decided = nested::is_decided(request, meter.id, route);
        if let Some(auth) = self.auth.as_ref().filter(|auth| !is_decided || !auth.has_run(request))
        {
            auth.run(request).await.inspect_err(|_| self.meter.discard(mem::take(request)))?;
        }
        let style = HeaderStyle::new(active, request.headers());
        if is_decided {
            return Ok(Admitted { permit: Permit::free(), style });
        }
        let account = request.extensions().get::<Account>().cloned();
        let mut call = length.call(route, request);
        let outcome = match &account {
            Some(account) => self.decide(active, account, route, length, &mut call, request).await,
            None => Err(self.no_account()),
        };
        match meter.conclude(
            active,
            account.as_ref(),
            route,
            &call,
            Some(request.extensions()),
            outcome,
        ) {
            Ok(permit) => {
                if let Some(bytes) = length.streamed(route).filter(|_| active.is_enforced()) {
                    body::require_length(
                        request.body_mut(),
                        bytes,
                        active.config.limits.body_timeout.0,
                    );
                }
                if account.is_some() {
                    nested::set_decided(request, meter.id, route);
                }
                Ok(Admitted { permit, style })
            }
            Err(refusal) => {
                self.meter.discard(mem::take(request));
                Err(response::refusal(refusal, style, self.on_refusal.as_deref()))
            }
        }
    }

    async fn decide(
        &self,
        active: &Active,
        account: &Account,
        route: &Route,
        length: Length,
        call: &mut Call,
        request: &mut Request,
    ) -> Result<Permit, Cause> {
        let mut attempt = self.meter.0.begin(active, account, route, call);
        request::check_plain(request.headers(), route)?;
        if length.must_read(route) && attempt.exceeded.is_none() {
            attempt.check_size(call)?;
            // Boxed, so that a request that reads no body has a small future.
            match Box::pin(self.read_and_price(active, &attempt, route, call, request)).await {
                Err(Cause::Exceeded(exceeded)) => attempt.exceeded = Some(exceeded.into()),
                result => result?,
            }
        }
        match attempt.reserve_plain(call) {
            Some(permit) => Ok(permit),
            None => attempt.reserve(call, async { Ok(()) }).await,
        }
    }

    async fn read_and_price(
        &self,
        active: &Active,
        Attempt { payer, .. }: &Attempt<'_>,
        route: &Route,
        call: &mut Call,
        request: &mut Request,
    ) -> Result<(), Cause> {
        let meter = &self.meter.0;
        // Reading makes hyper send `100 Continue`, so a body that is refused later must be drained.
        if active.is_enforced() {
            request.headers_mut().remove(EXPECT);
        }
        let burst = payer.rates().map(|[_, bytes]| bytes.burst);
        // A plan's burst may be less than the route's limit.
        let max_bytes = route.max_bytes.into_iter().chain(burst).min().unwrap_or(u64::MAX);
        let limits = &active.config.limits;
        let max_total = limits.max_buffered_bytes.max(active.largest_body);
        let reservation = meter.buffers.reservation(payer.key, burst, max_total);
        let mut bytes =
            body::read(request.body_mut(), max_bytes, limits.body_timeout.0, reservation).await?;
        if !route.reads_body() {
            call.set_cost(route.ops, bytes.len());
            return Ok(());
        }
        route.read(&bytes.joined(), call).map_err(|error| Cause::Uncountable(error.to_string()))
    }

    fn no_account(&self) -> Cause {
        if self.auth.is_none() {
            self.meter.0.observer.log.hint_at_layer_order();
        }
        Cause::NoAccount
    }
}

impl fmt::Debug for Admitter {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.meter.fmt(f)
    }
}
