//! The middleware before servers that tell no budget, or tell it in their own way.

use std::{
    collections::HashMap,
    sync::{
        Arc, Mutex,
        atomic::{AtomicU32, Ordering::Relaxed},
    },
    time::Duration,
};

use axum::{
    Extension, Json, Router,
    extract::Request,
    http::{HeaderMap, Method, StatusCode},
    middleware::{Next, from_fn, map_response},
    response::{IntoResponse, Redirect, Response},
    routing::{get, post},
};
use didbot_pace::{PaceError, PaceMiddleware};
use futures_util::future::join_all;
use reqwest_middleware::ClientBuilder;
use serde_json::json;
use tokio::time::Instant;

use super::{
    Server,
    middleware::{CREATE, Client, status, untold},
};
use crate::{harness::app::ms, proxy::stand_in};

/// A real meter whose budget cannot be fetched.
fn meter_with_no_budget_route(config: &str) -> Router {
    let server = Server::new(config);
    let router = Router::new().route(CREATE, post(async || {}));
    router.route_layer(server.meter.layer()).layer(Extension(server.account))
}

/// Admits `limit` points in each fixed window of a minute, and tells so as a stock PDS does. Its
/// clock is years from ours, it rounds its reset down, and refused requests spend points too.
fn fixed_window(limit: u64, points: u64) -> Router {
    let (start, state) = (Instant::now(), Arc::new(Mutex::new((0, 0))));
    let answer = async move || {
        let now = start.elapsed().as_millis() as u64 + 1_000_000_000_700;
        let (ends, spent) = &mut *state.lock().unwrap();
        if now >= *ends {
            (*ends, *spent) = (now + 60_000, 0);
        }
        *spent += points;
        let date = httpdate::fmt_http_date(std::time::UNIX_EPOCH + ms(now));
        let headers = [
            ("date", date),
            ("ratelimit-limit", limit.to_string()),
            ("ratelimit-remaining", limit.saturating_sub(*spent).to_string()),
            ("ratelimit-reset", (*ends / 1_000).to_string()),
            ("ratelimit-policy", format!("{limit};w=60")),
        ];
        let wait = [("retry-after", (*ends - now).div_ceil(1_000))];
        if *spent > limit {
            (StatusCode::TOO_MANY_REQUESTS, headers, wait).into_response()
        } else {
            headers.into_response()
        }
    };
    Router::new().route(CREATE, post(answer))
}

/// Leaves a refusal only its `Retry-After`, and any other answer nothing.
fn only_retry_after(router: Router) -> Router {
    router.layer(map_response(async |mut response: Response| {
        let wait = response.headers_mut().remove("retry-after");
        *response.headers_mut() =
            wait.map(|wait| ("retry-after".parse().unwrap(), wait)).into_iter().collect();
        response
    }))
}

/// Has `callers` each make a request at once, all of which must get through. Gives how often each
/// refused one was refused, and the seconds that it all took.
async fn crowd(router: Router, callers: usize) -> (Vec<u32>, u64) {
    let refusals = Arc::new(Mutex::new(HashMap::new()));
    let counts = refusals.clone();
    let count = move |request: Request, next: Next| {
        let (counts, caller) = (counts.clone(), request.headers()["caller"].clone());
        async move {
            let response = next.run(request).await;
            if response.status() == 429 {
                *counts.lock().unwrap().entry(caller).or_insert(0) += 1;
            }
            response
        }
    };
    let client = Client::new(PaceMiddleware::new(), router.layer(from_fn(count)));
    let start = Instant::now();
    let requests = (0..callers).map(|caller| status(client.post(CREATE).header("caller", caller)));
    assert_eq!(join_all(requests).await, vec![200; callers]);
    (refusals.lock().unwrap().values().copied().collect(), start.elapsed().as_secs())
}

const TEN_AND_ONE_A_SECOND: &str = "writes.ops_burst = 10\nlimits.max_batch_writes = 10";

