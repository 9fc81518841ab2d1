//! One bucket for all accounts.

use didbot_serve::write_meter::{Call, WriteMeter};
use futures_util::future::join_all;

use crate::harness::app::{App, account, meter, ms, request, write};

const RELAY: &str = "buckets.relay = { shared = true, unit = 'calls', per_hour = 750, burst = 100 }
    accounts.admin.exempt = true\n";

/// Writes until it is refused, and gives the count.
async fn flood(meter: &WriteMeter, name: &str) -> usize {
    let mut count = 0;
    while meter.charge(&account(name), &Call::new("createRecord")).await.is_ok() {
        count += 1;
    }
    count
}

#[tokio::test]
async fn the_more_an_account_has_used_the_more_it_leaves() {
    let (meter, _clock) = meter(RELAY);
    // The bot's last call leaves 49, and by then it must leave half.
    assert_eq!([flood(&meter, "bot").await, flood(&meter, "person").await], [51, 13]);
}

#[tokio::test]
async fn it_binds_exempt_accounts_and_any_number_of_new_ones() {
    let (meter, _clock) = meter(RELAY);
    assert_eq!(flood(&meter, "admin").await, 51);
    let (accounts, call) =
        (Vec::from_iter((0..300).map(|n| account(&n.to_string()))), Call::new("send"));
    let outcomes = join_all(accounts.iter().map(|account| meter.charge(account, &call))).await;
    assert_eq!(outcomes.iter().flatten().count(), 49);
}

#[tokio::test]
async fn its_refusal_says_whose_limit_it_is_and_spends_nothing() {
    let app = App::new(RELAY);
    flood(&app.meter, "alice").await;
    let refused = app.send(write("createRecord"), "{}").await;
    assert_eq!(refused.limited(), ("relay", 4_800));
    assert!(refused.refused(429, "RateLimitExceeded").contains("it is the host's"));
    assert_eq!(app.spent().await, (51, 0));

    let told = async |name| {
        let head = http::Request::get("/xrpc/_budget").header("x-account", name);
        app.send(head, "").await.json()["buckets"]["relay"].clone()
    };
    assert_eq!([&told("alice").await["remaining"], &told("admin").await["remaining"]], [0, 49]);
    assert_eq!(told("bob").await["shared"], true);
    app.clock.advance(ms(4_800));
    assert_eq!(
        app.send(request("POST", "/xrpc/com.atproto.repo.putRecord"), "{}").await.status,
        200
    );
}

#[tokio::test]
async fn a_refund_restores_the_accounts_share_and_a_reset_does_not() {
    let (meter, _clock) = meter(RELAY);
    for _ in 0..200 {
        meter.charge(&account("bot"), &Call::new("createRecord")).await.unwrap().refund().await;
    }
    assert_eq!(flood(&meter, "bot").await, 51);
    assert!(meter.reset(&account("bot")).await);
    assert_eq!(flood(&meter, "bot").await, 0);
}

#[tokio::test]
async fn a_shared_bucket_of_follows_never_holds_up_a_post() {
    let (meter, _clock) = meter(
        "buckets.follows = { shared = true, collections = ['a.b.follow'], per_hour = 1, burst = 100 }",
    );
    let passes = async |name, collection| {
        let call = Call::new("createRecord").with_collection(collection, 1);
        meter.charge(&account(name), &call).await.is_ok()
    };
    while passes("bot", "a.b.follow").await {}
    while passes("person", "a.b.follow").await {}
    assert!(passes("bot", "a.b.post").await);
}
