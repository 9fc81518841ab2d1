//! The example server, run as a program.

mod clients;
mod methods;

use std::{
    fs,
    io::{BufRead, BufReader},
    net::TcpListener,
    process::{Command, Stdio},
};

use serde_json::{Value, json};
use tempfile::TempDir;

use crate::harness::{app::ms, built, program::Process};

const ALICE: &str = "did:web:alice.test";

/// A running server and what it printed. It is killed when dropped.
struct Server {
    url: String,
    log_path: String,
    alice: String,
    bob: String,
    curl: String,
    process: Process,
    _dir: TempDir,
}

impl Server {
    /// On `config/didbot.toml`, unless it is given another config.
    fn start(config: Option<&str>) -> Self {
        let dir = TempDir::new().unwrap();
        let mut command = Command::new(built("server"));
        command.args(["--listen", "127.0.0.1:0"]).current_dir(&dir).env("TMPDIR", dir.path());
        if let Some(config) = config {
            fs::write(dir.path().join("other.toml"), config).unwrap();
            command.args(["--config", "other.toml"]);
        }
        let mut process =
            Process(command.stdout(Stdio::piped()).stderr(Stdio::null()).spawn().unwrap());

        let mut lines = BufReader::new(process.0.stdout.as_mut().unwrap()).lines();
        let mut after = |words: &str| {
            let rest = lines.find_map(|line| Some(line.unwrap().strip_prefix(words)?.to_owned()));
            rest.unwrap_or_else(|| panic!("the server did not print {words:?}"))
        };
        Self {
            url: after("listening on "),
            log_path: after("log, until Ctrl-C: "),
            alice: after("token of did:web:alice.test: "),
            bob: after("token of did:web:bob.test: "),
            curl: format!("curl {}", after("curl ")),
            process,
            _dir: dir,
        }
    }

    fn log(&self) -> Vec<Value> {
        let log = fs::read_to_string(&self.log_path).unwrap();
        log.lines().map(|line| line.parse().unwrap()).collect()
    }

    /// Calls a method of `com.atproto.repo`, and gives the status and the body.
    async fn write(&self, token: &str, method: &str, input: &Value) -> (u16, Value) {
        let url = format!("{}/xrpc/com.atproto.repo.{method}", self.url);
        let request = reqwest::Client::new().post(url).bearer_auth(token).json(input);
        let response = request.send().await.unwrap();
        (response.status().as_u16(), response.json().await.unwrap())
    }
}

/// A config whose ops bucket holds three.
fn three_ops(per_hour: u32) -> String {
    format!("writes = {{ ops_burst = 3, ops_per_hour = {per_hour} }}\nlimits.max_batch_writes = 3")
}

fn note(repo: &str) -> Value {
    json!({"repo": repo, "collection": "com.example.note", "record": {"text": "hello"}})
}

#[tokio::test]
#[ignore = "needs curl, and waits in real time"]
async fn the_printed_curl_line_is_refused_with_a_wait_that_proves_true() {
    let server = Server::start(None);
    let output = Command::new("sh").args(["-c", &server.curl]).output().unwrap();
    let shown = String::from_utf8(output.stdout).unwrap();
    assert!(shown.starts_with("HTTP/1.1 429 "), "{shown}{}", output.stderr.escape_ascii());
    assert!(shown.contains("retry-after: 1\r\n") && shown.contains("RateLimitExceeded"), "{shown}");
    assert!(server.log().len() >= 1_000);

    let wait = shown.lines().find_map(|line| line.strip_prefix("retry-after-ms: ")).unwrap();
    tokio::time::sleep(ms(wait.parse().unwrap())).await;
    assert_eq!(server.write(&server.alice, "createRecord", &note(ALICE)).await.0, 200);
}

#[test]
fn a_port_that_is_taken_is_named_with_the_fix() {
    let taken = TcpListener::bind("127.0.0.1:0").unwrap();
    let address = taken.local_addr().unwrap().to_string();
    let output = Command::new(built("server")).args(["--listen", &address]).output().unwrap();
    let error = String::from_utf8(output.stderr).unwrap();
    assert_eq!(output.status.code(), Some(1));
    for words in [&*address, "--listen", "in use"] {
        assert!(error.contains(words), "{error}");
    }
}

#[tokio::test]
async fn ctrl_c_removes_the_log() {
    let mut server = Server::start(None);
    assert!(fs::exists(&server.log_path).unwrap());
    let pid = rustix::process::Pid::from_child(&server.process.0);
    // Once it has answered, it is listening for the signal.
    server.write(&server.alice, "createRecord", &note(ALICE)).await;
    rustix::process::kill_process(pid, rustix::process::Signal::INT).unwrap();
    assert!(server.process.0.wait().unwrap().success());
    assert!(!fs::exists(&server.log_path).unwrap());
}
