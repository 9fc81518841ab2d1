//! Callers with no account, and limits that count only some outcomes.

use std::{
    net::{IpAddr, Ipv4Addr, SocketAddr},
    sync::{Arc, Mutex},
};

use axum::{
    Extension, Router,
    body::Body,
    extract::{ConnectInfo, Path},
    middleware::map_request,
    routing::post,
};
use didbot_serve::write_meter::{Outcome, WriteMeter};
use http::{Request, StatusCode, request::Builder};

use super::Log;
use crate::harness::app::{Answer, App, auth, meter, ms, request};

const CONFIG: &str = "
    routes.login = { path = '/login', payer = 'address' }
    routes.either = { path = '/either', payer = 'account_or_address' }
    windows.tries = { routes = ['login', 'either'], limit = 2, period = '1m' }\n";

fn from(peer: impl ToString, path: &str) -> Builder {
    let peer = SocketAddr::new(peer.to_string().parse().unwrap(), 4711);
    Request::post(path).extension(ConnectInfo(peer))
}

/// How many of three such requests pass.
async fn passing(app: &App, head: impl Fn() -> Builder) -> usize {
    let mut passed = 0;
    for _ in 0..3 {
        passed += usize::from(app.send(head(), "").await.status == 200);
    }
    passed
}

#[tokio::test]
async fn an_address_pays_whatever_account_or_header_comes_with_it() {
    let app = App::new(CONFIG);
    assert_eq!(passing(&app, || from("192.0.2.1", "/login")).await, 2);
    for (name, value) in [
        ("x-account", "alice"),
        ("x-forwarded-for", "192.0.2.2"),
        ("x-real-ip", "192.0.2.2"),
        ("forwarded", "for=192.0.2.2"),
    ] {
        assert_eq!(passing(&app, || from("192.0.2.1", "/login").header(name, value)).await, 0);
    }
    assert_eq!(passing(&app, || from("::ffff:192.0.2.1", "/login")).await, 0);
    let forwarded = |list| from("127.0.0.1", "/login").header("x-forwarded-for", list);
    assert_eq!(passing(&app, || forwarded("192.0.2.2, 192.0.2.1")).await, 0);
    assert_eq!(passing(&app, || forwarded("192.0.2.1, 192.0.2.2")).await, 2);
    assert_eq!(app.spent().await, (0, 0));
}

#[tokio::test]
async fn an_account_pays_in_place_of_its_address_where_either_may() {
    let app = App::new(CONFIG);
    for name in ["alice", "192.0.2.1"] {
        assert_eq!(
            passing(&app, || from("192.0.2.1", "/either").header("x-account", name)).await,
            2
        );
    }
    assert_eq!(passing(&app, || from("192.0.2.1", "/either")).await, 2);
    assert_eq!(app.spent().await.0, 2);
}

#[tokio::test]
async fn with_addresses_set_an_unlisted_write_has_the_anonymous_plan() {
    let app = App::new("addresses = {}\nplans.anonymous.ops_burst = 1");
    assert_eq!(passing(&app, || from("192.0.2.1", "/sign-up")).await, 1);
    assert_eq!(passing(&app, || from("192.0.2.1", "/notes").header("x-account", "alice")).await, 3);
}

#[tokio::test]
async fn an_ipv6_prefix_is_one_caller_and_nobody_hears_its_whole_address() {
    let heard = Arc::new(Mutex::new(Vec::new()));
    let hook_heard = heard.clone();
    let meter = WriteMeter::builder(&CONFIG.parse().unwrap()).on_decision(move |decision| {
        hook_heard.lock().unwrap().push(decision.account().unwrap().to_string());
    });
    let app = Router::new().fallback("").layer(meter.build().unwrap().layer());
    for (peer, status) in [
        ("2001:db8:0:100::1", 200),
        ("2001:db8:0:1ff::2", 200),
        ("2001:db8:0:1aa::3", 429),
        ("2001:db8:0:200::1", 200),
    ] {
        assert_eq!(Answer::of(&app, from(peer, "/login"), "").await.status, status);
    }
    let (first, second) = ("2001:db8:0:100::", "2001:db8:0:200::");
    assert_eq!(*heard.lock().unwrap(), [first, first, first, second]);
}

