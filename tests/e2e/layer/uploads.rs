//! Bodies that stream to the handler, and are charged as they arrive.

use std::{
    io,
    sync::{Arc, Mutex},
    time::Duration,
};

use axum::{
    Extension, Router,
    body::{Body, Bytes},
    middleware::map_request,
    response::IntoResponse,
    routing::put,
};
use didbot_serve::write_meter::{Call, Clock, Refund, Spent, WriteMeter, WriteMeterLayer};
use futures_util::{StreamExt, TryStreamExt, stream};
use http::{HeaderMap, StatusCode, request::Builder};
use metrics_exporter_prometheus::PrometheusBuilder;
use tokio::{
    io::{AsyncReadExt, AsyncWriteExt},
    net::{TcpListener, TcpStream},
    sync::mpsc,
};
use tower::ServiceExt;

use crate::{
    harness::app::{
        Answer, App, MIB, account, auth, batch, chunked, config, meter, ms, request, stalled, write,
    },
    proxy::until,
};

/// 3 MB at once, and 1 kB a second.
const BUDGET: &str = "
    writes = { bytes_burst = 3_000_000, bytes_per_hour = 3_600_000 }
    limits.max_body_bytes = 2_500_000\n";
const PIECE: usize = 10_000;

fn pieces(bytes: usize) -> impl futures_util::Stream<Item = io::Result<Bytes>> {
    stream::repeat(Bytes::from_static(&[0; PIECE])).take(bytes / PIECE).map(Ok)
}

/// A body of no stated length.
fn streamed(bytes: usize) -> Body {
    Body::from_stream(pieces(bytes))
}

fn file() -> Builder {
    request("PUT", "/file")
}

/// Counts the body's bytes and keeps none. Headers make it refund, settle or fail.
async fn count(headers: HeaderMap, body: Body) -> impl IntoResponse {
    let add = async |sum, chunk: Bytes| Ok(sum + chunk.len());
    let counted = body.into_data_stream().try_fold(0, add).await;
    let refund = headers.contains_key("x-refund").then_some(Extension(Refund));
    let bytes = headers.get("x-bytes").map(|bytes| bytes.to_str().unwrap().parse().unwrap());
    let spent = bytes.map(|bytes| Extension(Spent::ops(5).with_bytes(bytes)));
    let fails = counted.is_err() || headers.contains_key("x-fail");
    let status = if fails { StatusCode::UNPROCESSABLE_ENTITY } else { StatusCode::OK };
    (status, refund, spent, counted.map_or_else(|error| error.to_string(), |sum| sum.to_string()))
}

fn counting(layer: WriteMeterLayer) -> Router {
    Router::new().fallback(count).layer(layer).layer(map_request(auth::<Body>))
}

/// An app whose requests go to [`count`].
fn app(config: &str) -> App {
    let mut app = App::new(config);
    app.router = counting(app.meter.layer());
    app
}

async fn left(meter: &WriteMeter, section: &str, name: &str) -> u64 {
    let budget = serde_json::to_value(meter.budget(&account("alice")).await).unwrap();
    budget[section][name]["remaining"].as_u64().unwrap()
}

#[tokio::test]
async fn a_streamed_body_costs_exactly_its_bytes_up_to_the_last_of_the_budget() {
    let app = app(&format!(
        "{BUDGET}windows.daily = {{ unit = 'bytes', limit = 9_000_000, period = '1d' }}
         buckets.files = {{ unit = 'calls', per_day = 1, burst = 300 }}"
    ));
    let answer = app.send(file(), streamed(900_000)).await;
    assert_eq!((&*answer.body, app.spent().await), (&b"900000"[..], (1, 900_000)));
    let told =
        ["name", "limit", "remaining"].map(|name| answer.header(&format!("ratelimit-{name}")));
    assert_eq!(told, ["bytes", "3", "2"].map(Some));

    assert_eq!(app.send(file(), streamed(2_100_000)).await.status, 200);
    assert_eq!(app.spent().await, (2, 3_000_000));
    assert_eq!(left(&app.meter, "windows", "daily").await, 6_000_000);
    assert_eq!(left(&app.meter, "buckets", "files").await, 298);
}

