//! One bucket for the whole host, counted in the real PDS's firehose.

use futures_util::future::join_all;
use serde_json::json;
use tokio::time::Instant;

use super::*;
use crate::harness::{pds::Pds, redis::Redis};

const BURST: u64 = 40;
const PER_SECOND: u64 = 1;

/// The config that `init --pds-env` prints, enforced, with no hold and a bucket that a test can empty.
fn config(more: &str) -> String {
    let config = init::recommended("enforce").replace("hold = \"30s\"", "");
    let smaller = format!("per_hour = {}\nburst = {BURST}", PER_SECOND * 3_600);
    format!("{}\n{more}", config.replace("per_hour = 750\nburst = 1_500", &smaller))
}

/// `flooder` writes flat out through each proxy, in three ways. `person` posts now and then.
async fn flood_beside_a_person(
    pds: &Pds,
    proxies: &[Program],
    [flooder, person]: [&PdsAccount; 2],
) {
    let events = || pds.events();
    let create = json!({
        "$type": "com.atproto.repo.applyWrites#create", "collection": "com.example.note", "value": {},
    });
    let batch = json!({ "repo": flooder.did, "writes": [create, create] });
    let (before, start) = (events(), Instant::now());

    let (refusals, is_over) = (&std::cell::Cell::new(0), &std::cell::Cell::new(false));
    let flood = async |request: RequestBuilder| {
        while !is_over.get() {
            let status = request.try_clone().unwrap().send().await.unwrap().status().as_u16();
            assert!(matches!(status, 200 | 429), "{status}");
            refusals.set(refusals.get() + u32::from(status == 429));
            sleep(Duration::from_millis(50)).await;
        }
    };
    let floods = proxies.iter().flat_map(|Program { url, .. }| {
        let activate = client().post(format!("{url}/xrpc/com.atproto.server.activateAccount"));
        [
            call(url, CREATE, flooder, &note(flooder, "flood")),
            call(url, APPLY, flooder, &batch),
            activate.bearer_auth(&flooder.access_jwt),
        ]
    });
    let posts = async {
        until("the flood is refused", async || refusals.get() >= 20).await;
        for proxy in proxies.iter().cycle().take(6) {
            let (status, answer) =
                json_of(call(&proxy.url, CREATE, person, &note(person, "hi"))).await;
            assert_eq!(status, 200, "{answer}");
            sleep(Duration::from_millis(300)).await;
        }
        is_over.set(true);
    };
    tokio::join!(join_all(floods.map(flood)), posts);

    let bound = BURST + PER_SECOND * start.elapsed().as_secs();
    let logged = events() - before;
    println!(
        "{} proxies: {logged} events of at most {bound}, {} refusals",
        proxies.len(),
        refusals.get()
    );
    assert!((BURST / 2..=bound).contains(&logged), "{logged} of {bound}");
}

#[tokio::test]
#[ignore = "needs the PDS and Redis"]
async fn a_flood_keeps_the_firehose_within_the_bound_and_costs_a_person_no_post() {
    let pds = Pds::start(&[]);
    let accounts = [&pds.accounts[0], &pds.accounts[1]];
    flood_beside_a_person(&pds, &[Program::serve(&config(""), &pds.url)], accounts).await;

    let redis = Redis::start();
    let store = format!("[store]\nurl = '{}'\non_failure = 'refuse'\ntimeout = '5s'", redis.url());
    let proxies = [(); 2].map(|()| Program::serve(&config(&store), &pds.url));
    flood_beside_a_person(&pds, &proxies, accounts).await;
}
