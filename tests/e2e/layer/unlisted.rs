//! Writes that match none of the config's routes.

use axum::{
    Router,
    body::Body,
    extract::FromRequestParts,
    middleware::map_request,
    routing::{any, post},
};
use didbot_serve::write_meter::{WriteMeter, WriteMeterLayer, WritesSection};
use http::{Request, StatusCode, request::Parts};
use metrics_exporter_prometheus::PrometheusBuilder;

use super::Log;
use crate::harness::app::{Answer, App, MIB, account, auth, meter, request};

fn notes(layer: WriteMeterLayer) -> Router {
    let router = Router::new().route("/notes", post("")).route("/files/{*name}", any("the app's"));
    router.layer(layer).layer(map_request(auth::<Body>))
}

async fn ops_spent(meter: &WriteMeter) -> u64 {
    1_000 - meter.budget(&account("alice")).await.ops().unwrap().remaining().unwrap()
}

#[tokio::test]
async fn a_router_that_is_only_wrapped_is_metered_in_memory() {
    let writes =
        WritesSection { ops_per_hour: Some(1), ops_burst: Some(200), ..Default::default() };
    let app = notes(WriteMeterLayer::new(&writes).unwrap());
    for left in (0..200).rev() {
        let answer = Answer::of(&app, request("POST", "/notes"), "hello").await;
        assert_eq!(answer.header("ratelimit-remaining"), Some(&*left.to_string()));
    }
    assert_eq!(Answer::of(&app, request("POST", "/notes"), "hello").await.limited().0, "ops");
}

#[tokio::test]
async fn every_method_that_writes_costs_one_op_and_its_bytes_and_no_other_does() {
    let app = App::new("routes.renamed = { path = '/old', ops = 7 }");
    for method in ["POST", "PUT", "PATCH", "DELETE", "GET", "HEAD", "OPTIONS"] {
        assert_eq!(app.send(request(method, "/new"), "12345").await.status, 200);
    }
    assert_eq!(app.spent().await, (4, 20));
    app.send(request("PUT", "/old"), vec![0; 2 * MIB + 1]).await.refused(413, "PayloadTooLarge");
}

#[tokio::test]
async fn the_config_can_free_all_of_them_or_one_route() {
    for config in ["meter.unlisted = 'free'", "routes.hook = { path = '/hook', payer = 'nobody' }"]
    {
        let app = App::new(config);
        for head in [request("POST", "/hook"), Request::post("/hook")] {
            let answer = app.send(head, vec![0; 3 * MIB]).await;
            assert_eq!((answer.status, answer.header("ratelimit-name")), (200, None));
        }
        assert_eq!(app.spent().await, (0, 0));
    }
}

#[tokio::test]
async fn a_route_for_any_method_charges_them_all() {
    let app = App::new("routes.rpc = { method = 'ANY', path = '/rpc', ops = 10 }");
    for method in ["GET", "HEAD", "POST", "PUT", "PROPFIND"] {
        app.send(request(method, "/rpc"), "").await;
    }
    assert_eq!(app.spent().await, (50, 0));
}

#[tokio::test]
async fn an_xrpc_method_is_free_only_on_a_pds_and_only_where_the_app_serves_xrpc() {
    for (config, path, ops) in [
        ("", "/xrpc/com.example.doThing", 0),
        ("", "/pds/xrpc/com.example.doThing", 0),
        ("", "/files/xrpc/com.example.doThing", 1),
        ("meter.builtin_routes = false", "/xrpc/com.example.doThing", 1),
    ] {
        let (meter, _clock) = meter(config);
        Answer::of(&notes(meter.layer()), request("POST", path), "").await;
        assert_eq!(ops_spent(&meter).await, ops, "{config} {path}");
    }
}

#[tokio::test]
async fn a_file_whose_name_spells_the_budgets_path_is_the_apps() {
    for config in ["", "meter.builtin_routes = false"] {
        let app = notes(meter(config).0.layer());
        let file = Answer::of(&app, request("GET", "/files/xrpc/_budget"), "").await;
        assert_eq!(file.body, "the app's");
        let budget = Answer::of(&app, request("GET", "/xrpc/_budget"), "").await;
        assert_eq!(budget.json()["ops"]["remaining"], 1_000);
        let nested = Answer::of(&app, request("GET", "/pds/xrpc/_budget"), "").await;
        assert_eq!(nested.status, if config.is_empty() { 200 } else { 404 });
    }
}