#[tokio::test(start_paused = true)]
async fn ninety_callers_all_get_through_with_at_most_two_refusals_each() {
    let bucket = || meter_with_no_budget_route(TEN_AND_ONE_A_SECOND);
    let window = "windows.w = { limit = 7, period = '5s', routes = ['createRecord'] }";
    for (router, least_seconds) in [
        (only_retry_after(bucket()), 80),
        (only_retry_after(fixed_window(20, 1)), 240),
        (bucket(), 80),
        (meter_with_no_budget_route(window), 60),
    ] {
        let (refusals, seconds) = crowd(router, 90).await;
        let (total, most) = (refusals.iter().sum::<u32>(), refusals.iter().max().unwrap_or(&0));
        println!("{total} refusals, at most {most} each, {seconds} s, least {least_seconds}");
        assert!(refusals.iter().all(|&count| count <= 2), "{refusals:?}");
        assert!(
            seconds <= least_seconds * 11 / 10,
            "{seconds} s, and the least is {least_seconds}"
        );
    }
}

#[tokio::test(start_paused = true)]
async fn headers_alone_pace_a_crowd_with_no_refusal() {
    for (router, least_seconds) in [
        (fixed_window(100, 3), 9 * 60),
        (fixed_window(100, 1), 2 * 60),
        (meter_with_no_budget_route(TEN_AND_ONE_A_SECOND), 290),
    ] {
        let (refusals, seconds) = crowd(router, 300).await;
        assert_eq!(refusals, [0; 0]);
        assert!(
            seconds <= least_seconds * 11 / 10,
            "{seconds} s, and the least is {least_seconds}"
        );
    }
}

/// The milliseconds from each of a request's refusals to its resending.
async fn gaps(retry_after: &'static str) -> Vec<u128> {
    let client = Client::new(PaceMiddleware::new(), untold(&[429; 8], retry_after));
    assert_eq!(status(client.post(CREATE)).await, 200);
    client.log(Method::POST).windows(2).map(|pair| pair[1].0 - pair[0].0 - 10).collect()
}

#[tokio::test(start_paused = true)]
async fn a_refusal_with_no_wait_backs_off_with_jitter() {
    for retry_after in ["0", "", "soon", "-1", "Thu, 01 Jan 1970 00:00:00 GMT"] {
        let gaps = gaps(retry_after).await;
        for (gap, seconds) in gaps.iter().zip([1, 2, 4, 8, 16, 32, 60, 60]) {
            assert!((seconds * 1_000..=seconds * 1_500).contains(gap), "{retry_after:?}: {gaps:?}");
        }
    }
    assert_ne!(gaps("0").await, gaps("0").await);
}

#[tokio::test(start_paused = true)]
async fn a_short_wait_is_believed_twice_and_then_backed_off_from() {
    let gaps = gaps("0.05").await;
    assert!(gaps[..2] == [50, 50] && gaps[2] >= 1_000 && gaps[7] >= 32_000, "{gaps:?}");
}

#[tokio::test(start_paused = true)]
async fn a_wait_is_read_as_a_fraction_as_seconds_from_now_and_by_the_servers_clock() {
    let date = ("date", "Sun, 09 Sep 2001 01:46:40 GMT");
    for (header, wait) in [
        (("retry-after", "1.5"), 1_500),
        (("ratelimit-reset", "7"), 7_000),
        (("ratelimit-reset", "1000000009"), 9_000),
        (("retry-after", "Sun, 09 Sep 2001 01:46:44 GMT"), 4_000),
    ] {
        let router =
            Router::new().route(CREATE, post((StatusCode::TOO_MANY_REQUESTS, [date, header])));
        let client = Client::new(PaceMiddleware::new().with_max_resends(1), router);
        assert_eq!(status(client.post(CREATE)).await, 429);
        assert_eq!(client.log(Method::POST), [(10, 429), (20 + wait, 429)], "{header:?}");
    }
}

