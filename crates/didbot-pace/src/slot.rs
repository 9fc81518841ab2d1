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

use didbot_budget::Outcome;
use tokio::time::{Instant, Sleep, sleep_until};

use crate::{
    driver::{Driver, YEAR, micros},
    error::PaceError,
    schedule::{ANSWER_TIMEOUT, Answer, Blocked, CallId, Decision, Demand, Receipt},
    wait::{Wait, WaitHook, WaitOptions},
};

/// A call's turn, from [`Pacer::slot`](crate::Pacer::slot). The call counts as in flight until
/// this is dropped.
#[derive(Debug)]
#[must_use = "hold it until the call is answered"]
pub struct Slot {
    driver: Arc<Driver>,
    receipt: Receipt,
    pub(crate) answer: Answer,
}

impl Drop for Slot {
    fn drop(&mut self) {
        self.driver.with(|schedule, now| schedule.finish(&self.receipt, &self.answer, now));
    }
}

/// A call that asks for a slot. Its charges are spent in its own poll, so no time passes between
/// spending and sending. A refused call may be polled again, and keeps its order and its deadline.
pub(crate) struct PendingSlot {
    driver: Arc<Driver>,
    id: CallId,
    started: Instant,
    is_queued: bool,
    waits_on_budget: bool,
    /// When it first had to wait long on an estimate.
    estimated_since: Option<Instant>,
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
            waits_on_budget: false,
            estimated_since: None,
            timer: None,
            reported_until: started,
            unreported: None,
        }
    }

    /// Asks for the slot of `demand`, which may change from poll to poll.
    pub(crate) fn poll(
        &mut self,
        cx: &mut Context<'_>,
        demand: Demand<'_>,
    ) -> Poll<Result<Slot, PaceError>> {
        let slot = self.poll_unreported(cx, demand);
        self.report();
        slot
    }

    /// The same, for a caller that holds a lock. It calls [`Self::report`] once that is released.
    pub(crate) fn poll_unreported(
        &mut self,
        cx: &mut Context<'_>,
        demand: Demand<'_>,
    ) -> Poll<Result<Slot, PaceError>> {
        loop {
            let decision =
                self.driver.with(|schedule, now| schedule.ask(self.id, demand, cx.waker(), now));
            self.is_queued = matches!(decision, Ok(Decision::Wait(_)));
            (self.timer, self.waits_on_budget) = (None, false);
            let wake_at = match decision? {
                Decision::Send(receipt) => {
                    let answer = Answer { outcome: Some(Outcome::Success), limits: None };
                    return Poll::Ready(Ok(Slot { driver: self.driver.clone(), receipt, answer }));
                }
                Decision::Wait(blocked) => {
                    self.begin_wait(blocked).inspect_err(|_| self.cancel())?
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
        Blocked { until, is_estimate, is_of_budget }: Blocked,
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
        let mut report_at = None;
        // A wait is reported again only if it has grown by another threshold.
        if let Some((hook, until)) = hook.zip(until)
            && until > self.reported_until
            && until - self.reported_until.max(now) >= hook.threshold
        {
            // The answer to a call in flight may end a wait on an estimate.
            report_at = is_estimate
                .then(|| {
                    *self.estimated_since.get_or_insert(now) + Duration::from_micros(ANSWER_TIMEOUT)
                })
                .filter(|&report_at| now < report_at);
            if report_at.is_none() {
                self.unreported = Some((hook, Wait { limit: limit(), duration: until - now }));
                self.reported_until = until;
            }
        }
        self.waits_on_budget = is_of_budget && until.is_some();
        Ok([until, deadline, report_at].into_iter().flatten().min())
    }

    /// Whether it is first at a limit of the budget, so that a newer budget might end its wait.
    pub(crate) fn waits_on_budget(&self) -> bool {
        self.waits_on_budget
    }

    /// Whether it may still wait for `wait`.
    pub(crate) fn has_time_for(&self, wait: Duration) -> bool {
        let max_wait = self.driver.wait_options().max_wait;
        max_wait.is_none_or(|max_wait| self.started.elapsed() + wait <= max_wait)
    }

    /// Queues the call again at once, so that no later call passes it before its next poll.
    pub(crate) fn requeue(&mut self, demand: Demand<'_>) {
        let (id, waker) = (self.id, Waker::noop());
        self.is_queued = self.driver.with(|schedule, now| schedule.reserve(id, demand, waker, now));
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
