//! Servers and users that lack some commands.

use didbot_serve::write_meter::ManualClock;

use super::{alike::assert_traces_follow_model, charge, cluster::crowd, meter_on, ops_left};
use crate::{
    harness::redis::{REDIS, Redis, VALKEY},
    proxy::until,
};

/// A limit of each further kind, too wide to refuse anything here.
const WIDE_LIMITS: &str = "
    buckets.own = { per_day = 1, burst = 5_000 }
    buckets.host = { shared = true, unit = 'calls', per_hour = 100, burst = 100_000 }
    windows.daily = { unit = 'ops', limit = 5_000, period = '1d' }";

/// What the manual of release 0.1.0 told operators to allow.
const RELEASED_RIGHTS: &str = "+evalsha +script|load +cluster|slots +asking +select +time +mget +set \
                               +del +pexpireat +@sortedset";

/// Charges each account before and after `flush` has emptied the script cache of every node.
async fn assert_outlives_a_flush(nodes: &[Redis], flush: impl Fn(&Redis)) {
    let meter = meter_on(&nodes[0], "", &ManualClock::new());
    assert_eq!(crowd(&meter).await, 90);
    nodes.iter().for_each(flush);
    assert_eq!((crowd(&meter).await, ops_left(&meter, "7").await), (90, Some(998)));
}

#[tokio::test]
#[ignore = "needs redis-server"]
async fn the_rights_in_the_released_manual_are_enough() {
    let (single, cluster) = ([Redis::start()], Redis::cluster(REDIS));
    for nodes in [&single[..], &cluster] {
        for node in nodes {
            node.run::<()>(&format!("ACL SETUSER default -@all {RELEASED_RIGHTS} +script|flush"));
        }
        assert_outlives_a_flush(nodes, |node| node.run("SCRIPT FLUSH")).await;
        assert!(assert_traces_follow_model(&nodes[0], 10).await.len() > 5);

        let meter = meter_on(&nodes[0], WIDE_LIMITS, &ManualClock::new());
        drop(charge(&meter, "alice", 10).await.unwrap());
        charge(&meter, "alice", 5).await.unwrap().refund().await;
        assert_eq!(ops_left(&meter, "alice").await, Some(990));
    }
}

#[tokio::test]
#[ignore = "needs redis-server and valkey-server"]
async fn a_server_without_script_is_used_through_eval() {
    for (program, options) in [
        (REDIS, "--rename-command SCRIPT HIDDEN"),
        (VALKEY, "--rename-command SCRIPT HIDDEN"),
        (REDIS, "--rename-command SCRIPT HIDDEN --rename-command EVALSHA GONE"),
    ] {
        let nodes = [Redis::start_with(program, options)];
        assert_outlives_a_flush(&nodes, |node| node.run("HIDDEN FLUSH")).await;
    }
}

#[tokio::test]
#[ignore = "needs redis-server"]
async fn a_cluster_that_forbids_script_load_gets_the_source_only_when_it_lacks_it() {
    let nodes = Redis::cluster(REDIS);
    nodes.iter().for_each(|node| node.run("ACL SETUSER default -script|load"));
    assert_outlives_a_flush(&nodes, |node| node.run("SCRIPT FLUSH")).await;

    let meter = meter_on(&nodes[0], "", &ManualClock::new());
    assert_eq!(crowd(&meter).await, 90);
    nodes[0].run::<()>("CONFIG RESETSTAT");
    assert_eq!(crowd(&meter).await, 90);
    let stats: String = nodes[0].run("INFO commandstats");
    assert!(stats.contains("cmdstat_evalsha:") && !stats.contains("cmdstat_eval:"), "{stats}");
}

#[tokio::test]
#[ignore = "needs redis-server"]
async fn a_server_that_runs_no_scripts_is_down_until_it_does() {
    let redis = Redis::start();
    redis.run::<()>("ACL SETUSER default -@scripting");
    let meter = meter_on(&redis, "", &ManualClock::new());
    assert_eq!((crowd(&meter).await, meter.is_store_up()), (0, Some(false)));
    redis.run::<()>("ACL SETUSER default +eval");
    until("it is up", async || meter.is_store_up() == Some(true)).await;
    assert_eq!(crowd(&meter).await, 90);
}
