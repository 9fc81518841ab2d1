//! Decides in the store alone. A decision is one step of the script, or two on a cluster if it spends
//! a shared bucket.

use std::sync::Arc;

use didbot_budget::NAMED;
use futures_util::future::BoxFuture;
use smallvec::{SmallVec, smallvec};

use super::{
    client::{Client, Error},
    script::{Keys, PayerDigest, SCRIPT},
    wire::{Item, NEEDS_SPARE_KEY, NO_ROOM, Request, Verb},
};
use crate::write_meter::{
    charge::{Charge, Identity, Payer, Settlement},
    clock::Clock,
    config::{ConfigError, StoreSection},
    observe,
    refusal::{Cause, Exceeded},
    store::{
        level::{Level, Quota},
        remote::{Receipt, Remote, RemoteReceipt},
    },
    table::Secret,
};

pub(super) struct Redis {
    pub(super) client: Client,
    keys: Keys,
    secret: Secret,
    /// `None` for the server's own.
    clock: Option<Clock>,
}

/// The store gave no answer. It may have acted all the same.
pub(super) struct Failed;

impl From<Error> for Failed {
    fn from(_: Error) -> Self {
        Self
    }
}

/// The steps of one call, each with its answer.
pub(super) struct Steps {
    redis: Arc<Redis>,
    pub(super) requests: SmallVec<[Request; 1]>,
}

impl Redis {
    pub(super) fn start(
        section: &StoreSection,
        secret: Secret,
        clock: Option<Clock>,
    ) -> Result<Arc<Self>, ConfigError> {
        let client = Client::start(section, SCRIPT)?;
        // So that the counter is there, at 0, before the first failure.
        observe::store_failures(0);
        Ok(Arc::new(Self { client, keys: Keys::new(&section.prefix), secret, clock }))
    }

    pub(super) fn request(&self, payer: &Payer<'_>, charges: &[Charge<'_>]) -> Request {
        Request::of(payer, charges, &self.secret)
    }

    /// Charges `request`, or only peeks at it.
    ///
    /// On a cluster the account and the host are in different slots. The account pays first, so
    /// that one which is over its own budget never holds any of the host's. It is refunded if the
    /// host then refuses.
    pub(super) async fn decide(
        self: &Arc<Self>,
        verb: Verb,
        mut own: Request,
    ) -> Result<Steps, Failed> {
        let steps = |requests| Steps { redis: self.clone(), requests };
        match self.run(verb, &mut own).await {
            Err(Error::CrossSlot) => {}
            outcome => return Ok(outcome.map(|()| steps(smallvec![own]))?),
        }
        let mut shared = own.split_off_shared();
        self.run(verb, &mut own).await?;
        shared.owner = own.owner;
        let outcome = self.run(if own.is_paid { verb } else { Verb::Peek }, &mut shared).await;
        let is_refused = verb == Verb::Charge && !own.is_paid;
        if own.is_paid && !shared.is_paid {
            own.prepare(Settlement::Refund);
            self.run(Verb::Settle, &mut own).await.ok();
            // Its own limits did not refuse it, even if that refund was lost.
            own.items.iter_mut().for_each(|item| item.level = None);
        }
        if !is_refused {
            outcome?;
        }
        Ok(steps(smallvec![own, shared]))
    }

    /// One step of the script. Its answer goes into `request`.
    pub(super) async fn run(&self, verb: Verb, request: &mut Request) -> Result<(), Error> {
        let mut has_spare_key = false;
        let outcome = loop {
            match self.send(verb, request, has_spare_key).await {
                Ok(answer) if answer == NEEDS_SPARE_KEY && !has_spare_key => has_spare_key = true,
                Ok(answer) if answer == NO_ROOM && request.max_addresses().is_some() => {
                    request.owner = PayerDigest::new(Identity::FurtherAddresses);
                }
                answer => {
                    break answer
                        .and_then(|bytes| request.decode(verb, bytes).ok_or(Error::Failed));
                }
            }
        };
        if outcome == Err(Error::Failed) {
            observe::store_failures(1);
        }
        outcome
    }

    async fn send(
        &self,
        verb: Verb,
        request: &Request,
        has_spare_key: bool,
    ) -> Result<Vec<u8>, Error> {
        let key = self.keys.of(request.owner);
        let spare = has_spare_key.then(|| format!("{key}:spare"));
        let keys = [
            request.uses_account_key().then_some(&key),
            request.uses_host_key().then_some(&self.keys.host),
            spare.as_ref(),
            request.max_addresses().map(|_| &self.keys.addresses),
        ];
        let keys: SmallVec<[&str; 4]> = keys.into_iter().flatten().map(String::as_str).collect();
        let encode = || request.encode(verb, self.clock.as_ref().map(Clock::now), has_spare_key);
        self.client.run(&key, &keys, request.cost(), encode).await
    }
}

