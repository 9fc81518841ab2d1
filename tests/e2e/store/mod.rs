//! One budget for many meters, on a real Redis or Valkey.

mod addresses;
mod alike;
mod budgets;
mod cluster;
mod commands;
mod config;
mod delays;
mod failures;
mod format;
mod keys;
mod model;
mod outage;
mod replicas;
mod shared_bucket;
mod tls;

use didbot_serve::write_meter::{Call, ManualClock, Permit, Refusal, WriteMeter};

use crate::{
    harness::{app::account, redis::Redis},
    proxy::until,
};

/// A `[store]` whose timeout a busy machine does not reach, and whose failures are not hidden.
fn section(redis: &Redis) -> String {
    format!("\n[store]\nurl = '{}'\ntimeout = '20s'\non_failure = 'refuse'\n", redis.url())
}

/// A meter on `redis`, and on a clock that other meters may share.
fn meter_on(redis: &Redis, config: &str, clock: &ManualClock) -> WriteMeter {
    let config = (config.to_owned() + &section(redis)).parse().unwrap();
    WriteMeter::builder(&config).clock(clock.clone()).build().unwrap()
}

async fn charge(meter: &WriteMeter, name: &str, ops: u32) -> Result<Permit, Refusal> {
    meter.charge(&account(name), &Call::new("import").with_ops(ops)).await
}

async fn ops_left(meter: &WriteMeter, name: &str) -> Option<u64> {
    meter.budget(&account(name)).await.ops().unwrap().remaining()
}

async fn until_up(meter: &WriteMeter) {
    until("the store is up", async || meter.is_store_up() == Some(true)).await;
}
