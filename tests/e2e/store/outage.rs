//! One process keeps the bound while its store is down, and the store is charged afterwards.

use std::time::Duration;

use didbot_serve::write_meter::{Call, Config, ManualClock, RefusalKind, Spent, WriteMeter};
use futures_util::future::join_all;

use super::{charge, meter_on, ops_left, until_up};
use crate::{
    harness::{
        app::account,
        redis::{REDIS, Redis},
    },
    proxy::until,
};

const RELAY: &str =
    "buckets.relay = { shared = true, unit = 'calls', per_hour = 750, burst = 300 }\n";
const PUTS: &str = "windows.puts = { limit = 5, period = '1h', routes = ['putRecord'] }\n";

fn seconds(seconds: u64) -> Duration {
    Duration::from_secs(seconds)
}

/// A store that the meter can lose and find again at once, and that keeps its data meanwhile.
struct Store {
    redis: Redis,
    clock: ManualClock,
    limits: String,
}

impl Store {
    fn start(limits: &str) -> Self {
        Self { redis: Redis::start(), clock: ManualClock::new(), limits: limits.into() }
    }

    fn config(&self, more: &str) -> Config {
        let store = format!("store = {{ url = '{}', timeout = '20s' }}", self.redis.url());
        format!("{}{more}\n{store}", self.limits).parse().unwrap()
    }

    /// A meter that falls back on its memory.
    fn meter(&self) -> WriteMeter {
        WriteMeter::builder(&self.config("")).clock(self.clock.clone()).build().unwrap()
    }

    fn stop(&mut self) {
        self.redis.run::<()>("SAVE");
        self.redis.kill();
    }

    /// Waits until the store itself has so much left of one of an account's limits.
    async fn until_left(&self, name: &str, limit: &str, expected: u64) {
        let meter = meter_on(&self.redis, &self.limits, &self.clock);
        let left = async || match limit {
            "ops" => ops_left(&meter, name).await,
            _ => {
                let budget = meter.budget(&account(name)).await;
                budget.named_limits().find(|named| named.name() == limit)?.remaining()
            }
        };
        let what = format!("{name} has {expected} of {limit}");
        until(&what, async || left().await == Some(expected)).await;
    }
}

/// How many of `count` calls at once are admitted.
async fn admitted(meter: &WriteMeter, name: &str, route: &str, count: usize) -> usize {
    let (account, call) = (account(name), Call::new(route));
    join_all((0..count).map(|_| meter.charge(&account, &call))).await.iter().flatten().count()
}

#[tokio::test]
#[ignore = "needs redis-server"]
async fn memory_goes_on_from_the_store_across_a_reload_and_the_store_from_memory() {
    let mut store = Store::start(PUTS);
    let meter = store.meter();
    drop(charge(&meter, "alice", 597).await.unwrap());
    assert_eq!(admitted(&meter, "alice", "putRecord", 3).await, 3);

    store.stop();
    assert_eq!(admitted(&meter, "alice", "putRecord", 9).await, 2);
    assert_eq!(admitted(&meter, "alice", "send", 100).await, 100);
    meter.reload(&store.config("buckets.added = { per_hour = 1, burst = 5_000 }")).unwrap();
    assert_eq!(admitted(&meter, "alice", "send", 1_000).await, 298);
    store.clock.advance(seconds(30));

    store.redis.restart();
    until_up(&meter).await;
    assert_eq!(admitted(&meter, "alice", "send", 1_000).await, 30);
    store.until_left("alice", "ops", 0).await;
    store.until_left("alice", "puts", 0).await;
    store.clock.advance(seconds(7));
    store.until_left("alice", "ops", 7).await;
}

#[tokio::test]
#[ignore = "needs redis-server"]
async fn memory_knows_what_other_processes_had_spent_when_it_last_heard() {
    let mut store = Store::start(&format!("{RELAY}{PUTS}"));
    let (meter, other) = (store.meter(), store.meter());
    drop(charge(&other, "alice", 900).await.unwrap());
    assert_eq!(admitted(&other, "bob", "putRecord", 4).await, 4);
    assert_eq!(admitted(&other, "bot", "send", 300).await, 145);
    assert_eq!(ops_left(&meter, "alice").await, Some(100));
    assert_eq!(admitted(&meter, "bob", "putRecord", 1).await, 1);
    assert_eq!(admitted(&meter, "bot", "send", 1).await, 0);

    store.stop();
    assert_eq!(charge(&meter, "alice", 101).await.unwrap_err().limit(), Some("ops"));
    assert_eq!(admitted(&meter, "bob", "putRecord", 1).await, 0);
    assert_eq!(admitted(&meter, "bot", "send", 1).await, 0);
    assert_eq!(admitted(&meter, "person", "send", 10).await, 10);
}

