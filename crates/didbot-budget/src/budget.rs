//! What a client is told of a policy.

use std::{
    sync::{Arc, OnceLock},
    time::Duration,
};

use serde::{Deserialize, Deserializer, Serialize, Serializer, de};

use crate::{
    batch::BatchError,
    call::Call,
    check::Findings,
    json::{BudgetJson, HourlyBudget},
    limit::{BYTES, Limit, NAMED, OPS},
    plan::Plan,
    policy::Policy,
    route::{PaidBy, Route},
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
pub struct Budget(Arc<Inner>);

#[derive(Debug)]
struct Inner {
    json: BudgetJson,
    /// A server only sends the JSON, so it does not pay for laying this out.
    policy: OnceLock<Policy>,
}

impl Budget {
    /// What a server tells an account that is on `plan`. `remaining` gives what is left of a limit.
    ///
    /// Give what remains of a scoped limit only if the account itself has that scope. All of its
    /// calls then spend one counter, so the limit is told without the scope, which a client cannot see.
    pub fn for_account(
        policy: &Policy,
        plan: &Plan,
        is_enforced: bool,
        remaining: impl Fn(&Limit) -> Option<u64>,
    ) -> Self {
        Self::unchecked(BudgetJson::new(policy, plan, is_enforced, remaining))
    }

    /// What a server tells a caller with no account: the default figures, and none of its own routes.
    pub fn for_stranger(policy: &Policy, is_enforced: bool) -> Self {
        let json = BudgetJson::new(policy, &policy.plans().defaults, is_enforced, |_| None);
        Self::unchecked(json.without_routes())
    }

    fn unchecked(json: BudgetJson) -> Self {
        Self(Arc::new(Inner { json, policy: OnceLock::new() }))
    }

    pub(crate) fn checked(json: BudgetJson) -> Result<Self, BudgetError> {
        let mut findings = Findings::default();
        let policy = json.policy(&mut findings).into();
        if findings.0.is_empty() {
            Ok(Self(Arc::new(Inner { json, policy })))
        } else {
            Err(BudgetError(findings))
        }
    }

    /// Its routes and limits, to decide with. The default plan has the account's own figures.
    pub fn policy(&self) -> &Policy {
        self.0.policy.get_or_init(|| self.0.json.policy(&mut Findings::default()))
    }

    /// The ops bucket, if there is one.
    pub fn ops(&self) -> Option<HourlyBudget> {
        self.0.json.ops
    }

    /// The bytes bucket, if there is one.
    pub fn bytes(&self) -> Option<HourlyBudget> {
        self.0.json.bytes
    }

    /// The account's plan, or `None` if it has the defaults.
    pub fn plan(&self) -> Option<&str> {
        self.0.json.plan.as_deref()
    }

    /// The named buckets, sorted by name, and then the windows, sorted by name.
    pub fn named_limits(&self) -> impl Iterator<Item = NamedLimit<'_>> {
        let limits = self.policy().limits()[NAMED..].iter();
        limits.map(|limit| NamedLimit { limit, remaining: self.remaining(limit) })
    }

    /// What was left of one of its [policy](Self::policy)'s limits, if that was told.
    pub fn remaining(&self, limit: &Limit) -> Option<u64> {
        let (json, name) = (&self.0.json, &*limit.name);
        match limit.index {
            OPS => json.ops?.remaining(),
            BYTES => json.bytes?.remaining(),
            _ if limit.figures.rate().is_some() => json.buckets.get(name)?.common.remaining,
            _ => json.windows.get(name)?.common.remaining,
        }
    }

    /// The most writes in one `applyWrites`, if the budget states it.
    pub fn max_batch_writes(&self) -> Option<u32> {
        self.0.json.limits.max_batch_writes
    }

    /// The largest body of a write, if the budget states it.
    pub fn max_body_bytes(&self) -> Option<u64> {
        self.0.json.limits.max_body_bytes
    }

    /// The largest body of an `uploadBlob`, if the budget states it.
    pub fn max_blob_bytes(&self) -> Option<u64> {
        self.0.json.limits.max_blob_bytes.or(self.max_body_bytes())
    }

    /// The longest that the server holds a call that has to wait, if it holds any.
    pub fn hold(&self) -> Option<Duration> {
        self.0.json.hold_ms.map(Duration::from_millis)
    }

    /// Whether the account is exempt from buckets and windows. Shared buckets still bind it.
    pub fn is_exempt(&self) -> bool {
        self.0.json.exempt
    }

    /// Whether the server refuses calls that are over budget. This is `false` in shadow mode.
    pub fn is_enforced(&self) -> bool {
        self.0.json.enforced
    }

    /// Prices a request without looking at its body. `None` means that the account pays nothing.
    ///
    /// Use it for a streamed body, and set the length with [`Call::with_bytes`].
    pub fn route(&self, method: &str, path: &str) -> Option<Call> {
        self.own_route(method, path).map(|route| route.call(path))
    }

    /// Prices a request as the server does. `None` means that the account pays nothing.
    ///
    /// ```
    /// # let budget = didbot_budget::Budget::builder().build()?;
    /// let body = br#"{"writes": [{}, {}]}"#;
    /// let call = budget.price("POST", "/xrpc/com.atproto.repo.applyWrites", body)?.unwrap();
    /// assert_eq!((call.ops(), call.bytes()), (Some(2), 20));
    /// # Ok::<(), Box<dyn std::error::Error>>(())
    /// ```
    pub fn price(&self, method: &str, path: &str, body: &[u8]) -> Result<Option<Call>, BatchError> {
        let Some(route) = self.own_route(method, path) else { return Ok(None) };
        let mut call = route.call(path);
        route.read(body, &mut call)?;
        Ok(Some(call))
    }

    fn own_route(&self, method: &str, path: &str) -> Option<&Route> {
        self.policy().find(method, path).filter(|route| route.payer != PaidBy::Address)
    }
}

impl PartialEq for Budget {
    fn eq(&self, other: &Self) -> bool {
        self.0.json == other.0.json
    }
}

impl Eq for Budget {}

impl Serialize for Budget {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        self.0.json.serialize(serializer)
    }
}

impl<'de> Deserialize<'de> for Budget {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        Self::checked(BudgetJson::deserialize(deserializer)?).map_err(de::Error::custom)
    }
}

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

/// An invalid budget, such as one with a rate of 0. The message lists every fault.
#[derive(Clone, Debug, thiserror::Error)]
#[error("the budget makes no sense:{0}")]
pub struct BudgetError(Findings);
