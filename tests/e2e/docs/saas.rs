//! `examples/saas`, run as a program.

use std::{
    fs,
    io::{BufRead, BufReader, Read, Write},
    net::{Shutdown, TcpStream},
    ops::Range,
    path::{Path, PathBuf},
    process::{Command, Stdio},
};

use reqwest::{Method, RequestBuilder};
use serde_json::{Value, json};
use tempfile::TempDir;

use crate::harness::{
    app::{Answer, MIB, ms},
    built,
    program::Process,
};

const CONFIG: &str = include_str!("../../../examples/saas/meter.toml");

/// The running example and what it printed. It is killed when dropped.
struct Saas {
    url: String,
    db: rusqlite::Connection,
    files: PathBuf,
    /// Two of the organisation on the free plan, and one of that on the pro plan.
    keys: [String; 3],
    curls: [String; 2],
    upgrade: String,
    _process: Process,
    _dir: TempDir,
}

impl Saas {
    /// On its own config, unless it is given another.
    fn start(config: Option<&str>) -> Self {
        let dir = TempDir::new().unwrap();
        let mut command = Command::new(built("saas"));
        command.args(["--listen", "127.0.0.1:0"]).current_dir(&dir).env("TMPDIR", dir.path());
        if let Some(config) = config {
            fs::write(dir.path().join("other.toml"), config).unwrap();
            command.args(["--config", "other.toml"]);
        }
        let mut process =
            Process(command.stdout(Stdio::piped()).stderr(Stdio::null()).spawn().unwrap());

        let mut lines = BufReader::new(process.0.stdout.as_mut().unwrap()).lines();
        let mut line = |start: &str| {
            let line = lines.by_ref().map(Result::unwrap).find(|line| line.starts_with(start));
            line.unwrap_or_else(|| panic!("the example did not print {start:?}"))
        };
        let value = |line: String| line.split_once(": ").unwrap().1.to_owned();
        let url = line("listening on ").replace("listening on ", "");
        let db = value(line("database"));
        Self {
            url,
            files: Path::new(&db).with_file_name("files"),
            db: rusqlite::Connection::open(db).unwrap(),
            keys: ["first key", "second key", "key of"].map(|start| value(line(start))),
            curls: [line("curl"), line("curl")],
            upgrade: line("sqlite3").split('"').nth(1).unwrap().into(),
            _process: process,
            _dir: dir,
        }
    }

    /// With its own bursts, and rates so low that a test sees no op refilled.
    fn frozen() -> Self {
        let slowed =
            |config: String, rate| config.replace(&format!("per_hour = {rate}"), "per_hour = 1");
        Self::start(Some(
            &["3_600", "1_800", "36_000", "18_000"].iter().fold(CONFIG.into(), slowed),
        ))
    }

    fn request(&self, method: Method, path: &str, key: &str) -> RequestBuilder {
        reqwest::Client::new()
            .request(method, format!("{}/v1{path}", self.url))
            .header("x-api-key", key)
    }

    async fn add(&self, key: &str, items: Range<u32>) -> Answer {
        let items = json!({ "items": Vec::from_iter(items.map(|item| item.to_string())) });
        send(self.request(Method::POST, "/projects/p/items", key).json(&items)).await
    }

    async fn usage(&self, key: &str) -> Value {
        send(self.request(Method::GET, "/usage", key)).await.json()
    }

    fn file_sizes(&self) -> Vec<u64> {
        let files = fs::read_dir(&self.files).unwrap();
        files.map(|file| file.unwrap().metadata().unwrap().len()).collect()
    }

    fn number(&self, query: &str) -> i64 {
        self.db.query_row(query, [], |row| row.get(0)).unwrap()
    }
}

async fn send(request: RequestBuilder) -> Answer {
    let response = request.send().await.unwrap();
    let (status, headers) = (response.status().as_u16(), response.headers().clone());
    Answer { status, headers, body: response.bytes().await.unwrap() }
}

