//! The `import` example, run as its users run it.

use std::{
    fs,
    io::Write,
    path::PathBuf,
    process::{Command, Output, Stdio},
    sync::{Arc, LazyLock, Mutex},
};

use axum::{
    Extension, Json, Router,
    extract::State,
    http::{HeaderMap, StatusCode, Uri},
    routing::{get, post},
};
use didbot_serve::write_meter::{Account, Config, WriteMeter};
use serde_json::{Value, json};
use tempfile::TempDir;

use crate::harness;

pub const POST: &str = "app.bsky.feed.post";

/// A file of records, and the account that it is for.
pub struct Import {
    dir: TempDir,
    url: String,
    password: String,
}

impl Import {
    pub fn new(url: &str, password: &str, text: &str) -> Self {
        let import =
            Self { dir: TempDir::new().unwrap(), url: url.into(), password: password.into() };
        fs::write(import.path("posts.jsonl"), text).unwrap();
        import
    }

    pub fn path(&self, name: &str) -> PathBuf {
        self.dir.path().join(name)
    }

    pub fn command(&self) -> Command {
        self.command_for("posts.jsonl")
    }

    fn command_for(&self, file: &str) -> Command {
        static PATH: LazyLock<PathBuf> = LazyLock::new(|| harness::built("import"));
        let mut command = Command::new(&*PATH);
        command.args([file, "--pds", &self.url, "--account", "user1.test"]);
        command.current_dir(&self.dir).env_clear().env("PDS_PASSWORD", &self.password);
        command
    }

    /// What it printed: on stdout if it succeeded, else on stderr.
    pub async fn run(&self, args: &[&str]) -> Result<String, String> {
        let mut command = self.command();
        command.args(args);
        let ran = tokio::task::spawn_blocking(move || command.output());
        let Output { status, stdout, stderr } = ran.await.unwrap().unwrap();
        let text = |bytes| String::from_utf8(bytes).unwrap();
        if status.success() { Ok(text(stdout)) } else { Err(text(stderr)) }
    }
}

pub fn posts(count: usize) -> String {
    let post = |n: usize| json!({"$type": POST, "text": n.to_string(), "createdAt": "2020-01-01T00:00:00Z"});
    (0..count).map(|n| format!("{}\n", post(n))).collect()
}

#[track_caller]
pub fn assert_each_once_in_order(records: &[Value], count: usize) {
    let texts: Vec<_> = records.iter().map(|record| record["value"]["text"].clone()).collect();
    assert_eq!(texts, (0..count).map(|n| n.to_string()).collect::<Vec<_>>());
}

type Batches = Arc<Mutex<Vec<Vec<Value>>>>;

/// A stand-in PDS for what the real one will not do on cue. Its first token expires after one
/// batch, and it writes the third batch but answers 502.
async fn flaky(config: &str) -> (String, Batches) {
    type Shared = State<Batches>;
    let session = |token| Json(json!({"did": "did:plc:a", "accessJwt": token, "refreshJwt": "r"}));
    let failure = |status, error| (status, Json(json!({"error": error})));
    let apply = async move |State(pds): Shared, headers: HeaderMap, Json(body): Json<Value>| {
        let batches = &mut pds.lock().unwrap();
        if headers["authorization"] == "Bearer first" && batches.len() == 1 {
            return Err(failure(StatusCode::BAD_REQUEST, "ExpiredToken"));
        }
        batches.push(body["writes"].as_array().unwrap().clone());
        (batches.len() != 3).then_some("{}").ok_or(failure(StatusCode::BAD_GATEWAY, "Lost"))
    };
    let find = async move |State(pds): Shared, uri: Uri| {
        let rkey = uri.query().unwrap().split_once("rkey=").unwrap().1;
        let found = pds.lock().unwrap().concat().into_iter().find(|write| write["rkey"] == rkey);
        found.map(Json).ok_or(failure(StatusCode::BAD_REQUEST, "RecordNotFound"))
    };
    let state = Batches::default();
    let router = Router::new()
        .route("/xrpc/com.atproto.server.createSession", post(session("first")))
        .route("/xrpc/com.atproto.server.refreshSession", post(session("second")))
        .route("/xrpc/com.atproto.repo.applyWrites", post(apply))
        .route("/xrpc/com.atproto.repo.getRecord", get(find))
        .with_state(state.clone())
        .layer(WriteMeter::new(&config.parse::<Config>().unwrap()).unwrap().layer())
        .layer(Extension("did:plc:a".parse::<Account>().unwrap()));
    let listener = tokio::net::TcpListener::bind("127.0.0.1:0").await.unwrap();
    let url = format!("http://{}", listener.local_addr().unwrap());
    tokio::spawn(axum::serve(listener, router).into_future());
    (url, state)
}

