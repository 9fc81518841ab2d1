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
    let told =
        ["limit", "remaining", "policy"].map(|name| answer.header(&format!("ratelimit-{name}")));
    assert_eq!(told, figures.map(Some));
    let reset: u64 = answer.header("ratelimit-reset").unwrap().parse().unwrap();
    assert!((before + reset_in..=after + reset_in + 1).contains(&reset), "{reset} at {before}");
}

#[tokio::test]
async fn an_admitted_write_tells_its_tightest_limit_and_a_429_the_limit_that_refused() {
    let app = App::new(
        "writes = { bytes_per_hour = '1 MiB', bytes_burst = '2 MiB' }
         windows.puts = { limit = 1, period = '15s', routes = ['putRecord'] }",
    );
    assert_tells(app.send(write("applyWrites"), batch(99)), ["1000", "901", "1000;w=1000"], 99)
        .await;
    app.send(write("putRecord"), vec![0; MIB - batch(99).len()]).await;
    assert_tells(app.send(write("putRecord"), ""), ["1", "0", "1;w=15"], 15).await;
    let longest = app.send(write("putRecord"), vec![0; 2 * MIB]);
    assert_tells(longest, ["1", "0", "1;w=7200"], 3_600).await;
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
        assert_eq!(answer.header("ratelimit-name"), (kept == "999").then_some("ops"));
    }
}

#[tokio::test]
async fn a_browser_may_read_what_was_added() {
    let app = App::new("windows.puts = { limit = 1, routes = ['putRecord'] }");
    for added in [5, 7] {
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
    for head in [request("GET", "/xrpc/com.atproto.repo.putRecord"), request("POST", "/xrpc/a.b.c")]
    {
        let answer = app.send(head.header("content-encoding", "gzip"), vec![0; 3 * MIB]).await;
        assert_eq!((answer.body.len(), answer.header("ratelimit-limit")), (3 * MIB, None));
    }
    assert_eq!(app.spent().await, (0, 0));
}

#[tokio::test]
async fn calls_can_be_the_tightest_limit_and_their_policy_tells_the_time_to_fill() {
    let app = App::new("calls = { per_second = 1, burst = 3 }");
    for (left, reset_in) in [("2", 1), ("1", 2), ("0", 3)] {
        assert_tells(app.send(write("putRecord"), ""), ["3", left, "3;w=3"], reset_in).await;
    }
    assert_tells(app.send(write("putRecord"), ""), ["3", "0", "3;w=3"], 1).await;
}

#[tokio::test]
async fn what_remains_reaches_0_before_a_429_whichever_limit_it_is() {
    for (name, config) in [
        ("five", "windows.five = { limit = 5, period = '1m', routes = ['putRecord'] }"),
        ("five", "buckets.five = { per_day = 1, burst = 5, routes = ['putRecord'] }"),
        ("bytes", "plans.small.bytes_burst = 599\naccounts.alice.plan = 'small'"),
        ("calls", "calls.per_second = 5"),
    ] {
        let app = App::new(config);
        for (status, left) in [(200, 4), (200, 3), (200, 2), (200, 1), (200, 0), (429, 0)] {
            let answer = app.send(write("putRecord"), vec![0; 100]).await;
            let told = ["name", "limit", "remaining"].map(|part| format!("ratelimit-{part}"));
            let told = told.map(|header| answer.header(&header));
            assert_eq!((answer.status, told), (status, [name, "5", &left.to_string()].map(Some)));
        }
    }
}

#[tokio::test]
async fn a_closed_limit_is_named_with_no_wait() {
    let app = App::new("accounts.alice.ops_burst = 0");
    let answer = app.send(write("putRecord").header("origin", "https://app.example"), "").await;
    answer.refused(403, "Forbidden");
    let told = ["ratelimit-name", "access-control-expose-headers", "ratelimit-limit"];
    assert_eq!(told.map(|name| answer.header(name)), [Some("ops"), Some("RateLimit-Name"), None]);
}

#[tokio::test]
async fn ietf_10_sends_its_two_fields_in_place_of_the_four() {
    let app = App::new(
        "meter.headers = 'ietf-10'
         windows.puts = { limit = 2, period = '1m', routes = ['putRecord'] }",
    );
    for (status, state) in [(200, "r=1;t=60"), (200, "r=0;t=60"), (429, "r=0;t=40")] {
        let answer = app.send(write("putRecord"), "").await;
        let told = ["", "-policy", "-name", "-limit"].map(|part| format!("ratelimit{part}"));
        let state = format!(r#""puts";{state}"#);
        let expected = [Some(&*state), Some(r#""puts";q=2;w=60"#), Some("puts"), None];
        assert_eq!((answer.status, told.map(|name| answer.header(&name))), (status, expected));
        app.clock.advance(ms(10_000));
    }
}

#[tokio::test]
async fn the_two_styles_are_never_mixed_in_one_answer() {
    let atproto = [("ratelimit-remaining", "500"), ("ratelimit-policy", "theirs")];
    let ietf = [("ratelimit", r#""a";r=900;t=1, "b";r=500"#), ("ratelimit-policy", "theirs")];
    for (style, theirs) in [("ietf-10", atproto), ("atproto", ietf)] {
        for (burst, are_theirs_kept) in [(1_000, true), (200, false)] {
            let config = format!("meter.headers = '{style}'\nwrites.ops_burst = {burst}");
            let app = Router::new().fallback(async move || theirs).layer(meter(&config).0.layer());
            let app = app.layer(map_request(auth::<Body>));
            let answer = Answer::of(&app, write("putRecord"), "").await;
            let kept = theirs.map(|(name, value)| answer.header(name) == Some(value));
            assert_eq!(kept, [are_theirs_kept; 2]);
            assert_eq!(answer.header("ratelimit-name").is_none(), are_theirs_kept);
        }
    }
}
