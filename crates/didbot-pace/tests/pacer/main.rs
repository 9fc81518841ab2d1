//! The pacer on its own, on a paused clock.

#![expect(clippy::unwrap_used, reason = "a test fails by panicking")]

mod budgets;
mod fuzz;
mod newest;
mod order;
mod refusals;
mod waits;

use std::time::Duration;

use didbot_pace::{Budget, Call, Pacer};
use futures_util::future::join_all;
use serde_json::{Value, json};
use tokio::{task::JoinHandle, time::Instant};

fn budget(told: Value) -> Budget {
    serde_json::from_value(told).unwrap()
}

/// A pacer with no margin, so that its times are round.
fn pacer(told: Value) -> Pacer {
    Pacer::new(budget(told)).with_margin(Duration::ZERO)
}

/// 5 lines a second into a channel, and 50 calls about a server.
fn chat() -> Value {
    json!({
        "routes": {"send": {"ops": 0}, "read": {"ops": 0}},
        "windows": {
            "lines": {"limit": 5, "periodMs": 1000, "scope": "channel", "routes": ["send"]},
            "about": {"limit": 50, "periodMs": 1000, "scope": "server", "routes": ["send", "read"]},
        },
    })
}

/// A bucket of 10 ops that refills by one a second.
fn ten_ops(remaining: u64) -> Value {
    json!({"ops": {"perHour": 3600, "burst": 10, "remaining": remaining}})
}

fn line(channel: &str) -> Call {
    Call::new("send").with_scope("server", "s").with_scope("channel", channel)
}

fn write(ops: u32) -> Call {
    Call::new("applyWrites").with_ops(ops)
}

/// The milliseconds that a call waits for its slot.
async fn wait(pacer: &Pacer, call: &Call) -> u128 {
    let start = Instant::now();
    drop(pacer.slot(call).await.unwrap());
    start.elapsed().as_millis()
}

/// The waits of calls that ask together, in this order.
async fn waits(pacer: &Pacer, calls: &[Call]) -> Vec<u128> {
    join_all(calls.iter().map(|call| wait(pacer, call))).await
}

/// Has a call ask in a task of its own, and returns once it has.
async fn queue(pacer: &Pacer, call: Call) -> JoinHandle<u128> {
    let pacer = pacer.clone();
    let task = tokio::spawn(async move { wait(&pacer, &call).await });
    tokio::task::yield_now().await;
    task
}

async fn sleep(millis: u64) {
    tokio::time::sleep(Duration::from_millis(millis)).await;
}
