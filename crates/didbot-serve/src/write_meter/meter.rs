use std::{fmt, sync::Arc, time::Duration};

use didbot_budget::{
    Budget, Call, HourlyBudget,
    internal::{Rules, Spec},
};
use http::Method;

use super::{
    account::Account,
    buffers::Buffers,
    decide::Decider,
    permit::Permit,
    policy::{BYTES, OPS, Plan},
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
pub struct WriteMeter(pub(super) Arc<Inner>);

pub(super) struct Inner {
    pub(super) decider: Decider,
    // The rest is for the layer.
    pub(super) buffers: Buffers,
    pub(super) body_timeout: Duration,
    pub(super) largest_body_bytes: u64,
    pub(super) has_atproto_headers: bool,
}

impl WriteMeter {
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
    pub async fn charge(&self, account: &Account, call: &Call) -> Result<Permit, Refusal> {
        let decider = &self.0.decider;
        let route = decider.policy.rules.route(call.name());
        let mut attempt = decider.begin(account, route, call);
        let outcome = decider.reserve(&mut attempt, call).await;
        decider.conclude(Some(account), route, call, outcome)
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
        let Decider { policy, store, .. } = &self.0.decider;
        let payer = policy.payer(account);
        let charges = payer.plan.unscoped();
        let remaining = if charges.is_empty() { None } else { store.look(&payer, &charges).await };
        self.told(payer.plan, remaining.as_deref().unwrap_or_default())
    }

    /// The budget that is told to a caller with no account: the defaults, and no `remaining`.
    pub fn default_budget(&self) -> Budget {
        self.told(&self.0.decider.policy.default, &[])
    }

    fn told(&self, plan: &Plan, remaining: &[u64]) -> Budget {
        let rules = &self.0.decider.policy.rules;
        let Some(allowance) = &plan.allowance else {
            let limits = Spec { limits: rules.spec().limits, ..Spec::default() };
            let rules = Rules::new(limits, &mut Default::default());
            return Budget::from_parts(Arc::new(rules), None, self.is_enforced());
        };
        let buckets = [(OPS, allowance.ops), (BYTES, allowance.bytes)].map(|(position, rate)| {
            let bucket = HourlyBudget::new(rate.refill, rate.burst);
            remaining.get(position).map_or(bucket, |&left| bucket.with_remaining(left))
        });
        Budget::from_parts(rules.clone(), Some(buckets), self.is_enforced())
    }

    /// The name of the route that meters a request, or `None` if the layer lets it pass untouched.
    pub fn route(&self, method: &Method, path: &str) -> Option<&str> {
        self.0.decider.policy.rules.find(method.as_str(), path).map(|route| &*route.name)
    }

    /// Whether it refuses calls. It does not in shadow mode.
    pub fn is_enforced(&self) -> bool {
        self.0.decider.is_enforced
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
        self.0.decider.store.is_up()
    }

    /// The accounts whose buckets or windows this process holds. Idle ones are dropped during
    /// other calls.
    pub fn accounts_tracked(&self) -> usize {
        self.0.decider.store.accounts()
    }
}

impl fmt::Debug for WriteMeter {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("WriteMeter")
            .field("writes", &self.0.decider.policy.default.allowance)
            .field("is_enforced", &self.0.decider.is_enforced)
            .finish_non_exhaustive()
    }
}