#[tokio::test]
async fn an_upload_that_outruns_its_budget_is_cut_off_and_passes_after_its_wait() {
    let app = app(BUDGET);
    app.send(file(), vec![0; 2_000_000]).await;
    // Its length is unknown, so it waits until the largest body fits.
    assert_eq!(app.send(file(), streamed(2_500_000)).await.limited(), ("bytes", 2_500_000));
    assert_eq!(app.spent().await, (2, 3_000_000));
    app.clock.advance(ms(2_500_000));
    assert_eq!(app.send(file(), streamed(2_500_000)).await.status, 200);
}

#[tokio::test]
async fn no_number_of_uploads_at_once_hands_on_more_than_the_budget() {
    let (meter, _clock) = meter(BUDGET);
    let (sender, mut chunks) = mpsc::unbounded_channel();
    let handler = async move |body: Body| {
        let mut body = body.into_data_stream();
        while let Some(Ok(chunk)) = body.next().await {
            sender.send(chunk.len()).unwrap();
            tokio::task::yield_now().await;
        }
    };
    let app = Router::new().fallback(handler).layer(meter.layer()).layer(map_request(auth::<Body>));
    let uploads = (0..8).map(|_| Answer::of(&app, file(), streamed(2_000_000)));
    let answers = futures_util::future::join_all(uploads).await;
    assert!(answers.iter().filter(|answer| answer.status == 429).count() >= 7);
    let handed_on: usize = std::iter::from_fn(|| chunks.try_recv().ok()).sum();
    let left = meter.budget(&account("alice")).await.bytes().unwrap().remaining().unwrap();
    assert_eq!(handed_on as u64, 3_000_000 - left);
}

#[tokio::test]
async fn an_upload_past_max_bytes_gets_the_apps_own_refusal_and_an_outer_meter_keeps_its_charge() {
    let (app, (outer, _clock)) = (app(BUDGET), meter("limits.max_body_bytes = '8 MiB'"));
    let inner = counting(app.meter.layer().on_refusal(|refusal| (refusal.status(), "ours")));
    let both = inner.layer(outer.layer()).layer(map_request(auth::<Body>));
    let answer = Answer::of(&both, file(), streamed(2_510_000)).await;
    assert_eq!((answer.status, &*answer.body), (413, &b"ours"[..]));
    assert_eq!(app.spent().await, (1, 2_500_000));
    assert_eq!(outer.budget(&account("alice")).await.ops().unwrap().remaining(), Some(999));
}

#[tokio::test]
async fn a_refund_a_settlement_and_an_outcome_cover_every_step() {
    let config =
        "buckets.kept = { unit = 'bytes', counts = 'successes', per_day = 100, burst = 3_000_000 }";
    for (head, spent, kept) in [
        (file().header("x-refund", ""), (0, 0), 0),
        (file().header("x-bytes", 100_000), (5, 100_000), 100_000),
        (file().header("x-bytes", 2_900_000), (5, 2_900_000), 2_900_000),
        (file().header("x-fail", ""), (1, 2_000_000), 0),
    ] {
        let app = app(&format!("{BUDGET}{config}"));
        app.send(head, streamed(2_000_000)).await;
        assert_eq!(app.spent().await, spent);
        assert_eq!(left(&app.meter, "buckets", "kept").await, 3_000_000 - kept);
    }
}

#[tokio::test]
async fn bytes_that_never_came_are_given_back_when_the_body_breaks_or_the_handler_is_dropped() {
    for is_stated in [true, false] {
        let head = || if is_stated { file().header("content-length", 2_500_000) } else { file() };
        let app = app(BUDGET);
        let reset = stream::iter([Err(io::Error::other("reset"))]);
        let broken = app.send(head(), Body::from_stream(pieces(100_000).chain(reset))).await;
        assert_eq!((broken.status, app.spent().await), (422, (1, 100_000)));

        let (has_stalled, mut stall) = mpsc::unbounded_channel();
        let silence = stream::poll_fn(move |_| {
            has_stalled.send(()).ok();
            std::task::Poll::Pending
        });
        tokio::select! {
            _ = app.send(head(), Body::from_stream(pieces(100_000).chain(silence))) => unreachable!(),
            _ = stall.recv() => {}
        }
        until("the rest is given back", async || app.spent().await == (2, 200_000)).await;
    }
}

