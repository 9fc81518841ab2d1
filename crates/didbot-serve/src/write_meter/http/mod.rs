//! The layer: all that knows HTTP.

// Each module uses only those below it.
mod layer;
mod service;

mod budget;

mod admit;

mod future;

mod address;
mod auth;
mod read;
mod request;
mod response;
mod stream;

mod discard;

pub use self::{
    auth::take_authenticated,
    budget::BudgetService,
    future::{Refund, ResponseFuture},
    layer::WriteMeterLayer,
    service::WriteMeterService,
};
