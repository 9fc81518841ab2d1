//! End-to-end tests: one binary, with a module for each topic.

#![allow(unreachable_pub, clippy::unwrap_used, reason = "all of it is test code")]

mod harness;

mod docs;
mod layer;
mod pace;
mod proxy;
mod store;
