//! What the proxy knows of the PDS, and asks of it.

mod address;
mod client;
mod failure;
pub(crate) mod identity;
mod name;
mod queries;

pub(crate) use self::{
    address::Address,
    client::{Client, MAX_BUFFER_BYTES, X_FORWARDED_FOR},
    failure::Failure,
    name::{Lookup, Name},
    queries::Repo,
};
