//! The layer: all that knows HTTP.

// In the order in which a request meets them.
mod layer;
mod service;

mod admit;
mod auth;
mod body;
mod request;

mod future;
mod response;

pub use self::{
    body::discard,
    future::{Refund, ResponseFuture},
    layer::WriteMeterLayer,
    service::WriteMeterService,
};
