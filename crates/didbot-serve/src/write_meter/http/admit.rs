//! A metered request's way to its handler: find the account, price the body, decide.

use std::{fmt, mem, sync::Arc};

use axum_core::{extract::Request, response::Response};
use didbot_budget::{
    Call,
    internal::{Route, count_writes},
};
use http::header::{AUTHORIZATION, EXPECT};

use super::{
    auth::Authenticate,
    body,
    future::Admitted,
    request::{self, Length},
    response::{self, HeaderStyle},
};
use crate::write_meter::{
    account::Account, decide::Attempt, meter::WriteMeter, permit::Permit, refusal::Cause,
};

/// A meter, with the options of one layer.
#[derive(Clone)]
pub(super) struct Admitter {
    pub(super) meter: WriteMeter,
    pub(super) auth: Option<Arc<dyn Authenticate>>,
}

impl Admitter {
    /// Whether [`admit`](Self::admit) may have to wait: for an extractor, a body or a store.
    pub(super) fn may_wait(&self, route: &Route, length: Length) -> bool {
        self.auth.is_some() || length.must_read(route) || self.meter.0.decider.store.is_remote()
    }

    /// Decides on a request. The error is the answer to send, and the request is then discarded.
    pub(super) async fn admit(
        &self,
        route: &Route,
        length: Length,
        request: &mut Request,
    ) -> Result<Admitted, Response> {
        let meter = &self.meter.0;
        if let Some(auth) = &self.auth {
            auth.run(request).await.inspect_err(|_| self.meter.discard(mem::take(request)))?;
        }
        let account = request.extensions().get::<Account>().cloned();
        let mut call = length.call(route, request);
        let outcome = match &account {
            Some(account) => self.decide(account, route, length, &mut call, request).await,
            None => Err(self.no_account()),
        };
        let style = HeaderStyle::new(meter.has_atproto_headers, request.headers());
        match meter.decider.conclude(account.as_ref(), route, &call, outcome) {
            Ok(permit) => {
                if let Some(bytes) = length.streamed(route).filter(|_| meter.decider.is_enforced) {
                    body::require_length(request.body_mut(), bytes, meter.body_timeout);
                }
                Ok(Admitted { permit, style })
            }
            Err(refusal) => {
                self.meter.discard(mem::take(request));
                Err(response::refusal(&refusal, style))
            }
        }
    }

    async fn decide(
        &self,
        account: &Account,
        route: &Route,
        length: Length,
        call: &mut Call,
        request: &mut Request,
    ) -> Result<Permit, Cause> {
        let decider = &self.meter.0.decider;
        let mut attempt = decider.begin(account, route, call);
        request::check_plain(request.headers(), route)?;
        if length.must_read(route) && attempt.exceeded.is_none() {
            decider.check_size(&attempt, call)?;
            // Boxed, so that a request that reads no body has a small future.
            match Box::pin(self.read_and_price(&attempt, route, call, request)).await {
                Err(Cause::Exceeded(exceeded)) => attempt.exceeded = Some(exceeded),
                result => result?,
            }
        }
        decider.reserve(&mut attempt, call).await
    }

    async fn read_and_price(
        &self,
        Attempt { payer, .. }: &Attempt<'_>,
        route: &Route,
        call: &mut Call,
        request: &mut Request,
    ) -> Result<(), Cause> {
        let meter = &self.meter.0;
        // Reading makes hyper send `100 Continue`, so a body that is refused later must be drained.
        if meter.decider.is_enforced {
            request.headers_mut().remove(EXPECT);
        }
        let max_bytes = route.max_bytes.unwrap_or(u64::MAX);
        let burst = payer.plan.allowance.as_ref().map(|allowance| allowance.bytes.burst);
        let reservation = meter.buffers.reservation(payer.key, burst);
        let mut bytes =
            body::read(request.body_mut(), max_bytes, meter.body_timeout, reservation).await?;
        let ops = match route.max_batch_writes {
            Some(_) => count_writes(&bytes.joined())
                .map_err(|error| Cause::Uncountable(error.to_string()))?,
            None => route.ops,
        };
        call.set_cost(ops, bytes.len());
        Ok(())
    }

    fn no_account(&self) -> Cause {
        if self.auth.is_none() {
            self.meter.0.decider.observer.log.hint_at_layer_order();
        }
        Cause::NoAccount
    }

    /// Answers a request for the budget. A caller without credentials is told the defaults.
    pub(super) async fn tell_budget(self, mut request: Request) -> Response {
        let has_credentials = request.headers().contains_key(AUTHORIZATION);
        if let Some(auth) = &self.auth
            && let Err(rejection) = auth.run(&mut request).await
            && has_credentials
        {
            return rejection;
        }
        response::budget(&match request.extensions_mut().remove::<Account>() {
            Some(account) => self.meter.budget(&account).await,
            None => self.meter.default_budget(),
        })
    }
}

impl fmt::Debug for Admitter {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.meter.fmt(f)
    }
}
