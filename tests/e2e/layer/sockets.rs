//! What a caller sees on a real connection.

use didbot_serve::write_meter::Call;
use tokio::{
    io::{AsyncReadExt, AsyncWriteExt},
    net::{TcpListener, TcpStream},
};

use crate::{
    harness::app::{App, account, batch},
    proxy::until,
};

const CONFIG: &str = "limits.max_blob_bytes = '30 MB'\nwrites.bytes_burst = '30 MB'";

struct Caller(TcpStream);

impl Caller {
    /// Serves `app`, and sends the head of alice's request.
    async fn start(app: &App, route: &str, headers: &str) -> Self {
        let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
        let mut caller = Self(TcpStream::connect(listener.local_addr().unwrap()).await.unwrap());
        tokio::spawn(axum::serve(listener, app.router.clone()).into_future());
        let line = format!("POST /xrpc/com.atproto.repo.{route} HTTP/1.1");
        caller.send(format!("{line}\r\nhost: x\r\nx-account: alice\r\n{headers}\r\n\r\n")).await;
        caller
    }

    async fn send(&mut self, bytes: impl AsRef<[u8]>) {
        self.0.write_all(bytes.as_ref()).await.unwrap();
    }

    async fn head(&mut self) -> String {
        let mut head = String::new();
        while !head.ends_with("\r\n\r\n") {
            head.push(self.0.read_u8().await.unwrap().into());
        }
        head
    }

    async fn status(&mut self) -> u16 {
        self.head().await[9..12].parse().unwrap()
    }
}

async fn with_no_ops_left() -> App {
    let app = App::new(CONFIG);
    drop(app.meter.charge(&account("alice"), &Call::new("all").with_ops(1_000)).await.unwrap());
    app
}

#[tokio::test(flavor = "multi_thread")]
async fn a_refused_30_mb_upload_reads_its_429_twenty_times_out_of_twenty() {
    let (app, upload) = (with_no_ops_left().await, vec![0; 30_000_000]);
    for _ in 0..20 {
        let mut caller = Caller::start(&app, "uploadBlob", "content-length: 30000000").await;
        caller.send(&upload).await;
        assert_eq!(caller.status().await, 429);
    }
}

#[tokio::test(flavor = "multi_thread")]
async fn a_caller_that_sends_expect_and_does_not_wait_reads_its_429() {
    let headers = "content-length: 30000000\r\nexpect: 100-continue";
    let mut caller = Caller::start(&with_no_ops_left().await, "uploadBlob", headers).await;
    caller.send(vec![0; 30_000_000]).await;
    assert_eq!(caller.status().await, 429);
}

#[tokio::test]
async fn a_caller_that_waits_is_never_asked_for_a_refused_body_and_is_let_go() {
    let headers = "content-length: 9\r\nexpect: 100-continue";
    let mut caller = Caller::start(&with_no_ops_left().await, "uploadBlob", headers).await;
    let mut all = String::new();
    caller.0.read_to_string(&mut all).await.unwrap();
    assert!(all.starts_with("HTTP/1.1 429") && all.ends_with('}'), "{all}");
}

#[tokio::test]
async fn a_caller_that_hangs_up_frees_its_place_in_flight() {
    let app = App::new("calls.in_flight = 1");
    let mut first =
        Caller::start(&app, "applyWrites", "content-length: 9\r\nexpect: 100-continue").await;
    assert_eq!(first.status().await, 100);
    let next = async || Caller::start(&app, "putRecord", "content-length: 0").await.status().await;
    assert_eq!(next().await, 429);
    drop(first);
    until("its place is free", async || next().await == 200).await;
}

#[tokio::test]
async fn a_refusal_is_sent_before_the_body_and_does_not_ask_for_it() {
    let app = with_no_ops_left().await;
    for headers in ["content-length: 9", "content-length: 9\r\nexpect: 100-Continue"] {
        assert_eq!(Caller::start(&app, "uploadBlob", headers).await.status().await, 429);
    }
}

#[tokio::test]
async fn an_admitted_body_or_one_that_must_be_read_is_asked_for() {
    let (body, app) = (batch(2), App::new(CONFIG));
    for route in ["uploadBlob", "applyWrites"] {
        let headers = format!("content-length: {}\r\nexpect: 100-continue", body.len());
        let mut caller = Caller::start(&app, route, &headers).await;
        assert_eq!(caller.status().await, 100);
        caller.send(&body).await;
        assert_eq!(caller.status().await, 200);
    }
}

#[tokio::test(flavor = "multi_thread")]
async fn a_body_that_was_asked_for_and_then_refused_is_drained() {
    let headers = "transfer-encoding: chunked\r\nexpect: 100-continue";
    let mut caller = Caller::start(&App::new(CONFIG), "putRecord", headers).await;
    assert_eq!(caller.status().await, 100);
    caller.send(format!("1000000\r\n{}\r\n0\r\n\r\n", "x".repeat(0x100_0000))).await;
    assert_eq!(caller.status().await, 413);
}

#[tokio::test(flavor = "multi_thread")]
async fn an_upload_that_is_cut_off_reads_its_refusal_after_sending_the_rest() {
    let mut caller =
        Caller::start(&App::new(CONFIG), "uploadBlob", "transfer-encoding: chunked").await;
    caller.send(format!("3000000\r\n{}\r\n0\r\n\r\n", "x".repeat(0x300_0000))).await;
    assert_eq!(caller.status().await, 413);
}

#[tokio::test]
async fn a_caller_that_hangs_up_while_held_is_charged_nothing_and_never_handled() {
    let data = "x".repeat(0x1e_0000);
    let chunked = format!("1e0000\r\n{data}\r\n0\r\n\r\n");
    for (length, body) in
        [("content-length: 1966080", data), ("transfer-encoding: chunked", chunked)]
    {
        let app = App::new("meter.hold = '1h'\nwrites.ops_per_hour = 6\ncalls.in_flight = 1");
        let (alice, all) = (account("alice"), Call::new("all").with_ops(1_000));
        drop(app.meter.charge(&alice, &all).await.unwrap());
        let headers = format!("{length}\r\nexpect: 100-continue");
        let mut caller = Caller::start(&app, "putRecord", &headers).await;
        assert_eq!(caller.status().await, 100);
        caller.send(body).await;
        drop(caller);
        let free = Call::new("free").with_ops(0);
        until("its place is free", async || app.meter.charge(&alice, &free).await.is_ok()).await;
        assert_eq!((app.handled(), app.spent().await), (0, (1_000, 0)));
    }
}

#[tokio::test]
async fn a_chunked_body_arrives_with_its_trailers() {
    let app = App::new(CONFIG);
    let mut caller = Caller::start(&app, "putRecord", "transfer-encoding: chunked").await;
    caller.send("2\r\nab\r\n1\r\nc\r\n0\r\nx-sum: 7\r\n\r\n").await;
    let head = caller.head().await;
    assert!(head.contains("x-sum: 7") && head.contains("content-length: 3"), "{head}");
    assert_eq!(app.spent().await, (1, 3));
}

#[tokio::test]
async fn a_caller_that_breaks_off_pays_for_what_came_and_only_if_it_was_admitted() {
    for (route, status, spent) in [("uploadBlob", 422, (1, 1)), ("applyWrites", 400, (0, 0))] {
        let app = App::new(CONFIG);
        let mut caller = Caller::start(&app, route, "content-length: 100").await;
        caller.send("{").await;
        caller.0.shutdown().await.unwrap();
        assert_eq!((caller.status().await, app.spent().await), (status, spent));
    }
}
