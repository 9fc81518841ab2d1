//! Routes, calls and places in flight, from config alone.

use axum::{
    Router,
    body::Body,
    extract::Request,
    middleware::map_request,
    routing::{get, post},
};
use didbot_serve::write_meter::Call;
use futures_util::FutureExt;
use tower::util::MapRequest;

use crate::{
    harness::app::{Answer, App, MIB, account, auth, batch, meter, ms, request, stalled, write},
    proxy::until,
};

#[tokio::test]
async fn a_rest_api_under_nest_is_metered_however_its_paths_are_spelled() {
    let (meter, _) = meter(
        "routes.send = { path = '/v1/channels/{channel}/lines', ops = 2 }
         routes.read = { path = '/v1/channels/{channel}', method = 'GET', ops = 0 }
         windows.lines = { limit = 1, scope = 'channel', routes = ['send', 'read'] }",
    );
    let api = Router::new().route("/channels/{c}", get("")).route("/{*any}", post(""));
    let app = Router::new().nest("/v1", api.layer(meter.layer())).layer(map_request(auth::<Body>));
    let send = async |method, path| Answer::of(&app, request(method, path), "").await;

    assert_eq!(send("POST", "/v1/channels/a/lines").await.header("ratelimit-remaining"), Some("0"));
    for (method, path) in [
        ("POST", "/v1/channels/a/lines?x=1"),
        ("POST", "/v1/CHANNELS/a/Lines/"),
        ("POST", "/v1/%63hannels/%61/line%73"),
        ("POST", "http://host.example/v1/channels/a/lines#x"),
        ("GET", "/v1/channels/%61"),
    ] {
        assert_eq!(send(method, path).await.limited(), ("lines", 1_000), "{path}");
    }
    assert_eq!(send("HEAD", "/v1/channels/a").await.status, 429);
    assert_eq!(send("POST", "/v1/channels/A/lines").await.status, 200);
}

#[tokio::test]
async fn a_built_in_route_is_metered_after_a_layer_has_rewritten_its_path() {
    let app = App::new("");
    let trim = |mut request: Request| {
        *request.uri_mut() = request.uri().path().trim_end_matches('/').parse().unwrap();
        request
    };
    let outer = Router::new().fallback_service(MapRequest::new(app.router.clone(), trim));
    assert_eq!(Answer::of(&outer, write("createRecord//"), "{}").await.status, 200);
    assert_eq!(app.spent().await, (1, 2));
}

#[tokio::test]
async fn an_uncounted_body_is_streamed_and_neither_limited_nor_charged() {
    let app = App::new("routes.import = { path = '/import', ops = 5, count_bytes = false }");
    let head = request("POST", "/import").header("content-encoding", "gzip");
    assert_eq!(app.send(head, vec![0; 9 * MIB]).await.body.len(), 9 * MIB);
    tokio::select! {
        _ = app.send(request("POST", "/import"), stalled("")) => panic!("the body never ends"),
        () = until("the handler is called", async || app.handled() == 2) => {}
    }
    assert_eq!(app.spent().await, (10, 0));
}

#[tokio::test]
async fn refused_attempts_spend_calls_and_the_next_is_refused_unread() {
    let app = App::new("calls = { per_second = 10, burst = 3 }");
    app.send(write("applyWrites"), "bad").await.refused(400, "InvalidRequest");
    app.send(write("putRecord"), vec![0; 3 * MIB]).await.refused(413, "PayloadTooLarge");
    app.send(write("putRecord").header("x-refund", ""), "").await;
    for _ in 0..3 {
        assert_eq!(app.send(write("applyWrites"), stalled("")).await.limited(), ("calls", 100));
    }
    app.clock.advance(ms(100));
    assert_eq!(app.send(write("applyWrites"), batch(1)).await.status, 200);
}

#[tokio::test]
async fn a_hang_up_a_panic_and_a_dropped_permit_each_free_their_place() {
    let app = App::new("calls.in_flight = 1");
    let is_free = async || app.send(write("putRecord"), "").await.status == 200;

    for head in [write("applyWrites"), write("putRecord").header("content-length", 1)] {
        let mut caller = app.send(head, stalled("")).boxed();
        assert!((&mut caller).now_or_never().is_none());
        assert_eq!(app.send(write("putRecord"), "").await.limited(), ("in_flight", 100));
        drop(caller);
        assert!(is_free().await);
    }

    let permit = app.meter.charge(&account("alice"), &Call::new("send")).await.unwrap();
    assert!(!is_free().await);
    drop(permit);
    assert!(is_free().await);

    let panics = async || -> () { std::panic::resume_unwind(Box::new("a bug")) };
    let router =
        Router::new().fallback(panics).layer(app.meter.layer()).layer(map_request(auth::<Body>));
    let task = tokio::spawn(async move { Answer::of(&router, write("putRecord"), "").await });
    assert!(task.await.unwrap_err().is_panic());
    assert!(is_free().await);
}

#[tokio::test]
async fn the_manuals_config_meters_the_writes_to_spaces() {
    let mut blocks = include_str!("../../../docs/config.md").split("```toml");
    let config = blocks.find(|block| block.contains("com.atproto.space.")).unwrap();
    let app = App::new(config.split("```").next().unwrap());
    let space = |method| request("POST", &format!("/xrpc/com.atproto.space.{method}"));

    for method in ["createRecord", "putRecord", "deleteRecord"] {
        assert_eq!(app.send(space(method), "{}").await.status, 200);
    }
    assert_eq!(app.send(space("APPLYWRITES/"), batch(200)).await.status, 200);
    app.send(space("applyWrites"), batch(201)).await.refused(400, "InvalidRequest");
    assert_eq!(app.spent().await, (203, 6 + batch(200).len() as u64));
}

#[tokio::test]
async fn an_app_without_the_built_in_routes_pays_for_each_element_of_its_own_batch() {
    let app = App::new(
        "meter.builtin_routes = false
         routes.bulk = { path = '/{project}/{*rest}', ops = 2, batch = '/items', max_batch_writes = 3 }",
    );
    let send = async |body: &'static str| app.send(write("applyWrites"), body).await;

    assert_eq!(send(r#"{"items": [1, 2, 3], "writes": []}"#).await.status, 200);
    assert_eq!(send(r#"{"items": []}"#).await.status, 200);
    assert_eq!(
        send(r#"{"items": [1, 2, 3, 4]}"#).await.refused(400, "InvalidRequest"),
        "the batch has 4 writes, and the most that can be admitted is 3"
    );
    let message = send(r#"{"writes": [1]}"#).await.refused(400, "InvalidRequest");
    assert!(message.contains("no `items` array"), "{message}");
    assert_eq!(app.send(request("POST", "/com.atproto.repo.putRecord"), "{}").await.status, 200);
    assert_eq!((app.spent().await.0, app.handled()), (9, 3));
}
