//! Budgets that no honest server would tell. `PROPTEST_CASES` sets how many are tried.

use futures_util::FutureExt;
use proptest::{collection::vec, prelude::*, sample::select, test_runner::RngSeed};
use tokio::{runtime, time::timeout};

use super::*;

const EXTREMES: &[u64] = &[1, 2, 3, 1_000, u32::MAX as u64, 1 << 53, i64::MAX as u64, u64::MAX];
const PATHS: &[&str] = &["/c/1", "/c/2", "/ping", "/xrpc/com.atproto.repo.applyWrites"];

fn sound() -> Value {
    json!({
        "ops": {"perHour": 3600, "burst": 10, "remaining": 5},
        "bytes": {"perHour": 3600, "burst": 100, "remaining": 50},
        "exempt": false,
        "enforced": true,
        "limits": {"maxBatchWrites": 3, "maxBodyBytes": 50, "maxBlobBytes": 50},
        "calls": {"perSecond": 2, "burst": 3, "inFlight": 2, "scope": "c"},
        "routes": {
            "send": {"method": "POST", "path": "/c/{c}", "ops": 1, "maxBytes": 40},
            "ping": {"path": "/ping", "ops": 0, "countBytes": false},
        },
        "buckets": {
            "own": {"unit": "ops", "perDay": 86400, "burst": 4, "remaining": 1},
            "host": {"unit": "bytes", "shared": true, "perHour": 3600, "burst": 90, "remaining": 9},
        },
        "windows": {
            "quota": {"unit": "bytes", "limit": 200, "periodMs": 3000, "remaining": 100},
            "lines": {"limit": 2, "periodMs": 1000, "scope": "c", "routes": ["send"]},
            "all": {"limit": 3, "periodMs": 5000, "routes": ["send", "ping", "applyWrites"]},
        },
        "maxScopes": 1,
    })
}

/// The JSON pointers of all that `value` holds.
fn pointers(value: &Value, at: &str) -> Vec<String> {
    let members = value.as_object().into_iter().flatten();
    let members = members.map(|(key, value)| (format!("{at}/{key}"), value));
    members.flat_map(|(at, value)| [pointers(value, &at), vec![at]].concat()).collect()
}

/// A sound budget with some edits, less those for which it is no longer read.
fn told() -> impl Strategy<Value = Budget> {
    let odd = json!([
        0,
        -1,
        0.5,
        null,
        true,
        false,
        "",
        "c",
        "é\n",
        "/{c}",
        "/{",
        [],
        {},
        ["ping", "ping"]
    ]);
    let value = prop_oneof![
        select(EXTREMES).prop_map(Value::from),
        select(odd.as_array().unwrap().clone()),
    ];
    vec((select(pointers(&sound(), "")), value), 0..24).prop_map(|edits| {
        budget(edits.into_iter().fold(sound(), |told, (pointer, value)| {
            let mut edited = told.clone();
            if let Some(old) = edited.pointer_mut(&pointer) {
                *old = value;
            }
            if serde_json::from_value::<Budget>(edited.clone()).is_ok() { edited } else { told }
        }))
    })
}

async fn use_every_method(budgets: Vec<Budget>, steps: Vec<(&str, u8, u64)>) {
    let pacer = Pacer::new(budgets[0].clone());
    let (mut calls, mut updates) = (Vec::new(), budgets.iter().cycle());
    for (path, step, number) in steps {
        let Some(call) = pacer.budget().price("POST", path, br#"{"writes":[1,2]}"#).unwrap() else {
            continue;
        };
        let call = match step {
            0 => call.with_ops(number as u32),
            1 => call.with_bytes(number),
            _ => call,
        };
        match step {
            2 => pacer.update(updates.next().unwrap().clone()),
            3 => pacer.limited(&call, None, Duration::from_secs(number)),
            4 => _ = pacer.estimate(number, number),
            5 => _ = pacer.slot(&call).now_or_never(),
            6 => sleep(number % 10_000).await,
            _ => {}
        }
        let pacer = pacer.clone();
        calls.push(tokio::spawn(async move {
            let _slot = timeout(Duration::from_secs(3_600), pacer.slot(&call)).await;
            sleep(10).await;
        }));
        tokio::task::yield_now().await;
    }
    join_all(calls).await.into_iter().for_each(Result::unwrap);
}

proptest! {
    #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), ..ProptestConfig::default() })]

    #[test]
    fn a_budget_that_is_read_is_told_again_the_same_and_cannot_panic_a_pacer(
        budgets in vec(told(), 1..3),
        steps in vec((select(PATHS), 0..10_u8, select(EXTREMES)), 0..24),
    ) {
        prop_assert_eq!(&budget(serde_json::to_value(&budgets[0])?), &budgets[0]);
        let runtime = runtime::Builder::new_current_thread().enable_time().start_paused(true).build()?;
        runtime.block_on(use_every_method(budgets, steps));
    }
}
