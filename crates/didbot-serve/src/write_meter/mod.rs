//! A tower layer that bounds how fast each account writes.
//!
//! Each account has a bucket of write ops and a bucket of request bytes. A write that either cannot
//! pay is refused with 429 `RateLimitExceeded` and a true `Retry-After`.
//!
//! ```
//! use axum::{Router, extract::Request, middleware::map_request, routing::post};
//! use didbot_serve::write_meter::{Account, WriteMeterLayer, WritesSection};
//!
//! // Your auth layer says whose write it is.
//! async fn auth(mut request: Request) -> Request {
//! #   fn verified_account(_: &Request) -> Option<Account> { None }
//!     if let Some(account) = verified_account(&request) {
//!         request.extensions_mut().insert::<Account>(account);
//!     }
//!     request
//! }
//!
//! let writes = WritesSection { ops_per_hour: Some(7_200), ..Default::default() };
//! let app: Router = Router::new()
//!     .route("/xrpc/com.atproto.repo.createRecord", post(async || "written"))
//!     .layer(WriteMeterLayer::new(&writes)?)
//!     .layer(map_request(auth));
//! # Ok::<(), didbot_serve::write_meter::ConfigError>(())
//! ```
//!
//! For a whole config file, or to charge calls that do not come over HTTP, use a [`WriteMeter`].
//!
//! # Promises
//!
//! 1. **The bound.** In any hour an account is admitted at most its burst plus its hourly rate, net
//!    of refunds, however its requests are spelled, timed or interleaved.
//! 2. **A refusal does nothing.** The handler is not called, and nothing is spent of any
//!    bucket or window.
//! 3. **The wait is true.** The same call is admitted after the wait that was told, if the account
//!    did nothing else meanwhile, and not a millisecond sooner. [`Refusal::wait`] names the
//!    exceptions.
//!
//! # Cargo features
//!
//! - `axum` (default): routes are matched by the whole path under `Router::nest`.
//! - `metrics`: decisions are counted through the `metrics` crate, version 0.25. Each version of that
//!   crate has a recorder of its own, so an exporter that is built on another sees none of ours.
//!   `cargo tree --invert metrics` fails as ambiguous if you have two. Install the recorder before
//!   you build the meter, so that every series starts at 0.
//! - `redis`: with `[store]`, many processes share one budget through Redis or Valkey.

// Each module uses only those below it.
mod http;

mod builder;

mod meter;

mod buffers;
mod decide;

mod permit;

mod calls;
mod store;

mod observe;
mod policy;
mod table;

mod account;
mod clock;
mod key;
mod refusal;

mod spent;
mod sync;

pub use didbot_budget::{
    BatchError, BucketBudget, Budget, BudgetBuilder, BudgetError, Call, HourlyBudget, NamedLimit,
    RouteBudget, WindowBudget,
};
pub use didbot_config::{Config, ConfigError, WritesSection};

pub use self::{
    account::{Account, AccountError},
    builder::WriteMeterBuilder,
    clock::{Clock, ManualClock},
    http::{
        BudgetService, Refund, ResponseFuture, WriteMeterLayer, WriteMeterService, discard,
        take_authenticated,
    },
    meter::WriteMeter,
    observe::Decision,
    permit::Permit,
    refusal::{Refusal, RefusalKind},
    spent::Spent,
};
