//! A store that fails, seen through `didbot-meter` under each `on_failure`.

use std::time::Duration;

use didbot_serve::write_meter::WriteMeter;
use serde_json::Value;
use tokio::time::Instant;

use super::{charge, ops_left, until_up};
use crate::{
    harness::{program::Program, redis::Redis},
    proxy::{CREATE, client, echo, in_front_of, post, status::health, until},
};

const TIMEOUT: Duration = Duration::from_secs(1);

/// Two proxies on one store. An account has 5 ops, and gets no more during a test.
struct Pair {
    proxies: [Program; 2],
    policy: &'static str,
}

impl Pair {
    async fn start(redis: &Redis, policy: &'static str) -> Self {
        let config = format!(
            "writes = {{ ops_per_hour = 1, ops_burst = 5 }}
             limits.max_batch_writes = 1
             store = {{ url = '{}', timeout = '{TIMEOUT:?}', on_failure = '{policy}' }}
             proxy.admin_listen = '127.0.0.1:0'",
            redis.url()
        );
        Self {
            proxies: [in_front_of(echo(), &config).await, in_front_of(echo(), &config).await],
            policy,
        }
    }

    /// The statuses of 20 writes, sent to each proxy in turn.
    async fn write(&self, name: &str) -> Vec<u16> {
        let (client, mut statuses) = (client(), Vec::new());
        for proxy in self.proxies.iter().cycle().take(20) {
            let request = post(proxy, CREATE, &format!("did:plc:{name}")).build().unwrap();
            let response = client.execute(request).await.unwrap();
            assert_eq!(response.headers().contains_key("retry-after"), response.status() != 200);
            statuses.push(response.status().as_u16());
        }
        statuses
    }

    async fn until_health(&self, status: &str, store: &str) {
        let is_expected = |told: Value| {
            [&told["status"], &told["store"], &told["mode"]] == [status, store, "enforce"]
        };
        for proxy in &self.proxies {
            until(store, async || is_expected(health(proxy).await)).await;
        }
    }

    async fn assert_shared(&self, name: &str) {
        self.until_health("ok", "up").await;
        assert_eq!(self.write(name).await, [[200; 5].as_slice(), &[429; 15]].concat());
    }

    async fn assert_down(&self) {
        let start = Instant::now();
        let expected = match self.policy {
            "local" => [[200; 10], [429; 10]].concat(),
            _ => vec![503; 20],
        };
        assert_eq!(self.write("during").await, expected);
        assert!(start.elapsed() < 10 * TIMEOUT, "most writes waited out the timeout");
        self.until_health("degraded", "down").await;

        let proxy = &self.proxies[0];
        // Memory refuses an account that is in debt to the store without asking it.
        let failed = failures(proxy).await;
        assert!((5..=10).contains(&failed), "{failed}");
        let read = client().get(format!("{}/xrpc/com.atproto.repo.getRecord", proxy.url));
        assert_eq!(
            (read.send().await.unwrap().status().as_u16(), failures(proxy).await),
            (200, failed)
        );
        until("it is logged", async || proxy.log().contains("the store is down")).await;
    }
}

pub async fn failures(proxy: &Program) -> u64 {
    let metrics = client().get(format!("{}/metrics", proxy.admin_url)).send().await.unwrap();
    let metrics = metrics.text().await.unwrap();
    let count = metrics.lines().find_map(|line| line.strip_prefix("didbot_store_failures_total "));
    count.unwrap().parse().unwrap()
}

async fn assert_rides_out(fail: fn(&mut Redis), mend: fn(&mut Redis)) {
    for policy in ["local", "refuse"] {
        let mut redis = Redis::start();
        let pair = Pair::start(&redis, policy).await;
        pair.assert_shared("before").await;
        redis.run::<()>("SAVE");
        fail(&mut redis);
        pair.assert_down().await;
        mend(&mut redis);
        pair.assert_shared("after").await;
        if policy == "local" {
            assert_eq!(pair.write("during").await, [429; 20]);
        }
        assert_eq!(pair.write("before").await, [429; 20]);
    }
}

#[tokio::test]
#[ignore = "needs redis-server"]
async fn writes_stay_metered_while_the_store_is_killed_and_restarted() {
    assert_rides_out(Redis::kill, Redis::restart).await;
}

#[tokio::test]
#[ignore = "needs redis-server"]
async fn writes_stay_metered_while_the_store_is_frozen() {
    assert_rides_out(|redis| redis.freeze(), |redis| redis.thaw()).await;
}

#[tokio::test]
#[ignore = "needs redis-server"]
async fn writes_stay_metered_while_the_store_is_out_of_memory() {
    assert_rides_out(
        |redis| redis.run("CONFIG SET maxmemory 1"),
        |redis| redis.run("CONFIG SET maxmemory 0"),
    )
    .await;
}

#[tokio::test]
#[ignore = "needs redis-server"]
async fn it_starts_while_the_store_is_down_and_shares_once_it_is_up() {
    for policy in ["local", "refuse"] {
        let mut redis = Redis::start();
        redis.kill();
        let pair = Pair::start(&redis, policy).await;
        // Neither proxy has a journal, so each takes the budget for spent.
        assert_eq!(pair.write("during").await, [if policy == "local" { 429 } else { 503 }; 20]);
        pair.until_health("degraded", "down").await;
        redis.restart();
        pair.assert_shared("after").await;
    }
}

#[tokio::test]
#[ignore = "needs redis-server"]
async fn flushed_scripts_fail_no_write() {
    for policy in ["local", "refuse"] {
        let redis = Redis::start();
        let pair = Pair::start(&redis, policy).await;
        pair.assert_shared("before").await;
        redis.run::<()>("SCRIPT FLUSH");
        pair.assert_shared("after").await;
        assert_eq!(failures(&pair.proxies[0]).await, 0);
    }
}

#[tokio::test]
#[ignore = "needs redis-server"]
async fn a_charge_that_timed_out_is_not_sent_again_and_memory_lets_go_afterwards() {
    let (redis, clock) = (Redis::start(), didbot_serve::write_meter::ManualClock::new());
    let config = format!("store = {{ url = '{}', timeout = '{TIMEOUT:?}' }}", redis.url());
    let meter = WriteMeter::builder(&config.parse().unwrap()).clock(clock.clone()).build().unwrap();
    until_up(&meter).await;
    redis.freeze();
    // Memory admitted it, so memory takes the refund.
    charge(&meter, "alice", 100).await.unwrap().refund().await;
    assert_eq!((ops_left(&meter, "alice").await, meter.accounts_tracked()), (Some(1_000), 1));
    redis.thaw();
    until_up(&meter).await;
    assert_eq!(ops_left(&meter, "alice").await, Some(900));

    clock.advance(Duration::from_secs(100));
    for _ in 0..300 {
        drop(charge(&meter, "bob", 1).await.unwrap());
    }
    assert_eq!(meter.accounts_tracked(), 1);
}
