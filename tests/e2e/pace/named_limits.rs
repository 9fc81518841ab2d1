//! The middleware under named buckets, quotas and shared buckets, on a paused clock.

use std::{
    cell::{Cell, RefCell},
    time::Duration,
};

use axum::http::Method;
use didbot_pace::{Call, PaceMiddleware, Pacer};
use futures_util::future::join_all;
use serde_json::json;
use tokio::time::Instant;

use super::{
    Server,
    middleware::{APPLY, CREATE, Client, status, streamed},
    sleep,
};

const POST: &str = "app.bsky.feed.post";
const FOLLOW: &str = "app.bsky.graph.follow";

const FOLLOWS_AND_QUOTA: &str = r#"
    buckets.follows = { collections = ["app.bsky.graph.follow"], per_day = 400, burst = 50 }
    windows.daily = { unit = "ops", limit = 1_000, period = "1d" }"#;

/// A request for the records `numbers`, of which one in `follow_every` is a follow.
fn write(numbers: std::ops::Range<usize>, follow_every: usize) -> (&'static str, String) {
    let record = |n: usize| json!({"collection": if n.is_multiple_of(follow_every) { FOLLOW } else { POST }});
    match &*Vec::from_iter(numbers.map(record)) {
        [record] => (CREATE, record.to_string()),
        records => (APPLY, json!({"writes": records}).to_string()),
    }
}

/// Sends `requests` from 8 tasks, all of which must get through. Gives the refusals on the way.
async fn import(client: &Client, requests: &[(&str, String)]) -> usize {
    let left = RefCell::new(requests.iter());
    let next = || left.borrow_mut().next();
    join_all((0..8).map(async |_| {
        while let Some((path, body)) = next() {
            assert_eq!(status(client.post(path).body(body.clone())).await, 200);
        }
    }))
    .await;
    client.log(Method::POST).len() - requests.len()
}

#[tokio::test(start_paused = true)]
async fn a_mix_of_collections_meets_no_refusal_under_a_named_bucket_and_a_quota() {
    // With half follows their bucket sets the time, and with a tenth the quota does.
    for (batch, follow_every, least_hours) in
        [(1, 2, 72.0), (50, 2, 72.0), (1, 10, 48.0), (50, 10, 48.0)]
    {
        let server = Server::new(FOLLOWS_AND_QUOTA);
        let requests = (0..2_500).step_by(batch).map(|n| write(n..n + batch, follow_every));
        let requests = Vec::from_iter(requests);
        let budget = server.budget().await;
        let price = |(path, body): &(&str, String)| {
            budget.price("POST", path, body.as_bytes()).unwrap().unwrap()
        };
        let calls = Vec::from_iter(requests.iter().map(price));
        let estimate = Pacer::new(budget).estimate_for(&calls).unwrap().as_secs_f64() / 3_600.0;

        let (client, start) = (Client::metered(PaceMiddleware::new(), &server), Instant::now());
        assert_eq!(import(&client, &requests).await, 0);
        let hours = start.elapsed().as_secs_f64() / 3_600.0;
        println!(
            "batches of {batch}, 1 follow in {follow_every}: {hours:.2} h, least {least_hours}"
        );
        assert!((least_hours..least_hours * 1.03).contains(&hours), "{hours} hours");
        assert!((least_hours..=hours).contains(&estimate), "estimated {estimate} hours of {hours}");
    }
}

#[tokio::test(start_paused = true)]
async fn after_a_restart_it_goes_within_a_minute_of_the_quota_having_room() {
    let server = Server::new(FOLLOWS_AND_QUOTA);
    let start = Instant::now();
    server.call(&Call::new("earlier").with_ops(1_000), 0, 0).await.unwrap();
    tokio::time::sleep(Duration::from_hours(23)).await;

    let client = Client::metered(PaceMiddleware::new(), &server);
    assert_eq!(import(&client, &vec![write(1..101, usize::MAX); 3]).await, 0);
    assert!((1_440..=1_441).contains(&(start.elapsed().as_secs() / 60)), "{:?}", start.elapsed());
}

