//! Compiles and runs the Rust snippets of the manual, and those of the last release's.

#![cfg(doctest)]

#[doc = include_str!("../README.md")]
struct Readme;

#[doc = include_str!("../crates/didbot-pace/README.md")]
struct PaceReadme;

#[doc = include_str!("../crates/didbot-serve/README.md")]
struct ServeReadme;

#[doc = include_str!("../docs/config.md")]
struct Config;

#[doc = include_str!("../docs/grpc.md")]
struct Grpc;

#[doc = include_str!("../docs/pacing.md")]
struct Pacing;

#[doc = include_str!("../docs/recipes.md")]
struct Recipes;

#[doc = include_str!("../docs/rest-api.md")]
struct RestApi;

#[doc = include_str!("../docs/shadow.md")]
struct Shadow;

#[doc = include_str!("../docs/store.md")]
struct Store;

#[doc = include_str!("../docs/testing.md")]
struct Testing;

#[doc = include_str!("fixtures/manual-0.1.1.md")]
struct Released;
