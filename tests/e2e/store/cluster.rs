//! A cluster of three primaries.

use didbot_serve::write_meter::{Call, ManualClock, WriteMeter};
use futures_util::future::join_all;
use sha2::{Digest, Sha256};

use super::{alike::assert_traces_follow_model, charge, keys::ALICE, meter_on, ops_left, until_up};
use crate::{
    harness::{
        app::account,
        redis::{REDIS, Redis, VALKEY},
    },
    proxy::until,
};

/// The nodes, with the one that has alice's slot first, and that slot.
fn around_alice(program: &str) -> ([Redis; 3], usize) {
    let mut nodes = Redis::cluster(program);
    let slot: usize = nodes[0].run(&format!("CLUSTER KEYSLOT {ALICE}"));
    nodes.swap(0, [5_461, 10_923].partition_point(|&first| first <= slot));
    (nodes, slot)
}

/// How many of 90 accounts are admitted an op, all at once.
pub async fn crowd(meter: &WriteMeter) -> usize {
    let names = Vec::from_iter((0..90).map(|n| n.to_string()));
    join_all(names.iter().map(|name| charge(meter, name, 1))).await.iter().flatten().count()
}

#[tokio::test]
#[ignore = "needs redis-server"]
async fn a_cluster_decides_as_the_model_does_and_uses_every_node() {
    let nodes = Redis::cluster(REDIS);
    let meter = meter_on(&nodes[0], "", &ManualClock::new());
    assert_eq!(crowd(&meter).await, 90);
    for node in &nodes {
        assert!(node.run::<usize>("DBSIZE") > 15);
        node.run::<()>("SCRIPT FLUSH");
    }
    assert_eq!((crowd(&meter).await, ops_left(&meter, "7").await), (90, Some(998)));
    let refused_by = assert_traces_follow_model(&nodes[1], 40).await;
    assert!(refused_by.contains("channel") && refused_by.contains("relay"), "{refused_by:?}");
}

#[tokio::test]
#[ignore = "needs redis-server and valkey-server"]
async fn every_charge_counts_once_while_its_slot_moves() {
    for program in [REDIS, VALKEY] {
        let ([from, to, other], slot) = around_alice(program);
        let [from_id, to_id] = [&from, &to].map(|node| node.run::<String>("CLUSTER MYID"));
        let config = "windows.puts = { limit = 250, routes = ['putRecord'] }";
        let meter = meter_on(&other, config, &ManualClock::new());
        let (alice, put) = (account("alice"), Call::new("putRecord"));
        let steps = [
            (&to, format!("CLUSTER SETSLOT {slot} IMPORTING {from_id}")),
            (&from, format!("CLUSTER SETSLOT {slot} MIGRATING {to_id}")),
            (&from, format!("MIGRATE 127.0.0.1 {} {ALICE} 0 20000", to.port)),
            (&to, format!("CLUSTER SETSLOT {slot} NODE {to_id}")),
            (&from, format!("CLUSTER SETSLOT {slot} NODE {to_id}")),
        ];
        for (node, step) in steps {
            // The step comes while the first 25 are on their way.
            let puts = || join_all((0..25).map(|_| meter.charge(&alice, &put)));
            let (during, ()) = tokio::join!(biased; puts(), async { node.run(&step) });
            assert!(during.iter().chain(&puts().await).all(Result::is_ok), "{program}: {step}");
        }
        assert_eq!(meter.charge(&alice, &put).await.unwrap_err().limit(), Some("puts"));
        assert_eq!(ops_left(&meter, "alice").await, Some(750));
        assert_eq!([&from, &to].map(|node| node.run::<usize>("DBSIZE")), [0, 1]);
    }
}

#[tokio::test]
#[ignore = "needs redis-server"]
async fn a_key_that_is_rewritten_while_its_slot_moves_is_not_lost() {
    let ([from, to, _other], slot) = around_alice(REDIS);
    let to_id: String = to.run("CLUSTER MYID");
    let set_slot = |to: &str| from.run::<()>(&format!("CLUSTER SETSLOT {slot} {to}"));
    let config = "windows.puts = { limit = 5, routes = ['putRecord'] }";
    let meter = meter_on(&from, config, &ManualClock::new());
    let (alice, put) = (account("alice"), Call::new("putRecord"));
    drop(charge(&meter, "alice", 900).await.unwrap());

    // A first window would replace the string with a set.
    set_slot(&format!("MIGRATING {to_id}"));
    assert!(meter.charge(&alice, &put).await.is_err());
    assert_eq!(ops_left(&meter, "alice").await, Some(100));
    assert_eq!(from.run::<usize>("DBSIZE"), 1);

    // After this refund, the state is all that the set holds.
    set_slot("STABLE");
    meter.charge(&alice, &put).await.unwrap().refund().await;
    let left = ops_left(&meter, "alice").await.unwrap();
    set_slot(&format!("MIGRATING {to_id}"));
    drop(charge(&meter, "alice", 1).await.unwrap());
    assert_eq!(ops_left(&meter, "alice").await, Some(left - 1));
}