#[tokio::test]
async fn it_packs_to_the_told_limits_and_outlives_an_expired_token_and_a_lost_answer() {
    let half_a_burst =
        "limits.max_batch_writes = 9\nwrites = { ops_burst = 10, ops_per_hour = 900_000 }";
    for (config, size) in [
        ("limits.max_batch_writes = 7", 7),
        ("limits.max_body_bytes = 1_100", 5),
        (half_a_burst, 5),
    ] {
        let (url, pds) = flaky(config).await;
        let as_saved_on_windows = format!("\u{feff}{}", posts(36).replace('\n', " \r\n\r\n"));
        let import = Import::new(&url, "", &as_saved_on_windows);
        assert!(import.run(&[]).await.unwrap().ends_with("imported 36 records\n"));

        let batches = &pds.lock().unwrap();
        assert_each_once_in_order(&batches.concat(), 36);
        assert_eq!(
            batches.iter().map(Vec::len).collect::<Vec<_>>(),
            [vec![size; 35 / size], vec![1]].concat()
        );
    }
}

#[tokio::test]
async fn lines_may_be_added_to_an_imported_file_but_not_changed() {
    let (url, pds) = flaky("").await;
    let import = Import::new(&url, "", &posts(3));
    import.run(&[]).await.unwrap();
    fs::write(import.path("posts.jsonl"), posts(5)).unwrap();
    import.run(&[]).await.unwrap();

    fs::write(import.path("posts.jsonl"), posts(9).replacen("\"0\"", "\"changed\"", 1)).unwrap();
    let error = import.run(&[]).await.unwrap_err();
    assert!(error.contains("the first 5 records of posts.jsonl have changed"), "{error}");
    assert_each_once_in_order(&pds.lock().unwrap().concat(), 5);
}

#[tokio::test]
async fn another_record_under_a_lines_key_does_not_pass_for_that_line() {
    let (url, pds) = flaky("").await;
    let import = Import::new(&url, "", "");
    import.run(&[]).await.unwrap();
    let twin = Import::new(&url, "", &posts(3).replace("2020", "2021"));
    fs::copy(import.path("posts.jsonl.progress"), twin.path("posts.jsonl.progress")).unwrap();
    twin.run(&[]).await.unwrap();

    fs::write(import.path("posts.jsonl"), posts(3)).unwrap();
    let error = import.run(&[]).await.unwrap_err();
    assert!(error.contains("line 1: the PDS holds another record"), "{error}");
    assert_eq!(pds.lock().unwrap().len(), 1);
}

#[tokio::test]
async fn a_dry_run_only_says_how_long_it_will_take() {
    let (url, pds) = flaky("writes.ops_per_hour = 600").await;
    let import = Import::new(&url, "", &posts(1_700));
    let said = import.run(&["--dry-run"]).await.unwrap();
    assert_eq!(said, "1700 records to import (0 done before): at least 1h 10m\n");
    assert!(pds.lock().unwrap().is_empty());
    assert_eq!(fs::read_dir(&import.dir).unwrap().count(), 1);
}

