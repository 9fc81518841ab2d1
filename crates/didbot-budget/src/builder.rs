//! Builds a [`Budget`] by hand, for a service that tells its limits in another form.

use std::time::Duration;

use crate::{
    budget::{Budget, BudgetError},
    json::{BudgetJson, HourlyBudget, LimitJson, RouteJson, WindowJson},
    options::Unlisted,
};

impl Budget {
    /// Starts a budget in which every limit is off, and a request that matches no route is free.
    pub fn builder() -> BudgetBuilder {
        BudgetBuilder(BudgetJson { unlisted: Unlisted::Free, ..BudgetJson::default() })
    }
}

/// Builds a [`Budget`] in code, for a server that does not send one.
///
/// ```
/// # use didbot_budget::{Budget, HourlyBudget, RouteBudget, WindowBudget};
/// # use std::time::Duration;
/// let lines = WindowBudget::new(5, Duration::from_secs(1), ["send"]).with_scope("channel");
/// let budget = Budget::builder()
///     .ops(HourlyBudget::new(3_600, 1_000))
///     .calls(100, 500)
///     .route("send", RouteBudget::new().with_path("POST", "/channels/{channel}/lines"))
///     .window("channel_lines", lines)
///     .build()?;
/// # Ok::<(), didbot_budget::BudgetError>(())
/// ```
#[derive(Clone, Debug)]
#[must_use]
pub struct BudgetBuilder(BudgetJson);

impl BudgetBuilder {
    /// Sets the ops bucket.
    pub fn ops(mut self, bucket: HourlyBudget) -> Self {
        self.0.ops = Some(bucket);
        self
    }

    /// Sets the bytes bucket.
    pub fn bytes(mut self, bucket: HourlyBudget) -> Self {
        self.0.bytes = Some(bucket);
        self
    }

    /// Sets the most writes in one `applyWrites`.
    pub fn max_batch_writes(mut self, writes: u32) -> Self {
        self.0.limits.max_batch_writes = Some(writes);
        self
    }

    /// Sets the largest body of a write.
    pub fn max_body_bytes(mut self, bytes: u64) -> Self {
        self.0.limits.max_body_bytes = Some(bytes);
        self
    }

    /// Sets the largest body of an `uploadBlob`.
    pub fn max_blob_bytes(mut self, bytes: u64) -> Self {
        self.0.limits.max_blob_bytes = Some(bytes);
        self
    }

    /// Sets how many scope values may be in use at once.
    pub fn max_scopes(mut self, scopes: u32) -> Self {
        self.0.max_scopes = Some(scopes);
        self
    }

    /// Limits the calls in a second. Every attempt counts, even one that is refused.
    pub fn calls(mut self, per_second: u32, burst: u32) -> Self {
        self.0.calls.per_second = Some(per_second);
        self.0.calls.burst = Some(burst);
        self
    }

    /// Sets how many calls may be in flight at once.
    pub fn in_flight(mut self, calls: u32) -> Self {
        self.0.calls.in_flight = Some(calls);
        self
    }

    /// Counts [`calls`](Self::calls) and [`in_flight`](Self::in_flight) for each value of a scope.
    pub fn calls_scope(mut self, scope: impl Into<String>) -> Self {
        self.0.calls.scope = Some(scope.into());
        self
    }

    /// Declares a route.
    pub fn route(mut self, name: impl Into<String>, route: RouteBudget) -> Self {
        self.0.routes.insert(name.into(), route.0);
        self
    }

    /// Declares a window.
    pub fn window(mut self, name: impl Into<String>, window: WindowBudget) -> Self {
        self.0.windows.insert(name.into(), window.0);
        self
    }

    /// Builds the budget. It fails if a limit is invalid, or names a route that is not declared.
    pub fn build(self) -> Result<Budget, BudgetError> {
        Budget::checked(self.0)
    }
}

/// A route, for [`BudgetBuilder::route`].
#[derive(Clone, Debug, Default)]
#[must_use]
pub struct RouteBudget(RouteJson);

impl RouteBudget {
    /// A route with no path, whose calls cost one op and their bytes.
    pub fn new() -> Self {
        Self::default()
    }

    /// Sets the HTTP method and path that it matches. `path` is in axum's syntax. Each parameter
    /// becomes a scope, so `/channels/{channel}` gives its calls the scope `channel`.
    pub fn with_path(self, method: impl Into<String>, path: impl Into<String>) -> Self {
        Self(RouteJson { method: Some(method.into()), path: Some(path.into()), ..self.0 })
    }

    /// Sets the ops that a call costs.
    pub fn with_ops(self, ops: u32) -> Self {
        Self(RouteJson { ops, ..self.0 })
    }

    /// Sets its largest body.
    pub fn with_max_bytes(self, bytes: u64) -> Self {
        Self(RouteJson { max_bytes: Some(bytes), ..self.0 })
    }

    /// Sets whether its bodies are limited and charged.
    pub fn with_count_bytes(self, count_bytes: bool) -> Self {
        Self(RouteJson { count_bytes, ..self.0 })
    }
}

/// A sliding window, for [`BudgetBuilder::window`].
#[derive(Clone, Debug)]
#[must_use]
pub struct WindowBudget(WindowJson);

impl WindowBudget {
    /// At most `limit` calls of `routes` in any `period`, which is rounded up to a millisecond.
    pub fn new(
        limit: u32,
        period: Duration,
        routes: impl IntoIterator<Item: Into<String>>,
    ) -> Self {
        let period_ms = period.as_nanos().div_ceil(1_000_000).try_into().unwrap_or(u64::MAX);
        let routes = routes.into_iter().map(Into::into).collect();
        let common = LimitJson { routes, ..LimitJson::default() };
        Self(WindowJson { limit: limit.into(), period_ms, common })
    }

    /// Counts it for each value of a scope, rather than for the account.
    pub fn with_scope(mut self, scope: impl Into<String>) -> Self {
        self.0.common.scope = Some(scope.into());
        self
    }
}
