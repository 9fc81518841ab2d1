//! The arithmetic of didbot's write meter: what a call costs, and how buckets and windows refill.
//!
//! The server and the pacer both use this crate, so they agree on every wait. It does no I/O and
//! reads no clock. Functions that depend on the time take it as an argument.
//!
//! Depend on `didbot-serve` or `didbot-pace`, which re-export what you need from here.

mod batch;
mod bucket;
mod budget;
mod builder;
mod call;
mod check;
#[expect(missing_docs, reason = "internal, and the fields say what they are")]
mod limit;
mod path;
mod pattern;
#[expect(missing_docs, reason = "internal, and the fields say what they are")]
mod route;
#[expect(missing_docs, reason = "internal, and the names say what they are")]
mod rules;
mod share;
#[expect(missing_docs, reason = "the fields are the keys of the told JSON")]
mod spec;
mod told;
mod window;

pub use batch::BatchError;
pub use bucket::{Bucket, DAY, HOUR, Micros, Rate, SECOND};
pub use budget::{Budget, BudgetError, HourlyBudget, NamedLimit};
pub use builder::{BudgetBuilder, RouteBudget, WindowBudget};
pub use call::Call;
pub use check::{Finding, Findings};
pub use limit::{Figures, Limit, Unit};
pub use path::{BUDGET_PATH, BUILT_IN_ROUTES, is_budget_path};
pub use route::{Cost, Oversize, Route};
pub use rules::{Rules, name};
pub use share::{Share, Usage};
pub use spec::{BucketSpec, CallsSpec, Counts, LimitsSpec, RouteSpec, Spec, WindowSpec};
pub use window::WindowLog;
