//! Delays of our own making, for which a healthy store must not be taken for down.

use std::{cell::Cell, time::Duration};

use didbot_serve::write_meter::{Call, ManualClock, WriteMeter};
use futures_util::future::join_all;
use tokio::time::sleep;

use super::{
    charge, failures::failures, ops_left, replicas::far_away, shared_bucket::round_trips, until_up,
};
use crate::{
    harness::{
        app::{account, ms},
        redis::{REDIS, Redis},
    },
    proxy::{ALICE, CREATE, echo, in_front_of, post, until},
};

#[tokio::test]
#[ignore = "needs redis-server"]
async fn a_flood_that_outlasts_the_timeout_gets_one_burst_and_holds_up_no_neighbour() {
    flood("").await;
}

#[tokio::test]
#[ignore = "needs redis-server"]
async fn a_flood_that_its_calls_limit_refuses_holds_up_no_neighbour() {
    flood("calls.per_second = 100").await;
}

/// One account sends many writes and many budget requests at once.
async fn flood(limits: &str) {
    const CALLS: usize = 1_000;
    let redis = Redis::start();
    // At this distance, the flood's answers take longer than the timeout to come.
    let config = format!(
        "writes.ops_burst = 100
         limits.max_batch_writes = 1
         {limits}
         store = {{ url = 'redis://127.0.0.1:{}', timeout = '1s', on_failure = 'refuse' }}",
        far_away(&redis, ms(25)).await
    );
    let meter = WriteMeter::builder(&config.parse().unwrap()).clock(ManualClock::new());
    let (meter, answered) = (meter.build().unwrap(), Cell::new(0));
    until_up(&meter).await;

    let write = async || {
        let outcome = charge(&meter, "flood", 1).await;
        assert!(
            outcome.as_ref().err().is_none_or(|refusal| refusal.limit().is_some()),
            "the store failed"
        );
        answered.set(answered.get() + 1);
        outcome.is_ok()
    };
    let writes = join_all((0..CALLS).map(|_| write()));
    let budgets = join_all((0..CALLS).map(|_| ops_left(&meter, "flood")));
    let neighbour = async {
        until("the flood is under way", async || answered.get() > 0).await;
        drop(charge(&meter, "neighbour", 1).await.unwrap());
        answered.get()
    };
    let (writes, _, answered_first) = tokio::join!(writes, budgets, neighbour);

    assert_eq!(writes.iter().filter(|&&is_admitted| is_admitted).count(), 100);
    assert!(answered_first < CALLS / 2, "the neighbour waited for {answered_first} writes");
}

#[tokio::test]
#[ignore = "needs redis-server"]
async fn calls_of_great_weight_go_in_batches_that_the_store_can_answer_in_time() {
    let redis = [Redis::start()];
    let config = format!(
        "windows.credits = {{ limit = 1_000, routes = ['putRecord'], weights.putRecord = 1_000 }}
         store = {{ url = '{}', timeout = '2s' }}",
        redis[0].url()
    );
    let meter = WriteMeter::builder(&config.parse().unwrap()).clock(ManualClock::new());
    let (meter, call) = (meter.build().unwrap(), Call::new("putRecord"));
    until_up(&meter).await;

    let accounts = Vec::from_iter((0..1_200).map(|n| account(&(n % 20).to_string())));
    let calls = async {
        let outcomes = join_all(accounts.iter().map(|account| meter.charge(account, &call))).await;
        assert_eq!(outcomes.iter().flatten().count(), 20);
    };
    // Each can take the server 4 ms, so an eighth of the timeout has room for 60.
    let batches = round_trips(&redis, calls).await;
    assert!(batches >= 20, "{batches}");
}

#[tokio::test]
#[ignore = "needs redis-server"]
async fn a_proxy_that_was_paused_past_the_timeout_hands_out_no_new_burst() {
    const TIMEOUT: Duration = Duration::from_secs(2);
    // This server also closes the connection during the pause, as it is idle.
    let redis = Redis::start_with(REDIS, "--timeout 1");
    let config = format!(
        "writes = {{ ops_per_hour = 1, ops_burst = 1 }}
         limits.max_batch_writes = 1
         store = {{ url = '{}', timeout = '{TIMEOUT:?}' }}
         proxy.admin_listen = '127.0.0.1:0'",
        redis.url()
    );
    let proxy = in_front_of(echo(), &config).await;
    let write = async || post(&proxy, CREATE, ALICE).send().await.unwrap().status().as_u16();
    assert_eq!(write().await, 200);

    // The store holds its answer to one write until the proxy has stopped. Another write arrives
    // during the pause.
    redis.freeze();
    let pause = async {
        sleep(ms(300)).await;
        proxy.process.freeze();
        redis.thaw();
        let resume = async {
            sleep(TIMEOUT).await;
            redis.wait_for("INFO clients", "connected_clients:1\r");
            proxy.process.thaw();
        };
        tokio::join!(write(), resume).0
    };
    assert_eq!(tokio::join!(write(), pause), (429, 429));
    assert_eq!((write().await, failures(&proxy).await), (429, 0));
    assert!(!proxy.log().contains("the store is down"), "{}", proxy.log());
}
