//! What the proxy passes on, and how it answers when the PDS does not.

use std::sync::{
    Arc,
    atomic::{AtomicUsize, Ordering},
};

use axum::{
    body::{Body, Bytes},
    extract::Request,
    response::AppendHeaders,
};
use tokio::io::{AsyncReadExt, AsyncWriteExt};

use super::*;
use crate::harness::program::free_port;

/// Answers with the head that it was sent.
fn mirror() -> Router {
    Router::new().fallback(async |request: Request| {
        let lines = request.headers().iter().map(|(name, value)| format!("{name}: {value:?}\n"));
        let head = format!("{} {}\n{}", request.method(), request.uri(), String::from_iter(lines));
        (
            AppendHeaders([
                ("set-cookie", "a=1"),
                ("set-cookie", "b=2"),
                ("keep-alive", "timeout=5"),
            ]),
            head,
        )
    })
}

#[tokio::test]
async fn a_head_passes_as_it_came_but_for_the_hop_and_the_peer() {
    let proxy = in_front_of(mirror(), "").await;
    let request = "GET http://elsewhere/a/../%7e?q=1#fragment HTTP/1.1\r\nhost: pds.example\r\n\
        x-twice: 1\r\nx-twice: 2\r\nx-forwarded-for: 192.0.2.1\r\nx-forwarded-for: 192.0.2.2\r\n\
        connection: close, upgrade, x-hop\r\nupgrade: h2c\r\nx-hop: 1\r\n\r\n";
    let mut response = String::new();
    let mut stream = wire::send(&proxy.url, &[request.as_bytes()]).await;
    stream.read_to_string(&mut response).await.unwrap();

    let (head, seen) = response.split_once("\r\n\r\n").unwrap();
    let expected = r#"GET /a/../%7e?q=1
host: "pds.example"
x-twice: "1"
x-twice: "2"
x-forwarded-for: "192.0.2.1, 192.0.2.2, 127.0.0.1"
"#;
    assert_eq!(seen, expected);
    assert!(head.contains("set-cookie: a=1\r\nset-cookie: b=2"), "{head}");
    assert!(!head.contains("keep-alive") && !head.contains("access-control"), "{head}");
}

#[tokio::test]
async fn bodies_stream_both_ways() {
    let app = Router::new().fallback(async |body: Body| body);
    let proxy = in_front_of(app, "").await;
    let request = "GET /stream HTTP/1.1\r\nhost: pds\r\ntransfer-encoding: chunked\r\n\r\n";
    let mut stream = wire::send(&proxy.url, &[request.as_bytes()]).await;

    for chunk in ["3\r\none\r\n", "3\r\ntwo\r\n", "0\r\n\r\n"] {
        stream.write_all(chunk.as_bytes()).await.unwrap();
        let mut seen = Vec::new();
        while !seen.ends_with(chunk.as_bytes()) {
            seen.push(timeout(Duration::from_secs(30), stream.read_u8()).await.unwrap().unwrap());
        }
    }
}

#[tokio::test]
async fn a_websocket_passes_in_either_version_of_http_with_what_was_sent_behind_its_head() {
    let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
    let proxy = Program::serve("", &format!("http://{}", listener.local_addr().unwrap()));
    let upgrade = "connection: upgrade\r\nupgrade: websocket\r\n\r\n";
    // It agrees to any upgrade, and then echoes.
    tokio::spawn(async move {
        while let Ok((mut stream, _)) = listener.accept().await {
            assert!(stream.read(&mut [0; 4096]).await.unwrap() > 0);
            stream.write_all(format!("HTTP/1.1 101 Go\r\n{upgrade}").as_bytes()).await.unwrap();
            let (mut from, mut to) = stream.into_split();
            tokio::spawn(async move { tokio::io::copy(&mut from, &mut to).await });
        }
    });

    for version in ["1.0", "1.1"] {
        let request = format!("GET /firehose HTTP/{version}\r\nhost: pds\r\n{upgrade}early");
        let mut stream = wire::send(&proxy.url, &[request.as_bytes()]).await;
        let mut seen = String::new();
        while !seen.ends_with("early") {
            seen.push(stream.read_u8().await.unwrap().into());
        }
        assert!(seen.starts_with(&format!("HTTP/{version} 101")), "{seen}");
        assert!(seen.contains("connection: upgrade\r\nupgrade: websocket"), "{seen}");
        stream.write_u8(7).await.unwrap();
        assert_eq!(stream.read_u8().await.unwrap(), 7);
    }
}

