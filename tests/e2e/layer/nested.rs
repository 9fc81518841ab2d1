//! More than one layer on a request's way, and refusals in the app's own format.

use axum::{Router, body::Body, middleware::map_request, routing::post};
use didbot_serve::write_meter::{Call, Refusal, WriteMeter, WriteMeterLayer};
use http::StatusCode;
use tower::ServiceExt;

use crate::harness::app::{Answer, account, auth, meter, write};

fn app(inner: WriteMeterLayer, outer: WriteMeterLayer) -> Router {
    let inner =
        Router::new().route("/com.atproto.repo.putRecord", post(async || "{}")).layer(inner);
    Router::new().nest("/xrpc", inner).layer(outer).layer(map_request(auth::<Body>))
}

async fn ops_left(meter: &WriteMeter) -> u64 {
    meter.budget(&account("alice")).await.ops().unwrap().remaining().unwrap()
}

async fn spend(meter: &WriteMeter, ops: u32) {
    drop(meter.charge(&account("alice"), &Call::new("import").with_ops(ops)).await.unwrap());
}

fn as_teapot(refusal: &Refusal) -> (StatusCode, String) {
    (StatusCode::IM_A_TEAPOT, format!("{} {:?}", refusal.status().as_u16(), refusal.limit()))
}

#[tokio::test]
async fn one_meter_that_is_layered_twice_charges_once() {
    let (meter, _clock) = meter("calls.in_flight = 1");
    let answer = Answer::of(&app(meter.layer(), meter.layer()), write("putRecord"), "{}").await;
    assert_eq!((answer.status, answer.header("ratelimit-remaining")), (200, Some("999")));
    assert_eq!(ops_left(&meter).await, 999);
}

#[tokio::test]
async fn two_meters_both_charge_and_the_headers_tell_the_tighter() {
    let ((tight, _), (loose, _)) = (meter("writes.ops_burst = 300"), meter(""));
    for (app, left) in
        [(app(tight.layer(), loose.layer()), "299"), (app(loose.layer(), tight.layer()), "298")]
    {
        let answer = Answer::of(&app, write("putRecord"), "{}").await;
        assert_eq!(
            [answer.header("ratelimit-limit"), answer.header("ratelimit-remaining")],
            [Some("300"), Some(left)]
        );
    }
    assert_eq!(ops_left(&loose).await, 998);
}

#[tokio::test]
async fn a_refusal_by_the_inner_meter_spends_nothing_in_the_outer() {
    let ((inner, _), (outer, _)) = (
        meter("writes.ops_burst = 300"),
        meter("windows.one = { limit = 1, routes = ['putRecord'] }"),
    );
    spend(&inner, 300).await;
    spend(&outer, 999).await;
    for (layer, status) in [(inner.layer(), 429), (inner.layer().on_refusal(as_teapot), 418)] {
        let answer = Answer::of(&app(layer, outer.layer()), write("putRecord"), "{}").await;
        assert_eq!((answer.status, answer.header("ratelimit-limit")), (status, Some("300")));
        assert_eq!(ops_left(&outer).await, 1);
    }
}

#[tokio::test]
async fn on_refusal_makes_the_status_and_the_body_and_the_layer_adds_the_wait() {
    let (meter, _clock) = meter("");
    spend(&meter, 1_000).await;
    let app = app(meter.layer(), meter.layer().on_refusal(as_teapot));
    let answer = Answer::of(&app, write("putRecord"), "{}").await;
    assert_eq!((answer.status, &answer.body[..]), (418, &br#"429 Some("ops")"#[..]));
    assert_eq!(
        [answer.header("retry-after"), answer.header("retry-after-ms")],
        [Some("1"), Some("1000")]
    );
    let nobody = http::Request::post("/xrpc/com.atproto.repo.putRecord");
    assert_eq!(Answer::of(&app, nobody, "{}").await.body, "401 None");
}

#[tokio::test]
async fn a_refused_response_holds_its_refusal() {
    let (meter, _clock) = meter("");
    spend(&meter, 1_000).await;
    for layer in [meter.layer(), meter.layer().on_refusal(as_teapot)] {
        let request = write("putRecord").body(Body::empty()).unwrap();
        let response = app(meter.layer(), layer).oneshot(request).await.unwrap();
        assert_eq!(response.extensions().get::<Refusal>().unwrap().limit(), Some("ops"));
    }
}
