use std::{collections::BTreeMap, sync::Arc};

use serde::{Deserialize, Serialize};

use crate::{
    batch::BatchError,
    bucket::Rate,
    call::Call,
    check::Findings,
    limit::{Figures, Limit},
    rules::Rules,
    spec::{Spec, is_default},
};

/// An account's limits, and the price of each request. A client needs nothing else to stay
/// within them.
///
/// A server sends it as JSON, at `GET /xrpc/_budget`. Deserializing ignores unknown keys, and
/// fails if the limits are invalid.
///
/// ```
/// # use didbot_budget::Budget;
/// let told = r#"{"ops": {"perHour": 3600, "burst": 1000, "remaining": 998}}"#;
/// let budget: Budget = serde_json::from_str(told)?;
/// assert_eq!(budget.ops().and_then(|ops| ops.remaining()), Some(998));
/// # Ok::<(), serde_json::Error>(())
/// ```
#[derive(Clone, Debug)]
pub struct Budget {
    ops: Option<HourlyBudget>,
    bytes: Option<HourlyBudget>,
    exempt: bool,
    enforced: bool,
    plan: Option<Arc<str>>,
    rules: Arc<Rules>,
    /// What is left of each of `rules.limits()`.
    remaining: Vec<Option<u64>>,
}

impl Budget {
    /// The ops bucket, if there is one.
    pub fn ops(&self) -> Option<HourlyBudget> {
        self.ops
    }

    /// The bytes bucket, if there is one.
    pub fn bytes(&self) -> Option<HourlyBudget> {
        self.bytes
    }

    /// The account's plan, or `None` if it has the defaults.
    pub fn plan(&self) -> Option<&str> {
        self.plan.as_deref()
    }

    /// The named buckets, sorted by name, and then the windows, sorted by name.
    pub fn named_limits(&self) -> impl Iterator<Item = NamedLimit<'_>> {
        let limits = self.rules.limits().iter().enumerate();
        limits.map(|(index, limit)| NamedLimit { limit, remaining: self.remaining(index) })
    }

    /// The most writes in one `applyWrites`, if the budget states it.
    pub fn max_batch_writes(&self) -> Option<u32> {
        self.rules.spec().limits.max_batch_writes
    }

    /// The largest body of a write, if the budget states it.
    pub fn max_body_bytes(&self) -> Option<u64> {
        self.rules.spec().limits.max_body_bytes
    }

    /// The largest body of an `uploadBlob`, if the budget states it.
    pub fn max_blob_bytes(&self) -> Option<u64> {
        self.rules.spec().limits.max_blob_bytes.or(self.max_body_bytes())
    }

    /// Whether the account is exempt from buckets and windows. Shared buckets still bind it.
    pub fn is_exempt(&self) -> bool {
        self.exempt
    }

    /// Whether the server refuses calls that are over budget. This is `false` in shadow mode.
    pub fn is_enforced(&self) -> bool {
        self.enforced
    }

    /// Prices a request without looking at its body. `None` means that it is not metered.
    ///
    /// Use it for a streamed body, and set the length with [`Call::with_bytes`].
    pub fn route(&self, method: &str, path: &str) -> Option<Call> {
        self.rules.find(method, path).map(|route| route.call(path))
    }

    /// Prices a request as the server does. `None` means that it is not metered.
    ///
    /// ```
    /// # let budget = didbot_budget::Budget::builder().build()?;
    /// let body = br#"{"writes": [{}, {}]}"#;
    /// let call = budget.price("POST", "/xrpc/com.atproto.repo.applyWrites", body)?.unwrap();
    /// assert_eq!((call.ops(), call.bytes()), (Some(2), 20));
    /// # Ok::<(), Box<dyn std::error::Error>>(())
    /// ```
    pub fn price(&self, method: &str, path: &str, body: &[u8]) -> Result<Option<Call>, BatchError> {
        let Some(route) = self.rules.find(method, path) else { return Ok(None) };
        let mut call = route.call(path);
        route.read(body, &mut call)?;
        Ok(Some(call))
    }

    /// The budget that a meter tells an account, from parts that are checked already.
    ///
    /// `buckets` are ops and bytes, or `None` if the account is exempt. `named` has the account's
    /// figures and what remains for each of `rules.limits()`. An exempt account is told only the
    /// shared ones.
    ///
    /// Give what remains of a scoped limit only if the account itself has that scope. All of its
    /// calls then spend one counter, so the limit is told without the scope, which a client cannot see.
    #[doc(hidden)]
    pub fn for_account(
        rules: &Arc<Rules>,
        enforced: bool,
        plan: Option<Arc<str>>,
        buckets: Option<[HourlyBudget; 2]>,
        named: impl IntoIterator<Item = (Figures, Option<u64>)>,
    ) -> Self {
        let exempt = buckets.is_none();
        let named = Vec::from_iter(rules.limits().iter().zip(named));
        let told = named.iter().filter(|(limit, _)| !exempt || limit.is_shared);
        let remaining = told.map(|(_, (_, left))| *left);

        let laid_out = |spec| Arc::new(Rules::new(spec, &mut Findings::default()));
        let rules = if exempt {
            laid_out(rules.spec().for_exempt_account())
        } else if named.iter().any(|(limit, (figures, left))| {
            limit.figures != *figures || (limit.scope.is_some() && left.is_some())
        }) {
            let mut spec = rules.spec().clone();
            spec.set_figures(named.iter().map(|(_, (figures, _))| *figures));
            for (counts, (_, (_, left))) in spec.counts_mut().zip(&named) {
                counts.scope.take_if(|_| left.is_some());
            }
            laid_out(spec)
        } else {
            rules.clone()
        };
        let (ops, bytes) = buckets.map(|[ops, bytes]| (ops, bytes)).unzip();
        Self { ops, bytes, exempt, enforced, plan, rules, remaining: remaining.collect() }
    }

    /// What was left of the limit at this place in `rules().limits()`, if that was told.
    #[doc(hidden)]
    pub fn remaining(&self, limit: usize) -> Option<u64> {
        self.remaining.get(limit).copied().flatten()
    }

    #[doc(hidden)]
    pub fn rules(&self) -> &Arc<Rules> {
        &self.rules
    }
}

