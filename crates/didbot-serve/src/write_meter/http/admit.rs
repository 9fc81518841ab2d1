//! A metered request's way to its handler: find who pays, price the body, decide.

use std::{fmt, mem, sync::Arc};

use axum_core::{extract::Request, response::Response};
use didbot_budget::{Call, Oversize, PaidBy, Route};
use http::header::EXPECT;
use http_body::Body;
use smallvec::SmallVec;
use tokio::time::Instant;

use super::{
    address::{self, Caller},
    auth::Authenticate,
    future::Admitted,
    read::{Read, ReadLimits, read},
    request::{self, Length},
    response::{self, HeaderStyle, OnRefusal},
    stream::Arriving,
};
use crate::write_meter::{
    account::Account,
    buffers::SMALL_BODY_BYTES,
    calls::CallsLeft,
    decide::Active,
    meter::WriteMeter,
    observe::{self, Decision, UnlistedWrite},
    permit::Permit,
    refusal::Cause,
    table::Key,
    upload::Upload,
};

/// A held call's body is read meanwhile, up to the default of `max_body_bytes`.
const HELD_BODY_BYTES: u64 = 2 * 1024 * 1024;

/// A meter, with the options of one layer.
#[derive(Clone)]
pub(super) struct Admitter {
    pub(super) meter: WriteMeter,
    pub(super) auth: Option<Arc<dyn Authenticate>>,
    pub(super) on_refusal: Option<Arc<OnRefusal>>,
}

/// A request that is being decided on, and what is known of it so far.
struct Candidate<'a> {
    meter: &'a WriteMeter,
    active: &'a Active,
    route: &'a Route,
    request: &'a mut Request,
    /// Set if only the start of its body was read.
    arriving: Option<Arriving>,
    calls_left: Option<CallsLeft>,
}

/// Whose buffers a body takes: the payer's key, and its bytes burst unless it is exempt.
type Reader = (Key, Option<u64>);

impl Admitter {
    /// Whether [`admit`](Self::admit) may have to wait: for an extractor, a body, a store or a hold.
    pub(super) fn may_wait(&self, active: &Active, route: &Route, length: Length) -> bool {
        self.auth.is_some()
            || length.must_read(route)
            || self.meter.0.store.is_remote()
            || active.policy.options().hold.is_some()
    }

    /// Admits the usual write: its account is in its extensions, its length is known, and
    /// its call is plain. `None` means that nothing was done.
    #[inline]
    pub(super) fn admit_plain(
        &self,
        active: &Arc<Active>,
        route: &Route,
        length: Length,
        request: &mut Request,
    ) -> Option<Admitted> {
        let decider = &self.meter.0;
        let is_plain = self.auth.is_none()
            && route.payer != PaidBy::Address
            && !DecidedBy::has(request, decider.id, route)
            && request::check_plain(request.headers(), route).is_ok();
        let bytes = length.streamed(route).filter(|_| is_plain)?;
        let (account, call) =
            (request.extensions().get::<Account>()?.clone(), length.call(route, request));
        let permit = decider.reserve_plain(active, &account, route, &call)?;
        let mut admitted =
            Admitted { permit, ..Admitted::free(HeaderStyle::new(active, request.headers())) };
        if route.is_unlisted() {
            self.note_unlisted(active, request, true);
        }
        let arriving = Arriving::stated(request, bytes, active.body_timeout);
        let extensions = request.extensions();
        if let Some(arriving) = arriving {
            let upload = Upload::new(
                decider,
                active,
                account,
                route,
                call,
                extensions,
                Ok(&mut admitted.permit),
            );
            arriving.stream(request.body_mut(), upload.clone());
            admitted.upload = Some((upload, self.on_refusal.clone()));
        } else {
            let decision = decider.decision(active, Some(&account), &call);
            decider.report(active, route, Decision { extensions: Some(extensions), ..decision });
        }
        DecidedBy::add(request, decider.id, route);
        Some(admitted)
    }