#[tokio::test]
#[ignore = "needs redis-server"]
async fn any_node_that_is_full_counts_as_down() {
    let nodes = Redis::cluster(REDIS);
    let meter = meter_on(&nodes[0], "", &ManualClock::new());
    for node in &nodes {
        until_up(&meter).await;
        node.run::<()>("CONFIG SET maxmemory 1");
        until("it is down", async || meter.is_store_up() == Some(false)).await;
        node.run::<()>("CONFIG SET maxmemory 0");
    }
}

#[tokio::test]
#[ignore = "needs redis-server"]
async fn a_dead_node_fails_only_its_own_accounts_until_its_replica_takes_over() {
    let ([mut primary, second, third], _) = around_alice(REDIS);
    let (replica, id) = (Redis::cluster_node(REDIS), primary.run::<String>("CLUSTER MYID"));
    [&primary, &second, &third].into_iter().for_each(|node| replica.meet(node));
    replica.wait_for("CLUSTER INFO", "cluster_slots_assigned:16384");
    replica.wait_for(&format!("CLUSTER REPLICATE {id}"), "OK");
    replica.wait_for("INFO replication", "master_link_status:up");

    // The node that dies is the one that the URL names.
    let meter = meter_on(&primary, "", &ManualClock::new());
    drop(charge(&meter, "alice", 100).await.unwrap());
    assert_eq!(crowd(&meter).await, 90);
    let keys: usize = primary.run("DBSIZE");
    until("it is copied", async || replica.run::<usize>("DBSIZE") == keys).await;

    primary.kill();
    assert_eq!(crowd(&meter).await, 90 - (keys - 1));
    assert_eq!(ops_left(&meter, "alice").await, None);
    assert_eq!(meter.is_store_up(), Some(false));

    replica.run::<()>("CLUSTER FAILOVER TAKEOVER");
    until_up(&meter).await;
    assert_eq!((crowd(&meter).await, ops_left(&meter, "alice").await), (90, Some(900)));
}

#[tokio::test]
#[ignore = "needs redis-server"]
async fn a_cluster_of_one_shard_finds_its_promoted_replica() {
    let mut nodes = [(); 2].map(|()| Redis::cluster_node(REDIS));
    Redis::join(&nodes, &[0..=16_383]);
    let [primary, replica] = &mut nodes;
    let meter = meter_on(primary, "", &ManualClock::new());
    until_up(&meter).await;

    // The replica is added while the meter runs.
    let [id, replica_id] = [&primary, &replica].map(|node| node.run::<String>("CLUSTER MYID"));
    replica.wait_for(&format!("CLUSTER REPLICATE {id}"), "OK");
    replica.wait_for("INFO replication", "master_link_status:up");
    drop(charge(&meter, "alice", 100).await.unwrap());
    until("it is copied", async || replica.run::<usize>("DBSIZE") == 1).await;
    let slots = || format!("{:?}", primary.run::<redis::Value>("CLUSTER SLOTS"));
    until("it is listed", async || slots().contains(&replica_id)).await;
    primary.run::<()>("CONFIG RESETSTAT");
    primary.wait_for("INFO commandstats", "cluster|slots");

    primary.kill();
    until("it is down", async || meter.is_store_up() == Some(false)).await;
    replica.run::<()>("CLUSTER FAILOVER TAKEOVER");
    until_up(&meter).await;
    assert_eq!(ops_left(&meter, "alice").await, Some(900));
}

#[tokio::test]
#[ignore = "needs redis-server"]
async fn unassigned_slots_fail_only_their_own_accounts_until_a_node_takes_them() {
    // There are gaps before, between and after these. The third node has no slots.
    let (nodes, assigned) =
        ([(); 3].map(|()| Redis::cluster_node(REDIS)), [2_000..=5_000, 7_000..=12_000]);
    Redis::join(&nodes, &assigned);
    let is_served = |name: &u8| {
        let digest = Sha256::digest(name.to_string());
        let tag = u128::from_be_bytes(*digest.first_chunk().unwrap());
        let slot = nodes[0].run(&format!("CLUSTER KEYSLOT {tag:032x}"));
        assigned.iter().any(|range| range.contains(&slot))
    };
    let served = (0..90).filter(is_served).count();
    assert!((30..60).contains(&served));

    let meters = nodes.each_ref().map(|node| meter_on(node, "", &ManualClock::new()));
    for meter in &meters {
        assert_eq!(crowd(meter).await, served);
        assert_eq!((crowd(meter).await, meter.is_store_up()), (served, Some(true)));
    }

    nodes[2].run::<()>("CLUSTER ADDSLOTSRANGE 0 1999 5001 6999 12001 16383");
    nodes.iter().for_each(|node| node.wait_for("CLUSTER INFO", "cluster_slots_assigned:16384"));
    for meter in &meters {
        assert_eq!(crowd(meter).await, 90);
    }
}
