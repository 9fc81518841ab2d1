//! The public API of one account's schedule.

use std::{fmt, future::poll_fn, sync::Arc, time::Duration};

use didbot_budget::{Budget, Call};

use crate::{
    driver::{Driver, micros},
    error::PaceError,
    schedule::Demand,
    slot::{PendingSlot, Slot},
    wait::{Wait, WaitHook},
};

const DEFAULT_MARGIN: Duration = Duration::from_millis(100);

/// Keeps one account's budget, and tells each call when to go. Clones share all their state.
///
/// It runs on tokio's clock and needs no task of its own.
///
/// ```
/// # use didbot_pace::{Budget, Call, Pacer, WindowBudget};
/// # use std::time::Duration;
/// # #[tokio::main(flavor = "current_thread", start_paused = true)]
/// # async fn main() -> Result<(), Box<dyn std::error::Error>> {
/// let uploads = WindowBudget::new(2, Duration::from_secs(1), ["uploadBlob"]);
/// let pacer = Pacer::new(Budget::builder().window("uploads", uploads).build()?);
///
/// let start = tokio::time::Instant::now();
/// for _ in 0..3 {
///     let _slot = pacer.slot(&Call::new("uploadBlob")).await?;
/// }
/// // The third waited for the window, and for the margin.
/// assert_eq!(start.elapsed(), Duration::from_millis(1_100));
/// # Ok(()) }
/// ```
#[derive(Clone)]
pub struct Pacer(pub(crate) Arc<Driver>);

impl Pacer {
    /// Starts from what `budget` says remains, or else from full buckets and empty windows.
    pub fn new(budget: Budget) -> Self {
        Self(Arc::new(Driver::new(budget, DEFAULT_MARGIN)))
    }

    /// Sets how much a call's time to reach the server may vary. The default is 100 ms. Raise it
    /// if calls are refused on an uneven network.
    ///
    /// The margin is added to each window's period. It also delays the refill of each charge, which
    /// slows only calls that are nearly as large as a burst.
    #[must_use]
    pub fn with_margin(self, margin: Duration) -> Self {
        self.0.with(|schedule, _| schedule.margin = micros(margin));
        self
    }

    /// Sets the longest wait for a slot. The default is a year.
    ///
    /// A call fails as soon as the pacer knows that it would wait longer. At the latest, it fails
    /// when it has waited this long.
    ///
    /// ```
    /// # use didbot_pace::{Budget, Call, HourlyBudget, Pacer};
    /// # use std::time::Duration;
    /// # #[tokio::main(flavor = "current_thread", start_paused = true)]
    /// # async fn main() -> Result<(), Box<dyn std::error::Error>> {
    /// let spent = Budget::builder().ops(HourlyBudget::new(60, 10).with_remaining(0)).build()?;
    /// let pacer = Pacer::new(spent).with_max_wait(Duration::from_secs(5));
    /// let error = pacer.slot(&Call::new("createRecord")).await.unwrap_err();
    /// assert_eq!(error.wait(), Some(Duration::from_secs(60)));
    /// # Ok(()) }
    /// ```
    #[must_use]
    pub fn with_max_wait(self, max_wait: Duration) -> Self {
        self.0.wait_options().max_wait = Some(max_wait);
        self
    }

    /// Calls `hook` when a call begins a wait of at least `threshold`. Only the first call that
    /// waits for a limit is reported, and not those queued behind it. The hook must not block.
    ///
    /// With no hook, a wait of 10 seconds or more is warned of through `tracing`, or on stderr if
    /// the program has no subscriber.
    ///
    /// ```
    /// # use didbot_pace::{Budget, Pacer};
    /// # use std::time::Duration;
    /// # let budget = Budget::builder().build()?;
    /// let pacer = Pacer::new(budget).on_wait(Duration::from_secs(30), |wait| {
    ///     eprintln!("waiting {:?} for {}", wait.duration(), wait.limit());
    /// });
    /// # Ok::<(), didbot_pace::BudgetError>(())
    /// ```
    #[must_use]
    pub fn on_wait(
        self,
        threshold: Duration,
        hook: impl Fn(&Wait) + Send + Sync + 'static,
    ) -> Self {
        self.0.wait_options().hook = Some(WaitHook { threshold, call: Arc::new(hook) });
        self
    }

    /// Waits until every limit has room for `call`, and charges it. Make the call at once, and
    /// hold the slot until it is answered. The call is taken to succeed.
    ///
    /// Calls that wait for the same limit go in the order in which they were first polled. A call
    /// that waits on one scope holds back no call into another. As with a fair lock, the calls
    /// behind this one wait until its future is polled or dropped.
    ///
    /// # Errors
    ///
    /// If no wait can make the call fit, or the wait is [too long](Self::with_max_wait).
    ///
    /// # Cancel safety
    ///
    /// Dropping the future charges nothing, and takes the call out of its queue.
    pub async fn slot(&self, call: &Call) -> Result<Slot, PaceError> {
        let mut pending = PendingSlot::new(&self.0);
        poll_fn(|cx| pending.poll(cx, Demand::of(call))).await
    }

    /// Reports that the server refused `call`, perhaps because another process spends the same
    /// account. Call this before you drop the slot, and then ask for a new slot.
    ///
    /// Every call that spends `limit` is held back for `wait`, and then they resume gradually.
    /// If `limit` is `None`, or is not one that the call spends, all of the call's limits pause.
    pub fn limited(&self, call: &Call, limit: Option<&str>, wait: Duration) {
        self.0.with(|schedule, now| schedule.refused(Demand::of(call), limit, micros(wait), now));
    }

    /// Switches to a budget that the server has just sent.
    ///
    /// What was spent stays spent, unless the budget says what remains. Waiting calls keep their
    /// order. One that is too large for the new budget fails.
    pub fn update(&self, budget: Budget) {
        self.0.with(|schedule, now| schedule.update(budget, now));
    }

    /// How long it will take, at least, until the ops and bytes buckets have paid for this much
    /// work. Calls that still wait for their slots are not counted, so add them in.
    pub fn estimate(&self, ops: u64, bytes: u64) -> Duration {
        Duration::from_micros(self.0.with(|schedule, now| schedule.estimate(ops, bytes, now)))
    }

    /// Like [`estimate`](Self::estimate), but it also counts named buckets and windows. For a
    /// shared bucket the result is a guess, since other accounts spend that too.
    ///
    /// ```
    /// # use didbot_pace::{Budget, Call, Pacer};
    /// let told = r#"{"buckets": {"follows":
    ///     {"collections": ["app.bsky.graph.follow"], "perHour": 60, "burst": 10}}}"#;
    /// let pacer = Pacer::new(serde_json::from_str::<Budget>(told)?);
    /// let follow = Call::new("createRecord").with_collection("app.bsky.graph.follow", 1);
    /// assert_eq!(pacer.estimate_for(&vec![follow; 70])?.as_secs(), 3_600);
    /// # Ok::<(), Box<dyn std::error::Error>>(())
    /// ```
    ///
    /// # Errors
    ///
    /// If no wait can make one of the calls fit.
    pub fn estimate_for(&self, calls: &[Call]) -> Result<Duration, PaceError> {
        self.0.with(|schedule, now| schedule.estimate_for(calls, now)).map(Duration::from_micros)
    }

    /// The latest budget. Use it to [price](Budget::price) requests.
    pub fn budget(&self) -> Budget {
        self.0.with(|schedule, _| schedule.budget().clone())
    }
}

impl fmt::Debug for Pacer {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Pacer").field("budget", &self.budget()).finish_non_exhaustive()
    }
}
