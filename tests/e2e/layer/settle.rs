//! Settling, debt, and resetting an account.

use std::time::Duration;

use axum::{Extension, Router, body::Body, middleware::map_request, routing::post};
use didbot_serve::write_meter::{Call, Permit, Refusal, Spent, WriteMeter};

use crate::harness::app::{Answer, account, auth, meter, ms, write};

const QUOTA: &str = "windows.quota = { unit = 'ops', limit = 2_000, period = '1h' }\n";

async fn charge(meter: &WriteMeter, ops: u32) -> Result<Permit, Refusal> {
    meter.charge(&account("alice"), &Call::new("import").with_ops(ops).with_bytes(100)).await
}

/// The ops that are left in the bucket and in the named limit, and the bytes that are spent.
async fn standing(meter: &WriteMeter) -> [u64; 3] {
    let budget = meter.budget(&account("alice")).await;
    let (ops, bytes) = (budget.ops().unwrap(), budget.bytes().unwrap());
    let named = budget.named_limits().next().unwrap().remaining();
    [ops.remaining().unwrap(), named.unwrap(), bytes.burst() - bytes.remaining().unwrap()]
}

#[tokio::test]
async fn what_is_not_named_stays_as_it_was_charged() {
    let (meter, _clock) = meter(QUOTA);
    charge(&meter, 50).await.unwrap().settle(Spent::ops(11)).await;
    assert_eq!(standing(&meter).await, [989, 1_989, 100]);
    charge(&meter, 9).await.unwrap().settle(Spent::bytes(4_096)).await;
    assert_eq!(standing(&meter).await, [980, 1_980, 4_196]);
    charge(&meter, 1).await.unwrap().settle(Spent::ops(80_usize).with_bytes(4)).await;
    assert_eq!(standing(&meter).await, [900, 1_900, 4_200]);
}

#[tokio::test]
async fn a_debt_makes_even_a_free_call_wait() {
    let (meter, clock) = meter("");
    charge(&meter, 0).await.unwrap().settle(Spent::ops(1_500)).await;
    assert_eq!(charge(&meter, 0).await.unwrap_err().wait(), Some(ms(500_000)));
    clock.advance(ms(501_000));
    drop(charge(&meter, 1).await.unwrap());
}

#[tokio::test]
async fn an_absurd_amount_costs_its_account_a_year_and_the_host_one_burst() {
    let host = "buckets.host = { shared = true, per_hour = 3_600, burst = 100 }\n";
    let (meter, clock) = meter(&(host.to_owned() + QUOTA));
    let permits = [charge(&meter, 1).await, charge(&meter, 1).await, charge(&meter, 1).await];
    for permit in permits {
        permit.unwrap().settle(Spent::ops(u64::MAX).with_bytes(u64::MAX)).await;
    }
    let wait = charge(&meter, 1).await.unwrap_err().wait().unwrap();
    assert_eq!(wait, Duration::from_secs(365 * 86_400 + 1));
    let bob = async || meter.charge(&account("bob"), &Call::new("send")).await;
    assert_eq!(bob().await.unwrap_err().wait(), Some(ms(101_001)));
    clock.advance(ms(200_001));
    assert!(meter.reset(&account("alice")).await);
    drop(charge(&meter, 1).await.unwrap());
}

#[tokio::test]
async fn a_charge_from_before_a_reset_gets_nothing_back_and_still_pays_more() {
    let (meter, _clock) = meter(QUOTA);
    let (less, more) = (charge(&meter, 400).await.unwrap(), charge(&meter, 400).await.unwrap());
    assert!(meter.reset(&account("alice")).await);
    assert_eq!(standing(&meter).await, [1_000, 2_000, 0]);
    drop(charge(&meter, 700).await.unwrap());
    less.refund().await;
    more.settle(Spent::ops(450)).await;
    assert_eq!(standing(&meter).await, [250, 1_250, 100]);
}

#[tokio::test]
async fn a_charge_whose_account_was_dropped_still_pays_more() {
    let (meter, clock) = meter(QUOTA);
    let permit = charge(&meter, 1).await.unwrap();
    clock.advance(Duration::from_secs(2 * 3_600));
    for _ in 0..300 {
        drop(meter.charge(&account("bob"), &Call::new("import")).await);
    }
    permit.settle(Spent::ops(11)).await;
    assert_eq!(standing(&meter).await, [990, 1_990, 0]);
}

#[tokio::test]
async fn settling_past_max_scopes_locks_out_no_value() {
    let bucket = "buckets.key = { scope = 'key', per_hour = 3_600, burst = 100 }";
    let (meter, clock) = meter(&format!("limits.max_scopes = 1\n{bucket}"));
    let charge = async |key: &str| {
        meter
            .charge(&account("alice"), &Call::new("import").with_ops(0).with_scope("key", key))
            .await
    };
    // Calls that are free take up no scope value until they are settled.
    for (permit, ops) in [(charge("a").await, 1), (charge("b").await, 60)] {
        permit.unwrap().settle(Spent::ops(ops)).await;
    }
    drop(charge("a").await.unwrap());
    assert_eq!(charge("c").await.unwrap_err().limit(), Some("scopes"));
    clock.advance(ms(2_000));
    drop(charge("b").await.unwrap());
    assert_eq!(charge("a").await.unwrap_err().wait(), Some(ms(58_000)));
}

#[tokio::test]
async fn a_handler_settles_once_through_its_response_however_often_the_meter_is_layered() {
    let (meter, _clock) = meter(QUOTA);
    let handler = post(async || (Extension(Spent::ops(11)), "written"));
    let router = Router::new().route("/xrpc/com.atproto.repo.putRecord", handler);
    let router = router.layer(meter.layer()).layer(meter.layer()).layer(map_request(auth::<Body>));
    let answer = Answer::of(&router, write("putRecord"), "{}").await;
    assert_eq!(answer.header("ratelimit-remaining"), Some("989"));
    assert_eq!(standing(&meter).await, [989, 1_989, 2]);
}
