//! The two buckets at their defaults, through the layer.

use std::time::Duration;

use bytes::Bytes;

use crate::harness::app::{App, MIB, batch, ms, write};

#[tokio::test]
async fn a_thousand_creates_pass_and_the_next_waits_a_second() {
    let app = App::new("");
    for _ in 0..1_000 {
        assert_eq!(app.send(write("createRecord"), "{}").await.status, 200);
    }
    let refused = app.send(write("createRecord"), "{}").await;
    assert_eq!((refused.limited(), refused.header("retry-after")), (("ops", 1_000), Some("1")));
    assert_eq!(app.handled(), 1_000);

    let mut bob = write("createRecord");
    bob.headers_mut().unwrap().insert("x-account", "bob".parse().unwrap());
    assert_eq!(app.send(bob, "{}").await.header("ratelimit-remaining"), Some("999"));
    assert_eq!(App::new("").spent().await, (0, 0));

    app.clock.advance(ms(999));
    assert_eq!(app.send(write("createRecord"), "{}").await.limited(), ("ops", 1));
    app.clock.advance(ms(1));
    assert_eq!(app.send(write("createRecord"), "{}").await.status, 200);
}

#[tokio::test]
async fn four_full_bodies_pass_and_the_fifth_waits_113_seconds() {
    let (app, body) = (App::new(""), Bytes::from(vec![0; 2 * MIB]));
    for _ in 0..4 {
        assert_eq!(app.send(write("uploadBlob"), body.clone()).await.body, body);
    }
    let refused = app.send(write("uploadBlob"), body).await;
    assert_eq!(refused.limited(), ("bytes", 112_500));
    assert_eq!(refused.header("retry-after"), Some("113"));
    assert_eq!(app.spent().await, (4, 8 << 20));
}

#[tokio::test]
async fn an_hour_flat_out_admits_exactly_the_burst_and_the_rate() {
    for (body, admitted) in [(Bytes::new(), 4_600), (vec![0; MIB].into(), 72)] {
        let app = App::new("");
        while app.clock.elapsed() <= Duration::from_secs(3_600) {
            while app.send(write("uploadBlob"), body.clone()).await.status == 200 {}
            app.clock.advance(ms(750));
        }
        assert_eq!(app.handled(), admitted);
    }
}

#[tokio::test]
async fn the_least_bursts_hold_a_full_batch_and_a_full_body() {
    let app = App::new("writes = { ops_burst = 200, bytes_burst = 2097152 }");
    let body = batch(200);
    let body = format!("{body}{}", " ".repeat(2 * MIB - body.len()));
    assert_eq!(app.send(write("applyWrites"), body).await.status, 200);
    assert_eq!(app.spent().await, (200, 2 << 20));
}

#[tokio::test]
async fn refused_batch_spends_no_bytes() {
    let app = App::new("writes.ops_burst = 200");
    app.send(write("applyWrites"), batch(150)).await;
    let spent = app.spent().await;
    let message = app.send(write("applyWrites"), batch(60)).await.refused(429, "RateLimitExceeded");
    assert_eq!(
        message,
        "rate limit `ops` exceeded: this call costs 60, and 50 of 200 are left; retry in 10000 ms"
    );
    assert_eq!(app.spent().await, spent);
}

#[tokio::test]
async fn a_stream_of_refunded_writes_does_not_wear_the_buckets_down() {
    let app = App::new("");
    app.send(write("putRecord"), "kept").await;
    for _ in 0..2_000 {
        let answer = app.send(write("applyWrites").header("x-refund", ""), batch(3)).await;
        assert_eq!(answer.header("ratelimit-remaining"), Some("999"));
    }
    assert_eq!(app.spent().await, (1, 4));
}