#[tokio::test]
async fn a_bad_line_is_named_before_anything_is_sent() {
    let (url, pds) = flaky("limits = { max_batch_writes = 2, max_body_bytes = 1_000 }").await;
    for (line, cause) in [
        (r#"{"$type": "a.b.c""#.into(), "not one whole JSON value"),
        (r#"["a.b.c"]"#.into(), "a record is an object"),
        (r#"{"$type": "post"}"#.into(), "not a collection"),
        (r#"{"$type": "a.b.c", "at": [{"x": 1.5}]}"#.into(), "it holds 1.5"),
        (json!({"$type": POST, "text": "x".repeat(1_000)}).to_string(), "does not fit"),
    ] {
        let import = Import::new(&url, "", &format!("{}\n{line}\n{}", posts(5), posts(1)));
        let error = import.run(&[]).await.unwrap_err();
        assert!(error.contains("line 7") && error.contains(cause), "{error}");
    }
    assert!(pds.lock().unwrap().is_empty());
}

#[tokio::test(flavor = "multi_thread")]
async fn a_pipe_is_imported_once_it_has_a_place_for_its_progress() {
    for name in ["-", "/dev/stdin", "/dev/fd/0"] {
        let (url, pds) = flaky("").await;
        let import = Import::new(&url, "", "");
        let pipe = |count, args: &[&str]| {
            let mut command = import.command_for(name);
            command.args(args).stdin(Stdio::piped()).stdout(Stdio::null()).stderr(Stdio::piped());
            let mut running = command.spawn().unwrap();
            // It may have given its error already.
            _ = running.stdin.take().unwrap().write_all(posts(count).as_bytes());
            let Output { status, stderr, .. } = running.wait_with_output().unwrap();
            (status.success(), String::from_utf8(stderr).unwrap())
        };
        let (succeeded, error) = pipe(3, &[]);
        assert!(!succeeded && error.contains("is a pipe, so say with --progress"), "{error}");
        for count in [3, 5] {
            assert_eq!(pipe(count, &["--progress", "noted"]), (true, String::new()));
            assert_each_once_in_order(&pds.lock().unwrap().concat(), count);
        }
    }
}

#[tokio::test]
async fn it_goes_on_from_a_progress_file_of_the_first_release() {
    let (url, pds) = flaky("").await;
    let line =
        |n| format!(r#"{{"$type":"{POST}","createdAt":"2020-01-01T00:00:00Z","text":"{n}"}}"#);
    let import = Import::new(&url, "", &Vec::from_iter((0..5).map(line)).join("\n"));
    fs::write(import.path("posts.jsonl.progress"), include_str!("import-0.1.0.progress")).unwrap();
    assert!(import.run(&[]).await.unwrap().starts_with("2 records to import (3 done before)"));

    let written = pds.lock().unwrap().concat();
    let written = written.iter().map(|write| json!([write["value"]["text"], write["rkey"]]));
    // The keys that the first release gives these two.
    assert_eq!(Value::from_iter(written), json!([["3", "3n5ltzwbokdno"], ["4", "3n5ltzwbokeno"]]));
}

#[tokio::test]
async fn batches_fit_named_buckets_and_the_dry_run_counts_them() {
    let follows = "buckets.follows = { collections = ['a.b.follow'], per_hour = 60, burst = 4 }";
    let (url, _) = flaky(follows).await;
    let text = format!("{}{}", posts(9), "{\"$type\": \"a.b.follow\"}\n".repeat(10));
    let said = Import::new(&url, "", &text).run(&["--dry-run"]).await.unwrap();
    assert_eq!(said, "19 records to import (0 done before): at least 6m\n");

    let (url, pds) = flaky(&follows.replace("60", "360_000")).await;
    Import::new(&url, "", &text).run(&[]).await.unwrap();
    assert_eq!(pds.lock().unwrap().iter().map(Vec::len).collect::<Vec<_>>(), [13, 4, 2]);
}
