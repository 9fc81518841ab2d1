//! The model of didbot's write meter: what a call costs, which limits it spends, and how they refill.
//!
//! A [`Policy`] holds a server's routes, its limits and each plan's figures. A [`Budget`] is what
//! the server tells one client of that policy. The meter and the pacer both decide with this crate.
//! It does no I/O and reads no clock, so functions that depend on the time take it as an argument.
//!
//! ```
//! use didbot_budget::{Bucket, Budget, OPS};
//!
//! let budget: Budget = serde_json::from_str(r#"{"ops": {"perHour": 3600, "burst": 2}}"#)?;
//! let call = budget.price("POST", "/notes", b"hello")?.expect("an unlisted write is charged");
//! assert_eq!((call.ops(), call.bytes()), (Some(1), 5));
//!
//! let rate = budget.policy().limits()[OPS].figures.rate().expect("ops are a bucket");
//! let mut bucket = Bucket::default();
//! bucket.charge(&rate, 0, 2);
//! assert_eq!(rate.wait(bucket.deficit(&rate, 0), 1), Some(1_000_000));
//! # Ok::<(), Box<dyn std::error::Error>>(())
//! ```
//!
//! An app depends on `didbot-serve` or `didbot-pace`, which re-export what it needs from here.

mod batch;
mod bucket;
mod budget;
mod builder;
mod call;
mod check;
mod json;
mod limit;
mod options;
mod path;
mod pattern;
mod plan;
mod policy;
mod route;
mod share;
mod window;

pub use batch::BatchError;
pub use bucket::{Bucket, DAY, HOUR, Micros, Rate, SECOND};
pub use budget::{Budget, BudgetError, NamedLimit};
pub use builder::{BudgetBuilder, RouteBudget, WindowBudget};
pub use call::{Call, Cost};
pub use check::{Finding, Findings};
pub use json::HourlyBudget;
pub use limit::{BYTES, Counts, Figures, Limit, NAMED, OPS, Outcome, Unit, name};
pub use options::{CallLimits, Options, Unlisted};
pub use path::{BUDGET_PATH, BUILT_IN_ROUTES, is_budget_path};
pub use pattern::Parameter;
pub use plan::{AccountPlan, Change, Owner, Plan, Plans};
pub use policy::Policy;
pub use route::{Oversize, PaidBy, Route};
pub use share::{Share, Usage};
pub use window::WindowLog;
