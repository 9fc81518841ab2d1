//! Callers with no account, of whom the store remembers only so many.

use std::net::{IpAddr, Ipv4Addr};

use didbot_serve::write_meter::{Account, Call, ManualClock, Outcome, WriteMeter};

use super::meter_on;
use crate::harness::{
    app::ms,
    redis::{REDIS, Redis},
};

const CONFIG: &str = "addresses.max = 20
    routes.login = {}
    routes.search = {}
    windows.failed = { routes = ['login'], limit = 3, period = '1m', counts = 'failures' }
    buckets.host = { routes = ['login'], shared = true, per_hour = 10, burst = 10_000 }";

fn address(number: u32) -> Account {
    Account::from_address(IpAddr::V4(Ipv4Addr::from(0xcb00_7100 + number)))
}

/// Fails to log in until it is refused, and gives the count.
async fn failures(meter: &WriteMeter, number: u32) -> usize {
    let mut count = 0;
    while let Ok(permit) = meter.charge(&address(number), &Call::new("login")).await {
        permit.finish(Outcome::Failure).await;
        count += 1;
    }
    count
}

#[tokio::test]
#[ignore = "needs redis-server"]
async fn past_the_most_addresses_new_ones_share_a_budget_and_nobody_is_freed() {
    let (single, cluster) = ([Redis::start()], Redis::cluster(REDIS));
    for nodes in [&single[..], &cluster] {
        let clock = ManualClock::new();
        let meters = [(); 2].map(|()| meter_on(&nodes[0], CONFIG, &clock));
        // This one's key starts as a string.
        drop(meters[0].charge(&address(0), &Call::new("search")).await.unwrap());
        for number in 0..200 {
            let expected = if number <= 20 { 3 } else { 0 };
            assert_eq!(failures(&meters[number as usize % 2], number).await, expected, "{number}");
        }
        assert_eq!(failures(&meters[1], 0).await, 0);

        // There are also their list, the budget of all others, and the shared bucket.
        let keys = Vec::from_iter(nodes.iter().flat_map(|node| node.run::<Vec<String>>("KEYS *")));
        assert_eq!(keys.len(), 20 + 3);
        assert!(keys.iter().all(|key| !key.contains('.')), "{keys:?}");

        clock.advance(ms(60_000));
        for number in 300..320 {
            assert_eq!(failures(&meters[0], number).await, 3);
        }
    }
}

#[tokio::test]
#[ignore = "needs redis-server"]
async fn the_list_of_addresses_drops_those_that_are_idle_and_expires() {
    const LIST: &str = "didbot:v1:{addresses}";
    let (redis, clock) = (Redis::start(), ManualClock::new());
    let meter = meter_on(&redis, CONFIG, &clock);
    for number in 0..100 {
        drop(meter.charge(&address(number), &Call::new("search")).await.unwrap());
        clock.advance(ms(250));
    }
    assert_eq!(redis.run::<usize>(&format!("ZCARD {LIST}")), 4);
    assert!(redis.run::<i64>(&format!("PTTL {LIST}")) > 0);
}