#[tokio::test]
async fn each_route_is_logged_once_by_its_pattern_and_made_up_paths_hide_none() {
    let log = Log::start();
    let app = notes(meter("routes.renamed.path = '/old'").0.layer());
    for number in 0..100 {
        Answer::of(&app, request("POST", &format!("/nowhere/{number}")), "").await;
    }
    for number in 0..10 {
        Answer::of(&app, request("PUT", &format!("/files/{number}")), "").await;
        Answer::of(&app, request("POST", "/notes"), "").await;
    }
    let lines = [r#"method="PUT" path="/files/{*name}""#, r#"path="/notes""#, "/nowhere/", "WARN"];
    assert_eq!(lines.map(|text| log.count(text)), [1, 1, 16, 18]);
}

#[tokio::test]
async fn one_with_no_account_passes_and_is_logged_once_and_counted() {
    let (log, recorder) = (Log::start(), PrometheusBuilder::new().build_recorder());
    let _recording = metrics::set_default_local_recorder(&recorder);
    let app = notes(meter("").0.layer());
    for _ in 0..3 {
        let answer = Answer::of(&app, Request::post("/notes"), vec![0; 3 * MIB]).await;
        assert_eq!((answer.status, answer.header("ratelimit-name")), (200, None));
    }
    assert_eq!(log.count("passes unmetered"), 1);
    assert!(recorder.handle().render().contains("\ndidbot_unmetered_writes_total 3\n"));
}

struct Signed;

impl FromRequestParts<()> for Signed {
    type Rejection = StatusCode;

    async fn from_request_parts(parts: &mut Parts, (): &()) -> Result<Self, StatusCode> {
        parts.headers.get("x-signed").map(|_| Self).ok_or(StatusCode::IM_A_TEAPOT)
    }
}

#[tokio::test]
async fn an_extractors_rejection_means_no_account_and_is_not_the_answer() {
    let (meter, _clock) = meter("");
    let app = notes(meter.layer().authenticate_with((), |_: &Signed| Some(account("alice"))));
    for (head, ops) in
        [(Request::post("/notes"), 0), (Request::post("/notes").header("x-signed", ""), 1)]
    {
        assert_eq!((Answer::of(&app, head, "").await.status, ops_spent(&meter).await), (200, ops));
    }
}

#[tokio::test]
async fn a_meter_that_is_layered_twice_charges_it_once() {
    let (meter, _clock) = meter("");
    let app = notes(meter.layer()).layer(meter.layer()).layer(map_request(auth::<Body>));
    Answer::of(&app, request("POST", "/notes"), "").await;
    assert_eq!(ops_spent(&meter).await, 1);
}

#[tokio::test]
async fn a_scope_that_neither_a_path_nor_an_account_has_is_named_once() {
    let log = Log::start();
    let app = App::new(
        "routes.send.path = '/rooms/{room}'
         windows.lines = { routes = ['send'], scope = 'channel', limit = 1 }",
    );
    for _ in 0..3 {
        assert_eq!(app.send(request("POST", "/rooms/7"), "").await.status, 200);
    }
    assert_eq!(log.count("windows.lines.scope: a call did not spend this limit"), 1);
}

#[tokio::test]
async fn a_request_is_not_free_for_looking_like_a_free_route_or_an_xrpc_method() {
    let (meter, _clock) =
        meter("routes.preview = { path = '/{project}/preview', payer = 'nobody' }");
    let app =
        Router::new().route("/{project}/preview", post("")).route("/{project}/{item}", any(""));
    let app = app.layer(meter.layer()).layer(map_request(auth::<Body>));
    for (path, spent) in [("/a/preview", 0), ("/a/PREVIEW", 1), ("/xrpc/a.b.c", 2)] {
        assert_eq!(Answer::of(&app, request("POST", path), "").await.status, 200);
        assert_eq!(ops_spent(&meter).await, spent, "{path}");
    }
}