#[tokio::test]
#[ignore = "needs redis-server"]
async fn what_each_replica_admitted_adds_up_less_refunds_and_what_has_refilled() {
    let mut store = Store::start(RELAY);
    let meters = [store.meter(), store.meter()];
    for meter in &meters {
        assert_eq!(ops_left(meter, "alice").await, Some(1_000));
    }
    let unsettled = charge(&meters[0], "carol", 10).await.unwrap();

    store.stop();
    for _ in 0..3 {
        drop(charge(&meters[0], "steady", 1_000).await.unwrap());
        store.clock.advance(seconds(1_000));
    }
    unsettled.settle(Spent::ops(60)).await;
    for meter in &meters {
        drop(charge(meter, "alice", 300).await.unwrap());
        charge(meter, "alice", 200).await.unwrap().refund().await;
    }
    drop(charge(&meters[0], "steady", 5).await.unwrap());

    store.redis.restart();
    store.until_left("alice", "ops", 400).await;
    store.until_left("steady", "ops", 995).await;
    store.until_left("carol", "ops", 950).await;
    store.until_left("new", "relay", 297).await;
}

#[tokio::test]
#[ignore = "needs redis-server"]
async fn a_process_that_starts_during_an_outage_takes_every_limit_for_spent() {
    let mut store = Store::start(PUTS);
    store.stop();
    let meter = store.meter();
    assert_eq!(charge(&meter, "alice", 1).await.unwrap_err().wait(), Some(seconds(1)));
    store.clock.advance(seconds(10));
    assert_eq!(ops_left(&meter, "bob").await, Some(10));
    let put = meter.charge(&account("alice"), &Call::new("putRecord")).await;
    assert_eq!(put.unwrap_err().kind(), RefusalKind::ServiceUnavailable);
    assert_eq!(admitted(&meter, "alice", "send", 100).await, 10);

    store.redis.restart();
    store.until_left("alice", "ops", 990).await;
    assert_eq!(admitted(&meter, "alice", "putRecord", 1).await, 1);
    store.stop();
    assert_eq!(admitted(&meter, "alice", "send", 1_000).await, 989);
}

#[tokio::test]
#[ignore = "needs redis-server"]
async fn restored_calls_count_during_an_outage_and_only_once_in_the_store() {
    let mut store = Store::start(RELAY);
    drop(charge(&store.meter(), "alice", 600).await.unwrap());
    store.stop();

    // The last process had admitted 100 more in its memory.
    let meter = store.meter();
    for ops in [600, 100] {
        drop(meter.restore(&account("alice"), &Call::new("import").with_ops(ops)));
    }
    assert_eq!(charge(&meter, "alice", 301).await.unwrap_err().limit(), Some("ops"));
    drop(charge(&meter, "alice", 50).await.unwrap());
    drop(charge(&meter, "bob", 1_000).await.unwrap());

    store.redis.restart();
    store.until_left("alice", "ops", 250).await;
    store.until_left("bob", "ops", 0).await;
    store.until_left("new", "relay", 296).await;
}

#[tokio::test]
#[ignore = "needs redis-server"]
async fn the_store_has_the_last_word_while_nothing_is_owed() {
    let store = Store::start("");
    let (meter, other) = (store.meter(), store.meter());
    drop(charge(&meter, "alice", 1_000).await.unwrap());
    assert!(other.reset(&account("alice")).await);
    assert_eq!(admitted(&meter, "alice", "send", 1_001).await, 1_000);
}

#[tokio::test(flavor = "multi_thread")]
#[ignore = "needs redis-server"]
async fn the_bound_holds_under_load_while_the_store_freezes_and_its_connections_break() {
    const CALLERS: usize = 24;
    let (single, cluster) = ([Redis::start()], Redis::cluster(REDIS));
    for nodes in [&single[..], &cluster] {
        let config = format!(
            "writes.ops_burst = 200
             buckets.relay = {{ shared = true, routes = ['putRecord'], per_hour = 1, burst = 200 }}
             store = {{ url = '{}', timeout = '300ms' }}",
            nodes[0].url()
        );
        let meter = WriteMeter::builder(&config.parse().unwrap()).clock(ManualClock::new());
        let meter = meter.build().unwrap();
        let (mut own, mut shared) = (0, 0);
        for round in 0..12 {
            if round % 3 == 0 {
                nodes.iter().for_each(Redis::thaw);
                until_up(&meter).await;
            }
            let calls = (0..CALLERS).map(|caller| {
                let (meter, name) = (meter.clone(), format!("{round}-{caller}"));
                tokio::spawn(async move {
                    let own = admitted(&meter, "alice", "send", 2);
                    tokio::join!(own, admitted(&meter, &name, "putRecord", 2))
                })
            });
            let calls = Vec::from_iter(calls);
            for node in nodes {
                match round % 3 {
                    0 => node.run::<()>("CLIENT KILL TYPE normal"),
                    _ => node.freeze(),
                }
            }
            for (more_own, more_shared) in join_all(calls).await.into_iter().flatten() {
                (own, shared) = (own + more_own, shared + more_shared);
            }
        }
        // A call that got no answer may count twice, so some of each burst can go unused.
        assert!((100..=200).contains(&own) && (100..=200).contains(&shared), "{own}, {shared}");
    }
}
