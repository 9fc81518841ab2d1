//! The meter's public face, and its builder.

use std::{borrow::Cow, fmt, sync::Arc};

use didbot_budget::{Budget, Call, Limit, Policy};
use http::Method;

use super::{
    account::Account,
    clock::Clock,
    config::{Config, ConfigError},
    decide::Decider,
    observe::{Decision, Hook},
    permit::Permit,
    refusal::Refusal,
};

/// Every account's buckets and windows. Cheap to clone, and clones share their state.
///
/// Put its [`layer`](Self::layer) on a router, or [`charge`](Self::charge) calls that come another
/// way, such as over a WebSocket or from a queue.
///
/// ```
/// # use didbot_serve::write_meter::{Config, WriteMeter};
/// let config: Config = "[writes]\nops_per_hour = 7_200".parse()?;
/// let meter = WriteMeter::new(&config)?;
/// let app: axum::Router = axum::Router::new().layer(meter.layer());
/// # Ok::<(), didbot_serve::write_meter::ConfigError>(())
/// ```
#[derive(Clone)]
pub struct WriteMeter(pub(super) Arc<Decider>);

impl WriteMeter {
    /// A meter whose buckets are all full. Fails if the config does not pass the startup checks.
    pub fn new(config: &Config) -> Result<Self, ConfigError> {
        Self::builder(config).build()
    }

    /// Like [`new`](Self::new), for a meter with a clock or a hook of its own.
    pub fn builder(config: &Config) -> WriteMeterBuilder {
        WriteMeterBuilder { config: config.clone(), clock: None, store_clock: None, hook: None }
    }

    /// Decides by `config` from now on. A config that fails its checks changes nothing.
    ///
    /// ```
    /// # use didbot_serve::write_meter::{Config, WriteMeter};
    /// # let meter = WriteMeter::new(&Config::default())?;
    /// meter.reload(&"writes.ops_per_hour = 7_200".parse()?)?;
    /// # Ok::<(), didbot_serve::write_meter::ConfigError>(())
    /// ```
    ///
    /// What was spent of a limit stays spent, for as long as the limit keeps its name and its unit.
    /// A new limit starts unspent. The calls in flight and the bodies in memory still count.
    /// A change of `[store]` is an error, because it needs a restart.
    pub fn reload(&self, config: &Config) -> Result<(), ConfigError> {
        self.0.reload(config)
    }

    /// Sets how many calls `[meter] hold` may keep waiting at once, in place of 10,000. One account
    /// gets at most half of them, and at most 1,000.
    ///
    /// With 0, the calls that are held now are refused at once with their wait. Use that at the start
    /// of a graceful shutdown, so that each of them gets an answer.
    ///
    /// ```
    /// # use didbot_serve::write_meter::{Config, WriteMeter};
    /// # let meter = WriteMeter::new(&Config::default())?;
    /// meter.set_max_held(0);
    /// # Ok::<(), didbot_serve::write_meter::ConfigError>(())
    /// ```
    pub fn set_max_held(&self, max: usize) {
        self.0.held.set_max(max);
    }

    /// The routes, limits and plans that it decides by now.
    pub fn policy(&self) -> Arc<Policy> {
        self.0.active().policy.clone()
    }

    /// Charges a call against every limit, as one step.
    ///
    /// In memory and without `hold`, the future is ready at its first poll. If it is dropped while
    /// the call is held, nothing is charged. In shadow mode the result is always `Ok`.
    ///
    /// ```
    /// # use didbot_serve::write_meter::*;
    /// # async fn example(meter: WriteMeter, account: Account) {
    /// let call = Call::new("send").with_bytes(120).with_scope("channel", "42");
    /// match meter.charge(&account, &call).await {
    ///     Ok(_permit) => println!("do the work while the permit lives"),
    ///     Err(refusal) => println!("{:?}: wait {:?}", refusal.limit(), refusal.wait()),
    /// }
    /// # }
    /// ```
    pub async fn charge(&self, account: &Account, call: &Call) -> Result<Permit, Refusal> {
        let active = self.0.active();
        let route = active.policy.route(call.name());
        if let Some(permit) = self.0.reserve_plain(&active, account, route, call) {
            self.0.report(&active, route, self.0.decision(&active, Some(account), call));
            return Ok(permit);
        }
        let outcome =
            self.0.begin(&active, account, route, call).reserve(call, async { Ok(()) }).await;
        self.0.conclude(&active, Some(account), route, call, None, outcome)
    }

