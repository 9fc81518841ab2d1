//! The store decides as memory does.

use std::{collections::BTreeSet, env, process::Command, sync::Mutex};

use didbot_serve::write_meter::{Call, ManualClock, WriteMeter};
use futures_util::future::join_all;

use super::{
    charge, meter_on,
    model::{LIMITS, assert_follows_model, assert_uploads_follow_model, scenarios},
    ops_left, section,
};
use crate::harness::{
    app::{STORE_VARIABLE, account},
    redis::{REDIS, Redis, VALKEY},
};

#[test]
#[ignore = "needs redis-server"]
fn every_test_of_the_layer_passes_on_the_store() {
    let redis = Redis::start();
    let mut tests = Command::new(env::current_exe().unwrap());
    tests.args(["layer::", "--skip", "_in_memory"]);
    let output = tests.env(STORE_VARIABLE, section(&redis)).output().unwrap();
    let report = String::from_utf8_lossy(&output.stdout);
    assert!(output.status.success(), "{report}");
    assert!(!report.contains("ok. 0 passed"), "no test was selected");
    assert!(redis.run::<usize>("DBSIZE") > 30, "the tests did not use the store");
}

/// Runs the traces that memory is held to, less those whose figures the store refuses.
pub async fn assert_traces_follow_model(redis: &Redis, count: usize) -> BTreeSet<String> {
    let mut refused_by = BTreeSet::new();
    let reasonable = scenarios(count, 360_000, 4 << 30);
    let largest = scenarios(count, u32::MAX.into(), 1 << 52);
    for (number, scenario) in reasonable.iter().chain(&largest).enumerate() {
        if scenario.rules.fits_redis() {
            let store = format!("{}prefix = 'trace{number}'", section(redis));
            refused_by.extend(assert_follows_model(scenario, &store).await);
        }
    }
    refused_by
}

#[tokio::test]
#[ignore = "needs redis-server and valkey-server"]
async fn the_store_decides_as_the_model_does_up_to_the_largest_values() {
    let refused_by = assert_traces_follow_model(&Redis::start(), 120).await;
    assert_eq!(Vec::from_iter(refused_by), LIMITS);
    assert!(assert_traces_follow_model(&Redis::start_with(VALKEY, ""), 20).await.len() > 5);
}

#[tokio::test]
#[ignore = "needs redis-server"]
async fn the_store_charges_uploads_as_the_model_does() {
    let (single, cluster) = (Redis::start(), Redis::cluster(REDIS));
    for redis in [&single, &cluster[0]] {
        assert_uploads_follow_model(|number| format!("{}prefix = '{number}'", section(redis)))
            .await;
    }
}

#[tokio::test]
#[ignore = "needs redis-server"]
async fn calls_that_race_through_two_meters_are_admitted_exactly() {
    let (redis, clock, alice) = (Redis::start(), ManualClock::new(), account("alice"));
    let config = "windows.puts = { limit = 70, routes = ['putRecord'] }";
    let meters = [(); 2].map(|()| meter_on(&redis, config, &clock));
    for (route, admitted) in [("createRecord", 300), ("putRecord", 70)] {
        let call = Call::new(route);
        let calls = (0..300).map(|n| meters[n % 2].charge(&alice, &call));
        assert_eq!(join_all(calls).await.iter().flatten().count(), admitted);
    }
    let calls = (0..1_000).map(|n| charge(&meters[n % 2], "alice", 1));
    assert_eq!(join_all(calls).await.iter().flatten().count(), 630);
    assert_eq!(ops_left(&meters[0], "alice").await, Some(0));
}

#[tokio::test]
#[ignore = "needs redis-server"]
async fn held_calls_pass_in_order_by_the_stores_own_clock() {
    let (redis, alice) = (Redis::start(), account("alice"));
    let config = "meter.hold = '20s'
        windows.puts = { limit = 1, period = '100ms', routes = ['putRecord'] }";
    let meter = WriteMeter::new(&(config.to_owned() + &section(&redis)).parse().unwrap()).unwrap();
    let passed = Mutex::new(Vec::new());
    let send = async |number| {
        drop(meter.charge(&alice, &Call::new("putRecord")).await.unwrap());
        passed.lock().unwrap().push(number);
    };
    join_all((0..5).map(send)).await;
    assert_eq!(*passed.lock().unwrap(), [0, 1, 2, 3, 4]);
}
