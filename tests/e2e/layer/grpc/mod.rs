//! The manual's recipe and config for tonic, with tonic's client over a socket.

mod notes;
mod recipe;

use bytes::Bytes;
use didbot_serve::write_meter::{ManualClock, WriteMeter};
use futures_util::{StreamExt, TryStreamExt, stream};
use http::Method;
use tonic::{Code, Status, transport::server::TcpIncoming};

use self::notes::Client;
use crate::harness::app::{MIB, account, meter, ms};

const PAGE: &str = include_str!("../../../../docs/grpc.md");

fn start() -> (Client, WriteMeter, ManualClock) {
    let config = PAGE.split_once("```toml").unwrap().1.split_once("```").unwrap().0;
    let (meter, clock) = meter(config);
    let incoming = TcpIncoming::bind("127.0.0.1:0".parse().unwrap()).unwrap();
    let client = Client {
        address: incoming.local_addr().unwrap(),
        key: "alices-key",
        http_method: Method::POST,
    };
    tokio::spawn(recipe::serve(notes::routes(), meter.clone(), incoming));
    (client, meter, clock)
}

/// Sends `count` copies of `note`, and reads the answer to its status.
async fn send(
    client: &Client,
    method: &str,
    note: &str,
    count: usize,
) -> Result<Vec<Bytes>, Status> {
    let notes = stream::repeat(Bytes::from(note.to_owned())).take(count);
    client.call(method, notes).await?.try_collect().await
}

fn header<'a>(status: &'a Status, name: &str) -> Option<&'a str> {
    status.metadata().get(name).map(|value| value.to_str().unwrap())
}

#[test]
fn the_manual_prints_the_recipe_that_is_tested() {
    assert!(PAGE.contains(include_str!("recipe.rs")));
}

#[tokio::test]
async fn a_refusal_is_resource_exhausted_with_a_true_wait() {
    let (client, _, clock) = start();
    send(&client, "Import", "a", 1_002).await.unwrap();
    let status = send(&client, "Add", "hello", 1).await.unwrap_err();
    assert_eq!(status.code(), Code::ResourceExhausted);
    assert!(status.message().starts_with("rate limit `ops` exceeded"), "{status}");
    assert_eq!(
        ["grpc-retry-pushback-ms", "retry-after-ms", "ratelimit-name"]
            .map(|name| header(&status, name)),
        [Some("3000"), Some("3000"), Some("ops")]
    );

    clock.advance(ms(2_999));
    let status = send(&client, "Add", "hello", 1).await.unwrap_err();
    assert_eq!(header(&status, "grpc-retry-pushback-ms"), Some("1"));
    clock.advance(ms(1));
    assert_eq!(send(&client, "Add", "hello", 1).await.unwrap(), ["hello"]);
}

#[tokio::test]
async fn a_message_is_charged_with_its_prefix_and_one_that_is_refused_is_free() {
    let (client, meter, _clock) = start();
    send(&client, "Add", "hello", 1).await.unwrap();

    let status = send(&client, "Add", &"x".repeat(MIB), 1).await.unwrap_err();
    assert_eq!(status.code(), Code::ResourceExhausted);
    assert_eq!(header(&status, "grpc-retry-pushback-ms"), Some("-1"));
    let stranger = Client { key: "mallorys-key", ..client };
    assert_eq!(send(&stranger, "Add", "hello", 1).await.unwrap_err().code(), Code::Unauthenticated);

    let budget = meter.budget(&account("alice")).await;
    let left = [budget.ops(), budget.bytes()].map(|bucket| bucket.unwrap().remaining().unwrap());
    assert_eq!(left, [999, 8 * MIB as u64 - 10]);
}

#[tokio::test]
async fn a_stream_that_stays_open_is_answered_as_it_goes() {
    let (client, meter, _clock) = start();
    let notes = stream::iter([Bytes::from("first")]).chain(stream::pending());
    let mut echoes = client.call("Watch", notes).await.unwrap();
    assert_eq!(echoes.message().await.unwrap().unwrap(), "first");
    assert_eq!(meter.budget(&account("alice")).await.ops().unwrap().remaining(), Some(999));
}

#[tokio::test]
async fn a_call_with_another_http_method_is_charged_too() {
    let (client, meter, _clock) = start();
    let client = Client { http_method: Method::PUT, ..client };
    assert_eq!(send(&client, "Add", "hello", 1).await.unwrap(), ["hello"]);
    assert_eq!(meter.budget(&account("alice")).await.ops().unwrap().remaining(), Some(999));
}
