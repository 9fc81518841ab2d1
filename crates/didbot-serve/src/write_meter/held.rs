//! The calls that `[meter] hold` keeps waiting: one queue for each account and limit.
//!
//! Only the first call of a queue has a timer. A call does not wait behind those that wait for a
//! limit which it does not spend. Accounts have no order among them, so that a shared bucket's own
//! rule decides whose turn it is.

use std::{
    collections::{HashMap, hash_map::Entry},
    hash::{BuildHasher, RandomState},
    sync::{
        Arc, Mutex,
        atomic::{AtomicUsize, Ordering::Relaxed},
    },
    time::Duration,
};

use futures_util::future::join;
use tokio::{
    sync::watch,
    time::{Instant, timeout, timeout_at},
};

use super::{
    refusal::{Cause, Exceeded},
    sync::lock,
    table::{Key, Prehashed},
};

const MAX_FOR_ACCOUNT: usize = 1_000;
const DEFAULT_MAX: usize = 10_000;
const FIRST_RECHECK: Duration = Duration::from_millis(100);
/// They are only counted, and hold up no other call.
const PAUSED_UPLOADS: QueueId = QueueId { limit: Some(u64::MAX), scope: None };

/// Names one of an account's queues.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) struct QueueId {
    /// The limit's id, or `None` for the bucket of `[calls]`.
    pub(super) limit: Option<u64>,
    pub(super) scope: Option<Key>,
}

pub(super) struct HeldCalls {
    queues: Mutex<HashMap<Key, Vec<Queue>, Prehashed>>,
    /// Changed only under that lock, and read without it.
    count: AtomicUsize,
    /// The most that are held at once. At 0, those that are held give up.
    max: watch::Sender<usize>,
}

impl Default for HeldCalls {
    fn default() -> Self {
        let max = watch::Sender::new(DEFAULT_MAX);
        Self { queues: Mutex::default(), count: AtomicUsize::new(0), max }
    }
}

struct Queue {
    id: QueueId,
    calls: usize,
    /// What its calls will take of the limit.
    amount: u128,
    /// Tokio's mutex is handed on in the order in which it was asked for.
    turn: Arc<tokio::sync::Mutex<()>>,
}

impl HeldCalls {
    pub(super) fn set_max(&self, max: usize) {
        self.max.send_replace(max);
    }

    #[inline]
    pub(super) fn has_any_of(&self, payer: Key) -> bool {
        self.count.load(Relaxed) > 0 && lock(&self.queues).contains_key(&payer)
    }

    /// What the calls in a queue will take of its limit, if there are any.
    pub(super) fn amount_in(&self, payer: Key, id: QueueId) -> Option<u64> {
        if self.count.load(Relaxed) == 0 {
            return None;
        }
        let amount = lock(&self.queues).get(&payer)?.iter().find(|queue| queue.id == id)?.amount;
        Some(amount.try_into().unwrap_or(u64::MAX))
    }

    /// A place at the end of a queue, unless too many calls are held.
    pub(super) fn join(&self, payer: Key, id: QueueId, amount: u64) -> Option<Place<'_>> {
        let mut all = lock(&self.queues);
        let max = *self.max.borrow();
        if self.count.load(Relaxed) >= max {
            return None;
        }
        let queues = all.entry(payer).or_default();
        let own: usize = queues.iter().map(|queue| queue.calls).sum();
        // The last quarter is for accounts that have none, so that scripts leave a place for a person.
        let is_crowded = self.count.load(Relaxed) >= max - max / 4;
        if own >= if is_crowded { 1 } else { MAX_FOR_ACCOUNT.min(max.div_ceil(2)) } {
            return None;
        }
        let at = queues.iter().position(|queue| queue.id == id).unwrap_or_else(|| {
            queues.push(Queue { id, calls: 0, amount: 0, turn: Arc::default() });
            queues.len() - 1
        });
        let queue = &mut queues[at];
        queue.calls += 1;
        queue.amount += u128::from(amount);
        self.count.fetch_add(1, Relaxed);
        Some(Place { held: self, payer, id, amount, turn: queue.turn.clone() })
    }

    /// Holds an upload that has begun, and says whether there was a place for all of `wait`.
    pub(super) async fn pause(&self, payer: Key, wait: Duration) -> bool {
        let Some(_place) = self.join(payer, PAUSED_UPLOADS, 0) else { return false };
        timeout(wait, self.max.subscribe().wait_for(|max| *max == 0)).await.is_err()
    }
}

/// A call's place in its queue, which it leaves when this is dropped.
pub(super) struct Place<'a> {
    held: &'a HeldCalls,
    payer: Key,
    id: QueueId,
    amount: u64,
    turn: Arc<tokio::sync::Mutex<()>>,
}

impl Place<'_> {
    /// Waits for its turn and for `meanwhile`, and then runs `attempt` until that passes. It gives
    /// up as soon as it is told a wait that would end after `deadline`.
    pub(super) async fn wait<T, F: Future<Output = Result<T, Cause>>>(
        self,
        exceeded: Exceeded,
        deadline: Instant,
        meanwhile: impl Future<Output = Result<(), Cause>>,
        attempt: impl Fn() -> F,
    ) -> Result<T, Cause> {
        let (_turn, prepared) = join(self.turn.lock(), timeout_at(deadline, meanwhile)).await;
        prepared.unwrap_or(Err(Cause::Exceeded(exceeded)))?;
        let (mut tries, mut max) = (0, self.held.max.subscribe());
        loop {
            let exceeded = match attempt().await {
                Err(Cause::Exceeded(exceeded)) if exceeded.can_be_held() => exceeded,
                outcome => return outcome,
            };
            let due = Instant::now().checked_add(Duration::from_micros(exceeded.wait));
            let Some(due) = due.filter(|&due| due <= deadline) else {
                return Err(Cause::Exceeded(exceeded));
            };
            // A refund or a reload may make room sooner. Looking at doubling intervals finds that
            // in few attempts, also if another replica did it.
            let next = match exceeded.is_shared {
                true => (due + backoff(tries)).min(deadline),
                false => due.min(Instant::now() + FIRST_RECHECK * (1 << tries.min(20))),
            };
            let holding_stops = max.wait_for(|max| *max == 0);
            if timeout_at(next, holding_stops).await.is_ok() {
                return Err(Cause::Exceeded(exceeded));
            }
            tries += 1;
        }
    }
}

/// Accounts that wait for one shared bucket are told the same moment, and all but one then lose.
/// Each loss doubles the span over which they come back, so a crowd makes few attempts.
fn backoff(losses: u32) -> Duration {
    let span = (1_000_u64 << losses.min(20)) - 1_000;
    Duration::from_micros(RandomState::new().hash_one(()).checked_rem(span).unwrap_or(0))
}

impl Drop for Place<'_> {
    fn drop(&mut self) {
        let mut all = lock(&self.held.queues);
        self.held.count.fetch_sub(1, Relaxed);
        let Entry::Occupied(mut queues) = all.entry(self.payer) else { return };
        queues.get_mut().retain_mut(|queue| {
            if queue.id == self.id {
                queue.calls -= 1;
                queue.amount -= u128::from(self.amount);
            }
            queue.calls > 0
        });
        if queues.get().is_empty() {
            queues.remove();
        }
    }
}
