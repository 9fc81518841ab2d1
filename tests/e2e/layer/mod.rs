//! The meter and its layer, inside an app.
//!
//! `store::alike` runs all of these again, with the meters of `harness::app` on Redis. A test that
//! is about memory itself opts out: its name ends in `_in_memory`.

mod auth;
mod axum_paths;
mod bodies;
mod buckets;
mod budget;
mod charge;
mod cors;
mod extractor;
mod grpc;
mod headers;
mod hold;
mod limits;
mod nested;
mod plans;
mod refunds;
mod reload;
mod restore;
mod routes;
mod settle;
mod shadow;
mod shared;
mod sockets;
mod stacks;
mod uploads;