/// Asserts that it is a problem with this status, whose detail has these words.
#[track_caller]
fn assert_problem(answer: &Answer, status: u16, words: &str) {
    assert_eq!(answer.header("content-type"), Some("application/problem+json"), "{answer:?}");
    assert_eq!((answer.status, &answer.json()["status"]), (status, &json!(status)));
    assert!(answer.json()["detail"].as_str().unwrap().contains(words), "{answer:?}");
    assert_eq!(answer.header("retry-after").is_some(), status == 429);
}

#[test]
fn its_config_gives_no_warning() {
    let (code, output) = crate::proxy::check::run(&["check", "didbot.toml"], CONFIG);
    assert!(code == 0 && !output.to_lowercase().contains("warning"), "{output}");
}

#[test]
#[ignore = "needs curl"]
fn the_printed_curl_lines_meet_a_refusal_and_show_the_usage() {
    let saas = Saas::start(None);
    let [refusal, usage] = saas.curls.each_ref().map(|curl| {
        String::from_utf8(Command::new("sh").args(["-c", curl]).output().unwrap().stdout).unwrap()
    });
    assert!(refusal.starts_with("HTTP/1.1 429 ") && refusal.contains("`api_key`"), "{refusal}");
    assert_eq!(usage.parse::<Value>().unwrap()["plan"], "free");
    assert!(saas.number("SELECT count(*) FROM items") >= 300);
}

#[tokio::test]
async fn a_key_cannot_spend_all_of_its_organisations_budget_and_others_are_not_touched() {
    let saas = Saas::frozen();
    let [first, second, pro] = &saas.keys;
    assert_eq!(saas.add(first, 0..200).await.json(), json!({"added": 200}));
    assert_problem(&saas.add(first, 200..301).await, 429, "`api_key`");
    assert_eq!(saas.add(first, 200..300).await.status, 200);
    assert_eq!(saas.add(second, 300..490).await.status, 200);
    assert_problem(&saas.add(second, 490..501).await, 429, "`ops`");
    assert_eq!(saas.number("SELECT count(*) FROM items"), 490);

    let usage = saas.usage(second).await;
    assert_eq!([&usage["ops"]["remaining"], &usage["buckets"]["api_key"]["remaining"]], [10, 110]);
    assert_eq!(saas.add(pro, 0..200).await.status, 200);
}

#[tokio::test]
async fn a_customers_own_burst_comes_from_the_database_and_0_closes_it() {
    let saas = Saas::frozen();
    let pro = &saas.keys[2];
    assert_eq!(saas.usage(pro).await["ops"]["burst"], 20_000);
    saas.db.execute("UPDATE orgs SET ops_burst = 0 WHERE name = 'large'", []).unwrap();
    assert_problem(&saas.add(pro, 0..1).await, 403, "`ops`");
}

#[tokio::test]
async fn rows_are_what_is_paid_for_and_an_upgrade_lifts_a_debt_at_once() {
    let saas = Saas::frozen();
    let [first, second, _] = &saas.keys;
    saas.add(first, 0..200).await;
    let overlapping = saas.add(second, 100..300).await;
    assert_eq!(overlapping.json(), json!({"added": 100}));
    assert_eq!(saas.usage(second).await["ops"]["remaining"], 200);

    let items = |method| send(saas.request(method, "/projects/p/items", second));
    assert_eq!(items(Method::DELETE).await.json(), json!({"deleted": 300}));
    assert_problem(&saas.add(first, 0..1).await, 429, "`ops`");
    assert_eq!(items(Method::GET).await.json(), json!({"items": []}));

    saas.db.execute(&saas.upgrade, []).unwrap();
    assert_eq!(saas.add(first, 0..1).await.status, 200);
    let usage = saas.usage(first).await;
    assert_eq!((&usage["plan"], &usage["ops"]["remaining"]), (&json!("pro"), &json!(4_399)));
}

