//! Named buckets, windows of amounts, collections, and the scopes of an account.

use didbot_serve::write_meter::{Call, RefusalKind};
use serde_json::json;

use crate::harness::app::{App, account, chunked, meter, ms, request, write};

const FOLLOWS: &str =
    "buckets.follows = { collections = ['app.bsky.graph.*'], per_day = 400, burst = 3 }\n";

fn record(collection: &str) -> String {
    json!({ "collection": collection, "record": {} }).to_string()
}

fn batch_of(collections: &[&str]) -> String {
    let writes = Vec::from_iter(collections.iter().map(|name| json!({ "collection": name })));
    json!({ "writes": writes }).to_string()
}

#[tokio::test]
async fn spent_follows_refuse_follows_and_nothing_else() {
    let app = App::new(FOLLOWS);
    let mixed = batch_of(&["app.bsky.graph.follow", "app.bsky.feed.post", "APP.bsky.graph.block"]);
    assert_eq!(app.send(write("applyWrites"), mixed.clone()).await.status, 200);
    assert_eq!(app.send(write("putRecord"), record("app.bsky.graph.follow")).await.status, 200);
    let spent = app.spent().await;

    let refused = app.send(write("createRecord"), record("app.bsky.graph.follow")).await;
    assert_eq!(refused.limited(), ("follows", 216_000));
    assert_eq!(app.send(write("applyWrites"), mixed).await.limited(), ("follows", 432_000));
    assert_eq!(app.spent().await, spent);
    let post = app.send(write("createRecord"), record("app.bsky.feed.post")).await;
    assert_eq!((post.status, &post.body[..]), (200, record("app.bsky.feed.post").as_bytes()));

    let budget = app.send(request("GET", "/xrpc/_budget"), "").await.json();
    let told = &budget["buckets"]["follows"];
    assert_eq!([&told["perDay"], &told["burst"], &told["remaining"]], [400, 3, 0]);
}

#[tokio::test]
async fn a_record_is_read_only_where_a_limit_names_collections() {
    let twice = r#"{"collection": "app.bsky.feed.post", "collection": "app.bsky.graph.follow"}"#;
    let utf16 = || write("createRecord").header("content-type", "application/json; charset=utf-16");
    let (plain, counting) = (App::new(""), App::new(FOLLOWS));
    assert_eq!(plain.send(write("createRecord"), twice).await.status, 200);
    assert_eq!(plain.send(utf16(), "{}").await.status, 200);
    counting.send(write("createRecord"), twice).await.refused(400, "InvalidRequest");
    counting.send(utf16(), "{}").await.refused(415, "UnsupportedMediaType");
    assert_eq!(counting.send(write("uploadBlob"), "not JSON").await.status, 200);
}

#[tokio::test]
async fn a_call_that_is_larger_than_a_limit_is_refused_for_good_by_name() {
    let records = "windows.records = { unit = 'bytes', limit = '1 KiB', routes = ['putRecord'] }";
    let app = App::new(&(FOLLOWS.to_owned() + records));
    let follows = app.send(write("applyWrites"), batch_of(&["app.bsky.graph.follow"; 4])).await;
    assert_eq!(
        follows.refused(400, "InvalidRequest"),
        "the call is 4 ops, and the limit `follows` never admits more than 3"
    );
    let large = || json!({ "collection": "a.b.c", "record": "x".repeat(1_024) }).to_string();
    for body in [large().into(), chunked(large())] {
        let message = app.send(write("putRecord"), body).await.refused(413, "PayloadTooLarge");
        assert!(message.contains("`records`"), "{message}");
    }
    assert_eq!((app.handled(), app.spent().await), (0, (0, 0)));
}

#[tokio::test]
async fn a_quota_rounds_its_times_up_to_a_hundredth_of_its_period() {
    let (meter, clock) = meter("windows.daily = { unit = 'ops', limit = 10, period = '100s' }");
    let charge =
        async |ops| meter.charge(&account("alice"), &Call::new("import").with_ops(ops)).await;
    clock.advance(ms(1));
    drop(charge(6).await.unwrap());
    clock.advance(ms(1_499));
    drop(charge(4).await.unwrap());
    assert_eq!(charge(6).await.unwrap_err().wait(), Some(ms(99_500)));
    assert_eq!(charge(7).await.unwrap_err().wait(), Some(ms(100_500)));
}

#[tokio::test]
async fn one_key_cannot_spend_all_of_its_owners_budget() {
    let (meter, _clock) = meter("buckets.per_key = { scope = 'key', per_hour = 60, burst = 100 }");
    let [first, second] = ["k_1", "k_2"].map(|key| account("org").with_scope("key", key));
    let call = Call::new("import").with_ops(100);
    drop(meter.charge(&first, &call).await.unwrap());
    let disguised = call.clone().with_scope("key", "k_3");
    let refusal = meter.charge(&first, &disguised).await.unwrap_err();
    assert_eq!(
        (refusal.kind(), refusal.limit()),
        (RefusalKind::RateLimitExceeded, Some("per_key"))
    );
    drop(meter.charge(&second, &Call::new("import").with_ops(30)).await.unwrap());
    drop(meter.charge(&account("org"), &call).await.unwrap());

    for (asking, left) in [(first, Some(0)), (second, Some(70)), (account("org"), None)] {
        let budget = meter.budget(&asking).await;
        assert_eq!(budget.ops().unwrap().remaining(), Some(770));
        assert_eq!(budget.named_limits().next().unwrap().remaining(), left);
    }
}
