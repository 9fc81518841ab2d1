//! Bodies that are streamed, read, oversized, encoded, slow or broken.

use std::{io, time::Duration};

use axum::body::Body;
use bytes::Bytes;
use didbot_serve::write_meter::WriteMeter;
use futures_util::{FutureExt, StreamExt, stream};
use http::HeaderMap;
use http_body::Frame;
use http_body_util::StreamBody;
use tokio::time::Instant;
use tower::{Layer, ServiceExt, service_fn};

use crate::harness::app::{App, MIB, account, batch, chunked, stalled, write};

fn broken(data: &'static str) -> Body {
    Body::from_stream(stream::iter([Ok(data), Err(io::Error::other("reset"))]))
}

#[tokio::test]
async fn a_body_of_unknown_length_is_charged_exactly_and_keeps_its_trailers() {
    let trailers = HeaderMap::from_iter([("x-sum".parse().unwrap(), "7".parse().unwrap())]);
    for (route, length) in [("uploadBlob", None), ("uploadBlob", Some(16)), ("applyWrites", None)] {
        let app = App::new("");
        let chunks = ["{\"writes\"", "", ":[1,2]}"].map(|text| Frame::data(Bytes::from(text)));
        let frames = stream::iter(chunks).chain(stream::iter([Frame::trailers(trailers.clone())]));
        let head = length
            .into_iter()
            .fold(write(route), |head, length| head.header("content-length", length));
        let answer = app.send(head, Body::new(StreamBody::new(frames.map(io::Result::Ok)))).await;
        assert_eq!(
            (&*answer.body, answer.header("x-sum")),
            (&br#"{"writes":[1,2]}"#[..], Some("7"))
        );
        assert_eq!(app.spent().await, (if route == "applyWrites" { 2 } else { 1 }, 16));
    }
}

#[tokio::test(start_paused = true)]
async fn a_body_of_known_length_is_charged_first_and_held_to_what_it_said() {
    for (body, cause, bytes) in [
        (chunked("123456"), "longer than it said", 0),
        (chunked("1234"), "shorter than it said", 4),
        (broken("1234"), "reset", 4),
    ] {
        let app = App::new("");
        let answer = app.send(write("uploadBlob").header("content-length", 5), body).await;
        assert_eq!(answer.status, 422);
        assert!(str::from_utf8(&answer.body).unwrap().contains(cause), "{answer:?}");
        assert_eq!(app.spent().await, (1, bytes));
    }
}

#[tokio::test(start_paused = true)]
async fn a_trickle_does_not_stretch_the_timeout() {
    let app = App::new("limits.body_timeout = '90s'");
    for head in [write("putRecord").header("content-length", 999), write("putRecord")] {
        let trickle = stream::repeat("x")
            .then(|byte| tokio::time::sleep(Duration::from_secs(7)).map(move |()| byte));
        let start = Instant::now();
        assert_eq!(
            app.send(head, Body::from_stream(trickle.map(io::Result::Ok))).await.status,
            408
        );
        assert_eq!(start.elapsed(), Duration::from_secs(90));
    }
}

#[tokio::test(start_paused = true)]
async fn bad_input_gets_its_answer_and_spends_nothing() {
    let app = App::new("limits = { max_body_bytes = 1000, max_blob_bytes = 2000 }");
    let typed = |content_type| write("applyWrites").header("content-type", content_type);
    let (invalid, large, media) =
        ((400, "InvalidRequest"), (413, "PayloadTooLarge"), (415, "UnsupportedMediaType"));
    for (head, body, (status, error), cause) in [
        (write("applyWrites"), batch(201).into(), invalid, "201 writes"),
        (write("applyWrites"), "{}".into(), invalid, "no `writes` array"),
        (write("putRecord"), broken("1234"), invalid, "broke off"),
        (write("putRecord"), stalled("1234"), (408, "RequestTimeout"), "300s"),
        (write("putRecord"), vec![0; 1_001].into(), large, "1001 bytes"),
        (write("uploadBlob"), chunked(vec![0; 2_001]), large, "is 2000"),
        (write("applyWrites").header("content-length", u64::MAX), stalled(""), large, "is 1000"),
        (
            write("putRecord").header("content-encoding", "identity, GZIP"),
            "".into(),
            media,
            "encoded",
        ),
        (
            write("putRecord").header("transfer-encoding", "gzip, chunked"),
            "".into(),
            media,
            "encoded",
        ),
        (typed("application/json; charset=utf-7"), batch(1).into(), media, "UTF-8"),
        (typed("application/json;charset=utf-8;CHARSET=utf-16"), batch(1).into(), media, "UTF-8"),
        (typed("application/json; x=\"; charset=utf-7"), batch(1).into(), media, "UTF-8"),
        (
            typed("text/plain").header("content-type", "a/b;charset=x"),
            batch(1).into(),
            media,
            "UTF-8",
        ),
    ] {
        let message = app.send(head, body).await.refused(status, error);
        assert!(message.contains(cause), "{message}");
    }
    assert_eq!((app.handled(), app.spent().await), (0, (0, 0)));

    for head in [
        typed("application/json ; Charset=\"UTF-8\""),
        typed("json").header("content-encoding", "identity"),
    ] {
        assert_eq!(app.send(head, batch(200)).await.status, 200);
    }
    assert_eq!(app.send(write("uploadBlob"), chunked(vec![0; 2_000])).await.status, 200);
}

#[tokio::test]
async fn an_account_has_at_most_its_bytes_burst_being_read() {
    for (each, left) in [(2 * MIB, 0), (2 * MIB - 1, 4)] {
        let app = App::new("");
        let mut stalls = Vec::from_iter(
            (0..4).map(|_| app.send(write("applyWrites"), stalled(vec![0; each])).boxed()),
        );
        assert!(stalls.iter_mut().all(|stall| stall.now_or_never().is_none()));
        let refused = app.send(write("applyWrites"), batch(1)).await;
        assert_eq!(refused.limited(), ("in_flight", 100));
        let message = refused.refused(429, "RateLimitExceeded");
        assert!(
            message.contains(&format!("costs 15, and {left} of 8388608 are left")),
            "{message}"
        );
        assert_eq!(app.send(write("putRecord"), "streamed").await.status, 200);
        stalls.pop();
        assert_eq!(app.send(write("applyWrites"), batch(1)).await.status, 200);
    }
}

#[tokio::test]
async fn memory_follows_the_bytes_that_came_and_not_the_claim() {
    let app = App::new("");
    let head = write("applyWrites").header("content-length", 2 * MIB);
    let mut stall = app.send(head, stalled("{")).boxed();
    let held = allocation_counter::measure(|| assert!((&mut stall).now_or_never().is_none()));
    assert!(held.bytes_max < 20_000, "{held:?}");
}

#[tokio::test(start_paused = true)]
async fn a_refused_body_is_discarded_for_at_most_64_mib_or_30_seconds() {
    let app = App::new("");
    for (chunk, pause, chunks) in [(MIB, 0, 65), (1, 7, 4)] {
        let (alive, mut pulled) = tokio::sync::mpsc::unbounded_channel();
        let endless = stream::repeat(Bytes::from(vec![0; chunk])).then(move |chunk| {
            let alive = alive.clone();
            async move {
                if pause > 0 {
                    tokio::time::sleep(Duration::from_secs(pause)).await;
                }
                alive.send(()).map(|()| chunk)
            }
        });
        let head = write("uploadBlob").header("content-length", u64::MAX);
        app.send(head, Body::from_stream(endless)).await.refused(413, "PayloadTooLarge");
        assert_eq!(stream::poll_fn(|cx| pulled.poll_recv(cx)).count().await, chunks);
    }
}

#[tokio::test(start_paused = true)]
async fn a_refused_body_within_the_limits_is_discarded_whole_unless_it_pauses_for_30_seconds() {
    let app = App::new("limits.max_blob_bytes = '90 MiB'\nwrites.bytes_burst = '90 MiB'");
    for (pause, chunks) in [(3, 90), (7, 42), (31, 0)] {
        let (alive, mut pulled) = tokio::sync::mpsc::unbounded_channel();
        let upload = stream::repeat(Bytes::from(vec![0; MIB])).take(90).then(move |chunk| {
            let alive = alive.clone();
            async move {
                tokio::time::sleep(Duration::from_secs(pause)).await;
                alive.send(()).map(|()| chunk)
            }
        });
        let head = write("putRecord").header("content-length", 90 * MIB);
        app.send(head, Body::from_stream(upload)).await.refused(413, "PayloadTooLarge");
        assert_eq!(stream::poll_fn(|cx| pulled.poll_recv(cx)).count().await, chunks);
    }
}

/// A batch by `name` whose length is not stated.
fn batch_by(name: &str, body: Body) -> http::Request<Body> {
    let head = http::Request::post("/xrpc/com.atproto.repo.applyWrites");
    head.extension(account(name)).body(body).unwrap()
}

fn padded_batch(bytes: usize) -> Body {
    chunked(batch(1) + &" ".repeat(bytes - batch(1).len()))
}

#[tokio::test]
async fn all_accounts_share_max_buffered_bytes_and_a_small_body_always_passes() {
    let app = App::new("limits.max_buffered_bytes = '5 MiB'\naccounts.exempt.exempt = true");
    let send = |account, body| app.router.clone().oneshot(batch_by(account, body));
    let status = async |len| send("carol", padded_batch(len)).await.unwrap().status();

    let mut stalls =
        Vec::from(["bob", "dan"].map(|name| send(name, stalled(vec![0; 2 * MIB])).boxed()));
    assert!(stalls.iter_mut().all(|stall| stall.now_or_never().is_none()));
    assert_eq!([status(MIB + 1).await, status(MIB).await], [503, 200]);

    let mut last = send("exempt", stalled(vec![0; MIB])).boxed();
    assert!((&mut last).now_or_never().is_none());
    assert_eq!(status(64 << 10).await, 200);
    let refused = send("alice", padded_batch((64 << 10) + 1)).await.unwrap();
    assert_eq!((refused.status().as_u16(), &refused.headers()["retry-after"]), (503, &1.into()));
    assert_eq!(app.spent().await, (0, 0));

    stalls.pop();
    assert_eq!(status(2 * MIB).await, 200);
}

#[tokio::test]
async fn one_account_has_a_quarter_of_max_buffered_bytes_until_its_handlers_take_it() {
    let config = "limits.max_buffered_bytes = '16 MiB'\nwrites.bytes_burst = '1 GiB'";
    let meter = WriteMeter::new(&config.parse().unwrap()).unwrap();
    let hand_back = service_fn(|request: http::Request<Body>| async {
        Ok::<_, std::convert::Infallible>(http::Response::new(request.into_body()))
    });
    let send = async |name| {
        let request = batch_by(name, padded_batch(2 * MIB));
        meter.layer().layer(hand_back).oneshot(request).await.unwrap()
    };

    let [unread, _also_unread] = [send("alice").await, send("alice").await];
    assert_eq!(send("alice").await.headers()["ratelimit-name"], "in_flight");
    assert_eq!(send("bob").await.status(), 200);
    let kept = axum::body::to_bytes(unread.into_body(), usize::MAX).await.unwrap();
    assert_eq!((send("alice").await.status().as_u16(), kept.len()), (200, 2 * MIB));
}