#[tokio::test]
async fn a_body_that_outlives_its_response_is_charged_to_its_end() {
    let app = app(BUDGET);
    let echo = Router::new().fallback(async |body: Body| body).layer(app.meter.layer());
    let echo = echo.layer(map_request(auth::<Body>));
    assert_eq!(Answer::of(&echo, file(), streamed(2_000_000)).await.body.len(), 2_000_000);
    until("the last step is settled", async || app.spent().await == (1, 2_000_000)).await;

    let response = echo.oneshot(file().body(streamed(2_000_000)).unwrap()).await.unwrap();
    let error = axum::body::to_bytes(response.into_body(), usize::MAX).await.unwrap_err();
    assert!(error.to_string().contains("rate limit `bytes`"), "{error}");
    assert_eq!(app.spent().await, (2, 3_000_000));
}

#[tokio::test(start_paused = true)]
async fn a_body_that_stalls_on_its_way_gets_the_meters_408_in_memory() {
    for head in [file(), file().header("content-length", 2_000_000)] {
        let app = app(BUDGET);
        let body = Body::from_stream(pieces(100_000).chain(stream::pending()));
        assert!(app.send(head, body).await.refused(408, "RequestTimeout").contains("300s"));
        assert_eq!(app.spent().await, (1, 100_000));
    }
}

#[tokio::test(start_paused = true)]
async fn with_hold_an_upload_slows_down_in_place_of_being_cut_off_in_memory() {
    let config = format!("{BUDGET}meter.hold = '30s'").parse().unwrap();
    let meter = WriteMeter::builder(&config).clock(Clock::tokio()).build().unwrap();
    let (app, start) = (counting(meter.layer()), tokio::time::Instant::now());
    Answer::of(&app, file(), streamed(2_000_000)).await;
    assert_eq!(Answer::of(&app, file(), streamed(1_020_000)).await.status, 200);
    assert_eq!(start.elapsed().as_secs(), 20);
    tokio::time::advance(Duration::from_secs(100)).await;
    assert_eq!(Answer::of(&app, file(), streamed(200_000)).await.status, 429);
}

#[tokio::test(start_paused = true)]
async fn a_held_call_passes_even_if_its_body_takes_longer_than_hold_in_memory() {
    let config = "meter.hold = '10s'".parse().unwrap();
    let meter = WriteMeter::builder(&config).clock(Clock::tokio()).build().unwrap();
    drop(meter.charge(&account("alice"), &Call::new("all").with_ops(1_000)).await.unwrap());
    let slow = pieces(400_000).then(async |piece| {
        tokio::time::sleep(Duration::from_secs(1)).await;
        piece
    });
    let slow = pieces(100_000).chain(slow);
    let answer = Answer::of(&counting(meter.layer()), file(), Body::from_stream(slow)).await;
    assert_eq!(answer.body, "500000");
}

