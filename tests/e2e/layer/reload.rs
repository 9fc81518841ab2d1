//! A reload in place: what was spent stays spent, and a bad config changes nothing.

use didbot_serve::write_meter::{Call, Permit, Refusal, WriteMeter};
use futures_util::FutureExt;
use http::Method;

use crate::harness::app::{App, account, config, meter, ms, request, stalled, write};

const BUCKET: &str = "buckets.b = { per_hour = 3_600, burst = 10 }\n";
const SHARED: &str = "buckets.s = { shared = true, per_hour = 1, burst = 100 }\n";
const WINDOW: &str = "windows.w = { unit = 'ops', limit = 20, period = '1m' }\n";

async fn charge(meter: &WriteMeter, ops: u32) -> Result<Permit, Refusal> {
    meter.charge(&account("alice"), &Call::new("import").with_ops(ops)).await
}

/// What `name` has left of ops, and of each named limit.
async fn left(meter: &WriteMeter, name: &str) -> Vec<u64> {
    let budget = meter.budget(&account(name)).await;
    let named = budget.named_limits().map(|limit| limit.remaining());
    [budget.ops().unwrap().remaining()].into_iter().chain(named).flatten().collect()
}

#[tokio::test]
async fn limits_keep_what_was_spent_by_their_names_and_a_new_one_is_unspent() {
    let (meter, _clock) = meter(&[BUCKET, SHARED, WINDOW].concat());
    drop(charge(&meter, 8).await.unwrap());
    let first = "buckets.a = { per_hour = 1, burst = 5 }\n";
    meter.reload(&config(&[first, BUCKET, SHARED, WINDOW].concat())).unwrap();
    assert_eq!(left(&meter, "alice").await[..3], [992, 5, 2]);
    assert_eq!(left(&meter, "alice").await[4], 12);
    assert_eq!(left(&meter, "bob").await, [1_000, 5, 10, 92, 20]);
}

#[tokio::test]
async fn new_figures_give_no_fresh_burst_however_often_they_change() {
    let (meter, clock) = meter(BUCKET);
    drop(charge(&meter, 10).await.unwrap());
    for burst in [5, 10, 5, 10] {
        meter.reload(&config(&BUCKET.replace("10", &burst.to_string()))).unwrap();
        assert_eq!(charge(&meter, 1).await.unwrap_err().wait(), Some(ms(1_000)));
    }
    let raised = "writes.ops_burst = 2_000\nbuckets.b = { per_day = 24, burst = 12 }\n";
    meter.reload(&config(raised)).unwrap();
    assert_eq!(left(&meter, "alice").await, [1_990, 2]);
    clock.advance(ms(3_600_000));
    assert_eq!(left(&meter, "alice").await, [2_000, 3]);
}

#[tokio::test]
async fn a_permit_from_before_a_reload_is_refunded_to_the_same_limits() {
    let (meter, _clock) = meter(WINDOW);
    let permit = charge(&meter, 8).await.unwrap();
    meter.reload(&config(&[BUCKET, WINDOW].concat())).unwrap();
    drop(charge(&meter, 3).await.unwrap());
    permit.refund().await;
    assert_eq!(left(&meter, "alice").await, [997, 7, 17]);
}

#[tokio::test]
async fn calls_in_flight_and_attempts_still_count() {
    const CALLS: &str = "calls = { per_second = 1, burst = 3, in_flight = 1 }\n";
    let (meter, _clock) = meter(CALLS);
    let in_flight = charge(&meter, 1).await.unwrap();
    meter.reload(&config(&CALLS.replace("per_second = 1", "per_second = 2"))).unwrap();
    assert_eq!(charge(&meter, 1).await.unwrap_err().limit(), Some("in_flight"));
    drop(in_flight);
    drop(charge(&meter, 1).await.unwrap());
    let refusal = charge(&meter, 1).await.unwrap_err();
    assert_eq!((refusal.limit(), refusal.wait()), (Some("calls"), Some(ms(500))));
}

#[tokio::test]
async fn bodies_in_memory_still_count() {
    const BURST: &str = "writes.bytes_burst = '2 MiB'\n";
    let app = App::new(BURST);
    let mut held = Box::pin(app.send(write("applyWrites"), stalled(vec![b' '; 2_000_000])));
    assert!((&mut held).now_or_never().is_none());
    app.meter.reload(&config(BURST)).unwrap();
    let second = app.send(write("applyWrites"), stalled(vec![b' '; 2_000_000])).await;
    assert_eq!(second.limited().0, "in_flight");
}

#[tokio::test]
async fn a_layer_that_was_made_before_it_follows_its_routes_and_its_mode() {
    let app = App::new("");
    let route = "routes.costly = { path = '/xrpc/com.example.doIt', ops = 1_000 }\n";
    let send = async || {
        let head = request("POST", "/xrpc/com.example.doIt");
        app.send(head, "").await.status
    };
    app.meter.reload(&config(route)).unwrap();
    let name = app.meter.route(&Method::POST, "/xrpc/com.example.doIt");
    assert_eq!([send().await, send().await], [200, 429]);
    app.meter.reload(&config(&format!("{route}meter.mode = 'shadow'\n"))).unwrap();
    assert_eq!((name, send().await), (Some("costly"), 200));
}

#[tokio::test]
async fn a_config_that_fails_its_checks_or_changes_the_store_changes_nothing() {
    let (meter, _clock) = meter(BUCKET);
    drop(charge(&meter, 8).await.unwrap());
    let error = meter.reload(&config("writes.ops_per_hour = 0\n")).unwrap_err();
    assert_eq!(error.findings()[0].key, "writes.ops_per_hour");
    let error = meter.reload(&"store.url = 'redis://127.0.0.1:1'".parse().unwrap()).unwrap_err();
    assert!(error.to_string().contains("store: a change of this section needs a restart"));
    assert_eq!(left(&meter, "alice").await, [992, 2]);
}
