//! A shared bucket, whose key is in another slot than any account's.

use didbot_serve::write_meter::{ManualClock, RefusalKind};
use futures_util::future::join_all;

use super::{charge, meter_on, ops_left, until_up};
use crate::harness::redis::{REDIS, Redis};

const HOST: &str = "buckets.host = { shared = true, unit = 'calls', per_hour = 10, burst = 100 }";
const KEY: &str = "didbot:v1:{shared}";

/// The script calls that `nodes` ran during `work`.
pub async fn round_trips(nodes: &[Redis], work: impl Future) -> u32 {
    nodes.iter().for_each(|node| node.run("CONFIG RESETSTAT"));
    work.await;
    let calls = |node: &Redis| {
        let stats: String = node.run("INFO commandstats");
        stats.split_once("cmdstat_evalsha:calls=")?.1.split_once(',')?.0.parse::<u32>().ok()
    };
    nodes.iter().filter_map(calls).sum()
}

#[tokio::test]
#[ignore = "needs redis-server"]
async fn racing_accounts_get_one_burst_and_those_refused_spend_nothing() {
    let (single, cluster, clock) = (Redis::start(), Redis::cluster(REDIS), ManualClock::new());
    for redis in [&single, &cluster[0]] {
        let meters = [(); 2].map(|()| meter_on(redis, HOST, &clock));
        let names = Vec::from_iter((0..300).map(|n| n.to_string()));
        let calls =
            names.iter().zip(meters.iter().cycle()).map(|(name, meter)| charge(meter, name, 7));
        let outcomes = join_all(calls).await;
        assert_eq!(outcomes.iter().flatten().count(), 100);
        for (name, outcome) in names.iter().zip(outcomes) {
            assert_eq!(ops_left(&meters[0], name).await, Some(outcome.map_or(1_000, |_| 993)));
        }
    }
}

#[tokio::test]
#[ignore = "needs redis-server"]
async fn it_takes_more_round_trips_only_on_a_cluster() {
    let (single, cluster) = ([Redis::start()], Redis::cluster(REDIS));
    for (nodes, expected) in [(&single[..], [1, 1, 1, 2]), (&cluster, [2, 2, 3, 4])] {
        let meter = meter_on(&nodes[0], HOST, &ManualClock::new());
        until_up(&meter).await;
        while charge(&meter, "heavy", 1).await.is_ok() {}
        let assert_refused_by = async |name, ops, limit| {
            assert_eq!(
                charge(&meter, name, ops).await.err().as_ref().and_then(|refusal| refusal.limit()),
                limit
            );
        };
        let refund = async { charge(&meter, "bob", 1).await.unwrap().refund().await };
        let trips = [
            round_trips(nodes, assert_refused_by("alice", 1_000, None)).await,
            round_trips(nodes, assert_refused_by("alice", 1, Some("ops"))).await,
            round_trips(nodes, assert_refused_by("heavy", 1, Some("host"))).await,
            round_trips(nodes, refund).await,
        ];
        assert_eq!(trips, expected);
    }
}

#[tokio::test]
#[ignore = "needs redis-server"]
async fn while_its_node_is_down_a_call_fails_and_its_account_keeps_its_budget() {
    let (mut nodes, clock) = (Redis::cluster(REDIS), ManualClock::new());
    let slot: usize = nodes[0].run(&format!("CLUSTER KEYSLOT {KEY}"));
    nodes.swap(0, [5_461, 10_923].partition_point(|&first| first <= slot));
    let [sharing, plain] = [HOST, ""].map(|config| meter_on(&nodes[1], config, &clock));
    until_up(&sharing).await;
    nodes[0].kill();

    let mut left = Vec::new();
    for name in (0..12).map(|n| n.to_string()) {
        let refusal = charge(&sharing, &name, 7).await.unwrap_err();
        assert_eq!(refusal.kind(), RefusalKind::ServiceUnavailable);
        left.extend(ops_left(&plain, &name).await);
    }
    assert!(left.len() > 3 && left.iter().all(|ops| *ops == 1_000), "{left:?}");
}
