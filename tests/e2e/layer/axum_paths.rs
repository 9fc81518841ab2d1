//! The meter's routes against axum's own router. `PROPTEST_CASES` sets how many are tried.

use std::panic;

use axum::{
    Json, Router,
    body::Body,
    extract::{RawPathParams, Request},
    middleware::map_request,
    routing::{get, post},
};
use didbot_serve::write_meter::{ManualClock, WriteMeter};
use proptest::{collection::vec, prelude::*, sample::select, test_runner::RngSeed};

use crate::harness::app::{Answer, auth};

const BUILT_IN: &str = "com.atproto.repo.putRecord";
const METHODS: &[&str] = &["POST", "GET", "HEAD"];
/// Each `N` becomes a parameter's name.
const PARTS: &[&str] = &[
    "a", "A", "b", "", "{{a}}", "{N}", "{N}", "{N}", "{N}", "a{N}", "ab{N}", "{N}.png", "{*N}",
    "a{*N}",
];
const SEGMENTS: &[&str] = &[
    "a", "a", "A", "%61", "b", "ab", "abc", "", "{a}", "a.png", ".png", "a%2Fb", "xrpc", BUILT_IN,
];

type Route = (&'static str, String);

fn route() -> impl Strategy<Value = Route> {
    let pattern = vec(select(PARTS), 1..4).prop_map(|parts| {
        let named = (1..).zip(parts).map(|(at, part)| part.replace('N', &format!("p{at}")));
        named.flat_map(|segment| ["/".into(), segment]).collect()
    });
    (select(&METHODS[..2]), pattern)
}

/// Route number `n` is named `n` and costs `n + 2` ops, which no built-in route does.
fn meter(routes: &[Route], builtin_routes: bool) -> Option<WriteMeter> {
    let mut config = format!("meter.builtin_routes = {builtin_routes}\n");
    for (n, (method, path)) in routes.iter().enumerate() {
        config +=
            &format!("routes.{n} = {{ method = '{method}', path = '{path}', ops = {} }}\n", n + 2);
    }
    WriteMeter::builder(&config.parse().unwrap()).clock(ManualClock::new()).build().ok()
}

/// Each handler answers with its number and its parameters. `None` if axum rejects the routes.
fn router(routes: &[Route]) -> Option<Router> {
    let add = |router: Router, (n, (method, path)): (usize, &Route)| {
        let handler = async move |parameters: RawPathParams| {
            let values = parameters.iter().map(|(name, value)| [name.to_owned(), value.to_owned()]);
            ([("x-route", n.to_string())], Json(Vec::from_iter(values)))
        };
        router.route(path, if *method == "GET" { get(handler) } else { post(handler) })
    };
    panic::catch_unwind(|| routes.iter().enumerate().fold(Router::new(), add)).ok()
}

proptest! {
    #![proptest_config(ProptestConfig {
        rng_seed: RngSeed::Fixed(1),
        failure_persistence: None,
        ..ProptestConfig::default()
    })]

    #[test]
    fn a_request_that_axum_sends_to_a_handler_is_charged_for_that_route(
        wanted in vec(route(), 1..10),
        builtin_routes: bool,
        requests in vec((select(METHODS), vec(select(SEGMENTS), 1..5)), 60),
    ) {
        let mut routes = Vec::new();
        for route in wanted {
            let is_sound = |routes| router(routes).is_some() && meter(routes, builtin_routes).is_some();
            let alone = [route.clone()];
            prop_assert!(router(&alone).is_none() || is_sound(&alone), "{:?}", route);
            let more = [&routes[..], &alone].concat();
            if is_sound(&more) {
                routes = more.clone();
            }
        }
        let meter = meter(&routes, builtin_routes).unwrap();
        let app = router(&routes).unwrap().fallback("").layer(meter.layer());
        let app = app.layer(map_request(auth::<Body>));
        let runtime = tokio::runtime::Builder::new_current_thread().enable_time().build()?;
        let budget = runtime.block_on(meter.budget(&"alice".parse()?));

        for (account, (method, segments)) in requests.into_iter().enumerate() {
            let path = format!("/{}", segments.join("/"));
            // That is where a host with the built-in routes serves them.
            if builtin_routes && path.trim_end_matches('/') == format!("/xrpc/{BUILT_IN}") {
                continue;
            }
            let head = Request::builder().method(method).uri(&path).header("x-account", account);
            let answer = runtime.block_on(Answer::of(&app, head, ""));
            let Some(n) = answer.header("x-route") else { continue };

            let remaining = (1_000 - 2 - n.parse::<u32>()?).to_string();
            prop_assert_eq!(answer.header("ratelimit-remaining"), Some(&*remaining), "{} {} {:?}", method, path, routes);
            let call = budget.route(method, &path).unwrap();
            if method != "HEAD" {
                for [name, value] in serde_json::from_slice::<Vec<[String; 2]>>(&answer.body)? {
                    prop_assert_eq!(call.scope(&name), Some(value.as_bytes()), "{} {:?}", path, routes);
                }
            }
        }
    }
}