    /// An account's own budget, with what is left of its limits. Asking costs it nothing.
    /// While a store is down whose `on_failure` is `"refuse"`, what is left is not told.
    ///
    /// ```
    /// # use didbot_serve::write_meter::*;
    /// # async fn example(meter: WriteMeter, account: Account) -> serde_json::Result<()> {
    /// let greeting = serde_json::to_string(&meter.budget(&account).await)?;
    /// # Ok(()) }
    /// ```
    pub async fn budget(&self, account: &Account) -> Budget {
        let active = self.0.active();
        let payer = self.0.payer(&active, account);
        let charges = payer.own_limits();
        let left =
            if charges.is_empty() { None } else { self.0.store.look(&payer, &charges).await };
        Budget::for_account(&active.policy, &payer.plan, active.is_enforced(), |limit: &Limit| {
            let at = charges.binary_search_by_key(&limit.index, |charge| charge.limit.index);
            left.as_ref()?.get(at.ok()?).copied()
        })
    }

    /// The budget that is told to a caller with no account. It has the default figures, no
    /// `remaining`, and none of the config's routes.
    pub fn default_budget(&self) -> Budget {
        let active = self.0.active();
        Budget::for_stranger(&active.policy, active.is_enforced())
    }

    /// Makes an account's own buckets and windows full again, for every value of its scopes.
    ///
    /// What it took from a shared bucket stays taken, and still counts against its share. The result
    /// is `false` if a shared store gave no answer.
    ///
    /// ```
    /// # use didbot_serve::write_meter::*;
    /// # async fn example(meter: WriteMeter, account: Account) {
    /// meter.reset(&account).await;
    /// # }
    /// ```
    pub async fn reset(&self, account: &Account) -> bool {
        let active = self.0.active();
        let mut payer = self.0.payer(&active, account);
        // What it spent before an exemption would count again afterwards.
        if payer.plan.is_exempt {
            payer.plan = Cow::Borrowed(&active.policy.plans().defaults);
        }
        self.0.store.reset(&payer).await
    }

    /// Charges a call that was admitted before this meter was built, so that budgets can outlive a
    /// restart. Set the meter's [clock](super::Clock::from_fn) to each past call's time, in order.
    ///
    /// ```
    /// # use didbot_serve::write_meter::*;
    /// # let (clock, log) = (ManualClock::new(), Vec::<(std::time::Duration, Account, Call)>::new());
    /// let meter = WriteMeter::builder(&Config::default()).clock(clock.clone()).build()?;
    /// for (time, account, call) in log {
    ///     clock.advance(time - clock.elapsed());
    ///     drop(meter.restore(&account, &call));
    /// }
    /// # Ok::<(), ConfigError>(())
    /// ```
    ///
    /// It is never refused, and takes no bucket below empty. It spends nothing of `[calls]`, and the
    /// hook and the metrics do not hear of it. With `[store]` it charges the memory that stands in
    /// for it. After the next live call, a limit that has more left in the store is lowered to match.
    /// With `on_failure = "refuse"` it does nothing.
    pub fn restore(&self, account: &Account, call: &Call) -> Permit {
        self.0.restore(account, call, None)
    }

    /// Like [`restore`](Self::restore), for a call of which you know whether it
    /// [was exempt](super::Decision::is_exempt). That then counts in place of what the config says now.
    pub fn restore_as(&self, account: &Account, call: &Call, was_exempt: bool) -> Permit {
        self.0.restore(account, call, Some(was_exempt))
    }

