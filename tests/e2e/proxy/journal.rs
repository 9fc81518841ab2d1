//! The journal: what survives a restart, and what a broken file does not break.

use std::{fs, os::unix::fs::PermissionsExt, path::PathBuf};

use axum::{Json, http::StatusCode};
use rusqlite::Connection;
use serde_json::json;
use tempfile::TempDir;

use super::{
    status::{ADMIN, health, page},
    *,
};
use crate::harness::program::token_with;

pub const BOB: &str = "did:plc:bob";
/// None of them refills during a test.
pub const NAMED_LIMITS: &str = "
    buckets.follows = { collections = ['app.bsky.graph.follow'], per_day = 1, burst = 50 }
    buckets.relay = { shared = true, unit = 'calls', per_day = 1, burst = 20 }
    windows.apps = { scope = 'app', routes = ['createRecord'], limit = 5, period = '1d' }
    windows.daily = { unit = 'ops', limit = 100, period = '1d' }";

/// A `state_dir`, and a stand-in for the PDS that turns down the body `expired`.
pub struct State {
    parent: TempDir,
    pub upstream: String,
}

impl State {
    pub async fn new() -> Self {
        let pds = Router::new().fallback(async |body: String| match &*body {
            "expired" => (StatusCode::BAD_REQUEST, Json(json!({ "error": "ExpiredToken" }))),
            _ => (StatusCode::OK, Json(json!({}))),
        });
        Self { parent: TempDir::new().unwrap(), upstream: stand_in(pds).await }
    }

    pub fn dir(&self) -> PathBuf {
        self.parent.path().join("state")
    }

    fn file(&self) -> PathBuf {
        self.dir().join("journal.sqlite")
    }

    pub fn config(&self, ops_burst: u32, changes: &str) -> String {
        frozen(ops_burst, &format!("{ADMIN}\nproxy.state_dir = {:?}\n{changes}", self.dir()))
    }

    pub fn serve(&self, ops_burst: u32, changes: &str) -> Program {
        Program::serve(&self.config(ops_burst, changes), &self.upstream)
    }

    pub fn open(&self) -> Connection {
        Connection::open(self.file()).unwrap()
    }

    pub async fn until_it_has(&self, table: &str, rows: u32) {
        let count = format!("SELECT count(*) FROM {table}");
        let has_them = async || self.open().query_row(&count, [], |row| row.get(0)) == Ok(rows);
        until("the rows are written", has_them).await;
    }
}

/// The statuses of so many small writes.
pub async fn write(proxy: &Program, did: &str, times: usize) -> Vec<u16> {
    let (request, mut statuses) = (post(proxy, CREATE, did).body("{}"), Vec::new());
    for _ in 0..times {
        statuses.push(json_of(request.try_clone().unwrap()).await.0);
    }
    statuses
}

/// Spends some of each of `NAMED_LIMITS` for two accounts, and gives their budgets.
pub async fn spend_some_of_everything(proxy: &Program) -> [Value; 2] {
    let follow = json!({ "collection": "app.bsky.graph.follow", "record": { "note": "private" } });
    let batch = json!({ "writes": [follow, follow, { "collection": "app.bsky.feed.post" }] });
    assert_eq!(json_of(post(proxy, APPLY, ALICE).json(&batch)).await.0, 200);
    assert_eq!(json_of(post(proxy, UPLOAD, ALICE).body("expired")).await.0, 400);
    assert_eq!(write(proxy, ALICE, 8).await, [200, 200, 200, 200, 200, 200, 200, 429]);
    let through_app = client().post(format!("{}{CREATE}", proxy.url)).bearer_auth(bobs_app_token());
    assert_eq!(json_of(through_app.body("{}")).await.0, 200);

    let [alice, bob] = budgets(proxy).await;
    assert_eq!(alice["buckets"]["follows"]["remaining"], 48);
    assert_eq!(alice["windows"]["daily"]["remaining"], 90);
    assert_eq!(bob["windows"]["apps"]["remaining"], 4);
    let relay = |budget: &Value| budget["buckets"]["relay"]["remaining"].as_u64().unwrap();
    assert!(relay(&alice) < relay(&bob) && relay(&bob) <= 11);
    [alice, bob]
}