#[tokio::test]
async fn the_hook_and_the_metrics_hear_once_how_each_upload_ended() {
    for (mode, status, bytes) in [("enforce", 429, 1_000_000), ("shadow", 200, 2_000_000)] {
        let recorder = PrometheusBuilder::new().build_recorder();
        let _recording = metrics::set_default_local_recorder(&recorder);
        let heard = Arc::new(Mutex::new(Vec::new()));
        let hook_heard = heard.clone();
        let config = format!("{BUDGET}meter.mode = '{mode}'").replace("3_600_000", "1");
        let meter = WriteMeter::builder(&config.parse().unwrap()).on_decision(move |decision| {
            let id = decision.extensions().unwrap().get::<u8>().copied();
            let refusal = decision.refusal().map(|refusal| refusal.status().as_u16());
            let ending = (id, decision.call().bytes(), refusal, decision.is_cut_off());
            hook_heard.lock().unwrap().push(ending);
        });
        let app = counting(meter.build().unwrap().layer());
        for (id, status) in [(1_u8, 200), (2, status)] {
            let answer = Answer::of(&app, file().extension(id), streamed(2_000_000)).await;
            assert_eq!(answer.status, status);
        }
        let expected = [(Some(1), 2_000_000, None, false), (Some(2), bytes, Some(429), true)];
        assert_eq!(*heard.lock().unwrap(), expected);
        let metrics = recorder.handle().render();
        for sample in [
            format!(r#"didbot_admitted_bytes_total{{route="(unlisted)"}} {}"#, 2_000_000 + bytes),
            r#"{route="(unlisted)",outcome="admitted",limit="none"} 1"#.into(),
            r#"refused",limit="bytes"} 1"#.into(),
        ] {
            assert!(metrics.contains(&sample), "{sample} in {metrics}");
        }
    }
}

#[tokio::test]
async fn uploads_that_stall_take_no_room_from_other_accounts_batches() {
    let app = App::new(
        "limits = { max_buffered_bytes = '4 MiB', max_blob_bytes = '20 MiB' }
         writes.bytes_burst = '50 MiB'",
    );
    let stalls = (0..2).map(|_| app.send(write("uploadBlob"), stalled(vec![0; 19 * MIB])));
    let bob = async {
        until("both reach their handler", async || app.handled() == 2).await;
        let head = http::Request::post("/xrpc/com.atproto.repo.applyWrites");
        app.send(head.header("x-account", "bob"), batch(1) + &" ".repeat(80_000)).await
    };
    tokio::select! {
        _ = futures_util::future::join_all(stalls) => unreachable!(),
        answer = bob => assert_eq!(answer.status, 200),
    }
}

#[tokio::test]
async fn an_unlisted_grpc_stream_reaches_its_handler_before_it_has_sent_much() {
    let app = App::new("");
    let head = request("POST", "/notes.Notes/Watch").header("content-type", "application/grpc");
    tokio::select! {
        _ = app.send(head, stalled("hello")) => unreachable!(),
        () = until("the handler is called", async || app.handled() == 1) => {}
    }
}

/// The caller, the server and the handler are all on this thread, whose heap is counted.
#[test]
fn a_chunked_upload_of_100_mb_takes_under_10_mib() {
    let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build().unwrap();
    let app = app("limits.max_body_bytes = '100 MB'\nwrites.bytes_burst = '100 MB'");
    let chunk = [b"186a0\r\n", &[0; 100_000][..], b"\r\n"].concat();
    let upload = async {
        let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
        let mut caller = TcpStream::connect(listener.local_addr().unwrap()).await.unwrap();
        tokio::spawn(axum::serve(listener, app.router.clone()).into_future());
        let head = "PUT /file HTTP/1.1\r\nhost: x\r\nx-account: alice\r\nconnection: close\r\n\
                    transfer-encoding: chunked\r\n\r\n";
        caller.write_all(head.as_bytes()).await.unwrap();
        for _ in 0..1_000 {
            caller.write_all(&chunk).await.unwrap();
        }
        caller.write_all(b"0\r\n\r\n").await.unwrap();
        let mut answer = String::new();
        caller.read_to_string(&mut answer).await.unwrap();
        assert!(answer.starts_with("HTTP/1.1 200") && answer.ends_with("100000000"), "{answer}");
    };
    let heap = allocation_counter::measure(|| runtime.block_on(upload));
    println!("the upload took at most {} KiB of heap", heap.bytes_max >> 10);
    assert!(heap.bytes_max < 10 << 20, "{heap:?}");
    assert_eq!(runtime.block_on(app.spent()), (1, 100_000_000));
}

#[tokio::test]
async fn an_uncounted_body_is_paid_for_afterwards_and_its_debt_holds_back_the_next() {
    let (meter, clock) = meter(
        "meter.builtin_routes = false
         routes.upload = { method = 'PUT', path = '/files/{*name}', count_bytes = false }
         buckets.files = { unit = 'bytes', routes = ['upload'], per_hour = 3_600, burst = 100 }",
    );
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

#[tokio::test]
async fn a_block_cuts_off_an_upload_that_has_begun() {
    let app = App::new(BUDGET);
    let (meter, blocked) =
        (app.meter.clone(), config(&format!("{BUDGET}accounts.alice.ops_burst = 0")));
    let block = stream::once(async move {
        meter.reload(&blocked).map(|()| Bytes::new()).map_err(io::Error::other)
    });
    let body = Body::from_stream(pieces(500_000).chain(block).chain(pieces(1_000_000)));
    app.send(file(), body).await.refused(403, "Forbidden");
}

#[tokio::test]
async fn what_a_handler_keeps_of_a_cut_off_upload_stays_charged_to_a_shared_bucket() {
    let shared =
        "buckets.disk = { shared = true, unit = 'bytes', per_day = 1_000_000, burst = 90_000_000 }";
    let (meter, _clock) = meter(&format!("{BUDGET}{shared}"));
    let keep = async |body: Body| body.into_data_stream().count().await.to_string();
    let app = Router::new()
        .route("/file", put(keep))
        .layer(meter.layer())
        .layer(map_request(auth::<Body>));
    Answer::of(&app, file(), streamed(2_600_000)).await.refused(413, "PayloadTooLarge");
    let budget = meter.budget(&account("bob")).await;
    assert_eq!(budget.named_limits().next().unwrap().remaining(), Some(87_500_000));
}
