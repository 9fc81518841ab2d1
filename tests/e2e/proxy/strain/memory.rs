//! Floods of connections, under the recommended config, in a process whose memory is capped.
//! `DIDBOT_STRAIN_CONNECTIONS` sets the size of a flood.

use std::convert::Infallible;

use axum::{
    body::{Body, Bytes},
    extract::Request,
    http::StatusCode,
};
use futures_util::{StreamExt, stream};
use hyper_util::rt::TokioIo;
use sha2::{Digest, Sha256};
use tokio::{
    io::{AsyncReadExt, AsyncWriteExt},
    net::TcpStream,
    sync::Notify,
};

use super::*;

const TOTAL: u64 = 256 * MIB;
const ACCOUNTS: usize = 200;
const WEBSOCKET: &str =
    "GET /firehose HTTP/1.1\r\nhost: pds\r\nconnection: upgrade\r\nupgrade: websocket\r\n\r\n";

fn flood_size() -> usize {
    env::var("DIDBOT_STRAIN_CONNECTIONS").map_or(1_500, |count| count.parse().unwrap())
}

/// It reads every body, has an answer with no end, and echoes a WebSocket's bytes.
fn pds() -> Router {
    let endless = async || {
        Body::from_stream(stream::repeat(Ok::<_, Infallible>(Bytes::from_static(&[0; 16_384]))))
    };
    let websocket = async |request: Request| {
        tokio::spawn(async {
            let socket = TokioIo::new(hyper::upgrade::on(request).await.ok()?);
            let (mut from, mut to) = tokio::io::split(socket);
            tokio::io::copy(&mut from, &mut to).await.ok()
        });
        (StatusCode::SWITCHING_PROTOCOLS, [("connection", "upgrade"), ("upgrade", "websocket")])
    };
    let sink = async |body: Body| body.into_data_stream().count().await.to_string();
    Router::new().route("/endless", get(endless)).route("/firehose", get(websocket)).fallback(sink)
}

