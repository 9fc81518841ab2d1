//! A tower layer that limits how fast each account writes.
//!
//! Each account has two token buckets. One counts ops, where an op is one record or one upload.
//! The other counts request bytes. If either has too little for a write, the write gets a 429
//! with the exact wait in `Retry-After`.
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
//!     .route("/notes", post(async || "written"))
//!     .layer(WriteMeterLayer::new(&writes)?)
//!     .layer(map_request(auth));
//! # Ok::<(), didbot_serve::write_meter::ConfigError>(())
//! ```
//!
//! Every `POST`, `PUT`, `PATCH` and `DELETE` of an account then costs one op and its bytes. An AT
//! Protocol `applyWrites` costs one op for each of its writes.
//!
//! | to | use |
//! |---|---|
//! | price routes, limit logins, or add quotas, plans or a limit for the whole host | [`Config`] and [`WriteMeter::new`] |
//! | get the account from an axum extractor, or refuse in your own format | [`WriteMeterLayer`] |
//! | charge calls that do not come over HTTP | [`WriteMeter::charge`] |
//! | correct a charge once the work is done | [`Spent`], [`Refund`] |
//! | test without waiting | [`ManualClock`] |
//!
//! # Promises
//!
//! 1. **The bound.** In any hour, an account can spend at most its burst plus its hourly rate, not
//!    counting refunded calls. No spelling or timing of its requests gets it more. A call that you
//!    [settle](Permit::settle) for more than its charge can pass the bound, and later calls then
//!    wait until that debt is paid.
//! 2. **A refusal does nothing.** The handler is not called, and no bucket or window is spent. Only
//!    `[calls]`, which limits attempts, counts it. The one exception is a streaming body, which is cut
//!    off when its budget or its time runs out.
//! 3. **The wait is true.** If the account does nothing else, the same call is admitted after the
//!    wait that was told, and not a millisecond sooner. [`Refusal::wait`] lists the exceptions.
//!
//! # Cargo features
//!
//! - `axum` (default): routes are matched by the whole path under `Router::nest`, an unlisted
//!   write is logged by its pattern, and the peer is taken from `ConnectInfo`.
//! - `metrics`: decisions are counted through the `metrics` crate, version 0.25. Each version of that
//!   crate has a recorder of its own, so an exporter that is built on another sees none of ours.
//!   `cargo tree --invert metrics` fails as ambiguous if you have two. Install the recorder before
//!   you build the meter, so that every series starts at 0.
//! - `redis`: with `[store]`, many processes share one budget through Redis or Valkey.

// Each module uses only those below it.
mod http;

mod meter;

mod attempt;
mod upload;

mod decide;

mod permit;

mod buffers;
mod calls;
mod held;
mod store;

mod charge;
mod observe;

mod account;
mod table;

mod clock;
pub mod config;
mod refusal;

mod sync;

pub use didbot_budget::{Budget, Call, HourlyBudget, NamedLimit, Outcome};

pub use self::{
    account::{Account, AccountError},
    charge::Spent,
    clock::{Clock, ManualClock},
    config::{Config, ConfigError, WritesSection},
    http::{
        BudgetService, Refund, ResponseFuture, WriteMeterLayer, WriteMeterService,
        take_authenticated,
    },
    meter::{WriteMeter, WriteMeterBuilder},
    observe::Decision,
    permit::Permit,
    refusal::{Refusal, RefusalKind},
};
