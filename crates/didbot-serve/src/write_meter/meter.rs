use std::{fmt, sync::Arc, time::Duration};

use didbot_budget::{Budget, Call, HourlyBudget};
use http::Method;

use super::{
    account::Account,
    buffers::Buffers,
    decide::Decider,
    permit::Permit,
    policy::{BYTES, NAMED, OPS, Plan},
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
    /// No two meters of one process have the same.
    pub(super) id: u64,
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
        let Decider { policy, store, .. } = &self.0.decider;
        let payer = policy.payer(account);
        let charges = payer.own_limits();
        let remaining = if charges.is_empty() { None } else { store.look(&payer, &charges).await };
        self.told(payer.plan, |position| {
            let index = charges.binary_search_by_key(&position, |charge| charge.limit.position);
            remaining.as_ref()?.get(index.ok()?).copied()
        })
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
        let Decider { policy, store, .. } = &self.0.decider;
        store.reset(&policy.payer(account)).await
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
    /// hook and the metrics do not hear of it. With `[store]` it does nothing.
    pub fn restore(&self, account: &Account, call: &Call) -> Permit {
        self.0.decider.restore(account, call)
    }

    /// The budget that is told to a caller with no account: the defaults, and no `remaining`.
    pub fn default_budget(&self) -> Budget {
        self.told(self.0.decider.policy.default_plan(), |_| None)
    }

    /// `remaining` tells what is left of the limit at a position.
    fn told(&self, plan: &Plan, remaining: impl Fn(usize) -> Option<u64>) -> Budget {
        let (rules, allowance) = (&self.0.decider.policy.rules, plan.allowance.as_ref());
        let buckets = allowance.map(|it| {
            [(OPS, it.ops), (BYTES, it.bytes)].map(|(position, rate)| {
                let bucket = HourlyBudget::new(rate.refill, rate.burst);
                remaining(position).map_or(bucket, |left| bucket.with_remaining(left))
            })
        });
        let named = rules.limits().iter().enumerate().map(|(index, limit)| {
            (allowance.map_or(limit.figures, |it| it.named[index]), remaining(NAMED + index))
        });
        let plan = allowance.and_then(|it| it.plan.clone());
        Budget::for_account(rules, self.is_enforced(), plan, buckets, named)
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
            .field("writes", &self.0.decider.policy.default_plan().allowance)
            .field("is_enforced", &self.0.decider.is_enforced)
            .finish_non_exhaustive()
    }
}