#[tokio::test]
async fn a_target_that_the_pds_might_read_otherwise_gets_400() {
    let proxy = in_front_of(echo(), "").await;
    for (line, status) in [
        ("POST /xrpc\\a", 400),
        ("POST /xrpc/a\u{a0}", 400),
        ("POST //a@b/xrpc/a?\u{a0}", 400),
        ("CONNECT pds:80", 400),
        ("GET /xrpc/a?q=\\é", 200),
    ] {
        let request = format!("{line} HTTP/1.1\r\nhost: pds\r\n\r\n");
        let stream = wire::send(&proxy.url, &[request.as_bytes()]).await;
        assert_eq!(wire::status(stream).await, Some(status), "{line}");
    }
}

#[tokio::test]
async fn a_large_write_to_a_pds_that_is_down_gets_its_502_and_spends_nothing() {
    let proxy = Program::serve(&frozen(10, ""), &format!("http://127.0.0.1:{}", free_port()));
    let blob = vec![0; 20 << 20];
    let head = wire::head(UPLOAD, ALICE, "", blob.len());
    assert_eq!(
        wire::status(wire::send(&proxy.url, &[head.as_bytes(), &blob]).await).await,
        Some(502)
    );

    let response = post(&proxy, CREATE, ALICE).body("{}").send().await.unwrap();
    assert_eq!(response.headers()["access-control-allow-origin"], "*");
    assert_eq!(response.json::<Value>().await.unwrap()["error"], "UpstreamFailure");
    assert_eq!(spent(&proxy, ALICE).await, (0, 0));
}

#[tokio::test]
async fn a_write_that_may_have_landed_is_neither_sent_again_nor_refunded() {
    let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
    let proxy =
        Program::serve(&frozen(10, ""), &format!("http://{}", listener.local_addr().unwrap()));
    let connections = Arc::new(AtomicUsize::new(0));
    let count = Arc::clone(&connections);
    // It answers a connection's first request, and hangs up on its second.
    tokio::spawn(async move {
        while let Ok((mut stream, _)) = listener.accept().await {
            let mut request = [0; 4096];
            assert!(stream.read(&mut request).await.unwrap() > 0);
            if request.starts_with(b"GET /xrpc/com.atproto.server.describeServer") {
                continue;
            }
            count.fetch_add(1, Ordering::SeqCst);
            stream.write_all(b"HTTP/1.1 200 OK\r\ncontent-length: 2\r\n\r\n{}").await.unwrap();
            assert!(stream.read(&mut [0; 4096]).await.unwrap() > 0);
        }
    });

    let (client, url) = (client(), format!("{}{CREATE}", proxy.url));
    let write = || json_of(client.post(&url).bearer_auth(access_token(ALICE)));
    assert_eq!([write().await.0, write().await.0], [200, 502]);
    assert_eq!(connections.load(Ordering::SeqCst), 1);
    assert_eq!(spent(&proxy, ALICE).await, (2, 0));
}

#[tokio::test]
async fn a_silent_pds_gives_504_but_a_slow_caller_does_not() {
    let app = Router::new().fallback(async |_: Bytes| std::future::pending::<()>().await);
    let proxy = in_front_of(app, &frozen(10, "proxy.upstream_timeout = '100ms'")).await;
    let mut slow =
        wire::send(&proxy.url, &[wire::head(CREATE, "did:plc:slow", "", 2).as_bytes()]).await;

    for _ in 0..3 {
        let (status, answer) = json_of(post(&proxy, CREATE, ALICE).body("{}")).await;
        assert_eq!((status, answer["error"].as_str()), (504, Some("UpstreamTimeout")));
    }
    assert_eq!(spent(&proxy, ALICE).await, (3, 6));

    assert!(slow.try_read(&mut [0]).is_err(), "it was answered before its body came");
    slow.write_all(b"{}").await.unwrap();
    assert_eq!(wire::status(slow).await, Some(504));
}

#[tokio::test]
async fn a_streamed_body_that_stalls_gets_408_and_what_arrived_stays_charged() {
    let proxy = in_front_of(echo(), &frozen(10, "limits.body_timeout = '50ms'")).await;
    let stalled =
        wire::send(&proxy.url, &[wire::head(CREATE, ALICE, "", 2).as_bytes(), b"{"]).await;
    assert_eq!(wire::status(stalled).await, Some(408));
    assert_eq!(spent(&proxy, ALICE).await, (1, 1));
}
