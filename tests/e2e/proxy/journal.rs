//! The journal: what survives a restart, and what a broken file does not break.

use std::{cell::Cell, fs, os::unix::fs::PermissionsExt, path::PathBuf, process::Command};

use axum::{Json, http::StatusCode};
use rusqlite::{Connection, OpenFlags};
use serde_json::json;
use tempfile::TempDir;

use super::{
    status::{ADMIN, health, page},
    *,
};
use crate::harness::{
    journal::{HOUR, PastCalls, SECOND},
    program::token_with,
};

pub const BOB: &str = "did:plc:bob";
/// None of them refills during a test.
pub const NAMED_LIMITS: &str = "
    buckets.follows = { collections = ['app.bsky.graph.follow'], per_day = 1, burst = 50 }
    buckets.relay = { shared = true, unit = 'calls', per_day = 1, burst = 20 }
    windows.apps = { scope = 'app', routes = ['createRecord'], limit = 5, period = '1d' }
    windows.daily = { unit = 'ops', limit = 100, period = '1d' }";

/// A `state_dir`, and a stand-in for the PDS that turns down the bodies `expired` and `wrong`.
pub struct State {
    parent: TempDir,
    pub upstream: String,
}

impl State {
    pub async fn new() -> Self {
        let pds = Router::new().fallback(async |body: String| match &*body {
            "expired" => (StatusCode::BAD_REQUEST, Json(json!({ "error": "ExpiredToken" }))),
            "wrong" => {
                (StatusCode::UNAUTHORIZED, Json(json!({ "error": "AuthenticationRequired" })))
            }
            _ => (StatusCode::OK, Json(json!({}))),
        });
        Self { parent: TempDir::new().unwrap(), upstream: stand_in(pds).await }
    }

    pub fn dir(&self) -> PathBuf {
        self.parent.path().join("state")
    }

