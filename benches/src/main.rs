//! Benchmarks beside the peers, printed as one table.
//!
//! `cargo run --release -p didbot-benches [TOPIC]...` runs the named topics, or all.

#![allow(unreachable_pub, reason = "a program exports nothing")]

mod batch;
mod decision;
mod journal;
mod layer;
mod pace;
mod proxy;
mod rules;
mod store;

use std::process::ExitCode;

use didbot_benches::{harness, limiters};

const TOPICS: &[(&str, fn())] = &[
    ("decision", decision::run),
    ("layer", layer::run),
    ("batch", batch::run),
    ("rules", rules::run),
    ("pace", pace::run),
    ("proxy", proxy::run),
    ("journal", journal::run),
    ("store", store::run),
];

fn main() -> ExitCode {
    let chosen = Vec::from_iter(std::env::args().skip(1));
    let names = Vec::from_iter(TOPICS.iter().map(|(name, _)| *name));
    if let Some(unknown) = chosen.iter().find(|name| !names.contains(&name.as_str())) {
        eprintln!("there is no topic {unknown:?}; the topics are {}", names.join(", "));
        return ExitCode::from(2);
    }
    harness::print_head();
    for (name, run) in TOPICS {
        if chosen.is_empty() || chosen.iter().any(|topic| topic == name) {
            run();
        }
    }
    ExitCode::SUCCESS
}