impl PartialEq for Budget {
    fn eq(&self, other: &Self) -> bool {
        let figures = |it: &Self| (it.ops, it.bytes, it.exempt, it.enforced);
        figures(self) == figures(other)
            && self.plan == other.plan
            && self.rules.spec() == other.rules.spec()
            && self.named_limits().eq(other.named_limits())
    }
}

impl Eq for Budget {}

/// One of a budget's named buckets or windows.
///
/// ```
/// # use didbot_budget::Budget;
/// let told = r#"{"buckets": {"follows": {"perDay": 400, "burst": 50, "remaining": 12}}}"#;
/// let budget: Budget = serde_json::from_str(told)?;
/// let follows = budget.named_limits().find(|limit| limit.name() == "follows").unwrap();
/// assert_eq!((follows.remaining(), follows.capacity(), follows.unit()), (Some(12), 50, "ops"));
/// # Ok::<(), serde_json::Error>(())
/// ```
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct NamedLimit<'a> {
    limit: &'a Limit,
    remaining: Option<u64>,
}

impl<'a> NamedLimit<'a> {
    /// Its name in the config, which a 429 gives in `RateLimit-Name`.
    pub fn name(&self) -> &'a str {
        &self.limit.name
    }

    /// What it counts: `"ops"`, `"bytes"` or `"calls"`.
    pub fn unit(&self) -> &'static str {
        self.limit.unit.as_str()
    }

    /// A bucket's burst, or a window's limit.
    pub fn capacity(&self) -> u64 {
        self.limit.figures.capacity()
    }

    /// How much the account had left when the budget was read.
    ///
    /// It is `None` if the caller was not signed in. It is also `None` for a limit that is counted
    /// by a scope of the call, such as a channel, since each value has its own count.
    pub fn remaining(&self) -> Option<u64> {
        self.remaining
    }

    /// Whether it is one bucket for all of the host's accounts.
    pub fn is_shared(&self) -> bool {
        self.limit.is_shared
    }
}

/// The rate and the burst of an account's ops bucket or bytes bucket.
///
/// ```
/// # use didbot_budget::HourlyBudget;
/// let ops = HourlyBudget::new(3_600, 1_000).with_remaining(998);
/// assert_eq!((ops.per_hour(), ops.burst()), (3_600, 1_000));
/// ```
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct HourlyBudget {
    per_hour: u64,
    burst: u64,
    #[serde(skip_serializing_if = "is_default")]
    remaining: Option<u64>,
}

impl HourlyBudget {
    /// A bucket that refills by `per_hour` and holds at most `burst`.
    pub fn new(per_hour: u64, burst: u64) -> Self {
        Self { per_hour, burst, remaining: None }
    }

    /// Sets how much is left in the bucket now.
    #[must_use]
    pub fn with_remaining(self, remaining: u64) -> Self {
        Self { remaining: Some(remaining), ..self }
    }

    /// How much the bucket refills in an hour.
    pub fn per_hour(&self) -> u64 {
        self.per_hour
    }

    /// How much the bucket holds when full, which is the most that can be spent at once.
    pub fn burst(&self) -> u64 {
        self.burst
    }

    /// How much was left when the budget was read, rounded down. It is `None` if the caller was
    /// not signed in.
    pub fn remaining(&self) -> Option<u64> {
        self.remaining
    }

    #[doc(hidden)]
    pub fn rate(&self) -> Rate {
        Rate::per_hour(self.per_hour, self.burst)
    }
}

/// An invalid budget, such as one with a burst of 0. The message lists every fault.
#[derive(Clone, Debug, thiserror::Error)]
#[error("the budget makes no sense:{0}")]
pub struct BudgetError(Findings);

/// A budget as it was told or built, before it is checked.
#[derive(Clone, Debug, Default)]
pub(crate) struct Stated {
    pub(crate) ops: Option<HourlyBudget>,
    pub(crate) bytes: Option<HourlyBudget>,
    pub(crate) exempt: bool,
    pub(crate) enforced: Option<bool>,
    pub(crate) plan: Option<String>,
    pub(crate) spec: Spec,
    /// What is left of the named limits, by name.
    pub(crate) remaining: BTreeMap<String, Option<u64>>,
}

impl Stated {
    pub(crate) fn check(self) -> Result<Budget, BudgetError> {
        let Self { ops, bytes, exempt, enforced, plan, spec, remaining } = self;
        let mut findings = Findings::default();
        for (name, bucket) in [("ops", ops), ("bytes", bytes)] {
            findings.not_zero(format_args!("{name}.per_hour"), bucket.map(|it| it.per_hour));
            findings.not_zero(format_args!("{name}.burst"), bucket.map(|it| it.burst));
        }
        let rules = Arc::new(Rules::new(spec, &mut findings));
        if !findings.0.is_empty() {
            return Err(BudgetError(findings));
        }
        let remaining = rules.limits().iter().map(|limit| *remaining.get(&*limit.name)?).collect();
        let (enforced, plan) = (enforced.unwrap_or(true), plan.map(Into::into));
        Ok(Budget { ops, bytes, exempt, enforced, plan, rules, remaining })
    }
}
