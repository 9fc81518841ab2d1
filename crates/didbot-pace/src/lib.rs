//! Paces a client to the budget that its server tells, so that it waits instead of being refused.
//!
//! When one call is refused, those behind it will be too, and retrying each after its own wait
//! sends them all at the same moment again. A [`Pacer`] counts calls on the client with the
//! server's own arithmetic, and waits *before* each call. It can still be refused when another
//! process spends the same account, and then it waits as told.
//!
//! ```
//! use didbot_pace::{Budget, Call, Pacer};
//!
//! # #[tokio::main(flavor = "current_thread", start_paused = true)]
//! # async fn main() -> Result<(), Box<dyn std::error::Error>> {
//! // What `GET /xrpc/_budget` answered.
//! let budget: Budget = serde_json::from_str(r#"{"ops": {"perHour": 3600, "burst": 1000}}"#)?;
//! let pacer = Pacer::new(budget);
//! assert_eq!(pacer.estimate(1_060, 0).as_secs(), 60);
//!
//! for _ in 0..1_060 {
//!     let slot = pacer.slot(&Call::new("createRecord")).await?;
//!     // Make the call here.
//!     drop(slot);
//! }
//! # Ok(()) }
//! ```
//!
//! [`Pacer::keep_newest`] is for things that change faster than they may be written. With the
//! `reqwest` feature, `PaceMiddleware` does all of this inside an HTTP client.

#![cfg_attr(
    not(feature = "reqwest"),
    allow(dead_code, reason = "only the middleware reads response headers")
)]

mod driver;
mod error;
#[cfg(feature = "reqwest")]
mod middleware;
mod newest;
mod pacer;
mod schedule;
mod slot;
mod util;
mod wait;

pub use didbot_budget::{
    BatchError, BucketBudget, Budget, BudgetBuilder, BudgetError, Call, HourlyBudget, NamedLimit,
    RouteBudget, WindowBudget,
};
pub use error::PaceError;
#[cfg(feature = "reqwest")]
pub use middleware::PaceMiddleware;
pub use newest::{KeepNewest, Outcome};
pub use pacer::Pacer;
pub use slot::Slot;
pub use wait::Wait;