#[tokio::test]
async fn a_caller_who_hangs_up_still_pays_for_the_rows() {
    let saas = Saas::frozen();
    let key = &saas.keys[0];
    saas.add(key, 0..200).await;

    // The delete waits for this lock until the server has seen the caller go.
    saas.db.execute_batch("BEGIN IMMEDIATE").unwrap();
    let mut caller = TcpStream::connect(saas.url.replace("http://", "")).unwrap();
    let head = format!(
        "DELETE /v1/projects/p/items HTTP/1.1\r\nhost: a\r\nx-api-key: {key}\r\n\
         transfer-encoding: chunked\r\nexpect: 100-continue\r\n\r\n"
    );
    caller.write_all(head.as_bytes()).unwrap();
    // The meter asks for the body, so the request has reached it.
    caller.read_exact(&mut [0; "HTTP/1.1 100 Continue\r\n\r\n".len()]).unwrap();
    caller.write_all(b"0\r\n\r\n").unwrap();
    caller.shutdown(Shutdown::Write).unwrap();
    assert_eq!(caller.read(&mut [0]).unwrap(), 0);
    saas.db.execute_batch("COMMIT").unwrap();

    let paid = async {
        while saas.usage(key).await["ops"]["remaining"] != 100 {
            tokio::time::sleep(ms(20)).await;
        }
    };
    tokio::time::timeout(ms(10_000), paid).await.expect("the 200 deleted rows are paid for");
    assert_eq!(saas.number("SELECT count(*) FROM items"), 0);
}

#[tokio::test]
async fn an_upload_pays_for_its_bytes_whatever_its_name() {
    let saas = Saas::frozen();
    let upload = |name: &str, bytes| {
        let path = format!("/projects/p/files/{name}");
        send(saas.request(Method::PUT, &path, &saas.keys[0]).body(vec![0; bytes]))
    };
    assert_problem(&upload("huge", 8 * MIB + 1).await, 413, "bytes");
    assert_eq!(upload("xrpc/com.atproto.repo.putRecord", 8 * MIB).await.status, 204);
    assert_problem(&upload("more", 4 * MIB).await, 429, "`bytes`");
    assert_eq!(saas.file_sizes(), [8 << 20]);
}

#[test]
fn a_chunked_upload_streams_to_disk_and_nothing_stays_of_one_that_is_cut_off() {
    let saas = Saas::frozen();
    for (name, status) in [("first", "204"), ("second", "429")] {
        let mut caller = TcpStream::connect(saas.url.replace("http://", "")).unwrap();
        let (key, data) = (&saas.keys[0], "x".repeat(6 * MIB));
        let request = format!(
            "PUT /v1/projects/p/files/{name} HTTP/1.1\r\nhost: a\r\nx-api-key: {key}\r\n\
             transfer-encoding: chunked\r\n\r\n600000\r\n{data}\r\n0\r\n\r\n"
        );
        caller.write_all(request.as_bytes()).unwrap();
        let line = BufReader::new(caller).lines().next().unwrap().unwrap();
        assert_eq!((&line[9..12], saas.file_sizes()), (status, vec![6 << 20]));
    }
}

#[tokio::test]
async fn a_bad_key_and_a_bad_body_are_problems_too() {
    let saas = Saas::frozen();
    assert_problem(&saas.add("guess", 0..1).await, 401, "X-Api-Key");
    assert_problem(&send(saas.request(Method::GET, "/usage", "guess")).await, 401, "X-Api-Key");
    assert_problem(&saas.add(&saas.keys[0], 0..201).await, 400, "200");
    for (body, status) in [(json!({"item": ["a"]}), 400), (json!({"items": [1]}), 422)] {
        let request = saas.request(Method::POST, "/projects/p/items", &saas.keys[0]);
        assert_problem(&send(request.json(&body)).await, status, "items");
    }
}
