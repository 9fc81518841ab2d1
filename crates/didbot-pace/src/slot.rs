//! What a call holds while it waits, and while it is in flight. Both clean up when dropped.

use std::{
    mem,
    pin::Pin,
    sync::{
        Arc,
        atomic::{AtomicU64, Ordering},
    },
    task::{Context, Poll, Waker, ready},
    time::Duration,
};

use didbot_budget::{Call, Micros};
use tokio::time::{Instant, Sleep, sleep_until};

use crate::{
    driver::{Driver, YEAR, micros},
    error::PaceError,
    schedule::{CallId, Charge, Decision, RateLimit, Receipt},
    wait::{Wait, WaitHook, WaitOptions},
};

/// A call's turn, from [`Pacer::slot`](crate::Pacer::slot). The call counts as in flight until
/// this is dropped.
#[derive(Debug)]
#[must_use = "hold it until the call is answered"]
pub struct Slot {
    driver: Arc<Driver>,
    receipt: Receipt,
}

impl Slot {
    /// Ends the call, with what its answer told in `RateLimit-*` headers.
    pub(crate) fn finish(self, told: Option<RateLimit>) {
        self.driver.with(|schedule, now| schedule.answer(&self.receipt, told, now));
    }
}

impl Drop for Slot {
    fn drop(&mut self) {
        let receipt = mem::take(&mut self.receipt);
        self.driver.with(|schedule, now| schedule.finish(receipt, now));
    }
}

/// A call that asks for a slot. Its charges are spent in its own poll, so no time passes between
/// spending and sending. A refused call may be polled again, and keeps its order and its deadline.
pub(crate) struct PendingSlot {
    driver: Arc<Driver>,
    id: CallId,
    started: Instant,
    is_queued: bool,
    /// Whether it is first at its counter, and the server may have room before its timer ends.
    waits_on_estimate: bool,
    /// Boxed, because most calls in a queue have none.
    timer: Option<Pin<Box<Sleep>>>,
    /// The end of the last wait that was reported to the hook.
    reported_until: Instant,
    unreported: Option<(WaitHook, Wait)>,
}

impl PendingSlot {
    pub(crate) fn new(driver: &Arc<Driver>) -> Self {
        static NEXT_ID: AtomicU64 = AtomicU64::new(0);
        let started = Instant::now();
        Self {
            driver: driver.clone(),
            id: CallId(NEXT_ID.fetch_add(1, Ordering::Relaxed)),
            started,
            is_queued: false,
            waits_on_estimate: false,
            timer: None,
            reported_until: started,
            unreported: None,
        }
    }

    /// Asks for the slot of `call`, which may change from poll to poll.
    pub(crate) fn poll(
        &mut self,
        cx: &mut Context<'_>,
        call: &Call,
        headers: Option<&Charge>,
    ) -> Poll<Result<Slot, PaceError>> {
        let slot = self.poll_unreported(cx, call, headers);
        self.report();
        slot
    }

    /// The same, for a caller that holds a lock. It calls [`Self::report`] once that is released.
    pub(crate) fn poll_unreported(
        &mut self,
        cx: &mut Context<'_>,
        call: &Call,
        headers: Option<&Charge>,
    ) -> Poll<Result<Slot, PaceError>> {
        loop {
            let decision = self
                .driver
                .with(|schedule, now| schedule.ask(self.id, call, headers, cx.waker(), now));
            self.is_queued = matches!(decision, Ok(Decision::Wait { .. }));
            (self.timer, self.waits_on_estimate) = (None, false);
            let wake_at = match decision? {
                Decision::Send(receipt) => {
                    return Poll::Ready(Ok(Slot { driver: self.driver.clone(), receipt }));
                }
                Decision::Wait { until, is_estimate } => {
                    self.begin_wait(until, is_estimate).inspect_err(|_| self.cancel())?
                }
            };
            let Some(wake_at) = wake_at else { return Poll::Pending };
            ready!(self.timer.insert(Box::pin(sleep_until(wake_at))).as_mut().poll(cx));
        }
    }

    /// Calls the app's hook, if a long wait has begun.
    pub(crate) fn report(&mut self) {
        if let Some((hook, wait)) = self.unreported.take() {
            (hook.call)(&wait);
        }
    }

    /// Applies the app's options to a wait, and returns when to ask again if nobody wakes it.
    fn begin_wait(
        &mut self,
        until: Option<Micros>,
        is_estimate: bool,
    ) -> Result<Option<Instant>, PaceError> {
        let WaitOptions { max_wait, hook } = self.driver.wait_options().clone();
        let max_wait = max_wait.filter(|&max_wait| micros(max_wait) < YEAR);
        let limit = || self.driver.with(|schedule, _| schedule.blocking_limit(self.id).to_owned());
        let (now, until) = (Instant::now(), until.map(|until| self.driver.instant(until)));
        let wait = until.map(|until| until - now);

        if wait.is_some_and(|wait| wait > Duration::from_micros(YEAR)) {
            return Err(PaceError::too_long(&limit(), wait, max_wait));
        }
        let deadline = max_wait.map(|max_wait| self.started + max_wait);
        let is_certain_to_miss = |deadline| !is_estimate && until > Some(deadline);
        if deadline.is_some_and(|deadline| now >= deadline || is_certain_to_miss(deadline)) {
            return Err(PaceError::too_long(&limit(), wait, max_wait));
        }
        // A wait is reported again only if it has grown by another threshold.
        if let Some((hook, until)) = hook.zip(until)
            && until > self.reported_until
            && until - self.reported_until.max(now) >= hook.threshold
        {
            self.unreported = Some((hook, Wait { limit: limit(), duration: until - now }));
            self.reported_until = until;
        }
        self.waits_on_estimate = is_estimate && until.is_some();
        Ok(until.into_iter().chain(deadline).min())
    }

    /// Whether a newer budget might end its wait.
    pub(crate) fn waits_on_estimate(&self) -> bool {
        self.waits_on_estimate
    }

    /// Whether it may still wait for `wait`.
    pub(crate) fn has_time_for(&self, wait: Duration) -> bool {
        let max_wait = self.driver.wait_options().max_wait;
        max_wait.is_none_or(|max_wait| self.started.elapsed() + wait <= max_wait)
    }

    /// Queues a refused call again at once, so that no later call passes it before its next poll.
    pub(crate) fn requeue(&mut self, call: &Call, headers: Option<&Charge>) {
        let (id, waker) = (self.id, Waker::noop());
        self.is_queued = self.driver.with(|it, now| it.reserve(id, call, headers, waker, now));
    }

    /// Has it ask `driver` from now on.
    pub(crate) fn move_to(&mut self, driver: &Arc<Driver>) {
        if !Arc::ptr_eq(&self.driver, driver) {
            self.cancel();
            self.driver = driver.clone();
        }
    }

    fn cancel(&mut self) {
        if mem::take(&mut self.is_queued) {
            self.driver.with(|schedule, _| schedule.cancel(self.id));
        }
    }
}

impl Drop for PendingSlot {
    fn drop(&mut self) {
        self.cancel();
    }
}
