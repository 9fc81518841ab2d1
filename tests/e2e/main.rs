//! End-to-end tests: one binary, with a module for each topic.

#![allow(unreachable_pub, clippy::unwrap_used, reason = "all of it is test code")]

mod harness;

mod apps;
mod auth;
mod axum_paths;
mod bodies;
mod buckets;
mod budget;
mod charge;
mod chat;
mod headers;
mod limits;
mod manual;
mod model;
mod nested;
mod pace;
mod plans;
mod proxy;
mod refunds;
mod restore;
mod routes;
mod server;
mod settle;
mod shadow;
mod shared;
mod simulate;
mod sockets;
mod stacks;
mod store;