fn bobs_app_token() -> String {
    token_with(
        &json!({ "sub": BOB, "exp": u32::MAX, "client_id": "https://app.test/caf%C3%A9.json" }),
    )
}

pub async fn budgets(proxy: &Program) -> [Value; 2] {
    let ask = |token| client().get(format!("{}/xrpc/_budget", proxy.url)).bearer_auth(token);
    [json_of(ask(access_token(ALICE))).await.1, json_of(ask(bobs_app_token())).await.1]
}

/// Waits until `/health` tells of a problem of the journal, which the log must have said once.
async fn assert_told_once(proxy: &Program, words: &str) {
    let is_told = async || health(proxy).await["problems"].to_string().contains(words);
    until(words, is_told).await;
    let health = health(proxy).await;
    assert_eq!([&health["status"], &health["journal"]], ["degraded"; 2]);
    until("it is logged", async || proxy.log().contains(words)).await;
    assert_eq!(proxy.log().matches(words).count(), 1, "{}", proxy.log());
}

async fn until_healthy(proxy: &Program) {
    until("it recovers", async || health(proxy).await["status"] == "ok").await;
}

#[tokio::test]
async fn every_limit_and_the_page_survive_sigterm() {
    let state = State::new().await;
    let proxy = state.serve(10, NAMED_LIMITS);
    let before = spend_some_of_everything(&proxy).await;
    json_of(client().post(format!("{}{CREATE}", proxy.url))).await;
    proxy.stop().await;

    let proxy = state.serve(10, NAMED_LIMITS);
    assert_eq!(budgets(&proxy).await, before);
    let page = page(&proxy, "/").await;
    for total in [r#""admitted">10<"#, r#""refused">1<"#, r#""unidentified">1<"#] {
        assert!(page.contains(total), "{total} in {page}");
    }
    assert_eq!(health(&proxy).await["journal"], "ok");
}