#[tokio::test]
async fn a_server_that_tells_no_peer_gets_a_500_that_names_the_fix() {
    let (log, app) = (Log::start(), App::new(CONFIG));
    for _ in 0..2 {
        let head = request("POST", "/login").header("x-forwarded-for", "192.0.2.1");
        let message = app.send(head, "").await.refused(500, "InternalServerError");
        assert!(message.contains("into_make_service_with_connect_info"), "{message}");
    }
    assert_eq!((app.handled(), log.count("into_make_service_with_connect_info")), (0, 1));

    let on_hyper = Request::post("/login").extension(SocketAddr::from(([192, 0, 2, 1], 4711)));
    assert_eq!(app.send(on_hyper, "").await.status, 200);
}

#[tokio::test]
async fn a_private_peer_that_forwards_and_is_not_trusted_is_logged_once() {
    let (log, app) = (Log::start(), App::new(CONFIG));
    let through = |peer| from(peer, "/login").header("x-forwarded-for", "192.0.2.1");
    passing(&app, || through("198.51.100.1")).await;
    assert_eq!(log.count("trusted_proxies"), 0);
    passing(&app, || through("172.17.0.1")).await;
    assert_eq!(log.count("addresses.trusted_proxies peer=172.17.0.1"), 1);
}

#[tokio::test]
async fn made_up_addresses_take_bounded_memory_and_free_nobody_who_was_spent() {
    let app = App::new(&format!("{CONFIG}addresses.max = 100"));
    assert_eq!(passing(&app, || from("192.0.2.1", "/login")).await, 2);
    let mut passed = 0;
    for number in 0..1_000 {
        let peer = IpAddr::from(Ipv4Addr::from_bits(0xc612_0000 + number));
        passed += usize::from(app.send(from(peer, "/login"), "").await.status == 200);
    }
    // 99 are remembered, and all others share one budget.
    assert_eq!(passed, 99 + 2);
    assert!(app.meter.accounts_tracked() <= 101, "{}", app.meter.accounts_tracked());
    assert_eq!(passing(&app, || from("192.0.2.1", "/login")).await, 0);
    assert_eq!(passing(&app, || request("POST", "/either")).await, 2);
}

#[tokio::test]
async fn a_limit_keeps_only_the_calls_that_it_counts() {
    let window = "windows.it = { routes = ['try'], limit = 9, period = '1m'";
    let bucket = "buckets.it = { per_hour = 1, burst = 9";
    // Each path is answered with its status. Only a 4xx is a failure.
    let statuses = [200, 302, 500, 401, 422];
    for (limit, kept) in [
        (format!("{window} }}"), 5),
        (format!("{window}, counts = 'failures' }}"), 2),
        (format!("{window}, counts = 'successes' }}"), 3),
        (format!("{bucket}, counts = 'failures' }}"), 2),
        (format!("{bucket}, counts = 'successes' }}"), 3),
    ] {
        let config = "meter.builtin_routes = false\nroutes.try.path = '/{status}'";
        let (meter, _clock) = meter(&format!("{config}\n{limit}"));
        let answer = async |Path(status): Path<u16>| StatusCode::from_u16(status).unwrap();
        let app = Router::new().route("/{status}", post(answer)).layer(meter.layer());
        let app = app.layer(map_request(auth::<Body>));
        let mut left = None;
        for status in statuses {
            let answer = Answer::of(&app, request("POST", &format!("/{status}")), "").await;
            left = answer.header("ratelimit-remaining").map(|left| left.parse().unwrap());
        }
        assert_eq!(left, Some(9 - kept), "{limit}");
    }
}

#[tokio::test]
async fn a_login_form_that_answers_200_says_its_outcome() {
    let (meter, clock) = meter(&CONFIG.replace("limit = 2", "counts = 'failures', limit = 2"));
    let log_in = async |password: String| {
        Extension(if password == "right" { Outcome::Success } else { Outcome::Failure })
    };
    let app = Router::new().route("/login", post(log_in)).layer(meter.layer());
    let send = |password: &'static str| Answer::of(&app, from("192.0.2.1", "/login"), password);
    for password in ["right", "right", "wrong", "right", "wrong"] {
        assert_eq!(send(password).await.status, 200);
    }
    assert_eq!(send("right").await.limited(), ("tries", 60_000));
    clock.advance(ms(60_000));
    assert_eq!(send("right").await.status, 200);
}