#[tokio::test(start_paused = true)]
async fn the_budget_is_fetched_from_the_given_path_with_the_requests_credentials() {
    let seen = Arc::new(Mutex::new(None));
    let noted = seen.clone();
    let usage = async move |request: Request| {
        *noted.lock().unwrap() = Some((request.uri().to_string(), request.headers().clone()));
        Json(json!({"ops": {"perHour": 3600, "burst": 9, "remaining": 0}}))
    };
    let router = Router::new().route("/v1/usage", get(usage)).route(CREATE, post(async || {}));
    let client = Client::new(PaceMiddleware::new().with_budget_path("/v1/usage"), router);

    let headers = |pairs: &[(&str, &str)]| {
        HeaderMap::from_iter(
            pairs.iter().map(|(name, value)| (name.parse().unwrap(), value.parse().unwrap())),
        )
    };
    let credentials =
        headers(&[("authorization", "Bearer t"), ("x-api-key", "k"), ("cookie", "s=1")]);
    let others = [("content-length", "2"), ("idempotency-key", "1"), ("if-match", "*")];
    let request = client.post(&format!("{CREATE}?key=q")).headers(credentials.clone());
    status(request.headers(headers(&others)).body("{}")).await;

    let url = "http://127.0.0.1/v1/usage?key=q".to_owned();
    assert_eq!(*seen.lock().unwrap(), Some((url, credentials)));
    assert_eq!(client.log(Method::POST), [(1_010, 200)]);
}

#[tokio::test(start_paused = true)]
async fn a_wait_past_the_apps_bound_returns_the_refusal_and_fails_later_requests_at_once() {
    let pace = PaceMiddleware::new().with_max_wait(Duration::from_secs(60));
    let client = Client::new(pace, untold(&[429], "3600"));
    assert_eq!(status(client.post(CREATE)).await, 429);

    let error = client.post(CREATE).send().await.unwrap_err();
    let reqwest_middleware::Error::Middleware(error) = error else { panic!("{error}") };
    let error = error.downcast::<PaceError>().unwrap();
    assert_eq!((error.is_timeout(), error.wait()), (true, Some(Duration::from_secs(3_600))));
    assert_eq!(client.log(Method::POST), [(10, 429)]);
}

#[tokio::test(start_paused = true)]
async fn the_app_hears_once_of_each_long_wait_however_many_requests_it_holds() {
    for router in [fixed_window(30, 3), only_retry_after(fixed_window(30, 3))] {
        let waits = Arc::new(Mutex::new(Vec::new()));
        let heard = waits.clone();
        let pace = PaceMiddleware::new().on_wait(Duration::from_secs(30), move |wait| {
            heard.lock().unwrap().push((wait.limit().to_owned(), wait.duration().as_secs()));
        });
        let client = Client::new(pace, router);
        join_all((0..25).map(|_| status(client.post(CREATE)))).await;
        let waits = waits.lock().unwrap();
        assert_eq!(waits.len(), 2, "{waits:?}");
        assert!(
            waits
                .iter()
                .all(|(limit, seconds)| limit == "RateLimit" && (59..=61).contains(seconds)),
            "{waits:?}"
        );
    }
}

#[tokio::test]
async fn over_a_socket_a_write_is_resent_only_if_it_was_itself_refused() {
    let refusal = || (StatusCode::TOO_MANY_REQUESTS, [("retry-after", "0.001")]);
    for (location, body) in
        [("/items", Some("{}")), ("/items", None), ("/items?new", Some("")), ("/item", None)]
    {
        let posts = Arc::new(AtomicU32::new(0));
        let counted = posts.clone();
        let add = async move || match counted.fetch_add(1, Relaxed) {
            0 => refusal().into_response(),
            _ => Redirect::to(location).into_response(),
        };
        let items = Router::new().route("/items", post(add).get(refusal()));
        let url = stand_in(items.route("/item", get(refusal()))).await;
        let client = ClientBuilder::new(reqwest::Client::new()).with(PaceMiddleware::new()).build();
        let request = body
            .into_iter()
            .fold(client.post(format!("{url}/items")), |request, body| request.body(body));
        assert_eq!((status(request).await, posts.load(Relaxed)), (429, 2), "{location}, {body:?}");
    }
}
