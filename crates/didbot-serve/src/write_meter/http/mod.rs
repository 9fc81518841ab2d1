//! The layer: all that knows HTTP.

// In the order in which a request meets them.
mod layer;
mod service;

mod budget;

mod admit;
mod auth;
mod body;
mod nested;
mod request;

mod future;
mod response;

pub use self::{
    auth::take_authenticated,
    body::discard,
    budget::BudgetService,
    future::{Refund, ResponseFuture},
    layer::WriteMeterLayer,
    service::WriteMeterService,
};
