//! The layer under each way of stacking it, with many callers at once.

use std::convert::Infallible;

use axum::{Router, body::Body, extract::Request, middleware::map_request, routing::post};
use didbot_serve::write_meter::Account;
use futures_util::future::join_all;
use http::Response;
use http_body_util::Full;
use hyper::{body::Incoming, server::conn::http1};
use hyper_util::{rt::TokioIo, service::TowerToHyperService};
use tower::{ServiceBuilder, ServiceExt};

use crate::harness::app::{Answer, account, auth, chunked, meter, request, write};

const PATH: &str = "/xrpc/com.atproto.repo.createRecord";

async fn assert_1000_of_1500_pass<F>(send: impl Fn(usize) -> F)
where
    F: Future<Output = u16> + Send + 'static,
{
    let statuses = join_all((0..1_500).map(|n| tokio::spawn(send(n)))).await;
    let count =
        |status| statuses.iter().filter(|joined| *joined.as_ref().unwrap() == status).count();
    assert_eq!((count(200), count(429)), (1_000, 500));
}

#[tokio::test(flavor = "multi_thread", worker_threads = 4)]
async fn exactly_1000_of_1500_pass_through_clones_route_layer_and_nest() {
    let ((meter, _), routes) = (meter(""), || Router::new().route(PATH, post("")));
    let app = Router::new()
        .nest("/0", routes().layer(meter.layer()))
        .nest("/1", routes().route_layer(meter.clone().layer()))
        .merge(Router::new().nest("/2", routes()).layer(meter.layer().clone()))
        .layer(map_request(auth::<Body>));
    assert_1000_of_1500_pass(|n| {
        let (app, head) = (app.clone(), request("POST", &format!("/{}{PATH}", n % 3)));
        let body = if n % 2 == 0 { chunked("{}") } else { "{}".into() };
        async move { Answer::of(&app, head, body).await.status }
    })
    .await;
}

#[tokio::test(flavor = "multi_thread", worker_threads = 4)]
async fn exactly_1000_of_1500_pass_on_plain_hyper() {
    let service = ServiceBuilder::new()
        .map_request(|mut request: Request<Incoming>| {
            request.extensions_mut().insert::<Account>(account("alice"));
            request
        })
        .layer(meter("").0.layer())
        .service_fn(async |_: Request| Ok::<_, Infallible>(Response::new(Full::default())));
    assert_1000_of_1500_pass(|_| {
        let ((client, server), service) = (tokio::io::duplex(1_024), service.clone());
        async move {
            let service = TowerToHyperService::new(service);
            tokio::spawn(http1::Builder::new().serve_connection(TokioIo::new(server), service));
            let handshake = hyper::client::conn::http1::handshake(TokioIo::new(client));
            let (mut sender, connection) = handshake.await.unwrap();
            tokio::spawn(connection);
            let request = write("createRecord").body(Body::from("{}")).unwrap();
            sender.send_request(request).await.unwrap().status().as_u16()
        }
    })
    .await;
}

#[tokio::test]
async fn the_service_that_was_polled_ready_is_called_and_keeps_its_error() {
    // A concurrency limit panics if a clone that was not polled is called.
    let service = ServiceBuilder::new()
        .layer(meter("calls.in_flight = 1").0.layer())
        .concurrency_limit(1)
        .service_fn(async |_: Request| Err::<Response<Body>, _>("its own error"));
    for body in [chunked("read first"), "streamed".into()] {
        let request = write("putRecord").extension(account("alice")).body(body).unwrap();
        assert_eq!(service.clone().oneshot(request).await.unwrap_err(), "its own error");
    }
}
