//! An upload that is streamed uncounted, and settled for its size.

use axum::{Extension, Router, body::Bytes, routing::put};
use didbot_serve::write_meter::Spent;

use crate::harness::app::{Answer, account, chunked, meter, ms, request};

const CONFIG: &str = "
    meter.builtin_routes = false
    routes.upload = { method = 'PUT', path = '/files/{*name}', count_bytes = false }
    buckets.files = { unit = 'bytes', routes = ['upload'], per_hour = 3_600, burst = 100 }";

#[tokio::test]
async fn an_uncounted_body_is_paid_for_afterwards_and_its_debt_holds_back_the_next() {
    let (meter, clock) = meter(CONFIG);
    let store = put(async |body: Bytes| Extension(Spent::bytes(body.len() as u64)));
    let app = Router::new().route("/files/{*name}", store).layer(meter.layer());
    let app = app.layer(Extension(account("alice")));
    let upload = || Answer::of(&app, request("PUT", "/files/a/b"), chunked(vec![0; 130]));

    assert_eq!(upload().await.status, 200);
    let bytes = meter.budget(&account("alice")).await.bytes().unwrap();
    assert_eq!(bytes.remaining(), Some(bytes.burst() - 130));
    assert_eq!(upload().await.limited(), ("files", 30_000));
    clock.advance(ms(30_000));
    assert_eq!(upload().await.status, 200);
}