/// Sends a flood of `request`s that then stall, beside a quiet firehose and a slow upload. Those
/// two must outlast it, and a write must get through at its height.
async fn withstands(mode: &str, request: impl Fn(usize) -> Vec<u8>) {
    static ONE_AT_A_TIME: tokio::sync::Mutex<()> = tokio::sync::Mutex::const_new(());
    let _turn = ONE_AT_A_TIME.lock().await;
    allow_many_sockets();
    let cap = format!("-d {}", (2 * TOTAL) >> 10);
    let proxy = under_ulimit(&cap, &init::recommended(mode), pds()).await;

    let mut firehose = wire::send(&proxy.url, &[WEBSOCKET.as_bytes()]).await;
    assert!(firehose.read(&mut [0; 1_024]).await.unwrap() > 0);
    let head = wire::head(UPLOAD, "did:plc:slow", "", 100_000);
    let mut upload = wire::send(&proxy.url, &[head.as_bytes()]).await;

    let is_over = Notify::new();
    let flood = async {
        let mut stalled: Vec<TcpStream> = Vec::new();
        for number in 0..flood_size() {
            let mut stream = wire::send(&proxy.url, &[]).await;
            // The proxy may have closed it already.
            stream.write_all(&request(number)).await.ok();
            stalled.push(stream);
        }
        for encoding in ["identity", "gzip"] {
            let batch = wire::encode(encoding, br#"{"writes":[{}]}"#);
            let write = post(&proxy, APPLY, ALICE).header("content-encoding", encoding);
            assert_eq!(json_of(write.body(batch)).await.0, 200);
        }
        is_over.notify_one();
        stalled
    };
    let trickle = async {
        let mut left = 100_000;
        while timeout(Duration::from_secs(1), is_over.notified()).await.is_err() {
            left -= upload.write(b" ").await.unwrap();
        }
        upload.write_all(&vec![b' '; left]).await.unwrap();
        wire::status(upload).await
    };
    let (_stalled, uploaded) = tokio::join!(flood, trickle);
    assert_eq!(uploaded, Some(200));
    firehose.write_u8(7).await.unwrap();
    assert_eq!(firehose.read_u8().await.unwrap(), 7);

    let peak = proxy.memory("VmHWM");
    println!("{}: {} MiB", thread::current().name().unwrap(), peak / MIB);
    assert!(peak < TOTAL, "{} MiB", peak / MIB);
}

fn login(_: usize) -> Vec<u8> {
    let head = "POST /xrpc/com.atproto.server.createSession HTTP/1.1\r\nhost: pds\r\n\
                content-length: 100000\r\n\r\n";
    [head.as_bytes(), &[b' '; 60_000]].concat()
}

fn write(number: usize, path: &str, encoding: &str, start: &[u8]) -> Vec<u8> {
    let account = format!("did:plc:{}", number % ACCOUNTS);
    let head = wire::head(path, &account, &format!("content-encoding: {encoding}\r\n"), 900_000);
    [head.as_bytes(), start].concat()
}

fn batch(number: usize) -> Vec<u8> {
    write(number, APPLY, "identity", &[b' '; 60_000])
}

fn unread(_: usize) -> Vec<u8> {
    b"GET /endless HTTP/1.1\r\nhost: pds\r\n\r\n".into()
}

#[tokio::test]
async fn stalled_logins_keep_to_the_total() {
    withstands("enforce", login).await;
}

#[tokio::test]
async fn stalled_batches_keep_to_the_total() {
    withstands("enforce", batch).await;
}

#[tokio::test]
async fn callers_that_do_not_read_keep_to_the_total() {
    withstands("enforce", unread).await;
}

#[tokio::test]
async fn websockets_keep_to_the_total() {
    withstands("enforce", |_| WEBSOCKET.into()).await;
}

/// Too long for a small body, and it fills the largest window.
fn large_brotli(number: usize) -> Vec<u8> {
    write(number, UPLOAD, "br", &[wire::BROTLI_GIANT, &[0; 66_000]].concat())
}

#[tokio::test]
async fn compressed_bodies_among_all_others_keep_to_the_total() {
    let gzip = wire::encode("gzip", &[b' '; 60_000]);
    let giant =
        wire::head(CREATE, "did:plc:giant", "content-encoding: br\r\n", wire::BROTLI_GIANT.len());
    for mode in ["enforce", "shadow"] {
        withstands(mode, |number| match (number % 6, number / 6) {
            _ if number == 0 => [giant.as_bytes(), wire::BROTLI_GIANT].concat(),
            (0, number) => large_brotli(number),
            (1, number) => write(number + ACCOUNTS / 2, APPLY, "gzip", &gzip),
            (2, number) => write(number, APPLY, "identity", &[b' '; 70_000]),
            (3, number) => batch(number),
            (4, number) => unread(number),
            (_, number) => login(number),
        })
        .await;
    }
}

#[tokio::test]
async fn held_writes_keep_to_the_total() {
    let head = |number| wire::head(CREATE, &format!("did:plc:{}", number % ACCOUNTS), "", 60_000);
    // The relay's bucket lets 25 through in a second.
    withstands("enforce", |number| [head(number).as_bytes(), &[b' '; 60_000]].concat()).await;
}

#[tokio::test]
async fn a_small_brotli_body_that_the_pds_does_not_read_leaves_the_decoder_to_others() {
    let (release, arrived) =
        (std::sync::Arc::new(Notify::new()), tokio::sync::watch::Sender::new(false));
    let slow = {
        let (release, arrived) = (release.clone(), arrived.clone());
        async move |body: Body| {
            arrived.send_replace(true);
            release.notified().await;
            let body = axum::body::to_bytes(body, usize::MAX).await.unwrap();
            Sha256::digest(body).to_vec()
        }
    };
    let proxy = in_front_of(echo().route(UPLOAD, axum::routing::post(slow)), &frozen(10, "")).await;
    let blob = b"0123456789a".repeat(1_500_000);
    let mut encoder = brotli::CompressorWriter::new(Vec::new(), 4096, 2, 22);
    std::io::Write::write_all(&mut encoder, &blob).unwrap();
    let small = encoder.into_inner();
    assert!(small.len() < 60_000);

    let upload = post(&proxy, UPLOAD, "did:plc:bob").header("content-encoding", "br").body(small);
    let beside = async {
        arrived.subscribe().wait_for(|has_arrived| *has_arrived).await.unwrap();
        let record = compressed(&proxy, ALICE, "br", wire::encode("br", b"{}"));
        assert_eq!(json_of(record).await.0, 200);
        release.notify_one();
    };
    let (answer, ()) = tokio::join!(upload.send(), beside);
    assert_eq!(answer.unwrap().bytes().await.unwrap()[..], Sha256::digest(&blob)[..]);
}

#[tokio::test]
async fn an_account_that_stalls_large_brotli_bodies_leaves_a_decoder_for_another() {
    let proxy = in_front_of(echo(), &stock_config("")).await;
    let noise = (0..4_000_u32).flat_map(|n| Sha256::digest(n.to_le_bytes()));
    let large = wire::encode("br", &Vec::from_iter(noise));
    let head = |did| wire::head(UPLOAD, did, "content-encoding: br\r\n", large.len());

    let mut stalled = Vec::new();
    for _ in 0..4 {
        stalled.push(wire::send(&proxy.url, &[head(ALICE).as_bytes(), &large[..100_000]]).await);
    }
    for _ in 0..3 {
        let upload = wire::send(&proxy.url, &[head("did:plc:bob").as_bytes(), &large]).await;
        assert_eq!(wire::status(upload).await, Some(200));
    }
}