    /// Decides on a request. The error is the answer to send, and the request is then discarded.
    pub(super) async fn admit(
        &self,
        active: &Arc<Active>,
        route: &Route,
        length: Length,
        request: &mut Request,
    ) -> Result<Admitted, Response> {
        let decider = &self.meter.0;
        let is_decided = DecidedBy::has(request, decider.id, route);
        let account = match &self.auth {
            _ if route.payer == PaidBy::Address => None,
            None => request.extensions().get::<Account>().cloned(),
            Some(auth) if is_decided && auth.has_run(request) => None,
            Some(auth) => match auth.run(request).await {
                Err(rejection) if route.needs_account() => {
                    self.meter.discard(mem::take(request));
                    return Err(rejection);
                }
                found => found.ok().flatten(),
            },
        };
        let mut admitted = Admitted::free(HeaderStyle::new(active, request.headers()));
        if is_decided {
            return Ok(admitted);
        }
        let payer =
            account.map_or_else(|| self.address_payer(active, route, request), |own| Ok(Some(own)));
        if route.is_unlisted() {
            self.note_unlisted(active, request, !matches!(payer, Ok(None)));
        }
        let Some(payer) = payer.transpose() else { return Ok(admitted) };

        let mut call = length.call(route, request);
        let meter = &self.meter;
        let mut candidate =
            Candidate { meter, active, route, request, arriving: None, calls_left: None };
        let (account, outcome) = match payer {
            Ok(account) => {
                let outcome = candidate.decide(&account, length, &mut call).await;
                (Some(account), outcome)
            }
            Err(cause) => (None, Err(cause)),
        };
        let Candidate { mut arriving, calls_left, .. } = candidate;
        admitted.calls_left = calls_left;
        if let (Ok(_), Some(bytes)) = (&outcome, length.streamed(route)) {
            arriving = Arriving::stated(request, bytes, active.body_timeout);
        }

        let has_payer = account.is_some();
        match (arriving, account) {
            (Some(arriving), Some(account)) if outcome.is_ok() || !active.is_enforced() => {
                let permit = &mut admitted.permit;
                let outcome = outcome.map(|paid| {
                    *permit = paid;
                    permit
                });
                let extensions = request.extensions();
                let upload =
                    Upload::new(decider, active, account, route, call, extensions, outcome);
                arriving.stream(request.body_mut(), upload.clone());
                admitted.upload = Some((upload, self.on_refusal.clone()));
            }
            (_, account) => {
                let extensions = Some(request.extensions());
                let concluded =
                    decider.conclude(active, account.as_ref(), route, &call, extensions, outcome);
                admitted.permit = concluded.map_err(|refusal| {
                    self.meter.discard(mem::take(request));
                    response::refusal(refusal, admitted.style, self.on_refusal.as_deref())
                })?;
            }
        }
        if has_payer {
            DecidedBy::add(request, decider.id, route);
        }
        Ok(admitted)
    }

    /// Who pays in place of an account. `None` means that the request passes unmetered.
    fn address_payer(
        &self,
        active: &Active,
        route: &Route,
        request: &Request,
    ) -> Result<Option<Account>, Cause> {
        let hints = &self.meter.0.observer.hints;
        if route.needs_account() {
            if self.auth.is_none() {
                hints.layer_order();
            }
            return Err(Cause::NoAccount);
        }
        if route.is_unlisted() && !active.has_addresses {
            return Ok(None);
        }
        let peer = address::peer(request.extensions()).ok_or(Cause::NoAddress);
        let peer = peer.inspect_err(|_| hints.no_address())?;
        let caller = Caller::behind(peer, request.headers(), &active.addresses);
        if caller.is_unknown_proxy() {
            hints.unknown_proxy(caller.address);
        }
        Ok(Some(Account::from_address(active.addresses.payer(caller.address))))
    }

    fn note_unlisted(&self, active: &Active, request: &Request, has_payer: bool) {
        let pattern = request::pattern(request);
        let write = UnlistedWrite {
            method: request.method(),
            path: pattern.unwrap_or_else(|| request::path(request)),
            is_pattern: pattern.is_some(),
            has_payer,
        };
        self.meter.0.observer.hints.unlisted(&write, !active.policy.declared_routes().is_empty());
        if !has_payer {
            observe::unmetered_writes(1);
        }
    }
}

impl fmt::Debug for Admitter {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.meter.fmt(f)
    }
}

