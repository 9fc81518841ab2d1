//! The programs of release 0.1.0 beside today's.

use futures_util::future::join_all;
use serde_json::Value;

use super::section;
use crate::{
    harness::{
        app::batch,
        program::{Program, access_token},
        redis::{REDIS, Redis},
        released,
    },
    proxy::{APPLY, CREATE, client, echo, json_of, stand_in},
};

const PUT: &str = "/xrpc/com.atproto.repo.putRecord";

/// Nothing refills during a test.
const CONFIG: &str =
    "writes = { ops_per_hour = 1, ops_burst = 60, bytes_per_hour = 1, bytes_burst = 10_000 }
    limits = { max_batch_writes = 10, max_body_bytes = 1_000, max_blob_bytes = 1_000 }
    windows.puts = { limit = 25, period = '1h', routes = ['putRecord'] }";

/// Limits that the released proxy does not know, and that are too wide to refuse anything here.
pub const NEWER_LIMITS: &str = "
    buckets.own = { per_day = 1, burst = 5_000 }
    buckets.host = { shared = true, unit = 'calls', per_hour = 100, burst = 100_000 }
    windows.daily = { unit = 'ops', limit = 5_000, period = '1d' }";

/// A released proxy and a new one, on one store. The new one also has `limits`.
async fn old_and_new(redis: &Redis, limits: &str) -> [Program; 2] {
    let (store, upstream) = (section(redis), stand_in(echo()).await);
    [(released("didbot-meter"), ""), (Program::command(), limits)].map(|(command, limits)| {
        Program::serve_with(command, &format!("{CONFIG}{limits}{store}"), &upstream)
    })
}

/// Sends `count` writes at once, to each of `proxies` in turn, and gives how many were admitted.
async fn admitted(proxies: &[Program], did: &str, path: &str, body: &str, count: usize) -> usize {
    let (client, token) = (client(), access_token(did));
    let write = async |proxy: &Program| {
        let request = client.post(format!("{}{path}", proxy.url)).bearer_auth(&token);
        let status = request.body(body.to_owned()).send().await.unwrap().status();
        assert!(status == 200 || status == 429, "{status}: {}", proxy.log());
        usize::from(status == 200)
    };
    join_all(proxies.iter().cycle().take(count).map(write)).await.iter().sum()
}

/// The ops and the bytes that the account has left, as `proxy` tells it.
async fn remaining(proxy: &Program, did: &str) -> [Value; 2] {
    let request = client().get(format!("{}/xrpc/_budget", proxy.url));
    let (_, budget) = json_of(request.bearer_auth(access_token(did))).await;
    ["ops", "bytes"].map(|bucket| budget[bucket]["remaining"].clone())
}

#[tokio::test]
#[ignore = "needs redis-server and the released programs"]
async fn a_released_proxy_and_a_new_one_admit_one_budget() {
    let (single, cluster) = (Redis::start(), Redis::cluster(REDIS));
    for (redis, limits) in [(&single, ""), (&single, NEWER_LIMITS), (&cluster[0], NEWER_LIMITS)] {
        redis.run::<()>("FLUSHALL");
        let proxies = old_and_new(redis, limits).await;
        let large = "x".repeat(400);
        assert_eq!(admitted(&proxies, "did:plc:ops", CREATE, "", 100).await, 60);
        assert_eq!(admitted(&proxies, "did:plc:batches", APPLY, &batch(7), 12).await, 8);
        assert_eq!(admitted(&proxies, "did:plc:bytes", CREATE, &large, 40).await, 25);
        assert_eq!(admitted(&proxies, "did:plc:window", PUT, "", 40).await, 25);
        assert_eq!(admitted(&proxies, "did:plc:window", CREATE, "", 50).await, 35);
    }
}

#[tokio::test]
#[ignore = "needs redis-server and the released programs"]
async fn either_release_goes_on_from_what_the_other_stored() {
    let redis = Redis::start();
    let proxies = old_and_new(&redis, "").await;
    let (old, new) = proxies.split_at(1);
    for (did, first, second) in [("did:plc:upgraded", old, new), ("did:plc:rolledback", new, old)] {
        assert_eq!(admitted(first, did, CREATE, "0123456789", 5).await, 5);
        assert_eq!(remaining(&second[0], did).await, [55, 9_950]);
        assert_eq!(admitted(first, did, PUT, "0123456789", 15).await, 15);
        assert_eq!(admitted(second, did, PUT, "0123456789", 15).await, 10);
        assert_eq!(admitted(first, did, PUT, "0123456789", 1).await, 0);
        for proxy in &proxies {
            assert_eq!(remaining(proxy, did).await, [30, 9_700]);
        }
    }
}