impl Steps {
    pub(super) fn levels(&self) -> impl Iterator<Item = (&Item, Level)> {
        self.requests.iter().flat_map(Request::levels)
    }

    /// What is left of each limit, in the order of the charges.
    pub(super) fn remaining(&self) -> Vec<u64> {
        let mut levels = Vec::from_iter(self.levels());
        levels.sort_by_key(|(item, _)| item.limit.index);
        levels.into_iter().map(|(_, level)| level.remaining()).collect()
    }

    pub(super) fn exceeded(&self) -> Option<Exceeded> {
        Exceeded::longest(self.requests.iter().filter_map(Request::exceeded))
    }

    /// Whether a charge was paid, and else what refused it.
    pub(super) fn outcome(&self) -> Result<(), Cause> {
        if self.requests.iter().all(|request| request.is_paid) {
            return Ok(());
        }
        Err(self.exceeded().map_or(Cause::Unavailable, Cause::Exceeded))
    }

    /// Settles a charge that was paid. `unanswered` hears of each step that failed.
    pub(super) async fn settle_or(
        &mut self,
        settlement: Settlement,
        unanswered: impl Fn(&mut Request),
    ) {
        for request in &mut self.requests {
            request.prepare(settlement);
            if self.redis.run(Verb::Settle, request).await.is_err() {
                unanswered(request);
            }
        }
    }
}

impl RemoteReceipt for Steps {
    fn is_changed_by(&self, settlement: Settlement) -> bool {
        self.requests.iter().any(|request| request.is_changed_by(settlement))
    }

    fn settle(mut self: Box<Self>, settlement: Settlement) -> BoxFuture<'static, Option<Quota>> {
        Box::pin(async move {
            self.settle_or(settlement, |_| ()).await;
            self.quota()
        })
    }

    fn quota(&self) -> Option<Quota> {
        // Of equally tight limits the first is told, so the order must be that of memory.
        let mut levels: SmallVec<[_; 4]> = self.levels().collect();
        levels.sort_by_key(|(item, _)| item.limit.index);
        Quota::tightest(levels.into_iter().map(|(item, level)| (&*item.limit, item.amount, level)))
    }
}

impl Remote for Arc<Redis> {
    fn reserve<'a>(
        &'a self,
        payer: &'a Payer<'_>,
        charges: &'a [Charge<'_>],
    ) -> BoxFuture<'a, Result<Receipt, Cause>> {
        Box::pin(async move {
            let steps = self.decide(Verb::Charge, self.request(payer, charges)).await;
            let steps = steps.map_err(|Failed| Cause::Unavailable)?;
            steps.outcome().map(|()| Receipt::Remote(Box::new(steps)))
        })
    }

    fn check<'a>(
        &'a self,
        payer: &'a Payer<'_>,
        charges: &'a [Charge<'_>],
    ) -> BoxFuture<'a, Option<Exceeded>> {
        Box::pin(async move {
            self.decide(Verb::Peek, self.request(payer, charges)).await.ok()?.exceeded()
        })
    }

    fn look<'a>(
        &'a self,
        payer: &'a Payer<'_>,
        charges: &'a [Charge<'_>],
    ) -> BoxFuture<'a, Option<Vec<u64>>> {
        Box::pin(async move {
            Some(self.decide(Verb::Peek, self.request(payer, charges)).await.ok()?.remaining())
        })
    }

    fn reset<'a>(&'a self, payer: &'a Payer<'_>) -> BoxFuture<'a, bool> {
        Box::pin(async move {
            // Its ops and bytes tell the figures that it starts again with.
            let mut request = self.request(payer, &payer.own_limits()[..NAMED]);
            self.run(Verb::Reset, &mut request).await.is_ok()
        })
    }

    fn restore(&self, _: &Payer<'_>, _: &[Charge<'_>]) -> Option<Receipt> {
        None
    }

    fn is_up(&self) -> bool {
        self.client.is_up()
    }
}
