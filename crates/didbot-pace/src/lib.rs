//! Makes a client wait before each call, so that it stays within its server's rate limits.
//!
//! For an HTTP client, turn on the `reqwest` feature and add one line:
//!
//! ```
//! # #[cfg(feature = "reqwest")]
//! let client = reqwest_middleware::ClientBuilder::new(reqwest::Client::new())
//!     .with(didbot_pace::PaceMiddleware::new()) // this line
//!     .build();
//! ```
//!
//! The middleware asks the server for the account's [`Budget`], which lists its rate limits. If
//! the server has none, it follows the `RateLimit-*` and `Retry-After` headers. A request can still
//! get a 429 when another process spends the same account. It then waits and is sent again.
//!
//! For other calls, such as those on a WebSocket, use a [`Pacer`]. It gives each call a [`Slot`]
//! when the budget has room. If a call is refused anyway, report that with [`Pacer::limited`].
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
//! If a value changes faster than you may write it, such as a progress bar, use
//! [`Pacer::keep_newest`].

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
mod wait;

pub use didbot_budget::{
    BatchError, Budget, BudgetBuilder, BudgetError, Call, HourlyBudget, NamedLimit, RouteBudget,
    WindowBudget,
};
pub use error::PaceError;
#[cfg(feature = "reqwest")]
pub use middleware::PaceMiddleware;
pub use newest::{KeepNewest, Outcome};
pub use pacer::Pacer;
pub use slot::Slot;
pub use wait::Wait;