impl Candidate<'_> {
    /// Reading is boxed, so that a request that reads no body has a small future.
    async fn decide(
        &mut self,
        account: &Account,
        length: Length,
        call: &mut Call,
    ) -> Result<Permit, Cause> {
        let route = self.route;
        let mut attempt = self.meter.0.begin(self.active, account, route, call);
        request::check_plain(self.request.headers(), route)?;
        if length.must_read(route) && attempt.exceeded.is_none() {
            attempt.check_size(call)?;
            let priced = Box::pin(async {
                attempt.wait_for_calls(call, async { Ok(()) }).await?;
                Ok(self.price(attempt.payer.reader(), call).await)
            });
            match priced.await? {
                // No body fits into a closed bucket of bytes, and the refusal must say that.
                Err(Cause::Oversize(Oversize { cost, max: 0, .. })) => {
                    call.set_cost(route.ops, cost)
                }
                Err(Cause::Exceeded(exceeded)) => attempt.exceeded = Some(exceeded.into()),
                result => result?,
            }
        }
        let reader = attempt.payer.reader();
        let while_held = async { Box::pin(self.read_while_held(reader)).await };
        let permit = attempt.reserve(call, while_held).await?;
        self.calls_left = attempt.calls_left;
        Ok(permit)
    }

    /// Sets the cost of `call` from its body, or from the start of one that will be streamed.
    async fn price(&mut self, reader @ (_, burst): Reader, call: &mut Call) -> Result<(), Cause> {
        let (route, timeout) = (self.route, self.active.body_timeout);
        // Its caller may wait for an answer before it sends more, and no route says that it is unary.
        if route.is_unlisted() && request::is_grpc(self.request) {
            self.arriving = Some(Arriving::unstated(timeout));
            return Ok(());
        }
        let enough_bytes = if route.reads_body() { u64::MAX } else { SMALL_BODY_BYTES };
        // A plan's burst may be less than the route's limit.
        let max_bytes = route.max_bytes.into_iter().chain(burst).min().unwrap_or(u64::MAX);
        let start = Instant::now();
        match self.read(reader, ReadLimits { enough_bytes, max_bytes, timeout }).await? {
            Read::Whole(mut body) if route.reads_body() => {
                let priced = route.read(&body.joined(), call);
                priced.map_err(|error| Cause::Uncountable(error.to_string()))?;
            }
            Read::Whole(body) => call.set_cost(route.ops, body.len()),
            Read::Start(bytes) => {
                call.set_cost(route.ops, bytes);
                self.arriving = Some(Arriving::unstated(timeout.saturating_sub(start.elapsed())));
            }
        }
        Ok(())
    }

    /// hyper notices that an HTTP/1 caller has hung up only once it has read the caller's body.
    async fn read_while_held(&mut self, reader: Reader) -> Result<(), Cause> {
        let may_end_soon = match self.request.body().size_hint().exact() {
            Some(bytes) => bytes <= HELD_BODY_BYTES && !self.route.reads_body(),
            None => self.arriving.is_some() && !request::is_grpc(self.request),
        };
        if !may_end_soon {
            return Ok(());
        }
        let timeout = self.active.policy.options().hold.unwrap_or_default() / 2;
        let limits = ReadLimits { enough_bytes: HELD_BODY_BYTES, max_bytes: u64::MAX, timeout };
        match self.read(reader, limits).await {
            Err(broken @ Cause::BrokenBody) => Err(broken),
            // If it is slow, or memory has no room, the rest waits unread.
            _ => Ok(()),
        }
    }

    async fn read(&mut self, (key, burst): Reader, limits: ReadLimits) -> Result<Read, Cause> {
        // Reading makes hyper send `100 Continue`, so a body that is refused later must be drained.
        if self.active.is_enforced() {
            self.request.headers_mut().remove(EXPECT);
        }
        let reservation = self.meter.0.buffers.reservation(key, burst, self.active.buffer_limits);
        read(self.request.body_mut(), limits, reservation).await
    }
}

/// In a request's extensions: the id of each meter that has decided on it, with the route that it
/// took the request for. So a meter that is layered twice charges once, unless a layer in between
/// has rewritten the request into another of the config's routes.
#[derive(Clone, Default)]
struct DecidedBy(SmallVec<[(u64, usize); 1]>);

impl DecidedBy {
    fn has(request: &Request, meter: u64, route: &Route) -> bool {
        let is_same = |&(id, index): &(u64, usize)| {
            id == meter && (index == route.index || route.is_unlisted())
        };
        request.extensions().get::<Self>().is_some_and(|decided| decided.0.iter().any(is_same))
    }

    fn add(request: &mut Request, meter: u64, route: &Route) {
        request.extensions_mut().get_or_insert_default::<Self>().0.push((meter, route.index));
    }
}