    pub fn file(&self) -> PathBuf {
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

    pub fn past_calls(&self) -> PastCalls {
        fs::create_dir(self.dir()).unwrap();
        PastCalls::new(&self.dir())
    }

    pub fn number(&self, query: &str) -> Option<u32> {
        let connection = Connection::open_with_flags(self.file(), OpenFlags::SQLITE_OPEN_READ_ONLY);
        connection.and_then(|connection| connection.query_row(query, [], |row| row.get(0))).ok()
    }

    pub async fn until_it_has(&self, table: &str, rows: u32) {
        let count = format!("SELECT count(*) FROM {table}");
        until("the rows are written", async || self.number(&count) == Some(rows)).await;
    }

    /// Runs a shell command in the folder, as an operator would.
    pub fn shell(&self, script: &str) {
        let status = Command::new("/bin/sh").args(["-ec", script]).current_dir(self.dir()).status();
        assert!(status.unwrap().success(), "{script}");
    }

    /// Has the next start find the wall clock further on by so many hours.
    pub fn move_wall_clock(&self, hours: i64) {
        self.open().execute("UPDATE clock SET wall = wall - ?", [hours * HOUR]).unwrap();
        self.open().execute("UPDATE stops SET wall = wall - ?", [hours * HOUR]).unwrap();
    }

    pub fn reboot(&self) {
        self.open().execute("UPDATE clock SET boot_id = 'an earlier boot'", []).unwrap();
    }

    /// A proxy whose disk is full from its start.
    pub fn serve_on_full_disk(&self, config: &str) -> Program {
        let mut command = Command::new("/bin/sh");
        command.env_clear().args(["-c", r#"trap '' XFSZ; ulimit -S -f 16; exec "$0" "$@""#]);
        command.arg(Program::command().get_program());
        Program::serve_with(command, config, &self.upstream)
    }
}

/// Fills or frees the disk of a proxy from [`State::serve_on_full_disk`]. A limit on the size of a
/// file makes `write` fail as a full disk does, and needs no privilege.
#[cfg(target_os = "linux")]
pub fn set_disk_full(proxy: &Program, is_full: bool) {
    use rustix::process::{Pid, Resource, Rlimit, getrlimit, prlimit};

    let usual = getrlimit(Resource::Fsize);
    let limit = if is_full { Rlimit { current: Some(8 << 10), ..usual } } else { usual };
    prlimit(Some(Pid::from_child(&proxy.process.0)), Resource::Fsize, limit).unwrap();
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

pub async fn until_healthy(proxy: &Program) {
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
    for total in [r#""admitted">9<"#, r#""failed">1<"#, r#""refused">1<"#, r#""unidentified">1<"#] {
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
async fn a_journal_of_format_1_opens_whole_and_what_it_took_of_a_shared_bucket_still_counts() {
    let state = State::new().await;
    let proxy = state.serve(10, NAMED_LIMITS);
    let expected = spend_some_of_everything(&proxy).await;
    proxy.stop().await;
    fs::remove_dir_all(state.dir()).unwrap();
    fs::create_dir(state.dir()).unwrap();
    // It records the same calls. No time may have passed since, or the buckets would be full.
    fs::write(state.file(), include_bytes!("journal-1.sqlite")).unwrap();
    state.open().execute("UPDATE clock SET wall = unixepoch() * 1000000", []).unwrap();
    assert_eq!(replay::report(&state.config(10, NAMED_LIMITS))["calls"], 11);

    for _ in ["as format 1", "once it is format 2"] {
        let proxy = state.serve(10, NAMED_LIMITS);
        assert_eq!(budgets(&proxy).await, expected);
        let page = page(&proxy, "/").await;
        for words in [r#""refused">1<"#, r#""unidentified">1<"#, "alice.test"] {
            assert!(page.contains(words), "{words} in {page}");
        }
        assert_eq!(health(&proxy).await["journal"], "ok");
        proxy.stop().await;
        assert_eq!(state.number("PRAGMA user_version"), Some(2));
    }
}

#[tokio::test]
#[ignore = "needs sqlite3"]
async fn a_journal_of_either_format_opens_whole_after_a_dump() {
    let state = State::new().await;
    let proxy = state.serve(10, NAMED_LIMITS);
    let expected = spend_some_of_everything(&proxy).await;
    proxy.stop().await;
    fs::write(state.dir().join("format-1"), include_bytes!("journal-1.sqlite")).unwrap();
    state.shell("sqlite3 format-1 'UPDATE clock SET wall = unixepoch() * 1000000'");

    for source in ["journal.sqlite", "format-1"] {
        state.shell(&format!("sqlite3 {source} .dump | sqlite3 new; mv new journal.sqlite"));
        let proxy = state.serve(10, NAMED_LIMITS);
        assert_eq!(budgets(&proxy).await, expected, "{source}");
        assert_eq!(health(&proxy).await["journal"], "ok");
        proxy.stop().await;
        assert_eq!(state.number("PRAGMA user_version"), Some(2));
    }
}

#[cfg(target_os = "linux")]
#[tokio::test]
async fn a_wrong_wall_clock_at_a_restart_changes_no_budget() {
    let state = State::new().await;
    let proxy = state.serve(10, "");
    write(&proxy, ALICE, 10).await;
    proxy.stop().await;
    for (hours, words) in [(15 * 24, "jumped forward by 1"), (-365 * 24, "jumped back by 36")] {
        state.move_wall_clock(hours);
        let proxy = state.serve(10, "");
        assert_told_once(&proxy, words).await;
        assert_eq!(write(&proxy, ALICE, 1).await, [429]);
        proxy.stop().await;
    }
}

#[tokio::test]
async fn time_stopped_across_a_reboot_refills_but_costs_no_history_and_is_taken_back_if_wrong() {
    let state = State::new().await;
    let proxy = state.serve(10, "proxy.keep = '14d'");
    write(&proxy, ALICE, 10).await;
    proxy.stop().await;
    let reboot_after = |hours| {
        state.move_wall_clock(hours);
        state.reboot();
        state.serve(10, "proxy.keep = '14d'")
    };

    let proxy = reboot_after(3);
    assert_eq!((spent(&proxy, ALICE).await.0, &health(&proxy).await["status"]), (7, &json!("ok")));
    proxy.stop().await;

    let proxy = reboot_after(15 * 24);
    assert_told_once(&proxy, "last written 15d ago").await;
    assert_eq!(spent(&proxy, ALICE).await.0, 0);
    proxy.stop().await;
    assert_eq!(state.number("SELECT count(*) FROM calls"), Some(10));

    let proxy = reboot_after(-15 * 24);
    assert_told_once(&proxy, "the wall clock jumped back").await;
    assert_eq!(write(&proxy, ALICE, 4).await, [200, 200, 200, 429]);
}

#[tokio::test]
async fn a_bad_row_among_many_is_left_out_and_the_rest_stay_spent() {
    let state = State::new().await;
    let past = state.past_calls();
    (1..=10_000).for_each(|ago| past.admit(ago, ALICE, "createRecord", 1, 2));
    drop(past);
    state.open().execute("UPDATE calls SET bytes = -1 WHERE at % 10000 = 0", []).unwrap();

    let proxy = state.serve(20_000, "");
    assert_eq!(spent(&proxy, ALICE).await.0, 9_999);
    assert_told_once(&proxy, "bad rows in the journal were left out: 1").await;
    let report = replay::report(&state.config(20_000, ""));
    assert!(report["calls"] == 9_999 && report["caveats"].to_string().contains("damaged"));
}

#[tokio::test]
async fn a_file_that_is_no_journal_is_set_aside_and_a_new_one_is_written() {
    let good = include_bytes!("journal-1.sqlite");
    for damaged in [b"not a database at all".repeat(99), good[..5_000].to_vec()] {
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
    state.open().pragma_update(None, "user_version", 3).unwrap();
    let before = fs::read(state.file()).unwrap();

    let proxy = state.serve(10, "");
    assert_told_once(&proxy, "knows formats up to 2. Writes").await;
    assert_eq!(write(&proxy, ALICE, 1).await, [200]);
    proxy.stop().await;
    assert!(fs::read(state.file()).unwrap() == before);
}

#[tokio::test]
async fn reads_are_answered_while_a_write_waits_for_the_journal_to_be_read() {
    const CALLS: u32 = 300_000;
    let state = State::new().await;
    let past = state.past_calls();
    past.admit(HOUR / 2, ALICE, "createRecord", 1, 2);
    drop(past);
    let more = "WITH RECURSIVE later(n) AS (SELECT 1 UNION ALL SELECT n + 1 FROM later LIMIT ?)
                INSERT INTO calls (at, account, route, bytes, refunded)
                SELECT (SELECT min(at) FROM calls) + n, ?, 'createRecord', 2, 0 FROM later";
    state.open().execute(more, (CALLS - 1, ALICE)).unwrap();

    let proxy = state.serve(CALLS, "");
    let reads = Cell::new(0);
    let read = async {
        loop {
            assert_eq!(json_of(client().get(format!("{}/xrpc/_health", proxy.url))).await.0, 200);
            reads.set(reads.get() + 1);
        }
    };
    tokio::select! {
        statuses = write(&proxy, ALICE, 1) => assert_eq!(statuses, [429]),
        () = read => {}
    }
    assert!(reads.get() >= 3, "{} reads came first", reads.get());
}

#[tokio::test]
async fn refunded_calls_share_a_row() {
    let state = State::new().await;
    let proxy = state.serve(10, "");
    let request = post(&proxy, CREATE, ALICE).body("expired");
    for _ in 0..100 {
        assert_eq!(json_of(request.try_clone().unwrap()).await.0, 400);
    }
    proxy.stop().await;
    let rows = "SELECT count(*) = count(DISTINCT at / 60000000) AND sum(count) = 100 FROM calls";
    assert_eq!(state.number(rows), Some(1));
    assert_eq!(replay::report(&state.config(10, ""))["calls"], 100);
}

#[tokio::test]
async fn what_an_exempt_account_wrote_counts_only_in_shared_buckets_after_a_reload_or_a_restart() {
    let state = State::new().await;
    let exempt = format!("{NAMED_LIMITS}\naccounts.'{ALICE}'.exempt = true");
    let proxy = state.serve(10, NAMED_LIMITS);
    write(&proxy, ALICE, 2).await;
    assert!(proxy.reload(&state.config(10, &exempt)).await);
    assert_eq!(write(&proxy, ALICE, 6).await, [200; 6]);
    assert!(proxy.reload(&state.config(10, NAMED_LIMITS)).await);
    let expected = budgets(&proxy).await;
    assert_eq!(expected[0]["ops"]["remaining"], 8);
    assert!(expected[1]["buckets"]["relay"]["remaining"].as_u64().unwrap() <= 12);
    proxy.stop().await;

    // What it spent before is not forgotten by a restart while it is exempt, or blocked.
    let blocked = format!("{NAMED_LIMITS}\naccounts.'{ALICE}'.ops_burst = 0");
    for config in [NAMED_LIMITS, &exempt, &blocked] {
        let proxy = state.serve(10, config);
        assert!(proxy.reload(&state.config(10, NAMED_LIMITS)).await);
        assert_eq!(budgets(&proxy).await, expected, "{config}");
        proxy.stop().await;
    }
}

#[tokio::test]
async fn until_is_judged_at_each_calls_own_time_in_a_restore_and_in_a_replay() {
    let state = State::new().await;
    let past = state.past_calls();
    for n in 0..6 {
        past.admit(HOUR / 2 + n * SECOND, ALICE, "createRecord", 1, 2);
        past.admit(HOUR / 6 + n * SECOND, ALICE, "createRecord", 1, 2);
    }
    drop(past);
    // Format 1 does not tell whether an account was exempt, so the config must.
    state.open().execute("UPDATE calls SET exempt = NULL", []).unwrap();
    let until = "SELECT strftime('%Y-%m-%dT%H:%M:%SZ', 'now', '-20 minutes')";
    let until: String = state.open().query_row(until, [], |row| row.get(0)).unwrap();
    let section = format!("accounts.'{ALICE}' = {{ exempt = true, until = {until} }}");

    assert_eq!(spent(&state.serve(20, &section), ALICE).await.0, 6);
    let report = replay::report(&state.config(4, &section));
    assert_eq!(report["replayed"]["refused"], 2);
    assert_eq!(
        report["smallest_budget"][0],
        json!({
            "section": "writes", "key": "ops_burst", "value": 6, "configured": 4,
        })
    );
}

#[tokio::test]
async fn a_streamed_upload_is_restored_with_the_bytes_that_it_was_charged_in_the_end() {
    const PIECE: &[u8] = &[b'x'; 100_000];
    let state = State::new().await;
    let limit = "buckets.blobs = { unit = 'bytes', routes = ['uploadBlob'], per_day = 30, burst = 1_000_000 }";
    let proxy = state.serve(10, limit);
    let chunked = async |pieces| {
        let head = format!(
            "POST {UPLOAD} HTTP/1.1\r\nhost: pds\r\nauthorization: Bearer {}\r\n\
             transfer-encoding: chunked\r\n\r\n",
            access_token(ALICE)
        );
        let chunk = [format!("{:x}\r\n", PIECE.len()).as_bytes(), PIECE, b"\r\n"].concat();
        let request = [head.as_bytes(), &chunk.repeat(pieces), b"0\r\n\r\n"];
        wire::status(wire::send(&proxy.url, &request).await).await.unwrap()
    };
    assert_eq!(chunked(3).await, 200);
    assert_eq!(spent(&proxy, ALICE).await, (1, 300_000));

    let head = wire::head(UPLOAD, ALICE, "", 5 * PIECE.len());
    let stream = wire::send(&proxy.url, &[head.as_bytes(), PIECE]).await;
    until("it is charged", async || spent(&proxy, ALICE).await == (2, 800_000)).await;
    drop(stream);
    until("the rest is given back", async || spent(&proxy, ALICE).await.1 <= 400_000).await;

    assert_eq!(chunked(9).await, 429);
    until("it is settled", async || spent(&proxy, ALICE).await.0 == 3).await;
    state.until_it_has("calls", 3).await;
    let expected = budgets(&proxy).await;
    proxy.stop().await;
    assert_eq!(budgets(&state.serve(10, limit)).await, expected);
    assert_eq!(replay::report(&state.config(10, limit))["actual"]["refused"], 1);
}

#[tokio::test]
async fn what_shadow_mode_would_have_held_is_replayed_as_held_and_not_restored() {
    let state = State::new().await;
    let shadow = "meter = { mode = 'shadow', hold = '1h' }";
    let proxy = state.serve(3, shadow);
    assert_eq!(write(&proxy, ALICE, 5).await, [200; 5]);
    proxy.stop().await;
    assert_eq!(spent(&state.serve(10, shadow), ALICE).await.0, 3);
    let report = replay::report(&state.config(3, shadow));
    assert!(report["actual"]["held"] == 2 && report["replayed"] == report["actual"], "{report}");
}

/// Two failed logins a day for each address, and three that succeed for all of them together.
const LOGINS: &str = "
    routes.login = { path = '/login', payer = 'address' }
    windows.failed = { routes = ['login'], limit = 2, period = '1d', counts = 'failures' }
    buckets.logins = { shared = true, unit = 'calls', routes = ['login'], per_day = 1, burst = 3 }";

#[tokio::test]
async fn calls_of_addresses_are_restored_and_replayed_with_their_outcomes() {
    let state = State::new().await;
    let log_in = async |proxy: &Program, address: &str, password: &'static str| {
        let request = client().post(format!("{}/login", proxy.url)).body(password);
        json_of(request.header("x-forwarded-for", address)).await.0
    };
    let logins = [
        ("192.0.2.1", "right", 200),
        ("192.0.2.1", "wrong", 401),
        ("2001:db8::1", "wrong", 401),
        ("192.0.2.1", "wrong", 401),
        ("2001:db8::2", "wrong", 401),
        ("192.0.2.1", "right", 429),
        ("2001:db8::3", "right", 429),
        ("192.0.2.2", "right", 200),
        ("192.0.2.3", "right", 200),
        ("192.0.2.4", "right", 429),
    ];
    for (address, password, status) in logins {
        let proxy = state.serve(10, LOGINS);
        assert_eq!(log_in(&proxy, address, password).await, status, "{address} {password}");
        proxy.stop().await;
    }
    let of_network = "SELECT count(*) FROM calls WHERE account = '' AND address = '2001:db8::'";
    assert_eq!(state.number(of_network), Some(2));

    let report = replay::report(&state.config(10, LOGINS));
    assert_eq!(report["actual"], json!({ "refused": 3, "accounts": 0, "addresses": 3, "held": 0 }));
    assert_eq!(report["replayed"], report["actual"]);
    for address in report["refused_addresses"].as_array().unwrap() {
        assert_eq!(address["replayed"]["by_limit"], address["actual"]["by_limit"]);
    }
}

#[tokio::test]
async fn a_locked_file_stops_neither_a_write_nor_a_reload_and_is_caught_up_afterwards() {
    let state = State::new().await;
    let proxy = state.serve(10, "");
    state.until_it_has("clock", 1).await;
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

#[cfg(target_os = "linux")]
#[tokio::test]
async fn a_start_on_a_full_disk_refills_nothing_and_loses_no_write_once_there_is_room() {
    let state = State::new().await;
    let proxy = state.serve(10, "");
    write(&proxy, ALICE, 1).await;
    proxy.stop().await;

    // The first start finds no write-ahead log, and the second that of a proxy that was killed.
    for before in [1, 3] {
        let proxy = state.serve_on_full_disk(&state.config(10, ""));
        assert_eq!(spent(&proxy, ALICE).await.0, u64::from(before));
        assert_eq!(write(&proxy, ALICE, 2).await, [200; 2]);
        assert_told_once(&proxy, "disk full").await;
        set_disk_full(&proxy, false);
        until_healthy(&proxy).await;
        state.until_it_has("calls", before + 2).await;
    }
}

#[cfg(target_os = "linux")]
#[tokio::test]
#[ignore = "needs unshare and nsenter, to mount a small disk of its own"]
async fn a_restart_on_a_disk_that_is_really_full_forgets_no_write() {
    use crate::harness::program::Process;

    let state = State::new().await;
    fs::create_dir(state.dir()).unwrap();
    let mount = r#"mount -t tmpfs -o size=20m disk "$0" && touch "$0/mounted" && exec sleep 600"#;
    let disk = Command::new("unshare").args(["-rm", "sh", "-c", mount]).arg(state.dir()).spawn();
    let disk = Process(disk.unwrap());
    let inside = PathBuf::from(format!("/proc/{}/root{}", disk.0.id(), state.dir().display()));
    until("the disk is mounted", async || inside.join("mounted").exists()).await;
    let serve = || {
        let mut command = Command::new("nsenter");
        command.args([
            "-U",
            "-m",
            "--preserve-credentials",
            "--wd=.",
            "-t",
            &disk.0.id().to_string(),
        ]);
        command.arg(Program::command().get_program());
        Program::serve_with(command, &state.config(1_000, ""), &state.upstream)
    };

    let proxy = serve();
    let reserve = || fs::metadata(inside.join("journal.reserve")).map(|file| file.len());
    until("room is reserved", async || reserve().is_ok_and(|bytes| bytes == 12 << 20)).await;
    fs::write(inside.join("first"), vec![1; 20 << 20]).unwrap_err();
    assert_eq!(write(&proxy, ALICE, 300).await, [200; 300]);
    assert_told_once(&proxy, "disk is full").await;
    proxy.stop().await;
    fs::write(inside.join("second"), vec![1; 20 << 20]).unwrap_err();
    assert_eq!(spent(&serve(), ALICE).await.0, 300);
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

#[tokio::test]
async fn a_bucket_that_has_not_been_full_since_its_calls_expired_is_restored() {
    let state = State::new().await;
    let proxy = state.serve(30, NAMED_LIMITS);
    assert_eq!(write(&proxy, ALICE, 6).await, [200; 6]);
    proxy.stop().await;
    state.open().execute("DELETE FROM calls", []).unwrap();

    // A level leaves out the part of a token that may have refilled.
    let proxy = state.serve(30, NAMED_LIMITS);
    assert_eq!(spent(&proxy, ALICE).await.0, 5);
    let request =
        client().get(format!("{}/xrpc/_budget", proxy.url)).bearer_auth(access_token(BOB));
    assert_eq!(json_of(request).await.1["buckets"]["relay"]["remaining"], 15);
}

#[tokio::test]
async fn a_strangers_path_is_not_kept() {
    let state = State::new().await;
    let proxy = state.serve(10, "routes.page = { path = '/page/{*part}', payer = 'address' }");
    assert_eq!(json_of(client().post(format!("{}/page/{BOB}", proxy.url))).await.0, 200);
    proxy.stop().await;
    assert_eq!(state.number("SELECT count(*) FROM calls WHERE scopes IS NULL"), Some(1));
}
