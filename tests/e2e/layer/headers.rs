//! The headers of admitted and refused writes.

use std::time::{SystemTime, UNIX_EPOCH};

use axum::{Router, body::Body, middleware::map_request};
use http::StatusCode;

use crate::harness::app::{Answer, App, MIB, auth, batch, meter, ms, request, write};

fn unix_seconds() -> u64 {
    SystemTime::now().duration_since(UNIX_EPOCH).unwrap().as_secs()
}

/// Asserts the limit, what remains and the policy, and that the reset is so many seconds away.
async fn assert_tells(answer: impl Future<Output = Answer>, figures: [&str; 3], reset_in: u64) {
    let (before, answer, after) = (unix_seconds(), answer.await, unix_seconds());
    let told = ["limit", "remaining", "policy"].map(|it| answer.header(&format!("ratelimit-{it}")));
    assert_eq!(told, figures.map(Some));
    let reset: u64 = answer.header("ratelimit-reset").unwrap().parse().unwrap();
    assert!((before + reset_in..=after + reset_in + 1).contains(&reset), "{reset} at {before}");
}

#[tokio::test]
async fn an_admitted_write_tells_the_ops_bucket_and_a_429_the_limit_that_refused() {
    let app = App::new(
        "writes = { bytes_per_hour = '1 MiB', bytes_burst = '2 MiB' }
         windows.puts = { limit = 1, period = '15s', routes = ['putRecord'] }",
    );
    assert_tells(app.send(write("applyWrites"), batch(99)), ["1000", "901", "1000;w=1000"], 99)
        .await;
    app.send(write("putRecord"), vec![0; MIB - batch(99).len()]).await;
    assert_tells(app.send(write("putRecord"), ""), ["1", "0", "1;w=15"], 15).await;
    let longest = app.send(write("putRecord"), vec![0; 2 * MIB]);
    assert_tells(longest, ["2097152", "1048576", "2097152;w=7200"], 3_600).await;
}

#[tokio::test]
async fn a_windows_policy_tells_its_period_and_not_its_wait() {
    let app = App::new("windows.puts = { limit = 1, period = '15s', routes = ['putRecord'] }");
    app.send(write("putRecord"), "").await;
    app.clock.advance(ms(5_000));
    assert_tells(app.send(write("putRecord"), ""), ["1", "0", "1;w=15"], 10).await;
}

#[tokio::test]
async fn with_headers_off_only_a_429_has_any() {
    let app = App::new("meter.headers = 'none'\nwrites.ops_burst = 200");
    let ours = |answer: Answer| {
        let names = answer.headers.keys().map(ToString::to_string);
        Vec::from_iter(names.filter(|name| !name.starts_with("content-")))
    };
    assert_eq!(ours(app.send(write("applyWrites"), batch(200)).await), [""; 0]);
    let refused = app.send(write("putRecord"), "").await;
    assert_eq!(ours(refused), ["retry-after", "retry-after-ms", "ratelimit-name"]);
}

#[tokio::test]
async fn a_handlers_own_set_stays_if_it_is_tighter_or_a_429() {
    for (status, theirs, kept) in
        [(200, "998", "998"), (200, "999", "999"), (200, "5000", "999"), (429, "5000", "5000")]
    {
        let headers = [("ratelimit-remaining", theirs), ("ratelimit-limit", "5000")];
        let handler = async move || (StatusCode::from_u16(status).unwrap(), headers);
        let app = Router::new().fallback(handler).layer(meter("").0.layer());
        let answer =
            Answer::of(&app.layer(map_request(auth::<Body>)), write("putRecord"), "").await;
        assert_eq!(answer.header("ratelimit-remaining"), Some(kept));
        assert_eq!(
            answer.header("ratelimit-limit"),
            Some(if kept == "999" { "1000" } else { "5000" })
        );
    }
}

#[tokio::test]
async fn a_browser_may_read_what_was_added() {
    let app = App::new("windows.puts = { limit = 1, routes = ['putRecord'] }");
    for added in [4, 7] {
        let answer = app.send(write("putRecord").header("origin", "https://app.example"), "").await;
        let lists = answer.headers.get_all("access-control-expose-headers").into_iter();
        let names = Vec::from_iter(lists.flat_map(|list| list.to_str().unwrap().split(", ")));
        assert_eq!(names.len(), added);
        assert!(names.iter().all(|name| answer.headers.contains_key(*name)), "{names:?}");
    }
    assert_eq!(
        app.send(write("putRecord"), "").await.header("access-control-expose-headers"),
        None
    );
}

#[tokio::test]
async fn other_requests_pass_untouched() {
    let app = App::new("");
    for head in [request("GET", "/xrpc/com.atproto.repo.putRecord"), request("POST", "/xrpc/other")]
    {
        let answer = app.send(head.header("content-encoding", "gzip"), vec![0; 3 * MIB]).await;
        assert_eq!((answer.body.len(), answer.header("ratelimit-limit")), (3 * MIB, None));
    }
    assert_eq!(app.spent().await, (0, 0));
}

#[tokio::test]
async fn the_policy_of_calls_tells_its_time_to_fill() {
    let app = App::new("calls = { per_second = 1, burst = 3 }");
    for _ in 0..3 {
        app.send(write("putRecord"), "").await;
    }
    assert_tells(app.send(write("putRecord"), ""), ["3", "0", "3;w=3"], 1).await;
}
