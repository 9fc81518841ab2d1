//! Shadow mode, and what the hook, the log and the metrics hear.

use std::{
    collections::BTreeMap,
    sync::{Arc, Mutex},
    time::Duration,
};

use axum::body::Body;
use bytes::Bytes;
use didbot_serve::write_meter::{Call, WriteMeter};
use futures_util::{StreamExt, stream};
use http::Request;
use metrics_exporter_prometheus::PrometheusBuilder;

use super::Log;
use crate::harness::app::{Answer, App, account, batch, chunked, ms, write};

const CONFIG: &str = "
    writes.ops_burst = 200
    limits = { max_body_bytes = 1000, body_timeout = '1s' }
    calls = { per_second = 1, burst = 9 }
    windows.puts = { limit = 1, routes = ['putRecord'] }\n";

/// Sends a request for each way of being admitted or refused. Gives each body and its answer.
async fn traffic(app: &App) -> Vec<(Bytes, Answer)> {
    let halves = |data: Bytes, pause| {
        let (first, second) = (data.slice(..data.len() / 2), data.slice(data.len() / 2..));
        let second = stream::once(async move { (tokio::time::sleep(pause).await, second).1 });
        Body::from_stream(stream::iter([first]).chain(second).map(std::io::Result::Ok))
    };
    let mut answers = Vec::new();
    for (head, data, pause) in [
        (write("putRecord").header("content-length", 2), "{}".to_owned(), 0),
        (write("putRecord"), "over the window".into(), 0),
        (write("applyWrites"), batch(150), 0),
        (write("applyWrites"), batch(150), 0),
        (write("applyWrites"), batch(201), 0),
        (write("applyWrites"), "no JSON".into(), 0),
        (write("uploadBlob"), "x".repeat(1_500), 0),
        (write("uploadBlob"), "slow".into(), 2),
        (write("uploadBlob").header("content-encoding", "br"), "encoded".into(), 0),
        (write("uploadBlob"), "out of calls".into(), 0),
        (Request::post("/xrpc/com.atproto.repo.putRecord"), "no account".into(), 0),
    ] {
        let data = Bytes::from(data);
        answers
            .push((data.clone(), app.send(head, halves(data, Duration::from_secs(pause))).await));
    }
    answers
}

/// Runs the traffic, and gives its answers, what it spent and the metrics that are not 0.
async fn observed(mode: &str) -> (Vec<(Bytes, Answer)>, (u64, u64), BTreeMap<String, u64>) {
    let recorder = PrometheusBuilder::new().build_recorder();
    let _recording = metrics::set_default_local_recorder(&recorder);
    let app = App::new(&format!("{CONFIG}meter.mode = '{mode}'"));
    let answers = traffic(&app).await;
    let text = recorder.handle().render();
    let sample =
        |line: &str| line.rsplit_once(' ').and_then(|(key, n)| Some((key.into(), n.parse().ok()?)));
    (answers, app.spent().await, text.lines().filter_map(sample).collect())
}