    /// Spends of the bucket named `limit` until `account` lacks at least `spent` of it, in memory.
    ///
    /// A log that drops its old calls needs this for a bucket that has not been full since then.
    /// Take `spent` from the [`budget`](Self::budget), and restore it at its time among the calls.
    pub fn restore_spent(&self, account: &Account, limit: &str, spent: u64) {
        self.0.restore_spent(account, limit, spent);
    }

    /// The name of the route that a request is charged as, or `None` if it is free.
    ///
    /// A write that matches none of the config's routes is charged as `(unlisted)`.
    pub fn route(&self, method: &Method, path: &str) -> Option<&str> {
        let active = self.0.active();
        let name = &active.policy.find(method.as_str(), path)?.name;
        let names = &self.0.route_names;
        names.get(&**name).or_else(|| Some(names.insert(name.clone(), name.clone())))
    }

    /// Whether it refuses calls. It does not in shadow mode.
    pub fn is_enforced(&self) -> bool {
        self.0.active().is_enforced()
    }

    /// Whether the shared store is taking writes, on all its nodes; `None` without `[store]`.
    ///
    /// It asks nothing of the store, which is checked four times a second. It is `false` until the
    /// first connection is made.
    ///
    /// ```
    /// # use didbot_serve::write_meter::{Config, WriteMeter};
    /// # let meter = WriteMeter::new(&Config::default())?;
    /// let health = if meter.is_store_up() == Some(false) { "degraded" } else { "ok" };
    /// # Ok::<(), didbot_serve::write_meter::ConfigError>(())
    /// ```
    pub fn is_store_up(&self) -> Option<bool> {
        self.0.store.is_up()
    }

    /// The accounts whose buckets or windows this process holds. Idle ones are dropped during
    /// other calls.
    pub fn accounts_tracked(&self) -> usize {
        self.0.store.accounts()
    }
}

impl fmt::Debug for WriteMeter {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let active = self.0.active();
        f.debug_struct("WriteMeter")
            .field("writes", &active.writes)
            .field("is_enforced", &active.is_enforced())
            .finish_non_exhaustive()
    }
}

/// Builds a [`WriteMeter`] with what a config file cannot hold.
///
/// ```
/// # use didbot_serve::write_meter::{Config, WriteMeter};
/// let meter = WriteMeter::builder(&Config::default())
///     .on_decision(|decision| {
///         if let Some(refusal) = decision.refusal() {
///             eprintln!("{:?}: {refusal}", decision.account());
///         }
///     })
///     .build()?;
/// # Ok::<(), didbot_serve::write_meter::ConfigError>(())
/// ```
#[must_use]
pub struct WriteMeterBuilder {
    config: Config,
    clock: Option<Clock>,
    store_clock: Option<Clock>,
    hook: Option<Hook>,
}

impl WriteMeterBuilder {
    /// Takes the time from a [`ManualClock`](super::ManualClock) or from [`Clock::tokio`].
    pub fn clock(self, clock: impl Into<Clock>) -> Self {
        let clock = clock.into();
        Self { store_clock: Some(clock.clone()), ..self.local_clock(clock) }
    }

    /// Like [`clock`](Self::clock), but a `[store]` keeps its own time, which all replicas share.
    pub fn local_clock(self, clock: impl Into<Clock>) -> Self {
        Self { clock: Some(clock.into()), ..self }
    }

    /// Calls `hook` with each decision. It runs on the caller's task with no lock held, so it
    /// should be quick.
    pub fn on_decision(self, hook: impl Fn(&Decision<'_>) + Send + Sync + 'static) -> Self {
        Self { hook: Some(Box::new(hook)), ..self }
    }

    /// Runs the startup checks, logs their warnings, and makes the meter.
    pub fn build(self) -> Result<WriteMeter, ConfigError> {
        let clock = self.clock.unwrap_or_else(Clock::monotonic);
        Ok(WriteMeter(Arc::new(Decider::new(&self.config, clock, self.store_clock, self.hook)?)))
    }
}

impl fmt::Debug for WriteMeterBuilder {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("WriteMeterBuilder")
            .field("config", &self.config)
            .field("clock", &self.clock)
            .finish_non_exhaustive()
    }
}
