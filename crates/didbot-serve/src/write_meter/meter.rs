use std::{fmt, sync::Arc, time::Duration};

use didbot_budget::{
    Budget, Call, HourlyBudget,
    internal::{Rate, Route, Rules, Spec},
};
use didbot_config::{Config, ConfigError};
use http::Method;

use super::{
    Account, Permit, Refusal, WriteMeterBuilder, WriteMeterLayer, allowances::Allowances,
    attempt::Attempt, body::Reading, gate::Gate, handle::Registration, observe::Observer,
    refusal::Cause, store::Store,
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
pub struct WriteMeter(pub(super) Arc<Inner>);

pub(super) struct Inner {
    pub(super) registration: Registration,
    pub(super) rules: Arc<Rules>,
    pub(super) allowances: Arc<Allowances>,
    pub(super) gate: Option<Arc<Gate>>,
    pub(super) store: Store,
    pub(super) reading: Reading,
    pub(super) observer: Observer,
    pub(super) body_timeout: Duration,
    pub(super) is_enforced: bool,
    pub(super) has_atproto_headers: bool,
}

impl WriteMeter {
    /// A meter whose buckets are all full. Fails if the config does not pass the startup checks.
    pub fn new(config: &Config) -> Result<Self, ConfigError> {
        Self::builder(config).build()
    }

    /// Like [`new`](Self::new), for a meter with a clock or a hook of its own.
    pub fn builder(config: &Config) -> WriteMeterBuilder {
        WriteMeterBuilder::new(config)
    }

    /// A layer that meters requests with this meter.
    pub fn layer(&self) -> WriteMeterLayer {
        WriteMeterLayer::from_meter(self.clone())
    }

    /// Charges a call against every limit, as one step.
    ///
    /// In memory the future is ready at its first poll. In shadow mode the result is always `Ok`.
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
    #[inline]
    pub async fn charge(&self, account: &Account, call: &Call) -> Result<Permit, Refusal> {
        let route = self.0.rules.route(call.name());
        let Some(memory) = self.0.store.local() else {
            let outcome = Box::pin(Attempt::enter(self, account, route, call).charge(call)).await;
            return self.conclude(Some(account), route, call, outcome);
        };
        let outcome = Attempt::enter(self, account, route, call).charge_in(memory, call);
        self.conclude(Some(account), route, call, outcome)
    }

    /// Reports a refusal, and in shadow mode turns it into a permit.
    #[inline(always)]
    pub(super) fn conclude(
        &self,
        account: Option<&Account>,
        route: &Route,
        call: &Call,
        outcome: Result<Permit, Cause>,
    ) -> Result<Permit, Refusal> {
        let refusal = match outcome {
            Ok(permit) => return Ok(permit),
            Err(cause) => Refusal(cause),
        };
        self.0.observer.observe(account, route, call, Some(&refusal));
        if self.0.is_enforced { Err(refusal) } else { Ok(Permit::free()) }
    }

    /// An account's own budget, with what is left in its buckets. Asking costs it nothing.
    /// While a store is down whose `on_failure` is `"refuse"`, what is left is not told.
    ///
    /// ```
    /// # use didbot_serve::write_meter::*;
    /// # async fn example(meter: WriteMeter, account: Account) -> serde_json::Result<()> {
    /// let greeting = serde_json::to_string(&meter.budget(&account).await)?;
    /// # Ok(()) }
    /// ```
    pub async fn budget(&self, account: &Account) -> Budget {
        let Some(payer) = self.0.allowances.payer(account) else {
            let limits = Spec { limits: self.0.rules.spec().limits, ..Spec::default() };
            let rules = Rules::new(limits, &mut Default::default());
            return Budget::from_parts(Arc::new(rules), None, self.0.is_enforced);
        };
        let (ops, bytes) = (payer.allowance.ops, payer.allowance.bytes);
        let buckets = match self.0.store.deficit(payer).await {
            Some([ops_lack, bytes_lack]) => [(ops, ops_lack), (bytes, bytes_lack)]
                .map(|(rate, lack)| told(rate).with_remaining(rate.remaining(lack))),
            None => [ops, bytes].map(told),
        };
        Budget::from_parts(self.0.rules.clone(), Some(buckets), self.0.is_enforced)
    }

    /// The budget that is told to a caller with no account: the defaults, and no `remaining`.
    pub fn default_budget(&self) -> Budget {
        let default = &self.0.allowances.default;
        let buckets = [default.ops, default.bytes].map(told);
        Budget::from_parts(self.0.rules.clone(), Some(buckets), self.0.is_enforced)
    }

    /// The name of the route that meters a request, or `None` if the layer lets it pass untouched.
    pub fn route(&self, method: &Method, path: &str) -> Option<&str> {
        self.0.rules.find(method.as_str(), path).map(|route| &*route.name)
    }

    /// Whether it refuses calls. It does not in shadow mode.
    pub fn is_enforced(&self) -> bool {
        self.0.is_enforced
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

fn told(rate: Rate) -> HourlyBudget {
    HourlyBudget::new(rate.refill, rate.burst)
}

impl fmt::Debug for WriteMeter {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("WriteMeter")
            .field("writes", &self.0.allowances.default)
            .field("is_enforced", &self.0.is_enforced)
            .finish_non_exhaustive()
    }
}