#[tokio::test(start_paused = true)]
async fn shadow_mode_counts_the_same_and_delivers_every_body_whole_in_memory() {
    let (enforced, spent, metrics) = observed("enforce").await;
    let statuses = Vec::from_iter(enforced.iter().map(|(_, answer)| answer.status));
    assert_eq!(statuses, [200, 429, 200, 429, 400, 400, 413, 408, 415, 429, 401]);
    for (key, count) in [
        (r#"didbot_decisions_total{route="putRecord",outcome="admitted",limit="none"}"#, 1),
        (r#"didbot_decisions_total{route="putRecord",outcome="refused",limit="puts"}"#, 1),
        (
            r#"didbot_decisions_total{route="applyWrites",outcome="refused",limit="InvalidRequest"}"#,
            2,
        ),
        (
            r#"didbot_decisions_total{route="uploadBlob",outcome="refused",limit="PayloadTooLarge"}"#,
            1,
        ),
        (r#"didbot_admitted_ops_total{route="applyWrites"}"#, 150),
        (r#"didbot_admitted_bytes_total{route="putRecord"}"#, 2),
        ("didbot_accounts_tracked", 1),
    ] {
        assert_eq!(metrics.get(key), Some(&count), "{key} in {metrics:#?}");
    }

    let (shadowed, shadow_spent, shadow_metrics) = observed("shadow").await;
    for (sent, answer) in shadowed {
        assert_eq!((answer.status, &answer.body), (200, &sent));
        assert!(answer.headers.keys().all(|name| name.as_str().starts_with("content-")));
    }
    let renamed = metrics.into_iter().map(|(key, n)| (key.replace("refused", "shadow_refused"), n));
    assert_eq!((shadow_spent, shadow_metrics), (spent, renamed.collect()));
}

#[tokio::test]
async fn shadow_mode_counts_what_a_named_limit_or_a_plan_would_refuse() {
    for (limit, config) in [
        ("it", "buckets.it = { collections = ['a.b.c'], per_day = 1, burst = 1 }"),
        ("it", "buckets.it = { shared = true, per_day = 1, burst = 1 }"),
        ("it", "windows.it = { unit = 'bytes', limit = 30, period = '1d' }"),
        ("ops", "plans.new.ops_burst = 1\naccounts.alice.plan = 'new'"),
    ] {
        let recorder = PrometheusBuilder::new().build_recorder();
        let _recording = metrics::set_default_local_recorder(&recorder);
        let app = App::new(&format!("meter.mode = 'shadow'\n{config}"));
        for _ in 0..3 {
            assert_eq!(app.send(write("putRecord"), r#"{"collection":"a.b.c"}"#).await.status, 200);
        }
        let sample = format!(r#"{{route="putRecord",outcome="shadow_refused",limit="{limit}"}} 2"#);
        assert!(recorder.handle().render().contains(&sample), "{config}");
        assert_eq!(app.spent().await, (1, 22), "{config}");
    }
}

#[tokio::test]
async fn shadow_mode_does_not_hold_a_body_to_its_length() {
    let head = write("putRecord").header("content-length", 1);
    assert_eq!(App::new("meter.mode = 'shadow'").send(head, chunked("long")).await.body, "long");
}

#[tokio::test]
async fn the_hook_sees_the_refusal_that_shadow_mode_lets_pass() {
    let seen = Arc::new(Mutex::new(Vec::new()));
    let hook_seen = Arc::clone(&seen);
    let config =
        format!("{CONFIG}meter.mode = 'shadow'").replace("limit = 1,", "limit = 1, period = '1h',");
    let meter = WriteMeter::builder(&config.parse().unwrap()).on_decision(move |decision| {
        let (account, route) = (decision.account().unwrap(), decision.call().name());
        let limit = decision.refusal().and_then(|refusal| refusal.limit());
        let line = format!("{account} {route} {limit:?} {}", decision.is_enforced());
        hook_seen.lock().unwrap().push(line);
    });
    let meter = meter.build().unwrap();
    for _ in 0..2 {
        assert!(meter.charge(&account("alice"), &Call::new("putRecord")).await.is_ok());
    }
    let expected = ["alice putRecord None false", "alice putRecord Some(\"puts\") false"];
    assert_eq!(*seen.lock().unwrap(), expected);
}

#[tokio::test]
async fn a_flood_of_refusals_does_not_flood_the_log() {
    let log = Log::start();
    let app = App::new("windows.puts = { limit = 1, period = '1m', routes = ['putRecord'] }");
    let (mallory, put) = (account("mal\nlory"), Call::new("putRecord"));
    for _ in 0..=1_000 {
        drop(app.meter.charge(&mallory, &put).await);
    }
    app.clock.advance(ms(1_000));
    for _ in 0..2 {
        app.send(Request::post("/xrpc/com.atproto.repo.putRecord"), "").await;
    }
    let log = log.text();
    let first = r#"account="mal\nlory" route="putRecord" error="RateLimitExceeded" limit="puts" wait_ms=60000"#;
    assert_eq!((log.matches(first).count(), log.matches("layer order").count()), (20, 1), "{log}");
    assert!(log.lines().count() == 22 && log.ends_with("unlogged=980\n"), "{log}");
}