#[tokio::test(start_paused = true)]
async fn a_streamed_record_is_read_for_its_collection() {
    let client = Client::metered(PaceMiddleware::new(), &Server::new(FOLLOWS_AND_QUOTA));
    status(client.post(APPLY).body(write(0..50, 1).1)).await;
    let (_, follow) = write(0..1, 1);
    status(client.post(CREATE).header("content-length", follow.len()).body(streamed(follow))).await;
    assert_eq!(client.log(Method::POST), [(10, 200), (216_110, 200)]);
}

#[tokio::test(start_paused = true)]
async fn it_keeps_to_its_plan_and_to_a_limit_on_its_own_api_key() {
    let mut server = Server::new(
        r#"buckets.per_key = { scope = "key", per_hour = 3_600, burst = 200 }
        plans.new.buckets.per_key = { per_hour = 60, burst = 2 }"#,
    );
    server.account = server.account.with_plan("new").with_scope("key", "k_81");
    let client = Client::metered(PaceMiddleware::new(), &server);
    join_all((0..3).map(|_| status(client.post(CREATE)))).await;
    assert_eq!(client.log(Method::POST), [(10, 200), (10, 200), (60_020, 200)]);
}

#[tokio::test(start_paused = true)]
async fn under_a_shared_bucket_it_finishes_with_its_share_and_is_rarely_refused() {
    const WRITES: usize = 3_000;
    for others in [0_u32, 1, 3] {
        let server = Server::new(
            "buckets.relay = { shared = true, unit = 'calls', per_hour = 750, burst = 1_500 }",
        );
        // Each of the others writes flat out, and waits exactly as long as it is told.
        let theirs = Cell::new(0);
        let flood = join_all((0..others).map(async |number| {
            let account = format!("did:plc:{number}").parse().unwrap();
            let other = Server { account, ..server.clone() };
            loop {
                match other.call(&Call::new("createRecord"), 10, 0).await {
                    Ok(()) => theirs.update(|theirs| theirs + 1),
                    Err(refusal) => sleep(refusal.wait().unwrap().as_millis() as u64).await,
                }
            }
        }));
        let (client, start) = (Client::metered(PaceMiddleware::new(), &server), Instant::now());
        let requests = vec![write(1..2, usize::MAX); WRITES];
        let refusals = tokio::select! {
            refusals = import(&client, &requests) => refusals,
            _ = flood, if others > 0 => unreachable!(),
        };

        let hours = start.elapsed().as_secs_f64() / 3_600.0;
        let share = WRITES as f64 * f64::from(others + 1) / (1_500.0 + 750.0 * hours);
        let fetches = client.log(Method::GET).len();
        println!(
            "beside {others}: {refusals} refusals, {fetches} fetches, {hours:.1} h, \
             {share:.2} of an equal share, the others wrote {}",
            theirs.get(),
        );
        assert!(refusals <= WRITES / 50 && share > 0.65);
    }
}

#[tokio::test(start_paused = true)]
async fn it_loses_no_time_to_a_plain_loop_before_a_server_that_holds() {
    let relay = "buckets.relay = { shared = true, unit = 'calls', per_hour = 750, burst = 1_500 }";
    for (limit, writes) in [
        (relay, 1_200),
        ("buckets.fast = { shared = true, unit = 'calls', per_hour = 90_000, burst = 25 }", 500),
        ("windows.lines = { limit = 5, period = '1s', routes = ['createRecord'] }", 200),
        ("writes.ops_burst = 200", 400),
    ] {
        let config = format!("meter.hold = '30s'\n{limit}");
        let (server, start) = (Server::new(&config), Instant::now());
        for _ in 0..writes {
            server.call(&Call::new("createRecord"), 10, 0).await.unwrap();
        }
        let plain = start.elapsed().as_secs_f64();

        let client = Client::metered(PaceMiddleware::new(), &Server::new(&config));
        let start = Instant::now();
        let refusals = import(&client, &vec![write(1..2, usize::MAX); writes]).await;
        let paced = start.elapsed().as_secs_f64();
        println!("{limit}: {paced:.1} s paced, {plain:.1} s plain");
        assert!(refusals == 0 && paced <= plain * 1.02, "{refusals} refusals");
    }
}