#[tokio::test]
async fn it_is_private_holds_no_token_or_content_and_survives_sigkill() {
    let state = State::new().await;
    let proxy = state.serve(10, NAMED_LIMITS);
    let before = spend_some_of_everything(&proxy).await;
    json_of(post(&proxy, APPLY, BOB).body(r#"{"writes": "private"}"#)).await;
    state.until_it_has("refusals", 2).await;
    drop(proxy);

    let mode = |path: &PathBuf| fs::metadata(path).unwrap().permissions().mode() & 0o777;
    assert_eq!(mode(&state.dir()), 0o700);
    let mut stored = String::new();
    for path in fs::read_dir(state.dir()).unwrap().map(|entry| entry.unwrap().path()) {
        assert_eq!(mode(&path), 0o600, "{path:?}");
        stored += &String::from_utf8_lossy(&fs::read(path).unwrap());
    }
    assert!(stored.contains(ALICE) && !stored.contains("private") && !stored.contains("eyJ"));
    assert_eq!(budgets(&state.serve(10, NAMED_LIMITS)).await, before);
}

#[tokio::test]
async fn a_journal_of_format_1_opens_whole() {
    let state = State::new().await;
    let proxy = state.serve(10, NAMED_LIMITS);
    let expected = spend_some_of_everything(&proxy).await;
    proxy.stop().await;
    // The schema, and the rows without their times.
    let contents = || {
        let call = "account, route, ops, bytes, scopes, collections";
        [
            "group_concat(sql ORDER BY name) FROM sqlite_schema".into(),
            format!("group_concat(json_array({call}, refunded)) FROM calls"),
            format!(
                "group_concat(json_array({call}, count, error, limit_name, enforced)) FROM refusals"
            ),
        ]
        .map(|it| {
            state
                .open()
                .query_row(&format!("SELECT {it}"), [], |row| row.get::<_, String>(0))
                .unwrap()
        })
    };
    let todays = contents();
    fs::remove_dir_all(state.dir()).unwrap();
    fs::create_dir(state.dir()).unwrap();
    // It records the same calls. No time may have passed since, or the buckets would be full.
    fs::write(state.file(), include_bytes!("journal-1.sqlite")).unwrap();
    assert_eq!(contents(), todays, "a change needs a new format number");
    state.open().execute("UPDATE clock SET wall = unixepoch() * 1000000", []).unwrap();

    let proxy = state.serve(10, NAMED_LIMITS);
    assert_eq!(budgets(&proxy).await, expected);
    let page = page(&proxy, "/").await;
    for words in [r#""admitted">10<"#, r#""refused">1<"#, r#""unidentified">1<"#, "alice.test"] {
        assert!(page.contains(words), "{words} in {page}");
    }
    assert_eq!(health(&proxy).await["journal"], "ok");
}

#[tokio::test]
async fn time_stopped_refills_and_a_wall_clock_set_back_locks_nobody_out() {
    let state = State::new().await;
    let proxy = state.serve(10, "");
    write(&proxy, ALICE, 10).await;
    proxy.stop().await;
    let restart_after = |hours: i64| {
        state.open().execute("UPDATE clock SET wall = wall - ? * 3600000000", [hours]).unwrap();
        state.serve(10, "")
    };

    let proxy = restart_after(3);
    assert_eq!((spent(&proxy, ALICE).await.0, &health(&proxy).await["status"]), (7, &json!("ok")));
    proxy.stop().await;

    let proxy = restart_after(-24 * 365);
    assert_told_once(&proxy, "the wall clock jumped back").await;
    assert_eq!(write(&proxy, ALICE, 4).await, [200, 200, 200, 429]);
    proxy.stop().await;

    let proxy = restart_after(24 * 365);
    assert_told_once(&proxy, "the wall clock has jumped").await;
    assert_eq!(spent(&proxy, ALICE).await.0, 0);
}

#[tokio::test]
async fn a_damaged_file_is_set_aside_and_a_new_one_is_written() {
    let good = include_bytes!("journal-1.sqlite");
    let mut torn = good.to_vec();
    torn[4096..8192].fill(0xff);
    for damaged in [b"not a database at all".repeat(99), torn, good[..5_000].to_vec()] {
        let state = State::new().await;
        fs::create_dir(state.dir()).unwrap();
        fs::write(state.file(), &damaged).unwrap();

        let proxy = state.serve(10, "");
        assert_told_once(&proxy, "damaged-1.sqlite").await;
        assert_eq!(write(&proxy, ALICE, 2).await, [200; 2]);
        proxy.stop().await;
        assert!(fs::read(state.dir().join("damaged-1.sqlite")).unwrap() == damaged);
        assert_eq!(spent(&state.serve(10, ""), ALICE).await.0, 2);
    }
}

#[tokio::test]
async fn a_file_of_a_later_format_is_left_as_it_is() {
    let state = State::new().await;
    state.serve(10, "").stop().await;
    state.open().pragma_update(None, "user_version", 2).unwrap();
    let before = fs::read(state.file()).unwrap();

    let proxy = state.serve(10, "");
    assert_told_once(&proxy, "knows only format 1. Writes").await;
    assert_eq!(write(&proxy, ALICE, 1).await, [200]);
    proxy.stop().await;
    assert!(fs::read(state.file()).unwrap() == before);
}

#[tokio::test]
async fn a_locked_file_stops_neither_a_write_nor_a_reload_and_is_caught_up_afterwards() {
    let state = State::new().await;
    let proxy = state.serve(10, "");
    let lock = state.open();
    lock.execute_batch("BEGIN IMMEDIATE").unwrap();
    assert_eq!(write(&proxy, ALICE, 2).await, [200; 2]);
    assert_told_once(&proxy, "is locked").await;
    assert_eq!(write(&proxy, ALICE, 2).await, [200; 2]);
    assert!(proxy.reload(&state.config(10, "")).await);
    assert_eq!(spent(&proxy, ALICE).await.0, 4);

    drop(lock);
    until_healthy(&proxy).await;
    state.until_it_has("calls", 4).await;
    assert_eq!(proxy.log().matches("is locked").count(), 1);
}

#[tokio::test]
async fn a_second_proxy_waits_for_the_journal_until_the_first_has_stopped() {
    let state = State::new().await;
    let first = state.serve(10, "");
    write(&first, ALICE, 1).await;
    state.until_it_has("calls", 1).await;

    let second = state.serve(10, "");
    assert_told_once(&second, "is locked").await;
    write(&second, ALICE, 1).await;
    assert_eq!(spent(&second, ALICE).await.0, 2);
    first.stop().await;
    until_healthy(&second).await;
    state.until_it_has("calls", 2).await;
}

/// A limit on the size of a file makes `write` fail as a full disk does, and needs no privilege.
#[cfg(target_os = "linux")]
#[tokio::test]
async fn a_full_disk_stops_no_write_and_loses_none_once_there_is_room() {
    use rustix::process::{Pid, Resource, Rlimit, getrlimit, prlimit};

    let state = State::new().await;
    let mut command = std::process::Command::new("/bin/sh");
    command.env_clear().args(["-c", r#"trap '' XFSZ; exec "$0" "$@""#]);
    command.arg(Program::command().get_program());
    let proxy = Program::serve_with(command, &state.config(10, ""), &state.upstream);
    let limit_files_to = |current| {
        let limit = Rlimit { current, ..getrlimit(Resource::Fsize) };
        prlimit(Some(Pid::from_child(&proxy.process.0)), Resource::Fsize, limit).unwrap();
    };

    limit_files_to(Some(16 << 10));
    assert_eq!(write(&proxy, ALICE, 2).await, [200; 2]);
    assert_told_once(&proxy, "disk full").await;
    assert_eq!(write(&proxy, ALICE, 2).await, [200; 2]);

    limit_files_to(getrlimit(Resource::Fsize).current);
    until_healthy(&proxy).await;
    proxy.stop().await;
    assert_eq!(spent(&state.serve(10, ""), ALICE).await.0, 4);
}

#[tokio::test]
#[ignore = "needs Redis"]
async fn with_a_store_the_journal_charges_nothing_again() {
    let (state, redis) = (State::new().await, crate::harness::redis::Redis::start());
    let store = format!("store = {{ url = '{}', timeout = '10s' }}", redis.url());
    let config = |ops_burst| state.config(ops_burst, &store).replace("bytes_per_hour = 1\n", "");
    let proxy = Program::serve(&config(10), &state.upstream);
    write(&proxy, ALICE, 3).await;
    assert!(proxy.reload(&config(10)).await);
    write(&proxy, ALICE, 1).await;
    proxy.stop().await;

    let proxy = Program::serve(&config(10), &state.upstream);
    assert_eq!(spent(&proxy, ALICE).await.0, 4);
    assert!(page(&proxy, "/").await.contains(r#""admitted">4<"#));

    let report = replay::report(&config(3));
    assert_eq!((&report["replayed"]["refused"], spent(&proxy, ALICE).await.0), (&json!(1), 4));
}

#[test]
fn check_warns_of_a_limit_that_takes_longer_to_come_back_than_the_journal_keeps_a_call() {
    for limit in [
        "windows.w = { unit = 'ops', limit = 999, period = '30d' }",
        "buckets.b = { per_day = 100, burst = 3_000 }",
        "accounts.a = { ops_per_hour = 10, ops_burst = 7_200 }",
    ] {
        let warns = |keep| {
            let config = format!("proxy.state_dir = 's'\n{keep}\n{limit}");
            check::run(&["check", "didbot.toml"], &config).1.contains("takes 30d to come back")
        };
        assert_eq!([warns(""), warns("proxy.keep = '30d'")], [true, false], "{limit}");
    }
}
