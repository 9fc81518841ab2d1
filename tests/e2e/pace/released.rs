//! The `import` example of release 0.1.0, whose pacer knows none of the newer kinds of limit.

use std::{
    fs,
    sync::{Arc, Mutex},
    time::Duration,
};

use axum::{
    Json, Router,
    http::StatusCode,
    routing::{get, post},
};
use serde_json::{Value, json};
use tempfile::TempDir;
use tokio::{process::Command, time::Instant};

use super::import::{assert_each_once_in_order, posts};
use crate::{
    harness::{program::access_token, released},
    proxy::{ALICE, APPLY, in_front_of},
};

const RECORDS: usize = 60;

/// Imports six batches of ten, through a proxy on which one of the three limits is tight.
async fn assert_imports(tight: &str) {
    let figure = |name, tight_figure| if name == tight { tight_figure } else { 1_000 };
    let config = format!(
        "writes.ops_per_hour = 3_600_000
         limits.max_batch_writes = 10
         buckets.posts = {{ collections = ['app.bsky.feed.post'], per_hour = 144_000, burst = {} }}
         buckets.relay = {{ shared = true, unit = 'calls', per_hour = 14_400, burst = {} }}
         windows.quota = {{ unit = 'ops', period = '500ms', limit = {} }}
         windows.volume = {{ unit = 'bytes', period = '1d', limit = '10 GiB' }}",
        figure("posts", 20),
        figure("relay", 2),
        figure("quota", 20),
    );
    let written = Arc::new(Mutex::new(Vec::new()));
    let apply = {
        let written = written.clone();
        async move |Json(body): Json<Value>| {
            written.lock().unwrap().extend_from_slice(body["writes"].as_array().unwrap());
        }
    };
    let session = json!({"did": ALICE, "accessJwt": access_token(ALICE), "refreshJwt": ""});
    let not_found = (StatusCode::BAD_REQUEST, Json(json!({"error": "RecordNotFound"})));
    let pds = Router::new()
        .route("/xrpc/com.atproto.server.createSession", post(Json(session)))
        .route("/xrpc/com.atproto.repo.getRecord", get(not_found))
        .route(APPLY, post(apply));
    let (proxy, dir) = (in_front_of(pds, &config).await, TempDir::new().unwrap());
    fs::write(dir.path().join("posts.jsonl"), posts(RECORDS)).unwrap();

    let (mut import, start) = (Command::from(released("import")), Instant::now());
    import.args(["posts.jsonl", "--pds", &proxy.url, "--account", ALICE]);
    let output = import.current_dir(&dir).env("PDS_PASSWORD", "").output().await.unwrap();
    assert!(output.status.success(), "{tight}: {}", String::from_utf8_lossy(&output.stderr));
    assert_each_once_in_order(&written.lock().unwrap(), RECORDS);
    // Each tight limit admits two batches at once, and the other four within a second at best.
    assert!(start.elapsed() >= Duration::from_secs(1), "{tight} did not hold it back");
}

#[tokio::test]
#[ignore = "needs the released programs"]
async fn a_released_pacer_waits_out_limits_that_it_does_not_know() {
    tokio::join!(assert_imports("posts"), assert_imports("relay"), assert_imports("quota"));
}
